"""Where an input's reader looks for files, so that no output is put there."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fastglm.sources.datasets import ColumnSupplier, dataset
from fastglm.sources.folders import is_hidden
from fastglm.sources.storage import local_path, public_name

# Hidden from a listing, but read as part of their table.
_LOGS = ("_delta_log", "_spark_metadata", ".hoodie")
_SCHEMES = {"s3a": "s3", "gcs": "gs", "abfss": "abfs", "az": "abfs"}


class Place(NamedTuple):
    """A file or folder, as an absolute path or a URL without its secrets.

    A reader takes what matches the names of `pattern` below it, and all below that.
    """

    base: str
    pattern: tuple[str, ...] = ()
    skips_hidden: bool = True


def input_places(data: Any) -> tuple[Place, ...]:
    """The places of any input, or these again. A table in memory has none."""
    if isinstance(data, tuple) and all(isinstance(item, Place) for item in data):
        return data
    described = dataset(data)
    if isinstance(described.data, ColumnSupplier):
        return described.data.places
    if described.locations is not None:
        return tuple(map(_place, described.locations))
    return tuple(_table_places(described.data))


def would_read(data: Any, location: str) -> bool:
    """Whether a file at a path or URL, once it exists, would be part of an input."""
    spellings = {_absolute(location)}
    if is_local := local_path(location) is not None:
        spellings.add(os.path.realpath(_absolute(location)))
    for place in input_places(data):
        if is_local == ("://" in place.base):
            continue
        for names, target in _entrances(place) if is_local else [((), place.base)]:
            for path in spellings:
                below = _names_below(target, path)
                if below is not None and _matches(
                    place, place.pattern, (*names, *below)
                ):
                    return True
    return False


def _absolute(location: str) -> str:
    if (path := local_path(location)) is not None:
        return os.path.abspath(path)
    scheme, _, path = public_name(location).partition("://")
    return f"{_SCHEMES.get(scheme.lower(), scheme.lower())}://{path.rstrip('/')}"


def _names_below(folder: str, path: str) -> list[str] | None:
    above, names = (
        p.replace(os.sep, "/").rstrip("/").split("/") for p in (folder, path)
    )
    return names[len(above) :] if names[: len(above)] == above else None


def _place(location: str, skips_hidden: bool = True) -> Place:
    """As in a listing, the folders that exist are taken literally."""
    base, pattern = _absolute(location), list[str]()
    while re.search(r"[*?\[]", base) and not os.path.exists(base):
        base, name = os.path.split(base)
        pattern.insert(0, name)
    if base.endswith(".metadata.json"):  # an Iceberg table's, two levels down
        base = os.path.dirname(os.path.dirname(base))
    return Place(base, tuple(pattern), skips_hidden)


def _matches(
    place: Place, pattern: Sequence[str], names: Sequence[str], is_folder: bool = False
) -> bool:
    """Whether a reader takes the file at these names, or goes into that folder."""
    if not names:
        return is_folder or all(part == "**" for part in pattern)
    first, *rest = pattern or ["**"]
    if first == "**" and rest and _matches(place, rest, names, is_folder):
        return True
    is_skipped = place.skips_hidden and is_hidden(names[0]) and names[0] not in _LOGS
    if (is_skipped and not is_hidden(first)) or not fnmatchcase(names[0], first):
        return False
    return _matches(place, pattern if first == "**" else rest, names[1:], is_folder)


def _entrances(place: Place) -> Iterator[tuple[tuple[str, ...], str]]:
    """The real folders that a reader reaches: the base, and those of links below it."""
    real = os.path.realpath(place.base)
    yield from [((), place.base), ((), real)]
    waiting: list[tuple[tuple[str, ...], str]] = [((), real)]
    seen = {real}
    while waiting:
        above, folder = waiting.pop()
        try:
            entries = [e for e in os.scandir(folder) if e.is_symlink() or e.is_dir()]
        except OSError:  # a file, or a folder that no reader could list either
            continue
        for entry in entries:
            names = (*above, entry.name)
            if _matches(place, place.pattern, names, is_folder=True):
                path = os.path.realpath(entry) if entry.is_symlink() else entry.path
                if entry.is_symlink():
                    yield names, path
                if path not in seen:
                    seen.add(path)
                    waiting.append((names, path))


def _table_places(table: Any) -> Iterator[Place]:
    library = type(table).__module__.partition(".")[0]
    if library == "pyiceberg" and hasattr(table, "location"):
        yield _place(table.location())
    elif library == "deltalake" and hasattr(table, "table_uri"):
        yield _place(table.table_uri)
    elif library == "polars" and hasattr(table, "explain"):
        yield from _query_places(table)
    elif library == "dask" and hasattr(table, "expr"):
        for step in table.expr.walk():
            if "path" in step._parameters:
                paths = step.operand("path")
                for path in paths if isinstance(paths, list | tuple) else [paths]:
                    yield _place(os.fspath(path))
            elif "iterables" in step._parameters:  # as from `read_csv`
                yield from _around(_opened_files(step.operand("iterables")))
    elif library == "pyarrow":
        for child in getattr(table, "children", ()):
            yield from _table_places(child)
        if files := getattr(table, "files", None):
            scheme = table.filesystem.type_name.rpartition("'")[0].rpartition("'")[2]
            scheme = scheme or table.filesystem.type_name
            yield from _around(
                [f if scheme == "local" else f"{scheme}://{f}" for f in files]
            )


def _query_places(query: Any) -> Iterator[Place]:
    """A Polars plan shows some of its files. Only its serial form has their patterns."""
    import polars as pl

    try:
        plan = query.explain(optimized=False)
        if "PythonDataset SCAN" in plan:  # a Delta or Iceberg table, not yet planned
            plan = query.explain()
        files = re.findall(r" SCAN \[(.+?)(?:, \.\.\. .*|, .*)?\]$", plan, re.MULTILINE)
        paths = []
        if files and "DF [" not in plan:  # a table in memory would be copied
            with warnings.catch_warnings(action="ignore"):  # that JSON is deprecated
                text = query.serialize(format="json")
            for listed in re.findall(
                r'"Paths":(\[(?:[^]"]|"(?:[^"\\]|\\.)*")*\])', text
            ):
                paths += [path["inner"] for path in json.loads(listed)]
    except (pl.exceptions.PolarsError, OSError):  # reading it will say what is wrong
        return
    places = tuple(_place(path, skips_hidden=False) for path in paths)
    yield from places
    for file in files:
        if not would_read(places, file):
            yield from _around([file], are_all=False)


def _opened_files(value: Any) -> list[str]:
    """The paths of fsspec's files among the arguments of Dask tasks."""
    if hasattr(value, "full_name"):
        return [value.full_name]
    items = value if isinstance(value, list | tuple) else getattr(value, "args", ())
    return [path for item in items for path in _opened_files(item)]


def _around(files: Sequence[str], are_all: bool = True) -> list[Place]:
    """The places of a library's files, when it no longer tells how it was given them.

    Their common folder counts, unless it holds something that was not taken.
    """
    paths = [*dict.fromkeys(map(_absolute, files))]
    if not paths:
        return []
    folder = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071
    taken = {names[0] for path in paths if (names := _names_below(folder, path))}
    held = os.listdir(folder) if are_all and os.path.isdir(folder) else []
    if not all(name in taken or is_hidden(name) for name in held):
        return [Place(os.path.join(folder, name)) for name in taken]
    while "=" in os.path.basename(folder):  # a partition, of which there may be one
        folder = os.path.dirname(folder)
    return [Place(folder)]
