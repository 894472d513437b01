"""A penalty on the free parameters, and the minimum of a quadratic plus that penalty."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastglm.jit import kernel
from fastglm.solve.cholesky import factorise

_ROUNDS, _SWEEPS = 500, 8
# Keeps the active columns' Hessian invertible when they hold every level of a factor.
_DAMPING = 1e-11


class IndefiniteError(ArithmeticError):
    """The quadratic has no minimum."""


class Group(NamedTuple):
    """Adds the Euclidean length of `weights * b[members]`."""

    members: np.ndarray
    weights: np.ndarray

    def value(self, b: np.ndarray) -> float:
        """That length."""
        return float(np.linalg.norm(self.weights * b[self.members]))


@dataclass(frozen=True, eq=False)
class Regulariser:
    """`sum(l1 * |b|) + sum(l2 * b ** 2) / 2`, plus its groups. None stands for zeros."""

    l1: np.ndarray | None = None
    l2: np.ndarray | None = None
    groups: tuple[Group, ...] = ()

    @property
    def smooth(self) -> bool:
        """Whether it has no kinks."""
        return self.l1 is None and not self.groups

    def value(self, b: np.ndarray) -> float:
        """The penalty at `b`."""
        total = sum(group.value(b) for group in self.groups)
        total += 0.0 if self.l1 is None else self.l1 @ np.abs(b)
        return float(total + (0.0 if self.l2 is None else self.l2 @ (b * b) / 2))

    def pull(self, b: np.ndarray) -> np.ndarray:
        """The gradient of its quadratic part."""
        return 0 * b if self.l2 is None else self.l2 * b

    def within(self, chosen: np.ndarray, size: int) -> "Regulariser":
        """The penalty on some of `size` parameters, which hold whole groups or none."""
        indices = np.full(size, -1)
        indices[chosen] = np.arange(len(chosen))
        groups = (g._replace(members=indices[g.members]) for g in self.groups)
        l1, l2 = (None if x is None else x[chosen] for x in (self.l1, self.l2))
        return Regulariser(l1, l2, tuple(g for g in groups if g.members[0] >= 0))

    def minimise(
        self, b: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, precision: float
    ) -> tuple[np.ndarray, bool]:
        """The step `d` that minimises `gradient'd + d'Hd / 2 + value(b + d)`, to within
        `precision`, and whether it is stuck: directions without curvature were left out, or
        the search among the kinks was cut short.
        """
        if self.l2 is not None:
            gradient, hessian = gradient + self.l2 * b, hessian + np.diag(self.l2)
        if self.smooth:
            factor = factorise(hessian)
            if factor.indefinite:
                raise IndefiniteError
            return -factor.solve(gradient), not factor.kept.all()
        l1 = np.zeros(len(b)) if self.l1 is None else self.l1
        return _Kinked(l1, self.groups, hessian).minimise(b, gradient, precision)


NO_PENALTY = Regulariser()


@kernel
def _descend(
    hessian: np.ndarray,
    l1: np.ndarray,
    singles: np.ndarray,
    x: np.ndarray,
    slope: np.ndarray,
) -> None:
    """One sweep of exact minimisations, a coordinate at a time."""
    for j in singles:
        aim = hessian[j, j] * x[j] - slope[j]
        new = 0.0
        if abs(aim) > l1[j] * (1 + 1e-12) and hessian[j, j] > 0:
            new = (aim - np.copysign(l1[j], aim)) / hessian[j, j]
        if new != x[j]:
            move, x[j] = new - x[j], new
            for i in range(len(x)):
                slope[i] += move * hessian[j, i]


class _Kinked:
    """Coordinate descent finds which parameters are zero; Newton's method the others."""

    def __init__(
        self, l1: np.ndarray, groups: tuple[Group, ...], hessian: np.ndarray
    ) -> None:
        if not (hessian.diagonal() >= 0).all():
            raise IndefiniteError
        self.kinks, self.hessian = (
            Regulariser(l1, None, groups),
            np.ascontiguousarray(hessian),
        )
        self.l1, self.groups, self.single = l1, groups, np.ones(len(l1), bool)
        self.spectra = []
        for members, weights in groups:
            self.single[members] = False
            corner = hessian[np.ix_(members, members)] / weights / weights[:, None]
            self.spectra.append(np.linalg.eigh(corner))

    def minimise(
        self, b: np.ndarray, gradient: np.ndarray, precision: float
    ) -> tuple[np.ndarray, bool]:
        x, slope, singles = b.copy(), gradient.copy(), np.flatnonzero(self.single)
        for _ in range(_ROUNDS):
            before = x.copy()
            for _ in range(_SWEEPS):
                _descend(self.hessian, self.l1, singles, x, slope)
                for group, spectrum in zip(self.groups, self.spectra):
                    self._shrink(group, spectrum, x, slope)
            complete = self._polish(x, slope)
            slope, moved = gradient + self.hessian @ (x - b), x - before
            if not np.isfinite(slope).all():
                raise IndefiniteError
            travelled = (x - b) @ (slope - gradient)
            if (
                complete
                and moved @ self.hessian @ moved <= precision + 1e-16 * travelled
            ):
                return x - b, False
        return x - b, True

    def _shrink(
        self,
        group: Group,
        spectrum: tuple[np.ndarray, np.ndarray],
        x: np.ndarray,
        slope: np.ndarray,
    ) -> None:
        """Minimise over one group, in units where its penalty is a plain length."""
        (members, weights), (values, vectors) = group, spectrum
        values = np.maximum(values, _DAMPING * values[-1])
        aim = values * (vectors.T @ (weights * x[members])) - vectors.T @ (
            slope[members] / weights
        )
        length = 0.0
        if aim @ aim > 1 + 1e-12 and values[-1] > 0:
            for _ in range(100):  # Newton on 1 / |aim / (values * length + 1)| = 1
                unit = aim / (values * length + 1)
                norm = np.linalg.norm(unit)
                length += (
                    norm**2 * (norm - 1) / (unit**2 @ (values / (values * length + 1)))
                )
                if norm - 1 < 1e-13:
                    break
        new = vectors @ (aim * length / (values * length + 1)) / weights
        slope += (new - x[members]) @ self.hessian[members]
        x[members] = new

    def _polish(self, x: np.ndarray, slope: np.ndarray) -> bool:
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
        matrix, pull = hessian.copy(), (slope + self.l1 * np.sign(x))[chosen]
        for group in live:
            at, length = indices[group.members], group.value(x)
            lean = group.weights**2 * x[group.members] / length
            pull[at] += lean
            matrix[np.ix_(at, at)] += (
                np.diag(group.weights**2) - np.outer(lean, lean)
            ) / length
        matrix[np.diag_indices_from(matrix)] *= 1 + _DAMPING
        _, step, failed = lapack.dposv(matrix.T, -pull, lower=1, overwrite_a=1)
        if failed:
            raise IndefiniteError
        now, kinked = x[chosen], self.l1[chosen] > 0
        crossing = kinked & (now * (now + step) < 0)
        reach = np.where(crossing, -now / np.where(crossing, step, 1), np.inf)
        first = min(reach.min(), 1.0)
        if first == 1 and not live:
            x[chosen] += step
            return True
        # Parameters stop at zero. Going past the first that does is often better still.
        best, lowest, whole, rest = x.copy(), 0.0, False, self.kinks.value(x)
        for share in dict.fromkeys((1.0, 0.5, 0.1, first, first / 10, first / 100)):
            trial = x.copy()
            trial[chosen] = np.where(reach <= share, 0, now + share * step)
            move = trial[chosen] - now
            change = (
                (slope[chosen] + hessian @ move / 2) @ move
                + self.kinks.value(trial)
                - rest
            )
            if change < lowest + 1e-14 * rest * (share == min(first, 1.0)):
                best, lowest, whole = trial, change, share == first == 1
        x[:] = best
        return whole or -(pull @ step) <= 1e-13 * rest
