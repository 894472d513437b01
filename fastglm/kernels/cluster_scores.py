"""Sums of rows' scores by cluster, and the outer products of those sums."""

import numpy as np

from fastglm.jit import kernel
from fastglm.kernels.block import Block


def add_by_group(
    block: Block, score: np.ndarray, groups: np.ndarray, out: np.ndarray, at: int
) -> None:
    """Add `score * x` of each row to its group's row of `out`, from column `at` on."""
    _add_by_group(*block[:6], np.ascontiguousarray(score), groups, out, at)


@kernel
def _add_by_group(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    start: int,
    score: np.ndarray,
    groups: np.ndarray,
    out: np.ndarray,
    at: int,
) -> None:
    for r in range(len(score)):
        g, u, i = groups[r], score[r], start + r
        out[g, at] += u
        for j in range(len(dense)):
            out[g, at + 1 + j] += u * (numbers[dense[j], i] - centre[j])
        for s in range(len(slots)):
            value = u if slots[s, 2] < 0 else u * numbers[slots[s, 2], i]
            out[g, at + slots[s, 1] + codes[slots[s, 0], i]] += value


def packed(
    block: Block, score: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `score * x` as a sparse vector: its values, and its columns.

    Row `r` goes to row `indices[r]` of both. The values are those of the constant, the
    dense columns and the slots that multiply a number. The other slots are indicators,
    so their value is the constant's.
    """
    valued = int((block.slots[:, 2] >= 0).sum())
    values = np.empty((block.rows, 1 + len(block.dense) + valued))
    columns = np.empty((block.rows, len(block.slots)), np.uint16)
    _pack(*block[:6], np.ascontiguousarray(score), indices, values, columns)
    return values, columns


@kernel
def _pack(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    start: int,
    score: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
) -> None:
    shift = values.shape[1] - len(slots)
    for r in range(len(score)):
        to, u, i = indices[r], score[r], start + r
        values[to, 0] = u
        for j in range(len(dense)):
            values[to, 1 + j] = u * (numbers[dense[j], i] - centre[j])
        for s in range(len(slots)):
            columns[to, s] = slots[s, 1] + codes[slots[s, 0], i]
            if slots[s, 2] >= 0:
                values[to, shift + s] = u * numbers[slots[s, 2], i]


@kernel
def add_outer_products(
    values: np.ndarray,
    columns: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    leading: int,
    out: np.ndarray,
) -> None:
    """Add `s s'` to `out`, where `s` is the sum of a group's rows from `packed`.

    Group `g` has the rows `order[starts[g]:starts[g + 1]]`. Each product of two columns
    is added on one side of the diagonal only, so the caller adds the transpose.
    """
    slots = columns.shape[1]
    shift = values.shape[1] - slots
    place = np.zeros(len(out), np.uint32)  # of a column in the group's list, or 0
    which, sums = np.arange(len(out) + 1, dtype=np.uint32), np.zeros(len(out) + 1)
    for g in range(len(starts) - 1):
        size = leading
        for n in range(starts[g], starts[g + 1]):
            r = order[n]
            for j in range(leading):
                sums[j] += values[r, j]
            for s in range(slots):
                column = columns[r, s]
                new = place[column] == 0
                at = size if new else place[column]
                place[column], which[at] = at, column
                size += new
                sums[at] += values[r, shift + s if shift + s >= leading else 0]
        for a in range(size):
            row, u = which[a], sums[a]
            for b in range(a + 1):
                out[row, which[b]] += u * sums[b]
        for a in range(size):
            place[which[a]], sums[a] = 0, 0.0
