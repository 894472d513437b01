"""Elementary functions on arrays, written so that the compiler vectorises them.

Without AVX-512, NumPy and Numba both call the C library once for each float64 `exp`
or `log`, which would be most of the time that a family spends on a row.
"""

import math
from collections.abc import Callable

import numpy as np

from fastglm.jit import inlined, ordered_kernel

# log(2) in two parts. The first ends in zeros, so that its multiples are exact.
_LOG2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LOG2_LOW = 1.9082149292705877e-10
# Adding this to a small number rounds it, and leaves it in the lowest bits.
_ROUNDER = 1.5 * 2**52
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(13, -1, -1))
_ATANH_SERIES = tuple(1 / n for n in range(21, 1, -2))
_BERNOULLI = (7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)
_STIRLING_FROM = 10


@inlined
def _exp(x: float) -> float:
    # exp(x) = 2^k exp(r), with |r| <= log(2) / 2
    rounded = x * (1 / math.log(2)) + _ROUNDER
    k = rounded - _ROUNDER
    r = x - k * _LOG2_HIGH - k * _LOG2_LOW
    series = 0.0
    for i in range(14):
        series = series * r + _EXP_SERIES[i]
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52)
    value: float = series * power.view(np.float64)
    value = 0.0 if x < -708.0 else value
    return math.inf if x > 709.4 else value


@inlined
def _log(x: float) -> float:
    # log(x) = k log(2) + 2 atanh(s), with x = 2^k m and s = (m - 1) / (m + 1)
    subnormal = x < 1e-300
    bits = np.float64(x * 2.0**64 if subnormal else x).view(np.int64)
    whole = (bits - _ROOT_HALF_BITS) >> 52
    m = np.int64(bits - (whole << 52)).view(np.float64)
    k = np.int64(whole + _ROUNDER_BITS).view(np.float64) - _ROUNDER
    k = k - 64.0 if subnormal else k
    s = (m - 1.0) / (m + 1.0)
    series = 0.0
    for i in range(10):
        series = (series + _ATANH_SERIES[i]) * (s * s)
    value: float = k * _LOG2_HIGH + (2.0 * s + (2.0 * s * series + k * _LOG2_LOW))
    value = value if x < math.inf else x
    value = -math.inf if x == 0.0 else value
    return math.nan if x < 0.0 else value


@inlined
def _log1p(x: float) -> float:
    u = 1.0 + x
    lost = (x - (u - 1.0)) / u
    return _log(u) + (lost if abs(lost) < 1.0 else 0.0)


@ordered_kernel
def _exp_loop(x: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(x)):
        out[0, r] = _exp(x[r])


@ordered_kernel
def _log_loop(x: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(x)):
        out[0, r] = _log(x[r])


@ordered_kernel
def _log1p_loop(x: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(x)):
        out[0, r] = _log1p(x[r])


@ordered_kernel
def _divergence_loop(y: np.ndarray, mu: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(y)):
        part = y[r] * _log(y[r] / mu[r])
        out[r] = (0.0 if y[r] == 0.0 else part) + (mu[r] - y[r])


@ordered_kernel
def _logistic_loop(x: np.ndarray, out: np.ndarray) -> None:
    log_p, log_q, p, q = out[0], out[1], out[2], out[3]
    for r in range(len(x)):
        p[r] = _exp(-abs(x[r]))
    for r in range(len(x)):
        log_p[r] = _log1p(p[r])
    for r in range(len(x)):
        likely, rest, up = 1.0 / (1.0 + p[r]), log_p[r], x[r] > 0.0
        unlikely = p[r] * likely
        p[r], q[r] = likely if up else unlikely, unlikely if up else likely
        log_p[r], log_q[r] = (0.0 if up else x[r]) - rest, (-x[r] if up else 0.0) - rest


@ordered_kernel
def _stirling_loop(x: np.ndarray, out: np.ndarray) -> None:
    value, first, second = out[0], out[1], out[2]
    for r in range(len(x)):
        # Small arguments step up by the recurrence. P is x (x + 1) ... (x + 9).
        small = x[r] < _STIRLING_FROM
        z = x[r] + _STIRLING_FROM if small else x[r]
        p, p1, p2 = 1.0, 0.0, 0.0
        for i in range(_STIRLING_FROM):
            t = x[r] + i
            p, p1, p2 = p * t, p1 * t + p, p2 * t + 2.0 * p1
        inverse = 1.0 / z
        s0, s1, s2 = 0.0, 0.0, 0.0
        for i in range(7):
            n = 14 - 2 * i
            s0 = s0 * inverse**2 + _BERNOULLI[i] / (n * (n - 1))
            s1 = (s1 + _BERNOULLI[i] / n) * inverse**2
            s2 = (s2 + _BERNOULLI[i]) * inverse**2
        log_z, log_x, over_p = _log(z), _log(x[r]), 1.0 / p
        d0 = (z - 0.5) * log_z - (x[r] - 0.5) * log_x - _STIRLING_FROM - _log(p)
        d1 = log_z - log_x - p1 * over_p
        d2 = inverse - 1.0 / x[r] + (p1 * over_p) ** 2 - p2 * over_p
        value[r] = s0 * inverse + (d0 if small else 0.0)
        first[r] = -0.5 * inverse - s1 + (d1 if small else 0.0)
        second[r] = (0.5 * inverse + s2) * inverse + (d2 if small else 0.0)


def _apply(
    loop: Callable[[np.ndarray, np.ndarray], None], x: np.ndarray, results: int = 1
) -> np.ndarray:
    out = np.empty((results, *x.shape))
    loop(x.ravel(), out.reshape(results, x.size))
    return out


def exp(x: np.ndarray) -> np.ndarray:
    """`np.exp`, except that results below 1e-307 are 0."""
    return _apply(_exp_loop, x)[0]


def log(x: np.ndarray) -> np.ndarray:
    """`np.log`."""
    return _apply(_log_loop, x)[0]


def log1p(x: np.ndarray) -> np.ndarray:
    """`np.log1p`."""
    return _apply(_log1p_loop, x)[0]


def divergence(y: np.ndarray, mu: np.ndarray) -> np.ndarray:
    """`y log(y / mu) - y + mu`, with 0 log 0 = 0, for arrays of one shape."""
    out = np.empty(y.shape)
    _divergence_loop(y.ravel(), mu.ravel(), out.reshape(-1))
    return out


def logistic(x: np.ndarray) -> np.ndarray:
    """`log p`, `log q`, `p` and `q`, where `p = 1 / (1 + exp(-x))` and `q = 1 - p`."""
    return _apply(_logistic_loop, x, 4)


def stirling_errors(x: np.ndarray) -> np.ndarray:
    """What log-gamma, digamma and trigamma exceed their leading terms by.

    Those are `(x - 1/2) log x - x + log(2 pi) / 2`, `log x` and `1 / x`. Differences of
    the errors keep their digits for large `x`, where those of the functions do not.
    """
    return _apply(_stirling_loop, x, 3)


def gammas(x: np.ndarray) -> np.ndarray:
    """Log-gamma, digamma and trigamma of positive `x`."""
    out, log_x = stirling_errors(x), log(x)
    out[0] += (x - 0.5) * log_x - x + _HALF_LOG_2PI
    out[1] += log_x
    out[2] += 1 / x
    return out
