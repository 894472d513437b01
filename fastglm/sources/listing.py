"""From paths, folders, globs and URLs to files, with their hive partition keys."""

import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from fastglm.errors import DataError
from fastglm.sources.commit_logs import ICEBERG_METADATA, CommitLogs, TableRoot
from fastglm.sources.folders import Folder, hive_keys, is_hidden
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import (
    LOCAL,
    File,
    Store,
    local_path,
    public_name,
    remote_stamp,
)

_WILDCARD = re.compile(r"[*?\[]")


class _Found(NamedTuple):
    """The files at a location, and whether it names a single file itself."""

    files: list[File]
    is_one_file: bool = False


def list_files(
    locations: Sequence[str], options: Mapping[str, Any]
) -> list[File] | TableRoot:
    """The locations' committed files, each location's sorted by path; or their table."""
    if not locations:
        raise DataError("The list of files is empty. Give at least one path.")
    logs = CommitLogs()

    def expand(location: str) -> _Found | TableRoot:
        path = local_path(location)
        store = Store(location, options) if path is None else LOCAL
        try:
            found = _remote(store, logs) if path is None else _local(path, logs)
        except (OSError, ValueError, pa.ArrowException) as error:
            if isinstance(error, TypeError):  # an ArgumentError, already ours
                raise
            raise store.failure(public_name(location), error) from None
        if isinstance(found, TableRoot):
            return found
        if not found.files:
            raise DataError(
                f"There is no data file at {public_name(location)!r}. Check the path; "
                "names that start with _ or . are skipped."
            )
        first = found.files[0]
        if found.is_one_file and ICEBERG_METADATA.search(first.name):
            return TableRoot(
                "Iceberg", Folder.of(first).parent or Folder.of(first), first
            )
        found.files.sort(key=lambda file: file.path)
        return found

    remote = len(locations) > 1 and local_path(locations[0]) is None
    files: list[File] = []
    are_named = True
    for found in in_parallel(expand, locations) if remote else map(expand, locations):
        if isinstance(found, TableRoot):
            if len(locations) > 1 or found.format == "Hudi":
                raise found.refusal()
            return found
        files += found.files
        are_named &= found.is_one_file
    _refuse_repeats(files)
    committed = logs.committed(files)
    if isinstance(committed, TableRoot):
        top = committed.folder.child("x").url[:-1]
        is_inside = all(file.url.startswith(top) for file in files)
        if not (are_named and is_inside) or committed.format == "Hudi":
            raise committed.refusal()
        return committed._replace(only=tuple(files))
    return committed


def _table_at(folder: Folder, logs: CommitLogs) -> TableRoot | None:
    """The table at a folder, unless its files can be found by listing them."""
    format = logs.format_of(folder)
    return None if format in (None, "Spark streaming") else TableRoot(format, folder)


def _refuse_repeats(files: list[File]) -> None:
    # Only files with equal stamps can be the same, which saves resolving every link.
    alike: dict[tuple[int, int], list[File]] = {}
    for file in files:
        alike.setdefault((file.size, file.modified), []).append(file)
    real_folder = lru_cache(maxsize=None)(os.path.realpath)
    seen: dict[str, File] = {}
    for file in (file for group in alike.values() if len(group) > 1 for file in group):
        real = file.url
        if not file.store.is_remote:
            folder, name = os.path.split(real)
            linked = os.path.islink(real)
            real = (
                os.path.realpath(real)
                if linked
                else os.path.join(real_folder(folder), name)
            )
        if (first := seen.setdefault(real, file)) is not file:
            also = "" if first.name == file.name else f" (also as {first.name})"
            raise DataError(
                f"{file.name} is listed twice{also}, so its rows would count twice. "
                "List it once."
            )


def _local(location: str, logs: CommitLogs) -> _Found | TableRoot:
    path = os.path.abspath(location)
    if os.path.isfile(location):
        return _Found(list(_walk(location, path, logs)), is_one_file=True)
    if os.path.isdir(location) and (
        table := _table_at(Folder(LOCAL, path, location), logs)
    ):
        return table
    matches = [location] if os.path.exists(location) else _matches(location)
    found = (f for name in matches for f in _walk(name, os.path.abspath(name), logs))
    return _Found(list({file.path: file for file in found}.values()))


