"""A design's columns: some of them on their own, and the bounds and moments of all."""

from dataclasses import dataclass, replace

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.kernels.block import Block, add_transposed
from fastglm.kernels.columns import recode
from fastglm.kernels.summaries import largest_deviations, weighted_moments
from fastglm.passes.sweep import View


class ColumnSubset:
    """Makes a small block of the columns that the `parameters` belong to.

    `indices` holds where each of those parameters stands among the small block's.
    """

    def __init__(self, design: Design, parameters: np.ndarray, predictors: int) -> None:
        predictor, column = np.divmod(parameters, design.width)
        is_coefficient = predictor < predictors
        kept = np.union1d(column[is_coefficient], [0])
        self.is_constant = len(kept) == 1
        self._dense = kept[(kept > 0) & (kept < design.leading)] - 1
        # One spare column at the end takes every sparse entry that is not wanted.
        self.width = len(kept) + 1
        self._table = np.full(design.width, len(kept), np.uint32)
        self._table[kept] = np.arange(len(kept))
        self._in_use = np.zeros(design.width, bool)
        for product in design.products:
            self._in_use[product.span] = (self._table[product.span] < len(kept)).any()
        self._has_curves = self._in_use[list(design.tensors)].any()
        within = np.where(
            is_coefficient, self._table[column], parameters - predictors * design.width
        )
        self.indices = np.minimum(predictor, predictors) * self.width + within

    def of(self, view: View, basis: Basis) -> Block:
        """The small block of a view's working columns."""
        block = view.written_out(basis) if self._has_curves else view.block(basis)
        leading = 1 + len(self._dense)
        table, window = self._table - np.uint32(leading), slice(block.start, block.stop)
        slots = block.slots[self._in_use[block.slots[:, 1]]]
        codes = np.empty((len(slots), block.stop), np.uint32)
        for out, (row, start, _) in zip(codes, slots):
            recode(block.codes[row, window], table[start:], out[window])
        slots[:, 0], slots[:, 1] = np.arange(len(slots)), leading
        dense, centre = block.dense[self._dense], block.centre[self._dense]
        return Block(
            block.numbers,
            dense,
            centre,
            codes,
            slots,
            block.start,
            block.stop,
            self.width,
        )


@dataclass(frozen=True, eq=False)
class ColumnBounds:
    """The greatest absolute value in each dense column, and in each slot of sparse ones.

    They bound how far a step can move any row's predictor, without a pass. `curves` has
    the first column of each tabulated product, with its zeroed columns, and `scales` the
    greatest number that multiplies it.
    """

    dense: np.ndarray
    slots: np.ndarray
    starts: np.ndarray
    curves: dict[int, tuple[int, ...]]
    scales: np.ndarray

    @classmethod
    def of(cls, block: Block) -> "ColumnBounds":
        """The bounds of one block."""
        window = block.start, block.stop
        stored = largest_deviations(*block.stored_dense(), *window)
        slots, rows = np.ones(len(block.slots)), block.slots[:, 2]
        if len(valued := rows[rows >= 0]):
            centre = np.zeros(len(valued))
            slots[rows >= 0] = largest_deviations(
                block.numbers, valued, centre, *window
            )
        dense = np.zeros(len(block.dense))
        dense[block.dense >= 0] = stored
        curves = {own.tensor.start: own.zeroed for own in block.tabulated}
        scales = [
            1.0 if own.scale is None else np.abs(own.scale).max()
            for own in block.tabulated
        ]
        return cls(dense, slots, block.slots[:, 1], curves, np.array(scales))

    def __add__(self, other: "ColumnBounds") -> "ColumnBounds":
        return replace(
            self,
            dense=np.maximum(self.dense, other.dense),
            slots=np.maximum(self.slots, other.slots),
            scales=np.maximum(self.scales, other.scales),
        )

    def largest_move(self, design: Design, step: np.ndarray) -> float:
        """At least what `LargestMove` would find for these coefficients."""
        size = step.max(axis=0, initial=0) - step.min(axis=0, initial=0)
        move = size[0] + size[1 : 1 + len(self.dense)] @ self.dense
        for product in design.products if len(self.starts) else ():
            span = product.span
            if span.start >= design.leading:
                own = (self.starts >= span.start) & (self.starts < span.stop)
                move += self.slots[own].sum() * size[span].max()
        for (start, zeroed), scale in zip(self.curves.items(), self.scales):
            coefficients = step[:, design.tensors[start].span].copy()
            coefficients[:, zeroed] = 0
            move += scale * design.tensors[start].largest_move(coefficients)
        return float(move)


def add_moments(block: Block, weights: np.ndarray, out: np.ndarray) -> None:
    """Add each column's weighted sum to `out[0]`, and that of its squares to `out[1]`."""
    dense = *block.stored_dense(), block.start
    out[:, block.stored_columns[1:]] += weighted_moments(*dense, weights)
    add_transposed(block._replace(dense=block.dense[:0]), weights[None], out[:1])
    for curves in block.tabulated:
        out[1, curves.tensor.span] += curves.squares(weights)
    sparse = block._replace(dense=block.dense[:0], tabulated=())
    if (block.slots[:, 2] >= 0).any():
        window = slice(block.start, block.stop)
        numbers, codes = block.numbers[:, window] ** 2, block.codes[:, window].copy()
        sparse = sparse._replace(numbers=numbers, codes=codes, start=0, stop=block.rows)
    add_transposed(sparse, weights[None], out[1:])
