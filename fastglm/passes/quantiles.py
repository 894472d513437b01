"""What curves and bands learn from all the rows: moments and exact quantiles.

A coded number's come from the counts of its values, with no pass. For the others, the
pilot brackets each quantile, and one pass counts the values below each bracket and
collects those inside. A bracket that missed, or held too many, takes another pass.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fastglm.design.curves import Curve
from fastglm.design.layout import VariableLayout
from fastglm.design.rows import Rows
from fastglm.engine import Store
from fastglm.passes.survey import ValueCounts
from fastglm.passes.sweep import Sums, combine

# Distinct values that the brackets of one variable may collect, and the bins that an
# overfull bracket is cut into instead.
MOST_VALUES = 2**21
BINS = 4096


class Bracket(NamedTuple):
    """The values of the number in `row` from `low` to `high`, both included."""

    row: int
    low: float
    high: float


class Contents:
    """A bracket's values with their counts or, once too many, its histogram."""

    def __init__(self, bracket: Bracket, limit: int) -> None:
        self._bracket, self._limit = bracket, limit
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._size, self.binned = 0, False

    def copy(self) -> "Contents":
        """Independent contents."""
        other = Contents(self._bracket, self._limit)
        other += self
        return other

    def __iadd__(self, other: "Contents") -> "Contents":
        self.binned |= other.binned
        for part in other._parts:
            self.add(*part)
        return self

    def add(self, values: np.ndarray, counts: np.ndarray) -> None:
        """Take in more values."""
        self._parts.append((values, counts))
        self._size += len(values)
        if self._size > 2 * self._limit:
            self.sorted()

    def sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values, or the lower edges of the bins, and their counts."""
        values, counts = map(np.concatenate, zip(*self._parts))
        distinct, codes = np.unique(values, return_inverse=True)
        self.binned |= len(distinct) > self._limit
        if self.binned:
            distinct = self.edges()
            codes = distinct.searchsorted(values, "right") - 1
        self._parts = [(distinct, np.bincount(codes, counts, len(distinct)))]
        self._size = len(distinct)
        return self._parts[0]

    def edges(self) -> np.ndarray:
        """The lower edges of the bins."""
        return np.unique(np.linspace(self._bracket.low, self._bracket.high, BINS))


@dataclass(frozen=True)
class _BracketPass:
    """Sums the ranges of some numbers, their curves' products and their brackets."""

    layout: VariableLayout
    ranged: tuple[int, ...]
    brackets: tuple[Bracket, ...]
    curves: Mapping[int, Curve]
    limit: int

    def __call__(self, items: Iterator[Rows]) -> list[Sums]:
        sums = Sums()
        wanted = {*self.ranged, *self.curves, *(b.row for b in self.brackets)}
        for rows in (piece for item in items for piece in item.pieces(2**16)):
            numbers = {row: rows.number(row) for row in wanted}
            counts = np.ones(len(rows)) * self.layout.weights(rows).frequency
            sums.add("count", counts.sum())
            for row in self.ranged:
                sums.add(
                    f"max {row}", np.array([-numbers[row].min(), numbers[row].max()])
                )
            for row, curve in self.curves.items():
                sums.add(f"gram {row}", _gram(curve, numbers[row], counts))
            for at, (row, low, high) in enumerate(self.brackets):
                below = numbers[row] < low
                sums.add(f"below {at}", np.einsum("i,i", below, counts))
                inside = np.flatnonzero(~below & (numbers[row] <= high))
                found = sums.setdefault(
                    f"in {at}", Contents(self.brackets[at], self.limit)
                )
                found.add(numbers[row][inside], counts[inside])
        return [sums]


def _first_brackets(
    pilot: Rows, layout: VariableLayout, row: int, levels: np.ndarray
) -> list[Bracket]:
    """Five standard errors of the pilot's rank on either side of each quantile."""
    weight = np.ones(len(pilot)) * layout.weights(pilot).frequency
    weight *= 1 if pilot.sampling_weight is None else pilot.sampling_weight
    order = np.argsort(pilot.number(row))
    x, ranks = pilot.number(row)[order], np.cumsum(weight[order]) / weight.sum()
    effective = weight.sum() ** 2 / (weight**2).sum()
    reach = 5 * np.sqrt(levels * (1 - levels) / effective) + 2 / effective
    low, high = (x[ranks[:-1].searchsorted(levels + s * reach)] for s in (-1, 1))
    return [Bracket(row, *ends) for ends in zip(low.tolist(), high.tolist())]


