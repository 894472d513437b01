"""One way to touch the rows: queries that share a pass.

A solver is a generator that yields a query and is sent its sums. So any number of
solvers advance together, each pass answering one query from each.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.design.rows import Rows
from fastglm.engine import Scan, Split
from fastglm.errors import ConvergenceError
from fastglm.families import Family
from fastglm.kernels.block import Block

T = TypeVar("T")

# A view is long enough to hide Python's cost, and small enough for the L3 cache.
VIEW_BYTES, LEAST_VIEW_ROWS, MOST_VIEW_ROWS = 2**23, 1024, 2**16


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

    def __sizeof__(self) -> int:
        return sum(value.__sizeof__() for value in self.values())


def combine(results: Sequence[list[Sums]]) -> list[Sums]:
    """Add the answers of several parts, query by query, leaving the parts unchanged."""
    totals = [Sums() for _ in results[0]]
    for total, parts in zip(totals, zip(*results)):
        for part in parts:
            for name, value in part.items():
                fresh = name not in total and hasattr(value, "copy")
                total.add(name, value.copy() if fresh else value)
    return totals


class View:
    """Some settled rows as a pass sees them: design, response and weights."""

    def __init__(self, rows: Rows, design: Design, family: Family) -> None:
        self.rows, self.design = rows, design
        self.y, self.offset, self.weight, self.weights = design.layout.outcome(
            rows, family
        )
        self.shared: dict[Any, Any] = {}

    def block(self, basis: Basis | None = None, width: int = 0) -> Block:
        """The design in working columns; with a `width` of 1, the constant alone."""
        if width == 1:
            rows, none = self.rows, np.zeros(0, np.intp)
            empty = (none, np.zeros(0), rows.codes, none.reshape(0, 3))
            return Block(rows.numbers, *empty, rows.start, rows.stop, 1)
        if basis not in self.shared:
            made = basis.apply(self.block()) if basis else self.design.block(self.rows)
            self.shared[basis] = made
        return self.shared[basis]


def view_rows(design: Design, family: Family) -> int:
    """The number of rows to take at a time."""
    numbers = design.leading + len(design.factors) + 8 + 2 * family.predictors**2
    return min(max(VIEW_BYTES // (8 * numbers), LEAST_VIEW_ROWS), MOST_VIEW_ROWS)


def views(
    items: Iterator[Rows], design: Design, family: Family, size: int = 0
) -> Iterator[View]:
    """The rows in views of a size that suits the design, unless one is given."""
    for item in items:
        for rows in item.pieces(size or view_rows(design, family)):
            yield View(rows, design, family)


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


def _answer(
    design: Design, family: Family, queries: list[Query], items: Iterator[Rows]
) -> list[Sums]:
    answers = [Sums() for _ in queries]
    for view in views(items, design, family):
        for query, sums in zip(queries, answers):
            query.add(sums, view)
    return answers


@dataclass
class Sweeper:
    """Answers jobs from some rows, and counts the passes.

    After `spill_after` reads, the rows that the cache cannot hold go to disk.
    """

    store: Scan | Split
    design: Design
    family: Family
    max_passes: int | None = None
    spill_after: int | None = None
    passes: int = field(default=0, init=False)
    hessian_passes: int = field(default=0, init=False)

    def begin(self) -> str:
        """Count a pass that is about to start, and return its label."""
        if self.max_passes is not None and self.passes >= self.max_passes:
            raise ConvergenceError(
                f"The fit has not converged after max_passes={self.max_passes}. "
                "Raise max_passes, or leave it out."
            )
        store = self.store
        if isinstance(store, Scan) and store.reads == self.spill_after:
            store.spill()
        self.passes += 1
        return f"Pass {self.passes}"

    def run(self, job: Job[T]) -> T:
        """The job's result."""
        try:
            queries = next(job)
            while True:
                label = self.begin()
                self.hessian_passes += any(getattr(q, "hessian", 0) for q in queries)
                answer = partial(_answer, self.design, self.family, queries)
                queries = job.send(self.store.reduce(answer, combine, label))
        except StopIteration as stop:
            return stop.value
