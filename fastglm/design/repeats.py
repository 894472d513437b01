"""Merging equal rows while they are read, where the used columns take few combinations.

A merged row with its count is a frequency weight, so every sum over rows stays the same.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastglm.design.narrow import NarrowColumn, may_be_narrow, narrow
from fastglm.expressions.arrays import values
from fastglm.hashing import mix, uniform
from fastglm.kernels.groups import RunningSums
from fastglm.kernels.narrow import add_lookup, append_digit, count_cells
from fastglm.sources import Batch
from fastglm.sources.chunks import Span

# Merging costs a few nanoseconds a row, and pays from about this many rows to a cell.
LEAST_ROWS_PER_CELL = 3
# Fewer rows than this are fitted in milliseconds as they are.
LEAST_ROWS = 20_000
# The cells that one task counts at a time, in 16 bytes each.
MOST_CELLS = 2**20
# Rows are counted in tiles whose temporaries stay in the processor's cache.
_TILE_ROWS = 2**17
# The rows from which the number of cells is estimated.
_PROBE_ROWS = 2**15


class CountedBatch(NamedTuple):
    """A batch whose rows stand for `repeats` rows each, or for one if that is None.

    A source row's mark is the bits of a uniform number seeded by its file and position.
    `sums_of_marks` has their sum, modulo 2**64, for each merged row.
    """

    batch: Batch
    repeats: np.ndarray | None
    sums_of_marks: np.ndarray | None = None

    def marks(self) -> np.ndarray:
        """Each row's sum of marks."""
        if self.sums_of_marks is None:
            return _marks(self.batch.ids())
        return self.sums_of_marks


def _marks(ids: np.ndarray) -> np.ndarray:
    return uniform(ids, 0).view(np.uint64)


def merge_repeats(batches: Iterator[Batch], rows: int | None) -> Iterator[CountedBatch]:
    """The rows of the batches, merged for as long as that pays.

    `rows` is about how many they have. A merged batch cannot locate its rows.
    """
    cells: _Cells | None = None
    seen = emitted = 0
    for batch in batches:
        count, columns = batch.table.num_rows, _narrowed(batch.table)
        lookups = cells.lookups(columns) if cells and columns else None
        if lookups is None:  # the first batch, or one that the cells cannot take
            if cells:
                merged = cells.merged()
                emitted += merged.batch.table.num_rows
                yield merged
            in_vain = emitted > max(seen / LEAST_ROWS_PER_CELL, MOST_CELLS / 4)
            if in_vain or not columns:
                cells = None
            else:
                cells = _new_cells(batch, columns, cells, rows or 8 * count)
            lookups = cells.lookups(columns) if cells and columns else None
        if not (cells and columns and lookups):
            yield CountedBatch(batch, None)
            del batch, columns
            yield from map(_unmerged, batches)
            return
        cells.add(columns, lookups, batch.ids())
        seen += count
        del batch, columns  # or they would outlive the decoding of the next
    if cells:
        yield cells.merged()


def _unmerged(batch: Batch) -> CountedBatch:
    return CountedBatch(batch, None)


def _narrowed(table: pa.RecordBatch) -> list[NarrowColumn] | None:
    """Every column as codes, or None. On random doubles this takes microseconds."""
    arrays = table.columns
    if not all(map(may_be_narrow, arrays)):
        return None
    columns = []
    for array in arrays:
        if (column := narrow(array)) is None:
            return None
        columns.append(column)
    return columns


def _new_cells(
    batch: Batch, columns: list[NarrowColumn], before: "_Cells | None", rows: int
) -> "_Cells | None":
    """Cells for `rows` rows that start with this batch, if merging them should pay."""
    if rows < LEAST_ROWS:
        return None
    most = min(rows / LEAST_ROWS_PER_CELL, MOST_CELLS)
    own = [column.values for column in columns]
    if before:  # with the earlier values too, the cells will last longer
        both = [pc.unique(pa.concat_arrays(pair)) for pair in zip(before.values, own)]
        if _combinations(both) <= max(most, 8 * _combinations(own)):
            own = both
    if _combinations(own) >= 2**63:
        return None
    cells = _Cells(batch.table.schema, own)
    if _combinations(own) <= most or cells.estimate(columns) <= most:
        return cells
    return None


def _combinations(values: Sequence[pa.Array]) -> int:
    return math.prod(map(len, values))


