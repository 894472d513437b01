"""Loops that turn columns into codes, and count rows by their codes."""

import numpy as np

from fastglm.jit import kernel

# Fibonacci hashing: the top bits of a product with 2**64 over the golden ratio.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@kernel
def extremes(x: np.ndarray) -> tuple[int, int]:
    """The least and the greatest of some integers."""
    low = high = x[0]
    for r in range(len(x)):
        low, high = min(low, x[r]), max(high, x[r])
    return low, high


@kernel
def number_values(bits: np.ndarray, found: np.ndarray, out: np.ndarray) -> int:
    """Number the distinct 64-bit patterns in `out`, and list them in `found`.

    Returns how many there are, or -1 as soon as `found` is too short for them.
    """
    power = 4
    while 1 << power < 8 * len(found):  # so sparse that a collision is rare
        power += 1
    slots, count = np.zeros(1 << power, np.uint16), 0
    shift, mask = np.uint64(64 - power), np.uint64(len(slots) - 1)
    for r in range(len(bits)):
        value = bits[r]
        at = ((value ^ (value >> np.uint64(32))) * _GOLDEN) >> shift
        while slots[at] and found[np.uint16(slots[at] - 1)] != value:
            at = (at + np.uint64(1)) & mask
        if not slots[at]:
            if count == len(found):
                return -1
            found[count] = value
            count += 1
            slots[at] = count
        out[r] = slots[at] - 1
    return count


@kernel
def subtract(x: np.ndarray, low: int, out: np.ndarray) -> None:
    """`out[:] = x - low`, for integers whose differences fit in `out`."""
    for r in range(len(x)):
        out[r] = x[r] - low


@kernel
def append_digit(codes: np.ndarray, radix: np.uint16, out: np.ndarray) -> None:
    """`out[:] = out * radix + codes`, for results that fit in two bytes."""
    for r in range(len(codes)):
        out[r] = out[r] * radix + codes[r]


@kernel
def add_lookup(codes: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """`out += table[codes]`."""
    for r in range(len(codes)):
        out[r] += table[codes[r]]


@kernel
def count_cells(cells: np.ndarray, marks: np.ndarray, sums: np.ndarray) -> None:
    """Add 1 to `sums[cell, 0]` and the row's mark to `sums[cell, 1]`, for each row."""
    for r in range(len(cells)):
        cell, mark = cells[r], marks[r]
        sums[cell, 0] += np.uint64(1)
        sums[cell, 1] += mark


@kernel
def weigh_marks(marks: np.ndarray, bits: np.ndarray) -> np.uint64:
    """The sum of each row's mark times an odd number made of each of its values' `bits`.

    The last 20 bits are left out, so that rounding in an expression changes nothing.
    """
    products = marks.copy()
    for row in bits:
        for r in range(len(products)):
            products[r] *= (row[r] >> np.uint64(20)) | np.uint64(1)
    total = np.uint64(0)
    for r in range(len(products)):
        total += products[r]
    return total


@kernel
def count_codes(codes: np.ndarray, size: int) -> np.ndarray:
    """How often each code below `size` occurs."""
    # Four tables in turn, since a count waits for the last store to the same place.
    counts = np.zeros((4, size), np.int64)
    for r in range(len(codes)):
        counts[r & 3, codes[r]] += 1
    return counts[0] + counts[1] + counts[2] + counts[3]


@kernel
def band(x: np.ndarray, breaks: np.ndarray, right: bool, out: np.ndarray) -> None:
    """The number of `breaks` below each `x`; without `right`, also those equal to it."""
    for first in range(0, len(x), 2048):
        some, codes = x[first : first + 2048], out[first : first + 2048]
        codes[:] = 0
        for edge in breaks:
            for r in range(len(some)):
                codes[r] += (some[r] > edge) | ((some[r] == edge) & (not right))
