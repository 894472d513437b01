"""Decoding a run of Parquet row groups, from a disk or from an object store."""

import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastglm.sources import remote
from fastglm.sources.chunks import Batch, SelfContained, Span
from fastglm.sources.deletions import Deletions
from fastglm.sources.footers import (
    READ_ERRORS,
    TAIL_BYTES,
    Shape,
    fetch_tail,
    in_part,
    open_reader,
)
from fastglm.sources.layout import BatchSchema, Piece
from fastglm.sources.logical_types import as_stored, lacks_type
from fastglm.sources.storage import File

# Without a buffer, Arrow loads each column of a row group whole.
BUFFER_BYTES = 64 * 2**10
SMALL_FILE_BYTES = 2 * 2**20
PREFETCH_BYTES = 256 * 2**20
LEAST_BLOCK_BYTES = 256 * 2**10
_DELTA_ENCODINGS = frozenset({"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"})


class FilePart(NamedTuple):
    """Consecutive row groups of a file, and the keys that its folders give its rows."""

    file: File
    number: int
    shape: Shape
    groups: range
    start: int
    rows: int
    keys: tuple[tuple[str, pa.Scalar], ...]
    checksum: int
    deletions: Deletions | None = None


class _Fetch(NamedTuple):
    """Some of a remote part, and the byte ranges to fetch before decoding it."""

    part: FilePart
    handle: pa.NativeFile
    metadata: pq.FileMetaData
    tail: tuple[int, bytes]
    ranges: list[tuple[int, int]]
    is_last: bool


