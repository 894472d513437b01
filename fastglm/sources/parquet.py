"""Opening Parquet files: read the footers, agree on types, prune, and cut chunks."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, chain, compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.expressions import kind_of
from fastglm.sources import partitions
from fastglm.sources.chunks import Source, chunk_count, even_runs
from fastglm.sources.column_types import convert, effective, in_doubt, is_text, plain
from fastglm.sources.footers import ColumnStatistics, Footer, FooterReader
from fastglm.sources.layout import BatchSchema, Request
from fastglm.sources.parquet_chunk import ParquetChunk, Part
from fastglm.sources.pruning import Bounds, survivors
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import File

FILES_PER_TASK = 64

Seen = dict[str, dict[pa.DataType, str]]


class _Group(NamedTuple):
    """A row group: its file's number, its own, its first row and its length."""

    number: int
    place: int
    start: int
    rows: int


def read_footers(
    files: Sequence[File],
    reader: FooterReader,
    watched: Collection[str] = (),
    threads: int = 1,
) -> Iterator[Footer]:
    """The files' footers in order; remote ones are fetched at the same time."""
    if len(files) > 1 and files[-1].store.is_remote:
        return in_parallel(lambda file: reader.read(file, watched), files)
    if threads == 1 or len(files) <= FILES_PER_TASK:
        return (reader.read(file, watched) for file in files)

    def read(first: int) -> list[Footer]:
        return [reader.read(f, watched) for f in files[first : first + FILES_PER_TASK]]

    runs = in_parallel(read, range(0, len(files), FILES_PER_TASK), threads)
    return chain.from_iterable(runs)


def open_parquet(
    files: Sequence[File],
    request: Request,
    keys: dict[str, pa.Array],
    declared: pa.Schema | None = None,
    version: int | None = None,
) -> Source:
    """A source on files with these `keys`, and a table's `declared` schema if any."""
    footers = _footers(files, request, keys)
    if declared is None:
        shapes = {id(footer.shape): footer.shape for footer in footers.values()}
        names = [
            name for shape in shapes.values() for name in shape.all_names + shape.names
        ]
        request.require(dict.fromkeys([*names, *keys, *files[0].keys]))
    footers = {number: f for number, f in footers.items() if any(f.groups)}
    if not footers:
        raise request.no_rows()
    layout = _layout(files, footers, request, keys, declared)
    groups = [
        _Group(number, place, end - rows, rows)
        for number, footer in footers.items()
        for place, (rows, end) in enumerate(
            zip(footer.groups, accumulate(footer.groups))
        )
    ]
    if request.selection.filters:
        groups = list(compress(groups, _may_pass(footers, layout, keys)))
    groups = [group for group in groups if group.rows]
    rows = sum(group.rows for group in groups)
    if not rows:
        raise request.no_rows()
    chunks = []
    for run in even_runs([g.rows for g in groups], chunk_count(rows, request.threads)):
        parts = _parts([groups[i] for i in run], files, footers, keys)
        chunks.append(ParquetChunk(parts, layout, sum(part.rows for part in parts)))
    versions = version, [footer.checksum for footer in footers.values()]
    identity = partitions.identity(files, request, versions)
    return request.source(layout, chunks, rows, (file.url for file in files), identity)


def _footers(
    files: Sequence[File], request: Request, keys: dict[str, pa.Array]
) -> dict[int, Footer]:
    """By file number, the footers of the files that their keys do not rule out."""
    reader = FooterReader(request.needed, set(request.computed))
    compared = request.selection.compared

    def read(numbers: Sequence[int]) -> dict[int, Footer]:
        chosen = [files[number] for number in numbers]
        return dict(
            zip(
                numbers,
                read_footers(chosen, reader, compared, request.threads),
                strict=True,
            )
        )

    footers = read(partitions.passing(len(files), keys, request) or [0])
    for shape in {
        id(footer.shape): footer.shape for footer in footers.values()
    }.values():
        for name, stored in zip(shape.names, shape.types, strict=True):
            # A file's own column beats its folder's name, and may compare otherwise.
            differs = name in keys and kind_of(stored) != kind_of(keys[name].type)
            if differs and name in compared and len(footers) < len(files):
                return read(range(len(files)))
    return footers


