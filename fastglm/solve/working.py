"""Newton steps for a wide lasso, on the columns that are or want to be active."""

from dataclasses import dataclass, replace

import numpy as np

from fastglm.design.matrix import Design
from fastglm.errors import ConvergenceError
from fastglm.passes.derivatives import Subset
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job
from fastglm.solve.direct import quadratic_step
from fastglm.solve.newton import Method, Step

MOST_ACTIVE = 10_000
# A working set takes in at least this many of the columns that violate their bounds.
_NEWCOMERS = 1_000


@dataclass(kw_only=True)
class WorkingSet(Method):
    """Forms a working set's Hessian alone, and checks the other columns' gradients."""

    design: Design

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """The gradient, which chooses the working set."""
        return self.objective.at(b)

    def _choose(self, point: Point) -> tuple[np.ndarray, bool]:
        """The working set, and whether it holds every parameter that wants to move."""
        b, penalty = point.b, self.penalty
        bound = np.zeros(len(b)) if penalty.l1 is None else penalty.l1
        urge = np.divide(
            np.abs(point.gradient), bound, out=np.full(len(b), np.inf), where=bound > 0
        )
        urge[b != 0] = np.inf
        for members, weights in penalty.groups:
            length = np.linalg.norm(point.gradient[members] / weights)
            urge[members] = np.inf if b[members].any() or length > 1 else 0
        active, wanting = int(np.sum(urge == np.inf)), int(np.sum(urge > 1))
        if active >= MOST_ACTIVE:
            raise ConvergenceError(
                f"More than {MOST_ACTIVE:,} coefficients are not zero. "
                "Raise alpha, or use Ridge, which has no such limit."
            )
        room = min(active + max(active, _NEWCOMERS), MOST_ACTIVE)
        # Columns just inside their bound are the likeliest to cross it in this step.
        count = min(max(wanting, min(int(np.sum(urge > 0.9)), wanting + 200)), room)
        return np.sort(np.argsort(-urge)[:count]), count >= wanting

    def step(self, point: Point) -> Job[Step]:
        """One more pass, for the working set's Hessian."""
        objective, width = self.objective, self.objective.width
        chosen, complete = self._choose(point)
        k = objective.family.predictors
        predictors, columns = np.divmod(objective.free[chosen], width)
        own = predictors < k
        distinct, codes = np.unique(columns[own], return_inverse=True)
        subset = Subset(self.design, distinct)
        indices = predictors * subset.width + columns
        indices[own] += subset.indices[codes] - columns[own]
        found = yield from objective.corner(point.b, subset, indices)
        inner = replace(found, b=point.b[chosen], gradient=point.gradient[chosen])
        precision = (1e-2 * self.tolerance.error) ** 2 * objective.dispersion(point)
        penalty = self.penalty.within(chosen, len(point.b))
        step, _ = quadratic_step(
            penalty, inner, [found.observed, found.expected], precision
        )
        delta = np.zeros(len(point.b))
        delta[chosen] = step.delta
        # The step may wake columns outside the set, so only a tiny one ends the fit.
        return step._replace(delta=delta, doubt=1.0 if complete else 1e300)
