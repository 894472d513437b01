"""Several small factors as one, so that a row needs one look-up for all of them.

A bundle has a cell for each combination of its factors' levels. Spreading coefficients
over the cells, or gathering sums from them, is paid once for all the rows of a block.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastglm.jit import kernel

# A bundle's cells must stay in the processor's cache, and be few beside the rows.
MOST_CELLS, ROWS_PER_CELL, LEAST_ROWS = 8192, 6, 4096
# The kernels take this many slots of ones in one sweep of the rows.
SWEEP = 3


class Bundles(NamedTuple):
    """Some slots of ones as fewer `slots` over `cells` columns, and the `rest`.

    Each row of `members` is a slot's row of codes, its first column and its levels, then
    its bundle, that bundle's first cell, and the cells between two of its levels.
    """

    members: np.ndarray
    slots: np.ndarray
    cells: int
    rest: np.ndarray

    def codes(self, codes: np.ndarray, start: int, rows: int) -> np.ndarray:
        """Each row's cell in each bundle."""
        out = np.empty((len(self.slots), rows), np.uint16)
        _join(codes, start, self.members, out)
        return out

    def spread(self, coefficients: np.ndarray) -> np.ndarray:
        """For each cell, the sum of its levels' coefficients."""
        out = np.zeros((len(coefficients), self.cells))
        _spread(coefficients, self.members, out)
        return out

    def gather(self, sums: np.ndarray, out: np.ndarray) -> None:
        """Add each cell's sum to each of its levels. `sums` is used up."""
        _gather(sums, self.members, out)


def bundled(slots: np.ndarray, width: int, rows: int) -> Bundles | None:
    """The bundles that pay for this many rows, if any do."""
    if len(slots) < 2 or rows < LEAST_ROWS:
        return None
    most = min(MOST_CELLS, 1 << (rows // ROWS_PER_CELL).bit_length() >> 1)
    return _plan(tuple(map(tuple, slots.tolist())), width, most)


@lru_cache(64)
def _plan(slots: tuple[tuple[int, ...], ...], width: int, most: int) -> Bundles | None:
    edges = sorted({width, *(first for _, first, _ in slots)})
    levels = dict(zip(edges, np.diff(edges).tolist()))
    groups: list[list[int]] = []
    sizes = {at: levels[slot[1]] for at, slot in enumerate(slots) if slot[2] < 0}
    for at in sorted(sizes, key=lambda at: -sizes[at]):  # first fit, largest first
        for group in groups:
            if math.prod(sizes[other] for other in group) * sizes[at] <= most:
                group.append(at)
                break
        else:
            groups.append([at])
    groups = [group for group in groups if sizes[group[0]] <= most]
    large = len(sizes) - sum(map(len, groups))
    sweeps = math.ceil(len(groups) / SWEEP) + math.ceil(large / SWEEP)
    all_in_one = len(sizes) > 1 and len(groups) + large == 1
    if not (all_in_one or sweeps < math.ceil(len(sizes) / SWEEP)):
        return None
    members, joint, cells = [], [], 0
    for bundle, group in enumerate(groups):
        stride = 1
        for at in group:
            members.append((*slots[at][:2], sizes[at], bundle, cells, stride))
            stride *= sizes[at]
        joint.append((bundle, cells, -1))
        cells += stride
    rest = np.delete(np.array(slots, np.intp), np.concatenate(groups), axis=0)
    return Bundles(np.array(members, np.intp), np.array(joint, np.intp), cells, rest)


@kernel
def _join(codes: np.ndarray, start: int, members: np.ndarray, out: np.ndarray) -> None:
    for m in range(len(members)):
        own, cell = codes[members[m, 0], start:], out[members[m, 3]]
        stride = np.uint16(members[m, 5])
        if stride == 1:  # no earlier member of the bundle has several levels
            for r in range(len(cell)):
                cell[r] = own[r]
        else:
            for r in range(len(cell)):
                cell[r] += own[r] * stride


@kernel
def _spread(coefficients: np.ndarray, members: np.ndarray, out: np.ndarray) -> None:
    for v in range(len(out)):
        for m in range(len(members)):
            _, first, levels, _, at, stride = members[m]
            before = out[v, at : at + stride]
            for level in range(levels - 1, -1, -1):  # level 0 overwrites `before`
                b, after = coefficients[v, first + level], out[v, at + level * stride :]
                for c in range(stride):
                    after[c] = before[c] + b


@kernel
def _gather(sums: np.ndarray, members: np.ndarray, out: np.ndarray) -> None:
    for v in range(len(out)):
        for m in range(len(members) - 1, -1, -1):
            _, first, levels, _, at, stride = members[m]
            folded = sums[v, at : at + stride]
            for level in range(levels):
                cells, total = sums[v, at + level * stride :], 0.0
                for c in range(stride):
                    total += cells[c]
                out[v, first + level] += total
                for c in range(stride if level else 0):
                    folded[c] += cells[c]
