"""A snapshot of an Iceberg table, as pyiceberg plans its files."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from fastglm.errors import DataError, Error, require
from fastglm.sources.commit_logs import ICEBERG_METADATA, TableRoot
from fastglm.sources.deletions import NO_DELETIONS, Deletions
from fastglm.sources.folders import Folder
from fastglm.sources.layout import Request
from fastglm.sources.names import spellings
from fastglm.sources.snapshots import (
    FileValues,
    Places,
    Snapshot,
    TableColumn,
    named_files,
)
from fastglm.sources.storage import LOCAL, Store, public_name

_STORAGE_PROPERTIES = ("s3.", "client.", "gcs.", "adls.", "hdfs.")


class IcebergTable:
    """An Iceberg table at one snapshot, by default its current one."""

    def __init__(
        self, table: Any, root: TableRoot, places: Places, version: int | None
    ) -> None:
        self._table, self._root, self._places = table, root, places
        self._name = f"the Iceberg table {root.folder.name}"
        if version is not None and table.snapshot_by_id(version) is None:
            latest = [str(entry.snapshot_id) for entry in table.snapshots()[-5:]]
            raise DataError(
                f"There is no snapshot {version} of {self._name}. version= takes a "
                f"snapshot's id, and the latest are: {', '.join(latest) or 'none'}."
            )
        self._scan = table.scan(snapshot_id=version)
        self._fields = {field.name: field for field in self._scan.projection().fields}
        self.schema = pa.schema(self._scan.projection().as_arrow())

    @classmethod
    def of(
        cls, table: Any, options: Mapping[str, Any], version: int | None
    ) -> "IcebergTable":
        """A pyiceberg table, whose files are reached by `options`, or else as it does."""
        from pyiceberg.io.pyarrow import PyArrowFileIO

        properties = table.io.properties
        secrets = {
            name: value
            for name, value in properties.items()
            if name.startswith(_STORAGE_PROPERTIES)
        }

        def new_store(url: str) -> Store:
            if options or not secrets:
                return Store(url, options)
            scheme, _, host = url.partition("://")
            system = PyArrowFileIO(properties).fs_by_scheme(scheme, host)
            return Store(url, secrets, system)

        folder = Places(Folder(LOCAL, "", ""), new_store).at(table.location())
        return cls(
            table, TableRoot("Iceberg", folder), Places(folder, new_store), version
        )

    @classmethod
    def at(cls, root: TableRoot, version: int | None) -> "IcebergTable":
        """The table of a metadata file, or of a folder whose current one is certain."""
        require("pyiceberg", "iceberg")
        from pyiceberg.catalog.noop import NoopCatalog
        from pyiceberg.serializers import FromInputFile
        from pyiceberg.table import StaticTable

        store = root.folder.store
        places = Places(root.folder, lambda url: Store(url, store.options))
        file = root.metadata or _current_metadata(root.folder, version)
        io = _file_io(places)
        with _guarded(store, f"the Iceberg metadata {file.name}"):
            metadata = FromInputFile.table_metadata(io.new_input(file.url))
        table = StaticTable((file.name,), metadata, file.url, io, NoopCatalog("static"))
        return cls(table, root, places, version)

    def snapshot(self, request: Request) -> Snapshot:
        """The live files, in the order in which pyiceberg reads them."""
        store = self._root.folder.store
        with _guarded(store, self._name):
            tasks = list(self._scan.plan_files())
        if not tasks:
            raise request.no_rows()
        places = [self._places.at(task.file.file_path) for task in tasks]
        chosen = named_files(self._root, places)
        tasks, places = [tasks[i] for i in chosen], [places[i] for i in chosen]
        self._refuse_what_is_not_applied(tasks)
        mapped = {m.field_id: tuple(m.names) for m in self._table.name_mapping() or ()}
        columns, file_values = {}, {}
        wanted = spellings(request.needed, self.schema.names, request.name)
        for name, declared in wanted.items():
            field, kind = self._fields[declared], self.schema.field(declared).type
            names = mapped.get(field.field_id, ()) if mapped else None
            columns[name] = TableColumn(kind, field.field_id, names)
            if values := self._file_values(field, kind, tasks):
                file_values[name] = values
        version = self._scan.snapshot().snapshot_id
        files = self._places.files(places, f"snapshot {version} of {self._name}")

        def deletions(numbers: Collection[int]) -> dict[int, Deletions]:
            with _guarded(store, f"the delete files of {self._name}"):
                return self._deletions({number: tasks[number] for number in numbers})

        return Snapshot(version, files, columns, file_values, deletions)

    def _refuse_what_is_not_applied(self, tasks: Sequence[Any]) -> None:
        for task in tasks:
            for file in (task.file, *task.delete_files):
                if file.content.name == "EQUALITY_DELETES":
                    raise _equality_deletes(self._name)
                if (format := file.file_format.name) not in ("PARQUET", "PUFFIN"):
                    raise DataError(
                        f"{public_name(file.file_path)} in {self._name} is stored as "
                        f"{format}, which fastglm does not read. Rewrite it as Parquet."
                    )

    def _file_values(
        self, field: Any, kind: pa.DataType, tasks: Sequence[Any]
    ) -> FileValues | None:
        """Each file's partition value of a column, or else the column's default."""
        from pyiceberg.transforms import IdentityTransform

        positions = {
            spec_id: position
            for spec_id, spec in self._table.specs().items()
            for position, part in enumerate(spec.fields)
            if part.source_id == field.field_id
            and isinstance(part.transform, IdentityTransform)
        }
        if not positions and field.initial_default is None:
            return None
        values = [
            task.file.partition[positions[task.file.spec_id]]
            if task.file.spec_id in positions
            else field.initial_default
            for task in tasks
        ]
        is_constant = np.array([task.file.spec_id in positions for task in tasks])
        if pa.types.is_large_string(kind):
            kind = pa.string()
        return FileValues.of(pa.array(values, kind), is_constant)

    def _deletions(self, tasks: Mapping[int, Any]) -> dict[int, Deletions]:
        """The rows that position deletes remove. Each delete file is read once."""
        targets: dict[str, dict[str, int]] = defaultdict(dict)
        for number, task in tasks.items():
            for file in task.delete_files:
                targets[file.file_path][task.file.file_path] = number
        found: dict[int, Deletions] = {}
        for url, numbers in targets.items():
            place = self._places.at(url)
            content = place.store.read(place.path, place.name)
            for target, positions in deleted_positions(content):
                if target in numbers:
                    number = numbers[target]
                    rows = tasks[number].file.record_count
                    earlier = found.get(number, NO_DELETIONS)
                    found[number] = earlier.including(positions, rows)
        return found


def deleted_positions(content: bytes) -> Iterator[tuple[str, npt.NDArray[np.int64]]]:
    """The data files that a delete file names, each with its deleted rows."""
    if content.startswith(b"PFA1"):
        from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
        from pyiceberg.table.puffin import PuffinFile

        for vector in deletion_vectors_from_puffin_file(PuffinFile(content)):
            yield vector.referenced_data_file, np.asarray(vector.to_vector(), np.int64)
        return
    file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=["file_path"])
    table = file.read(["file_path", "pos"]).unify_dictionaries()
    by_file = table.group_by("file_path").aggregate([("pos", "list")])
    for path, positions in zip(by_file["file_path"], by_file["pos_list"]):
        yield path.as_py(), positions.values.to_numpy()


def _equality_deletes(table: str) -> DataError:
    return DataError(
        f"There are equality deletes in {table}, which fastglm does not apply. "
        "Compact the table, with rewrite_data_files for instance."
    )


@contextmanager
def _guarded(store: Store, name: str) -> Iterator[None]:
    """Report pyiceberg's failures as ours. They have no base class in common."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if "equality deletes" in str(error):
            raise _equality_deletes(name) from None
        raise store.failure(name, error) from None


