"""The one place that sets Numba's options."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def _compiled(function: F, **options: Any) -> F:
    try:
        return cast(F, numba.njit(function, cache=True, **_OPTIONS, **options))
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return cast(F, numba.njit(function, **_OPTIONS, **options))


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
