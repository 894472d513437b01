"""Sums by key, in memory: number the distinct keys, and add up the rows of each.

`group` numbers the rows of any key columns, and `pool` merges tables of sums.
`RunningSums` is a table that kernels add to in place, for keys of 64 bits.
`engine.aggregation` holds tables that are too large for memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.expressions.arrays import valid, values, wrap
from fastglm.hashing import hash_values, mix
from fastglm.jit import kernel, ordered_kernel

# The columns that together make a key. Without any, all rows are one group.
Keys = tuple[pa.Array, ...]
# From each row's group, the number of groups and a matrix, one row for each group.
Reducer = Callable[[np.ndarray, int, np.ndarray], np.ndarray]

# Integers index a table directly while it has at most this many slots for each row, plus
# a megabyte. That takes no more memory than a hash table, and no key is compared.
_SLOTS_PER_ROW, _SPARE_SLOTS = 4, 2**18
# 2**64 over the golden ratio, for multiplicative hashing.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Grouping(NamedTuple):
    """The group of each row, the number of groups, and the key of each."""

    codes: np.ndarray
    groups: int
    keys: Keys


def group(columns: Sequence[pa.Array], rows: int) -> Grouping:
    """Number the distinct keys from 0, in the order in which they first appear.

    Keys are compared exactly. Null is a key, and -0 is 0. A value that a column's
    dictionary holds twice makes two groups, which `pool` joins.
    """
    if not columns:
        return Grouping(np.zeros(rows, np.uint32), 1, ())
    codes, firsts = _numbered(_integers(columns[0]))
    for column in columns[1:]:
        more, others = _numbered(_integers(column))
        codes, firsts = _numbered(codes.astype(np.int64) * len(others) + more)
    keys = (column.take(wrap(firsts)) for column in columns)
    return Grouping(codes, len(firsts), tuple(map(_decoded, keys)))


def _decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _integers(column: pa.Array) -> np.ndarray:
    """Integers that are equal where the values are, and only there."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _integers(column.indices)
    if not pa.types.is_primitive(kind):
        return values(column.dictionary_encode(null_encoding="encode").indices)
    bits = values(column)
    if pa.types.is_floating(kind):
        bits = np.add(bits, 0.0, dtype=float).view(np.int64)  # -0 + 0 is 0
    if not column.null_count:
        return bits
    return np.where(valid(column), _numbered(bits)[0].astype(np.int64), -1)


