"""The rows of a source, read once and sorted, so that each group is a source of its own.

Every batch is sorted by the hash of its rows' group. Groups that are neighbours in that
order form a *bundle*, whose rows are one slice of each batch. A task gathers a bundle and
works through its groups, so the cost follows the rows however many groups there are.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from fastglm.design.grouping import NO_GROUP, Group, Grouping
from fastglm.engine.executor import TaskInput
from fastglm.engine.scan import KeptChunk, KeptSource, Scan, run_of
from fastglm.engine.store.segments import Room
from fastglm.errors import DataError
from fastglm.expressions.arrays import wrap
from fastglm.sources import Batch, Chunk, Dataset, Source
from fastglm.sources.chunks import (
    CHUNKS_PER_THREAD,
    NumberedBatch,
    SelfContained,
    without_unused_labels,
)
from fastglm.sources.datasets import ColumnSupplier, RowFilter
from fastglm.sources.layout import Request
from fastglm.spill import SpillFile

T = TypeVar("T")

MOST_GROUPS = 20_000
# Up to this many groups may have a row or two each, as a table of examples does.
_FEW_GROUPS = 20
# A group of more rows is worth sharing among all the threads and workers.
MOST_BUNDLE_ROWS = 500_000
# A bundle's slices, their sorted copy and one group's fit are in memory together.
_BUNDLE_COPIES = 3
# The sorted rows take this share of what a fit could keep, and a large group's fit the rest.
_KEPT_SHARE = 0.6


class HashRange(NamedTuple):
    """The groups whose hashes lie from `first` to `last`, both included."""

    first: int
    last: int


@dataclass(frozen=True)
class _SortedBatch:
    """Rows in the order of their groups, each of which has its hash and its `counts`."""

    table: pa.RecordBatch
    ids: np.ndarray
    hashes: np.ndarray
    counts: np.ndarray

    def __sizeof__(self) -> int:
        arrays = self.ids, self.hashes, self.counts
        return self.table.get_total_buffer_size() + sum(x.nbytes for x in arrays)

    def within(self, groups: HashRange) -> "_SortedBatch":
        """The rows of some groups, without a copy."""
        ends = np.array(groups, np.uint64)
        low = int(self.hashes.searchsorted(ends[0]))
        high = int(self.hashes.searchsorted(ends[1], "right"))
        start, rows = int(self.counts[:low].sum()), int(self.counts[low:high].sum())
        return _SortedBatch(
            without_unused_labels(self.table.slice(start, rows)),
            self.ids[start : start + rows],
            self.hashes[low:high],
            self.counts[low:high],
        )

    def copy(self) -> "_SortedBatch":
        """The same rows, holding on to no other rows and no file."""
        arrays = self.ids, self.hashes, self.counts
        return _SortedBatch(pa.concat_batches([self.table]), *map(np.copy, arrays))


@dataclass(frozen=True)
class _SortedRun:
    """The sorted batches of one run. Those that the room had no place for are on disk."""

    batches: SpillFile
    room: Room  # a worker's room lasts only while something refers to it

    def __sizeof__(self) -> int:
        return self.batches.__sizeof__()

    def slices(self, groups: HashRange) -> Iterator[_SortedBatch]:
        """The rows of some groups, from each batch that has any."""
        found = (batch.within(groups) for batch in self.batches)
        return (some for some in found if len(some.ids))

    def pick(self, groups: HashRange) -> list[_SortedBatch]:
        """The slices, fit to be held together or sent to another worker."""
        return [some.copy() for some in self.slices(groups)]


@dataclass
class _Census:
    """Each group's value and rows, by its hash, and the name of each numbered file."""

    groups: dict[int, Group] = field(default_factory=dict)
    rows: Counter[int] = field(default_factory=Counter)
    files: dict[int, str] = field(default_factory=dict)

    def add(self, other: "_Census", grouping: Grouping) -> None:
        self.groups |= other.groups
        self.rows.update(other.rows)
        self.files |= other.files
        if len(self.groups) > MOST_GROUPS + (NO_GROUP in self.groups):
            raise _too_many(grouping, f"more than {MOST_GROUPS:,} groups")


