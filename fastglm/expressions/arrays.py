"""Between Arrow and NumPy by their buffers, as pyarrow's own routes import pandas."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Mask: TypeAlias = NDArray[np.bool_]


def numbers(array: pa.Array | pa.ChunkedArray) -> NDArray[np.float64]:
    """The values as float64, with NaN for null; a read-only view where possible."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_decimal(array.type):  # Arrow's direct cast is not correctly rounded.
        array = array.cast(pa.string()).cast(pa.float64())
    result = values(array).astype(np.float64, copy=False)
    return np.where(valid(array), result, np.nan) if array.null_count else result


def values(array: pa.Array) -> NDArray[Any]:
    """Numbers, booleans or a time's ticks in their own width; arbitrary where null."""
    kind = array.type
    if pa.types.is_null(kind):
        return np.zeros(len(array), np.bool_)
    if pa.types.is_boolean(kind):
        return _bits(array, 1)
    if pa.types.is_floating(kind):
        letter = "f"
    elif pa.types.is_unsigned_integer(kind):
        letter = "u"
    elif pa.types.is_signed_integer(kind) or pa.types.is_temporal(kind):
        letter = "i"
    else:
        raise TypeError(f"An array of {kind} does not hold numbers.")
    dtype = np.dtype(f"{letter}{kind.byte_width}")
    if not len(array):
        return np.empty(0, dtype)
    start = array.offset * dtype.itemsize
    view = np.frombuffer(array.buffers()[1], dtype, len(array), start)
    view.flags.writeable = False
    return view


def valid(array: pa.Array) -> Mask:
    """Where the array is not null."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _bits(array, 0)


def present(array: pa.Array) -> Mask:
    """Where the array is neither null nor NaN."""
    if pa.types.is_floating(array.type):
        return valid(array) & ~np.isnan(values(array))
    if pa.types.is_dictionary(array.type):
        known = present(array.dictionary)
        if not known.all():
            return present(wrap(known, known).take(array.indices))
    return valid(array)


def wrap(data: NDArray[Any], known: Mask | None = None) -> pa.Array:
    """An Arrow array on the data, null outside ``known``."""
    bitmap = None
    if known is not None and not known.all():
        bitmap = _packed(np.broadcast_to(known, data.shape))
    flags = data.dtype == np.bool_
    body = _packed(data) if flags else pa.py_buffer(np.ascontiguousarray(data))
    kind = pa.from_numpy_dtype(data.dtype)
    return pa.Array.from_buffers(kind, len(data), [bitmap, body])


def _packed(flags: Mask) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _bits(array: pa.Array, buffer: int) -> Mask:
    if not len(array):
        return np.empty(0, np.bool_)
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first)
    bits = np.unpackbits(packed, count=skip + len(array), bitorder="little")
    return bits[skip:].view(np.bool_)
