"""Several models measured on the rows that all of them can score, from one read."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from fastglm.engine import Engine, Scan
from fastglm.errors import ArgumentError, DataError, FitWarning
from fastglm.kernels.elementary import exp
from fastglm.model.caveats import warn_about_rows
from fastglm.model.checking.bins import Binner, Bins, float_keys, merge_bins
from fastglm.model.checking.evaluation import metrics
from fastglm.model.checking.measuring import (
    ROUNDING_BITS,
    Accumulator,
    Measured,
    has_exposure,
    merge_measured,
)
from fastglm.model.scoring import Matched, Scorer, open_scorer
from fastglm.model.state import State
from fastglm.sources import Batch, open_source

# Each pair of models has a histogram, so the work grows as the square of their number.
MOST_MODELS = 20
# Enough bins that ten groups of them have nearly equal exposures.
_PAIR_BINS = 2048

Pair = tuple[int, int]
_Result = tuple[list[Measured], dict[Pair, Bins]]


def by_ratio(first: State | Scorer, second: State | Scorer) -> bool:
    """Whether both models' means are positive, so that rows are ranked by their ratio."""
    links = (own.predictor.family.function for own in (first, second))
    return all(link.ends[0] is not None for link in links)


def _check(states: Mapping[Any, State]) -> None:
    if len(states) > MOST_MODELS:
        raise ArgumentError(
            f"At most {MOST_MODELS} models can be compared on data, and these are "
            f"{len(states):,}. Choose some, or leave out the data."
        )
    (lead, first), *others = states.items()
    for name, state in others:
        pair = [own.design.layout.inputs for own in (first, state)]
        found = {
            "responses": [[v.name for v in inputs.response] for inputs in pair],
            "weights": [
                [v.name for v in (inputs.weights, inputs.frequencies) if v]
                for inputs in pair
            ],
        }
        if first.several or state.several or (first.classes and state.classes):
            found["classes"] = [first.classes, state.classes]
        for what, (one, other) in found.items():
            if one != other:
                texts = (", ".join(map(str, own)) or "none" for own in (one, other))
                raise ArgumentError(
                    f"The models {lead!r} and {name!r} have different {what} "
                    f"({'; '.join(texts)}), so their errors on data cannot be compared. "
                    "Leave out the data to compare their coefficients."
                )


def _means(scorer: Scorer, matched: Matched, count: int) -> np.ndarray:
    """The first class's mean for each row of a batch, or NaN."""
    means = np.full(count, np.nan)
    for rows, block in scorer.blocks(matched):
        mean = scorer.mean(rows, block)
        finite = np.isfinite(mean).all(axis=0)
        means[matched.positions[rows.window]] = np.where(finite, mean[0], np.nan)
    return means


@np.errstate(all="ignore")
def _measure(
    scorers: Sequence[Scorer], classes: int, batches: Iterator[Batch]
) -> _Result:
    accumulators = [Accumulator(scorer, classes, (), ()) for scorer in scorers]
    pairs = combinations(range(len(scorers) if classes == 1 else 0), 2)
    binners = {pair: Binner(_PAIR_BINS, 4, ROUNDING_BITS) for pair in pairs}
    for batch in batches:
        matches, count = [s.match(batch) for s in scorers], batch.table.num_rows
        means = np.array([_means(*own, count) for own in zip(scorers, matches)])
        lacking = np.isnan(means).any(axis=0)
        if lacking.any():
            matches = [own.without(lacking[own.positions]) for own in matches]
            means = means[:, ~lacking]
        for accumulator, matched in zip(accumulators, matches):
            accumulator.add(matched, batch.table)
        lead = scorers[0]
        y, offset, weight, _ = lead.layout.outcome(
            matches[0].rows, lead.predictor.family
        )
        exposure = weight = np.ones(means.shape[1]) if weight is None else weight
        if offset is not None and has_exposure(lead):
            exposure = weight * exp(offset)
        for (i, j), binner in binners.items():
            a, b = means[i], means[j]
            gap = b / a if by_ratio(scorers[i], scorers[j]) else b - a
            amounts = np.array([exposure, weight * y[0], weight * a, weight * b])
            binner.add(float_keys(np.where(np.isnan(gap), 1, gap)), amounts)
    bins = {pair: binner.bins() for pair, binner in binners.items()}
    return [accumulator.measured() for accumulator in accumulators], bins


def _merged(parts: Sequence[_Result]) -> _Result:
    measured, bins = zip(*parts)
    return (
        [merge_measured(own) for own in zip(*measured)],
        {pair: merge_bins([own[pair] for own in bins]) for pair in bins[0]},
    )


def measure_together(
    states: Mapping[Any, State],
    data: Any,
    unseen: str,
    memory: int | str | None,
    progress: bool | None,
) -> tuple[list[pd.Series], dict[Pair, Bins]]:
    """Each model's metrics, and for each pair the sums by the gap between their means.

    Those are the exposure, the actual, and what each of the two expects.
    """
    _check(states)
    every = list(states.values())
    inputs = [replace(s.design.layout.inputs, clusters=(), fold_by=None) for s in every]
    names = dict.fromkeys(name for own in inputs for name in own.columns)
    computed = {name for own in inputs for name in set(own.columns) - own.label_columns}
    with Engine(memory, progress) as engine:
        scorers = [
            open_scorer(state, data, engine, unseen, own)[0]
            for state, own in zip(every, inputs)
        ]
        source = open_source(
            data,
            list(names),
            threads=engine.threads,
            kinds={n: kind for s in every for n, kind in s.design.layout.kinds.items()},
            zones={name: zone for s in every for name, zone in s.zones.items()},
            labels=names.keys() - computed,
        )
        job = partial(
            _measure, scorers, len(every[0].classes) if every[0].several else 1
        )
        found, bins = Scan(engine, source).stream(job, _merged, "Comparing")
    if not found[0].sums:
        raise DataError(f"{source.name} has no rows that all the models can score.")
    for counts in {frozenset(own.counts.items()): own.counts for own in found}.values():
        warn_about_rows(Counter(counts), unseen, stacklevel=5)
    if left_out := (rows := found[0].counts["rows"]) - found[0].counts["scored"]:
        warnings.warn(
            f"The comparison leaves out {left_out:,} of {rows:,} rows, which have no "
            "weight or which some model cannot score.",
            FitWarning,
            stacklevel=3,
        )
    return [metrics(own, s.predictor.family) for own, s in zip(found, every)], bins
