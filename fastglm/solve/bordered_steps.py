"""Newton steps for a model with random effects, whose largest factor is eliminated."""

import math
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from fastglm.errors import DataError
from fastglm.kernels.bordered import BorderedMatrix
from fastglm.passes.bordered import with_bordered_hessian
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job
from fastglm.solve.bordered import EliminatedLevels
from fastglm.solve.newton_cholesky import exact_step
from fastglm.solve.smoothing_steps import SmoothingNewton, with_smoothing, working_model
from fastglm.solve.steps import UNKNOWN_ERROR, Step, StepSolver

# Under these links, curvature changes about e-fold as a predictor moves by 1.
_EXPONENTIAL_LINKS = ("log", "logit", "cloglog")
# With few rows in a level, the variances and the weights settle only linearly. What they
# have still to move counts by this share: at the default `tol`, 0.01 standard errors.
_SETTLING_SHARE = 0.01
# Steps that shrink more slowly than this are rounding.
_SLOWEST_CONTRACTION = 0.99
# A ridge below this share of the levels' information says that no residual is left.
_NO_SHRINKAGE = 1e-12


def bordered(point: Point, kind: str) -> BorderedMatrix:
    """The observed or the expected Hessian of a point that `BorderedNewton` evaluated."""
    return getattr(point, kind)


@dataclass
class BorderedNewton(SmoothingNewton):
    """Takes the usual step in the other parameters, after eliminating the levels."""

    _last_squared: float = field(default=math.inf, init=False)

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """The loss, gradient and bordered Hessians."""
        return with_bordered_hessian(self.objective, b)

    def step(self, point: Point) -> Job[Step]:
        """The step from a point, with the `smoothing` that it was taken under."""
        yield from ()
        self.smoothing.update(working_model(self.objective, point))
        self.penalty = with_smoothing(self.penalty, self.smoothing.diagonal)
        step = self._eliminated_step(point)
        if self._is_exact_within_levels(point):
            if self._last_squared < math.inf:  # from afar, rounding can hide residuals
                design = self.objective.design
                raise DataError(
                    f"With {design.name_of(design.eliminated[0])} the response is fitted "
                    "exactly, so no variance can be estimated. If it is constant within "
                    "each level, keep one row of each, and leave out the random effect."
                )
            step = step._replace(relative_error=UNKNOWN_ERROR)
        error = step.relative_error + _SETTLING_SHARE * self._still_to_come(step)
        return step._replace(relative_error=error, smoothing=copy(self.smoothing))

    def _is_exact_within_levels(self, point: Point) -> bool:
        """Whether REML has taken the dispersion to nothing beside a variance."""
        hessian = bordered(point, "expected")
        ridges = self.smoothing.diagonal[hessian.levels[:, 0]]
        is_lost = ridges < _NO_SHRINKAGE * hessian.blocks.diagonal().mean(axis=0)
        return self.objective.family.estimates_dispersion and bool(is_lost.any())

    def _still_to_come(self, step: Step) -> float:
        """The sum of all later steps, as a multiple of this one, if they go on shrinking."""
        ratio = math.sqrt(step.squared / (self._last_squared or math.inf))
        contraction, self._last_squared = min(ratio, _SLOWEST_CONTRACTION), step.squared
        return contraction / (1 - contraction)

    def _eliminated_step(self, point: Point) -> Step:
        """Newton's step, or Fisher's if some level's observed curvature is not positive."""
        ridge = self.smoothing.diagonal
        used = expected = EliminatedLevels.of(bordered(point, "expected"), ridge)
        is_exact = point.observed is point.expected
        if not is_exact:
            observed = EliminatedLevels.of(bordered(point, "observed"), ridge)
            if is_exact := bool((observed.pivots > 0).all()):
                used = observed
        hessian, others = used.hessian, used.hessian.others
        gradient = point.gradient.copy()
        gradient[hessian.levels] += (ridge * point.b)[hessian.levels]
        reduced = replace(
            point,
            b=point.b[others],
            gradient=used.reduced(gradient),
            observed=used.complement,
            expected=expected.complement,
        )
        penalty = self.penalty.restricted(others, len(ridge))
        step = exact_step(StepSolver(self.objective, penalty, self.rule), reduced)
        delta = used.completed(-gradient, step.delta)
        curved = float(delta @ (hessian @ delta))
        return step._replace(
            delta=delta,
            squared=max(curved + float(ridge @ delta**2), 0.0),
            change=float(point.gradient @ delta) + curved / 2,
            relative_error=step.relative_error if is_exact else UNKNOWN_ERROR,
        )

    def propose(self, point: Point, step: Step, drift: float) -> np.ndarray:
        """The step's end, with each long move of a level's intercept made logarithmic.

        Under a log link, a level with 50 times its expected count gets a step of 49,
        where `log(50)` is right. The line search would shorten every level's for it.
        """
        delta, design = step.delta.copy(), self.objective.design
        if self.objective.family.link in _EXPONENTIAL_LINKS:
            for effect, own in zip(
                design.eliminated, bordered(point, "expected").levels
            ):
                far = own[(np.abs(delta[own]) > 1) & effect.indicator]
                delta[far] = np.sign(delta[far]) * (1 + np.log(np.abs(delta[far])))
        return point.b + delta
