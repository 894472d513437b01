"""Newton steps from a Hessian matrix: an exact one, or one that is close."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.passes.columns import ColumnBounds
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job, Sweeper
from fastglm.solve.cholesky import IndefiniteError
from fastglm.solve.newton import newton
from fastglm.solve.steps import UNKNOWN_ERROR, Step, StepSolver, StoppingRule
from fastglm.solve.surrogate import surrogate

# The surrogate is minimised to this rule. Below its drift the loss is as good as
# quadratic, and the surrogate adds nothing.
SURROGATE_RULE = StoppingRule(math.inf, 3e-3, 0.0)
_SURROGATE_STEPS = 8
# A surrogate's optimum more than this many Newton steps away is not believed.
_FARTHEST_SURROGATE = 5
# Coordinate descent comes within this share of the error allowed.
_DESCENT_SHARE = 1e-2
# The shares of the expected Hessian that are tried in turn. A step has flown off if its
# square in the expected Hessian's norm exceeds both the deviance and `_OVERSHOOT` times
# its own.
_FISHER_SHARES, _OVERSHOOT = (0.0, 0.01, 0.1, 0.5), 10
# A singular Hessian's diagonal grows by this share, and by enough that no coefficient
# alone promises to gain more than `_MOST_GAIN` times the loss.
_DAMPING, _MOST_GAIN = 1e-10, 1e6
# An inexact Hessian is kept while each step is below this share of the last.
_SLOWEST_CONTRACTION = 0.35
# The next contraction is taken to be at most this many times the last, and to be no
# better than these, as a step's relative error and as a forecast.
_CONTRACTION_MARGIN, _LEAST_ERROR, _LEAST_CONTRACTION = 2.5, 0.1, 0.01
# A change in the gradient that is off by this factor owes too much to the higher terms.
_FAR_OFF = 10


def quadratic_step(solver: StepSolver, point: Point, hessian: np.ndarray) -> Step:
    """The step to the minimum of the loss's quadratic model plus the penalty."""
    error, penalty = _DESCENT_SHARE * min(solver.rule.error, 1.0), solver.penalty
    precision = error**2 * solver.objective.dispersion(point)
    delta, incomplete = penalty.minimise(point.b, point.gradient, hessian, precision)
    curved = max(float(delta @ hessian @ delta), 0.0)
    squared = curved + float(penalty.times(delta) @ delta)
    change = float(point.gradient @ delta) + curved / 2
    if penalty.smooth:
        return Step(delta, squared, change, 0.0, incomplete)
    return Step(delta, squared, change, float(incomplete))


def exact_step(solver: StepSolver, point: Point) -> Step:
    """Newton's step, or one that leans toward Fisher's as far as it must.

    The observed Hessian may curve downward, or have almost no curvature where means are
    far too high. A share of the expected one then keeps the step within reach.
    """
    if point.expected is point.observed:
        return _damped_step(solver, point, point.observed)
    for share in _FISHER_SHARES:
        hessian = point.observed
        if share:
            hessian = hessian + share * (point.expected - hessian)
        with suppress(IndefiniteError):
            step = _damped_step(solver, point, hessian)
            reach = max(_OVERSHOOT * step.squared, 2 * abs(point.loss))
            if step.delta @ point.expected @ step.delta <= reach:
                return step._replace(relative_error=UNKNOWN_ERROR) if share else step
    return _damped_step(solver, point, point.expected)._replace(
        relative_error=UNKNOWN_ERROR
    )


def _damped_step(solver: StepSolver, point: Point, hessian: np.ndarray) -> Step:
    """The quadratic step, which also goes downhill where rows have lost their curvature.

    Such a direction gets just enough for a step that the line search can shorten.
    """
    diagonal, scale = hessian.diagonal(), abs(point.loss) + solver.negligible(point)
    least = point.gradient**2 / (_MOST_GAIN * scale + np.finfo(float).tiny)
    if (np.abs(diagonal) >= least).all():
        step = quadratic_step(solver, point, hessian)
        if not step.singular:
            return step
    damped = hessian.copy()
    np.fill_diagonal(damped, diagonal + np.maximum(_DAMPING * diagonal, least))
    step = quadratic_step(solver, point, damped)
    return step._replace(relative_error=1.0, singular=solver.penalty.smooth)


