"""Softmax regression, and the mean that it shares with the Dirichlet family."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from fastglm.families.base import RECESSION_THRESHOLD, Family, RowTerms, Weights
from fastglm.families.binomial import relative_entropy, saturated_multinomial
from fastglm.families.links import LIMIT_ETA
from fastglm.families.sql import Sql, SqlPredictors
from fastglm.kernels.elementary import exp, log
from fastglm.kernels.losses import softmax_terms

# A class whose predictor trails the best by this much was ruled out by an earlier limit.
_RULED_OUT = LIMIT_ETA - 1
# In SQL, the predictor of such a class, and the greatest log odds that EXP is given.
_SQL_RULED_OUT, _SQL_MOST_LOG_ODDS = -1e30, 700
# The starting share of a class that the sample lacks.
_LEAST_SHARE = 1e-9
# Subtracting a greater share than this from 1 loses more than two digits.
_DOMINANT = 0.99


def softmax(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares `exp(eta) / sum(exp(eta))` down each column, and their logarithms."""
    logs = eta - eta.max(axis=0)
    shares = exp(logs)
    total = shares.sum(axis=0)
    shares *= 1 / total
    logs -= log(total)
    return shares, logs


def complements(shares: np.ndarray) -> np.ndarray:
    """`1 - shares`. For a share near 1, that is the sum of the others in its column."""
    out, dominant = 1 - shares, shares > _DOMINANT
    if dominant.any():
        np.copyto(out, np.where(dominant, 0, shares).sum(axis=0), where=dominant)
    return out


