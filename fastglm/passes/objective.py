"""The loss as a function of the free parameters: all that a solver sees of the rows."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.families import Family
from fastglm.passes.columns import ColumnBounds
from fastglm.passes.cross_products import (
    CrossProducts,
    Curvatures,
    cut_down,
    subset_for,
)
from fastglm.passes.derivatives import (
    CurvatureChange,
    Derivatives,
    LargestMove,
    LossesAlong,
    assembled,
)
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, Sums, ask

# A step below this share of each parameter is lost when it is added.
_LOST_IN_ROUNDING = 1e-14


def _no_matrix() -> np.ndarray:
    return np.zeros((0, 0))


@dataclass(frozen=True, eq=False)
class Point:
    """The loss and its derivatives at `b`. The Hessians are empty unless `has_hessian`."""

    b: np.ndarray
    loss: float
    gradient: np.ndarray
    sums: Sums
    has_hessian: bool = False
    observed: np.ndarray = field(default_factory=_no_matrix)
    expected: np.ndarray = field(default_factory=_no_matrix)

    @property
    def valid(self) -> bool:
        """Whether every row's mean lies in the family's range."""
        return math.isfinite(self.loss + self.gradient.sum())


def parameter_indices(width: int, predictors: int, columns: np.ndarray) -> np.ndarray:
    """The indices of these columns' coefficients, predictor by predictor."""
    return (np.arange(predictors)[:, None] * width + columns).ravel()


@dataclass(frozen=True, eq=False)
class Objective:
    """The loss over the parameters whose indices are `free`, with all others at zero.

    Indices count a block's `width` columns for each predictor, then the family's
    auxiliary parameters. A width of 1 is the null model. `residual_df` scales the
    dispersion that the stopping rule uses. Rows that a direction of `recession` moves
    are at their limit.
    """

    design: Design
    family: Family
    basis: Basis
    width: int
    free: np.ndarray
    residual_df: float
    recession: tuple[np.ndarray, ...] = ()

    @cached_property
    def curvatures(self) -> tuple[str, ...]:
        """The kinds of Hessian that differ."""
        return self.family.curvatures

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
            self.family, self.basis, coefficients, every[size:], self.recession
        )

    def parameters(self, coefficients: np.ndarray, auxiliary: np.ndarray) -> np.ndarray:
        """The inverse of `predictor`."""
        return np.concatenate([coefficients.ravel(), auxiliary])[self.free]

    def _point(self, b: np.ndarray, query: Derivatives) -> Job[Point]:
        sums = yield from ask(query)
        return Point(b, sums["loss"], sums["gradient"][self.free], sums)

    def at(self, b: np.ndarray) -> Job[Point]:
        """The loss and its gradient."""
        return self._point(b, Derivatives(self.predictor(b)))

    def with_hessian(
        self, b: np.ndarray, among: np.ndarray | None = None
    ) -> Job[Point]:
        """The loss, gradient and Hessians. `among` picks the Hessians' free parameters."""
        family, subset = self.family, None
        indices = self.free if among is None else self.free[among]
        if self.width > 1:
            subset = subset_for(self.design, indices, family.predictors)
        query = Derivatives(self.predictor(b), self.curvatures, True, subset)
        point = yield from self._point(b, query)
        matrices = []
        for name in self.curvatures:
            whole = assembled(point.sums, name, family.predictors, family.auxiliary)
            del point.sums[name]
            point.sums["total curvature"] = whole[0, 0]
            matrices.append(cut_down(whole, subset.indices if subset else indices))
        return replace(
            point, has_hessian=True, observed=matrices[0], expected=matrices[-1]
        )

    def with_border(self, b: np.ndarray) -> Job[Point]:
        """The loss and gradient, with `CrossProducts.border` of the expected Hessian."""
        return self._point(b, Derivatives(self.predictor(b), ("expected",), False))

    def hessian(self, b: np.ndarray, kind: str = "expected") -> CrossProducts:
        """The Hessian of this kind at `b`, not yet summed."""
        weights = Curvatures(self.predictor(b), kind)
        return CrossProducts(self.design, self.basis, weights)

    def along(
        self, b: np.ndarray, step: np.ndarray, shares: np.ndarray
    ) -> Job[np.ndarray]:
        """The loss at `b + share * step` for each share; NaN where a mean is invalid."""
        query = LossesAlong(self.predictor(b), self.predictor(step), shares)
        return (yield from ask(query))["losses"]

    @property
    def self_concordant(self) -> bool:
        """Whether a predictor's move of `d` changes a curvature by at most `exp(d)` times.

        Logistic and softmax losses have this property, as do the convex ones under a log
        link whose means have no upper bound.
        """
        family = self.family.fitted(np.zeros(self.family.auxiliary))
        if family.link == "log":
            return family.convex and family.bounds[1] == math.inf
        return family.link == family.canonical_link == "logit"

    def drift_bound(self, bounds: ColumnBounds | None, step: np.ndarray) -> float:
        """An upper bound on a step's drift, which takes no pass; infinite if none is known."""
        if bounds is None or not self.self_concordant:
            return math.inf
        moved = self.predictor(step)
        return _growth(bounds.largest_move(self.design, moved.coefficients), moved)

    def drift(self, b: np.ndarray, step: np.ndarray) -> Job[float]:
        """The greatest relative change that a step makes in any row's curvature."""
        if (
            self.family.quadratic
            or (np.abs(step) <= _LOST_IN_ROUNDING * np.abs(b)).all()
        ):
            return 0.0
        moved = self.predictor(step)
        if self.self_concordant and not self.recession:
            return _growth(
                (yield from ask(LargestMove(self.predictor(b), moved)))["max move"],
                moved,
            )
        query = CurvatureChange(self.predictor(b), self.predictor(b + step))
        change = (yield from ask(query))["max change"]
        return float(np.abs(moved.auxiliary).max(initial=change))

    def dispersion(self, point: Point, change: float = 0.0) -> float:
        """Pearson's estimate, or 1, after a step that changes the loss by `change`."""
        if not self.family.estimates_dispersion:
            return 1.0
        pearson, float64 = point.sums["pearson"], np.finfo(float)
        after = max(pearson + 2 * change, float64.eps * pearson, float64.tiny**0.5)
        return after / max(self.residual_df, 1)


def _growth(move: float, step: Predictor) -> float:
    """The most that a self-concordant curvature can grow, as a share of itself."""
    move += np.abs(step.auxiliary).sum()
    return math.expm1(move) if move < math.log(np.finfo(float).max) else math.inf
