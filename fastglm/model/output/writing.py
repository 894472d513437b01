"""`predict_to`: predictions and kept columns, streamed to Parquet."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastglm.engine import Engine, Scan
from fastglm.errors import ArgumentError, choose
from fastglm.expressions.arrays import wrap
from fastglm.model import caveats, scoring
from fastglm.model.output.destination import Destination
from fastglm.model.residuals import RESIDUALS
from fastglm.model.scoring import Scorer
from fastglm.model.state import State
from fastglm.sources import Batch, Dataset, Source, dataset

# Small batches are joined into row groups of this size.
GROUP_BYTES = 4 * 2**20
# A part ends after this much, well below the 5 GB that S3 can move at once.
PART_BYTES = 2**30


class _Written(NamedTuple):
    drafts: list[str]
    counts: Counter[str]


class Output(NamedTuple):
    """The predicted columns. With `labels`, `function` gives places among those."""

    function: Callable[..., np.ndarray]
    names: list[str]
    labels: pa.Array | None = None

    def array(self, scores: np.ndarray) -> pa.Array:
        """One column's scores, with null for NaN."""
        lacking = np.isnan(scores)
        known = ~lacking if lacking.any() else None
        if self.labels is None:
            return wrap(scores, known)
        return self.labels.take(wrap(np.nan_to_num(scores).astype(np.int32), known))


def output_of(state: State, kind: str, name: str) -> Output:
    """The columns of a model's predictions of this kind."""
    design, family = state.design, state.predictor.family
    response = design.factors[-1] if design.layout.labelled else None
    if choose("kind", kind, scoring.KINDS) in RESIDUALS:
        return Output(partial(Scorer.residual, kind=kind), [name])
    if kind == "class":
        if not state.classes:
            raise ArgumentError(
                f"The {family.name} family has no classes. Use kind='response'."
            )
        labels = response.labels if response else pa.array(state.classes)
        return Output(scoring.likeliest, [name], labels)
    names = [name]
    if state.several:
        names = [f"{name}_{c}" for c in (response.names if response else state.classes)]
    if kind == "link":
        by_class = names[-family.predictors :]
        return Output(Scorer.link, by_class if state.by_class else [name])
    return Output(Scorer.mean, names)


class Scored(NamedTuple):
    """A batch with its scores, a row for each column, and the counts of `caveats`."""

    batch: Batch
    scores: np.ndarray
    counts: Counter[str]


class BatchScorer(Protocol):
    """Scores batches in any process, and would have `least_rows` rows at a time."""

    @property
    def least_rows(self) -> int: ...

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Scored]: ...


class Predictions(Protocol):
    """What is to be predicted: by one model, or by a model for each group."""

    @property
    def unseen(self) -> str: ...

    def output(self, name: str) -> Output: ...

    def open(
        self, data: Any, engine: Engine, verbatim: tuple[str, ...]
    ) -> tuple[BatchScorer, Source]: ...


@dataclass(frozen=True)
class _OneScorer:
    scorer: Scorer
    output: Output
    least_rows = 0

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Scored]:
        function, size = (
            partial(self.output.function, self.scorer),
            len(self.output.names),
        )
        for batch in batches:
            yield Scored(batch, *self.scorer.score(batch, function, size))


class OneModel(NamedTuple):
    """The `Predictions` of one model."""

    state: State
    kind: str
    unseen: str
    offset: bool

    def output(self, name: str) -> Output:
        """The columns that are predicted."""
        return output_of(self.state, self.kind, name)

    def open(
        self, data: Any, engine: Engine, verbatim: tuple[str, ...]
    ) -> tuple[BatchScorer, Source]:
        """Open data for the predictors, and for the columns to copy."""
        inputs = scoring.inputs_for(self.state, self.kind, self.offset)
        scorer, source = scoring.open_scorer(
            self.state, data, engine, self.unseen, inputs, verbatim=verbatim
        )
        return _OneScorer(scorer, self.output("")), source


