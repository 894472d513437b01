"""Graphs on a `dask.distributed` cluster."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from typing import Any

import dask

import fastglm
from fastglm.errors import ArgumentError, Error, TransientError

# The share of a worker's memory limit that a fit takes by default. Dask starts to spill
# at 0.6, and the interpreter needs some too.
WORKER_SHARE = 0.4
CONNECT_SECONDS = 15
WORKER_WAIT_SECONDS = 600


def active_client() -> Any:
    """The current client, without importing `distributed` to learn that there is none."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed and distributed.default_client()
    except ValueError:
        return None


@contextmanager
def transient() -> Iterator[None]:
    """Report a cluster's own failures as worth a retry."""
    from distributed import KilledWorker
    from distributed.client import ClosedClientError

    try:
        yield
    except KilledWorker as error:
        raise TransientError(
            "Workers kept dying on the same part of the data. If they ran out of memory, "
            "lower memory=; their logs say more."
        ) from error
    except (CancelledError, ClosedClientError, OSError) as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise TransientError(f"The Dask cluster failed: {reason}") from error


@contextmanager
def connect(address: str) -> Iterator[Any]:
    """Run the block on the scheduler at `address`."""
    from distributed import Client
    from distributed.comm import get_address_host_port

    try:  # first, as a client that fails on its address stays the default one
        get_address_host_port(address)
    except (ValueError, NotImplementedError) as error:
        raise ArgumentError(
            f"A scheduler's address is such as tcp://host:8786, and not {address!r}."
        ) from error
    with transient():
        client = Client(address, timeout=CONNECT_SECONDS)
    with client:
        yield client


def check_version(wanted: str, found: object, worker: str = "A worker") -> None:
    """Refuse a worker whose fastglm is not the driver's."""
    if found != wanted:
        has = f"fastglm {found}" if isinstance(found, str) else f"no fastglm ({found})"
        raise Error(
            f"{worker} has {has}, but this process has fastglm {wanted}. "
            "Install the same version on every worker."
        )


class Cluster:
    """Runs graphs on a client's workers, and holds their futures until it is closed."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._futures: dict[Any, Any] = {}
        with transient():
            client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
            workers = client.scheduler_info(n_workers=-1)["workers"]
            # A lambda travels by value, so it also runs where fastglm is not installed.
            versions = client.run(
                lambda: __import__("fastglm").__version__, on_error="return"
            )
        for worker, version in versions.items():
            if not isinstance(version, OSError):  # a worker that has just gone
                check_version(fastglm.__version__, version, f"The worker at {worker}")
        self.processes = max(len(workers), 1)
        self.threads = max((w["nthreads"] for w in workers.values()), default=1)
        limit = min((w["memory_limit"] or 0 for w in workers.values()), default=0)
        self.memory = int(WORKER_SHARE * limit)
        self._seats = [
            address
            for thread in range(self.threads)
            for address, worker in workers.items()
            if thread < worker["nthreads"]
        ]

    def dealt(self, keys: list[Any]) -> AbstractContextManager[None]:
        """Within this, the tasks of these keys go to the workers in turn, if they can.

        What a task keeps stays on its worker, so an uneven deal would slow every later
        pass, and overrun that worker's budget.
        """
        seats = defaultdict(list, {k: [s] for k, s in zip(keys, cycle(self._seats))})
        return dask.annotate(workers=seats.__getitem__, allow_other_workers=True)

    def run(
        self,
        graph: dict[Any, Any],
        result: Any,
        hold: list[Any],
        watched: dict[Any, Callable[[], object]],
    ) -> tuple[Any, list[Any]]:
        """The value of the key `result`, and futures of the keys in `hold`."""
        keys = list(dict.fromkeys([result, *hold, *watched]))
        with transient():
            made = dict(zip(keys, self._client.get(graph, keys, sync=False)))
            self._futures |= made
            try:
                for key, tick in watched.items():
                    spare = key != result and key not in hold
                    made[key].add_done_callback(
                        lambda done, tick=tick, spare=spare: (
                            tick(),
                            spare and done.release(),
                        )
                    )
                return made[result].result(), [made[key] for key in hold]
            finally:
                self.release([made[key] for key in made.keys() - set(hold)])

    def release(self, futures: list[Any]) -> None:
        """Let the workers forget these values."""
        for future in futures:
            self._futures.pop(future.key, None)
            future.release()

    def close(self) -> None:
        """Release everything, also what a traceback still refers to."""
        self.release(list(self._futures.values()))
