"""What an input is: a file by its name, and an object by its class."""

import re
import sys
from collections.abc import Sequence

from fastglm.errors import DataError
from fastglm.sources.storage import File

_CSV_NAME = re.compile(r"\.(csv|tsv|tab|psv|txt)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
_OTHER_NAME = re.compile(
    r"\.(xlsx?|ods|zip|xz|jsonl?|feather|arrow|orc|avro|dta|sav|sas7bdat|xpt|rds|rda"
    r"|rdata|pkl|pickle|h5|hdf5|np[yz]|db|sqlite|duckdb)$",
    re.IGNORECASE,
)


def is_csv(name: str) -> bool:
    """Whether a file is read as delimited text."""
    return _CSV_NAME.search(name) is not None


def are_csv(files: Sequence[File]) -> bool:
    """Whether the files are all CSV, or else all to be read as Parquet."""
    formats = {is_csv(file.name): file.name for file in files}
    if len(formats) > 1:
        raise DataError(
            f"{formats[True]} is named as CSV, but {formats[False]} is not. "
            "Choose the files of one format with a glob, such as *.parquet."
        )
    for file in files:
        if other := _OTHER_NAME.search(file.name):
            advice = "Save it as Parquet or CSV, or load it into a table and give that."
            if not all(_OTHER_NAME.search(file.name) for file in files):
                advice = "Choose the other files with a glob, such as *.parquet."
            raise DataError(
                f"{file.name} is a {other[0]} file, which fastglm does not read. "
                + advice
            )
    return True in formats


def is_library_object(data: object, module: str, name: str) -> bool:
    """`isinstance`, for a library that is not imported unless the input is its own."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))