@dataclass
class NewtonCholesky(StepSolver):
    """Sums the exact Hessian at every point. A `pilot` lends it the loss's higher terms."""

    pilot: Sweeper | None = None

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """The loss, gradient and Hessians."""
        return self.objective.with_hessian(b)

    def step(self, point: Point) -> Job[Step]:
        """The step from a point, which needs no further pass."""
        yield from ()
        return exact_step(self, point)

    def propose(self, point: Point, step: Step, drift: float) -> np.ndarray:
        """The surrogate's optimum, unless it adds nothing or misbehaves."""
        target = point.b + step.delta
        if not (self.pilot and drift > SURROGATE_RULE.drift):
            return target
        objective, pilot = surrogate(self.objective, self.pilot, point)
        solver = NewtonCholesky(objective, self.penalty, SURROGATE_RULE)
        try:
            job = newton(solver, [target, point.b], pilot, steps=_SURROGATE_STEPS)
            best = pilot.run(job).b
        except ConvergenceError:
            return target
        move = best - point.b
        near = move @ point.observed @ move <= _FARTHEST_SURROGATE**2 * step.squared
        return best if near else target


@dataclass
class QuasiNewton(StepSolver):
    """Sums only gradients, and steps by a `hessian` from a nearby point or from the pilot.

    BFGS updates correct that Hessian, and the steps' `contraction` shows how wrong it still
    is. If they shrink slowly, all later passes sum the exact one. `bounds` are those of
    the columns, if they are known.
    """

    hessian: np.ndarray
    bounds: ColumnBounds | None = None
    contraction: float = 1.0
    uses_drift: ClassVar[bool] = False
    _last: tuple[Point, float] | None = field(default=None, init=False)
    _stale: bool = field(default=False, init=False)

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """The loss and gradient, and the Hessians if the one in use has gone stale."""
        if self._stale:
            return (yield from self.objective.with_hessian(b))
        point = yield from self.objective.at(b)
        point.sums["bounds"] = self.bounds
        return point

    def step(self, point: Point) -> Job[Step]:
        """The step from a point, which needs no further pass."""
        yield from ()
        if point.has_hessian:
            return exact_step(self, point)
        if self._last:
            self._update(self._last[0], point)
        try:
            step = quadratic_step(self, point, self.hessian)
        except IndefiniteError:
            step = quadratic_step(self, point, np.diag(np.abs(self.hessian.diagonal())))
            step = step._replace(singular=True)
        if self._last and self._last[1]:
            self.contraction = math.sqrt(step.squared / self._last[1])
            self._stale = self.contraction > _SLOWEST_CONTRACTION
        self._last = point, step.squared
        # Each step is the error that the last one left. The next may leave more of its
        # own, since the best-known directions go first.
        error = min(_CONTRACTION_MARGIN * self.contraction + _LEAST_ERROR, 1.0)
        if step.singular:
            self._stale, error = True, UNKNOWN_ERROR
        return step._replace(relative_error=max(step.relative_error, error))

    def _update(self, before: Point, after: Point) -> None:
        """The BFGS update, unless the gradient's change is far from what was foreseen."""
        moved, seen = after.b - before.b, after.gradient - before.gradient
        foreseen = self.hessian @ moved
        actual, expected = seen @ moved, foreseen @ moved
        if expected / _FAR_OFF < actual < expected * _FAR_OFF:
            gained = np.outer(seen, seen / actual)
            self.hessian = (
                self.hessian + gained - np.outer(foreseen, foreseen / expected)
            )


@dataclass
class GradientApproach(QuasiNewton):
    """Proposes a point from which one exact Hessian should meet the fit's own rule."""

    uses_drift: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._final_drift = self.rule.drift

    def step(self, point: Point) -> Job[Step]:
        """The step. The search ends if the step after it is likely to be short enough."""
        step = yield from super().step(point)
        # A gradient too many costs less than a Hessian too early, hence the margin.
        left = _CONTRACTION_MARGIN * max(self.contraction, _LEAST_CONTRACTION)
        self.rule = StoppingRule(math.inf, self._final_drift / left, 0.0)
        return step
