"""A piece of the design matrix, and its products with vectors."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from fastglm.jit import kernel
from fastglm.kernels.bundles import bundled
from fastglm.kernels.tabulated import ONES, Tabulated


class Block(NamedTuple):
    """Rows `start:stop` of a design matrix, in which factors stay codes.

    Its columns are a constant, the dense columns, and then the sparse ones. Dense
    column `j` is `numbers[dense[j]] - centre[j]`. Each slot gives every row one sparse
    entry: slot `s` puts it in column `slots[s, 1] + codes[slots[s, 0]]`, with the value
    `numbers[slots[s, 2]]`, or 1 where that index is negative. Slots of ones come first,
    and their columns end before any slot that starts later. No slot runs across one of
    the `ends`.

    The columns of the `tabulated` curves have no slots, and a negative entry in `dense`.
    Code that reads `numbers` and `slots` itself needs a block without them.
    """

    numbers: np.ndarray
    dense: np.ndarray
    centre: np.ndarray
    codes: np.ndarray
    slots: np.ndarray
    start: int
    stop: int
    width: int
    ends: tuple[int, ...] = ()
    tabulated: tuple[Tabulated, ...] = ()

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.stop - self.start

    @property
    def stored_columns(self) -> np.ndarray:
        """The constant, and the dense columns that are not tabulated."""
        return np.append(0, 1 + np.flatnonzero(self.dense >= 0))

    def slot_stops(self) -> list[int]:
        """For each slot, a column that all its entries come before."""
        ends = [*self.ends, self.width]
        edges = sorted(ends + self.slots[:, 1].tolist())
        return [
            edges[bisect_right(edges, start)]
            if row < 0
            else ends[bisect_right(ends, start)]
            for _, start, row in self.slots.tolist()
        ]

    def sparse_part(self) -> "Block":
        """The block in which the dense columns are zero."""
        sparse = (t for t in self.tabulated if t.tensor.start > len(self.dense))
        return self._replace(dense=self.dense[:0], tabulated=tuple(sparse))

    def stored_dense(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`numbers`, `dense` and `centre`, without the tabulated columns."""
        if not self.tabulated:
            return self.numbers, self.dense, self.centre
        stored = np.flatnonzero(self.dense >= 0)
        return self.numbers, self.dense[stored], self.centre[stored]


def _tile(block: Block, vectors: int) -> int:
    """Rows to take at a time: long runs for one vector, the L2 cache for several."""
    return 4096 if vectors == 1 else max(256, 24_576 // (len(block.dense) + 8))


def product(block: Block, coefficients: np.ndarray) -> np.ndarray:
    """`X b` for each row `b` of `coefficients`, as the rows of the result."""
    coefficients = np.ascontiguousarray(coefficients)
    out = np.empty((len(coefficients), block.rows))
    dense = coefficients
    if block.tabulated:
        dense = coefficients.take(block.stored_columns, axis=1)
    _dense_product(
        *block.stored_dense(), block.start, dense, out, _tile(block, len(out))
    )
    numbers, slots = block.numbers, block.slots
    if bundles := bundled(slots, block.width, block.rows):
        cells, slots = bundles.codes(block.codes, block.start, block.rows), bundles.rest
        table = bundles.spread(coefficients)
        _sparse_product(numbers, cells, bundles.slots, 0, table, out)
    if len(slots):
        _sparse_product(numbers, block.codes, slots, block.start, coefficients, out)
    if block.tabulated:
        _tabulated_product(block, coefficients, out)
    return out


def add_transposed(block: Block, vectors: np.ndarray, out: np.ndarray) -> None:
    """Add `X'r` for each row `r` of `vectors` to the same row of `out`."""
    vectors = np.ascontiguousarray(vectors)
    dense, tile = block.stored_dense(), _tile(block, len(out))
    if block.tabulated:
        sums = np.zeros((len(out), 1 + len(dense[1])))
        _dense_transposed(*dense, block.start, vectors, sums, tile)
        out[:, block.stored_columns] += sums
        _tabulated_transposed(block, vectors, out)
    else:
        _dense_transposed(*dense, block.start, vectors, out, tile)
    numbers, slots = block.numbers, block.slots
    if bundles := bundled(slots, block.width, block.rows):
        cells, slots = bundles.codes(block.codes, block.start, block.rows), bundles.rest
        sums = np.zeros((len(out), bundles.cells))
        _sparse_transposed(numbers, cells, bundles.slots, 0, vectors, sums)
        bundles.gather(sums, out)
    if len(slots):
        _sparse_transposed(numbers, block.codes, slots, block.start, vectors, out)


def _as_factors(block: Block) -> tuple[list[Tabulated], Block | None]:
    """The tabulated curves with one value in a row, and a block with a slot for each."""
    single = [t for t in block.tabulated if t.tensor.forms[0].values == 1]
    if not single:
        return single, None
    single.sort(key=lambda t: t.entries(t.tensor.forms[0])[1] is not ONES)
    codes, slots, width = [], [], 0
    scales: list[np.ndarray] = []
    for at, curves in enumerate(single):
        cells, values = curves.entries(curves.tensor.forms[0])
        codes.append(cells)
        slots.append((at, width, -1 if values is ONES else len(scales)))
        if values is not ONES:
            scales.append(values[:, 0])
        width += curves.tensor.forms[0].cells
    numbers = np.array(scales, float).reshape(len(scales), block.rows)
    dense = numbers, block.dense[:0], block.centre[:0]
    return single, Block(*dense, np.array(codes), np.array(slots), 0, block.rows, width)


def _tabulated_product(block: Block, coefficients: np.ndarray, out: np.ndarray) -> None:
    single, cells = _as_factors(block)
    if cells is not None:
        table = np.hstack([curves.table(coefficients)[:, :, 0] for curves in single])
        _sparse_product(cells.numbers, cells.codes, cells.slots, 0, table, out)
    for curves in block.tabulated:
        if curves not in single:
            curves.add_product(coefficients, out)


def _tabulated_transposed(block: Block, vectors: np.ndarray, out: np.ndarray) -> None:
    single, cells = _as_factors(block)
    if cells is not None:
        sums = np.zeros((len(out), cells.width))
        _sparse_transposed(cells.numbers, cells.codes, cells.slots, 0, vectors, sums)
        for curves, start in zip(single, cells.slots[:, 1].tolist()):
            stop = start + curves.tensor.forms[0].cells
            curves.add_gathered(sums[:, start:stop], out)
    for curves in block.tabulated:
        if curves not in single:
            curves.add_transposed(vectors, out)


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
