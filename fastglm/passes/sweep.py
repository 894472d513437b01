"""The one way to touch the rows: a pass, which answers queries with sums.

A job, such as a whole fit, is a generator that yields queries and is sent their sums.
So any number of jobs can advance together, each pass answering the queries of all.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.design.rows import Rows
from fastglm.engine import Store
from fastglm.errors import ConvergenceError
from fastglm.families import Family
from fastglm.kernels.block import Block
from fastglm.kernels.gram import Gram

T = TypeVar("T")

# A view is long enough to hide Python's cost, and small enough for the L3 cache.
VIEW_BYTES, LEAST_VIEW_ROWS, MOST_VIEW_ROWS = 2**23, 1024, 2**16
# With more queries in a pass, the tables of curves are not kept from view to view.
_MOST_QUERIES_WITH_TABLES = 8


class Sums(dict[str, Any]):
    """Named sums. A name that starts with `max` keeps the greatest value instead."""

    def add(self, name: str, value: Any) -> None:
        """Take in one more value."""
        if name not in self:
            self[name] = value
        elif name.startswith("max"):
            self[name] = np.maximum(self[name], value)
        else:
            self[name] += value

    def zeros(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The array of this name, for a kernel to add to."""
        if name not in self:
            self[name] = np.zeros(shape)
        return self[name]

    def shrink(self) -> None:
        """Free the working space of any cross products."""
        for value in self.values():
            if isinstance(value, Gram):
                value.shrink()

    def __sizeof__(self) -> int:
        return sum(value.__sizeof__() for value in self.values())


@np.errstate(all="ignore")  # a step too far overflows, and the search deals with it
def combine(results: Sequence[list[Sums]]) -> list[Sums]:
    """Add the answers of several parts, query by query, leaving the parts unchanged."""
    totals = [Sums() for _ in results[0]]
    for total, parts in zip(totals, zip(*results)):
        for part in parts:
            for name, value in part.items():
                fresh = name not in total and hasattr(value, "copy")
                total.add(name, value.copy() if fresh else value)
    return totals


class RowMask(Protocol):
    """Marks the rows that are in use. The data themselves never change."""

    def keeps(self, view: "View") -> np.ndarray:
        """True for each row in use."""


class View:
    """A few thousand rows as a pass sees them: design, response and weights."""

    def __init__(self, rows: Rows, design: Design, family: Family) -> None:
        self.rows, self.design, self.family = rows, design, family
        self.y, self.offset, self.weight, self.weights = design.layout.outcome(
            rows, family
        )
        self._blocks: dict[Basis | None, Block] = {}
        self._written_out: dict[Basis | None, Block] = {}
        self._masked: tuple[RowMask, View | None] | None = None

    def block(self, basis: Basis | None = None, width: int = 0) -> Block:
        """The design in working columns; with a `width` of 1, the constant alone."""
        if width == 1:
            rows, none = self.rows, np.zeros(0, np.intp)
            empty = (none, np.zeros(0), rows.codes, none.reshape(0, 3))
            return Block(rows.numbers, *empty, rows.start, rows.stop, 1)
        if basis not in self._blocks:
            if basis is None:
                made = self.design.tabulated_block(self.rows)
            elif basis.suits(self.block()):
                made = basis.apply(self.block())
            else:
                made = self.written_out(basis)
            self._blocks[basis] = made
        return self._blocks[basis]

    def written_out(self, basis: Basis | None = None) -> Block:
        """The same columns with no curve tabulated, for code that reads their entries."""
        if not self.block().tabulated:
            return self.block(basis)
        if basis not in self._written_out:
            self._written_out[basis] = (
                basis.apply(self.written_out())
                if basis
                else self.design.block(self.rows)
            )
        return self._written_out[basis]

    def masked(self, mask: RowMask | None) -> "View | None":
        """The view of the rows in use, or None if there are none."""
        if mask is None:
            return self
        if self._masked is None or self._masked[0] is not mask:
            kept = np.flatnonzero(mask.keeps(self))
            if len(kept) == len(self.rows):
                return self
            view = None
            if len(kept):
                view = View(self.rows.take(kept), self.design, self.family)
            self._masked = mask, view
        return self._masked[1]


