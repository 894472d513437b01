"""The entry to the sources: tell what an input is, and hand it to its reader."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fastglm.errors import ArgumentError, DataError
from fastglm.expressions import Kind
from fastglm.sources import partitions
from fastglm.sources.chunks import Source
from fastglm.sources.datasets import Dataset, dataset
from fastglm.sources.footers import FooterReader
from fastglm.sources.layout import Request
from fastglm.sources.listing import DeltaRoot, list_files
from fastglm.sources.parquet import open_parquet, read_footers
from fastglm.sources.storage import File

_CSV_NAME = re.compile(r"\.(csv|tsv|tab|psv|txt)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
_OTHER_NAME = re.compile(
    r"\.(xlsx?|zip|xz|jsonl?|feather|arrow|orc|avro)$", re.IGNORECASE
)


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
        described.selection,
        max(threads, 1),
        described.csv,
    )
    if described.locations is None:
        from fastglm.sources.tables import open_table

        _refuse_unused_options(described)
        return open_table(described.data, request)
    files = list_files(described.locations, described.storage_options)
    if isinstance(files, DeltaRoot):
        from fastglm.sources.delta import open_delta

        _refuse_unused_options(described, has_versions=True)
        return open_delta(files, request, described.version)
    _refuse_unused_options(described, is_csv=_are_csv(files))
    keys = partitions.hive_columns(files, request)
    if _are_csv(files):
        from fastglm.sources.csv import open_csv

        return open_csv(files, request, keys)
    return open_parquet(files, request, keys)


def column_names(data: Any) -> tuple[str, ...]:
    """The names of an input's columns, in the order in which they first appear."""
    described = dataset(data)
    locations = described.locations
    if locations is None:
        from fastglm.sources.tables import table_names

        return tuple(table_names(described.data))
    files = list_files(locations, described.storage_options)
    if isinstance(files, DeltaRoot):
        from fastglm.sources.delta import delta_names

        return tuple(delta_names(files, described.version))
    if _are_csv(files):
        from fastglm.sources.csv_file import read_header

        names = dict.fromkeys(n for file in files for n in read_header(file).names if n)
    else:
        footers = read_footers(files, FooterReader((), ()))
        names = dict.fromkeys(n for footer in footers for n in footer.shape.all_names)
    folders = [os.path.abspath(location) for location in locations]
    return tuple(names | dict.fromkeys(partitions.key_names(files, folders)))


def _are_csv(files: Sequence[File]) -> bool:
    formats = {bool(_CSV_NAME.search(file.name)): file.name for file in files}
    if len(formats) > 1:
        raise DataError(
            f"{formats[True]} is named as CSV, but {formats[False]} is not. "
            "Choose the files of one format with a glob, such as *.parquet."
        )
    if other := _OTHER_NAME.search(files[0].name):
        raise DataError(
            f"{files[0].name} is a {other[0]} file, which fastglm does not read. "
            "Save it as Parquet or CSV, or load it into a table and give that."
        )
    return True in formats


def _refuse_unused_options(
    described: Dataset, *, has_versions: bool = False, is_csv: bool = False
) -> None:
    if described.version is not None and not has_versions:
        raise ArgumentError(
            f"version= is for Delta and Iceberg tables, but {described.name} is neither."
        )
    if described.csv and not is_csv:
        raise ArgumentError(f"csv= is for CSV files, which {described.name} is not.")
