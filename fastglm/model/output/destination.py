"""A folder of predictions, which never shows old and new rows together.

Each attempt at a task writes drafts of its own in a hidden staging folder. Only those
that the driver hears of are published, so a task that runs twice writes no row twice.

Where the system can exchange two folders in one step, publishing is that step.
Elsewhere, as in an object store, the list of drafts is first written beside them. From
then on the new output exists whole, and any later run can finish what this one began:
remove `_SUCCESS`, remove the old parts, move the drafts into view, write `_SUCCESS`.
"""

import glob
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from fastglm.errors import DataError
from fastglm.files import exchange, refuse_inside_input
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import LOCAL, Store, local_path, public_name

SUCCESS = "_SUCCESS"
_PART = re.compile(r"part-\d+-fastglm-[0-9a-f]{12}\.parquet")
_STAGE = re.compile(r"_fastglm-([0-9a-f]{12})")
# The list of the drafts to publish. Its last line shows that it is whole.
_MANIFEST, _END = "_MANIFEST", "end"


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

    def _part_names(self, count: int) -> list[str]:
        digits = max(len(str(count)), 5)
        return [f"part-{n:0{digits}}-fastglm-{self.run}.parquet" for n in range(count)]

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

    def refuse_read_by(self, data: Any) -> None:
        """Refuse a folder whose parts a reader of `data` would read."""
        folder = self.name if self.store.is_remote else local_path(self.name)
        refuse_inside_input(self.name, f"{folder}/{self._part_names(1)[0]}", data)

    def refuse_holding(self, files: Iterable[str]) -> None:
        """Refuse a folder that holds one of the input's files."""
        own = _canonical(self.name)
        for name in files:
            if _canonical(name).startswith(own):
                raise DataError(
                    f"{self.name} is or holds the input {public_name(name)}, which is "
                    "never written over. Choose another folder."
                )

    def _entries(self, folder: str) -> dict[str, pafs.FileInfo]:
        selector = pafs.FileSelector(folder, allow_not_found=True)
        return {e.base_name: e for e in self._system.get_file_info(selector)}

    def check(self) -> None:
        """Refuse a folder that holds anything but predictions that may be replaced."""
        with self.guarded():
            if self._system.get_file_info(self.path).is_file:
                raise DataError(
                    f"{self.name} is a file, but predictions need a folder."
                )
            entries = self._entries(self.path)
        parts = {n for n, e in entries.items() if e.is_file and _PART.fullmatch(n)}
        for name in sorted(entries.keys() - parts):
            # Such files as .DS_Store and .gitkeep are nobody's data, and stay.
            is_hidden = name.startswith(".") or _STAGE.fullmatch(name)
            if not (is_hidden or (parts and name == SUCCESS)):
                raise DataError(
                    f"{self.name} holds {name}, which is not fastglm's output, so it "
                    "is not written to. Choose a new or empty folder."
                )
        if parts and not self.overwrite:
            raise DataError(
                f"{self.name} already holds predictions. Use overwrite=True to replace "
                "them."
            )

    def recover(self) -> None:
        """Finish publishing the output of a run that was cut short while it did so."""
        with self.guarded():
            for name in self._entries(self.path):
                if stage := _STAGE.fullmatch(name):
                    earlier = replace(self, run=stage[1])
                    if drafts := earlier._listed_drafts():
                        earlier._replace_parts(drafts)

    @contextmanager
    def staging(self) -> Iterator[None]:
        """Provide the staging folder, and remove it unless it holds the only output."""
        with self.guarded():
            is_new = not self.store.is_remote and not os.path.exists(self.path)
            if not self.store.is_s3:
                self._system.create_dir(self._stage)
        try:
            yield
        finally:
            for _ in range(2):  # after a failure, a task may still be adding a file
                with suppress(OSError, pa.ArrowException):
                    if not self._listed_drafts():
                        self._system.delete_dir(self._stage)
                    break
            if is_new:
                with suppress(OSError):
                    os.rmdir(self.path)  # only if it is empty

    def draft(self) -> tuple[str, pa.NativeFile]:
        """The name and the stream of a new file in the staging folder."""
        name = uuid.uuid4().hex
        return name, self._system.open_output_stream(f"{self._stage}/{name}")

    def publish(self, drafts: Sequence[str]) -> None:
        """Make the drafts the folder's parts, in order, in place of earlier ones."""
        self.check()
        with self.guarded():
            if lost := set(drafts) - self._entries(self._stage).keys():
                raise FileNotFoundError(f"{len(lost)} of its new files are missing")
            if self.store.is_remote or not self._exchange_folders(drafts):
                self._write(f"{self._stage}/{_MANIFEST}", "\n".join([*drafts, _END]))
                self._replace_parts(drafts)

    def _exchange_folders(self, drafts: Sequence[str]) -> bool:
        """Link the new output in a neighbour, and swap the two if the system can."""
        folder = Path(self.path)
        prefix = f".{folder.name}.fastglm-"
        neighbour = folder.parent / f"{prefix}{self.run}"
        try:
            if folder.samefile(os.curdir):  # this process would be left in the old one
                return False
            for stale in folder.parent.glob(glob.escape(prefix) + 12 * "[0-9a-f]"):
                # Renamed first, so that a run still alive cannot publish half of it.
                shutil.rmtree(stale.rename(neighbour))
            neighbour.mkdir()
            shutil.copystat(folder, neighbour)
            owner = folder.stat()
            os.chown(neighbour, owner.st_uid, owner.st_gid)
            for name, draft in zip(self._part_names(len(drafts)), drafts, strict=True):
                os.link(f"{self._stage}/{draft}", neighbour / name)
            for hidden in folder.glob(".*"):
                os.link(hidden, neighbour / hidden.name, follow_symlinks=False)
            (neighbour / SUCCESS).touch()
            exchange(neighbour, folder)
        except (OSError, AttributeError):  # such as a mount point, NFS or Windows
            return False
        finally:
            shutil.rmtree(neighbour, ignore_errors=True)
        return True

    def _listed_drafts(self) -> list[str]:
        """The drafts that this run has set out to publish, if it got so far."""
        path = f"{self._stage}/{_MANIFEST}"
        if not self._system.get_file_info(path).is_file:
            return []
        with self._system.open_input_stream(path) as stream:
            *drafts, last = stream.read().decode(errors="replace").split("\n")
        return drafts if last == _END else []

    def _replace_parts(self, drafts: Sequence[str]) -> None:
        """Publish step by step. Repeated after any step, it does what is left."""
        system, names = self._system, self._entries(self.path)
        parts = dict(zip(self._part_names(len(drafts)), drafts, strict=True))
        staged = self._entries(self._stage)
        moves = {name: draft for name, draft in parts.items() if draft in staged}
        if parts.keys() <= {*moves, *names}:  # or old parts are all that there is
            old = set(filter(_PART.fullmatch, names)) - parts.keys()
            for group in ({SUCCESS} & names.keys(), old):
                self._each(lambda n: system.delete_file(f"{self.path}/{n}"), group)
            self._each(partial(self._move, moves), moves)
        names = self._entries(self.path)
        if set(filter(_PART.fullmatch, names)) != parts.keys():
            system.delete_file(f"{self._stage}/{_MANIFEST}")
            own = names.keys() & parts.keys()
            self._each(lambda name: system.delete_file(f"{self.path}/{name}"), own)
            raise DataError(
                f"Another job wrote to {self.name} at the same time. Run one again."
            )
        self._write(f"{self.path}/{SUCCESS}", "")
        system.delete_file(f"{self._stage}/{_MANIFEST}")
        for name in filter(_STAGE.fullmatch, names):  # also those of killed runs
            with suppress(OSError):
                system.delete_dir(f"{self.path}/{name}")

    def _move(self, drafts: Mapping[str, str], name: str) -> None:
        paths = f"{self._stage}/{drafts[name]}", f"{self.path}/{name}"
        try:
            self._system.move(*paths)
        except (OSError, NotImplementedError):
            if not self.store.is_remote:  # a local copy would be visible half written
                raise
            # Some stores cannot move, such as Azure without a hierarchical namespace.
            self._system.copy_file(*paths)

    def _each(self, step: Callable[[str], object], names: Iterable[str]) -> None:
        list(in_parallel(step, names) if self.store.is_remote else map(step, names))

    def _write(self, path: str, text: str) -> None:
        with self._system.open_output_stream(path) as stream:
            stream.write(text.encode())
