"""The scores of both stages of two-stage least squares, side by side for one pass."""

from dataclasses import dataclass

import numpy as np

from fastglm.kernels.block import Block, product
from fastglm.passes.derivatives import row_terms, weighted
from fastglm.passes.meat import Scores
from fastglm.passes.sweep import Sums, View

# The scores are written out for about this many values at a time.
_MOST_VALUES = 2**21


@dataclass(frozen=True, eq=False, kw_only=True)
class StageScores(Scores):
    """Each row's influence on the second stage's coefficients, and then on the first's.

    The rows of `projection`, `instruments` and `residuals` mix the working columns. The
    first are multiplied by the `predictor`'s residual. Each of the `instruments` is
    multiplied by each of the first stage's `residuals`, which vary slowest.
    """

    projection: np.ndarray
    instruments: np.ndarray
    residuals: np.ndarray

    @property
    def width(self) -> int:
        """The number of scores, after a constant that is not used."""
        return 1 + len(self.projection) + len(self.residuals) * len(self.instruments)

    def of(self, view: View) -> tuple[Block, np.ndarray]:
        """The scores as the columns of a block, and the rows' weights."""
        block, terms = row_terms(self.predictor, view)
        size, second = self.width - 1, len(self.projection)
        columns = np.empty((size, block.rows))
        np.multiply(product(block, self.projection), terms.gradient, columns[:second])
        np.multiply(
            product(block, self.residuals)[:, None],
            product(block, self.instruments),
            columns[second:].reshape(len(self.residuals), -1, block.rows),
        )
        dense = columns, np.arange(size), np.zeros(size)
        scores = Block(*dense, block.codes, block.slots[:0], 0, block.rows, size + 1)
        return scores, weighted(np.ones((1, block.rows)), view.weight)

    def add(self, sums: Sums, view: View) -> None:
        """Add the rows' outer products."""
        for rows in view.rows.pieces(_MOST_VALUES // self.width):
            super().add(sums, View(rows, view.design, view.family))
