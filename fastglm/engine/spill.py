"""Values kept in Dask's temporary folder."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import dask
import numpy as np

from fastglm.errors import TransientError


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.remove(path)


class Shelf:
    """A list whose items, past `allowance` bytes, wait in a file that only its owner reads.

    The file goes when the shelf does. Sent to another process, a shelf takes its items
    along, and they go to a file there.
    """

    def __init__(self, items: Iterable[Any] = (), allowance: float = 0) -> None:
        self._allowance, self._used = allowance, 0
        self._entries: list[tuple[Any, int, list[int]]] = []
        self._path: str | None = None
        self._end = 0
        try:
            for item in items:
                self.append(item)
        except BaseException:
            self.close()
            raise

    def append(self, item: Any) -> None:
        """Keep one more item."""
        if item.__sizeof__() <= self._allowance - self._used:
            self._used += item.__sizeof__()
            self._entries.append((item, -1, []))
            return
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(item, 5, buffer_callback=buffers.append)
        try:
            with open(self._path or self._create(), "ab") as file:
                sizes = [file.write(buffer.raw()) for buffer in buffers]
        except OSError as error:
            raise TransientError(
                f"Cannot write to the temporary folder: {error}. Free some space, or "
                "set Dask's temporary-directory."
            ) from error
        self._entries.append((head, self._end, sizes))
        self._end += sum(sizes)

    def _create(self) -> str:
        folder = dask.config.get("temporary-directory", None)
        if folder:
            os.makedirs(folder, exist_ok=True)
        handle, self._path = tempfile.mkstemp(prefix="fastglm-", dir=folder)
        os.close(handle)
        weakref.finalize(self, _remove, self._path)
        return self._path

    def close(self) -> None:
        """Remove the file now."""
        if self._path:
            _remove(self._path)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        item, start, sizes = self._entries[index]
        if start < 0 or self._path is None:
            return item
        with open(self._path, "rb") as file:
            file.seek(start)
            buffers = [np.fromfile(file, np.uint8, size) for size in sizes]
        return pickle.loads(item, buffers=buffers)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __sizeof__(self) -> int:
        return self._used + 100 * len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (list(self), self._allowance)
