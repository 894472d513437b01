"""A piece of the design matrix, and its products with vectors."""

from typing import NamedTuple

import numpy as np

from fastglm.jit import kernel
from fastglm.kernels.bundles import bundled


class Block(NamedTuple):
    """Rows `start:stop` of a design matrix, in which factors stay codes.

    Its columns are a constant, the dense columns, and then the sparse ones. Dense
    column `j` is `numbers[dense[j]] - centre[j]`. Each slot gives every row one sparse
    entry: slot `s` puts it in column `slots[s, 1] + codes[slots[s, 0]]`, with the value
    `numbers[slots[s, 2]]`, or 1 where that index is negative. Slots of ones come first,
    and their columns end before any slot that starts later.
    """

    numbers: np.ndarray
    dense: np.ndarray
    centre: np.ndarray
    codes: np.ndarray
    slots: np.ndarray
    start: int
    stop: int
    width: int

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.stop - self.start


def _tile(block: Block, vectors: int) -> int:
    """Rows to take at a time: long runs for one vector, the L2 cache for several."""
    return 4096 if vectors == 1 else max(256, 24_576 // (len(block.dense) + 8))


def product(block: Block, coefficients: np.ndarray) -> np.ndarray:
    """`X b` for each row `b` of `coefficients`, as the rows of the result."""
    coefficients = np.ascontiguousarray(coefficients)
    out = np.empty((len(coefficients), block.rows))
    _dense_product(*block[:3], block.start, coefficients, out, _tile(block, len(out)))
    numbers, slots = block.numbers, block.slots
    if bundles := bundled(slots, block.width, block.rows):
        cells, slots = bundles.codes(block.codes, block.start, block.rows), bundles.rest
        table = bundles.spread(coefficients)
        _sparse_product(numbers, cells, bundles.slots, 0, table, out)
    if len(slots):
        _sparse_product(numbers, block.codes, slots, block.start, coefficients, out)
    return out


def add_transposed(block: Block, vectors: np.ndarray, out: np.ndarray) -> None:
    """Add `X'r` for each row `r` of `vectors` to the same row of `out`."""
    vectors = np.ascontiguousarray(vectors)
    _dense_transposed(*block[:3], block.start, vectors, out, _tile(block, len(out)))
    numbers, slots = block.numbers, block.slots
    if bundles := bundled(slots, block.width, block.rows):
        cells, slots = bundles.codes(block.codes, block.start, block.rows), bundles.rest
        sums = np.zeros((len(out), bundles.cells))
        _sparse_transposed(numbers, cells, bundles.slots, 0, vectors, sums)
        bundles.gather(sums, out)
    if len(slots):
        _sparse_transposed(numbers, block.codes, slots, block.start, vectors, out)


@kernel
def _dense_product(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    start: int,
    coefficients: np.ndarray,
    out: np.ndarray,
    tile: int,
) -> None:
    last = len(dense) - 1
    for first in range(0, out.shape[1], tile):
        at = start + first
        for v in range(len(out)):
            b, eta = coefficients[v], out[v, first : first + tile]
            for r in range(len(eta)):
                eta[r] = b[0]
            for j in range(0, len(dense), 4):
                # Past the end, the last column stands in with a coefficient of zero.
                k, m, n = min(j + 1, last), min(j + 2, last), min(j + 3, last)
                x0, x1 = numbers[dense[j], at:], numbers[dense[k], at:]
                x2, x3 = numbers[dense[m], at:], numbers[dense[n], at:]
                c0, c1, c2, c3 = centre[j], centre[k], centre[m], centre[n]
                b0, b1 = b[1 + j], b[1 + k] if k > j else 0.0
                b2, b3 = b[1 + m] if m > k else 0.0, b[1 + n] if n > m else 0.0
                if b0 == b1 == b2 == b3 == 0.0:
                    continue
                for r in range(len(eta)):
                    left = b0 * (x0[r] - c0) + b1 * (x1[r] - c1)
                    eta[r] += left + b2 * (x2[r] - c2) + b3 * (x3[r] - c3)


@kernel
def _dense_transposed(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    start: int,
    vectors: np.ndarray,
    out: np.ndarray,
    tile: int,
) -> None:
    last = len(dense) - 1
    for first in range(0, vectors.shape[1], tile):
        at = start + first
        for v in range(len(out)):
            sums, u = out[v], vectors[v, first : first + tile]
            total = 0.0
            for r in range(len(u)):
                total += u[r]
            sums[0] += total
            for j in range(0, len(dense), 3):
                k, m = min(j + 1, last), min(j + 2, last)
                x0, x1 = numbers[dense[j], at:], numbers[dense[k], at:]
                x2, c0, c1, c2 = numbers[dense[m], at:], centre[j], centre[k], centre[m]
                s0 = s1 = s2 = 0.0
                for r in range(len(u)):
                    s0 += u[r] * (x0[r] - c0)
                    s1 += u[r] * (x1[r] - c1)
                    s2 += u[r] * (x2[r] - c2)
                sums[1 + j] += s0
                sums[1 + k] += s1 if k > j else 0.0
                sums[1 + m] += s2 if m > k else 0.0


@kernel
def _sparse_product(
    numbers: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    start: int,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    for v in range(len(out)):
        b, eta, s = coefficients[v], out[v], 0
        while s < len(slots):
            c0, b0 = codes[slots[s, 0], start:], b[slots[s, 1] :]
            if slots[s, 2] >= 0:
                x = numbers[slots[s, 2], start:]
                for r in range(len(eta)):
                    eta[r] += x[r] * b0[c0[r]]
                s += 1
            elif s + 2 < len(slots) and slots[s + 2, 2] < 0:
                c1, b1 = codes[slots[s + 1, 0], start:], b[slots[s + 1, 1] :]
                c2, b2 = codes[slots[s + 2, 0], start:], b[slots[s + 2, 1] :]
                for r in range(len(eta)):
                    eta[r] += b0[c0[r]] + b1[c1[r]] + b2[c2[r]]
                s += 3
            elif s + 1 < len(slots) and slots[s + 1, 2] < 0:
                c1, b1 = codes[slots[s + 1, 0], start:], b[slots[s + 1, 1] :]
                for r in range(len(eta)):
                    eta[r] += b0[c0[r]] + b1[c1[r]]
                s += 2
            else:
                for r in range(len(eta)):
                    eta[r] += b0[c0[r]]
                s += 1


@kernel
def _sparse_transposed(
    numbers: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    start: int,
    vectors: np.ndarray,
    out: np.ndarray,
) -> None:
    # Three slots at a time: one alone waits for its own last store to the same level.
    for v in range(len(out)):
        sums, u, s = out[v], vectors[v], 0
        while s < len(slots):
            c0, t0 = codes[slots[s, 0], start:], sums[slots[s, 1] :]
            if slots[s, 2] >= 0:
                x = numbers[slots[s, 2], start:]
                for r in range(len(u)):
                    t0[c0[r]] += x[r] * u[r]
                s += 1
            elif s + 2 < len(slots) and slots[s + 2, 2] < 0:
                c1, t1 = codes[slots[s + 1, 0], start:], sums[slots[s + 1, 1] :]
                c2, t2 = codes[slots[s + 2, 0], start:], sums[slots[s + 2, 1] :]
                for r in range(len(u)):
                    value, i, j, k = u[r], c0[r], c1[r], c2[r]
                    t0[i] += value
                    t1[j] += value
                    t2[k] += value
                s += 3
            elif s + 1 < len(slots) and slots[s + 1, 2] < 0:
                c1, t1 = codes[slots[s + 1, 0], start:], sums[slots[s + 1, 1] :]
                for r in range(len(u)):
                    value, i, j = u[r], c0[r], c1[r]
                    t0[i] += value
                    t1[j] += value
                s += 2
            else:
                for r in range(len(u)):
                    t0[c0[r]] += u[r]
                s += 1
