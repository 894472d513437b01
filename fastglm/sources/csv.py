"""Opening CSV files: one read, which counts their rows, types and keeps them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError, TransientError
from fastglm.expressions import kind_of, numbers
from fastglm.sources import csv_file, partitions
from fastglm.sources.chunks import (
    CHUNKS_PER_THREAD,
    Batch,
    SelfContained,
    Source,
    Span,
    chunk_count,
    even_runs,
)
from fastglm.sources.csv_file import Header
from fastglm.sources.csv_types import ColumnType, Evidence
from fastglm.sources.layout import (
    BatchSchema,
    Piece,
    Request,
    compared_with_text,
    refuse_repeated_names,
)
from fastglm.sources.names import spellings
from fastglm.sources.parquet_chunk import repeated
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import File
from fastglm.spill import SpillFile

# This much of what is read stays in memory, and the rest in the temporary folder.
MEMORY_BYTES = 8 * 2**20
# A sum of fewer numbers than this, zeros aside, too often equals the next by chance.
_LEAST_SUMMANDS = 5
# The share of a total that the rounding of printed numbers may explain.
_MOST_ROUNDING = 0.005
_Types = Mapping[str, ColumnType]


@dataclass
class Stretch:
    """Consecutive rows of a file: those of an extent of its bytes, or else all."""

    header: Header
    extent: range | None
    span: Span
    kept: SpillFile | None = None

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


@dataclass(frozen=True)
class CsvChunk(SelfContained):
    """Stretches of CSV files, each with its folders' keys. See `Chunk`."""

    parts: list[tuple[Stretch, dict[str, pa.Scalar]]] = field(repr=False)
    computed: _Types = field(repr=False)
    copied: _Types = field(repr=False)
    layout: BatchSchema = field(repr=False)
    rows: int

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        return self.layout.batches(self._pieces(), self.layout.batch_rows(memory))

    def _pieces(self) -> Iterator[Piece]:
        for stretch, keys in self.parts:
            span = stretch.span._replace(rows=0)
            for cells, rows in stretch.blocks([*{**self.computed, **self.copied}]):
                span = span._replace(start=span.start + span.rows, rows=rows)
                folders = {name: repeated(value, rows) for name, value in keys.items()}
                arrays, copies = (
                    folders | {n: types[n].parse(cells[n]) for n in cells if n in types}
                    for types in (self.computed, self.copied)
                )
                yield self.layout.piece(arrays, span, copies)


def open_csv(
    files: Sequence[File], request: Request, keys: dict[str, pa.Array]
) -> Source:
    """A source on CSV files, which this reads."""

    def names_of(number: int) -> Sequence[str]:
        return csv_file.read_header(files[number], request.csv).names

    numbers = partitions.unpruned(files, keys, request, names_of) or [0]
    headers = {number: _header(files[number], request, keys) for number in numbers}
    known = [name for header in headers.values() for name in header.names if name]
    partitions.require_columns(files, numbers, [*known, *keys], request, names_of)
    stretches, computed, copied = _typed(headers, request)
    seen, stored = (
        {name: {column.type: request.name} for name, column in types.items()}
        for types in (computed, copied)
    )
    for name, array in keys.items():
        if any(name not in header.names for header in headers.values()):
            for sightings in (seen, stored):
                sightings.setdefault(name, {})[array.type] = "the folders' names"
    layout = request.layout(stored | seen, stored, keys=keys)
    if not stretches:
        raise request.no_rows()
    parts = [(s, {n: a[s.span.number] for n, a in keys.items()}) for s in stretches]
    sizes = [stretch.span.rows for stretch in stretches]
    chunks = []
    for run in even_runs(sizes, chunk_count(sum(sizes), request.threads)):
        own, rows = [parts[i] for i in run], sum(sizes[i] for i in run)
        chunks.append(CsvChunk(own, computed, copied, layout, rows))
    identity = partitions.identity(files, request, sorted(request.csv.items()))
    return request.source(layout, chunks, sum(sizes), (f.url for f in files), identity)


