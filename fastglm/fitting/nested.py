"""Fits of some of a frame's terms, which share their passes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace

import numpy as np

from fastglm.design.coding import codings
from fastglm.design.matrix import Design
from fastglm.errors import ConvergenceError
from fastglm.fitting.driver import solve
from fastglm.fitting.multistart import is_convex
from fastglm.fitting.pilot import ROUGH_DRIFT
from fastglm.fitting.problem import Problem
from fastglm.fitting.result import FitResult
from fastglm.fitting.starting import Start
from fastglm.fitting.structure import Structure, first_structure
from fastglm.passes.objective import Objective, Point
from fastglm.passes.sweep import Job, Sweeper, together
from fastglm.solve.cholesky import factorise
from fastglm.solve.newton import newton
from fastglm.solve.newton_cholesky import NewtonCholesky
from fastglm.solve.penalty_function import NO_PENALTY
from fastglm.solve.steps import StoppingRule
from fastglm.solve.surrogate import Surrogate, surrogate

# The indices of the terms that one model has.
Terms = tuple[int, ...]

_GUIDE_RULE, _GUIDE_STEPS = StoppingRule(math.inf, ROUGH_DRIFT / 6, 0.0), 8
# Only the deviance is wanted, so the Hessian may be this far from the optimum's.
_DEVIANCE_DRIFT = 0.02
# The bytes that the Hessians of the fits which share their passes may take.
_SHARED_BYTES = 2**28


def is_coded_alike(design: Design, terms: Terms) -> bool:
    """Whether these terms have the columns in a design that they would have on their own."""
    every, coding = design.formula.terms, (design.constant, design.spanning)
    together = codings(every, *coding)
    return [together[at] for at in terms] == codings(
        [every[at] for at in terms], *coding
    )


def fit_nested(
    whole: Problem, models: Sequence[Terms], start: Start | None, is_estimable: bool
) -> Job[list[FitResult]]:
    """The optimum of each model, with the columns of the other terms held at zero.

    `is_estimable` says that `start` is the optimum of all the terms on these very rows,
    with nothing aliased or separated. The same then holds for any of them.
    """
    columns = whole.design.columns
    excluded = (columns.indices[~np.isin(columns.terms, [-1, *own])] for own in models)
    problems = [replace(whole, excluded=tuple(some.tolist())) for some in excluded]
    guided = None
    if start and is_estimable:
        guided = yield from _guided(whole, problems, start)
    jobs = guided or [solve(problem, start) for problem in problems]
    hessian_bytes = 8 * (len(columns.names) * whole.family.predictors + 1) ** 2
    size, results = max(_SHARED_BYTES // (3 * hessian_bytes), 1), []
    for at in range(0, len(jobs), size):
        results += yield from together(*jobs[at : at + size])
    return results


def _guided(
    whole: Problem, problems: Sequence[Problem], start: Start
) -> Job[list[Job[FitResult]] | None]:
    """Fits that need only gradients, given one exact Hessian at the whole optimum."""
    family, pilot = whole.family, whole.pilot
    is_plain = is_convex(family) and not (family.auxiliary or family.estimates_power)
    if not (pilot and whole.narrow and is_plain) or family.quadratic:
        return None
    structure = yield from first_structure(whole)
    if not _keeps_columns_apart(structure):
        return None
    objective = structure.objective(whole)
    b = start.parameters(objective, np.zeros(len(objective.free)))
    point = yield from objective.with_hessian(b)
    if not (point.valid and len(b)):
        return None
    corrected, rows = surrogate(objective, pilot, point)
    # A deviance is off by the square of the coefficients' error, in standard errors.
    rule = StoppingRule(math.sqrt(whole.rule.error), _DEVIANCE_DRIFT)
    return [
        solve(
            replace(problem, rule=rule),
            _guide(structure.objective(problem), corrected, rows, point),
            proven=structure,
        )
        for problem in problems
    ]


def _keeps_columns_apart(structure: Structure) -> bool:
    """Whether every column is estimable, and no working column draws on another term's."""
    basis = structure.basis
    mixes = len(basis.targets) or basis.cells
    return not (mixes or structure.aliased or structure.recession)


def _guide(
    objective: Objective, corrected: Surrogate, rows: Sweeper, point: Point
) -> Start:
    """The optimum of the whole model's surrogate over fewer columns, and its Hessian."""
    is_kept = np.isin(corrected.free, objective.free)
    kept, lost = np.ix_(is_kept, is_kept), np.ix_(is_kept, ~is_kept)
    origin, removed = point.b[is_kept], point.b[~is_kept]
    restricted = Surrogate(
        **{part.name: getattr(objective, part.name) for part in fields(Objective)},
        origin=origin,
        linear=corrected.linear[is_kept] - corrected.quadratic[lost] @ removed,
        quadratic=corrected.quadratic[kept],
    )
    hessian = point.expected[kept]
    b = origin + factorise(hessian).solve(point.expected[lost] @ removed)
    with suppress(ConvergenceError):
        solver = NewtonCholesky(restricted, NO_PENALTY, _GUIDE_RULE)
        found = rows.run(newton(solver, [b, origin], rows, steps=_GUIDE_STEPS))
        b, hessian = found.b, found.point.observed
    start = Start.at(objective.predictor(b))
    return replace(start, hessian=hessian, bounds=point.sums.get("bounds"))
