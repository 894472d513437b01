"""Evaluated variables: what a fit keeps of its data, and what a pass is given."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.kernels.columns import recode


def code_type(levels: int) -> type[np.unsignedinteger]:
    """The narrowest type that the kernels take for codes below `levels`."""
    return np.uint16 if levels <= 2**16 else np.uint32


class Coded(NamedTuple):
    """The numbers `values[codes]`. The codes are `uint8` or `uint16`."""

    codes: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Rows:
    """A window `start:stop` on the variables of some rows.

    Slices share the arrays, so that kernels see contiguous ones.

    Attributes
    ----------
    numbers
        A row of floats for each of the layout's numbers that is not in `coded`.
    codes
        A row for each factor. They index `labels` until a design has turned them into
        its levels.
    keys
        A row of hashes for each key of the clusters and folds.
    sampling_weight
        In a sample, the inverse of each row's chance of being drawn.
    repeats
        Where equal rows were merged, how many of the source's each row stands for.
    coded
        The numbers that have few distinct values, by their place in the layout.
    """

    numbers: np.ndarray
    codes: np.ndarray
    keys: np.ndarray
    start: int
    stop: int
    labels: tuple[pa.Array, ...] = ()
    sampling_weight: np.ndarray | None = None
    repeats: np.ndarray | None = None
    coded: Mapping[int, Coded] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.stop - self.start

    def __sizeof__(self) -> int:
        arrays = [self.numbers, self.codes, self.keys, *self.labels]
        arrays += [array for column in self.coded.values() for array in column]
        arrays += [x for x in (self.sampling_weight, self.repeats) if x is not None]
        return sum(array.nbytes for array in arrays)

    def __getitem__(self, window: slice) -> "Rows":
        start, stop, _ = window.indices(len(self))
        return Rows(  # sooner than `replace`, which matters in every view of a pass
            self.numbers,
            self.codes,
            self.keys,
            self.start + start,
            self.start + stop,
            self.labels,
            self.sampling_weight,
            self.repeats,
            self.coded,
        )

    @property
    def window(self) -> slice:
        """The part of each array that belongs to these rows."""
        return slice(self.start, self.stop)

    def counts(self) -> np.ndarray:
        """How many of the source's rows each row stands for."""
        return np.ones(len(self)) if self.repeats is None else self.repeats[self.window]

    def place(self, at: int) -> int:
        """The row of `numbers` that holds the layout's number `at`, if it is not coded."""
        return at - sum(other < at for other in self.coded)

    def number(self, at: int) -> np.ndarray:
        """The floats of the layout's number `at`, however it is held."""
        return self.matrix(slice(at, at + 1))[0]

    def matrix(self, numbers: slice) -> np.ndarray:
        """The floats of consecutive numbers of the layout; a view if none is coded."""
        wanted = range(numbers.start, numbers.stop)
        if not wanted or self.coded.keys().isdisjoint(wanted):
            first = self.place(numbers.start)
            return self.numbers[first : first + len(wanted), self.window]
        return self._floats(wanted)

    def _floats(self, numbers: Sequence[int]) -> np.ndarray:
        matrix = np.empty((len(numbers), len(self)))
        window, coded = self.window, sorted(self.coded)
        for at, out in zip(numbers, matrix):
            if column := self.coded.get(at):
                recode(column.codes[window], column.values, out)
            else:
                out[:] = self.numbers[at - bisect(coded, at), window]
        return matrix

    def expanded(self) -> "Rows":
        """The same rows with nothing coded, so that `numbers` follows the layout."""
        return self.with_coded({}) if self.coded else self

    def with_coded(self, coded: Mapping[int, Coded]) -> "Rows":
        """A copy of the window in which exactly these numbers are coded.

        The given codes have one entry for each row of the window.
        """
        height, window = len(self.numbers) + len(self.coded), self.window
        return Rows(
            self._floats([at for at in range(height) if at not in coded]),
            np.ascontiguousarray(self.codes[:, window]),
            np.ascontiguousarray(self.keys[:, window]),
            0,
            len(self),
            self.labels,
            _picked(self.sampling_weight, window),
            _picked(self.repeats, window),
            coded,
        )

    def pieces(self, size: int) -> Iterator["Rows"]:
        """Consecutive windows of equal length, at most `size`."""
        count = -(-len(self) // size)
        for i in range(count):
            yield self[i * len(self) // count : (i + 1) * len(self) // count]

    def take(self, positions: np.ndarray) -> "Rows":
        """A copy of the rows at these positions."""
        at = positions + self.start
        return Rows(
            self.numbers.take(at, axis=1),
            self.codes.take(at, axis=1),
            self.keys.take(at, axis=1),
            0,
            len(at),
            self.labels,
            _picked(self.sampling_weight, at),
            _picked(self.repeats, at),
            {n: Coded(codes[at], values) for n, (codes, values) in self.coded.items()},
        )


def _picked(array: np.ndarray | None, rows: slice | np.ndarray) -> np.ndarray | None:
    return None if array is None else array[rows]


def concatenate(parts: Sequence[Rows]) -> Rows:
    """The rows of several parts whose factors' codes mean the same.

    A number stays coded if all the parts have it coded by the same table.
    """
    if len(parts) == 1:
        return parts[0]
    shared = {
        at: values
        for at, (_, values) in parts[0].coded.items()
        if all(
            at in p.coded and np.array_equal(p.coded[at].values, values) for p in parts
        )
    }
    coded = {
        at: Coded(np.concatenate([p.coded[at].codes[p.window] for p in parts]), values)
        for at, values in shared.items()
    }
    plain = [
        part.numbers[:, part.window]
        if len(part.coded) == len(shared)
        else part.with_coded({at: part.coded[at] for at in shared}).numbers
        for part in parts
    ]
    numbers = np.concatenate(plain, axis=1)
    return Rows(
        numbers,
        np.concatenate([part.codes[:, part.window] for part in parts], axis=1),
        np.concatenate([part.keys[:, part.window] for part in parts], axis=1),
        0,
        numbers.shape[1],
        parts[0].labels,
        _joined_weights(parts, [part.sampling_weight for part in parts]),
        _joined_weights(parts, [part.repeats for part in parts]),
        coded,
    )


def _joined_weights(
    parts: Sequence[Rows], weights: Sequence[np.ndarray | None]
) -> np.ndarray | None:
    """One weight for all the parts' rows, with 1 for a part that has none."""
    if all(weight is None for weight in weights):
        return None
    return np.concatenate(
        [
            np.ones(len(part)) if weight is None else weight[part.window]
            for part, weight in zip(parts, weights)
        ]
    )
