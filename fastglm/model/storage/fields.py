"""Values as standard JSON, and back with their types, shapes and ranges checked.

A reader raises `ValueError`, which `load` reports as a damaged file.
"""

import base64
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

T = TypeVar("T")
# A length along each axis; None allows any.
Shape = Sequence[int | None]

_WORDS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_LABELS = {
    "text": (pa.string(), str),
    "integer": (pa.int64(), int),
    "unsigned": (pa.uint64(), int),
    "number": (pa.float64(), float),
    "boolean": (pa.bool_(), bool),
}


def expect(condition: object, fault: str) -> None:
    """Refuse the file unless the condition holds."""
    if not condition:
        raise ValueError(fault)


def typed(value: Any, kind: type[T]) -> T:
    """The value, which must have exactly this type."""
    expect(type(value) is kind, f"{value!r:.40} stands where a {kind.__name__} belongs")
    return value


def listed(values: Any, kind: type[T]) -> tuple[T, ...]:
    """A list whose items all have one type."""
    return tuple(typed(value, kind) for value in typed(values, list))


def counts(values: Any) -> dict[str, int]:
    """Whole numbers by name."""
    return {name: typed(count, int) for name, count in typed(values, dict).items()}


def write_number(value: float) -> float | str:
    """A float, or the word for one that JSON lacks."""
    return float(value) if math.isfinite(value) else str(float(value))


def read_number(value: Any) -> float:
    """The inverse of `write_number`."""
    if isinstance(value, str) and value in _WORDS:
        return _WORDS[value]
    return float(value) if type(value) is int else typed(value, float)


def write_array(values: Any) -> Any:
    """Floats, as nested lists."""
    array = np.asarray(values, float)
    out, odd = array.astype(object), ~np.isfinite(array)
    out[odd] = [str(value) for value in array[odd].tolist()]
    return out.tolist()


def read_array(values: Any, name: str, shape: Shape, finite: bool = True) -> np.ndarray:
    """The inverse of `write_array`."""
    array = np.array(typed(values, list), object).astype(float)
    fits = array.ndim == len(shape) and all(
        wanted in (None, found) for wanted, found in zip(shape, array.shape)
    )
    expect(fits, f"{name} has the wrong shape")
    expect(not finite or np.isfinite(array).all(), f"{name} is not finite")
    return array


def read_places(values: Any, name: str, start: int, stop: int) -> np.ndarray:
    """Distinct indices from `start` up to, but without, `stop`."""
    places = listed(values, int)
    expect(all(start <= at < stop for at in places), f"{name} is out of range")
    expect(len(set(places)) == len(places), f"{name} repeats a place")
    return np.array(places, np.intp)


def write_square(matrix: np.ndarray) -> str:
    """A matrix as Base64, which is half as long as digits, and far quicker."""
    return base64.b64encode(matrix.astype("<f8").tobytes()).decode()


def read_square(text: Any, size: int) -> np.ndarray:
    """The inverse of `write_square`."""
    data = base64.b64decode(typed(text, str), validate=True)
    expect(len(data) == 8 * size * size, "the covariance has the wrong shape")
    return np.frombuffer(data, "<f8").astype(float).reshape(size, size)


def write_labels(labels: pa.Array) -> dict[str, Any]:
    """A factor's labels with their type. Null is the level of missing values."""
    (name,) = (name for name, (kind, _) in _LABELS.items() if kind == labels.type)
    values = labels.to_pylist()
    if name == "number":
        values = [None if value is None else write_number(value) for value in values]
    return {"type": name, "values": values}


def read_labels(field: Any) -> pa.Array:
    """The inverse of `write_labels`."""
    stored, kind = _LABELS[field["type"]]
    values = [
        v if v is None else read_number(v) if kind is float else typed(v, kind)
        for v in typed(field["values"], list)
    ]
    expect(len(set(values)) == len(values), "a factor repeats a level")
    return pa.array(values, stored)


def write_constant(value: object) -> Any:
    """A level that a formula names. Infinity is wrapped, so that it is not text."""
    infinite = isinstance(value, float) and not math.isfinite(value)
    return {"number": str(value)} if infinite else value


def read_constant(field: Any) -> object:
    """The inverse of `write_constant`."""
    expect(not isinstance(field, list), "a list stands where a level belongs")
    return read_number(field["number"]) if isinstance(field, dict) else field
