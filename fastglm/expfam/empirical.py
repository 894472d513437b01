"""The beta or gamma prior under which the groups' sums are likeliest.

Each group's own parameter is integrated out, which allows for its sampling noise. A
prior is a mean and a *strength* (`a + b`, or the shape). For each strength, the
likeliest mean is one root, and the strength is the root of the profile's slope.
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

# The weakest prior, and how many times the strongest outweighs the largest group.
_WEAKEST = 1e-6
_STRONGEST = 1e4
_REACH = 200.0

Slope = Callable[[float], float]
# From a strength to the likeliest prior of that strength, and the profile's slope.
Profile = Callable[[float], tuple[Any, float]]


def _peak(slope: Slope, start: float, low: float, high: float) -> float:
    """Where a slope falls through zero, uphill of `start`, or else the bound there."""
    from scipy.optimize import brentq

    step = math.copysign(0.5, slope(start))
    while low < start < high:
        ahead = min(max(start + step, low), high)
        if slope(ahead) * step < 0:
            return brentq(slope, start, ahead, xtol=1e-12)
        start, step = ahead, min(max(2 * step, -2), 2)
    return start


def _digamma_rise(counts: np.ndarray) -> Slope:
    """The function from `a` to the sum of `digamma(a + count) - digamma(a)`."""
    distinct, repeats = np.unique(counts[counts > 0], return_counts=True)

    def total(a: float) -> float:
        errors = stirling_errors(a + distinct)[1] - stirling_errors(np.array([a]))[1]
        return float(((log1p(distinct / a) + errors) * repeats).sum())

    return total


def _beta_profile(wins: np.ndarray, losses: np.ndarray) -> Profile:
    won, lost, tried = map(_digamma_rise, (wins, losses, wins + losses))
    pooled = math.log(wins.sum() / losses.sum())

    def profile(strength: float) -> tuple[Beta, float]:
        def split(logit: float) -> tuple[float, float]:
            return strength / (1 + math.exp(-logit)), strength / (1 + math.exp(logit))

        def slope(logit: float) -> float:
            a, b = split(logit)
            return won(a) - lost(b)

        a, b = split(_peak(slope, pooled, pooled - _REACH, pooled + _REACH))
        return Beta._of(a, b), a * won(a) + b * lost(b) - strength * tried(strength)

    return profile


def _gamma_profile(events: np.ndarray, time: np.ndarray) -> Profile:
    happened = _digamma_rise(events)
    times, which, repeats = np.unique(time, return_inverse=True, return_counts=True)
    totals = np.bincount(which, events)
    pooled = math.log(events.sum() / time.sum())

    def profile(shape: float) -> tuple[Gamma, float]:
        def slope(log_mean: float) -> float:
            expected = math.exp(log_mean) * times
            return ((totals - repeats * expected) / (1 + expected / shape)).sum()

        rate = shape / math.exp(_peak(slope, pooled, pooled - _REACH, pooled + _REACH))
        spent = (log1p(times / rate) * repeats).sum()
        return Gamma._of(shape, rate), shape * (happened(shape) - spent)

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
    peak = _peak(lambda x: profile(math.exp(x))[1], 0.0, low, high)
    warning = {
        low: "The groups differ so much that the empirical prior has almost no weight.",
        high: "The groups differ by no more than their sampling noise, so the "
        "empirical prior gives them all the pooled estimate. The posteriors "
        "understate the uncertainty of that estimate.",
    }.get(peak)
    return profile(math.exp(peak))[0], warning


def _refusal(need: str) -> DataError:
    return DataError(f"An empirical prior needs {need}. Give a prior of your own.")
