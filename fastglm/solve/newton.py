"""The one Newton loop: step, check, search.

A fit stops on sums over all the rows, by two tests that have no units. The size of a
step, in standard errors, bounds every coefficient's move, and the error after it is
that size times the step's own relative error. Its drift, the greatest relative change in
any row's curvature, bounds both that error and the change in the standard errors.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.passes.objective import Objective, Point
from fastglm.passes.sweep import Job
from fastglm.solve.regulariser import NO_PENALTY, Regulariser

MOST_STEPS = 200
MOST_HALVINGS = 40
# A step that changes no row's curvature by more than this is rounding.
ROUNDING = 1e-12
# The relative error that rounding may leave in a step.
SOLVING_ERROR = 1e-8


class Tolerance(NamedTuple):
    """The error allowed in a coefficient, in standard errors, and the drift allowed."""

    error: float
    drift: float


class Step(NamedTuple):
    """A Newton step, with its squared length in the Hessian's norm.

    `change` is what it should add to the loss, and `doubt` is its relative error from an
    inexact Hessian or an inexact solution. `stuck` says that it left out directions in
    which the Hessian has no curvature.
    """

    delta: np.ndarray
    squared: float
    change: float
    doubt: float = 0.0
    stuck: bool = False


class Solution(NamedTuple):
    """The optimum and its loss, with the last point summed and the step from there."""

    b: np.ndarray
    loss: float
    point: Point
    step: Step


@dataclass
class Method:
    """A way to find Newton steps for an objective and its penalty."""

    objective: Objective
    tolerance: Tolerance
    penalty: Regulariser = NO_PENALTY

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """The sums at `b` that the next step needs."""
        raise NotImplementedError

    def step(self, point: Point) -> Job[Step]:
        """The step from a point."""
        raise NotImplementedError

    def drift(self, point: Point, step: Step, size: float) -> Job[float]:
        """The step's drift. Where that cannot end the fit, a lower bound may do, or NaN."""
        if size * step.doubt > self.tolerance.error / 2:
            return 0.0 if self.objective.family.quadratic else math.nan
        return (yield from self.objective.drift(point.b, step.delta))

    def final(self, point: Point) -> bool:
        """Whether the point has all that a finished fit needs."""
        return True

    def propose(
        self, point: Point, step: Step, size: float, drift: float
    ) -> np.ndarray:
        """Where to go next."""
        return point.b + step.delta

    def ends(self, step: Step, size: float, drift: float) -> bool:
        """Whether the step meets the tolerance."""
        error = size * (drift + step.doubt + SOLVING_ERROR)
        return drift <= self.tolerance.drift and error <= self.tolerance.error / 2


Watch = Callable[[Point, Step, float, float], Job[None]]


def newton(
    method: Method,
    starts: Iterable[np.ndarray],
    watch: Watch | None = None,
    remember: Callable[[np.ndarray], None] | None = None,
    steps: int = MOST_STEPS,
) -> Job[Solution]:
    """Minimise from the first valid start.

    `watch` sees each step that does not end the fit, and `remember` each new point.
    """
    for start in starts:
        point = yield from method.evaluate(start)
        if point.valid:
            break
    else:
        raise ConvergenceError(
            "No starting values give every row a valid mean under the "
            f"{method.objective.family.link} link. Add an intercept, check the offset, "
            "or try another link."
        )
    before = math.inf
    for _ in range(steps):
        step = yield from method.step(point)
        size = math.sqrt(step.squared / method.objective.dispersion(point, step.change))
        drift = yield from method.drift(point, step, size)
        # A perfect fit has no standard errors to measure by, and ends in rounding.
        tiny = np.abs(step.delta).max(initial=0) <= 1e-10 * np.abs(point.b).max(
            initial=0
        )
        stalled = (
            drift <= ROUNDING and step.squared > before / 4 and (tiny or not step.doubt)
        )
        before = step.squared
        if method.final(point) and (stalled or method.ends(step, size, drift)):
            if not (step.stuck and watch):
                return Solution(
                    point.b + step.delta, point.loss + step.change, point, step
                )
            yield from watch(point, step, 0.0, math.inf)
            break
        if watch:
            yield from watch(point, step, size, drift)
        target = method.propose(point, step, size, drift)
        if remember:
            remember(target)
        point = yield from _search(method, point, target - point.b, step, drift)
    raise _failure(method)


def _search(
    method: Method, point: Point, delta: np.ndarray, step: Step, drift: float
) -> Job[Point]:
    """Go by `delta` or, where that raises the loss, by a shrinking share of the step."""
    penalty, rest = method.penalty, method.penalty.value(point.b)
    value, share = point.loss + rest, 1.0
    for _ in range(MOST_HALVINGS):
        trial = yield from method.evaluate(point.b + delta)
        added = penalty.value(trial.b) - rest
        rise = trial.loss + added - point.loss if trial.valid else math.inf
        # Near the optimum the loss is all rounding, but its slopes still tell the change.
        by_slopes = (point.gradient + trial.gradient) @ delta / 2 + added
        near = drift <= 1e-6 or rise <= 1e-7 * abs(value)
        if trial.valid and (
            rise <= 1e-13 * abs(value)
            or (near and by_slopes <= 0)
            or (drift <= ROUNDING and not step.doubt)
        ):
            return trial
        fall = share * step.squared  # the minimum of the parabola, within bounds
        share *= min(max(fall / (2 * (rise + fall)), 0.1), 0.5) if trial.valid else 0.3
        delta = share * step.delta
        if share < 1e-10 and not trial.valid:
            break
    raise _failure(method)


def _failure(method: Method) -> ConvergenceError:
    family = method.objective.family
    cause = (
        "The data may be separated, or the columns nearly collinear. Simplify the model, "
        "or add a small penalty."
    )
    ends = zip(family.function.ends, family.bounds)
    if any(end is None and math.isfinite(bound) for end, bound in ends):
        cause = (
            f"The optimum may lie where a mean leaves its range under the {family.link} "
            f"link. Try link={family.default_link!r}."
        )
    return ConvergenceError(f"The fit did not converge. {cause}")
