"""The one Newton loop: find a step, test it, and search along it."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.families import Family
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job, Sweeper
from fastglm.solve.line_search import LARGE_DRIFT, ROUNDING_DRIFT, line_search
from fastglm.solve.steps import Step, StepSolver

MOST_STEPS = 200
# Without a pilot, a drift costs a pass. That is spent only on a decrement below this,
# or on a step that has shrunk to rounding beside the longest, as in a perfect fit.
_SMALL_DECREMENT, _SHRUNK_TO_ROUNDING = 0.1, 1e-12
# Newton's squared steps shrink far faster than this near an optimum. Along a direction
# of recession they shrink by about `1 / e`.
_SLOW_SHRINKING = 0.09
# A step below this share of the largest parameter is as exact as its gradient.
_TINY_STEP = 1e-10
# A step that gains under this share of its promise has been blocked by a row that had
# lost its curvature.
_BLOCKED = 1e-6


class Solution(NamedTuple):
    """The optimum and its loss, with the last point summed and the step from there."""

    b: np.ndarray
    loss: float
    point: Point
    step: Step


class StalledError(ConvergenceError):
    """A search failed on a singular Hessian, and had `reached` this point.

    Better working columns may yet let it finish.
    """

    def __init__(self, message: str, reached: Solution) -> None:
        super().__init__(message)
        self.reached = reached


def first_valid(solver: StepSolver, starts: Iterable[np.ndarray]) -> Job[Point]:
    """The sums at the first start that gives every row a valid mean."""
    for start in starts:
        point = yield from solver.evaluate(solver.penalty.feasible(start))
        if point.valid:
            return point
    raise ConvergenceError(
        "No starting values give every row a valid mean under the "
        f"{solver.objective.family.link} link. Add an intercept, check the offset, "
        "or try another link."
    )


def newton(
    solver: StepSolver,
    starts: Iterable[np.ndarray],
    pilot: Sweeper | None = None,
    on_crawl: Callable[[Point, Step], Job[None]] | None = None,
    on_move: Callable[[np.ndarray], None] | None = None,
    steps: int = MOST_STEPS,
) -> Job[Solution]:
    """Minimise from the first valid start, until the solver's rule is met.

    The `pilot` shows cheaply when a step's drift is still too large. `on_crawl` is run
    when steps gain little yet keep moving some rows, as they do under separation.
    `on_move` is told of each point before it is tried.
    """
    point = yield from first_valid(solver, starts)
    objective, before, longest = solver.objective, math.inf, 0.0
    for _ in range(steps):
        step = yield from solver.step(point)
        solution = Solution(point.b + step.delta, point.loss + step.change, point, step)
        decrement = math.sqrt(step.squared / objective.dispersion(point, step.change))
        longest = max(longest, step.squared)
        slow = step.squared > _SLOW_SHRINKING * before
        worn_out = step.squared <= _SHRUNK_TO_ROUNDING * longest
        crawling = worn_out or (slow and min(decrement, step.squared) < 1)
        drift = yield from _drift(solver, point, step, decrement, pilot, crawling)
        if solver.rule.is_met(step, decrement, drift):
            return solution
        if slow and _is_rounding(point, step, drift):
            return solution
        if on_crawl and ((crawling and drift > LARGE_DRIFT) or step.singular):
            yield from on_crawl(point, step)
        target = solver.propose(point, step, drift)
        if on_move:
            on_move(target)
        reached = yield from line_search(solver, point, step, target, drift)
        if reached is None:
            break
        gain = solver.value(point) - solver.value(reached)
        if solver.rule.proposes and gain < solver.negligible(reached):
            return Solution(reached.b, reached.loss, reached, step)
        if on_crawl and gain < _BLOCKED * step.squared and not drift <= LARGE_DRIFT:
            yield from on_crawl(point, step)
        point, before = reached, step.squared
    if on_crawl:  # a step of no length is always worth a look
        yield from on_crawl(point, step._replace(squared=0.0))
    if step.singular:
        raise StalledError(str(_failure(objective.family)), solution)
    raise _failure(objective.family)


def _drift(
    solver: StepSolver,
    point: Point,
    step: Step,
    decrement: float,
    pilot: Sweeper | None,
    wanted: bool,
) -> Job[float]:
    """The step's drift on all rows, if it may end the fit or is `wanted` anyway.

    Otherwise a lower bound from the pilot, or NaN. A pass is the last resort: often the
    columns' ranges already prove that no row can move far.
    """
    objective, rule = solver.objective, solver.rule
    if objective.family.quadratic:
        return 0.0
    if rule.is_met(step, decrement, 0.0):
        bound = objective.drift_bound(point.sums.get("bounds"), step.delta)
        if rule.is_met(step, decrement, bound):
            return bound
    elif not (wanted or solver.uses_drift):
        return math.nan
    least, may_end = math.nan, decrement < _SMALL_DECREMENT
    if pilot:
        least = pilot.run(objective.drift(point.b, step.delta))
        may_end = rule.is_met(step, decrement, least)
        if rule.proposes or least > LARGE_DRIFT:
            return least
    if may_end or wanted:
        return (yield from objective.drift(point.b, step.delta))
    return least


def _is_rounding(point: Point, step: Step, drift: float) -> bool:
    """Whether a step is only rounding. A perfect fit has no standard errors, and ends so."""
    largest = np.abs(point.b).max(initial=0)
    tiny = np.abs(step.delta).max(initial=0) <= _TINY_STEP * largest
    return drift <= ROUNDING_DRIFT and (tiny or not step.relative_error)


def _failure(family: Family) -> ConvergenceError:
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
