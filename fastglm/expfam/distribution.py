"""The natural form, and all that follows from it for every distribution."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastglm.errors import ArgumentError, DataError
from fastglm.expfam.parameters import TRIALS, VECTOR, Parameters, brief, checked
from fastglm.expfam.sufficient import SufficientStatistics

_LARGEST = 1e150  # so that squares are finite too

# Which cells, or which whole rows, meet a condition of the support; and its wording.
Condition = tuple[np.ndarray, str]


class Fault(NamedTuple):
    """The first value outside a support. Without a column, it is the whole row."""

    row: int
    column: int | None
    wording: str


@dataclass(frozen=True, eq=False)
class Distribution(Parameters):
    """A distribution with the density `h(x) exp(eta . T(x) - A(eta))`.

    Observations run along the first axis of `x`, and one outside the support is a
    `DataError`. The parameters are attributes.

    Examples
    --------
    >>> from fastglm.expfam import Poisson
    >>> calls = Poisson(rate=1.0)
    >>> calls.natural, calls.log_partition(), calls.moments()
    (array([0.]), 1.0, array([1.]))
    >>> calls.logpdf([0, 1])
    array([-1., -1.])
    >>> round(calls.kl(Poisson(rate=2.0)), 4)
    0.3069
    """

    # How rows are summed, what `summarize` calls them, and what an estimate needs.
    _sufficient: ClassVar[type[SufficientStatistics]]
    _columns: ClassVar[str] = "one column"
    _needs: ClassVar[str] = "two different values"

    # What each distribution defines. `values` has the columns that `summarize` reads.

    @property
    def natural(self) -> np.ndarray:
        """The natural parameter `eta`."""
        raise NotImplementedError

    def moments(self) -> np.ndarray:
        """The mean of `T`, which is the gradient of `A`."""
        raise NotImplementedError

    def information(self) -> np.ndarray:
        """The covariance of `T`, which is the Hessian of `A`."""
        raise NotImplementedError

    def _log_partition(self) -> np.ndarray:
        raise NotImplementedError

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return values

    def _log_base(self, values: np.ndarray) -> np.ndarray:
        return np.full(len(values), self._mean_log_base())

    def _mean_log_base(self) -> np.ndarray | float:
        return 0.0

    @classmethod
    def _support(cls, values: np.ndarray) -> Iterator[Condition]:
        return iter(())

    @classmethod
    def _from_natural(cls, eta: np.ndarray, n: Any) -> Self:
        raise NotImplementedError

    @classmethod
    def _from_moments(cls, m: np.ndarray, n: Any) -> Self:
        raise NotImplementedError

    @classmethod
    def _mle(cls, stats: Any) -> Self:
        """Each group's maximum-likelihood estimate, stacked, with NaN where none exists."""
        raise NotImplementedError

    @classmethod
    def _summands(cls, values: np.ndarray) -> np.ndarray:
        """The values of each row that its sufficient statistics sum."""
        return values

    @classmethod
    def _takes(cls, columns: int) -> bool:
        """Whether an observation can have this many columns."""
        return columns == 1

    @classmethod
    def _has_length(cls, length: int) -> bool:
        """Whether `eta` can have this length."""
        return length == 1

    @property
    def _event(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    # Two steps that some distributions take in another way, to keep their digits

    def _exponent(self, t: np.ndarray) -> np.ndarray:
        """`eta . t - A`, where an infinite `eta` times a `t` of 0 counts as 0."""
        return (np.where(t == 0, 0.0, self.natural) * t).sum(-1) - self._log_partition()

    @property
    def _location(self) -> np.ndarray | float:
        """The point that a location family moves to 0."""
        return 0.0

    def _moved(self, location: np.ndarray | float) -> Self:
        """The distribution of `x - location`."""
        return self

    # What follows from the natural form, for every distribution

    def log_partition(self) -> float:
        """`A(eta)`, which makes the density integrate to one."""
        return _plain(self._log_partition())

    def statistics(self, x: ArrayLike) -> np.ndarray:
        """`T(x)`, with a row for each observation."""
        return self._statistics(self._values(x))

    def log_base(self, x: ArrayLike) -> np.ndarray:
        """`log h(x)` for each observation."""
        return self._log_base(self._values(x))

    def logpdf(self, x: ArrayLike) -> np.ndarray:
        """The log density, or log probability, of each observation."""
        values = self._values(x) - self._location
        exponent = self._moved(self._location)._exponent(self._statistics(values))
        return self._log_base(values) + exponent

    def entropy(self) -> float:
        """`A - eta . E[T] - E[log h]`, in nats."""
        own = self._moved(self._location)
        return _plain(0.0 - own._exponent(own.moments()) - own._mean_log_base())

    def kl(self, other: Self) -> float:
        """The divergence `E[log p - log q]` from this one to `other`, in nats."""
        if type(other) is not type(self) or other._space != self._space:
            raise ArgumentError(
                f"A divergence needs two {type(self).__name__} distributions with the "
                f"same dimension and trials, and not {brief(self)} and {brief(other)}."
            )
        p, q = self._moved(self._location), other._moved(self._location)
        mean = p.moments()
        return _plain(np.maximum(p._exponent(mean) - q._exponent(mean), 0.0))

    @classmethod
    def from_natural(cls, eta: ArrayLike, n: int | None = None) -> Self:
        """The member with this natural parameter, and `n` trials if it has any."""
        return cls._converted("eta", eta, n)

    @classmethod
    def from_moments(cls, m: ArrayLike, n: int | None = None) -> Self:
        """The member with `E[T] = m`, which has the most entropy relative to `h`."""
        return cls._converted("m", m, n)

    @classmethod
    def _converted(cls, label: str, given: Any, n: int | None) -> Self:
        name = cls.__name__
        if cls.rules[0] is TRIALS:
            n = checked(name, "n", n, TRIALS)
        elif n is not None:
            raise ArgumentError(f"{name} has no trials: leave out n.")
        vector = checked(name, label, [given] if np.isscalar(given) else given, VECTOR)
        if not cls._has_length(len(vector)):
            raise ArgumentError(f"No {name} has an {label} of length {len(vector)}.")
        convert = cls._from_natural if label == "eta" else cls._from_moments
        try:
            with np.errstate(all="ignore"):
                return replace(convert(vector, n))  # which checks the parameters
        except (ArgumentError, np.linalg.LinAlgError) as error:
            raise ArgumentError(
                f"No {name} has {label} = {brief(vector)}. {error}"
            ) from None

    @property
    def _space(self) -> tuple[Any, ...]:
        return self._event, self.parameters.get("n")

    @classmethod
    def _fault(cls, values: np.ndarray) -> Fault | None:
        """The first value that breaks a condition of the support, if any does."""
        if not -_LARGEST < values.min(initial=0) <= values.max(initial=0) < _LARGEST:
            return _first(np.abs(values) < _LARGEST, "finite numbers below 1e150")
        for holds, wording in cls._support(values):
            if not holds.all():
                return _first(holds, wording)
        return None

    def _widened(self, x: np.ndarray) -> np.ndarray:
        """Observations as the columns that `summarize` would read."""
        return x

    def _values(self, x: ArrayLike) -> np.ndarray:
        """Checked observations, one in each row. A lone observation is one row."""
        name, event = type(self).__name__, self._event
        try:
            array = np.array(x, dtype=float)
        except (TypeError, ValueError):
            raise DataError(f"{name} takes numbers, and not {brief(x)}.") from None
        if array.shape == event:
            array = array[None]
        if array.shape[1:] != event or not array.ndim:
            raise DataError(
                f"This {name} takes observations of shape {event} along the first "
                f"axis, but x has the shape {array.shape}."
            )
        values = self._widened(array.reshape(len(array), math.prod(event)))
        if fault := self._fault(values):
            raise DataError(
                f"x[{fault.row}] is {brief(array[fault.row])}, but {name} takes "
                f"{fault.wording}."
            )
        return values


def _first(holds: np.ndarray, wording: str) -> Fault:
    row, *column = map(int, np.unravel_index(holds.argmin(), holds.shape))
    return Fault(row, column[0] if column else None, wording)


def _plain(value: np.ndarray) -> Any:
    return float(value) if np.ndim(value) == 0 else value


def vector(*entries: Any) -> np.ndarray:
    """Scalar parameters side by side, on a new last axis."""
    return np.stack(entries, axis=-1, dtype=float)
