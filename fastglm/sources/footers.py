"""What a Parquet file's footer says of the needed columns, in a few small values."""

import base64
import zlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastglm.sources.column_types import is_text, plain
from fastglm.sources.layout import refuse_repeated_names
from fastglm.sources.remote import Fetched
from fastglm.sources.storage import File

TAIL_BYTES = 64 * 2**10
READ_ERRORS = (OSError, pa.ArrowException, UnicodeDecodeError)


class Shape(NamedTuple):
    """Where and how a file stores the needed columns. Alike files share one."""

    names: tuple[str, ...]
    types: tuple[pa.DataType, ...]
    leaves: tuple[int, ...]
    text_leaves: tuple[int, ...]
    ragged_leaves: tuple[int, ...]
    all_names: tuple[str, ...]


class ColumnStatistics(NamedTuple):
    """A column in a row group. The extremes are raw, and None if unknown."""

    low: Any
    high: Any
    nulls: int | None


class Footer(NamedTuple):
    """A file's shape, its row groups' lengths, and some columns' statistics."""

    shape: Shape
    groups: tuple[int, ...]
    statistics: dict[str, list[ColumnStatistics]]
    checksum: int


def open_reader(source: pa.NativeFile, **options: Any) -> pq.ParquetReader:
    """Arrow's reader, without `ParquetFile`'s set-up, or a cache that only grows."""
    reader = pq.ParquetReader()
    # In nanoseconds, Spark's timestamps would wrap silently after the year 2262.
    reader.open(
        source,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",
        arrow_extensions_enabled=True,
        **options,
    )
    return reader


def fetch_tail(file: File) -> tuple[pa.NativeFile, tuple[int, bytes]]:
    """A remote file, and its last bytes, which mostly hold the whole footer."""
    handle = file.open()
    start = max(file.size - TAIL_BYTES, 0)
    return handle, (start, handle.read_at(file.size - start, start))


def in_part(
    handle: pa.NativeFile, size: int, held: Sequence[tuple[int, bytes]]
) -> pa.NativeFile:
    """A remote file that serves the `held` ranges from memory."""
    return pa.PythonFile(Fetched(handle, size, held), "r")


class FooterReader:
    """Reads footers, working out a shape only when the schema differs from the last."""

    def __init__(self, needed: Sequence[str], computed: Collection[str]) -> None:
        self._needed, self._computed = needed, computed
        self._shapes: dict[Shape, Shape] = {}
        self._last: tuple[pq.ParquetSchema, bytes | None, Shape] | None = None
        self._last_new: tuple[pa.Schema, pa.Schema, Shape] | None = None

    def read(self, file: File, watched: Collection[str] = ()) -> Footer:
        """A file's footer, with the statistics of the `watched` columns."""
        try:
            if not file.store.is_remote:
                with file.open() as handle:
                    return self._footer(open_reader(handle), file, watched, 0)
            handle, tail = fetch_tail(file)
            reader = open_reader(in_part(handle, file.size, [tail]))
            return self._footer(reader, file, watched, zlib.crc32(tail[1]))
        except READ_ERRORS as error:
            raise file.failure(error, "Parquet") from None

    def _footer(
        self, reader: pq.ParquetReader, file: File, watched: Collection[str], crc: int
    ) -> Footer:
        metadata, last = reader.metadata, self._last
        declared = (metadata.metadata or {}).get(b"ARROW:schema")
        # Parquet's comparison skips the names of nested columns, which Arrow's has.
        if (
            declared
            and last
            and last[1] == declared
            and last[0].equals(metadata.schema)
        ):
            shape = last[2]
        else:
            shape = self._shape(reader, declared, file.name)
            self._last = metadata.schema, declared, shape
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        statistics = {}
        for name in watched:
            if name in shape.names and [name] in reader.column_paths:
                leaf = reader.column_paths.index([name])
                kind = plain(shape.types[shape.names.index(name)])
                statistics[name] = [_statistics(g.column(leaf), kind) for g in groups]
        return Footer(shape, tuple(g.num_rows for g in groups), statistics, crc)

    def _shape(
        self, reader: pq.ParquetReader, encoded: bytes | None, file: str
    ) -> Shape:
        """`encoded` is the schema of the table that an Arrow writer was given."""
        schema = declared = reader.schema_arrow
        if encoded:
            declared = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
        # pandas notes each file's index there, so the bytes differ where no type does.
        last = self._last_new
        if last and last[0].equals(schema) and last[1].equals(declared):
            return last[2]
        shape = self._new_shape(reader, schema, declared, file)
        shape = self._shapes.setdefault(shape, shape)
        self._last_new = schema, declared, shape
        return shape

    def _new_shape(
        self,
        reader: pq.ParquetReader,
        schema: pa.Schema,
        declared: pa.Schema,
        file: str,
    ) -> Shape:
        refuse_repeated_names(schema.names, self._needed, file)
        stored = dict(zip(schema.names, schema.types, strict=True))
        for name, kind in zip(declared.names, declared.types, strict=True):
            # Arrow restores only dictionaries of text, but categories are factors.
            if pa.types.is_dictionary(kind) and name in stored:
                stored[name] = pa.dictionary(pa.int32(), plain(stored[name]))
        under: dict[str, list[int]] = {}
        for leaf, path in enumerate(reader.column_paths):
            under.setdefault(path[0], []).append(leaf)
        names = tuple(name for name in self._needed if name in stored)
        types = tuple(stored[name] for name in names)
        ragged = [n for n in names if not pa.types.is_primitive(stored[n])]
        texts = [n for n in ragged if n in self._computed and is_text(stored[n])]
        leaves = [
            tuple(leaf for name in chosen for leaf in under.get(name, ()))
            for chosen in (names, texts, ragged)
        ]
        return Shape(names, types, leaves[0], leaves[1], leaves[2], _visible(schema))


def _visible(schema: pa.Schema) -> tuple[str, ...]:
    """The names, without those under which pandas and Dask save a nameless index."""
    hidden = ("__index_level_", "__null_dask_index__")
    return tuple(name for name in schema.names if not name.startswith(hidden))


def _statistics(column: pq.ColumnChunkMetaData, kind: pa.DataType) -> ColumnStatistics:
    stats = column.statistics
    if stats is None:
        return ColumnStatistics(None, None, None)
    nulls = stats.null_count if stats.has_null_count else None
    if not stats.has_min_max or stats.physical_type == "INT96" or kind == pa.float16():
        return ColumnStatistics(None, None, nulls)
    try:
        if pa.types.is_temporal(kind):
            return ColumnStatistics(stats.min_raw, stats.max_raw, nulls)
        low, high = stats.min, stats.max
    except (ValueError, OverflowError):  # text that was cut inside a character
        return ColumnStatistics(None, None, nulls)
    if low != low or high != high:
        return ColumnStatistics(None, None, nulls)
    return ColumnStatistics(low, high, nulls)
