"""Distributions of shares that sum to one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastglm import families
from fastglm.expfam.distribution import Condition, Distribution, vector
from fastglm.expfam.parameters import POSITIVE, POSITIVES
from fastglm.expfam.shapes import dirichlet_alpha
from fastglm.expfam.sufficient import LogGaps
from fastglm.families.shares import log_beta


@dataclass(frozen=True, eq=False)
class _Shares(Distribution):
    """Shares of classes, with `T = log(shares)` and `eta = alpha - 1`."""

    _sufficient = LogGaps

    @property
    def _alpha(self) -> np.ndarray:
        raise NotImplementedError

    @classmethod
    def _from_alpha(cls, alpha: np.ndarray) -> Self:
        raise NotImplementedError

    @property
    def natural(self) -> np.ndarray:
        """Each class's parameter, less 1."""
        return self._alpha - 1

    def moments(self) -> np.ndarray:
        """`digamma(alpha) - digamma(sum(alpha))`."""
        return log_beta(self._alpha.T)[1].T

    def information(self) -> np.ndarray:
        """`diag(trigamma(alpha)) - trigamma(sum(alpha))`."""
        _, _, own, shared = log_beta(self._alpha.T)
        return own.T[..., None] * np.eye(len(own)) - vector(shared)[..., None]

    def _log_partition(self) -> np.ndarray:
        return log_beta(self._alpha.T)[0]

    @classmethod
    def _from_natural(cls, eta: np.ndarray, n: None) -> Self:
        return cls._from_alpha(eta + 1)

    @classmethod
    def _from_moments(cls, m: np.ndarray, n: None) -> Self:
        logs = np.sort(m)
        gap = -np.expm1(logs[..., -1]) - np.exp(logs[..., :-1]).sum(axis=-1)
        return cls._from_alpha(dirichlet_alpha(m, gap))

    @classmethod
    def _mle(cls, stats: LogGaps) -> Self:
        mean, gaps = stats.mean, stats.spread
        gap = -(mean * np.expm1(-gaps)).sum(axis=1)
        return cls._from_alpha(dirichlet_alpha(np.log(mean) - gaps, gap))


@dataclass(frozen=True, eq=False)
class Beta(_Shares):
    """A share with the mean `a / (a + b)`: `T = (log x, log(1 - x))`.

    Examples
    --------
    >>> Beta.from_natural([1.0, 4.0])
    Beta(a=2.0, b=5.0)
    """

    a: float
    b: float

    rules = (POSITIVE, POSITIVE)

    @property
    def _alpha(self) -> np.ndarray:
        return vector(self.a, self.b)

    @classmethod
    def _from_alpha(cls, alpha: np.ndarray) -> Self:
        return cls._of(alpha[..., 0], alpha[..., 1])

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return np.hstack([np.log(values), np.log1p(-values)])

    @classmethod
    def _summands(cls, values: np.ndarray) -> np.ndarray:
        return np.hstack([values, 1 - values])

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        yield families.Beta().valid(values.T), "numbers above 0 and below 1"

    @classmethod
    def _has_length(cls, length: int) -> bool:
        return length == 2


@dataclass(frozen=True, eq=False)
class Dirichlet(_Shares):
    """Shares with the means `alpha / sum(alpha)`: `T = log x`.

    Examples
    --------
    >>> Dirichlet(alpha=[1, 1, 1]).logpdf([[0.2, 0.3, 0.5]]).round(4)
    array([0.6931])
    """

    alpha: np.ndarray

    rules = (POSITIVES,)
    _columns = "a column of shares for each of two or more classes"
    _needs = "two different rows"

    @property
    def _alpha(self) -> np.ndarray:
        return self.alpha

    @classmethod
    def _from_alpha(cls, alpha: np.ndarray) -> Self:
        return cls._of(alpha)

    @property
    def _event(self) -> tuple[int, ...]:
        return self.alpha.shape[-1:]

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return np.log(values)

    @classmethod
    def _summands(cls, values: np.ndarray) -> np.ndarray:
        return values / values.sum(axis=1, keepdims=True)

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        yield values > 0, "shares above 0"
        yield families.Dirichlet().valid(values.T), "shares that sum to 1"

    @classmethod
    def _takes(cls, columns: int) -> bool:
        return columns >= 2

    @classmethod
    def _has_length(cls, length: int) -> bool:
        return length >= 2
