"""The working columns, in which sums of products keep their digits.

`X'WX` squares the design's condition number. So a fit works with columns that are
centred and, where they are nearly collinear, orthogonalised against earlier ones. Each
column only loses multiples of earlier ones, so every leading set keeps its span.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fastglm.kernels.block import Block, product


class CellCentring(NamedTuple):
    """Centres a number inside an interaction, cell by cell.

    Column `start + c` loses `multiples[c]` times column `earlier + c`, which is zero
    outside the same cell `c`. For `firm:year`, that takes each firm's mean year away.
    """

    start: int
    earlier: int
    multiples: np.ndarray

    def span(self, first: int) -> slice:
        """The columns of all the cells, from the `first` on."""
        return slice(first, first + len(self.multiples))


@dataclass(frozen=True, eq=False)
class Basis:
    """The change from the formula's columns to the working ones, in three steps.

    1. The dense columns lose their `centre`.
    2. Each of the `cells` centrings is applied, in order.
    3. Column `targets[i]` becomes the centred block times `mixes[i]`.
    """

    centre: np.ndarray
    targets: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    mixes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    cells: tuple[CellCentring, ...] = ()

    def suits(self, block: Block) -> bool:
        """Whether `apply` takes this block: no tabulated curve is centred by cell."""
        return not any(
            curves.tensor.span.start <= column < curves.tensor.span.stop
            for curves in block.tabulated
            for step in self.cells
            for column in (step.start, step.earlier)
        )

    def apply(self, block: Block) -> Block:
        """The block in working columns."""
        block = block._replace(centre=self.centre)
        if block.tabulated and self.centre[block.dense < 0].any():
            block = _centred_curves(block)
        if self.cells:
            block = _centred_by_cell(block, self.cells)
        if len(self.targets):
            block = _replaced(block, self.targets, product(block, self.mixes))
        return block

    def _unmixed(self, working: np.ndarray) -> np.ndarray:
        """Coefficients of the working columns as those of the centred ones."""
        out = working.copy()
        if len(self.targets):
            out[..., self.targets] = 0
            out += working[..., self.targets] @ self.mixes
        return out

    def refined(self, targets: np.ndarray, mixes: np.ndarray) -> "Basis":
        """The basis in which `targets` become these mixes of the working columns."""
        rows = dict(zip(self.targets, self.mixes))
        rows.update(zip(targets, self._unmixed(mixes)))
        return replace(
            self, targets=np.array(list(rows)), mixes=np.array(list(rows.values()))
        )

    def without(self, columns: np.ndarray) -> "Basis":
        """The basis in which these columns are left alone, and no other draws on them."""
        cells = tuple(
            step._replace(
                multiples=step.multiples
                * ~np.isin(np.r_[step.span(step.earlier)], columns)
            )
            for step in self.cells
        )
        others = ~np.isin(self.targets, columns)
        mixes = self.mixes[others]
        if len(self.targets):
            mixes[:, columns] = 0
        same = np.array_equal(mixes, self.mixes) and all(
            np.array_equal(new.multiples, old.multiples)
            for new, old in zip(cells, self.cells)
        )
        return self if same else Basis(self.centre, self.targets[others], mixes, cells)

    def to_plain(self, working: np.ndarray) -> np.ndarray:
        """Coefficients of the columns as the formula has them, along the last axis."""
        out = self._unmixed(working)
        for step in reversed(self.cells):
            out[..., step.span(step.earlier)] -= _shares(out, step)
        out[..., 0] -= out[..., 1 : 1 + len(self.centre)] @ self.centre
        return out

    def on_working(
        self, columns: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Some plain coefficients as mixes of working ones: their columns, and a row each.

        That is `to_plain`, transposed.
        """
        parts = []
        for column in columns:
            row = np.zeros(width)
            row[column] = 1
            row[1 : 1 + len(self.centre)] -= row[0] * self.centre
            for step in self.cells:
                row[step.span(step.start)] -= (
                    row[step.span(step.earlier)] * step.multiples
                )
            if len(self.targets):
                row[self.targets] = self.mixes @ row
            parts.append((np.flatnonzero(row), row[row != 0]))
        used = np.unique(np.concatenate([columns, *(at for at, _ in parts)]))
        mixes = np.zeros((len(columns), len(used)))
        for mix, (at, values) in zip(mixes, parts):
            mix[np.searchsorted(used, at)] = values
        return used, mixes

    def to_working(self, plain: np.ndarray) -> np.ndarray:
        """The inverse of `to_plain`."""
        out = plain.copy()
        out[..., 0] += out[..., 1 : 1 + len(self.centre)] @ self.centre
        for step in self.cells:
            out[..., step.span(step.earlier)] += _shares(out, step)
        if len(self.targets):
            own = out[..., self.targets] @ np.linalg.inv(self.mixes[:, self.targets])
            out -= own @ self.mixes
            out[..., self.targets] = own
        return out


