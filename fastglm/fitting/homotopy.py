"""Many penalised fits at once, each starting from what its neighbours have learned."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from fastglm.errors import ArgumentError, ConvergenceError
from fastglm.fitting.estimate import Riders
from fastglm.fitting.penalised import Problem
from fastglm.fitting.starting import ROUGH, cold_starts, direct, fit_pilot
from fastglm.passes.derivatives import Fold
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job, Sums, together
from fastglm.solve.direct import Direct
from fastglm.solve.newton import Method, Solution, Tolerance, newton
from fastglm.solve.regulariser import Regulariser
from fastglm.solve.surrogate import Surrogate, surrogate

# The most alphas that get an exact Hessian, which corrects the pilot for those nearby.
ANCHORS = 4
# The bytes that the Hessians of the fits which share their passes may take.
SHARED_BYTES = 2**30


class Training(NamedTuple):
    """The rows outside a fold, or all the rows, and their total weight."""

    fold: Fold | None
    weight: float


def first_alpha(problem: Problem) -> float:
    """The least alpha at which the penalised coefficients are all zero; as in glmnet, the
    ridge's is that of a lasso share of 0.001.
    """
    frame, objective = problem.frame, problem.objective
    bound = problem.lasso_bounds()
    if not bound.any():
        raise ArgumentError("The formula has no penalised term, so there is no path.")
    unpenalised = replace(objective, free=objective.free[bound == 0])
    b = np.zeros(len(bound))
    if len(unpenalised.free):
        tolerance = Tolerance(1e-8, 1e-7)
        guard = problem.guard.within(np.flatnonzero(bound == 0), len(bound))
        method: Method
        if problem.narrow:
            method, starts = direct(frame, unpenalised, tolerance, guard)
        else:
            method = replace(problem.wide(unpenalised, guard), tolerance=tolerance)
            starts = cold_starts(frame, unpenalised)
        b[bound == 0] = frame.full.run(newton(method, starts)).b
    pull = (
        np.abs(frame.full.run(objective.at(b)).gradient[bound > 0]) / bound[bound > 0]
    )
    share = max(problem.penalty.lasso_share, 1e-3)
    # A hair above the tie, so that rounding leaves the zeros exact.
    alpha = float(pull.max() * (1 + 1e-7) / (share * frame.survey.weight)) or 1.0
    problem.starts[alpha] = b
    return alpha


def solve_path(
    problem: Problem, alphas: np.ndarray, trainings: list[Training], riders: Riders
) -> list[list[Solution]]:
    """For each training set, the optimum at each alpha."""
    order = np.argsort(-alphas, kind="stable")
    family, falling = problem.objective.family, alphas[order].tolist()
    guides = (
        _guides(problem, falling) if problem.frame.pilot and problem.narrow else None
    )
    if guides is None:
        found = riders.run(family, *(_in_turn(problem, falling, t) for t in trainings))
    else:
        jobs = [
            _guided(problem, a, t, g)
            for t in trainings
            for a, g in zip(falling, guides)
        ]
        size = max(
            SHARED_BYTES // (24 * len(problem.objective.free) ** 2), len(trainings)
        )
        flat = [
            s
            for at in range(0, len(jobs), size)
            for s in riders.run(family, *jobs[at : at + size])
        ]
        found = [
            flat[at : at + len(falling)] for at in range(0, len(flat), len(falling))
        ]
    return [[solutions[at] for at in np.argsort(order)] for solutions in found]


def _light(solution: Solution) -> Solution:
    """A solution without its matrices."""
    sums = Sums({k: v for k, v in solution.point.sums.items() if isinstance(v, float)})
    point = Point(solution.point.b, solution.point.loss, solution.point.gradient, sums)
    return solution._replace(point=point)


def _in_turn(
    problem: Problem, alphas: list[float], training: Training
) -> Job[list[Solution]]:
    """One alpha after another, each from the last optimum."""
    frame, found = problem.frame, []
    objective = replace(problem.objective, fold=training.fold)
    starts: Iterator[np.ndarray] = cold_starts(frame, objective)
    for alpha in alphas:
        regulariser = problem.regulariser(alpha, training.weight)
        method: Method = Direct(objective, frame.options.tolerance, regulariser)
        if not problem.narrow:
            method = problem.wide(objective, regulariser)
        starts = chain(problem.known_start(alpha), starts)
        found.append(_light((yield from newton(method, starts))))
        starts = iter([found[-1].b])
    return found


def _guides(problem: Problem, alphas: list[float]) -> list[Solution] | None:
    """For each alpha, a start and a Hessian from the pilot, corrected by one full pass."""
    frame, objective = problem.frame, problem.objective
    penalties = [problem.regulariser(alpha, frame.survey.weight) for alpha in alphas]
    anchors = np.unique(
        np.linspace(len(alphas) - 1, 0, ANCHORS + 1)[:-1].round().astype(int)
    )
    rough: list[np.ndarray] = []
    for at in anchors:
        if not (fitted := fit_pilot(frame, objective, penalties[at], rough[-1:])):
            return None
        rough.append(fitted.b)
    points = frame.full.run(together(*(objective.at(b, True) for b in rough)))
    if not all(point.valid for point in points):
        return None
    corrected = [surrogate(objective, frame.local, point) for point in points]
    guides: list[Solution] = []
    for at, penalty in enumerate(penalties):
        nearest = int(np.abs(anchors - at).argmin())
        warm = [guides[-1].b] if guides else []
        guide = _guide(corrected[nearest], penalty, [*warm, rough[nearest]])
        if not (guide := guide or fit_pilot(frame, objective, penalty, warm)):
            return None
        guides.append(guide)
    return guides


def _guide(
    corrected: Surrogate, penalty: Regulariser, starts: list[np.ndarray]
) -> Solution | None:
    method = Direct(corrected.objective, Tolerance(math.inf, ROUGH.drift / 6), penalty)
    try:
        return corrected.pilot.run(newton(method, starts, steps=8))
    except ConvergenceError:
        return None


def _guided(
    problem: Problem, alpha: float, training: Training, guide: Solution
) -> Job[Solution]:
    """Gradient passes alone, unless the guide's Hessian turns out to be poor."""
    frame = problem.frame
    objective = replace(problem.objective, fold=training.fold)
    method = Direct(
        objective,
        frame.options.tolerance,
        problem.regulariser(alpha, training.weight),
        frame.pilot,
        guide.point.observed * (training.weight / frame.survey.weight),
        lazy=True,
        exact_end=False,
        exact_next=False,
    )
    starts = chain(problem.known_start(alpha), [guide.b], cold_starts(frame, objective))
    return _light((yield from newton(method, starts)))
