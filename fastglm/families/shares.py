"""Families of shares that lie strictly between 0 and 1."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, NamedTuple, Self

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.families.base import Family, RowTerms
from fastglm.families.links import LINKS
from fastglm.families.multinomial import (
    SoftmaxFamily,
    complements,
    lower_triangle,
    softmax,
)
from fastglm.kernels.elementary import (
    HALF_LOG_2PI,
    exp,
    gammas,
    log,
    log1p,
    stirling_errors,
)
from fastglm.kernels.losses import divergence

# How far from one the shares of a row may sum: float32 rounding passes, a typo does not.
SUM_TOLERANCE = 1e-5
# Below this `log(alpha)`, the gamma function is `1 / alpha` to the last digit.
_LEAST_LOG_SHAPE = -200.0
# The least starting precision, and a variance that keeps the greatest finite.
_LEAST_PRECISION, _LEAST_VARIANCE = 0.1, 1e-12


def log_beta(alpha: np.ndarray) -> tuple[np.ndarray, ...]:
    """The Dirichlet's log partition, its gradient, and its Hessian `diag(a) - b`."""
    each, total = gammas(alpha), gammas(np.asarray(alpha.sum(axis=0)))
    return each[0].sum(axis=0) - total[0], each[1] - total[1], each[2], total[2]


def _remainders(log_x: np.ndarray) -> np.ndarray:
    """The `stirling_errors` of `x`, times 1, `x` and `x ** 2`, which never overflow."""
    if (log_x < _LEAST_LOG_SHAPE).any():
        held = np.maximum(log_x, _LEAST_LOG_SHAPE)
        out = _remainders(held)
        out[0] -= 0.5 * (log_x - held)
        return out
    x = exp(log_x)
    out = stirling_errors(x)
    out[1:] *= x
    out[2] *= x
    return out


class _Density(NamedTuple):
    """The Dirichlet's negative log density at `alpha = precision * mean`, in parts.

    Stirling's series is taken out of each gamma function and summed by hand, since its
    terms cancel when the precision is large. `of_alpha` and `of_precision` are the
    `_remainders`. The gradient by `log(alpha)` is `alpha * log(mean / y) + of_alpha[1] -
    mean * of_precision[1]`.
    """

    loss: np.ndarray
    divergence: np.ndarray
    of_alpha: np.ndarray
    of_precision: np.ndarray

    @classmethod
    def of(
        cls,
        y: np.ndarray,
        log_y: np.ndarray,
        mean: np.ndarray,
        log_alpha: np.ndarray,
        log_precision: np.ndarray,
    ) -> "_Density":
        of_alpha, of_precision = _remainders(log_alpha), _remainders(log_precision)
        distance = exp(log_precision) * divergence(mean, y, log_y).sum(axis=0)
        by_class = log_y.sum(0) - 0.5 * log_alpha.sum(0) + of_alpha[0].sum(0)
        shared = 0.5 * log_precision - of_precision[0] + (len(y) - 1) * HALF_LOG_2PI
        loss = distance + by_class + shared
        return cls(loss, distance, of_alpha, of_precision)


def _precision(mean: np.ndarray, variance: np.ndarray) -> float:
    """The sum of alpha that gives about this variance."""
    ratio = (mean * (1 - mean)).sum() / (variance.sum() + _LEAST_VARIANCE)
    return max(float(ratio) - 1, _LEAST_PRECISION)


@dataclass(frozen=True)
class ShareFamily(Family):
    """A family without a saturated model, whose deviance is `-2 * loglik`."""

    saturates: ClassVar[bool] = False

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """Half the deviance, negated."""
        return -deviance / 2


