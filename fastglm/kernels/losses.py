"""Each row's loss and derivatives for the common families, in vectorised loops.

The arguments are contiguous vectors unless a docstring says otherwise. A loss is half the
unit deviance. Each is a sum of terms `t - 1 - log t`, which are never negative, so it keeps
its digits both near a perfect fit and far from one.

Work is split over several short loops, since the compiler vectorises only those that
write few arrays.
"""

import math

import numpy as np

from fastglm.jit import inlined, ordered_kernel
from fastglm.kernels.elementary import (
    EXP_SERIES_RADIUS,
    exprel_near_zero,
    log_gap,
    scalar_exp,
    scalar_log,
    scalar_log1p,
)

# Beyond this `log(mu)`, `mu` nears the ends of float64. There the losses that are still
# finite are linear in `log(mu)` to the last digit, and are continued as such.
_LINEAR_FROM = 600.0
_LEAST_MEAN = math.exp(-_LINEAR_FROM)
# Beside a mean this many times greater, a response is as good as zero.
_NEGLIGIBLE = 1e300


@inlined
def _at_least(x: float, bound: float) -> float:
    """`max(x, bound)`, but sure to keep a NaN."""
    return bound if x < bound else x  # noqa: FURB136


@inlined
def _at_most(x: float, bound: float) -> float:
    return -_at_least(-x, -bound)


@inlined
def _positive_part(x: float) -> float:
    return _at_least(x, 0.0)


@ordered_kernel
def _divergence(
    y: np.ndarray, mu: np.ndarray, log_mu: np.ndarray, out: np.ndarray
) -> None:
    for r in range(len(y)):
        ratio = _at_least(mu[r], _LEAST_MEAN) / y[r]
        gap = log_gap(ratio, ratio - 1.0) + _positive_part(-_LINEAR_FROM - log_mu[r])
        out[r] = mu[r] if abs(ratio) > _NEGLIGIBLE else y[r] * gap


def divergence(y: np.ndarray, mu: np.ndarray, log_mu: np.ndarray) -> np.ndarray:
    """The Poisson loss `y log(y / mu) - y + mu`, for arrays of any one shape.

    `log_mu` keeps it finite where `mu` has underflowed.
    """
    out = np.empty(y.shape)
    _divergence(y.ravel(), mu.ravel(), log_mu.ravel(), out.reshape(-1))
    return out


@ordered_kernel
def logistic_derivatives(y: np.ndarray, eta: np.ndarray, out: np.ndarray) -> None:
    """Write the gradient `p - y`, the curvature `p (1 - p)`, and `exp(-|eta|)`."""
    gradient, curvature, odds = out[0], out[1], out[2]
    for r in range(len(y)):
        odds[r] = scalar_exp(-abs(eta[r]))
    for r in range(len(y)):
        likely = 1.0 / (1.0 + odds[r])
        unlikely = odds[r] * likely
        gradient[r] = (1.0 - y[r]) - unlikely if eta[r] > 0.0 else unlikely - y[r]
        curvature[r] = likely * unlikely


@ordered_kernel
def logistic_loss(
    y: np.ndarray, eta: np.ndarray, odds: np.ndarray, out: np.ndarray
) -> bool:
    """Write the cross-entropy, given `exp(-|eta|)`. Return whether every `y` is 0 or 1."""
    fractions = 0
    for r in range(len(y)):
        linear = ((1.0 - y[r]) if eta[r] > 0.0 else -y[r]) * eta[r]
        out[r] = scalar_log1p(odds[r]) + linear
        fractions += (y[r] != 0.0) & (y[r] != 1.0)
    return fractions == 0


@ordered_kernel
def gamma_terms(y: np.ndarray, log_mu: np.ndarray, out: np.ndarray) -> None:
    """Write the loss, its gradient `1 - y / mu` by `log(mu)`, and its curvature `y / mu`."""
    loss, gradient, ratio = out[0], out[1], out[2]
    for r in range(len(y)):
        held = _at_most(log_mu[r], _LINEAR_FROM)
        ratio[r] = y[r] * scalar_exp(-held)
    for r in range(len(y)):
        beyond = _positive_part(log_mu[r] - _LINEAR_FROM)
        loss[r] = log_gap(ratio[r], ratio[r] - 1.0) + beyond
        gradient[r] = 1.0 - ratio[r]


@inlined
def _box_cox(end: float, start: float, power: float, log_ratio: float) -> float:
    """`(end - start) / power`, where `end = start * exp(power * log_ratio)`."""
    x = power * log_ratio
    close = start * log_ratio * exprel_near_zero(x)
    return close if abs(x) < EXP_SERIES_RADIUS else (end - start) * (1.0 / power)


