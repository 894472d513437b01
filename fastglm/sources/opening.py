"""The entry to the sources: tell what an input is, and hand it to its reader."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from fastglm.errors import ArgumentError
from fastglm.expressions import Call, Column, Expr, Kind
from fastglm.sources import partitions
from fastglm.sources.chunks import Source
from fastglm.sources.commit_logs import TableRoot
from fastglm.sources.datasets import ColumnSupplier, Dataset, RowFilter, dataset
from fastglm.sources.footers import FooterReader
from fastglm.sources.formats import are_csv, is_library_object
from fastglm.sources.layout import Request
from fastglm.sources.listing import list_files
from fastglm.sources.names import is_nameless_index, merged_names, saved_index
from fastglm.sources.parquet import open_parquet, open_snapshot, read_footers
from fastglm.sources.storage import File

if TYPE_CHECKING:
    from fastglm.sources.delta import DeltaTable
    from fastglm.sources.iceberg import IcebergTable


def open_source(
    data: Any,
    columns: Sequence[str],
    *,
    threads: int,
    kinds: Mapping[str, Kind] | None = None,
    zones: Mapping[str, str] | None = None,
    labels: Collection[str] = (),
    verbatim: Collection[str] = (),
) -> Source:
    """Open an input for `columns`, in chunks for `threads` readers.

    `kinds` are the columns' kinds in a fit, which untyped columns then take, and
    `zones` their time zones, to which zoned columns are converted. `labels` serve only
    as levels or keys. `verbatim` columns come unchanged, in `Batch.kept`.
    """
    described = dataset(data)
    request = Request(
        described.name,
        tuple(columns),
        tuple(verbatim),
        frozenset(labels),
        kinds or {},
        zones or {},
        _respelled_selection(described, [*columns, *verbatim]),
        max(threads, 1),
        described.csv,
    )
    found = _find(described)
    if found is None:
        if isinstance(described.data, ColumnSupplier):
            return described.data.open(request)
        from fastglm.sources.tables import open_table

        return open_table(described.data, request)
    if not isinstance(found, list):
        request.require(found.schema.names)
        return open_snapshot(found.snapshot(request), request)
    keys = partitions.hive_columns(found, request)
    if are_csv(found):
        from fastglm.sources.csv import open_csv

        return replace(open_csv(found, request, keys), costly=True)
    return open_parquet(found, request, keys)


def _respelled_selection(described: Dataset, asked: Sequence[str]) -> RowFilter:
    """The selection, with one spelling for a column that is named in several cases."""
    selection = described.selection
    first: dict[str, str] = {}
    for name in [*asked, *selection.compared, *selection.keys]:
        first.setdefault(name.lower(), name)
    if set(first.values()).issuperset([*selection.compared, *selection.keys]):
        return selection
    counts = Counter(name.lower() for name in column_names(described))

    def spelling(name: str) -> str:
        return first[name.lower()] if counts[name.lower()] == 1 else name

    def respelled(expr: Expr) -> Expr:
        if isinstance(expr, Call):
            return Call(expr.name, tuple(map(respelled, expr.args)))
        return Column(spelling(expr.name)) if isinstance(expr, Column) else expr

    splits = (s._replace(by=tuple(map(spelling, s.by))) for s in selection.splits)
    return RowFilter(tuple(map(respelled, selection.filters)), tuple(splits))


def column_names(data: Any, index: bool = True) -> tuple[str, ...]:
    """The names of an input's columns, in the order in which they first appear.

    A data frame's saved index is among them only with `index`, and if it has a name.
    """
    described = dataset(data)
    found = _find(described)
    if found is None:
        if isinstance(described.data, ColumnSupplier):
            return described.data.names(index)
        from fastglm.sources.tables import table_names

        names = table_names(described.data)
        is_arrow = type(described.data).__module__.startswith("pyarrow")
        indices = saved_index(described.data.schema) if is_arrow else []
    elif not isinstance(found, list):
        names, indices = found.schema.names, []
    else:
        names, indices = _stored_names(found, described)
    left_out = [] if index else indices
    return tuple(n for n in names if n not in left_out and not is_nameless_index(n))


def _stored_names(
    files: Sequence[File], described: Dataset
) -> tuple[list[str], list[str]]:
    """The files' columns and keys, and those of them that are a saved index."""
    indices: list[str] = []
    if are_csv(files):
        from fastglm.sources.csv_file import read_header

        headers = (read_header(file, described.csv) for file in files)
        stored = [[name for name in header.names if name] for header in headers]
    else:
        footers = read_footers(files, FooterReader((), ()))
        shapes = dict.fromkeys(footer.shape for footer in footers)
        stored = [list(shape.all_names) for shape in shapes]
        indices = [name for shape in shapes for name in shape.index_names]
    folders = [os.path.abspath(location) for location in described.locations or ()]
    return merged_names([*stored, partitions.key_names(files, folders)]), indices


def _find(described: Dataset) -> "list[File] | DeltaTable | IcebergTable | None":
    """An input's files, or the table whose log lists them; None for any other table."""
    options, version = described.storage_options, described.version
    if is_library_object(described.data, "deltalake", "DeltaTable"):
        version = described.data.version() if version is None else version
        described = replace(described, data=unquote(described.data.table_uri))
    if is_library_object(described.data, "pyiceberg.table", "Table"):
        from fastglm.sources.iceberg import IcebergTable

        _refuse_unused_options(described, has_versions=True)
        return IcebergTable.of(described.data, options, version)
    if described.locations is None:
        _refuse_unused_options(described)
        return None
    found = list_files(described.locations, options)
    if not isinstance(found, TableRoot):
        _refuse_unused_options(described, is_csv=are_csv(found))
        return found
    _refuse_unused_options(described, has_versions=True)
    if found.format == "Delta":
        from fastglm.sources.delta import DeltaTable

        return DeltaTable(found, version)
    from fastglm.sources.iceberg import IcebergTable

    return IcebergTable.at(found, version)


def _refuse_unused_options(
    described: Dataset, *, has_versions: bool = False, is_csv: bool = False
) -> None:
    if described.version is not None and not has_versions:
        raise ArgumentError(
            f"version= is for Delta and Iceberg tables, but {described.name} is neither."
        )
    if described.csv and not is_csv:
        raise ArgumentError(f"csv= is for CSV files, which {described.name} is not.")
