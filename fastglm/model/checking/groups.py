"""Sums by the values of any column: by label, by number, or by band of numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa

from fastglm.design.levels import MISSING, OTHER, encode
from fastglm.engine.aggregation import Aggregator
from fastglm.errors import DataError
from fastglm.expressions import kind_of, numbers
from fastglm.expressions.arrays import present, values, wrap
from fastglm.expressions.text import composed
from fastglm.kernels.groups import GroupSums, group, stack, sum_rows
from fastglm.model.checking.bins import Binner, Bins, float_keys, key_floats, merge_bins
from fastglm.model.checking.keys import ByKey, label_names, label_ranks

# A column with more distinct values than this is shown in bands of equal exposure.
MOST_FLOATS, MOST_INTEGERS, BANDS = 100, 4096, 20
MOST_COMBINATIONS = 100_000
_SIGN = np.int64(-(2**63))


@dataclass(frozen=True, eq=False)
class Ordered:
    """Sums by a column of numbers or times, and those of the rows that lack it."""

    kind: pa.DataType
    bins: Bins
    missing: np.ndarray

    def values(self, keys: np.ndarray) -> pd.Index:
        """The column's values that these keys of its bins stand for."""
        if kind_of(self.kind) == "number":
            floats = key_floats(keys)
            narrow = self.kind == pa.float32()  # which prints with fewer digits
            return pd.Index(
                floats.astype("f4").astype(str).astype(float) if narrow else floats
            )
        if self.kind == pa.uint64():
            return pd.Index((keys ^ _SIGN).view(np.uint64))
        if kind_of(self.kind) in ("time", "duration"):
            ticks = keys.astype(f"i{self.kind.byte_width}")
            return pd.Index(wrap(ticks).view(self.kind).to_pandas())
        return pd.Index(keys)


# Sums by label, or by a column that has an order.
SumsByValue = Aggregator | Ordered


def _keys(array: pa.Array) -> np.ndarray:
    """Signed 64-bit integers in the order of the values."""
    if kind_of(array.type) == "number":
        return float_keys(numbers(array))
    keys = values(array).astype(np.int64)
    return keys ^ _SIGN if array.type == pa.uint64() else keys


class Grouper:
    """Collects `SumsByValue`. The first of the amounts must be positive on every row.

    With `labels`, numbers are never put in bands. Sums by label past the `allowance`
    wait in the temporary folder.
    """

    def __init__(
        self, key: ByKey, sums: int, labels: bool = False, allowance: float = math.inf
    ) -> None:
        first = key.parts[0]
        self._key, self._by_label = key, Aggregator(allowance)
        self._labels = first.transform == "C" or bool(first.breaks or key.parts[1:])
        self._labels |= labels and first.transform is None
        self._binner: Binner | None = None
        self._kind, self._missing = pa.null(), np.zeros(sums)

    def add(self, arrays: Sequence[pa.Array], amounts: np.ndarray) -> None:
        """Take in rows, each with a value of each part of the key and a column of amounts."""
        array = arrays[0]
        if self._labels or kind_of(array.type) in ("text", "boolean", None):
            self._add_by_label(arrays, amounts)
            return
        self._kind, keys, known = array.type, _keys(array), present(array)
        if not known.all():
            self._missing += amounts[:, ~known].sum(axis=1)
            keys, amounts = keys[known], amounts[:, known]
        self._binner = self._binner or Binner(MOST_INTEGERS, len(amounts))
        self._binner.add(keys, amounts)

    def _add_by_label(self, arrays: Sequence[pa.Array], amounts: np.ndarray) -> None:
        encoded = [encode(array, missing_level=True) for array in arrays]
        codes, count, used = group([wrap(own[0]) for own in encoded], amounts.shape[1])
        keys = tuple(composed(own[1].take(at)) for own, at in zip(encoded, used))
        sums = sum_rows(codes, count, np.ascontiguousarray(amounts.T))
        self._by_label.add(GroupSums(keys, sums))
        if len(keys) > 1 and max(count, self._by_label.at_least) > MOST_COMBINATIONS:
            raise DataError(
                f"by={self._key.name!r} has more than {MOST_COMBINATIONS:,} combinations. "
                "Put its numbers in bands with cut(), and leave out any id."
            )

    def groups(self) -> SumsByValue:
        """The sums so far, once some rows have come."""
        if self._binner:
            return Ordered(self._kind, self._binner.bins(), self._missing)
        return self._by_label


