"""The one driver, for plain, absorbed, penalised and path fits: rank, search, check, retry."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastglm.design.basis import Basis
from fastglm.errors import ConvergenceError
from fastglm.families import NegativeBinomial
from fastglm.fitting.constraining import (
    check_constraints,
    constrained,
    on_active_set,
    with_fixed,
)
from fastglm.fitting.multistart import best_optimum, is_convex
from fastglm.fitting.pilot import fit_pilot
from fastglm.fitting.power import with_power
from fastglm.fitting.problem import Problem
from fastglm.fitting.result import FitResult, fit_result
from fastglm.fitting.search import Search
from fastglm.fitting.starting import Start, cold_starts
from fastglm.fitting.structure import (
    Structure,
    examine_fully,
    first_structure,
    with_aliased,
    with_recession,
)
from fastglm.passes.likelihood import Overdispersion
from fastglm.passes.objective import Objective
from fastglm.passes.sweep import Job, ask, masked
from fastglm.solve.covariance import information_at
from fastglm.solve.newton import Solution, StalledError
from fastglm.solve.rank import PIVOT_ERROR, RankCheck, check_rank
from fastglm.solve.separation import SeparatedError, SeparationDetector

Remember = Callable[[Start], None] | None

_MOST_REFITS = 50
# Columns are refined under a fit's weights this many times. A pivot's error is estimated
# with room to spare, so what is left after that may be this large.
_MOST_REFINEMENTS, _TOLERABLE_ERROR = 3, 0.1
# Scores for overdispersion, in standard errors: one that leaves no doubt on the pilot,
# and one that is rounding.
_CLEAR_SCORE, _NO_SCORE = 8, 1e-7
# A theta above this may only be on its way to infinity.
_LARGE_THETA = 1e6
INFINITE_THETA = (
    "The counts are not overdispersed, so theta is infinite, and this is the "
    "Poisson fit."
)


def solve(
    problem: Problem,
    start: Start | None = None,
    remember: Remember = None,
    proven: Structure | None = None,
) -> Job[FitResult]:
    """The optimum of a problem on all its rows.

    `remember` is told of each point, for a checkpoint. Aliasing and separation depend
    only on the rows and the unpenalised columns, so fits that share those can share a
    `proven` structure, and need no checks of their own.
    """

    def job(problem: Problem, start: Start | None) -> Job[FitResult]:
        check_constraints(problem)
        structure = proven or (yield from first_structure(problem))
        if problem.family.estimates_power:

            def at_power(given: Problem, first: Start | None) -> Job[FitResult]:
                return _optimum(given, structure, first, remember, proven is None)

            return (yield from with_power(problem, start, at_power))
        route = _with_theta if _has_theta(problem) else _optimum
        return (yield from route(problem, structure, start, remember, proven is None))

    return masked(with_fixed(problem, start, job), problem.mask)


def _optimum(
    problem: Problem,
    structure: Structure,
    start: Start | None,
    remember: Remember,
    checks: bool,
) -> Job[FitResult]:
    """Search, and search again whenever the search shows that the structure was wrong."""
    width, refinements = problem.design.width, 0
    for _ in range(_MOST_REFITS):
        solution = check = None  # the last round's Hessians make room for this one's
        problem = constrained(problem, structure)
        objective = structure.objective(problem)
        detector = _detector(problem, structure, objective) if checks else None
        search = Search(problem, objective, detector, remember)
        try:
            if is_convex(problem.family) or not checks:
                solution = yield from search.run(start)
            else:
                solution = yield from best_optimum(search, start)
            if checks or solution.step.singular:
                check = yield from _check(problem, structure, objective, solution)
            sound = check is None or check.errors.max(initial=0) <= PIVOT_ERROR
            # Conjugate gradients, or a faint pivot, may hide rows that have run off.
            faint = not sound or (check is not None and check.suspects.any())
            if detector and (faint or not solution.point.has_hessian):
                yield from detector.at_end(solution.point)
        except SeparatedError as error:
            structure = yield from with_recession(problem, structure, error.direction)
            start = search.last_start if problem.design.absorbed else None
            continue
        except StalledError as error:
            check = yield from _check(problem, structure, objective, error.reached)
            basis = _refined(structure, check, refinements, width)
            if basis is structure.basis:
                raise ConvergenceError(str(error)) from None
            start = Start.at(objective.predictor(error.reached.point.b))
            structure, refinements = structure.in_basis(basis), refinements + 1
            continue
        if check and check.redundant.any():
            start = _without_redundant(objective, solution, check)
            if structure.recession or problem.family.predictors > 1:
                examined = yield from examine_fully(problem, structure)
                if len(examined.objective(problem).free) >= len(objective.free):
                    break
                structure = examined
            else:
                structure = with_aliased(structure, check, width)
            continue
        if check and not sound:
            basis = _refined(structure, check, refinements, width)
            if basis is not structure.basis:
                start = Start.at(objective.predictor(solution.b))
                structure, refinements = structure.in_basis(basis), refinements + 1
                continue
            if check.errors.max() > _TOLERABLE_ERROR:
                break
        problem, solution = on_active_set(problem, structure, objective, solution)
        return (yield from fit_result(problem, structure, objective, solution, check))
    raise ConvergenceError(
        "The fit did not converge: a coefficient rests on rows that are fitted almost "
        "perfectly, or that have almost no weight. Simplify the model."
    )


def _refined(
    structure: Structure, check: RankCheck | None, refinements: int, width: int
) -> Basis:
    """Working columns that are better under the fit's weights, or else the same ones."""
    if check is None or refinements >= _MOST_REFINEMENTS:
        return structure.basis
    return check.refined(structure.basis, width, PIVOT_ERROR / 10)


