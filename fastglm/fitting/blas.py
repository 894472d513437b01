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
_fits: set[object] = set()


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def single_threaded() -> Iterator[None]:
    """The limit holds for the whole process, until the last of its fits has ended."""
    with _lock:
        if not _fits:
            _restore.enter_context(_controller().limit(limits=1, user_api="blas"))
        _fits.add(fit := object())
    try:
        yield
    finally:
        with _lock:
            _fits.remove(fit)
            if not _fits:
                _restore.close()
