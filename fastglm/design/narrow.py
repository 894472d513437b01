"""A column with few distinct values, as a code for each row and a table of the values."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.expressions.arrays import valid, values, wrap
from fastglm.kernels.columns import recode
from fastglm.kernels.narrow import extremes, number_values, subtract

# A table of this many doubles fits in the processor's first cache.
MOST_VALUES = 4096
# This many draws from `MOST_VALUES` values all differ with a chance below 1e-13.
_PROBE_ROWS = 512


def narrowest(size: int) -> type[np.unsignedinteger]:
    """The narrowest type for codes below `size`."""
    return np.uint8 if size <= 2**8 else np.uint16 if size <= 2**16 else np.uint32


class NarrowColumn(NamedTuple):
    """The column `values[codes]`, of the Arrow type `type`.

    A null is a value like the others. Some values may have no row.
    """

    codes: np.ndarray
    values: pa.Array
    type: pa.DataType

    def array(self) -> pa.Array:
        """The column as Arrow holds it, bit for bit."""
        if not pa.types.is_dictionary(self.type):
            if self.values.null_count or not _is_number_or_time(self.type):
                return self.values.take(wrap(self.codes))
            table = values(self.values)  # several times sooner than Arrow's `take`
            out = _pooled(len(self.codes), np.dtype(f"u{table.itemsize}"))
            recode(self.codes, table.view(out.dtype), out)
            return wrap(out).view(self.type)
        entries, known = self.values, None
        codes = _pooled(len(self.codes), np.dtype(np.int32))
        codes[:] = self.codes
        if entries.null_count:
            listed = valid(entries)
            known, entries = listed[codes], entries.drop_null()
            codes = np.maximum(np.cumsum(listed, dtype=np.int32) - 1, 0)[codes]
        indices = wrap(codes, known).cast(self.type.index_type)
        return pa.DictionaryArray.from_arrays(
            indices, entries, ordered=self.type.ordered, safe=False
        )

    def table(self) -> pa.Array:
        """Each of the values once, in the column's type."""
        if not pa.types.is_dictionary(self.type):
            return self.values
        return self._replace(codes=np.arange(len(self.values))).array()

    def packed(self) -> "NarrowColumn":
        """With codes of the narrowest type."""
        kind = narrowest(len(self.values))
        return self._replace(codes=self.codes.astype(kind, copy=False))


def _pooled(count: int, kind: np.dtype) -> np.ndarray:
    """An empty array from Arrow's pool, which reuses the pages of the last batch."""
    return np.frombuffer(pa.allocate_buffer(count * kind.itemsize), kind)


def narrow(array: pa.Array) -> NarrowColumn | None:
    """The column as codes, unless it has too many values or is of another type.

    The codes of a dictionary are Arrow's own, however many its values.
    """
    kind = array.type
    if array.null_count == len(array):
        plain = kind.value_type if pa.types.is_dictionary(kind) else kind
        return NarrowColumn(np.zeros(len(array), np.uint8), pa.nulls(1, plain), kind)
    found: tuple[np.ndarray, pa.Array] | None
    if pa.types.is_dictionary(kind):
        indices = values(array.indices)
        found = indices.view(f"u{indices.itemsize}"), array.dictionary
    elif pa.types.is_boolean(kind):
        found = values(array).view(np.uint8), wrap(np.array([False, True]))
    elif not may_be_narrow(array) or not (found := _numbered(array)):
        return None
    codes, table = found
    if array.null_count:
        null = narrowest(len(table) + 1)(len(table))
        codes = np.where(valid(array), codes, null)
        table = pa.concat_arrays([table, pa.nulls(1, table.type)])
    return NarrowColumn(codes, table, kind)


def may_be_narrow(array: pa.Array) -> bool:
    """Whether `narrow` may succeed, judged in microseconds from the first rows."""
    kind, types = array.type, pa.types
    if types.is_dictionary(kind) or types.is_boolean(kind) or types.is_null(kind):
        return True
    if not _is_number_or_time(kind):
        return False
    first = values(array)[:_PROBE_ROWS]
    if array.null_count:
        first = first[valid(array[:_PROBE_ROWS])]
    count = len(first)
    # In a few rows, or among mostly nulls, the want of a repeat shows nothing.
    return count < _PROBE_ROWS // 2 or _number_values(first, count - 1) is not None


def _is_number_or_time(kind: pa.DataType) -> bool:
    types = pa.types
    return (
        types.is_integer(kind)
        or types.is_floating(kind)
        or (types.is_temporal(kind) and not types.is_interval(kind))
    )


def _numbered(array: pa.Array) -> tuple[np.ndarray, pa.Array] | None:
    """Codes for numbers or times, and their table. A null gets any code."""
    x = values(array)
    if array.null_count:
        known = valid(array)
        x = np.where(known, x, x[np.argmax(known)])
        x.flags.writeable = False  # one signature for Numba
    found = None
    if x.dtype.kind in "iu":
        low, high = map(int, extremes(x))
        if high - low < MOST_VALUES:
            codes = np.empty(len(x), narrowest(high - low + 1))
            subtract(x, x.dtype.type(low), codes)
            found = codes, np.arange(high - low + 1).astype(x.dtype) + x.dtype.type(low)
    found = found or _number_values(x, MOST_VALUES)
    return found and (found[0], wrap(found[1]).view(array.type))


def _number_values(x: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Codes by the bits of each value, and the values, if there are at most `most`."""
    unsigned = np.dtype(f"u{x.itemsize}")
    bits = x.view(unsigned).astype(np.uint64, copy=False)
    bits.flags.writeable = False
    found, codes = np.empty(most, np.uint64), np.empty(len(x), np.uint16)
    count = number_values(bits, found, codes)
    if count < 0:
        return None
    table = found[:count].astype(unsigned).view(x.dtype)
    return codes.astype(narrowest(count), copy=False), table
