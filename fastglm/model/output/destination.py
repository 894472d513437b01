"""A folder of predictions, which is filled whole or left as it was.

Each attempt at a task writes files of its own in a hidden folder. Only those that the
driver hears of are moved into view, so a task that runs twice writes no row twice.
"""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from fastglm.errors import DataError, Error
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import LOCAL, Store, local_path, public_name

SUCCESS = "_SUCCESS"
_PART = re.compile(r"part-\d+-fastglm-[0-9a-f]{12}\.parquet")
_STAGE = re.compile(r"_fastglm-[0-9a-f]{12}")


def _canonical(location: str) -> str:
    """One spelling for all the names of a place, with a slash at its end."""
    if (path := local_path(location)) is not None:
        return os.path.realpath(path).replace(os.sep, "/").rstrip("/") + "/"
    return re.sub("^s3a:", "s3:", public_name(location)).rstrip("/") + "/"


@dataclass(frozen=True)
class Destination:
    """A local or remote folder, as one run sees it. It can travel to workers."""

    store: Store
    path: str
    name: str
    overwrite: bool
    run: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @classmethod
    def at(cls, out: str, options: Mapping[str, Any], overwrite: bool) -> "Destination":
        """The folder of a path or URL."""
        if (path := local_path(out)) is not None:
            return cls(LOCAL, os.path.realpath(path), out, overwrite)
        store = Store(out, options)
        return cls(store, store.root[1], public_name(out), overwrite)

    @property
    def _system(self) -> pafs.FileSystem:
        return self.store.root[0] if self.store.is_remote else pafs.LocalFileSystem()

    @property
    def _stage(self) -> str:
        return f"{self.path}/_fastglm-{self.run}"

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Report a failure of the storage as ours, without its secrets."""
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            ours = self.store.failure(self.name, error)
            text = str(ours).replace("Cannot read", "Cannot write", 1)
            if isinstance(error, FileNotFoundError):
                text += (
                    " All workers must see that folder, and no other job write there."
                )
            raise type(ours)(text) from None

    def refuse_inputs(self, locations: Iterable[str], files: Iterable[str]) -> None:
        """Refuse to write over an input, or where a reader of the input would look."""
        own = _canonical(self.name)
        given = {name: _canonical(name) for name in locations}
        for name, place in (given | {name: _canonical(name) for name in files}).items():
            if place.startswith(own):
                raise DataError(
                    f"{self.name} is or holds the input {public_name(name)}, which is "
                    "never written over. Choose another folder."
                )
        for name, place in given.items():
            if own.startswith(place) and not re.search("/[_.]", own[len(place) - 1 :]):
                raise DataError(
                    f"{self.name} lies inside the input {public_name(name)}, so the "
                    "predictions would become part of that data. Choose another folder."
                )

    def _entries(self) -> list[pafs.FileInfo]:
        selector = pafs.FileSelector(self.path, allow_not_found=True)
        found = self._system.get_file_info(selector)
        # Such files as .DS_Store and .gitkeep are nobody's data, and are left alone.
        return [entry for entry in found if not entry.base_name.startswith(".")]

    def earlier(self) -> list[str]:
        """The names of the earlier output, if it may be replaced; else an error."""
        with self.guarded():
            if self._system.get_file_info(self.path).is_file:
                raise DataError(
                    f"{self.name} is a file, but predictions need a folder."
                )
            entries = [e for e in self._entries() if not _STAGE.fullmatch(e.base_name)]
        parts = {
            e.base_name for e in entries if e.is_file and _PART.fullmatch(e.base_name)
        }
        for entry in entries:
            if entry.base_name not in parts and not (
                parts and entry.base_name == SUCCESS
            ):
                raise DataError(
                    f"{self.name} holds {entry.base_name}, which is not fastglm's "
                    "output, so it is not written to. Choose a new or empty folder."
                )
        if parts and not self.overwrite:
            raise DataError(
                f"{self.name} already holds predictions. Use overwrite=True "
                "(--overwrite) to replace them."
            )
        return [entry.base_name for entry in entries]

    @contextmanager
    def staging(self) -> Iterator[None]:
        """Provide the hidden folder, and leave nothing of it."""
        with self.guarded():
            new = not self.store.is_remote and not os.path.exists(self.path)
            if not self.store.is_s3:
                self._system.create_dir(self._stage)
        try:
            yield
        finally:
            for _ in range(2):  # after a failure, a task may still be adding a file
                with suppress(OSError, pa.ArrowException):
                    self._system.delete_dir(self._stage)
                    break
            if new:
                with suppress(OSError):
                    os.rmdir(self.path)  # only if it is empty

    def draft(self) -> tuple[str, pa.NativeFile]:
        """The path and the stream of a new hidden file."""
        path = f"{self._stage}/{uuid.uuid4().hex}"
        return path, self._system.open_output_stream(path)

    def _each(self, step: Callable[[str], object], names: Iterable[str]) -> None:
        paths = [f"{self.path}/{name}" for name in names]
        list(in_parallel(step, paths) if self.store.is_remote else map(step, paths))

    def _mark(self) -> None:
        self._system.open_output_stream(f"{self.path}/{SUCCESS}").close()

    def publish(self, drafts: Sequence[str]) -> None:
        """Make the drafts the folder's parts, in order, in place of earlier ones."""
        system, earlier = self._system, self.earlier()
        digits = max(len(str(len(drafts))), 5)
        moves = {
            f"part-{at:0{digits}}-fastglm-{self.run}.parquet": draft
            for at, draft in enumerate(drafts)
        }
        with self.guarded():
            try:
                self._each(system.delete_file, {SUCCESS} & {*earlier})
                self._each(
                    lambda to: system.move(moves[to.rpartition("/")[2]], to), moves
                )
            except BaseException:
                with suppress(OSError, pa.ArrowException, Error):
                    self._undo(moves, earlier)
                raise
            self._each(system.delete_file, {*earlier} - {SUCCESS})
            names = {entry.base_name for entry in self._entries()}
            if {name for name in names if _PART.fullmatch(name)} != moves.keys():
                self._undo(moves, [])
                raise DataError(
                    f"Another job wrote to {self.name} at the same time. Run one again."
                )
            for name in filter(_STAGE.fullmatch, names):  # also those of killed runs
                with suppress(OSError):
                    system.delete_dir(f"{self.path}/{name}")
            self._mark()

    def _undo(self, moved: Iterable[str], earlier: list[str]) -> None:
        """Take back this run's parts, and mark the earlier output if it is whole."""
        names = {e.base_name for e in self._entries()}
        self._each(self._system.delete_file, names.intersection(moved))
        rest = set(filter(_PART.fullmatch, names.difference(moved)))
        if SUCCESS in earlier and rest == {*earlier} - {SUCCESS}:
            self._mark()
