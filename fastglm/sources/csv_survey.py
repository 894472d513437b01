"""The first read of CSV files, in parallel: their rows, and their values' forms."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from fastglm.errors import DataError
from fastglm.sources import csv_file
from fastglm.sources.chunks import CHUNKS_PER_THREAD, Span
from fastglm.sources.csv_file import Extent, Header
from fastglm.sources.csv_types import Evidence, Example
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import File


class Stretch(NamedTuple):
    """Consecutive rows of a file, and their bytes unless they are all of its rows."""

    span: Span
    extent: Extent | None


class _Finding(NamedTuple):
    """An extent's rows, which are None if it could not be read by itself."""

    number: int
    extent: Extent | None
    rows: int | None
    forms: list[dict[str, Example]]


def survey(
    files: Sequence[File],
    headers: Mapping[int, Header],
    evidence: Sequence[Evidence],
    threads: int,
) -> Iterator[Stretch]:
    """The stretches of the files in `headers`, whose values are added to `evidence`.

    Files are cut at line ends, on the guess that none is inside a quoted value. An
    extent that reads cleanly proves that the next starts with a row. If one does not,
    its file is read whole, which also gives a real fault its line number.
    """

    def examine(task: tuple[int, Extent | None]) -> _Finding:
        number, extent = task
        file, header, rows = files[number], headers[number], 0
        own = [Evidence(e.name, e.is_label, e.fitted) for e in evidence]
        present = [column for column in own if column.name in header.names]
        names = list(dict.fromkeys(column.name for column in present))
        try:
            for texts, more in csv_file.text_batches(
                file, header, names, extent=extent
            ):
                span = Span(file.name, number, rows, more)
                for column in present:
                    column.add(texts[column.name], span, header.separator)
                rows += more
        except DataError:
            if extent is None:
                raise
            return _Finding(number, extent, None, [])
        return _Finding(number, extent, rows, [column.forms for column in own])

    size = sum(files[n].size for n in headers) // (CHUNKS_PER_THREAD * threads)
    tasks = (
        (n, extent) for n in headers for extent in csv_file.extents(files[n], size)
    )
    for number, group in groupby(
        in_parallel(examine, tasks, threads), lambda f: f.number
    ):
        findings, start = list(group), 0
        if any(finding.rows is None for finding in findings):
            findings = [examine((number, None))]
        for _, extent, rows, forms in findings:
            if rows:
                for column, found in zip(evidence, forms, strict=True):
                    column.extend(found, start)
                yield Stretch(Span(files[number].name, number, start, rows), extent)
                start += rows
