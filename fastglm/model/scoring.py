"""From new rows to predictions."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fastglm.design.grouping import Grouping
from fastglm.design.layout import Inputs, VariableLayout
from fastglm.design.matrix import Design
from fastglm.design.reading import Reading, read
from fastglm.design.rows import Rows
from fastglm.engine import Engine, Scan
from fastglm.errors import ArgumentError, DataError, choose
from fastglm.expressions import columns, kind_of, unparse
from fastglm.kernels.block import Block, product
from fastglm.model.caveats import count_rows, warn_about_rows
from fastglm.model.residuals import RESIDUALS, residual_inputs, residuals
from fastglm.model.state import State
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import view_rows
from fastglm.sources import Batch, Source, open_source

KINDS = ("response", "link", "class", *RESIDUALS)
UNSEEN = ("error", "nan", "reference")
_ADVICE = "Use unseen='nan' or unseen='reference'."
# A value this near the end of a fitted range, as a share of it, is off by rounding.
RANGE_SLACK = 1e-9


class Matched(NamedTuple):
    """The rows of a batch that can be scored, with the design's levels as their codes.

    `positions` are their indices in the batch. `unknown` marks, by factor, the rows on
    which it has no effect. `counts` is as `caveats` describes.
    """

    rows: Rows
    positions: np.ndarray
    unknown: dict[int, np.ndarray]
    counts: Counter[str]

    def without(self, refused: np.ndarray) -> "Matched":
        """The rows that are not marked."""
        kept = np.flatnonzero(~refused)
        unknown = {at: marks[kept] for at, marks in self.unknown.items()}
        return Matched(self.rows.take(kept), self.positions[kept], unknown, self.counts)


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores batches, in any process. `layout` says what is read from them.

    `null_space` and `null_space_terms` are those of `State`.
    """

    design: Design
    predictor: Predictor
    layout: VariableLayout
    unseen: str
    null_space: np.ndarray
    null_space_terms: tuple[str, ...]

    def match(self, batch: Batch) -> Matched:
        """Read a batch, and apply `unseen` to the rows that the fit says nothing about."""
        reading = read(batch, self.layout)
        rows, count = self.design.settle(reading.rows), batch.table.num_rows
        positions = np.arange(count) if reading.kept is None else reading.kept
        counts = Counter(rows=count, missing=reading.dropped["missing"], unseen=0)
        matched = Matched(rows, positions, {}, counts)
        new_levels = self._new_levels(reading)
        # The random effect of a new level is its mean, zero, whatever `unseen` says.
        for at in new_levels.keys() & self.layout.group_rows.values():
            matched.unknown[at] = new_levels.pop(at)
        if new_levels:
            matched = self._with_new_levels(matched, new_levels)
        if len(self.null_space) and len(matched.rows):
            matched = self._with_undetermined(matched, batch, new_levels)
        count_rows(counts, "outside", self._outside(matched.rows))
        return matched

    def _new_levels(self, reading: Reading) -> dict[int, np.ndarray]:
        """By factor, the rows with a level that the fit did not see."""
        rows, found = reading.rows, {}
        for at, (factor, labels) in enumerate(zip(self.design.factors, rows.labels)):
            new = factor.codes(labels) < 0
            if new.any() and (mask := new[rows.codes[at]]).any():
                response = self.layout.labelled and at == len(rows.labels) - 1
                is_group = at in self.layout.group_rows.values()
                if (self.unseen == "error" and not is_group) or response:
                    row = int(np.argmax(mask))
                    level = factor.spell(labels[int(rows.codes[at, row])].as_py())
                    advice = "Filter out such rows." if response else _ADVICE
                    raise DataError(
                        f"{factor.variable.name} is {level!r} in "
                        f"{reading.batch.locate(reading.position(row))}, a level that the "
                        f"fit did not see. {advice}"
                    )
                found[at] = mask
        return found

    def _with_new_levels(
        self, matched: Matched, new_levels: dict[int, np.ndarray]
    ) -> Matched:
        """Leave out the rows with a new level, or give them a level to stand in."""
        design, codes = self.design, matched.rows.codes
        by_name = {design.factors[at].variable.name: m for at, m in new_levels.items()}
        count_rows(matched.counts, "unseen", by_name)
        if self.unseen == "nan":
            return matched.without(np.logical_or.reduce([*new_levels.values()]))
        unknown = dict(matched.unknown)
        for at, marks in new_levels.items():
            if design.has_reference(at):
                codes[at, marks] = design.factors[at].reference
            else:
                unknown[at] = marks
        for effect in design.absorbed:  # any level will do that has an estimate
            if (at := effect.factors[0]) in unknown:
                finite = np.isfinite(self.predictor.coefficients[0, effect.span])
                codes[at, unknown[at]] = np.argmax(finite)
                if effect.numbers:  # with slopes, that level stands in whole
                    del unknown[at]
        return matched._replace(unknown=unknown)

    def _with_undetermined(
        self, matched: Matched, batch: Batch, new_levels: dict[int, np.ndarray]
    ) -> Matched:
        """Refuse, leave out or only count the rows that move along the null space."""
        moved = np.empty((len(self.null_space), len(matched.rows)), bool)
        directions = np.vstack([self.predictor.coefficients[:1], self.null_space])
        for rows, block in self.blocks(matched):
            eta, *moves = product(block, directions)
            # An absorbed level whose rows were all dropped gives NaN in any case.
            moved[:, rows.window] = (np.abs(moves) > 1) & ~np.isnan(eta)
        if self.unseen == "reference":
            for marks in new_levels.values():  # these rows are counted already
                moved &= ~marks
        if not (undetermined := moved.any(axis=0)).any():
            return matched
        if self.unseen == "error":
            row = int(np.argmax(undetermined))
            raise DataError(
                "The fit does not determine a prediction for "
                f"{batch.locate(int(matched.positions[row]))}: no rows fitted tell what its "
                f"combination of {self.null_space_terms[np.argmax(moved[:, row])]} does, as "
                f"with an empty cell, an aliased column or unconnected groups. {_ADVICE}"
            )
        by_terms: dict[str, np.ndarray] = {}
        for terms, marks in zip(self.null_space_terms, moved):
            by_terms[terms] = marks | by_terms.get(terms, False)
        count_rows(matched.counts, "undetermined", by_terms)
        matched.counts["unseen"] += matched.counts["undetermined"]
        return (
            matched.without(np.asarray(undetermined))
            if self.unseen == "nan"
            else matched
        )

    def _outside(self, rows: Rows) -> dict[str, np.ndarray]:
        """By column or expression, the rows beyond the fitted range of a curve."""
        found = {}
        for name, curve in self.design.curves.items():
            if curve.fitted_range and len(rows):
                low, high = curve.fitted_range
                slack = RANGE_SLACK * (high - low)
                low, high = low - slack, high + slack
                x = rows.numbers[self.layout.number_rows[name], rows.window]
                if x.min() < low or x.max() > high:
                    column = unparse(self.layout.measures[name].expr)
                    found[column] = (x < low) | (x > high)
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

    def link(self, rows: Rows, block: Block) -> np.ndarray:
        """The same, but without the intercept where that stands for a threshold."""
        predictor, eta = self.predictor, self.eta(rows, block)
        if predictor.family.is_ordinal:
            eta -= predictor.basis.to_plain(predictor.coefficients)[0, 0]
        return eta

    def mean(self, rows: Rows, block: Block) -> np.ndarray:
        """The predicted response, a row for each class."""
        family = self.predictor.family.fitted(self.predictor.auxiliary)
        return family.mean(self.eta(rows, block))

    def residual(self, rows: Rows, block: Block, kind: str) -> np.ndarray:
        """The Pearson or deviance residuals, of rows that were read with their response."""
        family = self.predictor.family.fitted(self.predictor.auxiliary)
        return residuals(kind, family, self.layout, rows, self.eta(rows, block))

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
    inputs = inputs or Inputs(state.design.formula)
    source = open_for(state, data, engine, inputs, more, verbatim)
    return scorer_of(state, source, inputs, choose("unseen", unseen, UNSEEN)), source


