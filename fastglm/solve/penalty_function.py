"""A penalty as a function of the parameters: a quadratic plus a non-smooth part."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastglm.solve.cholesky import IndefiniteError, factorise
from fastglm.solve.coordinate_descent import CoordinateDescent, Group
from fastglm.solve.inequalities import Inequalities
from fastglm.solve.multipliers import constrained_descent

# SciPy's sparse arrays, which are imported only when a fit has a quadratic penalty.
SparseMatrix = Any


def diagonal_matrix(diagonal: np.ndarray) -> SparseMatrix:
    """The sparse matrix with this diagonal."""
    from scipy import sparse

    return sparse.diags_array(diagonal, format="csr")


@dataclass(frozen=True, eq=False)
class PenaltyFunction:
    """`b'Sb / 2 + sum(l1 * |b|)`, plus the length of each group. None stands for zeros.

    `S`, the `quadratic`, is any sparse positive semi-definite matrix. Given
    `constraints`, a search keeps to the points that meet them.
    """

    quadratic: SparseMatrix | None = None
    l1: np.ndarray | None = None
    groups: tuple[Group, ...] = ()
    constraints: Inequalities | None = None

    @property
    def smooth(self) -> bool:
        """Whether it is only a quadratic, within any constraints."""
        return self.l1 is None and not self.groups

    def value(self, b: np.ndarray) -> float:
        """The penalty at `b`."""
        total = sum(group.value(b) for group in self.groups)
        if self.l1 is not None:
            total += self.l1 @ np.abs(b)
        return float(total + self.times(b) @ b / 2)

    def times(self, b: np.ndarray) -> np.ndarray:
        """`S b` along the last axis: the gradient of the quadratic part."""
        return 0 * b if self.quadratic is None else (self.quadratic @ b.T).T

    def diagonal(self, size: int) -> np.ndarray:
        """The diagonal of `S`, given the number of parameters."""
        return np.zeros(size) if self.quadratic is None else self.quadratic.diagonal()

    def penalises(self, size: int) -> np.ndarray:
        """Whether it depends on each parameter, given their number."""
        found = self.diagonal(size) > 0
        if self.l1 is not None:
            found |= self.l1 > 0
        for group in self.groups:
            found[group.members] = True
        return found

    def restricted(self, chosen: np.ndarray, size: int) -> "PenaltyFunction":
        """The penalty on some of `size` parameters, with the others at zero."""
        indices = np.full(size, -1)
        indices[chosen] = np.arange(len(chosen))
        groups = []
        for members, weights in self.groups:
            if (kept := indices[members] >= 0).any():
                groups.append(Group(indices[members[kept]], weights[kept]))
        return PenaltyFunction(
            None if self.quadratic is None else self.quadratic[chosen][:, chosen],
            None if self.l1 is None else self.l1[chosen],
            tuple(groups),
            self.constraints and self.constraints.restricted(chosen),
        )

    def feasible(self, b: np.ndarray) -> np.ndarray:
        """The nearest point that meets the constraints."""
        return self.constraints.nearest(b) if self.constraints else b

    def added_to(self, hessian: np.ndarray) -> np.ndarray:
        """`hessian + S`."""
        return hessian if self.quadratic is None else hessian + self.quadratic

    def curvature(self, b: np.ndarray) -> np.ndarray:
        """The penalty's dense Hessian at a `b` in which no group is zero."""
        out = self.added_to(np.zeros((len(b), len(b))))
        for group in self.groups:
            length = group.value(b)
            gradient = group.weights**2 * b[group.members] / length
            own = np.diag(group.weights**2) - np.outer(gradient, gradient)
            out[np.ix_(group.members, group.members)] += own / length
        return out

    def minimise(
        self, b: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, precision: float
    ) -> tuple[np.ndarray, bool]:
        """The step `d` that minimises `gradient'd + d'Hd / 2 + value(b + d)`.

        Also says whether it is incomplete: directions without curvature were left out, or
        coordinate descent did not come within `precision` of the minimum.
        """
        gradient, hessian = gradient + self.times(b), self.added_to(hessian)
        if self.smooth:
            factor = factorise(hessian)
            if factor.indefinite:
                raise IndefiniteError
            if self.constraints:
                return self.constraints.step(b, gradient, factor), not factor.kept.all()
            return -factor.solve(gradient), not factor.kept.all()
        l1 = np.zeros(len(b)) if self.l1 is None else self.l1
        if self.constraints:
            return constrained_descent(
                self.constraints, b, gradient, hessian, l1, self.groups, precision
            )
        descent = CoordinateDescent(l1, self.groups, hessian)
        return descent.minimise(b, gradient, precision)


NO_PENALTY = PenaltyFunction()
