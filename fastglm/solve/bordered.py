"""Penalised least squares with the largest random factor eliminated.

In `H + S = [[A, B'], [B, M]]`, `M` is block diagonal. With `V` the inverse of the Schur
complement `A - B'M⁻¹B` and `C = M⁻¹B`, the inverse is `[[V, -VC'], [-CV, M⁻¹ + CVC']]`,
and the determinant is `|M| / |V|`. So time grows only linearly with the levels.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from fastglm.kernels.bordered import BorderedMatrix, block_inverse, block_product
from fastglm.solve.cholesky import Cholesky, factorise
from fastglm.solve.penalty_function import SparseMatrix


class EliminatedLevels(NamedTuple):
    """`M⁻¹` and the pivots of `M`, and the Schur complement without the others' penalty."""

    hessian: BorderedMatrix
    inverse: np.ndarray
    pivots: np.ndarray
    complement: np.ndarray

    @classmethod
    def of(cls, hessian: BorderedMatrix, penalty: np.ndarray) -> "EliminatedLevels":
        """Eliminate the levels, given the diagonal of `S`."""
        blocks, effects = hessian.blocks.copy(), np.arange(len(hessian.blocks))
        blocks[effects, effects] += penalty[hessian.levels]
        inverse, pivots = block_inverse(blocks)
        complement = hessian.corner - hessian.border.sandwich(inverse)
        return cls(hessian, inverse, pivots, complement)

    def reduced(self, right: np.ndarray) -> np.ndarray:
        """The right-hand side of the other parameters' equations."""
        hessian = self.hessian
        alone = block_product(self.inverse, right[hessian.levels])
        return right[hessian.others] - hessian.border.transposed(alone)

    def completed(self, right: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The whole solution, given that of the other parameters."""
        hessian = self.hessian
        left = right[hessian.levels] - hessian.border.times(others)
        return hessian.joined(others, block_product(self.inverse, left))


@dataclass(frozen=True, eq=False)
class BorderedFit:
    """A `WorkingFit` from an elimination, and the `factor` of its Schur complement."""

    b: np.ndarray
    penalised_rss: float
    log_determinant: float
    elimination: EliminatedLevels
    factor: Cholesky

    @cached_property
    def inverse(self) -> np.ndarray:
        """`V`: the part of `(H + S)⁻¹` that belongs to the other parameters."""
        return self.factor.inverse()

    def _on_levels(self, vectors: SparseMatrix) -> dict[int, np.ndarray]:
        """The rows that are not zero on the levels, each as a whole vector."""
        last = self.elimination.hessian.levels[-1, -1]
        first = self.elimination.hessian.levels[0, 0]
        return {
            at: vectors[[at]].toarray()[0]
            for at, own in enumerate(np.split(vectors.indices, vectors.indptr[1:-1]))
            if ((own >= first) & (own <= last)).any()
        }

    def inverse_products(self, vectors: SparseMatrix) -> np.ndarray:
        """See `WorkingFit`."""
        elimination, hessian = self.elimination, self.elimination.hessian
        reduced, whole = vectors[:, hessian.others].toarray(), self._on_levels(vectors)
        for at, vector in whole.items():
            reduced[at] = elimination.reduced(vector)
        out = reduced @ self.inverse @ reduced.T
        for j, u in whole.items():
            solved = block_product(elimination.inverse, u[hessian.levels])
            for k, v in whole.items():
                out[j, k] += (solved * v[hessian.levels]).sum()
        return out

    def traces(self, penalties: SparseMatrix) -> tuple[np.ndarray, np.ndarray]:
        """See `WorkingFit`. A penalty is on the levels or on the others, never on both."""
        hessian, blocks = self.elimination.hessian, self.elimination.inverse
        inverse, others = self.inverse, penalties[:, hessian.others]
        first, second = others @ inverse.diagonal(), others @ (others @ inverse**2).T
        shrunk, spread = {}, {}  # M⁻¹S and VC'SC, for each penalty on the levels
        for j, diagonal in self._on_levels(penalties).items():
            shrunk[j] = blocks * diagonal[hessian.levels]
            spread[j] = inverse @ self._sandwich(shrunk[j])
            first[j] = np.trace(shrunk[j]).sum() + np.trace(spread[j])
            second[j] = second[:, j] = others @ (spread[j] * inverse).sum(axis=1)
        for j, k in combinations_with_replacement(shrunk, 2):
            both = block_product(shrunk[j], shrunk[k])
            second[j, k] = second[k, j] = (
                np.trace(both).sum()
                + 2 * (inverse * self._sandwich(both)).sum()
                + (spread[j] * spread[k].T).sum()
            )
        return first, second

    def _sandwich(self, blocks: np.ndarray) -> np.ndarray:
        """The symmetric part of `B' N M⁻¹ B`, where `N` has these blocks."""
        middle = block_product(blocks, self.elimination.inverse)
        middle = (middle + middle.transpose(1, 0, 2)) / 2
        return self.elimination.hessian.border.sandwich(middle)


class BorderedWorkingModel(NamedTuple):
    """The counterpart of `DenseWorkingModel` for a bordered Hessian."""

    b: np.ndarray
    gradient: np.ndarray
    hessian: BorderedMatrix
    pearson: float

    @property
    def diagonal(self) -> np.ndarray:
        """See `WorkingModel`."""
        return self.hessian.diagonal()

    def fit(self, penalty: np.ndarray) -> BorderedFit:
        """See `WorkingModel`."""
        elimination = EliminatedLevels.of(self.hessian, penalty)
        on_others = penalty[self.hessian.others]
        factor = factorise(elimination.complement + np.diag(on_others))
        right = -self.gradient - penalty * self.b
        step = elimination.completed(right, factor.solve(elimination.reduced(right)))
        b = self.b + step
        change = (2 * self.gradient + self.hessian @ step) @ step + (penalty * b) @ b
        log_determinant = math.inf
        if factor.kept.all() and (elimination.pivots > 0).all():
            pivots = factor.pivots, elimination.pivots
            log_determinant = sum(float(np.log(part).sum()) for part in pivots)
        rss = self.pearson + float(change)
        return BorderedFit(b, rss, log_determinant, elimination, factor)
