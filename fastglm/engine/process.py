"""Settings of the whole process, which hold only while fastglm is working."""

import ctypes
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

Setting = Callable[[], AbstractContextManager[object]]

# glibc's options, and the values that it would reach by itself.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_TRIM_BYTES, _MMAP_BYTES, _FIRST_MMAP_BYTES = 2**26, 2**25, 2**17


class _SharedSetting:
    """A setting that is made by the first of its overlapping users, and undone by the last."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._reset()
        if hasattr(os, "register_at_fork"):
            # A child lacks the threads that were using the setting or holding the lock.
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._undo, self._users = (
            threading.Lock(),
            ExitStack(),
            set[object](),
        )

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._setting())
            self._users.add(user := object())
        try:
            yield
        finally:
            with self._lock:
                self._users.discard(user)
                if not self._users:
                    self._undo.close()


def return_free_memory() -> None:
    """Have Python, Arrow and glibc give the memory that they no longer use to the system."""
    import pyarrow as pa

    gc.collect()
    pa.default_memory_pool().release_unused()
    if trim := _c_function("malloc_trim"):
        trim(0)


@cache
def _c_function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if os.name == "posix" else None


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def _one_blas_thread() -> AbstractContextManager[object]:
    """Hold BLAS to one thread, since its idle threads spin on the cores that a pass needs."""
    return _libraries().limit(limits=1, user_api="blas")


@contextmanager
def _reused_memory() -> Iterator[None]:
    """Let glibc reuse freed arrays on a Dask worker, as it does in any other process.

    Dask's nanny has it return each one to the system at once, so that every temporary
    array of a pass would fault its pages in again. That doubles the time.
    """
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    mallopt = _c_function("mallopt") if trim.isdigit() else None
    if mallopt:
        mallopt(_MMAP_THRESHOLD, _MMAP_BYTES)
        mallopt(_TRIM_THRESHOLD, _TRIM_BYTES)
    try:
        yield
    finally:
        if mallopt:
            mallopt(_MMAP_THRESHOLD, _FIRST_MMAP_BYTES)
            mallopt(_TRIM_THRESHOLD, int(trim))


one_blas_thread = _SharedSetting(_one_blas_thread)
reused_memory = _SharedSetting(_reused_memory)
