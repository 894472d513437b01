"""Cumulative link models for ordered classes (McCullagh, 1980)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from fastglm.errors import ArgumentError, DataError
from fastglm.families.base import Family, RowTerms
from fastglm.families.links import LINKS, Link
from fastglm.families.sql import Sql
from fastglm.kernels.elementary import exp, log
from fastglm.kernels.losses import logistic_derivatives, logistic_loss

# A row's curvature has an entry for each pair of thresholds, which bounds their number.
MOST_CLASSES = 100
# The outer bounds of the first and last classes. Unlike infinity, 0 times this is 0.
_UNBOUNDED = 1e150
# The starting share of a class that the sample lacks.
_LEAST_SHARE = 1e-9


class _Interval(NamedTuple):
    """`-log(F(upper) - F(lower))`, and its derivatives by the two bounds.

    The first axis of `gradient` and `row_sums` is (lower, upper). The Hessian is
    `diag(row_sums) + coupling * [[1, -1], [-1, 1]]`. The predictor moves both bounds
    together, so `coupling`, which is huge for a narrow class, never has to cancel.
    """

    loss: np.ndarray
    gradient: np.ndarray
    row_sums: np.ndarray
    coupling: np.ndarray


def _logistic_interval(
    bounds: np.ndarray, eta: np.ndarray, classes: np.ndarray
) -> _Interval:
    """From `F(b) - F(a) = F(b) (1 - F(a)) (1 - exp(a - b))`: two logistic losses."""
    width = np.diff(bounds)
    odds = 1 / np.expm1(np.minimum(width, math.log(_UNBOUNDED)))
    odds[[0, -1]] = 0
    ends = np.array([bounds[:-1].take(classes), bounds[1:].take(classes)])
    ends -= eta
    outcomes, out = np.ones(ends.shape), np.empty((4, ends.size))
    outcomes[0] = 0
    logistic_derivatives(outcomes.ravel(), ends.ravel(), out[:3])
    logistic_loss(outcomes.ravel(), ends.ravel(), out[2], out[3])
    gradient, curvature, _, losses = out.reshape(4, *ends.shape)
    own_odds = odds.take(classes)
    gradient[0] += own_odds
    gradient[1] -= own_odds
    loss = losses[0] + losses[1] + np.log1p(odds).take(classes)
    return _Interval(loss, gradient, curvature, own_odds * (1 + own_odds))


def _interval(
    link: Link, bounds: np.ndarray, eta: np.ndarray, classes: np.ndarray
) -> _Interval:
    """From the smaller tail `T`, as `T(near) (1 - T(far) / T(near))`, which never underflows."""
    ends = np.array([bounds[:-1].take(classes), bounds[1:].take(classes)]) - eta
    first, last = classes == 0, classes == len(bounds) - 2
    left = first | (~last & (ends.sum(axis=0) < 0))
    ends = np.where(left, ends[::-1], ends)  # now (near, far)
    ends[1] = np.where(first | last, ends[0], ends[1])
    tails = link.tails(ends)
    log_tail = np.where(left, tails.log_p, tails.log_q)
    derivative = np.where(left, tails.reversed_hazard, -tails.hazard)  # of `log_tail`
    curvature = np.where(left, *link.tail_curvatures(ends, tails))
    log_ratio = np.where(first | last, -np.inf, log_tail[1] - log_tail[0])
    # Far enough out, both bounds round to one, and the class has no probability.
    odds = exp(log_ratio) / np.abs(np.expm1(log_ratio))
    shares = np.array([1 + odds, -odds])
    variance = odds * (1 + odds)
    gradient = -shares * derivative
    row_sums = shares * curvature + variance * derivative * (
        derivative - derivative[::-1]
    )
    return _Interval(
        log(shares[0]) - log_tail[0],
        np.where(left, gradient[::-1], gradient),
        np.where(left, row_sums[::-1], row_sums),
        variance * derivative[0] * derivative[1],
    )


def _by_threshold(weights: np.ndarray, by_bound: np.ndarray) -> np.ndarray:
    """Each threshold's total, as the lower bound of one class and the upper of another.

    `weights` has a row for each class, and `by_bound` one for them all or one for each.
    """
    lower, upper = (np.broadcast_to(values, weights.shape) for values in by_bound)
    return weights[1:] * lower[1:] + weights[:-1] * upper[:-1]


@dataclass(frozen=True)
class Ordinal(Family):
    """Ordered classes, with `P(y <= k) = F(threshold_k - x'b)`.

    The intercept is the first threshold, negated. The other thresholds are measured from
    it, and a fit estimates these `distances` with the coefficients.
    """

    classes: int = 3
    distances: tuple[float, ...] | None = None

    name: ClassVar[str] = "ordinal"
    default_link: ClassVar[str] = "logit"
    columns: ClassVar[tuple[int, float]] = (1, math.inf)
    counts_trials: ClassVar[bool] = True
    is_multiclass: ClassVar[bool] = True
    is_ordinal: ClassVar[bool] = True
    can_separate: ClassVar[bool] = True
    counts_auxiliary: ClassVar[bool] = True
    information: ClassVar[str] = "observed"
    bounds: ClassVar[tuple[float, float]] = (0.0, 1.0)

    def __post_init__(self) -> None:
        given = self.distances
        if given is not None and not (
            len(given) == self.classes - 2 and (np.diff([0, *given]) >= 0).all()
        ):
            raise ArgumentError(
                f"{self.classes} classes need {self.classes - 2} distances that rise "
                f"from 0, and not {given}."
            )
        super().__post_init__()

    def accepts(self, link: str) -> bool:
        """The quantile functions of distributions on the whole line."""
        return None not in LINKS[link].ends

    @property
    def auxiliary(self) -> int:
        """The distances, until they are `fitted`."""
        return self.classes - 2 if self.distances is None else 0

    @property
    def auxiliary_in_mean(self) -> int:
        """The distances."""
        return self.classes - 2

    @property
    def convex(self) -> bool:
        """Where the link's density is log-concave (Pratt, 1981)."""
        return self.function.log_concave

    @property
    def curvatures(self) -> tuple[str, ...]:
        """The expected Hessian is needed only where the observed one may be indefinite."""
        return ("observed",) if self.convex else ("observed", "expected")

    def sized(self, classes: int, symmetric: bool = False) -> Self:
        """The family for this many classes, with its distances to be estimated."""
        if classes > MOST_CLASSES:
            raise DataError(
                f"The response has {classes:,} classes, and the ordinal family takes at "
                f"most {MOST_CLASSES}. Round it into fewer, or model it as a number."
            )
        return replace(self, classes=classes, distances=None)

    def fitted(self, auxiliary: np.ndarray) -> Self:
        """The family with its distances given."""
        if self.distances is not None:
            return self
        return replace(self, distances=tuple(map(float, auxiliary)))

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The thresholds that give each class its share."""
        cumulative = np.cumsum(mean + _LEAST_SHARE)
        first, *others = self.function.forward(cumulative[:-1] / cumulative[-1])
        return np.append(-first, np.array(others[: self.auxiliary]) - first)

    # The mean

    @property
    def _thresholds(self) -> np.ndarray:
        """The thresholds, less the first."""
        assert self.distances is not None or self.classes == 2
        return np.array([0.0, *(self.distances or ())])

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The probability of every class, as a difference of the smaller tails."""
        link, ends = self.function, self._thresholds[:, None] - eta
        below, above = link.mean(ends), link.complement(ends)
        middle = np.where(
            below[:-1] < 0.5, np.diff(below, axis=0), above[:-1] - above[1:]
        )
        return np.vstack([below[0], middle, above[-1]])

    def _chain(self, by_bound: np.ndarray) -> np.ndarray:
        """From a derivative of `F` at each threshold to those of the classes' probabilities."""
        differences = -np.diff(np.eye(self.classes))
        out = differences[:, :, None] * by_bound
        out[:, 0] = -differences @ by_bound
        return out

    def mean_jacobian(self, eta: np.ndarray) -> np.ndarray:
        """By the predictor, and then by each distance."""
        return self._chain(self.function.derivative(self._thresholds[:, None] - eta))

    def mean_hessian_product(self, eta: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The derivative of `mean_jacobian` as the predictor moves by `vector`."""
        second = self.function.second_derivative(self._thresholds[:, None] - eta)
        return self._chain(-second * vector)

    def inverse_link_sql(self, sql: Sql, eta: str) -> list[str]:
        """The probability of every class, as `mean` finds it."""
        link = self.function
        ends = [sql.number(threshold) for threshold in self._thresholds]

        def between(lower: str, upper: str) -> str:
            def body(names: list[str]) -> str:
                a, b = f"({lower} - {names[0]})", f"({upper} - {names[0]})"
                left = f"{link.mean_sql(sql, b)} - {link.mean_sql(sql, a)}"
                right = f"{link.complement_sql(sql, a)} - {link.complement_sql(sql, b)}"
                return sql.case([(f"{a} < 0", left)], right)

            return sql.let([eta], body)

        return [
            link.mean_sql(sql, f"({ends[0]} - {eta})"),
            *map(between, ends, ends[1:]),
            link.complement_sql(sql, f"({ends[-1]} - {eta})"),
        ]

    # Rows

    def _intervals(
        self, bounds: np.ndarray, eta: np.ndarray, classes: np.ndarray
    ) -> _Interval:
        if self.link == "logit":
            return _logistic_interval(bounds, eta, classes)
        return _interval(self.function, bounds, eta, classes)

    def _hessian(
        self, weights: np.ndarray, row_sums: np.ndarray, coupling: np.ndarray
    ) -> np.ndarray:
        """The classes' Hessians by the predictor and the distances, times their `weights`."""
        if not self.auxiliary:
            return (weights * row_sums.sum(axis=0)).sum(axis=0)[None]
        totals, coupling = _by_threshold(weights, row_sums), weights * coupling
        out = np.zeros((len(totals) * (len(totals) + 1) // 2, weights.shape[1]))
        out[0] = totals.sum(axis=0)
        for j in range(1, len(totals)):
            row = out[j * (j + 1) // 2 :]
            row[j - 1] = -coupling[j]
            row[0] = -totals[j]  # for j = 1, this replaces the first threshold's entry
            row[j] = totals[j] + coupling[j] + coupling[j + 1]
        return out

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """The negative log-likelihood, for `y` with a single 1 in each column."""
        distances = auxiliary if self.distances is None else self.distances
        bounds = np.array([-_UNBOUNDED, 0.0, *distances, _UNBOUNDED])
        if not (np.diff(bounds) > 0).all():
            bounds[:] = np.nan
        classes = np.einsum("k,kr->r", np.arange(len(y), dtype=float), y).astype(
            np.intp
        )
        own = self._intervals(bounds, eta[0], classes)
        gradient = _by_threshold(y[: 2 + self.auxiliary], own.gradient)
        gradient[0] = -own.gradient.sum(axis=0)

        def expected() -> np.ndarray:
            every_class = np.broadcast_to(np.arange(len(y))[:, None], y.shape)
            each = self._intervals(bounds, eta[0], every_class)
            chance = exp(-each.loss)
            score = np.where(chance == 0, 0, each.gradient)
            return self._hessian(
                chance, score * score.sum(axis=0), -score[0] * score[1]
            )

        return RowTerms(
            lambda: own.loss,
            gradient,
            lambda: self._hessian(y, own.row_sums, own.coupling),
            expected,
        )

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """Half the deviance, negated: a saturated model gives each row probability 1."""
        return -deviance / 2

    def limit_sides(self, y: np.ndarray) -> np.ndarray:
        """Only the first and the last class become certain at an infinite predictor."""
        return (y[-1] - y[0]).astype(np.int8)
