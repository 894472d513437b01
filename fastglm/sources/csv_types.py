"""The type of a CSV column, decided from all of its values."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fastglm.errors import DataError
from fastglm.expressions import Kind
from fastglm.sources.chunks import Span

# Missing in a column of numbers, booleans or times. In text, only an empty cell is.
_MISSING = ["", *r"NA N/A n/a #N/A <NA> NaN nan NULL null None NaT \N".split()]  # noqa: SIM905

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_PART = rf"(\d{{1,4}}|{_MONTH})"
_CLOCK = r"\d{4}-\d\d-\d\d[T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?"
_EXPONENT = r"([eE][-+]?\d+)?"
# The first form that matches is a value's form.
_FORMS = {
    "integer": r"[-+]?\d+",
    "grouped point": r"-?[1-9]\d?\d?\.\d{3}",
    "grouped comma": r"-?[1-9]\d?\d?,\d{3}",
    "point": rf"[-+]?(\d+\.\d*|\.\d+){_EXPONENT}",
    "comma": rf"[-+]?\d*,\d+{_EXPONENT}",
    "exponent": rf"[-+]?(\d+{_EXPONENT}|(?i:inf|infinity))",
    "boolean": "(?i:true|false)",
    "date": r"\d{4}-\d\d-\d\d",
    "clock": _CLOCK,
    "zoned": _CLOCK + r"(Z|[-+]\d\d(:?\d\d)?)",
    "other date": rf"({_PART}[-/.]{_PART}[-/.]|\d\d? ?{_MONTH} ?|{_MONTH} \d\d?,? )"
    r"\d{1,4}([T ]\d\d?:\d\d.*)?",
    "formatted": r"[-+−–(]?\s?[$€£¥]?[-−]?[.,]?\d[\d.,'’/:\x{a0}\x{202f} ]*"
    rf"{_EXPONENT}\s?[-%$€£¥)]?",
    "text": "(?s:.*)",
}
_POINTS, _COMMAS = {"point", "grouped point"}, {"comma", "grouped comma"}
_NUMBERS = {"integer", "exponent", *_POINTS, *_COMMAS}
# Traits of values that bear on their type. As codes, 1.10 is not 1.1, nor 1E3 1000.
_TRAITS = {
    "negative": "^-",
    "padded": r"^[-+]?0\d+$",
    "spelled": r"[.,]\d+0$|^[-+]?0\d|^\+|E|\d{16}[.,]",
    "nanoseconds": r":\d\d\.\d{7}",
    "short year": r"^(\D|\d{1,3}(\D|$))*$",
}
_DATE_FORMATS = [
    day + clock
    for day in (
        *(m.join(o) for m in "/.-" for o in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
        *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y"),
    )
    for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]


class ColumnType(NamedTuple):
    """A type that holds all of a column's values, and the format of its dates."""

    name: str
    type: pa.DataType
    date_format: str | None = None

    def parse(self, cells: pa.Array) -> pa.Array:
        """The values of some text, or of what `Evidence.add` made of it."""
        if self.type == pa.null():
            return pa.nulls(len(cells))
        if cells.type != pa.string():
            return cells.cast(self.type, safe=False)
        cells = _cleaned(cells, self.type == pa.string())
        if self.date_format:
            cells = pc.strptime(cells, self.date_format, "us")
        elif self.type in (pa.float64(), pa.int64(), pa.uint64()):
            cells = pc.replace_substring(pc.utf8_ltrim(cells, "+"), ",", ".")
        try:
            return cells.cast(self.type)
        except pa.ArrowInvalid as error:  # such as 2024-02-31
            raise DataError(f"Correct the CSV column {self.name!r}: {error}.") from None


def _cleaned(texts: pa.Array, is_text: bool = False) -> pa.Array:
    """The values without the spaces around them, and null where they are missing."""
    texts = pc.utf8_trim_whitespace(texts)
    missing = pc.equal(texts, "") if is_text else pc.is_in(texts, pa.array(_MISSING))
    return pc.if_else(missing, None, texts) if missing.true_count else texts


