"""Families of counts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.families.base import PositiveFamily, RowTerms, Weights, pearson_squares
from fastglm.families.power import PowerFamily, poisson_terms
from fastglm.jit import kernel
from fastglm.kernels.elementary import HALF_LOG_2PI, log, log1p, stirling_errors
from fastglm.kernels.losses import negative_binomial_terms

# The relative error that float32 storage, or a share times its trials, leaves in a count.
_WHOLE_TOLERANCE = 1e-7
# Counts are looked up in a table if it has fewer entries than this share of the rows.
_TABLE_SHARE = 0.25
# From this theta on, two terms of Stirling's series are exact to about 1e-13.
_SERIES_FROM = 2e4
# A row whose score for `log(theta)` is beyond this adds its observed curvature to the
# information. The square of one such score could outweigh all other rows, and stall the fit.
_OUTLYING_SCORE = 4.0
# The least `log(theta)`, at which theta is still a normal float.
_LEAST_LOG_THETA = -700


def whole(x: np.ndarray) -> bool:
    """Whether all values are whole numbers, up to rounding."""
    return bool((np.abs(x - np.rint(x)) <= _WHOLE_TOLERANCE * np.maximum(x, 1)).all())


@kernel
def _as_counts(y: np.ndarray, out: np.ndarray) -> int:
    """Write `y` as integers, and return the largest; or -1 if any is not a small count."""
    top, inexact = 0, 0
    for r in range(len(y)):
        out[r] = min(y[r], 1e9)
        top, inexact = max(top, out[r]), inexact + (out[r] != y[r])
    return -1 if inexact else top


def by_count(function: Callable[[np.ndarray], np.ndarray], y: np.ndarray) -> np.ndarray:
    """`function(y)`, along its last axis, from a table where `y` holds small counts."""
    counts = np.empty(len(y), np.int32)
    top = _as_counts(np.ascontiguousarray(y), counts)
    if not 0 <= top < _TABLE_SHARE * len(y):
        return function(y)
    return function(np.arange(top + 1.0)).take(counts, axis=-1, mode="clip")


def _saturated(y: np.ndarray) -> np.ndarray:
    positive = np.where(y > 0, y, 1.0)
    value = -0.5 * log(positive) - HALF_LOG_2PI - stirling_errors(positive)[0]
    return np.where(y > 0, value, 0.0)


def saturated_poisson(y: np.ndarray) -> np.ndarray:
    """`log P(y)` at the Poisson mean `y`: `y log y - y - log y!`."""
    return by_count(_saturated, y.ravel()).reshape(y.shape)


@dataclass(frozen=True)
class QuasiPoisson(PowerFamily):
    """Poisson estimates, with standard errors that allow for overdispersion."""

    name: ClassVar[str] = "quasipoisson"
    support: ClassVar[str] = "0 or more"
    exponent: ClassVar[float] = 1


@dataclass(frozen=True)
class Poisson(QuasiPoisson):
    """Counts, or rates, whose variance is their mean."""

    name: ClassVar[str] = "poisson"
    estimates_dispersion: ClassVar[bool] = False

    def constants(self, y: np.ndarray, weights: Weights) -> np.ndarray:
        """The saturated log-likelihood, which only whole numbers have."""
        saturated = by_count(
            lambda v: _saturated(v) if whole(v) else v * math.nan, y[0]
        )
        return np.array([(saturated * (weights.prior * weights.frequency)).sum()])

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """The saturated one, less half the deviance."""
        return float(constants[0] - deviance / 2)


@dataclass(frozen=True)
class NegativeBinomial(PositiveFamily):
    """Counts with the variance `mu + mu ** 2 / theta`.

    Without `theta`, its logarithm is estimated with the coefficients. An infinite one
    gives the Poisson distribution.
    """

    theta: float | None = None

    name: ClassVar[str] = "negative_binomial"
    support: ClassVar[str] = "0 or more"

    def __post_init__(self) -> None:
        if self.theta is not None and not self.theta > 0:
            raise ArgumentError(f"theta must be above 0, and not {self.theta}.")
        super().__post_init__()

    def __str__(self) -> str:
        return self.name + ("" if self.theta is None else f"({self.theta:.6g})")

    @property
    def canonical_link(self) -> str | None:
        """The canonical link depends on theta, and is the logarithm in the limit."""
        return "log" if self.theta == math.inf else None

    @property
    def auxiliary(self) -> int:
        """The logarithm of theta, unless it is given."""
        return int(self.theta is None)

    @property
    def convex(self) -> bool:
        """Under the log link with theta given, and wherever the Poisson limit is."""
        if self.theta == math.inf:
            return Poisson(link=self.link).convex
        return self.theta is not None and self.link == "log"

    @property
    def can_separate(self) -> bool:
        """Zeros can, under the log link."""
        return self.function.ends[0] is not None

    @property
    def _theta(self) -> float:
        assert self.theta is not None
        return self.theta

    def fitted(self, auxiliary: np.ndarray) -> Self:
        """The family with theta given."""
        if not self.auxiliary:
            return self
        return replace(
            self, theta=float(np.exp(np.maximum(auxiliary[0], _LEAST_LOG_THETA)))
        )

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Counts are not negative."""
        return y[0] >= 0

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Theta starts at 1, since one large count would ruin its moment estimate."""
        return np.append(super().start(mean, variance), np.zeros(self.auxiliary))

    def _gamma_differences(self, y: np.ndarray) -> np.ndarray:
        """The parts of the likelihood that hold theta and the count, but not the mean.

        The first row is Poisson's saturated log-likelihood less this family's. The others
        are the changes from `theta` to `y + theta` in the remainders of digamma and
        trigamma (see `stirling_errors`).
        """
        theta = self._theta
        if theta < _SERIES_FROM:
            changes = stirling_errors(y + theta) - stirling_errors(np.array([theta]))
        else:  # the series, differenced term by term so that nothing cancels
            a, b = 1 / theta, 1 / (y + theta)
            trigamma = (a + b) / 2 + (a * a + a * b + b * b) / 6
            factors = [np.full(len(y), -1 / 12), 1 / 2 + (a + b) / 12, -trigamma]
            changes = np.array(factors) * (y * a * b)
        changes[0] = 0.5 * log1p(y / theta) - changes[0]
        return changes

    def log_mean_terms(
        self, y: np.ndarray, log_mu: np.ndarray, auxiliary: np.ndarray
    ) -> RowTerms:
        """With theta free, the loss is the negative log-likelihood, up to a constant."""
        if self.theta == math.inf:
            return poisson_terms(y, log_mu)
        given = self.fitted(auxiliary)
        theta, out = float(given._theta), np.empty((5, len(y)))
        negative_binomial_terms(y, log_mu, theta, out)
        of_count, of_theta, gradient, p, ratio = out
        information = theta * p
        fixed = RowTerms(
            lambda: of_count + of_theta,
            gradient[None],
            lambda: (information * ratio)[None],
            lambda: information[None],
            lambda: pearson_squares(gradient, information),
        )
        if not self.auxiliary:
            return fixed
        saturated, digamma, trigamma = by_count(given._gamma_differences, y)
        by_theta = of_theta - theta * digamma

        def second() -> np.ndarray:
            return by_theta - theta * (theta * trigamma) - gradient**2 / (y + theta)

        def observed() -> np.ndarray:
            return np.vstack([fixed.observed(), gradient * p, second()])

        def expected() -> np.ndarray:
            # Theta's information has no closed form, but it is the mean squared score.
            most = np.maximum(second(), _OUTLYING_SCORE**2)
            squared = np.minimum(by_theta * by_theta, most)
            return np.vstack([information, np.zeros(len(y)), squared])

        return RowTerms(
            lambda: fixed.loss() + saturated,
            np.vstack([gradient, by_theta]),
            observed,
            expected,
            fixed.pearson,
        )

    def constants(self, y: np.ndarray, weights: Weights) -> np.ndarray:
        """The saturated log-likelihood."""
        saturated = saturated_poisson(y[0])
        if self.theta != math.inf:
            saturated = saturated - by_count(self._gamma_differences, y[0])[0]
        return np.array([(saturated * (weights.prior * weights.frequency)).sum()])

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """The saturated one, less half the deviance."""
        return float(constants[0] - deviance / 2)
