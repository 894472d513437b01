"""Scoring with a model for each group: every row goes to the model of its own."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from fastglm.design.grouping import NO_GROUP, Group, Grouping
from fastglm.engine import Engine, Scan
from fastglm.errors import ArgumentError, DataError, choose
from fastglm.expressions.arrays import wrap
from fastglm.model import scoring
from fastglm.model.caveats import warn_about_rows
from fastglm.model.output.writing import Output, Scored, output_of
from fastglm.model.scoring import Scorer
from fastglm.model.state import State
from fastglm.sources import Batch, Source
from fastglm.sources.chunks import NumberedBatch

# Scoring a group costs as much to start as this many rows do, so batches are joined until
# the average group has as many, or they take `_WINDOW_BYTES`.
_ROWS_PER_GROUP, _WINDOW_BYTES = 2_000, 2**25


@dataclass(frozen=True, eq=False)
class _Route:
    """How one group is scored. `places` are its classes among those of all the groups."""

    scorer: Scorer
    output: Output
    places: np.ndarray

    def score(self, batch: Batch, size: int) -> tuple[np.ndarray, Counter[str]]:
        function = partial(self.output.function, self.scorer)
        own, counts = self.scorer.score(batch, function, len(self.output.names))
        if self.output.labels is not None:
            best = self.places[np.nan_to_num(own).astype(int)]
            return np.where(np.isnan(own), np.nan, best), counts
        if len(own) == 1:
            return own, counts
        scores = np.tile(
            0 * own[0], (size, 1)
        )  # a class that it never saw has no share
        scores[self.places] = own
        return scores, counts


@dataclass(frozen=True, eq=False)
class Router:
    """Scores batches with each group's model, in any process."""

    grouping: Grouping
    routes: Mapping[Group, _Route]
    size: int
    unseen: str

    @property
    def least_rows(self) -> int:
        """The rows that are worth scoring at a time."""
        return _ROWS_PER_GROUP * len(self.routes)

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Scored]:
        waiting, rows, size = [], 0, 0
        for batch in batches:
            waiting.append(batch)
            rows += batch.table.num_rows
            size += batch.table.nbytes + batch.kept.nbytes
            if rows >= self.least_rows or size >= _WINDOW_BYTES:
                yield from self._score(waiting)
                waiting, rows, size = [], 0, 0
        if waiting:
            yield from self._score(waiting)

    def _score(self, batches: list[Batch]) -> Iterator[Scored]:
        table = pa.concat_batches([batch.table for batch in batches])
        ids = np.concatenate([batch.ids() for batch in batches])
        files = {span.number: span.name for batch in batches for span in batch.spans}
        order, hashes, sizes, groups = self.grouping.sort(table)
        scores, counts = np.full((self.size, len(ids)), np.nan), Counter[str]()
        members = np.split(order, np.cumsum(sizes)[:-1])
        for code, group, rows in zip(hashes.tolist(), groups, members):
            own = NumberedBatch.of(table.take(wrap(rows)), ids[rows], files)
            if code == NO_GROUP:
                counts.update(rows=len(rows), missing=len(rows))
            elif route := self.routes.get(group):
                try:
                    scores[:, rows], found = route.score(own, self.size)
                except DataError as error:
                    name = self.grouping.describe(group)
                    raise DataError(f"For {name}: {error}") from None
                counts.update(found)
            elif self.unseen == "error":
                raise DataError(
                    f"There is no model for {self.grouping.describe(group)}, the group "
                    f"of {own.locate(0)}. Filter out such rows, or use unseen='nan'."
                )
            else:
                counts.update(rows=len(rows), unseen=len(rows), unmodelled=len(rows))
        ends = np.cumsum([batch.table.num_rows for batch in batches])
        for batch, some in zip(batches, np.split(scores, ends[:-1], axis=1)):
            yield Scored(batch, np.ascontiguousarray(some), counts)
            counts = Counter()


@dataclass(frozen=True, eq=False)
class GroupModels:
    """The models of one formula, by group, with what is asked of them."""

    grouping: Grouping
    states: Mapping[Group, State]
    kind: str
    unseen: str
    offset: bool

    @property
    def fullest(self) -> State:
        """The model with the most classes."""
        return max(self.states.values(), key=lambda state: len(state.classes))

    def classes(self) -> list[Any]:
        """The classes of all the models, in the order of the one that has the most."""
        first = self.fullest
        every = chain(first.classes, *(s.classes for s in self.states.values()))
        found = list(dict.fromkeys(every))
        merges = self.kind == "class" or (self.kind == "response" and first.several)
        if not merges and any(s.classes != found for s in self.states.values()):
            raise ArgumentError(
                f"The groups' responses have different classes, so kind={self.kind!r} "
                "would mean something else in each. Score them one by one."
            )
        return found

    def output(self, name: str) -> Output:
        """The columns that are predicted."""
        first, classes = self.fullest, self.classes()
        output = output_of(first, self.kind, name)
        if classes == first.classes:
            return output
        if output.labels is not None:
            return output._replace(labels=pa.array(classes))
        return output._replace(names=[f"{name}_{label}" for label in classes])

    def open(
        self, data: Any, engine: Engine, verbatim: tuple[str, ...] = ()
    ) -> tuple[Router, Source]:
        """Open data for the predictors and the keys."""
        grouping, first = self.grouping, self.fullest
        unseen = choose("unseen", self.unseen, scoring.UNSEEN)
        inputs = scoring.inputs_for(first, self.kind, self.offset)
        source = scoring.open_for(first, data, engine, inputs, (), verbatim, grouping)
        places = {label: at for at, label in enumerate(self.classes())}
        size, routes = len(self.output("").names), {}
        for group, state in self.states.items():
            own = np.array([places[label] for label in state.classes], int)
            routes[group] = _Route(
                scoring.scorer_of(state, source, inputs, unseen),
                output_of(state, self.kind, ""),
                np.arange(size) if self.kind == "link" else own,
            )
        return Router(grouping, routes, size, unseen), source

    def predict(self, data: Any, memory: int | str | None) -> np.ndarray:
        """See `Models.predict`."""
        with Engine(memory) as engine:
            router, source = self.open(data, engine)
            parts = Scan(engine, source).stream(
                partial(_scores, router), _joined, "Predicting", router.least_rows
            )
        warn_about_rows(sum((c for _, c in parts), Counter[str]()), self.unseen)
        scores = np.hstack([np.zeros((router.size, 0)), *(s for s, _ in parts)])
        if self.kind == "class":
            return scoring.class_labels(self.classes(), scores[0])
        first = self.fullest
        by_class = first.several if self.kind == "response" else first.by_class
        return scores.T if by_class else scores[0]


def _scores(
    router: Router, batches: Iterator[Batch]
) -> list[tuple[np.ndarray, Counter[str]]]:
    return [(scored.scores, scored.counts) for scored in router(batches)]


def _joined(parts: list[list[Any]]) -> list[Any]:
    return list(chain(*parts))
