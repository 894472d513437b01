"""Loops over single columns, for reading, sampling and expanding them."""

import numpy as np

from fastglm.jit import kernel, ordered_kernel


@kernel
def copy_column(x: np.ndarray, out: np.ndarray) -> float:
    """Copy `x` and return its kurtosis, which is NaN if a value is not finite."""
    origin = x[0]
    s1 = s2 = s3 = s4 = 0.0
    for r in range(len(x)):
        out[r] = x[r]
        d = x[r] - origin
        s1, s2, s3, s4 = s1 + d, s2 + d * d, s3 + d * d * d, s4 + (d * d) * (d * d)
    mean = s1 / len(x)
    second = s2 - mean * s1
    fourth = s4 - 4 * mean * s3 + 6 * mean * mean * s2 - 3 * mean * mean * mean * s1
    return 0.0 if second == 0.0 else len(x) * (fourth / second) / second


@kernel
def recode(codes: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """`out[:] = table[codes]`, without widening the codes first."""
    for r in range(len(codes)):
        out[r] = table[codes[r]]


@kernel
def favour_rare(
    cells: np.ndarray,
    classes: np.ndarray,
    sampling_weight: np.ndarray,
    counts: np.ndarray,
    quota: float,
    chance: np.ndarray,
    stride: int,
) -> None:
    """Raise each row's `chance` until `quota` rows of its cell and class are expected.

    `counts` is zeroed space with a row for each cell and a column for each class. Only
    one row in `stride` is counted, and a cell that this misses keeps all its rows.
    """
    for r in range(0, len(cells), stride):
        counts[cells[r], classes[r]] += stride * sampling_weight[r]
    for i in range(counts.shape[0]):
        for j in range(counts.shape[1]):
            counts[i, j] = quota / counts[i, j]
    for r in range(len(cells)):
        chance[r] = max(chance[r], counts[cells[r], classes[r]])


@ordered_kernel
def piecewise(
    x: np.ndarray,
    starts: np.ndarray,
    scale: float,
    table: np.ndarray,
    shifts: np.ndarray,
    interval: np.ndarray,
    out: np.ndarray,
) -> None:
    """Evaluate polynomials in `(x - starts[i]) * scale`, on the interval `i` of `x`.

    `table[i, j]` holds the coefficients, highest power first, of the one that goes to
    `out[shifts[i] + j]`. The intervals are left in `interval`, which starts as zeros.
    """
    for knot in starts[1:]:
        for r in range(len(x)):
            interval[r] += x[r] >= knot
    for r in range(len(x)):
        i = interval[r]
        t = (x[r] - starts[i]) * scale
        for j in range(table.shape[1]):
            if table.shape[2] == 4:
                value = (table[i, j, 0] * t + table[i, j, 1]) * t + table[i, j, 2]
                value = value * t + table[i, j, 3]
            else:
                value = 0.0
                for power in range(table.shape[2]):
                    value = value * t + table[i, j, power]
            out[shifts[i] + j, r] = value


@kernel
def join_levels(
    left: np.ndarray, right: np.ndarray, shift: int, parents: np.ndarray
) -> None:
    """Join node `left[r]` to node `shift + right[r]` in a union-find forest."""
    for r in range(len(left)):
        a, b = parents[left[r]], parents[shift + right[r]]
        if a != b:
            while parents[a] != a:
                parents[a] = parents[parents[a]]
                a = parents[a]
            while parents[b] != b:
                parents[b] = parents[parents[b]]
                b = parents[b]
            root = min(a, b)
            parents[a] = parents[b] = root
            parents[left[r]] = parents[shift + right[r]] = root
