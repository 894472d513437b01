"""Exact derivatives of expressions and curves."""

import math
from dataclasses import replace

import numpy as np

from fastglm.design.curves import Curve
from fastglm.expressions import Call, Column, Expr, Literal

ZERO, ONE = Literal(0.0), Literal(1.0)


def _call(name: str, *args: Expr) -> Expr:
    return Call(name, args)


def _plus(a: Expr, b: Expr) -> Expr:
    return b if a == ZERO else a if b == ZERO else _call("+", a, b)


def _times(a: Expr, b: Expr) -> Expr:
    if ZERO in (a, b):
        return ZERO
    return b if a == ONE else _call("*", a, b)


def _either(condition: Expr, a: Expr, b: Expr) -> Expr:
    return a if a == b else _call("if_else", condition, a, b)


def _partials(call: Call) -> tuple[Expr, ...]:
    """The derivative by each argument, for the operations that are smooth."""
    a, b, minus = call.args[0], call.args[-1], Literal(-1.0)
    return {
        "I": (ONE,),
        "as_number": (ONE,),
        "as_integer": (ONE,),
        "+": (ONE, ONE),
        "-": (ONE, minus),
        "neg": (minus,),
        "*": (b, a),
        "/": (_call("/", ONE, b), _call("neg", _call("/", call, b))),
        "%": (ONE, _call("neg", _call("floor", _call("/", a, b)))),
        "**": (
            _call("*", b, _call("**", a, _call("-", b, ONE))),
            _call("*", call, _call("log", a)),
        ),
        "log": (_call("/", ONE, a),),
        "log2": (_call("/", Literal(1 / math.log(2)), a),),
        "log10": (_call("/", Literal(1 / math.log(10)), a),),
        "log1p": (_call("/", ONE, _call("+", ONE, a)),),
        "exp": (call,),
        "sqrt": (_call("/", Literal(0.5), call),),
        "abs": (_call("-", _call(">", a, ZERO), _call("<", a, ZERO)),),
    }.get(call.name, ())


def derivative(expr: Expr, column: str) -> Expr:
    """The derivative by a column. It is `ZERO` for what only jumps, as `x > 3` does."""
    if not isinstance(expr, Call):
        return ONE if expr == Column(column) else ZERO
    name, args = expr.name, expr.args
    if name == "clip":
        raised = _call("maximum", *args[:2])
        return derivative(_call("minimum", raised, args[2]), column)
    inner = [derivative(arg, column) for arg in args]
    if name == "if_else":
        return _either(args[0], *inner[1:])
    if name == "fill_null":
        return _either(_call("is_null", args[0]), inner[1], inner[0])
    if name in ("minimum", "maximum"):
        return _either(_call("<=" if name == "minimum" else ">=", *args), *inner)
    total: Expr = ZERO
    for own, outer in zip(inner, _partials(expr)):
        total = _plus(total, _times(own, outer))
    return total


def curve_derivative(curve: Curve) -> Curve:
    """The curve whose columns are the derivatives of this one's."""
    table = np.zeros_like(curve.table)
    powers = np.arange(table.shape[2] - 1, 0, -1)
    table[..., 1:] = curve.table[..., :-1] * powers / curve.unit
    return replace(curve, table=table)
