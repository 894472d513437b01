"""Values kept on a worker, and how they survive Dask's own spilling.

A worker short of memory pickles its values to disk. Pickling rows that are on disk already
would first read them all into memory, and kill the worker. So such a value stays in the
process, and Dask gets only its key to write. Between workers it travels whole.
"""

import io
import pickle
import threading
import time
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from dask.sizeof import sizeof
from distributed import Worker, get_worker
from distributed.protocol import dask_deserialize, dask_serialize

from fastglm.spill import SpillFile

SWEEP_SECONDS = 0.5  # between looks for values that Dask has forgotten

_pinned: dict[Any, "Kept"] = {}
_lock = threading.Lock()


@dataclass(frozen=True, eq=False, repr=False)
class Kept:
    """A task's value, with that task's key."""

    key: Any
    value: Any

    def __sizeof__(self) -> int:
        return sizeof(self.value)


def keep(value: Any) -> Kept:
    """Wrap a value as the result of the running task."""
    return Kept(get_worker().get_current_task(), value)


class _DiskFinder(pickle.Pickler):
    """Walks a value as pickling would, but stops at each spill file."""

    found = False

    def persistent_id(self, member: Any) -> int | None:
        if isinstance(member, SpillFile):
            self.found |= member.on_disk
            return 0
        # Plain pickle would refuse a lambda or a local class.
        return 0 if isinstance(member, FunctionType | type) else None


def _is_partly_on_disk(value: Any) -> bool:
    finder = _DiskFinder(io.BytesIO(), 5, buffer_callback=lambda buffer: None)
    finder.dump(value)
    return finder.found


@dask_serialize.register(Kept)  # type: ignore[untyped-decorator]
def _pin(kept: Kept, context: Any = None) -> tuple[dict[str, Any], list[bytes]]:
    if context or not _is_partly_on_disk(kept.value):  # only a connection has a context
        raise NotImplementedError  # so Dask pickles it
    with _lock:
        if not _pinned:
            threading.Thread(target=_sweep, name="fastglm-sweep", daemon=True).start()
        _pinned[kept.key] = kept
    return {}, [pickle.dumps(kept.key)]


@dask_deserialize.register(Kept)  # type: ignore[untyped-decorator]
def _find(header: dict[str, Any], frames: list[bytes]) -> Kept:
    return _pinned[pickle.loads(frames[0])]


def _sweep() -> None:
    """Drop each pinned value once no worker has its key, and end with the last."""
    missed: set[Any] = set()
    while True:
        time.sleep(SWEEP_SECONDS)
        with _lock:
            keys = list(_pinned)
        stores = [worker.data for worker in list(Worker._instances)]
        missing = {key for key in keys if not any(key in data for data in stores)}
        with _lock:
            # A key on its way between memory and disk may be missed, but not twice.
            for key in missing & missed:
                del _pinned[key]
            if not _pinned:
                return
        missed = missing - missed
