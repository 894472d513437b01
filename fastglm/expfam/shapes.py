"""Shape parameters from mean logarithms, by Newton's method on all groups at once.

Each equation is written in the *gap* by which a mean logarithm falls short of the
logarithm of the mean, and in digamma's excess over the logarithm. Both are small for
data far from zero, and so keep their digits. Without a positive gap, the result is NaN.
"""

from collections.abc import Callable

import numpy as np

from fastglm.errors import ConvergenceError
from fastglm.kernels.elementary import exp, log, log1p, stirling_errors

# Newton takes a handful of steps from its start, so this many means a failure.
_MOST_STEPS = 200
# Convergence is quadratic, so after a relative step this small only rounding is left.
_LAST_STEP = 1e-9
_EULER = 0.5772156649015329

# From values of the unknown, and their groups: the gap and its derivative by `log x`.
Curve = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def _solve(curve: Curve, gap: np.ndarray, scale: float) -> np.ndarray:
    """Where a curve that falls as `scale / x` meets `gap`, stepping on log scales."""
    x = scale / np.where((gap > 0) & (gap < np.inf), gap, np.nan)
    active = np.flatnonzero(np.isfinite(x))
    for _ in range(_MOST_STEPS):
        if not len(active):
            return x
        value, slope = curve(x[active], active)
        step = np.clip(log(gap[active] / value) * value / slope, -2, 2)
        x[active] *= exp(step)
        active = active[np.abs(step) > _LAST_STEP]
    raise ConvergenceError(f"The shape of {len(active):,} groups did not converge.")


def gamma_shape(gap: np.ndarray, size: int = 1) -> np.ndarray:
    """The `a` at which `log a - digamma(a - i / 2)` sums to `gap` over `i < size`.

    It is the gamma's shape, or half the degrees of freedom of a Wishart of that size.
    """
    halves = np.arange(size)[:, None] / 2

    def curve(x: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        each, a = x + halves[::-1], x + halves[-1]
        errors = stirling_errors(each)
        value = (log1p(halves / each) - errors[1]).sum(axis=0)
        return value, -x * (halves / each / a + errors[2]).sum(axis=0)

    excess = _solve(curve, np.ravel(gap), size * (size + 1) / 4)
    return excess.reshape(np.shape(gap)) + halves[-1, 0]


def _inverse_digamma(y: np.ndarray) -> np.ndarray:
    # Digamma is near log(x - 1/2) for large x, and near -1 / x - Euler's for small.
    x = np.where(y > -2.22, exp(y) + 0.5, -1 / (np.minimum(y, -1) + _EULER))
    for _ in range(5):
        errors = stirling_errors(x)
        x *= exp((y - log(x) - errors[1]) / (1 + x * errors[2]))
    return x


def dirichlet_alpha(logs: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """The `alpha` with `E[log x] = logs`, given `gap = 1 - sum(exp(logs))`.

    Their sum `s` fixes each `alpha`, as `digamma(alpha) = digamma(s) + logs`, so the
    search is for the one `s` that those add up to.
    """
    by_class = np.ascontiguousarray(logs.reshape(-1, logs.shape[-1]).T)

    def curve(s: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = stirling_errors(s)
        alpha = _inverse_digamma(log(s) + total[1] + by_class[:, groups])
        each = stirling_errors(alpha)
        value = -alpha * np.expm1(each[1] - total[1])  # alpha - s exp(logs)
        slope = alpha * (s * total[2] - alpha * each[2]) / (1 + alpha * each[2])
        return value.sum(axis=0) / s, slope.sum(axis=0) / s

    s = _solve(curve, np.ravel(gap), (len(by_class) - 1) / 2)
    alpha = _inverse_digamma(log(s) + stirling_errors(s)[1] + by_class)
    return alpha.T.reshape(logs.shape)
