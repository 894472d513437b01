"""Comparisons and ``in``: exact for integers, and on the dictionary for text."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastglm.expressions import times
from fastglm.expressions.arrays import Mask, numbers, present, values, wrap
from fastglm.expressions.kinds import kind_of

# NumPy and Arrow give these the same names.
_NAMES = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}


def compare(symbol: str, a: pa.Array, b: pa.Array) -> pa.Array:
    """``a symbol b``, null where either is missing. One row stands for a constant."""
    kinds = kind_of(a.type), kind_of(b.type)
    if None in kinds:
        return pa.nulls(len(b) if len(a) == 1 else len(a), pa.bool_())
    if kinds == ("text", "text"):
        return _compare_text(getattr(pc, _NAMES[symbol]), a, b)
    if "time" in kinds:
        x, y = times.comparable(a, b)
    elif kinds == ("integer", "number"):
        x, y = _integers_and_floats(values(a), numbers(b))
    elif kinds == ("number", "integer"):
        y, x = _integers_and_floats(values(b), numbers(a))
    elif "number" in kinds:
        x, y = numbers(a), numbers(b)
    else:
        x, y = values(a), values(b)
    return wrap(getattr(np, _NAMES[symbol])(x, y), both(present(a), present(b)))


def member(array: pa.Array, choices: tuple[Any, ...]) -> pa.Array:
    """Whether each value is among the choices, null where it is missing."""
    kind = kind_of(array.type)
    found = np.zeros(len(array), np.bool_)
    if kind == "text":
        listed = pa.array(choices, pa.string())
        found = values(_by_entry(lambda texts: pc.is_in(texts, listed), array))
    elif kind == "time":
        for choice in choices:
            found |= np.equal(*times.comparable(array, pa.array([choice])))
    elif kind:
        data = numbers(array) if kind == "number" else values(array)
        data = data.view(np.uint8) if kind == "boolean" else data
        found = np.isin(data, _representable(choices, data.dtype))
    return wrap(found, present(array))


def both(a: Mask, b: Mask) -> Mask:
    """``a & b``, without NumPy's slow loop for a mask of one row."""
    if len(a) == 1 and a[0]:
        return b
    return a if len(b) == 1 and b[0] else a & b


def as_text(array: pa.Array) -> pa.Array:
    """Plain strings, for text of any layout and for the entries of a dictionary."""
    if pa.types.is_dictionary(array.type):
        return as_text(array.dictionary).take(array.indices)
    if pa.types.is_floating(array.type):
        array = wrap(values(array), present(array))
    return array if pa.types.is_large_string(array.type) else array.cast(pa.string())


def _by_entry(test: Callable[[pa.Array], pa.Array], texts: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(texts.type):
        return test(as_text(texts.dictionary)).take(texts.indices)
    return test(as_text(texts))


def _compare_text(test: Callable[..., pa.Array], a: pa.Array, b: pa.Array) -> pa.Array:
    if len(b) == 1:
        return _by_entry(lambda texts: test(texts, as_text(b)[0]), a)
    if len(a) == 1:
        return _by_entry(lambda texts: test(as_text(a)[0], texts), b)
    return test(as_text(a), as_text(b))


def _integers_and_floats(
    integers: NDArray[Any], floats: NDArray[np.float64]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A pair that compares as these do, though floats skip integers past 2**53."""
    rounded = integers.astype(np.float64)
    if not (np.abs(rounded if len(rounded) == 1 else floats) >= 2.0**53).any():
        return rounded, floats
    # Rounding keeps order, so only ties are in doubt. Halves of 32 bits are exact.
    wide = integers if integers.dtype == np.uint64 else integers.astype(np.int64)
    low = wide & 0xFFFFFFFF
    gap = ((wide - low).astype(np.float64) - floats) + low
    return np.where(rounded == floats, gap, rounded - floats), np.zeros(1)


@functools.lru_cache(maxsize=64)
def _representable(choices: tuple[Any, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The choices that a value of this type can equal."""
    if dtype.kind == "f":
        return np.array([v for v in choices if float(v) == v], dtype)
    span = np.iinfo(dtype)
    whole = [int(v) for v in choices if span.min <= v <= span.max and v == int(v)]
    return np.array(whole, dtype)