@dataclass(frozen=True)
class _Writer:
    """The task: one chunk's batches to hidden files."""

    scorer: BatchScorer
    output: Output
    kept: pa.Schema
    destination: Destination

    @property
    def schema(self) -> pa.Schema:
        kind = pa.float64() if self.output.labels is None else self.output.labels.type
        return pa.schema([*self.kept, *((name, kind) for name in self.output.names)])

    def __call__(self, batches: Iterator[Batch]) -> _Written:
        counts = Counter[str]()
        groups = self._groups(batches, counts)
        return _Written([self.part(chain([g], groups)) for g in groups], counts)

    def _groups(
        self, batches: Iterator[Batch], counts: Counter[str]
    ) -> Iterator[pa.Table]:
        output, schema = self.output, self.schema
        waiting, size = [], 0
        for batch, scores, found in self.scorer(batches):
            counts.update(found)
            arrays = [*batch.kept.columns, *map(output.array, scores)]
            waiting.append(pa.RecordBatch.from_arrays(arrays, schema=schema))
            size += waiting[-1].get_total_buffer_size()
            if size >= GROUP_BYTES:
                yield pa.Table.from_batches(waiting)
                waiting, size = [], 0
        if waiting:
            yield pa.Table.from_batches(waiting)

    def part(self, groups: Iterator[pa.Table]) -> str:
        """Write row groups until they end or the part is full, and return its name."""
        # Scores rarely repeat, so trying a dictionary on them only costs time.
        coded = [f.name for f in self.schema if not pa.types.is_floating(f.type)]
        with self.destination.guarded():
            name, stream = self.destination.draft()
            with (
                stream,
                pq.ParquetWriter(stream, self.schema, use_dictionary=coded) as to,
            ):
                for group in groups:
                    to.write_table(group)
                    if stream.tell() >= PART_BYTES:
                        break
        return name


def _joined(parts: list[_Written]) -> _Written:
    drafts = [draft for part in parts for draft in part.drafts]
    return _Written(drafts, sum((part.counts for part in parts), Counter[str]()))


def _kept_names(keep: Any, predicted: list[str]) -> tuple[str, ...]:
    names = [keep] if isinstance(keep, str) else () if keep is None else keep
    if not np.iterable(names) or not all(isinstance(n, str) for n in [*names]):
        raise ArgumentError(f"keep is a list of column names, and not {keep!r:.80}.")
    for name in set(names).intersection(predicted):
        raise ArgumentError(
            f"The kept column {name!r} has the name of the prediction. Choose another "
            "with name=."
        )
    return tuple(dict.fromkeys(names))


def _inherited(data: Dataset, out: str) -> dict[str, Any]:
    """The input's storage options, if the output is in the same kind of store."""
    schemes = {name.partition("://")[0] for name in (out, *(data.locations or ()))}
    return dict(data.storage_options) if len(schemes) == 1 else {}


def predict_to(
    predictions: Predictions,
    data: Any,
    out: str | os.PathLike[str],
    keep: Sequence[str],
    name: str,
    overwrite: bool,
    storage_options: dict[str, Any] | None,
    memory: int | str | None,
    progress: bool | None,
) -> dict[str, int]:
    """See `Model.predict_to`."""
    if not isinstance(out, str | os.PathLike) or not (folder := os.fspath(out)):
        raise ArgumentError(f"out is a folder or URL, and not {out!r:.80}.")
    if folder.lower().endswith((".csv", ".tsv", ".csv.gz", ".xlsx", ".json")):
        raise ArgumentError(
            "Predictions are written as a folder of Parquet files, so out must not be "
            "named like a file of another format. Use a name such as 'scores'."
        )
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"name is the prediction's column, and not {name!r:.80}.")
    data, output = dataset(data), predictions.output(name)
    kept = _kept_names(list(keep) if isinstance(keep, Iterator) else keep, output.names)
    if storage_options is None:
        storage_options = _inherited(data.origin, folder)
    destination = Destination.at(folder, storage_options, overwrite)
    destination.refuse_read_by(data)
    destination.recover()
    destination.check()
    with Engine(memory, progress) as engine:
        scorer, source = predictions.open(data, engine, kept)
        destination.refuse_holding(source.paths)
        writer = _Writer(scorer, output, source.kept_schema, destination)
        with destination.staging():
            drafts, counts = Scan(engine, source).stream(
                writer, _joined, "Predicting", scorer.least_rows
            )
            # First, since a warning may have been made an error.
            caveats.warn_about_rows(counts, predictions.unseen)
            destination.publish(drafts or [writer.part(iter(()))])
    return caveats.totals(counts)
