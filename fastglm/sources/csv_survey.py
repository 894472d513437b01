"""The one read of CSV files, in parallel, which counts, types and keeps their rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError, TransientError
from fastglm.expressions import numbers
from fastglm.sources import csv_file
from fastglm.sources.chunks import CHUNKS_PER_THREAD, Span
from fastglm.sources.csv_types import NUMBER_FORMS, ColumnType, Evidence
from fastglm.sources.remote import in_parallel

# This much of what is read stays in memory, and the rest in the temporary folder.
MEMORY_BYTES = 8 * 2**20
# A sum of fewer numbers than this, zeros aside, too often equals the next by chance.
_LEAST_SUMMANDS = 5
# The share of a total that the rounding of printed numbers may explain.
_MOST_ROUNDING = 0.005


@dataclass
class Stretch:
    """Consecutive rows of a file: those of an extent of its bytes, or else all."""

    header: csv_file.Header
    extent: range | None
    span: Span
    kept: Any = None

    def __reduce__(self) -> tuple[Any, ...]:  # another process reads the file itself
        return Stretch, (self.header, self.extent, self.span)

    def blocks(self, names: list[str]) -> Iterator[tuple[dict[str, pa.Array], int]]:
        """Those of the named columns that the file has, and their length, in blocks."""
        self.header.file.check()
        if self.kept is None:
            yield from csv_file.text_batches(self.header, names, self.extent)
        else:
            yield from ((dict(zip(b.schema.names, b)), len(b)) for b in self.kept)
        self.header.file.check()


class _Sum(NamedTuple):
    """A column's last number in a block, with its row, and a summary of them all."""

    name: str
    row: int
    last: float
    total: float
    summands: int
    largest: float


def survey(
    headers: Mapping[int, csv_file.Header], evidence: Sequence[Evidence], threads: int
) -> Iterator[Stretch]:
    """The stretches of the files, by their numbers. `evidence` takes in their values.

    Files are cut at line ends, on the guess that none is inside a quoted value. An
    extent that reads cleanly proves that the next starts with a row. If one does not,
    its file is read whole, which also gives a real fault its line number.
    """
    from fastglm.engine.spill import SpillFile

    def examine(task: tuple[int, range | None]) -> Any:
        (number, extent), header = task, headers[task[0]]
        stretch = Stretch(header, extent, Span(header.file.name, number, 0, 0))
        own = {column.name: replace(column, seen={}) for column in evidence}
        kept: Any = SpillFile((), MEMORY_BYTES / len(tasks))
        sums: list[_Sum] = []
        try:
            for texts, rows in stretch.blocks([*own]):
                span = stretch.span._replace(start=stretch.span.rows)
                cells = {n: own[n].add(texts[n], span, header.delimiter) for n in texts}
                sums += (s for n in cells if (s := _sum(own[n], cells[n], span.start)))
                stretch.span = stretch.span._replace(rows=span.start + rows)
                try:
                    if kept is not None:
                        kept.append(pa.record_batch(cells or {"": pa.nulls(rows)}))
                except TransientError:  # the folder is short of room: decode again
                    kept = None
        except DataError:
            if extent is None:
                raise
            return None
        return replace(stretch, kept=kept), own, sums

    size = sum(h.file.size for h in headers.values()) // (CHUNKS_PER_THREAD * threads)
    tasks = [(n, e) for n in headers for e in csv_file.extents(headers[n], size)]
    results = zip(tasks, in_parallel(examine, tasks, threads), strict=True)
    for number, group in groupby(results, lambda result: result[0][0]):
        findings, start, sums = [finding for _, finding in group], 0, []
        if None in findings:
            findings = [examine((number, None))]
        for stretch, found, more in filter(None, findings):
            for column in evidence:
                for form, example in found[column.name].seen.items():
                    example = example._replace(row=start + example.row)
                    column.seen.setdefault(form, example)
            sums += [block._replace(row=start + block.row) for block in more]
            if stretch.span.rows:
                yield replace(stretch, span=stretch.span._replace(start=start))
            start += stretch.span.rows
        _refuse_totals(headers[number].file.name, sums, len(headers))


def _sum(column: Evidence, cells: pa.Array, start: int) -> _Sum | None:
    if column.formats or not column.forms or not column.forms <= NUMBER_FORMS:
        return None
    values = numbers(ColumnType(pa.float64()).parse(cells))
    if not len(rows := np.flatnonzero(np.isfinite(values))):
        return None
    values = values[rows]
    summary = values.sum(), int(np.count_nonzero(values)), np.abs(values).max()
    return _Sum(column.name, start + rows[-1], values[-1], *summary)


def _refuse_totals(file: str, sums: list[_Sum], files: int) -> None:
    """Refuse a last row that holds the sums of the others, as far as they are printed.

    To rule out chance, it must do so in two columns, or with a column's largest value,
    and the sums must be longer where there are many files.
    """
    end, summands, matches = max((block.row for block in sums), default=0), 0, {}
    for final in (block for block in sums if block.row == end and block.last):
        blocks = [block for block in sums if block.name == final.name]
        count = sum(block.summands for block in blocks) - 1
        unit = 10.0 ** -len(f"{final.last:.12g}".partition(".")[2])
        rounding = min(unit * math.sqrt(count), _MOST_ROUNDING * abs(final.last))
        if abs(sum(block.total for block in blocks) - 2 * final.last) <= rounding:
            is_largest = all(block.largest <= abs(final.last) for block in blocks)
            matches[final.name], summands = is_largest, summands + count
    is_long = summands >= _LEAST_SUMMANDS * (1 + 2 * math.log10(files))
    if is_long and (len(matches) > 1 or any(matches.values())):
        raise DataError(
            f"The last row of {file} looks like a row of totals: its {min(matches)} is "
            "the sum of the rows above. Remove that row, or move it up if it is data."
        )
