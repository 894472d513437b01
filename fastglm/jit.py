"""The one place that sets Numba's options."""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


# From a full or forbidden folder, and from a file that a crash cut short.
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)


class _OptionalCache(FunctionCache):
    """Numba's disk cache, except that a kernel is simply compiled when the cache fails."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(*_CACHE_ERRORS):
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except _CACHE_ERRORS:
            # The index is written first, so it may now name an older kernel's file.
            with suppress(OSError):
                os.remove(self._cache_file._index_path)


def _compiled(function: F, **options: Any) -> F:
    compiled = numba.njit(function, **_OPTIONS, **options)
    # This is what cache=True does, with Numba's own class. If no folder is writable, each
    # process compiles for itself.
    with suppress(RuntimeError, OSError):
        compiled._cache = _OptionalCache(function)
    return cast(F, compiled)


def kernel(function: F) -> F:
    """Compile a serial loop whose sums may be reordered, so that it can use SIMD.

    `nnan` and `ninf` stay off, since they would hide invalid values. The disk cache
    misses a change to a callee in another file, so kernels call only their own file's.
    """
    return _compiled(function, fastmath={"reassoc", "contract", "nsz"})


def ordered_kernel(function: F) -> F:
    """Compile a serial loop whose arithmetic must keep its written order."""
    return _compiled(function, fastmath={"contract"})


def inlined(function: F) -> F:
    """Compile a scalar step into its callers' loops, so that they stay vectorised."""
    return _compiled(function, fastmath={"contract"}, forceinline=True)
