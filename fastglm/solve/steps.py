"""What a step solver is, and the rule by which a fit stops.

Two measures of a step have no units:

- Its *decrement* is Newton's: the step's length in standard errors,
  `sqrt(d'Hd / dispersion)`. No coefficient moves by more of its own standard errors.
- Its *drift* is the greatest relative change that it makes in any row's curvature.

The error that a Newton step leaves is at most its decrement times its drift. Standard
errors from the Hessian before the step are off by at most half the drift.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fastglm.passes.objective import Objective, Point
from fastglm.passes.sweep import Job
from fastglm.solve.penalty_function import PenaltyFunction
from fastglm.solve.reml import Smoothing

# The relative error that rounding may leave in a step, in well-conditioned columns.
_SOLVING_ERROR = 1e-8
# The relative error of a step by another Hessian than the observed one. That may be
# far too short, so it can end a fit only once it is mere rounding.
UNKNOWN_ERROR = 1e6


class Step(NamedTuple):
    """A step `delta`, with `squared`, its squared length in the Hessian's norm.

    `change` is what it should add to the loss. `relative_error` is how far it may be from
    Newton's own step, given an inexact Hessian or an inexact solution. A `singular` step
    has left out directions in which the Hessian has no curvature. Conjugate gradients
    also give their estimate of the preconditioned Hessian's `least_eigenvalue`. Where
    REML chooses the penalty, `smoothing` is its choice for this step.
    """

    delta: np.ndarray
    squared: float
    change: float
    relative_error: float = 0.0
    singular: bool = False
    least_eigenvalue: float = 1.0
    smoothing: Smoothing | None = None


class StoppingRule(NamedTuple):
    """The `error` allowed in a coefficient, in standard errors, and the `drift` allowed.

    With an infinite `error`, the search only proposes a point, and needs no proof.
    A fall in the loss below `negligible` times the dispersion is not worth a longer
    step, and ends such a search.
    """

    error: float
    drift: float
    negligible: float = 0.1

    @property
    def proposes(self) -> bool:
        """Whether the search only proposes a point."""
        return self.error == math.inf

    def is_met(self, step: Step, decrement: float, drift: float) -> bool:
        """Whether the point after this step is close enough to the optimum."""
        if self.proposes:
            return drift <= self.drift
        left = decrement * (drift + step.relative_error + _SOLVING_ERROR)
        # An inexact step may fall short in just the rows that drift most.
        margin = 2 if step.relative_error else 1
        return margin * drift <= self.drift and left <= self.error / 2


@dataclass
class StepSolver:
    """A way to find Newton steps for an objective plus a penalty."""

    objective: Objective
    penalty: PenaltyFunction
    rule: StoppingRule

    # Whether `propose` makes use of the drift.
    uses_drift: ClassVar[bool] = True

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """The sums at `b` that the next step needs."""
        raise NotImplementedError

    def step(self, point: Point) -> Job[Step]:
        """The step from a point."""
        raise NotImplementedError

    def propose(self, point: Point, step: Step, drift: float) -> np.ndarray:
        """Where to go next. The drift is a lower bound, or NaN if it is unknown."""
        return point.b + step.delta

    def value(self, point: Point) -> float:
        """The loss plus the penalty; infinite where a mean is invalid."""
        return point.loss + self.penalty.value(point.b) if point.valid else math.inf

    def negligible(self, point: Point) -> float:
        """A fall in the loss that is too small to matter to a search."""
        objective = self.objective
        dispersion = objective.dispersion(point)
        if objective.family.estimates_dispersion:  # one wild row inflates Pearson's
            mean_deviance = 2 * abs(point.loss) / max(objective.residual_df, 1)
            dispersion = min(dispersion, mean_deviance)
        return self.rule.negligible * dispersion
