"""Loops over rows that each have a cell and a few values, for tabulated curves.

Values are held row by row. A row has one value, or is padded with zeros to a multiple of
`HALF`, so that it can be added to a table as whole vectors.
"""

import numpy as np

from fastglm.jit import kernel
from fastglm.kernels.lanes import HALF, LANES, add_half, add_lanes


def padded_values(count: int) -> int:
    """The length of a row that holds `count` values."""
    return count if count == 1 else -(-count // HALF) * HALF


@kernel
def bernstein(
    x: np.ndarray,
    starts: np.ndarray,
    scales: np.ndarray,
    bounded: np.ndarray,
    interval: np.ndarray,
    out: np.ndarray,
) -> None:
    """Each row's `interval`, which starts as zeros, and `u^j (1 - u)^(3 - j)` there.

    On interval `i`, `u = (x - starts[i]) * scales[i]`. Where `bounded[i]` is zero, the
    values are the plain powers of `u`.
    """
    for knot in starts[1:]:
        for r in range(len(x)):
            interval[r] += x[r] >= knot
    for r in range(len(x)):
        i = interval[r]
        u = (x[r] - starts[i]) * scales[i]
        s = 1.0 - u * bounded[i]
        out[r, 0], out[r, 1] = s * s * s, s * s * u
        out[r, 2], out[r, 3] = s * u * u, u * u * u


@kernel
def combine_rows(
    cells: np.ndarray, values: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    """Add `values[r] @ table[cells[r]]` to each `out[r]`, whose length is padded."""
    count, length = table.shape[1:]
    for r in range(len(cells)):
        for i in range(count):
            at = (cells[r] * count + i) * length
            for j in range(0, length, HALF):
                add_half(out, r * length + j, table, at + j, values[r, i])


@kernel
def row_products(
    left: np.ndarray, tall: int, right: np.ndarray, wide: int, out: np.ndarray
) -> None:
    """Each row's Kronecker product of `tall` values on the left and `wide` on the right.

    `out` starts as zeros.
    """
    length = out.shape[1]
    if wide == HALF:
        for r in range(len(out)):
            for i in range(tall):
                add_half(out, r * length + i * HALF, right, r * HALF, left[r, i])
    else:
        for r in range(len(out)):
            for i in range(tall):
                for j in range(wide):
                    out[r, i * wide + j] = left[r, i] * right[r, j]


@kernel
def add_looked_up(
    cells: np.ndarray, values: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    """Add `values[r] @ table[cells[r]]` to each `out[r]`."""
    if table.shape[1] == 4:
        for r in range(len(out)):
            c = cells[r]
            first = values[r, 0] * table[c, 0] + values[r, 1] * table[c, 1]
            out[r] += first + values[r, 2] * table[c, 2] + values[r, 3] * table[c, 3]
    else:
        for r in range(len(out)):
            total = 0.0
            for i in range(table.shape[1]):
                total += values[r, i] * table[cells[r], i]
            out[r] += total


@kernel
def add_counts(
    cells: np.ndarray, pairs: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """For each pair `(a, b, stride, at)`, sum the weights by `cells[a]` and `cells[b]`.

    A row's weight goes to `out[at + cells[a] * stride + cells[b]]`.
    """
    # Three pairs at a time: one alone waits for its own last store to the same cell.
    whole = len(pairs) - len(pairs) % 3
    for n in range(0, whole, 3):
        p0, p1, p2 = pairs[n], pairs[n + 1], pairs[n + 2]
        a0, b0, s0, t0 = cells[p0[0]], cells[p0[1]], np.uint64(p0[2]), out[p0[3] :]
        a1, b1, s1, t1 = cells[p1[0]], cells[p1[1]], np.uint64(p1[2]), out[p1[3] :]
        a2, b2, s2, t2 = cells[p2[0]], cells[p2[1]], np.uint64(p2[2]), out[p2[3] :]
        for r in range(len(weights)):
            w = weights[r]
            i, j, k = a0[r] * s0 + b0[r], a1[r] * s1 + b1[r], a2[r] * s2 + b2[r]
            t0[i] += w
            t1[j] += w
            t2[k] += w
    for n in range(whole, len(pairs)):
        p0 = pairs[n]
        a0, b0, s0, t0 = cells[p0[0]], cells[p0[1]], np.uint64(p0[2]), out[p0[3] :]
        for r in range(len(weights)):
            t0[a0[r] * s0 + b0[r]] += weights[r]


@kernel
def add_outer(
    left_cells: np.ndarray,
    left: np.ndarray,
    right_cells: np.ndarray,
    right: np.ndarray,
    stride: int,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each row's weighted outer product of its `left` and `right` values to a cell.

    The cell is `out[left_cells * stride + right_cells]`. A `left` without rows stands for
    ones. With a `stride` of zero the product is taken to be symmetric, and may be left
    incomplete above the diagonal.
    """
    tall, wide = out.shape[1:]
    ones = len(left) == 0
    if wide == HALF and ones:
        for r in range(len(weights)):
            cell = left_cells[r] * stride + right_cells[r]
            add_half(out, cell * HALF, right, r * HALF, weights[r])
    elif wide == HALF:
        for r in range(len(weights)):
            w, at = weights[r], (left_cells[r] * stride + right_cells[r]) * tall * HALF
            if tall == 4:  # two splines; a loop of known length is unrolled
                for i in range(4):
                    add_half(out, at + i * HALF, right, r * HALF, w * left[r, i])
            else:
                for i in range(tall):
                    add_half(out, at + i * HALF, right, r * HALF, w * left[r, i])
    else:
        whole = wide - wide % LANES
        for r in range(len(weights)):
            cell = left_cells[r] * stride + right_cells[r]
            for i in range(tall):
                w = weights[r] if ones else weights[r] * left[r, i]
                at = (cell * tall + i) * wide
                needed = wide if stride or ones else i + 1
                for j in range(0, min(whole, needed), LANES):
                    add_lanes(out, at + j, right, r * wide + j, w)
                if whole < needed:
                    add_half(out, at + whole, right, r * wide + whole, w)
