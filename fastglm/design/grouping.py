"""Which group each row belongs to, where every group has a model of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.design.formula import Key
from fastglm.design.levels import encode, float32_digits, level_name
from fastglm.design.narrow import narrowest
from fastglm.expressions import Column, Kind, columns, evaluate, resolve, unparse
from fastglm.expressions.arrays import present, values, wrap
from fastglm.expressions.resolving import is_float32
from fastglm.expressions.text import composed
from fastglm.hashing import hash_values, mix
from fastglm.sources import Source

# A group's value in each of the columns that define it.
Group = tuple[Any, ...]
# The hash of the rows that lack one of those values, and so belong to no group.
NO_GROUP = 0


class SortedRows(NamedTuple):
    """The `order` that sorts some rows by the hash of their group.

    Each group that is present has its hash, ascending, its number of rows and its value.
    """

    order: np.ndarray
    hashes: np.ndarray
    counts: np.ndarray
    groups: list[Group]


@dataclass(frozen=True)
class Grouping:
    """The keys of `by=`, each of one part, and their columns' types in the fit.

    `float32` marks the keys whose values are named by float32's digits.
    """

    keys: tuple[Key, ...]
    kinds: Mapping[str, Kind]
    zones: Mapping[str, str]
    float32: tuple[bool, ...]

    @classmethod
    def of(cls, keys: tuple[Key, ...]) -> "Grouping":
        """The grouping before any type is known. `a^b` counts as two keys."""
        single = tuple(
            Key(unparse(part), (part,)) if key.parts[1:] else key
            for key in keys
            for part in key.parts
        )
        return cls(single, {}, {}, (False,) * len(single))

    def typed(self, source: Source) -> "Grouping":
        """The same keys, rewritten to say what the types of a source's columns mean."""
        types = {name: source.types[name] for name in self.columns}
        return Grouping(
            tuple(replace(k, parts=(resolve(k.parts[0], types),)) for k in self.keys),
            {name: own.values or own.kind or "number" for name, own in types.items()},
            {name: zone for name, zone in source.zones.items() if name in types},
            tuple(is_float32(key.parts[0], types) for key in self.keys),
        )

    @property
    def names(self) -> list[str]:
        """The keys' names."""
        return [key.name for key in self.keys]

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the keys use."""
        return tuple(dict.fromkeys(n for k in self.keys for n in columns(k.parts[0])))

    @property
    def label_columns(self) -> set[str]:
        """The columns that are keys as they stand."""
        return {k.parts[0].name for k in self.keys if isinstance(k.parts[0], Column)}

    def describe(self, group: Group) -> str:
        """A group as messages name it, such as `region=north, year=2024`."""
        pairs = zip(self.names, group)
        return ", ".join(f"{name}={level_name(value)}" for name, value in pairs)

    def sort(self, table: pa.RecordBatch) -> SortedRows:
        """Sort a batch's rows by group, keeping their order within each."""
        cells, labels = self._cells(table)
        hashes = reduce(mix, map(hash_values, labels))
        hashes = np.maximum(hashes, np.uint64(NO_GROUP + 1))
        hashes[~np.logical_and.reduce([present(some) for some in labels])] = NO_GROUP
        distinct, first, ranks = np.unique(hashes, True, True)
        row_ranks = ranks.astype(narrowest(len(distinct)))[cells]
        counts = np.bincount(row_ranks, minlength=len(distinct))
        used = counts > 0  # a dictionary may list labels that no row has
        groups = zip(*(some.take(wrap(first[used])).to_pylist() for some in labels))
        order = np.argsort(row_ranks, kind="stable")
        return SortedRows(order, distinct[used], counts[used], list(groups))

    def _cells(self, table: pa.RecordBatch) -> tuple[np.ndarray, list[pa.Array]]:
        """Each row's combination of labels, and each key's label in every combination."""
        cells, labels = np.zeros(0, int), list[pa.Array]()
        for key, float32 in zip(self.keys, self.float32):
            codes, own, _ = encode(evaluate(key.parts[0], table), missing_level=True)
            own = float32_digits(own) if float32 else composed(own)
            if labels:
                pairs = cells.astype(np.int64) * len(own) + codes
                numbered = wrap(pairs).dictionary_encode()
                earlier, last = np.divmod(values(numbered.dictionary), len(own))
                labels = [some.take(wrap(earlier)) for some in labels]
                codes, own = values(numbered.indices), own.take(wrap(last))
            cells, labels = codes, [*labels, own]
        return cells, labels
