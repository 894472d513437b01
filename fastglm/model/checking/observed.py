"""The observed rate of each group, with a 95% interval that needs no model."""

import numpy as np
import pandas as pd
from scipy import special

# The share of a distribution that lies beyond each end of an interval.
_TAIL = 0.025


def observed_amounts(
    count: np.ndarray, exposure: np.ndarray, actual: np.ndarray
) -> np.ndarray:
    """What to sum for `observed_tables`. `actual` has a row for each class.

    A row that stands for `count` rows adds the squares of each of them.
    """
    squares = [exposure**2, *(actual**2), *(actual * exposure)] / count
    return np.vstack([count, exposure, actual, squares])


def observed_size(classes: int) -> int:
    """The number of rows of `observed_amounts`."""
    return 3 + 3 * classes


def observed_tables(
    sums: np.ndarray, index: pd.Index, classes: int, least: float, are_shares: bool
) -> list[pd.DataFrame]:
    """For each class, the groups' totals and rates. `least` is the least response.

    The variance is the sandwich estimate for a ratio of sums. The interval is Wilson's
    for shares, on the log scale for a response that is never negative, and else
    symmetric. A group of one row has none, unless it is a share or a rate of zero.
    """
    rows, exposure = sums[:2]
    exposure_squares = sums[2 + classes]
    squares, products = sums[3 + classes : observed_size(classes)].reshape(
        2, classes, -1
    )
    counts = rows.astype(int) if (rows == np.rint(rows)).all() else rows
    tables = []
    for actual, square, product in zip(sums[2:], squares, products):
        with np.errstate(all="ignore"):
            rate = actual / exposure
            residuals = square - 2 * rate * product + rate**2 * exposure_squares
            variance = np.maximum(residuals, 0) / exposure**2 * rows / (rows - 1)
            reach = np.sqrt(variance) * special.stdtrit(rows - 1, 1 - _TAIL)
            if are_shares:
                effective = rate * (1 - rate) / variance
                known = np.isfinite(effective) & (effective > 0) & (rows > 1)
                trials = np.where(known, effective, exposure**2 / exposure_squares)
                lower, upper = _wilson(np.clip(rate, 0, 1), trials)
            elif least >= 0:
                lower, upper = rate * np.exp([-reach / rate, reach / rate])
                # With no event, Poisson's bound, for events of the usual size.
                bound = -np.log(_TAIL) * square.sum() / actual.sum() / exposure
                lower, upper = np.where(actual > 0, [lower, upper], [0 * rate, bound])
            else:
                lower, upper = rate - reach, rate + reach
        columns = {"rows": counts, "exposure": exposure, "actual": actual}
        columns |= {"observed": rate, "lower": lower, "upper": upper}
        tables.append(pd.DataFrame(columns, index))
    return tables


def _wilson(share: np.ndarray, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    z2 = special.ndtri(_TAIL) ** 2
    centre = (share * trials + z2 / 2) / (trials + z2)
    reach = np.sqrt(z2 * (trials * share * (1 - share) + z2 / 4)) / (trials + z2)
    return np.clip(centre - reach, 0, share), np.clip(centre + reach, share, 1)
