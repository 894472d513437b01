"""Sums of rows' scores by key, and the outer products of those sums."""

import numpy as np

from fastglm.jit import kernel
from fastglm.kernels.block import Block


class Groups:
    """Numbers 64-bit hashes from 0, in the order in which they first appear."""

    def __init__(self) -> None:
        self.count = 0
        self._keys = np.empty(0, np.uint64)
        self._table = np.zeros(1, np.uint32)

    @property
    def keys(self) -> np.ndarray:
        """The distinct hashes."""
        return self._keys[: self.count]

    def number(self, keys: np.ndarray) -> np.ndarray:
        """The number of each hash."""
        if self.count + len(keys) > len(self._keys):
            known, size = self.keys, 1 << (self.count + len(keys)).bit_length()
            self._keys, self._table = (
                np.empty(size, np.uint64),
                np.zeros(2 * size, np.uint32),
            )
            self.count = 0
            self.number(known)
        out = np.empty(len(keys), np.uint32)
        self.count = _number(keys, self._table, self._keys, self.count, out)
        return out


@kernel
def _number(
    keys: np.ndarray, table: np.ndarray, known: np.ndarray, count: int, out: np.ndarray
) -> int:
    """Open addressing. `table` holds each key's number plus one, and 0 where it is free."""
    mask, one = np.uint64(len(table) - 1), np.uint64(1)
    for r in range(len(keys)):
        at = keys[r] & mask
        while table[at] and known[table[at] - 1] != keys[r]:
            at = (at + one) & mask
        if not table[at]:
            known[count] = keys[r]
            count += 1
            table[at] = count
        out[r] = table[at] - 1
    return count


def grouped(groups: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each row goes when rows are sorted by group, and where each group starts."""
    indices, starts = np.empty(len(groups), np.uint32), np.zeros(count + 2, np.intp)
    _counting_sort(groups, starts, indices)
    return indices, starts[:-1]


@kernel
def _counting_sort(groups: np.ndarray, starts: np.ndarray, indices: np.ndarray) -> None:
    for r in range(len(groups)):
        starts[groups[r] + 2] += 1
    for g in range(2, len(starts)):
        starts[g] += starts[g - 1]
    for r in range(len(groups)):
        indices[r] = starts[groups[r] + 1]
        starts[groups[r] + 1] += 1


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
    """Each row's `score * x` in the row `places[r]`: its values, and its sparse columns.

    The values are those of the constant, the dense columns and the slots that have any.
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
    """Add `s s'` for the sum `s` of each group of packed rows, touching no zeros.

    Each product goes once, to either side of the diagonal.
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
