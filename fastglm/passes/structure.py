"""Queries about which columns the rows can tell apart."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design, Product
from fastglm.design.rows import Rows
from fastglm.families import Family
from fastglm.families.base import MOVED
from fastglm.kernels.block import add_transposed, product
from fastglm.kernels.columns import join_levels
from fastglm.passes.derivatives import add_curvature, row_terms, weighted
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View


class Candidate(NamedTuple):
    """A direction that may separate: the rows that it moves by more than `by` recede."""

    direction: np.ndarray
    by: float


@dataclass(frozen=True, eq=False)
class Staying:
    """All rows but those that may be running off: that every one of the `candidates` has
    receding and, with a `depth`, whose loss has come that near to a perfect fit.
    """

    predictor: Predictor
    candidates: tuple[Candidate, ...] = ()
    depth: float | None = None

    def weights(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """1 for those that stay, and 1 for the others."""
        family, block = self.predictor.family, view.block(self.predictor.basis)
        out = family.sides(view.y) != 0
        if self.depth is not None:
            out &= row_terms(self.predictor, view)[1].loss() < self.depth
        for direction, by in self.candidates:
            out &= family.margins(view.y, product(block, direction))[0] > by
        return 1.0 - out, 1.0 * out

    def add(self, sums: Sums, view: View) -> None:
        """Count the others."""
        sums.add("leaving", self.weights(view)[1].sum())


@dataclass(frozen=True, eq=False)
class Squares:
    """`X'X`, or with `weights` as much of `X'WX` as gives each column's moments."""

    basis: Basis
    weights: bool = False

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        rows = weighted(
            np.ones((1, len(view.rows))), view.weight if self.weights else None
        )
        add_curvature(
            sums, "squares", view.block(self.basis), rows, 1, not self.weights
        )


@dataclass(frozen=True, eq=False)
class Obstacles:
    """For each column, the rows that it has, then those that bar each way to escape."""

    family: Family

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block = view.block()
        rows = np.vstack([np.ones(block.rows), self.family.obstacles(view.y)])
        out = sums.zeros("obstacles", (len(rows), block.width))
        add_transposed(block._replace(dense=block.dense[:0]), rows, out)


@dataclass(frozen=True, eq=False)
class Unsettled:
    """The information, at neutral predictors, of all that is not at a limit or receding."""

    predictor: Predictor
    candidate: Candidate | None = None

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        family, block = self.predictor.family, view.block(self.predictor.basis)
        eta = self.predictor.pushed(np.zeros((family.predictors, block.rows)), block)
        if self.candidate:
            move = product(block, self.candidate.direction)
            eta = family.push(
                eta, move, family.margins(view.y, move) > self.candidate.by
            )
        if len(eta) == 1:
            rows = (eta == 0).astype(float)
        else:
            rows = family.terms(view.y, eta, self.predictor.auxiliary).expected()
            rows[np.abs(rows) < 1e-40] = 0  # what a class at its limit has left
        add_curvature(sums, "unsettled", block, rows, len(eta))


@dataclass(frozen=True, eq=False)
class Margins:
    """How `direction` moves the rows that a candidate has receding, and the others."""

    predictor: Predictor
    candidate: Candidate
    direction: np.ndarray

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        family, block = self.predictor.family, view.block(self.predictor.basis)

        def margins(direction: np.ndarray) -> np.ndarray:
            return family.margins(view.y, product(block, direction))

        moves = margins(self.direction)
        open_ = np.ones(moves.shape, bool)
        for limit in self.predictor.limits:
            open_ &= margins(limit) <= MOVED
        receding = margins(self.candidate.direction) > self.candidate.by
        sums.add("max behind", np.max(-moves, where=open_ & receding, initial=-np.inf))
        sums.add("max noise", np.max(np.abs(moves), where=open_ & ~receding, initial=0))


@dataclass(frozen=True, eq=False)
class Unmoved:
    """The step that keeps the rows which a limit does not move."""

    design: Design
    basis: Basis
    limit: np.ndarray

    def __call__(self, rows: Rows) -> Rows:
        move = product(self.basis.apply(self.design.block(rows)), self.limit)[0]
        kept = np.flatnonzero(np.abs(move) <= MOVED)
        return rows if len(kept) == len(rows) else rows.take(kept)


class Forest:
    """Levels of two factors, joined wherever a row has both."""

    def __init__(self, parents: np.ndarray) -> None:
        self.parents = parents

    def copy(self) -> "Forest":
        """An independent forest."""
        return Forest(self.parents.copy())

    def __iadd__(self, other: "Forest") -> "Forest":
        join_levels(
            np.arange(len(other.parents), dtype=np.uint32),
            other.parents,
            0,
            self.parents,
        )
        return self

    def roots(self) -> np.ndarray:
        """The first level of each level's connected component."""
        roots = self.parents
        while not np.array_equal(roots, above := roots[roots]):
            roots = above
        return roots


@dataclass(frozen=True, eq=False)
class Links:
    """A `Forest` for each pair of products of factors, named by its place in `pairs`."""

    pairs: tuple[tuple[Product, Product], ...]

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block = view.block()
        codes = {
            start: block.codes[row, block.start : block.stop]
            for row, start, _ in block.slots
        }
        for at, (a, b) in enumerate(self.pairs):
            if str(at) not in sums:
                sums[str(at)] = Forest(np.arange(a.size + b.size, dtype=np.uint32))
            join_levels(codes[a.start], codes[b.start], a.size, sums[str(at)].parents)


@dataclass(frozen=True, eq=False)
class Nesting:
    """For each absorbed effect and cluster key, the range of the key within each level."""

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        rows = view.rows
        for effect in view.design.absorbed:
            codes = rows.codes[effect.factors[0], rows.window]
            for at in range(len(view.design.layout.inputs.clusters)):
                key, name = rows.keys[at, rows.window], f"max {effect.start} {at}"
                ends = sums.setdefault(name, np.zeros((2, effect.size), np.uint64))
                np.maximum.at(ends[0], codes, key)
                np.maximum.at(ends[1], codes, ~key)
