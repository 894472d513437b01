"""Rows as a store keeps them, and their way back to the design's levels.

A batch is kept with codes of its own, since the levels are not known until all are
read. A pass looks each code up, so what is kept never changes.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from fastglm.design.layout import VariableLayout
from fastglm.design.levels import Factor
from fastglm.design.narrow import narrow, narrowest
from fastglm.design.reading import band_labels, fill_bands
from fastglm.design.rows import Coded, Rows, code_type
from fastglm.expressions.arrays import values, wrap
from fastglm.kernels.columns import recode


@dataclass(frozen=True)
class Meanings:
    """What a batch's own codes stand for: each factor's labels, each number's values."""

    labels: tuple[pa.Array, ...]
    values: dict[int, np.ndarray]

    def __sizeof__(self) -> int:
        return sum(x.nbytes for x in (*self.labels, *self.values.values()))


@dataclass(frozen=True)
class Lookups:
    """The fit's code for each of a batch's own, or None where they are the same."""

    levels: tuple[np.ndarray | None, ...]
    values: dict[int, np.ndarray | None]

    def __sizeof__(self) -> int:
        tables = (*self.levels, *self.values.values())
        return sum(table.nbytes for table in tables if table is not None)


def pack(rows: Rows) -> tuple[Meanings, Rows]:
    """What the codes mean, and the rows without labels in their narrowest form."""
    kind = narrowest(max(map(len, rows.labels), default=0))
    meanings = Meanings(rows.labels, {at: c.values for at, c in rows.coded.items()})
    return meanings, replace(rows, codes=rows.codes.astype(kind, copy=False), labels=())


@dataclass(frozen=True, eq=False)
class Unpacker:
    """Gives packed rows the levels of `factors`, and the tables of `layout`."""

    layout: VariableLayout
    factors: tuple[Factor, ...]

    @cached_property
    def _code_type(self) -> type[np.unsignedinteger]:
        return code_type(max((factor.size for factor in self.factors), default=0))

    def __call__(self, rows: Rows) -> Rows:
        """Rows that have their own labels, as a pass is given them."""
        meanings, body = pack(rows)
        return self.assemble(self.translate(meanings), body)

    def translate(self, head: Meanings) -> Lookups:
        """The look-ups for one batch. A label or value that has no row gets any code."""
        levels = []
        for factor, labels in zip(self.factors, head.labels):
            if breaks := self.layout.breaks.get(factor.variable.name):
                labels = band_labels(breaks)
            levels.append(_lookup(np.maximum(factor.codes(labels), 0), self._code_type))
        numbers = {
            at: _lookup(_places(head.values[at], table), narrowest(len(table)))
            for at, table in self.layout.tables.items()
            if at in head.values
        }
        return Lookups(tuple(levels), numbers)

    def assemble(self, translated: Lookups, body: Rows) -> Rows:
        """The window of packed rows, as a pass is given it."""
        coded = dict(body.coded)
        for at, lookup in translated.values.items():
            codes = coded[at].codes
            if lookup is not None:
                codes = np.empty(len(codes), lookup.dtype)
                recode(coded[at].codes[body.window], lookup, codes[body.window])
            coded[at] = Coded(codes, self.layout.tables[at])
        rows = replace(
            body,
            codes=self._levels(translated, body),
            labels=(self.factors[-1].labels,) if self.layout.labelled else (),
            coded=coded,
        )
        predictors = {at for at in coded if at < len(self.layout.measures)}
        return rows if predictors == self.layout.tables.keys() else self._recoded(rows)

    def _levels(self, translated: Lookups, body: Rows) -> np.ndarray:
        as_kept = not self.layout.breaks and all(x is None for x in translated.levels)
        if as_kept and body.codes.dtype == self._code_type:
            return body.codes
        codes = np.empty(body.codes.shape, self._code_type)
        for at, (factor, lookup) in enumerate(zip(self.factors, translated.levels)):
            own, out = body.codes[at, body.window], codes[at, body.window]
            if factor.variable.name in self.layout.breaks:  # learned after the read
                fill_bands(body, self.layout, factor.variable, out)
                own = out
            if lookup is None:
                out[:] = own
            else:
                recode(own, lookup, out)
        return codes

    def _recoded(self, rows: Rows) -> Rows:
        """A copy in which the layout's tables, and no others, code the predictors."""
        coded = {}
        for at, table in self.layout.tables.items():
            x, kind = rows.number(at), narrowest(len(table))
            if column := narrow(wrap(x)):  # sooner than a search for each row
                codes = _places(values(column.values), table).astype(kind)[column.codes]
            else:
                codes = _places(x, table).astype(kind)
            coded[at] = Coded(codes, table)
        return rows.with_coded(coded)


def _places(x: np.ndarray, table: np.ndarray) -> np.ndarray:
    return np.minimum(table.searchsorted(x), len(table) - 1)


def _lookup(places: np.ndarray, kind: type[np.unsignedinteger]) -> np.ndarray | None:
    if np.array_equal(places, np.arange(len(places))):
        return None
    return places.astype(kind)
