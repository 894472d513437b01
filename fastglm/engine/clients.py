"""Which Dask client a fit may use, and how a cluster's failures are reported."""

import os
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from fastglm.errors import ArgumentError, TransientError

CONNECT_SECONDS = 15
UUID_LENGTH, CLOCK_SEQUENCES = 36, 2**14  # of a version 1 UUID


def active_client() -> Any:
    """The current client, or None if there is none that this thread can wait for.

    `distributed` is not imported just to learn that.
    """
    distributed = sys.modules.get("distributed")
    if not distributed:
        return None
    try:
        client = distributed.default_client()
    except ValueError:
        return None
    if client.asynchronous or _inherited(client):
        return None
    # A worker's own client also shows in any thread that a task has started.
    on_worker = enclosing_worker() or client.id.startswith("Client-worker-")
    return None if on_worker and not _seceded() else client


def enclosing_worker() -> Any:
    """The Dask worker whose task is calling, or None."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed and distributed.get_worker()
    except ValueError:
        return None


def _seceded() -> bool:
    """Whether this task has given up its worker's thread, as in `worker_client()`."""
    from distributed.threadpoolexecutor import thread_state

    return not getattr(thread_state, "proceed", True)


def _inherited(client: Any) -> bool:
    """Whether a fork copied this client here, without the thread that serves it.

    A client's id ends in a UUID whose clock sequence is the id of the process that made
    it. A hook at the fork would not do, since fastglm may be imported only afterwards.
    """
    import psutil

    try:
        maker = uuid.UUID(client.id[-UUID_LENGTH:]).clock_seq
    except ValueError:
        return False
    if maker == os.getpid() % CLOCK_SEQUENCES:
        return False
    return any(maker == p.pid % CLOCK_SEQUENCES for p in psutil.Process().parents())


@contextmanager
def transient(client: Any = None) -> Iterator[None]:
    """Report a cluster's own failures as worth a retry."""
    from distributed import KilledWorker
    from distributed.client import ClosedClientError

    try:
        yield
    except KilledWorker as error:
        raise TransientError(
            "Workers kept dying on the same part of the data. If they ran out of memory, "
            "give them more (1 GB each is enough for most fits) or lower memory=. Their "
            "logs say more."
        ) from error
    except (CancelledError, ClosedClientError, OSError) as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise TransientError(f"The Dask cluster failed: {reason}") from error
    except (AttributeError, RuntimeError) as error:
        if client is None or client.status == "running":
            raise
        # A client that has closed drops its connection and its event loop.
        raise TransientError(
            "The Dask cluster failed: its client has closed."
        ) from error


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
