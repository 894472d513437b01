"""The loss as a function of the free parameters: all that a solver sees of the rows."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fastglm.design.basis import Basis
from fastglm.families import Family
from fastglm.passes.derivatives import (
    Derivatives,
    Drift,
    Products,
    Selection,
    Subset,
    assembled,
)
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, Sums, ask


def _no_matrix() -> np.ndarray:
    return np.zeros((0, 0))


@dataclass(frozen=True, eq=False)
class Point:
    """The loss and its derivatives at `b`. An `exact` point has its Hessians."""

    b: np.ndarray
    loss: float
    gradient: np.ndarray
    sums: Sums
    exact: bool = False
    observed: np.ndarray = field(default_factory=_no_matrix)
    expected: np.ndarray = field(default_factory=_no_matrix)

    @property
    def valid(self) -> bool:
        """Whether every row's mean lies in the family's range."""
        return math.isfinite(self.loss + self.gradient.sum())


@dataclass(frozen=True, eq=False)
class Objective:
    """The loss over the parameters at the places `free`, with all others at zero.

    Places count a block's `width` columns for each predictor, then the family's global
    parameters. `residual_df` scales the dispersion that the stopping rule uses.
    """

    family: Family
    basis: Basis
    width: int
    free: np.ndarray
    residual_df: float
    limits: tuple[np.ndarray, ...] = ()
    fold: Selection | None = None

    @classmethod
    def indices(cls, family: Family, width: int, columns: np.ndarray) -> np.ndarray:
        """The places of these columns in every predictor, and of the global parameters."""
        k = family.predictors
        own = (np.arange(k)[:, None] * width + columns).ravel()
        return np.concatenate([own, k * width + np.arange(family.auxiliary)])

    @cached_property
    def curvatures(self) -> tuple[str, ...]:
        """The Hessians that differ."""
        canonical = self.family.link == self.family.canonical_link
        return ("observed",) if canonical else ("observed", "expected")

    def spread(self, b: np.ndarray) -> np.ndarray:
        """Free parameters among all, along the last axis."""
        size = self.family.predictors * self.width + self.family.auxiliary
        out = np.zeros((*b.shape[:-1], size))
        out[..., self.free] = b
        return out

    def predictor(self, b: np.ndarray) -> Predictor:
        """The coefficients that the free parameters stand for."""
        every, size = self.spread(b), self.family.predictors * self.width
        coefficients = every[:size].reshape(-1, self.width)
        return Predictor(
            self.family, self.basis, coefficients, every[size:], self.limits
        )

    def parameters(self, coefficients: np.ndarray, auxiliary: np.ndarray) -> np.ndarray:
        """The inverse of `predictor`."""
        return np.concatenate([coefficients.ravel(), auxiliary])[self.free]

    def _point(self, b: np.ndarray, query: Derivatives) -> Job[Point]:
        sums = yield from ask(query)
        return Point(b, sums["loss"], sums["gradient"][self.free], sums)

    def at(self, b: np.ndarray, hessian: bool = False) -> Job[Point]:
        """The loss and gradient, and with `hessian` both Hessians."""
        names = self.curvatures * hessian
        query = Derivatives(self.predictor(b), names, fold=self.fold)
        point = yield from self._point(b, query)
        if not hessian:
            return point
        matrices = [self._matrix(point.sums, name, self.free) for name in names]
        return replace(point, exact=True, observed=matrices[0], expected=matrices[-1])

    def _matrix(self, sums: Sums, name: str, indices: np.ndarray) -> np.ndarray:
        matrix = assembled(sums, name, self.family.predictors, self.family.auxiliary)
        del sums[name]
        return matrix.take(indices, axis=0).take(indices, axis=1)

    def outline(self, b: np.ndarray) -> Job[Point]:
        """The loss and gradient, with the cheap part of the expected Hessian in `sums`."""
        query = Derivatives(self.predictor(b), ("expected",), False, fold=self.fold)
        return self._point(b, query)

    def corner(self, b: np.ndarray, subset: Subset, indices: np.ndarray) -> Job[Point]:
        """Like `at`, with the Hessians at these `indices` of a subset of the columns."""
        query = Derivatives(self.predictor(b), self.curvatures, True, subset, self.fold)
        point = yield from self._point(b, query)
        matrices = [self._matrix(point.sums, name, indices) for name in self.curvatures]
        return replace(point, exact=True, observed=matrices[0], expected=matrices[-1])

    def times(
        self, b: np.ndarray, directions: np.ndarray, name: str
    ) -> Job[np.ndarray]:
        """The Hessian of this name times each row of `directions`."""
        query = Products(self.predictor(b), self.spread(directions), name, self.fold)
        sums = yield from ask(query)
        return sums["products"][:, self.free]

    def drift(self, b: np.ndarray, step: np.ndarray) -> Job[float]:
        """The greatest relative change that the step makes in any row's curvature."""
        if self.family.quadratic or (np.abs(step) <= 1e-14 * np.abs(b)).all():
            return 0.0
        before, after = self.predictor(b), self.predictor(b + step)
        sums = yield from ask(Drift(before, after))
        return float(
            np.max(
                np.abs(after.auxiliary - before.auxiliary), initial=sums["max drift"]
            )
        )

    def dispersion(self, point: Point, change: float = 0.0) -> float:
        """Pearson's estimate, or 1, after a step that changes the loss by `change`."""
        if not self.family.estimates_dispersion:
            return 1.0
        pearson = point.sums["pearson"]
        return max(pearson + 2 * change, 1e-16 * pearson, 1e-300) / max(
            self.residual_df, 1
        )
