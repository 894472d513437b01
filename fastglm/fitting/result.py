"""`FitResult`: an optimum, with what it costs in degrees of freedom."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastglm.design.constraints import UNCONSTRAINED, Constraints
from fastglm.families.base import RECESSION_THRESHOLD
from fastglm.fitting import problem as problems
from fastglm.fitting.problem import Problem
from fastglm.fitting.random_effects import with_random_effects
from fastglm.fitting.smoothing import Smoothed, smoothed
from fastglm.fitting.structure import Structure
from fastglm.passes.cross_products import submatrix
from fastglm.passes.objective import Objective
from fastglm.passes.predictor import Predictor
from fastglm.passes.recession import NotSeparated
from fastglm.passes.sweep import Job, masked, together
from fastglm.solve.cholesky import factorise
from fastglm.solve.covariance import Bread
from fastglm.solve.effects import (
    absorbed_components,
    effects_rank,
    is_pairwise,
    null_directions,
    random_null_direction,
    with_first_levels_at_zero,
)
from fastglm.solve.newton import Solution
from fastglm.solve.rank import RankCheck

# A model's null directions are shrunk by this, so that no fitted row nears their bound.
_SAFETY = 10


@dataclass(frozen=True, eq=False)
class FitResult:
    """The coefficients at an optimum, their information, and what has no estimate.

    `rank` counts the coefficients that use a degree of freedom; under a penalty it is
    their effective number. `pearson` is Pearson's statistic. `mask` leaves out the rows
    that a model with absorbed effects fits perfectly. `null_space` is as in `State`.
    """

    predictor: Predictor
    structure: Structure
    loss: float
    pearson: float
    rank: float
    bread: Bread | None
    null_space: np.ndarray
    mask: NotSeparated | None = None
    notes: tuple[str, ...] = ()
    smoothed: Smoothed | None = None
    constraints: Constraints = UNCONSTRAINED


def fit_result(
    problem: Problem,
    structure: Structure,
    objective: Objective,
    solution: Solution,
    check: RankCheck | None,
) -> Job[FitResult]:
    """The result of a search whose structure has been proven."""
    design, family, equalities = problem.design, problem.family, problem.equalities
    predictor = objective.predictor(solution.b)
    null_space = aliased_directions(structure)
    bread = mask = smoothing = None
    if problem.smoothing:
        finish = with_random_effects if design.random else smoothed
        smoothing = yield from finish(problem, objective, solution)
        predictor, bread = smoothing.predictor, smoothing.bread
    elif check and not design.every_level:
        bread = Bread.of(check.information, check.factor)
        bread = bread._replace(inverse=equalities.given(bread.inverse, bread.indices))
    if smoothing:
        rank = smoothing.edf
    elif design.absorbed:
        if structure.recession:
            mask = NotSeparated(structure.basis, structure.recession)
        predictor, rank, unconnected = yield from _absorbed(
            problem, structure, predictor, mask
        )
        null_space += unconnected
        rank += len(structure.estimable(problem, problem.examined)) - len(
            equalities.matrix
        )
    else:
        columns = np.r_[problem.effects, problem.examined]
        rank = len(
            problem.unpenalised_parameters(
                columns[~np.isin(columns, structure.aliased)]
            )
        )
        if len(problem.penalised) and problem.mask is None:
            rank += yield from _shrunken_parameters(problem, objective, solution)
        else:
            rank -= len(equalities.matrix)
    if problem.large_terms and structure.recession:
        separated = _separated_levels(problem, structure) | structure.separated
        structure = replace(structure, separated=separated)
    if family.symmetric:
        predictor = _centred_across_classes(problem, structure, predictor)
    pearson = solution.point.sums.get("pearson", math.nan) + 2 * solution.step.change
    directions = np.array(null_space).reshape(-1, design.width)
    return FitResult(
        predictor,
        structure,
        solution.loss,
        pearson,
        rank,
        bread,
        directions,
        mask,
        smoothing.notes if smoothing else (),
        smoothing,
        problem.constraints,
    )


def aliased_directions(structure: Structure) -> list[np.ndarray]:
    """The rows of a model's `null_space` that come from its aliased columns."""
    return [structure.basis.to_working(v) / _SAFETY for v in structure.null_space]


