"""Families of continuous responses, whose variance is a power of the mean."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.families.base import PositiveFamily, RowTerms, Weights, pearson_squares
from fastglm.families.compound_poisson import LEAST_POWER, RateGrid
from fastglm.families.links import LINKS
from fastglm.kernels.elementary import exp, log, stirling_errors
from fastglm.kernels.losses import divergence, gamma_terms, tweedie_terms

_CANONICAL = {0: "identity", 1: "log", 2: "inverse", 3: "inverse_squared"}


def poisson_terms(y: np.ndarray, log_mu: np.ndarray) -> RowTerms:
    """The terms by `log(mu)` for the variance `mu`."""
    mu = exp(log_mu)
    gradient = mu - y
    return RowTerms(
        lambda: divergence(y, mu, log_mu),
        gradient[None],
        lambda: mu[None],
        lambda: mu[None],
        lambda: pearson_squares(gradient, mu),
    )


def _gamma_terms(y: np.ndarray, log_mu: np.ndarray) -> RowTerms:
    """The terms by `log(mu)` for the variance `mu ** 2`."""
    out = np.empty((3, len(y)))
    gamma_terms(y, log_mu, out)
    return RowTerms(
        lambda: out[0],
        out[1:2],
        lambda: out[2:],
        lambda: np.ones((1, len(y))),
        lambda: out[1] * out[1],
    )


def _tweedie_terms(y: np.ndarray, log_mu: np.ndarray, power: float) -> RowTerms:
    """The terms by `log(mu)` for the variance `mu ** power`, at any other power."""
    out = np.empty((3, len(y)))
    tweedie_terms(y, log_mu, float(power), out)
    loss, information, scaled_y = out
    gradient = information - scaled_y
    return RowTerms(
        lambda: loss,
        gradient[None],
        lambda: ((2 - power) * information + (power - 1) * scaled_y)[None],
        lambda: information[None],
        lambda: pearson_squares(gradient, information),
    )


@dataclass(frozen=True)
class PowerFamily(PositiveFamily):
    """A family with variance `mu ** exponent`."""

    estimates_dispersion: ClassVar[bool] = True

    @property
    def exponent(self) -> float:
        """The power of the mean in the variance."""
        raise NotImplementedError

    @property
    def canonical_link(self) -> str | None:
        """The link `mu ** (1 - exponent)`, where it is one of the named ones."""
        whole = self.exponent == int(self.exponent)
        return _CANONICAL.get(int(self.exponent)) if whole else None

    @property
    def quadratic(self) -> bool:
        """Only least squares is."""
        return self.exponent == 0 and self.link == "identity"

    @property
    def convex(self) -> bool:
        """Under the links whose power lies from `1 - exponent` to `2 - exponent`."""
        power = self.function.power
        if self.exponent == 0 or power is None:
            return self.quadratic
        return 1 - self.exponent <= power <= 2 - self.exponent

    @property
    def bounds(self) -> tuple[float, float]:
        """Means are positive unless the variance is constant."""
        return -math.inf if self.exponent == 0 else 0.0, math.inf

    @property
    def can_separate(self) -> bool:
        """Zeros have a positive probability for powers from 1 up to 2."""
        return 1 <= self.exponent < 2 and self.function.ends[0] is not None

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Zero is allowed for powers below 2."""
        return y[0] >= self.bounds[0] if self.exponent < 2 else y[0] > 0

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """Tweedie's deviance, of which the normal, Poisson and gamma ones are cases."""
        if self.exponent == 0:
            return self._least_squares(y, eta)
        return super().terms(y, eta, auxiliary)

    def log_mean_terms(
        self, y: np.ndarray, log_mu: np.ndarray, auxiliary: np.ndarray
    ) -> RowTerms:
        """For a positive exponent."""
        if self.exponent == 1:
            return poisson_terms(y, log_mu)
        if self.exponent == 2:
            return _gamma_terms(y, log_mu)
        return _tweedie_terms(y, log_mu, self.exponent)

    def _least_squares(self, y: np.ndarray, eta: np.ndarray) -> RowTerms:
        """The terms for a constant variance, where the mean may have either sign."""
        link = self.function
        error = link.mean(eta) - y

        def squares() -> np.ndarray:
            return error[0] * error[0]

        if self.quadratic:
            ones = partial(np.ones, eta.shape)
            return RowTerms(lambda: 0.5 * squares(), error, ones, ones, squares)
        derivative = link.derivative(eta)
        error[np.isnan(derivative)] = np.nan
        return RowTerms(
            lambda: 0.5 * squares(),
            error * derivative,
            lambda: derivative**2 + error * link.second_derivative(eta),
            lambda: derivative**2,
            squares,
        )

    def constants(self, y: np.ndarray, weights: Weights) -> Any:
        """The sums of the weights, and of the weights times `log y`."""
        weight = np.broadcast_to(weights.prior * weights.frequency, y[0].shape)
        return np.array([weight.sum(), (weight * log(y[0])).sum()])


