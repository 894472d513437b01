"""Constraints on the driver: into working columns before a search, and out after it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fastglm.design.constraints import Rows
from fastglm.errors import ArgumentError, DataError
from fastglm.fitting.problem import MOST_NARROW, Problem
from fastglm.fitting.starting import Start
from fastglm.fitting.structure import Structure
from fastglm.passes.fixed import ShiftedSweeper, shifted
from fastglm.passes.objective import Objective
from fastglm.passes.sweep import Job
from fastglm.solve.inequalities import (
    ROUNDING,
    Equalities,
    Inequalities,
    independent,
    least_distance,
)
from fastglm.solve.newton import Solution

if TYPE_CHECKING:
    from fastglm.fitting.result import FitResult

# An inequality is active within about this many standard errors. A step ends far nearer.
_ACTIVE = 1e-7


def with_fixed(
    problem: Problem,
    start: Start | None,
    optimum: Callable[[Problem, Start | None], Job["FitResult"]],
) -> Job["FitResult"]:
    """The fit, by `optimum`, of the other columns, with the fixed coefficients put back."""
    frame, given = problem.frame, problem.constraints
    if not given.fixed:
        return (yield from optimum(problem, start))
    columns, fixed = (
        given.fixed_columns(frame.design),
        np.zeros((1, frame.design.width)),
    )
    fixed[0, columns] = list(given.fixed.values())
    sample = ShiftedSweeper(frame.sample.store, frame.design, frame.family, fixed=fixed)
    others = replace(
        problem,
        frame=replace(frame, sample=sample),
        excluded=(*problem.excluded, *columns.tolist()),
    )
    if start:
        is_fixed = np.isin(np.arange(frame.design.width), columns)
        start = replace(start, plain=np.where(is_fixed, 0.0, start.plain))
    result = yield from shifted(optimum(others, start), fixed)
    predictor = result.predictor
    coefficients = predictor.coefficients + predictor.basis.to_working(fixed)
    return replace(result, predictor=replace(predictor, coefficients=coefficients))


def check_constraints(problem: Problem) -> None:
    """Refuse inequalities that contradict each other, or that no solver here can keep."""
    rows = problem.inequalities
    if rows is None:
        return
    if problem.design.every_level and not problem.narrow:
        raise ArgumentError(
            f"With a penalty, monotone= and bounds= need a model of at most {MOST_NARROW:,} "
            "coefficients. Pool rare levels with C(g, min_count=50), or remove the constraints."
        )
    if least_distance(rows.matrix, rows.lower) is not None:
        return
    given = problem.constraints
    limited = [*given.fixed, *given.bounds]
    terms = problem.design.formula.terms
    involved = [
        name
        for name, at in zip(problem.design.columns.names, problem.design.columns.terms)
        if name in limited and at >= 0 and any(v.monotone for v in terms[at].variables)
    ]
    raise ArgumentError(
        f"The constraints contradict each other: the fixed values or bounds of "
        f"{', '.join(involved or limited)} go against monotone=. Remove or loosen one. "
        "A reference level is zero."
    )


def constrained(problem: Problem, structure: Structure) -> Problem:
    """The problem whose penalty holds its inequalities, in the structure's working columns."""
    rows, design = problem.inequalities, problem.design
    if rows is None:
        return problem
    used = rows.columns[rows.matrix.any(axis=0)]
    if names := design.names_at(np.intersect1d(used, structure.aliased).tolist()):
        raise DataError(
            f"{', '.join(names[:5])} is aliased with other columns, so it has no estimate "
            "to constrain. Remove those columns or the constraint, or use fewer knots."
        )
    indices, mixes = structure.basis.on_working(rows.columns, design.width)
    working = Inequalities(indices, rows.matrix @ mixes, rows.lower)
    binding = ~_released(problem, structure, working)
    # The rows keep their places, so that the active ones can be told in plain columns.
    working = replace(working, matrix=working.matrix * binding[:, None])
    return replace(problem, penalty=replace(problem.penalty, constraints=working))


