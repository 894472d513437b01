"""Loops over rows that join the levels of two factors, or a level and a key."""

import numpy as np

from fastglm.jit import ordered_kernel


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
