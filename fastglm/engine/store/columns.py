"""The column store: a dataset's raw columns, each decoded once and never changed.

It knows no formula or family, so it serves any number of fits and predictions.
"""

import copy
import hashlib
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from fastglm.engine.executor import Engine, parse_memory, release
from fastglm.engine.scan import KeptSource, Run, Scan
from fastglm.engine.store.raw import CachedChunk, ColumnKey, RawReader
from fastglm.engine.store.segments import Room, Segments
from fastglm.errors import ArgumentError, DataError
from fastglm.expressions import ColumnType
from fastglm.expressions.kinds import kind_of
from fastglm.sources import Dataset, Source, column_names, open_source
from fastglm.sources.column_types import TEXT, plain, unify
from fastglm.sources.datasets import ColumnSupplier
from fastglm.sources.formats import is_csv
from fastglm.sources.layout import BatchSchema, Request, compared_with_text
from fastglm.sources.names import spellings
from fastglm.sources.places import input_places

# By default a cache takes this share of a fit's budget, and leaves the rest to fits.
DEFAULT_SHARE = 0.5


@dataclass(frozen=True)
class _Read:
    """The columns that one read decoded: for each run, its kept value and its rows."""

    reader: RawReader
    values: list[Any]
    rows: list[int]
    whole: bool


@dataclass(frozen=True)
class _Column:
    """A column's type in one form, and the key of the values that give that form."""

    type: pa.DataType
    key: ColumnKey
    meaning: ColumnType | None = None


class _Snapshot(NamedTuple):
    """The state of the source when it was first decoded; `Source` describes both."""

    identity: str | None
    paths: tuple[str, ...]


@dataclass(frozen=True)
class _Kept:
    """All that is decoded. The reads share a room, and runs of `bounds` rows, which were
    cut for `threads` readers.
    """

    reads: tuple[_Read, ...] = ()
    columns: dict[ColumnKey, _Column | DataError] = field(default_factory=dict)
    room: Room | None = None
    threads: int = 0
    bounds: Sequence[int | None] = ()
    on_workers: bool = False

    def copied(self, name: str) -> _Column:
        """A column as it is copied."""
        column = self.columns[ColumnKey(name, True)]
        assert isinstance(column, _Column)
        return column

    def computed(self, name: str, is_label: bool) -> _Column:
        """A column as it is computed on. A CSV file's `007` is text only as a label."""
        column, copied = self.columns[ColumnKey(name)], self.copied(name)
        if is_label and copied.key.verbatim and _is_string(copied.type):
            return copied
        if isinstance(column, DataError):
            raise type(column)(*column.args)
        return column


