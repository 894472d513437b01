"""Opening CSV files, whose types hold for every row of them all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import pyarrow as pa

from fastglm.sources import partitions
from fastglm.sources.chunks import Batch, SelfContained, Source, chunk_count, even_runs
from fastglm.sources.csv_file import Header, read_header
from fastglm.sources.csv_survey import Stretch, refuse_totals, survey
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
from fastglm.sources.storage import File

_Types = Mapping[str, ColumnType]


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
    numbers = partitions.passing(len(files), keys, request) or [0]
    headers = {number: _header(files[number], request, keys) for number in numbers}
    request.require({n: 0 for h in headers.values() for n in h.names if n} | keys)
    stretches, computed, copied = _typed(headers, request)
    seen, stored = (
        {name: {column.type: request.name} for name, column in types.items()}
        for types in (computed, copied)
    )
    for name, array in keys.items():
        if any(name not in header.names for header in headers.values()):
            for sightings in (seen, stored):
                sightings.setdefault(name, {})[array.type] = "the folders' names"
    layout = request.layout(stored | seen, stored)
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
    header = read_header(file, request.csv)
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
    stretches = list(survey(headers, [*evidence.values()], request.threads))
    has_commas = any("comma" in e.seen and not e.is_label for e in evidence.values())
    computed = {
        n: replace(evidence[n], is_label=n in labels, fitted=kinds.get(n)).decide(
            n in request.columns, n in quoted, has_commas
        )
        for n in request.computed
    }
    copied = {n: evidence[n].decide(False, False, has_commas) for n in request.verbatim}
    for _, own in groupby(stretches, lambda stretch: stretch.span.number):
        refuse_totals([*own], computed, len(headers))
    return stretches, computed, copied
