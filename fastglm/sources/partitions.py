"""Partition keys as columns, and the files that a filter on them leaves."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress

import pyarrow as pa

from fastglm.errors import DataError, FormulaError
from fastglm.expressions import resolve
from fastglm.sources.column_types import column_type, convert, plain, unify
from fastglm.sources.folders import hive_keys
from fastglm.sources.key_types import typed_key
from fastglm.sources.layout import Request
from fastglm.sources.names import merged_names, spellings
from fastglm.sources.pruning import survivors
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import File

# The names of the columns that a file stores, given the file's number.
StoredNames = Callable[[int], Sequence[str]]
# Only the wording of an error depends on these, so a few will do.
_FOLDERS_COMPARED = 8


def hive_columns(files: Sequence[File], request: Request) -> dict[str, pa.Array]:
    """Each needed key's value in each file, null where its path has none."""
    spelled = {
        names: spellings(request.needed, names, f"The path of {file.name}")
        for names, file in {tuple(file.keys): file for file in files}.items()
    }
    keys = {}
    for name in request.needed:
        if not any(name in found for found in spelled.values()):
            continue
        texts = [f.keys.get(spelled[tuple(f.keys)].get(name, name)) for f in files]
        try:
            keys[name] = typed_key(texts, request.kinds.get(name))
        except pa.ArrowInvalid as reason:
            raise DataError(
                f"The partition key {name!r} was of kind {request.kinds[name]} in the "
                f"fit, but is not in the folders around {files[0].name}: {reason}. "
                "Rename that folder."
            ) from None
    return keys


def passing(count: int, keys: Mapping[str, pa.Array], request: Request) -> list[int]:
    """The numbers of the files whose keys the filter does not rule out."""
    if not keys or not request.selection.filters:
        return list(range(count))
    constants = {
        name: convert(array, unify(name, {array.type: request.name}), True)
        for name, array in keys.items()
        if name in request.selection.compared and plain(array.type) != pa.null()
    }
    types = {n: column_type(n, a.type, keys=keys[n]) for n, a in constants.items()}
    try:
        filters = [resolve(test, types) for test in request.selection.filters]
        mask = survivors(filters, count, constants, {})
    except FormulaError:  # the files may hold the key too, in a type that suits
        return list(range(count))
    return list(compress(range(count), mask))


def unpruned(
    files: Sequence[File],
    keys: Mapping[str, pa.Array],
    request: Request,
    names_of: StoredNames,
) -> list[int]:
    """The numbers of the files that the filter must see.

    A folder's key rules out only files that do not store that column themselves. On a
    disk each is asked. On an object store, where that would undo the pruning, one file
    of each form of path is, and all of them only if one such stores a key.
    """
    numbers = passing(len(files), keys, request)
    ruled_out = sorted(set(range(len(files))).difference(numbers))
    if not ruled_out:
        return numbers
    compared = [name for name in request.selection.compared if name in keys]

    def stores_a_key(number: int) -> bool:
        names = _readable(names_of, number)
        return bool(spellings(compared, names, files[number].name))

    if files[ruled_out[0]].store.is_remote:
        by_form = {_form_of_path(files[number]): number for number in ruled_out}
        if not any(list(in_parallel(stores_a_key, [*by_form.values(), *numbers[:1]]))):
            return numbers
        stores = list(in_parallel(stores_a_key, ruled_out))
    else:
        stores = list(map(stores_a_key, ruled_out))
    return sorted([*numbers, *compress(ruled_out, stores)])


def _readable(names_of: StoredNames, number: int) -> Sequence[str]:
    """The columns of a file in a partition that is not wanted, and may be broken."""
    try:
        return names_of(number)
    except DataError:
        return ()


def _form_of_path(file: File) -> str:
    """A file's folder, without the values of its keys."""
    return re.sub("=[^/]*", "=", file.url.rpartition("/")[0])


def require_columns(
    files: Sequence[File],
    numbers: Sequence[int],
    known: Iterable[str],
    request: Request,
    names_of: StoredNames,
) -> None:
    """Refuse a column that the files with these `numbers` lack, having only `known`.

    If other partitions have it, the fault is the data's, and not the formula's.
    """
    known = dict.fromkeys(known)
    if (column := request.first_missing(known)) is None:
        return
    others = sorted(set(range(len(files))).difference(numbers))
    one_a_folder = list({os.path.dirname(files[n].url): n for n in others}.values())
    for number in one_a_folder[:: max(len(one_a_folder) // _FOLDERS_COMPARED, 1)]:
        if spellings([column], _readable(names_of, number), files[number].name):
            partition = os.path.dirname(files[numbers[0]].name)
            raise DataError(
                f"The partition {partition} has no column {column!r}, which "
                f"{files[number].name} has. Write that partition again, with it."
            )
    request.require(known)


def key_names(files: Sequence[File], folders: Sequence[str]) -> list[str]:
    """The keys that count as columns for `y ~ .`: not those above the named folder."""
    above = hive_keys(folders[0]) if len(folders) == 1 else files[0].keys
    return [
        name
        for name in merged_names(list(file.keys) for file in files)
        if name not in above or len({file.keys.get(name) for file in files}) > 1
    ]


def identity(files: Sequence[File], request: Request, versions: object = None) -> str:
    """A digest of which rows the files hold now, and which of them are selected."""
    digest = hashlib.sha256(repr((str(request.selection), versions)).encode())
    for file in files:
        digest.update(ascii((file.url, file.size, file.modified)).encode())
    return digest.hexdigest()
