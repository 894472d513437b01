"""`X'WX`, summed block by block for one or more vectors of weights."""

import copy
from functools import lru_cache
from typing import Self

import numpy as np

from fastglm.jit import kernel, ordered_kernel
from fastglm.kernels.block import Block
from fastglm.kernels.lanes import LANES, add_lanes, aligned_zeros, padded

_TILE = 512
# Spare entries, so that the columns of a tile do not share their cache sets.
_PADDING = 8
# From this many vectors of weights on, products of columns are formed, in such groups.
_MANY, _GROUP = 15, 24


@lru_cache(8)
def _lower(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool)


class Gram:
    """Running sums of `X'WX`, one for each vector of weights, which may be negative.

    Without `pairs`, the products of different sparse columns are left out, so that the
    size grows with the columns and not with their square.
    """

    def __init__(self, block: Block, vectors: int = 1, pairs: bool = True) -> None:
        self.leading = leading = 1 + len(block.dense)
        sparse = block.width - leading
        self.dense = np.zeros((vectors, leading + 3, leading + 3))
        # For each sparse column: its products with the leading columns, then itself.
        self.cross = aligned_zeros(vectors, sparse, padded(leading + 1))
        self.pairs = np.zeros((vectors, *[sparse if pairs else 0] * 2))

    def add(self, block: Block, weights: np.ndarray) -> None:
        """Add a block's rows, with one row of `weights` for each sum."""
        weights = np.ascontiguousarray(weights)
        tiles = aligned_zeros(2, self.leading + 3, _TILE + _PADDING)
        slots = block.slots - np.array([0, self.leading, 0])
        sparse = (block.numbers, block.codes, slots, block.start, weights)
        # Slots need the tile while it is still in the cache; dense columns alone do not
        # return to Python between tiles.
        if len(slots):
            by_row = aligned_zeros(_TILE, self.cross.shape[2])
            rows = (*block[:4], slots, block.start, weights)
            _mixed(*rows, tiles, by_row, self.dense, self.cross)
        elif len(weights) >= _MANY and self.leading >= _MANY:
            self._add_many(block, weights, tiles)
        else:
            _dense(*block[:3], block.start, weights, tiles, self.dense)
        if len(slots) > 1 and self.pairs.size:
            _pairs(*sparse, self.pairs)

    def _add_many(self, block: Block, weights: np.ndarray, tiles: np.ndarray) -> None:
        i, j = _lower(self.leading).nonzero()
        pairs = np.resize(np.c_[i, j], (-(-len(i) // _GROUP), _GROUP, 2))
        left, right = (
            aligned_zeros(n + 3, _TILE + _PADDING) for n in (len(weights), _GROUP)
        )
        out = np.zeros((len(pairs), len(left), len(right)))
        _many(*block[:3], block.start, weights, tiles, left, right, pairs, out)
        sums = (
            out[:, : len(weights), :_GROUP].transpose(1, 0, 2).reshape(len(weights), -1)
        )
        self.dense[:, i, j] += sums[:, : len(i)]

    def copy(self) -> Self:
        """Independent sums."""
        return copy.deepcopy(self)

    def __iadd__(self, other: Self) -> Self:
        self.dense += other.dense
        self.cross += other.cross
        self.pairs += other.pairs
        return self

    def __sizeof__(self) -> int:
        return self.dense.nbytes + self.cross.nbytes + self.pairs.nbytes

    def border(self, vector: int = 0) -> np.ndarray:
        """The products of every column with the constant and the dense columns."""
        half = self.dense[vector, : self.leading, : self.leading]
        return np.vstack(
            [
                np.where(_lower(self.leading), half, half.T),
                self.cross[vector, :, : self.leading],
            ]
        )

    def diagonal(self, vector: int = 0) -> np.ndarray:
        """The product of each column with itself."""
        dense = self.dense[vector].diagonal()[: self.leading]
        return np.concatenate([dense, self.cross[vector, :, self.leading]])

    def matrix(self, vector: int = 0) -> np.ndarray:
        """The whole symmetric matrix."""
        border, leading = self.border(vector), self.leading
        if len(border) == leading:
            return border
        out = np.empty((len(border), len(border)))
        out[:, :leading], out[:leading] = border, border.T
        np.add(self.pairs[vector], self.pairs[vector].T, out=out[leading:, leading:])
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
            sums, lanes, s = cross[v], by_row.shape[1], 0
            while s < len(slots):
                c0, at0 = codes[slots[s, 0], at:], slots[s, 1]
                if slots[s, 2] >= 0:
                    x = numbers[slots[s, 2], at:]
                    for r in range(len(w)):  # the square has the value twice
                        by_row[r, size] = x[r] * w[r]
                    for j in range(0, lanes, LANES):
                        for r in range(len(w)):
                            to = (at0 + c0[r]) * lanes + j
                            add_lanes(sums, to, by_row, r * lanes + j, x[r])
                    s += 1
                elif s + 1 < len(slots) and slots[s + 1, 2] < 0:
                    c1, at1 = codes[slots[s + 1, 0], at:], slots[s + 1, 1]
                    for j in range(0, lanes, LANES):
                        for r in range(len(w)):
                            to0, to1 = (at0 + c0[r]) * lanes, (at1 + c1[r]) * lanes
                            add_lanes(sums, to0 + j, by_row, r * lanes + j, 1.0)
                            add_lanes(sums, to1 + j, by_row, r * lanes + j, 1.0)
                    s += 2
                else:
                    for j in range(0, lanes, LANES):
                        for r in range(len(w)):
                            to = (at0 + c0[r]) * lanes + j
                            add_lanes(sums, to, by_row, r * lanes + j, 1.0)
                    s += 1


@kernel
def _pairs(
    numbers: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    start: int,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each product of two slots once, on either side of the diagonal."""
    for v in range(len(weights)):
        w, sums = weights[v], out[v]
        for a in range(1, len(slots)):
            left, row, b = codes[slots[a, 0], start:], np.uint64(slots[a, 1]), 0
            while b < a:
                c0, at0 = codes[slots[b, 0], start:], np.uint64(slots[b, 1])
                if slots[a, 2] >= 0:
                    x = numbers[slots[a, 2], start:]
                    z = numbers[slots[b, 2], start:] if slots[b, 2] >= 0 else x
                    both = slots[b, 2] >= 0
                    for r in range(len(w)):
                        value = w[r] * x[r] * (z[r] if both else 1.0)
                        sums[row + left[r], at0 + c0[r]] += value
                    b += 1
                elif b + 2 < a:
                    c1, at1 = codes[slots[b + 1, 0], start:], np.uint64(slots[b + 1, 1])
                    c2, at2 = codes[slots[b + 2, 0], start:], np.uint64(slots[b + 2, 1])
                    for r in range(len(w)):
                        value, i = w[r], row + left[r]
                        j0, j1, j2 = at0 + c0[r], at1 + c1[r], at2 + c2[r]
                        sums[i, j0] += value
                        sums[i, j1] += value
                        sums[i, j2] += value
                    b += 3
                else:
                    for r in range(len(w)):
                        sums[row + left[r], at0 + c0[r]] += w[r]
                    b += 1
