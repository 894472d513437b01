"""Partition keys as columns, and the files that a filter on them leaves."""

import hashlib
import re
from collections.abc import Sequence
from itertools import compress

import pyarrow as pa

from fastglm.errors import DataError, FormulaError
from fastglm.expressions import Kind
from fastglm.sources.column_types import TYPE_OF_KIND, convert, plain, unify
from fastglm.sources.layout import Request
from fastglm.sources.listing import hive_keys
from fastglm.sources.pruning import survivors
from fastglm.sources.storage import File

_PRINTS_BACK = re.compile(r"0|-?[1-9][0-9]{0,19}")


def hive_columns(files: Sequence[File], request: Request) -> dict[str, pa.Array]:
    """Each needed key's value in each file, null where its path has none."""
    known = {name for file in files for name in file.keys}
    return {
        name: _typed(name, files, request.kinds.get(name))
        for name in request.needed
        if name in known
    }


def _typed(name: str, files: Sequence[File], fitted: Kind | None) -> pa.Array:
    spelled = [file.keys.get(name) for file in files]
    texts = pa.array(spelled, pa.string())
    if texts.null_count == len(texts):
        return pa.nulls(len(texts))
    if fitted == "text":
        return texts
    whole = all(
        _PRINTS_BACK.fullmatch(text) for text in set(spelled) if text is not None
    )
    candidates = [pa.int64(), pa.uint64()] if whole or fitted == "integer" else []
    if fitted is not None:
        candidates += [TYPE_OF_KIND["number" if fitted == "integer" else fitted]]
    for candidate in candidates:
        try:
            return texts.cast(candidate)
        except pa.ArrowInvalid as error:
            reason = error
    if fitted is None:
        return texts
    raise DataError(
        f"The partition key {name!r} was of kind {fitted} in the fit, but is not in "
        f"the folders around {files[0].name}: {reason}. Rename that folder."
    )


def passing(count: int, keys: dict[str, pa.Array], request: Request) -> list[int]:
    """The numbers of the files whose keys the filter does not rule out."""
    if not keys or not request.selection.filters:
        return list(range(count))
    constants = {
        name: convert(array, unify(name, {array.type: request.name}), True)
        for name, array in keys.items()
        if name in request.selection.compared and plain(array.type) != pa.null()
    }
    try:
        mask = survivors(request.selection.filters, count, constants, {})
    except FormulaError:  # the files may hold the key too, in a type that suits
        return list(range(count))
    return list(compress(range(count), mask))


def key_names(files: Sequence[File], folders: Sequence[str]) -> list[str]:
    """The keys that count as columns for `y ~ .`: not those above the named folder."""
    names = dict.fromkeys(name for file in files for name in file.keys)
    above = hive_keys(folders[0]) if len(folders) == 1 else files[0].keys
    return [
        name
        for name in names
        if name not in above or len({file.keys.get(name) for file in files}) > 1
    ]


def identity(files: Sequence[File], request: Request, versions: object = None) -> str:
    """A digest of which rows the files hold now, and which of them are selected."""
    digest = hashlib.sha256(repr((str(request.selection), versions)).encode())
    for file in files:
        digest.update(ascii((file.url, file.size, file.modified)).encode())
    return digest.hexdigest()
