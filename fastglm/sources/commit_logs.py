"""Folders in which a commit log, and not the listing, says which files count.

Spark's streaming log and Databricks' markers only choose among the files, so they are
applied here. Delta and Iceberg tables have readers of their own. Others are refused.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from typing import Literal, NamedTuple
from urllib.parse import unquote

from fastglm.errors import DataError, TransientError
from fastglm.sources.folders import Folder, hive_keys, is_hidden
from fastglm.sources.formats import is_csv
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import File

Format = Literal["Delta", "Hudi", "Spark streaming", "Iceberg"]

# By precedence: a Delta table may also publish the others' metadata.
LOG_FOLDERS: dict[str, Format] = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    "_spark_metadata": "Spark streaming",
    "metadata": "Iceberg",
}
ICEBERG_METADATA = re.compile(r"\.metadata\.json(\.gz)?$")
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# Tables whose log is kept elsewhere, or not read, and how their files are named.
_FILES_OF_OTHER_LOGS = {
    "DuckLake": re.compile(rf"/ducklake-{_UUID}[^/]*$"),
    "Paimon": re.compile(rf"/bucket-\d+/(data|changelog)-{_UUID}[^/]*$"),
    "transactional Hive": re.compile(r"/(base|delta_\d{7,})_\d{7,}[^/]*/[^/]+$"),
}
_TRANSACTION = re.compile(r"-tid-(\d+)-")
_BATCH = re.compile(r"(\d+)(\.compact)?")


class TableRoot(NamedTuple):
    """The folder of a table, whose files only its log can tell.

    `metadata` is the Iceberg metadata file, and `only` the data files, if named.
    """

    format: Format
    folder: Folder
    metadata: File | None = None
    only: tuple[File, ...] = ()

    def refusal(self) -> DataError:
        """The error for reading the table's files around its log."""
        name = self.folder.name
        if self.format == "Hudi":
            return DataError(
                f"{name} is a Hudi table, whose folder also holds replaced rows. "
                "Export it to Parquet."
            )
        if self.format == "Iceberg":
            return DataError(
                f"{name} is an Iceberg table, whose folder also holds deleted rows. Give "
                "the pyiceberg table or its metadata file alone, and choose rows with "
                "where=."
            )
        return DataError(
            f"{name} is a Delta table, whose folder also holds deleted rows. "
            "Give that folder alone, and choose rows with where=."
        )


