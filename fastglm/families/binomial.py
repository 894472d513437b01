"""Families of successes among trials."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastglm.families.base import Family, RowTerms, Weights
from fastglm.families.counts import saturated_poisson, whole
from fastglm.jit import kernel
from fastglm.kernels.elementary import log


@kernel
def _mix(
    y: np.ndarray,
    log_p: np.ndarray,
    log_q: np.ndarray,
    up: np.ndarray,
    down: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Write the cross-entropy and its slope, and say whether any `y` is a fraction."""
    loss, slope, fractions = out[0], out[1], 0.0
    for r in range(len(y)):
        rest = 1.0 - y[r]
        loss[r] = -y[r] * log_p[r] - rest * log_q[r]
        slope[r] = rest * down[r] - y[r] * up[r]
        fractions += y[r] * rest
    return fractions > 0.0


def x_log_x(x: np.ndarray) -> np.ndarray:
    """`x log x`, which is 0 at 0."""
    return x * log(x + 1e-307)


def _trials(weights: Weights) -> tuple[np.ndarray | float, np.ndarray | float]:
    """Each row's trials and its repeats. Without `cbind`, prior weights are trials, as in R."""
    if isinstance(weights.trials, np.ndarray):
        return weights.trials, weights.frequency * weights.prior
    return weights.prior, weights.frequency


def _saturated(counts: np.ndarray) -> np.ndarray:
    """Poisson counts, given their total, are multinomial."""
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
    def can_separate(self) -> bool:
        """Where the link reaches 0 only in the limit."""
        return self.function.ends[0] is not None

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Shares lie from 0 to 1."""
        return (y[0] >= 0) & (y[0] <= 1)

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """From the logarithms of both tails, so that neither rounds to zero."""
        share, link = y[0], self.function
        log_p, log_q, up, down = link.tails(eta[0])
        out = np.empty((2, len(share)))
        if _mix(share, log_p, log_q, up, down, out):
            out[0] += x_log_x(share) + x_log_x(1 - share)

        def expected() -> np.ndarray:
            return (up * down)[None]

        def observed() -> np.ndarray:
            if self.link == self.canonical_link:
                return expected()
            bend = link.bend(eta[0], link.mean(eta[0]))
            return (share * up * (up - bend) + (1 - share) * down * (down + bend))[None]

        return RowTerms(
            lambda: out[0],
            out[1:],
            observed,
            expected,
            lambda: out[1] ** 2 / (up * down + 1e-307),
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
        log_p, log_q, *_ = self.function.tails(eta[0])
        own = x_log_x(counts).sum(axis=0) - x_log_x(counts.sum(axis=0))
        each = _saturated(counts) - own + counts[0] * log_p + counts[1] * log_q
        return float((each * repeats).sum())

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """The saturated one, less half the deviance."""
        return float(constants[0] - deviance / 2)