def view_rows(design: Design, family: Family) -> int:
    """The number of rows to take at a time."""
    parameters = family.predictors + family.auxiliary
    numbers = design.row_values + 8 + 2 * parameters**2
    return min(max(VIEW_BYTES // (8 * numbers), LEAST_VIEW_ROWS), MOST_VIEW_ROWS)


def views(
    items: Iterator[Rows],
    design: Design,
    family: Family,
    size: int = 0,
    mask: RowMask | None = None,
) -> Iterator[View]:
    """The rows in use, in views of a size that suits the design unless one is given."""
    for item in items:
        for rows in item.pieces(size or view_rows(design, family)):
            if view := View(rows, design, family).masked(mask):
                yield view


class Query(Protocol):
    """Something to sum over rows."""

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""


Job = Generator[list[Query], list[Sums], T]


def ask(query: Query) -> Job[Sums]:
    """The job that needs one query's sums."""
    (sums,) = yield [query]
    return sums


def together(*jobs: Job[Any]) -> Job[list[Any]]:
    """Run jobs side by side in the same passes, and return all their results."""
    results: list[Any] = [None] * len(jobs)
    answers: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    while True:
        asked = {}
        for at, answer in answers.items():
            try:
                asked[at] = jobs[at].send(answer)
            except StopIteration as stop:
                results[at] = stop.value
        if not asked:
            return results
        sums = iter((yield [query for some in asked.values() for query in some]))
        answers = {at: [next(sums) for _ in some] for at, some in asked.items()}


@dataclass(frozen=True, eq=False)
class _Masked:
    """A query on the rows that a mask keeps."""

    query: Query
    mask: RowMask

    @property
    def hessian(self) -> bool:
        return getattr(self.query, "hessian", False)

    def add(self, sums: Sums, view: View) -> None:
        if kept := view.masked(self.mask):
            self.query.add(sums, kept)


def masked(job: Job[T], mask: RowMask | None) -> Job[T]:
    """The same job on the rows that a mask keeps."""
    return job if mask is None else wrapped(job, partial(_Masked, mask=mask))


def wrapped(job: Job[T], wrap: Callable[[Query], Query]) -> Job[T]:
    """The same job, with each of its queries wrapped in another."""
    try:
        queries = next(job)
        while True:
            queries = job.send((yield [wrap(query) for query in queries]))
    except StopIteration as stop:
        return stop.value


def at_most(passes: int, job: Job[T]) -> Job[T]:
    """The same job, which raises `ConvergenceError` if it needs more passes."""
    try:
        queries = next(job)
        for _ in range(passes):
            queries = job.send((yield queries))
    except StopIteration as stop:
        return stop.value
    raise ConvergenceError(f"The fit has not converged after {passes} passes.")


def _answer(
    design: Design, family: Family, queries: list[Query], items: Iterator[Rows]
) -> list[Sums]:
    answers = [Sums() for _ in queries]
    for view in views(items, design, family):
        for query, sums in zip(queries, answers):
            query.add(sums, view)
            if len(queries) > _MOST_QUERIES_WITH_TABLES and design.tensors:
                sums.shrink()
    for sums in answers:
        sums.shrink()
    return answers


@dataclass
class PassCount:
    """The passes made so far, those of them that summed a Hessian, and the most allowed."""

    passes: int = 0
    hessian_passes: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Sweeper:
    """Answers jobs from the rows of a store that its `mask` keeps."""

    store: Store
    design: Design
    family: Family
    mask: RowMask | None = None
    count: PassCount = field(default_factory=PassCount)

    def begin(self) -> str:
        """Count a pass that is about to start, and return its label."""
        count = self.count
        if count.most is not None and count.passes >= count.most:
            raise ConvergenceError(
                f"The fit has not converged after max_passes={count.most}. "
                "Raise max_passes, or leave it out."
            )
        count.passes += 1
        return f"Pass {count.passes}"

    def run(self, job: Job[T]) -> T:
        """The job's result."""
        job = masked(job, self.mask)
        try:
            queries = next(job)
            while True:
                label = self.begin()
                if any(getattr(query, "hessian", False) for query in queries):
                    self.count.hessian_passes += 1
                answer = partial(_answer, self.design, self.family, queries)
                queries = job.send(self.store.reduce(answer, combine, label))
        except StopIteration as stop:
            return stop.value