def _file_io(places: Places) -> Any:
    """pyiceberg's way to files, through our stores, so that one set of options serves."""
    from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO

    class StoreIO(PyArrowFileIO):
        def new_input(self, location: str) -> PyArrowFile:
            store, path, _ = places.at(location)
            system = store.root[0] if store.is_remote else pafs.LocalFileSystem()
            return PyArrowFile(location, path, system)

    return StoreIO()


def _current_metadata(root: Folder, version: int | None) -> Folder:
    """The metadata file that is current, where the folder alone can tell.

    Without a catalog, a commit is the rename to the next `v<number>`. With one, a
    commit that failed can leave the newest file, so a hint must name it. A snapshot's
    id means the same rows in whichever file lists it.
    """
    folder = root.child("metadata")
    entries = folder.names()
    names = sorted(filter(ICEBERG_METADATA.search, entries), key=_sequence_number)
    newest = names[-1]
    rivals = [n for n in names if _sequence_number(n) == _sequence_number(newest)]
    has_catalog = not all(re.match(r"v\d+\.", name) for name in names)
    is_certain = len(rivals) == 1 and (not has_catalog or len(names) == 1)
    if has_catalog and "version-hint.text" in entries:
        hint = folder.child("version-hint.text")
        text = root.store.read(hint.path, hint.name).decode(errors="replace").strip()
        hinted = [n for n in rivals if text in (n, ICEBERG_METADATA.sub("", n))]
        if hinted:
            return folder.child(hinted[0])
    if not is_certain and version is None:
        raise DataError(
            f"{root.name} is an Iceberg table, and only its catalog knows which metadata "
            "is current. Give the pyiceberg table, or the path of a metadata file; the "
            f"newest is {folder.child(newest).name}."
        )
    return folder.child(newest)


def _sequence_number(name: str) -> int:
    return int(found[1]) if (found := re.match(r"v?(\d+)[.-]", name)) else -1
