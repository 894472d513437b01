"""Text as labels: one Unicode form for each, and its place in a given order."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError
from fastglm.expressions.arrays import valid, values, wrap
from fastglm.expressions.tree import Expr, unparse

# NFC changes no text below U+0300, the first combining mark, whose UTF-8 starts so.
_FIRST_COMBINING_BYTE = 0xCC


def nfc(text: str) -> str:
    """The composed form, in which `e` and a grave accent are the one letter `è`."""
    return unicodedata.normalize("NFC", text)


def composed(array: pa.Array) -> pa.Array:
    """Text in Unicode's NFC. The array itself comes back if no value changes.

    Examples
    --------
    >>> composed(pa.array(["Gene\\u0300ve", None])).to_pylist() == ["Gen\\xe8ve", None]
    True
    """
    if pa.types.is_dictionary(array.type):
        stored = array.dictionary
        if (entries := composed(stored)) is stored:
            return array
        distinct = entries.dictionary_encode()
        codes = distinct.indices.take(array.indices)
        return pa.DictionaryArray.from_arrays(codes, distinct.dictionary, safe=False)
    if array.type == pa.string_view():
        return composed(array.cast(pa.large_string()))
    if array.type not in (pa.string(), pa.large_string()) or not _has_marks(array):
        return array
    # Older releases of Arrow's utf8_normalize only decompose.
    texts = array.to_pylist()
    changed = [text and nfc(text) for text in texts]
    return array if changed == texts else pa.array(changed, array.type)


def _has_marks(texts: pa.Array) -> bool:
    """Whether any character is from U+0300 on, by one scan of the bytes."""
    _, offsets, data = texts.buffers()
    if not len(texts) or not data:
        return False
    ends = np.frombuffer(
        offsets,
        np.int32 if texts.type == pa.string() else np.int64,
        texts.offset + len(texts) + 1,
    )
    used = np.frombuffer(data, np.uint8)[ends[texts.offset] : ends[-1]]
    return bool(used.max(initial=0) >= _FIRST_COMBINING_BYTE)


def ranks(texts: pa.Array, order: Sequence[str], expr: Expr) -> pa.Array:
    """The place of each text in `order`, from 0. `expr` gave the texts."""
    if not pa.types.is_dictionary(texts.type):
        texts = texts.cast(pa.large_string()).dictionary_encode()
    place = {nfc(text): at for at, text in enumerate(order)}
    entries = composed(texts.dictionary.cast(pa.large_string())).to_pylist()
    table = np.array([place.get(entry, -1) for entry in entries], np.int64)
    found = wrap(table, valid(texts.dictionary)).take(texts.indices)
    if (unknown := (values(found) < 0) & valid(found)).any():
        raise DataError(
            f"{unparse(expr)} is {texts[int(np.argmax(unknown))].as_py()!r}, which has "
            f"no place in its order ({' < '.join(order[:8])}). Add it to the "
            "categories, or filter out its rows."
        )
    return found
