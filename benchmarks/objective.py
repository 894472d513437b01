"""The quantity that every contender minimises, computed without fastglm.

An objective is the deviance plus `2 * rows * penalty`. Near the optimum, its excess
over the least value, divided by the dispersion, is the squared distance in standard
errors.
"""

import numpy as np
from scipy.special import xlogy

from data_gen import Workload

POWERS = {
    "gaussian": 0,
    "poisson": 1,
    "quasipoisson": 1,
    "tweedie(1.5)": 1.5,
    "gamma": 2,
    "exponential": 2,
    "inverse_gaussian": 3,
}


def deviance(
    workload: Workload, y: np.ndarray, mu: np.ndarray, weights: np.ndarray | None = None
) -> float:
    from sklearn.metrics import mean_tweedie_deviance

    if workload.family in POWERS:
        power = POWERS[workload.family]
        mean = mean_tweedie_deviance(y, mu, sample_weight=weights, power=power)
        return float(mean * (len(y) if weights is None else weights.sum()))
    if workload.family == "multinomial":
        return float(-2 * np.log(mu[np.arange(len(y)), y]).sum())
    # With weights, `y` is the share of events among that many rows of 0 or 1.
    loglik = xlogy(y, mu) + xlogy(1 - y, 1 - mu)
    return float(-2 * (loglik if weights is None else weights * loglik).sum())


def ridge(workload: Workload, rows: int, slopes: np.ndarray) -> float:
    return float(rows * workload.ridge * np.sum(slopes**2))


def lasso(alpha: float, rows: int, slopes: np.ndarray) -> float:
    return float(2 * rows * alpha * np.abs(slopes).sum())
