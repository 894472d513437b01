"""Sums by value in bounded memory: a histogram that coarsens as it fills.

A value is a 64-bit key with the same order, and its bin is the key without its last
`shift` bits. The shift is the least that leaves at most `most` bins with rows in them.
So the bins follow the data's own scale and range, whatever the order of the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastglm.jit import kernel

_MAGNITUDE = np.int64(2**63 - 1)


def _mirrored(bits: np.ndarray) -> np.ndarray:
    return bits ^ ((bits >> 63) & _MAGNITUDE)


def float_keys(x: np.ndarray) -> np.ndarray:
    """Integers in the order of these floats."""
    return _mirrored((x + 0.0).view(np.int64))  # -0 is 0


def key_floats(keys: np.ndarray) -> np.ndarray:
    """The inverse of `float_keys`."""
    return _mirrored(keys).view(np.float64)


@dataclass(frozen=True, eq=False)
class Bins:
    """Bins in order, each with its least and greatest key and a column of `sums`."""

    most: int
    shift: int
    low: np.ndarray
    high: np.ndarray
    sums: np.ndarray

    def __len__(self) -> int:
        return len(self.low)

    def joined(self, groups: np.ndarray) -> "Bins":
        """One bin for each run of equal `groups`."""
        if not len(self):
            return self
        starts = np.flatnonzero(np.r_[True, groups[1:] != groups[:-1]])
        high = np.maximum.reduceat(self.high, starts)
        sums = np.add.reduceat(self.sums, starts, axis=1)
        return Bins(self.most, self.shift, self.low[starts], high, sums)

    def shares(self, weight: np.ndarray) -> np.ndarray:
        """The share of the weight that lies below the middle of each bin."""
        return (np.cumsum(weight) - weight / 2) / weight.sum()

    def quantiles(self, weight: np.ndarray, count: int) -> "Bins":
        """At most `count` runs of whole bins, of about equal weight."""
        return self.joined(np.minimum(self.shares(weight) * count, count - 1) // 1)


def merge_bins(parts: Sequence[Bins]) -> Bins:
    """The bins of all the parts' rows."""
    most, shift = parts[0].most, max(part.shift for part in parts)
    low = np.concatenate([part.low for part in parts])
    order = np.argsort(low)
    low = low[order]
    if len(low) > most:  # neighbours stay apart while their keys differ in a kept bit
        differences = (low[1:] ^ low[:-1]).view(np.uint64)
        shift = max(shift, int(np.partition(differences, -most)[-most]).bit_length())
    high = np.concatenate([part.high for part in parts])[order]
    sums = np.concatenate([part.sums for part in parts], axis=1)[:, order]
    return Bins(most, shift, low, high, sums).joined(low >> shift)


class Binner:
    """Collects rows into `Bins`, through a hash table."""

    def __init__(self, most: int, sums: int, shift: int = 0) -> None:
        self._most, self._shift, self._count = most, shift, 0
        self._slots = np.full(1 << (8 * most - 1).bit_length(), -1, np.int32)
        self._ends = np.empty((2 * most, 2), np.int64)
        self._sums = np.empty((2 * most, sums))

    def add(self, keys: np.ndarray, amounts: np.ndarray) -> None:
        """Take in rows, each with a key and a column of amounts."""
        amounts, done = np.ascontiguousarray(amounts), 0
        while (done := self._deposit(keys, amounts, done)) < len(keys):
            bins = self.bins()
            self._shift, self._count = bins.shift, 0
            self._slots[:] = -1
            self._deposit(bins.low, np.ascontiguousarray(bins.sums), 0)
            self._ends[: len(bins), 1] = bins.high

    def _deposit(self, keys: np.ndarray, amounts: np.ndarray, start: int) -> int:
        table = self._slots, self._ends, self._sums
        stop, self._count = _deposit(
            keys, amounts, start, self._shift, self._count, *table
        )
        return stop

    def bins(self) -> Bins:
        """The bins so far."""
        low, high = self._ends[: self._count].T
        sums = self._sums[: self._count].T
        return merge_bins([Bins(self._most, self._shift, low, high, sums)])


@kernel
def _deposit(
    keys: np.ndarray,
    amounts: np.ndarray,
    start: int,
    shift: int,
    count: int,
    slots: np.ndarray,
    ends: np.ndarray,
    sums: np.ndarray,
) -> tuple[int, int]:
    """Add rows until the table is full, and return the next row and the bins in use."""
    mask = len(slots) - 1
    for r in range(start, len(keys)):
        key = keys[r]
        name = key >> shift
        mixed = np.uint64(name ^ (name >> 32)) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(mixed >> np.uint64(40)) & mask
        while slots[slot] >= 0 and ends[slots[slot], 0] >> shift != name:
            slot = (slot + 1) & mask
        at = slots[slot]
        if at < 0:
            if count == len(ends):
                return r, count
            at = slots[slot] = count
            count += 1
            ends[at, 0] = ends[at, 1] = key
            sums[at] = 0.0
        ends[at, 0], ends[at, 1] = min(ends[at, 0], key), max(ends[at, 1], key)
        for j in range(len(amounts)):
            sums[at, j] += amounts[j, r]
    return len(keys), count