@dataclass(frozen=True)
class Beta(ShareFamily):
    """A share with mean `mu` and variance `mu (1 - mu) / (1 + precision)`.

    Without `precision`, its logarithm is estimated with the coefficients.
    """

    precision: float | None = None

    name: ClassVar[str] = "beta"
    default_link: ClassVar[str] = "logit"
    support: ClassVar[str] = "above 0 and below 1 (quasibinomial allows both ends)"
    bounds: ClassVar[tuple[float, float]] = (0.0, 1.0)
    counts_auxiliary: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.precision is not None and not self.precision > 0:
            raise ArgumentError(f"precision must be above 0, and not {self.precision}.")
        super().__post_init__()

    def __str__(self) -> str:
        return self.name + ("" if self.precision is None else f"({self.precision:.6g})")

    def accepts(self, link: str) -> bool:
        """Those that reach 0 only in the limit."""
        return LINKS[link].ends[0] is not None

    @property
    def auxiliary(self) -> int:
        """The logarithm of the precision, unless it is given."""
        return int(self.precision is None)

    def fitted(self, auxiliary: np.ndarray) -> Self:
        """The family with its precision given."""
        return (
            replace(self, precision=math.exp(auxiliary[0])) if self.auxiliary else self
        )

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Both ends are left out."""
        return (y[0] > 0) & (y[0] < 1)

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The precision starts at its moment estimate."""
        auxiliary = np.full(self.auxiliary, math.log(_precision(mean, variance)))
        return np.append(super().start(mean, variance), auxiliary)

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """The Dirichlet's, by the chain rule through `alpha = precision * (mu, 1 - mu)`."""
        log_precision = auxiliary if self.auxiliary else np.log([self.precision or 0])
        precision, tails = np.exp(log_precision), self.function.tails(eta[0])
        log_mean = np.array(tails[:2])
        both, log_both = np.vstack([y, 1 - y]), np.vstack([log(y), log1p(-y)])
        mean = exp(log_mean)
        parts = _Density.of(
            both, log_both, mean, log_mean + log_precision, log_precision
        )
        _, digamma, trigamma = parts.of_alpha
        # The derivatives of `log(alpha)` by the predictor, and of the loss by `log(alpha)`,
        # less a multiple of the mean, which the chain rule sends to zero.
        chain = np.array([tails.reversed_hazard, -tails.hazard])
        by_alpha = precision * mean * (log_mean - log_both) + digamma
        by_eta = (by_alpha * chain).sum(axis=0)
        by_precision = parts.divergence + digamma.sum(axis=0) - parts.of_precision[1]
        pairs = 1 + 2 * self.auxiliary

        def expected() -> np.ndarray:
            own = (trigamma * chain**2).sum(axis=0) - precision * chain[0] * chain[1]
            cross = (trigamma * chain).sum(axis=0)
            last = trigamma.sum(axis=0) - parts.of_precision[2]
            return np.array([own, cross, last][:pairs])

        def observed() -> np.ndarray:
            curvatures = np.array(self.function.tail_curvatures(eta[0], tails))
            own = (by_alpha * (chain**2 - curvatures)).sum(axis=0)
            return expected() + np.array([own, by_eta, by_precision][:pairs])

        gradient = np.array([by_eta, by_precision][: 1 + self.auxiliary])
        return RowTerms(lambda: parts.loss, gradient, observed, expected)


@dataclass(frozen=True)
class Dirichlet(ShareFamily, SoftmaxFamily):
    """Shares that sum to one, with `log(alpha)` of each class as its predictor."""

    name: ClassVar[str] = "dirichlet"
    columns: ClassVar[tuple[int, float]] = (2, math.inf)
    support: ClassVar[str] = "shares above 0 that sum to 1"

    def accepts(self, link: str) -> bool:
        """The logarithm alone."""
        return link == "log"

    @property
    def predictors(self) -> int:
        """One for each class."""
        return self.classes

    def sized(self, classes: int, symmetric: bool = False) -> Self:
        """The family for this many classes."""
        return replace(self, classes=classes)

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Shares are positive and sum to one."""
        return (y > 0).all(axis=0) & (np.abs(y.sum(axis=0) - 1) <= SUM_TOLERANCE)

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The moment estimates."""
        return np.log(mean * _precision(mean, variance))

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """By the chain rule through `alpha = exp(eta)`."""
        (mean, log_mean), log_y = softmax(eta), log(y)
        log_precision = eta.max(axis=0) - log_mean.max(axis=0)
        parts = _Density.of(y, log_y, mean, eta, log_precision)
        precision, (_, digamma, trigamma) = exp(log_precision), parts.of_precision
        # The divergence takes the shares to sum to one, which they do only roughly.
        loss = parts.loss + precision * (1 - y.sum(axis=0))
        gradient = log_mean - log_y
        gradient *= precision
        gradient -= digamma
        gradient *= mean
        gradient += parts.of_alpha[1]

        @cache
        def information() -> np.ndarray:
            own = mean * (precision * complements(mean) - mean * trigamma)
            own += parts.of_alpha[2]
            return lower_triangle(-(precision + trigamma) * mean, mean, own)

        def observed() -> np.ndarray:
            left, right = np.tril_indices(len(mean))
            out = information().copy()
            for at, more in zip(np.flatnonzero(left == right), gradient):
                out[at] += more
            return out

        return RowTerms(lambda: loss, gradient, observed, information)
