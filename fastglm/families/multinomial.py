"""Softmax regression."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from fastglm.families.base import MOVED, Family, RowTerms, Weights
from fastglm.families.binomial import saturated_multinomial, x_log_x
from fastglm.families.links import FAR
from fastglm.kernels.elementary import exp, log


def softmax(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares `exp(eta) / sum(exp(eta))` down each column, and their logarithms."""
    logs = eta - eta.max(axis=0)
    shares = exp(logs)
    total = shares.sum(axis=0)
    shares *= 1 / total
    logs -= log(total)
    return shares, logs


def pair_products(left: np.ndarray, right: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The lower triangle of `left right' + diag(own)`, a row for each pair."""
    out, at = np.empty((len(left) * (len(left) + 1) // 2, left.shape[1])), 0
    for i in range(len(left)):
        np.multiply(left[i], right[: i + 1], out=out[at : at + i + 1])
        at += i + 1
        out[at - 1] += own[i]
    return out


@dataclass(frozen=True)
class Multinomial(Family):
    """One of several classes, from a column of labels or from `cbind` counts.

    The first class is the reference, with a predictor of zero, unless the family is
    `symmetric`, as it is in a penalised fit.
    """

    classes: int = 3
    symmetric: bool = False

    name: ClassVar[str] = "multinomial"
    default_link: ClassVar[str] = "logit"
    canonical_link: ClassVar[str] = "logit"
    columns: ClassVar[tuple[int, float]] = (1, math.inf)
    counts_trials: ClassVar[bool] = True
    can_separate: ClassVar[bool] = True

    def accepts(self, link: str) -> bool:
        """The logit alone."""
        return link == "logit"

    @property
    def predictors(self) -> int:
        """One for each class but the reference."""
        return self.classes - (not self.symmetric)

    def sized(self, classes: int, symmetric: bool = False) -> Self:
        """The family for this many classes."""
        return replace(self, classes=classes, symmetric=symmetric)

    def _all(self, eta: np.ndarray) -> np.ndarray:
        """A row for every class, the reference included."""
        return eta if self.symmetric else np.vstack([np.zeros_like(eta[0]), eta])

    def _relative(self, eta: np.ndarray) -> np.ndarray:
        return eta if self.symmetric else eta[1:] - eta[0]

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The probability of every class."""
        return softmax(self._all(eta))[0]

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The logarithms of the classes' shares."""
        return self._relative(np.log(mean + 1e-9))

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """The cross-entropy, whose Hessian is `diag(p) - p p'`."""
        shares, logs = softmax(self._all(eta))
        p = shares[-self.predictors :]

        def loss() -> np.ndarray:
            each = -np.einsum("ij,ij->j", y, logs)
            if np.einsum("ij,ij->", y, y) < y.shape[1]:  # some row has several classes
                each += x_log_x(y).sum(axis=0)
            return each

        def curvature() -> np.ndarray:
            return pair_products(-p, p, p)

        return RowTerms(loss, p - y[-self.predictors :], curvature, curvature)

    def stiffness(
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

    def sides(self, y: np.ndarray) -> np.ndarray:
        """Classes have no sides."""
        return np.zeros(y.shape[1], np.int8)

    def obstacles(self, y: np.ndarray) -> np.ndarray:
        """A class cannot vanish from a row that has it."""
        return (y > 0).astype(float)

    @property
    def escapes(self) -> np.ndarray:
        """Any one class may vanish."""
        return self._relative(-np.eye(self.classes)).T

    def margins(self, y: np.ndarray, move: np.ndarray) -> np.ndarray:
        """For each class, how far it falls behind the classes that the row has."""
        move = self._all(move)
        seen = np.where(y > 0, move, -math.inf).max(axis=0)
        return np.where(y > 0, move - seen, seen - move)

    def push(
        self, eta: np.ndarray, move: np.ndarray, which: np.ndarray | None = None
    ) -> np.ndarray:
        """Classes that fall behind get no probability."""
        eta, move = self._all(eta), self._all(move)
        gone = eta <= eta.max(axis=0) - FAR + 1
        if which is None:
            which = move < np.where(gone, -math.inf, move).max(axis=0) - MOVED
        top = np.where(which, -math.inf, eta).max(axis=0)
        return self._relative(np.where(which, top - FAR, eta))
