"""The rule for every output, and local files that are written whole or not at all.

An output replaces only one of its own kind, and never lands where its input would
read it.
"""

import os
import re
import uuid
from pathlib import Path
from typing import Any, Literal

from fastglm.errors import ArgumentError, DataError

FileKind = Literal["model", "checkpoint", "report", "workbook", "chart"]

# The creator in an SVG file's metadata.
CHART_MARK = "fastglm chart"
# How each kind of file starts. A model is known even if its JSON was reformatted.
_STARTS: dict[FileKind, bytes] = {
    "model": rb'\s*\{.*"format":\s*"fastglm\.models?"',
    "checkpoint": rb'\{"format":\s*"fastglm-checkpoint"',
    "report": rb"\s*<!DOCTYPE html>.*default-src 'none'; img-src data:; style-src",
    "chart": rb"<\?xml.*<dc:title>" + CHART_MARK.encode(),
    "workbook": rb"PK\x03\x04",
}
_START_BYTES = 4_096
# The comment of a workbook's ZIP archive.
WORKBOOK_MARK = b"fastglm rating table"


def check_output(path: object, kind: FileKind, data: Any = None) -> None:
    """Refuse, before any long work, a file that cannot or must not be written.

    `data` is the input of the job, in any form that `dataset` takes.
    """
    from fastglm.sources import public_name

    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"A {kind}'s file is a path, not a {type(path).__name__}.")
    name = os.fspath(path)
    try:
        problem = "it must be a local file" if "://" in name else _problem(name, kind)
    except OSError as error:
        problem = error.strerror
    if problem:
        raise DataError(f"Cannot write the {kind} {public_name(name)}: {problem}.")
    if data is not None:
        refuse_inside_input(name, os.path.expanduser(name), data)


def _problem(name: str, kind: FileKind) -> str | None:
    target = _resolved(name)
    if target.is_dir():
        return "it is a folder; name a file"
    if not target.parent.is_dir():
        return "its folder does not exist"
    if not os.access(target.parent, os.W_OK | os.X_OK):
        return "its folder is read-only"
    if not target.exists():
        return None
    if target.is_file():
        with target.open("rb") as file:
            start = file.read(_START_BYTES)
        # An empty file, such as `mktemp` makes, has nothing to lose.
        if not start:
            return None
        if re.match(_STARTS[kind], start, re.DOTALL) and (
            kind != "workbook" or _is_own_workbook(target)
        ):
            return None
    return (
        f"it exists and is not a fastglm {kind}, so it is never overwritten. "
        "Choose another name"
    )


def _is_own_workbook(path: Path) -> bool:
    """Whether fastglm wrote the workbook, and no spreadsheet has saved it since."""
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == WORKBOOK_MARK
    except zipfile.BadZipFile:
        return False


def refuse_inside_input(name: str, location: str, data: Any) -> None:
    """Refuse the output `name` if a reader of `data` would read a file at `location`."""
    from fastglm.sources.places import would_read

    if would_read(data, location):
        raise DataError(
            f"{name} lies where the input is read from, so it would become part of "
            "that data. Choose a place outside the input."
        )


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def write_whole(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Write to a neighbour and rename it, so that no reader sees half a file."""
    target = _resolved(path)
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()


def exchange(first: Path, second: Path) -> None:
    """Swap two folders in one step, which Linux does on most local file systems."""
    import ctypes

    at_working_folder, rename_exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    places = (at_working_folder, bytes(first), at_working_folder, bytes(second))
    rename = (
        getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    )
    if rename is None or rename(*places, rename_exchange):
        raise OSError(f"This system cannot exchange {first} and {second}.")
