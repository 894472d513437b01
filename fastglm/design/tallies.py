"""The rows and the exposure of each label of a factor."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.design.formula import Variable
from fastglm.design.rows import Rows, code_type
from fastglm.expressions.text import composed
from fastglm.kernels.groups import GroupSums, group, stack


class Tally(NamedTuple):
    """A factor's labels, with the rows and then the exposure of each in `sums`.

    `rare` has the same two sums for labels that `min_count` has already pooled.
    """

    labels: pa.Array
    sums: np.ndarray
    rare: np.ndarray | None = None


def used_labels(tally: Tally) -> GroupSums:
    """The sums of the labels that have rows. A file's dictionary may list others.

    Text is put in NFC, so that all the spellings of a level count toward its `min_count`.
    """
    used = GroupSums((tally.labels,), tally.sums.T).take(np.flatnonzero(tally.sums[0]))
    return GroupSums((composed(used.keys[0]),), used.sums)


def final_tally(partitions: Iterable[GroupSums], variable: Variable) -> Tally:
    """The labels with at least `min_count` rows, and the sums of all the others.

    No label is in two of the `partitions`, which are read one at a time. So the rare labels
    are never in memory together, and an ID column may have any number.
    """
    # `learn_factor` must see every label to check `levels=`, and to join the labels that
    # are one group, or one number in float32. It then pools them itself.
    needs_all = variable.levels is not None or variable.groups or variable.float32
    min_count = None if needs_all else variable.min_count
    frequent, rare = [], []
    for table in partitions:
        is_rare = table.sums[:, 0] < (min_count or 0)
        if is_rare.any():
            rare.append(table.sums[is_rare].sum(axis=0))
            table = table.take(np.flatnonzero(~is_rare))
        frequent.append(table)
    total = stack(frequent)
    return Tally(total.keys[0], total.sums.T, np.sum(rare, axis=0) if rare else None)


def share_labels(parts: Sequence[Rows]) -> list[Rows]:
    """The parts, recoded to one list for each factor: the labels that their rows have."""
    labels, recoded = [], []
    for at in range(len(parts[0].labels)):
        sizes = [len(part.labels[at]) for part in parts]
        used = [
            np.flatnonzero(np.bincount(part.codes[at], minlength=size))
            for part, size in zip(parts, sizes)
        ]
        stacked = stack(
            [
                GroupSums((part.labels[at],), np.empty((size, 0))).take(indices)
                for part, size, indices in zip(parts, sizes, used)
            ]
        )
        codes, _, (shared,) = group(stacked.keys, len(stacked))
        runs = np.split(codes, np.cumsum([len(indices) for indices in used])[:-1])
        tables = [np.zeros(size, np.uint32) for size in sizes]
        for table, indices, run in zip(tables, used, runs):
            table[indices] = run
        labels.append(shared)
        recoded.append([table[part.codes[at]] for table, part in zip(tables, parts)])
    kind = code_type(max(map(len, labels), default=0))
    return [
        replace(
            part,
            codes=np.array([rows[at] for rows in recoded], kind).reshape(
                part.codes.shape
            ),
            labels=tuple(labels),
        )
        for at, part in enumerate(parts)
    ]
