"""Each term's part of the linear predictor, as `predict(kind="terms")` gives it."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fastglm.design.basis import Basis
from fastglm.design.matrix import INTERCEPT
from fastglm.design.rows import Rows
from fastglm.errors import ArgumentError
from fastglm.kernels.block import Block, product
from fastglm.model.scoring import Scorer, gather_scores
from fastglm.model.state import State

OFFSET = "offset"


def _parts(spans: list[list[slice]], vector: np.ndarray, block: Block) -> np.ndarray:
    """A block times some coefficients, with a row for each list of spans."""
    out = np.empty((len(spans), block.rows))
    for row, own in zip(out, spans):
        coefficients = np.zeros(vector.shape)
        for span in own:
            coefficients[:, span] = vector[:, span]
        row[:] = product(block, coefficients)[0]
    return out


def _by_term(
    spans: list[list[slice]], scorer: Scorer, rows: Rows, block: Block
) -> np.ndarray:
    """A row for each list of spans, and a last one for the offset.

    Where a separated fit takes a row to its limit, the term that moves it most does so.
    """
    predictor, offset = scorer.predictor, scorer.layout.offset(rows)
    out = np.zeros((len(spans) + 1, len(rows)))
    out[:-1], out[-1] = (
        _parts(spans, predictor.coefficients, block),
        0 if offset is None else offset,
    )
    if predictor.recession:
        (finite,) = replace(predictor, recession=()).eta(block, offset)
        (at_limit,) = predictor.eta(block, offset)
        moves = sum(
            np.abs(_parts(spans, limit, block)) for limit in predictor.recession
        )
        out[np.argmax(moves, axis=0), np.arange(len(rows))] += at_limit - finite
    return out


def predict_terms(
    state: State, data: Any, unseen: str, offset: bool, memory: int | str | None
) -> pd.DataFrame:
    """See `Model.predict`. The terms are in the formula's own columns, uncentred."""
    design = state.design
    if state.by_class:
        raise ArgumentError(
            "kind='terms' needs one linear predictor, and this model has one for each "
            "class. Use kind='link'."
        )
    spans: dict[int | str, list[slice]] = {}
    names = [INTERCEPT] if design.constant and not state.family.is_ordinal else []
    if names:
        spans[INTERCEPT] = [slice(0, 1)]
    for own in design.products:
        key = own.term if own.term >= 0 else f"effect {own.start}"
        names += [] if key in spans else [design.name_of(own)]
        spans.setdefault(key, []).append(own.span)
    function = partial(_by_term, list(spans.values()))
    scores = gather_scores(
        _in_plain_columns(state), data, function, len(names) + 1, unseen, offset, memory
    )
    return pd.DataFrame(scores.T, columns=[*names, OFFSET])


def _in_plain_columns(state: State) -> State:
    """The same predictions from blocks that are not centred or mixed."""
    basis = state.predictor.basis
    predictor = replace(
        state.predictor,
        basis=Basis(np.zeros(len(basis.centre))),
        coefficients=state.plain,
        recession=tuple(map(basis.to_plain, state.predictor.recession)),
    )
    null_space = state.null_space
    if len(null_space):
        null_space = basis.to_plain(null_space)
    return replace(state, predictor=predictor, null_space=null_space, covariance=None)
