"""The pilot's loss, corrected by exact sums so that it stands in for all the rows."""

from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from fastglm.passes.objective import Objective, Point
from fastglm.passes.sampling import tilted
from fastglm.passes.sweep import Job, Sweeper
from fastglm.solve.cholesky import factorise


@dataclass(frozen=True, eq=False)
class Shifted(Objective):
    """An objective plus `slope'd + d' curvature d / 2`, where `d = b - origin`."""

    origin: np.ndarray = field(kw_only=True)
    slope: np.ndarray = field(kw_only=True)
    curvature: np.ndarray = field(kw_only=True)

    @classmethod
    def of(
        cls,
        base: Objective,
        origin: np.ndarray,
        slope: np.ndarray,
        curvature: np.ndarray,
    ) -> "Shifted":
        """Shift an objective."""
        values = {part.name: getattr(base, part.name) for part in fields(Objective)}
        return cls(**values, origin=origin, slope=slope, curvature=curvature)

    def at(self, b: np.ndarray, hessian: bool = False) -> Job[Point]:
        """The shifted loss and derivatives."""
        point = yield from super().at(b, hessian)
        d = b - self.origin
        bent = self.curvature @ d
        loss, gradient = (self.slope + bent / 2) @ d, self.slope + bent
        point = replace(
            point, loss=point.loss + loss, gradient=point.gradient + gradient
        )
        if not hessian:
            return point
        observed = point.observed + self.curvature
        same = point.expected is point.observed
        expected = observed if same else point.expected + self.curvature
        return replace(point, observed=observed, expected=expected)


class Surrogate(NamedTuple):
    """An objective to minimise on a `pilot`, and the plain pilot's own Hessian."""

    objective: Shifted
    pilot: Sweeper
    hessian: np.ndarray


def surrogate(objective: Objective, pilot: Sweeper, point: Point) -> Surrogate:
    """The exact quadratic at a point, plus the pilot's estimate of all higher terms.

    Those terms are mostly a level's own, so with factors the pilot's rows are first
    weighted to give each column its exact share of the curvature.
    """
    own = plain = pilot.run(objective.at(point.b, True))
    design = pilot.design
    if (
        objective.family.predictors == 1
        and design.constant
        and design.leading < objective.width
    ):
        tilt = factorise(own.expected).solve(point.expected[0] - own.expected[0])
        pilot = tilted(pilot, objective.predictor(tilt))
        own = pilot.run(objective.at(point.b, True))
    slope, curvature = point.gradient - own.gradient, point.observed - own.observed
    return Surrogate(
        Shifted.of(objective, point.b, slope, curvature), pilot, plain.observed
    )
