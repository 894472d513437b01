"""What is kept of one run of a source, and the room that all the runs share."""

import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastglm.errors import TransientError
from fastglm.spill import SpillFile

# Heads of this many bytes in all are not worth a read from disk in each pass.
_SMALL_HEADS_BYTES = 2**20


class Segment(NamedTuple):
    """Some rows: a small `head` that says what they mean, and a `body` of arrays.

    Both know their size. A body has a length in rows, and never changes.
    """

    head: Any
    body: Any


class Room:
    """The bytes that one process may keep in memory, and when it uses the disk too.

    Rows go to disk while writing a byte has taken at most `rereads` times as long as
    reading one: never if that is 0, and always if it is infinite. Sent to a worker, a
    room becomes that worker's own, which all its tasks share.
    """

    def __init__(self, memory: int, rereads: float, token: str = "") -> None:
        self._memory, self._rereads = memory, rereads
        self._token, self._lock = token or uuid.uuid4().hex, threading.Lock()
        self._used = 0
        self._seconds = {"read": 0.0, "write": 0.0}
        self._bytes = {"read": 0, "write": 0}

    def __reduce__(self) -> tuple[Any, ...]:
        return _own_room, (self._memory, self._rereads, self._token)

    def take(self, size: int) -> bool:
        """Take this many bytes of memory if they are there; a negative size returns them."""
        with self._lock:
            fits = size < 0 or self._used + size <= self._memory
            if fits:
                self._used += size
        return fits

    def record(self, work: str, size: int, started: float) -> None:
        """Note that a `"read"` or `"write"` of this many bytes has just ended."""
        with self._lock:
            self._seconds[work] += time.perf_counter() - started
            self._bytes[work] += size

    def disk_pays(self) -> bool:
        """Whether, by the costs so far, writing rows beats reading them again."""
        if not self._rereads or not self._bytes["write"]:
            return bool(self._rereads)
        read, write = (self._seconds[w] / self._bytes[w] for w in ("read", "write"))
        return write <= self._rereads * read


_rooms: weakref.WeakValueDictionary[str, Room] = weakref.WeakValueDictionary()
_rooms_lock = threading.Lock()


def _own_room(memory: int, rereads: float, token: str) -> Room:
    with _rooms_lock:
        return _rooms.setdefault(token, Room(memory, rereads, token))


class Segments:
    """All the segments of a run or, if there was no room for all, the run itself.

    `run` is None if they were kept.
    """

    def __init__(self, room: Room, run: Any) -> None:
        self.heads, self.bodies = SpillFile(), SpillFile(mapped=True)
        self.lengths: list[int] = []
        self.run, self._taken = run, 0
        self._room = room  # a worker's room lasts only while something refers to it

    def __sizeof__(self) -> int:
        return self.heads.__sizeof__() + self.bodies.__sizeof__()

    def __iter__(self) -> Iterator[Segment]:
        return map(Segment, self.heads, self.bodies)

    def keeping(self, read: Iterable[tuple[Segment | None, Any]]) -> Iterator[Any]:
        """Keep the segments while there is room, and yield what comes with each.

        None for a segment says that the run is not worth keeping.
        """
        is_whole, started = True, time.perf_counter()
        for segment, summary in read:
            if is_whole and not (segment and self._keep(segment, started)):
                is_whole = False
                self.close()
                self._room.take(-self._taken)
            del segment  # or it would outlive the reading of the next
            yield summary
            started = time.perf_counter()
        if is_whole:
            self.run = None

    def _keep(self, segment: Segment, started: float) -> bool:
        """Keep a segment whose reading began at `started`, if there is room."""
        size = segment.head.__sizeof__() + segment.body.__sizeof__()
        self._room.record("read", size, started)
        if not len(segment.body):
            return True
        self.lengths.append(len(segment.body))
        if self._room.take(size):
            self._taken += size
            self.heads.hold(segment.head)
            self.bodies.hold(segment.body)
            return True
        # Once begun, writing goes on, or what is written already would be wasted.
        may_write = self.bodies.on_disk or self._room.disk_pays()
        return may_write and self._write(segment, size)

    def _write(self, segment: Segment, size: int) -> bool:
        started = time.perf_counter()
        try:
            self.heads.write(segment.head)
            self.bodies.write(segment.body)
        except TransientError:  # the folder is short of room
            return False
        self._room.record("write", size, started)
        return True

    def with_heads(self, heads: Iterable[Any]) -> "Segments":
        """The same bodies under other heads, which take no more memory than these."""
        other = Segments(self._room, self.run)
        other.bodies, other.lengths = self.bodies, self.lengths
        other.heads = SpillFile((), self.heads.__sizeof__() + _SMALL_HEADS_BYTES)
        for head in heads:
            try:
                other.heads.append(head)
            except TransientError:
                other.heads.hold(head)
        return other

    def close(self) -> None:
        """Let go of the segments now."""
        self.heads.close()
        self.bodies.close()
        self.lengths = []
