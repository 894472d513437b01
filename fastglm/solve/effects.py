"""What absorbed effects cost in degrees of freedom, and when they run off together."""

import math
from itertools import combinations

import numpy as np

from fastglm.design.matrix import Design
from fastglm.families.base import MOVED
from fastglm.passes.objective import Objective, Point
from fastglm.passes.structure import Candidate, Links, Margins
from fastglm.passes.sweep import Job, ask
from fastglm.solve.newton import Step
from fastglm.solve.rank import SeparatedError


def effects_rank(design: Design, present: np.ndarray) -> Job[int]:
    """The levels that are `present`, less the connected components of the first two
    factors, less one for each further factor. A factor that another refines counts nothing.
    """
    effects = design.absorbed
    levels = [int(present[effect.span].sum()) for effect in effects]
    indices = list(combinations(range(len(effects)), 2))
    if not indices:
        return levels[0]
    sums = yield from ask(Links(tuple((effects[a], effects[b]) for a, b in indices)))
    components, coarse = {}, set()
    for at, (a, b) in enumerate(indices):
        roots = sums[str(at)].roots()[: effects[a].size]
        components[a, b] = len(np.unique(roots[present[effects[a].span]]))
        if components[a, b] in (levels[a], levels[b]):
            coarse.add(b if components[a, b] == levels[b] else a)
    kept = [at for at in range(len(effects)) if at not in coarse]
    shared = components[kept[0], kept[1]] + len(kept) - 2 if len(kept) > 1 else 0
    return sum(levels[at] for at in kept) - shared


class Runaway:
    """Watches a wide fit for steps that gain nothing, yet move some rows a long way toward
    a perfect fit and the others hardly at all. `reached` is the last point that it saw.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective, self._size, self.reached = objective, math.inf, np.zeros(0)

    def __call__(
        self, point: Point, step: Step, size: float, drift: float
    ) -> Job[None]:
        self.reached = point.b
        crawling, self._size = 0.3 * self._size < size < 0.05, size
        if crawling and self._objective.family.can_separate:
            predictor = self._objective.predictor(point.b)
            direction = self._objective.predictor(step.delta).coefficients
            sums = yield from ask(
                Margins(predictor, Candidate(direction, 0.1), direction)
            )
            if sums["max noise"] < 0.02 and 0.2 < -sums["max behind"] < math.inf:
                raise SeparatedError(direction * MOVED / 0.1)
