"""The one read of CSV files, in parallel, which counts, types and keeps their rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError, TransientError
from fastglm.expressions import kind_of, numbers
from fastglm.sources import csv_file
from fastglm.sources.chunks import CHUNKS_PER_THREAD, Span
from fastglm.sources.csv_types import ColumnType, Evidence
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


def survey(
    headers: Mapping[int, csv_file.Header], evidence: Sequence[Evidence], threads: int
) -> Iterator[Stretch]:
    """The stretches of the files, by their numbers. `evidence` takes in their values.

    Files are cut at line ends, on the guess that none is inside a quoted value. An
    extent that reads cleanly proves that the next starts with a row. If one does not,
    its file is read whole, which also gives a real fault its line number.
    """
    from fastglm.engine.spill import SpillFile

    def examine(task: tuple[int, range | None]) -> tuple[Stretch, dict] | None:
        (number, extent), header = task, headers[task[0]]
        stretch = Stretch(header, extent, Span(header.file.name, number, 0, 0))
        own = {column.name: replace(column, seen={}) for column in evidence}
        kept: Any = SpillFile((), MEMORY_BYTES / len(tasks))
        try:
            for texts, rows in stretch.blocks([*own]):
                span = stretch.span._replace(start=stretch.span.rows)
                cells = {n: own[n].add(texts[n], span, header.delimiter) for n in texts}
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
        return replace(stretch, kept=kept), own

    size = sum(h.file.size for h in headers.values()) // (CHUNKS_PER_THREAD * threads)
    tasks = [(n, e) for n in headers for e in csv_file.extents(headers[n], size)]
    results = zip(tasks, in_parallel(examine, tasks, threads), strict=True)
    for number, group in groupby(results, lambda result: result[0][0]):
        findings, start = [finding for _, finding in group], 0
        if None in findings:
            findings = [examine((number, None))]
        for stretch, found in filter(None, findings):
            for column in evidence:
                for form, example in found[column.name].seen.items():
                    example = example._replace(row=start + example.row)
                    column.seen.setdefault(form, example)
            if stretch.span.rows:
                yield replace(stretch, span=stretch.span._replace(start=start))
            start += stretch.span.rows


def refuse_totals(
    stretches: Sequence[Stretch], types: Mapping[str, ColumnType], files: int
) -> None:
    """Refuse a file whose last row holds the others' sums, as far as they are printed.

    To rule out chance, it must do so in two columns, or with a column's largest value,
    and the sums must be longer where there are many `files`.
    """
    names = [n for n in types if kind_of(types[n].type) in ("number", "integer")]
    total, count, largest, last = np.zeros((4, len(names)))
    for cells, rows in (b for s in stretches if names for b in s.blocks(names)):
        values = np.zeros((len(names), rows))
        for index, name in enumerate(names):
            if name in cells:
                values[index] = numbers(types[name].parse(cells[name]))
        values[~np.isfinite(values)] = 0
        total, count = total + values.sum(1), count + np.count_nonzero(values, axis=1)
        largest = np.maximum(largest, np.abs(values).max(1))
        if len(filled := np.flatnonzero(values.any(0))):
            last = values[:, filled[-1]]
    unit = [10.0 ** -len(f"{value:.12g}".partition(".")[2]) for value in last]
    rounding = np.minimum(unit * np.sqrt(count), _MOST_ROUNDING * np.abs(last))
    is_sum = (np.abs(total - 2 * last) <= rounding) & (last != 0)
    is_long = (count - 1)[is_sum].sum() >= _LEAST_SUMMANDS * (1 + 2 * np.log10(files))
    if is_long and (is_sum.sum() > 1 or (np.abs(last) == largest)[is_sum].any()):
        raise DataError(
            f"The last row of {stretches[0].span.name} holds totals: its "
            f"{names[is_sum.argmax()]} is the sum of the rows above. Remove that row, "
            "or move it up if it is data."
        )