def _matches(pattern: str) -> list[str]:
    """A glob's matches. Its leading folders that exist are taken literally."""
    if not _WILDCARD.search(pattern):
        return []
    base = next((p for p in Path(pattern).parents if os.path.isdir(p)), Path())
    rest = Path(pattern).relative_to(base)
    return [
        str(base / match)
        for match in glob.glob(str(rest), root_dir=base, recursive=True)
        if _is_asked_for(Path(match).parts, rest.parts)
    ]


def _is_asked_for(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether each hidden name in a match is one that the pattern spells as hidden."""
    return all(
        any(is_hidden(part) and fnmatchcase(name, part) for part in pattern)
        for name in names
        if is_hidden(name)
    )


def _walk(
    name: str, path: str, logs: CommitLogs, above: tuple[tuple[int, int], ...] = ()
) -> Iterator[File]:
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode):
        keys = hive_keys(os.path.dirname(path))
        yield File(LOCAL, path, name, status.st_size, status.st_mtime_ns, keys)
        return
    if not stat.S_ISDIR(status.st_mode):
        raise DataError(
            f"{name} is a pipe or a device, and cannot be read more than once. "
            "Save its content to a file."
        )
    folder = (status.st_dev, status.st_ino)
    if folder in above:
        raise DataError(f"{name} links to a folder that holds it. Remove the link.")
    keys, prefix = hive_keys(path), os.path.join(name, "")
    entries = list(os.scandir(path))
    logs.note(
        Folder(LOCAL, path, name), {entry.name for entry in entries}, is_read=True
    )
    for entry in entries:
        if is_hidden(entry.name):
            continue
        inner = prefix + entry.name
        if entry.is_file():
            status = os.stat(entry)  # on Windows, a listing's own may be stale
            yield File(
                LOCAL, entry.path, inner, status.st_size, status.st_mtime_ns, keys
            )
        else:
            yield from _walk(inner, entry.path, logs, (*above, folder))


def _remote(store: Store, logs: CommitLogs) -> _Found | TableRoot:
    system, path = store.root
    name = public_name(store.location).rstrip("/")
    info = system.get_file_info(path)
    is_marker = info.size == 0 and Folder(store, path, name).entries()
    if info.is_file and not is_marker:
        keys = hive_keys(name.rpartition("/")[0])
        file = File(store, path, name, *remote_stamp(info), keys)
        return _Found([file], is_one_file=True)
    base, pattern = path, ""
    if info.type == pafs.FileType.NotFound:
        if not _WILDCARD.search(path):
            return _Found([])
        base, pattern = _split_pattern(path)
        name = name.removesuffix(pattern).rstrip("/")
    top = Folder(store, base, name)
    below = {
        info.path.removeprefix(base).lstrip("/"): info
        for info in top.entries(recursive=True)
        if info.is_file
    }
    folders, is_wanted = _entries_by_folder(list(below)), _wanted_by(pattern)
    for inner, names in folders.items():
        is_read = is_wanted(inner) if inner else not pattern
        logs.note(top.child(inner) if inner else top, names, is_read)
    if not pattern and (table := _table_at(top, logs)):
        return table
    files = [
        File(
            store,
            info.path,
            f"{name}/{inner}",
            *remote_stamp(info),
            hive_keys(f"{base}/{inner}".rpartition("/")[0]),
        )
        for inner, info in below.items()
        if is_wanted(inner) and inner not in folders and not _is_folder_marker(info)
    ]
    return _Found(files)


def _entries_by_folder(paths: Sequence[str]) -> dict[str, set[str]]:
    """The names in each folder that some relative paths pass through."""
    folders: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        while path:
            path, _, name = path.rpartition("/")
            folders[path].add(name)
    return folders


def _is_folder_marker(info: pafs.FileInfo) -> bool:
    """Whether an object is empty and named as a folder: some tools leave these."""
    return info.size == 0 and ("." not in info.base_name or "=" in info.base_name)


def _split_pattern(path: str) -> tuple[str, str]:
    """The folder above a glob's first wildcard, and the pattern below it."""
    wildcard = _WILDCARD.search(path)
    if wildcard is None:
        return path, ""
    base = path[: wildcard.start()].rpartition("/")[0]
    return base, path[len(base) :].lstrip("/")


def _wanted_by(pattern: str) -> Callable[[str], bool]:
    """A test of whether a relative path matches a glob, or lies below a match."""
    from fsspec.utils import glob_translate

    matches = re.compile(glob_translate(pattern or "*")).match

    def is_wanted(path: str) -> bool:
        names = path.split("/")
        if not _is_asked_for(names, pattern.split("/")):
            return False
        return any(map(matches, accumulate(names, "{}/{}".format)))

    return is_wanted