@ordered_kernel
def tweedie_terms(
    y: np.ndarray, log_mu: np.ndarray, power: float, out: np.ndarray
) -> None:
    """Write the loss, `mu^(2-p)` and `y mu^(1-p)`, for a power `p` other than 1 and 2.

    The gradient by `log(mu)` is the difference of the last two.
    """
    loss, fitted, observed = out[0], out[1], out[2]
    for r in range(len(y)):
        loss[r] = scalar_log(y[r])  # held here until the last loop
    for r in range(len(y)):
        fitted[r] = scalar_exp((2.0 - power) * log_mu[r])
    for r in range(len(y)):
        scaled = scalar_exp(loss[r] + (1.0 - power) * log_mu[r])
        observed[r] = 0.0 if y[r] == 0.0 else scaled
    for r in range(len(y)):
        saturated, log_ratio = scalar_exp((2.0 - power) * loss[r]), log_mu[r] - loss[r]
        first = _box_cox(fitted[r], saturated, 2.0 - power, log_ratio)
        loss[r] = first - _box_cox(observed[r], saturated, 1.0 - power, log_ratio)


@ordered_kernel
def negative_binomial_terms(
    y: np.ndarray, log_mu: np.ndarray, theta: float, out: np.ndarray
) -> None:
    """Write the loss in two parts, the gradient by `log(mu)`, `p` and `(y + theta) q / theta`.

    Here `p = mu / (mu + theta) = 1 - q`. With `n = y + theta`, the parts are the Poisson
    losses of `y` at the mean `n p`, and of `theta` at the mean `n q`.
    """
    of_count, of_theta, gradient, p, ratio = out[0], out[1], out[2], out[3], out[4]
    for r in range(len(y)):
        held = _at_most(log_mu[r], _LINEAR_FROM)
        p[r] = scalar_exp(_at_least(held, -_LINEAR_FROM))
    for r in range(len(y)):
        mu = p[r]
        inverse = 1.0 / (mu + theta)
        gradient[r] = theta * ((mu - y[r]) * inverse)
        p[r], ratio[r] = mu * inverse, (y[r] + theta) * inverse
    for r in range(len(y)):
        gap = log_gap(ratio[r], gradient[r] * (-1.0 / theta))
        of_theta[r] = theta * (gap + _positive_part(log_mu[r] - _LINEAR_FROM))
    for r in range(len(y)):
        mean, inverse = (y[r] + theta) * p[r], 1.0 / y[r]
        gap = log_gap(mean * inverse, gradient[r] * inverse)
        gap += _positive_part(-_LINEAR_FROM - log_mu[r])
        of_count[r] = mean if abs(mean * inverse) > _NEGLIGIBLE else y[r] * gap


@ordered_kernel
def softmax_terms(
    y: np.ndarray, eta: np.ndarray, out: np.ndarray, loss: np.ndarray
) -> bool:
    """Write each class's share `p`, `p - y` and `p (1 - p)`, and the cross-entropy.

    `y` and each of the three matrices in `out` have a row for every class. If `eta` has one
    row fewer, the first class is the reference. Returns whether every `y` is 0 or 1.
    """
    classes, rows = y.shape
    reference = classes - len(eta)
    scratch = np.zeros((4, rows))
    zero, top, others, ties = scratch[0], scratch[1], scratch[2], scratch[3]
    for j in range(classes):
        own = zero if j < reference else eta[j - reference]
        for r in range(rows):
            top[r] = own[r] if j == 0 or own[r] > top[r] else top[r]
    # The odds of the others against the top class are summed apart from its own odds
    # of 1, so that `1 - p` keeps its digits as `p` nears 1.
    fractions = 0
    for r in range(rows):
        loss[r] = 0.0
    for j in range(classes):
        own, odds = zero if j < reference else eta[j - reference], out[0, j]
        seen = y[j]
        for r in range(rows):
            odds[r] = scalar_exp(own[r] - top[r])
        for r in range(rows):
            others[r] += 0.0 if odds[r] == 1.0 else odds[r]
            ties[r] += 1.0 if odds[r] == 1.0 else 0.0
        for r in range(rows):
            loss[r] += seen[r] * (top[r] - own[r])
            fractions += (seen[r] != 0.0) & (seen[r] != 1.0)
    inverse = top
    for r in range(rows):
        others[r] += ties[r] - 1.0
        inverse[r] = 1.0 / (1.0 + others[r])
    for r in range(rows):
        loss[r] += scalar_log1p(others[r])
    for j in range(classes):
        p, gradient, variance, seen = out[0, j], out[1, j], out[2, j], y[j]
        for r in range(rows):
            variance[r] = (others[r] + (1.0 - p[r])) * inverse[r]  # 1 - p, for now
            p[r] *= inverse[r]
        for r in range(rows):
            gradient[r] = p[r] * (1.0 - seen[r]) - variance[r] * seen[r]
            variance[r] *= p[r]
    return fractions == 0
