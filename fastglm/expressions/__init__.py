"""One small language for formulas, ``where`` and weights: parsed, never executed."""

from fastglm.expressions.arrays import numbers
from fastglm.expressions.evaluation import evaluate, selects
from fastglm.expressions.kinds import Kind, kind_of, result_kind
from fastglm.expressions.parser import parse
from fastglm.expressions.resolving import ColumnType, resolve
from fastglm.expressions.tree import Call, Column, Expr, Literal, columns, unparse

__all__ = [
    "Call",
    "Column",
    "ColumnType",
    "Expr",
    "Kind",
    "Literal",
    "columns",
    "evaluate",
    "kind_of",
    "numbers",
    "parse",
    "resolve",
    "result_kind",
    "selects",
    "unparse",
]
