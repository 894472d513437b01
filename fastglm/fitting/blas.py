"""One BLAS thread while a fit runs.

The driver's matrices are small, and idle BLAS threads spin on the cores that the next
pass needs.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_restore = ExitStack()
_fits = 0


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def single_threaded() -> Iterator[None]:
    """The limit holds for the whole process, until the last of its fits has ended."""
    global _fits
    with _lock:
        if not _fits:
            _restore.enter_context(_controller().limit(limits=1, user_api="blas"))
        _fits += 1
    try:
        yield
    finally:
        with _lock:
            _fits -= 1
            if not _fits:
                _restore.close()
