"""Requests to an object store that overlap, so that their round trips do not add up."""

import io
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import pyarrow as pa

CONNECTIONS = 24
# A request costs about as much time as a megabyte; a smaller gap is cheaper to fetch.
HOLE_BYTES = 512 * 2**10
REQUEST_BYTES = 8 * 2**20

S = TypeVar("S")
T = TypeVar("T")


@contextmanager
def connections(count: int = CONNECTIONS) -> Iterator[ThreadPoolExecutor]:
    """Threads for requests; those that have not started are dropped at the end."""
    pool = ThreadPoolExecutor(count, "fastglm-storage")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(
    items: Iterable[S], cost: Callable[[S], int], start: Callable[[S], T], budget: int
) -> Iterator[T]:
    """Each item's `start`, in order, called early while the costs fit the budget."""
    started: deque[tuple[int, T]] = deque()
    spent = 0
    for item in items:
        while started and spent + cost(item) > budget:
            spent -= started[0][0]
            yield started.popleft()[1]
        started.append((cost(item), start(item)))
        spent += cost(item)
    while started:
        yield started.popleft()[1]


def in_parallel(
    function: Callable[[S], T], items: Iterable[S], threads: int = CONNECTIONS
) -> Iterator[T]:
    """As `map`, with a bounded number of calls under way at once."""
    with connections(threads) as pool:

        def start(item: S) -> Future[T]:
            return pool.submit(function, item)

        for future in ahead(items, lambda _: 1, start, 4 * threads):
            yield future.result()


def coalesced(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Requests, as (start, end), that cover the ranges and the small gaps between."""
    merged: list[list[int]] = []
    for start, end in sorted(ranges):
        if merged and start - merged[-1][1] <= HOLE_BYTES:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return [
        (first, min(first + REQUEST_BYTES, end))
        for start, end in merged
        for first in range(start, end, REQUEST_BYTES)
    ]


class Fetched(io.RawIOBase):
    """A remote file with some ranges at hand, as (start, bytes); others are fetched."""

    def __init__(
        self, file: pa.NativeFile, size: int, ranges: Sequence[tuple[int, bytes]]
    ) -> None:
        self._file, self._size, self._position = file, size, 0
        self._ranges = sorted(ranges, key=lambda held: held[0])
        self._starts = [start for start, _ in self._ranges]

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(self._size if size < 0 else size).to_pybytes()

    def read_buffer(self, size: int) -> pa.Buffer:
        """The next bytes. Arrow prefers this to `read`, as it saves a copy."""
        end = min(self._position + size, self._size)
        parts = []
        while self._position < end:
            if not (part := self._some(self._position, end)):
                raise OSError("The file ended early")
            parts.append(part)
            self._position += len(part)
        return pa.py_buffer(parts[0] if len(parts) == 1 else b"".join(parts))

    def _some(self, start: int, end: int) -> memoryview:
        """Bytes from `start`, perhaps not up to `end`."""
        index = bisect_right(self._starts, start) - 1
        first, content = self._ranges[index] if index >= 0 else (0, b"")
        if part := memoryview(content)[start - first : end - first]:
            return part
        stop = min([end, *self._starts[index + 1 : index + 2]])
        return memoryview(self._file.read_at(stop - start, start))


class Streamed(Fetched):
    """A remote file in which each lane, a column's (start, end), is read forwards.

    Each lane holds the block that is being read, and has the next one on its way.
    """

    def __init__(
        self,
        file: pa.NativeFile,
        size: int,
        tail: tuple[int, bytes],
        lanes: Sequence[tuple[int, int]],
        block: int,
        pool: ThreadPoolExecutor,
    ) -> None:
        super().__init__(file, size, [tail])
        self._lanes, self._block, self._pool = sorted(lanes), block, pool
        self._blocks: dict[int, Future[bytes]] = {}
        for start, end in self._lanes:
            self._request(start, end)

    def _request(self, start: int, end: int) -> None:
        if start < end and start not in self._blocks:
            size = min(self._block, end - start)
            self._blocks[start] = self._pool.submit(self._file.read_at, size, start)

    def _some(self, start: int, end: int) -> memoryview:
        index = bisect_right(self._lanes, start, key=lambda lane: lane[0]) - 1
        if index < 0 or start >= self._lanes[index][1]:
            return super()._some(start, end)
        origin, limit = self._lanes[index]
        first = start - (start - origin) % self._block
        self._request(first, limit)
        self._request(first + self._block, limit)
        content = memoryview(self._blocks[first].result())
        if end >= first + len(content):
            del self._blocks[first]
        return content[start - first : end - first]
