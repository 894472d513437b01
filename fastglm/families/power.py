"""Families of continuous responses, whose variance is a power of the mean."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.families.base import VarianceFamily, Weights
from fastglm.families.links import LINKS
from fastglm.kernels.elementary import divergence, exp, log

_CANONICAL = {0: "identity", 1: "log", 2: "inverse", 3: "inverse_squared"}


def _power(x: np.ndarray, p: float) -> np.ndarray:
    if p == 1:
        return x
    if p == 3:
        return x * x * x
    return x**p if p in (-1, 0.5, 2) else exp(p * log(x))


@dataclass(frozen=True)
class PowerFamily(VarianceFamily):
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

    def variance(self, mu: np.ndarray) -> np.ndarray | float:
        """`mu ** exponent`."""
        return _power(mu, self.exponent) if self.exponent else 1.0

    def growth(self, mu: np.ndarray) -> np.ndarray | float:
        """`exponent / mu`."""
        return self.exponent / (mu + 1e-307) if self.exponent else 0.0

    def half_deviance(self, y: np.ndarray, mu: np.ndarray) -> np.ndarray:
        """Tweedie's deviance, and its limits at whole powers."""
        p = self.exponent
        if p == 0:
            return 0.5 * (y - mu) ** 2
        if p == 1:
            return divergence(y, mu)
        if p == 2:
            ratio = y / mu
            return ratio - 1 - log(ratio)
        if p == 3:
            return 0.5 * (y / mu - 1) ** 2 / y
        lower = _power(mu + 1e-307, 1 - p)
        saturated = _power(y, 2 - p) / ((1 - p) * (2 - p))
        return saturated + lower * (mu / (2 - p) - y / (1 - p))

    def constants(self, y: np.ndarray, weights: Weights) -> np.ndarray:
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
        each = shape * math.log(shape) - shape - math.lgamma(shape)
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
    """The variance `mu ** power`. Between 1 and 2 it suits amounts with exact zeros."""

    power: float

    name: ClassVar[str] = "tweedie"
    support: ClassVar[str] = "above 0, or 0 where the power is below 2"

    def __post_init__(self) -> None:
        if not (self.power == 0 or 1 <= self.power < math.inf):
            raise ArgumentError(
                f"A Tweedie power is 0, or 1 or more, and not {self.power}. "
                "Amounts with exact zeros take one between 1 and 2."
            )
        super().__post_init__()

    def __str__(self) -> str:
        return f"tweedie({self.power:g})"

    @property
    def exponent(self) -> float:
        """The power."""
        return self.power
