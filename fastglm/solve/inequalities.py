"""Linear inequalities on the parameters, and the minimum of a quadratic under them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastglm.errors import ConvergenceError
from fastglm.solve.cholesky import Cholesky, factorise

# What is left of the target in `least_distance` is rounding below this: no point is feasible.
_INFEASIBLE = 1e-10
# Lawson and Hanson's method adds about one inequality in each iteration.
_ITERATIONS_PER_ROW = 30
# Among rows of unit length, a pivot below this is a row that the others imply.
_DEPENDENT = 1e-9
# In a direction, a column's share below this is rounding.
_NO_SHARE = 1e-8
# A parameter that keeps less than this share of its variance is set by the equalities.
_NO_VARIANCE = 1e-14
# The relative rounding in a sum of products.
ROUNDING = 1e-12


def least_distance(matrix: np.ndarray, lower: np.ndarray) -> np.ndarray | None:
    """The shortest `z` with `matrix @ z >= lower`, or None if there is none.

    Its dual is non-negative least squares (Lawson and Hanson 1974, chapter 23).
    """
    from scipy.optimize import nnls

    lengths = np.linalg.norm(matrix, axis=1)
    if (lower[lengths == 0] > 0).any():
        return None
    used = lengths > 0
    rows, lower = matrix[used] / lengths[used, None], lower[used] / lengths[used]
    if (scale := lower.max(initial=0)) <= 0:
        return np.zeros(matrix.shape[1])
    target = np.r_[np.zeros(matrix.shape[1]), 1.0]
    try:
        multipliers, left = nnls(
            np.vstack([rows.T, lower / scale]),
            target,
            maxiter=_ITERATIONS_PER_ROW * len(lower),
        )
    except RuntimeError:
        raise _failure() from None
    if left < _INFEASIBLE:
        return None
    # Solving again on the active rows meets them to the last digit.
    return np.linalg.lstsq(rows[multipliers > 0], lower[multipliers > 0])[0]


def _failure() -> ConvergenceError:
    return ConvergenceError(
        "The fit did not converge under its constraints, whose columns may be nearly "
        "collinear. Use fewer knots or levels, or remove a constraint."
    )


def independent(matrix: np.ndarray) -> np.ndarray:
    """The indices of some rows that span all the rows, and are linearly independent."""
    lengths = np.linalg.norm(matrix, axis=1)
    used = np.flatnonzero(lengths)
    if not len(used):
        return used
    triangle, order = linalg.qr(matrix[used].T / lengths[used], mode="r", pivoting=True)
    return np.sort(
        used[order[: np.count_nonzero(np.abs(triangle.diagonal()) > _DEPENDENT)]]
    )


class Equalities(NamedTuple):
    """Says that `matrix @ b[indices]` is known. Its rows are linearly independent."""

    indices: np.ndarray
    matrix: np.ndarray

    def on(self, chosen: np.ndarray) -> np.ndarray:
        """Independent rows over the `chosen` parameters, when all the others are known."""
        rows = np.zeros((len(self.matrix), len(chosen)))
        if not len(rows):
            return rows
        _, own, theirs = np.intersect1d(self.indices, chosen, return_indices=True)
        rows[:, theirs] = self.matrix[:, own]
        return rows[independent(rows)]

    def given(self, inverse: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The `chosen` parameters' inverse information `V`, less `VA'(AVA')⁻¹AV`."""
        rows = self.on(chosen)
        if not len(rows):
            return inverse
        # Rows that are nearly alike, as a spline's are, become orthonormal in units of `V`.
        scale = np.sqrt(inverse.diagonal()) + np.finfo(float).tiny ** 0.5
        rows = np.linalg.qr((rows * scale).T)[0].T
        correlation = inverse / scale / scale[:, None]
        images = rows @ correlation
        shares = factorise(images @ rows.T).solve(images.T).T
        correlation -= images.T @ shares
        # Projecting from both sides leaves no rounding of the first order along the rows.
        correlation -= (correlation @ rows.T) @ shares
        known = correlation.diagonal() < _NO_VARIANCE
        correlation[known], correlation[:, known] = 0, 0
        return (correlation + correlation.T) / 2 * scale * scale[:, None]


NO_EQUALITIES = Equalities(np.zeros(0, np.intp), np.zeros((0, 0)))


@dataclass(frozen=True, eq=False)
class Inequalities:
    """`matrix @ b[indices] >= lower`, which some `b` satisfies."""

    indices: np.ndarray
    matrix: np.ndarray
    lower: np.ndarray

    def slack(self, b: np.ndarray) -> np.ndarray:
        """How far `b` lies inside each inequality."""
        return self.matrix @ b[self.indices] - self.lower

    def restricted(self, chosen: np.ndarray) -> "Inequalities | None":
        """Those on the `chosen` parameters, with all others at zero, if any are left."""
        _, own, theirs = np.intersect1d(self.indices, chosen, return_indices=True)
        used = self.matrix[:, own].any(axis=1)
        if not used.any():
            return None
        return Inequalities(theirs, self.matrix[used][:, own], self.lower[used])

    def nearest(self, b: np.ndarray) -> np.ndarray:
        """The feasible point that is nearest to `b`."""
        if not np.isfinite(b).all():
            return b
        move = least_distance(self.matrix, -self.slack(b))
        if move is None:
            raise _failure()
        out = b.copy()
        out[self.indices] += move
        return out

    def rates(self, direction: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        """How fast each slack grows along a direction, with mere rounding as zero.

        `spreads` has each column's sum of squares, which gives a coefficient its unit.
        """
        lengths = np.sqrt(np.where(spreads > 0, spreads, 1.0))
        rounding = _NO_SHARE * np.abs(direction * lengths).max() / lengths[self.indices]
        rates = self.matrix @ direction[self.indices]
        return np.where(np.abs(rates) > np.abs(self.matrix) @ rounding, rates, 0.0)

    def step(self, b: np.ndarray, gradient: np.ndarray, factor: Cholesky) -> np.ndarray:
        """The feasible step that minimises `gradient'd + d'Hd / 2`, given `H = LL'`.

        It is the unconstrained step plus the correction `c` whose `L'c` is shortest.
        """
        free = -factor.solve(gradient)
        shortfall = -self.slack(b + free)
        if not shortfall.max() > 0:
            return free
        units = np.zeros((len(b), len(self.indices)))
        units[self.indices, np.arange(len(self.indices))] = 1
        kept, scale = factor.kept, factor.scale[factor.kept]
        lower = factor.lower if kept.all() else factor.lower[np.ix_(kept, kept)]
        whitened = linalg.solve_triangular(
            lower, units[kept] / scale[:, None], lower=True
        )
        directions, triangle = np.linalg.qr(whitened)
        rows = self.matrix @ triangle.T
        moves = rows.any(axis=1)  # the others rest on columns without curvature
        shortest = least_distance(rows[moves], shortfall[moves])
        if shortest is None:
            raise _failure()
        free[kept] += (
            linalg.solve_triangular(lower, directions @ shortest, lower=True, trans=1)
            / scale
        )
        # A long free step leaves its rounding behind.
        return self.nearest(b + free) - b
