"""The extremes and the moments of dense columns."""

import numpy as np

from fastglm.jit import kernel


@kernel
def largest_deviations(
    numbers: np.ndarray, rows: np.ndarray, centres: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """The greatest `|numbers[rows[j], start:stop] - centres[j]|` for each `j`."""
    out = np.empty(len(rows), np.int64)
    for j in range(len(rows)):
        # Floats that are not negative sort as their bits do, and integers vectorise.
        values, centre, largest = numbers[rows[j], start:stop], centres[j], 0
        for r in range(len(values)):
            bits = int(np.float64(abs(values[r] - centre)).view(np.int64))
            largest = max(largest, bits)
        out[j] = largest
    return out.view(np.float64)


@kernel
def weighted_moments(
    numbers: np.ndarray,
    rows: np.ndarray,
    centres: np.ndarray,
    start: int,
    weights: np.ndarray,
) -> np.ndarray:
    """The weighted sums of each `numbers[rows[j], start:] - centres[j]`, and of its square."""
    out = np.empty((2, len(rows)))
    for j in range(len(rows)):
        values, centre, total, squares = numbers[rows[j], start:], centres[j], 0.0, 0.0
        for r in range(len(weights)):
            deviation = values[r] - centre
            total += weights[r] * deviation
            squares += weights[r] * deviation * deviation
        out[0, j], out[1, j] = total, squares
    return out
