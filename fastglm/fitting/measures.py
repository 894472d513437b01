"""The measures of a fit: its deviances, likelihood and dispersion."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.constraints import monotone_variables
from fastglm.errors import ConvergenceError
from fastglm.families import Family
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.driver import solve
from fastglm.fitting.model_frame import ModelFrame
from fastglm.fitting.problem import Problem
from fastglm.fitting.result import FitResult
from fastglm.fitting.starting import Start, cold_starts
from fastglm.model.state import Statistics
from fastglm.passes.derivatives import Derivatives
from fastglm.passes.likelihood import LikelihoodConstants, RoundedLoglik
from fastglm.passes.objective import Objective
from fastglm.passes.sweep import Job, RowMask, Sums, ask, masked, together
from fastglm.solve.cholesky import factorise
from fastglm.solve.newton import newton
from fastglm.solve.newton_cholesky import NewtonCholesky
from fastglm.solve.penalty_function import NO_PENALTY
from fastglm.solve.steps import StoppingRule

# Only the null model's deviance is wanted. Its error is below this drift's share of the
# last step's gain.
_NULL_RULE = StoppingRule(10.0, 2e-3)
_NULL_STEPS = 60
# A hundredth of a standard error adds 1e-4 of one row's share to the deviance.
_WITHIN_RULE = StoppingRule(1e-2, 2e-3)


class Baseline(NamedTuple):
    """What a fit is measured against: the likelihood's constants, and the null deviance."""

    constants: Sums
    null_deviance: float


def baseline(
    frame: ModelFrame, family: Family, mask: RowMask | None, checkpoint: Checkpoint
) -> Job[Baseline]:
    """The baseline of a family whose deviance holds no estimate, on the rows in use."""
    null = _null_deviance(Problem(frame, family, _NULL_RULE, mask=mask), checkpoint)
    found = yield from masked(together(ask(LikelihoodConstants(family)), null), mask)
    return Baseline(*found)


def _null_deviance(problem: Problem, checkpoint: Checkpoint) -> Job[float]:
    """The deviance of the intercept or the thresholds, if there are any, and the offset."""
    design, family, frame = problem.design, problem.family, problem.frame
    free = np.arange(family.predictors + family.auxiliary if design.constant else 0)
    objective = Objective(
        design, family, Basis(np.zeros(0)), 1, free, frame.survey.nobs
    )
    if not len(free):
        return 2 * (yield from objective.at(np.zeros(0))).loss
    if design.layout.labelled and not (design.formula.offsets or problem.mask):
        weights = design.factors[-1].exposure  # each class is fitted by its share
        return -2 * float(weights @ np.log(weights / weights.sum()))
    pilot = replace(problem, mask=None).pilot
    starts = frame.sample.run(cold_starts(objective))
    if earlier := checkpoint.start("null"):
        starts.insert(0, earlier.parameters(objective, starts[0]))

    def remember(b: np.ndarray) -> None:
        checkpoint.save("null", Start.at(objective.predictor(b)))

    solver = NewtonCholesky(objective, NO_PENALTY, _NULL_RULE, pilot)
    try:
        job = newton(solver, starts, pilot, on_move=remember, steps=_NULL_STEPS)
        return 2 * (yield from job).loss
    except ConvergenceError:  # a constant response, whose mean is on the boundary
        y = design.layout.outcome(frame.pilot, family).y
        return 0.0 if (y == y[:, :1]).all() else math.nan


def statistics(
    frame: ModelFrame,
    result: FitResult,
    against: Baseline | None,
    checkpoint: Checkpoint,
) -> Job[Statistics]:
    """The measures of a fit, given the baseline of its fitted family if that is known."""
    predictor, estimated = result.predictor, frame.family.auxiliary
    family, loss = predictor.family, result.loss
    predictor = replace(predictor, coefficients=np.nan_to_num(predictor.coefficients))
    if family.estimates_deviance:  # its loss was no deviance
        family = family.fitted(predictor.auxiliary)
        predictor = replace(predictor, family=family, auxiliary=np.zeros(0))
        sums, against = yield from together(
            masked(ask(Derivatives(predictor)), result.mask),
            baseline(frame, family, result.mask, checkpoint),
        )
        loss = sums["loss"]
    if against is None:
        against = yield from baseline(frame, family, result.mask, checkpoint)
    nobs, least = against.constants["nobs"], 0.0 if family.saturates else -math.inf
    deviance = max(2 * loss, least)
    responses = family.predictors - family.symmetric
    residual = nobs * responses - result.rank - estimated * family.counts_auxiliary
    pearson = max(result.pearson, 0) / residual if residual > 0 else math.nan
    loglik = family.loglik(deviance, against.constants["constants"], nobs)
    if math.isnan(loglik) and family.rounded_loglik and not frame.design.every_level:
        loglik = (yield from masked(ask(RoundedLoglik(predictor)), result.mask))[
            "loglik"
        ]
    scales = family.estimates_dispersion + frame.family.estimates_power
    return Statistics(
        nobs,
        residual,
        result.rank + estimated + scales,
        deviance,
        max(against.null_deviance, least),
        loglik,
        pearson if family.estimates_dispersion else 1.0,
        pearson,
        within_deviance=(yield from _within_deviance(frame, result, deviance)),
    )


def _within_deviance(
    frame: ModelFrame, result: FitResult, deviance: float
) -> Job[float]:
    """The deviance of the absorbed effects alone, in least squares.

    It exceeds the model's by `b'X'WXb`, unless a constraint holds the slopes `b` back.
    """
    design, bread, predictor = frame.design, result.bread, result.predictor
    if not (design.absorbed and predictor.family.quadratic):
        return math.nan
    if not design.columns.names:
        return deviance
    given = result.constraints
    if (
        bread is None
        or given.fixed
        or given.bounds
        or monotone_variables(design.formula)
    ):
        named = tuple(design.columns.indices.tolist())
        alone = Problem(frame, frame.family, _WITHIN_RULE, excluded=named)
        return 2 * (yield from solve(alone)).loss
    slopes = predictor.coefficients[0, bread.indices]
    return deviance + float(slopes @ factorise(bread.inverse).solve(slopes))
