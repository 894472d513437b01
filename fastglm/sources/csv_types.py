"""The type of a CSV column, decided from all of its values."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fastglm.errors import DataError
from fastglm.expressions import Kind
from fastglm.sources.chunks import Span
from fastglm.sources.column_types import TEXT

# Missing in a column of numbers, booleans or times. In text, only an empty cell is.
_MISSING = [
    "",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NULL",
    "null",
    "None",
]
_MISSING += ["NaT", "\\N"]

_DAY = r"\d{4}-\d\d-\d\d"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = _DAY + r"[T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?"
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?(?i:inf|infinity)"
# The first form that matches is a value's form.
_FORMS = {
    "padded": r"[-+]?0\d+",
    "integer": r"\+?\d+|-\d+",
    "grouped": r"-?[1-9]\d?\d?\.\d{3}",
    "number": _NUMBER,
    "boolean": "(?i:true|false)",
    "date": _DAY,
    "clock": _CLOCK,
    "zoned": _CLOCK + r"(Z|[-+]\d\d(:?\d\d)?)",
    "formatted": r"[-+−–(]?\s?[$€£¥]?[-−]?[.,]?\d[\d.,'’/:\x{a0}\x{202f} ]*"
    r"([eE][-+]?\d+)?\s?[-%$€£¥)]?"
    rf"|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}}|\d\d?-\d\d?-\d{{4}}",
    "text": "(?s:.*)",
}
_NUMERIC = {"padded", "integer", "negative", "unsigned", "long"}
_NUMERIC |= {"grouped", "number", "spelled"}
_TIMES = {"date", "clock", "zoned"}
_FIRST_VALUES = 64
# Distinct values that a column remembers, so that its levels are matched only once.
_MOST_KNOWN = 2_048


class Example(NamedTuple):
    """The first value of some form, and its place."""

    value: str
    file: str
    row: int

    def __str__(self) -> str:
        return f"{self.value[:40]!r} ({self.file}, row {self.row})"


def cleaned(texts: pa.Array, is_text: bool) -> pa.Array:
    """The values without the spaces around them, and null where they are missing."""
    texts = pc.utf8_trim_whitespace(texts)
    missing = pc.equal(texts, "") if is_text else pc.is_in(texts, pa.array(_MISSING))
    return pc.if_else(missing, None, texts) if missing.true_count else texts


def parsed(texts: pa.Array, target: pa.DataType) -> pa.Array:
    """The values in a type that `Evidence` found to hold them all."""
    if target == TEXT:
        codes = texts.dictionary_encode()
        is_clean = cleaned(codes.dictionary, True).equals(codes.dictionary)
        return codes if is_clean else cleaned(texts, True).dictionary_encode()
    if target == pa.string():
        return cleaned(texts, True)
    if target == pa.null():
        return pa.nulls(len(texts))
    if target == pa.float64() or pa.types.is_integer(target):
        if (numbers := _cast(texts, target)) is not None:
            return numbers
        return pc.utf8_ltrim(cleaned(texts, False), "+").cast(target)
    return cleaned(texts, False).cast(target)


def _numbers(texts: pa.Array, target: pa.DataType) -> pa.Array | None:
    """The values as numbers, or None unless all are numbers or missing."""
    numbers = _cast(texts, target)
    return _cast(cleaned(texts, False), target) if numbers is None else numbers


def _cast(texts: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        texts[:32].cast(target)  # a cast that fails is slow
        return texts.cast(target)
    except pa.ArrowInvalid:
        return None


class Evidence:
    """The forms that a column's values take, with an example of each."""

    def __init__(self, name: str, is_label: bool, fitted: Kind | None) -> None:
        self.name, self.is_label, self.fitted = name, is_label, fitted
        self.forms: dict[str, Example] = {}
        self._known = pa.array([], pa.string())

    def extend(self, forms: Mapping[str, Example], start: int) -> None:
        """Take in the forms found in later rows, which were counted from `start`."""
        for form, example in forms.items():
            self.forms.setdefault(form, example._replace(row=start + example.row))

    def add(self, texts: pa.Array, span: Span, separator: str) -> None:
        """Take in some more values of one file, which has this separator."""
        if not self.forms:  # a few values mostly make the rest a quick check
            self._classify(texts[:_FIRST_VALUES], span, separator)
        if not self._is_settled(texts):
            self._classify(texts, span, separator)

    def _is_settled(self, texts: pa.Array) -> bool:
        """Whether it is quick to see that these values cannot change the type."""
        forms = self.forms
        if self.fitted == "text" or (self.is_label and "text" in forms):
            return True
        if "number" in forms and not self.is_label:
            return _numbers(texts, pa.float64()) is not None
        if "integer" in forms and (whole := _cast(texts, pa.int64())) is not None:
            signs_known = "negative" in forms or not pc.less(whole, 0).true_count
            return signs_known and whole.cast(pa.string()).equals(texts)
        return False

    def _classify(self, texts: pa.Array, span: Span, separator: str) -> None:
        def note(form: str, value: str) -> None:
            if form not in self.forms:
                row = pc.index(pc.utf8_trim_whitespace(texts), value).as_py()
                self.forms[form] = Example(value, span.name, span.start + row + 1)

        new = texts.unique()
        known = pc.is_in(new, self._known)
        if not known.false_count:
            return
        new = new.filter(pc.invert(known))
        if len(self._known) < _MOST_KNOWN:
            self._known = pa.concat_arrays([self._known, new[:_MOST_KNOWN]])
        left = cleaned(new, False).drop_null()
        for form, pattern in _FORMS.items():
            if not len(left):
                break
            if form == "grouped" and separator != ";":  # the sign of decimal commas
                continue
            matches = pc.match_substring_regex(left, f"^({pattern})$")
            if not matches.true_count:
                continue
            found, left = left.filter(matches), left.filter(pc.invert(matches))
            note(form, found[0].as_py())
            for detail, value in _details(form, found):
                note(detail, value)

    def decide(self, strict: bool) -> pa.DataType:
        """The type. If `strict`, what may be numbers is not taken for text."""
        forms = set(self.forms)
        if self.fitted == "text":
            return pa.string()
        if not forms:
            return pa.null()
        if forms == {"boolean"}:
            return pa.bool_()
        unit = "ns" if "nanoseconds" in forms else "us"
        if forms <= {"zoned", "nanoseconds"}:
            return pa.timestamp(unit, "UTC")
        if forms <= {"date", "clock", "nanoseconds"}:
            return pa.timestamp(unit) if "clock" in forms else pa.date32()
        as_label = self.is_label and self.fitted is None
        if forms <= _NUMERIC:
            return self._numeric(as_label, strict)
        if as_label or (forms <= {"text", "boolean"} and self.fitted is None):
            return pa.string()
        raise self._refusal()

    def _numeric(self, as_label: bool, strict: bool) -> pa.DataType:
        forms = set(self.forms)
        too_long = "long" in forms or {"negative", "unsigned"} <= forms
        unclear = "grouped" in forms and "number" not in forms
        if as_label and (too_long or unclear or forms & {"padded", "spelled"}):
            return pa.string()
        if unclear:
            raise DataError(
                f"Column {self.name!r} holds {self.forms['grouped']}, whose point may "
                "mark thousands in a file with semicolons. Save the file with commas "
                "between its columns, and without marks for thousands."
            )
        if "padded" in forms and strict and not self.fitted and "number" not in forms:
            raise DataError(
                f"Column {self.name!r} holds {self.forms['padded']}, which may be a "
                f"code or a number. Write C({self.name}) for codes, or save the "
                "numbers without leading zeros."
            )
        if too_long or "number" in forms:
            return pa.float64()
        return pa.uint64() if "unsigned" in forms else pa.int64()

    def _refusal(self) -> DataError:
        forms = self.forms
        factor = "" if self.fitted else f", or write C({self.name}) if it is a factor"
        if "formatted" in forms:
            return DataError(
                f"Column {self.name!r} holds {forms['formatted']}, which is not a "
                "plain number or date. Save numbers as 1234.5, with a decimal point "
                f"and no units, and dates as 2024-01-31{factor}."
            )
        usual = [form for form in forms if form in _NUMERIC | _TIMES]
        if not usual:
            return DataError(
                f"Column {self.name!r} holds the text {forms['text']}, but was of kind "
                f"{self.fitted} in the fit. Correct or empty that cell."
            )
        family = _NUMERIC if usual[0] in _NUMERIC else {"nanoseconds"}
        odd = next(form for form in forms if form not in family and form != usual[0])
        return DataError(
            f"Column {self.name!r} holds both {forms[usual[0]]} and {forms[odd]}. "
            f"Correct or empty the cells of the wrong kind{factor}."
        )


def _details(form: str, found: pa.Array) -> list[tuple[str, str]]:
    """Finer forms: the integers' range, and numbers that would not print back."""
    patterns = {}
    if form in ("integer", "padded"):
        patterns = {"negative": "^-", "spelled": r"^\+"}
    elif form in ("grouped", "number"):
        # As codes, 1.10 is not 1.1, and 1E3 is not 1000.
        patterns = {"spelled": r"\.\d+0$|^[-+]?0\d|^\+|E|\d{16}\."}
    elif form in ("clock", "zoned"):
        patterns = {"nanoseconds": r"\.\d{7}"}
    details = []
    for detail, pattern in patterns.items():
        if len(hits := found.filter(pc.match_substring_regex(found, pattern))):
            details.append((detail, hits[0].as_py()))
    if form in ("integer", "padded"):
        long = pc.utf8_ltrim(found.filter(pc.greater(pc.binary_length(found), 18)), "+")
        if _cast(long, pa.int64()) is None:
            fits = _cast(long, pa.uint64()) is not None
            details.append(("unsigned" if fits else "long", long[0].as_py()))
    return details
