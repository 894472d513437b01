"""Another covariance for estimates that are already fitted."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastglm.design.instruments import converted
from fastglm.design.layout import named_keys
from fastglm.design.rows import Rows, concatenate
from fastglm.engine import BatchReader, Engine, Scan, VariableStore
from fastglm.errors import ArgumentError, DataError, FitWarning
from fastglm.model.scoring import Scorer, open_scorer
from fastglm.model.state import State
from fastglm.model.tables import require_covariance
from fastglm.passes.derivatives import Derivatives
from fastglm.passes.likelihood import LikelihoodConstants
from fastglm.passes.objective import Objective
from fastglm.passes.recession import NotSeparated
from fastglm.passes.sweep import Sweeper, ask, together
from fastglm.solve.cholesky import factorise
from fastglm.solve.covariance import (
    Bread,
    SampleSizes,
    check_kind,
    covariance,
    information_at,
)
from fastglm.solve.inequalities import Equalities
from fastglm.sources import Batch

_SAMPLE_ROWS = 50_000
# The same rows give the same deviance to within this share of it, or to within the
# second share of the null deviance where the fit is perfect.
_SAME_DEVIANCE, _PERFECT_FIT = 1e-6, 1e-20


def _rows(scorer: Scorer, batch: Batch) -> Rows:
    return scorer.match(batch).rows


def _with_sample(scorer: Scorer, batch: Batch) -> tuple[Rows, Rows | None]:
    """A batch's rows, and some of their keys, which show how many clusters it has."""
    rows = _rows(scorer, batch)
    return rows, _some([replace(rows, numbers=rows.numbers[:0], codes=rows.codes[:0])])


def _some(samples: Iterator[Rows] | list[Rows]) -> Rows | None:
    kept = None
    for rows in filter(None, samples):
        kept = concatenate([kept, rows]) if kept else rows
        kept = kept.take(np.arange(0, len(kept), 1 + len(kept) // _SAMPLE_ROWS))
    return kept


def with_cov(
    state: State,
    data: Any,
    cov: str,
    cluster: str | Sequence[str] | None,
    memory: int | str | None,
    refit: Callable[..., State],
) -> State:
    """See `Model.with_cov`. An instrumented model needs a `refit` of both its stages."""
    kind, before = check_kind(cov), require_covariance(state, "with_cov")
    if state.random is not None:
        raise ArgumentError(
            "with_cov is not available for a model with random effects, which has no "
            "robust covariance. Add a random effect for the cluster."
        )
    if state.smoothing:
        raise ArgumentError(
            "with_cov is not available for a model with smooths. Fit it again with cov= "
            "or cluster=, and start= this model."
        )
    inputs = replace(
        state.design.layout.inputs, clusters=named_keys("cluster", cluster, data)
    )
    if state.first_stage:
        again = refit(state, inputs, data, kind, memory)
        measures = again.statistics
        _check_rows(state, measures.deviance, measures.nobs, "the data")
        return _warned(_with_covariance_of(state, again))
    predictor, statistics = state.predictor, state.statistics
    family, absorbed = predictor.family, state.design.absorbed
    effects, mask = np.zeros(0, int), None
    if absorbed:
        levels = np.concatenate([np.r_[effect.span] for effect in absorbed])
        present = levels[~np.isnan(predictor.coefficients[0, levels])]
        effects = np.r_[0, present, predictor.width + np.arange(family.auxiliary)]
        effects = effects[~np.isin(effects, [*state.aliased, *before.indices])]
        if predictor.recession:
            mask = NotSeparated(predictor.basis, predictor.recession)
    predictor = replace(predictor, coefficients=np.nan_to_num(predictor.coefficients))
    with Engine(memory) as engine:
        scorer, source = open_scorer(state, data, engine, inputs=inputs)
        scorer = replace(scorer, null_space=state.null_space[:0])
        reader = BatchReader(
            partial(_with_sample, scorer), partial(_rows, scorer), _some
        )
        store = VariableStore(Scan(engine, source), reader, "Reading", bool(absorbed))
        if not store.summary:
            raise DataError(f"{source.name} has none of the rows that were fitted.")
        design = replace(state.design, layout=scorer.layout)
        sweeper, fitted = Sweeper(store, design, family, mask), state.family
        given = replace(predictor, family=fitted, auxiliary=np.zeros(0))
        constants, sums = sweeper.run(
            together(ask(LikelihoodConstants(fitted)), ask(Derivatives(given)))
        )
        _check_rows(
            state, 2 * sums.get("loss", 0), constants.get("nobs", 0), source.name
        )
        every = np.r_[predictor.coefficients.ravel(), predictor.auxiliary]
        objective = Objective(
            design,
            family,
            predictor.basis,
            design.width,
            np.arange(len(every)),
            statistics.df_resid,
            predictor.recession,
        )
        information = sweeper.run(
            information_at(objective, every, before.indices, effects)
        )
        bread = Bread.of(information, factorise(information.matrix))
        columns, mixes = predictor.basis.on_working(
            state.constraints.columns, design.width
        )
        if len(active := state.constraints.active):
            inverse = Equalities(columns, active @ mixes).given(
                bread.inverse, bread.indices
            )
            bread = bread._replace(inverse=inverse)
        sizes = SampleSizes(
            source.rows or int(statistics.nobs),
            statistics.nobs,
            statistics.df_resid,
            statistics.dispersion,
            len(active),
        )
        found = covariance(sweeper, predictor, bread, kind, sizes, store.summary)
    return _warned(replace(state, covariance=found))


def _warned(state: State) -> State:
    """The state, once its covariance's warnings have been given at the caller's line."""
    for note in require_covariance(state, "with_cov").warnings:
        warnings.warn(note, FitWarning, stacklevel=4)
    return state


def _with_covariance_of(state: State, again: State) -> State:
    """The state with the covariance of a second fit, whose working columns may differ."""
    found = require_covariance(again, "with_cov")
    rows = np.zeros((len(found.indices), state.design.width))
    rows[np.arange(len(rows)), found.indices] = 1
    change = converted(rows, again.predictor.basis, state.predictor.basis)[
        :, found.indices
    ]
    matrix = change.T @ found.matrix @ change
    found = replace(found, matrix=(matrix + matrix.T) / 2)
    return replace(state, covariance=found, first_stage=again.first_stage)


def _check_rows(state: State, deviance: float, nobs: float, name: str) -> None:
    statistics = state.statistics
    slack = _SAME_DEVIANCE * (abs(statistics.deviance) + statistics.dispersion)
    slack += _PERFECT_FIT * abs(statistics.null_deviance)
    same = abs(deviance - statistics.deviance) <= slack
    if not (same and math.isclose(nobs, statistics.nobs)):
        raise DataError(
            f"with_cov needs the rows that were fitted ({statistics.nobs:,.0f} "
            f"observations), but {name} gives others ({nobs:,.0f}). Pass the same "
            "data; if the cluster column has missing values, fit again with cluster=."
        )
