"""Coefficients that are known. To a search they are an offset, and to nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastglm.kernels.block import product
from fastglm.passes.sweep import Job, Query, RowMask, Sums, Sweeper, T, View, wrapped


class _ShiftedView(View):
    """A view whose offset includes the plain columns times the `fixed` coefficients."""

    def __init__(self, view: View, fixed: np.ndarray) -> None:
        vars(self).update(vars(view))  # the two share their blocks
        self._view, self._fixed = view, fixed
        (known,) = product(view.block(), fixed)
        self.offset = known if view.offset is None else known + view.offset

    def masked(self, mask: RowMask | None) -> View | None:
        kept = self._view.masked(mask)
        return kept and _ShiftedView(kept, self._fixed)


@dataclass(frozen=True, eq=False)
class _Shifted:
    query: Query
    fixed: np.ndarray

    @property
    def hessian(self) -> bool:
        return getattr(self.query, "hessian", False)

    def add(self, sums: Sums, view: View) -> None:
        self.query.add(sums, _ShiftedView(view, self.fixed))


def shifted(job: Job[T], fixed: np.ndarray) -> Job[T]:
    """The same job, with the plain columns times one row of coefficients in the offset."""
    wrap: Callable[[Query], Query] = partial(_Shifted, fixed=fixed)
    return wrapped(job, wrap)


@dataclass(frozen=True)
class ShiftedSweeper(Sweeper):
    """Runs every job `shifted` by the `fixed` coefficients."""

    fixed: np.ndarray = field(kw_only=True)

    def run(self, job: Job[T]) -> T:
        """The job's result."""
        return super().run(shifted(job, self.fixed))
