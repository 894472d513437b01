"""What the caller asks of an input, and how stored rows become its batches."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from fastglm import expressions
from fastglm.errors import DataError, FormulaError, suggestion
from fastglm.expressions import ColumnType, Kind, kind_of, resolve
from fastglm.expressions.arrays import wrap
from fastglm.expressions.kinds import require_condition
from fastglm.sources.chunks import Batch, Chunk, Source, Span
from fastglm.sources.column_types import (
    Sightings,
    column_type,
    convert,
    in_zone,
    unify,
    unify_verbatim,
    zone_of,
)
from fastglm.sources.datasets import RowFilter
from fastglm.sources.deletions import Mask
from fastglm.sources.orders import Orders

BATCH_BYTES = 32 * 2**20
LEAST_BATCH_ROWS = 4_096
# A copied text or list may be a whole document, which nothing tells before it is read.
LONG_VALUE_BYTES = 4_096
# Joining copies, so a piece this long goes on as it is.
AMPLE_BATCH_ROWS = 65_536


class UnknownColumnError(FormulaError, DataError):
    """A column is in none of the files: the formula or the data may be at fault."""


class NoRowsError(DataError):
    """An input has no rows, or none that its filter keeps."""


@dataclass(frozen=True)
class Request:
    """The arguments of `open_source`, and the name of the input."""

    name: str
    columns: tuple[str, ...]
    verbatim: tuple[str, ...]
    labels: frozenset[str]
    kinds: Mapping[str, Kind]
    zones: Mapping[str, str]
    selection: RowFilter
    threads: int
    csv: Mapping[str, Any]

    @cached_property
    def computed(self) -> tuple[str, ...]:
        """The caller's columns, then those that only the selection uses."""
        extra = [*self.selection.compared, *self.selection.keys]
        return (
            *self.columns,
            *dict.fromkeys(c for c in extra if c not in self.columns),
        )

    @cached_property
    def needed(self) -> tuple[str, ...]:
        """Each column to read, once."""
        return tuple(dict.fromkeys(self.computed + self.verbatim))

    def first_missing(self, known: Collection[str]) -> str | None:
        """A needed column that is not among these in any case, if there is one."""
        other_cases = {name.lower() for name in known if name not in self.needed}
        missing = (c for c in self.needed if c not in known)
        return next((c for c in missing if c.lower() not in other_cases), None)

    def require(self, known: Collection[str], advice: str = "") -> None:
        """Refuse a needed column that the input does not have."""
        if (column := self.first_missing(known)) is None:
            return
        names = list(known)
        listed = ", ".join(repr(name[:40]) for name in names[:8])
        listed += ", ..." if len(names) > 8 else "."
        hint = suggestion(column, names) or f" It has {listed}"
        # If the fit had the column, the formula is right.
        error = DataError if column in self.kinds else UnknownColumnError
        raise error(f"There is no column {column!r} in {self.name}.{hint}{advice}")

    def no_rows(self) -> DataError:
        """The error for an input of which no row is left."""
        if self.selection:
            return NoRowsError(f"{self.name} has no rows with {self.selection}.")
        return NoRowsError(
            f"{self.name} has no rows. Check that it is the right input."
        )

    def layout(
        self,
        seen: Mapping[str, Sightings],
        stored: Mapping[str, Sightings],
        orders: Mapping[str, Orders] = {},
        keys: Mapping[str, pa.Array] = {},
        known: Mapping[str, ColumnType] = {},
    ) -> "BatchSchema":
        """The layout for columns whose values need the types `seen`, as `stored`.

        `orders` are those of ordered categories, and `keys` the partitions' values.
        Types that are `known` from an earlier read stand as they are.
        """
        fields = [(c, unify(c, seen[c], self.kinds.get(c))) for c in self.computed]
        kinds = {name: kind_of(kind) for name, kind in fields}
        types = {n: column_type(n, t, orders.get(n), keys.get(n)) for n, t in fields}
        types |= {name: known[name] for name in self.computed if name in known}
        filters = tuple(resolve(test, types) for test in self.selection.filters)
        for test in filters:
            require_condition(test, kinds)
        for name in self.verbatim:
            try:
                fields.append((name, unify_verbatim(name, stored[name])))
            except DataError:  # perhaps only a column of nulls disagrees
                fields.append((name, unify_verbatim(name, seen[name])))
        exact = self.labels.union(self.selection.compared, self.selection.keys)
        shown = pa.schema(
            (name, in_zone(kind, self.zones.get(name), self.kinds.get(name)))
            for name, kind in fields[: len(self.columns)]
        )
        selection = replace(self.selection, filters=filters)
        return BatchSchema(
            pa.schema(fields), shown, len(self.computed), exact, selection, types
        )

    def source(
        self,
        layout: "BatchSchema",
        chunks: Iterable[Chunk],
        rows: int | None,
        paths: Iterable[str] = (),
        identity: str | None = None,
    ) -> Source:
        """The opened source, given its rows before the selection."""
        if rows == 0:
            raise self.no_rows()
        kinds = {f.name: cast(Kind, kind_of(f.type)) for f in layout.shown}
        zones = {f.name: zone for f in layout.shown if (zone := zone_of(f.type))}
        kept = pa.schema(list(layout.schema)[layout.computed :])
        types = {name: layout.types[name] for name in self.columns}
        rows = None if self.selection else rows
        return Source(
            tuple(chunks),
            kinds,
            rows,
            identity,
            tuple(paths),
            self.name,
            kept,
            zones,
            types,
            layout.shown,
        )


