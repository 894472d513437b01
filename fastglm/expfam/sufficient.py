"""Sufficient statistics by group, in forms that merge without losing digits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from fastglm.jit import ordered_kernel
from fastglm.kernels.groups import sum_rows

_NO_SPREAD, _SQUARES, _PRODUCTS, _LOG_GAPS = range(4)
# Below this, u - log(1 + u) loses three digits, and four terms of its series lose fewer.
_SERIES_BELOW = 1e-3


@dataclass(frozen=True, eq=False)
class SufficientStatistics:
    """A row of `state` for each group, which starts with its weight.

    One row keeps a group's sums in one cache line.
    """

    state: np.ndarray

    @classmethod
    def of(
        cls,
        codes: np.ndarray,
        groups: int,
        values: np.ndarray,
        weights: np.ndarray | None,
    ) -> Self:
        """The sums of the rows of `values`, each of which `codes` puts in a group."""
        raise NotImplementedError

    @classmethod
    def pool(cls, codes: np.ndarray, groups: int, state: np.ndarray) -> np.ndarray:
        """The state of the larger groups that `codes` puts the rows of `state` in."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The number of values summed for each row."""
        raise NotImplementedError

    @property
    def weight(self) -> np.ndarray:
        """Each group's rows, counted by their weights."""
        return self.state[:, 0]


class SampleSums(SufficientStatistics):
    """Plain sums, which are exact for counts."""

    @classmethod
    def of(
        cls,
        codes: np.ndarray,
        groups: int,
        values: np.ndarray,
        weights: np.ndarray | None,
    ) -> Self:
        """The weighted sums."""
        return cls(_totals(codes, groups, values, weights))

    @classmethod
    def pool(cls, codes: np.ndarray, groups: int, state: np.ndarray) -> np.ndarray:
        """The sums of the sums."""
        return sum_rows(codes, groups, state)

    @property
    def size(self) -> int:
        """The number of values summed for each row."""
        return int(self.state.shape[1]) - 1

    @property
    def totals(self) -> np.ndarray:
        """Each group's sum of each value."""
        return self.state[:, 1 : 1 + self.size]

    @property
    def mean(self) -> np.ndarray:
        """Each group's mean of each value."""
        return self.totals / self.weight[:, None]


class Trials(SampleSums):
    """Sums of counts by class, and last the trials, if all of a group's rows agree."""

    @classmethod
    def of(
        cls,
        codes: np.ndarray,
        groups: int,
        values: np.ndarray,
        weights: np.ndarray | None,
    ) -> Self:
        """The weighted sums, and the rows' trials."""
        trials = _agreed(codes, groups, np.einsum("ij->i", values))
        state = np.column_stack([_totals(codes, groups, values, weights), trials])
        return cls(state)

    @classmethod
    def pool(cls, codes: np.ndarray, groups: int, state: np.ndarray) -> np.ndarray:
        """The sums of the sums, and the trials on which they agree."""
        pooled = sum_rows(codes, groups, state)
        pooled[:, -1] = _agreed(codes, groups, state[:, -1].copy())
        return pooled

    @property
    def size(self) -> int:
        """The number of classes."""
        return int(self.state.shape[1]) - 2

    @property
    def trials(self) -> np.ndarray:
        """The trials of each of a group's rows, or NaN if they differ."""
        return self.state[:, -1]

    @property
    def shares(self) -> np.ndarray:
        """Each class's share of all of a group's trials."""
        return self.totals / self.totals.sum(axis=1, keepdims=True)


