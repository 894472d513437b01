"""What a Parquet file's footer says of the needed columns, in a few small values."""

import base64
import os
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastglm.errors import DataError
from fastglm.sources.column_types import is_text, plain
from fastglm.sources.layout import refuse_repeated_names
from fastglm.sources.logical_types import parquet_types
from fastglm.sources.names import is_nameless_index, saved_index, spellings
from fastglm.sources.orders import Order, is_ordered, parquet_orders
from fastglm.sources.remote import Fetched
from fastglm.sources.storage import File

TAIL_BYTES = 64 * 2**10
READ_ERRORS = (OSError, pa.ArrowException, UnicodeDecodeError)
# A footer is followed by its length and by Parquet's mark, of four bytes each.
_TRAILER_BYTES = 8

# From a file's schema and name, its name for each of the needed columns that it has.
Naming = Callable[[pa.Schema, str], dict[str, str]]


class Shape(NamedTuple):
    """Where and how a file stores the needed columns. Alike files share one.

    `names` are those asked for, and `stored_names` the file's own for the same columns.
    `all_names` are the file's, of which `index_names` are a data frame's saved index.
    """

    names: tuple[str, ...]
    stored_names: tuple[str, ...]
    types: tuple[pa.DataType, ...]
    leaves: tuple[int, ...]
    text_leaves: tuple[int, ...]
    ragged_leaves: tuple[int, ...]
    all_names: tuple[str, ...]
    index_names: tuple[str, ...]


class ColumnStatistics(NamedTuple):
    """A column in a row group. The extremes are raw, and None if unknown."""

    low: Any
    high: Any
    nulls: int | None


class Footer(NamedTuple):
    """A file's shape, its row groups' lengths, and some columns' statistics.

    `orders` has those of each ordered category.
    """

    shape: Shape
    groups: tuple[int, ...]
    statistics: dict[str, list[ColumnStatistics]]
    checksum: int
    orders: dict[str, list[Order]]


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


class _Schemas(NamedTuple):
    """A file's columns in Parquet's types, in Arrow's, and as its writer noted them."""

    physical: pq.ParquetSchema
    arrow: pa.Schema
    declared: pa.Schema | None


def may_store(file: File, names: Collection[str]) -> bool:
    """False if a local file's footer has none of the names: quicker than parsing it."""
    try:
        with open(file.path, "rb", buffering=0) as handle:
            handle.seek(-_TRAILER_BYTES, os.SEEK_END)
            length = int.from_bytes(handle.read(4), "little")
            handle.seek(-_TRAILER_BYTES - length, os.SEEK_END)
            footer = handle.read(length).lower()
    except OSError:
        return True
    return any(not n.isascii() or n.encode().lower() in footer for n in names)


class FooterReader:
    """Reads footers, working out a shape only when the schema differs from the last."""

    def __init__(
        self,
        needed: Sequence[str],
        computed: Collection[str],
        naming: Naming | None = None,
    ) -> None:
        self._needed, self._computed, self._naming = needed, computed, naming
        self._shapes: dict[Shape, Shape] = {}
        self._last: tuple[pq.ParquetSchema, bytes | None, Shape] | None = None
        self._last_new: tuple[_Schemas, Shape] | None = None
        self._orders: dict[Order, Order] = {}  # so that alike files share one

    def read(self, file: File, watched: Collection[str] = ()) -> Footer:
        """A file's footer, with the statistics of the `watched` columns."""
        try:
            if not file.store.is_remote:
                with file.open() as handle:
                    return self._footer(handle, file, watched, 0)
            handle, tail = fetch_tail(file)
            held = in_part(handle, file.size, [tail])
            return self._footer(held, file, watched, zlib.crc32(tail[1]))
        except READ_ERRORS as error:
            raise file.failure(error, "Parquet") from None

    def _footer(
        self, source: pa.NativeFile, file: File, watched: Collection[str], crc: int
    ) -> Footer:
        reader = open_reader(source)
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
        if shape.leaves and _is_signed(source, file, metadata):
            _refuse_encrypted(reader, shape, file)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        statistics, orders = {}, {}
        for name, stored, kind in zip(shape.names, shape.stored_names, shape.types):
            if is_ordered(kind) and is_text(kind) and name in self._computed:
                found = parquet_orders(reader, reader.column_paths.index([stored]))
                orders[name] = [self._orders.setdefault(o, o) for o in found]
            if name in watched and [stored] in reader.column_paths:
                leaf, kind = reader.column_paths.index([stored]), plain(kind)
                statistics[name] = [_statistics(g.column(leaf), kind) for g in groups]
        return Footer(shape, tuple(g.num_rows for g in groups), statistics, crc, orders)

    def _shape(
        self, reader: pq.ParquetReader, encoded: bytes | None, file: str
    ) -> Shape:
        """`encoded` is the schema of the table that an Arrow writer was given."""
        schema, declared = reader.schema_arrow, None
        if encoded:
            declared = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
        # pandas notes each file's index there, so the bytes differ where no type does.
        last = self._last_new
        by_ids = self._naming is not None  # which are in the fields' metadata
        schemas = _Schemas(reader.metadata.schema, schema, declared)
        if last and last[0] == schemas and last[0].arrow.equals(schema, by_ids):
            return last[1]
        shape = self._new_shape(reader, schema, declared, file)
        shape = self._shapes.setdefault(shape, shape)
        self._last_new = schemas, shape
        return shape

    def _new_shape(
        self,
        reader: pq.ParquetReader,
        schema: pa.Schema,
        declared: pa.Schema | None,
        file: str,
    ) -> Shape:
        if self._naming is None:
            spelled = spellings(self._needed, schema.names, file)
        else:
            spelled = self._naming(schema, file)
        refuse_repeated_names(schema.names, spelled.values(), file)
        stored = parquet_types(reader, declared)
        under: dict[str, list[int]] = {}
        for leaf, path in enumerate(reader.column_paths):
            under.setdefault(path[0], []).append(leaf)
        names = tuple(name for name in self._needed if name in spelled)
        types = {name: stored[spelled[name]] for name in names}
        ragged = [n for n in names if not pa.types.is_primitive(types[n])]
        texts = [n for n in ragged if n in self._computed and is_text(types[n])]

        def leaves(chosen: Sequence[str]) -> tuple[int, ...]:
            return tuple(leaf for n in chosen for leaf in under.get(spelled[n], ()))

        return Shape(
            names,
            tuple(spelled[name] for name in names),
            tuple(types.values()),
            leaves(names),
            leaves(texts),
            leaves(ragged),
            tuple(name for name in schema.names if not is_nameless_index(name)),
            tuple(saved_index(schema)),
        )


def _is_signed(source: pa.NativeFile, file: File, metadata: pq.FileMetaData) -> bool:
    """Whether a signature follows the footer, as it does if columns are encrypted."""
    length = source.read_at(4, file.size - _TRAILER_BYTES)
    return bool(int.from_bytes(length, "little") != metadata.serialized_size)


def _refuse_encrypted(reader: pq.ParquetReader, shape: Shape, file: File) -> None:
    """Try to decode each column: asked for an encrypted one's metadata, Arrow aborts."""
    groups = range(reader.metadata.num_row_groups)
    for leaf in shape.leaves if groups else ():
        try:
            next(reader.iter_batches(1, groups, column_indices=[leaf]), None)
        except OSError as error:
            if "crypt" not in str(error):
                raise
            raise DataError(
                f"Column {reader.column_paths[leaf][0]!r} in {file.name} is encrypted, "
                "and fastglm takes no keys. Read it with its keys, and give that table."
            ) from None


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
