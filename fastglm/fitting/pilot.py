"""What the pilot proposes: a start, and a Hessian. A bad proposal costs only passes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastglm.design.rows import Rows, concatenate
from fastglm.engine import LocalStore
from fastglm.errors import ConvergenceError
from fastglm.fitting.model_frame import ModelFrame
from fastglm.fitting.starting import response_moments
from fastglm.passes import sampling
from fastglm.passes.cross_products import CrossProducts, EqualWeights
from fastglm.passes.influence import Influential, Leverage, PrioritySample
from fastglm.passes.objective import Objective
from fastglm.passes.sweep import Job, Sweeper, View, ask, together, views
from fastglm.solve.cholesky import factorise
from fastglm.solve.newton import Solution, newton
from fastglm.solve.newton_cholesky import NewtonCholesky
from fastglm.solve.penalty_function import PenaltyFunction
from fastglm.solve.steps import StoppingRule

# The pilot's optimum is far from the true one, so it need not be found exactly.
ROUGH_DRIFT = 0.3
# Its fit also ends once a step gains less than this share of its own sampling noise.
# That keeps it finite where only the pilot is separated.
_NEGLIGIBLE_NOISE = 0.05
_MOST_STEPS = 40
# The rows that join a pilot which has misled a fit, and the draws that estimate leverage.
_JOINING_ROWS, _DRAWS = 2_000, 8
# Added to the pilot's `X'X` as a share of its diagonal, so that a direction which the
# pilot lacks gives a large leverage, and not none.
_RIDGE = 1e-9
# The most dense values in a pilot that is drawn here.
_MOST_VALUES = 2**23


def _rows_per_pilot_row(frame: ModelFrame) -> float:
    """How many of all the rows one row of the pilot stands for."""
    return frame.survey.rows / frame.pilot.counts().sum()


def sampling_noise(frame: ModelFrame, objective: Objective, fitted: Solution) -> float:
    """A generous value for the squared distance, in the Hessian's norm, from the pilot's
    optimum to the true one. Its mean is a chi-square's, times the rows per pilot row.
    """
    dispersion = objective.dispersion(fitted.point)
    return (len(fitted.b) + 10) * _rows_per_pilot_row(frame) * dispersion


def fit_pilot(
    frame: ModelFrame,
    pilot: Sweeper,
    objective: Objective,
    penalty: PenaltyFunction,
    starts: Sequence[np.ndarray],
) -> Solution | None:
    """The pilot's optimum, roughly, unless it has none."""
    noise = _NEGLIGIBLE_NOISE * _rows_per_pilot_row(frame)
    rule = StoppingRule(math.inf, ROUGH_DRIFT, noise)
    job = newton(
        NewtonCholesky(objective, penalty, rule), starts, pilot, steps=_MOST_STEPS
    )
    try:
        return pilot.run(job)
    except ConvergenceError:
        return None


def with_influential_rows(
    frame: ModelFrame, pilot: Sweeper, objective: Objective, b: np.ndarray
) -> Job[Sweeper]:
    """The pilot, joined by the rows that matter most at `b`, each for itself alone.

    Those of them that it already had are taken out first, so its sums stay unbiased.
    """
    design = objective.design
    leverage = pilot.run(_leverage(frame, objective, b))
    point = pilot.run(objective.with_border(b))
    totals = abs(point.loss), point.sums["expected"].diagonal()[0]
    mean_loss, mean_curvature = (total / frame.survey.rows or 1.0 for total in totals)
    query = Influential(leverage, mean_loss, mean_curvature, _JOINING_ROWS)
    joining = (yield from ask(query))["rows"]
    assert isinstance(pilot.store, LocalStore)
    parts = [
        view.rows.take(np.flatnonzero(query.scores(view) < joining.threshold))
        for view in views(iter(pilot.store.items), design, frame.family)
    ]
    return _sweeping(pilot, concatenate([*parts, joining.rows]))


def order_free_pilot(
    frame: ModelFrame, pilot: Sweeper, objective: Objective
) -> Job[Sweeper]:
    """Another pilot, which is the same in any order of the rows. It takes two passes."""
    design, rows = objective.design, frame.survey.rows
    leverage, (mean, variance) = yield from together(
        _leverage(frame, objective, np.zeros(len(objective.free))), response_moments()
    )
    most = min(
        int(sampling.SHARE * rows), sampling.MOST_ROWS, _MOST_VALUES // design.leading
    )
    variance = np.where(variance > 0, variance, 1)
    query = PrioritySample(leverage, mean, variance, max(most, sampling.LEAST_ROWS))
    drawn = (yield from ask(query))["rows"]
    importance = query.importance(View(drawn.rows, design, frame.family))
    # A row's chance was its importance over the least priority that got in.
    threshold = drawn.threshold if len(drawn.rows) == query.most else 0.0
    weights = np.maximum(threshold / importance, 1)
    return _sweeping(pilot, replace(drawn.rows, sampling_weight=weights))


def _leverage(frame: ModelFrame, objective: Objective, b: np.ndarray) -> Job[Leverage]:
    """Estimates each row's leverage in the design, as a multiple of the mean leverage."""
    design, predictor = objective.design, objective.predictor(b)
    own = objective.free[objective.free < predictor.coefficients.size]
    columns = np.unique(own % design.width)
    products = CrossProducts(design, objective.basis, EqualWeights())
    squares = yield from products.matrix(columns)
    squares[np.diag_indices_from(squares)] *= 1 + _RIDGE
    empty = np.flatnonzero(squares.diagonal() == 0)
    squares[empty, empty] = _RIDGE
    draws = np.zeros((_DRAWS, design.width))
    mean_leverage = max(len(columns), 1) / frame.survey.rows
    draws[:, columns] = factorise(squares).draws(_DRAWS) / math.sqrt(mean_leverage)
    return Leverage(predictor, draws)


def _sweeping(pilot: Sweeper, rows: Rows) -> Sweeper:
    assert isinstance(pilot.store, LocalStore)
    return replace(pilot, store=LocalStore([rows], pilot.store.tasks))
