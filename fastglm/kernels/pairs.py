"""The products of different slots in `X'WX`: a table of weights for each pair of factors."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastglm.jit import kernel
from fastglm.kernels.block import Block

# Rows of a table that are mirrored at a time, so that they are read from the cache.
_PANEL = 128


class PairLayout(NamedTuple):
    """Where the products of slots lie in one flat array of this `size`.

    Slots whose columns overlap form a band. Each of the `bands` is its first column, its
    last plus one, the number of sparse columns that it meets, and where its table begins.
    So a factor has no table with itself, and two factors have one, not two.

    Slot `a` with code `c` meets sparse column `j` at `rows[a, 0] + c * rows[a, 1] + j`.
    """

    bands: tuple[tuple[int, int, int, int], ...]
    rows: np.ndarray
    size: int

    def add_to(self, sums: np.ndarray, out: np.ndarray) -> None:
        """Add the products to both sides of `out`, the matrix of the sparse columns."""
        for start, stop, reach, at in self.bands:
            table = sums[at : at + (stop - start) * reach].reshape(stop - start, reach)
            out[start:stop, :reach] += table
            for first in range(0, len(table), _PANEL):
                panel = table[first : first + _PANEL]
                out[:reach, start + first : start + first + len(panel)] += panel.T


def pair_layout(block: Block) -> PairLayout:
    """The layout for a block's slots."""
    leading = 1 + len(block.dense)
    spans = zip(block.slots[:, 1].tolist(), block.slot_stops())
    return _layout(tuple((start - leading, stop - leading) for start, stop in spans))


@lru_cache(16)
def _layout(spans: tuple[tuple[int, int], ...]) -> PairLayout:
    # A slot is multiplied by those before it.
    reaches = np.maximum.accumulate([0, *(stop for _, stop in spans)]).tolist()
    groups: list[list[int]] = []
    end = 0
    for slot in sorted(range(len(spans)), key=lambda slot: spans[slot]):
        if spans[slot][0] >= end:
            groups.append([])
        groups[-1].append(slot)
        end = max(end, spans[slot][1])
    bands, rows, size = [], np.zeros((len(spans), 2), np.intp), 0
    for group in groups:
        start, stop = spans[group[0]][0], max(spans[slot][1] for slot in group)
        reach = reaches[max(group)]
        for slot in group:
            rows[slot] = size + (spans[slot][0] - start) * reach, reach
        bands.append((start, stop, reach, size))
        size += (stop - start) * reach
    return PairLayout(tuple(bands), rows, size)


@kernel
def add_pairs(
    numbers: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    start: int,
    weights: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each product of two slots once. Their columns count from the first sparse one."""
    for v in range(len(weights)):
        w = weights[v]
        for a in range(1, len(slots)):
            left, stride = codes[slots[a, 0], start:], np.uint64(rows[a, 1])
            sums, b = out[v, rows[a, 0] :], 0
            while b < a:
                c0, t0 = codes[slots[b, 0], start:], sums[slots[b, 1] :]
                if slots[a, 2] >= 0:
                    x = numbers[slots[a, 2], start:]
                    z = numbers[slots[b, 2], start:] if slots[b, 2] >= 0 else x
                    both = slots[b, 2] >= 0
                    for r in range(len(w)):
                        value = w[r] * x[r] * (z[r] if both else 1.0)
                        t0[left[r] * stride + c0[r]] += value
                    b += 1
                elif b + 2 < a:
                    c1, t1 = codes[slots[b + 1, 0], start:], sums[slots[b + 1, 1] :]
                    c2, t2 = codes[slots[b + 2, 0], start:], sums[slots[b + 2, 1] :]
                    for r in range(len(w)):
                        value, i = w[r], left[r] * stride
                        j0, j1, j2 = i + c0[r], i + c1[r], i + c2[r]
                        t0[j0] += value
                        t1[j1] += value
                        t2[j2] += value
                    b += 3
                else:
                    for r in range(len(w)):
                        t0[left[r] * stride + c0[r]] += w[r]
                    b += 1
