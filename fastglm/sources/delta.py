"""A version of a Delta table, as deltalake reads its log."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError, require
from fastglm.sources.commit_logs import TableRoot
from fastglm.sources.deletions import Deletions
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
from fastglm.sources.storage import Store

_APPLIED_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint"),
    *("typeWidening", "typeWidening-preview", "vacuumProtocolCheck", "variantType"),
}
_S3_NAMES = {
    "access_key": "aws_access_key_id",
    "secret_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "aws_region",
    "anonymous": "aws_skip_signature",
    "role_arn": "aws_iam_role_arn",
}
_ABSOLUTE = re.compile(r"/|file:/|[A-Za-z][\w+.-]+://")


class DeltaTable:
    """A Delta table at one version, by default its latest."""

    def __init__(self, root: TableRoot, version: int | None) -> None:
        self._deltalake = require("deltalake", "delta")
        self._root, folder = root, root.folder
        self._name = f"the Delta table {folder.name}"
        self._places = Places(folder, lambda url: Store(url, folder.store.options))
        if version is not None and version < 0:
            raise DataError(f"There is no version {version} of {self._name}.")
        at = "" if version is None else f"version {version} of "
        with self._guarded(at + self._name):
            self._table = self._deltalake.DeltaTable(
                _url(folder), version, _options(folder.store) or None
            )
            features = set(self._table.protocol().reader_features or ())
            if unknown := sorted(features - _APPLIED_FEATURES):
                raise DataError(
                    f"The Delta table {folder.name} uses {', '.join(unknown)}, which "
                    "fastglm does not apply. Export it to Parquet."
                )
            self.schema = pa.schema(self._table.schema().to_arrow())

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except (self._deltalake.exceptions.DeltaError, OSError, ValueError) as error:
            raise self._root.folder.store.failure(name, error) from None

    def snapshot(self, request: Request) -> Snapshot:
        """The live files, in the order in which they were written."""
        with self._guarded(self._name):
            actions = pa.table(self._table.get_add_actions(flatten=False))
            metadata, version = self._table.metadata(), self._table.version()
        if not actions.num_rows:
            raise request.no_rows()
        actions = actions.sort_by(
            [("modification_time", "ascending"), ("path", "ascending")]
        )
        places = [self._place(path) for path in actions["path"].to_pylist()]
        chosen = named_files(self._root, places)
        paths = {place.path for place in places}
        places = [places[number] for number in chosen]
        mode = metadata.configuration.get("delta.columnMapping.mode", "none")
        columns, file_values = {}, {}
        wanted = spellings(request.needed, self.schema.names, request.name)
        for name, declared in wanted.items():
            columns[name] = _column(self.schema.field(declared), mode)
            if declared in metadata.partition_columns:
                # The log's value holds, whatever the file stores under that name.
                columns[name] = TableColumn(columns[name].type, None, ())
                values = actions["partition"].combine_chunks().field(declared)
                everywhere = np.ones(len(chosen), bool)
                file_values[name] = FileValues.of(values.take(chosen), everywhere)
        files = self._places.files(places, f"version {version} of {self._name}")

        def deletions(numbers: Collection[int]) -> dict[int, Deletions]:
            found = self._deletions(paths)
            wanted = {number: places[number].path for number in numbers}
            return {n: found[path] for n, path in wanted.items() if path in found}

        return Snapshot(version, files, columns, file_values, deletions)

    def _place(self, encoded: str) -> Folder:
        """A file of the log: below the table, or anywhere for a shallow clone."""
        if _ABSOLUTE.match(encoded):
            return self._places.at(unquote(encoded))
        return self._root.folder.child(unquote(encoded))

    def _deletions(self, paths: Collection[str]) -> dict[str, Deletions]:
        """The deletion vectors by path, given the paths of all the live files."""
        if "deletionVectors" not in (self._table.protocol().reader_features or ()):
            return {}
        top = unquote(self._table.table_uri).rstrip("/") + "/"
        found = {}
        with self._guarded(f"the deletion vectors of {self._name}"):
            vectors = pa.RecordBatchReader.from_stream(self._table.deletion_vectors())
            for batch in vectors:
                for url, live in zip(batch["filepath"], batch["selection_vector"]):
                    url = unquote(url.as_py())
                    is_inside = url.startswith(top)
                    place = (
                        self._root.folder.child(url.removeprefix(top))
                        if is_inside
                        else self._places.at(url)
                    )
                    if place.path not in paths:
                        raise DataError(
                            f"{place.name} has a deletion vector, but is not among the "
                            f"files of {self._name}. Export the table to Parquet."
                        )
                    mask = live.values.to_numpy(zero_copy_only=False)
                    found[place.path] = Deletions.of(~mask)
        return found


def _column(field: pa.Field, mode: str) -> TableColumn:
    """How files know a column, under the table's mode of column mapping."""
    if mode == "none":
        return TableColumn(field.type, None, (field.name,))
    physical = field.metadata[b"delta.columnMapping.physicalName"].decode()
    number = int(field.metadata[b"delta.columnMapping.id"]) if mode == "id" else None
    return TableColumn(field.type, number, (physical,))


def _url(folder: Folder) -> str:
    """The table's folder as a URL, which deltalake decodes."""
    if not folder.store.is_remote:
        return Path(folder.path).as_uri()
    scheme, _, rest = folder.name.partition("://")
    host, slash, inner = rest.partition("/")
    return f"{scheme}://{host}{slash}{quote(inner, safe='/=')}"


def _options(store: Store) -> dict[str, str]:
    """The storage options as deltalake spells them."""
    if not store.is_s3:
        return {name: str(value) for name, value in store.options.items()}
    given = store.s3_settings
    options = {
        _S3_NAMES[name]: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in given.items()
        if name in _S3_NAMES
    }
    if endpoint := given.get("endpoint_override"):
        if "://" not in endpoint:
            endpoint = f"{given.get('scheme', 'https')}://{endpoint}"
        options["aws_endpoint_url"] = endpoint
        options["aws_allow_http"] = str(endpoint.startswith("http://")).lower()
    return options
