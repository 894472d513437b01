"""Another covariance for estimates that are already fitted."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastglm.design.layout import named_keys
from fastglm.design.rows import Rows, concatenate
from fastglm.engine import Engine, Scan
from fastglm.errors import DataError, FitWarning
from fastglm.model.scoring import Scorer, open_scorer
from fastglm.model.state import State
from fastglm.model.tables import require_covariance
from fastglm.passes.derivatives import Derivatives, Totals
from fastglm.passes.objective import Objective
from fastglm.passes.structure import Unmoved
from fastglm.passes.sweep import Sweeper, ask, together
from fastglm.solve.cholesky import factorise
from fastglm.solve.covariance import (
    Bread,
    Sizes,
    absorbed_places,
    check_kind,
    covariance,
    partial_out,
)
from fastglm.sources import Batch

_SAMPLE_ROWS = 50_000


def _rows(scorer: Scorer, batch: Batch) -> Rows:
    rows, predictor = scorer.match(batch).rows, scorer.predictor
    for limit in predictor.limits if scorer.design.absorbed else ():
        rows = (
            Unmoved(scorer.design, predictor.basis, limit)(rows) if len(rows) else rows
        )
    return rows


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
) -> State:
    """See `Model.with_cov`."""
    kind, before = check_kind(cov), require_covariance(state, "with_cov")
    inputs = replace(
        state.design.layout.inputs, clusters=named_keys("cluster", cluster, data)
    )
    predictor, statistics = state.predictor, state.statistics
    family, free = predictor.family, before.indices
    with Engine(memory) as engine:
        scorer, source = open_scorer(state, data, engine, inputs=inputs)
        design, scan = replace(state.design, layout=scorer.layout), Scan(engine, source)
        read = partial(_with_sample, scorer), partial(_rows, scorer)
        sample = scan.load(*read, _some, scorer.layout.row_bytes, "Reading")
        if not sample:
            raise DataError(f"{source.name} has none of the rows that were fitted.")
        if design.absorbed:
            scan.spill()
            lost = np.setdiff1d(design.columns.indices, free)
            free = absorbed_places(
                design, family, ~np.isnan(predictor.coefficients[0]), lost
            )
        limits = () if design.absorbed else predictor.limits
        objective = Objective(
            family, predictor.basis, design.width, free, statistics.df_resid, limits
        )
        b, sweeper = (
            objective.parameters(predictor.coefficients, predictor.auxiliary),
            Sweeper(scan, design, family),
        )
        job = objective.outline(b) if design.absorbed else objective.at(b, True)
        fitted = family.fitted(predictor.auxiliary)
        given = replace(predictor, family=fitted, auxiliary=np.zeros(0), limits=limits)
        given = replace(given, coefficients=objective.predictor(b).coefficients)
        point, totals, sums = sweeper.run(
            together(job, ask(Totals(fitted)), ask(Derivatives(given)))
        )
        _check_rows(state, 2 * sums["loss"], totals["nobs"], source.name)
        if design.absorbed:
            bread, _ = sweeper.run(partial_out(design, objective, point))
        else:
            bread = Bread(objective.free, factorise(point.expected).inverse())
        sizes = Sizes(
            source.rows or int(statistics.nobs),
            statistics.nobs,
            statistics.df_resid,
            statistics.dispersion,
        )
        found = covariance(sweeper, objective.predictor(b), bread, kind, sizes, sample)
    for note in found.warnings:
        warnings.warn(note, FitWarning, stacklevel=3)
    return replace(state, covariance=found)


def _check_rows(state: State, deviance: float, nobs: float, name: str) -> None:
    statistics = state.statistics
    slack = 1e-6 * (abs(statistics.deviance) + statistics.dispersion) + 1e-20 * abs(
        statistics.null_deviance
    )
    same = abs(deviance - statistics.deviance) <= slack
    if not (same and math.isclose(nobs, statistics.nobs)):
        raise DataError(
            f"with_cov needs the rows that were fitted ({statistics.nobs:,.0f} "
            f"observations), but {name} gives others ({nobs:,.0f}). Pass the same "
            "data; if the cluster column has missing values, fit again with cluster=."
        )
