"""Newton steps under inequalities, for a model with absorbed effects."""

import math
from dataclasses import dataclass

import numpy as np

from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job
from fastglm.solve.cholesky import factorise
from fastglm.solve.inequalities import Inequalities
from fastglm.solve.information import information
from fastglm.solve.newton_cg import NewtonCG
from fastglm.solve.steps import Step


@dataclass
class ConstrainedCG(NewtonCG):
    """Eliminates all the parameters but the constrained ones, whose problem is then small.

    A step has two parts, which are orthogonal under the Hessian. The first leaves the
    constrained parameters alone. The second moves them, and the others to make up for it.
    """

    def step(self, point: Point) -> Job[Step]:
        """The step from a point."""
        objective, constraints = self.objective, self.penalty.constraints
        assert constraints is not None
        free, own = objective.free, constraints.indices
        found = yield from information(
            objective.hessian(point.b), free[own], np.delete(free, own), point.sums
        )
        assert found.projection is not None
        mixes = found.projection[:, free]
        reduced, rest = mixes @ point.gradient, point.gradient.copy()
        rest[own] -= reduced
        first = yield from super().step(Point(point.b, point.loss, rest, point.sums))
        small = Inequalities(np.arange(len(own)), constraints.matrix, constraints.lower)
        factor = factorise(found.matrix)
        move = small.step(point.b[own], reduced, factor)
        curved = max(float(move @ found.matrix @ move), 0.0)
        # The elimination used the expected Hessian, and is as inexact as its `noise` says.
        error = math.sqrt(factor.pivot_errors(found.noise)[factor.kept].max(initial=0))
        return first._replace(
            delta=first.delta + (move - first.delta[own]) @ mixes,
            squared=first.squared + curved,
            change=first.change + float(reduced @ move) + curved / 2,
            relative_error=max(
                first.relative_error, error, float(len(objective.curvatures) > 1)
            ),
            singular=first.singular or not factor.kept.all(),
        )
