"""Repeated passes over one source, with a cache that stays within the budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from fastglm.engine.budget import divide
from fastglm.engine.executor import Engine, Part
from fastglm.engine.spill import SpillFile
from fastglm.sources import Batch, Chunk, Source

Combine = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class _Route:
    """How a chunk becomes items: read in batches, then each step in turn."""

    memory: int
    parallel: bool
    steps: tuple[Callable[[Any], Any], ...] = ()

    def items(self, value: Any) -> Iterator[Any]:
        """The items of a chunk, or those that were kept from it."""
        if isinstance(value, list | SpillFile):
            return iter(value)
        items = value.batches(self.memory, self.parallel)
        for step in self.steps:
            items = filter(None, map(step, items))
        return iter(items)


class _Allowed(NamedTuple):
    """A chunk, with the bytes that may be kept from it."""

    chunk: Chunk
    allowance: float

    def given(self, value: Any) -> "_Allowed":
        return _Allowed(self.chunk.given(value), self.allowance)


def _over(route: _Route, function: Callable[[Iterator[Any]], Any], value: Any) -> Any:
    return function(route.items(value))


def _load(
    route: _Route,
    read: Callable[[Batch], tuple[Any, Any]],
    gather: Callable[[Iterator[Any]], Any],
    part: _Allowed,
) -> tuple[list[Any], tuple[Any, list[tuple[int, int] | None]]]:
    kept: list[Any] = []
    size = 0

    def summaries() -> Iterator[Any]:
        nonlocal size
        for batch in route.items(part.chunk):
            item, summary = read(batch)
            size += item.__sizeof__()
            if size > part.allowance:
                kept.clear()
            elif len(item):
                kept.append(item)
            del batch, item
            yield summary

    total = gather(summaries())
    fitted = (size, sum(map(len, kept))) if size <= part.allowance else None
    return kept, (total, [fitted])


def _combine_loads(gather: Callable[[Iterator[Any]], Any], results: list[Any]) -> Any:
    totals, sizes = zip(*results)
    return gather(iter(totals)), list(chain(*sizes))


def _store(
    route: _Route, step: Callable[[Any], Any], value: Any
) -> tuple[list[Any] | SpillFile, None]:
    items = filter(None, map(step, route.items(value)))
    return list(items) if isinstance(value, list) else SpillFile(items), None


def _same(item: Any) -> Any:
    return item


def _nothing(results: list[None]) -> None:
    return None


def _even(items: Sequence[Any], count: int) -> list[Part]:
    """At most `count` parts with equal numbers of rows, cut from sliceable items."""
    total = sum(map(len, items))
    share = max(-(-total // count), 1)
    groups: list[list[Any]] = [[] for _ in range(-(-total // share))]
    done = 0
    for item in items:
        for group in range(done // share, (done + len(item) - 1) // share + 1):
            start = max(group * share - done, 0)
            groups[group].append(item[start : (group + 1) * share - done])
        done += len(item)
    return [Part(group, sum(map(len, group))) for group in groups]


class _Passes:
    """The two operations on items: sums, and sums by key."""

    engine: Engine
    _route = _Route(0, False)
    _room: float = math.inf

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def reduce(
        self,
        function: Callable[[Iterator[Any]], Any],
        combine: Combine,
        label: str = "",
    ) -> Any:
        """One pass: `combine`, in a tree, of `function` of each part's items."""
        over = partial(_over, self._route, function)
        return self.engine.reduce(over, self._parts(), combine, label)

    def shuffle(
        self,
        deal: Callable[[Iterator[Any]], Iterable[tuple[int, Any]]],
        buckets: int,
        function: Callable[[list[Any]], Any],
        combine: Combine,
        label: str = "",
    ) -> Any:
        """Sums by key: `deal` yields records with their buckets, and `function` gets all
        the records of one bucket. Records that the budget has no room for wait on disk.
        """
        parts = self._parts()
        dealing = partial(_deal, self._route, deal, buckets, self._room / len(parts))
        _, hands = self.engine.hold(dealing, parts, _nothing, label)
        try:
            picks = [self.engine.picks(hands, bucket) for bucket in range(buckets)]
            return self.engine.reduce(
                partial(_collect, function), picks, combine, label
            )
        finally:
            self.engine.release([Part(hand) for hand in hands])


class Split(_Passes):
    """Passes over items that this process holds, in at most `tasks` tasks."""

    def __init__(self, items: Sequence[Any], tasks: int) -> None:
        self.engine = Engine(progress=False, local=True)
        self.items, self.tasks = list(items), max(1, min(tasks, self.engine.threads))

    def _parts(self) -> list[Part]:
        return _even(self.items, self.tasks) or [Part([], 0)]

    def transform(self, step: Callable[[Any], Any]) -> None:
        """Apply `step` to each item."""
        self.items = [*filter(None, map(step, self.items))]


