"""Opening Parquet files: read the footers, agree on types, prune, and cut chunks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain, compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.sources import partitions
from fastglm.sources.chunks import Source, chunk_count, even_runs
from fastglm.sources.column_types import convert, effective, in_doubt, is_text, plain
from fastglm.sources.deletions import Deletions
from fastglm.sources.footers import (
    ColumnStatistics,
    Footer,
    FooterReader,
    Naming,
    Shape,
    may_store,
)
from fastglm.sources.layout import BatchSchema, Request
from fastglm.sources.names import spellings
from fastglm.sources.orders import Order
from fastglm.sources.parquet_chunk import FilePart, ParquetChunk
from fastglm.sources.pruning import Bounds, survivors
from fastglm.sources.remote import in_parallel
from fastglm.sources.snapshots import Snapshot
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
    files: Sequence[File], request: Request, keys: dict[str, pa.Array]
) -> Source:
    """A source on plain files, whose folders give them these `keys`."""
    lister = FooterReader((), ())

    def names_of(number: int) -> Sequence[str]:
        return lister.read(files[number]).shape.all_names

    compared = keys.keys() & request.selection.compared

    def names_if_keys(number: int) -> Sequence[str]:
        file = files[number]
        is_worth_it = file.store.is_remote or may_store(file, compared)
        return names_of(number) if is_worth_it else ()

    numbers = partitions.unpruned(files, keys, request, names_if_keys)
    if not numbers:
        request.require(dict.fromkeys([*names_of(0), *keys, *files[0].keys]))
        raise request.no_rows()
    footers = _footers(files, numbers, request, None)
    shapes = {id(footer.shape): footer.shape for footer in footers.values()}.values()
    if naming := _exact_naming(shapes, request.needed):
        footers = _footers(files, numbers, request, naming)
    known = [name for shape in shapes for name in shape.all_names + shape.names]
    known += [*keys, *files[0].keys]
    partitions.require_columns(files, numbers, known, request, names_of)
    return _source(files, footers, request, keys, naming, None)


def open_snapshot(snapshot: Snapshot, request: Request) -> Source:
    """A source on the live rows of a Delta or Iceberg table."""
    files, naming = snapshot.files, snapshot.stored_names
    keys = {name: known.values for name, known in snapshot.file_values.items()}
    may_pass = np.zeros(len(files), bool)
    may_pass[partitions.passing(len(files), keys, request)] = True
    for name in keys.keys() & request.selection.compared:
        may_pass |= ~snapshot.file_values[name].is_constant
    footers = _footers(files, np.flatnonzero(may_pass).tolist(), request, naming)
    return _source(files, footers, request, keys, naming, snapshot)


def _footers(
    files: Sequence[File],
    numbers: Sequence[int],
    request: Request,
    naming: Naming | None,
) -> dict[int, Footer]:
    """The footers of the files with these numbers, by number."""
    reader = FooterReader(request.needed, set(request.computed), naming)
    chosen = [files[number] for number in numbers]
    footers = read_footers(chosen, reader, request.selection.compared, request.threads)
    return dict(zip(numbers, footers, strict=True))


def _exact_naming(shapes: Collection[Shape], needed: Sequence[str]) -> Naming | None:
    """A stricter naming, if a file shows that `x` and `X` are two columns after all."""
    pairs = {
        (name, stored)
        for shape in shapes
        for name, stored in zip(shape.names, shape.stored_names, strict=True)
        if name != stored
    }
    distinct = {p[0] for p in pairs if any(set(p) <= set(s.all_names) for s in shapes)}

    def naming(schema: pa.Schema, file: str) -> dict[str, str]:
        found = spellings(needed, schema.names, file).items()
        return {n: stored for n, stored in found if n == stored or n not in distinct}

    return naming if distinct else None


def _source(
    files: Sequence[File],
    footers: dict[int, Footer],
    request: Request,
    keys: dict[str, pa.Array],
    naming: Naming | None,
    snapshot: Snapshot | None,
) -> Source:
    footers = {number: f for number, f in footers.items() if any(f.groups)}
    if not footers:
        raise request.no_rows()
    declared = {n: c.type for n, c in snapshot.columns.items()} if snapshot else {}
    layout = _layout(files, footers, request, keys, declared, naming)
    groups = [
        _Group(number, place, end - rows, rows)
        for number, footer in footers.items()
        for place, (rows, end) in enumerate(
            zip(footer.groups, accumulate(footer.groups))
        )
    ]
    if request.selection.filters:
        groups = list(compress(groups, _may_pass(footers, layout, keys)))
    deletions = snapshot.deletions({g.number for g in groups}) if snapshot else {}
    sizes = [_live_rows(group, deletions.get(group.number)) for group in groups]
    groups, sizes = list(compress(groups, sizes)), list(filter(None, sizes))
    if not groups:
        raise request.no_rows()
    chunks = []
    for run in even_runs(sizes, chunk_count(sum(sizes), request.threads)):
        parts = _parts([groups[i] for i in run], files, footers, keys, deletions)
        chunks.append(ParquetChunk(parts, layout, sum(sizes[i] for i in run)))
    version = snapshot.version if snapshot else None
    checksums = [footer.checksum for footer in footers.values()]
    identity = partitions.identity(files, request, (version, checksums))
    paths = (file.url for file in files)
    source = request.source(layout, chunks, sum(sizes), paths, identity)
    return replace(source, costly=any(file.store.is_remote for file in files))


def _live_rows(group: _Group, deletions: Deletions | None) -> int:
    return deletions.live_rows(group.start, group.rows) if deletions else group.rows


def _layout(
    files: Sequence[File],
    footers: dict[int, Footer],
    request: Request,
    keys: dict[str, pa.Array],
    declared: Mapping[str, pa.DataType],
    naming: Naming | None,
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
        if not stored[name] and name in keys:  # only its null partition is left
            stored[name][keys[name].type] = request.name
        # A table may have widened a column since all of its files were written.
        if name in declared and (not stored[name] or declared[name] == pa.float64()):
            stored[name].setdefault(declared[name], request.name)
    doubts = [n for n in request.needed if in_doubt(stored[n], request.kinds.get(n))]
    seen = stored
    if doubts:
        needs = _needs([files[number] for number in footers], doubts, naming)
        seen = stored | {name: needs[name] | from_paths[name] for name in doubts}
    orders: dict[str, dict[Order, str]] = {}
    for number, footer in footers.items():
        for name, found in footer.orders.items():
            for order in found:
                orders.setdefault(name, {}).setdefault(order, files[number].name)
    return request.layout(seen, stored, orders, keys)


def _needs(files: Sequence[File], names: Sequence[str], naming: Naming | None) -> Seen:
    """The types that these columns' values need, by a second look at the footers."""
    seen: Seen = {name: {} for name in names}
    footers = read_footers(files, FooterReader(names, (), naming), names)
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
    deletions: Mapping[int, Deletions],
) -> tuple[FilePart, ...]:
    parts: list[FilePart] = []
    for number, place, start, rows in groups:
        if parts and parts[-1].number == number and parts[-1].groups.stop == place:
            last = parts[-1]
            longer = range(last.groups.start, place + 1)
            parts[-1] = last._replace(groups=longer, rows=last.rows + rows)
            continue
        shape, checksum = footers[number].shape, footers[number].checksum
        own = tuple(
            (n, array[number]) for n, array in keys.items() if n not in shape.names
        )
        alone = range(place, place + 1)
        parts.append(
            FilePart(files[number], number, shape, alone, start, rows, own, checksum)
        )
    return tuple(
        part._replace(deletions=deletions[part.number].within(part.start, part.rows))
        if part.number in deletions
        else part
        for part in parts
    )
