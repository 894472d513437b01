"""What the pilot proposes: a start, and a Hessian. A bad proposal costs only passes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastglm.design.rows import concatenate
from fastglm.engine import LocalStore
from fastglm.errors import ConvergenceError
from fastglm.fitting.model_frame import ModelFrame
from fastglm.passes.cross_products import CrossProducts, EqualWeights
from fastglm.passes.influence import Influential, Leverage
from fastglm.passes.objective import Objective
from fastglm.passes.sweep import Job, Sweeper, ask, views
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
    """The pilot, joined by the rows that it predicts worst at `b`, each for itself alone.

    Those of them that it already had are taken out first, so its sums stay unbiased.
    """
    design, predictor = objective.design, objective.predictor(b)
    own = objective.free[objective.free < predictor.coefficients.size]
    columns = np.unique(own % design.width)
    products = CrossProducts(design, objective.basis, EqualWeights())
    squares = pilot.run(products.matrix(columns))
    squares[np.diag_indices_from(squares)] *= 1 + _RIDGE
    empty = np.flatnonzero(squares.diagonal() == 0)
    squares[empty, empty] = _RIDGE
    draws = np.zeros((_DRAWS, design.width))
    mean_leverage = max(len(columns), 1) / frame.survey.rows
    draws[:, columns] = factorise(squares).draws(_DRAWS) / math.sqrt(mean_leverage)
    mean_loss = abs(pilot.run(objective.at(b)).loss) / frame.survey.rows
    query = Influential(Leverage(predictor, draws), mean_loss or 1.0, _JOINING_ROWS)
    joining = (yield from ask(query))["rows"]
    parts = [
        view.rows.take(np.flatnonzero(query.scores(view) < joining.threshold))
        for view in views(iter([frame.pilot]), design, frame.family)
    ]
    assert isinstance(pilot.store, LocalStore)
    rows = concatenate([*parts, joining.rows])
    return replace(pilot, store=LocalStore([rows], pilot.store.tasks))