def _cast(texts: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        texts[:32].cast(target)  # a cast that fails is slow
        return texts.cast(target)
    except pa.ArrowInvalid:
        return None


class Example(NamedTuple):
    """The first value of some form or trait, and its place."""

    value: str
    file: str
    row: int

    def __str__(self) -> str:
        return f"{self.value[:40]!r} ({self.file}, row {self.row})"


@dataclass(frozen=True)
class Evidence:
    """What is known of a column. `decimal` and `date_format` are the user's.

    `seen` has an example of each form and trait, and of what each date format misreads.
    """

    name: str
    is_label: bool
    fitted: Kind | None
    decimal: str | None
    date_format: str | None
    seen: dict[str, Example] = field(default_factory=dict)

    @property
    def forms(self) -> set[str]:
        return self.seen.keys() & _FORMS.keys()

    @property
    def formats(self) -> list[str]:
        """The date formats that read every value so far."""
        usual = _DATE_FORMATS if self.forms == {"other date"} else []
        tried = [self.date_format] if self.date_format else usual
        return [format_ for format_ in tried if format_ not in self.seen]

    def add(self, texts: pa.Array, span: Span, delimiter: str) -> pa.Array:
        """Take in some values, and return them, as numbers if that loses nothing."""
        if self.fitted == "text" or (self.is_label and "text" in self.seen):
            return texts
        if not self.seen:  # a few values mostly make the rest a quick check
            self._classify(texts[:64], span, delimiter)
        if numbers := self._usual_numbers(texts):
            return numbers
        self._classify(texts, span, delimiter)
        return texts

    def _usual_numbers(self, texts: pa.Array) -> pa.Array | None:
        """The numbers, if it is quick to see that they cannot change the type."""
        seen = self.seen
        if self.formats or not self.forms <= _NUMBERS:
            return None
        if seen.keys() & {"point", "comma"} and not self.is_label:
            if "comma" in seen and not pc.match_substring(texts, ".").true_count:
                texts = pc.replace_substring(texts, ",", ".")
            elif "point" not in seen:
                return None
            return _cast(texts, pa.float64()) or _cast(_cleaned(texts), pa.float64())
        if "integer" not in seen or not (whole := _cast(texts, pa.int64())):
            return None
        signs_known = "negative" in seen or not pc.less(whole, 0).true_count
        return whole if signs_known and whole.cast(pa.string()).equals(texts) else None

    def _classify(self, texts: pa.Array, span: Span, delimiter: str) -> None:
        def note(form: str, values: pa.Array) -> None:
            if len(values) and form not in self.seen:
                row = span.start + pc.index(_cleaned(texts), values[0]).as_py()
                self.seen[form] = Example(values[0].as_py(), span.name, row + 1)

        left = new = _cleaned(texts.unique()).drop_null()
        # The forms that this file's delimiter, or the user's decimal mark, rule out.
        decimal = self.decimal or {",": ".", ";": ","}.get(delimiter)
        ruled_out = {".": {*_COMMAS, "grouped point"}, None: {"grouped point"}}
        for form, pattern in _FORMS.items():
            if len(left) and form not in ruled_out.get(decimal, ()):
                matches = pc.match_substring_regex(left, f"^({pattern})$")
                found, left = left.filter(matches), left.filter(pc.invert(matches))
                note(form, found)
                if form == "integer":
                    long = found.filter(pc.greater(pc.binary_length(found), 18))
                    if _cast(digits := pc.utf8_ltrim(long, "+"), pa.int64()) is None:
                        note("unsigned" if _cast(digits, pa.uint64()) else "long", long)
        if self.forms != {"text"} or self.date_format:
            for trait in _TRAITS.keys() - self.seen.keys():
                note(trait, new.filter(pc.match_substring_regex(new, _TRAITS[trait])))
        times = {f: pc.strptime(new, f, "us", error_is_null=True) for f in self.formats}
        for format_ in times:
            note(format_, new.filter(times[format_].is_null()))
        if len(rivals := [times[format_] for format_ in self.formats]) > 1:
            note("swappable", new.filter(pc.not_equal(*rivals[:2])))

    def decide(self, is_term: bool, is_compared: bool, has_commas: bool) -> ColumnType:
        """The type, or an error if the column is ambiguous or of mixed kinds.

        `has_commas` says that some column shows the decimal mark to be a comma.
        """
        formats = self.formats if self.forms and self.fitted != "text" else []
        if "short year" in self.seen:  # %Y would read 24 as the year 24
            formats = [format_ for format_ in formats if "%Y" not in format_]
        if len(formats) == 1 or (formats and "swappable" not in self.seen):
            time = pa.timestamp("us", "UTC" if "%z" in formats[0] else None)
            has_clock = any(code in formats[0] for code in ("%H", "%I", "%T", "%R"))
            return ColumnType(self.name, time if has_clock else pa.date32(), formats[0])
        forms, is_code = self.forms, self.is_label and self.fitted is None
        is_words = forms <= {"text", "boolean"} and self.fitted is None
        if self.fitted == "text" or not forms:
            kind = pa.string() if self.fitted == "text" else pa.null()
        elif forms == {"boolean"}:
            kind = pa.bool_()
        elif forms == {"zoned"} or forms <= {"date", "clock"}:
            unit = "ns" if "nanoseconds" in self.seen else "us"
            time = pa.timestamp(unit, "UTC" if "zoned" in forms else None)
            kind = pa.date32() if forms == {"date"} else time
        elif forms <= _NUMBERS:
            kind = self._numeric(is_code, is_term, has_commas)
        elif is_words or (is_code and not (is_compared and forms == {"other date"})):
            kind = pa.string()
        else:
            raise self._refusal()
        return ColumnType(self.name, kind)

    def _numeric(self, is_code: bool, is_term: bool, has_commas: bool) -> pa.DataType:
        forms, seen = self.forms, self.seen
        too_long = "long" in seen or {"negative", "unsigned"} <= seen.keys()
        marks = [form for form in seen if form in _POINTS | _COMMAS]
        commas = has_commas or self.decimal == "," or "comma" in forms
        expected = _COMMAS if commas else _POINTS if "point" in forms else set()
        is_unclear = not expected.issuperset(marks)
        if is_code and (too_long or is_unclear or "spelled" in seen):
            return pa.string()
        if is_unclear:
            examples = " and ".join(str(seen[mark]) for mark in marks)
            raise DataError(
                f"Column {self.name!r} holds {examples}, which may mark thousands. Use "
                'only a decimal mark: csv={"decimal": "."} or csv={"decimal": ","}.'
            )
        if "padded" in seen and forms == {"integer"} and is_term and not self.fitted:
            raise DataError(
                f"Column {self.name!r} holds {seen['padded']}, which may be a code or "
                f"a number. Write C({self.name}) for codes, or save the numbers "
                "without leading zeros."
            )
        if too_long or forms != {"integer"}:
            return pa.float64()
        return pa.uint64() if "unsigned" in seen else pa.int64()

    def _refusal(self) -> DataError:
        seen, forms = self.seen, [form for form in self.seen if form in _FORMS]
        odd = [f for f in forms[1:] if not {f, forms[0]} <= _NUMBERS]
        first, advice = seen[forms[0]], "Correct or empty the odd cells"
        if forms == ["other date"]:
            held = f"{seen.get('swappable', first)}, and its dates have no one reading"
            advice = 'Give their format, as in csv={"date_format": "%d/%m/%Y"}'
        elif "formatted" in forms:
            held = f"{seen['formatted']}, which is not a plain number or date"
            advice = 'Write 1234.5, with no unit, or 1234,5 with csv={"decimal": ","}'
        elif odd:
            held = f"both {first} and {seen[odd[0]]}"
        else:
            held = f"{first}, but was of kind {self.fitted} in the fit"
        factor = "" if self.fitted else f", or write C({self.name}) if it is a factor"
        return DataError(f"Column {self.name!r} holds {held}. {advice}{factor}.")
