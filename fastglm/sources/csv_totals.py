"""A spreadsheet's row of totals, which must not be fitted as one more observation."""

import math
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError
from fastglm.expressions import kind_of, numbers
from fastglm.sources import csv_file
from fastglm.sources.csv_file import Header
from fastglm.sources.csv_types import parsed
from fastglm.sources.storage import File

_TAIL_BYTES = 2**14
_LABEL = re.compile(
    rb"(?i)(?:^|[,;|\t])[\" ]*((?:grand |sub)?totals?|sum|summe|gesamt)[\": ]*(?:[,;|\t]|$)"
)


def refuse_totals(file: File, header: Header, types: Mapping[str, pa.DataType]) -> None:
    """Refuse a last row that is labelled as a total, and in a used column is one."""
    names = [
        name
        for name, kind in types.items()
        if name in header.names and kind_of(kind) in ("number", "integer")
    ]
    try:
        with file.open() as handle:
            size = min(file.size, _TAIL_BYTES)
            tail = handle.read_at(size, file.size - size).rstrip(b",;|\t \r\n")
    except OSError as error:
        raise file.failure(error, "CSV") from None
    if not (names and tail and (label := _LABEL.search(tail.splitlines()[-1]))):
        return
    sums, last = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    for texts, _ in csv_file.text_batches(file, header, names):
        for name in names:
            values = numbers(parsed(texts[name], types[name]))
            if len(values := values[~np.isnan(values)]):
                sums[name], last[name] = sums[name] + values.sum(), values[-1]
    for name in names:
        if last[name] and math.isclose(sums[name], 2 * last[name], rel_tol=1e-4):
            raise DataError(
                f"The last row of {file.name} reads {label[1].decode()!r}, and its "
                f"{name} is the sum of the rows above. Remove that row."
            )
