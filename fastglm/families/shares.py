"""Families of shares that lie strictly between 0 and 1."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.families.base import Family, RowTerms
from fastglm.families.links import LINKS
from fastglm.families.multinomial import pair_products, softmax
from fastglm.kernels.elementary import exp, gammas, log

# How far from one the shares of a row may sum: float32 rounding passes, a typo does not.
SUM_TOLERANCE = 1e-5


def log_beta(alpha: np.ndarray) -> tuple[np.ndarray, ...]:
    """The Dirichlet's log partition, its gradient, and its Hessian `diag(a) - b`."""
    each, total = gammas(alpha), gammas(np.asarray(alpha.sum(axis=0)))
    return each[0].sum(axis=0) - total[0], each[1] - total[1], each[2], total[2]


def _dirichlet(y: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, ...]:
    """The negative log density, its gradient in alpha, and the Hessian's two parts."""
    (partition, mean, own, shared), logs = log_beta(alpha), log(y)
    return partition - ((alpha - 1) * logs).sum(axis=0), mean - logs, own, shared


def _precision(mean: np.ndarray, variance: np.ndarray) -> float:
    """The sum of alpha that gives about this variance."""
    ratio = (mean * (1 - mean)).sum() / (variance.sum() + 1e-12)
    return max(float(ratio) - 1, 0.1)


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
        auxiliary = [math.log(_precision(mean, variance))] * self.auxiliary
        return np.append(super().start(mean, variance), auxiliary)

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """The Dirichlet's, by the chain rule through `precision * (mu, 1 - mu)`."""
        link, phi = self.function, self.precision or np.exp(auxiliary[0])
        log_p, log_q, up, _ = link.tails(eta[0])
        alpha = phi * exp(np.array([log_p, log_q]))
        loss, pull, own, shared = _dirichlet(np.vstack([y, 1 - y]), alpha)
        rise = alpha[0] * up
        slope = np.array([rise * (pull[0] - pull[1]), (alpha * pull).sum(axis=0)])
        pairs = 1 + 2 * self.auxiliary

        def expected() -> np.ndarray:
            spread = alpha * own
            cross = rise * (spread[0] - spread[1])
            last = (alpha * spread).sum(axis=0) - phi * phi * shared
            return np.array([rise * rise * own.sum(axis=0), cross, last][:pairs])

        def observed() -> np.ndarray:
            bend = link.bend(eta[0], alpha[0] / phi)
            return expected() + np.array([slope[0] * bend, slope[0], slope[1]][:pairs])

        return RowTerms(lambda: loss, slope[: 1 + self.auxiliary], observed, expected)


@dataclass(frozen=True)
class Dirichlet(ShareFamily):
    """Shares that sum to one, with `log(alpha)` of each class as its predictor."""

    classes: int = 3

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

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The mean share of every class."""
        return softmax(eta)[0]

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The moment estimates."""
        return np.log(mean * _precision(mean, variance))

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """By the chain rule through `alpha = exp(eta)`."""
        alpha = exp(eta)
        loss, pull, own, shared = _dirichlet(y, alpha)
        slope = alpha * pull

        def curvature(more: np.ndarray | float) -> np.ndarray:
            return pair_products(-shared * alpha, alpha, alpha * alpha * own + more)

        return RowTerms(
            lambda: loss, slope, lambda: curvature(slope), lambda: curvature(0.0)
        )