def _layout(
    files: Sequence[File],
    footers: dict[int, Footer],
    request: Request,
    keys: dict[str, pa.Array],
    declared: pa.Schema | None,
) -> BatchSchema:
    stored: Seen = {name: {} for name in request.needed}
    from_paths: Seen = {name: {} for name in request.needed}
    shapes = {id(f.shape): (f.shape, n) for n, f in reversed(footers.items())}
    for shape, number in reversed(shapes.values()):
        for name, kind in zip(shape.names, shape.types, strict=True):
            stored[name].setdefault(kind, files[number].name)
    for name, array in keys.items():
        for number, footer in footers.items():
            if name not in footer.shape.names and array[number].is_valid:
                from_paths[name][array.type] = f"the path of {files[number].name}"
                break
    for name in request.needed:
        stored[name] |= from_paths[name]
        if declared is not None and not stored[name]:
            stored[name][declared.field(name).type] = request.name
    doubts = [n for n in request.needed if in_doubt(stored[n], request.kinds.get(n))]
    seen = stored
    if doubts:
        needs = _needs([files[number] for number in footers], doubts)
        seen = stored | {name: needs[name] | from_paths[name] for name in doubts}
    return request.layout(seen, stored)


def _needs(files: Sequence[File], names: Sequence[str]) -> Seen:
    """The types that these columns' values need, by a second look at the footers."""
    seen: Seen = {name: {} for name in names}
    footers = read_footers(files, FooterReader(names, ()), names)
    for file, footer in zip(files, footers, strict=True):
        for name, kind in zip(footer.shape.names, footer.shape.types, strict=True):
            groups = footer.statistics.get(name, [])
            empty = sum(group.nulls or 0 for group in groups) == sum(footer.groups)
            ends = [end for group in groups for end in group[:2] if end is not None]
            seen[name].setdefault(effective(kind, empty, ends), file.name)
    return seen


def _may_pass(
    footers: dict[int, Footer], layout: BatchSchema, keys: dict[str, pa.Array]
) -> np.ndarray:
    """For each row group, whether its keys and statistics let a row pass the filter."""
    numbers = [number for number, footer in footers.items() for _ in footer.groups]
    constants, bounds = {}, {}
    for name in layout.selection.compared:
        target = layout.schema.types[layout.schema.names.index(name)]
        if any(name in footer.shape.names for footer in footers.values()):
            if is_text(target) or not pa.types.is_dictionary(target):
                bounds[name] = _bounds(name, plain(target), footers.values())
        elif name in keys:
            constants[name] = convert(keys[name].take(numbers), target, True)
    return survivors(layout.selection.filters, len(numbers), constants, bounds)


def _bounds(name: str, target: pa.DataType, footers: Collection[Footer]) -> Bounds:
    """The extremes of each row group, converted just as its rows will be."""
    by_type: dict[pa.DataType, list[tuple[int, ColumnStatistics]]] = {}
    count = 0
    for footer in footers:
        if name in footer.statistics:
            stored = plain(footer.shape.types[footer.shape.names.index(name)])
            by_type.setdefault(stored, []).extend(
                enumerate(footer.statistics[name], count)
            )
        count += len(footer.groups)
    # Each end is taken from the converted values, or from a leading null.
    order, complete = np.zeros(count, np.int64), np.zeros(count, bool)
    lows, highs, filled = [pa.nulls(1, target)], [pa.nulls(1, target)], 1
    for stored, entries in by_type.items():
        places, groups = map(list, zip(*entries, strict=True))
        try:
            low = convert(pa.array([g.low for g in groups], stored), target, True)
            high = convert(pa.array([g.high for g in groups], stored), target, True)
        except (pa.ArrowException, OverflowError):
            continue
        lows.append(low)
        highs.append(high)
        order[places] = filled + np.arange(len(places))
        filled += len(places)
        if not pa.types.is_floating(stored):
            complete[places] = [group.nulls == 0 for group in groups]
    low, high = (pa.concat_arrays(ends).take(order) for ends in (lows, highs))
    return Bounds(low, high, complete)


def _parts(
    groups: Sequence[_Group],
    files: Sequence[File],
    footers: dict[int, Footer],
    keys: dict[str, pa.Array],
) -> tuple[Part, ...]:
    parts: list[Part] = []
    for number, place, start, rows in groups:
        if parts and parts[-1].number == number and parts[-1].groups.stop == place:
            last = parts[-1]
            longer = range(last.groups.start, place + 1)
            parts[-1] = last._replace(groups=longer, rows=last.rows + rows)
            continue
        shape, _, _, checksum = footers[number]
        own = tuple(
            (n, array[number]) for n, array in keys.items() if n not in shape.names
        )
        alone = range(place, place + 1)
        parts.append(
            Part(files[number], number, shape, alone, start, rows, own, checksum)
        )
    return tuple(parts)
