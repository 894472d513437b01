"""`X'WX`, summed block by block for one or more vectors of weights."""

import copy
from functools import lru_cache
from typing import Self

import numpy as np

from fastglm.jit import kernel, ordered_kernel
from fastglm.kernels.block import Block, add_transposed
from fastglm.kernels.lanes import LANES, add_lanes, aligned_zeros, padded
from fastglm.kernels.pairs import add_pairs, pair_layout
from fastglm.kernels.tabulated_gram import TabulatedSums

_TILE = 512
# Spare entries, so that the columns of a tile do not share their cache sets.
_PADDING = 8
# From this many vectors of weights on, products of columns are formed, in such groups.
_MANY, _GROUP = 15, 24
# Beyond this many sparse columns, memory matters more than whole cache lines.
_MOST_PADDED = 2**17


@lru_cache(8)
def _lower(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool)


def _arrangement(block: Block) -> tuple[object, ...]:
    """All that the sizes of the sums depend on."""
    return block.width, block.ends, (block.dense < 0).tobytes(), block.slots.tobytes()


class Gram:
    """Running sums of `X'WX`, one for each vector of weights, which may be negative.

    Without `pairs`, the products of different sparse columns are left out, so that the
    size grows with the columns and not with their square.
    """

    def __init__(self, block: Block, vectors: int = 1, pairs: bool = True) -> None:
        self.leading, self.width = 1 + len(block.dense), block.width
        self._stored, self._arrangement = block.stored_columns, _arrangement(block)
        stored, sparse = len(self._stored), block.width - self.leading
        self._dense = np.zeros((vectors, stored + 3, stored + 3))
        # For each sparse column: its products with the stored columns, then with itself.
        # Unpadded rows are added to past their end, with zeros, so spare ones follow.
        length = padded(stored + 1) if sparse <= _MOST_PADDED else stored + 1
        self._cross = aligned_zeros(vectors, sparse + LANES if sparse else 0, length)
        self._layout = pair_layout(
            block if pairs else block._replace(slots=block.slots[:0])
        )
        self._pairs = np.zeros((vectors, self._layout.size))
        self._tabulated = TabulatedSums(pairs)

    def add(self, block: Block, weights: np.ndarray) -> None:
        """Add a block's rows, with one row of `weights` for each sum."""
        if _arrangement(block) != self._arrangement:  # the kernels check no bounds
            raise ValueError(
                "A Gram takes only blocks that are arranged like its first."
            )
        weights = np.ascontiguousarray(weights)
        stored, dense = len(self._stored), block.stored_dense()
        tiles = aligned_zeros(2, stored + 3, _TILE + _PADDING)
        slots = block.slots - np.array([0, self.leading, 0])
        sparse = (block.codes, slots, block.start, weights)
        # Slots need the tile while it is still in the cache; dense columns alone do not
        # return to Python between tiles.
        if stored == 1 and self.width <= block.rows and (slots[:, 2] < 0).all():
            self._add_counts(block, weights)
        elif len(slots):
            by_row = aligned_zeros(_TILE, padded(stored + 1))
            rows = (*dense, *sparse)
            _mixed(*rows, tiles, by_row, self._dense, self._cross)
        elif len(weights) >= _MANY and stored >= _MANY:
            self._add_many(block, weights, tiles)
        else:
            _dense(*dense, block.start, weights, tiles, self._dense)
        if self._layout.size:
            add_pairs(block.numbers, *sparse, self._layout.rows, self._pairs)
        if block.tabulated:
            self._tabulated.add(block, weights)

    def _add_counts(self, block: Block, weights: np.ndarray) -> None:
        """An indicator's products with the constant and with itself are both its sum."""
        sums = np.zeros((len(weights), self.width))
        add_transposed(
            block._replace(dense=block.dense[:0], tabulated=()), weights, sums
        )
        self._dense[:, 0, 0] += sums[:, 0]
        self._cross[:, : self.width - self.leading, :2] += sums[:, self.leading :, None]

    def _add_many(self, block: Block, weights: np.ndarray, tiles: np.ndarray) -> None:
        i, j = _lower(len(self._stored)).nonzero()
        pairs = np.resize(np.c_[i, j], (-(-len(i) // _GROUP), _GROUP, 2))
        left, right = (
            aligned_zeros(n + 3, _TILE + _PADDING) for n in (len(weights), _GROUP)
        )
        out = np.zeros((len(pairs), len(left), len(right)))
        dense = block.stored_dense()
        _many(*dense, block.start, weights, tiles, left, right, pairs, out)
        sums = (
            out[:, : len(weights), :_GROUP].transpose(1, 0, 2).reshape(len(weights), -1)
        )
        self._dense[:, i, j] += sums[:, : len(i)]

    def shrink(self) -> None:
        """Free the tables of tabulated curves, which can be far larger than their sums."""
        self._tabulated.fold()

    def copy(self) -> Self:
        """Independent sums."""
        self.shrink()
        return copy.deepcopy(self)

    def __iadd__(self, other: Self) -> Self:
        self._dense += other._dense
        self._cross += other._cross
        self._pairs += other._pairs
        self._tabulated += other._tabulated
        return self

    def __sizeof__(self) -> int:
        arrays = self._dense, self._cross, self._pairs
        return sum(array.nbytes for array in arrays) + self._tabulated.__sizeof__()

    def _first_columns(self, vector: int, wide: int) -> np.ndarray:
        """The matrix's first `wide` columns, without the products of two slots."""
        stored, leading = self._stored, self.leading
        out, size = np.zeros((self.width, wide)), len(stored)
        half = self._dense[vector, :size, :size]
        corner = np.where(_lower(size), half, half.T)
        cross = self._cross[vector, : self.width - leading, :size]
        columns = slice(0, size) if size == leading else stored
        out[columns if size == leading else stored[:, None], columns] = corner
        out[leading:, columns] = cross
        if wide > leading:
            out[columns, leading:] = cross.T
        for part in self._tabulated.fold():
            part.add_to(vector, out)
        return out

    def border(self, vector: int = 0) -> np.ndarray:
        """The products of every column with the constant and the dense columns."""
        return self._first_columns(vector, self.leading)

    def diagonal(self, vector: int = 0) -> np.ndarray:
        """The product of each column with itself."""
        out, size = np.zeros(self.width), len(self._stored)
        out[self._stored] = self._dense[vector].diagonal()[:size]
        out[self.leading :] = self._cross[vector, : self.width - self.leading, size]
        self._tabulated.add_diagonal(vector, out)
        return out

    def matrix(self, vector: int = 0) -> np.ndarray:
        """The whole symmetric matrix."""
        out, leading = self._first_columns(vector, self.width), self.leading
        if self.width > leading:
            self._layout.add_to(self._pairs[vector], out[leading:, leading:])
            np.fill_diagonal(out, self.diagonal(vector))
        return out


@ordered_kernel
def _fill(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    at: int,
    w: np.ndarray,
    tiles: np.ndarray,
    fresh: bool,
) -> None:
    """Put the centred columns in `tiles[0]`, if `fresh`, and weighted in `tiles[1]`."""
    for j in range(1 + len(dense)):
        plain, weighted = tiles[0, j], tiles[1, j]
        if j == 0:
            for r in range(len(w)):
                plain[r] = 1.0
        elif fresh:
            x, c = numbers[dense[j - 1], at:], centre[j - 1]
            for r in range(len(w)):
                plain[r] = x[r] - c
        for r in range(len(w)):
            weighted[r] = plain[r] * w[r]


@kernel
def _multiply(
    left: np.ndarray, right: np.ndarray, rows: int, out: np.ndarray, lower: bool
) -> None:
    """Add `left @ right.T`, or its `lower` triangle, four by three in registers.

    All three have room for the rows by which that overshoots, three at the most.
    """
    tall, wide = len(left) - 3, len(right) - 3
    for panel in range(0, wide, 48):  # a panel of the right side stays in the L2 cache
        for i in range(panel if lower else 0, tall, 4):
            a0, a1, a2, a3 = left[i], left[i + 1], left[i + 2], left[i + 3]
            for j in range(panel, min(i + 4 if lower else wide, panel + 48, wide), 3):
                b0, b1, b2 = right[j], right[j + 1], right[j + 2]
                p0 = p1 = p2 = q0 = q1 = q2 = s0 = s1 = s2 = t0 = t1 = t2 = 0.0
                for r in range(rows):
                    u, v, w = b0[r], b1[r], b2[r]
                    p0, p1, p2 = p0 + a0[r] * u, p1 + a0[r] * v, p2 + a0[r] * w
                    q0, q1, q2 = q0 + a1[r] * u, q1 + a1[r] * v, q2 + a1[r] * w
                    s0, s1, s2 = s0 + a2[r] * u, s1 + a2[r] * v, s2 + a2[r] * w
                    t0, t1, t2 = t0 + a3[r] * u, t1 + a3[r] * v, t2 + a3[r] * w
                sums = (p0, p1, p2, q0, q1, q2, s0, s1, s2, t0, t1, t2)
                for n in range(12):
                    out[i + n // 3, j + n % 3] += sums[n]


@kernel
def _many(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    start: int,
    weights: np.ndarray,
    tiles: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    pairs: np.ndarray,
    out: np.ndarray,
) -> None:
    """Like `_dense`, with each product of two columns formed once for all the weights.

    `pairs[g]` lists the columns of a group of products, whose sums go to `out[g]`.
    """
    for first in range(0, weights.shape[1], _TILE):
        for v in range(len(weights)):
            w, copied = weights[v, first : first + _TILE], left[v]
            for r in range(len(w)):
                copied[r] = w[r]
        w = weights[0, first : first + _TILE]
        _fill(numbers, dense, centre, start + first, w, tiles, True)
        for g in range(len(pairs)):
            for n in range(pairs.shape[1]):
                x, z, both = (
                    tiles[0, pairs[g, n, 0]],
                    tiles[0, pairs[g, n, 1]],
                    right[n],
                )
                for r in range(len(w)):
                    both[r] = x[r] * z[r]
            _multiply(left, right, len(w), out[g], False)


@kernel
def _dense(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    start: int,
    weights: np.ndarray,
    tiles: np.ndarray,
    out: np.ndarray,
) -> None:
    for first in range(0, weights.shape[1], _TILE):
        for v in range(len(weights)):
            w = weights[v, first : first + _TILE]
            _fill(numbers, dense, centre, start + first, w, tiles, v == 0)
            _multiply(tiles[0], tiles[1], len(w), out[v], True)


@kernel
def _mixed(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    start: int,
    weights: np.ndarray,
    tiles: np.ndarray,
    by_row: np.ndarray,
    out: np.ndarray,
    cross: np.ndarray,
) -> None:
    size = 1 + len(dense)
    for first in range(0, weights.shape[1], _TILE):
        at = start + first
        for v in range(len(weights)):
            w = weights[v, first : first + _TILE]
            _fill(numbers, dense, centre, at, w, tiles, v == 0)
            _multiply(tiles[0], tiles[1], len(w), out[v], True)
            for j in range(size + 1):
                weighted = tiles[1, j % size]
                for r in range(len(w)):
                    by_row[r, j] = weighted[r]
            sums, lanes, length, s = cross[v], by_row.shape[1], cross.shape[2], 0
            while s < len(slots):
                c0, at0 = codes[slots[s, 0], at:], slots[s, 1]
                if slots[s, 2] >= 0:
                    x = numbers[slots[s, 2], at:]
                    for r in range(len(w)):  # the square has the value twice
                        by_row[r, size] = x[r] * w[r]
                    for j in range(0, lanes, LANES):
                        for r in range(len(w)):
                            to = (at0 + c0[r]) * length + j
                            add_lanes(sums, to, by_row, r * lanes + j, x[r])
                    s += 1
                elif s + 1 < len(slots) and slots[s + 1, 2] < 0:
                    c1, at1 = codes[slots[s + 1, 0], at:], slots[s + 1, 1]
                    for j in range(0, lanes, LANES):
                        for r in range(len(w)):
                            to0, to1 = (at0 + c0[r]) * length, (at1 + c1[r]) * length
                            add_lanes(sums, to0 + j, by_row, r * lanes + j, 1.0)
                            add_lanes(sums, to1 + j, by_row, r * lanes + j, 1.0)
                    s += 2
                else:
                    for j in range(0, lanes, LANES):
                        for r in range(len(w)):
                            to = (at0 + c0[r]) * length + j
                            add_lanes(sums, to, by_row, r * lanes + j, 1.0)
                    s += 1
