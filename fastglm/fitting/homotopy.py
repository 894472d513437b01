"""Many penalised fits at once, each starting from what its neighbours have learned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastglm.errors import ArgumentError, ConvergenceError
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.driver import poisson_limit, proposes_poisson, solve
from fastglm.fitting.multistart import is_convex, is_isolated
from fastglm.fitting.pilot import ROUGH_DRIFT, fit_pilot, sampling_noise
from fastglm.fitting.problem import PenaltyScale, Problem
from fastglm.fitting.result import FitResult
from fastglm.fitting.search import Search
from fastglm.fitting.starting import Start, cold_starts
from fastglm.fitting.structure import Structure
from fastglm.passes.derivatives import Derivatives
from fastglm.passes.folds import Fold
from fastglm.passes.objective import Objective, Point
from fastglm.passes.sweep import Job, Sweeper, ask, together
from fastglm.solve.newton import newton
from fastglm.solve.newton_cholesky import NewtonCholesky, exact_step
from fastglm.solve.penalty_function import PenaltyFunction
from fastglm.solve.steps import StoppingRule
from fastglm.solve.surrogate import surrogate

# The most alphas that get an exact Hessian, which corrects the pilot for those nearby.
ANCHORS = 4
# The bytes that the Hessians of the fits which share their passes may take.
SHARED_BYTES = 2**30
# The first alpha comes from the gradient at the unpenalised columns' optimum, so that is
# found far more exactly than usual. It lies this share above the tie, so zeros are exact.
_UNPENALISED_RULE, _ABOVE_TIE = StoppingRule(1e-8, 1e-4), 1e-7
# As in glmnet, a ridge's path starts where that of this lasso share would.
_LEAST_LASSO_SHARE = 1e-3
# An anchor's Hessian guides a fit only if no row had this many times more curvature there.
_MOST_ANCHOR_DRIFT = 20
# A squared step of this many times the sampling noise shows that the pilot was misled.
_MISLED = 10
_GUIDE_RULE, _GUIDE_STEPS = StoppingRule(math.inf, ROUGH_DRIFT / 6, 0.0), 8


class TrainingSet(NamedTuple):
    """The rows outside a fold, or all the rows, with their total weight.

    `unpenalised` is their fit at an infinite alpha. Only unpenalised columns can be
    aliased or separated, so its structure holds at every alpha above zero.
    """

    fold: Fold | None
    weight: float
    unpenalised: FitResult


@dataclass(frozen=True)
class Homotopy:
    """The problems of a path: `base` under a penalty of any strength, on any fold.

    `earlier` has starts from other data, by alpha. They serve where there is no guide.
    """

    base: Problem
    scale: PenaltyScale
    checkpoint: Checkpoint
    earlier: Mapping[float, Start] = field(default_factory=dict)

    def problem(self, alpha: float, fold: Fold | None, weight: float) -> Problem:
        """The problem at one alpha, on rows of this total weight."""
        return replace(self.base, penalty=self.scale.function(alpha, weight), mask=fold)

    def training_set(self, fold: Fold | None, weight: float) -> Job[TrainingSet]:
        """Fit the unpenalised columns alone."""
        excluded = tuple(self.problem(1.0, fold, weight).penalised.tolist())
        rule = self.base.rule if fold else _UNPENALISED_RULE
        result = yield from solve(
            replace(self.base, rule=rule, mask=fold, excluded=excluded)
        )
        return TrainingSet(fold, weight, result)

    def first_alpha(self, whole: TrainingSet) -> Job[float]:
        """The least alpha at which the penalised coefficients are all zero."""
        bounds = self.scale.multipliers * self.scale.units
        if not bounds.any():
            raise ArgumentError(
                "The formula has no penalised term, so there is no path."
            )
        sums = yield from ask(Derivatives(whole.unpenalised.predictor))
        penalised = np.flatnonzero(bounds)
        steepest = np.max(np.abs(sums["gradient"][penalised]) / bounds[penalised])
        share = max(self.scale.penalty.lasso_share, _LEAST_LASSO_SHARE)
        return float(steepest * (1 + _ABOVE_TIE) / (share * whole.weight)) or 1.0

    def solve(
        self, alphas: np.ndarray, sets: list[TrainingSet], from_zero: bool
    ) -> Job[list[list[FitResult]]]:
        """For each training set, the first of which is all the rows, the fit at each alpha.

        With `from_zero`, the greatest alpha is `first_alpha`.
        """
        order = np.argsort(-alphas, kind="stable")
        falling = alphas[order].tolist()
        guides = yield from self._guides(falling, sets[0])
        if guides is None:
            found = yield from together(*(self._in_turn(falling, one) for one in sets))
        else:
            jobs = [
                self._guided(alpha, one, guide, sets[0])
                for one in sets
                for alpha, guide in zip(falling, guides)
            ]
            if from_zero:
                known = Start.at(sets[0].unpenalised.predictor)
                jobs[0] = self._fit(falling[0], sets[0], known)
            hessian = (
                8
                * (len(self.base.design.columns.names) * self.base.family.predictors)
                ** 2
            )
            size, flat = max(SHARED_BYTES // (3 * hessian), len(sets)), []
            for at in range(0, len(jobs), size):
                flat += yield from together(*jobs[at : at + size])
            found = [
                flat[at : at + len(falling)] for at in range(0, len(flat), len(falling))
            ]
        return [[results[at] for at in np.argsort(order)] for results in found]

    def _fit(self, alpha: float, rows: TrainingSet, start: Start) -> Job[FitResult]:
        proven = rows.unpenalised.structure if alpha else None
        name = f"alpha {alpha:.6g}, fold {rows.fold}"
        if reached := self.checkpoint.start(name):
            start = replace(reached, hessian=start.hessian, bounds=start.bounds)
        remember = (
            partial(self.checkpoint.note, name) if self.checkpoint.is_kept else None
        )
        return solve(
            self.problem(alpha, rows.fold, rows.weight), start, remember, proven
        )

    def _in_turn(self, alphas: list[float], rows: TrainingSet) -> Job[list[FitResult]]:
        """One alpha after another, each from the last optimum."""
        found = [rows.unpenalised]
        for alpha in alphas:
            start = self.earlier.get(alpha) or Start.at(found[-1].predictor)
            found.append((yield from self._fit(alpha, rows, start)))
        return found[1:]

    def _guided(
        self, alpha: float, rows: TrainingSet, guide: Start, whole: TrainingSet
    ) -> Job[FitResult]:
        """The fit from a guide. Its Hessian serves only the same free parameters."""
        hessian, structures = (
            None,
            (rows.unpenalised.structure, whole.unpenalised.structure),
        )
        if guide.hessian is not None and alpha and _alike(*structures):
            hessian = guide.hessian * (rows.weight / whole.weight)
        return (yield from self._fit(alpha, rows, replace(guide, hessian=hessian)))

    def _guides(
        self, alphas: list[float], whole: TrainingSet
    ) -> Job[list[Start] | None]:
        """For each alpha, a start and a Hessian: the pilot's, corrected by one full pass."""
        frame, pilot, structure = (
            self.base.frame,
            self.base.pilot,
            whole.unpenalised.structure,
        )
        problem = self.problem(1.0, None, whole.weight)
        if not (pilot and problem.narrow):
            return None
        if proposes_poisson(
            self.problem(alphas[-1] or 1.0, None, whole.weight), structure
        ):
            problem = poisson_limit(problem)
        objective = structure.objective(problem)
        functions = (self.scale.function(alpha, whole.weight) for alpha in alphas)
        penalties = [f.restricted(objective.free, problem.size) for f in functions]
        anchors = np.unique(
            np.linspace(len(alphas) - 1, 0, ANCHORS + 1)[:-1].round()
        ).astype(int)
        cold = pilot.run(cold_starts(objective))
        rough: list[np.ndarray] = []
        for at in anchors:
            fitted = fit_pilot(
                frame, pilot, objective, penalties[at], rough[-1:] + cold
            )
            if fitted is None:
                return None
            rough.append(fitted.b)
            noise = sampling_noise(frame, objective, fitted)
        points = yield from together(*map(objective.with_hessian, rough))
        # An anchor lies about the pilot's sampling noise from its optimum, unless rows
        # outside the pilot have misled it.
        for at, point in zip(anchors, points):
            solver = NewtonCholesky(objective, penalties[at], problem.rule)
            if not (point.valid and _near(solver, point, _MISLED * noise)):
                return None
        if not is_convex(problem.family):
            least = replace(
                problem, penalty=self.scale.function(alphas[-1] or 1.0, whole.weight)
            )
            if not (yield from is_isolated(Search(least, objective), points[-1])):
                return None
        nearest = [points[np.abs(anchors - at).argmin()] for at in range(len(alphas))]
        return (yield from _corrected(objective, pilot, penalties, nearest))


