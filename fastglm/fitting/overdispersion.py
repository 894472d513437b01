"""The negative binomial's theta, whose estimate may be infinite."""

import math
from dataclasses import replace

import numpy as np

from fastglm.families import NegativeBinomial
from fastglm.fitting.estimate import Estimate, Riders, Solver, objective_of
from fastglm.fitting.frame import ModelFrame
from fastglm.fitting.penalised import MOST_NARROW
from fastglm.fitting.starting import Guess, fit_pilot
from fastglm.passes.derivatives import Overdispersion
from fastglm.passes.sweep import ask

# The pilot's score for overdispersion, in standard errors, that leaves no doubt.
CLEAR = 8


def solve(
    solver: Solver, frame: ModelFrame, riders: Riders, guess: Guess | None
) -> Estimate:
    """Estimate theta jointly, unless the Poisson fit shows that it is infinite."""
    family = frame.family
    assert isinstance(family, NegativeBinomial)
    limit = replace(family, theta=math.inf)
    if frame.pilot and frame.design.width <= MOST_NARROW and not frame.design.absorbed:
        objective = objective_of(frame, limit)
        if fitted := fit_pilot(frame, objective):
            sums = frame.pilot.run(ask(Overdispersion(objective.predictor(fitted.b))))
            if sums["excess"] > CLEAR * math.sqrt(sums["noise"]):
                return solver(frame, family, riders, guess)
    poisson = solver(frame, limit, riders, guess)
    predictor = poisson.predictor
    plain = np.nan_to_num(predictor.basis.to_plain(predictor.coefficients))
    sums = frame.full.run(ask(Overdispersion(predictor)))
    if sums["excess"] <= 1e-7 * math.sqrt(sums["noise"]):
        frame.warnings.append(
            "The counts are not overdispersed, so theta is infinite, and this is the "
            "Poisson fit."
        )
        return poisson
    theta = np.log([sums["squares"] / sums["excess"]])
    return solver(frame, family, riders, Guess(plain, theta, True))
