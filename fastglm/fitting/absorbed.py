"""Fits with absorbed fixed effects."""

from dataclasses import replace

import numpy as np

from fastglm.design.matrix import Design
from fastglm.errors import ConvergenceError, DataError
from fastglm.families import Family
from fastglm.families.base import MOVED
from fastglm.fitting.estimate import Estimate, Riders, objective_of
from fastglm.fitting.frame import ModelFrame
from fastglm.fitting.starting import Guess, cold_starts, warm_starts
from fastglm.passes.objective import Objective
from fastglm.passes.structure import Obstacles, Unmoved
from fastglm.passes.sweep import ask
from fastglm.solve.conjugate import Truncated
from fastglm.solve.covariance import absorbed_places, partial_out
from fastglm.solve.effects import Runaway, effects_rank
from fastglm.solve.newton import newton
from fastglm.solve.rank import SeparatedError, pure_cells

PERFECT = "perfectly fitted"


def _drop(frame: ModelFrame, limit: np.ndarray) -> None:
    """Leave out of all later passes the rows that a limit moves."""
    step = Unmoved(frame.design, frame.basis, limit)
    frame.full.store.transform(step)
    if frame.pilot:
        frame.pilot.store.transform(step)
    frame.limits.append(limit)


def _drop_pure(frame: ModelFrame, family: Family) -> np.ndarray:
    """Drop groups with one kind of outcome until none is left; count each column's rows."""
    while True:
        sums = frame.full.run(ask(Obstacles(family)))
        if "obstacles" not in sums:
            raise DataError(
                "Every row is in a group whose outcome never varies, so no slope can be "
                "estimated. Absorb fewer effects."
            )
        if not (limit := pure_cells(frame.design, family, sums)).any():
            return sums["obstacles"][0]
        _drop(frame, limit)


def _aliases(frame: ModelFrame, objective: Objective) -> dict[int, np.ndarray]:
    """The aliased slopes' directions, judged before any row has lost its curvature."""
    at_rest = frame.full.run(objective.outline(np.zeros(len(objective.free))))
    return frame.full.run(partial_out(frame.design, objective, at_rest))[1]


def solve(
    frame: ModelFrame, family: Family, riders: Riders, guess: Guess | None
) -> Estimate:
    """Newton's method on slopes and effects together, then the slopes' information."""
    design, aliased = frame.design, np.zeros(0, int)
    if frame.pilot:  # dozens of sweeps follow
        frame.scan.spill()
    counts, least = _drop_pure(frame, family), 1.0
    while True:
        free = absorbed_places(design, family, counts > 0, aliased)
        objective = objective_of(frame, family, free=free)
        method = Truncated(
            objective,
            frame.options.tolerance,
            design=design,
            sample=frame.local,
            least=least,
        )
        starts = warm_starts(frame, objective, cold_starts(frame, objective), guess)
        watch = Runaway(design, objective)
        job = newton(method, starts, watch, riders.remember("fit", objective))
        try:
            solution, rank = riders.run(family, job, effects_rank(design, counts > 0))
            frame.full.run(watch.afterwards(solution.point))
        except SeparatedError as error:
            # An aliased slope may have any share in the limit, so those must go first.
            if not (null := _aliases(frame, objective)):
                _drop(frame, error.limit)
                counts = _drop_pure(frame, family)
                riders.forget()
        else:
            bread, null = frame.full.run(
                partial_out(design, objective, solution.point, method.least)
            )
            if not null:
                break
            if family.can_separate and not (null := _aliases(frame, objective)):
                raise ConvergenceError(
                    "The fit did not converge: a slope rests on rows that are fitted "
                    "almost perfectly. Leave it out, or absorb fewer effects."
                )
        b = watch.reached
        # The same fit without the aliased slopes, whose share goes to the other columns.
        moved = b - sum(b[at] * direction for at, direction in null.items())
        guess, least = Guess.of(objective, moved), method.least
        aliased = np.r_[aliased, free[list(null)]]

    if lost := frame.survey.rows - int(counts[0]):
        frame.dropped[PERFECT] = lost
        frame.warnings.append(
            f"Dropped {lost:,} rows in groups that are fitted perfectly, with an infinite "
            "effect. They say nothing of the slopes."
        )
    predictor = replace(objective.predictor(solution.b), limits=tuple(frame.limits))
    (coefficients,) = predictor.coefficients
    for effect in design.absorbed:
        # A level without rows has no estimate. The first with rows is the reference.
        present = counts[effect.span] > 0
        first = coefficients[effect.span][present][0]
        coefficients[effect.span] = np.where(
            present, coefficients[effect.span] - first, np.nan
        )
        coefficients[0] += first
    separated = _separated(design, aliased, frame.limits)
    rest = tuple(int(at) for at in aliased if at not in separated)
    return Estimate(
        objective,
        solution,
        rank + len(bread.indices),
        bread,
        rest,
        separated,
        predictor,
    )


def _separated(
    design: Design, aliased: np.ndarray, limits: list[np.ndarray]
) -> dict[int, float]:
    """The slopes that lost their estimates with the rows that a limit moved."""
    found: dict[int, float] = {}
    for product in design.products:
        named = np.intersect1d(design.columns.indices, np.r_[product.span])
        lost = np.intersect1d(named, aliased)
        for (limit,) in limits if len(lost) else ():
            moving = np.abs(limit) > 1e-9 * MOVED
            if (
                product.indicator
                and moving[np.setdiff1d(np.r_[product.span], named)].any()
            ):
                lost = named  # the reference runs off, so every contrast does
                found = dict.fromkeys(named.tolist(), np.nan) | found
            found = {
                int(at): np.sign(limit[at]) * np.inf for at in lost if moving[at]
            } | found
    return found
