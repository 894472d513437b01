"""Each term's part of the linear predictor, as `predict(kind="terms")` gives it."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fastglm.design.matrix import INTERCEPT
from fastglm.design.rows import Rows
from fastglm.errors import ArgumentError
from fastglm.kernels.block import Block, product
from fastglm.model.scoring import Scorer, gather_scores
from fastglm.model.state import State

OFFSET = "offset"


def _by_term(
    spans: list[list[slice]],
    plain: np.ndarray,
    scorer: Scorer,
    rows: Rows,
    block: Block,
) -> np.ndarray:
    """A row for each list of spans, and a last one for the offset."""
    out = np.zeros((len(spans) + 1, len(rows)))
    for row, own in zip(out, spans):
        coefficients = np.zeros(plain.shape)
        for span in own:
            coefficients[:, span] = plain[:, span]
        row[:] = product(block, coefficients)[0]
    if (offset := scorer.layout.offset(rows)) is not None:
        out[-1] = offset
    return out


def predict_terms(
    state: State, data: Any, unseen: str, offset: bool, memory: int | str | None
) -> pd.DataFrame:
    """See `Model.predict`. The terms are in the formula's own columns, uncentred."""
    design, predictor = state.design, state.predictor
    if state.by_class or predictor.limits:
        reason = "a predictor for each class" if state.by_class else "separated columns"
        raise ArgumentError(
            f"kind='terms' is not available for a model with {reason}. Use kind='link'."
        )
    spans: dict[int | str, list[slice]] = {}
    names = [INTERCEPT] if design.constant and not state.family.is_ordinal else []
    if names:
        spans[INTERCEPT] = [slice(0, 1)]
    for own in design.products:
        key = own.term if own.term >= 0 else f"effect {own.start}"
        names += [] if key in spans else [design.name_of(own)]
        spans.setdefault(key, []).append(own.span)
    function = partial(_by_term, list(spans.values()), state.plain)
    scores = gather_scores(
        in_plain_columns(state), data, function, len(names) + 1, unseen, offset, memory
    )
    return pd.DataFrame(scores.T, columns=[*names, OFFSET])


def in_plain_columns(state: State) -> State:
    """The same predictions from blocks that are not centred or mixed."""
    basis = state.predictor.basis
    plain = type(basis)(np.zeros(len(basis.centre)))
    predictor = replace(state.predictor, basis=plain, coefficients=state.plain)
    null_space = state.null_space
    if len(null_space):
        null_space = basis.to_plain(null_space)
    return replace(state, predictor=predictor, null_space=null_space, covariance=None)
