"""Splines, polynomials and scalings, all as piecewise polynomials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastglm.design.formula import Variable
from fastglm.errors import DataError, FormulaError
from fastglm.kernels.columns import piecewise
from fastglm.kernels.tabulated import Intervals, Margin

# A polynomial is aliased if lower degrees leave under 1e-7 of it; this is the square.
DEGENERATE = 1e-14
# A remainder this small is rounding: the sample has no more distinct values.
EXHAUSTED = 1e-12
# With more distinct values, multiplying by the basis costs a view more than it saves.
MOST_TABULATED = 2**13


@dataclass(frozen=True, eq=False)
class Curve:
    """Columns that are polynomials in `t = (x - starts[i]) / unit` on interval `i`.

    Interval `i` begins at `starts[i]`; the first and the last go on without end.
    `table[i, j]` holds the coefficients, highest power first, of column `first[i] + j`,
    and the other columns are zero there. `fitted_range` has the least and greatest `x`
    of the fit, for a spline or polynomial; beyond them it is extrapolated.
    """

    starts: np.ndarray
    table: np.ndarray
    first: np.ndarray
    unit: float = 1.0
    fitted_range: tuple[float, float] | None = None

    @property
    def size(self) -> int:
        """The number of columns."""
        return int(self.first[-1]) + self.table.shape[1]

    @property
    def local(self) -> bool:
        """Whether each row has zeros in some columns."""
        return bool(self.first[-1])

    def _evaluate(
        self, x: np.ndarray, shifts: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        interval = np.zeros(len(x), np.uint32)
        piecewise(x, self.starts, 1 / self.unit, self.table, shifts, interval, out)
        return interval

    def columns(self, x: np.ndarray) -> np.ndarray:
        """Every column, as a row of the result."""
        out = np.zeros((self.size, len(x)))
        self._evaluate(x, self.first, out)
        return out

    def nonzeros(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's consecutive non-zero values, and the column of the first."""
        out = np.empty((self.table.shape[1], len(x)))
        return out, self.first[self._evaluate(x, 0 * self.first, out)]

    def margin(self, values: np.ndarray | None) -> Margin | None:
        """The curve as tables, given its number's distinct `values` if that is coded.

        A polynomial, or a spline above the cubic, has none unless the values are few.
        """
        is_spline = len(self.starts) > 1 and self.size > 1 and self.table.shape[2] <= 4
        intervals = self._intervals() if is_spline else None
        if values is not None and len(values) <= MOST_TABULATED:
            basis = np.ascontiguousarray(self.columns(values).T)
            return Margin(np.abs(basis).max(axis=0), values, basis, intervals)
        if intervals is None:
            return None
        # A polynomial lies within the range of its Bernstein coefficients. On an interval
        # without a width, the rows fitted are all at the start.
        shares = np.where(
            intervals.bounded[:, None], [1, 1 / 3, 1 / 3, 1], [1, 0, 0, 0]
        )
        largest = np.abs(intervals.table * shares[:, :, None]).max(axis=(0, 1))
        return Margin(largest, values, None, intervals)

    def _intervals(self) -> Intervals:
        """The spline in Bernstein polynomials, whose sums do not cancel as powers' do."""
        count, nonzero, terms = self.table.shape
        end = self.fitted_range[1] if self.fitted_range else self.starts[-1]
        widths = np.diff(self.starts, append=end)
        bounded = widths > 0
        widths = np.where(bounded, widths, self.unit)
        powers = np.zeros((count, 4, self.size))
        for at, first in enumerate(self.first):
            powers[at, :terms, first : first + nonzero] = self.table[at].T[::-1]
        powers *= ((widths / self.unit)[:, None] ** np.arange(4))[:, :, None]
        # u^n is u^n (u + (1 - u))^(3 - n), expanded.
        change = [[math.comb(3 - n, 3 - j) for n in range(4)] for j in range(4)]
        table = np.where(bounded[:, None, None], np.array(change) @ powers, powers)
        return Intervals(self.starts, 1 / widths, bounded.astype(float), table)


def quantile_levels(variable: Variable) -> np.ndarray:
    """The probabilities of the quantiles that a transform needs, both ends included."""
    size = variable.size or 1
    count = {"qcut": size + 1, "cr": size, "bs": size - variable.degree + 2}.get(
        variable.transform or "", 2
    )
    return np.linspace(0, 1, 2 if variable.breaks is not None else max(count, 2))


