"""Where tasks run: inline, on Dask's threads or on the active cluster."""

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import compress
from operator import itemgetter, methodcaller
from pathlib import Path
from typing import Any, NamedTuple, Self

import dask
import numpy as np
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, List, Task, TaskRef

import fastglm
from fastglm.engine import progress
from fastglm.engine.cluster import Cluster, active_client, check_version, connect
from fastglm.engine.process import reused_memory
from fastglm.errors import ArgumentError

__all__ = ["Engine", "Part", "connect", "parse_memory"]

FREE_SHARE = 0.6
FEW_VALUES, SMALL_BUDGET = 500_000, 2**28
FAN_IN = 8
_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    (
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
        "/sys/fs/cgroup/memory/memory.stat",
        "total_rss",
    ),
)


def parse_memory(memory: int | float | str) -> int:
    """Bytes, from a number or a text such as `"2GB"`."""
    with suppress(ValueError, TypeError, OverflowError, AttributeError):
        if (size := dask.utils.parse_bytes(memory)) > 0 and memory != "":
            return int(size)
    raise ArgumentError(f"memory is a size such as '2GB', and not {memory!r}.")


def free_memory() -> int:
    """The bytes that this process could still take, within its container's limit."""
    import psutil

    free = psutil.virtual_memory().available
    for limit, usage, field in _CGROUP_FILES:
        if os.path.exists(limit):
            with suppress(OSError, ValueError):  # no limit reads "max"
                most, words = (
                    int(Path(limit).read_text()),
                    Path(usage).read_text().split(),
                )
                free = min(free, most - int(words[words.index(field) + 1]))
    return max(free, 0)


class Part(NamedTuple):
    """The input of one task: a plain value, or one that the workers hold.

    `needs` is a Dask value to compute first and hand to `value.given`.
    """

    value: Any
    rows: int | None = None
    needs: Any = None


class _Picks(NamedTuple):
    held: Sequence[Any]
    choice: int


def _call(
    function: Callable[[Any], Any], version: str, value: Any, *needed: Any
) -> Any:
    check_version(version, fastglm.__version__)  # a worker may have joined since
    # NaN and infinity are checked where they matter.
    with np.errstate(all="ignore"), reused_memory():
        return function(value.given(*needed) if needed else value)


