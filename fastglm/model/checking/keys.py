"""What `by=` can name: a column, an expression, bands, or a tuple of those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from fastglm.design.formula import Formula, Term
from fastglm.design.layout import BINNED, Inputs
from fastglm.design.levels import Factor, float32_digits, level_name
from fastglm.design.reading import band_labels
from fastglm.design.transforms import MISSING, Variable, variable
from fastglm.design.typed import typed_inputs
from fastglm.errors import ArgumentError
from fastglm.expressions import Column, columns, evaluate, numbers, result_kind
from fastglm.expressions.arrays import wrap
from fastglm.expressions.kinds import require_number
from fastglm.expressions.syntax import read, tokens
from fastglm.sources import Source, column_names

ByName: TypeAlias = str | tuple[str, ...]
OUTSIDE = "(outside)"


def spelled(name: object, separator: str = ":") -> str:
    """A key's name as one text."""
    return separator.join(map(str, name)) if isinstance(name, tuple) else str(name)


@dataclass(frozen=True)
class ByKey:
    """One table's key. Once typed, it says which parts are `ordered`."""

    name: ByName
    parts: tuple[Variable, ...]
    ordered: tuple[bool, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return [name for part in self.parts for name in columns(part.expr)]

    def arrays(self, table: pa.RecordBatch) -> list[pa.Array]:
        """Each part's values; for bands with breaks, their numbers."""
        arrays = [evaluate(part.expr, table) for part in self.parts]
        return [
            _bands(part, numbers(array)) if part.breaks else array
            for part, array in zip(self.parts, arrays)
        ]


def _bands(part: Variable, x: np.ndarray) -> pa.Array:
    """Each number's band, counted from 0. One more holds all outside the breaks."""
    breaks = np.array(part.breaks)
    if part.transform == "qcut":
        breaks[[0, -1]] = -np.inf, np.inf
    bands = breaks.searchsorted(x, "left" if part.right else "right") - 1
    return wrap(np.where(bands < 0, len(breaks) - 1, bands), ~np.isnan(x))


def label_names(part: Variable, labels: pa.Array) -> list[Any]:
    """How a table shows the labels of one part of its key."""
    if part.breaks:
        none = np.zeros(0)
        bands = Factor(
            part, band_labels(part.breaks), False, 0, none, none, part.breaks
        )
        names = [*bands.names, OUTSIDE]
        return [MISSING if at is None else names[at] for at in labels.to_pylist()]
    if part.float32 and pa.types.is_floating(labels.type):
        labels = float32_digits(labels)
    return [MISSING if label is None else label for label in labels.to_pylist()]


def label_ranks(part: Variable, labels: pa.Array) -> np.ndarray:
    """Numbers that sort labels by value or by their own order, with a missing one last."""
    import pyarrow.compute as pc

    if not part.levels:
        return np.asarray(pc.rank(labels, tiebreaker="dense"), float)
    place = {level_name(level): at for at, level in enumerate(part.levels)}
    return np.array([place.get(level_name(x), len(place)) for x in labels.to_pylist()])


def _parts(text: str, data: Any) -> tuple[Variable, ...]:
    """The variable that a text spells, or those of `a:b`."""
    if text.isidentifier() or text in column_names(data):
        return (Variable(text, Column(text)),)
    depth = 0
    for token in tokens(text):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == ":" and not depth:
            sides = text[: token.start()], text[token.end() :]
            return tuple(part for side in sides for part in _parts(side.strip(), data))
    found = replace(variable(read(text)), name=text)
    if found.transform not in (None, "C", *BINNED) or found.groups or found.min_count:
        raise ArgumentError(
            f"by= cannot be {text!r}. It takes a column, an expression, cut(), qcut() "
            "or C(g, levels=[...])."
        )
    if not columns(found.expr):
        raise ArgumentError(f"by= cannot be {text!r}, which uses no column.")
    return (found,)


def parse_by(by: object, data: Any) -> list[ByKey]:
    """The keys of `by=`, one for each of its items."""
    items = [by] if isinstance(by, str) else [] if by is None else by
    usage = ArgumentError(
        "by is a list of column names, expressions or tuples of those, such as "
        "['region', 'cut(age, [18, 30, 99])', ('fuel', 'area')]."
    )
    if not isinstance(items, list | tuple | pd.Index):
        raise usage
    keys = {}
    for item in items:
        name = tuple(item) if isinstance(item, list) else item
        texts = name if isinstance(name, tuple) else (name,)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise usage
        parts = (part for text in texts for part in _parts(text, data))
        keys[name] = ByKey(name, tuple(dict.fromkeys(parts)))
    return list(keys.values())


def typed_keys(
    keys: Sequence[ByKey], source: Source, factors: Sequence[Factor]
) -> list[ByKey]:
    """The keys as their columns' types define them.

    A model's `factors` lend their order of levels, and their breaks of `qcut`.
    """
    return [_typed(key, source, factors) for key in keys]


def _typed(key: ByKey, source: Source, factors: Sequence[Factor]) -> ByKey:
    terms = tuple(Term.of((part,)) for part in key.parts)
    types = {name: source.types[name] for name in key.columns}
    inputs, kinds = typed_inputs(Inputs(Formula("", (), True, terms, (), ())), types)
    fitted = {f.variable.name.replace(" ", ""): f.breaks for f in factors}
    orders = {f.variable.expr: f.variable.levels for f in factors if f.variable.levels}
    parts, ordered = [], []
    for part in inputs.predictors:
        kind = result_kind(part.expr, kinds)
        if part.transform in BINNED:
            require_number(part.name, part.expr, kinds)
        elif not part.levels:
            part = replace(part, levels=orders.get(part.expr))
        if part.transform == "qcut":
            part = replace(part, breaks=fitted.get(part.name.replace(" ", "")))
            if not part.breaks and (len(key.parts) > 1 or part.labels):
                raise ArgumentError(
                    f"The breaks of {part.name} are not known before the rows are read, "
                    "so it can have no labels and be in no tuple. Give them to cut()."
                )
        parts.append(part)
        ordered.append(bool(part.levels) or kind not in ("text", "boolean"))
    return ByKey(key.name, tuple(parts), tuple(ordered))
