"""Newton steps from a Hessian matrix, with a pilot to save passes."""

import math
from dataclasses import dataclass

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job, Sweeper
from fastglm.solve.cholesky import factorise
from fastglm.solve.newton import Method, Step, Tolerance, newton
from fastglm.solve.regulariser import IndefiniteError, Regulariser
from fastglm.solve.surrogate import surrogate

# The pilot speaks for all rows' drift if it has this share of the curvature everywhere.
COVERAGE = 0.05
# Below this drift the loss is as good as quadratic, and the surrogate adds nothing.
SURROGATE = Tolerance(math.inf, 3e-3)
# Steps without a fresh Hessian go on while each is below this share of the last.
CONTRACTION = 0.5


def quadratic_step(
    penalty: Regulariser, point: Point, hessians: list[np.ndarray], precision: float
) -> tuple[Step, np.ndarray]:
    """The step by the first of the `hessians` that has a minimum, and that Hessian."""
    for at, hessian in enumerate(hessians):
        try:
            delta, stuck = penalty.minimise(point.b, point.gradient, hessian, precision)
        except IndefiniteError:
            continue
        curved = max(float(delta @ hessian @ delta), 0.0)
        squared = curved + float(penalty.pull(delta) @ delta)
        change = float(point.gradient @ delta) + curved / 2
        inexact = at > 0 or (stuck and not penalty.smooth)
        return Step(delta, squared, change, float(inexact), stuck), hessian
    raise ConvergenceError(
        "The fit did not converge: the loss has lost its curvature. Rescale the response "
        "or the offset, or use another link."
    )