def refuse_repeated_names(names: Sequence[str], used: Iterable[str], file: str) -> None:
    """Refuse a used column whose name is not its alone."""
    if len(set(names)) < len(names):
        for name in used:
            if names.count(name) > 1:
                raise DataError(f"{file} has two columns named {name!r}. Rename one.")


def without_columns(rows: int) -> pa.RecordBatch:
    """A batch that has only a length."""
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], names=[""]).select([])


class Piece(NamedTuple):
    """Rows in a `BatchSchema`, before the selection. `live` leaves out deleted ones."""

    table: pa.RecordBatch
    span: Span
    live: Mask | None = None


@dataclass(frozen=True)
class BatchSchema:
    """The columns that every chunk of a source decodes.

    Of the schema's columns, the first are the caller's, those up to `computed` serve
    the selection, and the rest are copied. The caller's take the types of `shown` only
    after the selection, so that it picks the same rows whatever zones are asked for.
    """

    schema: pa.Schema
    shown: pa.Schema
    computed: int
    exact: frozenset[str]
    selection: RowFilter
    types: Mapping[str, ColumnType]

    @cached_property
    def _fields(self) -> list[tuple[str, pa.DataType]]:
        return list(zip(self.schema.names, self.schema.types, strict=True))

    @cached_property
    def _row_bytes(self) -> float:
        return sum(_width(kind) for _, kind in self._fields)

    @cached_property
    def _spare_bytes(self) -> int:
        """What a row is allowed beyond `_row_bytes` until its copied values are seen."""
        copied = [kind for _, kind in self._fields[self.computed :]]
        is_ragged = not all(map(pa.types.is_primitive, copied))
        return LONG_VALUE_BYTES if is_ragged else 0

    def batch_rows(self, memory: int, extra_width: float = 0) -> int:
        """The rows that decode to a quarter of `memory`, or to `BATCH_BYTES`."""
        width = self._row_bytes + max(extra_width, self._spare_bytes)
        rows = min(memory // 4, BATCH_BYTES) / max(width, 8)
        return max(int(rows), LEAST_BATCH_ROWS)

    def piece(
        self,
        arrays: Mapping[str, pa.Array],
        span: Span,
        copies: Mapping[str, pa.Array] | None = None,
    ) -> Piece:
        """Stored columns in this layout; those that are absent become nulls.

        `copies` supplies the copied columns, if they are read in another way.
        """
        if not self._fields:
            return Piece(without_columns(span.rows), span)
        columns = []
        for index, (name, target) in enumerate(self._fields):
            if index == self.computed and copies is not None:
                arrays = copies
            if name not in arrays:
                columns.append(pa.nulls(span.rows, target))
                continue
            exact = index >= self.computed or name in self.exact
            try:
                columns.append(convert(arrays[name], target, exact))
            except (pa.ArrowInvalid, pa.ArrowTypeError, NotImplementedError) as error:
                raise DataError(
                    f"Column {name!r} in {span.name} is {arrays[name].type}, and does "
                    f"not fit the {target} that its other rows need: {error}. "
                    "Store it in one type throughout."
                ) from None
        return Piece(pa.RecordBatch.from_arrays(columns, schema=self.schema), span)

    def batches(self, pieces: Iterable[Piece], limit: int) -> Iterator[Batch]:
        """The selected rows, with short pieces joined, in the room of `limit` rows."""
        most = limit // 2  # the pieces and their copy are held together
        room = most * (self._row_bytes + self._spare_bytes)
        if self._spare_bytes:  # the pieces' real size decides how many are joined
            most = int(room / self._row_bytes)
        ample = min(most, AMPLE_BATCH_ROWS)
        waiting: list[Piece] = []
        rows = held = 0
        for piece in pieces:
            size = piece.span.rows
            weight = piece.table.nbytes if self._spare_bytes else 0
            if waiting and (
                size >= ample or rows + size > most or held + weight > room
            ):
                yield from self._joined(waiting)
                rows = held = 0
            if size >= ample:
                yield from self._joined([piece])
            elif size:
                waiting.append(piece)
                rows, held = rows + size, held + weight
            del piece  # or it would outlive the decoding of the next
        if waiting:
            yield from self._joined(waiting)

    def _joined(self, pieces: list[Piece]) -> Iterator[Batch]:
        """At most one batch, from pieces that are taken out of the list."""
        spans = tuple(piece.span for piece in pieces)
        if len(pieces) == 1:
            whole = pieces[0].table
        elif self._fields:
            whole = pa.concat_batches([piece.table for piece in pieces])
        else:
            whole = without_columns(sum(span.rows for span in spans))
        mask = _live_rows(pieces)
        pieces.clear()
        table = whole.select(range(len(self.shown)))
        if not table.schema.equals(self.shown):
            table = table.cast(self.shown)
        kept = whole.select(range(self.computed, whole.num_columns))
        positions = None
        if self.selection:
            selected = self.selection.mask(whole.select(range(self.computed)))
            mask = selected if mask is None else mask & selected
        if mask is not None and not mask.all():
            positions = np.flatnonzero(mask)
            table, kept = (_taken(part, positions) for part in (table, kept))
        del whole
        if table.num_rows:
            yield Batch(table, kept, spans, positions)


def _live_rows(pieces: Sequence[Piece]) -> Mask | None:
    """Which of the pieces' rows are not deleted, or None if none is."""
    if all(piece.live is None for piece in pieces):
        return None
    return np.concatenate(
        [np.ones(p.span.rows, bool) if p.live is None else p.live for p in pieces]
    )


def _taken(table: pa.RecordBatch, positions: np.ndarray) -> pa.RecordBatch:
    if not table.num_columns:
        return without_columns(len(positions))
    return table.take(wrap(positions))


def _width(kind: pa.DataType) -> float:
    try:
        return kind.bit_width / 8
    except ValueError:  # text, lists and the like
        return 32


def compared_with_text(test: expressions.Expr) -> set[str]:
    """The columns that a condition compares directly with quoted text."""
    if not isinstance(test, expressions.Call):
        return set()
    literals = [a.value for a in test.args if isinstance(a, expressions.Literal)]
    flat = [
        v
        for value in literals
        for v in (value if isinstance(value, tuple) else [value])
    ]
    found = {name for arg in test.args for name in compared_with_text(arg)}
    if any(isinstance(value, str) for value in flat):
        found |= {a.name for a in test.args if isinstance(a, expressions.Column)}
    return found
