"""The minimum of a quadratic plus a lasso or a group lasso."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastglm.jit import kernel
from fastglm.solve.cholesky import IndefiniteError

_ROUNDS, _SWEEPS = 500, 8
# Keeps the active columns' Hessian invertible when they hold every level of a factor.
_DAMPING = 1e-11
# A gradient within this share of its bound is a tie, and its parameter stays at zero.
_TIE = 1e-12
# The relative rounding in a sum of many terms, and in one number.
_ROUNDING, _EPSILON = 1e-13, 1e-16


class Group(NamedTuple):
    """Adds the Euclidean length of `weights * b[members]`."""

    members: np.ndarray
    weights: np.ndarray

    def value(self, b: np.ndarray) -> float:
        """That length."""
        return float(np.linalg.norm(self.weights * b[self.members]))


@kernel
def _descend(
    hessian: np.ndarray,
    l1: np.ndarray,
    singles: np.ndarray,
    x: np.ndarray,
    gradient_at_x: np.ndarray,
) -> None:
    """One sweep of exact minimisations, a coordinate at a time."""
    for j in singles:
        target = hessian[j, j] * x[j] - gradient_at_x[j]
        new = 0.0
        if abs(target) > l1[j] * (1 + _TIE) and hessian[j, j] > 0:
            new = (target - np.copysign(l1[j], target)) / hessian[j, j]
        if new != x[j]:
            move, x[j] = new - x[j], new
            for i in range(len(x)):
                gradient_at_x[i] += move * hessian[j, i]


class CoordinateDescent:
    """Minimises a quadratic plus `sum(l1 * |x|)` and the `groups`' lengths.

    Sweeps of coordinate descent find which parameters are zero, and a Newton step among
    the others then makes up for their correlation.
    """

    def __init__(
        self, l1: np.ndarray, groups: tuple[Group, ...], hessian: np.ndarray
    ) -> None:
        if not (hessian.diagonal() >= 0).all():
            raise IndefiniteError
        self.hessian = np.ascontiguousarray(hessian)
        self.l1, self.groups, self.single = l1, groups, np.ones(len(l1), bool)
        self.spectra = []
        for members, weights in groups:
            self.single[members] = False
            corner = hessian[np.ix_(members, members)] / weights / weights[:, None]
            self.spectra.append(np.linalg.eigh(corner))

    def _penalty(self, x: np.ndarray) -> float:
        return float(self.l1 @ np.abs(x)) + sum(group.value(x) for group in self.groups)

    def minimise(
        self, b: np.ndarray, gradient: np.ndarray, precision: float
    ) -> tuple[np.ndarray, bool]:
        """The step from `b`, and whether the search was cut short of `precision`."""
        x, gradient_at_x, singles = (
            b.copy(),
            gradient.copy(),
            np.flatnonzero(self.single),
        )
        for _ in range(_ROUNDS):
            before = x.copy()
            for _ in range(_SWEEPS):
                _descend(self.hessian, self.l1, singles, x, gradient_at_x)
                for group, spectrum in zip(self.groups, self.spectra):
                    self._shrink(group, spectrum, x, gradient_at_x)
            complete = self._newton_step(x, gradient_at_x)
            gradient_at_x, moved = gradient + self.hessian @ (x - b), x - before
            if not np.isfinite(gradient_at_x).all():
                raise IndefiniteError
            travelled = (x - b) @ (gradient_at_x - gradient)
            if (
                complete
                and moved @ self.hessian @ moved <= precision + _EPSILON * travelled
            ):
                return x - b, False
        return x - b, True

    def _shrink(
        self,
        group: Group,
        spectrum: tuple[np.ndarray, np.ndarray],
        x: np.ndarray,
        gradient_at_x: np.ndarray,
    ) -> None:
        """Minimise over one group, in units where its penalty is a plain length."""
        (members, weights), (values, vectors) = group, spectrum
        values = np.maximum(values, _DAMPING * values[-1])
        target = values * (vectors.T @ (weights * x[members])) - vectors.T @ (
            gradient_at_x[members] / weights
        )
        length = 0.0
        if target @ target > 1 + _TIE and values[-1] > 0:
            for _ in range(100):  # Newton on 1 / |target / (values * length + 1)| = 1
                unit = target / (values * length + 1)
                norm = np.linalg.norm(unit)
                length += (
                    norm**2 * (norm - 1) / (unit**2 @ (values / (values * length + 1)))
                )
                if norm - 1 < _ROUNDING:
                    break
        new = vectors @ (target * length / (values * length + 1)) / weights
        gradient_at_x += (new - x[members]) @ self.hessian[members]
        x[members] = new

    def _newton_step(self, x: np.ndarray, gradient_at_x: np.ndarray) -> bool:
        """A Newton step among the parameters that are not held at zero; True if whole."""
        active = (x != 0) | (
            self.single & (self.l1 == 0) & (self.hessian.diagonal() > 0)
        )
        live = [group for group in self.groups if x[group.members].any()]
        for group in live:
            active[group.members] = True
        if not active.any():
            return True
        indices, chosen = np.cumsum(active) - 1, np.flatnonzero(active)
        hessian = self.hessian.take(chosen, axis=0).take(chosen, axis=1)
        matrix, right = hessian.copy(), (gradient_at_x + self.l1 * np.sign(x))[chosen]
        for group in live:
            at, length = indices[group.members], group.value(x)
            unit_gradient = group.weights**2 * x[group.members] / length
            right[at] += unit_gradient
            matrix[np.ix_(at, at)] += (
                np.diag(group.weights**2) - np.outer(unit_gradient, unit_gradient)
            ) / length
        matrix[np.diag_indices_from(matrix)] *= 1 + _DAMPING
        _, step, failed = lapack.dposv(matrix.T, -right, lower=1, overwrite_a=1)
        if failed:
            raise IndefiniteError
        now, in_lasso = x[chosen], self.l1[chosen] > 0
        crossing = in_lasso & (now * (now + step) < 0)
        reach = np.where(crossing, -now / np.where(crossing, step, 1), np.inf)
        first = min(reach.min(), 1.0)
        if first == 1 and not live:
            x[chosen] += step
            return True
        # Parameters stop at zero. Going past the first that does is often better still.
        best, lowest, whole, rest = x.copy(), 0.0, False, self._penalty(x)
        for share in dict.fromkeys((1.0, 0.5, 0.1, first, first / 10, first / 100)):
            trial = x.copy()
            trial[chosen] = np.where(reach <= share, 0, now + share * step)
            move = trial[chosen] - now
            change = (
                (gradient_at_x[chosen] + hessian @ move / 2) @ move
                + self._penalty(trial)
                - rest
            )
            if change < lowest + _ROUNDING / 10 * rest * (share == min(first, 1.0)):
                best, lowest, whole = trial, change, share == first == 1
        x[:] = best
        return whole or -(right @ step) <= _ROUNDING * rest
