"""From new rows to predictions."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fastglm.design.layout import ABSORBED, Inputs, VariableLayout
from fastglm.design.matrix import Design
from fastglm.design.reading import Reading, read
from fastglm.design.rows import Rows
from fastglm.engine import Engine, Scan
from fastglm.errors import ArgumentError, DataError, FitWarning, choose
from fastglm.expressions import columns, kind_of
from fastglm.kernels.block import Block
from fastglm.model.state import State
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import view_rows
from fastglm.sources import Batch, Source, open_source

UNSEEN = ("error", "nan", "reference")


class Matched(NamedTuple):
    """The rows of a batch that can be scored, with the design's levels as their codes.

    `positions` are their places in the batch. `unknown` marks, by factor, the rows on
    which it has no effect. `counts` has the batch's rows, missing and unseen.
    """

    rows: Rows
    positions: np.ndarray
    unknown: dict[int, np.ndarray]
    counts: Counter[str]


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores batches, in any process. `layout` says what is read from them."""

    design: Design
    predictor: Predictor
    layout: VariableLayout
    unseen: str

    def match(self, batch: Batch) -> Matched:
        """Read a batch, and deal with the levels that the fit did not see."""
        reading = read(batch, self.layout)
        rows, count = self.design.settle(reading.rows), batch.table.num_rows
        positions = np.arange(count) if reading.kept is None else reading.kept
        counts = Counter(rows=count, missing=reading.dropped["missing"], unseen=0)
        unknown = self._unknown(reading)
        if not unknown:
            return Matched(rows, positions, {}, counts)
        odd = np.any(list(unknown.values()), axis=0)
        counts["unseen"] = int(np.count_nonzero(odd))
        if self.unseen == "nan":
            kept = np.flatnonzero(~odd)
            return Matched(rows.take(kept), positions[kept], {}, counts)
        for at in list(unknown):
            factor = self.design.factors[at]
            referenced = factor.variable.transform not in (ABSORBED, "i")
            if referenced and not self.design.every_level:
                rows.codes[at, unknown.pop(at)] = factor.reference
        for effect in self.design.absorbed:  # any level will do that has an estimate
            if (at := effect.factors[0]) in unknown:
                finite = np.isfinite(self.predictor.coefficients[0, effect.span])
                rows.codes[at, unknown[at]] = np.argmax(finite)
        return Matched(rows, positions, unknown, counts)

    def _unknown(self, reading: Reading) -> dict[int, np.ndarray]:
        rows, found = reading.rows, {}
        for at, (factor, labels) in enumerate(zip(self.design.factors, rows.labels)):
            new = factor.codes(labels) < 0
            if new.any() and (mask := new[rows.codes[at]]).any():
                response = self.layout.labelled and at == len(rows.labels) - 1
                if self.unseen == "error" or response:
                    row = int(np.argmax(mask))
                    level = factor.spell(labels[int(rows.codes[at, row])].as_py())
                    raise DataError(
                        f"{factor.variable.name} is {level!r} in "
                        f"{reading.batch.locate(reading.position(row))}, a level that the "
                        "fit did not see. "
                        + (
                            "Filter out such rows."
                            if response
                            else "Use unseen='nan' or unseen='reference'."
                        )
                    )
                found[at] = mask
        return found

    def blocks(self, matched: Matched) -> Iterator[tuple[Rows, Block]]:
        """Consecutive pieces of the rows, each with its block in working columns."""
        for rows in matched.rows.pieces(view_rows(self.design, self.predictor.family)):
            known = {
                at: 1.0 - mask[rows.window] for at, mask in matched.unknown.items()
            }
            yield rows, self.predictor.basis.apply(self.design.block(rows, known))

    def eta(self, rows: Rows, block: Block) -> np.ndarray:
        """The linear predictors, a row for each."""
        return self.predictor.eta(block, self.layout.offset(rows))

    def mean(self, rows: Rows, block: Block) -> np.ndarray:
        """The predicted response, a row for each class."""
        return self.predictor.family.mean(self.eta(rows, block))

    def score(
        self, batch: Batch, function: Callable[[Rows, Block], np.ndarray], size: int
    ) -> tuple[np.ndarray, Counter[str]]:
        """The `size` rows of `function` for a whole batch, NaN where there is no score."""
        matched = self.match(batch)
        out = np.empty((size, len(matched.rows)))
        for rows, block in self.blocks(matched):
            out[:, rows.window] = function(rows, block)
        if len(matched.rows) < batch.table.num_rows:
            scores, out = out, np.full((size, batch.table.num_rows), np.nan)
            out[:, matched.positions] = scores
        return out, matched.counts


