"""Group keys, which stay exact Arrow values: numbered, joined and sorted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError
from fastglm.expressions.arrays import values, wrap
from fastglm.jit import kernel
from fastglm.sources.column_types import convert, is_text, plain, unify

# A column for each name in `by`, without nulls.
Keys = tuple[pa.Array, ...]


class Grouping(NamedTuple):
    """The group of each row, and the key of each of the `groups`."""

    codes: np.ndarray
    groups: int
    keys: Keys


def group(columns: Sequence[pa.Array], rows: int) -> Grouping:
    """Number the distinct keys as they appear. Without columns, all rows are one."""
    if not columns:
        return Grouping(np.zeros(rows, np.int32), 1, ())
    codes, firsts = _numbered(_integers(columns[0]))
    for column in columns[1:]:
        more, others = _numbered(_integers(column))
        codes, firsts = _numbered(codes.astype(np.int64) * len(others) + more)
    keys = tuple(_decoded(column.take(wrap(firsts))) for column in columns)
    return Grouping(codes, len(firsts), keys)


def _integers(column: pa.Array) -> np.ndarray:
    """Integers that are equal only where the values are."""
    if pa.types.is_dictionary(column.type):
        return values(column.indices)
    if is_text(column.type):
        return values(column.dictionary_encode().indices)
    if pa.types.is_floating(column.type):
        return np.add(values(column), 0.0, dtype=float).view(np.int64)  # -0 is 0
    return values(column)


def _numbered(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes from 0 for integers, and the first row that has each code."""
    x = x.astype(np.int64, copy=False).view()
    x.flags.writeable = False  # one signature for Numba
    low, high = int(x.min()), int(x.max())
    if high - low > 4 * len(x) + 2**18:  # too sparse for a table, so hash them
        return _numbered(values(wrap(x).dictionary_encode().indices))
    codes, firsts = np.empty(len(x), np.int32), np.empty(len(x), np.int32)
    count = _number(x, low, np.zeros(high - low + 1, np.int32), codes, firsts)
    return codes, firsts[:count]


@kernel
def _number(
    x: np.ndarray, low: int, table: np.ndarray, codes: np.ndarray, firsts: np.ndarray
) -> int:
    count = 0
    for r in range(len(x)):
        at = np.uint64(x[r] - low)
        if table[at] == 0:
            firsts[count] = r
            count += 1
            table[at] = count
        codes[r] = table[at] - 1
    return count


def _decoded(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.large_string()) if is_text(column.type) else column


def alike(name: str, left: pa.Array, right: pa.Array) -> tuple[pa.Array, pa.Array]:
    """A key column of two summaries, in one type that rounds no key."""
    if left.type == right.type:
        return left, right
    common = plain(unify(name, {left.type: "one summary", right.type: "the other"}))
    for target in (common, *[pa.int64()] * (not pa.types.is_temporal(common))):
        try:
            return convert(left, target, True), convert(right, target, True)
        except pa.ArrowInvalid:
            continue
    raise DataError(
        f"Column {name!r} is {left.type} in one summary and {right.type} in the other, "
        "and no type holds the keys of both exactly. Store it in one type."
    )


def order(keys: Keys) -> np.ndarray:
    """The positions of the groups, sorted by key."""
    import pyarrow.compute as pc

    names = [str(at) for at in range(len(keys))]
    table = pa.RecordBatch.from_arrays(list(keys), names=names)
    return values(pc.sort_indices(table, [(name, "ascending") for name in names]))


def key_at(keys: Keys, row: int) -> tuple[Any, ...]:
    """One group's key, in Python's values."""
    return tuple(column[row].as_py() for column in keys)
