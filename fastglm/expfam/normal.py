"""Normal distributions, and their conjugate prior."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.expfam import matrices
from fastglm.expfam.distribution import Distribution, vector
from fastglm.expfam.parameters import MATRIX, NUMBER, POSITIVE, VECTOR, Parameters, Rule
from fastglm.expfam.positive import require_degrees
from fastglm.expfam.sufficient import Covariances


def _require_size(owner: str, mean: np.ndarray, name: str, matrix: np.ndarray) -> None:
    if len(mean) != len(matrix):
        raise ArgumentError(
            f"{owner} needs a row of {name} for each of its {len(mean)} means, "
            f"and not {len(matrix)}."
        )


def _size(length: int) -> int:
    """The `d` at which `d` means and a triangle of products have this length."""
    return (math.isqrt(9 + 8 * length) - 3) // 2


@dataclass(frozen=True, eq=False)
class _Gaussian(Distribution):
    """`T` is `x`, and then the lower triangle of `x x'`."""

    _sufficient = Covariances

    @property
    def _location(self) -> np.ndarray:
        raise NotImplementedError

    @property
    def _cov(self) -> np.ndarray:
        raise NotImplementedError

    @classmethod
    def _from_cov(cls, mean: np.ndarray, cov: np.ndarray) -> Self:
        raise NotImplementedError

    def _moved(self, location: np.ndarray | float) -> Self:
        return self._from_cov(self._location - location, self._cov)

    @property
    def natural(self) -> np.ndarray:
        """`precision @ mean`, and then the terms of `-x' precision x / 2`."""
        precision = matrices.inverse(self._cov)
        linear = np.matvec(precision, self._location)
        return np.concatenate([linear, matrices.trace_form(precision)], -1)

    def moments(self) -> np.ndarray:
        """The mean, and then the lower triangle of `cov + mean mean'`."""
        mean = self._location
        second = matrices.lower(self._cov + matrices.outer(mean, mean))
        return np.concatenate([mean, second], -1)

    def information(self) -> np.ndarray:
        """The covariance of `x` and its products, by Isserlis' theorem."""
        mean, cov = self._location, self._cov
        i, j = np.tril_indices(mean.shape[-1])
        cross = cov[..., i] * mean[..., None, j] + cov[..., j] * mean[..., None, i]
        square = matrices.outer(mean, mean)
        products = matrices.paired(cov, cov + square) + matrices.paired(square, cov)
        return np.block([[cov, cross], [cross.mT, products]])

    def _log_partition(self) -> np.ndarray:
        mean = self._location
        square = np.vecdot(mean, self.natural[..., : mean.shape[-1]])
        return (square + matrices.log_det(self._cov)) / 2

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        i, j = np.tril_indices(values.shape[1])
        return np.hstack([values, values[:, i] * values[:, j]])

    def _mean_log_base(self) -> float:
        return -self._location.shape[-1] / 2 * math.log(2 * math.pi)

    @classmethod
    def _has_length(cls, length: int) -> bool:
        size = _size(length)
        return size * (size + 3) == 2 * length and cls._takes(size)

    @classmethod
    def _from_natural(cls, eta: np.ndarray, n: None) -> Self:
        linear, quadratic = np.split(eta, [_size(eta.shape[-1])], axis=-1)
        cov = matrices.inverse(matrices.from_trace_form(quadratic))
        return cls._from_cov(np.matvec(cov, linear), cov)

    @classmethod
    def _from_moments(cls, m: np.ndarray, n: None) -> Self:
        mean, second = np.split(m, [_size(m.shape[-1])], axis=-1)
        cov = matrices.from_lower(second) - matrices.outer(mean, mean)
        return cls._from_cov(mean, cov)

    @classmethod
    def _mle(cls, stats: Covariances) -> Self:
        cov = matrices.from_lower(stats.spread)
        cov[~matrices.positive_definite(cov)] = np.nan
        return cls._from_cov(stats.mean, cov)


@dataclass(frozen=True, eq=False)
class Normal(_Gaussian):
    """The normal distribution: `T = (x, x ** 2)`.

    Examples
    --------
    >>> Normal.from_moments([2.0, 5.0])
    Normal(mean=2.0, variance=1.0)
    """

    mean: float
    variance: float

    rules = (NUMBER, POSITIVE)

    @property
    def _location(self) -> np.ndarray:
        return vector(self.mean)

    @property
    def _cov(self) -> np.ndarray:
        return vector(self.variance)[..., None]

    @classmethod
    def _from_cov(cls, mean: np.ndarray, cov: np.ndarray) -> Self:
        return cls._of(mean[..., 0], cov[..., 0, 0])


@dataclass(frozen=True, eq=False)
class MultivariateNormal(_Gaussian):
    """Normal vectors: `T` is `x`, and then the lower triangle of `x x'`, row by row.

    Examples
    --------
    >>> MultivariateNormal(mean=[1, 2], cov=[[1, 0], [0, 1]]).moments()
    array([1., 2., 2., 2., 5.])
    """

    mean: np.ndarray
    cov: np.ndarray

    rules = (VECTOR, MATRIX)
    _columns = "a column for each variable"
    _needs = "more rows than columns, and no column that the others determine"

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_size("MultivariateNormal", self.mean, "cov", self.cov)

    @property
    def _location(self) -> np.ndarray:
        return self.mean

    @property
    def _cov(self) -> np.ndarray:
        return self.cov

    @classmethod
    def _from_cov(cls, mean: np.ndarray, cov: np.ndarray) -> Self:
        return cls._of(mean, cov)

    @property
    def _event(self) -> tuple[int, ...]:
        return self.mean.shape[-1:]

    @classmethod
    def _takes(cls, columns: int) -> bool:
        return columns >= 1


@dataclass(frozen=True, eq=False)
class NormalWishart(Parameters):
    """The conjugate prior of a normal's mean and precision.

    The precision is `Wishart(df, scale)`, with the expectation `df * scale`. Given it,
    the mean is normal about `mean`, with `count` times that precision. For `Normal`,
    all four are plain numbers.

    Examples
    --------
    >>> NormalWishart(mean=0, count=1, df=2, scale=0.5)
    NormalWishart(mean=0.0, count=1.0, df=2.0, scale=0.5)
    """

    mean: Any
    count: float
    df: float
    scale: Any

    rules = (VECTOR, POSITIVE, POSITIVE, MATRIX)

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.mean):
            _require_size("NormalWishart", self.mean, "scale", self.scale)
            require_degrees("NormalWishart", self.df, len(self.scale))

    def _rules(self) -> tuple[Rule, ...]:
        plain = np.isscalar(self.mean) or getattr(self.mean, "ndim", None) == 0
        return (NUMBER, POSITIVE, POSITIVE, POSITIVE) if plain else self.rules
