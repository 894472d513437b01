"""Newton steps under a penalty whose smoothing parameters follow the working model.

This is performance iteration (Gu 1992). A step is taken under the newest parameters, so
it is short only when they and the coefficients have both settled, and the usual stopping
rule covers the two.
"""

from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from fastglm.kernels.bordered import BorderedMatrix
from fastglm.passes.objective import Objective, Point
from fastglm.passes.sweep import Job
from fastglm.solve.bordered import BorderedWorkingModel
from fastglm.solve.newton_cholesky import NewtonCholesky
from fastglm.solve.penalty_function import PenaltyFunction, diagonal_matrix
from fastglm.solve.reml import DenseWorkingModel, Smoothing, WorkingModel
from fastglm.solve.steps import Step


def working_model(objective: Objective, point: Point) -> WorkingModel:
    """The working linear model at the expected weights.

    It takes a theta or a precision as known. An ordinal model's thresholds are fixed
    effects, as its intercept is.
    """
    family, hessian = objective.family, point.expected
    pearson = point.sums["pearson"] if family.estimates_dispersion else 0.0
    known = 0 if family.is_ordinal else family.auxiliary
    first = len(hessian) - known
    if isinstance(hessian, BorderedMatrix):
        bordered = hessian.decoupled(first) if known else hessian
        return BorderedWorkingModel(point.b, point.gradient, bordered, pearson)
    if known:
        hessian = hessian.copy()
        hessian[:first, first:] = hessian[first:, :first] = 0
    return DenseWorkingModel(point.b, point.gradient, hessian, pearson)


def with_smoothing(penalty: PenaltyFunction, diagonal: np.ndarray) -> PenaltyFunction:
    """A penalty whose quadratic part is now the one with this diagonal."""
    return replace(penalty, quadratic=diagonal_matrix(diagonal))


@dataclass
class SmoothingNewton(NewtonCholesky):
    """Chooses the smoothing parameters by REML after each exact Hessian, and then steps."""

    smoothing: Smoothing = field(kw_only=True)

    def step(self, point: Point) -> Job[Step]:
        """The step from a point, with the `smoothing` that it was taken under."""
        self.smoothing.update(working_model(self.objective, point))
        self.penalty = with_smoothing(self.penalty, self.smoothing.diagonal)
        step = yield from super().step(point)
        return step._replace(smoothing=copy(self.smoothing))
