"""The store of one fit: its variables, read once from a source and kept if they fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple, Protocol

from fastglm.engine.executor import TaskInput
from fastglm.engine.scan import Run, Scan, run_of
from fastglm.engine.store.passes import Opener, Store, even_groups, nothing
from fastglm.engine.store.segments import Room, Segment, Segments
from fastglm.sources import Batch, Source

# A usual fit would read this many times more what it does not keep.
USUAL_REREADS = 2
# Past this many reads a fit is a long one, and uses the disk whatever that costs.
MOST_READS = 4
# A local source of fewer values decodes in a tenth of a second, and needs no disk.
LEAST_SPILLED_VALUES = 10_000_000
# Fewer kept rows than this are not worth a task of their own.
_LEAST_TASK_ROWS = 25_000


class Reader(Protocol):
    """How a run's rows become segments."""

    @property
    def may_decline(self) -> bool:
        """Whether `first` may leave out segments, in the hope that no pass follows."""

    def first(self, run: Run) -> Iterator[tuple[Segment | None, Any]]:
        """The segments, each with a summary of its rows. None is one not to keep."""

    def gather(self, summaries: Iterator[Any]) -> Any:
        """One summary of several."""

    def again(self, run: Run) -> Iterator[Segment]:
        """Segments of the same rows."""


class Decoder(Protocol):
    """How segments become the items of a pass."""

    def translate(self, head: Any) -> Any:
        """What `assemble` needs of a head. It is worked out once, and kept."""

    def assemble(self, translated: Any, body: Any) -> Any:
        """The item of a body, or of a slice of one."""


class _Slice(NamedTuple):
    """Some rows of one kept segment."""

    segments: Segments
    at: int
    rows: slice


@dataclass(frozen=True)
class _Route:
    """The way from a task's input to its items. Without a decoder, they are the bodies."""

    reader: Reader
    decoder: Decoder | None = None

    def segments(self, run: Run) -> Iterator[Segment]:
        """A run's segments, with their heads translated."""
        for head, body in self.reader.again(run):
            if len(body):
                yield Segment(
                    self.decoder.translate(head) if self.decoder else head, body
                )
            del body  # or it would outlive the reading of the next

    def items(self, value: Any) -> Iterator[Any]:
        """The items of a run, of its kept segments, or of a list of their slices."""
        value = run_of(value)
        if isinstance(value, Segments) and value.run is not None:
            value = value.run  # rebuilt after a worker's loss, where there was no room
        found: Iterator[Segment]
        if isinstance(value, Run):
            found = self.segments(value)
        elif isinstance(value, Segments):
            found = iter(value)
        else:
            found = (
                Segment(segments.heads[at], segments.bodies[at][rows])
                for segments, at, rows in value
            )
        return map(self._item, found)

    def _item(self, segment: Segment) -> Any:
        return self.decoder.assemble(*segment) if self.decoder else segment.body