class ColumnStore(ColumnSupplier):
    """The columns of `origin` that have been asked for so far.

    Sent to another process, it arrives empty and decodes for itself.
    """

    def __init__(self, origin: Dataset, memory: int | str | None) -> None:
        if hasattr(origin.data, "__copy__"):  # later edits of a data frame stay out
            origin = replace(origin, data=copy.copy(origin.data))
        self.origin, self.places = origin, input_places(origin)
        self._memory = None if memory is None else parse_memory(memory)
        self._names = {index: column_names(origin, index) for index in (True, False)}
        self._snapshot: _Snapshot | None = None
        self._kept, self._closed = _Kept(), False
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": _Kept(), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def names(self, index: bool = True) -> tuple[str, ...]:
        """The names of the columns when the cache was made."""
        return self._names[index]

    def has(self, names: Iterable[str]) -> bool:
        """Whether these columns are decoded, in the form in which they are copied."""
        self._require_open()
        return all(ColumnKey(name, True) in self._kept.columns for name in names)

    def close(self) -> None:
        """Free the columns. Using them afterwards is an error."""
        with self._lock:
            self._closed = True
            self._forget()

    def _forget(self) -> None:
        release(chain(*(read.values for read in self._kept.reads)))
        self._kept = _Kept()

    def _require_open(self) -> None:
        if self._closed:
            raise ArgumentError(
                f"The cache of {self.origin.name} is closed. Use it inside its `with` "
                "block, or call cache() on the dataset again."
            )

    def check_source(self) -> None:
        """Refuse a source that has changed since its columns were decoded."""
        if self._snapshot and self._snapshot.identity:
            self._open(ColumnKey(name, True) for name in self.names()[:1])

    # Decoding

    def fetch(self, computed: Iterable[str], copied: Iterable[str]) -> bool:
        """Decode the columns that are not kept yet, and return whether there were any."""
        wanted = [ColumnKey(name) for name in computed]
        wanted += [ColumnKey(name, True) for name in copied]
        with self._lock:
            self._require_open()
            names = spellings(
                (key.name for key in wanted), self.names(), self.origin.name
            )
            wanted = [
                key._replace(name=names.get(key.name, key.name)) for key in wanted
            ]
            is_kept = all(key in self._kept.columns for key in wanted)
            if is_kept and not self._kept.on_workers:
                return False
            with Engine(self._memory) as engine:
                if not all(engine.reaches(r.values[0]) for r in self._kept.reads):
                    self._forget()  # their cluster is gone, or is not this call's
                if lacking := [key for key in wanted if key not in self._kept.columns]:
                    self._decode(engine, lacking)
            return bool(lacking)

    def _decode(self, engine: Engine, wanted: list[ColumnKey]) -> None:
        if self._snapshot and not self._snapshot.identity:
            # Nothing shows that a table gives the same rows twice, so all are read anew.
            wanted = [*self._kept.columns, *wanted]
            self._forget()
        kept = self._kept
        threads = kept.threads or engine.threads
        source, columns = self._open_leanly(wanted, threads)
        scan = Scan(engine, source)
        runs = scan.runs(threads)
        if kept.reads and [run.rows for run in runs] != kept.bounds:
            wanted = [*kept.columns, *wanted]  # the new columns come in other runs
            self._forget()
            self._decode(engine, wanted)
            return
        share = 1 if self._memory else DEFAULT_SHARE
        room = kept.room or Room(int(share * scan.cache_bytes), math.inf)
        keys = tuple(
            dict.fromkeys(c.key for c in columns.values() if isinstance(c, _Column))
        )
        reader = RawReader(keys, is_shared=source.identity is None)
        task = partial(_keep_columns, room, reader)
        sizes, values = engine.hold(task, runs, _joined, "Caching")
        engine.detach(values)
        rows, whole = zip(*sizes)
        self._snapshot = _Snapshot(source.identity, source.paths)
        self._kept = _Kept(
            (*kept.reads, _Read(reader, values, list(rows), all(whole))),
            kept.columns | columns,
            room,
            threads,
            [run.rows for run in runs],
            bool(engine.cluster),
        )

    def _open(
        self, keys: Iterable[ColumnKey], threads: int = 1, exact: bool = False
    ) -> Source:
        keys = list(dict.fromkeys(keys))
        computed = [key.name for key in keys if not key.verbatim]
        source = open_source(
            self.origin,
            computed,
            threads=threads,
            labels=computed if exact else (),
            verbatim=[key.name for key in keys if key.verbatim],
        )
        if self._snapshot and source.identity != self._snapshot.identity:
            raise DataError(
                f"{self.origin.name} has changed since it was cached, so the cache cannot "
                "read more of it. Call cache() on the dataset again, and name in it the "
                "columns that you will need."
            )
        return source

    def _open_leanly(
        self, wanted: list[ColumnKey], threads: int
    ) -> tuple[Source, dict[ColumnKey, _Column | DataError]]:
        """The source of these columns and their copies, and what each one is.

        A copy that equals the column computed on is not kept twice. A column that a model
        cannot use, such as a list, is kept as a copy, with the error for such a use.
        """
        copies = [key._replace(verbatim=True) for key in wanted]
        copies = [key for key in copies if key not in self._kept.columns]
        refused: dict[ColumnKey, DataError] = {}
        earlier = [key for key in self._earlier_csv_numbers() if key not in wanted]
        try:
            source = self._open([*earlier, *wanted, *copies], threads)
        except DataError:
            self._open(copies)  # raises what is wrong with the source as a whole
            refused = self._refusals([key for key in wanted if not key.verbatim])
            usable = [key for key in wanted if key not in refused]
            source = self._open([*earlier, *usable, *copies], threads)
        columns = {k: c for k, c in _columns(source).items() if k not in earlier}
        if not source.costly:  # opening it again is cheap, and copying text is not
            keys = [column.key for column in columns.values()]
            source = self._open(keys, threads, exact=True)
        return source, {**columns, **refused}

    def _earlier_csv_numbers(self) -> list[ColumnKey]:
        """A CSV file's kept numbers, which are opened again beside any new column.

        A row of totals, or a decimal comma, may show only in two columns together.
        """
        if not (self._snapshot and any(map(is_csv, self._snapshot.paths))):
            return []
        return [
            key
            for key, column in self._kept.columns.items()
            if not key.verbatim
            and isinstance(column, _Column)
            and kind_of(column.type) in ("number", "integer")
        ]

    def _refusals(self, keys: list[ColumnKey]) -> dict[ColumnKey, DataError]:
        """The error of each of these columns that cannot be opened, found by halving."""
        try:
            self._open(keys)
        except DataError as error:
            if len(keys) < 2:
                return dict.fromkeys(keys, error.with_traceback(None))
            half = len(keys) // 2
            return self._refusals(keys[:half]) | self._refusals(keys[half:])
        return {}

    # Reading

    def open(self, request: Request) -> Source:
        """The source for a request, after decoding the columns that are not kept yet."""
        self._require_open()
        request.require(self.names())
        with self._lock:
            decoded = self.fetch(request.computed, request.verbatim)
            if not self._kept.reads:  # no column is asked for, but the rows are
                decoded = self.fetch(self.names()[:1], ())
            kept, snapshot = self._kept, self._snapshot
        assert snapshot is not None
        names = spellings(request.needed, self.names(), self.origin.name)
        as_labels = _label_columns(request)
        computed = {
            name: kept.computed(names[name], name in as_labels)
            for name in request.computed
        }
        copied = {name: kept.copied(names[name]) for name in request.verbatim}
        schema = _schema(request, computed, copied)
        keys = {column.key for column in (*computed.values(), *copied.values())}
        reads = [r for r in kept.reads if keys.intersection(r.reader.keys)]
        reads = reads or [kept.reads[0]]
        chunks = [
            CachedChunk(
                tuple(read.values[at] for read in reads),
                tuple(read.reader for read in reads),
                {name: column.key for name, column in computed.items()},
                {name: column.key for name, column in copied.items()},
                schema,
                rows,
            )
            for at, rows in enumerate(reads[0].rows)
            if rows
        ]
        if not chunks:
            raise replace(request, selection=self.origin.selection).no_rows()
        identity = snapshot.identity
        if identity and request.selection:
            identity = hashlib.sha256(
                f"{identity} {request.selection}".encode()
            ).hexdigest()
        source = request.source(
            schema, chunks, sum(reads[0].rows), snapshot.paths, identity
        )
        return KeptSource(
            **{each.name: getattr(source, each.name) for each in fields(source)},
            decoded=decoded,
            whole=all(read.whole for read in reads),
        )