@dataclass(frozen=True)
class Gaussian(PowerFamily):
    """The normal distribution: least squares."""

    name: ClassVar[str] = "gaussian"
    default_link: ClassVar[str] = "identity"
    exponent: ClassVar[float] = 0

    def accepts(self, link: str) -> bool:
        """Any link gives a least-squares curve."""
        return link in LINKS

    def constants(self, y: np.ndarray, weights: Weights) -> np.ndarray:
        """The sum of the logarithms of the prior weights."""
        logs = weights.frequency * np.log(weights.prior)
        return np.array([np.sum(logs)])

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """At the variance `deviance / nobs`."""
        spread = np.log(2 * math.pi * deviance / nobs)
        return float(0.5 * (constants[0] - nobs * (spread + 1)))


@dataclass(frozen=True)
class Gamma(PowerFamily):
    """Positive amounts with a constant coefficient of variation."""

    name: ClassVar[str] = "gamma"
    support: ClassVar[str] = "above 0"
    exponent: ClassVar[float] = 2

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """At the shape `total weight / deviance`, as R has it, or else at 1."""
        weight, logs = constants
        if self.estimates_dispersion and deviance == 0:
            return math.inf
        shape = weight / deviance if self.estimates_dispersion else 1.0
        # shape * log(shape) - shape - lgamma(shape), whose terms cancel at a large shape
        remainder = stirling_errors(np.array([shape]))[0, 0]
        each = 0.5 * math.log(shape / (2 * math.pi)) - remainder
        return float(weight * each - logs - shape * deviance / 2)


@dataclass(frozen=True)
class Exponential(Gamma):
    """Waiting times: the gamma family with a dispersion of 1."""

    name: ClassVar[str] = "exponential"
    estimates_dispersion: ClassVar[bool] = False


@dataclass(frozen=True)
class InverseGaussian(PowerFamily):
    """Positive amounts whose variance is the cube of the mean."""

    name: ClassVar[str] = "inverse_gaussian"
    support: ClassVar[str] = "above 0"
    exponent: ClassVar[float] = 3

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """At the dispersion `deviance / total weight`, as R has it."""
        weight, logs = constants
        spread = np.log(2 * math.pi * deviance / weight)
        return float(-0.5 * (weight * (spread + 1) + 3 * logs))


@dataclass(frozen=True)
class Tweedie(PowerFamily):
    """The variance `mu ** power`. Between 1 and 2 it suits amounts with exact zeros.

    Without `power`, it is estimated by maximum likelihood, from 1.01 to 1.99.
    """

    power: float | None = None

    name: ClassVar[str] = "tweedie"
    support: ClassVar[str] = "above 0, or 0 where the power is below 2"

    def __post_init__(self) -> None:
        if not (self.exponent == 0 or 1 <= self.exponent < math.inf):
            raise ArgumentError(
                f"A Tweedie power is 0, or 1 or more, and not {self.power}. "
                "Amounts with exact zeros take one between 1 and 2."
            )
        super().__post_init__()

    def __str__(self) -> str:
        return self.name if self.power is None else f"tweedie({self.power:g})"

    @property
    def exponent(self) -> float:
        """The power or, until that is estimated, the middle of its range."""
        return 1.5 if self.power is None else self.power

    @property
    def estimates_power(self) -> bool:
        """Unless it is given."""
        return self.power is None

    @property
    def has_likelihood(self) -> bool:
        """Whether `loglik` is computed, as it is for a compound Poisson distribution."""
        return LEAST_POWER <= self.exponent < 2

    def constants(self, y: np.ndarray, weights: Weights) -> RateGrid | float:
        """What the saturated log-likelihood needs, at any dispersion."""
        return RateGrid.of(y[0], weights, self.exponent) if self.has_likelihood else 0.0

    def loglik(self, deviance: float, constants: RateGrid, nobs: float) -> float:
        """At the dispersion with the most likelihood."""
        if not self.has_likelihood:
            return math.nan
        return constants.loglik(deviance, self.exponent)