@dataclass(frozen=True)
class ParquetChunk(SelfContained):
    """Parts of Parquet files. See `Chunk`."""

    parts: tuple[FilePart, ...] = field(repr=False)
    layout: BatchSchema = field(repr=False)
    rows: int

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        is_remote = any(part.file.store.is_remote for part in self.parts)
        read = self._remote if is_remote else self._local
        limit = self.layout.batch_rows(memory)
        return self.layout.batches(read(memory, parallel), limit)

    def _local(self, memory: int, parallel: bool) -> Iterator[Piece]:
        limit = self.layout.batch_rows(memory)
        for part in self.parts:
            file = part.file
            file.check()
            try:
                with file.open() as handle:
                    reader = _local_reader(handle, part, memory, limit)
                    yield from self._decode(reader, part, memory, parallel)
            except READ_ERRORS as error:
                raise file.failure(error, "Parquet") from None
            file.check()

    def _remote(self, memory: int, parallel: bool) -> Iterator[Piece]:
        """Fetch footers ahead of ranges, and ranges ahead of the decoding."""
        budget = min(memory // 2, PREFETCH_BYTES)
        with remote.connections() as pool:

            def request(fetch: _Fetch) -> tuple[_Fetch, list[Future[bytes]]]:
                read = fetch.handle.read_at
                return fetch, [pool.submit(read, b - a, a) for a, b in fetch.ranges]

            def cost(fetch: _Fetch) -> int:
                ranges = sum(end - start for start, end in fetch.ranges)
                return max(ranges + TAIL_BYTES, budget // (4 * remote.CONNECTIONS))

            footers = min(max(budget // (8 * TAIL_BYTES), 2), 2 * remote.CONNECTIONS)
            plans = remote.ahead(
                self.parts,
                lambda _: 1,
                lambda p: pool.submit(_plan, p, budget),
                footers,
            )
            fetches = (fetch for plan in plans for fetch in plan.result())
            checks = []
            for fetch, futures in remote.ahead(fetches, cost, request, budget):
                file = fetch.part.file
                try:
                    reader = _reader(fetch, [f.result() for f in futures], budget, pool)
                    yield from self._decode(reader, fetch.part, memory, parallel)
                except READ_ERRORS as error:
                    raise file.failure(error, "Parquet") from None
                del reader, futures
                if fetch.is_last:
                    checks.append(pool.submit(file.check))
            for check in checks:
                check.result()

    def _decode(
        self,
        reader: pq.ParquetReader,
        part: FilePart,
        memory: int,
        parallel: bool,
    ) -> Iterator[Piece]:
        shape, start = part.shape, part.start
        limit = part.rows
        if part.rows > 1_000:
            limit = self.layout.batch_rows(memory, _ragged_width(reader.metadata, part))
        size = -(-part.rows // -(-part.rows // limit))  # equal batches, no stub
        if shape.leaves:
            tables = reader.iter_batches(
                size, part.groups, column_indices=shape.leaves, use_threads=parallel
            )
            counted = ((table, table.num_rows) for table in tables)
        else:
            counted = (
                (None, min(size, part.rows - i)) for i in range(0, part.rows, size)
            )
        retyped = {n: t for n, t in zip(shape.names, shape.types) if lacks_type(t)}
        for table, rows in counted:
            span = Span(part.file.name, part.number, start, rows)
            live = part.deletions.live(start, rows) if part.deletions else None
            start += rows
            if table is not None and shape.stored_names != shape.names:
                table = table.rename_columns(shape.names)
            for name, stored in retyped.items():
                at = table.schema.get_field_index(name)
                table = table.set_column(at, name, as_stored(table.column(at), stored))
            if table is not None and table.schema.equals(self.layout.schema):
                yield Piece(table, span, live)
                continue
            arrays: dict[str, Any] = {}
            if table is not None:
                arrays.update(zip(table.schema.names, table.columns, strict=True))
            for name, value in part.keys:
                arrays[name] = repeated(value, rows)
            yield self.layout.piece(arrays, span)._replace(live=live)
        if start != part.start + part.rows:
            raise OSError("its rows are not as many as its footer says")


def repeated(value: pa.Scalar, rows: int) -> pa.Array:
    """A key for each row; text as a dictionary, so that it is not hashed per row."""
    if value.type != pa.string() or not value.is_valid:
        return pa.repeat(value, rows)
    codes = pa.Array.from_buffers(
        pa.int32(), rows, [None, pa.py_buffer(bytes(4 * rows))]
    )
    return pa.DictionaryArray.from_arrays(codes, pa.repeat(value, 1), safe=False)


def _local_reader(
    handle: pa.NativeFile, part: FilePart, memory: int, limit: int
) -> pq.ParquetReader:
    """A reader that streams a large part, and takes in a small file with one read."""
    shape, size = part.shape, part.file.size
    if size > memory // 8 or part.rows > limit:
        if memory < min(len(shape.leaves), 64) * 2**20:
            # The pool would keep the last reader's pages beside this one's.
            pa.default_memory_pool().release_unused()
        metadata = open_reader(handle).metadata
        coded = _coded_leaves(metadata, part)
        return open_reader(
            handle, metadata=metadata, read_dictionary=coded, buffer_size=BUFFER_BYTES
        )
    if size <= SMALL_FILE_BYTES and 2 * len(shape.names) >= len(shape.all_names):
        handle = pa.BufferReader(handle.read_buffer(size))
    reader = open_reader(handle, read_dictionary=shape.text_leaves)
    coded = _dictionary_leaves(reader.metadata, part)
    if coded == shape.text_leaves:
        return reader
    return open_reader(handle, metadata=reader.metadata, read_dictionary=coded)


def _dictionary_leaves(metadata: pq.FileMetaData, part: FilePart) -> tuple[int, ...]:
    """The text columns that Arrow can decode as dictionaries: not the delta-encoded."""
    return tuple(
        leaf
        for leaf in part.shape.text_leaves
        if all(
            _DELTA_ENCODINGS.isdisjoint(metadata.row_group(at).column(leaf).encodings)
            for at in part.groups
        )
    )


def _coded_leaves(metadata: pq.FileMetaData, part: FilePart) -> tuple[int, ...]:
    """The text columns that are stored as codes, of about 2 bytes a row at most.

    Asked for a dictionary of the others, Arrow would gather every value of the row
    group and copy them all for each batch. They are encoded batch by batch instead.
    """
    groups = [metadata.row_group(index) for index in part.groups]
    bounds = [(g, 2.5 * g.num_rows + 2**20) for g in groups if g.num_rows > 16_384]
    return tuple(
        leaf
        for leaf in _dictionary_leaves(metadata, part)
        if all(g.column(leaf).total_uncompressed_size < most for g, most in bounds)
    )


def _ragged_width(metadata: pq.FileMetaData, part: FilePart) -> float:
    """The stored bytes in a row of the columns whose width the type does not tell."""
    if not part.shape.ragged_leaves or part.rows <= 16_384:
        return 0
    group = metadata.row_group(part.groups[0])
    sizes = (group.column(i).total_uncompressed_size for i in part.shape.ragged_leaves)
    return sum(sizes) / max(group.num_rows, 1)


def _plan(part: FilePart, budget: int) -> list[_Fetch]:
    """A remote part as runs of row groups, of which a few fit the budget at once."""
    file = part.file
    try:
        handle, tail = fetch_tail(file)
        if zlib.crc32(tail[1]) != part.checksum:
            raise file.changed()
        metadata = open_reader(in_part(handle, file.size, [tail])).metadata
    except READ_ERRORS as error:
        raise file.failure(error, "Parquet") from None
    fetches = []
    first, start, rows = part.groups[0], part.start, 0
    wanted: list[tuple[int, int]] = []
    for index in part.groups:
        group = metadata.row_group(index)
        rows += group.num_rows
        wanted = remote.coalesced(
            [*wanted, *_ranges(group, part.shape.leaves, tail[0])]
        )
        size = sum(b - a for a, b in wanted)
        is_last = index == part.groups[-1]
        if is_last or size >= min(budget // 8, remote.REQUEST_BYTES):
            some = part._replace(groups=range(first, index + 1), start=start, rows=rows)
            ranges = wanted if size <= max(budget, remote.REQUEST_BYTES) else []
            fetches.append(_Fetch(some, handle, metadata, tail, ranges, is_last))
            first, start, rows, wanted = index + 1, start + rows, 0, []
    return fetches


def _ranges(
    group: pq.RowGroupMetaData, leaves: Sequence[int], tail: int
) -> Iterator[tuple[int, int]]:
    for column in map(group.column, leaves):
        start = column.data_page_offset
        if column.has_dictionary_page and 0 < column.dictionary_page_offset < start:
            start = column.dictionary_page_offset
        if start < tail:
            yield start, min(start + column.total_compressed_size, tail)


def _reader(
    fetch: _Fetch, contents: list[bytes], budget: int, pool: ThreadPoolExecutor
) -> pq.ParquetReader:
    """A reader on the fetched ranges. A row group too large to fetch is streamed."""
    part, size = fetch.part, fetch.part.file.size
    if contents:
        held = zip((start for start, _ in fetch.ranges), contents, strict=True)
        source = in_part(fetch.handle, size, [*held, fetch.tail])
    else:
        groups = map(fetch.metadata.row_group, part.groups)
        lanes = [
            r for g in groups for r in _ranges(g, part.shape.leaves, fetch.tail[0])
        ]
        share = budget // (2 * max(len(part.shape.leaves), 1))
        block = min(max(share, LEAST_BLOCK_BYTES), remote.REQUEST_BYTES)
        streamed = remote.Streamed(fetch.handle, size, fetch.tail, lanes, block, pool)
        source = pa.PythonFile(streamed, "r")
    return open_reader(
        source,
        metadata=fetch.metadata,
        read_dictionary=_coded_leaves(fetch.metadata, part),
        buffer_size=0 if contents else BUFFER_BYTES,
    )
