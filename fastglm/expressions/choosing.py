"""Row by row choices between two arrays, which keep the values' own kind."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastglm.errors import DataError
from fastglm.expressions import times
from fastglm.expressions.arrays import Mask, numbers, valid, values, wrap
from fastglm.expressions.comparing import as_text
from fastglm.expressions.kinds import kind_of


def choose(first: Mask, a: pa.Array, b: pa.Array, known: Mask) -> pa.Array:
    """``a`` where ``first``, else ``b``; missing outside ``known``.

    One row stands for a constant.
    """
    kinds = {kind_of(a.type), kind_of(b.type)} - {None}
    if "number" in kinds:
        chosen = np.where(first, numbers(a), numbers(b))
        return wrap(chosen if known.all() else np.where(known, chosen, np.nan))
    if kinds == {"text"}:
        return _choose_text(first, a, b, known)
    if "time" in kinds:
        a, b = times.same_type(a, b)
    known = known & ((first & valid(a)) | (~first & valid(b)))
    if not kinds:
        return pa.nulls(len(known))
    x, y = values(a), values(b)
    if "integer" in kinds:
        dtype = _integer_type((x, known & first), (y, known & ~first))
        x, y = x.astype(dtype, copy=False), y.astype(dtype, copy=False)
    result = wrap(np.where(first, x, y), known)
    return result.view(a.type) if "time" in kinds else result


def _integer_type(*sides: tuple[NDArray[Any], Mask]) -> type[np.integer[Any]]:
    """A type that holds the values used from each side."""
    if all(data.dtype != np.uint64 for data, _ in sides):
        return np.int64
    if not any((used & (data < 0)).any() for data, used in sides):
        return np.uint64
    if any(d.dtype == np.uint64 and (used & (d >= 2**63)).any() for d, used in sides):
        raise DataError(
            "An expression gives both negative integers and integers of 2**63 or more, "
            "which no integer type holds. Use a value that is not negative."
        )
    return np.int64


def _choose_text(first: Mask, a: pa.Array, b: pa.Array, known: Mask) -> pa.Array:
    """Choose among codes, in the union of the two dictionaries."""
    a, b = (
        side if pa.types.is_dictionary(side.type) else as_text(side).dictionary_encode()
        for side in (a, b)
    )
    entries = [as_text(side.dictionary).cast(pa.string()) for side in (a, b)]
    union = pa.concat_arrays(entries).dictionary_encode()
    known = known & ((first & valid(a)) | (~first & valid(b)))
    x, y = (values(side.indices).astype(np.int64) for side in (a, b))
    places = wrap(np.where(first, x, y + len(entries[0])), known)
    return pa.DictionaryArray.from_arrays(
        union.indices.take(places), union.dictionary, safe=False
    )