def _numbered(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each integer's code, and the first row that has each code."""
    keys = integers.astype(np.int64, copy=False)
    rows = len(keys)
    low, high = (int(keys.min()), int(keys.max())) if rows else (0, 0)
    direct = high - low <= _SLOTS_PER_ROW * rows + _SPARE_SLOTS
    table = np.zeros(high - low + 1, np.uint32) if direct else _hash_table(rows)
    known = np.empty(0 if direct else rows, np.uint64)
    return _number(keys, table, known, 0, low if direct else None)


def _hash_table(keys: int) -> np.ndarray:
    """Empty slots, a power of two of them, that `keys` keys leave at least half free."""
    return np.zeros(1 << max(2 * keys - 1, 1).bit_length(), np.uint32)


def _number(
    keys: np.ndarray, table: np.ndarray, known: np.ndarray, count: int, low: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each key's code, and the rows whose keys are new to a table of `count` keys.

    With `low`, a key's slot is `key - low`. Otherwise it is hashed, and `known` lists the
    table's keys by code.
    """
    bits = np.ascontiguousarray(keys).view(np.uint64)
    bits.flags.writeable = False  # as Arrow's are, so that Numba compiles one signature
    codes, firsts = np.empty(len(keys), np.uint32), np.empty(len(keys), np.uint32)
    shift = np.uint64(65 - len(table).bit_length() if low is None else 0)
    base = np.uint64((low or 0) % 2**64)
    new = _look_up(bits, base, shift, table, known, count, codes, firsts)
    return codes, firsts[:new]


@kernel
def _look_up(
    keys: np.ndarray,
    base: np.uint64,
    shift: np.uint64,
    table: np.ndarray,
    known: np.ndarray,
    count: int,
    codes: np.ndarray,
    firsts: np.ndarray,
) -> int:
    """The loop of `_number`: linear probing or, with a `shift` of 0, direct indexing.

    A slot holds its key's code plus one, or 0 while it is free.
    """
    mask, one, new = np.uint64(len(table) - 1), np.uint64(1), 0
    for r in range(len(keys)):
        key = keys[r]
        slot = key - base
        if shift:
            slot = ((key ^ (key >> np.uint64(32))) * _GOLDEN) >> shift
            while table[slot] and known[table[slot] - 1] != key:
                slot = (slot + one) & mask
        if not table[slot]:
            if shift:
                known[count + new] = key
            firsts[new] = r
            new += 1
            table[slot] = count + new
        codes[r] = table[slot] - 1
    return new


@ordered_kernel
def sum_rows(codes: np.ndarray, groups: int, rows: np.ndarray) -> np.ndarray:
    """The sum of the rows of each group."""
    sums = np.zeros((groups, rows.shape[1]))
    for r in range(len(codes)):
        code = codes[r]
        for j in range(rows.shape[1]):
            sums[code, j] += rows[r, j]
    return sums


@dataclass(frozen=True, eq=False)
class GroupSums:
    """A key and a row of `sums` for each group. A key may repeat until it is pooled."""

    keys: Keys
    sums: np.ndarray

    def __len__(self) -> int:
        return len(self.sums)

    def __sizeof__(self) -> int:
        return self.sums.nbytes + sum(column.nbytes for column in self.keys)

    def take(self, indices: np.ndarray) -> "GroupSums":
        """A copy of the groups at these positions."""
        keys = tuple(column.take(wrap(indices)) for column in self.keys)
        return GroupSums(keys, self.sums.take(indices, axis=0))

    def sorted(self) -> "GroupSums":
        """The groups in the order of their keys, with null last."""
        import pyarrow.compute as pc

        if not self.keys:
            return self
        names = [str(at) for at in range(len(self.keys))]
        table = pa.RecordBatch.from_arrays(list(self.keys), names=names)
        order = pc.sort_indices(table, [(name, "ascending") for name in names])
        return self.take(values(order).view(np.int64))

    def partitioned(self, count: int) -> list["GroupSums"]:
        """`count` tables, of which a key's value alone decides the one that holds it."""
        hashes = map(hash_values, self.keys)
        indices, starts = partition(reduce(mix, hashes), count)
        order = scattered(np.arange(len(self)), indices)
        return [self.take(run) for run in np.split(order, starts[1:-1])]


def stack(parts: Sequence[GroupSums]) -> GroupSums:
    """The groups of all the parts, one after another."""
    if len(parts) == 1:
        return parts[0]
    keys = tuple(map(_concatenated, zip(*(part.keys for part in parts))))
    return GroupSums(keys, np.concatenate([part.sums for part in parts]))


def _concatenated(columns: Sequence[pa.Array]) -> pa.Array:
    """One key column. A part without any value has no say in its type."""
    kinds = {c.type for c in columns if c.null_count < len(c)} or {columns[0].type}
    # Types differ only where some files hold uint64, and others narrower integers.
    kind = kinds.pop() if len(kinds) == 1 else pa.uint64()
    return pa.concat_arrays(
        [
            c.cast(kind) if c.null_count < len(c) else pa.nulls(len(c), kind)
            for c in columns
        ]
    )


def pool(parts: Sequence[GroupSums], reducer: Reducer = sum_rows) -> GroupSums:
    """One row for each distinct key of the parts: `reducer` of the rows that have it."""
    stacked = stack(parts)
    codes, groups, keys = group(stacked.keys, len(stacked))
    return GroupSums(keys, reducer(codes, groups, stacked.sums))


class RunningSums:
    """A row of `width` sums for each 64-bit key, which the caller adds to in place."""

    def __init__(self, width: int) -> None:
        self._count, self._sums = 0, np.zeros((0, width))
        self._keys, self._table = np.empty(0, np.uint64), _hash_table(0)

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> np.ndarray:
        """The distinct keys, in the order in which they first appeared."""
        return self._keys[: self._count]

    @property
    def sums(self) -> np.ndarray:
        """A view of the sums, which is valid until `rows_of` is called again."""
        return self._sums[: self._count]

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """The row of `sums` that belongs to each key. A new key gets a row of zeros."""
        if self._count + len(keys) > len(self._keys):
            known, self._table = self.keys, _hash_table(self._count + len(keys))
            self._keys = np.empty(len(self._table) // 2, np.uint64)
            _number(known, self._table, self._keys, 0, None)
        codes, new = _number(keys, self._table, self._keys, self._count, None)
        self._count += len(new)
        if self._count > len(self._sums):
            old = self._sums
            self._sums = np.zeros((max(self._count, 2 * len(old)), old.shape[1]))
            self._sums[: len(old)] = old
        return codes


def partition(hashes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`sort_by_code` of the one among `count` even ranges that each hash falls in."""
    ranges = (hashes >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)
    return sort_by_code(ranges.astype(np.uint32), count)


def sort_by_code(codes: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each row goes in a stable sort by code, and the `groups + 1` boundaries."""
    indices, starts = np.empty(len(codes), np.uint32), np.zeros(groups + 2, np.intp)
    _counting_sort(codes, starts, indices)
    return indices, starts[:-1]


@kernel
def _counting_sort(codes: np.ndarray, starts: np.ndarray, indices: np.ndarray) -> None:
    for r in range(len(codes)):
        starts[codes[r] + 2] += 1
    for g in range(2, len(starts)):
        starts[g] += starts[g - 1]
    for r in range(len(codes)):
        indices[r] = starts[codes[r] + 1]
        starts[codes[r] + 1] += 1


def scattered(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The array with its row `r` moved to row `indices[r]`."""
    out = np.empty_like(array)
    out[indices] = array
    return out
