"""The part of `X'WX` that involves tabulated curves.

For two products `Z1 T1` and `Z2 T2`, the rows only fill the table `Z1' W Z2`. That is
multiplied by `T1'` and `T2` afterwards, when the sums are folded. Each pair takes the forms
that cost a row least, among those whose table is small. At worst, a curve is written out as
its columns, and the table is no larger than the result.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from fastglm.kernels.block import Block
from fastglm.kernels.cells import add_counts, add_outer, padded_values
from fastglm.kernels.lanes import HALF, aligned_zeros, padded
from fastglm.kernels.tabulated import ONES, Entries, Form, Tensor

# The entries of one table, which should stay in the L2 cache, and of all a task's tables.
MOST_ENTRIES, MOST_ENTRIES_IN_ALL = 2**17, 2**20
# Making a value for a row costs about as much as adding this many to a table.
_NEW_VALUE_COST = 4


class _Side(NamedTuple):
    """Some columns that are summed together: a tensor's, a slot's, or the stored dense ones."""

    columns: slice | np.ndarray
    forms: tuple[Form, ...]
    tensor: Tensor | None = None
    zeroed: tuple[int, ...] = ()
    scaled: bool = False

    def marks(self, form: Form) -> bool:
        """Whether each row only marks its cell with a one."""
        return form.values == 1 and not self.scaled and "columns" not in form.ways

    def gather(self, form: Form, sums: np.ndarray) -> np.ndarray:
        if self.tensor is None:
            return sums.reshape(-1, sums.shape[2])
        out = self.tensor.gather(form, sums)
        out[self.zeroed, :] = 0
        return out


class _Table(NamedTuple):
    """The sums of two sides' products. A side with itself has one cell, not a pair."""

    left: int
    right: int
    left_form: Form
    right_form: Form

    @property
    def stride(self) -> int:
        """The cells between two of the left side's."""
        return 0 if self.left == self.right else self.right_form.cells

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its cells, and the values on the left and on the right."""
        cells = self.left_form.cells * max(self.stride, 1)
        return cells, self.left_form.values, padded_values(self.right_form.values)

    @property
    def size(self) -> int:
        """The number of entries."""
        cells, tall, wide = self.shape
        return cells * tall * wide


@lru_cache(256)
def _cheapest(
    first: tuple[Form, ...], second: tuple[Form, ...] | None, most: int
) -> _Table:
    """The best table of side 0 with side 1 or, without a `second`, with itself."""
    if second is None:
        options = [_Table(0, 0, form, form) for form in first]
    else:  # the side with more values is the one that is added as vectors
        options = [
            _Table(0, 1, a, b) if a.values <= b.values else _Table(1, 0, b, a)
            for a, b in itertools.product(first, second)
        ]
    most = max(most, min(table.size for table in options))
    at_hand = first[0], (second or first)[0]

    def cost(table: _Table) -> tuple[float, int]:
        _, tall, wide = table.shape
        forms = (table.left, table.left_form), (table.right, table.right_form)
        new_values = sum(form.values for side, form in forms if form != at_hand[side])
        return tall * max(wide, HALF) + _NEW_VALUE_COST * new_values, table.size

    return min((table for table in options if table.size <= most), key=cost)


def _sides(block: Block) -> list[_Side]:
    """The tensors, then the constant with the stored dense columns, then each slot."""
    sides = [
        _Side(t.tensor.span, t.tensor.forms, t.tensor, t.zeroed, t.scale is not None)
        for t in block.tabulated
    ]
    stored = block.stored_columns
    sides.append(_Side(stored, (Form((), 1, len(stored)),)))
    for (_, start, row), stop in zip(block.slots.tolist(), block.slot_stops()):
        forms = (Form((), stop - start, 1),)
        sides.append(_Side(slice(start, stop), forms, scaled=row >= 0))
    return sides


def _entries(block: Block, side: int, form: Form) -> Entries:
    """Each row's cell and values on one of the `_sides`."""
    window, slot = slice(block.start, block.stop), side - len(block.tabulated) - 1
    if side < len(block.tabulated):
        return block.tabulated[side].entries(form)
    if slot >= 0:
        codes, _, row = block.slots[slot]
        values = ONES if row < 0 else block.numbers[row, window][:, None]
        return block.codes[codes, window], values
    values = ONES
    if form.values > 1:
        values = np.zeros((block.rows, padded_values(form.values)))
        values[:, 0] = 1
        for out, j in zip(values.T[1:], block.stored_columns[1:] - 1):
            np.subtract(block.numbers[block.dense[j], window], block.centre[j], out=out)
    return np.zeros(block.rows, np.uint16), values


