"""The search for one objective's optimum: which step solver, and from where."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.fitting.pilot import fit_pilot, sampling_noise, with_influential_rows
from fastglm.fitting.problem import Problem
from fastglm.fitting.random_effects import pilot_starts
from fastglm.fitting.smoothing import first_penalty, new_smoothing
from fastglm.fitting.starting import Start, cold_starts
from fastglm.passes.objective import Objective
from fastglm.passes.sweep import Job, Sweeper, at_most, together
from fastglm.solve.bordered_steps import BorderedNewton
from fastglm.solve.constrained_cg import ConstrainedCG
from fastglm.solve.newton import Solution, newton
from fastglm.solve.newton_cg import NewtonCG
from fastglm.solve.newton_cholesky import GradientApproach, NewtonCholesky, QuasiNewton
from fastglm.solve.null_space import (
    NullSpaceProjection,
    disconnected,
    overlaps,
    whole_factors,
)
from fastglm.solve.penalty_function import PenaltyFunction
from fastglm.solve.separation import SeparationDetector
from fastglm.solve.smoothing_steps import SmoothingNewton
from fastglm.solve.steps import StepSolver
from fastglm.solve.working_set import WorkingSet

# From a good pilot a fit takes two or three Hessians, and perhaps a pass for the drift.
# One that needs more has been misled by rows that the pilot lacks. Smoothing parameters
# settle more slowly, and get twice as many.
_PASSES_FROM_PILOT = 4
# Gradient passes stand in for exact Hessians only while this many are likely to do.
_MOST_GRADIENT_PASSES = 9
# The pilot's start, and shares of the way to it for when some row's mean is invalid there.
_SHARES = (1, 0.8, 0.4)


@dataclass
class Search:
    """Minimises an objective plus its problem's penalty.

    The `detector` is asked whenever the search crawls, and `remember` is told of each
    point, for a checkpoint.
    """

    problem: Problem
    objective: Objective
    detector: SeparationDetector | None = None
    remember: Callable[[Start], None] | None = None
    _last_point: list[np.ndarray] = field(default_factory=list, init=False)

    @cached_property
    def penalty(self) -> PenaltyFunction:
        """The penalty on the objective's free parameters; under smoothing, a first guess."""
        if self.problem.smoothing and self.problem.narrow:
            return first_penalty(self.problem, self.objective)
        return self.problem.penalty_on(self.objective)

    def run(self, start: Start | None) -> Job[Solution]:
        """The optimum that the pilot, or else the start, leads to."""
        problem, objective = self.problem, self.objective
        cold = problem.sample.run(cold_starts(objective))
        warm = [start.parameters(objective, cold[0])] if start else []
        if start and start.hessian is not None:
            guided = QuasiNewton(
                objective, self.penalty, problem.rule, start.hessian, start.bounds
            )
            return (yield from self.newton(guided, warm + cold, problem.pilot))
        trusted = bool(start and start.trusted)
        if problem.narrow and problem.pilot:
            return (yield from self._from_pilot(problem.pilot, warm, cold, trusted))
        if problem.design.eliminated:  # the pilot cannot judge a start's random effects
            warm = warm or pilot_starts(problem, objective, cold)
        elif (
            problem.pilot and len(warm + cold) > 1
        ):  # any row may make a start a bad one
            warm = yield from self._lowest_first(warm + cold)
        elif warm:
            warm = problem.sample.run(self._lowest_first([*warm, cold[0]]))
        solver = yield from self.exact_solver()
        return (yield from self.newton(solver, warm + cold, problem.pilot))

    def exact_solver(self) -> Job[StepSolver]:
        """The step solver that suits the problem's width, and uses no pilot."""
        problem, objective, penalty = self.problem, self.objective, self.penalty
        if problem.narrow:
            return self._cholesky(None)
        if problem.design.eliminated:
            smoothing = new_smoothing(problem, objective)
            return BorderedNewton(objective, penalty, problem.rule, smoothing=smoothing)
        if penalty.constraints:
            return ConstrainedCG(objective, penalty, problem.rule)
        if not penalty.smooth:
            return WorkingSet(objective, penalty, problem.rule)
        projection = None
        if penalty.quadratic is not None:
            design = problem.design
            components = yield from disconnected(whole_factors(design), problem.pilot)
            projection = NullSpaceProjection(
                overlaps(design, components), objective, penalty
            )
        return NewtonCG(objective, penalty, problem.rule, projection)

    def _cholesky(self, pilot: Sweeper | None) -> NewtonCholesky:
        """The solver that sums exact Hessians, and chooses any smoothing parameters."""
        problem, objective, penalty = self.problem, self.objective, self.penalty
        if not problem.smoothing:
            return NewtonCholesky(objective, penalty, problem.rule, pilot)
        smoothing = new_smoothing(problem, objective)
        return SmoothingNewton(
            objective, penalty, problem.rule, pilot, smoothing=smoothing
        )

    def newton(
        self, solver: StepSolver, starts: Sequence[np.ndarray], pilot: Sweeper | None
    ) -> Job[Solution]:
        """Newton's loop, watched by a detector of its own."""
        on_crawl = replace(self.detector).on_crawl if self.detector else None
        return newton(solver, starts, pilot, on_crawl, self._moved)

    @property
    def last_start(self) -> Start | None:
        """The last point that was tried, if there was one."""
        if not self._last_point:
            return None
        return Start.at(self.objective.predictor(self._last_point[0]))

    def _moved(self, b: np.ndarray) -> None:
        if np.isfinite(b).all():
            self._last_point = [b]
            if self.remember:
                self.remember(Start.at(self.objective.predictor(b)))

    def _lowest_first(self, points: list[np.ndarray]) -> Job[list[np.ndarray]]:
        found = yield from together(*map(self.objective.at, points))
        solver = StepSolver(self.objective, self.penalty, self.problem.rule)
        return [point.b for point in sorted(found, key=solver.value)]

    def _from_pilot(
        self,
        pilot: Sweeper,
        warm: list[np.ndarray],
        cold: list[np.ndarray],
        trusted: bool,
    ) -> Job[Solution]:
        """Exact Newton steps from the pilot's optimum, each improved by the surrogate."""
        frame, objective, penalty = self.problem.frame, self.objective, self.penalty
        starts, best = warm, cold[0]
        if not trusted and (
            fitted := fit_pilot(frame, pilot, objective, penalty, cold)
        ):
            best = fitted.b
            if not (warm and self._is_plausible(warm[0], fitted)):
                starts = yield from self._approach(pilot, fitted)
        if starts:
            solver = self._cholesky(pilot)
            with suppress(ConvergenceError):
                job = self.newton(solver, starts[:1], pilot)
                most = _PASSES_FROM_PILOT * (2 if self.problem.smoothing else 1)
                return (yield from at_most(most, job))
            # Smoothing chosen on all the rows is a better guide than the pilot's.
            penalty = self.penalty = solver.penalty
        if objective.width > 1:
            pilot = yield from with_influential_rows(frame, pilot, objective, best)
            cold = pilot.run(cold_starts(objective))
        if fitted := fit_pilot(frame, pilot, objective, penalty, cold):
            best = fitted.b
        nearer = [cold[0] + share * (best - cold[0]) for share in _SHARES]
        starts = yield from self._lowest_first([*self._last_point, *nearer, *cold])
        return (yield from self.newton(self._cholesky(pilot), starts, pilot))

    def _is_plausible(self, b: np.ndarray, fitted: Solution) -> bool:
        """Whether a point fits the pilot about as well as the true optimum would.

        That one's loss exceeds the pilot's best by the pilot's sampling noise.
        """
        objective, frame = self.objective, self.problem.frame
        point = self.problem.sample.run(objective.at(b))
        excess = (
            point.loss
            + self.penalty.value(b)
            - fitted.loss
            - self.penalty.value(fitted.b)
        )
        return excess < sampling_noise(frame, objective, fitted)

    def _approach(self, pilot: Sweeper, fitted: Solution) -> Job[list[np.ndarray]]:
        """The pilot's optimum or, where Hessians are dear, a point so near the true one
        that a single exact Hessian ends the fit. Gradient passes get there.
        """
        objective, frame, rule = self.objective, self.problem.frame, self.problem.rule
        if objective.family.quadratic or not len(fitted.b) or not frame.store.cached:
            return [fitted.b]
        if (
            self.problem.smoothing
        ):  # the true penalty is unknown before an exact Hessian
            return [fitted.b]
        # Each step by the pilot's Hessian leaves about this share of the distance.
        contraction = min(2 * math.sqrt(len(fitted.b) / len(frame.pilot)), 0.9)
        passes = 1 + math.log(rule.drift / 2) / math.log(contraction)
        gradient, hessian = _costs(objective)
        dearer = passes * gradient > 2 * (gradient + hessian)
        if (
            dearer or passes > _MOST_GRADIENT_PASSES + 2
        ):  # the estimate is on the high side
            return [fitted.b]
        solver = GradientApproach(
            objective, self.penalty, rule, fitted.point.observed, None, contraction
        )
        job = newton(solver, [fitted.b], pilot, on_move=self._moved)
        try:
            return [(yield from at_most(_MOST_GRADIENT_PASSES, job)).b]
        except ConvergenceError:
            return []


def _costs(objective: Objective) -> tuple[float, float]:
    """About the nanoseconds that a row takes in a gradient, and its Hessians on top."""
    design, k = objective.design, objective.family.predictors
    products = design.products if objective.width > 1 else []
    dense, slots = 1, 0
    for product in products:
        if tensor := design.tensors.get(product.start):
            slots += math.ceil(tensor.forms[0].values / 2)
        elif product.dense:
            dense += product.size
        else:
            slots += 1
    gradient = 0.5 * dense + k * (0.3 * dense + slots + 8)
    gram = dense**2 / 40 + 0.5 * dense + slots * (1 + dense / 5 + slots / 3)
    return gradient, gram * k * (k + 1) / 2 * len(objective.curvatures)
