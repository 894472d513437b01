"""Stored types that stand for plainer ones: UUIDs, bytes, periods and INT96 times."""

import json
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from fastglm.expressions.arrays import valid, values

_PERIOD = "pandas.period"
_UUID_BYTES = pa.binary(16)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
# Where the 32 hexadecimal digits stand among a UUID's 36 characters.
_UUID_DIGITS = [at for at in range(36) if at not in (8, 13, 18, 23)]


def _extension(stored: pa.DataType) -> str | None:
    return getattr(stored, "extension_name", None)


def logical_type(stored: pa.DataType) -> pa.DataType:
    """The type in which a model sees a stored one.

    UUIDs and bytes are text, and periods are a category of their first instants.
    """
    if types.is_dictionary(stored):
        entries = logical_type(stored.value_type)
        if types.is_dictionary(entries):
            return entries
        return pa.dictionary(stored.index_type, entries, stored.ordered)
    name = _extension(stored)
    if name == _PERIOD:
        return pa.dictionary(pa.int32(), pa.timestamp("us"))
    if name == "arrow.bool8":
        return pa.bool_()
    if name in ("arrow.uuid", "arrow.json") or stored in (_UUID_BYTES, *_BYTES):
        return pa.string()
    return stored


def logical_values(array: pa.Array) -> pa.Array:
    """Values that are not in a dictionary, in their `logical_type`."""
    name, target = _extension(array.type), logical_type(array.type)
    if name == _PERIOD:
        return _period_starts(array.storage, array.type.freq)
    stored = array.storage if name else array
    if stored.type == _UUID_BYTES:
        return _uuids(stored)
    try:
        return stored.cast(target)
    except pa.ArrowInvalid:  # Polars and pandas hand over UUIDs as bytes of any length
        return pa.array(map(_text_or_uuid, stored.to_pylist()), target)


def _text_or_uuid(value: bytes | None) -> str | None:
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError as error:
        if len(error.object) == _UUID_BYTES.byte_width:
            return str(uuid.UUID(bytes=value))
        raise pa.ArrowInvalid(
            f"the bytes {error.object[:40]!r} are neither UTF-8 text nor a UUID"
        ) from None


def _uuids(array: pa.Array) -> pa.Array:
    """Each UUID as databases print it."""
    if array.null_count == len(array):
        return pa.nulls(len(array), pa.string())
    start = 16 * array.offset
    digits = memoryview(array.buffers()[1])[start : start + 16 * len(array)].hex()
    text = np.full((len(array), 36), ord("-"), np.uint8)
    text[:, _UUID_DIGITS] = np.frombuffer(digits.encode(), np.uint8).reshape(-1, 32)
    known = pa.py_buffer(np.packbits(valid(array), bitorder="little"))
    fixed = pa.Array.from_buffers(
        pa.binary(36), len(array), [known, pa.py_buffer(text)]
    )
    return fixed.cast(pa.binary()).cast(pa.string())


def _period_starts(ordinals: pa.Array, frequency: str) -> pa.Array:
    import pandas as pd

    coded = ordinals.dictionary_encode()
    periods = pd.PeriodIndex.from_ordinals(values(coded.dictionary), freq=frequency)
    starts = pa.array(periods.start_time).cast(pa.timestamp("us"), safe=False)
    return pa.DictionaryArray.from_arrays(coded.indices, starts, safe=False)


def parquet_types(reader: Any, declared: pa.Schema | None) -> dict[str, pa.DataType]:
    """A Parquet file's columns, with what Arrow's reader leaves out of their types.

    `declared` is the schema that an Arrow writer recorded in the file, if one did.
    """
    schema, leaves = reader.schema_arrow, reader.metadata.schema
    stored = dict(zip(schema.names, schema.types, strict=True))
    written = {field.name: field for field in declared or ()}
    for leaf, path in enumerate(reader.column_paths):
        name, kind = path[0], stored[path[0]]
        if types.is_timestamp(kind) and leaves.column(leaf).physical_type == "INT96":
            # Spark, Hive and Impala store instants so. Arrow records its own zone.
            zone = getattr(written[name].type, "tz", None) if name in written else "UTC"
            stored[name] = pa.timestamp(kind.unit, zone)
    for name in written.keys() & stored.keys():
        field, kind = written[name], stored[name]
        notes = field.metadata or {}
        if types.is_dictionary(field.type):  # Arrow restores only those of text
            entries = kind.value_type if types.is_dictionary(kind) else kind
            stored[name] = pa.dictionary(pa.int32(), entries, field.type.ordered)
        elif notes.get(b"ARROW:extension:name") == _PERIOD.encode():
            # Arrow knows the type only once pandas has been asked for it.
            from pandas.core.arrays.arrow.extension_types import ArrowPeriodType

            options = json.loads(notes[b"ARROW:extension:metadata"])
            stored[name] = ArrowPeriodType(options["freq"])
    return stored


def lacks_type(stored: pa.DataType) -> bool:
    """Whether Arrow may decode a column of `parquet_types` in a plainer type."""
    entries = stored.value_type if types.is_dictionary(stored) else stored
    return _extension(stored) == _PERIOD or bool(getattr(entries, "tz", None))


def as_stored(array: pa.Array, stored: pa.DataType) -> pa.Array:
    """A decoded Parquet column, with the zone or the periods of `parquet_types`."""
    if _extension(stored) == _PERIOD and types.is_integer(array.type):
        return pa.ExtensionArray.from_storage(stored, array)
    entries = stored.value_type if types.is_dictionary(stored) else stored
    if types.is_timestamp(array.type) and getattr(entries, "tz", None):
        return array.view(pa.timestamp(array.type.unit, entries.tz))
    return array