def lower_triangle(
    left: np.ndarray, right: np.ndarray, diagonal: np.ndarray
) -> np.ndarray:
    """The matrix with this diagonal and `left right'` below it, a row for each pair."""
    out, at = np.empty((len(left) * (len(left) + 1) // 2, left.shape[1])), 0
    for i in range(len(left)):
        np.multiply(left[i], right[:i], out=out[at : at + i])
        out[at + i] = diagonal[i]
        at += i + 1
    return out


def _share_sql(sql: Sql, log_odds: Sequence[str]) -> str:
    """A class's share, given the log odds of each other class against it."""
    most = _SQL_MOST_LOG_ODDS
    odds = [f"EXP({sql.clip(value, -most, most)})" for value in log_odds]
    return f"(1 / {sql.total(['1', *odds])})"


def _limiting_share_sql(
    sql: Sql, etas: Sequence[str], moves: Sequence[Sequence[str]], own: int
) -> str:
    """The share of class `own` at the limits, as `Multinomial.at_limit` finds it."""
    ruled_out = sql.number(_SQL_RULED_OUT)

    def leading(values: list[str], margin: float, among: Sequence[str]) -> list[str]:
        """`among`, with the classes ruled out whose values trail the best by the margin."""
        bound = f"GREATEST({', '.join(values)}) - {sql.number(margin)}"
        return [
            sql.case([(f"{value} < {bound}", ruled_out)], kept)
            for value, kept in zip(values, among)
        ]

    def from_limit(limit: int, eta: list[str]) -> str:
        """The share, given the predictors after the limits before this one."""
        if limit == len(moves):
            others = eta[:own] + eta[own + 1 :]
            return _share_sql(sql, [f"{other} - {eta[own]}" for other in others])
        return sql.let(
            leading(eta, _RULED_OUT, moves[limit]),
            lambda move: sql.let(
                leading(move, RECESSION_THRESHOLD, eta),
                lambda left: from_limit(limit + 1, left),
            ),
        )

    return sql.let(etas, lambda eta: from_limit(0, eta))


@dataclass(frozen=True)
class SoftmaxFamily(Family):
    """A family whose mean is the softmax of a predictor for each class.

    With one predictor fewer than classes, the first class has a predictor of zero.
    """

    classes: int = 3

    is_multiclass: ClassVar[bool] = True

    def _every_class(self, eta: np.ndarray) -> np.ndarray:
        """The predictors with a row for every class, the reference included."""
        if self.predictors == self.classes:
            return eta
        return np.vstack([np.zeros_like(eta[0]), eta])

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The share of every class."""
        return softmax(self._every_class(eta))[0]

    def mean_jacobian(self, eta: np.ndarray) -> np.ndarray:
        """`diag(p) - p p'`, less the reference's column."""
        p, own = self.mean(eta), slice(-self.predictors, None)
        return p[:, None] * (np.eye(self.classes)[:, own, None] - p[own])

    def mean_hessian_product(self, eta: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """`diag(d) - d p' - p d'`, where `d` is the change in `p` along `vector`."""
        p, own = self.mean(eta), slice(-self.predictors, None)
        vector = self._every_class(vector)
        change = p * (vector - (p * vector).sum(axis=0))
        identity = np.eye(self.classes)[:, own, None]
        return change[:, None] * (identity - p[own]) - p[:, None] * change[own]

    def mean_sql(self, sql: Sql, predictors: SqlPredictors) -> list[str]:
        """Each class's share. An offset adds the same to all, and cancels."""
        coefficients = self._every_class(predictors.coefficients)

        def written(rows: np.ndarray) -> list[str]:
            return [predictors.linear(row) for row in rows]

        if predictors.recession:
            etas = written(coefficients)
            moves = [
                written(self._every_class(limit)) for limit in predictors.recession
            ]
            return [
                _limiting_share_sql(sql, etas, moves, own) for own in range(len(etas))
            ]
        return [
            _share_sql(sql, written(np.delete(coefficients, own, axis=0) - row))
            for own, row in enumerate(coefficients)
        ]


@dataclass(frozen=True)
class Multinomial(SoftmaxFamily):
    """One of several classes, from a column of labels or from `cbind` counts.

    The first class is the reference, with a predictor of zero, unless the family is
    `symmetric`, as it is in a penalised fit.
    """

    symmetric: bool = False

    name: ClassVar[str] = "multinomial"
    default_link: ClassVar[str] = "logit"
    canonical_link: ClassVar[str] = "logit"
    columns: ClassVar[tuple[int, float]] = (1, math.inf)
    counts_trials: ClassVar[bool] = True
    can_separate: ClassVar[bool] = True
    convex: ClassVar[bool] = True

    def accepts(self, link: str) -> bool:
        """The logit alone."""
        return link == "logit"

    @property
    def predictors(self) -> int:
        """One for each class but the reference."""
        return self.classes if self.symmetric else self.classes - 1

    def sized(self, classes: int, symmetric: bool = False) -> Self:
        """The family for this many classes."""
        return replace(self, classes=classes, symmetric=symmetric)

    def _relative(self, eta: np.ndarray) -> np.ndarray:
        """The inverse of `_every_class`."""
        return eta if self.symmetric else eta[1:] - eta[0]

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The logarithms of the classes' shares."""
        return self._relative(np.log(mean + _LEAST_SHARE))

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """The cross-entropy, whose Hessian is `diag(p) - p p'`."""
        out, cross_entropy = np.empty((3, *y.shape)), np.empty(y.shape[1])
        one_class_each = softmax_terms(
            np.ascontiguousarray(y), np.ascontiguousarray(eta), out, cross_entropy
        )
        p, gradient, variance = out[:, -self.predictors :]

        def loss() -> np.ndarray:
            if one_class_each:
                return cross_entropy
            return relative_entropy(y, softmax(self._every_class(eta))[1])

        def curvature() -> np.ndarray:
            return lower_triangle(-p, p, variance)

        return RowTerms(loss, gradient, curvature, curvature)

    def curvature_sizes(
        self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray
    ) -> np.ndarray:
        """The Hessian is a sum over pairs of classes, each times both their shares."""
        return self.mean(eta)[None] ** 2

    def constants(self, y: np.ndarray, weights: Weights) -> np.ndarray:
        """The saturated log-likelihood."""
        return saturated_multinomial(y, weights)

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """The saturated one, less half the deviance."""
        return float(constants[0] - deviance / 2)

    def limit_sides(self, y: np.ndarray) -> np.ndarray:
        """Classes have no sides."""
        return np.zeros(y.shape[1], np.int8)

    def opposing_rows(self, y: np.ndarray) -> np.ndarray:
        """A class cannot vanish from a row that has it."""
        return (y > 0).astype(float)

    @property
    def cell_directions(self) -> np.ndarray:
        """Any one class may vanish."""
        return self._relative(-np.eye(self.classes)).T

    def margins(self, y: np.ndarray, move: np.ndarray) -> np.ndarray:
        """For each class, how far it falls behind the classes that the row has."""
        move = self._every_class(move)
        seen = np.where(y > 0, move, -math.inf).max(axis=0)
        return np.where(y > 0, move - seen, seen - move)

    def at_limit(
        self, eta: np.ndarray, move: np.ndarray, which: np.ndarray | None = None
    ) -> np.ndarray:
        """Classes that fall behind get no probability."""
        eta, move = self._every_class(eta), self._every_class(move)
        gone = eta <= eta.max(axis=0) - _RULED_OUT
        if which is None:
            which = (
                move < np.where(gone, -math.inf, move).max(axis=0) - RECESSION_THRESHOLD
            )
        top = np.where(which, -math.inf, eta).max(axis=0)
        return self._relative(np.where(which, top - LIMIT_ETA, eta))
