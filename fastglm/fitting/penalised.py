"""Penalised fits: by the whole Hessian where that is small, and else without it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from fastglm.families import Family, NegativeBinomial
from fastglm.fitting.estimate import Estimate, Riders, objective_of
from fastglm.fitting.frame import ModelFrame
from fastglm.fitting.starting import Guess, cold_starts, direct, warm_starts
from fastglm.passes.objective import Objective
from fastglm.passes.structure import Links, Obstacles, Squares
from fastglm.passes.sweep import ask
from fastglm.solve.conjugate import Balance, Truncated
from fastglm.solve.newton import Method, Solution, newton
from fastglm.solve.penalties import Penalty
from fastglm.solve.rank import pure_cells
from fastglm.solve.regulariser import NO_PENALTY, Regulariser
from fastglm.solve.working import WorkingSet

# Up to this many coefficients, the whole Hessian is formed.
MOST_NARROW = 1_500
GUARD = 1e-7


class Problem:
    """A study's loss under penalties that differ only in their strength."""

    def __init__(self, frame: ModelFrame, family: Family, penalty: Penalty) -> None:
        self.frame, self.penalty = frame, penalty
        self.objective = objective_of(frame, family)
        self.starts: dict[float, np.ndarray] = {}
        self.narrow = len(self.objective.free) <= MOST_NARROW
        design, k = frame.design, family.predictors
        if frame.pilot and not self.narrow:  # dozens of sweeps follow
            frame.scan.spill()
        columns, others = design.columns, np.zeros(family.auxiliary, int)
        self._terms = np.r_[np.tile(columns.terms, k), others - 1]
        self._strength = penalty.term_weights(design.formula)[self._terms]
        units = (
            self._deviations() if penalty.standardize else np.ones(len(columns.terms))
        )
        self._units = np.r_[np.tile(units, k), others]
        # A penalty on log theta too slight to move it, unless it would be infinite.
        self.guard = NO_PENALTY
        if isinstance(family, NegativeBinomial) and family.auxiliary:
            self.guard = Regulariser(l2=np.r_[np.zeros(len(self._terms) - 1), GUARD])
        if (limit := self._pure_free_cells()).any():
            self.objective = replace(self.objective, limits=(limit,))

    def _pure_free_cells(self) -> np.ndarray:
        """The direction in which the levels that no penalty holds back run off."""
        design, family = self.frame.design, self.objective.family
        free = np.zeros(design.width, bool)
        free[design.columns.indices] = (
            self._strength[: len(design.columns.indices)] == 0
        )
        if not (family.can_separate and free[design.leading :].any()):
            return np.zeros(0)
        counts = self.frame.full.run(ask(Obstacles(family)))
        return pure_cells(design, family, counts) * free

    def _deviations(self) -> np.ndarray:
        """Each column's weighted population standard deviation."""
        frame = self.frame
        gram = frame.full.run(ask(Squares(frame.basis, weights=True)))["squares"]
        squares, sums = gram.diagonal(), gram.border()[:, 0]
        variances = (squares - sums**2 / sums[0]) / sums[0]
        rounding = 1e-14 * squares / sums[0]
        rounding[1 : frame.design.leading] += (1e-13 * frame.basis.centre) ** 2
        # A constant column keeps its own units, so that its coefficient is zero.
        units = np.sqrt(np.where(variances > rounding, variances, 1))
        return units[frame.design.columns.indices]

    def regulariser(self, alpha: float, weight: float) -> Regulariser:
        """The penalty at `alpha`, on the scale of a loss summed over this total weight."""
        penalty, k = (
            replace(self.penalty, alpha=alpha),
            self.objective.family.predictors,
        )
        found = penalty.regulariser(
            self._strength * weight, self._units, self._terms, k
        )
        if self.guard.l2 is None:
            return found
        return replace(found, l2=found.pull(np.ones(len(self._terms))) + self.guard.l2)

    def known_start(self, alpha: float) -> list[np.ndarray]:
        """The optimum at this alpha, if it is already known."""
        return [self.starts[alpha]] if alpha in self.starts else []

    def lasso_bounds(self) -> np.ndarray:
        """Each parameter's multiplier of alpha in a lasso."""
        return self._strength * self._units

    def wide(self, objective: Objective, regulariser: Regulariser) -> Method:
        """The method that does without the whole Hessian."""
        design, tolerance = self.frame.design, self.frame.options.tolerance
        if not regulariser.smooth:
            return WorkingSet(objective, tolerance, regulariser, design=design)
        balance = Balance(
            self._null, objective, regulariser.pull(np.ones(len(objective.free)))
        )
        return Truncated(
            objective,
            tolerance,
            regulariser,
            design=design,
            sample=self.frame.local,
            balance=balance,
        )

    @cached_property
    def _null(self) -> Any:
        """Directions that change no row: a factor against the constant, and one factor
        against another within a connected component, as a region against its cities.
        """
        from scipy import sparse

        frame, design = self.frame, self.frame.design
        factors = [
            product
            for product in design.products
            if product.indicator and all(v.transform != "i" for v, _ in product.piece)
        ]
        spans = [np.r_[p.span] for p in factors]
        spans = [np.zeros(1, int)] * design.constant + spans
        rows = [
            (np.zeros(len(spans[0]) + len(span), int), spans[0], span)
            for span in spans[1:]
        ]
        split = tuple(combinations(factors, 2))
        for sweeper in filter(
            None, (frame.pilot, frame.full)
        ):  # the pilot rules most out
            forests = sweeper.run(ask(Links(split))) if split else {}
            found = {}
            for at, pair in enumerate(split):
                _, parts, sizes = np.unique(forests[str(at)].roots(), False, True, True)
                if np.count_nonzero(sizes > 1) > 1:
                    found[pair] = parts
            split = tuple(found)
        rows += [(found[a, b], np.r_[a.span], np.r_[b.span]) for a, b in split]
        blocks = [
            sparse.csr_array(
                (np.r_[np.ones(len(a)), -np.ones(len(b))], (parts, np.r_[a, b])),
                shape=(parts.max() + 1, design.width),
            )[int(parts.any()) :]
            for parts, a, b in rows
        ]
        return sparse.vstack([sparse.csr_array((0, design.width)), *blocks], "csr")

    def estimate(self, solution: Solution) -> Estimate:
        """The result, which counts the coefficients that are not zero."""
        predictor = self.objective.predictor(solution.b)
        if getattr(predictor.family, "symmetric", False) and self.frame.design.constant:
            plain = predictor.basis.to_plain(predictor.coefficients)
            predictor.coefficients[:, 0] -= plain[:, 0].mean()  # any shift fits as well
        rank = int(np.count_nonzero(predictor.coefficients))
        separated = {
            int(at): float(limit.flat[at]) * np.inf
            for limit in predictor.limits
            for at in np.flatnonzero(limit)
        }
        return Estimate(self.objective, solution, rank, None, (), separated, predictor)


def solve(
    frame: ModelFrame, family: Family, riders: Riders, guess: Guess | None
) -> Estimate:
    """Minimise the loss plus the request's penalty."""
    assert frame.options.penalty is not None
    problem = Problem(frame, family, frame.options.penalty)
    objective = problem.objective
    regulariser = problem.regulariser(problem.penalty.alpha, frame.survey.weight)
    method: Method
    starts: Iterator[np.ndarray]
    if problem.narrow:
        method, starts = direct(
            frame, objective, frame.options.tolerance, regulariser, guess
        )
    else:
        method = problem.wide(objective, regulariser)
        starts = warm_starts(frame, objective, cold_starts(frame, objective), guess)
    job = newton(method, starts, None, riders.remember("fit", objective))
    return problem.estimate(riders.run(family, job)[0])
