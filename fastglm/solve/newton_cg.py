"""Newton steps for wide models, by conjugate gradients on Hessian-vector products."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fastglm.passes.cross_products import Curvatures
from fastglm.passes.derivatives import pairs, row_terms, weighted
from fastglm.passes.objective import Point
from fastglm.passes.pairs import PairRequest, sum_graph
from fastglm.passes.sweep import Job, View, together
from fastglm.solve.cholesky import IndefiniteError
from fastglm.solve.conjugate_gradients import Iterate, Operator
from fastglm.solve.normal_equations import (
    NormalEquations,
    Penalised,
    with_cheapest_weights,
)
from fastglm.solve.null_space import NullSpaceProjection
from fastglm.solve.pair_planning import pair_plan
from fastglm.solve.steps import UNKNOWN_ERROR, Step, StepSolver

# Above this drift the fit is far from its optimum, and the levels' steps are damped.
_FAR_DRIFT = 0.5
# The farthest that a level steps on its own, under a link that flattens out.
_LONGEST_STEP = 3.0
# The most that a level's mean falls in one damped step, as a share of itself.
_STEEPEST_FALL = 0.9
# A step is solved to this share of the error allowed or, while later steps will correct
# it, to at most the square root of this share of its own length.
_SOLVING_SHARE, _FORCING = 0.1, 0.03
# A squared step this many times the last shows that observed curvature has vanished.
_WILD = 100
# After a squared step within this factor of the last, the next is likely to be like it.
_ALIKE = 5
# A coefficient that alone promises to gain this many times the loss has no curvature left.
_MOST_GAIN = 1e6
# The expected Hessian's share in a step changes by this factor, and is dropped below that.
_FISHER_FACTOR, _LEAST_FISHER_SHARE = 8, 1e-3


@dataclass(frozen=True, eq=False)
class _Blended(Curvatures):
    """The observed working weights, moved by a `share` of the way to the expected ones."""

    share: float = 0.0

    def of(self, view: View) -> np.ndarray:
        terms = row_terms(self.predictor, view)[1]
        rows = terms.observed()
        if self.share:
            rows = rows + self.share * (terms.expected() - rows)
        return weighted(rows, view.weight)


@dataclass
class NewtonCG(StepSolver):
    """Newton steps that are solved only as exactly as the distance left deserves.

    `projection` removes directions that only a ridge curves.
    """

    projection: NullSpaceProjection | None = None
    _least_eigenvalue: float = field(default=1.0, init=False)
    _last_squared: float = field(default=0.0, init=False)
    _hint: np.ndarray | None = field(default=None, init=False)
    _request: PairRequest | None = field(default=None, init=False)
    _fisher_share: float = field(default=1.0, init=False)
    _far: bool = field(default=True, init=False)

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """The loss, gradient, and the Hessian's diagonal, dense border and graph."""
        if self.projection:
            b = self.projection.of_coefficients(b[None])[0]
        objective = self.objective
        if not objective.design.absorbed:
            return (yield from objective.with_border(b))
        request = self._request or pair_plan(objective.design).first
        hessian = with_cheapest_weights(objective.hessian(b))
        point, graph = yield from together(
            objective.with_border(b), sum_graph(hessian, request)
        )
        point.sums["graph"] = graph
        return point

    def step(self, point: Point) -> Job[Step]:
        """By the observed Hessian where that is a good guide, else partly by the expected.

        Under a log link, rows whose means are far too high have no observed curvature.
        Fisher's steps alone would be slow, so their share falls with each step that works.
        """
        family, share = self.objective.family, 0.0
        if self._far and family.link == "log" != family.canonical_link:
            share = self._fisher_share
        while True:
            try:
                step = yield from self._solved(point, share)
                break
            except IndefiniteError:
                if share == 1:
                    raise
                share = min(share * _FISHER_FACTOR, 1.0) or 1.0
        lower = share / _FISHER_FACTOR
        self._fisher_share = lower if lower >= _LEAST_FISHER_SHARE else 0.0
        return step._replace(relative_error=UNKNOWN_ERROR) if share else step

    def _solved(self, point: Point, fisher_share: float) -> Job[Step]:
        objective, penalty, free = self.objective, self.penalty, self.objective.free
        hessian, last = objective.hessian(point.b), self._last_squared
        is_observed = fisher_share < 1 and len(objective.curvatures) > 1
        if is_observed:
            weights = _Blended(objective.predictor(point.b), "observed", fisher_share)
            hessian = replace(hessian, weights=weights)
        gradient = point.gradient + penalty.times(point.b)
        stranded = self._stranded_steps(point, gradient)
        equations = NormalEquations(
            hessian,
            point.sums,
            objective.spread(stranded == 0) > 0,
            self._penalised() if penalty.penalises(len(free)).any() else None,
        )

        def done(iterate: Iterate) -> np.ndarray:
            squared = float(iterate.energy[0])
            if is_observed and last and squared > _WILD * last + 1:
                raise IndefiniteError
            dispersion = objective.dispersion(point, -squared / 2)
            enough = (_SOLVING_SHARE * self.rule.error) ** 2 * dispersion
            if not objective.family.quadratic:  # the next step corrects about this much
                shrunk = min(squared / last, 1.0) if last else 1.0
                enough += squared * min(_FORCING, shrunk / 4)
            return iterate.error <= enough

        right = objective.spread(-gradient)[None]
        found = yield from equations.solve(
            right, done, self._least_eigenvalue, self._hint
        )
        delta, squared = found.x[0, free], float(found.energy[0])
        self._hint = found.x if 0 < last < _ALIKE * squared else None
        self._last_squared, self._least_eigenvalue = squared, found.least
        if "graph" in point.sums:
            self._request = point.sums["graph"].request
        curved = ((right - found.residual)[0, free] - penalty.times(delta)) @ delta
        error = math.sqrt(found.error[0] / squared) if squared else 0.0
        change = float(point.gradient @ delta + curved / 2)
        if stranded.any():
            gain = -float(gradient @ stranded)
            return Step(delta + stranded, squared + gain, change - gain / 2, 1.0)
        return Step(delta, squared, change, error, least_eigenvalue=found.least)

    def _stranded_steps(self, point: Point, gradient: np.ndarray) -> np.ndarray:
        """Steps for the coefficients that have a gradient but have lost their curvature.

        They go downhill, far enough for the line search to shorten. The rest are zero.
        """
        objective, gram = self.objective, point.sums["expected"]
        k, size = objective.family.predictors, len(objective.free)
        own = [gram.diagonal(pairs(k).index((a, a))) for a in range(k)]
        auxiliary = np.full(objective.family.auxiliary, np.inf)
        diagonal = np.concatenate([*own, auxiliary])[objective.free]
        gain = _MOST_GAIN * (abs(point.loss) + self.negligible(point))
        lost = gradient**2 > gain * (diagonal + self.penalty.diagonal(size))
        return np.divide(-gain, gradient, out=np.zeros(size), where=lost)

    def _penalised(self) -> Penalised:
        objective, penalty, free = self.objective, self.penalty, self.objective.free

        def times(directions: np.ndarray) -> np.ndarray:
            return objective.spread(penalty.times(directions[:, free]))

        def projected(inverse: Operator) -> Operator:
            if not (projection := self.projection):
                return inverse

            def precondition(residuals: np.ndarray) -> np.ndarray:
                right = objective.spread(projection.of_gradients(residuals[:, free]))
                solved = projection.of_coefficients(inverse(right)[:, free])
                return objective.spread(solved)

            return precondition

        diagonal = objective.spread(penalty.diagonal(len(free)))
        return Penalised(diagonal, times, projected)

    def propose(self, point: Point, step: Step, drift: float) -> np.ndarray:
        """The step's end, with each absorbed level's own share damped while it is far.

        Alone, a level would step by its `excess`. Under a log link its responses are
        `1 + excess` times its means, so its optimum is only `log(1 + excess)` away. The
        rest of its step may cancel against another factor's, as a worker's does against
        the firm's, and is left as it is.
        """
        objective, delta = self.objective, step.delta.copy()
        family, free = objective.family, objective.free
        intercepts = [p.span for p in objective.design.absorbed if p.indicator]
        self._far = not drift <= _FAR_DRIFT
        if self._far and intercepts and family.function.ends[0]:
            is_level = objective.spread(np.zeros(len(free))) > 0
            is_level[np.r_[tuple(intercepts)]] = True
            levels = is_level[free]
            curvature = point.sums["expected"].diagonal()[free[levels]]
            excess = -point.gradient[levels] / (curvature + np.finfo(float).tiny ** 0.5)
            own = delta[levels].clip(np.minimum(excess, 0), np.maximum(excess, 0))
            damped = own.clip(-_LONGEST_STEP, _LONGEST_STEP)
            if family.link == "log":
                damped = np.log1p(np.maximum(own, -_STEEPEST_FALL))
            rest = delta[levels] - own
            if excess.max() > 2 * _LONGEST_STEP:  # then the linear terms say little
                rest = np.sign(rest) * np.log1p(np.abs(rest))
            delta[levels] = damped + rest
        for name in ("expected", "graph", "elimination"):  # room for the next point's
            point.sums.pop(name, None)
        return point.b + delta
