"""Queries about how the levels of factors hang together."""

from dataclasses import dataclass

import numpy as np

from fastglm.design.matrix import Design, Product
from fastglm.expressions.arrays import wrap
from fastglm.kernels.columns import join_levels
from fastglm.kernels.edges import widen_ranges
from fastglm.kernels.groups import group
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
class _KeyRanges:
    """For each of some factors and each cluster key, the key's range within each level."""

    factors: frozenset[int]

    def add(self, sums: Sums, view: View) -> None:
        rows, design = view.rows, view.design
        for factor in self.factors:
            for at in range(len(design.layout.inputs.clusters)):
                if (name := f"max {factor} {at}") not in sums:
                    sums[name] = np.zeros((design.factors[factor].size, 2), np.uint64)
                codes, keys = (
                    rows.codes[factor, rows.window],
                    rows.keys[at, rows.window],
                )
                widen_ranges(codes, keys, sums[name])


def unnested_effects(design: Design) -> Job[int]:
    """The parameters that absorbed effects cost in a clustered covariance, as in fixest.

    The constant costs one, and each level but the first of a factor that is nested in no
    cluster key. Every slope costs one.
    """
    clusters = design.layout.inputs.clusters
    count, keys = int(design.formula.absorbs_intercept), range(len(clusters))
    names = {key.name for key in clusters}
    effects = [p for p in design.absorbed if design.effect_name(p) not in names]
    if not effects:
        return count
    sums = yield from ask(_KeyRanges(frozenset(p.factors[0] for p in effects)))
    for effect in effects:
        ranges = [sums[f"max {effect.factors[0]} {at}"].T for at in keys]
        seen = (ranges[0][0] | ranges[0][1]) > 0
        if effect.numbers:
            count += int(seen.sum())
        elif not any((top == ~bottom)[seen].all() for top, bottom in ranges):
            count += int(seen.sum()) - 1
    return count


@dataclass(frozen=True, eq=False)
class _Codes:
    effects: tuple[Product, ...]

    def add(self, sums: Sums, view: View) -> None:
        factors = [effect.factors[0] for effect in self.effects]
        sums.add("codes", [view.rows.codes[factors, view.rows.window]])


def are_tied(factor: Product, others: list[Product]) -> Job[bool]:
    """Whether rows that differ only in a factor connect all its levels.

    Then no change in the others' effects can make up for a difference between its levels.
    This holds its rows' codes at once, so it is for a sample.
    """
    sums = yield from ask(_Codes((factor, *others)))
    own, *codes = np.hstack(sums["codes"])
    cells = group([wrap(column) for column in codes], len(own))
    forest = UnionFind(np.arange(factor.size + cells.groups, dtype=np.uint32))
    join_levels(own.astype(np.uint32), cells.codes, factor.size, forest.parents)
    return not forest.components()[: factor.size].any()
