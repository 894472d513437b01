"""One version of a Delta or Iceberg table: its files, and how to read them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError
from fastglm.sources.commit_logs import TableRoot
from fastglm.sources.deletions import Deletions, Mask
from fastglm.sources.folders import Folder
from fastglm.sources.logical_types import logical_type, logical_values
from fastglm.sources.names import spellings
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import (
    LOCAL,
    File,
    Store,
    local_path,
    public_name,
    remote_stamp,
)

# Up to this many remote files are looked up one by one, sooner than their table is listed.
MOST_LOOKUPS = 48


class TableColumn(NamedTuple):
    """A table's column, and how its files know it: by id, or else by these names.

    The names are None if the table has no way to match a file without ids.
    """

    type: pa.DataType
    field_id: int | None
    stored_names: tuple[str, ...] | None


class FileValues(NamedTuple):
    """A column's value in each file that does not store it.

    Where `is_constant`, the log vouches that every row of the file has that value.
    """

    values: pa.Array
    is_constant: Mask

    @classmethod
    def of(cls, values: pa.Array, is_constant: Mask) -> "FileValues":
        """The values, with UUIDs and bytes as the text that a model sees."""
        if logical_type(values.type) != values.type:
            try:
                values = logical_values(values)
            except pa.ArrowInvalid as error:
                raise DataError(f"A partition cannot be used: {error}.") from None
        return cls(values, is_constant)


@dataclass(frozen=True)
class Snapshot:
    """The live files of a table, with what its log says of the wanted columns.

    `deletions` gives those of some files, by their numbers, and reads nothing before.
    """

    version: int | None
    files: Sequence[File]
    columns: Mapping[str, TableColumn]
    file_values: Mapping[str, FileValues] = field(default_factory=dict)
    deletions: Callable[[Collection[int]], Mapping[int, Deletions]] = lambda _: {}

    def stored_names(self, schema: pa.Schema, file: str) -> dict[str, str]:
        """The name of each wanted column in a file with this schema."""
        by_id = {
            int(number): stored.name
            for stored in schema
            if (number := (stored.metadata or {}).get(b"PARQUET:field_id"))
        }
        found = {}
        for name, column in self.columns.items():
            if by_id and column.field_id is not None:
                if column.field_id in by_id:
                    found[name] = by_id[column.field_id]
            elif column.stored_names is None:
                raise DataError(
                    f"{file} has no field ids, and its table maps no name to the column "
                    f"{name!r}. Set the table's schema.name-mapping.default."
                )
            elif matches := spellings(column.stored_names, schema.names, file):
                found[name] = next(iter(matches.values()))
        return found


class Places:
    """Finds the files that a table's log names by URL, on the table's store or others."""

    def __init__(self, root: Folder, new_store: Callable[[str], Store]) -> None:
        self._root, self._new_store = root, new_store
        self._stores: dict[str, tuple[Store, str]] = {}
        if root.store.is_remote:
            host, inner = _host_and_path(root.name)
            self._stores[host] = root.store, root.path.removesuffix(inner).rstrip("/")

    def at(self, url: str) -> Folder:
        """The place of an absolute path or URL."""
        if (path := local_path(url)) is not None:
            return Folder(LOCAL, path, path)
        host, inner = _host_and_path(public_name(url))
        if host not in self._stores:
            store = self._new_store(host)
            self._stores[host] = store, store.root[1]
        store, top = self._stores[host]
        return Folder(store, f"{top}/{inner}", f"{host}/{inner}")

    def files(self, places: Sequence[Folder], table: str) -> list[File]:
        """The files at these places, which `table` says exist."""
        root = self._root
        stamps: dict[str, tuple[int, int]] = {}
        if root.store.is_remote and len(places) > MOST_LOOKUPS:
            entries = root.entries(recursive=True)
            stamps = {info.path: remote_stamp(info) for info in entries if info.is_file}

        def find(place: Folder) -> File:
            try:
                stamp = stamps.get(place.path) or place.store.stamp(place.path)
            except (OSError, pa.ArrowException) as error:
                raise place.store.failure(place.name, error) from None
            if stamp is None:
                raise DataError(
                    f"{place.name} is in {table}, but is gone. Restore the file, or "
                    "read a version whose files have not been cleaned up."
                )
            return File(place.store, place.path, place.name, *stamp, {})

        is_remote = any(place.store.is_remote for place in places)
        return list(in_parallel(find, places) if is_remote else map(find, places))


def _host_and_path(url: str) -> tuple[str, str]:
    scheme, _, rest = url.partition("://")
    host, _, inner = rest.partition("/")
    scheme = "s3" if scheme in ("s3a", "s3n") else scheme
    return f"{scheme}://{host}", inner


def named_files(root: TableRoot, places: Sequence[Folder]) -> np.ndarray:
    """The numbers of the table's files that were asked for: all, unless some are named."""
    if not root.only:
        return np.arange(len(places))
    numbers = {place.path: number for number, place in enumerate(places)}
    for file in root.only:
        if file.path not in numbers:
            raise DataError(
                f"{file.name} is not a live file of its table. {root.refusal()}"
            )
    return np.array([numbers[file.path] for file in root.only])
