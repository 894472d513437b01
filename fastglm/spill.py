"""Values kept in Dask's temporary folder."""

import errno
import mmap
import os
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastglm.errors import TransientError

# A thread's lists share a file until it is this long, so that few files are open.
FILE_BYTES = 2**30
# A process leaves free a quarter of what it has spilled, within these bounds.
LEAST_FREE_BYTES, MOST_FREE_BYTES = 2**26, 2**33
# Arrays start on a cache line, so that vector loads from a mapping are aligned.
_ALIGNMENT = 64


class _File:
    """A file without a name: it is private, and it goes even if the process is
    killed. Otherwise it goes with the last list that has an item in it.
    """

    def __init__(self, folder: str | None) -> None:
        if folder:
            os.makedirs(folder, exist_ok=True)
        self._folder = folder or tempfile.gettempdir()
        # Unbuffered, so that a write that fails leaves the earlier ones readable.
        self._file = tempfile.TemporaryFile(  # noqa: SIM115
            prefix="fastglm-", dir=self._folder, buffering=0
        )
        self._lock, self.size = threading.Lock(), 0
        weakref.finalize(self, self._file.close)

    def write(self, buffers: list[memoryview]) -> list[slice]:
        """Append the buffers, and return where each one lies."""
        self._require_room(sum(map(len, buffers)))
        places = []
        with self._lock:
            for buffer in buffers:
                start = self._file.seek(-(-self.size // _ALIGNMENT) * _ALIGNMENT)
                places.append(slice(start, start + len(buffer)))
                while len(buffer):
                    buffer = buffer[self._file.write(buffer) :]
                self.size = places[-1].stop
        return places

    def _require_room(self, size: int) -> None:
        with _files_lock:
            spilled = sum(file.size for file in _files)
        reserve = min(max(spilled // 4, LEAST_FREE_BYTES), MOST_FREE_BYTES)
        if shutil.disk_usage(self._folder).free - size < reserve:
            raise OSError(errno.ENOSPC, f"{self._folder} is nearly full")

    def read(self, places: list[slice]) -> list[memoryview]:
        """Copies of the buffers."""
        buffers = [memoryview(bytearray(at.stop - at.start)) for at in places]
        with self._lock:
            for at, rest in zip(places, buffers):
                self._file.seek(at.start)
                while len(rest):
                    rest = rest[self._file.readinto(rest) :]
        return buffers

    def map(self, places: list[slice]) -> list[memoryview]:
        """The buffers where they lie, which count as memory only while they are held."""
        first = places[0].start - places[0].start % mmap.ALLOCATIONGRANULARITY
        size = places[-1].stop - first
        whole = memoryview(
            mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_COPY, offset=first)
        )
        return [whole[at.start - first : at.stop - first] for at in places]


# The file that each thread is filling, and all that this process has open.
_filling: weakref.WeakValueDictionary[tuple[Any, ...], _File] = (
    weakref.WeakValueDictionary()
)
_files: weakref.WeakSet[_File] = weakref.WeakSet()
_files_lock = threading.Lock()


def _own_file() -> _File:
    import dask

    folder = dask.config.get("temporary-directory", None)
    key = os.getpid(), threading.get_ident(), folder
    file = _filling.get(key)
    if file is None or file.size >= FILE_BYTES:
        file = _filling[key] = _File(folder)
        with _files_lock:
            _files.add(file)
    return file


class _Written(NamedTuple):
    """An item in a file: its arrays, and last the pickle that refers to them."""

    file: _File
    places: list[slice]

    def item(self, mapped: bool) -> Any:
        *arrays, head = (self.file.map if mapped else self.file.read)(self.places)
        return pickle.loads(head, buffers=arrays)


class SpillFile:
    """A list whose items, past `allowance` bytes, wait in a private file.

    With `mapped`, items are read without a copy, and each takes a file descriptor while
    it is held. Sent to another process, a list takes its items along.
    """

    def __init__(
        self, items: Iterable[Any] = (), allowance: float = 0, mapped: bool = False
    ) -> None:
        self._allowance, self._mapped, self._used = allowance, mapped, 0
        self._entries: list[Any] = []
        try:
            for item in items:
                self.append(item)
        except BaseException:
            self.close()
            raise

    def append(self, item: Any) -> None:
        """Keep one more item, in memory if the allowance has room for it."""
        if item.__sizeof__() <= self._allowance - self._used:
            self.hold(item)
        else:
            self.write(item)

    def hold(self, item: Any) -> None:
        """Keep one more item in memory."""
        self._used += item.__sizeof__()
        self._entries.append(item)

    def write(self, item: Any) -> None:
        """Keep one more item on disk. A `TransientError` leaves the list as it was."""
        arrays: list[pickle.PickleBuffer] = []
        head = pickle.dumps(item, 5, buffer_callback=arrays.append)
        try:
            file = _own_file()
            places = file.write([*(array.raw() for array in arrays), memoryview(head)])
        except OSError as error:
            raise TransientError(
                f"Cannot write to the temporary folder: {error}. Free some space, or "
                "set Dask's temporary-directory."
            ) from error
        self._entries.append(_Written(file, places))

    @property
    def on_disk(self) -> bool:
        """Whether any item is in a file."""
        return any(isinstance(entry, _Written) for entry in self._entries)

    def close(self) -> None:
        """Let go of the items now. Reading one afterwards is an error."""
        self._entries = []

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        entry = self._entries[index]
        return entry.item(self._mapped) if isinstance(entry, _Written) else entry

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __sizeof__(self) -> int:
        return self._used + 100 * len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        items = [
            entry.item(False) if isinstance(entry, _Written) else entry
            for entry in self._entries
        ]
        return SpillFile, (items, max(self._allowance, self._used), self._mapped)
