"""The test that a smooth is zero, from Wood (2013), "On p-values for smooth components of
an extended generalized additive model".

It is Wald's test of the smooth's fitted values. Their covariance is inverted only in its
leading `df` directions, since the penalty has shrunk the others to nothing.
"""

import math

import numpy as np
import pandas as pd
from scipy import special

from fastglm.design.smooth_penalties import smooths
from fastglm.model.state import FittedSmooth, State

# An eigenvalue below this share of the greatest is rounding.
_ROUNDING = 1e-14
# Quadrature points in each of two dimensions, which give a p-value to about four digits.
_POINTS = 48


def table(state: State) -> pd.DataFrame:
    """See `Model.smooths`."""
    rows = {}
    for smooth in state.smooths:
        statistic, df, p_value = wald_test(state, smooth)
        if state.reference_df < math.inf:
            statistic /= df
        rows[smooth.name] = smooth.edf, df, statistic, p_value
    columns = ["edf", "df", "statistic", "p_value"]
    found = pd.DataFrame(list(rows.values()), list(rows), columns, dtype=float)
    return found.rename_axis("smooth")


def wald_test(state: State, smooth: FittedSmooth) -> tuple[float, float, float]:
    """The chi-square statistic, its degrees of freedom, and the p-value."""
    scores = _standard_scores(state, smooth)
    if not len(scores) or _is_separated(state, smooth):
        return math.nan, math.nan, math.nan
    df = min(max(smooth.test_df, 1), len(scores))
    whole, part = int(df), df % 1
    statistic = float(scores[:whole] @ scores[:whole])
    cross = 0.0
    if part:
        statistic += part * scores[whole] ** 2
        cross = math.sqrt(2 * part * (1 - part)) * scores[whole - 1] * scores[whole]
    # The cross term's sign is that of two eigenvectors, which is arbitrary.
    tails = [_tail(statistic + c, df, state.reference_df) for c in (cross, -cross)]
    return statistic, df, sum(tails) / 2


def _is_separated(state: State, smooth: FittedSmooth) -> bool:
    """Whether the smooth's straight line has no finite estimate."""
    return bool(state.separated) and any(
        own.name == smooth.name and np.isin(own.columns, list(state.separated)).any()
        for own in smooths(state.design)
    )


def _standard_scores(state: State, smooth: FittedSmooth) -> np.ndarray:
    """The fitted values along their covariance's eigenvectors, in standard errors."""
    assert state.variances is not None
    own = state.positions(smooth.columns)
    covariance = state.variances[np.ix_(own, own)]
    if not (len(own) and np.isfinite(covariance).all()):
        return np.zeros(0)
    values, vectors = np.linalg.eigh(smooth.gram)
    root = (vectors * np.sqrt(np.maximum(values, 0))).T
    values, vectors = np.linalg.eigh(root @ covariance @ root.T)
    kept = np.flatnonzero(values > _ROUNDING * abs(values[-1]))[::-1]
    return vectors[:, kept].T @ root @ state.estimates[own] / np.sqrt(values[kept])


def _tail(statistic: float, df: float, residual_df: float) -> float:
    """The chance of a greater statistic if the smooth is zero.

    With `df = k + v`, it is then a weighted sum of `k + 1` squared normal numbers, whose
    last two weights are `(1 + v ± sqrt(1 - v²)) / 2` and whose others are 1. That is a
    chi-square on `k + 1` times a weight that depends only on the numbers' direction. The
    mean over directions is taken by the last two's angle, and by their share of the sum.
    """
    whole, part = int(df), df % 1
    nodes, masses = special.roots_sh_legendre(_POINTS)
    angles = np.pi * (np.arange(_POINTS) + 0.5) / _POINTS
    last_two = (1 + part + math.sqrt(1 - part**2) * np.cos(angles)) / 2
    # The root of the other numbers' share has the density `(k - 1) r^(k - 2)`.
    others = np.zeros(_POINTS)
    if whole > 1:
        others, masses = nodes**2, masses * nodes ** (whole - 2)
    scaled = statistic / (others[:, None] + (1 - others[:, None]) * last_two)
    count = whole + 1
    if not part:
        scaled, count = np.full(scaled.shape, statistic), whole
    if math.isinf(residual_df):
        tails = special.chdtrc(count, scaled)
    else:
        tails = special.fdtrc(count, residual_df, scaled / count)
    return float(np.average(tails.mean(axis=1), weights=masses))
