"""Queries about how the levels of factors hang together."""

from dataclasses import dataclass

import numpy as np

from fastglm.design.matrix import Product
from fastglm.kernels.columns import join_levels
from fastglm.passes.sweep import Job, Sums, View, ask

Pair = tuple[Product, Product]


class UnionFind:
    """The levels of two factors, joined wherever a row has both."""

    def __init__(self, parents: np.ndarray) -> None:
        self.parents = parents

    def copy(self) -> "UnionFind":
        """An independent copy."""
        return UnionFind(self.parents.copy())

    def __iadd__(self, other: "UnionFind") -> "UnionFind":
        levels = np.arange(len(other.parents), dtype=np.uint32)
        join_levels(levels, other.parents, 0, self.parents)
        return self

    def components(self) -> np.ndarray:
        """The number of each level's connected component, or -1 for a level without rows."""
        roots = self.parents
        while not np.array_equal(roots, above := roots[roots]):
            roots = above
        joined = np.bincount(roots, minlength=len(roots)) > 1
        return np.where(joined, np.cumsum(joined) - 1, -1)[roots]


@dataclass(frozen=True, eq=False)
class _Joined:
    pairs: tuple[Pair, ...]

    def add(self, sums: Sums, view: View) -> None:
        block = view.block()
        codes = {
            start: block.codes[row, block.start : block.stop]
            for row, start, _ in block.slots
        }
        for at, (a, b) in enumerate(self.pairs):
            if str(at) not in sums:
                sums[str(at)] = UnionFind(np.arange(a.size + b.size, dtype=np.uint32))
            join_levels(codes[a.start], codes[b.start], a.size, sums[str(at)].parents)


def connected_components(pairs: list[Pair]) -> Job[list[np.ndarray]]:
    """For each pair of factors, the component of each level of the first, then the second."""
    if not pairs:
        return []
    sums = yield from ask(_Joined(tuple(pairs)))
    return [sums[str(at)].components() for at in range(len(pairs))]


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
