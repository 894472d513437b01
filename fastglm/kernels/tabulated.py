"""Products of curves, held as a cell and a few values for each row.

The columns of a curve are `Z T`: `Z` has a few entries in each row, and `T` is a table.
So `Xb` looks up `T b`, and `X'r` is `T'` times sums by cell. For a coded number, `Z` marks
the code and `T` is the basis at the distinct values. That is the discrete method of Li and
Wood (2020, Statistics and Computing 30), without its rounding. For a spline of any number,
`Z` has the four Bernstein polynomials of the row's interval. A product of curves takes
each curve in one of these ways, and its table is the Kronecker product of theirs.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fastglm.kernels import cells as loops
from fastglm.kernels.cells import padded_values
from fastglm.kernels.columns import recode
from fastglm.kernels.lanes import aligned_zeros

# `Xb` and `X'r` make a table for each view, so it must be no larger than a view is long.
MOST_LOOKED_UP = 2**16
# Stands for a single value of one in every row.
ONES = np.zeros((0, 1))
_BERNSTEIN_PEAKS = 1, 4 / 27, 4 / 27, 1

Way: TypeAlias = Literal["code", "interval", "columns"]
# Each row's cell, and its values.
Entries: TypeAlias = tuple[np.ndarray, np.ndarray]


class Intervals(NamedTuple):
    """A cubic spline in the polynomials of `cells.bernstein`, which explains the rest.

    `table[i, j]` has each column's coefficient of polynomial `j` on interval `i`.
    """

    starts: np.ndarray
    scales: np.ndarray
    bounded: np.ndarray
    table: np.ndarray


@dataclass(frozen=True, eq=False)
class Margin:
    """One curve: its `basis` at a coded number's `values`, its `intervals`, or both.

    `largest` bounds each column's absolute value over the rows fitted.
    """

    largest: np.ndarray
    values: np.ndarray | None = None
    basis: np.ndarray | None = None
    intervals: Intervals | None = None

    @cached_property
    def tables(self) -> dict[Way, np.ndarray]:
        """For each way to hold the curve, `T` by cell, value and column."""
        tables: dict[Way, np.ndarray] = {"columns": np.eye(len(self.largest))[None]}
        if self.basis is not None:
            tables["code"] = self.basis[:, None]
        if self.intervals is not None:
            tables["interval"] = self.intervals.table
        return tables

    def peaks(self, way: Way) -> np.ndarray:
        """The greatest absolute value that a row fitted can have, by cell and value."""
        if way == "columns":
            return self.largest[None]
        if way == "code":
            return np.ones(self.tables[way].shape[:2])
        assert self.intervals is not None
        return np.where(self.intervals.bounded[:, None], _BERNSTEIN_PEAKS, [1, 0, 0, 0])

    def entries(self, way: Way, number: np.ndarray) -> Entries:
        """The cells and values of some rows. `number` has codes if the margin has values."""
        if way == "code":
            return number, ONES
        cells, size = np.zeros(len(number), np.uint16), len(self.largest)
        if way == "columns" and self.basis is not None:
            return cells, _padded(self.basis).take(number, axis=0)
        assert self.intervals is not None
        x, values = number, np.empty((len(number), 4))
        if self.values is not None:
            recode(number, self.values, x := np.empty(len(number)))
        loops.bernstein(x, *self.intervals[:3], cells, values)
        if way == "interval":
            return cells, values
        columns = np.zeros((len(number), padded_values(size)))
        loops.combine_rows(cells, values, _padded(self.intervals.table), columns)
        return np.zeros_like(cells), columns


SharedEntries: TypeAlias = dict[tuple[Margin, Way], Entries]


def _padded(table: np.ndarray) -> np.ndarray:
    """A contiguous table whose last axis is as long as a row of values."""
    count = table.shape[-1]
    if padded_values(count) == count:
        return np.ascontiguousarray(table)
    out = np.zeros((*table.shape[:-1], padded_values(count)))
    out[..., :count] = table
    return out


class Form(NamedTuple):
    """A way for each curve of a product, which gives a row one of `cells`, and `values`."""

    ways: tuple[Way, ...]
    cells: int
    values: int

    @property
    def size(self) -> int:
        """The number of columns of `Z`."""
        return self.cells * self.values


@dataclass(frozen=True, eq=False)
class Tensor:
    """The product of some curves, repeated for each of the `levels` of some factors.

    Its columns begin at `start`. The first curve varies slowest, and the level fastest.
    Cells and values are in the same order.
    """

    start: int
    margins: tuple[Margin, ...]
    levels: int

    @cached_property
    def span(self) -> slice:
        """Its columns in a block."""
        size = self.levels * math.prod(len(margin.largest) for margin in self.margins)
        return slice(self.start, self.start + size)

    def _tables(self, ways: Sequence[Way]) -> list[np.ndarray]:
        return [margin.tables[way] for margin, way in zip(self.margins, ways)]

    @cached_property
    def forms(self) -> tuple[Form, ...]:
        """Every form. The first is the one that `Xb` and `X'r` use."""
        forms = []
        for ways in itertools.product(*(margin.tables for margin in self.margins)):
            cells, values, _ = np.prod([t.shape for t in self._tables(ways)], axis=0)
            forms.append(Form(ways, int(cells) * self.levels, int(values)))
        most = max(MOST_LOOKED_UP, min(form.size for form in forms))
        return tuple(sorted(forms, key=lambda f: (f.size > most, f.values, f.cells)))

    def spread(self, form: Form, coefficients: np.ndarray) -> np.ndarray:
        """`T b` for each row `b`, by cell and value."""
        tables, out, count = self._tables(form.ways), coefficients, len(form.ways)
        for at in reversed(range(count)):
            before = len(coefficients) * math.prod(t.shape[2] for t in tables[:at])
            size = tables[at].shape[2]
            out = tables[at].reshape(-1, size) @ out.reshape(before, size, -1)
        out = out.reshape(-1, *(n for t in tables for n in t.shape[:2]), self.levels)
        order = 0, *range(1, 2 * count + 2, 2), *range(2, 2 * count + 1, 2)
        return out.transpose(order).reshape(-1, form.cells, form.values)

    def largest_move(self, coefficients: np.ndarray) -> float:
        """A bound on the range of zero and each `X b` in any row fitted; exact for codes."""
        form = self.forms[0]
        table = self.spread(form, coefficients)
        ranges = table.max(axis=0, initial=0) - table.min(axis=0, initial=0)
        peaks = [margin.peaks(way) for margin, way in zip(self.margins, form.ways)]
        peaks.append(np.ones((self.levels, 1)))
        return float((ranges * reduce(np.kron, peaks)).sum(axis=1).max())

    def gather(self, form: Form, sums: np.ndarray) -> np.ndarray:
        """`T'` times sums by cell, value and a last axis; by column and that axis."""
        tables, count, last = self._tables(form.ways), len(form.ways), sums.shape[2]
        cells, values, _ = zip(*(table.shape for table in tables))
        order = [axis for at in range(count) for axis in (at, count + 1 + at)]
        out = sums.reshape(*cells, self.levels, *values, last)
        out, before = out.transpose(*order, count, -1), 1
        for table, way in zip(tables, form.ways):
            if way != "columns":
                flat = table.reshape(-1, table.shape[2])
                out = flat.T @ out.reshape(before, len(flat), -1)
            before *= table.shape[2]
        return out.reshape(-1, last)

    def gather_squares(self, form: Form, sums: np.ndarray) -> np.ndarray:
        """`T' S T` for each level, where `S` has a symmetric block for each cell.

        `sums[cell]` holds the lower triangle of that block.
        """
        sums = np.where(np.tri(form.values, dtype=bool), sums, sums.transpose(0, 2, 1))
        tables, count = self._tables(form.ways), len(form.ways)
        cells, values, sizes = zip(*(table.shape for table in tables))
        order = [
            axis for at in range(count) for axis in (at, count + 1 + at, at - count)
        ]
        out = sums.reshape(*cells, self.levels, *values, *values)
        out, before = out.transpose(*order, count), 1
        for table in tables:
            tall, wide, size = table.shape
            out = out.reshape(before, tall, wide, wide, -1)
            right = table.transpose(0, 2, 1)[:, None]
            out = right * out if wide == 1 else right @ out
            out = table.reshape(-1, size).T @ out.reshape(before, tall * wide, -1)
            before *= size * size
        out = out.reshape(*np.repeat(sizes, 2), self.levels)
        out = out.transpose(-1, *range(0, 2 * count, 2), *range(1, 2 * count, 2))
        return out.reshape(self.levels, math.prod(sizes), -1)


@dataclass(frozen=True, eq=False)
class Tabulated:
    """Some rows of a tensor's columns.

    `numbers` has each margin's codes or floats, `level` each row's level if there are
    factors, and `scale` a number that multiplies the whole row. The `zeroed` columns,
    counted from the tensor's first, are zero instead. Products of the same rows can have
    one `shared` store of their curves' entries.
    """

    tensor: Tensor
    numbers: tuple[np.ndarray, ...]
    level: np.ndarray | None = None
    scale: np.ndarray | None = None
    zeroed: tuple[int, ...] = ()
    shared: SharedEntries = field(default_factory=dict)
    _made: dict[Form, Entries] = field(default_factory=dict)

    def entries(self, form: Form) -> Entries:
        """Each row's cell and its padded values, or `ONES` if its only value is one."""
        if form not in self._made:
            self._made[form] = self._entries(form)
        return self._made[form]

    def _entries(self, form: Form) -> Entries:
        kind = np.uint16 if form.cells < 2**16 else np.uint32
        values, count = (ONES if self.scale is None else self.scale[:, None]), 1
        parts = []
        for margin, way, number in zip(self.tensor.margins, form.ways, self.numbers):
            if (margin, way) not in self.shared:
                self.shared[margin, way] = margin.entries(way, number)
            own_cells, own = self.shared[margin, way]
            tall, wide, _ = margin.tables[way].shape
            parts.append((own_cells, tall))
            if values is ONES:
                values = own
            elif own is not ONES:
                both = np.zeros((len(number), padded_values(count * wide)))
                loops.row_products(values, count, own, wide, both)
                values = both
            count *= wide
        if self.level is not None:
            parts.append((self.level, self.tensor.levels))
        cells: np.ndarray = parts[0][0].astype(kind, copy=False)
        for own_cells, tall in parts[1:]:
            cells = cells * kind(tall) + own_cells.astype(kind, copy=False)
        return cells, values

    def without(self, columns: np.ndarray) -> "Tabulated":
        """The same rows, in which any of these columns of the block are zero."""
        span = self.tensor.span
        own = columns[(columns >= span.start) & (columns < span.stop)] - span.start
        return replace(self, zeroed=(*self.zeroed, *own.tolist()))

    def squares(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of each column's squares."""
        form = self.tensor.forms[0]
        cells, values = self.entries(form)
        if form.values == 1:
            weights = weights if values is ONES else weights * values[:, 0] ** 2
            sums = np.bincount(cells, weights, form.cells)[:, None, None]
        else:
            sums = aligned_zeros(form.cells, form.values, values.shape[1])
            loops.add_outer(cells, values, cells, values, 0, weights, sums)
        blocks = self.tensor.gather_squares(form, sums[:, :, : form.values])
        out = blocks.diagonal(0, 1, 2).T.flatten()
        out[list(self.zeroed)] = 0
        return out

    def table(self, coefficients: np.ndarray) -> np.ndarray:
        """`T b` in the first form, for each row `b` of a whole block's coefficients."""
        own = coefficients[:, self.tensor.span]
        if self.zeroed:
            own = own.copy()
            own[:, self.zeroed] = 0
        return self.tensor.spread(self.tensor.forms[0], own)

    def add_gathered(self, sums: np.ndarray, out: np.ndarray) -> None:
        """Add `T'` times each of `sums`, in the first form, to a whole block's sums."""
        form = self.tensor.forms[0]
        by_cell = sums.reshape(len(sums), form.cells, -1)[:, :, : form.values]
        own = self.tensor.gather(form, by_cell.transpose(1, 2, 0)).T
        if self.zeroed:
            own[:, self.zeroed] = 0
        out[:, self.tensor.span] += own

    def add_product(self, coefficients: np.ndarray, out: np.ndarray) -> None:
        """Add its share of `X b`, if its first form has several values."""
        cells, values = self.entries(self.tensor.forms[0])
        for table, eta in zip(self.table(coefficients), out):
            loops.add_looked_up(cells, values, np.ascontiguousarray(table), eta)

    def add_transposed(self, vectors: np.ndarray, out: np.ndarray) -> None:
        """Add its share of `X'r`, if its first form has several values."""
        form = self.tensor.forms[0]
        cells, values = self.entries(form)
        sums = aligned_zeros(len(vectors), form.cells, 1, values.shape[1])
        for vector, own in zip(vectors, sums):
            loops.add_outer(cells, ONES, cells, values, 0, vector, own)
        self.add_gathered(sums, out)
