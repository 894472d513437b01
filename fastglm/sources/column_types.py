"""One type for a column that files store in several, and the conversion to it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from fastglm.errors import DataError
from fastglm.expressions import ColumnType, Kind, kind_of
from fastglm.expressions.arrays import present, valid, wrap
from fastglm.sources.logical_types import logical_type, logical_values
from fastglm.sources.orders import Orders, common_order

TEXT = pa.dictionary(pa.int32(), pa.string())
TYPE_OF_KIND: dict[Kind | None, pa.DataType] = {
    None: pa.float64(),
    "number": pa.float64(),
    "integer": pa.int64(),
    "boolean": pa.bool_(),
    "text": TEXT,
    "time": pa.timestamp("us"),
    "duration": pa.duration("us"),
}
# A partition key with no more digits than every 64-bit integer can have.
_DIGITS = re.compile(r"-?[0-9]{1,18}")

# The ids of types that are computed on as they are stored.
_READY = {
    t.id for t in (pa.float64(), pa.float32(), pa.int64(), pa.int32(), pa.bool_())
}

# A column's stored types, each with the name of a file that has it.
Sightings = Mapping[pa.DataType, str]


def plain(stored: pa.DataType) -> pa.DataType:
    """The type of the values, without any encoding."""
    while types.is_dictionary(stored) or types.is_run_end_encoded(stored):
        stored = stored.value_type
    return stored


def is_text(stored: pa.DataType) -> bool:
    """Whether the values are strings in any layout, or are read as strings."""
    return _kind(stored) == "text"


def column_type(
    name: str,
    unified: pa.DataType,
    orders: Orders | None = None,
    keys: pa.Array | None = None,
) -> ColumnType:
    """What a column of a `unify` type means, given its files' orders and keys."""
    kind, entries = kind_of(unified), plain(unified)
    widths = set()
    if keys is not None and is_text(unified) and is_text(keys.type):
        texts = set(keys.to_pylist()) - {None}
        if all(map(_DIGITS.fullmatch, texts)):
            widths = set(map(len, texts))
    return ColumnType(
        kind,
        values=kind_of(entries) if kind != kind_of(entries) else None,
        float32=entries == pa.float32(),
        order=common_order(name, orders or {}) if kind == "text" else None,
        key_widths=frozenset(widths),
    )


def zone_of(stored: pa.DataType) -> str | None:
    """The time zone of the values, if they are timestamps that have one."""
    return getattr(plain(stored), "tz", None)


def in_zone(
    stored: pa.DataType, zone: str | None, fitted: Kind | None = None
) -> pa.DataType:
    """The type for the same instants in a fit's zone. Any other type stays.

    Where the fit had times without a zone, those in UTC lose theirs.
    """
    own = zone_of(stored)
    if not (own and (zone or (fitted == "time" and own == "UTC"))):
        return stored
    if types.is_dictionary(stored):
        entries = in_zone(stored.value_type, zone, fitted)
        return pa.dictionary(stored.index_type, entries)
    return pa.timestamp(stored.unit, zone)


def _is_whole_decimal(stored: pa.DataType) -> bool:
    return types.is_decimal(stored) and stored.scale == 0


def _kind(stored: pa.DataType) -> Kind | None:
    entries = plain(logical_type(plain(stored)))
    return "integer" if _is_whole_decimal(entries) else kind_of(entries)


def in_doubt(seen: Collection[pa.DataType], fitted: Kind | None) -> bool:
    """Whether the common type depends on the values, for which see `effective`."""
    if len(seen) == 1 and fitted is None:
        return any(_is_whole_decimal(kind) and kind.precision > 18 for kind in seen)
    stored = [plain(kind) for kind in seen if not types.is_null(plain(kind))]
    kinds = {_kind(kind) for kind in stored} | ({fitted} if fitted else set())
    return (
        len(kinds) > 1
        or (pa.uint64() in stored and len(stored) > 1)
        or any(_is_whole_decimal(kind) and kind.precision > 18 for kind in stored)
    )


def effective(stored: pa.DataType, empty: bool, ends: Collection[Any]) -> pa.DataType:
    """The type that a file's values need, given their extremes and if all are null."""
    if empty:
        return pa.null()
    if not (_is_whole_decimal(stored) or stored == pa.uint64()):
        return stored
    if not ends:
        return stored if stored == pa.uint64() else pa.int64()
    if min(ends) >= -(2**63) and max(ends) < 2**63:
        return pa.int64()
    return pa.uint64() if min(ends) >= 0 and max(ends) < 2**64 else pa.float64()


def unify(name: str, seen: Sightings, fitted: Kind | None = None) -> pa.DataType:
    """The type in which a column is computed on. `fitted` is its kind in the fit."""
    if len(seen) == 1 and (only := next(iter(seen))).id in _READY:
        return only
    seen = {kind: file for kind, file in seen.items() if not types.is_null(plain(kind))}
    if not seen:
        return TYPE_OF_KIND[fitted]
    for stored, file in seen.items():
        if _kind(stored) is None:
            raise DataError(
                f"Column {name!r} in {file} has the type {stored}, which a model "
                "cannot use. Store it as numbers, text, booleans, times or durations."
            )
    lead, *others = seen
    for other in others:
        if _family(other) != _family(lead):
            raise DataError(
                f"Column {name!r} is {_family(lead)} ({plain(lead)}) in {seen[lead]}, "
                f"but {_family(other)} ({plain(other)}) in {seen[other]}. "
                "Store it the same way in every file."
            )
    if is_text(lead):
        return TEXT
    logical = {logical_type(kind) for kind in seen}
    values = {plain(kind) for kind in logical}
    if _kind(lead) == "duration":
        return pa.duration(_finest_unit(values))
    common = _common_time(values) if _kind(lead) == "time" else _common_number(values)
    is_factor = fitted in (None, "text") and any(map(types.is_dictionary, logical))
    return pa.dictionary(pa.int32(), common) if is_factor else common


