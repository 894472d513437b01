"""Raw columns in their narrowest exact form, and the batches that are made of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.design.narrow import NarrowColumn, narrow, narrowest
from fastglm.engine.scan import KeptChunk, Run
from fastglm.engine.store.segments import Segment, Segments
from fastglm.expressions.arrays import values
from fastglm.kernels.narrow import extremes
from fastglm.sources import Batch
from fastglm.sources.chunks import Span
from fastglm.sources.layout import BatchSchema


class ColumnKey(NamedTuple):
    """A column as it is computed on or, if `verbatim`, as `predict_to` copies it."""

    name: str
    verbatim: bool = False


@dataclass(frozen=True)
class RowOrigins:
    """Where some rows stand in their files, as a `Batch` says it."""

    spans: tuple[Span, ...]
    positions: np.ndarray | None

    def __sizeof__(self) -> int:
        return 0 if self.positions is None else self.positions.nbytes

    def between(self, start: int, stop: int) -> "RowOrigins":
        """The origins of the rows `start:stop`."""
        positions = None
        if self.positions is not None:
            positions = self.positions[start:stop].astype(np.intp)
            start, stop = int(positions[0]), int(positions[-1]) + 1
            positions -= start
        spans, done = [], 0
        for span in self.spans:
            low, high = max(start - done, 0), min(stop - done, span.rows)
            if low < high:
                spans.append(span._replace(start=span.start + low, rows=high - low))
            done += span.rows
        return RowOrigins(tuple(spans), positions)


@dataclass(frozen=True)
class RawColumns:
    """Some columns of `rows` rows."""

    columns: Mapping[ColumnKey, NarrowColumn | pa.Array]
    rows: int

    def __len__(self) -> int:
        return self.rows

    def __sizeof__(self) -> int:
        return sum(map(_size, self.columns.values()))

    def array(self, key: ColumnKey, start: int, stop: int) -> pa.Array:
        """The values of the rows `start:stop`, perhaps as narrower integers."""
        column = self.columns[key]
        if isinstance(column, NarrowColumn):
            return column._replace(codes=column.codes[start:stop]).array()
        return column[start:stop]


def _size(column: NarrowColumn | pa.Array) -> int:
    if isinstance(column, NarrowColumn):
        return column.codes.nbytes + column.values.get_total_buffer_size()
    return column.get_total_buffer_size()


def _narrowest_form(array: pa.Array, is_shared: bool) -> NarrowColumn | pa.Array:
    """`is_shared` says that the array's owner may write to it."""
    is_flags = pa.types.is_boolean(array.type)  # a bit each already
    if not is_flags and (column := narrow(array)):
        kind = narrowest(len(column.values))
        column = column._replace(codes=column.codes.astype(kind))
        if pa.types.is_dictionary(array.type) or _size(column) < array.nbytes:
            return column
    if array.type == pa.int64():
        low, high = extremes(values(array))
        if low >= -(2**31) and high < 2**31:
            array, is_shared = array.cast(pa.int32()), False
    is_slice = array.get_total_buffer_size() > 1.25 * array.nbytes
    return pa.concat_arrays([array]) if is_shared or is_slice else array


@dataclass(frozen=True)
class RawReader:
    """Reads runs into segments of the columns `keys`."""

    keys: tuple[ColumnKey, ...]
    is_shared: bool

    def __call__(self, run: Run) -> Iterator[tuple[Segment, int]]:
        """Each segment, and the number of its rows."""
        return map(self._segment, run.batches())

    def _segment(self, batch: Batch) -> tuple[Segment, int]:
        columns = {
            key: _narrowest_form(
                (batch.kept if key.verbatim else batch.table).column(key.name),
                self.is_shared,
            )
            for key in self.keys
        }
        positions, rows = batch.positions, batch.table.num_rows
        if positions is not None:
            positions = positions.astype(narrowest(int(positions[-1]) + 1))
        origins = RowOrigins(batch.spans, positions)
        return Segment(origins, RawColumns(columns, rows)), rows


class _Cursor:
    """Steps through the segments that one read made of a run."""

    def __init__(self, kept: Segments, reader: RawReader) -> None:
        self._segments = iter(kept)
        if kept.run is not None:  # there was no room, so it is decoded again
            self._segments = (segment for segment, _ in reader(kept.run))
        self.segment: Segment = Segment(None, ())
        self.start = 0

    def rows_left(self) -> int:
        """The rows left in the current segment, after moving on from a finished one."""
        if self.start == len(self.segment.body):
            self.segment, self.start = next(self._segments, Segment(None, ())), 0
        return len(self.segment.body) - self.start


@dataclass(frozen=True)
class CachedChunk(KeptChunk):
    """One run of a cache. See `Chunk`.

    `kept` has the run's segments from each of the `readers`, which may cut the rows at
    different places. `computed` and `copied` give the key behind each column of `schema`.
    """

    readers: tuple[RawReader, ...] = field(repr=False)
    computed: Mapping[str, ColumnKey] = field(repr=False)
    copied: Mapping[str, ColumnKey] = field(repr=False)
    schema: BatchSchema = field(repr=False)
    rows: int

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        limit = self.schema.batch_rows(memory)
        cursors = list(map(_Cursor, self.kept, self.readers))
        while rows := min(cursor.rows_left() for cursor in cursors):
            rows = -(-rows // -(-rows // limit))  # equal batches, no stub
            yield from self._batch(cursors, rows)
            for cursor in cursors:
                cursor.start += rows

    def _batch(self, cursors: Sequence[_Cursor], rows: int) -> Iterator[Batch]:
        """The next `rows` rows, if the selection leaves any."""
        wanted = {*self.computed.values(), *self.copied.values()}
        found = {
            key: cursor.segment.body.array(key, cursor.start, cursor.start + rows)
            for cursor in cursors
            for key in wanted.intersection(cursor.segment.body.columns)
        }
        arrays, copies = (
            {name: found[key] for name, key in keys.items()}
            for keys in (self.computed, self.copied)
        )
        first = cursors[0]
        origins = first.segment.head.between(first.start, first.start + rows)
        piece = self.schema.piece(arrays, origins.spans[0]._replace(rows=rows), copies)
        for batch in self.schema.batches([piece], rows):
            positions = batch.positions
            if origins.positions is not None:
                positions = origins.positions[... if positions is None else positions]
            yield replace(batch, spans=origins.spans, positions=positions)
