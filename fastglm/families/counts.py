"""Families of counts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.families.base import RowTerms, VarianceFamily, Weights
from fastglm.families.power import PowerFamily
from fastglm.jit import kernel
from fastglm.kernels.elementary import divergence, gammas, log, log1p, stirling_errors


def whole(x: np.ndarray) -> bool:
    """Whether all values are whole numbers, up to rounding."""
    return bool((np.abs(x - np.rint(x)) <= 1e-7 * np.maximum(x, 1)).all())


@kernel
def _as_counts(y: np.ndarray, out: np.ndarray) -> int:
    """Write `y` as integers, and return the largest; or -1 if any is not a small count."""
    top, odd = 0, 0
    for r in range(len(y)):
        out[r] = min(y[r], 1e9)
        top, odd = max(top, out[r]), odd + (out[r] != y[r])
    return -1 if odd else top


def by_count(function: Callable[[np.ndarray], np.ndarray], y: np.ndarray) -> np.ndarray:
    """`function(y)`, along its last axis, from a table where `y` holds small counts."""
    counts = np.empty(len(y), np.int32)
    top = _as_counts(np.ascontiguousarray(y), counts)
    if not 0 <= top < len(y) / 4:
        return function(y)
    return function(np.arange(top + 1.0)).take(counts, axis=-1, mode="clip")


def _saturated(y: np.ndarray) -> np.ndarray:
    return y * log(y + 1e-307) - y - gammas(y + 1)[0]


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
class NegativeBinomial(VarianceFamily):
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
        return replace(self, theta=float(np.exp(np.maximum(auxiliary[0], -700))))

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Counts are not negative."""
        return y[0] >= 0

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Theta starts at 1."""
        return np.append(super().start(mean, variance), [0.0] * self.auxiliary)

    def variance(self, mu: np.ndarray) -> np.ndarray:
        """`mu + mu ** 2 / theta`."""
        return mu * (1 + mu / self._theta)

    def growth(self, mu: np.ndarray) -> np.ndarray:
        """`1 / mu + 1 / (mu + theta)`."""
        return 1 / (mu + 1e-307) + 1 / (mu + self._theta)

    def half_deviance(self, y: np.ndarray, mu: np.ndarray) -> np.ndarray:
        """Poisson's, less a part that vanishes as theta grows."""
        if self.theta == math.inf:
            return divergence(y, mu)
        spare = (y + self._theta) * log1p((y - mu) / (mu + self._theta)) - (y - mu)
        return divergence(y, mu) - spare

    def _spread(self, y: np.ndarray) -> np.ndarray:
        """How much less likely a count is than under Poisson, when it is its own mean;
        then the change in the other two `stirling_errors` from theta to `y + theta`.
        """
        errors = stirling_errors(y + self._theta)
        errors -= stirling_errors(np.array([self._theta]))
        errors[0] = 0.5 * log1p(y / self._theta) - errors[0]
        return errors

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """With theta free, the loss is the negative log-likelihood, up to a constant."""
        if not self.auxiliary:
            return super().terms(y, eta, auxiliary)
        given = self.fitted(auxiliary)
        inner, theta = given.terms(y, eta, auxiliary[:0]), given._theta
        mu = self.mean(eta)
        spread, *errors = by_count(given._spread, y[0])
        z = (y - mu) / (mu + theta)
        slope = -theta * (log1p(z) - z + errors[0])

        def observed() -> np.ndarray:
            second = slope - theta * theta * (errors[1] + z * z / (y + theta))
            cross = inner.gradient * mu / (mu + theta)
            return np.vstack([inner.observed(), cross, second])

        def expected() -> np.ndarray:
            # Theta's own entry has no closed form; the squared score has its mean.
            return np.vstack([inner.expected(), np.zeros_like(mu), slope * slope])

        slopes = np.vstack([inner.gradient, slope])
        return RowTerms(
            lambda: inner.loss() + spread, slopes, observed, expected, inner.pearson
        )

    def constants(self, y: np.ndarray, weights: Weights) -> np.ndarray:
        """The saturated log-likelihood."""
        saturated = saturated_poisson(y[0])
        if self.theta != math.inf:
            saturated = saturated - by_count(self._spread, y[0])[0]
        return np.array([(saturated * (weights.prior * weights.frequency)).sum()])

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """The saturated one, less half the deviance."""
        return float(constants[0] - deviance / 2)
