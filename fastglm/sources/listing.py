"""From paths, folders, globs and URLs to files, with their hive partition keys."""

import glob
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs as pafs

from fastglm.errors import DataError, TransientError
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import (
    LOCAL,
    File,
    Store,
    local_path,
    public_name,
    remote_stamp,
)

DELTA_LOG = "_delta_log"
# Folders that mark a table, some of whose Parquet files no longer count.
_MARKERS = (DELTA_LOG, ".hoodie")
_WILDCARD = re.compile(r"[*?\[]")


class DeltaRoot(NamedTuple):
    """The folder of a Delta table, whose files only its log can tell."""

    store: Store
    path: str
    name: str


def list_files(
    locations: Sequence[str], options: Mapping[str, Any]
) -> list[File] | DeltaRoot:
    """The locations' files in order, each location's sorted by path."""
    if not locations:
        raise DataError("The list of files is empty. Give at least one path.")

    cleared: set[str] = set()

    def expand(location: str) -> list[File] | DeltaRoot:
        path = local_path(location)
        store = Store(location, options) if path is None else LOCAL
        try:
            found = _remote(store, cleared) if path is None else _local(path)
        except (OSError, ValueError, pa.ArrowException) as error:
            if isinstance(error, TypeError):  # an ArgumentError, already ours
                raise
            raise store.failure(public_name(location), error) from None
        if isinstance(found, DeltaRoot):
            return found
        if not found:
            raise DataError(
                f"There is no data file at {public_name(location)!r}. Check the path; "
                "names that start with _ or . are skipped."
            )
        return sorted(found, key=lambda file: file.path)

    remote = len(locations) > 1 and local_path(locations[0]) is None
    files: list[File] = []
    for found in in_parallel(expand, locations) if remote else map(expand, locations):
        if isinstance(found, DeltaRoot):
            if len(locations) > 1:
                raise _inside_delta(found.name)
            return found
        files += found
    _refuse_repeats(files)
    return files


@lru_cache(maxsize=1024)
def hive_keys(folder: str) -> Mapping[str, str | None]:
    """The decoded key=value names along a folder's path."""
    pairs = (name.partition("=") for name in folder.replace(os.sep, "/").split("/"))
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", ".")) or name.endswith("_$folder$")


def _inside_delta(table: str) -> DataError:
    return DataError(
        f"{table} is a Delta table, whose folder also holds deleted rows. "
        "Give that folder alone, and choose rows with where=."
    )


def _refuse_table_marker(folder: str, name: str) -> None:
    if name == DELTA_LOG:
        raise _inside_delta(folder)
    if name == ".hoodie":
        raise DataError(
            f"{folder} is a Hudi table, whose folder also holds replaced rows. "
            "Export it to Parquet."
        )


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


def _local(location: str) -> list[File] | DeltaRoot:
    if os.path.isfile(location):
        return list(_walk(location, os.path.abspath(location)))
    if os.path.isdir(os.path.join(location, DELTA_LOG)) and location:
        return DeltaRoot(LOCAL, os.path.abspath(location), location)
    matches = [location] if os.path.exists(location) else _matches(location)
    paths = [os.path.abspath(match) for match in matches]
    for folder in {parent for path in paths for parent in Path(path).parents}:
        for marker in _MARKERS:
            if os.path.isdir(folder / marker):
                _refuse_table_marker(str(folder), marker)
    found = (file for pair in zip(matches, paths, strict=True) for file in _walk(*pair))
    return list({file.path: file for file in found}.values())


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
        any(_is_hidden(part) and fnmatchcase(name, part) for part in pattern)
        for name in names
        if _is_hidden(name)
    )


def _walk(
    name: str, path: str, above: tuple[tuple[int, int], ...] = ()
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
    for entry in list(os.scandir(path)):
        inner = prefix + entry.name
        if _is_hidden(entry.name):
            _refuse_table_marker(name, entry.name)
        elif entry.is_file():
            status = os.stat(entry)  # on Windows, a listing's own may be stale
            yield File(
                LOCAL, entry.path, inner, status.st_size, status.st_mtime_ns, keys
            )
        else:
            yield from _walk(inner, entry.path, (*above, folder))


def _remote(store: Store, cleared: set[str]) -> list[File] | DeltaRoot:
    system, path = store.root
    name = public_name(store.location).rstrip("/")
    info = system.get_file_info(path)
    if info.is_file:
        keys = hive_keys(name.rpartition("/")[0])
        return [File(store, path, name, *remote_stamp(info), keys)]
    base, pattern = path, ""
    if info.type == pafs.FileType.NotFound:
        if not (wildcard := _WILDCARD.search(path)):
            return []
        base = path[: wildcard.start()].rpartition("/")[0]
        pattern = path[len(base) + 1 :]
        name = name.removesuffix(pattern).rstrip("/")
    selector = pafs.FileSelector(base, allow_not_found=True, recursive=True)
    below = {
        info.path.removeprefix(base).lstrip("/"): info
        for info in system.get_file_info(selector)
        if info.is_file
    }
    if any(inner.startswith(DELTA_LOG + "/") for inner in below):
        if pattern:
            raise _inside_delta(name)
        return DeltaRoot(store, path, name)
    _refuse_tables_above(store, base, name, cleared)
    return [
        File(
            store,
            below[inner].path,
            f"{name}/{inner}",
            *remote_stamp(below[inner]),
            hive_keys(f"{base}/{inner}".rpartition("/")[0]),
        )
        for inner in _wanted(list(below), pattern, name)
    ]


def _refuse_tables_above(store: Store, path: str, name: str, cleared: set[str]) -> None:
    """Refuse a remote folder inside a table. `cleared` gathers those that are none."""
    above = {}
    while path := path.rpartition("/")[0]:
        name = name.rpartition("/")[0]
        if name not in cleared:
            above[name] = path

    def look(place: tuple[str, str]) -> None:
        folder, marker = place
        selector = pafs.FileSelector(f"{above[folder]}/{marker}", allow_not_found=True)
        try:
            if store.root[0].get_file_info(selector):
                _refuse_table_marker(folder, marker)
        except OSError as error:  # credentials may be valid below one prefix only
            if isinstance(failure := store.failure(folder, error), TransientError):
                raise failure from None

    list(in_parallel(look, product(above, _MARKERS)))
    cleared.update(above)


def remote_stamps(store: Store, folder: str) -> dict[str, tuple[int, int]]:
    """The size and time of every file below a remote folder, by path."""
    try:
        infos = store.root[0].get_file_info(pafs.FileSelector(folder, recursive=True))
    except (OSError, pa.ArrowException) as error:
        raise store.failure(public_name(store.location), error) from None
    return {info.path: remote_stamp(info) for info in infos if info.is_file}


def _wanted(paths: list[str], pattern: str, folder: str) -> Iterator[str]:
    """The relative paths that are data, and that match or lie below a match."""
    from fsspec.utils import glob_translate

    matches = re.compile(glob_translate(pattern or "*")).match
    tables = {}
    for path, marker in product(paths, _MARKERS):
        above, found, _ = f"/{path}".partition(f"/{marker}/")
        if found:
            tables[above + "/"] = marker
    for path in paths:
        names = path.split("/")
        prefixes = ("/".join(names[: i + 1]) for i in range(len(names)))
        if _is_asked_for(names, pattern.split("/")) and any(map(matches, prefixes)):
            for table, marker in tables.items():
                if f"/{path}".startswith(table):
                    _refuse_table_marker(folder + table, marker)
            yield path
