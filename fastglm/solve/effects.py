"""What absorbed effects cost in degrees of freedom, and when they run off together."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np

from fastglm.design.matrix import Design
from fastglm.passes.objective import Objective, Point
from fastglm.passes.structure import Candidate, Links, Margins, Staying
from fastglm.passes.sweep import Job, ask
from fastglm.solve.conjugate import Preconditioner, conjugate_gradients
from fastglm.solve.newton import Step
from fastglm.solve.rank import RECEDING, SeparatedError

# A row with this share of the mean loss may have run off.
DEEP = 1e-3
_ROUNDS = 4


def effects_rank(design: Design, present: np.ndarray) -> Job[int]:
    """The levels that are `present`, less the connected components of the first two
    factors, less one for each further factor. A factor that another refines counts nothing.
    """
    effects = design.absorbed
    levels = [int(present[effect.span].sum()) for effect in effects]
    pairs = list(combinations(range(len(effects)), 2))
    if not pairs:
        return levels[0]
    sums = yield from ask(Links(tuple((effects[a], effects[b]) for a, b in pairs)))
    components, coarse = {}, set()
    for at, (a, b) in enumerate(pairs):
        roots = sums[str(at)].roots()[: effects[a].size]
        components[a, b] = len(np.unique(roots[present[effects[a].span]]))
        if components[a, b] in (levels[a], levels[b]):
            coarse.add(b if components[a, b] == levels[b] else a)
    kept = [at for at in range(len(effects)) if at not in coarse]
    shared = components[kept[0], kept[1]] + len(kept) - 2 if len(kept) > 1 else 0
    return sum(levels[at] for at in kept) - shared


class Runaway:
    """`Lookout` for a fit without a Hessian. `reached` is the last point that it saw."""

    def __init__(self, design: Design, objective: Objective) -> None:
        self._design, self._objective = design, objective
        self._size = self._tried = math.inf
        self.reached = np.zeros(0)

    def __call__(
        self, point: Point, step: Step, size: float, drift: float
    ) -> Job[None]:
        self.reached, before, self._size = point.b, self._size, size
        # A try costs as much as several steps, so a failure makes the next one wait.
        due = drift > 0.3 and 0.3 * before < size < min(1, self._tried / 2)
        if due and self._objective.family.can_separate:
            self._tried, predictor = size, self._objective.predictor
            candidate = Candidate(predictor(step.delta).coefficients, RECEDING)
            rows = Staying(predictor(point.b), (candidate,))
            yield from self._certify(rows, step.delta)

    def afterwards(self, point: Point) -> Job[None]:
        """Look at the rows that have run off too far for a step to notice them."""
        objective, self.reached = self._objective, point.b
        if objective.family.can_separate:
            depth = DEEP * min(point.loss / objective.residual_df, 1)
            rows = Staying(objective.predictor(point.b), depth=depth)
            if (yield from ask(rows))["leaving"]:
                yield from self._certify(rows, point.b)

    def _certify(self, rows: Staying, delta: np.ndarray) -> Job[None]:
        """Rows that the projected direction does not take along stay in the next round."""
        for _ in range(_ROUNDS):
            delta = yield from self._projected(rows, delta)
            direction = self._objective.predictor(delta).coefficients
            candidate = Candidate(direction, RECEDING / 10)
            sums = yield from ask(Margins(rows.predictor, candidate, direction))
            least = -sums["max behind"]
            if least == math.inf:
                return
            if 1e4 * sums["max noise"] < least:
                raise SeparatedError(direction / least)
            rows = replace(rows, candidates=(*rows.candidates, candidate))

    def _projected(self, rows: Staying, delta: np.ndarray) -> Job[np.ndarray]:
        """The part of `delta` that changes none of the rows which stay."""
        staying = replace(self._objective, fold=rows)
        at_rest = np.zeros(len(delta))
        own = 1.0 * (staying.free < staying.width)  # not the global parameters

        def times(directions: np.ndarray) -> Job[np.ndarray]:
            return own * (yield from staying.times(at_rest, directions, "expected"))

        point = yield from staying.outline(at_rest)
        row = point.sums["expected"].diagonal()[0] / staying.residual_df
        found = yield from conjugate_gradients(
            times,
            Preconditioner(self._design, staying, point, at_rest, own),
            (yield from times(own * delta[None])),
            lambda progress: progress.error <= 1e-15 * row,
        )
        return delta - found.x[0]
