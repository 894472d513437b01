"""The information on some parameters, after eliminating effects that are too many to list.

This is the one way to the rank check's `X'X` and to a sandwich's bread.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastglm.passes.cross_products import CrossProducts
from fastglm.passes.sweep import Job, Sums, together
from fastglm.solve.conjugate_gradients import Iterate
from fastglm.solve.normal_equations import NormalEquations, summed_border

# The relative rounding that a long sum of products may carry, with room to spare.
SUMMING_ERROR = 1e-12
# What the effects leave of a column is found to this relative error in its square.
_ELIMINATION_ERROR = 1e-9
# Where they leave almost nothing, this share of the column stands in for what is left.
# The remainder is then exact enough to show that the column is aliased.
_ALMOST_NOTHING = 1e-8
# Columns are solved together while they have this many entries, or the budget has this
# many bytes for each.
_MOST_ENTRIES, _ENTRY_BYTES = 2_500_000, 128


class Information(NamedTuple):
    """`X'WX` of the parameters at `indices`, less what the effects explain of them.

    `noise` is the absolute error of each diagonal entry, and `total_weight` is the sum of
    `W`. With effects, each row of `projection` mixes the parameters into what the effects
    leave of one column.
    """

    indices: np.ndarray
    matrix: np.ndarray
    noise: np.ndarray
    total_weight: float
    projection: np.ndarray | None = None

    @classmethod
    def of(cls, indices: np.ndarray, matrix: np.ndarray, total: float) -> "Information":
        """The information that a matrix of sums holds, without effects."""
        return cls(indices, matrix, SUMMING_ERROR * np.abs(matrix.diagonal()), total)

    def spread(self, mixes: np.ndarray, size: int) -> np.ndarray:
        """Mixes of these columns, one in each row, as directions among `size` parameters."""
        if self.projection is not None:
            return mixes @ self.projection
        out = np.zeros((len(mixes), size))
        out[:, self.indices] = mixes
        return out


def information(
    products: CrossProducts,
    indices: np.ndarray,
    effects: np.ndarray,
    border: Sums | None = None,
    least_eigenvalue: float = 1.0,
) -> Job[Information]:
    """The information on `indices`, with `effects` eliminated by conjugate gradients.

    Those can use a `border` and a `least_eigenvalue` that are already known.
    """
    if not len(effects):
        whole = yield from products.matrix(np.r_[0, indices])
        return Information.of(indices, whole[1:, 1:], whole[0, 0])
    mixes, order = np.zeros((len(indices), products.size)), np.arange(len(indices))
    mixes[order, indices] = 1
    design = products.design
    if products.size == design.width and (indices < design.leading).all():
        border = border or (yield from summed_border(products))
        images = border["expected"].border().T[indices]
    elif border:
        images = yield from products.times(mixes)
    else:
        border, images = yield from together(
            summed_border(products), products.times(mixes)
        )
    own, matrix = images[order, indices], images[:, indices]
    equations = NormalEquations.among(products, border, effects)
    budget = design.pair_plan.budget if design.pair_plan else 0
    batch = max(int(max(_MOST_ENTRIES, budget / _ENTRY_BYTES) // products.size), 1)
    for some in (slice(at, at + batch) for at in range(0, len(indices), batch)):
        done = partial(_is_eliminated, own[some])
        found = yield from equations.solve(images[some], done, least_eigenvalue)
        mixes[some] -= found.x
        matrix[some] -= found.x @ images.T
        # With the residuals, the error is of second order in that of the solutions. Those
        # of later batches are not known yet, so only the lower triangle is right.
        residuals = np.where(equations.wanted, found.residual, 0)
        matrix[some, : some.stop] += residuals @ mixes[: some.stop].T
    matrix = np.tril(matrix) + np.tril(matrix, -1).T
    noise = SUMMING_ERROR * own + _ELIMINATION_ERROR * np.abs(matrix.diagonal())
    return Information(indices, matrix, noise, border["expected"].diagonal()[0], mixes)


def _is_eliminated(squares: np.ndarray, iterate: Iterate) -> np.ndarray:
    """Whether enough is known of what the effects leave of columns with these `squares`."""
    left = np.maximum(squares - iterate.energy, _ALMOST_NOTHING * squares)
    return iterate.error <= _ELIMINATION_ERROR * left