def open_for(
    state: State,
    data: Any,
    engine: Engine,
    inputs: Inputs,
    more: tuple[str, ...] = (),
    verbatim: tuple[str, ...] = (),
    grouping: Grouping | None = None,
) -> Source:
    """The source of `open_scorer`, which also has the keys of any `grouping`."""
    design, fitted = state.design, state.design.layout
    by = grouping or Grouping.of(())
    labels = by.label_columns.union(more).difference(inputs.columns)
    source = open_source(
        data,
        tuple(dict.fromkeys((*inputs.columns, *more, *by.columns))),
        threads=engine.threads,
        kinds={**by.kinds, **fitted.kinds},
        zones={**by.zones, **state.zones},
        labels=inputs.label_columns | labels,
        verbatim=verbatim,
    )
    for name in set(inputs.columns) & set(fitted.kinds):
        then, now = (_broad(kinds[name]) for kinds in (fitted.kinds, source.kinds))
        if then != now and not _same_labels(design, name, inputs):
            raise DataError(
                f"{name} held {then} in the fit, but holds {now} in {source.name}. "
                "Convert it, so that values match."
            )
    return source


def scorer_of(state: State, source: Source, inputs: Inputs, unseen: str) -> Scorer:
    """A model's scorer for the batches of a source."""
    design, fitted, null_space = state.design, state.design.layout, state.null_space
    layout = VariableLayout(inputs, {**source.kinds, **fitted.kinds}, fitted.breaks)
    return Scorer(
        design, state.predictor, layout, unseen, null_space, state.null_space_terms
    )


