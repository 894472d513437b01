"""Loops over the levels that rows have: their pairs, their keys and their products."""

import numpy as np

from fastglm.jit import ordered_kernel
from fastglm.kernels.lanes import LANES, add_lanes

# Rows whose moves stay in the L1 cache together.
_TILE = 256


@ordered_kernel
def add_by_code(codes: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's weight to `sums[code]`."""
    for r in range(len(codes)):
        sums[codes[r]] += weights[r]


@ordered_kernel
def add_by_pair(
    left: np.ndarray, right: np.ndarray, weights: np.ndarray, table: np.ndarray
) -> None:
    """Add each row's weight to `table[left, right]`."""
    for r in range(len(left)):
        table[left[r], right[r]] += weights[r]


@ordered_kernel
def pair_keys(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """One key for each pair of codes, with the left one in its upper 32 bits."""
    keys = np.empty(len(left), np.uint64)
    for r in range(len(left)):
        keys[r] = (np.uint64(left[r]) << np.uint64(32)) | np.uint64(right[r])
    return keys


@ordered_kernel
def widen_ranges(codes: np.ndarray, keys: np.ndarray, ranges: np.ndarray) -> None:
    """Raise `ranges[code]` to each row's key and to its complement, which bounds it below."""
    for r in range(len(codes)):
        code = codes[r]
        ranges[code, 0] = max(ranges[code, 0], keys[r])
        ranges[code, 1] = max(ranges[code, 1], ~keys[r])


@ordered_kernel
def add_level_products(
    numbers: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    start: int,
    weights: np.ndarray,
    table: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add `X'WX @ table`, where `X` is a block's `slots`. Both tables are `LANES` wide."""
    moves = np.empty((_TILE, LANES))
    for first in range(0, len(weights), _TILE):
        w, at = weights[first : first + _TILE], start + first
        moves[:] = 0.0
        for s in range(len(slots)):
            levels, column, row = codes[slots[s, 0], at:], slots[s, 1], slots[s, 2]
            for r in range(len(w)):
                value = numbers[row, at + r] if row >= 0 else 1.0
                add_lanes(moves, r * LANES, table, (column + levels[r]) * LANES, value)
        for s in range(len(slots)):
            levels, column, row = codes[slots[s, 0], at:], slots[s, 1], slots[s, 2]
            for r in range(len(w)):
                value = w[r] * numbers[row, at + r] if row >= 0 else w[r]
                add_lanes(out, (column + levels[r]) * LANES, moves, r * LANES, value)
