"""The rows and the exposure of each label of a factor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.expressions.arrays import values, wrap


class Tally(NamedTuple):
    """A factor's labels, with the rows and then the exposure of each in `sums`.

    `rare` has the same two sums for labels that `min_count` has already pooled.
    """

    labels: pa.Array
    sums: np.ndarray
    rare: np.ndarray | None = None


def merge(tallies: Sequence[Tally]) -> tuple[Tally, list[np.ndarray]]:
    """The tally of the labels that have rows, and each part's codes within it."""
    used = [tally.sums[0] > 0 for tally in tallies]
    parts = [t.labels.filter(wrap(u)) for t, u in zip(tallies, used) if u.any()]
    kinds = {part.type for part in parts}
    if len(kinds) > 1:  # uint64 in some files, and narrower types in others
        parts = [part.cast(pa.uint64()) for part in parts]
    joined = pa.concat_arrays(parts or [tallies[0].labels[:0]])
    joined = joined.dictionary_encode(null_encoding="encode")
    codes, size = values(joined.indices), len(joined.dictionary)
    sums = np.concatenate([t.sums[:, u] for t, u in zip(tallies, used)], axis=1)
    tables = [np.zeros(len(u), np.uint32) for u in used]
    ends = np.cumsum([np.count_nonzero(u) for u in used])
    for table, u, run in zip(tables, used, np.split(codes, ends[:-1])):
        table[u] = run
    total = np.array([np.bincount(codes, row, size) for row in sums])
    return Tally(joined.dictionary, total), tables