def _shares(coefficients: np.ndarray, step: CellCentring) -> np.ndarray:
    """What a centring moves between the coefficients of its two sets of columns."""
    return coefficients[..., step.span(step.start)] * step.multiples


def slot_values(block: Block, start: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cell and value in the slot whose first column is `start`."""
    window = slice(block.start, block.stop)
    codes, _, values = block.slots[np.argmax(block.slots[:, 1] == start)]
    if values < 0:
        return block.codes[codes, window], np.ones(block.rows)
    return block.codes[codes, window], block.numbers[values, window]


def _centred_curves(block: Block) -> Block:
    """Store the tabulated columns that have a centre, since the tables know of none."""
    moved = np.flatnonzero((block.dense < 0) & (block.centre != 0))
    mixes = np.zeros((len(moved), block.width))
    mixes[np.arange(len(moved)), 1 + moved], mixes[:, 0] = 1, -block.centre[moved]
    return _replaced(block, 1 + moved, product(block, mixes))


def _centred_by_cell(block: Block, steps: tuple[CellCentring, ...]) -> Block:
    centred: dict[int, np.ndarray] = {}
    for start, earlier, multiples in steps:
        cells, values = slot_values(block, start)
        lost = centred.get(earlier, slot_values(block, earlier)[1]) * multiples[cells]
        centred[start] = centred.get(start, values) - lost
    slots = block.slots.copy()
    for row, start in enumerate(centred, len(block.numbers)):
        slots[slots[:, 1] == start, 2] = row
    return _extended(block, list(centred.values()))._replace(slots=slots)


def _replaced(block: Block, targets: np.ndarray, values: np.ndarray) -> Block:
    """The block in which column `targets[i]` holds `values[i]`.

    A sparse target gets a slot of its own, and is zero in the slot that had it.
    """
    block = block._replace(tabulated=tuple(t.without(targets) for t in block.tabulated))
    rows, added = len(block.numbers) + np.arange(len(targets)), list(values)
    is_dense = targets <= len(block.dense)
    dense, centre, slots = block.dense.copy(), block.centre.copy(), block.slots.copy()
    dense[targets[is_dense] - 1], centre[targets[is_dense] - 1] = rows[is_dense], 0
    if is_dense.all():
        return _extended(block, added)._replace(dense=dense, centre=centre)
    sparse, stays = targets[~is_dense], np.ones(block.width)
    stays[sparse] = 0
    for slot in slots:
        start, is_ones = slot[1], slot[2] < 0
        later = block.slots[block.slots[:, 1] > start, 1]
        stop = later.min(initial=block.width) if is_ones else block.width
        if not stays[start:stop].all():
            cells, old = slot_values(block, start)
            slot[2] = len(block.numbers) + len(added)
            added.append(old * stays[start:][cells])
    block = _extended(block, added)
    codes = np.vstack([block.codes, np.zeros((1, block.rows), block.codes.dtype)])
    own = np.c_[np.full(len(sparse), len(codes) - 1), sparse, rows[~is_dense]]
    slots = np.vstack([slots[np.argsort(slots[:, 2] >= 0, kind="stable")], own])
    return block._replace(dense=dense, centre=centre, codes=codes, slots=slots)


def _extended(block: Block, added: list[np.ndarray]) -> Block:
    """A copy of the block's own rows, with more rows of numbers."""
    window = slice(block.start, block.stop)
    numbers = np.vstack([block.numbers[:, window], *added])
    codes = block.codes[:, window].copy()
    return block._replace(numbers=numbers, codes=codes, start=0, stop=block.rows)
