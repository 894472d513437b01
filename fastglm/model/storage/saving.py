"""Models as versioned JSON files with a checksum."""

import hashlib
import json
import os
from typing import Any

import msgspec

from fastglm.errors import ArgumentError, DataError, Error
from fastglm.files import check_output, write_whole
from fastglm.model.collection import Collection
from fastglm.model.state import State
from fastglm.model.storage.collections import read_collection, write_collection
from fastglm.model.storage.consistency import expect
from fastglm.model.storage.migration import FORMAT_VERSION, migrate
from fastglm.model.storage.schema import read_state, write_state
from fastglm.sources import public_name
from fastglm.version import VERSION

FORMAT, COLLECTION_FORMAT = "fastglm.model", "fastglm.models"
# What fields that are wrong, or do not agree, can raise as they are put together.
_FAULTS = (
    *(Error, ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, RecursionError, msgspec.ValidationError),
)


def save(saved: State | Collection, path: str | os.PathLike[str]) -> None:
    """See `Model.save` and `Models.save`."""
    check_output(path, "model", saved.input_places or None)
    file = {"format": FORMAT, "version": FORMAT_VERSION, "written_by": VERSION}
    if isinstance(saved, State):
        file |= write_state(saved)
    else:
        file |= {"format": COLLECTION_FORMAT} | write_collection(saved)
    file["checksum"] = checksum(file)
    lines = (f'"{key}": {json.dumps(value)}' for key, value in file.items())
    write_whole(path, "{\n" + ",\n".join(lines) + "\n}\n")


def load(path: str | os.PathLike[str]) -> State | Collection:
    """See `fastglm.load`."""
    name = _local(path)
    file = _document(name)
    version = file.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(name, "its version is unknown")
    if version > FORMAT_VERSION:
        raise DataError(
            f"{name} is in format version {version}, from a later fastglm; this one "
            f"reads up to version {FORMAT_VERSION}. Upgrade fastglm."
        )
    try:
        expect(file.pop("checksum") == checksum(file), "its checksum does not match")
        del file["version"], file["written_by"]
        if file.pop("format") == COLLECTION_FORMAT:
            return read_collection(file, version)
        migrate(file, version)
        return read_state(file)
    except _FAULTS as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise _damaged(name, reason) from error


def checksum(file: dict[str, Any]) -> str:
    """SHA-256 of the fields, whatever their order and spacing."""
    text = json.dumps(file, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _local(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"A model's file is a path, not a {type(path).__name__}.")
    if "://" in (name := os.fspath(path)):
        raise DataError(
            f"A model is kept in a local file, which {public_name(name)} is not. "
            "Copy the file to or from there."
        )
    return name


def _damaged(name: str, reason: str) -> DataError:
    reason = " ".join(reason.split())[:300].rstrip(".")
    return DataError(f"{name} is damaged: {reason}. Restore it, or fit and save again.")


def _document(name: str) -> dict[str, Any]:
    file = None
    try:
        with open(os.path.expanduser(name), "rb") as stream:
            # A data file given by mistake may be huge, so its start decides.
            if b"{" in (start := stream.read(16)):
                file = json.loads(start + stream.read())
    except OSError as error:
        raise DataError(f"Cannot read the model {name}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(name, f"it is not whole JSON ({error})") from error
    if not isinstance(file, dict) or file.get("format") not in (
        FORMAT,
        COLLECTION_FORMAT,
    ):
        raise DataError(
            f"{name} is not a fastglm model, or is damaged. Give a file written by "
            "Model.save or fastglm fit --out."
        )
    return file