class _Cells:
    """Counts rows by their combination of `values`, which has an array for each column.

    A combination's key is its number in the mixed radix of the arrays' lengths. Where
    the keys are few they index the counts directly, and otherwise through a hash table.
    """

    def __init__(self, schema: pa.Schema, values: Sequence[pa.Array]) -> None:
        self.values, self._schema = values, schema
        size = _combinations(values)
        self._is_direct = size <= MOST_CELLS
        self._sums = np.zeros((size if self._is_direct else _TILE_ROWS, 2), np.uint64)
        self._numbering, self._keys = RunningSums(0), np.empty(0, np.uint64)

    def lookups(self, columns: Sequence[NarrowColumn]) -> list[np.ndarray] | None:
        """What each code of each column adds to a key.

        None if a column has a new value, or if the cells are full.
        """
        if len(self._numbering) > MOST_CELLS:
            return None
        found, stride, kind = [], 1, np.uint32 if self._is_direct else np.uint64
        for column, known in zip(columns, self.values):
            if column.values.equals(known):
                places = np.arange(len(known))
            else:
                matches = pc.index_in(column.values, known, skip_nulls=False)
                if matches.null_count:
                    return None
                places = values(matches)
            found.append((places.astype(np.int64) * stride).astype(kind))
            stride *= len(known)
        return found

    def estimate(self, columns: Sequence[NarrowColumn]) -> float:
        """The cells that have rows, by Chao's (1984) estimator on the first rows."""
        keys = _KeyMaker(columns, self.lookups(columns) or [])(slice(_PROBE_ROWS))
        counts = np.unique(keys, return_counts=True)[1]
        once, twice = (np.count_nonzero(counts == n) for n in (1, 2))
        return len(counts) + once * (once - 1) / (2 * (twice + 1))

    def add(
        self,
        columns: Sequence[NarrowColumn],
        lookups: list[np.ndarray],
        ids: np.ndarray,
    ) -> None:
        """Count the rows of one batch."""
        keys_of = _KeyMaker(columns, lookups)
        for start in range(0, len(ids), _TILE_ROWS):
            tile = slice(start, start + _TILE_ROWS)
            keys = keys_of(tile)
            cells = keys if self._is_direct else self._numbered(keys)
            count_cells(cells, _marks(ids[tile]), self._sums)

    def _numbered(self, keys: np.ndarray) -> np.ndarray:
        cells = self._numbering.rows_of(mix(keys, 0))  # a bijection, so none collide
        if (count := len(self._numbering)) > len(self._keys):
            self._keys = np.resize(self._keys, 2 * count)
            more = max(2 * count - len(self._sums), 0)
            self._sums = np.pad(self._sums, [(0, more), (0, 0)])
        self._keys[cells] = keys
        return cells

    def merged(self) -> CountedBatch:
        """A row for each cell that has any."""
        cells = np.flatnonzero(self._sums[:, 0])
        keys = cells if self._is_direct else self._keys[cells].astype(np.int64)
        arrays = []
        for known, kind in zip(self.values, self._schema.types):
            keys, codes = np.divmod(keys, len(known))
            arrays.append(NarrowColumn(codes, known, kind).array())
        table = pa.RecordBatch.from_arrays(arrays, schema=self._schema)
        batch = Batch(table, table.select([]), (Span("", 0, 0, len(cells)),))
        sums = self._sums[cells]
        return CountedBatch(batch, sums[:, 0].astype(float), sums[:, 1].copy())


class _KeyMaker:
    """The keys of one batch's rows, given what each code of each column adds to one.

    Neighbouring columns share a look-up, with an entry for each combination of their
    codes, since combining codes is several times quicker than looking them up.
    """

    def __init__(
        self, columns: Sequence[NarrowColumn], lookups: list[np.ndarray]
    ) -> None:
        most = min(len(columns[0].codes) // 4, 2**16 - 1)
        self._groups = [[columns[0]]]
        self._lookups = lookups[:1]
        for column, lookup in zip(columns[1:], lookups[1:]):
            if len(self._lookups[-1]) * len(lookup) <= most:
                self._groups[-1].append(column)
                self._lookups[-1] = np.add.outer(self._lookups[-1], lookup).ravel()
            else:
                self._groups.append([column])
                self._lookups.append(lookup)

    def __call__(self, rows: slice) -> np.ndarray:
        keys = np.zeros(len(self._groups[0][0].codes[rows]), self._lookups[0].dtype)
        for (first, *others), lookup in zip(self._groups, self._lookups):
            codes = first.codes[rows].astype(np.uint16 if others else np.uint32)
            for column in others:
                append_digit(column.codes[rows], np.uint16(len(column.values)), codes)
            add_lookup(codes, lookup, keys)
        return keys
