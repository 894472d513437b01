"""Evaluated variables: what the cache and the pilot hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa


def code_type(levels: int) -> type[np.unsignedinteger]:
    """The narrowest type that the kernels take for codes below `levels`."""
    return np.uint16 if levels <= 2**16 else np.uint32


@dataclass(frozen=True)
class Rows:
    """A window `start:stop` on three matrices, each with a row for each variable.

    `codes` index `labels` until a design has settled them, and its levels from then on.
    `keys` holds hashes of clusters and folds. In a sample, each row stands for `sampling_weight`
    rows. Slices share the matrices, so that kernels see contiguous arrays.
    """

    numbers: np.ndarray
    codes: np.ndarray
    keys: np.ndarray
    start: int
    stop: int
    labels: tuple[pa.Array, ...] = ()
    sampling_weight: np.ndarray | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    def __sizeof__(self) -> int:
        return sum(
            x.nbytes for x in (self.numbers, self.codes, self.keys, *self.labels)
        )

    def __getitem__(self, window: slice) -> "Rows":
        start, stop, _ = window.indices(len(self))
        start, stop = self.start + start, self.start + stop
        return Rows(
            self.numbers,
            self.codes,
            self.keys,
            start,
            stop,
            self.labels,
            self.sampling_weight,
        )

    @property
    def window(self) -> slice:
        """The columns of the matrices that belong to these rows."""
        return slice(self.start, self.stop)

    def pieces(self, size: int) -> Iterator["Rows"]:
        """Consecutive windows of equal length, at most `size`."""
        count = -(-len(self) // size)
        for i in range(count):
            yield self[i * len(self) // count : (i + 1) * len(self) // count]

    def take(self, positions: np.ndarray) -> "Rows":
        """A copy of the rows at these positions."""
        at = positions + self.start
        sampling_weight = (
            None if self.sampling_weight is None else self.sampling_weight[at]
        )
        matrices = (x.take(at, axis=1) for x in (self.numbers, self.codes, self.keys))
        numbers, codes, keys = matrices
        return Rows(numbers, codes, keys, 0, len(at), self.labels, sampling_weight)


def concatenate(parts: Sequence[Rows]) -> Rows:
    """The rows of several parts whose codes mean the same."""
    if len(parts) == 1:
        return parts[0]
    numbers, codes, keys = (
        np.concatenate([getattr(part, name)[:, part.window] for part in parts], axis=1)
        for name in ("numbers", "codes", "keys")
    )
    stop = numbers.shape[1]
    return replace(
        parts[0], numbers=numbers, codes=codes, keys=keys, start=0, stop=stop
    )
