"""`X'WX` for any weights: as a matrix, in part, or times some vectors."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.kernels.block import add_transposed, product
from fastglm.kernels.bordered import BorderedMatrix
from fastglm.passes.columns import ColumnSubset, add_moments
from fastglm.passes.derivatives import (
    add_curvature,
    assembled,
    pairs,
    row_terms,
    weighted,
)
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, Sums, View, ask

# Directions are multiplied this many at a time, so that their moves stay in the cache.
BATCH = 8
# Rows of a matrix that are picked at a time, so that there is no third copy of it.
_PANEL = 128
# A matrix with fewer rows is too small for a second copy to matter.
_LEAST_IN_PLACE = 1_000


class RowWeights(Protocol):
    """The `W` of `X'WX`, over some linear predictors and auxiliary parameters."""

    @property
    def shape(self) -> tuple[int, int]:
        """The number of predictors, and of auxiliary parameters."""

    def of(self, view: View) -> np.ndarray:
        """A row of weights for each pair of those, in the order of `pairs`."""


def row_counts(view: View) -> np.ndarray:
    """The number of rows of the data that each row stands for, as a matrix of one row."""
    rows = view.rows
    if rows.sampling_weight is None:
        return rows.counts()[None]
    return rows.counts()[None] * rows.sampling_weight[rows.window]


class EqualWeights:
    """Every row of the data counts once, which gives `X'X`."""

    shape = 1, 0

    def of(self, view: View) -> np.ndarray:
        """The weights of one view."""
        return row_counts(view)


class PriorWeights:
    """Every row counts by its weight in the loss."""

    shape = 1, 0

    def of(self, view: View) -> np.ndarray:
        """The weights of one view."""
        return weighted(np.ones((1, len(view.rows))), view.weight)


@dataclass(frozen=True, eq=False)
class Curvatures:
    """The working weights at some coefficients. `kind` is observed or expected."""

    predictor: Predictor
    kind: str = "expected"

    @property
    def shape(self) -> tuple[int, int]:
        """That of the family."""
        return self.predictor.family.predictors, self.predictor.family.auxiliary

    def of(self, view: View) -> np.ndarray:
        """The weights of one view."""
        terms = row_terms(self.predictor, view)[1]
        return weighted(getattr(terms, self.kind)(), view.weight)


@dataclass(frozen=True, eq=False)
class CrossProducts:
    """`X'WX` in the working columns of a `basis`. Each method takes one pass."""

    design: Design
    basis: Basis
    weights: RowWeights

    @property
    def size(self) -> int:
        """The number of parameters."""
        predictors, auxiliary = self.weights.shape
        return predictors * self.design.width + auxiliary

    def matrix(self, indices: np.ndarray) -> Job[np.ndarray]:
        """The rows and columns of these parameters."""
        subset = subset_for(self.design, indices, self.weights.shape[0])
        sums = yield from ask(_Summed(self.basis, self.weights, True, subset))
        whole = assembled(sums, "expected", *self.weights.shape)
        return cut_down(whole, subset.indices if subset else indices)

    def moments(self) -> Job[np.ndarray]:
        """Two rows: each column's weighted sum, and that of its squares."""
        return (yield from ask(_Moments(self.basis, self.weights)))["moments"]

    def border(self) -> Job[Sums]:
        """The diagonal, and the products with the constant and the dense columns."""
        return ask(_Summed(self.basis, self.weights, False, None))

    def times(self, directions: np.ndarray) -> Job[np.ndarray]:
        """The matrix times each row of `directions`, without forming it."""
        sums = yield from ask(_Multiplied(self.basis, self.weights, directions))
        return sums["products"]


def subset_for(
    design: Design, indices: np.ndarray, predictors: int
) -> ColumnSubset | None:
    """The columns of these parameters on their own, if they are few enough to pay."""
    if 2 * len(indices) < predictors * design.width:
        return ColumnSubset(design, indices, predictors)
    return None


def submatrix(matrix: np.ndarray | BorderedMatrix, indices: np.ndarray) -> np.ndarray:
    """These rows and columns."""
    if isinstance(matrix, BorderedMatrix):
        return matrix.among_others(indices)
    out = np.empty((len(indices), len(indices)))
    for at in range(0, len(indices), _PANEL):
        rows = matrix.take(indices[at : at + _PANEL], axis=0)
        out[at : at + _PANEL] = rows.take(indices, axis=1)
    return out


def cut_down(matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Like `submatrix`, but a large result takes the place of the matrix, which is lost."""
    size = len(indices)
    if not max(_LEAST_IN_PLACE, 0.8 * len(matrix)) <= size <= len(matrix):
        return submatrix(matrix, indices)
    for at in range(0, len(matrix), _PANEL):
        matrix[at : at + _PANEL, :size] = matrix[at : at + _PANEL].take(indices, axis=1)
    for at in range(0, size, _PANEL):
        matrix[:size, at : at + _PANEL] = matrix[indices, at : at + _PANEL]
    out = matrix.reshape(-1)[: size * size].reshape(size, size)
    for at in range(size):  # each row moves toward the front, past none still to move
        out[at] = matrix[at, :size]
    return out


@dataclass(frozen=True, eq=False)
class _Summed:
    basis: Basis
    weights: RowWeights
    whole: bool
    subset: ColumnSubset | None

    @property
    def hessian(self) -> bool:
        return self.whole and isinstance(self.weights, Curvatures)

    def add(self, sums: Sums, view: View) -> None:
        basis, subset = self.basis, self.subset
        block = subset.of(view, basis) if subset else view.block(basis)
        rows, predictors = self.weights.of(view), self.weights.shape[0]
        add_curvature(sums, "expected", block, rows, predictors, self.whole)


@dataclass(frozen=True, eq=False)
class _Moments:
    basis: Basis
    weights: RowWeights

    def add(self, sums: Sums, view: View) -> None:
        block, weights = view.block(self.basis), self.weights.of(view)[0]
        add_moments(block, weights, sums.zeros("moments", (2, block.width)))


@dataclass(frozen=True, eq=False)
class _Multiplied:
    basis: Basis
    weights: RowWeights
    directions: np.ndarray

    def add(self, sums: Sums, view: View) -> None:
        block, rows = view.block(self.basis), self.weights.of(view)
        out = sums.zeros("products", self.directions.shape)
        if len(rows) == 1:
            for at in range(0, len(out), BATCH):
                moves = product(block, self.directions[at : at + BATCH])
                moves *= rows
                add_transposed(block, moves, out[at : at + BATCH])
            return
        k = self.weights.shape[0]
        size = k * block.width
        for direction, result in zip(self.directions, out):
            each = [*product(block, direction[:size].reshape(k, -1)), *direction[size:]]
            changes = np.zeros((len(each), block.rows))
            for row, (a, b) in zip(rows, pairs(len(each))):
                changes[a] += row * each[b]
                if a != b:
                    changes[b] += row * each[a]
            add_transposed(block, changes[:k], result[:size].reshape(k, -1))
            result[size:] += changes[k:].sum(axis=1)