def _near(solver: NewtonCholesky, point: Point, most: float) -> bool:
    """Whether Newton's step from a point is short: at most `most` in the Hessian's norm."""
    try:
        with np.errstate(all="ignore"):
            step = exact_step(solver, point)
    except ConvergenceError:
        return False
    return step.squared <= most and not step.relative_error


def _corrected(
    objective: Objective,
    pilot: Sweeper,
    penalties: list[PenaltyFunction],
    anchors: list[Point],
) -> Job[list[Start]]:
    """For each penalty, the optimum of the surrogate at its anchor, and the Hessian there.

    That Hessian is the anchor's exact one, but for what the pilot says has changed. So a
    pass checks that no row has lost most of its curvature since the anchor.
    """
    surrogates = {point: surrogate(objective, pilot, point) for point in set(anchors)}
    found: list[tuple[np.ndarray, np.ndarray]] = []
    for penalty, anchor in zip(penalties, anchors):
        corrected, rows = surrogates[anchor]
        solver = NewtonCholesky(corrected, penalty, _GUIDE_RULE)
        starts = [found[-1][0], anchor.b] if found else [anchor.b]
        try:
            guide = rows.run(newton(solver, starts, rows, steps=_GUIDE_STEPS))
            found.append((guide.b, guide.point.observed))
        except ConvergenceError:
            found.append((anchor.b, anchor.expected))
    drifts = yield from together(
        *(objective.drift(b, anchor.b - b) for (b, _), anchor in zip(found, anchors))
    )
    return [
        replace(
            Start.at(objective.predictor(b)),
            hessian=hessian if drift <= _MOST_ANCHOR_DRIFT else None,
            bounds=anchors[0].sums.get("bounds"),
        )
        for (b, hessian), drift in zip(found, drifts)
    ]


def _alike(one: Structure, other: Structure) -> bool:
    """Whether two structures have the same free parameters, in the same working columns."""
    plain = not (len(one.basis.targets) or len(other.basis.targets))
    same = (one.aliased, one.held) == (other.aliased, other.held)
    return one is other or (plain and same)