@dataclass
class Direct(Method):
    """Steps from the exact Hessian or, while that is `lazy`, from an older `metric`.

    Each lazy step corrects the metric by the change that it saw in the gradient (BFGS).
    With `exact_end`, the last point has its exact Hessian, for the standard errors.
    """

    pilot: Sweeper | None = None
    metric: np.ndarray | None = None
    lazy: bool = False
    exact_end: bool = True
    exact_next: bool = True
    # What the metric's first step should leave of the distance.
    contraction: float = 0.2
    # Whether the start is far from the optimum.
    cold: bool = False

    def __post_init__(self) -> None:
        # The pilot's own Hessian near the optimum, and the last exact one.
        self._pilots = self.metric if self.pilot else None
        self._exact = np.zeros((0, 0))
        # The last point with its step's squared length, and the steps' lengths and drift.
        self._last: tuple[Point, float] | None = None
        self._delta: np.ndarray | None = None
        self._length, self._longest, self._drift = math.inf, 0.0, 0.0

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """With the Hessian, if the next step wants it."""
        return self.objective.at(b, self.exact_next)

    def final(self, point: Point) -> bool:
        """Standard errors need the exact Hessian."""
        return point.exact or not self.exact_end

    def step(self, point: Point) -> Job[Step]:
        """By the observed Hessian where that is positive, else by the expected one."""
        yield from ()
        error = min(self.tolerance.error, 1.0)
        precision = (1e-2 * error) ** 2 * self.objective.dispersion(point)
        if point.exact:
            hessians = [point.observed, point.expected]
            step, hessian = quadratic_step(self.penalty, point, hessians, precision)
            if hessian is not point.expected and self._overshoots(point, step):
                step, hessian = quadratic_step(
                    self.penalty, point, hessians[1:], precision
                )
                step = step._replace(doubt=1.0)
            self._exact, self._last = hessian, (point, step.squared)
            return step
        assert self.metric is not None
        if self._last:
            self._update(self._last[0], point)
        hessians = [self.metric, np.diag(np.abs(self.metric.diagonal()))]
        step, _ = quadratic_step(self.penalty, point, hessians, precision)
        if self._last:
            self.contraction = math.sqrt(step.squared / max(self._last[1], 1e-300))
        self._last = point, step.squared
        return step._replace(
            doubt=max(step.doubt, min(3 * self.contraction + 0.1, 1.0))
        )

    def _overshoots(self, point: Point, step: Step) -> bool:
        """Whether a long step goes where means far too high have no observed curvature."""
        long = step.squared > self.objective.dispersion(point)
        return long and step.delta @ point.expected @ step.delta > 10 * step.squared

    def _update(self, before: Point, after: Point) -> None:
        assert self.metric is not None
        moved, seen = after.b - before.b, after.gradient - before.gradient
        foreseen = self.metric @ moved
        if 0.1 * (foreseen @ moved) < seen @ moved < 10 * (foreseen @ moved):
            gained = np.outer(seen, seen / (seen @ moved))
            self.metric = (
                self.metric + gained - np.outer(foreseen, foreseen / (foreseen @ moved))
            )

    def drift(self, point: Point, step: Step, size: float) -> Job[float]:
        """On the pilot, which holds the extreme rows, if it covers every direction."""
        exact, unsure = point.exact, size * step.doubt > self.tolerance.error / 2
        if unsure and not (exact or self.exact_end):
            return math.nan
        if self.pilot is None:
            self._drift = self._expected_drift(step, size, exact)
            if self._drift <= self.tolerance.drift:
                self._drift = yield from self.objective.drift(point.b, step.delta)
            return self._drift
        drift = self.pilot.run(self.objective.drift(point.b, step.delta))
        if exact and drift and self.ends(step, size, drift) and not self._covered():
            return (yield from self.objective.drift(point.b, step.delta))
        return drift

    def _expected_drift(self, step: Step, size: float, exact: bool) -> float:
        """A guess from how the steps shrink, since measuring takes a pass.

        It is 0 where the drift must be measured, as when the fit crawls.
        """
        length = math.sqrt(step.squared)
        shrunk, self._length = length / self._length, length or math.inf
        self._longest = max(self._longest, length)
        small = size < 1 or length <= 1e-6 * self._longest
        if self.objective.family.quadratic or (small and shrunk > 0.25):
            return 0.0
        if not shrunk:
            return float(self.cold and size >= 1)
        return shrunk * (3 * shrunk if exact else self._drift)

    def _covered(self) -> bool:
        if self._pilots is None:
            return self.objective.width == 1
        ridge = np.diag(self.penalty.pull(np.ones(len(self._exact))))
        return not factorise(self._pilots - COVERAGE * self._exact + ridge).indefinite

    def propose(
        self, point: Point, step: Step, size: float, drift: float
    ) -> np.ndarray:
        """The surrogate's optimum after an exact Hessian, and else the step's end."""
        target = point.b + step.delta
        if point.exact:
            self.metric, self.contraction = self._exact, min(drift, 1.0) / 2
            if self.pilot and drift > SURROGATE.drift and not step.doubt:
                target = self._refined(self.pilot, point, step)
                self.contraction /= 4
            elif not self.pilot and not step.doubt and self.penalty.smooth:
                target = target + self._lead(step)
        elif self.pilot and drift > 0.5 and self.contraction < CONTRACTION:
            fresh = self.pilot.run(self.objective.at(target, True))
            if fresh.valid:  # a long step has outdated the pilot's Hessian
                self.metric = self._pilots = fresh.observed
        # A gradient too many costs less than a Hessian too early, hence the margin.
        left = self.contraction * (2.5 if self.pilot else 1)
        ending = self.ends(step._replace(doubt=0), size * left, drift * left)
        slow = not self.contraction < CONTRACTION
        self.exact_next = not self.lazy or slow or (ending and self.exact_end)
        return target

    def _lead(self, step: Step) -> np.ndarray:
        """A forecast of the next step, which is quadratic in this one as this one is in
        the last. So a step that is `r` times the last is followed by `r ** 2` times itself.
        """
        before, self._delta = self._delta, step.delta
        if before is None:
            return 0 * step.delta
        pulled = self._exact @ before
        ratio = (pulled @ step.delta) / (pulled @ before + 1e-300)
        return step.delta * ratio**2 * (abs(ratio) < 0.3)

    def _refined(self, pilot: Sweeper, point: Point, step: Step) -> np.ndarray:
        """The surrogate's optimum, unless it misbehaves."""
        shifted, pilot, self._pilots = surrogate(self.objective, pilot, point)
        method = Direct(shifted, SURROGATE, self.penalty)
        starts = (point.b + share * step.delta for share in (1, 0))
        try:
            best = pilot.run(newton(method, starts, steps=6)).b
        except ConvergenceError:
            return point.b + step.delta
        delta = best - point.b
        sane = delta @ point.observed @ delta <= 25 * step.squared
        return best if sane else point.b + step.delta