def _columns(source: Source) -> dict[ColumnKey, _Column]:
    """What an opened source has of each column, in each of its forms."""
    schema = source.schema
    columns = {
        (key := ColumnKey(name)): _Column(kind, key, source.types[name])
        for name, kind in zip(schema.names, schema.types)
    }
    for name, kind in zip(source.kept_schema.names, source.kept_schema.types):
        computed, key = columns.get(ColumnKey(name)), ColumnKey(name, True)
        is_same = computed and (
            kind == computed.type or (computed.type == TEXT and _is_string(kind))
        )
        columns[key] = _Column(kind, computed.key if computed and is_same else key)
    return columns


def _is_string(kind: pa.DataType) -> bool:
    return plain(kind) in (pa.string(), pa.large_string())


def _label_columns(request: Request) -> set[str]:
    """The columns of a request that serve as text, if a CSV file can give them as that."""
    selection = request.selection
    quoted = (compared_with_text(test) for test in selection.filters)
    hashed = set(selection.keys).difference(request.columns, selection.compared)
    as_fitted = {name for name, kind in request.kinds.items() if kind == "text"}
    unfitted = set(request.labels).union(hashed, *quoted).difference(request.kinds)
    return as_fitted | unfitted


def _schema(
    request: Request, computed: Mapping[str, _Column], copied: Mapping[str, _Column]
) -> BatchSchema:
    seen = {name: {column.type: request.name} for name, column in computed.items()}
    stored = {name: {column.type: request.name} for name, column in copied.items()}
    known = {
        name: column.meaning
        for name, column in computed.items()
        if column.meaning
        and unify(name, seen[name], request.kinds.get(name)) == column.type
    }
    return request.layout(stored | seen, stored, known=known)


def _keep_columns(
    room: Room, reader: RawReader, run: Run
) -> tuple[Segments, list[tuple[int, bool]]]:
    """A run's segments, with their rows and whether there was room for them."""
    segments = Segments(room, run)
    rows = sum(segments.keeping(reader(run)))
    return segments, [(rows, segments.run is None)]


def _joined(results: list[list[Any]]) -> list[Any]:
    return list(chain(*results))