def _too_many(grouping: Grouping, found: str) -> DataError:
    return DataError(
        f"by= would fit a model for each value of {', '.join(grouping.names)}, and there "
        f"are {found}. If that is an ID, group by something coarser, or absorb it in "
        "one model (y ~ x | g)."
    )


def _merged(grouping: Grouping, parts: list[_Census]) -> _Census:
    total = _Census()
    for part in parts:
        total.add(part, grouping)
    return total


def _sort_run(
    grouping: Grouping,
    columns: list[str],
    room: Room,
    refuse_missing: bool,
    value: Any,
) -> tuple[_SortedRun, _Census]:
    """The task of the read."""
    kept, census = SpillFile(mapped=True), _Census()
    for batch in run_of(value).batches():
        order, hashes, counts, groups = grouping.sort(batch.table)
        if refuse_missing and hashes[0] == NO_GROUP:
            raise DataError(
                f"{' or '.join(grouping.names)} is missing in "
                f"{batch.locate(int(order[0]))}. Fill it in, or use missing='drop'."
            )
        rows = Counter(dict(zip(hashes.tolist(), counts.tolist())))
        files = {span.number: span.name for span in batch.spans}
        census.add(_Census(dict(zip(rows, groups)), rows, files), grouping)
        table = batch.table.select(columns).take(wrap(order))
        item = _SortedBatch(table, batch.ids()[order], hashes, counts)
        (kept.hold if room.take(item.__sizeof__()) else kept.write)(item)
        del batch, table, item  # or they would outlive the decoding of the next
    return _SortedRun(kept, room), census


@dataclass(frozen=True)
class _GatheredChunk(SelfContained):
    """All the rows of a group, in one batch. See `Chunk`."""

    batch: Batch
    rows: int

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        yield self.batch


@dataclass(frozen=True)
class _SlicedChunk(KeptChunk):
    """The rows that one run has of a large group. See `Chunk`."""

    group: HashRange
    files: Mapping[int, str] = field(repr=False)
    rows: None = None

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        for some in self.kept[0].slices(self.group):
            yield NumberedBatch.of(some.table, some.ids, self.files)


class _GroupRows(ColumnSupplier):
    """One group's rows as an input. It has just the columns that were sorted."""

    def __init__(self, whole: Source, chunks: Sequence[Chunk], rows: int) -> None:
        self.source = replace(whole, chunks=tuple(chunks), rows=rows)
        self.origin = Dataset(whole.name, RowFilter(), {})

    def names(self, index: bool = True) -> tuple[str, ...]:
        return tuple(self.source.kinds)

    def open(self, request: Request) -> Source:
        return self.source