def _marginals(sides: list[_Side], tables: list[_Table]) -> dict[int, tuple[int, int]]:
    """The tables that are row or column sums of another: that one, and the axis summed.

    They count a curve's codes, for its products with itself and with the constant.
    """
    counts = {
        at: table
        for at, table in enumerate(tables)
        if sides[table.left].marks(table.left_form)
        and sides[table.right].marks(table.right_form)
    }
    sources = {}
    for at, table in counts.items():
        if table.stride > 1 and table.left_form.cells > 1:
            sources[table.left, table.left_form] = at, 1
            sources[table.right, table.right_form] = at, 0
    return {
        at: sources[table.left, table.left_form]
        for at, table in counts.items()
        if table.stride <= 1 and (table.left, table.left_form) in sources
    }


@dataclass(eq=False)
class _Pending:
    """Tables that rows are being added to. Table `n` begins at `sums[:, starts[n]]`.

    The `marginals` take no rows, and are found from the others at the end.
    """

    sides: list[_Side]
    tables: list[_Table]
    starts: list[int]
    marginals: dict[int, tuple[int, int]]
    sums: np.ndarray

    @classmethod
    def of(cls, block: Block, vectors: int, pairs: bool) -> Self:
        """Empty tables. Without `pairs`, none is for two sides of sparse columns."""
        sides, count = _sides(block), len(block.tabulated)
        is_dense = [t.tensor.start <= len(block.dense) for t in block.tabulated]
        is_dense += [True] + [False] * len(block.slots)
        wanted = [
            (a, b)
            for a in range(count)
            for b in range(a, len(sides))
            if pairs or a == b or is_dense[a] or is_dense[b]
        ]
        most = MOST_ENTRIES
        while True:
            tables = []
            for a, b in wanted:
                best = _cheapest(
                    sides[a].forms, None if a == b else sides[b].forms, most
                )
                tables.append(_Table((a, b)[best.left], (a, b)[best.right], *best[2:]))
            optional = sum(table.size for table in tables if table.size <= most)
            if vectors * optional <= MOST_ENTRIES_IN_ALL:
                break
            most //= 2
        *starts, total = itertools.accumulate([0, *(padded(t.size) for t in tables)])
        return cls(
            sides,
            tables,
            starts,
            _marginals(sides, tables),
            aligned_zeros(vectors, total),
        )

    def add(self, block: Block, weights: np.ndarray) -> None:
        """Add a block's rows."""
        made: dict[tuple[int, Form], Entries] = {}
        counted: dict[tuple[int, Form], int] = {}
        counts = []
        for at, (table, start) in enumerate(zip(self.tables, self.starts)):
            if at in self.marginals:
                continue
            keys = (table.left, table.left_form), (table.right, table.right_form)
            for key in keys:
                if key not in made:
                    made[key] = _entries(block, *key)
            left, right = made[keys[0]], made[keys[1]]
            if table.right_form.values > 1:
                for w, sums in zip(weights, self.sums):
                    out = sums[start : start + table.size].reshape(table.shape)
                    add_outer(*left, *right, table.stride, w, out)
            elif left[1] is ONES and right[1] is ONES:
                a, b = (counted.setdefault(key, len(counted)) for key in keys)
                counts.append((a, b, table.stride, start))
            else:
                scaled = weights
                for _, values in (left, right):
                    scaled = scaled if values is ONES else scaled * values[:, 0]
                self._count([left[0], right[0]], [(0, 1, table.stride, start)], scaled)
        if counts:
            self._count([made[key][0] for key in counted], counts, weights)

    def _count(
        self, cells: list[np.ndarray], pairs: list[tuple], weights: np.ndarray
    ) -> None:
        arrays = np.array(cells), np.array(pairs, np.intp)
        for w, sums in zip(weights, self.sums):
            add_counts(*arrays, w, sums)

    def _sums(self, at: int) -> np.ndarray:
        """One table's entries, for each vector of weights."""
        if at not in self.marginals:
            return self.sums[
                :, self.starts[at] : self.starts[at] + self.tables[at].size
            ]
        source, axis = self.marginals[at]
        shape = len(self.sums), -1, self.tables[source].stride
        return self._sums(source).reshape(shape).sum(axis=1 + axis)

    def folded(self) -> Iterator["Part"]:
        """Each table times the bases on its two sides."""
        for at, table in enumerate(self.tables):
            left, right = self.sides[table.left], self.sides[table.right]
            a, b, vectors = table.left_form, table.right_form, len(self.sums)
            sums = self._sums(at).reshape(-1, *table.shape)[..., : b.values]
            if table.left == table.right:
                assert left.tensor is not None
                own = np.array([left.tensor.gather_squares(a, one) for one in sums])
                columns, levels = np.divmod(np.array(left.zeroed, int), own.shape[1])
                own[:, levels, columns], own[:, levels, :, columns] = 0, 0
                yield Part(left.columns, None, own)
                continue
            sums = sums.reshape(vectors, a.cells, b.cells, a.values, b.values)
            sums = sums.transpose(1, 3, 2, 4, 0).reshape(a.cells, a.values, -1)
            half = left.gather(a, sums).reshape(-1, b.cells, b.values, vectors)
            sums = half.transpose(1, 2, 3, 0).reshape(b.cells, b.values, -1)
            both = right.gather(b, sums).reshape(-1, vectors, len(half))
            yield Part(left.columns, right.columns, both.transpose(1, 2, 0).copy())