def _family(stored: pa.DataType) -> str:
    if _kind(stored) == "time":
        return "time with a zone" if zone_of(stored) else "time without a zone"
    return {"text": "text", "duration": "durations"}.get(str(_kind(stored)), "numbers")


def _common_number(stored: set[pa.DataType]) -> pa.DataType:
    if stored <= {pa.float16(), pa.float32()}:
        return pa.float32()
    if any(_kind(kind) == "number" for kind in stored):
        return pa.float64()
    if len(stored) == 1 and not any(map(types.is_decimal, stored)):
        return next(iter(stored))
    return pa.uint64() if pa.uint64() in stored else pa.int64()


def _common_time(stored: set[pa.DataType]) -> pa.DataType:
    stamps = [kind for kind in stored if types.is_timestamp(kind)]
    if not stamps:
        return pa.date32()
    zones = {kind.tz for kind in stamps}
    return pa.timestamp(_finest_unit(stamps), zones.pop() if len(zones) == 1 else "UTC")


def _finest_unit(stored: Collection[pa.DataType]) -> str:
    return max((kind.unit for kind in stored), key=["s", "ms", "us", "ns"].index)


def unify_verbatim(name: str, seen: Sightings) -> pa.DataType:
    """The type in which a column is copied: its own, as far as the files agree."""
    stored = [kind for kind in seen if not types.is_null(plain(kind))]
    if not stored:
        return pa.null()
    if all(types.is_dictionary(kind) for kind in stored):
        values = unify_verbatim(name, {plain(kind): seen[kind] for kind in stored})
        return pa.dictionary(pa.int32(), values)
    try:
        schemas = [pa.schema([("", plain(kind))]) for kind in stored]
        common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return plain(unify(name, seen))
    # Arrow widens an integer and a float32 to a float that may not hold the integer.
    if types.is_floating(common) and len(stored) > 1:
        return pa.float64()
    if pa.uint64() in stored and types.is_integer(common):
        return pa.uint64()
    return pa.large_string() if common == pa.string_view() else common


def convert(array: pa.Array, target: pa.DataType, exact: bool) -> pa.Array:
    """The values in the target type; `exact` refuses to round integers.

    Raises one of Arrow's exceptions if a value does not fit.
    """
    stored = array.type
    if types.is_dictionary(stored) and types.is_dictionary(target):
        return _recoded(array, target, exact)
    if stored == target:
        return array
    if types.is_floating(stored) and not types.is_floating(target):
        array = wrap(np.asarray(array), present(array))  # NaN is missing
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if types.is_dictionary(stored):
        return convert(array.dictionary, target, exact).take(array.indices)
    if types.is_run_end_encoded(stored):
        import pyarrow.compute as pc

        return convert(pc.run_end_decode(array), target, exact)
    if logical_type(stored) != stored and logical_type(target) == target:
        return convert(logical_values(array), target, exact)
    if types.is_dictionary(target):
        return convert(array, target.value_type, exact).dictionary_encode()
    if _kind(stored) and _kind(target) and _family(stored) != _family(target):
        raise pa.ArrowTypeError(f"it holds {_family(stored)}, not {_family(target)}")
    if types.is_decimal(stored) and types.is_floating(target):
        if exact and stored.scale == 0:
            array = array.cast(pa.int64())
        else:
            return _decimals_as_floats(array)
    return array.cast(target, safe=exact or not types.is_floating(target))


def _recoded(array: pa.Array, target: pa.DataType, exact: bool) -> pa.Array:
    """A dictionary array of the target type, none of whose entries is missing."""
    entries = convert(array.dictionary, target.value_type, exact)
    if array.type == target and is_text(target) and not entries.null_count:
        return array
    codes = array.indices.cast(pa.int32())
    if kind_of(entries.type) and not (known := present(entries)).all():
        codes = wrap(np.cumsum(known, dtype=np.int32) - 1, known).take(codes)
        entries = entries.filter(wrap(known))
    return pa.DictionaryArray.from_arrays(codes, entries, safe=False)


def _decimals_as_floats(array: pa.Array) -> pa.Array:
    """Correctly rounded, which Arrow's direct cast is not."""
    if types.is_decimal128(array.type) and 0 <= array.type.scale <= 22:
        end = 2 * (array.offset + len(array))
        words = np.frombuffer(array.buffers()[1], np.int64, end)[2 * array.offset :]
        low, high, known = words[::2], words[1::2], valid(array)
        small = (high == low >> 63) & (low < 2**53) & (low > -(2**53))
        if (small | ~known).all():  # both are exact floats, so one division rounds once
            return wrap(low / float(10**array.type.scale), known)
    return array.cast(pa.string()).cast(pa.float64())
