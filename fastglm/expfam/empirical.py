"""The beta or gamma prior that maximises the marginal likelihood of the groups' sums.

Each group's own parameter is integrated out, which allows for its sampling noise. A
prior is a mean and a *strength* (`a + b`, or the shape). The mean is profiled out: for
each strength, it is the root of its score. The strength is the root of the profile score.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastglm.errors import ArgumentError, DataError
from fastglm.expfam.conjugate import PRIORS, evidence
from fastglm.expfam.distribution import Distribution
from fastglm.expfam.positive import Gamma
from fastglm.expfam.shares import Beta
from fastglm.kernels.elementary import log1p, stirling_errors

# The bounds on the strength: a millionth of an observation, and this many times the
# largest group. Beyond either, the posteriors barely change.
_WEAKEST, _STRONGEST = 1e-6, 1e4
# How far from the pooled estimate the log of the mean is sought; `exp` stays finite.
_MEAN_RANGE = 200.0
# On a log scale, so a relative error, near what the scores' rounding allows.
_ROOT_TOLERANCE = 1e-12

Function = Callable[[float], float]
# From a strength to the best prior of that strength, and the profile score there.
Profile = Callable[[float], tuple[Any, float]]


def _maximise(score: Function, start: float, low: float, high: float) -> float:
    """The first maximum uphill of `start`, found from the derivative, or else the bound."""
    from scipy.optimize import brentq

    step = math.copysign(0.5, score(start))
    while low < start < high:
        ahead = min(max(start + step, low), high)
        if score(ahead) * step < 0:
            return brentq(score, start, ahead, xtol=_ROOT_TOLERANCE)
        start, step = ahead, min(max(2 * step, -2), 2)
    return start


def _digamma_differences(counts: np.ndarray) -> Function:
    """The function from `a` to the sum of `digamma(a + count) - digamma(a)`."""
    distinct, repeats = np.unique(counts[counts > 0], return_counts=True)

    def total(a: float) -> float:
        errors = stirling_errors(a + distinct)[1] - stirling_errors(np.array([a]))[1]
        return float(((log1p(distinct / a) + errors) * repeats).sum())

    return total


def _beta_profile(wins: np.ndarray, losses: np.ndarray) -> Profile:
    won, lost, tried = map(_digamma_differences, (wins, losses, wins + losses))
    pooled = math.log(wins.sum() / losses.sum())

    def profile(strength: float) -> tuple[Beta, float]:
        def split(logit: float) -> tuple[float, float]:
            return strength / (1 + math.exp(-logit)), strength / (1 + math.exp(logit))

        def score(logit: float) -> float:
            a, b = split(logit)
            return won(a) - lost(b)

        a, b = split(
            _maximise(score, pooled, pooled - _MEAN_RANGE, pooled + _MEAN_RANGE)
        )
        return Beta._of(a, b), a * won(a) + b * lost(b) - strength * tried(strength)

    return profile


def _gamma_profile(events: np.ndarray, time: np.ndarray) -> Profile:
    event_terms = _digamma_differences(events)
    times, which, repeats = np.unique(time, return_inverse=True, return_counts=True)
    totals = np.bincount(which, events)
    pooled = math.log(events.sum() / time.sum())

    def profile(shape: float) -> tuple[Gamma, float]:
        def score(log_mean: float) -> float:
            expected = math.exp(log_mean) * times
            return ((totals - repeats * expected) / (1 + expected / shape)).sum()

        rate = shape / math.exp(
            _maximise(score, pooled, pooled - _MEAN_RANGE, pooled + _MEAN_RANGE)
        )
        time_terms = (log1p(times / rate) * repeats).sum()
        return Gamma._of(shape, rate), shape * (event_terms(shape) - time_terms)

    return profile


def empirical_prior(kind: type[Distribution], stats: Any) -> tuple[Any, str | None]:
    """The prior, and a warning if its strength ends at a bound."""
    family = PRIORS.get(kind)
    if family not in (Beta, Gamma):
        raise ArgumentError(
            "prior='empirical' fits a beta or gamma prior, for Bernoulli, Binomial, "
            f"Poisson or Exponential, and not for {kind.__name__}."
        )
    first, second = evidence(kind, stats)
    sizes = first + second if family is Beta else first
    if len(first) < 2:
        raise _refusal("two groups or more, from by=")
    if not (first.any() and second.any()):
        raise _refusal(
            "a success and a failure" if family is Beta else "a value above 0"
        )
    if family is Beta and np.isin(sizes, (0, 1)).all():
        raise _refusal(
            "a group with more than one trial, to tell noise from difference"
        )
    profile = (_beta_profile if family is Beta else _gamma_profile)(first, second)
    low, high = math.log(_WEAKEST), math.log(_STRONGEST * max(sizes.max(), 100.0))
    peak = _maximise(lambda x: profile(math.exp(x))[1], 0.0, low, high)
    warning = {
        low: "The groups differ so much that the empirical prior has almost no weight.",
        high: "The groups differ by no more than their sampling noise, so the "
        "empirical prior gives them all the pooled estimate. The posteriors "
        "understate the uncertainty of that estimate.",
    }.get(peak)
    return profile(math.exp(peak))[0], warning


def _refusal(need: str) -> DataError:
    return DataError(f"An empirical prior needs {need}. Give a prior of your own.")
