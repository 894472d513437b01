"""Values kept in Dask's temporary folder."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import dask
import numpy as np

from fastglm.errors import TransientError

# A thread's shelves share a file until it is this long, so that few files are open.
FILE_BYTES = 2**30


class _File:
    """A file without a name: it is private, and it goes even if the process is
    killed. Otherwise it goes with the last shelf that has an item in it.
    """

    def __init__(self, folder: str | None) -> None:
        if folder:
            os.makedirs(folder, exist_ok=True)
        self._file = tempfile.TemporaryFile(prefix="fastglm-", dir=folder)  # noqa: SIM115
        self._lock, self.size = threading.Lock(), 0
        weakref.finalize(self, self._file.raw.close)

    def write(self, buffers: list[pickle.PickleBuffer]) -> tuple[int, list[int]]:
        """Where the buffers start, and their sizes."""
        with self._lock:
            start = self._file.seek(self.size)
            sizes = [self._file.write(buffer.raw()) for buffer in buffers]
            self._file.flush()
            self.size += sum(sizes)
        return start, sizes

    def read(self, start: int, sizes: list[int]) -> list[np.ndarray]:
        buffers = [np.empty(size, np.uint8) for size in sizes]
        with self._lock:
            self._file.seek(start)
            for buffer in buffers:
                self._file.readinto(buffer.data)
        return buffers


# The file that each thread is filling.
_filling: weakref.WeakValueDictionary[tuple[Any, ...], _File] = (
    weakref.WeakValueDictionary()
)


def _own_file() -> _File:
    folder = dask.config.get("temporary-directory", None)
    key = os.getpid(), threading.get_ident(), folder
    file = _filling.get(key)
    if file is None or file.size >= FILE_BYTES:
        file = _filling[key] = _File(folder)
    return file


class SpillFile:
    """A list whose items, past `allowance` bytes, wait in a private file.

    Sent to another process, a shelf takes its items along, and they go to a file there.
    """

    def __init__(self, items: Iterable[Any] = (), allowance: float = 0) -> None:
        self._allowance, self._used = allowance, 0
        self._entries: list[tuple[Any, _File | None, int, list[int]]] = []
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
            self._entries.append((item, None, 0, []))
            return
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(item, 5, buffer_callback=buffers.append)
        try:
            file = _own_file()
            self._entries.append((head, file, *file.write(buffers)))
        except OSError as error:
            raise TransientError(
                f"Cannot write to the temporary folder: {error}. Free some space, or "
                "set Dask's temporary-directory."
            ) from error

    def close(self) -> None:
        """Let go of the items now. Reading one afterwards is an error."""
        self._entries = []

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        item, file, start, sizes = self._entries[index]
        if file is None:
            return item
        return pickle.loads(item, buffers=file.read(start, sizes))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __sizeof__(self) -> int:
        return self._used + 100 * len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return SpillFile, (list(self), self._allowance)
