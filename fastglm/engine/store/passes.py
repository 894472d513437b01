"""The two passes that any store answers: sums, and sums by key."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from fastglm.engine.executor import Engine, TaskInput
from fastglm.engine.scan import Combine
from fastglm.spill import SpillFile

# What turns a task's input into its items.
Opener = Callable[[Any], Iterator[Any]]
Partition = Callable[[Iterator[Any]], Iterable[tuple[int, Any]]]


class Store(ABC):
    """Items, such as `Rows`, that passes can sweep any number of times.

    `working_bytes` is the memory that one task may use beside them.
    """

    engine: Engine
    working_bytes: float = math.inf
    _shuffle_bytes: float = math.inf

    @property
    def cached(self) -> bool:
        """Whether a pass needs no decoding."""
        return True

    @abstractmethod
    def _begin(self) -> tuple[Opener, list[TaskInput]]:
        """The inputs of a pass that is about to start, and how a task opens one."""

    def reduce(
        self,
        function: Callable[[Iterator[Any]], Any],
        combine: Combine,
        label: str = "",
    ) -> Any:
        """One pass: `combine`, in any order, of `function` of each part's items."""
        opener, inputs = self._begin()
        task = partial(_reduce, opener, function)
        return self.engine.reduce(task, inputs, combine, label, any_order=True)

    def shuffle(
        self,
        partition: Partition,
        buckets: int,
        function: Callable[[list[Any]], Any],
        combine: Combine,
        label: str = "",
    ) -> Any:
        """Sums by key: `partition` yields records with their buckets, and `function` gets
        all the records of one bucket. Those that the budget has no room for wait on disk.
        """
        opener, inputs = self._begin()
        allowance = self._shuffle_bytes / len(inputs)
        task = partial(_partition, opener, partition, buckets, allowance)
        _, outputs = self.engine.hold(task, inputs, nothing, label)
        try:
            picks = [self.engine.picks(outputs, bucket) for bucket in range(buckets)]
            collect = partial(_collect, function)
            return self.engine.reduce(collect, picks, combine, label)
        finally:
            self.engine.release([TaskInput(output) for output in outputs])


class LocalStore(Store):
    """Items that this process holds, swept in at most `tasks` tasks."""

    def __init__(self, items: Sequence[Any], tasks: int) -> None:
        self.engine = Engine(progress=False, local=True)
        self.items, self.tasks = list(items), max(1, min(tasks, self.engine.threads))

    def reduce(
        self,
        function: Callable[[Iterator[Any]], Any],
        combine: Combine,
        label: str = "",
    ) -> Any:
        """See `Store.reduce`. One task needs no engine, which matters to a small fit."""
        if self.tasks > 1:
            return super().reduce(function, combine, label)
        with np.errstate(all="ignore"):
            return function(iter(self.items))

    def _begin(self) -> tuple[Opener, list[TaskInput]]:
        groups = even_groups([len(item) for item in self.items], self.tasks)
        slices = [[self.items[at][rows] for at, rows in group] for group in groups]
        inputs = [TaskInput(some, sum(map(len, some))) for some in slices]
        return iter, inputs or [TaskInput([], 0)]


def even_groups(lengths: Sequence[int], count: int) -> list[list[tuple[int, slice]]]:
    """At most `count` groups with equal numbers of rows: each a list of items' indices,
    with the rows to take of each.
    """
    total = sum(lengths)
    share = max(-(-total // count), 1)
    groups: list[list[tuple[int, slice]]] = [[] for _ in range(-(-total // share))]
    done = 0
    for at, length in enumerate(lengths):
        for group in range(done // share, (done + length - 1) // share + 1):
            start = max(group * share - done, 0)
            stop = min((group + 1) * share - done, length)
            groups[group].append((at, slice(start, stop)))
        done += length
    return groups


def nothing(results: list[None]) -> None:
    """The `combine` of tasks that only keep something."""


def _reduce(opener: Opener, function: Callable[[Any], Any], value: Any) -> Any:
    return function(opener(value))


@dataclass(frozen=True)
class _ShuffleOutput:
    """The records that one task made, and the indices of each bucket's."""

    records: SpillFile
    indices: list[list[int]]

    def __sizeof__(self) -> int:
        return self.records.__sizeof__()

    def pick(self, bucket: int) -> list[Any]:
        return [self.records[at] for at in self.indices[bucket]]


def _partition(
    opener: Opener, partition: Partition, buckets: int, allowance: float, value: Any
) -> tuple[_ShuffleOutput, None]:
    output = _ShuffleOutput(SpillFile((), allowance), [[] for _ in range(buckets)])
    for bucket, record in partition(opener(value)):
        output.indices[bucket].append(len(output.records))
        output.records.append(record)
    return output, None


def _collect(function: Callable[[list[Any]], Any], picks: Iterable[list[Any]]) -> Any:
    return function(list(chain(*picks)))
