"""Small sqlglot nodes, bracketed where an operator needs it."""

import math
from typing import Any, TypeAlias

from fastglm.errors import require

exp: Any = require("sqlglot", "sql").exp
Node: TypeAlias = Any  # A sqlglot expression.

_OPERATORS = {
    "+": exp.Add,
    "-": exp.Sub,
    "*": exp.Mul,
    "/": exp.Div,
    "==": exp.EQ,
    "!=": exp.NEQ,
    "<": exp.LT,
    "<=": exp.LTE,
    ">": exp.GT,
    ">=": exp.GTE,
}


def double(value: float) -> Node:
    """A number as a DOUBLE, exactly."""
    if not math.isfinite(value):
        return cast_to(exp.Literal.string(repr(value).replace("nan", "NaN")), "DOUBLE")
    # Without an exponent, the digits would be read as a decimal and rounded twice.
    digits = repr(float(value))
    digits = digits if "e" in digits else f"{digits}e0"
    return cast_to(exp.Literal.number(digits), "DOUBLE")


def _own(node: Node | float) -> Node:
    """A node that has no parent yet, as a node may stand in one place only."""
    if isinstance(node, int | float):
        return double(node)
    return node.copy() if node.parent else node


def operand(node: Node | float) -> Node:
    """The node, in brackets if it is an operation."""
    node = _own(node)
    loose = isinstance(node, exp.Binary | exp.Not | exp.Neg | exp.In)
    return exp.Paren(this=node) if loose else node


def binary(symbol: str, a: Node | float, b: Node | float) -> Node:
    """`a symbol b`, for arithmetic or a comparison."""
    return _OPERATORS[symbol](this=operand(a), expression=operand(b))


def cast_to(node: Node, to: str) -> Node:
    """The node in the type that sqlglot calls `to`."""
    return exp.Cast(this=_own(node), to=exp.DataType(this=exp.DataType.Type[to]))


def function(name: str, *args: Node) -> Node:
    """A call that sqlglot prints as it is, with no rewriting for the dialect."""
    return exp.Anonymous(this=name, expressions=[_own(arg) for arg in args])


def case(*branches: tuple[Node, Node | float], default: Node | None = None) -> Node:
    """The value of the first branch that holds, or else `default` or NULL."""
    ifs = [exp.If(this=_own(test), true=_own(value)) for test, value in branches]
    return exp.Case(ifs=ifs, default=None if default is None else _own(default))


def negation(node: Node) -> Node:
    """`NOT node`."""
    return exp.Not(this=operand(node))


def is_null(node: Node) -> Node:
    """`node IS NULL`."""
    return exp.Is(this=operand(node), expression=exp.Null())
