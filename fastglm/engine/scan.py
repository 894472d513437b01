"""Reading a source: its chunks as the inputs of tasks, within the memory budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastglm.engine.budget import divide
from fastglm.engine.executor import Engine, TaskInput, Together
from fastglm.sources import Batch, Chunk, Source
from fastglm.sources.chunks import (
    CHUNKS_PER_THREAD,
    USUAL_CHUNK_ROWS,
    SelfContained,
    even_runs,
)

Combine = Callable[[list[Any]], Any]

# A run is long, so that its repeated rows meet, but takes only seconds to read again.
MOST_RUN_ROWS = 2**25


@dataclass(frozen=True)
class Run:
    """Consecutive chunks that one task reads, in `memory` bytes."""

    chunks: tuple[Chunk, ...]
    memory: int
    parallel: bool

    @property
    def rows(self) -> int | None:
        """An upper bound on the rows, if one is known."""
        known = [chunk.rows for chunk in self.chunks if chunk.rows is not None]
        return sum(known) if len(known) == len(self.chunks) else None

    def given(self, value: Any) -> "Run":
        """This run of one chunk, with the value that the chunk needs."""
        (chunk,) = self.chunks
        return replace(self, chunks=(chunk.given(value),))

    def batches(self) -> Iterator[Batch]:
        """The rows in order."""
        for chunk in self.chunks:
            yield from chunk.batches(self.memory, self.parallel)


@dataclass(frozen=True)
class KeptChunk(SelfContained):
    """A chunk whose rows are in `kept`: values that `Engine.hold` returned."""

    kept: tuple[Any, ...]

    def given(self, value: Any) -> Any:
        """The chunk with the values themselves, where a cluster held them."""
        return replace(self, kept=tuple(value))


@dataclass(frozen=True)
class KeptSource(Source):
    """A source on a cache.

    `decoded` says that some of its columns had to be decoded to open it, and `whole`
    that the cache had room for all its rows.
    """

    decoded: bool = False
    whole: bool = True


def run_of(value: Any) -> Any:
    """A task's input, with a run's kept values put back in their chunk."""
    return value[0].given(value[1:]) if type(value) is tuple else value


class Scan:
    """Reads a source. `reads` counts the times that any of it was decoded.

    The budget's shares are `working_bytes` for each task, `sample_bytes` for the
    driver's sample, and `cache_bytes` for what each process keeps.
    """

    def __init__(self, engine: Engine, source: Source) -> None:
        self.engine, self.source = engine, source
        self.reads = int(isinstance(source, KeptSource) and source.decoded)
        threads = engine.threads // engine.processes
        self.values = (source.rows or math.inf) * max(len(source.kinds), 1)
        shares = divide(engine.budget(self.values), threads, source)
        self.working_bytes, self.sample_bytes = shares.batches, shares.sample
        self.cache_bytes = shares.cache
        self._parallel, self._threads = shares.readers < threads, engine.threads
        if shares.readers < min(threads, len(source.chunks)):
            engine.threads = shares.readers  # locally, until `finish`

    def stream(
        self,
        function: Callable[[Iterator[Batch]], Any],
        combine: Combine,
        label: str = "",
        least_rows: int = 0,
    ) -> Any:
        """Read once, keeping nothing: `function` gets the batches of each chunk.

        Where chunks can be joined, it gets those of at least `least_rows` rows.
        """
        self.count_read()
        runs: list[list[Chunk]] = []
        rows, joins = math.inf, self._joins_chunks
        for chunk in self.source.chunks:
            if rows >= least_rows or not joins:
                runs.append([])
                rows = 0
            runs[-1].append(chunk)
            rows += chunk.rows or USUAL_CHUNK_ROWS
        inputs = [self._input(run) for run in runs]
        return self.engine.reduce(partial(_streamed, function), inputs, combine, label)

    def runs(self, threads: int = 0) -> list[TaskInput]:
        """The source as a few runs for each of `threads`, by default the engine's."""
        chunks, threads = self.source.chunks, threads or self._threads
        if not self._joins_chunks:
            return [self._input([chunk]) for chunk in chunks]
        sizes = [chunk.rows or 1 for chunk in chunks]
        each = max(CHUNKS_PER_THREAD, -(-sum(sizes) // (MOST_RUN_ROWS * threads)))
        return [
            self._input([chunks[at] for at in run])
            for run in even_runs(sizes, each * threads)
        ]

    @property
    def _joins_chunks(self) -> bool:
        """Whether one task can read several chunks."""
        chunks = self.source.chunks
        return not any(c.needs is not None or isinstance(c, KeptChunk) for c in chunks)

    def _input(self, chunks: Sequence[Chunk]) -> TaskInput:
        first = chunks[0]
        run = Run(tuple(chunks), self.working_bytes, self._parallel)
        if isinstance(first, KeptChunk):
            return TaskInput(Together(run.given(()), *first.kept), run.rows)
        return TaskInput(run, run.rows, first.needs)

    def count_read(self) -> None:
        """Count a read that is about to start, unless a cache answers it."""
        if not (isinstance(self.source, KeptSource) and self.source.whole):
            self.reads += 1

    def finish(self) -> None:
        """Give back the threads that had no memory to decode in."""
        self.engine.threads = self._threads


def _streamed(function: Callable[[Iterator[Batch]], Any], value: Any) -> Any:
    return function(run_of(value).batches())
