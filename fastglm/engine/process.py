"""Settings of the whole process, which hold only while fastglm is working."""

import ctypes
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


def _shared(setting: Setting) -> Setting:
    """The setting, made by the first of its overlapping users and undone by the last."""
    lock, undo, users = threading.Lock(), ExitStack(), set[object]()

    @contextmanager
    def use() -> Iterator[None]:
        with lock:
            if not users:
                undo.enter_context(setting())
            users.add(user := object())
        try:
            yield
        finally:
            with lock:
                users.remove(user)
                if not users:
                    undo.close()

    return use


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def _one_blas_thread() -> AbstractContextManager[object]:
    """The driver's matrices are small, and idle BLAS threads spin on a pass's cores."""
    return _libraries().limit(limits=1, user_api="blas")


@contextmanager
def _reused_memory() -> Iterator[None]:
    """Dask's nanny has glibc return every freed array at once, so that each temporary of
    a pass would fault its pages in again. That doubles the time.
    """
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    usable = trim.isdigit() and os.name == "posix"
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if usable else None
    if mallopt:
        mallopt(_MMAP_THRESHOLD, _MMAP_BYTES)
        mallopt(_TRIM_THRESHOLD, _TRIM_BYTES)
    try:
        yield
    finally:
        if mallopt:
            mallopt(_MMAP_THRESHOLD, _FIRST_MMAP_BYTES)
            mallopt(_TRIM_THRESHOLD, int(trim))


one_blas_thread, reused_memory = _shared(_one_blas_thread), _shared(_reused_memory)
