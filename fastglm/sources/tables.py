"""Opening the tables of other libraries, in memory or lazy, without copying them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs

from fastglm.errors import DataError
from fastglm.sources.chunks import (
    CHUNKS_PER_THREAD,
    Batch,
    SelfContained,
    Source,
    Span,
    chunk_count,
    even_runs,
)
from fastglm.sources.column_types import effective, in_doubt
from fastglm.sources.formats import is_library_object
from fastglm.sources.frames import ArrowFrame, Frame, PandasFrame, PolarsFrame
from fastglm.sources.layout import BatchSchema, Piece, Request, refuse_repeated_names
from fastglm.sources.names import spellings
from fastglm.sources.orders import Order, is_ordered
from fastglm.sources.storage import LOCAL, File


def _frame(data: Any) -> Frame:
    if is_library_object(data, "pandas", "DataFrame"):
        return PandasFrame(data)
    if is_library_object(data, "polars", "DataFrame"):
        return PolarsFrame(data)
    if isinstance(data, pa.Table):
        return ArrowFrame(data)
    batches = data if isinstance(data, list | tuple) else [data]
    if all(
        isinstance(b, pa.RecordBatch) and b.schema == batches[0].schema for b in batches
    ):
        return ArrowFrame(pa.Table.from_batches(batches))
    raise DataError(
        f"Cannot read data of type {type(data).__name__}. Give a path, a URL or a list "
        "of them, or one pandas, Polars, Arrow or Dask table."
    )


def table_names(data: Any) -> list[str]:
    """The names of a table's columns."""
    if is_library_object(data, "dask.dataframe", "DataFrame"):
        return [str(name) for name in data.columns]
    if is_library_object(data, "polars", "LazyFrame"):
        return data.collect_schema().names()
    if is_library_object(data, "pyarrow.dataset", "Dataset"):
        return data.schema.names
    return _frame(data).names


