"""How far to go along a step. One pass gives the loss at a whole grid of lengths."""

import numpy as np

from fastglm.passes.objective import Point
from fastglm.passes.sweep import Job
from fastglm.solve.steps import Step, StepSolver

# Above this drift, the quadratic model is a poor guide to the step's length.
LARGE_DRIFT = 0.3
# A step with a drift below this changes no row by more than rounding.
ROUNDING_DRIFT = 1e-12
# Below this drift or relative rise, the loss's change may be mostly rounding.
_TINY_DRIFT, _TINY_RISE = 1e-6, 1e-7
# The relative rounding in a loss.
_LOSS_ROUNDING = 1e-13
# A step that ends with this share of its slope was too short. On an exponential, a
# Newton step moves the exponent by 1 however far the optimum is, and leaves `1 / e`.
_STILL_STEEP = 0.25
_LONGER = np.array([1, 1.5, 2, 3, 4, 6, 9, 16, 32, 64, 256])
_SHORTER = np.array([0, 1e-8, 1e-6, 1e-4, 1e-3, 0.004, 0.015, 0.06, 0.12, 0.25, 0.5, 1])
_MOST_GRIDS = 6
# A loss that rises this many times its fall, from one share to the next, has hit a wall.
_WALL = 10


def line_search(
    solver: StepSolver, point: Point, step: Step, target: np.ndarray, drift: float
) -> Job[Point | None]:
    """The next point: `target` if it is lower, else the best along the step, else None."""
    trial = yield from solver.evaluate(target)
    if not _is_lower(solver, point, trial, step, drift):
        share = yield from _shorter(solver, point, step.delta)
        if not share:
            return None
        trial = yield from solver.evaluate(point.b + share * step.delta)
        return trial if trial.valid else None
    move = target - point.b
    before, after = (
        (at.gradient + solver.penalty.times(at.b)) @ move for at in (point, trial)
    )
    too_short = after < _STILL_STEEP * before < 0 and solver.penalty.smooth
    if not too_short or drift <= LARGE_DRIFT or solver.penalty.constraints:
        return trial
    values = yield from _values(solver, point, move, _LONGER)
    share = _LONGER[np.argmax(values <= values.min() + solver.negligible(trial))]
    if share == 1:
        return trial
    longer = yield from solver.evaluate(point.b + share * move)
    return longer if longer.valid else trial


def _is_lower(
    solver: StepSolver, point: Point, trial: Point, step: Step, drift: float
) -> bool:
    if not trial.valid:
        return False
    value = solver.value(point)
    rise = solver.value(trial) - value
    if rise <= _LOSS_ROUNDING * abs(value):
        return True
    if drift <= ROUNDING_DRIFT and not step.relative_error:
        return True
    # Near the optimum the loss is all rounding, but its gradients still tell the change.
    by_gradients = (point.gradient + trial.gradient) @ (trial.b - point.b) / 2
    by_gradients += solver.penalty.value(trial.b) - solver.penalty.value(point.b)
    return (
        drift <= _TINY_DRIFT or rise <= _TINY_RISE * abs(value)
    ) and by_gradients <= 0


def _values(
    solver: StepSolver, point: Point, delta: np.ndarray, shares: np.ndarray
) -> Job[np.ndarray]:
    """The loss plus the penalty at each share of `delta`; infinite where it is invalid."""
    losses = yield from solver.objective.along(point.b, delta, shares)
    penalties = [solver.penalty.value(point.b + share * delta) for share in shares]
    return np.where(np.isfinite(losses), losses + penalties, np.inf)


def _shorter(solver: StepSolver, point: Point, delta: np.ndarray) -> Job[float]:
    """The best share of a step that was too long, or 0 if none lowers the loss.

    A row far out may have no curvature until the step is almost upon it. The grid then
    closes in on that wall, so that the next step sees the row.
    """
    shares, start = _SHORTER, solver.value(point)
    for _ in range(_MOST_GRIDS):
        values = yield from _values(solver, point, delta, shares)
        at = int(np.argmin(values[:-1]))
        best, fall = float(shares[at]), start - values[at]
        if not best:
            shares = shares[1] * _SHORTER
        elif _WALL * fall < values[at + 1] - values[at] and fall > solver.negligible(
            point
        ):
            shares = np.linspace(best, shares[at + 1], len(shares))
        else:
            break
    return best