class GroupedRows:
    """Reads a scan's source, and keeps its `columns` by group.

    They stay in memory within a share of the scan's budget, and past it in the temporary
    folder. `memory_left` is the rest of the budget, and `ungrouped` counts the rows that
    lack a key.
    """

    def __init__(
        self,
        scan: Scan,
        grouping: Grouping,
        columns: Sequence[str],
        refuse_missing: bool,
    ) -> None:
        self._engine, self._whole = scan.engine, _without_rows(scan.source, columns)
        kept_bytes = int(_KEPT_SHARE * scan.cache_bytes)
        room = Room(kept_bytes, 0)
        self.memory_left = scan.engine.budget(scan.values) - kept_bytes
        task = partial(_sort_run, grouping, list(columns), room, refuse_missing)
        scan.count_read()
        census, self._runs = self._engine.hold(
            task, scan.runs(), partial(_merged, grouping), "Grouping"
        )
        scan.finish()
        self._census: _Census = census
        self.ungrouped = census.rows.pop(NO_GROUP, 0)
        count, rows = len(census.rows), census.rows.total()
        if count > max(_FEW_GROUPS, rows / 2):
            raise _too_many(grouping, f"{count:,} groups in {rows:,} rows")
        row_bytes = 8 * (len(columns) + 2) * _BUNDLE_COPIES
        self._most_rows = min(scan.working_bytes // row_bytes, MOST_BUNDLE_ROWS)

    @property
    def groups(self) -> list[Group]:
        """The groups that have rows."""
        return [self._census.groups[code] for code in self._census.rows]

    def large_groups(self) -> Iterator[tuple[Group, ColumnSupplier]]:
        """The groups that are too large for one task, each with its rows as an input."""
        census = self._census
        for code, rows in census.rows.items():
            if rows > self._most_rows:
                own = HashRange(code, code)
                chunks = [_SlicedChunk((run,), own, census.files) for run in self._runs]
                yield census.groups[code], _GroupRows(self._whole, chunks, rows)

    def map_small_groups(
        self, function: Callable[[Group, ColumnSupplier], T], label: str
    ) -> dict[Group, T]:
        """`function` of the rows of each other group, called in tasks where they lie."""
        inputs = [
            TaskInput(self._engine.picks(self._runs, bundle).value, rows)
            for bundle, rows in self._bundles()
        ]
        if not inputs:
            return {}
        task = partial(_map_bundle, function, self._whole, self._census)
        return dict(self._engine.reduce(task, inputs, _joined, label))

    def _bundles(self) -> Iterator[tuple[HashRange, int]]:
        """Ranges of small groups, with their rows: several ranges for each thread."""
        rows = self._census.rows
        small = sum(count for count in rows.values() if count <= self._most_rows)
        share = small / (CHUNKS_PER_THREAD * self._engine.threads)
        first = last = total = 0
        for code, count in sorted(rows.items()):
            if total and (total >= share or total + count > self._most_rows):
                yield HashRange(first, last), total
                total = 0
            if count <= self._most_rows:
                first, last, total = first if total else code, code, total + count
        if total:
            yield HashRange(first, last), total


def _without_rows(source: Source, columns: Sequence[str]) -> KeptSource:
    """What a source says of some columns, as a source that no fit has to decode."""
    own = {each.name: getattr(source, each.name) for each in fields(Source)}
    for name in ("kinds", "zones", "types"):
        own[name] = {c: own[name][c] for c in columns if c in own[name]}
    schema = pa.schema([source.schema.field(name) for name in columns])
    own.update(chunks=(), paths=(), identity=None, costly=False, schema=schema)
    return KeptSource(**own)


def _map_bundle(
    function: Callable[[Group, ColumnSupplier], T],
    whole: Source,
    census: _Census,
    picks: Iterable[list[_SortedBatch]],
) -> list[tuple[Group, T]]:
    """The task of a bundle: each group, with `function` of its rows."""
    parts = list(chain(*picks))
    codes, ranks = np.unique(
        np.concatenate([part.hashes for part in parts]), return_inverse=True
    )
    counts = np.concatenate([part.counts for part in parts])
    order = np.argsort(np.repeat(ranks.astype(np.uint16), counts), kind="stable")
    ends = np.cumsum(np.bincount(ranks, counts)).astype(int)
    table = pa.concat_batches([part.table for part in parts])
    ids = np.concatenate([part.ids for part in parts])
    del parts
    results = []
    for code, rows in zip(codes.tolist(), np.split(order, ends[:-1])):
        batch = NumberedBatch.of(table.take(wrap(rows)), ids[rows], census.files)
        own = _GroupRows(whole, [_GatheredChunk(batch, len(rows))], len(rows))
        results.append((census.groups[code], function(census.groups[code], own)))
    return results


def _joined(results: list[list[T]]) -> list[T]:
    return list(chain(*results))
