"""Factors in SQL: a value for each level, and the tests for rows that have none."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastglm.design.layout import ABSORBED, VariableLayout
from fastglm.design.levels import JOINT, Factor
from fastglm.expressions import (
    Call,
    Column,
    Expr,
    Kind,
    kind_of,
    result_kind,
    sql_labels,
    sql_times,
)
from fastglm.expressions.sql import exp, to_number, to_sqlglot
from fastglm.model.output.sql_dialect import Dialect, case

_ZONED = re.compile(r"(:\d\d(?:\.\d+)?)(?:Z|[+-]\d\d:?\d\d)$")
_FROM_TEXT: dict[Kind, Any] = {
    "integer": int,
    "number": float,
    "duration": float,
    "boolean": lambda text: text == "true",
}


def number(expr: Expr, layout: VariableLayout, sql: Dialect) -> str:
    """An expression as a DOUBLE, which may be NULL or NaN."""
    if isinstance(expr, Column) and layout.kinds[expr.name] == "number":
        return sql.cast(sql.print(exp.column(expr.name, quoted=True)), "DOUBLE")
    return sql.print(to_number(expr, layout.kinds, sql.name, sql.zones))


class _Part(NamedTuple):
    """One column of a factor, and its constant in each level; None where missing."""

    subject: str
    constants: list[str | None]


def _part(
    expr: Expr,
    labels: list[Any],
    kind: Kind,
    of: VariableLayout,
    sql: Dialect,
    float32: bool = False,
) -> _Part:
    if result_kind(expr, of.kinds) == "duration":  # its labels are days
        expr, kind = Call("days", (expr,)), "number"
    column = expr.name if isinstance(expr, Column) else None
    # A dictionary counts as text in a fit, but a table holds its numbers or times.
    kind = "time" if column in sql.zones else kind
    kinds = {column: kind} if column else of.kinds
    node = to_sqlglot(expr, kinds, sql.name, sql.zones)
    stamp = sql_times.clock_type(sql.name)
    known = [label for label in dict.fromkeys(labels) if label is not None]
    if kind == "text":
        node = sql_labels.padded(column, known, sql.name) if column else node
        node = sql_labels.composed_levels(node, known, sql.name)
    elif float32:
        node = sql_labels.respelled(node, {float(np.float32(x)): x for x in known})
    if kind == "time" and any(_ZONED.search(label or "") for label in labels):
        if column:
            node, stamp = exp.column(column, quoted=True), "TIMESTAMPTZ"
        else:  # an expression gives the time on its column's clock
            labels = [label and _ZONED.sub(r"\1", label) for label in labels]
    constants = [None if label is None else sql.constant(label) for label in labels]
    if kind == "time":
        constants = [text and sql.cast(text, stamp) for text in constants]
    return _Part(sql.print(node), constants)


def _parts(factor: Factor, layout: VariableLayout, sql: Dialect) -> list[_Part]:
    variable, labels = factor.variable, factor.members[0].to_pylist()
    exprs: Sequence[Expr] = [variable.expr]
    if variable.transform == ABSORBED and isinstance(variable.expr, Call):
        exprs = variable.expr.args
    kinds = [result_kind(expr, layout.kinds) for expr in exprs]
    if len(exprs) == 1:
        kind = "time" if kinds == ["time"] else kind_of(factor.labels.type) or "text"
        return [_part(exprs[0], labels, kind, layout, sql, variable.float32)]
    pieces = zip(*(label.split(JOINT, len(exprs) - 1) for label in labels))
    return [
        _part(expr, [*map(_FROM_TEXT.get(kind, str), texts)], kind, layout, sql)
        for expr, kind, texts in zip(exprs, kinds, pieces)
    ]


class Levels:
    """A factor of labels, or of combinations of them."""

    def __init__(self, factor: Factor, layout: VariableLayout, sql: Dialect) -> None:
        self.factor, self._parts = factor, _parts(factor, layout, sql)
        self.subject = self._parts[0].subject
        if len(self._parts) > 1:
            texts = (sql.cast(part.subject, "TEXT") for part in self._parts)
            self.subject = " || '^' || ".join(texts)

    def missing(self) -> list[str]:
        """Conditions under which the factor has no value."""
        if self.factor.variable.missing_level:
            return []
        return [f"{part.subject} IS NULL" for part in self._parts]

    def unseen(self) -> str | None:
        """The condition for a level that the fit did not see, if there can be one."""
        if self.factor.pooled:
            return None
        if len(self._parts) > 1:
            return f"{self.lookup(['0'] * self.factor.size, '1')} = 1"
        subject, constants = self._parts[0]
        known = ", ".join(filter(None, constants))
        test = f"{subject} NOT IN ({known})" if known else f"{subject} IS NOT NULL"
        if self.factor.variable.missing_level and None not in constants:
            return f"{subject} IS NULL OR {test}"
        return test

    def lookup(self, values: Sequence[str], default: str) -> str:
        """The value of the row's label, or `default` for any other."""
        values = [values[level] for level in self.factor.members[1]]
        chosen = [at for at, value in enumerate(values) if value != default]

        def among(levels: list[int], parts: list[_Part]) -> str:
            if not parts:
                return values[levels[0]]
            groups: dict[str | None, list[int]] = {}
            subject, constants = parts[0]
            for at in levels:
                groups.setdefault(constants[at], []).append(at)
            found = {label: among(group, parts[1:]) for label, group in groups.items()}
            text = case(((k, v) for k, v in found.items() if k), default, subject)
            if None in found:
                return case([(f"{subject} IS NULL", found[None])], text)
            return text

        return among(chosen, self._parts)


class Bands:
    """A factor of intervals, from `cut` or `qcut`."""

    def __init__(self, factor: Factor, layout: VariableLayout, sql: Dialect) -> None:
        self.factor, self.subject = factor, number(factor.variable.expr, layout, sql)
        self._below = "<=" if factor.variable.right else "<"
        self._edges = [sql.number(edge) for edge in factor.breaks or ()]

    def missing(self) -> list[str]:
        """None, as its number is tested with the others."""
        return []

    def outside(self) -> str:
        """The condition for a value beyond the outer breaks."""
        x, below, edges = self.subject, self._below, self._edges
        return f"{x} {below} {edges[0]} OR NOT ({x} {below} {edges[-1]})"

    def unseen(self) -> str | None:
        """The condition for an interval that had no rows, if any had none."""
        if self.factor.size == len(self._edges) - 1:
            return None
        return f"{self.lookup(['0'] * self.factor.size, '1')} = 1"

    def lookup(self, values: Sequence[str], default: str) -> str:
        """The value of the row's interval, or `default` for one that had no rows."""
        known = dict(zip(self.factor.labels.to_pylist(), values))
        bands = [known.get(at, default) for at in range(len(self._edges) - 1)]
        if len(set(bands)) == 1:
            return bands[0]
        tests = (f"{self.subject} {self._below} {edge}" for edge in self._edges[1:-1])
        return case(zip(tests, bands), bands[-1])
