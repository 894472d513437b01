"""The minimum of a quadratic plus a lasso or a group lasso, under linear inequalities.

This is the method of multipliers (Rockafellar 1973). Each round minimises the objective
plus a stiff quadratic in the inequalities that press, and then updates their multipliers.
"""

from dataclasses import dataclass

import numpy as np

from fastglm.solve.coordinate_descent import CoordinateDescent, Group
from fastglm.solve.inequalities import ROUNDING, Inequalities

# A violation is this many times stiffer than the loss, so that each round divides it by
# about as much. Rounds end once it is within this share of the error allowed.
_STIFFNESS, _VIOLATION_SHARE = 1e4, 1e-4
_MOST_ROUNDS, _MOST_STEPS = 100, 200
# A line search must find the narrow valley just beyond the first inequality that it meets.
_SHARE_ERROR = 1e-10


@dataclass
class _Augmented:
    """The augmented Lagrangian of a quadratic about `b`, under `rows @ x >= lower`."""

    b: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    l1: np.ndarray
    groups: tuple[Group, ...]
    rows: np.ndarray
    lower: np.ndarray
    multipliers: np.ndarray

    def pressure(self, x: np.ndarray) -> np.ndarray:
        """The force of each inequality, which is its multiplier in the next round."""
        return np.maximum(
            self.multipliers - _STIFFNESS * (self.rows @ x - self.lower), 0
        )

    def value(self, x: np.ndarray) -> float:
        d, pressure = x - self.b, self.pressure(x)
        penalty = self.l1 @ np.abs(x) + sum(group.value(x) for group in self.groups)
        loss = (self.gradient + self.hessian @ d / 2) @ d
        return float(loss + penalty + pressure @ pressure / (2 * _STIFFNESS))

    def minimum(self, x: np.ndarray, precision: float) -> tuple[np.ndarray, bool]:
        """Newton's method from `x`, and whether it stopped short of `precision`."""
        for _ in range(_MOST_STEPS):
            pressure = self.pressure(x)
            pressing = self.rows[pressure > 0]
            hessian = self.hessian + _STIFFNESS * pressing.T @ pressing
            gradient = (
                self.gradient + self.hessian @ (x - self.b) - pressure @ self.rows
            )
            descent = CoordinateDescent(self.l1, self.groups, hessian)
            move, incomplete = descent.minimise(x, gradient, precision)
            same = np.array_equal(self.pressure(x + move) > 0, pressure > 0)
            if same or move @ hessian @ move <= precision:
                return x + move, incomplete
            x = self._along(x, move)
        return x, True

    def _along(self, x: np.ndarray, move: np.ndarray) -> np.ndarray:
        from scipy.optimize import minimize_scalar

        best = minimize_scalar(
            lambda share: self.value(x + share * move),
            bounds=(0, 1),
            options={"xatol": _SHARE_ERROR},
        )
        return x + (1.0 if self.value(x + move) <= best.fun else best.x) * move


def constrained_descent(
    constraints: Inequalities,
    b: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    l1: np.ndarray,
    groups: tuple[Group, ...],
    precision: float,
) -> tuple[np.ndarray, bool]:
    """The step from `b`, and whether the search was cut short of `precision`."""
    diagonal, own = hessian.diagonal(), constraints.indices
    roots = np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1.0))
    # In these units, moving one coefficient to violate a row by 1 costs about 1.
    lengths = np.linalg.norm(constraints.matrix / roots[own], axis=1)
    rows = np.zeros((len(lengths), len(b)))
    rows[:, own] = constraints.matrix / lengths[:, None]
    lower, x = constraints.lower / lengths, b
    augmented = _Augmented(
        b, gradient, hessian, l1, groups, rows, lower, np.zeros(len(lower))
    )
    for _ in range(_MOST_ROUNDS):
        x, incomplete = augmented.minimum(x, precision)
        before, augmented.multipliers = augmented.multipliers, augmented.pressure(x)
        violation = np.abs(augmented.multipliers - before) / _STIFFNESS
        rounding = ROUNDING * np.abs(rows) @ np.abs(x)
        if (violation <= _VIOLATION_SHARE * precision**0.5 + rounding).all():
            return x - b, incomplete
    return x - b, True
