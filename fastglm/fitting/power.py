"""The Tweedie power, by maximum likelihood.

At a given power the coefficients do not depend on the dispersion, and they are orthogonal
to both. So the search alternates between the best power at fixed means and a refit at that
power, and needs only a few rounds. It works on `z = logit(power - 1)`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastglm.errors import ConvergenceError, DataError
from fastglm.families import Tweedie
from fastglm.families.compound_poisson import LEAST_POWER, RateGrid
from fastglm.fitting.problem import Problem
from fastglm.fitting.result import FitResult
from fastglm.fitting.starting import Start
from fastglm.passes.derivatives import total
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, Sums, View, ask, masked

# The power stays from 1.01 to 1.99, as in mgcv.
_BOUND = math.log((2 - LEAST_POWER) / (LEAST_POWER - 1))
# The step of the five-point differences. Truncation and rounding then both err by 1e-9.
_DIFFERENCE = 0.01
_STENCIL = _DIFFERENCE * np.arange(-2, 3)
_FIRST = np.array([1, -8, 0, 8, -1]) / (12 * _DIFFERENCE)
_SECOND = np.array([-1, 16, -30, 16, -1]) / (12 * _DIFFERENCE**2)
# Newton's step is cut to the first length. One below the second ends a search at fixed
# means, since the refit that follows moves the optimum about as far as the step errs.
_LONGEST_STEP, _SHORT_STEP = 1.0, 0.1
_MOST_STEPS = 30
# A change of `tol` times this in `z` changes no standard error by a relative `tol`.
_SENSITIVE_SCALE = 0.1


def _power(z: float) -> float:
    if abs(z) == _BOUND:
        return LEAST_POWER if z < 0 else 3 - LEAST_POWER
    return 1 + 1 / (1 + math.exp(-z))


@dataclass(frozen=True, eq=False)
class _Profile:
    """At fixed means, the deviance and the `RateGrid` for each of some powers."""

    predictor: Predictor
    powers: np.ndarray

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        eta = self.predictor.eta(view.block(self.predictor.basis), view.offset)
        for at, power in enumerate(self.powers):
            family = Tweedie(power, link=self.predictor.family.link)
            loss = family.terms(view.y, eta, np.zeros(0)).loss()
            sums.add(f"deviance {at}", 2 * total(loss, view.weight))
            sums.add(f"grid {at}", RateGrid.of(view.y[0], view.weights, power))


class _Optimum(NamedTuple):
    z: float
    std_error: float


def _best_at_fixed_means(predictor: Predictor, z: float) -> Job[_Optimum]:
    """The nearest maximum of the likelihood, by Newton's method within a bracket."""
    low, high = -math.inf, math.inf
    for _ in range(_MOST_STEPS):
        powers = 1 + 1 / (1 + np.exp(-z - _STENCIL))
        sums = yield from ask(_Profile(predictor, powers))
        values = np.array(
            [
                sums[f"grid {at}"].loglik(sums[f"deviance {at}"], power)
                for at, power in enumerate(powers)
            ]
        )
        if not np.isfinite(values).all():
            raise DataError(
                "The Tweedie power cannot be estimated, since the response is always zero "
                "or is fitted exactly. Give a power, as in family='tweedie(1.5)'."
            )
        values -= values[len(values) // 2]
        score, information = values @ _FIRST, -(values @ _SECOND)
        low, high = (z, high) if score > 0 else (low, z)
        step = score / max(information, abs(score) / _LONGEST_STEP)
        target = z + step if low <= z + step <= high else (low + high) / 2
        target = min(max(target, -_BOUND), _BOUND)
        if abs(target - z) < _SHORT_STEP:
            return _Optimum(target, information**-0.5 if information > 0 else math.inf)
        z = target
    raise _failure()


def _failure() -> ConvergenceError:
    return ConvergenceError(
        "The Tweedie power did not converge. Give one, as in family='tweedie(1.5)'."
    )


def _secant_root(earlier: tuple[float, float], latest: tuple[float, float]) -> float:
    """From two rounds' `z` and moves, the `z` that would not move."""
    (before, moved), (z, move) = earlier, latest
    return min(max(z - move * (z - before) / (move - moved), -_BOUND), _BOUND)


def with_power(
    problem: Problem,
    start: Start | None,
    optimum: Callable[[Problem, Start | None], Job[FitResult]],
) -> Job[FitResult]:
    """The fit, by `optimum`, whose power is the best for its own means."""
    assert isinstance(problem.family, Tweedie)
    z, earlier = 0.0, (0.0, math.inf)
    for _ in range(_MOST_STEPS):
        family = replace(problem.family, power=_power(z))
        result = yield from optimum(replace(problem, family=family), start)
        predictor = result.predictor
        finite = replace(predictor, coefficients=np.nan_to_num(predictor.coefficients))
        best = yield from masked(_best_at_fixed_means(finite, z), result.mask)
        move = best.z - z
        if abs(move) <= problem.rule.error / 2 * min(best.std_error, _SENSITIVE_SCALE):
            return replace(result, notes=(*result.notes, *_bound_notes(z)))
        # With few rows the rounds converge slowly, and the secant method is quicker.
        near = abs(move) < abs(earlier[1]) < _SHORT_STEP and abs(best.z) < _BOUND
        following = _secant_root(earlier, (z, move)) if near else best.z
        z, earlier, start = following, (z, move), Start.at(predictor)
    raise _failure()


def _bound_notes(z: float) -> list[str]:
    if abs(z) < _BOUND:
        return []
    nearest = "gamma" if z > 0 else "quasipoisson"
    stopped = f"The Tweedie power has stopped at its bound of {_power(z):g}."
    return [f"{stopped} The {nearest} family may suit the response."]