def merge_groups(parts: Sequence[SumsByValue]) -> SumsByValue:
    """The sums of all the parts' rows."""
    if ordered := [part for part in parts if isinstance(part, Ordered)]:
        missing = np.sum([part.missing for part in ordered], axis=0)
        return Ordered(ordered[0].kind, merge_bins([p.bins for p in ordered]), missing)
    return Aggregator.merged([p for p in parts if isinstance(p, Aggregator)])


def _largest(groups: Aggregator, most: int | None) -> tuple[GroupSums, np.ndarray]:
    """The `most` groups with the most exposure, and the sums of all the others."""
    kept: list[GroupSums] = []
    rest = np.zeros(1)
    for partition in groups.partitions():
        kept.append(partition)
        if most and sum(map(len, kept)) > most:
            table = stack(
                kept
            ).sorted()  # so that ties do not depend on the rows' order
            order = np.argsort(-table.sums[:, 1], kind="stable")
            rest = rest + table.sums[order[most:]].sum(axis=0)
            kept = [table.take(order[:most])]
    return stack(kept), rest


def _by_label(
    key: ByKey, groups: Aggregator, most: int | None
) -> tuple[pd.Index, np.ndarray]:
    table, rest = _largest(groups, most)
    table = table.sorted()
    ranks = [label_ranks(*own) for own in zip(key.parts, table.keys)]
    order = np.lexsort(ranks[::-1])
    table, ranks = table.take(order), [own[order] for own in ranks]
    names, sums = (
        [label_names(*own) for own in zip(key.parts, table.keys)],
        table.sums.T,
    )
    if rest[0]:
        names, sums = [[*own, OTHER] for own in names], np.c_[sums, rest]
        ranks = [np.r_[own, np.inf] for own in ranks]
    if len(names) == 1:
        return pd.Index(names[0]), sums
    # Each part's levels are in its own order, which pandas would sort.
    levels = [
        list(dict.fromkeys(own[at] for at in np.argsort(rank, kind="stable")))
        for own, rank in zip(names, ranks)
    ]
    codes = [
        pd.Index(known, object).get_indexer(own) for known, own in zip(levels, names)
    ]
    return pd.MultiIndex(levels, codes), sums


def listed(
    key: ByKey, groups: SumsByValue, most: int | None = None
) -> tuple[pd.Index, np.ndarray]:
    """Each group's name and its sums, by value or in an ordered category's order.

    The second sum is the exposure. Labels past the `most` largest become `(other)`.
    """
    names = [part.name for part in key.parts]
    if isinstance(groups, Aggregator):
        index, sums = _by_label(key, groups, most)
    else:
        index, sums = _by_number(groups, key.parts[0].size)
    return index.set_names(names), sums


def _by_number(groups: Ordered, bands: int | None) -> tuple[pd.Index, np.ndarray]:
    bins = groups.bins
    many = bins.shift or (kind_of(groups.kind) == "number" and len(bins) > MOST_FLOATS)
    if len(bins) and (bands or many):
        bins = bins.quantiles(bins.sums[1], bands or BANDS)
        index = pd.Index(_bands(groups.values(bins.low), groups.values(bins.high)))
    else:
        index = groups.values(bins.low)
    if not groups.missing[0]:
        return index, bins.sums
    return pd.Index([*index, MISSING], object), np.c_[bins.sums, groups.missing]


def _bands(low: pd.Index, high: pd.Index) -> list[str]:
    """Closed intervals, with enough digits to tell all their ends apart."""
    ends = [end for pair in zip(low, high) for end in pair]
    texts = [str(end) for end in ends]
    for digits in range(4, 17) if low.dtype.kind == "f" else ():
        short = [repr(float(f"{end:.{digits}g}")).removesuffix(".0") for end in ends]
        if all(a != b or x == y for (a, x), (b, y) in pairwise(zip(short, ends))):
            texts = short
            break
    return [f"[{a}, {b}]" for a, b in zip(texts[::2], texts[1::2])]
