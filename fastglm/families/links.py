"""Links between a mean and its linear predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastglm.kernels.elementary import exp, log, log1p, logistic

Tails = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
Derivative = Callable[[np.ndarray, np.ndarray], np.ndarray | float]

# A predictor at which an exponential tail is at its limit, yet nothing underflows.
FAR = 200.0


@dataclass(frozen=True)
class Link:
    """A link, as functions of the mean `mu` and the predictor `eta`.

    `slope` is `dmu/deta` and `bend` is the derivative of its logarithm. `ends` holds the
    predictors that stand for a mean of 0 and of 1, where no finite one gives that mean.
    """

    forward: Callable[[np.ndarray], np.ndarray]
    mean: Callable[[np.ndarray], np.ndarray]
    slope: Derivative
    bend: Derivative
    ends: tuple[float | None, float | None] = (None, None)
    exact_tails: Callable[[np.ndarray], Tails] | None = None

    def tails(self, eta: np.ndarray) -> Tails:
        """`log p`, `log q`, `slope / p` and `slope / q` of a probability `p = 1 - q`."""
        if self.exact_tails:
            return self.exact_tails(eta)
        p = self.mean(eta)
        slope = self.slope(eta, p)
        p = p + 0 * slope  # NaN outside the link's range
        return log(p), log1p(-p), slope / p, slope / (1 - p)


def _logit_tails(eta: np.ndarray) -> Tails:
    log_p, log_q, p, q = logistic(eta)
    return log_p, log_q, q, p


def _normal_density(eta: np.ndarray) -> np.ndarray:
    return exp(-0.5 * eta * eta) / math.sqrt(2 * math.pi)


def _normal_cdf(eta: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return ndtr(eta)


def _normal_quantile(mu: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri

    return ndtri(mu)


def _probit_tails(eta: np.ndarray) -> Tails:
    from scipy.special import erfcx

    # The smaller tail is its density times Mills' ratio, which never underflows.
    mills = erfcx(np.abs(eta) / math.sqrt(2)) * math.sqrt(math.pi / 2)
    density = _normal_density(eta)
    small = density * mills
    log_small = log(mills) - 0.5 * (eta * eta + math.log(2 * math.pi))
    logs = (log_small, log1p(-small))
    ratios = (1 / mills, density / (1 - small))
    low = eta < 0
    return (
        np.where(low, *logs),
        np.where(low, *logs[::-1]),
        np.where(low, *ratios),
        np.where(low, *ratios[::-1]),
    )


def _cloglog_tails(eta: np.ndarray) -> Tails:
    rate = exp(np.clip(eta, -700, FAR))
    p = -np.expm1(-rate)
    return log(p) + np.minimum(eta + 700, 0), -rate, rate * exp(-rate) / p, rate


def _cauchit_tails(eta: np.ndarray) -> Tails:
    p, q = np.arctan2(1, -eta), np.arctan2(1, eta)
    slope = 1 / (1 + eta * eta)
    return log(p / math.pi), log(q / math.pi), slope / p, slope / q


LINKS = {
    "identity": Link(
        forward=lambda mu: mu,
        mean=lambda eta: eta,
        slope=lambda eta, mu: 1.0,
        bend=lambda eta, mu: 0.0,
    ),
    "log": Link(
        forward=np.log,
        mean=exp,
        slope=lambda eta, mu: mu,
        bend=lambda eta, mu: 1.0,
        ends=(-FAR, None),
    ),
    "logit": Link(
        forward=lambda mu: np.log(mu / (1 - mu)),
        mean=lambda eta: 1 / (1 + exp(-eta)),
        slope=lambda eta, mu: mu / (1 + exp(eta)),
        bend=lambda eta, mu: 1 - 2 * mu,
        ends=(-FAR, FAR),
        exact_tails=_logit_tails,
    ),
    "probit": Link(
        forward=_normal_quantile,
        mean=_normal_cdf,
        slope=lambda eta, mu: _normal_density(eta),
        bend=lambda eta, mu: -eta,
        ends=(-FAR, FAR),
        exact_tails=_probit_tails,
    ),
    "cloglog": Link(
        forward=lambda mu: np.log(-np.log1p(-mu)),
        mean=lambda eta: -np.expm1(-exp(eta)),
        slope=lambda eta, mu: exp(eta - exp(eta)),
        bend=lambda eta, mu: 1 - exp(np.minimum(eta, FAR)),
        ends=(-FAR, FAR),
        exact_tails=_cloglog_tails,
    ),
    "cauchit": Link(
        forward=lambda mu: np.tan(math.pi * (mu - 0.5)),
        mean=lambda eta: np.arctan2(1, -eta) / math.pi,
        slope=lambda eta, mu: 1 / (math.pi * (1 + eta * eta)),
        bend=lambda eta, mu: -2 * eta / (1 + eta * eta),
        ends=(-1e30, 1e30),
        exact_tails=_cauchit_tails,
    ),
    "sqrt": Link(
        forward=np.sqrt,
        mean=lambda eta: eta * eta,
        # A negative root is outside the link's range, and NaN rejects it.
        slope=lambda eta, mu: np.where(eta > 0, 2 * eta, np.nan),
        bend=lambda eta, mu: 1 / eta,
    ),
    "inverse": Link(
        forward=lambda mu: 1 / mu,
        mean=lambda eta: 1 / eta,
        slope=lambda eta, mu: -mu * mu,
        bend=lambda eta, mu: -2 * mu,
    ),
    "inverse_squared": Link(
        forward=lambda mu: 1 / (mu * mu),
        mean=lambda eta: 1 / np.sqrt(eta),
        slope=lambda eta, mu: -0.5 * mu * mu * mu,
        bend=lambda eta, mu: -1.5 * mu * mu,
    ),
}
