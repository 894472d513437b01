"""Sums by the values of any column: by label, by number, or by band of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fastglm.design.levels import MISSING, encode, in_order
from fastglm.engine.aggregation import Aggregator
from fastglm.expressions import kind_of, numbers
from fastglm.expressions.arrays import present, values, wrap
from fastglm.kernels.groups import GroupSums, sum_rows
from fastglm.model.checking.bins import Binner, Bins, float_keys, key_floats, merge_bins

# A column with more distinct values than this is shown in bands of equal exposure.
MOST_FLOATS, MOST_INTEGERS, BANDS = 100, 4096, 20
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

    With `labels`, numbers are never put in bands.
    """

    def __init__(self, sums: int, labels: bool = False, most: int = MOST_INTEGERS):
        self._labels, self._most = labels, most
        self._by_label = Aggregator()
        self._binner: Binner | None = None
        self._kind, self._missing = pa.null(), np.zeros(sums)

    def add(self, array: pa.Array, amounts: np.ndarray) -> None:
        """Take in rows, each with a value and a column of amounts."""
        if self._labels or kind_of(array.type) in ("text", "boolean", None):
            codes, labels, _ = encode(array, missing_level=True)
            rows = np.ascontiguousarray(amounts.T)
            sums = sum_rows(codes.astype(np.uint32), len(labels), rows)
            used = np.flatnonzero(sums[:, 0])
            self._by_label.add(GroupSums((labels,), sums).take(used))
            return
        self._kind, keys, known = array.type, _keys(array), present(array)
        if not known.all():
            self._missing += amounts[:, ~known].sum(axis=1)
            keys, amounts = keys[known], amounts[:, known]
        self._binner = self._binner or Binner(self._most, len(amounts))
        self._binner.add(keys, amounts)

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


def listed(
    groups: SumsByValue, order: Sequence[Any] | None = None
) -> tuple[pd.Index, np.ndarray]:
    """Each group's name and its sums, by value or in an ordered category's `order`.

    The second sum is the exposure.
    """
    if isinstance(groups, Aggregator):
        table = groups.result().sorted()
        table = table.take(in_order(table.keys[0], order))
        labels = table.keys[0].to_pylist()
        names = [MISSING if label is None else label for label in labels]
        return pd.Index(names), table.sums.T
    bins = groups.bins
    if bins.shift or (kind_of(groups.kind) == "number" and len(bins) > MOST_FLOATS):
        bins = bins.quantiles(bins.sums[1], BANDS)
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
