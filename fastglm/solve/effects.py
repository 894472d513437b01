"""What absorbed effects cost in degrees of freedom, and what they leave undetermined."""

from itertools import combinations

import numpy as np

from fastglm.design.matrix import Design
from fastglm.passes.components import connected_components
from fastglm.passes.sweep import Job

# A row of two levels from neighbouring components moves this far along a null direction.
_UNDETERMINED = 1e3

Components = dict[tuple[int, int], np.ndarray]


def absorbed_components(design: Design) -> Job[Components]:
    """For each pair of absorbed factors, the connected component of each of their levels."""
    effects = design.absorbed
    pairs = list(combinations(range(len(effects)), 2))
    found = yield from connected_components(
        [(effects[a], effects[b]) for a, b in pairs]
    )
    return dict(zip(pairs, found))


def effects_rank(levels: list[int], components: Components) -> int:
    """The degrees of freedom of factors with this many `levels` in use.

    That is all the levels, less the connected components of the first two factors, less
    one for each further factor. A factor that another refines counts nothing.
    """
    counts, coarse = {}, set()
    for (a, b), parts in components.items():
        counts[a, b] = int(parts.max()) + 1
        if counts[a, b] in (levels[a], levels[b]):
            coarse.add(b if counts[a, b] == levels[b] else a)
    kept = [at for at in range(len(levels)) if at not in coarse]
    shared = counts[kept[0], kept[1]] + len(kept) - 2 if len(kept) > 1 else 0
    return sum(levels[at] for at in kept) - shared


def null_directions(design: Design, components: Components) -> list[np.ndarray]:
    """For each pair of factors that falls apart, a direction that changes no fitted row.

    It moves exactly the rows whose two levels lie in different components.
    """
    found = []
    for (a, b), parts in components.items():
        if parts.max() > 0:
            first, second = design.absorbed[a], design.absorbed[b]
            direction = np.zeros(design.width)
            direction[first.span] = _UNDETERMINED * parts[: first.size]
            direction[second.span] = -_UNDETERMINED * parts[first.size :]
            found.append(direction)
    return found
