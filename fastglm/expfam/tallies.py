"""Sufficient statistics by group, in forms that merge without losing digits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from fastglm.jit import ordered_kernel

_NO_SPREAD, _SQUARES, _PRODUCTS, _LOG_GAPS = range(4)


@dataclass(frozen=True, eq=False)
class Tally:
    """A row of `state` for each group, which starts with its weight.

    One row keeps a group's sums in one cache line. `size` counts the values summed.
    """

    state: np.ndarray
    size: int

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

    def pooled(self, codes: np.ndarray, groups: int) -> Self:
        """The sums of the larger groups that `codes` puts these in."""
        raise NotImplementedError

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The groups of all the parts, one after another."""
        return cls(np.concatenate([part.state for part in parts]), parts[0].size)

    def take(self, order: np.ndarray) -> Self:
        """The groups in another order."""
        return replace(self, state=self.state[order])

    @property
    def weight(self) -> np.ndarray:
        """Each group's rows, counted by their weights."""
        return self.state[:, 0]


class Totals(Tally):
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
        return cls(_totals(codes, groups, values, weights), values.shape[1])

    def pooled(self, codes: np.ndarray, groups: int) -> Self:
        """The sums of the sums."""
        return replace(
            self, state=_totals(codes, groups, self.state, None)[:, 1:].copy()
        )

    @property
    def totals(self) -> np.ndarray:
        """Each group's sum of each value."""
        return self.state[:, 1 : 1 + self.size]

    @property
    def mean(self) -> np.ndarray:
        """Each group's mean of each value."""
        return self.totals / self.weight[:, None]


class Trials(Totals):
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
        return cls(state, values.shape[1])

    def pooled(self, codes: np.ndarray, groups: int) -> Self:
        """The sums of the sums, and the trials on which they agree."""
        pooled = super().pooled(codes, groups)
        pooled.state[:, -1] = _agreed(codes, groups, self.trials.copy())
        return pooled

    @property
    def trials(self) -> np.ndarray:
        """The trials of each of a group's rows, or NaN if they differ."""
        return self.state[:, -1]

    @property
    def shares(self) -> np.ndarray:
        """Each class's share of all of a group's trials."""
        return self.totals / self.totals.sum(axis=1, keepdims=True)


class Means(Tally):
    """Means, each as one of the group's own values plus an offset from it.

    Subclasses add a spread about the mean. The spread of a union is that within its
    parts plus that of their means, so rows and groups are pooled by the same loops.
    """

    form: ClassVar[int] = _NO_SPREAD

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
        spreads = (0, size, size * (size + 1) // 2, size)[cls.form]
        state = np.zeros((groups, 1 + 2 * size + spreads))
        _add_means(codes, points, shifts, weights, state)
        if spreads:
            _add_spreads(codes, points, shifts, weights, cls.form, state)
        return cls(state, size)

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

    def pooled(self, codes: np.ndarray, groups: int) -> Self:
        """The spreads between the groups' means, plus those within them."""
        parts = self.origin.copy(), self.offset.copy(), self.weight.copy()
        pooled, at = self._about_means(codes, groups, *parts), 1 + 2 * self.size
        within = _totals(codes, groups, self.state[:, at:].copy(), None)
        pooled.state[:, at:] += within[:, 1:]
        return pooled

    @property
    def origin(self) -> np.ndarray:
        """One row of each group."""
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
                if abs(u) < 1e-3:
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
