"""Elementary functions on arrays, written so that the compiler vectorises them.

Without AVX-512, NumPy and Numba both call the C library once for each float64 `exp`
or `log`, which would be most of the time that a family spends on a row.

`losses.py` compiles the scalar functions into its loops, and Numba's disk cache does not
notice that. After editing one, delete `__pycache__`.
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
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(13, 0, -1))
EXP_SERIES_RADIUS = math.log(2) / 2
_ATANH_SERIES = tuple(1 / n for n in range(21, 1, -2))
_BERNOULLI = (7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)
_STIRLING_FROM = 10


@inlined
def exprel_near_zero(x: float) -> float:
    """`(exp(x) - 1) / x`, for `|x|` up to `EXP_SERIES_RADIUS`."""
    series = 0.0
    for i in range(13):
        series = series * x + _EXP_SERIES[i]
    return series


@inlined
def scalar_exp(x: float) -> float:
    """`exp(x) = 2^k exp(r)`, with `|r| <= log(2) / 2`."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    k = rounded - _ROUNDER
    r = x - k * _LOG2_HIGH - k * _LOG2_LOW
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52)
    value: float = (exprel_near_zero(r) * r + 1.0) * power.view(np.float64)
    value = 0.0 if x < -708.0 else value
    return math.inf if x > 709.4 else value


@inlined
def _split(x: float) -> tuple[float, float]:
    """`k` and `m` such that `x = 2^k m`, with `m` from `sqrt(1/2)` to `sqrt(2)`."""
    subnormal = x < 1e-300
    bits = np.float64(x * 2.0**64 if subnormal else x).view(np.int64)
    whole = (bits - _ROOT_HALF_BITS) >> 52
    m = np.int64(bits - (whole << 52)).view(np.float64)
    k = np.int64(whole + _ROUNDER_BITS).view(np.float64) - _ROUNDER
    return k - 64.0 if subnormal else k, m


@inlined
def _atanh_excess(s: float) -> float:
    """`atanh(s) / s - 1`, for `|s|` up to 0.172."""
    series = 0.0
    for i in range(10):
        series = (series + _ATANH_SERIES[i]) * (s * s)
    return series


@inlined
def scalar_log(x: float) -> float:
    """`log(x) = k log(2) + 2 atanh(s)`, with `x = 2^k m` and `s = (m - 1) / (m + 1)`."""
    k, m = _split(x)
    s = (m - 1.0) / (m + 1.0)
    value = k * _LOG2_HIGH + (2.0 * s + (2.0 * s * _atanh_excess(s) + k * _LOG2_LOW))
    value = value if x < math.inf else x
    value = -math.inf if x == 0.0 else value
    return math.nan if x < 0.0 else value


@inlined
def scalar_log1p(x: float) -> float:
    """`log(1 + x)`, corrected for the rounding of the sum."""
    u = 1.0 + x
    lost = (x - (u - 1.0)) / u
    return scalar_log(u) + (lost if abs(lost) < 1.0 else 0.0)


@inlined
def log_gap(ratio: float, excess: float) -> float:
    """`excess - log(ratio)`, where `excess` is `ratio - 1` and `ratio` is not negative.

    The two terms cancel near a ratio of 1, so there a series in `excess` is used.
    """
    k, m = _split(ratio)
    fraction = excess if k == 0.0 else m - 1.0
    s = fraction / (2.0 + fraction)
    gap = s * (fraction - 2.0 * _atanh_excess(s))  # fraction - log(1 + fraction)
    value = gap + ((excess - fraction) - k * math.log(2))
    return math.inf if ratio == 0.0 else value


@ordered_kernel
def _exp_loop(x: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(x)):
        out[0, r] = scalar_exp(x[r])


@ordered_kernel
def _log_loop(x: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(x)):
        out[0, r] = scalar_log(x[r])


@ordered_kernel
def _log1p_loop(x: np.ndarray, out: np.ndarray) -> None:
    for r in range(len(x)):
        out[0, r] = scalar_log1p(x[r])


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
        log_z, log_x, over_p = scalar_log(z), scalar_log(x[r]), 1.0 / p
        d0 = (z - 0.5) * log_z - (x[r] - 0.5) * log_x - _STIRLING_FROM - scalar_log(p)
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


def stirling_errors(x: np.ndarray) -> np.ndarray:
    """Log-gamma, digamma and trigamma, each less the leading terms of Stirling's series.

    Those terms are `(x - 1/2) log x - x + log(2 pi) / 2`, `log x` and `1 / x`.
    For large `x`, differences of the remainders keep digits that those of the functions lose.
    """
    return _apply(_stirling_loop, x, 3)


def gammas(x: np.ndarray) -> np.ndarray:
    """Log-gamma, digamma and trigamma of positive `x`."""
    out, log_x = stirling_errors(x), log(x)
    out[0] += (x - 0.5) * log_x - x + HALF_LOG_2PI
    out[1] += log_x
    out[2] += 1 / x
    return out