class CommitLogs:
    """Finds the logs above some files, asking storage only what no listing has shown."""

    def __init__(self) -> None:
        self._listed: dict[str, Collection[str]] = {}
        self._read_whole: set[str] = set()
        self._formats: dict[str, Format | None] = {}

    def note(
        self, folder: Folder, names: Collection[str], is_read: bool = False
    ) -> None:
        """Record a folder's entries, and whether all of its data `is_read`."""
        self._listed[folder.url] = names
        if is_read:
            self._read_whole.add(folder.url)

    def format_of(self, folder: Folder) -> Format | None:
        """The format of the table whose root this folder is, if it is one."""
        self._examine([folder])
        return self._formats[folder.url]

    def _examine(self, folders: Iterable[Folder]) -> None:
        new = [folder for folder in folders if folder.url not in self._formats]
        places = [
            (folder, log)
            for folder, log in product(new, LOG_FOLDERS)
            if log in self._listed.get(folder.url, LOG_FOLDERS)
        ]
        is_remote = any(folder.store.is_remote for folder, _ in places)
        found = list((in_parallel if is_remote else map)(self._has_log, places))
        self._formats |= dict.fromkeys(folder.url for folder in new)
        for (folder, log), has_log in zip(places, found, strict=True):
            if has_log and self._formats[folder.url] is None:
                self._formats[folder.url] = LOG_FOLDERS[log]

    def _has_log(self, place: tuple[Folder, str]) -> bool:
        folder, log = place
        inner = folder.child(log)
        if folder.url.startswith(("http://", "https://")):  # which have no listings
            return False
        if not folder.store.is_remote and not os.path.isdir(inner.path):
            return False
        names = self._names(inner)
        if LOG_FOLDERS[log] == "Iceberg":
            return any(map(ICEBERG_METADATA.search, names))
        return bool(names) or not folder.store.is_remote

    def _names(self, folder: Folder) -> Collection[str]:
        """A folder's entries; none if it may not be listed."""
        if folder.url not in self._listed:
            try:
                self.note(folder, folder.names())
            except TransientError:
                raise
            except DataError:  # credentials may be valid below one prefix only
                self.note(folder, ())
        return self._listed[folder.url]

    def committed(self, files: Sequence[File]) -> list[File] | TableRoot:
        """The files that count, or else the table that some of them belong to."""
        by_folder: dict[str, list[File]] = defaultdict(list)
        for file in files:
            by_folder[os.path.dirname(file.url)].append(file)
        folders = {url: Folder.of(group[0]) for url, group in by_folder.items()}
        roots = self._roots(folders.values())
        dropped: set[str] = set()
        streams: dict[str, tuple[Folder, list[File]]] = {}
        for url, group in by_folder.items():
            root = roots[folders[url].url]
            if root is None:
                _refuse_other_logs(group[0])
                dropped.update(self._uncommitted(folders[url], group))
            elif root.format == "Spark streaming":
                streams.setdefault(root.folder.url, (root.folder, []))[1].extend(group)
            elif not all(is_csv(file.name) for file in group):
                return root
        late: list[File] = []
        for top, group in streams.values():
            unlogged, unlisted = self._against_stream_log(top, group)
            dropped.update(unlogged)
            late += unlisted
        if not dropped and not late:
            return list(files)
        if kept := [file for file in files if file.url not in dropped] + late:
            return kept
        log = "_spark_metadata log" if streams else "_started_ and _committed_ markers"
        raise DataError(
            f"No file is committed: by its folder's {log}, {files[0].name} is left from "
            "a job that has not finished, or has been replaced."
        )

    def _roots(self, folders: Iterable[Folder]) -> dict[str, TableRoot | None]:
        """By URL, the nearest table at or above each folder.

        The search ends at a hidden folder, which no table looks into.
        """
        found: dict[str, Folder] = {}
        parents: dict[str, str] = {}
        for folder in folders:
            while (url := folder.url) not in found:
                found[url] = folder
                if is_hidden(os.path.basename(url)) or not (parent := folder.parent):
                    break
                parents[url], folder = parent.url, parent
        self._examine(found.values())
        roots: dict[str, TableRoot | None] = {}
        for url in sorted(found, key=len):
            if format := self._formats[url]:
                roots[url] = TableRoot(format, found[url])
            else:
                roots[url] = roots[parents[url]] if url in parents else None
        return roots

    def _uncommitted(self, folder: Folder, files: Sequence[File]) -> Iterator[str]:
        """The files that Databricks' markers rule out.

        A job leaves `_started_<id>`, writes files with `-tid-<id>-` in their names,
        and ends with `_committed_<id>`, which lists the files added and removed.
        """
        if folder.url not in self._listed and not any(
            _TRANSACTION.search(file.name) for file in files
        ):
            return
        entries = self._names(folder)
        markers = {n for n in entries if n.startswith(("_started_", "_committed_"))}
        if not markers:
            return
        commits = [name for name in markers if name.startswith("_committed_")]
        read = in_parallel if folder.store.is_remote else map
        added, removed = set(), set()
        for change in read(lambda name: _commit(folder.child(name)), commits):
            added.update(change[0])
            removed.update(change[1])
        for file in files:
            name = os.path.basename(file.url)
            job = _TRANSACTION.search(name)
            # Without markers, a job's files count: VACUUM removes old markers.
            is_marked = job and markers & {f"_started_{job[1]}", f"_committed_{job[1]}"}
            if name in removed or (is_marked and name not in added):
                yield file.url

    def _against_stream_log(
        self, root: Folder, files: Sequence[File]
    ) -> tuple[list[str], list[File]]:
        """The files that the log lacks, and those committed since they were listed.

        The log has absolute URLs, which a copy or a mount outdates, so only their
        parts below the root are compared.
        """
        inner = [
            tuple(file.url[len(root.url) + 1 :].replace(os.sep, "/").split("/"))
            for file in files
        ]
        logged = [tuple(url.split("/")) for url in _stream_files(root)]
        ends = {url[-n:] for n in set(map(len, inner)) for url in logged}
        unlogged = [f.url for f, end in zip(files, inner) if end not in ends]
        depth = max((len(end) for end in inner if end in ends), default=0)
        if root.url not in self._read_whole or not depth:
            return unlogged, []
        unlisted = []
        for end in sorted({url[-depth:] for url in logged}.difference(inner)):
            place = root.child("/".join(end))
            if (stamp := root.store.stamp(place.path)) is None:
                raise DataError(
                    f"{place.name} is in the _spark_metadata log of {root.name}, but is "
                    "gone. Restore it, or choose the remaining files with a glob."
                )
            keys = hive_keys(os.path.dirname(place.path))
            unlisted.append(File(root.store, place.path, place.name, *stamp, keys))
        return unlogged, unlisted


def _refuse_other_logs(file: File) -> None:
    for format, pattern in _FILES_OF_OTHER_LOGS.items():
        if pattern.search(file.url.replace(os.sep, "/")):
            raise DataError(
                f"{file.name} is named as a file of a {format} table, whose folder may "
                "also hold deleted or uncommitted rows. Export the table to Parquet."
            )


def _commit(marker: Folder) -> tuple[list[str], list[str]]:
    """The files that a Databricks job added, and those that it removed."""
    try:
        change = json.loads(marker.store.read(marker.path, marker.name))
        return list(change.get("added", ())), list(change.get("removed", ()))
    except (ValueError, AttributeError, TypeError):
        raise DataError(
            f"{marker.name} is not a whole Databricks commit marker, so the files that "
            "count are unknown. Run again once nothing writes to its folder."
        ) from None


def _stream_files(root: Folder) -> set[str]:
    """The URLs in Spark's sink log: its last compaction, and the batches since."""
    log = root.child("_spark_metadata")
    batches = {int(b[1]): b for b in map(_BATCH.fullmatch, sorted(log.names())) if b}
    first = max((number for number, batch in batches.items() if batch[2]), default=0)
    entries = []
    for number in range(first, max(batches, default=-1) + 1):
        if number not in batches:
            raise DataError(
                f"{log.name} lacks batch {number}, so the files that count are unknown. "
                "Restore the log."
            )
        entries.append(log.child(batches[number][0]))
    urls: set[str] = set()
    for entry in entries:
        version, *lines = log.store.read(entry.path, entry.name).splitlines() or [b""]
        try:
            if version != b"v1":
                raise ValueError
            for change in map(json.loads, filter(None, lines)):
                apply = urls.discard if change.get("action") == "delete" else urls.add
                apply(unquote(change["path"]))
        except (ValueError, KeyError, AttributeError, TypeError):
            raise DataError(
                f"{entry.name} is not an entry of version 1 of Spark's streaming log, so "
                "the files that count are unknown."
            ) from None
    return urls
