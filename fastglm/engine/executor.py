"""Where tasks run: inline, on local threads or on the active cluster."""

import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from operator import methodcaller
from typing import Any, Self

import dask
import numpy as np
from dask.system import CPU_COUNT

import fastglm
from fastglm.engine import progress
from fastglm.engine.clients import active_client, connect, enclosing_worker
from fastglm.engine.cluster import Cluster, check_version, worker_budget
from fastglm.engine.graph import (
    Combine,
    Graph,
    Picks,
    TaskInput,
    Together,
    futures_in,
)
from fastglm.engine.memory import free_memory, parse_memory
from fastglm.engine.process import reused_memory

__all__ = ["Engine", "TaskInput", "Together", "connect", "parse_memory", "release"]

FAN_IN = 8  # the most results that one task combines
FREE_SHARE = 0.6  # of the free memory, taken by default
# Data of fewer values fit anywhere, so they get a fixed budget without asking the system.
FEW_VALUES, SMALL_BUDGET = 500_000, 2**28
LEAST_BUDGET = 2**20  # where nothing seems free: every row is then streamed

# Each calling thread's pools, by process and size. A forked child has none of its
# parent's threads, so it must not find the parent's pools.
_pools = threading.local()
_semaphores = weakref.WeakValueDictionary[str, threading.Semaphore]()
_semaphores_lock = threading.Lock()


def release(values: Iterable[Any]) -> None:
    """Let the workers forget values that `Engine.hold` returned."""
    for value in values:
        for future in futures_in(value):
            future.release()