def _detector(
    problem: Problem, structure: Structure, objective: Objective
) -> SeparationDetector | None:
    """The detector among the unpenalised parameters, unless counting has settled them."""
    columns = np.r_[problem.effects, problem.examined]
    indices = structure.estimable(problem, columns)
    if not (problem.family.can_separate and columns.any() and len(indices)):
        return None
    spreads = structure.spreads.copy()
    spreads[problem.effects] = np.maximum(spreads[problem.effects], 1)
    spreads = np.tile(spreads, problem.family.predictors)
    return SeparationDetector(
        objective,
        indices,
        spreads,
        len(problem.effects) > 0,
        problem.penalty.constraints,
    )


def _check(
    problem: Problem, structure: Structure, objective: Objective, solution: Solution
) -> Job[RankCheck | None]:
    """The rank check of the information at the optimum, which proves the pilot's word."""
    design = problem.design
    if len(problem.penalised) and not problem.examined.any():
        return None
    indices = structure.estimable(problem, problem.examined)
    effects = structure.estimable(problem, problem.effects)
    auxiliary = objective.free[len(objective.free) - problem.family.auxiliary :]
    if len(effects):
        effects = np.r_[effects, auxiliary]
    else:
        indices = np.r_[indices, auxiliary]
    information = yield from information_at(
        objective, solution.b, indices, effects, solution
    )
    at_rest = structure.at_rest(problem)
    return (yield from check_rank(design, at_rest, information, structure.spreads))


def _without_redundant(
    objective: Objective, solution: Solution, check: RankCheck
) -> Start:
    """The same fitted values, with each redundant column's share given to the others."""
    every = objective.spread(solution.b)
    shares = every[check.information.indices[check.redundant]]
    every -= shares @ check.remainders(check.redundant, len(every))
    return Start.at(objective.predictor(every[objective.free]))


# The negative binomial's theta


def _has_theta(problem: Problem) -> bool:
    return isinstance(problem.family, NegativeBinomial) and problem.family.auxiliary > 0


def poisson_limit(problem: Problem) -> Problem:
    """The same problem with an infinite theta."""
    assert isinstance(problem.family, NegativeBinomial)
    return replace(problem, family=replace(problem.family, theta=math.inf))


def proposes_poisson(problem: Problem, structure: Structure) -> bool:
    """Whether a theta is to be estimated, and the pilot does not show it to be finite."""
    if not _has_theta(problem):
        return False
    if not (problem.pilot and problem.narrow):
        return True
    poisson = poisson_limit(problem)
    objective = structure.objective(poisson)
    starts, penalty = (
        problem.pilot.run(cold_starts(objective)),
        poisson.penalty_on(objective),
    )
    fitted = fit_pilot(problem.frame, problem.pilot, objective, penalty, starts)
    if fitted is None:
        return True
    sums = problem.pilot.run(ask(Overdispersion(objective.predictor(fitted.b))))
    return not sums["excess"] > _CLEAR_SCORE * math.sqrt(sums["noise"])


def _with_theta(
    problem: Problem,
    structure: Structure,
    start: Start | None,
    remember: Remember,
    checks: bool,
) -> Job[FitResult]:
    """Theta is infinite if the Poisson fit's score for overdispersion is not positive.

    Where a finite theta has been proposed, the joint optimum is tried first.
    """
    if start and start.trusted and start.auxiliary is not None:
        proposed = len(start.auxiliary) > 0
    else:
        proposed = not proposes_poisson(problem, structure)
    if proposed:
        with suppress(ConvergenceError):
            joint = yield from _optimum(problem, structure, start, remember, checks)
            if joint.predictor.auxiliary[0] < math.log(_LARGE_THETA):
                return joint
        start = None
    poisson = yield from _optimum(
        poisson_limit(problem), structure, start, remember, checks
    )
    predictor = poisson.predictor
    finite = replace(predictor, coefficients=np.nan_to_num(predictor.coefficients))
    sums = yield from ask(Overdispersion(finite))
    if sums["excess"] <= _NO_SCORE * math.sqrt(sums["noise"]):
        return replace(poisson, notes=(*poisson.notes, INFINITE_THETA))
    log_theta = np.log([sums["squares"] / sums["excess"]])
    start = replace(Start.at(predictor), auxiliary=log_theta)
    return (yield from _optimum(problem, poisson.structure, start, remember, checks))
