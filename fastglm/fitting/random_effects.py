"""Random effects on the driver: their limits, their start, and what an optimum gives."""

from copy import copy
from dataclasses import replace

import numpy as np

from fastglm.engine import Engine
from fastglm.engine.memory import free_memory
from fastglm.errors import DataError, FormulaError
from fastglm.fitting.model_frame import ModelFrame
from fastglm.fitting.pilot import fit_pilot
from fastglm.fitting.problem import Problem
from fastglm.fitting.smoothing import Smoothed, first_penalty, smoothed
from fastglm.kernels.bordered import BorderedMatrix
from fastglm.passes.bordered import tabled_columns
from fastglm.passes.objective import Objective
from fastglm.passes.sweep import Job
from fastglm.solve.bordered import BorderedFit, BorderedWorkingModel
from fastglm.solve.bordered_steps import bordered
from fastglm.solve.newton import Solution
from fastglm.solve.random_effects import RandomPosterior, random_posterior

# The columns beside the largest random factor's. Each trial of the variances inverts
# their matrix, which takes some seconds at this size.
MOST_OTHER_COLUMNS = 5_000
# The tables of products by level that a fit holds at once, beside one for each thread:
# those of two points, and the sum of the threads'.
_HELD_TABLES = 3


def check_random_size(frame: ModelFrame, engine: Engine) -> None:
    """Refuse a model that is too large even without its largest random factor."""
    _check_replicates(frame)
    design, others = frame.design, frame.design.eliminated[0].start
    largest = design.factors[design.eliminated[0].factors[0]]
    if others > MOST_OTHER_COLUMNS:
        second = max(
            (p for p in design.products if p.start < others), key=lambda p: p.size
        )
        raise FormulaError(
            f"Only one random factor can be large. Beside {largest.variable.name}, with "
            f"{largest.size:,} levels, the model has {others:,} columns, and the limit is "
            f"{MOST_OTHER_COLUMNS:,}. {design.name_of(second)} has {second.size:,} of "
            "them: group its levels, or leave it out. For two large factors as fixed "
            "effects, absorb them with y ~ x | a + b."
        )
    tabled = int(tabled_columns(design).sum())
    tables = (_HELD_TABLES + engine.threads) * len(frame.family.curvatures)
    needed = 8 * tables * tabled * (design.width - others)
    if needed > (free := free_memory(engine.threads)):
        raise FormulaError(
            f"The {largest.size:,} levels of {largest.variable.name} and the {tabled:,} "
            f"columns of numbers and curves need {needed / 1e9:.1f} GB, and "
            f"{free / 1e9:.1f} GB are free beside the rows kept. Lower k in the smooths, "
            "group the levels, or keep fewer rows with a lower memory=."
        )


def _check_replicates(frame: ModelFrame) -> None:
    """Refuse an intercept for each row, which nothing tells from an unknown dispersion."""
    for effect, own in zip(frame.design.formula.random, frame.design.random):
        is_single = own.indicator and own.size >= frame.survey.nobs
        if is_single and frame.family.estimates_dispersion:
            raise DataError(
                f"Each level of {effect.name} has one row, so the variance of its random "
                "effect cannot be told from the dispersion. Leave it out, or use larger "
                "groups."
            )


def pilot_starts(
    problem: Problem, objective: Objective, cold: list[np.ndarray]
) -> list[np.ndarray]:
    """The pilot's optimum without the largest random factor, if there is one.

    The pilot has too few rows of each level to say anything of its effect.
    """
    design, pilot = problem.design, problem.pilot
    if pilot is None or objective.family.quadratic:
        return []
    first = design.eliminated[0].start
    kept = (objective.free < first) | (objective.free >= design.width)
    smaller = replace(objective, free=objective.free[kept])
    penalty = problem.penalty_on(smaller)
    if others := tuple(own for own in problem.smoothing if own.columns[0] < first):
        penalty = first_penalty(replace(problem, smoothing=others), smaller)
    fitted = fit_pilot(problem.frame, pilot, smaller, penalty, [b[kept] for b in cold])
    return [smaller.spread(fitted.b)[objective.free]] if fitted else []


def with_random_effects(
    problem: Problem, objective: Objective, solution: Solution
) -> Job[Smoothed]:
    """`smoothed` of the other parameters, joined by the eliminated factor's share."""
    design, point, smoothing = problem.design, solution.point, solution.step.smoothing
    assert smoothing is not None
    hessian, penalty = bordered(point, problem.family.information), smoothing.diagonal
    fit = BorderedWorkingModel(point.b, point.gradient, hessian, 0.0).fit(penalty)
    found = yield from smoothed(
        problem, *_without_levels(objective, solution, fit), hessian.corner
    )
    positions = objective.spread(np.arange(len(penalty))).astype(np.intp)
    precisions = np.array([found.parameters[e.name] for e in design.formula.random])
    inverse = problem.equalities.given(fit.inverse, objective.free[hessian.others])
    posterior, variances = random_posterior(
        design, positions, fit.elimination, inverse, precisions
    )
    edf = found.edf + float((1 - penalty * variances)[hessian.levels].sum())
    missed = np.zeros(len(penalty))
    missed[hessian.others] = _squared_through_levels(
        hessian, inverse, posterior, penalty
    )
    fitted = tuple(
        replace(own, test_df=own.test_df - missed[positions[own.columns]].sum())
        for own in found.smooths
    )
    coefficients = found.predictor.coefficients.copy()
    coefficients[0, objective.free[hessian.levels]] = solution.b[hessian.levels]
    for effect, precision in zip(design.random, precisions):
        coefficients[:, effect.span] *= np.isfinite(precision)
    # Centring a tensor product adds a parameter, which takes a share of the intercept.
    if added := len(found.bread.indices) - len(hessian.others):
        regressions = posterior.regressions.with_copies(0, added)
        posterior = replace(posterior, regressions=regressions)
    predictor = replace(found.predictor, coefficients=coefficients)
    return found._replace(
        predictor=predictor, edf=edf, smooths=fitted, random=posterior
    )


def _without_levels(
    objective: Objective, solution: Solution, fit: BorderedFit
) -> tuple[Objective, Solution]:
    """The optimum in the other parameters alone, whose Hessian is the Schur complement."""
    hessian, complement = fit.elimination.hessian, fit.elimination.complement
    smaller = replace(objective, free=objective.free[hessian.others])
    smoothing = copy(solution.step.smoothing)
    assert smoothing is not None
    smoothing.penalties = smoothing.penalties[:, hessian.others]
    return smaller, solution._replace(
        b=solution.b[hessian.others],
        point=replace(solution.point, observed=complement, expected=complement),
        step=solution.step._replace(smoothing=smoothing),
    )


def _squared_through_levels(
    hessian: BorderedMatrix,
    inverse: np.ndarray,
    posterior: RandomPosterior,
    penalty: np.ndarray,
) -> np.ndarray:
    """What the levels add to the others' diagonal of `F²`, where `F = (H + S)⁻¹H`."""
    ridge = np.eye(len(hessian.blocks))[..., None] * penalty[hessian.levels]
    spread = inverse @ posterior.regressions.sandwich(ridge)
    return (spread * inverse).sum(axis=1) * penalty[hessian.others]