def _locate(
    sums: Sums, at: int, bracket: Bracket, rank: float, ends: np.ndarray
) -> Bracket:
    """A narrower or another bracket for the value of this rank, counted from 0."""
    row, low, high = bracket
    contents, below = sums[f"in {at}"], sums[f"below {at}"]
    values, counts = contents.sorted()
    if rank < below:
        return Bracket(row, ends[0], np.nextafter(low, -np.inf))
    index = int((below + np.cumsum(counts)).searchsorted(rank, "right"))
    if index == len(values):
        return Bracket(row, min(np.nextafter(high, np.inf), ends[1]), ends[1])
    if not contents.binned or index == len(values) - 1:
        return Bracket(row, values[index], values[index])
    return Bracket(row, values[index], np.nextafter(values[index + 1], -np.inf))


class Learned(NamedTuple):
    """By the row of the number: its quantiles, or the sums of its curve's products."""

    quantiles: dict[int, np.ndarray]
    grams: dict[int, np.ndarray]


def learn(
    store: Store,
    layout: VariableLayout,
    pilot: Rows,
    levels: Mapping[int, np.ndarray],
    curves: Mapping[int, Curve],
    counted: Mapping[int, ValueCounts],
) -> Learned:
    """NumPy's default quantiles at `levels`, which run from 0 to 1, with rows repeated
    by their frequencies, and the Gram matrices of `curves`.

    `counted` has the values of the numbers that need no pass.
    """
    learned = Learned({}, {})
    if others := {row: some for row, some in levels.items() if row not in counted}:
        their_curves = {row: curves[row] for row in others if row in curves}
        learned = _by_passes(store, layout, pilot, others, their_curves)
    for row in levels.keys() & counted.keys():
        values, counts = counted[row]
        learned.quantiles[row] = _of_counts(values, counts, levels[row])
        if row in curves:
            learned.grams[row] = _gram(curves[row], values, counts)
    return learned


def _of_counts(
    values: np.ndarray, counts: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    spots, ends = levels[1:-1] * max(counts.sum() - 1, 0), np.cumsum(counts)[:-1]
    low, high = (
        values[ends.searchsorted(rank, "right")]
        for rank in (np.floor(spots), np.ceil(spots))
    )
    return np.r_[values[0], low + (high - low) * (spots - np.floor(spots)), values[-1]]


def _gram(curve: Curve, x: np.ndarray, counts: np.ndarray) -> np.ndarray:
    columns = curve.columns(x)
    return np.einsum("ir,jr->ij", columns * counts, columns)


def _by_passes(
    store: Store,
    layout: VariableLayout,
    pilot: Rows,
    levels: Mapping[int, np.ndarray],
    curves: Mapping[int, Curve],
) -> Learned:
    wanted = [(row, p) for row, some in levels.items() for p in some[1:-1]]
    first = [
        bracket
        for row, some in levels.items()
        for bracket in _first_brackets(pilot, layout, row, some[1:-1])
    ]
    limit = max(MOST_VALUES // max(len(wanted), 1), 2 * BINS)
    read = partial(_read, store, layout, limit)
    head = sums = read(tuple(levels), first, curves)
    ends = {row: head[f"max {row}"] * [-1, 1] for row in levels}
    # Each quantile lies between the values of two neighbouring ranks.
    spots = np.array([p for _, p in wanted]) * max(head["count"] - 1, 0)
    ranks = np.c_[np.floor(spots), np.ceil(spots)].ravel()
    brackets, asked = [b for b in first for _ in range(2)], first
    while True:
        indices = {bracket: at for at, bracket in enumerate(asked)}
        brackets = [
            _locate(sums, indices[b], b, rank, ends[b.row]) if b in indices else b
            for b, rank in zip(brackets, ranks)
        ]
        if not (asked := list({b: None for b in brackets if b.low < b.high})):
            break
        sums = read((), asked, {})
    low, high = np.array([b.low for b in brackets]).reshape(-1, 2).T
    inner = iter(low + (high - low) * (spots - np.floor(spots)))
    quantiles = {
        row: np.array([ends[row][0], *(next(inner) for _ in some[2:]), ends[row][1]])
        for row, some in levels.items()
    }
    return Learned(quantiles, {row: head[f"gram {row}"] for row in curves})


def _read(
    store: Store,
    layout: VariableLayout,
    limit: int,
    ranged: tuple[int, ...],
    brackets: Sequence[Bracket],
    curves: Mapping[int, Curve],
) -> Sums:
    read = _BracketPass(layout, ranged, tuple(brackets), curves, limit)
    return store.reduce(read, combine, "Quantiles")[0]
