"""The pilot's loss, corrected by exact sums so that it stands in for all the rows."""

from dataclasses import dataclass, field, fields, replace

import numpy as np

from fastglm.passes.objective import Objective, Point
from fastglm.passes.sampling import tilted
from fastglm.passes.sweep import Job, Sweeper
from fastglm.solve.cholesky import factorise


@dataclass(frozen=True, eq=False)
class Surrogate(Objective):
    """An objective plus `linear'd + d' quadratic d / 2`, where `d = b - origin`."""

    origin: np.ndarray = field(kw_only=True)
    linear: np.ndarray = field(kw_only=True)
    quadratic: np.ndarray = field(kw_only=True)

    def _correction(self, b: np.ndarray) -> float:
        d = b - self.origin
        return float((self.linear + self.quadratic @ d / 2) @ d)

    def with_hessian(
        self, b: np.ndarray, among: np.ndarray | None = None
    ) -> Job[Point]:
        """The corrected loss, gradient and Hessians."""
        point = yield from super().with_hessian(b)
        observed = point.observed + self.quadratic
        same = point.expected is point.observed
        return replace(
            point,
            loss=point.loss + self._correction(b),
            gradient=point.gradient + self.linear + self.quadratic @ (b - self.origin),
            observed=observed,
            expected=observed if same else point.expected + self.quadratic,
        )

    def along(
        self, b: np.ndarray, step: np.ndarray, shares: np.ndarray
    ) -> Job[np.ndarray]:
        """The corrected loss along a step."""
        losses = yield from super().along(b, step, shares)
        return losses + [self._correction(b + share * step) for share in shares]


def surrogate(
    objective: Objective, pilot: Sweeper, point: Point
) -> tuple[Surrogate, Sweeper]:
    """The exact quadratic at a point, plus the pilot's estimate of all higher terms.

    Also returns the rows to minimise it on. The higher terms are mostly a level's own,
    so with factors the pilot is first calibrated: its rows are weighted to give each
    column its exact share of the curvature.
    """
    own = pilot.run(objective.with_hessian(point.b))
    has_levels = objective.design.leading < objective.width
    has_constant = len(objective.free) and objective.free[0] == 0
    if objective.family.predictors == 1 and has_constant and has_levels:
        tilt = factorise(own.expected).solve(point.expected[0] - own.expected[0])
        pilot = tilted(pilot, objective.predictor(tilt))
        own = pilot.run(objective.with_hessian(point.b))
    corrected = Surrogate(
        **{part.name: getattr(objective, part.name) for part in fields(Objective)},
        origin=point.b,
        linear=point.gradient - own.gradient,
        quadratic=point.observed - own.observed,
    )
    return corrected, pilot