class Engine:
    """Maps a function over inputs, and combines the results in a tree.

    It uses the active cluster unless `local` is set. `threads` counts those of all
    `processes`; a caller short of memory may lower it to the tasks that each process may
    run at once. Inside a Dask task the engine uses that task's thread alone, since tasks
    that wait for other tasks could fill every thread of the cluster.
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
        self._worker = None if client else enclosing_worker()
        self.processes = self.cluster.processes if self.cluster else 1
        self.threads: int = dask.config.get("num_workers", None) or CPU_COUNT
        if self.cluster:
            self.threads = self.processes * self.cluster.threads
        elif self._worker:
            self.threads = 1
        self.cleanup = ExitStack()

    def budget(self, values: float) -> int:
        """The bytes that one process may use for data of this many values."""
        if self._memory:
            return self._memory
        if values < FEW_VALUES:
            return SMALL_BUDGET
        if self.cluster:
            budget = self.cluster.budget or FREE_SHARE * free_memory()
        elif self._worker:  # each of its threads may be fitting
            limit = self._worker.memory_manager.memory_limit
            whole = worker_budget(limit) if limit else FREE_SHARE * free_memory()
            budget = whole / self._worker.state.nthreads
        else:
            budget = FREE_SHARE * free_memory(self.threads)
        return max(int(budget), LEAST_BUDGET)

    def __enter__(self) -> Self:
        self.cleanup.enter_context(np.errstate(all="ignore"))
        return self

    def __exit__(self, *details: object) -> None:
        self.cleanup.close()
        if self.cluster:
            self.cluster.close()

    def release(self, inputs: Sequence[TaskInput]) -> None:
        """Let go of values that `hold` returned, before the engine closes."""
        values = [each.value for each in inputs]
        self.detach(values)
        release(values)

    def detach(self, values: Iterable[Any]) -> None:
        """Let values that `hold` returned outlive this engine.

        They last until `release` is called on them, or nothing refers to them.
        """
        if self.cluster:
            self.cluster.detach(f for value in values for f in futures_in(value))

    def reaches(self, value: Any) -> bool:
        """Whether tasks can use this value: it is plain, or this engine's client keeps it."""
        return all(
            self.cluster and self.cluster.reaches(future)
            for future in futures_in(value)
        )

    def picks(self, kept: Sequence[Any], choice: Any) -> TaskInput:
        """The input that is the list of each kept value's `pick(choice)`.

        On a cluster each pick is a task of its own, so that it alone travels.
        """
        if self.cluster:
            return TaskInput(Picks(kept, choice))
        return TaskInput(map(methodcaller("pick", choice), kept))

    def reduce(
        self,
        function: Callable[[Any], Any],
        inputs: Sequence[TaskInput],
        combine: Combine,
        label: str = "",
        any_order: bool = False,
    ) -> Any:
        """Return `combine` of `function` of each input. A lone result is returned as it is.

        Results are combined in the inputs' order, unless `any_order` says that it does
        not matter, as for sums. Then each worker thread takes all its kept values in
        one task.
        """
        if self.cluster and any_order:
            groups = self.cluster.group_by_thread(inputs)
        else:
            workers = (
                self.cluster.locate(inputs) if self.cluster else [None for _ in inputs]
            )
            groups = [(worker, [at]) for at, worker in enumerate(workers)]
        return self._run(function, inputs, groups, combine, label, keeping=False)[0]

    def hold(
        self,
        function: Callable[[Any], tuple[Any, Any]],
        inputs: Sequence[TaskInput],
        combine: Combine,
        label: str = "",
        consume: bool = False,
    ) -> tuple[Any, list[Any]]:
        """Apply a function that returns a value to keep and a summary.

        Returns the combined summaries, and a kept value for each input. On a cluster
        that is a future: the value stays on its worker, and Dask computes it again if
        the worker is lost. `consume` releases each kept input as soon as it is used, or
        Dask would count all the old values beside the new, and spill them.
        """
        workers = (
            self.cluster.spread(inputs) if self.cluster else [None for _ in inputs]
        )
        groups = [(worker, [at]) for at, worker in enumerate(workers)]
        return self._run(
            function, inputs, groups, combine, label, keeping=True, consume=consume
        )

    def _run(
        self,
        function: Callable[[Any], Any],
        inputs: Sequence[TaskInput],
        groups: Sequence[tuple[str | None, list[int]]],
        combine: Combine,
        label: str,
        keeping: bool,
        consume: bool = False,
    ) -> tuple[Any, list[Any]]:
        """Run a task for each group: its worker, if any, and the indices of its inputs."""
        call = partial(_call, function, fastglm.__version__)
        if len(inputs) == 1 and not self.cluster and inputs[0].needs is None:
            result = call(_plain(inputs[0].value))
            return (result[1], [result[0]]) if keeping else (result, [])
        # Inside a task, a data frame's partitions may be on other workers.
        graph = Graph(merges_needs=not self._worker)
        if consume:
            graph.consumed = [f for each in inputs for f in futures_in(each.value)]
            self.detach(graph.consumed)
        if self.cluster:
            if self.threads < self.cluster.threads:
                call = partial(_in_turn, uuid.uuid4().hex, self.threads, call)
            shared = self.cluster.share(graph, call, len(groups))
        else:
            shared = graph.constant("function", call)
        results = [
            graph.apply(shared, [inputs[at] for at in indices], combine, worker)
            for worker, indices in groups
        ]
        kept, results = (
            graph.unzip(results, bool(self.cluster)) if keeping else ([], results)
        )
        if self.cluster:  # the driver combines the last few, which saves a round trip
            roots = graph.tree(results, combine, FAN_IN, most=FAN_IN)
        else:  # results may be large, so more than two for each thread go pair by pair
            few = len(results) <= 2 * self.threads
            roots = graph.tree(results, combine, FAN_IN if few else 2)
        with ExitStack() as stack:
            on_done: dict[Any, Callable[[], object]] = {}
            shown = progress.interactive() if self._progress is None else self._progress
            if label and shown:
                rows = [each.rows for each in inputs]
                advance = stack.enter_context(progress.bar(label, rows))
                for result, (_, indices) in zip(results, groups):
                    on_done[result.key] = partial(advance, indices)
            run = self.cluster.run if self.cluster else self._run_locally
            last, values = run(
                graph, [r.key for r in roots], [k.key for k in kept], on_done
            )
        return last[0] if len(last) == 1 else combine(last), values

    def _run_locally(
        self,
        graph: Graph,
        wanted: list[Any],
        kept: list[Any],
        on_done: dict[Any, Callable[[], object]],
    ) -> tuple[list[Any], list[Any]]:
        import dask.local
        import dask.threaded

        def after(key: Any, *details: Any) -> None:
            if key in on_done:
                on_done[key]()

        get = dask.local.get_sync
        if self.threads > 1:
            get = partial(dask.threaded.get, pool=_pool(self.threads))
        results, values = get(
            graph.tasks, [wanted, kept], callbacks=[(None, None, None, after, None)]
        )
        return list(results), list(values)


def _call(
    function: Callable[[Any], Any], version: str, value: Any, *needed: Any
) -> Any:
    check_version(version, fastglm.__version__)  # a worker may have joined since
    # NaN and infinity are checked where they matter.
    with np.errstate(all="ignore"), reused_memory():
        return function(value.given(*needed) if needed else value)


def _in_turn(token: str, most: int, call: Callable[..., Any], *arguments: Any) -> Any:
    """Make the call once fewer than `most` with this token are running in this process."""
    with _semaphores_lock:
        semaphore = _semaphores.setdefault(token, threading.Semaphore(most))
    with semaphore:
        return call(*arguments)


def _plain(value: Any) -> Any:
    """A local input's value as its function receives it."""
    return tuple(map(_plain, value.values)) if isinstance(value, Together) else value


def _pool(threads: int) -> ThreadPoolExecutor:
    pools, key = vars(_pools), f"{os.getpid()} {threads}"
    if key not in pools:
        pools[key] = ThreadPoolExecutor(threads, "fastglm")
    return pools[key]