class Scan(_Passes):
    """A source, whose batches are read into items that are kept if they fit.

    Items have a length in rows, can be sliced, and know their size. `reads` counts the
    times that any of the source was decoded.
    """

    def __init__(self, engine: Engine, source: Source) -> None:
        self.engine, self.source, self.reads = engine, source, 0
        threads = engine.threads // engine.processes
        values = (source.rows or math.inf) * max(len(source.kinds), 1)
        shares = divide(engine.budget(values), threads, source)
        self.sample_bytes, self._room = shares.sample, engine.processes * shares.cache
        self._route = _Route(shares.batches, shares.readers < threads)
        self._threads = engine.threads
        if shares.readers < min(threads, len(source.chunks)):
            engine.threads = shares.readers  # locally, until nothing is left to decode
        self._streamed = [Part(c, c.rows, c.needs) for c in source.chunks]
        self._held: list[Part] = []
        engine.cleanup.callback(self._forget)

    def _forget(self) -> None:
        """Free the cache at once, even if a traceback keeps this object alive."""
        for part in self._held:
            if isinstance(part.value, SpillFile):
                part.value.close()
        self._held = []

    @property
    def cached(self) -> bool:
        """Whether a pass needs no decoding."""
        return not self._streamed

    def stream(
        self,
        function: Callable[[Iterator[Batch]], Any],
        combine: Combine,
        label: str = "",
    ) -> Any:
        """Read once, keeping nothing: `function` gets the batches of each chunk."""
        self.reads += 1
        parts = [Part(c, c.rows, c.needs) for c in self.source.chunks]
        over = partial(_over, replace(self._route, steps=()), function)
        return self.engine.reduce(over, parts, combine, label)

    def _allowances(self, row_bytes: int) -> list[float]:
        """Whole chunks while they fit or, where sizes are unknown, a share for each."""
        sizes = [chunk.rows or 1 for chunk in self.source.chunks]
        needs = [1.05 * row_bytes * size + 2**16 for size in sizes]
        if self.source.rows is None or sum(needs) <= self._room:
            return [self._room * size / sum(sizes) for size in sizes]
        room, allowances = float(self._room), []
        for need in needs:
            allowances.append(need if need <= room else 0)
            room -= allowances[-1]
        return allowances

    def load(
        self,
        read: Callable[[Batch], tuple[Any, Any]],
        again: Callable[[Batch], Any],
        gather: Callable[[Iterator[Any]], Any],
        row_bytes: int,
        label: str = "",
    ) -> Any:
        """The first read, which fills the cache.

        `read` gives a batch's item and its summary, and `gather` makes one summary of
        several. `again` gives the item alone, for the chunks that were not kept.
        """
        self.reads += 1
        parts = [
            part._replace(value=_Allowed(part.value, allowance))
            for part, allowance in zip(self._streamed, self._allowances(row_bytes))
        ]
        (total, sizes), held = self.engine.hold(
            partial(_load, self._route, read, gather),
            parts,
            partial(_combine_loads, gather),
            label,
        )
        self._held = [Part(value, size[1]) for value, size in zip(held, sizes) if size]
        self.engine.release([Part(v) for v, size in zip(held, sizes) if not size])
        self._streamed = [part for part, size in zip(self._streamed, sizes) if not size]
        self._room -= sum(size[0] for size in sizes if size)
        self._route = replace(self._route, steps=(again,))
        if self.cached:
            self.engine.threads = self._threads
        return total

    def transform(self, step: Callable[[Any], Any]) -> None:
        """Apply `step` to each item, once if it is kept and otherwise as it is read."""
        # A step may copy, so locally only a few parts stand in both forms at a time.
        wave = (
            max(len(self._held), 1) if self.engine.cluster else 2 * self.engine.threads
        )
        for at in range(0, len(self._held), wave):
            before = self._held[at : at + wave]
            self._held[at : at + wave] = self._stored(before, step)
            self.engine.release(before)
            del before
        self._route = replace(self._route, steps=(*self._route.steps, step))

    def spill(self) -> None:
        """Read what is not kept one last time, into the temporary folder."""
        self.reads += bool(self._streamed)
        self._held += self._stored(self._streamed, _same, "Storing")
        self._streamed, self.engine.threads = [], self._threads

    def _stored(
        self, parts: list[Part], step: Callable[[Any], Any], label: str = ""
    ) -> list[Part]:
        if not parts:
            return []
        store = partial(_store, self._route, step)
        _, held = self.engine.hold(store, parts, _nothing, label)
        return [Part(value, part.rows) for value, part in zip(held, parts)]

    def _parts(self) -> list[Part]:
        self.reads += bool(self._streamed)
        lists = [part.value for part in self._held if isinstance(part.value, list)]
        others = [part for part in self._held if not isinstance(part.value, list)]
        # In one process, kept rows can be dealt evenly, whatever the chunks were.
        items = list(chain(*lists))
        count = min(2 * self.engine.threads, 1 + sum(map(len, items)) // 25_000)
        return self._streamed + others + _even(items, count) or [Part([], 0)]

    @property
    def working_bytes(self) -> int:
        """The memory that one task may use beside the cache."""
        return self._route.memory


@dataclass(frozen=True)
class _ShuffleOutput:
    """The records that one part dealt, and the places of each bucket's."""

    records: SpillFile
    indices: list[list[int]]

    def __sizeof__(self) -> int:
        return self.records.__sizeof__()

    def pick(self, bucket: int) -> list[Any]:
        return [self.records[at] for at in self.indices[bucket]]


def _deal(
    route: _Route,
    deal: Callable[[Iterator[Any]], Iterable[tuple[int, Any]]],
    buckets: int,
    allowance: float,
    value: Any,
) -> tuple[_ShuffleOutput, None]:
    hand = _ShuffleOutput(SpillFile((), allowance), [[] for _ in range(buckets)])
    for bucket, record in deal(route.items(value)):
        hand.indices[bucket].append(len(hand.records))
        hand.records.append(record)
    return hand, None


def _collect(function: Callable[[list[Any]], Any], picks: Iterable[list[Any]]) -> Any:
    return function(list(chain(*picks)))