class Engine:
    """Maps a function over parts and combines the results in a tree of fixed shape.

    `threads` counts those of all `processes`.
    """

    def __init__(
        self,
        memory: int | float | str | None = None,
        progress: bool | None = None,
        local: bool = False,
    ) -> None:
        self._memory = None if memory is None else parse_memory(memory)
        self._progress = progress
        client = None if local else active_client()
        self.cluster = Cluster(client) if client else None
        self.processes = self.cluster.processes if self.cluster else 1
        own = dask.config.get("num_workers", None) or CPU_COUNT
        self.threads: int = (
            self.processes * self.cluster.threads if self.cluster else own
        )
        self.cleanup = ExitStack()

    def budget(self, values: float) -> int:
        """The bytes that one process may use for data of this many values."""
        if self._memory:
            return self._memory
        if values < FEW_VALUES:  # they fit anywhere, and asking takes time
            return SMALL_BUDGET
        limit = self.cluster.memory if self.cluster else 0
        return limit or int(FREE_SHARE * free_memory())

    def __enter__(self) -> Self:
        self.cleanup.enter_context(np.errstate(all="ignore"))
        return self

    def __exit__(self, *details: object) -> None:
        self.cleanup.close()
        if self.cluster:
            self.cluster.close()

    def release(self, parts: Sequence[Part]) -> None:
        """Let go of values that `hold` returned."""
        if self.cluster:
            self.cluster.release(
                [p.value for p in parts if isinstance(p.value, TaskRef)]
            )

    def picks(self, held: Sequence[Any], choice: int) -> Part:
        """The part that is the list of each held value's `pick(choice)`.

        On a cluster each pick is a task of its own, so that it alone travels.
        """
        if self.cluster:
            return Part(_Picks(held, choice))
        return Part(map(methodcaller("pick", choice), held))

    def reduce(
        self,
        function: Callable[[Any], Any],
        parts: Sequence[Part],
        combine: Callable[[list[Any]], Any],
        label: str = "",
    ) -> Any:
        """`combine` of `function` of each part. A lone result is returned as it is."""
        return self._run(function, parts, combine, label, False)[0]

    def hold(
        self,
        function: Callable[[Any], tuple[Any, Any]],
        parts: Sequence[Part],
        combine: Callable[[list[Any]], Any],
        label: str = "",
    ) -> tuple[Any, list[Any]]:
        """Like `reduce` over the second of two results; the first stays where it is."""
        return self._run(function, parts, combine, label, True)

    def _run(
        self,
        function: Callable[[Any], Any],
        parts: Sequence[Part],
        combine: Callable[[list[Any]], Any],
        label: str,
        holding: bool,
    ) -> tuple[Any, list[Any]]:
        call = partial(_call, function, fastglm.__version__)
        if len(parts) == 1 and not self.cluster and parts[0].needs is None:
            value = call(parts[0].value)
            return (value[1], [value[0]]) if holding else (value, [])
        graph = _Graph()
        shared = graph.add("function", lambda key: DataNode(key, call))
        leaves = [graph.task("pass", _apply, shared, *graph.inputs(p)) for p in parts]
        held = [graph.task("keep", itemgetter(0), x) for x in leaves if holding]
        sums = [graph.task("sums", itemgetter(1), x) if holding else x for x in leaves]
        level = sums
        while len(level) > 1:
            runs = [level[at : at + FAN_IN] for at in range(0, len(level), FAN_IN)]
            level = [graph.task("combine", combine, List(*run)) for run in runs]
        with ExitStack() as stack:
            watched: dict[Any, Callable[[], object]] = {}
            shown = progress.interactive() if self._progress is None else self._progress
            if label and shown:
                done = stack.enter_context(progress.bar(label, [p.rows for p in parts]))
                watched = {ref.key: partial(done, at) for at, ref in enumerate(sums)}
            if self.cluster and holding:
                fresh = (
                    not isinstance(p.value, TaskRef) and p.needs is None for p in parts
                )
                stack.enter_context(
                    self.cluster.dealt([x.key for x in compress(leaves, fresh)])
                )
            run = self.cluster.run if self.cluster else self._run_locally
            return run(graph.tasks, level[0].key, [ref.key for ref in held], watched)

    def _run_locally(
        self,
        graph: dict[Any, Any],
        result: Any,
        hold: list[Any],
        watched: dict[Any, Callable[[], object]],
    ) -> tuple[Any, list[Any]]:
        import dask.threaded

        def after(key: Any, *details: Any) -> None:
            if key in watched:
                watched[key]()

        value, *held = dask.threaded.get(
            graph,
            [result, *hold],
            num_workers=self.threads,
            callbacks=[(None, None, None, after, None)],
        )
        return value, held


def _apply(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class _Graph:
    """A task graph whose keys are unique, so that no fit ever sees another's values."""

    def __init__(self) -> None:
        self.tasks: dict[Any, Any] = {}
        self._token = uuid.uuid4().hex
        self._merged: set[int] = set()

    def add(self, name: str, node: Callable[[Any], Any]) -> TaskRef:
        key = (f"fastglm-{name}-{self._token}", len(self.tasks))
        self.tasks[key] = node(key)
        return TaskRef(key)

    def task(self, name: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        return self.add(name, lambda key: Task(key, function, *arguments))

    def inputs(self, part: Part) -> list[Any]:
        """The arguments that stand for a part."""
        value = part.value
        if isinstance(value, _Picks):
            pick = methodcaller("pick", value.choice)
            return [List(*(self.task("pick", pick, held) for held in value.held))]
        if not isinstance(value, TaskRef):
            value = DataNode(None, value)
        if part.needs is None:
            return [value]
        if id(graph := part.needs.__dask_graph__()) not in self._merged:
            self._merged.add(id(graph))
            self.tasks.update(graph)
        return [value, TaskRef(part.needs.key)]
