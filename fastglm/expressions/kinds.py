"""The kind of an expression's values, known before any row is read."""

import re
import typing
from collections.abc import Mapping, Sequence
from datetime import datetime

import pyarrow as pa

from fastglm.errors import FormulaError, suggestion
from fastglm.expressions import tree
from fastglm.expressions.syntax import shown
from fastglm.expressions.tree import Call, Column, Expr, Literal, unparse

Kind = typing.Literal["number", "integer", "boolean", "text", "time", "duration"]

# From the narrowest to the widest.
_NUMERIC: tuple[Kind, ...] = ("boolean", "integer", "number")
_LITERALS: dict[type, Kind] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
}
_WORDS = {
    "number": "a number",
    "integer": "a number",
    "boolean": "a boolean",
    "text": "text",
    "time": "a date or time",
    "duration": "a duration",
}
# For each function of one argument that is not arithmetic: what it takes, and gives.
_SIGNATURES: dict[str, tuple[tuple[Kind, ...], Kind]] = {
    **dict.fromkeys(tree.CALENDAR, (("time",), "integer")),
    "days": (("time", "duration"), "number"),
    "nfc": (("text",), "text"),
    "rank": (("text",), "integer"),
    "as_number": (("text", *_NUMERIC), "number"),
    "as_integer": (("text", *_NUMERIC), "integer"),
    "as_boolean": (("text", *_NUMERIC), "boolean"),
    "as_time": (("text", "time"), "time"),
}


def kind_of(arrow_type: pa.DataType) -> Kind | None:
    """The kind of an Arrow type, or None for the null type and unsupported ones."""
    types = pa.types
    if types.is_floating(arrow_type) or types.is_decimal(arrow_type):
        return "number"
    if types.is_integer(arrow_type):
        return "integer"
    if types.is_boolean(arrow_type):
        return "boolean"
    if types.is_date(arrow_type) or types.is_timestamp(arrow_type):
        return "time"
    if types.is_duration(arrow_type):
        return "duration"
    texts = (pa.string(), pa.large_string(), pa.string_view())
    return "text" if types.is_dictionary(arrow_type) or arrow_type in texts else None


def result_kind(expr: Expr, kinds: Mapping[str, Kind | None]) -> Kind:
    """The kind of the result; a `FormulaError` if the columns do not suit their use.

    A column of kind None holds only nulls, and suits any use.
    """
    return known_kind(expr, kinds) or "number"


def require_condition(expr: Expr, kinds: Mapping[str, Kind | None]) -> None:
    """Refuse an expression that is not true or false."""
    kind = known_kind(expr, kinds)
    if kind not in ("boolean", None):
        example = {"text": "== 'a'", "time": ">= '2024-01-31'"}.get(str(kind), "!= 0")
        raise FormulaError(
            f"{_shown(expr)} is {_WORDS[str(kind)]}, where a condition is needed: "
            f"compare it with a value, as in x {example}."
        )


def require_number(name: str, expr: Expr, kinds: Mapping[str, Kind | None]) -> None:
    """Refuse a term, an offset or a weight whose values are not numbers."""
    kind, text = result_kind(expr, kinds), unparse(expr)
    if kind in _NUMERIC:
        return
    held, advice = {
        "text": ("text", "a number"),
        "time": (
            "dates or times",
            f"days({text}) for a trend, C({text}) for levels, or year() or month()",
        ),
        "duration": ("durations", f"days({text})"),
    }[kind]
    raise FormulaError(
        f"{name} must be a number, but {text} holds {held}. Use {advice}."
    )


def moment(text: str) -> datetime:
    """The date or time that ISO text spells. A month stands for its first day."""
    is_month = re.fullmatch(r"\d{4}-\d\d", text)
    try:
        return datetime.fromisoformat(f"{text}-01" if is_month else text)
    except ValueError:
        raise FormulaError(
            f"{shown(text)} is not a date or time: write it as '2024-01-31' or "
            "'2024-01-31 18:30:00'."
        ) from None


def known_kind(expr: Expr, kinds: Mapping[str, Kind | None]) -> Kind | None:
    """As `result_kind`, but None for a result that has no kind but missing."""
    if isinstance(expr, Literal):
        return _LITERALS.get(type(expr.value))
    if isinstance(expr, Column):
        if expr.name not in kinds:
            hint = " For infinity, write np.inf." if expr.name.lower() == "inf" else ""
            raise FormulaError(
                f"There is no column {expr.name!r}."
                f"{hint or suggestion(expr.name, kinds)}"
            )
        return kinds[expr.name]
    name, args = expr.name, expr.args
    if name in tree.LOGIC:
        for arg in args:
            require_condition(arg, kinds)
        return "boolean"
    if name == "if_else":
        require_condition(args[0], kinds)
        args = args[1:]
    if name == "rank":
        args = args[:1]
    if name in tree.MEMBERSHIP:
        args = (args[0], *map(Literal, typing.cast(Literal, args[1]).value))
    return _call_kind(expr, [(arg, known_kind(arg, kinds)) for arg in args])


def _call_kind(call: Call, args: Sequence[tuple[Expr, Kind | None]]) -> Kind | None:
    known = [(arg, kind) for arg, kind in args if kind]
    if call.name == "is_null":
        return "boolean"
    if call.name in ("if_else", "fill_null"):
        return _shared(call, known)
    if call.name in tree.COMPARISONS + tree.MEMBERSHIP:
        _shared(call, known)
        return "boolean"
    kinds = {kind for _, kind in known}
    if call.name == "-" and "time" in kinds and kinds <= {"time", "text"}:
        _shared(call, known)
        return "duration"
    taken, given = _SIGNATURES.get(call.name, (_NUMERIC, "number"))
    for arg, kind in known:
        if kind not in taken:
            raise FormulaError(
                f"{_shown(call)} needs {_WORDS[taken[0]]}, but {_shown(arg)} is "
                f"{_WORDS[kind]}.{_advice(kind)}"
            )
    return "integer" if call.name in tree.EXTREMES and "number" not in kinds else given


def _advice(kind: Kind) -> str:
    return {
        "time": " Use days, year, month, weekday or hour of it.",
        "duration": " Use days() of it, which is a number.",
    }.get(kind, "")


def _shared(call: Call, known: Sequence[tuple[Expr, Kind]]) -> Kind | None:
    """The one kind in which values are compared, or chosen among."""
    if not known:
        return None
    for arg, kind in known:
        if kind == "duration":
            raise FormulaError(
                f"{_shown(call)} cannot use the duration {_shown(arg)}.{_advice(kind)}"
            )
    lead, lead_kind = next((pair for pair in known if pair[1] == "time"), known[0])
    for arg, kind in known:
        if lead_kind == "time" and kind == "text" and isinstance(arg, Literal):
            moment(arg.value)
        elif kind != lead_kind and not (kind in _NUMERIC and lead_kind in _NUMERIC):
            raise FormulaError(
                f"{_shown(call)} mixes kinds: {unparse(lead)[:80]} is "
                f"{_WORDS[lead_kind]}, but {unparse(arg)[:80]} is {_WORDS[kind]}. "
                "Write text, categories and dates in quotes, and numbers without."
            )
    if lead_kind in _NUMERIC:
        return max((kind for _, kind in known), key=_NUMERIC.index)
    return lead_kind


def _shown(expr: Expr) -> str:
    return shown(unparse(expr))