def _absorbed(
    problem: Problem,
    structure: Structure,
    predictor: Predictor,
    mask: NotSeparated | None,
) -> Job[tuple[Predictor, float, list[np.ndarray]]]:
    """The effects as they are reported, their rank, and their null directions.

    A level without rows has no estimate.
    """
    design, jobs = problem.design, [absorbed_components(problem.design)]
    if mask:
        jobs.append(masked(absorbed_components(design), mask))
    components = yield from together(*jobs)
    coefficients, levels = predictor.coefficients.copy(), []
    for effect in design.absorbed:
        if structure.level_rows is not None:
            coefficients[0, effect.span][structure.level_rows[effect.span] == 0] = (
                np.nan
            )
        levels.append(int(np.count_nonzero(~np.isnan(coefficients[0, effect.span]))))
    predictor = replace(predictor, coefficients=coefficients)
    directions = null_directions(design, components[0])
    if not problem.sample.run(is_pairwise(design)):
        effects = problem.effects[~np.isin(problem.effects, structure.aliased)]
        found = yield from random_null_direction(design, structure.basis, effects)
        directions = directions if found is None else found
    return (
        with_first_levels_at_zero(design, predictor),
        effects_rank(design, levels, components[-1]),
        directions,
    )


def _shrunken_parameters(
    problem: Problem, objective: Objective, solution: Solution
) -> Job[float]:
    """The penalised coefficients' share of the trace of `(H + S)⁻¹ H`.

    The trace runs over the coefficients that are not zero, and `S` is the penalty's
    Hessian. Under a lasso it is their count. Otherwise it is NaN if they are too many.
    Each active constraint among them takes one away.
    """
    penalty, size = problem.penalty_on(objective), len(objective.free)
    penalised, b = penalty.penalises(size), solution.b
    active = ~penalised | (b != 0)
    for group in penalty.groups:
        active[group.members] = b[group.members].any()
    active[size - problem.family.auxiliary :] = False
    count, chosen = float(np.count_nonzero(active & penalised)), np.flatnonzero(active)
    is_count = not count or (penalty.quadratic is None and not penalty.groups)
    count -= len(problem.equalities.on(objective.free[chosen]))
    if is_count:
        return count
    if solution.point.has_hessian:
        hessian = submatrix(solution.point.expected, chosen)
    elif len(chosen) <= problems.MOST_NARROW:
        hessian = yield from objective.hessian(b).matrix(objective.free[chosen])
    else:
        return math.nan
    curvature = penalty.restricted(chosen, size).curvature(b[chosen])
    inverse = factorise(hessian + curvature).inverse()
    inverse = problem.equalities.given(inverse, objective.free[chosen])
    return count - float((inverse * curvature).sum())


def _separated_levels(problem: Problem, structure: Structure) -> dict[int, float]:
    """The levels of large unpenalised terms that run off, against their references."""
    width, found = problem.design.width, {}
    for working in reversed(structure.recession):  # the first has the last word
        direction = structure.basis.to_plain(working)
        if problem.family.symmetric:
            direction -= direction[:1]
        for product in problem.large_terms:
            references = np.setdiff1d(np.r_[product.span], problem.effects)
            if product.indicator and len(references) == 1:
                shift = direction[:, references]
                direction[:, product.span] -= shift
                direction[:, :1] += shift
        for at in np.flatnonzero(np.abs(direction) > RECESSION_THRESHOLD):
            found[int(at)] = math.copysign(math.inf, direction.flat[at])
    is_effect = np.isin(np.array(list(found), int) % width, problem.effects)
    return {at: end for (at, end), kept in zip(found.items(), is_effect) if kept}


def _centred_across_classes(
    problem: Problem, structure: Structure, predictor: Predictor
) -> Predictor:
    """The same fit, with each unpenalised column's coefficients summing to zero."""
    basis, columns = predictor.basis, np.r_[problem.effects, problem.examined]
    shift = np.zeros((1, predictor.width))
    shift[0, columns] = basis.to_plain(predictor.coefficients)[:, columns].mean(axis=0)
    return replace(
        predictor, coefficients=predictor.coefficients - basis.to_working(shift)
    )