def _released(
    problem: Problem, structure: Structure, working: Inequalities
) -> np.ndarray:
    """Marks the inequalities that a separated fit meets whatever its finite estimates are.

    Some fall behind along a direction of recession. The rest of those that involve
    separated coefficients can be met by one direction that moves no row which stays.
    """
    receding = [d.ravel() for d in structure.recession]
    still = [structure.basis.to_working(v) for v in structure.still]
    rates = np.array([working.rates(d, structure.spreads) for d in receding + still])
    rates = rates.reshape(-1, len(working.lower)).T
    behind, loose = (rates[:, : len(receding)] > 0).any(axis=1), rates.any(axis=1)
    rest = rates[loose & ~behind]
    if len(rest) and least_distance(rest, np.ones(len(rest))) is None:
        columns = working.indices[working.matrix[loose & ~behind].any(axis=0)]
        names = problem.design.names_at(
            np.intersect1d(columns, [*structure.separated]).tolist()
        )
        raise DataError(
            f"{', '.join(names[:5])} is constrained, but only rows that are fitted perfectly "
            "bear on it. Merge that level with another, or remove the constraint."
        )
    return np.asarray(loose)


def on_active_set(
    problem: Problem, structure: Structure, objective: Objective, solution: Solution
) -> tuple[Problem, Solution]:
    """The problem with the inequalities that its optimum meets, and the optimum on them."""
    working, plain = problem.penalty.constraints, problem.inequalities
    if working is None or plain is None:
        return problem, solution
    b = objective.spread(solution.b)
    errors = _rough_errors(structure, objective, solution)[working.indices]
    reach = np.abs(working.matrix) @ (
        _ACTIVE * errors + ROUNDING * np.abs(b[working.indices])
    )
    is_free = np.isin(working.indices, objective.free)
    active = np.flatnonzero(
        (working.slack(b) <= reach) & working.matrix[:, is_free].any(axis=1)
    )
    b = _snapped(
        b,
        Rows(
            working.indices[is_free],
            working.matrix[active][:, is_free],
            working.lower[active],
        ),
    )
    active = active[independent(plain.matrix[active])]
    problem = replace(
        problem,
        constraints=replace(
            problem.constraints, columns=plain.columns, active=plain.matrix[active]
        ),
        equalities=Equalities(working.indices, working.matrix[active]),
    )
    return problem, solution._replace(b=b[objective.free])


def _rough_errors(
    structure: Structure, objective: Objective, solution: Solution
) -> np.ndarray:
    """The size of each column's standard error, if it were alone and the rows were alike."""
    sums, rows = solution.point.sums, structure.spreads[0]
    curvature = (
        sums["expected"].diagonal()[0]
        if "expected" in sums
        else sums.get("total curvature", rows)
    )
    variance = objective.dispersion(solution.point, solution.step.change) * rows
    spreads = np.where(structure.spreads > 0, structure.spreads, math.inf)
    return np.sqrt(variance / (abs(curvature) or rows) / spreads)


def _snapped(b: np.ndarray, active: Rows) -> np.ndarray:
    """The parameters with those at a bound exactly on it, and tied ones exactly equal."""
    from scipy.sparse.csgraph import connected_components

    own, counts = b[active.columns], np.count_nonzero(active.matrix, axis=1)
    ties = active.matrix[
        (counts == 2) & (active.matrix.sum(axis=1) == 0) & (active.lower == 0)
    ]
    _, runs = connected_components(ties.T @ ties != 0, directed=False)
    values = np.zeros(len(own))
    for at in np.argsort(
        -np.abs(own)
    ):  # the least has the last word: it may be a lasso's zero
        values[runs[at]] = own[at]
    for row, lower in zip(active.matrix[counts == 1], active.lower[counts == 1]):
        values[runs[np.flatnonzero(row)]] = lower / row.sum() + 0.0
    out = b.copy()
    out[active.columns] = values[runs]
    return out