class VariableStore(Store):
    """The first read of a source, and all that later passes need of it.

    Segments stay in memory while the budget lasts. The rest go to the temporary folder
    if that has room and costs less than reading them again, as it always does with
    `many_passes` or a costly source. Otherwise each pass reads them again.
    `summary` is what `reader` gathered in the first read.
    """

    def __init__(
        self, scan: Scan, reader: Reader, label: str, many_passes: bool = False
    ) -> None:
        self.scan, self.engine = scan, scan.engine
        self.working_bytes = scan.working_bytes
        self._shuffle_bytes = scan.engine.processes * scan.cache_bytes
        self._route = _Route(reader)
        self._own_reads = 0  # of the source, or of the cache that stands for it
        self._kept: list[TaskInput] = []
        self._streamed = scan.runs()
        self.engine.cleanup.callback(self.close)
        rereads: float = USUAL_REREADS if scan.values >= LEAST_SPILLED_VALUES else 0
        if many_passes or scan.source.costly:
            rereads = math.inf
        self._most_reads = (
            1 if scan.source.costly and reader.may_decline else MOST_READS
        )
        room = Room(scan.cache_bytes, rereads)
        self.summary = self._keep(room, reader.first, reader.gather, label)

    @property
    def source(self) -> Source:
        """The input."""
        return self.scan.source

    @property
    def reads(self) -> int:
        """The times that any of the source has been decoded."""
        return self.scan.reads

    @property
    def cached(self) -> bool:
        """Whether a pass needs no decoding."""
        return not self._streamed

    def decode_with(self, decoder: Decoder) -> None:
        """From now on, give passes the decoder's items. The bodies stay as they are."""
        assert self._route.decoder is None
        self._route = replace(self._route, decoder=decoder)
        if before := self._kept:
            translate = partial(_translate, decoder)
            _, values = self.engine.hold(translate, before, nothing, consume=True)
            self._kept = [TaskInput(v, old.rows) for v, old in zip(values, before)]

    def close(self) -> None:
        """Free what is kept at once, even if a traceback keeps this object alive."""
        for kept in self._kept:
            if isinstance(kept.value, Segments):
                kept.value.close()
        self.engine.release(self._kept)
        self._kept, self._streamed = [], []
        self.scan.finish()

    def _keep(
        self,
        room: Room,
        read: Callable[[Run], Iterator[tuple[Segment | None, Any]]],
        gather: Callable[[Iterator[Any]], Any],
        label: str,
    ) -> Any:
        """Read the runs that are not kept yet, and return the summary of their rows."""
        self._own_reads += 1
        self.scan.count_read()
        (summary, sizes), values = self.engine.hold(
            partial(keep_run, room, read, gather),
            self._streamed,
            partial(combine_runs, gather),
            label,
        )
        runs, self._streamed, unused = self._streamed, [], []
        for run, value, size in zip(runs, values, sizes):
            if size is None:
                self._streamed.append(run)
                unused.append(TaskInput(value))
            else:
                self._kept.append(TaskInput(value, size.rows))
                self._shuffle_bytes -= size.memory
        self.engine.release(unused)
        if self.cached:
            self.scan.finish()
        return summary

    def _begin(self) -> tuple[Opener, list[TaskInput]]:
        if self._streamed and self._own_reads == self._most_reads:
            read = partial(_without_summaries, self._route)
            self._keep(Room(0, math.inf), read, _exhaust, "Storing")
        if self._streamed:
            self._own_reads += 1
            self.scan.count_read()
        kept = self._kept if self.engine.cluster else self._evenly()
        return self._route.items, self._streamed + kept or [TaskInput([], 0)]

    def _evenly(self) -> list[TaskInput]:
        """In one process, kept rows can be shared evenly, whatever the runs were."""
        held = [kept.value for kept in self._kept]
        places = [(some, at) for some in held for at in range(len(some.lengths))]
        lengths = [some.lengths[at] for some, at in places]
        count = min(2 * self.engine.threads, 1 + sum(lengths) // _LEAST_TASK_ROWS)
        return [
            TaskInput(
                [_Slice(*places[at], rows) for at, rows in group],
                sum(rows.stop - rows.start for _, rows in group),
            )
            for group in even_groups(lengths, count)
        ]


class KeptSize(NamedTuple):
    """The rows that were kept of a run, and the bytes of memory that they take."""

    rows: int
    memory: int


def keep_run(
    room: Room,
    read: Callable[[Run], Iterator[tuple[Segment | None, Any]]],
    gather: Callable[[Iterator[Any]], Any],
    value: Any,
) -> tuple[Segments, tuple[Any, list[KeptSize | None]]]:
    """The task of a first read: a run's segments, their summary and their size."""
    segments = Segments(room, run := run_of(value))
    summary = gather(segments.keeping(read(run)))
    size = KeptSize(sum(segments.lengths), segments.__sizeof__())
    return segments, (summary, [size if segments.run is None else None])


def combine_runs(gather: Callable[[Iterator[Any]], Any], results: list[Any]) -> Any:
    """The `combine` of `keep_run`."""
    summaries, sizes = zip(*results)
    return gather(iter(summaries)), list(chain(*sizes))


def _without_summaries(route: _Route, run: Run) -> Iterator[tuple[Segment, None]]:
    return zip(route.segments(run), repeat(None))


def _exhaust(summaries: Iterator[None]) -> None:
    for _ in summaries:
        pass


def _translate(decoder: Decoder, segments: Segments) -> tuple[Segments, None]:
    return segments.with_heads(map(decoder.translate, segments.heads)), None


@dataclass(frozen=True)
class BatchReader:
    """A `Reader` that makes each batch into one item, with nothing to translate.

    `summarised` gives a batch's item and its summary, and `alone` only its item.
    """

    summarised: Callable[[Batch], tuple[Any, Any]]
    alone: Callable[[Batch], Any]
    gather: Callable[[Iterator[Any]], Any]
    may_decline = False

    def first(self, run: Run) -> Iterator[tuple[Segment | None, Any]]:
        """The segments, each with a summary of its rows."""
        for item, summary in map(self.summarised, run.batches()):
            yield Segment(None, item), summary

    def again(self, run: Run) -> Iterator[Segment]:
        """Segments of the same rows."""
        return (Segment(None, item) for item in map(self.alone, run.batches()))
