"""Hashes of values that are the same in every process and every release.

Splits, folds and samples depend on these bits, so the constants must never change.
"""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fastglm.errors import DataError
from fastglm.expressions.text import composed
from fastglm.jit import ordered_kernel

Hashes = npt.NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MISSING = np.uint64(0x6A09E667F3BCC908)
_FRACTION = np.uint64(0xBB67AE8584CAA73B)
_TEXT = np.uint64(0x3C6EF372FE94F82B)
# Its top bit is clear, so that it permutes the integers from 2**63 among themselves.
_UNSIGNED = np.uint64(0x510E527FADE682D1)
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def hash_values(array: pa.Array) -> Hashes:
    """A hash of each value, whatever its width, unit, encoding or Unicode form.

    7 and 7.0 are equal.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if array.null_count == len(array):
        return np.full(len(array), _MISSING)
    hashes = _hash_present(array)
    if array.null_count:
        hashes[array.is_null().to_numpy(zero_copy_only=False)] = _MISSING
    return hashes


def mix(a: Hashes, b: Hashes | int) -> Hashes:
    """A hash of each ordered pair, where `b` may be one integer for all."""
    other = b if isinstance(b, np.ndarray) else np.array([int(b) % 2**64], np.uint64)
    if isinstance(b, np.ndarray) and len(a) != len(b):
        raise ValueError("The two arrays of hashes differ in length.")
    return _mix(_bits(a), _bits(other))


def uniform(ids: npt.NDArray[np.int64] | Hashes, seed: int) -> npt.NDArray[np.float64]:
    """A number in [0, 1) for each id, independent between ids and between seeds."""
    return _uniform(_bits(ids), np.uint64(int(seed) % 2**64))


def _frozen(values: npt.NDArray[np.generic]) -> npt.NDArray[np.generic]:
    """A read-only view, as Arrow's are, so that each loop is compiled once."""
    view = np.ascontiguousarray(values).view()
    view.flags.writeable = False
    return view


def _bits(values: npt.NDArray[np.generic]) -> Hashes:
    wide = values if values.itemsize == 8 else values.astype(np.int64)
    return _frozen(wide).view(np.uint64)


def _raw(
    array: pa.Array, dtype: npt.DTypeLike, extra: int = 0
) -> npt.NDArray[np.generic]:
    """The array's values or offsets, with anything at all in place of its nulls."""
    end = array.offset + len(array) + extra
    return np.frombuffer(array.buffers()[1], dtype, end)[array.offset :]


def _hash_present(array: pa.Array) -> Hashes:
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        codes = array.indices.fill_null(0) if array.null_count else array.indices
        return hash_values(array.dictionary)[codes.to_numpy()]
    if types.is_uint64(kind):
        return _hash_integers(_bits(_raw(array, np.uint64)), True)
    if types.is_integer(kind) or types.is_boolean(kind):
        return _hash_integers(_bits(_raw(array.cast(pa.int64()), np.int64)), False)
    if types.is_floating(kind):
        values = _frozen(_raw(array.cast(pa.float64()), np.float64)).view(np.float64)
        return _hash_floats(values, values.view(np.uint64))
    if types.is_date(kind):
        return _hash_present(array.cast(pa.timestamp("ms")))
    if types.is_timestamp(kind) or types.is_duration(kind):
        ticks = _TICKS[kind.unit]
        seconds, rest = np.divmod(_raw(array, np.int64).view(np.int64), ticks)
        return _mix(_bits(seconds), _bits(rest * (10**9 // ticks)))
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        array = composed(array).cast(pa.large_string())
        text = np.frombuffer(array.buffers()[2] or b"", np.uint8)
        return _hash_text(_bits(_raw(array, np.int64, 1)), _frozen(text).view(np.uint8))
    raise DataError(f"Values of type {kind} cannot be keys. Use integers or text.")


@ordered_kernel
def _scramble(x: np.uint64) -> np.uint64:
    """SplitMix64's output function, a bijection of the 64-bit integers."""
    x = x + _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@ordered_kernel
def _hash_integers(bits: Hashes, unsigned: bool) -> Hashes:
    out = np.empty(len(bits), np.uint64)
    for i in range(len(bits)):
        x = bits[i]
        if unsigned and x >> np.uint64(63):  # 2**64 - 1 is not -1
            x ^= _UNSIGNED
        out[i] = _scramble(x)
    return out


@ordered_kernel
def _hash_floats(values: npt.NDArray[np.float64], bits: Hashes) -> Hashes:
    out = np.empty(len(values), np.uint64)
    for i in range(len(values)):
        x = values[i]
        if x != x:
            out[i] = _MISSING
        elif x != np.floor(x) or x < -(2.0**63) or x >= 2.0**64:
            out[i] = _scramble(bits[i] ^ _FRACTION)
        elif x < 2.0**63:
            out[i] = _scramble(np.uint64(np.int64(x)))
        else:
            out[i] = _scramble(np.uint64(x) ^ _UNSIGNED)
    return out


@ordered_kernel
def _hash_text(offsets: Hashes, text: npt.NDArray[np.uint8]) -> Hashes:
    out = np.empty(len(offsets) - 1, np.uint64)
    for i in range(len(out)):
        start, end = np.int64(offsets[i]), np.int64(offsets[i + 1])
        state = _TEXT + np.uint64(end - start) * _GOLDEN
        for first in range(start, end, 8):
            word = np.uint64(0)
            for j in range(first, min(first + 8, int(end))):
                word = (word << np.uint64(8)) | np.uint64(text[np.uint64(j)])
            state = _scramble(state ^ word)
        out[i] = state
    return out


@ordered_kernel
def _mix(a: Hashes, b: Hashes) -> Hashes:
    out = np.empty(len(a), np.uint64)
    step = 1 if len(b) == len(a) else 0
    for i in range(len(a)):
        out[i] = _scramble(_scramble(a[i]) + b[i * step] * _GOLDEN)
    return out


@ordered_kernel
def _uniform(ids: Hashes, seed: np.uint64) -> npt.NDArray[np.float64]:
    out = np.empty(len(ids))
    salt = _scramble(seed)
    for i in range(len(ids)):
        out[i] = (
            np.int64(_scramble(ids[i] * _GOLDEN ^ salt) >> np.uint64(11)) * 2.0**-53
        )
    return out
