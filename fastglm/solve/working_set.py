"""Newton steps for a wide lasso, on the columns that are active or about to be."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job
from fastglm.solve.newton_cholesky import exact_step
from fastglm.solve.steps import Step, StepSolver

MOST_ACTIVE = 10_000
# A working set takes in at least this many of the columns that violate their bounds.
_NEWCOMERS = 1_000
# Gradients above this share of their bound are the likeliest to cross it in this step,
# so up to this many of them join too.
_NEAR_BOUND, _MOST_NEAR = 0.9, 200


@dataclass
class WorkingSet(StepSolver):
    """Forms a working set's Hessian alone, and checks the other columns' gradients."""

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """The loss, and the gradient, which chooses the working set."""
        return self.objective.at(b)

    def _choose(self, point: Point) -> tuple[np.ndarray, bool]:
        """The working set, and whether it holds every parameter that should move."""
        b, penalty = point.b, self.penalty
        bound = np.zeros(len(b)) if penalty.l1 is None else penalty.l1
        gradient = point.gradient + penalty.times(b)
        # A parameter at zero stays there while this ratio is at most 1.
        ratio = np.divide(
            np.abs(gradient), bound, out=np.full(len(b), np.inf), where=bound > 0
        )
        ratio[b != 0] = np.inf
        for members, weights in penalty.groups:
            length = np.linalg.norm(gradient[members] / weights)
            ratio[members] = np.inf if b[members].any() or length > 1 else 0
        active, violating = int(np.sum(ratio == np.inf)), int(np.sum(ratio > 1))
        if active >= MOST_ACTIVE:
            raise ConvergenceError(
                f"More than {MOST_ACTIVE:,} coefficients are not zero. "
                "Raise alpha, or use Ridge, which has no such limit."
            )
        room = min(active + max(active, _NEWCOMERS), MOST_ACTIVE)
        wanted = min(int(np.sum(ratio > _NEAR_BOUND)), violating + _MOST_NEAR)
        count = min(wanted, room)
        return np.sort(np.argsort(-ratio)[:count]), count >= violating

    def step(self, point: Point) -> Job[Step]:
        """The step within the working set, whose Hessian takes one more pass."""
        chosen, complete = self._choose(point)
        found = yield from self.objective.with_hessian(point.b, chosen)
        point.sums["bounds"] = found.sums.get("bounds")
        inner = replace(found, b=point.b[chosen], gradient=point.gradient[chosen])
        penalty = self.penalty.restricted(chosen, len(point.b))
        step = exact_step(replace(self, penalty=penalty), inner)
        delta = np.zeros(len(point.b))
        delta[chosen] = step.delta
        # The step may wake columns outside the set, so only a tiny one ends the fit.
        return step._replace(delta=delta, relative_error=1.0 if complete else math.inf)
