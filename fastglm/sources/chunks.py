"""The types that the rest of fastglm sees of any input."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fastglm.expressions import ColumnType, Kind

LONE_CHUNK_ROWS = 50_000
CHUNKS_PER_THREAD = 4
USUAL_CHUNK_ROWS = 1_000_000
MOST_CHUNKS = 4_096
# A row's id is its file's number, followed by this many bits of its position.
_POSITION_BITS = 40


class Span(NamedTuple):
    """Consecutive rows of one file or partition."""

    name: str
    number: int
    start: int
    rows: int


@dataclass(frozen=True)
class Batch:
    """Some selected rows, and where they came from.

    `table` has the columns to compute on and `kept` those to copy. `positions` picks
    their rows from those of `spans`, if a filter left any out.
    """

    table: pa.RecordBatch
    kept: pa.RecordBatch
    spans: tuple[Span, ...]
    positions: npt.NDArray[np.intp] | None = None

    def ids(self) -> npt.NDArray[np.int64]:
        """For each row, (its file's number << 40) + its position in that file."""
        firsts = [((s.number << _POSITION_BITS) + s.start, s.rows) for s in self.spans]
        runs = [np.arange(first, first + n, dtype=np.int64) for first, n in firsts]
        ids = runs[0] if len(runs) == 1 else np.concatenate(runs)
        return ids if self.positions is None else ids[self.positions]

    def locate(self, row: int) -> str:
        """A row's file and its number there, counted from 1, for a message."""
        position = int(row if self.positions is None else self.positions[row])
        starts = [0, *accumulate(span.rows for span in self.spans)]
        index = bisect_right(starts, position) - 1
        span = self.spans[index]
        return f"{span.name}, row {span.start + position - starts[index] + 1}"


@dataclass(frozen=True, kw_only=True)
class NumberedBatch(Batch):
    """Rows gathered from anywhere in a source, each with its id. `files` are by number."""

    row_ids: npt.NDArray[np.int64]
    files: Mapping[int, str]

    @classmethod
    def of(
        cls, table: pa.RecordBatch, ids: npt.NDArray[np.int64], files: Mapping[int, str]
    ) -> Self:
        """The batch of these rows, which copies no column."""
        table = without_unused_labels(table)
        return cls(table, table.select([]), (), row_ids=ids, files=files)

    def ids(self) -> npt.NDArray[np.int64]:
        """The ids that the rows had in their source."""
        return self.row_ids

    def locate(self, row: int) -> str:
        """A row's file and its number there, counted from 1, for a message."""
        number, position = divmod(int(self.row_ids[row]), 2**_POSITION_BITS)
        return f"{self.files[number]}, row {position + 1}"


def without_unused_labels(table: pa.RecordBatch) -> pa.RecordBatch:
    """The rows with no dictionary longer than they are, so that their cost is their own."""
    for at, array in enumerate(table.columns):
        if pa.types.is_dictionary(array.type) and len(array.dictionary) > len(array):
            used = array.indices.dictionary_encode()
            own = pa.DictionaryArray.from_arrays(
                used.indices.cast(array.type.index_type),
                array.dictionary.take(used.dictionary),
                ordered=array.type.ordered,
                safe=False,
            )
            table = table.set_column(at, table.schema.field(at), own)
    return table


class Chunk(Protocol):
    """A picklable run of rows that any process can read, any number of times."""

    @property
    def rows(self) -> int | None:
        """An upper bound on the rows, if one is known."""

    @property
    def needs(self) -> Any:
        """None, or a Dask value to compute and hand to `given` before reading."""

    def given(self, value: Any) -> "Chunk":
        """This chunk, with the computed value of `needs`."""

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        """The rows in order, read within `memory` bytes; `parallel` allows threads."""


class SelfContained:
    """The part of `Chunk` that is the same for all chunks that need nothing."""

    needs: Any = None

    def given(self, value: Any) -> Self:
        return self


@dataclass(frozen=True)
class Source:
    """An input, opened for some of its columns. `zones` are those of its timestamps.

    `schema` is that of `Batch.table`.
    It is `costly` if reading it again takes much longer than reading a local copy.
    """

    chunks: tuple[Chunk, ...] = field(repr=False)
    kinds: dict[str, Kind]
    rows: int | None
    identity: str | None
    paths: tuple[str, ...] = field(repr=False)
    name: str
    kept_schema: pa.Schema = field(repr=False)
    zones: dict[str, str] = field(default_factory=dict)
    types: dict[str, ColumnType] = field(default_factory=dict)
    schema: pa.Schema = field(repr=False, default_factory=lambda: pa.schema([]))
    costly: bool = False


def chunk_count(rows: int, threads: int) -> int:
    """How many chunks give each thread several, none of them tiny."""
    if rows <= LONE_CHUNK_ROWS:
        return 1
    wanted = max(
        CHUNKS_PER_THREAD * threads, min(rows // USUAL_CHUNK_ROWS, MOST_CHUNKS)
    )
    count = min(wanted, 2 * rows // LONE_CHUNK_ROWS)
    return count - count % threads if count > threads else count


def even_runs(sizes: Sequence[int], count: int) -> Iterator[list[int]]:
    """The items' indices, in about `count` consecutive runs of about equal size."""
    if 1 < count < len(sizes) < 2 * count:  # or some runs would be twice the others
        count = len(sizes)
    ends = list(accumulate(sizes))
    total = 2 * ends[-1] + 1
    for _, run in groupby(
        range(len(sizes)), lambda i: (2 * ends[i] - sizes[i]) * count // total
    ):
        yield list(run)
