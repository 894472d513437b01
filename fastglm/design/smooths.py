"""Penalised cubic splines, in the basis that makes their penalty diagonal.

A spline is given by its values at the knots, as in mgcv's `cr` and `cc` bases (Wood 2017,
"Generalized Additive Models", section 5.3). Those values are rotated onto the penalty's
eigenvectors. The columns are then the constant, the straight line unless the spline is
cyclic, and ever rougher curves. A rotation leaves a tensor product's penalties as they
are, and makes them diagonal too.
"""

from dataclasses import replace

import numpy as np

from fastglm.design.curves import Curve


def natural_basis(knots: np.ndarray, low: float, high: float) -> Curve:
    """The natural splines with these knots, for numbers from `low` to `high`."""
    from scipy.interpolate import CubicSpline

    unit, count = knots[-1] - knots[0], len(knots)
    t = (knots - knots[0]) / unit
    second_differences, gram = _second_differences(np.diff(t))
    values = _eigenvectors(second_differences[1:-1], gram[1:-1, 1:-1], count - 2)
    line = (t - t.mean()) / t.std()
    spline = CubicSpline(t, np.c_[np.ones(count), line, values], bc_type="natural")
    # The spline is straight beyond the outer knots.
    starts = np.r_[min(low, knots[0]), knots]
    lines = np.zeros((2, count, 4))
    lines[:, :, 2], lines[:, :, 3] = spline([0, 1], 1), spline([0, 1])
    lines[0, :, 3] += lines[0, :, 2] * (starts[0] - knots[0]) / unit
    table = np.concatenate([lines[:1], spline.c.transpose(1, 2, 0), lines[1:]])
    table[:, 0], table[:, 1, :2] = [0, 0, 0, 1], 0  # without any rounding
    return _curve(starts, table, unit, low, high)


def cyclic_basis(knots: np.ndarray) -> Curve:
    """The splines that meet themselves smoothly at the first and the last knot."""
    from scipy.interpolate import CubicSpline

    unit, count = knots[-1] - knots[0], len(knots) - 1
    t = (knots - knots[0]) / unit
    joined = np.eye(count)[np.arange(count + 1) % count]  # the last knot is the first
    left, right = (joined.T @ part @ joined for part in _second_differences(np.diff(t)))
    values = np.c_[np.ones(count), _eigenvectors(left, right, rank=count - 1)]
    table = CubicSpline(t, joined @ values, bc_type="periodic").c.transpose(1, 2, 0)
    table[:, 0] = [0, 0, 0, 1]
    return _curve(knots[:-1], table, unit, knots[0], knots[-1])


def _second_differences(widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`D` and `B`, by which a spline's values `f` and second derivatives `d` at the knots
    satisfy `D f = B d`. Its penalty is `d'Bd`.
    """
    differences, gram = np.zeros((2, len(widths) + 1, len(widths) + 1))
    for at, width in enumerate(widths):
        pair = slice(at, at + 2)
        differences[pair, pair] += np.array([[-1, 1], [1, -1]]) / width
        gram[pair, pair] += np.array([[2, 1], [1, 2]]) * width / 6
    return differences, gram


def _eigenvectors(differences: np.ndarray, gram: np.ndarray, rank: int) -> np.ndarray:
    """Those of `D'B⁻¹D` outside its null space, the smoothest first, with mean square 1.

    They come from the matrix's root, which keeps its digits under very uneven knots.
    """
    root = np.linalg.solve(np.linalg.cholesky(gram), differences)
    vectors = np.linalg.svd(root, full_matrices=False)[2][:rank][::-1]
    signs = np.sign(vectors @ np.sqrt(np.arange(vectors.shape[1]) + 1.0))
    return vectors.T * np.where(signs, signs, 1) * np.sqrt(vectors.shape[1])


def _curve(
    starts: np.ndarray, table: np.ndarray, unit: float, low: float, high: float
) -> Curve:
    first, ends = np.zeros(len(starts), np.intp), (float(low), float(high))
    return Curve(starts, np.ascontiguousarray(table), first, float(unit), ends)


def centred(curve: Curve, means: np.ndarray) -> Curve:
    """A basis without its constant, and with each other column less its mean."""
    table = curve.table[:, 1:].copy()
    table[:, :, -1] -= means[1:]
    return replace(curve, table=table)


def roughness(curve: Curve) -> np.ndarray:
    """The integral of each column's squared second derivative, in the curve's unit."""
    assert curve.fitted_range
    ends = np.r_[curve.starts[1:], max(curve.fitted_range[1], curve.starts[-1])]
    widths = ((ends - curve.starts) / curve.unit)[:, None]
    left = 2 * curve.table[:, :, 1]
    right = left + 6 * curve.table[:, :, 0] * widths
    return (widths * (left**2 + left * right + right**2) / 3).sum(axis=0)