class Part(NamedTuple):
    """For each vector of weights, the products of the `left` columns with the `right`.

    Without a `right`, they are those of a tensor with itself: a matrix for each level.
    """

    left: slice | np.ndarray
    right: slice | np.ndarray | None
    sums: np.ndarray

    def add_to(self, vector: int, out: np.ndarray) -> None:
        """Add to `out`, the symmetric matrix or its leading columns."""
        sums, wide = self.sums[vector], out.shape[1]
        if self.right is None:
            assert isinstance(self.left, slice)
            if self.left.start < wide:
                columns = np.r_[self.left].reshape(-1, len(sums)).T
                symmetric = (sums + sums.transpose(0, 2, 1)) / 2
                out[columns[:, :, None], columns[:, None]] += symmetric
            return
        for rows, own, part in (
            (self.left, self.right, sums),
            (self.right, self.left, sums.T),
        ):
            if not isinstance(own, slice) or own.start < wide:
                out[rows, own] += part


class TabulatedSums:
    """Running sums of each tabulated product with every column."""

    def __init__(self, pairs: bool) -> None:
        self._pairs = pairs
        self._pending: _Pending | None = None
        self._parts: list[Part] = []

    def add(self, block: Block, weights: np.ndarray) -> None:
        """Add a block's rows, with one row of `weights` for each sum."""
        if self._pending is None:
            self._pending = _Pending.of(block, len(weights), self._pairs)
        self._pending.add(block, weights)

    def fold(self) -> list[Part]:
        """Multiply the tables by the bases, let them go, and return all the sums."""
        if self._pending is not None:
            parts, self._pending = list(self._pending.folded()), None
            self._take(parts)
        return self._parts

    def _take(self, parts: list[Part]) -> None:
        for own, other in zip(self._parts, parts):
            np.add(own.sums, other.sums, out=own.sums)
        self._parts = self._parts or parts

    def __iadd__(self, other: Self) -> Self:
        parts = other.fold()
        self._take(
            parts if self.fold() else [p._replace(sums=p.sums.copy()) for p in parts]
        )
        return self

    def __sizeof__(self) -> int:
        pending = 0 if self._pending is None else self._pending.sums.nbytes
        return pending + sum(part.sums.nbytes for part in self._parts)

    def add_diagonal(self, vector: int, out: np.ndarray) -> None:
        """Add the product of each tabulated column with itself."""
        for left, right, sums in self.fold():
            if right is None:
                out[left] += sums[vector].diagonal(0, 1, 2).T.ravel()
