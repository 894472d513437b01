"""Which stored column a name means: its exact match, else one that differs in case."""

import re
from collections.abc import Iterable, Sequence

import pyarrow as pa

from fastglm.errors import DataError

# The names under which pandas and Dask save an index that has none, or read it back.
_NAMELESS_INDEX = re.compile(
    r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)?"
)


def spellings(
    wanted: Iterable[str], stored: Sequence[str], where: str
) -> dict[str, str]:
    """The stored name of each wanted column that `where`, a file or table, has.

    A stored column that is wanted by its exact name answers to no other: a model of
    `X` and `x` has two columns, though some file may lack one of them.
    """
    wanted = list(wanted)
    exact = set(wanted).intersection(stored)
    if exact.issuperset(wanted):
        return {name: name for name in wanted}
    others: dict[str, list[str]] = {}
    for name in stored:
        if name not in exact:
            others.setdefault(name.lower(), []).append(name)
    found = {}
    for name in wanted:
        matches = [name] if name in exact else others.pop(name.lower(), [])
        if len(matches) > 1:
            raise DataError(
                f"{where} has no column {name!r}, but has both {matches[0]!r} and "
                f"{matches[1]!r}. Write the one that you mean, or rename the other."
            )
        if matches:
            found[name] = matches[0]
    return found


def merged_names(files: Iterable[Sequence[str]]) -> list[str]:
    """The columns of several files, each under the first of its spellings."""
    names: list[str] = []
    for stored in dict.fromkeys(map(tuple, files)):
        exact = set(names).intersection(stored)
        respelled = {name.lower() for name in names if name not in exact}
        names += [
            name
            for name in dict.fromkeys(stored)
            if name not in exact and name.lower() not in respelled
        ]
    return names


def is_nameless_index(name: str) -> bool:
    """Whether a column is a data frame's saved row numbers, by its name."""
    return _NAMELESS_INDEX.fullmatch(name) is not None


def saved_index(schema: pa.Schema) -> list[str]:
    """The columns that pandas would read back as the index."""
    try:
        noted = (schema.pandas_metadata or {}).get("index_columns", [])
    except ValueError:  # the note is not JSON, so pandas did not write it
        noted = []
    return [name for name in schema.names if name in noted or is_nameless_index(name)]
