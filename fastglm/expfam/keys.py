"""Group keys, which stay exact Arrow values."""

from typing import Any

import pyarrow as pa

from fastglm.errors import DataError
from fastglm.kernels.groups import Keys
from fastglm.sources.column_types import convert, plain, unify


def in_common_type(
    name: str, left: pa.Array, right: pa.Array
) -> tuple[pa.Array, pa.Array]:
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


def key_at(keys: Keys, row: int) -> tuple[Any, ...]:
    """One group's key, in Python's values."""
    return tuple(column[row].as_py() for column in keys)
