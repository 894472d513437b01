"""The type of a partition key, from the ways in which writers spell its values."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from decimal import Decimal

import pyarrow as pa

from fastglm.expressions import Kind
from fastglm.sources.column_types import TYPE_OF_KIND

_NULLS = {"NULL", "null"}
_DIGITS = re.compile(r"-?[0-9]+")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_BOOLEAN = re.compile("true|false|True|False")
_FIXED_POINT = re.compile(r"-?(0|[1-9][0-9]*)(\.(?P<fraction>[0-9]+))?")
# As C and Rust print an exponent, and as Java does. A code such as 12E3 is neither.
_EXPONENT = re.compile(r"-?[1-9]((\.[0-9]+)?e[+-]|\.[0-9]+E-?)[0-9]{1,3}")
_NOT_FINITE = re.compile("nan|NaN|-?(inf|Infinity)")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_CLOCK = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(\.(?P<fraction>[0-9]{1,9}))?"
_TIMESTAMP = re.compile(
    rf"{_DATE.pattern}([ T]{_CLOCK}(?P<zone>Z|[+-][0-9]{{2}}(:?[0-9]{{2}})?)?)?"
)
_MICROSECOND_DIGITS = 6


def typed_key(spelled: Sequence[str | None], fitted: Kind | None) -> pa.Array:
    """A key's values in their type, or in that of the kind which it had in a fit.

    Raises `ArrowInvalid` if a value is not of that kind.
    """
    distinct = {text for text in spelled if text is not None} - _NULLS
    texts = pa.array(spelled, pa.string())
    values = pa.array([t if t in distinct else None for t in spelled], pa.string())
    if not distinct:
        is_level = fitted == "text" and texts.null_count < len(texts)
        return texts if is_level else pa.nulls(len(texts))
    candidates = _written_types(distinct)
    if fitted is None:
        for candidate in candidates:
            with suppress(pa.ArrowInvalid):  # such as the date 2024-02-30
                return values.cast(candidate)
    if fitted is None or fitted == "text":
        is_padded = not candidates and all(map(_DIGITS.fullmatch, distinct))
        return values if is_padded else texts
    if fitted == "time":
        candidates = [kind for kind in candidates if pa.types.is_temporal(kind)]
    elif fitted == "integer" or pa.int64() in candidates:
        candidates = [pa.int64(), pa.uint64()] if fitted != "boolean" else []
    else:
        candidates = []
    for candidate in candidates:
        with suppress(pa.ArrowInvalid):
            return values.cast(candidate)
    return values.cast(TYPE_OF_KIND["number" if fitted == "integer" else fitted])


def _written_types(texts: Collection[str]) -> list[pa.DataType]:
    """The types that a writer could have spelled so, the likeliest first."""
    if all(map(_INTEGER.fullmatch, texts)):
        return [pa.int64(), pa.uint64()]
    if all(map(_BOOLEAN.fullmatch, texts)):
        return [pa.bool_()]
    if all(map(_DATE.fullmatch, texts)):
        return [pa.date32()]
    stamps = [stamp for stamp in map(_TIMESTAMP.fullmatch, texts) if stamp]
    if len(stamps) == len(texts):
        digits = max(len(stamp["fraction"] or "") for stamp in stamps)
        zone = "UTC" if stamps[0]["zone"] else None
        return [pa.timestamp("ns" if digits > _MICROSECOND_DIGITS else "us", zone)]
    return [pa.float64()] if _are_floats(texts) else []


def _are_floats(texts: Collection[str]) -> bool:
    """Whether the texts are floats in their shortest form, or decimals of one scale.

    The versions 1.1 and 1.10 are neither, and so stay two levels.
    """
    finite = [text for text in texts if not _NOT_FINITE.fullmatch(text)]
    fixed = [_FIXED_POINT.fullmatch(t) for t in finite if not _EXPONENT.fullmatch(t)]
    fractions = [match["fraction"] or "" for match in fixed if match]
    if not finite or len(fractions) < len(fixed):
        return False
    is_shortest = not any(len(f) > 1 and f.endswith("0") for f in fractions)
    is_one_scale = len(set(map(len, fractions))) == 1
    return (is_shortest or is_one_scale) and all(
        Decimal(text) == Decimal(repr(float(text))) for text in finite
    )
