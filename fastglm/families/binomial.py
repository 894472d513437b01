"""Families of successes among trials."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastglm.families.base import TINY, Family, RowTerms, Weights, pearson_squares
from fastglm.families.counts import saturated_poisson, whole
from fastglm.families.links import Tails
from fastglm.kernels.elementary import exp, log
from fastglm.kernels.losses import divergence, logistic_derivatives, logistic_loss


def x_log_x(x: np.ndarray) -> np.ndarray:
    """`x log x`, which is 0 at 0."""
    return x * log(x + TINY)


def relative_entropy(shares: np.ndarray, log_p: np.ndarray) -> np.ndarray:
    """`sum(shares * log(shares / p))` down each column, where both sum to one.

    As a sum of Poisson losses it has no terms that cancel, so it keeps its digits when
    it is multiplied by a great number of trials.
    """
    return divergence(shares, exp(log_p), log_p).sum(axis=0)


def _binomial_loss(y: np.ndarray, tails: Tails) -> np.ndarray:
    if np.any(y * (1 - y)):
        return relative_entropy(np.array([y, 1 - y]), np.array(tails[:2]))
    return -y * tails.log_p - (1 - y) * tails.log_q


def _trials(weights: Weights) -> tuple[np.ndarray | float, np.ndarray | float]:
    """Each row's trials and its repeats. Without `cbind`, prior weights are trials, as in R."""
    if isinstance(weights.trials, np.ndarray):
        return weights.trials, weights.frequency * weights.prior
    return weights.prior, weights.frequency


def _saturated(counts: np.ndarray) -> np.ndarray:
    """The multinomial's saturated log-likelihood: that of Poisson counts, given their total."""
    return saturated_poisson(counts).sum(axis=0) - saturated_poisson(counts.sum(axis=0))


def saturated_multinomial(shares: np.ndarray, weights: Weights) -> np.ndarray:
    """The log-likelihood of counts at their own shares, summed over rows.

    Counts that are not whole have none, unless each row is of one class.
    """
    if np.count_nonzero(shares) == shares.shape[1]:
        return np.zeros(1)
    trials, repeats = _trials(weights)
    if not whole(counts := shares * trials):
        return np.array([math.nan])
    return np.array([(_saturated(np.rint(counts)) * repeats).sum()])


@dataclass(frozen=True)
class QuasiBinomial(Family):
    """Binomial estimates, with standard errors that allow for overdispersion."""

    name: ClassVar[str] = "quasibinomial"
    default_link: ClassVar[str] = "logit"
    canonical_link: ClassVar[str] = "logit"
    estimates_dispersion: ClassVar[bool] = True
    columns: ClassVar[tuple[int, float]] = (1, 2)
    counts_trials: ClassVar[bool] = True
    support: ClassVar[str] = "from 0 to 1"
    bounds: ClassVar[tuple[float, float]] = (0.0, 1.0)

    def accepts(self, link: str) -> bool:
        """Any link, with steps that keep the mean a probability."""
        return True

    @property
    def convex(self) -> bool:
        """Where the logarithms of both tails are concave."""
        return self.function.log_concave

    @property
    def can_separate(self) -> bool:
        """Where the link reaches 0 only in the limit."""
        return self.function.ends[0] is not None

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Shares lie from 0 to 1."""
        return (y[0] >= 0) & (y[0] <= 1)

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """From the logarithms of both tails, so that neither rounds to zero."""
        if self.link == "logit":
            return self._logistic_terms(y[0], eta[0])
        share, tails = y[0], self.function.tails(eta[0])
        gradient = (1 - share) * tails.hazard - share * tails.reversed_hazard

        def expected() -> np.ndarray:
            return (tails.hazard * tails.reversed_hazard)[None]

        def observed() -> np.ndarray:
            success, failure = self.function.tail_curvatures(eta[0], tails)
            return (share * success + (1 - share) * failure)[None]

        return RowTerms(
            lambda: _binomial_loss(share, tails),
            gradient[None],
            observed,
            expected,
            lambda: pearson_squares(gradient, expected()[0]),
        )

    def _logistic_terms(self, y: np.ndarray, eta: np.ndarray) -> RowTerms:
        """The same under the logit link, from compiled loops."""
        out = np.empty((3, len(y)))
        logistic_derivatives(y, eta, out)
        gradient, curvature, odds = out

        def loss() -> np.ndarray:
            cross_entropy = np.empty(len(y))
            if logistic_loss(y, eta, odds, cross_entropy):
                return cross_entropy
            return _binomial_loss(y, self.function.tails(eta))

        return RowTerms(
            loss,
            gradient[None],
            lambda: curvature[None],
            lambda: curvature[None],
            lambda: pearson_squares(gradient, curvature),
        )


@dataclass(frozen=True)
class Binomial(QuasiBinomial):
    """Successes among trials: 0/1, booleans, two texts, shares or `cbind` counts."""

    name: ClassVar[str] = "binomial"
    estimates_dispersion: ClassVar[bool] = False

    def constants(self, y: np.ndarray, weights: Weights) -> np.ndarray:
        """The saturated log-likelihood, or NaN unless all counts are whole."""
        if not whole(np.asarray(_trials(weights)[0])):
            return np.array([math.nan])
        return saturated_multinomial(np.vstack([y, 1 - y]), weights)

    def rounded_loglik(self, y: np.ndarray, eta: np.ndarray, weights: Weights) -> float:
        """With each row's successes and trials rounded, as R has it."""
        trials, repeats = _trials(weights)
        successes = np.rint(trials * y[0])
        counts = np.array([successes, np.rint(trials) - successes])
        tails = self.function.tails(eta[0])
        at_own_shares = x_log_x(counts).sum(axis=0) - x_log_x(counts.sum(axis=0))
        at_fit = counts[0] * tails.log_p + counts[1] * tails.log_q
        each = _saturated(counts) - at_own_shares + at_fit
        return float((each * repeats).sum())

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """The saturated one, less half the deviance."""
        return float(constants[0] - deviance / 2)
