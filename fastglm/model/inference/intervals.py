"""Confidence intervals for predictions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fastglm.design.rows import Rows
from fastglm.errors import Error
from fastglm.kernels.block import Block, product
from fastglm.model.random_effects import PredictorVariance
from fastglm.model.scoring import Scorer, gather_scores
from fastglm.model.state import State
from fastglm.model.tables import critical_value, require_covariance
from fastglm.solve.roots import signed_root

# The rows of the covariance's root that multiply a block together, to bound memory.
_AT_ONCE = 16


def _root(state: State) -> tuple[np.ndarray, np.ndarray]:
    """Rows `r` and signs `s` such that the covariance is the sum of `s r r'`."""
    covariance = require_covariance(state, "an interval")
    own = covariance.indices < state.design.width
    rows, signs = signed_root(covariance.matrix[np.ix_(own, own)])
    root = np.zeros((len(rows), state.design.width))
    root[:, covariance.indices[own]] = rows
    return root, signs


def _variances(
    root: np.ndarray, signs: np.ndarray, rows: Rows, block: Block
) -> np.ndarray:
    """The variance of each row's predictor."""
    variance = np.zeros(len(rows))
    for at in range(0, len(root), _AT_ONCE):
        parts = product(block, root[at : at + _AT_ONCE])
        variance += np.einsum("i,ij,ij->j", signs[at : at + _AT_ONCE], parts, parts)
    return variance


def _bounds(
    variances: Callable[[Rows, Block], np.ndarray],
    critical: float,
    scorer: Scorer,
    rows: Rows,
    block: Block,
) -> np.ndarray:
    """Each row's mean, and the means at both ends of its predictor's Wald interval."""
    predictor, variance = scorer.predictor, variances(rows, block)
    (eta,) = scorer.eta(rows, block)
    # A row at a separated fit's limit has no interval.
    variance[predictor.at_limit(np.zeros((1, block.rows)), block)[0] != 0] = np.nan
    ends = eta + critical * np.sqrt(variance) * np.array([[-1], [1]])
    link = predictor.family.function
    if link.ends[0] is None and predictor.family.link != "identity":
        ends = np.where(ends * eta < 0, 0 * eta, ends)  # a power link ends at zero
    return np.vstack([link.mean(eta), np.sort(link.mean(ends), axis=0)])


def predict_interval(
    state: State,
    data: Any,
    level: float,
    unseen: str,
    offset: bool,
    memory: int | str | None = None,
) -> pd.DataFrame:
    """See `Model.predict_interval`."""
    if state.family.is_multiclass or state.design.absorbed:
        reason = (
            "several classes"
            if state.family.is_multiclass
            else "absorbed effects, which have no covariance"
        )
        raise Error(f"predict_interval is not available for a model with {reason}.")
    variances = (
        PredictorVariance.of(state)
        if state.random
        else partial(_variances, *_root(state))
    )
    function = partial(_bounds, variances, critical_value(state, level))
    scores = gather_scores(state, data, function, 3, unseen, offset, memory)
    return pd.DataFrame(scores.T, columns=["mean", "lower", "upper"])