def _header(file: File, request: Request, keys: Collection[str]) -> Header:
    """A file's header, with the needed columns spelled as the request spells them."""
    header = csv_file.read_header(file, request.csv)
    stored = spellings(request.needed, header.names, file.name)
    asked = dict(zip(stored.values(), stored, strict=True))
    names = tuple(asked.get(name, name) for name in header.names)
    refuse_repeated_names(names, request.needed, file.name)
    if not asked:  # if this is not the header, the file's rows would all seem missing
        request.require(
            [*filter(None, names), *keys],
            f" Line {header.skipped + 1} of {file.name} was taken as its header. If it "
            'is not, give csv={"skip_rows": 2} or csv={"delimiter": ";"}, as needed.',
        )
    return header._replace(names=names)


def _typed(
    headers: Mapping[int, Header], request: Request
) -> tuple[list[Stretch], _Types, _Types]:
    """Read the files: their stretches, and the computed and the copied columns' types."""
    selection, kinds = request.selection, request.kinds
    quoted = {name for test in selection.filters for name in compared_with_text(test)}
    unshown = set(selection.keys) - {*request.columns, *selection.compared}
    labels = request.labels | quoted | unshown
    options = request.csv.get("decimal"), request.csv.get("date_format")
    evidence = {
        n: Evidence(n, n in labels, kinds.get(n), *options) for n in request.needed
    } | {n: Evidence(n, True, None, *options) for n in request.verbatim}
    stretches = list(_survey(headers, [*evidence.values()], request.threads))
    has_commas = any("comma" in e.seen and not e.is_label for e in evidence.values())
    computed = {
        n: replace(evidence[n], is_label=n in labels, fitted=kinds.get(n)).decide(
            n in request.columns, n in quoted, has_commas
        )
        for n in request.computed
    }
    copied = {n: evidence[n].decide(False, False, has_commas) for n in request.verbatim}
    for _, own in groupby(stretches, lambda stretch: stretch.span.number):
        _refuse_totals([*own], computed, len(headers))
    return stretches, computed, copied


def _survey(
    headers: Mapping[int, Header], evidence: Sequence[Evidence], threads: int
) -> Iterator[Stretch]:
    """The stretches of the files, by their numbers. `evidence` takes in their values.

    Files are cut at line ends, on the guess that none is inside a quoted value. An
    extent that reads cleanly proves that the next starts with a row. If one does not,
    its file is read whole, which also gives a real fault its line number.
    """

    def examine(task: tuple[int, range | None]) -> tuple[Stretch, dict] | None:
        (number, extent), header = task, headers[task[0]]
        stretch = Stretch(header, extent, Span(header.file.name, number, 0, 0))
        own = {column.name: replace(column, seen={}) for column in evidence}
        kept: SpillFile | None = SpillFile((), MEMORY_BYTES / len(tasks))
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
                for form, first in found[column.name].seen.items():
                    column.seen.setdefault(form, first._replace(row=start + first.row))
            if stretch.span.rows:
                yield replace(stretch, span=stretch.span._replace(start=start))
            start += stretch.span.rows


def _refuse_totals(stretches: Sequence[Stretch], types: _Types, files: int) -> None:
    """Refuse a file whose last row holds the others' sums, as far as they are printed.

    To rule out chance, it must do so in two columns, or with a column's largest value,
    and the sums must be longer where there are many `files`.
    """
    own = [name for name in types if name in stretches[0].header.names]
    names = [n for n in own if kind_of(types[n].type) in ("number", "integer")]
    total, count, largest, last = np.zeros((4, len(names)))
    for cells, _ in (b for s in stretches if names for b in s.blocks(names)):
        values = np.array([numbers(types[n].parse(cells[n])) for n in names], float)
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
