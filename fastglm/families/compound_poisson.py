"""The Tweedie likelihood for a power `p` between 1 and 2, from one pass over the rows.

Such a response is a Poisson number of gamma amounts, each of shape `(2 - p) / (p - 1)`.
With the prior weight `w` and the dispersion `phi`, a row's log density is

    -w * deviance / (2 * phi) + (saturated(rate) - log(y) if y > 0 else 0)

where `rate = w * y ** (2 - p) / ((2 - p) * phi)` is the expected number of amounts at the
mean `y`, and `saturated` is the logarithm of the series of Dunn and Smyth (2005).

The dispersion only shifts `log(rate)`. So a pass spreads the rows over a grid in that
variable, by the weights of polynomial interpolation, and the series is summed at the grid's
points alone. That gives the likelihood at every dispersion, to about 1e-10 for each row.
"""

import math
from dataclasses import dataclass

import numpy as np

from fastglm.families.base import Weights
from fastglm.jit import kernel
from fastglm.kernels.elementary import exp, log, stirling_errors
from fastglm.kernels.losses import divergence

# Nearer to 1 the density is a comb of spikes, and the grid that resolves them grows without end.
LEAST_POWER = 1.01
# The grid's step in `log(rate) / (p - 1)`. In that variable `saturated` has no singularity
# within pi of the real line, so interpolation through these nodes errs by under 1e-10.
_STEP = 1 / 8
_NODES = np.arange(-3, 5)
# The series is summed this many terms to each side of its greatest. Where the terms'
# standard deviation allows, every n-th stands for n: the trapezoid rule on a bell curve.
_TERMS_EACH_SIDE, _LEAST_SD_IN_STRIDES = 48, 2.5
# Past this rate the saddlepoint approximation is exact to rounding.
_MOST_LOG_RATE = 36.0
# The best `log(phi)` is sought this far beyond its bounds for very small and large rates.
_SEARCH_MARGIN = 1.5


def saturated(log_rate: np.ndarray, power: float) -> np.ndarray:
    """`log(y * density(y))` at the mean `y`, given the logarithm of the Poisson rate."""
    shape, held = (2 - power) / (power - 1), np.minimum(log_rate, _MOST_LOG_RATE)
    rate = exp(held)
    stride = np.maximum(np.floor(np.sqrt(rate * (power - 1)) / _LEAST_SD_IN_STRIDES), 1)
    first = np.maximum(np.rint(rate) - _TERMS_EACH_SIDE * stride, 1)
    counts = first + stride * np.arange(2 * _TERMS_EACH_SIDE + 1.0)[:, None]
    # Each term is a Poisson probability times a gamma density, both in Stirling's form.
    _, rates, log_rates = np.broadcast_arrays(counts, rate, held)
    terms = -(1 + shape) * divergence(counts, rates, log_rates)
    terms -= stirling_errors(counts)[0] + stirling_errors(shape * counts)[0]
    top = terms.max(axis=0)
    series = top + log(stride * exp(terms - top).sum(axis=0))
    return series + 0.5 * (math.log(shape) + log_rate - held) - math.log(2 * math.pi)


@kernel
def _add_moments(position: np.ndarray, count: np.ndarray, out: np.ndarray) -> None:
    """Add the powers of each position's fraction to the row of its whole part."""
    for r in range(len(position)):
        cell = int(position[r])
        fraction, term = position[r] - cell, count[r]
        for order in range(out.shape[1]):
            out[cell, order] += term
            term *= fraction


@dataclass(frozen=True, eq=False)
class RateGrid:
    """Some rows' `log(rate)` at a dispersion of 1, as weights on a grid. Grids add up.

    `weights[i]` belongs to the point `(first + i) * _STEP * (p - 1)`. `log_y` is the sum
    of `log(y)` over the positive responses.
    """

    first: int
    weights: np.ndarray
    log_y: float

    @classmethod
    def of(cls, y: np.ndarray, weights: Weights, power: float) -> "RateGrid":
        """The grid of these rows."""
        positive = np.flatnonzero(y > 0)
        if not len(positive):
            return cls(0, np.zeros(0), 0.0)
        prior, count = (
            np.broadcast_to(w, y.shape)[positive].astype(float) for w in weights[:2]
        )
        log_y = log(y[positive])
        log_rate = log(prior / (2 - power)) + (2 - power) * log_y
        position = log_rate / (_STEP * (power - 1))
        least = math.floor(position.min())
        position -= least
        moments = np.zeros((int(position.max()) + 1, len(_NODES)))
        _add_moments(position, count, moments)
        by_node = moments @ np.linalg.inv(np.vander(_NODES, increasing=True))
        spread = np.zeros(len(moments) + len(_NODES) - 1)
        for at, column in enumerate(by_node.T):
            spread[at : at + len(column)] += column
        return cls(least + int(_NODES[0]), spread, float((count * log_y).sum()))

    def __add__(self, other: "RateGrid") -> "RateGrid":
        if not (len(self.weights) and len(other.weights)):
            return self if len(self.weights) else other
        first = min(self.first, other.first)
        stop = max(grid.first + len(grid.weights) for grid in (self, other))
        weights = np.zeros(stop - first)
        for grid in (self, other):
            weights[grid.first - first :][: len(grid.weights)] += grid.weights
        return RateGrid(first, weights, self.log_y + other.log_y)

    def loglik(self, deviance: float, power: float) -> float:
        """The log-likelihood of a fit with this deviance, at the best dispersion."""
        if not (len(self.weights) and math.isfinite(deviance)):
            return math.nan
        if deviance <= 0:
            return math.inf
        step, reach = _STEP * (power - 1), len(_NODES) // 2
        # At the optimum, `deviance / (2 phi)` is the sum of the slopes of `saturated`,
        # which fall from `1 / (p - 1)` at small rates to 1/2 at large ones.
        greatest = math.log(deviance / self.weights.sum())
        least = greatest + math.log((power - 1) / 2)
        shifts = np.arange(
            math.ceil((greatest + _SEARCH_MARGIN) / step),
            math.floor((least - _SEARCH_MARGIN) / step),
            -1,
        )
        points = self.first - shifts[0] + np.arange(len(self.weights) + len(shifts) - 1)
        values = np.correlate(saturated(points * step, power), self.weights)
        values -= deviance / 2 * np.exp(-shifts * step)
        best = reach + int(np.argmax(values[reach:-reach]))
        return _peak(values[best - reach : best + reach + 1]) - self.log_y


def _peak(values: np.ndarray) -> float:
    """The maximum, beside the middle one, of the polynomial through evenly spaced values."""
    reach = len(values) // 2
    x, middle = np.linspace(-1, 1, len(values)), values[reach]
    curve = np.linalg.solve(np.vander(x), values - middle)
    turns = np.clip(np.roots(np.polyder(curve)).real, -1 / reach, 1 / reach)
    return float(middle + np.polyval(curve, turns).max(initial=0))