def open_table(data: Any, request: Request) -> Source:
    """A source on any table."""
    names = table_names(data)
    request.require(names)
    own = list(spellings(request.needed, names, request.name).values())
    refuse_repeated_names(names, own, request.name)
    places = [names.index(name) for name in own] or [0]
    if is_library_object(data, "dask.dataframe", "DataFrame"):
        return _open_dask(data, request, places)
    if is_library_object(data, "polars", "LazyFrame"):
        return _open_query(data, request, places)
    if is_library_object(data, "pyarrow.dataset", "InMemoryDataset"):
        data = data.to_table(columns=own)
    if is_library_object(data, "pyarrow.dataset", "Dataset"):
        return _open_dataset(data, request, own)
    whole = _frame(data)
    frame, rows = whole.select(request.needed), len(whole)
    layout = _layout(frame, request, is_whole=True)
    count = chunk_count(rows, request.threads)
    chunks = [
        FrameChunk(frame.slice(a, b - a), Span(request.name, 0, a, b - a), layout)
        for a, b in pairwise(rows * i // count for i in range(count + 1))
    ]
    return request.source(layout, chunks, rows)


def _layout(
    frame: Frame,
    request: Request,
    is_whole: bool,
    orders_of: Callable[[str], dict[Order, str]] | None = None,
) -> BatchSchema:
    """The layout of a table, or of a sample of it whose orders `orders_of` finds."""
    stored = {n: dict.fromkeys(frame.types(n), request.name) for n in request.needed}
    seen = dict(stored)
    for name in request.needed:
        if is_whole and in_doubt(stored[name], request.kinds.get(name)):
            seen[name] = dict.fromkeys(map(_needs, frame.scan(name)), request.name)
    orders = {
        name: orders_of(name)
        if orders_of
        else dict.fromkeys(frame.orders(name), request.name)
        for name in request.computed
        if any(map(is_ordered, stored[name]))
    }
    return request.layout(seen, stored, orders)


def _needs(array: pa.Array | pa.ChunkedArray) -> pa.DataType:
    kind = array.type
    empty = pc.all(pc.is_null(array, nan_is_null=True)).as_py()
    is_wide = pa.types.is_decimal(kind) or kind == pa.uint64()
    ends = pc.min_max(array).as_py().values() if is_wide else ()
    return effective(kind, empty, ends)


def _pieces(
    frame: Frame, span: Span, layout: BatchSchema, limit: int
) -> Iterator[Piece]:
    """A frame's rows, converted a batch at a time."""
    names = frame.names
    for start in range(0, span.rows, limit):
        rows = min(limit, span.rows - start)
        if not names:
            yield layout.piece({}, span._replace(start=span.start + start, rows=rows))
            continue
        part, first = frame.slice(start, rows), span.start + start
        columns = pa.Table.from_arrays([part.column(name) for name in names], names)
        for table in columns.to_batches():
            place = span._replace(start=first, rows=table.num_rows)
            yield layout.piece(dict(zip(names, table.columns, strict=True)), place)
            first += table.num_rows


@dataclass(frozen=True)
class FrameChunk(SelfContained):
    """Rows of a table in memory. See `Chunk`."""

    frame: Frame = field(repr=False)
    span: Span
    layout: BatchSchema = field(repr=False)

    @property
    def rows(self) -> int:
        return self.span.rows

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        limit = self.layout.batch_rows(memory)
        pieces = _pieces(self.frame, self.span, self.layout, limit)
        return self.layout.batches(pieces, limit)


@dataclass(frozen=True)
class PartitionChunk:
    """A partition of a Dask table, which the engine must compute. See `Chunk`."""

    needs: Any = field(repr=False)
    span: Span
    layout: BatchSchema = field(repr=False)
    rows: None = None

    def given(self, value: Any) -> FrameChunk:
        frame = PandasFrame(value).select(list(dict.fromkeys(self.layout.schema.names)))
        return FrameChunk(frame, self.span._replace(rows=len(value)), self.layout)

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        return self.given(self.needs.compute()).batches(memory, parallel)


def _open_dask(data: Any, request: Request, places: list[int]) -> Source:
    data = data[[data.columns[at] for at in places]]
    partitions = data.to_delayed()
    sample = PandasFrame(data._meta).select(request.needed)
    unsure = [name for name, array in sample.table.items() if _is_vague(array.dtype)]
    stored = {name: sample.types(name) for name in request.needed}
    orders = {
        name: _dask_orders(name, partitions if name in unsure else [], sample, request)
        for name in request.computed
        if getattr(sample.table[name], "ordered", False)
    }
    for partition in partitions:  # only the values tell these columns' types
        if not unsure:
            break
        frame = PandasFrame(partition.compute()).select(unsure)
        for name in frame.names:
            stored[name] = set()
            if not frame.table[name].isna().all():
                stored[name] = {_widest(kind) for kind in frame.types(name)}
                unsure.remove(name)
    seen = {name: dict.fromkeys(kinds, request.name) for name, kinds in stored.items()}
    layout = request.layout(seen, seen, orders)
    chunks = [
        PartitionChunk(part, Span(f"{request.name}, partition {i}", i, 0, 0), layout)
        for i, part in enumerate(partitions)
    ]
    return request.source(layout, chunks, None)


def _dask_orders(
    name: str, partitions: Sequence[Any], sample: Frame, request: Request
) -> dict[Order, str]:
    """An ordered category's orders: in the `partitions`, if Dask does not know them."""
    frames = (PandasFrame(part.compute()).select(request.needed) for part in partitions)
    return {
        order: f"{request.name}, partition {number}"
        for number, frame in enumerate(frames if partitions else [sample])
        if any(map(is_ordered, frame.types(name)))
        for order in frame.orders(name)
    }


def _is_vague(dtype: Any) -> bool:
    if dtype.name != "category":
        return dtype.name == "object"
    return not len(dtype.categories) or "__UNKNOWN_CATEGORIES__" in dtype.categories


def _widest(kind: pa.DataType) -> pa.DataType:
    """Python's decimals may have more digits in a later partition."""
    return pa.float64() if pa.types.is_decimal(kind) and kind.scale else kind


@dataclass(frozen=True)
class QueryChunk(SelfContained):
    """A lazy Polars query, which its streaming engine runs for each read."""

    query: Any = field(repr=False)
    name: str
    layout: BatchSchema = field(repr=False)
    rows: None = None

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        limit = self.layout.batch_rows(memory)
        return self.layout.batches(self._read(limit), limit)

    def _read(self, limit: int) -> Iterator[Piece]:
        import polars as pl

        try:
            frames = map(PolarsFrame, self.query.collect_batches(chunk_size=limit))
            yield from _streamed(frames, Span(self.name, 0, 0, 0), self.layout, limit)
        except (pl.exceptions.PolarsError, OSError) as error:
            raise LOCAL.failure(self.name, error) from None


def _streamed(
    frames: Iterable[Frame], span: Span, layout: BatchSchema, limit: int
) -> Iterator[Piece]:
    names = list(dict.fromkeys(layout.schema.names))
    for frame in frames:
        span = span._replace(start=span.start + span.rows, rows=len(frame))
        yield from _pieces(frame.select(names), span, layout, limit)


def _open_query(data: Any, request: Request, places: list[int]) -> Source:
    import polars as pl

    # By position, since Polars reads some names as patterns.
    query = data.select(pl.nth(places))
    sample = PolarsFrame(pl.DataFrame(schema=query.collect_schema()))
    layout = _layout(sample.select(request.needed), request, is_whole=False)
    return request.source(layout, [QueryChunk(query, request.name, layout)], None)


@dataclass(frozen=True)
class DatasetChunk(SelfContained):
    """Fragments of an Arrow dataset, each with its number and its file if local."""

    parts: Sequence[tuple[Any, int, File | None]] = field(repr=False)
    schema: pa.Schema = field(repr=False)
    columns: list[str]
    name: str
    layout: BatchSchema = field(repr=False)
    rows: None = None

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        limit = self.layout.batch_rows(memory)
        return self.layout.batches(self._read(limit, parallel), limit)

    def _read(self, limit: int, parallel: bool) -> Iterator[Piece]:
        import pyarrow.dataset as ds

        for part, number, file in self.parts:
            name = getattr(part, "path", self.name)
            options = {
                "columns": self.columns,
                "batch_size": limit,
                "batch_readahead": 1,
                "fragment_readahead": 1,
                "use_threads": parallel,
            }
            if isinstance(part, ds.Fragment):
                options["schema"] = self.schema
            if isinstance(getattr(part, "format", None), ds.ParquetFileFormat):
                options["fragment_scan_options"] = ds.ParquetFragmentScanOptions(
                    use_buffered_stream=True, buffer_size=2**20, pre_buffer=file is None
                )
            if file:
                file.check()
            try:
                frames = map(_frame, part.to_batches(**options))
                yield from _streamed(
                    frames, Span(name, number, 0, 0), self.layout, limit
                )
            except (OSError, pa.ArrowException) as error:
                raise (
                    file.failure(error, "") if file else LOCAL.failure(name, error)
                ) from None
            if file:
                file.check()


def _open_dataset(data: Any, request: Request, columns: list[str]) -> Source:
    fragments = [data]
    if is_library_object(data, "pyarrow.dataset", "FileSystemDataset"):
        try:
            fragments = list(data.get_fragments())
        except ValueError:  # it has a filter, which only its own scan applies
            fragments = [data]
    if not fragments:
        raise request.no_rows()

    def orders_of(name: str) -> dict[Order, str]:
        """Each batch has its own dictionary, so the whole column is read."""
        own = columns[request.needed.index(name)]
        orders = {}
        for batch, part in data.scanner(columns=[own]).scan_batches():
            for order in _frame(batch).orders(own):
                orders[order] = getattr(part, "path", request.name)
        return orders

    sample = ArrowFrame(data.schema.empty_table()).select(request.needed)
    layout = _layout(sample, request, is_whole=False, orders_of=orders_of)
    parts = [(part, i, _local_file(part)) for i, part in enumerate(fragments)]
    chunks = [
        DatasetChunk(
            [parts[i] for i in run], data.schema, columns, request.name, layout
        )
        for run in even_runs([1] * len(parts), CHUNKS_PER_THREAD * request.threads)
    ]
    paths = [file.path for _, _, file in parts if file] or getattr(data, "files", [])
    return request.source(layout, chunks, None, paths)


def _local_file(fragment: Any) -> File | None:
    if not isinstance(getattr(fragment, "filesystem", None), pafs.LocalFileSystem):
        return None
    path = getattr(fragment, "path", None)
    stamp = LOCAL.stamp(path) if path else None
    return (
        File(LOCAL, os.path.abspath(path), path, *stamp, {}) if path and stamp else None
    )
