"""Fits whose loss is not convex, and so may have several local optima.

Which one a search finds depends on its start, and the pilot depends on the rows' order.
So the pilot's answer stands only if no other optimum can lie near it. Otherwise the fit
is the best from several starts, tried on all the rows or, if those are many, first on a
sample that does not depend on their order.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.families import Family
from fastglm.fitting.pilot import fit_pilot, order_free_pilot, with_influential_rows
from fastglm.fitting.search import Search
from fastglm.fitting.starting import Start, cold_starts
from fastglm.passes.influence import Leverage, LowLeverage
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job, Sums, Sweeper, ask, masked, together
from fastglm.solve.cholesky import factorise
from fastglm.solve.newton import Solution, newton
from fastglm.solve.newton_cholesky import NewtonCholesky
from fastglm.solve.steps import StoppingRule

# An optimum is isolated if it takes this many standard errors to move any row's predictor
# by 1, and so to change any row's curvature much.
_ISOLATION = 30
_DRAWS = 16
# A row has high leverage if its variance is this many times the rows' geometric mean.
_HIGH_LEVERAGE = 20
_ROUGH, _ROUGH_STEPS = StoppingRule(math.inf, 0.05, 0.01), 60


def is_convex(family: Family) -> bool:
    """Whether the loss is convex in the coefficients, for given auxiliary parameters."""
    return family.fitted(np.zeros(family.auxiliary)).convex


def is_isolated(search: Search, point: Point) -> Job[bool]:
    """Whether the loss is as good as quadratic for many standard errors around a point."""
    sums = (yield from _variances(search, point))[1]
    return sums["max variance"] * _ISOLATION**2 <= 1


def best_optimum(search: Search, start: Start | None) -> Job[Solution]:
    """The optimum of a loss that is not convex."""
    problem, objective, pilot = search.problem, search.objective, search.problem.pilot
    if not problem.narrow:
        starts = yield from cold_starts(objective)
        solver = yield from search.exact_solver()
        return (yield from search.newton(solver, starts, None))

    def exactly(
        starts: list[np.ndarray], pilot: Sweeper | None = None
    ) -> Job[Solution]:
        solver = yield from search.exact_solver()
        if isinstance(solver, NewtonCholesky):
            solver.pilot = pilot
        return (yield from search.newton(solver, starts, pilot))

    if pilot is None:
        return (yield from _optima(search, lambda b: exactly([b]), None))[0]
    if _seems_isolated(search, pilot):
        with suppress(ConvergenceError):
            solution = yield from search.run(start)
            if (yield from is_isolated(search, solution.point)):
                return solution
    sample = yield from order_free_pilot(problem.frame, pilot, objective)

    cold = sample.run(cold_starts(objective))
    if fitted := fit_pilot(problem.frame, sample, objective, search.penalty, cold):
        sample = yield from with_influential_rows(
            problem.frame, sample, objective, fitted.b
        )

    def roughly(b: np.ndarray) -> Job[Solution]:
        solver = NewtonCholesky(objective, search.penalty, _ROUGH)
        return newton(solver, [b], sample, steps=_ROUGH_STEPS)

    try:
        proposals = [found.b for found in sample.run(_optima(search, roughly, sample))]
    except ConvergenceError:
        proposals = cold[:1]
    jobs = [exactly([b, (b + cold[0]) / 2, *cold], sample) for b in proposals]
    return _distinct(search, (yield from _all_that_converge(jobs)))[0]


def _seems_isolated(search: Search, pilot: Sweeper) -> bool:
    objective = search.objective
    starts = pilot.run(cold_starts(objective))
    fitted = fit_pilot(search.problem.frame, pilot, objective, search.penalty, starts)
    return fitted is not None and pilot.run(is_isolated(search, fitted.point))


def _optima(
    search: Search,
    minimise: Callable[[np.ndarray], Job[Solution]],
    sample: Sweeper | None,
) -> Job[list[Solution]]:
    """The distinct optima that several starts lead to, the lowest first."""
    starts = yield from cold_starts(search.objective, every=True)
    found = _distinct(search, (yield from _all_that_converge(map(minimise, starts))))
    # A few far rows can hold a fit in an optimum of their own. Start once without them.
    leverage, sums = yield from _variances(search, found[0].point)
    most = _HIGH_LEVERAGE * math.exp(sums["logs"] / max(sums["rows"], 1))
    if sums["max variance"] > most:
        mask = LowLeverage(leverage, most)
        solver = NewtonCholesky(search.objective, search.penalty, _ROUGH)
        near = replace(sample, mask=mask) if sample else None
        with suppress(ConvergenceError):
            job = newton(solver, [found[0].b, *starts], near, steps=_ROUGH_STEPS)
            without = yield from masked(job, mask)
            found = _distinct(search, [*found, (yield from minimise(without.b))])
    return found


def _all_that_converge(jobs: Iterable[Job[Solution]]) -> Job[list[Solution]]:
    """The results of searches that share their passes. At least one must succeed."""
    failures: list[ConvergenceError] = []

    def attempt(job: Job[Solution]) -> Job[Solution | None]:
        try:
            return (yield from job)
        except ConvergenceError as error:
            failures.append(error)
            return None

    found = [one for one in (yield from together(*map(attempt, jobs))) if one]
    if not found:
        raise failures[-1]
    return found


def _distinct(search: Search, solutions: list[Solution]) -> list[Solution]:
    """The solutions, lowest first, without those within a standard error of an earlier one."""
    kept: list[Solution] = []
    for one in solutions:
        dispersion = search.objective.dispersion(one.point)
        gaps = (one.b - other.b for other in kept)
        if all(gap @ one.point.expected @ gap > dispersion for gap in gaps):
            kept.append(one)
    return sorted(kept, key=lambda one: one.loss + search.penalty.value(one.b))


def _variances(search: Search, point: Point) -> Job[tuple[Leverage, Sums]]:
    """The variances of the rows' predictors, with the sums of `LowLeverage`."""
    objective = search.objective
    factor = factorise(search.penalty.added_to(point.expected))
    draws = factor.draws(_DRAWS) * math.sqrt(objective.dispersion(point))
    coefficients = np.vstack([objective.predictor(draw).coefficients for draw in draws])
    leverage = Leverage(objective.predictor(point.b), coefficients)
    return leverage, (yield from ask(LowLeverage(leverage, math.inf)))
