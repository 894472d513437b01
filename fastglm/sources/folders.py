"""A folder on any store, and what the names along a path mean."""

import os
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs as pafs

from fastglm.sources.storage import File, Store


class Folder(NamedTuple):
    """A folder, or a place in one: its path in its store, and its name in messages."""

    store: Store
    path: str
    name: str

    @classmethod
    def of(cls, file: File) -> "Folder":
        """The folder that holds a file."""
        folder = cls(file.store, file.path, file.name).parent
        return folder or cls(file.store, "", file.name.rpartition("/")[0])

    @property
    def url(self) -> str:
        """The absolute path, or the URL without its secrets."""
        return self.name if self.store.is_remote else self.path

    @property
    def parent(self) -> "Folder | None":
        """The folder above, unless this is the root or a bucket."""
        if not self.store.is_remote:
            path = os.path.dirname(self.path)
            return None if path == self.path else Folder(self.store, path, path)
        path, name = self.path.rpartition("/")[0], self.name.rpartition("/")[0]
        return Folder(self.store, path, name) if path and name[-1] != "/" else None

    def child(self, inner: str) -> "Folder":
        """The place at a relative path."""
        if self.store.is_remote:
            return Folder(self.store, f"{self.path}/{inner}", f"{self.name}/{inner}")
        path = os.path.normpath(os.path.join(self.path, inner))
        return Folder(self.store, path, os.path.join(self.name, inner))

    def entries(self, recursive: bool = False) -> list[pafs.FileInfo]:
        """What the folder holds; nothing if it is not there."""
        system = self.store.root[0] if self.store.is_remote else pafs.LocalFileSystem()
        selector = pafs.FileSelector(self.path, True, recursive)
        try:
            return list(system.get_file_info(selector))
        except (OSError, pa.ArrowException) as error:
            raise self.store.failure(self.name, error) from None

    def names(self) -> list[str]:
        """The names of the files and folders directly in it."""
        return [entry.base_name for entry in self.entries()]


def is_hidden(name: str) -> bool:
    """Whether readers skip a file or folder. As in Spark, `_day=1` is a partition."""
    if name.startswith("_") and "=" not in name:
        return True
    return name.startswith(".") or name.endswith(("_$folder$", "._COPYING_"))


@lru_cache(maxsize=1024)
def hive_keys(folder: str) -> Mapping[str, str | None]:
    """The decoded key=value names along a folder's path."""
    pairs = (name.partition("=") for name in folder.replace(os.sep, "/").split("/"))
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
