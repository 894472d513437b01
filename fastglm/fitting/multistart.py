"""Fits whose loss is not convex, and so may have several local optima.

Which one a search finds depends on its start, and the pilot depends on the rows' order.
So the pilot's answer stands only if no other optimum can lie near it. Otherwise the fit
is the best from several starts, each a function of all the rows and not of their order.
"""

import math
from contextlib import suppress

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.families import Family
from fastglm.fitting.search import Search
from fastglm.fitting.starting import Start, cold_starts
from fastglm.passes.influence import Leverage, LowLeverage
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job, Sums, ask, masked, together
from fastglm.solve.cholesky import factorise
from fastglm.solve.newton import Solution, newton
from fastglm.solve.steps import StoppingRule

# An optimum is isolated if it takes this many standard errors to move any row's predictor
# by 1, and so to change any row's curvature much.
_ISOLATION = 30
_DRAWS = 16
# A row has high leverage if its variance is this many times the rows' geometric mean.
_HIGH_LEVERAGE = 20
# Searches that end within this share of the dispersion have found the same optimum.
_SAME_LOSS = 1e-6
_ROUGH = StoppingRule(math.inf, 0.05)


def is_convex(family: Family) -> bool:
    """Whether the loss is convex in the coefficients, for given auxiliary parameters."""
    return family.fitted(np.zeros(family.auxiliary)).convex


def is_isolated(search: Search, point: Point) -> Job[bool]:
    """Whether the loss is as good as quadratic for many standard errors around a point."""
    sums = (yield from _variances(search, point))[1]
    return sums["max variance"] * _ISOLATION**2 <= 1


def best_optimum(search: Search, start: Start | None) -> Job[Solution]:
    """The optimum of a loss that is not convex."""
    problem, objective = search.problem, search.objective
    if problem.narrow and problem.pilot:
        with suppress(ConvergenceError):
            solution = yield from search.run(start)
            if (yield from is_isolated(search, solution.point)):
                return solution
    starts = yield from cold_starts(objective, every=problem.narrow)
    if not problem.narrow:
        return (
            yield from search.newton((yield from search.exact_solver()), starts, None)
        )
    best = yield from _best_of(search, starts, None)
    # A few far rows can hold a fit in an optimum of their own. Start once without them.
    leverage, sums = yield from _variances(search, best.point)
    most = _HIGH_LEVERAGE * math.exp(sums["logs"] / max(sums["rows"], 1))
    if sums["max variance"] <= most:
        return best
    solver = yield from search.exact_solver()
    solver.rule = _ROUGH
    try:
        job = newton(solver, starts, steps=30)
        rough = yield from masked(job, LowLeverage(leverage, most))
    except ConvergenceError:
        return best
    return (yield from _best_of(search, [rough.b], best))


def _best_of(
    search: Search, starts: list[np.ndarray], best: Solution | None
) -> Job[Solution]:
    """The lowest of an earlier optimum and of those that the starts lead to."""
    failures: list[ConvergenceError] = []

    def attempt(start: np.ndarray) -> Job[Solution | None]:
        try:
            solver = yield from search.exact_solver()
            return (yield from search.newton(solver, [start], None))
        except ConvergenceError as error:
            failures.append(error)
            return None

    def value(solution: Solution) -> float:
        return solution.loss + search.penalty.value(solution.b)

    for found in filter(None, (yield from together(*map(attempt, starts)))):
        tie = _SAME_LOSS * search.objective.dispersion(found.point)
        if best is None or value(found) < value(best) - tie:
            best = found
    if best is None:
        raise failures[-1]
    return best


def _variances(search: Search, point: Point) -> Job[tuple[Leverage, Sums]]:
    """The variances of the rows' predictors, with the sums of `LowLeverage`."""
    objective = search.objective
    factor = factorise(search.penalty.added_to(point.expected))
    draws = factor.draws(_DRAWS) * math.sqrt(objective.dispersion(point))
    coefficients = np.vstack([objective.predictor(draw).coefficients for draw in draws])
    leverage = Leverage(objective.predictor(point.b), coefficients)
    return leverage, (yield from ask(LowLeverage(leverage, math.inf)))