def b_spline(variable: Variable, quantiles: np.ndarray) -> Curve:
    """The B-splines, whose end pieces continue outside the range, as in R.

    Those pieces might turn, so a monotone spline continues as a straight line.
    """
    from scipy.interpolate import BSpline

    low, high = quantiles[0], quantiles[-1]
    given = np.array(variable.breaks or [])
    if ((given <= low) | (given >= high)).any():
        raise FormulaError(
            f"The knots of {variable.name} must lie inside the range fitted, "
            f"which is {low:g} to {high:g}."
        )
    edges = np.unique(np.r_[quantiles, given])
    degree, unit = variable.degree, high - low
    knots = (np.r_[[low] * degree, edges, [high] * degree] - low) / unit
    splines = BSpline(knots, np.eye(len(knots) - degree - 1), degree)
    starts, first = edges[:-1], np.arange(len(edges) - 1)
    if variable.monotone:
        starts, first = np.r_[low, edges], np.r_[0, first, first[-1]]
    taylor = [
        splines((starts - low) / unit, power) / math.factorial(power)
        for power in range(degree, -1, -1)
    ]
    pieces, columns = (
        np.arange(len(first))[:, None],
        first[:, None] + np.arange(degree + 1),
    )
    table = np.ascontiguousarray(np.stack(taylor, axis=-1)[pieces, columns])
    if variable.monotone:
        table[[0, -1], :, :-2] = 0
    return Curve(starts, table, first, unit, (float(low), float(high)))


def natural_spline(
    quantiles: np.ndarray, knots: Sequence[float] | None = None
) -> Curve:
    """For each knot, the natural cubic spline that is 1 there and 0 at the others.

    Unless `knots` are given, they are the quantiles, which span the range fitted.
    """
    from scipy.interpolate import CubicSpline

    edges = np.unique(quantiles if knots is None else knots)
    ends = float(min(quantiles)), float(max(quantiles))
    unit = edges[-1] - edges[0]
    spline = CubicSpline(
        (edges - edges[0]) / unit, np.eye(len(edges)), bc_type="natural"
    )
    lines = np.zeros((2, len(edges), 4))  # straight beyond the outer knots
    lines[:, :, 2], lines[:, :, 3] = spline([0, 1], 1), spline([0, 1])
    table = np.concatenate([lines[:1], spline.c.transpose(1, 2, 0), lines[1:]])
    starts = np.r_[min(ends[0], edges[0]), edges]
    table[0, :, 3] += table[0, :, 2] * (starts[0] - edges[0]) / unit
    first = np.zeros(len(starts), np.intp)
    return Curve(starts, np.ascontiguousarray(table), first, unit, ends)


def polynomials(
    variable: Variable,
    rough: Curve,
    gram: np.ndarray,
    quantiles: np.ndarray,
) -> Curve:
    """`poly`, `scale` or `center`, from rough polynomials and their Gram matrix.

    `quantiles` run from the least value fitted to the greatest.
    """
    if variable.transform == "center":
        slope, constant = rough.table[0, 1]
        table = (
            np.array([[1, (constant - gram[0, 1] / gram[0, 0]) / slope]]) * rough.unit
        )
        return replace(rough, table=table[None])
    try:
        lower = np.linalg.cholesky(gram)
    except np.linalg.LinAlgError:
        lower = 0 * gram
    if (
        lower.diagonal() ** 2 <= DEGENERATE * np.maximum(gram.diagonal(), gram[0, 0])
    ).any():
        raise DataError(
            f"{variable.name} needs more distinct values than its degree. Lower it."
        )
    table = np.linalg.solve(lower, rough.table[0])  # orthonormal, as in R
    if variable.transform == "scale":
        table = table[1:] * np.sqrt(gram[0, 0] - 1)
    else:
        rough = replace(rough, fitted_range=(float(quantiles[0]), float(quantiles[-1])))
    return replace(rough, table=np.ascontiguousarray(table[None]))


def rough_polynomials(x: np.ndarray, weight: np.ndarray, degree: int) -> Curve:
    """Polynomials from degree 0, orthogonal on a sample, by Stieltjes' recurrence."""
    origin = float(np.average(x, weights=weight))
    unit = float(np.abs(x - origin).max()) or 1.0
    t, weight = (x - origin) / unit, weight / weight.sum()
    table = np.zeros((degree + 2, degree + 1))  # the last row stands for degree -1
    table[0, -1], now, before, norm = 1.0, np.ones_like(t), np.zeros_like(t), 0.0
    for n in range(degree):
        shift = weight @ (t * now * now)
        after = (t - shift) * now - norm * before
        table[n + 1] = np.roll(table[n], -1) - shift * table[n] - norm * table[n - 1]
        norm = float(np.sqrt(weight @ (after * after)))
        norm = norm if norm > EXHAUSTED else 1.0
        table[n + 1] /= norm
        now, before = after / norm, now
    return Curve(
        np.array([origin]), table[None, :-1].copy(), np.zeros(1, np.intp), unit
    )