class Means(SufficientStatistics):
    """Means, each as one of the group's own values plus an offset from it.

    Subclasses add a spread about the mean. The spread of a union is that within its
    parts plus that of their means, so rows and groups are pooled by the same loops.
    """

    form: ClassVar[int] = _NO_SPREAD

    @classmethod
    def _spreads(cls, size: int) -> int:
        """The number of spreads of `size` values."""
        return (0, size, size * (size + 1) // 2, size)[cls.form]

    @cached_property
    def size(self) -> int:
        """The number of values summed for each row."""
        width = self.state.shape[1]
        return next(n for n in range(width) if 1 + 2 * n + self._spreads(n) == width)

    @classmethod
    def _about_means(
        cls,
        codes: np.ndarray,
        groups: int,
        points: np.ndarray,
        shifts: np.ndarray | None,
        weights: np.ndarray | None,
    ) -> Self:
        size = points.shape[1]
        spreads = cls._spreads(size)
        state = np.zeros((groups, 1 + 2 * size + spreads))
        _add_means(codes, points, shifts, weights, state)
        if spreads:
            _add_spreads(codes, points, shifts, weights, cls.form, state)
        return cls(state)

    @classmethod
    def of(
        cls,
        codes: np.ndarray,
        groups: int,
        values: np.ndarray,
        weights: np.ndarray | None,
    ) -> Self:
        """The means, and the spreads about them."""
        return cls._about_means(codes, groups, values, None, weights)

    @classmethod
    def pool(cls, codes: np.ndarray, groups: int, state: np.ndarray) -> np.ndarray:
        """The spreads between the groups' means, plus those within them."""
        parts = cls(state)
        means = parts.origin.copy(), parts.offset.copy(), parts.weight.copy()
        pooled, at = cls._about_means(codes, groups, *means).state, 1 + 2 * parts.size
        pooled[:, at:] += sum_rows(codes, groups, state[:, at:].copy())
        return pooled

    @property
    def origin(self) -> np.ndarray:
        """The values of one of each group's rows, from which the rest are measured."""
        return self.state[:, 1 : 1 + self.size]

    @property
    def offset(self) -> np.ndarray:
        """Each group's mean, less its origin."""
        return self.state[:, 1 + self.size : 1 + 2 * self.size]

    @property
    def mean(self) -> np.ndarray:
        """Each group's mean of each value."""
        return self.origin + self.offset

    @property
    def spread(self) -> np.ndarray:
        """Each group's mean spread, which is exactly 0 if its rows are all equal."""
        return self.state[:, 1 + 2 * self.size :] / self.weight[:, None]


class Variances(Means):
    """Means, with each value's variance as the spread."""

    form = _SQUARES


class Covariances(Means):
    """Means, with the lower triangle of the covariance as the spread."""

    form = _PRODUCTS


class LogGaps(Means):
    """Means of positive values, with `log(mean(x)) - mean(log x)` as the spread."""

    form = _LOG_GAPS


@ordered_kernel
def _totals(
    codes: np.ndarray, groups: int, values: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    out = np.zeros((groups, 1 + values.shape[1]))
    for r in range(len(codes)):
        g, w = codes[r], 1.0 if weights is None else weights[r]
        out[g, 0] += w
        for j in range(values.shape[1]):
            out[g, 1 + j] += w * values[r, j]
    return out


@ordered_kernel
def _agreed(codes: np.ndarray, groups: int, trials: np.ndarray) -> np.ndarray:
    """The trials that all of a group's rows have, or NaN if they differ."""
    out = np.full(groups, -1.0)
    for r in range(len(codes)):
        known = out[codes[r]]
        out[codes[r]] = trials[r] if known == -1.0 or known == trials[r] else np.nan
    return out


@ordered_kernel
def _add_means(
    codes: np.ndarray,
    points: np.ndarray,
    shifts: np.ndarray | None,
    weights: np.ndarray | None,
    state: np.ndarray,
) -> None:
    """Set each group's weight, origin and offset, from rows at `points + shifts`."""
    size = points.shape[1]
    for r in range(len(codes)):
        g, w = codes[r], 1.0 if weights is None else weights[r]
        first = state[g, 0] == 0.0
        state[g, 0] += w
        for j in range(size):
            if first:
                state[g, 1 + j] = points[r, j]
            shift = 0.0 if shifts is None else shifts[r, j]
            state[g, 1 + size + j] += w * ((points[r, j] - state[g, 1 + j]) + shift)
    for g in range(len(state)):
        for j in range(size):
            state[g, 1 + size + j] /= state[g, 0]


@ordered_kernel
def _add_spreads(
    codes: np.ndarray,
    points: np.ndarray,
    shifts: np.ndarray | None,
    weights: np.ndarray | None,
    form: int,
    state: np.ndarray,
) -> None:
    """Add each row's weighted deviation from its group's mean, in the given form."""
    size = points.shape[1]
    errors = np.empty(size)
    for r in range(len(codes)):
        g, w = codes[r], 1.0 if weights is None else weights[r]
        at = 1 + 2 * size
        for j in range(size):
            origin, offset = state[g, 1 + j], state[g, 1 + size + j]
            shift = 0.0 if shifts is None else shifts[r, j]
            error = (points[r, j] - origin) + (shift - offset)
            if form == _LOG_GAPS:
                # u - log(1 + u), by its series where the two would cancel
                u = error / (origin + offset)
                if abs(u) < _SERIES_BELOW:
                    term = u * u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u / 5)))
                else:
                    term = u - math.log((points[r, j] + shift) / (origin + offset))
            else:
                term = error * error
            if form == _PRODUCTS:
                errors[j] = error
                for k in range(j):
                    state[g, at + k] += w * error * errors[k]
                at += j
            state[g, at] += w * term
            at += 1
