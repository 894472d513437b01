"""Distributions of positive amounts, and of positive definite matrices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.expfam import matrices
from fastglm.expfam.distribution import Condition, Distribution, vector
from fastglm.expfam.parameters import MATRIX, POSITIVE
from fastglm.expfam.shapes import gamma_shape
from fastglm.expfam.sufficient import LogGaps, Means, SampleSums
from fastglm.kernels.elementary import gammas


@dataclass(frozen=True, eq=False)
class Exponential(Distribution):
    """Waits between events that arrive at a `rate`: `T = x` and `eta = -rate`.

    Examples
    --------
    >>> Exponential.from_moments([4.0])
    Exponential(rate=0.25)
    """

    rate: float

    rules = (POSITIVE,)
    _sufficient = SampleSums
    _needs = "a value above 0"

    @property
    def natural(self) -> np.ndarray:
        """`-rate`."""
        return -vector(self.rate)

    def moments(self) -> np.ndarray:
        """`1 / rate`."""
        return 1 / vector(self.rate)

    def information(self) -> np.ndarray:
        """`1 / rate ** 2`."""
        return self.moments()[..., None] ** 2

    def _log_partition(self) -> np.ndarray:
        return -np.log(self.rate)

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        yield values >= 0, "numbers from 0 up"

    @classmethod
    def _from_natural(cls, eta: np.ndarray, n: None) -> Self:
        return cls._of(-eta[..., 0])

    @classmethod
    def _from_moments(cls, m: np.ndarray, n: None) -> Self:
        return cls._of(1 / np.where(m == 0, np.nan, m)[..., 0])

    @classmethod
    def _mle(cls, stats: SampleSums) -> Self:
        return cls._from_moments(stats.mean, None)


@dataclass(frozen=True, eq=False)
class Gamma(Distribution):
    """Positive amounts with the mean `shape / rate`: `T = (log x, x)`.

    Examples
    --------
    >>> Gamma(shape=3, rate=2).natural
    array([ 2., -2.])
    """

    shape: float
    rate: float

    rules = (POSITIVE, POSITIVE)
    _sufficient = LogGaps

    @property
    def natural(self) -> np.ndarray:
        """`(shape - 1, -rate)`."""
        return vector(self.shape - 1, -self.rate)

    def moments(self) -> np.ndarray:
        """`(digamma(shape) - log(rate), shape / rate)`."""
        digamma = gammas(np.array(self.shape))[1]
        return vector(digamma - np.log(self.rate), self.shape / self.rate)

    def information(self) -> np.ndarray:
        """The covariance of `log x` and `x`."""
        trigamma, scale = gammas(np.array(self.shape))[2], 1 / self.rate
        return matrices.from_lower(vector(trigamma, scale, self.shape * scale * scale))

    def _log_partition(self) -> np.ndarray:
        return gammas(np.array(self.shape))[0] - self.shape * np.log(self.rate)

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return np.hstack([np.log(values), values])

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        yield values > 0, "numbers above 0"

    @classmethod
    def _has_length(cls, length: int) -> bool:
        return length == 2

    @classmethod
    def _from_natural(cls, eta: np.ndarray, n: None) -> Self:
        return cls._of(eta[..., 0] + 1, -eta[..., 1])

    @classmethod
    def _from_gap(cls, mean: np.ndarray, gap: np.ndarray) -> Self:
        shape = gamma_shape(gap)
        return cls._of(shape, shape / mean)

    @classmethod
    def _from_moments(cls, m: np.ndarray, n: None) -> Self:
        return cls._from_gap(m[..., 1], np.log(m[..., 1]) - m[..., 0])

    @classmethod
    def _mle(cls, stats: LogGaps) -> Self:
        return cls._from_gap(stats.mean[:, 0], stats.spread[:, 0])


def require_degrees(owner: str, df: float, size: int) -> None:
    """Refuse degrees of freedom at which a Wishart has no density."""
    if df <= size - 1:
        raise ArgumentError(
            f"{owner} needs df above {size - 1} for a {size} by {size} scale, "
            f"and not {df:g}."
        )


def _squares(values: np.ndarray) -> np.ndarray:
    size = math.isqrt(values.shape[1])
    return values.reshape(-1, size, size)


@dataclass(frozen=True, eq=False)
class Wishart(Distribution):
    """Positive definite matrices with the mean `df * scale`.

    `T` is the lower triangle of `x`, row by row, and then `log det x`.

    Examples
    --------
    >>> Wishart(df=4, scale=[[1.0, 0.5], [0.5, 2.0]]).moments()[:3]
    array([4., 2., 8.])
    """

    df: float
    scale: np.ndarray

    rules = (POSITIVE, MATRIX)
    _sufficient = Means
    _columns = "a column for each entry of a square matrix, row by row"
    _needs = "two different matrices"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_degrees("Wishart", self.df, len(self.scale))

    @property
    def _event(self) -> tuple[int, ...]:
        return self.scale.shape[-2:]

    def _gammas(self) -> np.ndarray:
        """The multivariate log-gamma of `df / 2`, and its first two derivatives."""
        size = self._event[0]
        sums = gammas((vector(self.df) - np.arange(size)) / 2).sum(axis=-1)
        sums[0] += size * (size - 1) / 4 * math.log(math.pi)
        return sums

    @property
    def natural(self) -> np.ndarray:
        """The terms of `-trace(inv(scale) x) / 2`, and then `(df - size - 1) / 2`."""
        linear = matrices.trace_form(matrices.inverse(self.scale))
        return np.concatenate([linear, vector(self.df - self._event[0] - 1) / 2], -1)

    def moments(self) -> np.ndarray:
        """The lower triangle of `df * scale`, and then `E[log det x]`."""
        last = self._gammas()[1] + matrices.log_det(2 * self.scale)
        mean = vector(self.df) * matrices.lower(self.scale)
        return np.concatenate([mean, vector(last)], -1)

    def information(self) -> np.ndarray:
        """The covariance of the lower triangle and `log det x`."""
        inner = vector(self.df)[..., None] * matrices.paired(self.scale, self.scale)
        cross = 2 * matrices.lower(self.scale)[..., None]
        corner = vector(self._gammas()[2])[..., None]
        return np.block([[inner, cross], [cross.mT, corner]])

    def _log_partition(self) -> np.ndarray:
        return self.df / 2 * matrices.log_det(2 * self.scale) + self._gammas()[0]

    @classmethod
    def _summands(cls, values: np.ndarray) -> np.ndarray:
        x = _squares(values)
        return np.column_stack([matrices.lower(x), matrices.log_det(x)])

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return self._summands(values)

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        yield matrices.symmetric(_squares(values)), "symmetric matrices"
        yield matrices.positive_definite(_squares(values)), "positive definite matrices"

    @classmethod
    def _takes(cls, columns: int) -> bool:
        return math.isqrt(columns) ** 2 == columns

    @classmethod
    def _has_length(cls, length: int) -> bool:
        size = math.isqrt(2 * length - 2)
        return size > 0 and size * (size + 1) // 2 + 1 == length

    @classmethod
    def _from_natural(cls, eta: np.ndarray, n: None) -> Self:
        scale = matrices.inverse(matrices.from_trace_form(eta[..., :-1]))
        return cls._of(2 * eta[..., -1] + scale.shape[-1] + 1, scale)

    @classmethod
    def _from_moments(cls, m: np.ndarray, n: None) -> Self:
        mean = matrices.from_lower(m[..., :-1])
        gap = matrices.log_det(mean) - m[..., -1]
        real = gap > 1e-14 * (1 + np.abs(m[..., -1]))  # a smaller gap is rounding
        df = 2 * gamma_shape(np.where(real, gap, 0.0), mean.shape[-1])
        return cls._of(df, mean / df[..., None, None])

    @classmethod
    def _mle(cls, stats: Means) -> Self:
        return cls._from_moments(stats.mean, None)
