"""Graphs on a `dask.distributed` cluster: where tasks go, and waiting for them."""

import concurrent.futures
import heapq
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import dask
from dask.task_spec import Task

import fastglm
from fastglm.engine.clients import transient
from fastglm.engine.graph import Graph, TaskInput, futures_in, is_ours
from fastglm.engine.process import return_free_memory
from fastglm.errors import Error, TransientError

# Dask spills once a worker's values fill 0.6 of its limit, or its whole process 0.7, and
# pauses it at 0.8. The default budget stays below the first two.
VALUES_SHARE, PROCESS_SHARE = 0.4, 0.7
LIBRARY_BYTES = 350 * 10**6  # a worker with NumPy, Arrow and Numba loaded
# Up to this many bytes in all, each task carries its own copy of the pass's function.
# That saves the wait for a shared copy; more would load the scheduler.
MOST_COPIED_BYTES = 2**22
WATCH_SECONDS = 2  # between looks at the workers, during a long wait
PAUSE_SECONDS = 20  # for a paused worker that is doing nothing to resume
WORKER_WAIT_SECONDS = 600  # for a cluster without workers to get one


def worker_budget(limit: int) -> int:
    """The default budget of a worker with this memory limit."""
    return max(int(min(VALUES_SHARE * limit, PROCESS_SHARE * limit - LIBRARY_BYTES)), 1)


def check_version(wanted: str, found: object, worker: str = "A worker") -> None:
    """Refuse a worker whose fastglm is not the driver's."""
    if found != wanted:
        has = f"fastglm {found}" if isinstance(found, str) else f"no fastglm ({found})"
        raise Error(
            f"{worker} has {has}, but this process has fastglm {wanted}. "
            "Install the same version on every worker."
        )