def open_scorer(
    state: State,
    data: Any,
    engine: Engine,
    unseen: str = "error",
    inputs: Inputs | None = None,
    more: tuple[str, ...] = (),
    verbatim: tuple[str, ...] = (),
) -> tuple[Scorer, Source]:
    """Open data for a model's predictors, or for other `inputs` of the same formula.

    The batches also hold the columns in `more`, and keep those in `verbatim`.
    """
    design, fitted = state.design, state.design.layout
    inputs = inputs or Inputs(design.formula)
    source = open_source(
        data,
        tuple(dict.fromkeys((*inputs.columns, *more))),
        threads=engine.threads,
        kinds=fitted.kinds,
        zones=state.zones,
        labels=inputs.label_columns | set(more).difference(inputs.columns),
        verbatim=verbatim,
    )
    for name in set(inputs.columns) & set(fitted.kinds):
        then, now = (_broad(kinds[name]) for kinds in (fitted.kinds, source.kinds))
        if then != now and not _same_labels(design, name, inputs):
            raise DataError(
                f"{name} held {then} in the fit, but holds {now} in {source.name}. "
                "Convert it, so that values match."
            )
    layout = VariableLayout(inputs, {**source.kinds, **fitted.kinds}, fitted.breaks)
    return Scorer(
        design, state.predictor, layout, choose("unseen", unseen, UNSEEN)
    ), source


def _broad(kind: str) -> str:
    return {"text": "text", "time": "dates or times"}.get(kind, "numbers")


def _same_labels(design: Design, name: str, inputs: Inputs) -> bool:
    """Whether a column is only a factor of numbers, which a dictionary may or may not hold."""
    factors = [f for f in design.factors if name in columns(f.variable.expr)]
    numeric = all(kind_of(factor.labels.type) != "text" for factor in factors)
    coded = design.layout.kinds[name] == "text"  # a dictionary, so never computed on
    return bool(factors) and numeric and (coded or name in inputs.label_columns)


def warn_unseen(counts: Counter[str], unseen: str) -> None:
    """One warning for all the rows with a new level."""
    if counts["unseen"]:
        outcome = (
            "no prediction"
            if unseen == "nan"
            else "no effect from it beyond the reference's"
        )
        warnings.warn(
            f"{counts['unseen']:,} of {counts['rows']:,} rows have a level that the fit did "
            f"not see, and get {outcome}.",
            FitWarning,
            stacklevel=4,
        )


def _scores(
    scorer: Scorer,
    function: Callable[..., np.ndarray],
    size: int,
    batches: Iterator[Batch],
) -> list[tuple[np.ndarray, Counter[str]]]:
    return [scorer.score(batch, partial(function, scorer), size) for batch in batches]


def _joined(parts: list[list[Any]]) -> list[Any]:
    return list(chain(*parts))


def gather_scores(
    state: State,
    data: Any,
    function: Callable[[Scorer, Rows, Block], np.ndarray],
    size: int,
    unseen: str,
    offset: bool,
) -> np.ndarray:
    """The `size` rows of `function`, with a column for each row of the data, in order."""
    inputs = Inputs(state.design.formula, with_offset=offset)
    with Engine() as engine:
        scorer, source = open_scorer(state, data, engine, unseen, inputs)
        job = partial(_scores, scorer, function, size)
        parts = Scan(engine, source).stream(job, _joined, "Predicting")
    warn_unseen(sum((counts for _, counts in parts), Counter[str]()), unseen)
    return np.concatenate(
        [np.zeros((size, 0)), *(scores for scores, _ in parts)], axis=1
    )


def likeliest(scorer: Scorer, rows: Rows, block: Block) -> np.ndarray:
    """The place of each row's likeliest class."""
    shares = scorer.mean(rows, block)
    best = shares[0] > 0.5 if len(shares) == 1 else shares.argmax(axis=0)
    return np.where(np.isnan(shares[0]), np.nan, best)


def predict(
    state: State, data: Any, kind: str, unseen: str, offset: bool
) -> np.ndarray:
    """See `Model.predict`."""
    family = state.predictor.family
    if choose("kind", kind, ("response", "link", "class")) != "class":
        size = (
            len(state.classes)
            if state.several and kind == "response"
            else family.predictors
        )
        function = Scorer.mean if kind == "response" else Scorer.eta
        scores = gather_scores(state, data, function, size, unseen, offset)
        return scores.T if state.several else scores[0]
    if not state.classes:
        raise ArgumentError(
            f"A {family.name} model has no classes. Use kind='response'."
        )
    (best,) = gather_scores(state, data, likeliest, 1, unseen, offset)
    lacking = np.isnan(best)
    plain = not lacking.any() and not isinstance(state.classes[0], str)
    labels = (
        np.array(state.classes) if plain else np.array([*state.classes, np.nan], object)
    )
    return labels[np.where(lacking, -1, best).astype(int)]