def inputs_for(state: State, kind: str, offset: bool) -> Inputs:
    """What a prediction of this kind reads."""
    if kind in RESIDUALS:
        return residual_inputs(state.design.layout.inputs, state.family, kind, offset)
    return Inputs(state.design.formula, with_offset=offset)


def _broad(kind: str) -> str:
    return {"text": "text", "time": "dates or times"}.get(kind, "numbers")


def _same_labels(design: Design, name: str, inputs: Inputs) -> bool:
    """Whether a column is only a factor of numbers, which a dictionary may or may not hold."""
    factors = [f for f in design.factors if name in columns(f.variable.expr)]
    numeric = all(kind_of(factor.labels.type) != "text" for factor in factors)
    coded = design.layout.kinds[name] == "text"  # a dictionary, so never computed on
    return bool(factors) and numeric and (coded or name in inputs.label_columns)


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
    memory: int | str | None = None,
    kind: str = "response",
) -> np.ndarray:
    """The `size` rows of `function`, with a column for each row of the data, in order."""
    inputs = inputs_for(state, kind, offset)
    with Engine(memory) as engine:
        scorer, source = open_scorer(state, data, engine, unseen, inputs)
        job = partial(_scores, scorer, function, size)
        parts = Scan(engine, source).stream(job, _joined, "Predicting")
    warn_about_rows(
        sum((counts for _, counts in parts), Counter[str]()), unseen, stacklevel=5
    )
    return np.concatenate(
        [np.zeros((size, 0)), *(scores for scores, _ in parts)], axis=1
    )


def likeliest(scorer: Scorer, rows: Rows, block: Block) -> np.ndarray:
    """The place of each row's likeliest class."""
    shares = scorer.mean(rows, block)
    best = shares[0] > 0.5 if len(shares) == 1 else shares.argmax(axis=0)
    return np.where(np.isnan(shares[0]), np.nan, best)


def predict(
    state: State,
    data: Any,
    kind: str,
    unseen: str,
    offset: bool,
    memory: int | str | None,
) -> np.ndarray:
    """See `Model.predict`."""
    family = state.predictor.family
    if choose("kind", kind, KINDS) in RESIDUALS:
        residual = partial(Scorer.residual, kind=kind)
        return gather_scores(state, data, residual, 1, unseen, offset, memory, kind)[0]
    if kind != "class":
        size = (
            len(state.classes)
            if state.several and kind == "response"
            else family.predictors
        )
        function = Scorer.mean if kind == "response" else Scorer.link
        scores = gather_scores(state, data, function, size, unseen, offset, memory)
        columns = state.several if kind == "response" else state.by_class
        return scores.T if columns else scores[0]
    if not state.classes:
        raise ArgumentError(
            f"The {family.name} family has no classes. Use kind='response'."
        )
    (best,) = gather_scores(state, data, likeliest, 1, unseen, offset, memory)
    return class_labels(state.classes, best)


def class_labels(classes: list[Any], best: np.ndarray) -> np.ndarray:
    """The classes at these places; NaN where there is none."""
    lacking = np.isnan(best)
    plain = not lacking.any() and not isinstance(classes[0], str)
    labels = np.array(classes) if plain else np.array([*classes, np.nan], object)
    return labels[np.where(lacking, -1, best).astype(int)]