class Cluster:
    """Runs graphs on a client's workers, and holds their futures until it is closed.

    `threads` is the most that one worker has. `budget` is the default for each worker,
    or 0 if they have no memory limit.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._futures: dict[Any, Any] = {}
        with transient(self._client):
            workers = self._workers()
            if not workers:  # an adaptive cluster starts one only for a task
                graph = Graph()
                self.run(graph, [graph.task("start", int).key], [], {})
                workers = self._workers()
            # A lambda travels by value, so it also runs where fastglm is not installed.
            versions = client.run(
                lambda: __import__("fastglm").__version__, on_error="return"
            )
        for worker, version in versions.items():
            if not isinstance(version, OSError):  # a worker that has just gone
                check_version(fastglm.__version__, version, f"The worker at {worker}")
        running = {a: w for a, w in workers.items() if w["status"] == "running"}
        workers = running or workers
        self._thread_counts = {a: worker["nthreads"] for a, worker in workers.items()}
        self.processes = max(len(workers), 1)
        self.threads: int = max(self._thread_counts.values(), default=1)
        limits = [w["memory_limit"] for w in workers.values() if w["memory_limit"]]
        self.budget = worker_budget(min(limits)) if limits else 0

    def locate(self, inputs: Sequence[TaskInput]) -> list[str | None]:
        """The worker that keeps each input; None for a plain value, or one that was lost."""
        futures = [futures_in(each.value)[:1] for each in inputs]
        if not any(futures):
            return [None for _ in inputs]
        with transient(self._client):
            keys = [first[0].key for first in futures if first]
            holders = self._client.sync(self._client.scheduler.who_has, keys=keys)
        return [min(holders[f[0].key], default=None) if f else None for f in futures]

    def group_by_thread(
        self, inputs: Sequence[TaskInput]
    ) -> list[tuple[str | None, list[int]]]:
        """Group each worker's kept inputs for its threads; any other input stands alone.

        Returns each group's worker and indices. Since they follow where the values are
        now, no rows move, even after a lost worker's have been rebuilt on the others.
        """
        groups: list[tuple[str | None, list[int]]] = []
        by_worker = defaultdict(list)
        for at, worker in enumerate(self.locate(inputs)):
            if worker is None or inputs[at].needs is not None:
                groups.append((worker, [at]))
            else:
                by_worker[worker].append(at)
        for worker, indices in by_worker.items():
            threads = self._thread_counts.get(worker, self.threads)
            shares = _even_shares(inputs, indices, threads)
            groups += [(worker, share) for share in shares if share]
        return groups

    def spread(self, inputs: Sequence[TaskInput]) -> list[str | None]:
        """The worker for each input of tasks that keep their results.

        Kept inputs stay where they are, and plain ones are spread evenly by rows: an
        uneven share would slow every later pass, and overrun that worker's budget.
        """
        workers = self.locate(inputs)
        plain = [
            at
            for at, each in enumerate(inputs)
            if not futures_in(each.value) and each.needs is None
        ]
        slots = [
            worker
            for thread in range(self.threads)
            for worker, count in self._thread_counts.items()
            if thread < count
        ]
        for worker, share in zip(slots, _even_shares(inputs, plain, len(slots) or 1)):
            for at in share:
                workers[at] = worker
        return workers

    def share(self, graph: Graph, function: Callable[..., Any], tasks: int) -> Any:
        """Return the argument that brings `function` to this many tasks of the graph."""
        from distributed.protocol.pickle import dumps

        content = dumps(function)
        if len(content) * tasks <= MOST_COPIED_BYTES:
            return Task(None, pickle.loads, content)
        return graph.constant("function", function)

    def run(
        self,
        graph: Graph,
        wanted: list[Any],
        kept: list[Any],
        on_done: dict[Any, Callable[[], object]],
    ) -> tuple[list[Any], list[Any]]:
        """Return the values of the `wanted` keys, and futures of the `kept` ones."""
        keys = list(dict.fromkeys([*wanted, *kept, *on_done]))
        workers = defaultdict(list, graph.workers).__getitem__
        with transient(self._client):
            with dask.annotate(workers=workers, allow_other_workers=True):
                futures = dict(
                    zip(keys, self._client.get(graph.tasks, keys, sync=False))
                )
            self._futures |= {key: futures[key] for key in kept}
            for future in graph.consumed:  # Dask keeps it until its last task has run
                future.release()
            try:
                for key, action in on_done.items():
                    report = partial(_report, action, key not in wanted)
                    futures[key].add_done_callback(report)
                results = self._gather([futures[key] for key in wanted])
                return results, [futures[key] for key in kept]
            finally:
                for key in futures.keys() - set(kept):
                    futures[key].release()

    def reaches(self, future: Any) -> bool:
        """Whether this cluster's client still has the future."""
        return future.client is self._client and future.key in self._client.futures

    def detach(self, futures: Iterable[Any]) -> None:
        """Leave these futures alone when the cluster is closed."""
        for future in futures:
            self._futures.pop(future.key, None)

    def close(self) -> None:
        """Release everything, also what a traceback still refers to."""
        while self._futures:
            self._futures.popitem()[1].release()

    def _workers(self) -> dict[str, dict[str, Any]]:
        return self._client.scheduler_info(n_workers=-1)["workers"]

    def _gather(self, futures: list[Any]) -> list[Any]:
        """Wait for the futures' values, but not for workers that will never compute them."""
        import asyncio

        gathering = asyncio.run_coroutine_threadsafe(
            self._client.gather(futures, asynchronous=True),
            self._client.loop.asyncio_loop,
        )
        staffed_at = unblocked_at = time.monotonic()
        try:
            while not concurrent.futures.wait([gathering], WATCH_SECONDS).done:
                workers, now = self._workers(), time.monotonic()
                if workers:
                    staffed_at = now
                    self._client.run_on_scheduler(_start_stranded_tasks)
                elif now - staffed_at > WORKER_WAIT_SECONDS:
                    raise TransientError(
                        f"The Dask cluster has had no workers for {WORKER_WAIT_SECONDS} "
                        "seconds. Start some, or close the client to fit locally."
                    )
                blocking = self._blocking(workers)
                if not blocking:
                    unblocked_at = now
                elif now - unblocked_at > PAUSE_SECONDS:
                    raise _paused_error(blocking[0], workers[blocking[0]])
                else:
                    self._client.run(
                        return_free_memory, workers=blocking, on_error="ignore"
                    )
            return gathering.result()
        finally:
            gathering.cancel()

    def _blocking(self, workers: dict[str, dict[str, Any]]) -> list[str]:
        """The workers that a fit waits for, and that are idle and paused for memory.

        Dask resumes such a worker only when its memory falls, which nothing brings about.
        """
        idle = [
            address
            for address, worker in workers.items()
            if worker["status"] == "paused"
            and not worker["metrics"].get("task_counts", {}).get("executing")
        ]
        if not idle or len(idle) == len(workers):
            return idle
        assigned = self._client.processing()
        return [
            address
            for address in idle
            if any(is_ours(key) for key in assigned.get(address, ()))
        ]


def _start_stranded_tasks(dask_scheduler: Any) -> None:
    """Start our tasks that lost the worker they preferred when no other was running.

    Dask offers such a task only to a new worker of the same address, which never comes.
    """
    stranded = [task.key for task in dask_scheduler.unrunnable if is_ours(task.key)]
    dask_scheduler.transitions(
        dict.fromkeys(stranded, "processing"), "fastglm-stranded"
    )


def _even_shares(
    inputs: Sequence[TaskInput], indices: Iterable[int], count: int
) -> list[list[int]]:
    """Give each of these inputs in turn to the share, of `count`, with the fewest rows."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, share) for share in range(count)]
    for at in indices:
        rows, share = loads[0]
        shares[share].append(at)
        heapq.heapreplace(loads, (rows + (inputs[at].rows or 1), share))
    return shares


def _report(action: Callable[[], object], only_watched: bool, future: Any) -> None:
    action()
    if only_watched:
        future.release()


def _paused_error(address: str, worker: dict[str, Any]) -> TransientError:
    used, limit = worker["metrics"]["memory"], worker["memory_limit"]
    return TransientError(
        f"The worker at {address} has paused for lack of memory, and does not resume: it "
        f"uses {used / 1e6:,.0f} MB of its limit of {limit / 1e6:,.0f} MB. Give the "
        "workers more memory (1 GB each is enough for most fits), or lower memory=."
    )
