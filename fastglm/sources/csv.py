"""Opening CSV files: one read to count the rows and settle the types, then chunks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from fastglm.errors import DataError
from fastglm.sources import csv_file, partitions
from fastglm.sources.chunks import (
    Batch,
    SelfContained,
    Source,
    chunk_count,
    even_runs,
)
from fastglm.sources.column_types import TEXT
from fastglm.sources.csv_file import Header
from fastglm.sources.csv_survey import Stretch, survey
from fastglm.sources.csv_totals import refuse_totals
from fastglm.sources.csv_types import Evidence, parsed
from fastglm.sources.layout import (
    BatchSchema,
    Piece,
    Request,
    compared_with_text,
    refuse_repeated_names,
)
from fastglm.sources.parquet_chunk import repeated
from fastglm.sources.storage import File


class _FileStretch(NamedTuple):
    file: File
    header: Header
    stretch: Stretch
    keys: tuple[tuple[str, pa.Scalar], ...]


@dataclass(frozen=True)
class CsvChunk(SelfContained):
    """Stretches of CSV files. See `Chunk`."""

    parts: tuple[_FileStretch, ...] = field(repr=False)
    types: Mapping[str, pa.DataType] = field(repr=False)
    copied: Mapping[str, pa.DataType] = field(repr=False)
    layout: BatchSchema = field(repr=False)
    rows: int

    def batches(self, memory: int, parallel: bool = False) -> Iterator[Batch]:
        block = min(max(memory // 128, csv_file.LINE_BYTES), csv_file.BLOCK_BYTES)
        pieces = (p for part in self.parts for p in self._read(part, block, parallel))
        return self.layout.batches(pieces, self.layout.batch_rows(memory))

    def _read(self, part: _FileStretch, block: int, parallel: bool) -> Iterator[Piece]:
        file, header, (span, extent), keys = part
        names = [name for name in {**self.types, **self.copied} if name in header.names]
        for texts, rows in csv_file.text_batches(
            file, header, names, block, parallel, extent
        ):
            constants = {name: repeated(value, rows) for name, value in keys}
            arrays, copies = (
                constants | _parse(file, texts, types)
                for types in (self.types, self.copied)
            )
            yield self.layout.piece(arrays, span._replace(rows=rows), copies)
            span = span._replace(start=span.start + rows)


def _parse(
    file: File, texts: Mapping[str, pa.Array], types: Mapping[str, pa.DataType]
) -> dict[str, pa.Array]:
    arrays = {}
    for name in texts.keys() & types.keys():
        try:
            arrays[name] = parsed(texts[name], types[name])
        except pa.ArrowInvalid as error:
            file.check()
            raise DataError(
                f"Column {name!r} in {file.name}: {error}. Correct it."
            ) from None
    return arrays


def open_csv(
    files: Sequence[File], request: Request, keys: dict[str, pa.Array]
) -> Source:
    """A source on CSV files, whose types hold for every row of them all."""
    numbers = partitions.passing(len(files), keys, request) or [0]
    headers = {number: csv_file.read_header(files[number]) for number in numbers}
    for number, header in headers.items():
        _check_header(files[number], header, request, keys)
    request.require(
        dict.fromkeys([*(n for h in headers.values() for n in h.names if n), *keys])
    )
    computed, copied = _no_evidence(request)
    evidence = [*computed.values(), *copied.values()]
    stretches = list(survey(files, headers, evidence, request.threads))
    types = {name: e.decide(name in request.columns) for name, e in computed.items()}
    for number, header in headers.items():
        refuse_totals(files[number], header, types)
    copies = {name: e.decide(False) for name, e in copied.items()}
    seen = {name: {kind: request.name} for name, kind in types.items()}
    stored = {name: {kind: request.name} for name, kind in copies.items()}
    for name, array in keys.items():
        if any(name not in header.names for header in headers.values()):
            for sightings in (seen, stored):
                sightings.setdefault(name, {})[array.type] = "the folders' names"
    layout = request.layout(stored | seen, stored)
    if not stretches:
        raise request.no_rows()
    parts = []
    for stretch in stretches:
        number = stretch.span.number
        header = headers[number]
        own = tuple((n, a[number]) for n, a in keys.items() if n not in header.names)
        parts.append(_FileStretch(files[number], header, stretch, own))
    types |= {name: TEXT for name, kind in types.items() if kind == pa.string()}
    sizes = [stretch.span.rows for stretch in stretches]
    rows = sum(sizes)
    chunks = [
        CsvChunk(
            tuple(parts[i] for i in run),
            types,
            copies,
            layout,
            sum(sizes[i] for i in run),
        )
        for run in even_runs(sizes, chunk_count(rows, request.threads))
    ]
    identity = partitions.identity(files, request)
    return request.source(layout, chunks, rows, (file.url for file in files), identity)


def _check_header(
    file: File, header: Header, request: Request, keys: Mapping[str, pa.Array]
) -> None:
    """Refuse a first row that is not the header: its rows would all seem missing."""
    refuse_repeated_names(header.names, request.needed, file.name)
    wanted = [name for name in request.needed if name not in keys]
    if wanted and not set(wanted) & set(header.names):
        request.require(
            [*filter(None, header.names), *keys],
            f" The first line of {file.name} must name the columns: remove any title "
            "above them, and separate them by commas, semicolons, tabs or bars.",
        )


def _no_evidence(request: Request) -> tuple[dict[str, Evidence], dict[str, Evidence]]:
    """The computed and the copied columns, before any of their values is seen."""
    quoted = {n for test in request.selection.filters for n in compared_with_text(test)}
    unshown = set(request.selection.keys) - {
        *request.columns,
        *request.selection.compared,
    }
    labels = request.labels | quoted | unshown
    computed = {
        n: Evidence(n, n in labels, request.kinds.get(n)) for n in request.computed
    }
    copied = {name: Evidence(name, True, None) for name in request.verbatim}
    return computed, copied
