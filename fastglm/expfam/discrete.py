"""Distributions of counts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fastglm.errors import ArgumentError, DataError
from fastglm.expfam.distribution import Condition, Distribution, vector
from fastglm.expfam.matrices import outer
from fastglm.expfam.parameters import NOT_NEGATIVE, PROBABILITY, SHARES, TRIALS, brief
from fastglm.expfam.sufficient import SampleSums, Trials
from fastglm.families.multinomial import softmax
from fastglm.kernels.elementary import log

_POINTS = np.arange(-256.0, 256.0)


def _log(x: Any) -> np.ndarray:
    return log(np.array(x, float))


def _log_factorial(x: Any) -> np.ndarray:
    from scipy.special import gammaln

    return gammaln(x + 1.0)


def _times(count: np.ndarray, logarithm: np.ndarray) -> np.ndarray:
    """The product, in which 0 log 0 is 0."""
    return count * np.where(count == 0, 0.0, logarithm)


def _mean_log_factorial(
    mean: np.ndarray,
    variance: np.ndarray,
    log_mass: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """`E[log x!]` of a count whose log probability is `log_mass(x) - log x!` + const.

    The sum covers 16 standard deviations each way. A wide distribution is smooth, so
    evenly spaced counts give the same sum as all of them.
    """
    mean, stride = mean[..., None], np.floor(np.sqrt(variance) / 16)[..., None] + 1
    x = np.floor(mean) + stride * _POINTS
    possible, x = x >= 0, np.maximum(x, 0)
    factorials = _log_factorial(x)
    logs = np.where(possible, log_mass(x) - factorials, -np.inf)
    mass = np.exp(logs - logs.max(axis=-1, keepdims=True))
    # The tangent has mean 0. Without it, rounding in the mass would swamp the sum.
    level = factorials - (x - mean) * np.log1p(mean)
    return (mass * level).sum(axis=-1) / mass.sum(axis=-1)


def _counts(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values == np.floor(values))


@dataclass(frozen=True, eq=False)
class Poisson(Distribution):
    """Counts of events that arrive at a `rate`: `T = x` and `eta = log(rate)`.

    Examples
    --------
    >>> Poisson.from_moments([2.5])
    Poisson(rate=2.5)
    """

    rate: float

    rules = (NOT_NEGATIVE,)
    _sufficient = SampleSums
    _needs = "a finite sum"

    @property
    def natural(self) -> np.ndarray:
        """`log(rate)`."""
        return _log(vector(self.rate))

    def moments(self) -> np.ndarray:
        """The rate."""
        return vector(self.rate)

    def information(self) -> np.ndarray:
        """The rate, as a matrix."""
        return vector(self.rate)[..., None]

    def _log_partition(self) -> np.ndarray:
        return np.asarray(self.rate)

    def _log_base(self, values: np.ndarray) -> np.ndarray:
        return -_log_factorial(values[:, 0])

    def _mean_log_base(self) -> np.ndarray:
        rate = np.asarray(self.rate)
        return -_mean_log_factorial(rate, rate, lambda x: _times(x, self.natural))

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        yield _counts(values), "whole numbers from 0 up"

    @classmethod
    def _from_natural(cls, eta: np.ndarray, n: None) -> Self:
        return cls._of(np.exp(eta[..., 0]))

    @classmethod
    def _from_moments(cls, m: np.ndarray, n: None) -> Self:
        return cls._of(m[..., 0])

    @classmethod
    def _mle(cls, stats: SampleSums) -> Self:
        return cls._from_moments(stats.mean, None)


@dataclass(frozen=True, eq=False)
class _Trials(Distribution):
    """Trials that fall into classes. `T` counts each but the first, the reference."""

    _sufficient: ClassVar[type[SampleSums]] = Trials
    _needs = "at least one trial"

    @property
    def _shares(self) -> np.ndarray:
        """The probability of every class, the reference first."""
        raise NotImplementedError

    @classmethod
    def _from_shares(cls, n: Any, shares: np.ndarray) -> Self:
        raise NotImplementedError

    @property
    def _n(self) -> np.ndarray:
        n = self.parameters.get("n", 1)
        if n is None:
            name = type(self).__name__
            raise ArgumentError(
                f"The rows differed in their trials, so this {name} has no n. "
                f"Choose one with {name}(n, fitted.p)."
            )
        return np.asarray(n, float)

    @property
    def natural(self) -> np.ndarray:
        """The log odds of each class against the reference."""
        logs = _log(self._shares)
        with np.errstate(invalid="ignore"):
            return logs[..., 1:] - logs[..., :1]

    def moments(self) -> np.ndarray:
        """`n p`, for each class but the reference."""
        return self._n[..., None] * self._shares[..., 1:]

    def information(self) -> np.ndarray:
        """`n (diag(p) - p p')`, for each class but the reference."""
        p = self._shares[..., 1:]
        return self.moments()[..., None] * np.eye(p.shape[-1]) - outer(
            self.moments(), p
        )

    def _log_partition(self) -> np.ndarray:
        return -self._n * _log(self._shares[..., 0])

    def _exponent(self, t: np.ndarray) -> np.ndarray:
        # As `counts . log p`, which stays finite where the reference has no share.
        rest = self._n - t.sum(axis=-1)
        rest = np.where(rest > 1e-15 * t.shape[-1] * self._n, rest, 0.0)
        counts = np.concatenate([rest[..., None], t], axis=-1)
        return _times(counts, _log(self._shares)).sum(axis=-1)

    def _log_base(self, values: np.ndarray) -> np.ndarray:
        return _log_factorial(self._n) - _log_factorial(values).sum(axis=1)

    def _mean_log_base(self) -> np.ndarray:
        # Each class's own count is binomial.
        n, p = self._n[..., None, None], self._shares[..., None]

        def log_mass(x: np.ndarray) -> np.ndarray:
            rest = np.maximum(n - x, 0)
            logs = _times(x, _log(p)) + _times(rest, _log(1 - p)) - _log_factorial(rest)
            return np.where(x <= n, logs, -np.inf)

        mean = (n * p)[..., 0]
        each = _mean_log_factorial(mean, mean * (1 - self._shares), log_mass)
        return _log_factorial(self._n) - each.sum(axis=-1)

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        yield _counts(values), "whole numbers from 0 up, within the trials"

    @classmethod
    def _from_natural(cls, eta: np.ndarray, n: int | None) -> Self:
        return cls._from_shares(n, softmax(np.append(0.0, eta)[:, None])[0][:, 0])

    @classmethod
    def _from_moments(cls, m: np.ndarray, n: int | None) -> Self:
        p = m / (n or 1)
        return cls._from_shares(n, np.append(max(1 - p.sum(), 0.0), p))


@dataclass(frozen=True, eq=False)
class Bernoulli(_Trials):
    """One trial that succeeds with probability `p`: `T = x` and `eta = logit(p)`.

    Examples
    --------
    >>> Bernoulli.from_natural([0.0])
    Bernoulli(p=0.5)
    """

    p: float

    rules = (PROBABILITY,)
    _sufficient = SampleSums

    @property
    def _shares(self) -> np.ndarray:
        return vector(1 - self.p, self.p)

    @classmethod
    def _from_shares(cls, n: Any, shares: np.ndarray) -> Self:
        return cls._of(shares[..., 1])

    def _log_base(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(len(values))

    def _mean_log_base(self) -> np.ndarray:
        return np.zeros(())

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        yield (values == 0) | (values == 1), "0 or 1"

    @classmethod
    def _mle(cls, stats: SampleSums) -> Self:
        return cls._of(stats.mean[:, 0])


@dataclass(frozen=True, eq=False)
class Binomial(_Trials):
    """The successes in `n` trials: `T = x` and `eta = logit(p)`.

    Examples
    --------
    >>> Binomial.from_moments([3.0], n=12)
    Binomial(n=12, p=0.25)
    """

    n: int
    p: float

    rules = (TRIALS, PROBABILITY)
    _columns = "two columns, the successes and the failures"

    @property
    def _shares(self) -> np.ndarray:
        return vector(1 - self.p, self.p)

    @classmethod
    def _from_shares(cls, n: Any, shares: np.ndarray) -> Self:
        return cls._of(n, shares[..., 1])

    def _widened(self, x: np.ndarray) -> np.ndarray:
        return np.hstack([x, self._n - x])

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return values[:, :1]

    @classmethod
    def _takes(cls, columns: int) -> bool:
        return columns == 2

    @classmethod
    def _mle(cls, stats: Trials) -> Self:
        return cls._of(stats.trials, stats.shares[:, 0])


@dataclass(frozen=True, eq=False)
class Multinomial(_Trials):
    """The count of each class in `n` trials. The first class is the reference.

    Examples
    --------
    >>> Multinomial(n=8, p=[0.5, 0.25, 0.25]).moments()
    array([2., 2.])
    """

    n: int
    p: np.ndarray

    rules = (TRIALS, SHARES)
    _columns = "a column of counts for each of two or more classes"

    @property
    def _shares(self) -> np.ndarray:
        return self.p / self.p.sum(axis=-1, keepdims=True)

    @classmethod
    def _from_shares(cls, n: Any, shares: np.ndarray) -> Self:
        return cls._of(n, shares)

    @property
    def _event(self) -> tuple[int, ...]:
        return self.p.shape[-1:]

    def _widened(self, x: np.ndarray) -> np.ndarray:
        for row in np.flatnonzero(x.sum(axis=1) != self._n)[:1]:
            raise DataError(
                f"x[{row}] is {brief(x[row])}, but this Multinomial takes counts that "
                f"sum to its {self.n} trials."
            )
        return x

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return values[:, 1:]

    @classmethod
    def _takes(cls, columns: int) -> bool:
        return columns >= 2

    @classmethod
    def _has_length(cls, length: int) -> bool:
        return True

    @classmethod
    def _mle(cls, stats: Trials) -> Self:
        return cls._of(stats.trials, stats.shares)
