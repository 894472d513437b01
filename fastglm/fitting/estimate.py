"""What every kind of fit returns, and the jobs that ride on its passes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastglm.design.basis import Basis
from fastglm.errors import ConvergenceError
from fastglm.families import Family
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.frame import ModelFrame
from fastglm.fitting.starting import Guess, cold_starts, warm_starts
from fastglm.model.state import Statistics
from fastglm.passes.derivatives import Rounded, Totals
from fastglm.passes.objective import Objective
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, Sums, ask, together
from fastglm.solve.covariance import Bread
from fastglm.solve.direct import Direct
from fastglm.solve.newton import Solution, Tolerance, newton

# The error in the null deviance is below this share of the last step's gain.
NULL = Tolerance(math.inf, 2e-3)


@dataclass(frozen=True, eq=False)
class Estimate:
    """An optimum. `rank` counts the coefficients that use a degree of freedom."""

    objective: Objective
    solution: Solution
    rank: float
    bread: Bread | None = None
    aliased: tuple[int, ...] = ()
    separated: dict[int, float] = field(default_factory=dict)
    coefficients: Predictor | None = None

    @cached_property
    def predictor(self) -> Predictor:
        """The coefficients: those of the solution, unless others were given."""
        return self.coefficients or self.objective.predictor(self.solution.b)


def objective_of(
    frame: ModelFrame,
    family: Family,
    basis: Basis | None = None,
    free: np.ndarray | None = None,
    limits: tuple[np.ndarray, ...] = (),
) -> Objective:
    """The loss over `free`, or else over every named column."""
    design = frame.design
    if free is None:
        free = Objective.indices(family, design.width, design.columns.indices)
    residual = frame.survey.nobs - min(len(free), frame.survey.nobs / 2)
    return Objective(family, basis or frame.basis, design.width, free, residual, limits)


class Riders:
    """The null model and the likelihood's constants, summed in a fit's own passes."""

    def __init__(self, frame: ModelFrame, checkpoint: Checkpoint) -> None:
        self._frame, self._checkpoint = frame, checkpoint
        self._found: dict[Family, tuple[Sums, float]] = {}

    def run(self, family: Family, *jobs: Job[Any]) -> list[Any]:
        """The jobs' results. The riders come along, if they can and have not yet."""
        riding = not family.auxiliary and family not in self._found
        results = self._frame.full.run(together(*jobs, *[self._ride(family)] * riding))
        return results[: len(jobs)]

    def forget(self) -> None:
        """Start again, as the rows have changed."""
        self._found.clear()

    def remember(self, name: str, objective: Objective) -> Callable[[np.ndarray], None]:
        """A function that puts each new point of an objective in the checkpoint."""
        return partial(self._checkpoint.save, name, objective)

    def _ride(self, family: Family) -> Job[None]:
        totals, null = yield from together(ask(Totals(family)), self._null(family))
        self._found[family] = totals, null

    def _null(self, family: Family) -> Job[float]:
        """The deviance of the intercept, if there is one, and the offset."""
        frame = self._frame
        free = np.arange(family.predictors * frame.design.constant)
        objective = Objective(family, Basis(np.zeros(0)), 1, free, frame.survey.nobs)
        if not len(free):
            return 2 * (yield from objective.at(np.zeros(0))).loss
        design = frame.design
        if design.layout.labelled and not (design.formula.offsets or frame.limits):
            weights = design.factors[-1].exposure  # each class is fitted by its share
            return -2 * float(weights @ np.log(weights / weights.sum()))
        method = Direct(objective, NULL, pilot=frame.pilot)
        cold = cold_starts(frame, objective)
        starts = warm_starts(frame, objective, cold, self._checkpoint.guess("null"))
        try:
            solution = yield from newton(
                method, starts, None, self.remember("null", objective), 60
            )
        except ConvergenceError:  # a constant response, whose mean is on the boundary
            y = frame.design.layout.outcome(frame.sample, family).y
            return 0.0 if (y == y[:, :1]).all() else math.nan
        return 2 * solution.loss

    def statistics(self, estimate: Estimate, auxiliary: int) -> Statistics:
        """The measures of a fit that estimated this many global parameters."""
        predictor, solution = estimate.predictor, estimate.solution
        family, loss = predictor.family.fitted(predictor.auxiliary), solution.loss
        pearson = (
            solution.point.sums.get("pearson", math.nan) + 2 * solution.step.change
        )
        if predictor.family.auxiliary:  # its loss was no deviance
            free = np.arange(predictor.coefficients.size)
            given = Objective(
                family, predictor.basis, predictor.width, free, 1, predictor.limits
            )
            loss = self.run(
                family, given.at(np.nan_to_num(predictor.coefficients.ravel()))
            )[0].loss
        self.run(family)
        totals, null = self._found[family]
        nobs, floor = totals["nobs"], 0.0 if family.saturates else -math.inf
        deviance = max(2 * loss, floor)
        responses = family.predictors - getattr(family, "symmetric", False)
        residual = (
            nobs * responses - estimate.rank - auxiliary * family.counts_auxiliary
        )
        pearson = max(pearson, 0) / residual if residual > 0 else math.nan
        loglik = family.loglik(deviance, totals["constants"], nobs)
        if (
            math.isnan(loglik)
            and family.rounded_loglik
            and not self._frame.options.penalty
        ):
            loglik = self._frame.full.run(ask(Rounded(predictor)))["loglik"]
        return Statistics(
            nobs,
            residual,
            estimate.rank + auxiliary + family.estimates_dispersion,
            deviance,
            max(null, floor),
            loglik,
            pearson if family.estimates_dispersion else 1.0,
            pearson,
        )


Solver = Callable[[ModelFrame, Family, Riders, Guess | None], Estimate]
