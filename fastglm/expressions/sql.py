"""An expression as SQL that gives what `evaluate` gives, with NULL for missing.

Databases raise on log(0) or 1 / 0, sort NaN above every number, and skip NULL in
LEAST, so each such operation is guarded. Every name and value enters as a sqlglot node.
"""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from fastglm.errors import ArgumentError, FormulaError, require, suggestion
from fastglm.expressions import tree
from fastglm.expressions.kinds import Kind, known_kind, moment, result_kind
from fastglm.expressions.syntax import shown
from fastglm.expressions.tree import Call, Column, Expr, Literal, unparse

exp: Any = require("sqlglot", "sql").exp
Node: TypeAlias = Any  # A sqlglot expression.

DIALECTS = ("duckdb", "postgres", "spark", "bigquery", "snowflake")
MAX_PARTS = 20_000  # A guard repeats its operand, so nested guards multiply.

_REPEATS = {"/": 2, "%": 7, "**": 6, "log": 3, "log1p": 6, "exp": 3, "sqrt": 2}
_REPEATS |= dict.fromkeys(("floor", *tree.EXTREMES), 3)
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


def to_sqlglot(
    expr: Expr,
    kinds: Mapping[str, Kind],
    dialect: str,
    zones: Mapping[str, str] | None = None,
) -> Node:
    """The expression in its own kind, safe to use as an operand.

    ``zones`` gives the time zone of each zoned column; without it, such a column is
    read in the database session's zone.

    Examples
    --------
    >>> from fastglm.expressions import parse
    >>> to_sqlglot(parse("k in [1, 2]"), {"k": "integer"}, "duckdb").sql("duckdb")
    '("k" IN (1, 2))'
    """
    printer = _printer(expr, kinds, dialect, zones)
    return _operand(printer.typed(expr, result_kind(expr, kinds)))


def to_number(
    expr: Expr,
    kinds: Mapping[str, Kind],
    dialect: str,
    zones: Mapping[str, str] | None = None,
) -> Node:
    """As `to_sqlglot`, but always a DOUBLE, with booleans as 0 and 1."""
    if (kind := result_kind(expr, kinds)) in ("text", "time"):
        raise FormulaError(f"{shown(unparse(expr))} gives {kind}, not a number.")
    return _operand(_printer(expr, kinds, dialect, zones).number(expr))


def double(value: float) -> Node:
    """A number as a DOUBLE, exactly."""
    if not math.isfinite(value):
        return _cast(exp.Literal.string(repr(value).replace("nan", "NaN")), "DOUBLE")
    # Without an exponent, the digits would be read as a decimal and rounded twice.
    digits = repr(float(value))
    return _cast(exp.Literal.number(digits + "e0" * ("e" not in digits)), "DOUBLE")


def _printer(
    expr: Expr, kinds: Mapping[str, Kind], dialect: str, zones: Mapping[str, str] | None
) -> "_Printer":
    if dialect not in DIALECTS:
        raise ArgumentError(
            f"There is no SQL dialect {dialect!r}: choose from {', '.join(DIALECTS)}."
            f"{suggestion(str(dialect), DIALECTS)}"
        )
    if _parts(expr, nan_repeats=2 if dialect == "bigquery" else 1) > MAX_PARTS:
        raise FormulaError(
            f"{shown(unparse(expr))} nests too many functions to print as SQL: "
            "compute its inner part as a column."
        )
    return _Printer(kinds, dialect, zones or {})


def _parts(expr: Expr, nan_repeats: int) -> int:
    """A bound on the size of the SQL, in columns and literals."""
    if not isinstance(expr, Call):
        return 1
    sizes = [_parts(arg, nan_repeats) for arg in expr.args]
    if expr.name == "if_else":  # Only the condition is repeated.
        return (2 * sizes[0] + sizes[1] + sizes[2]) * nan_repeats
    plain = expr.name in ("+", "-", "*", "neg", "abs", *tree.LOGIC)
    return sum(sizes) * _REPEATS.get(expr.name, 1) * (1 if plain else nan_repeats)


@dataclass(frozen=True)
class _Printer:
    kinds: Mapping[str, Kind]
    dialect: str
    zones: Mapping[str, str]

    def typed(self, expr: Expr, kind: Kind | None) -> Node:
        """The expression as a value of the kind, which is its own or a wider one."""
        own = known_kind(expr, self.kinds)
        if kind == "number":
            return self.number(expr)
        if own is None:
            types = {"integer": "BIGINT", "text": "TEXT", "time": "TIMESTAMP"}
            return _cast(exp.Null(), types.get(str(kind), "BOOLEAN"))
        if kind == "integer" and own == "boolean":
            return _cast(self.typed(expr, own), "INT")
        if isinstance(expr, Call):
            return self._call(expr, own)
        if kind == "time":
            return self._clock(expr)
        if isinstance(expr, Literal):
            return exp.convert(expr.value)
        column = exp.column(expr.name, quoted=True)
        return _cast(column, "TEXT") if kind == "text" else column

    def number(self, expr: Expr) -> Node:
        """A DOUBLE that is never NaN."""
        node = self._raw(expr)
        if isinstance(expr, Literal) or (
            isinstance(expr, Call) and expr.name not in tree.ARITHMETIC + tree.MATHS
        ):
            return node
        if self.dialect == "bigquery":  # The only one in which NaN is not NaN.
            return _case((_function("IS_NAN", node), exp.Null()), default=node)
        return _function("NULLIF", node, double(math.nan))

    def _raw(self, expr: Expr) -> Node:
        """A DOUBLE that may be NaN, as arithmetic carries NaN along."""
        own = known_kind(expr, self.kinds)
        if own is None:
            return _cast(exp.Null(), "DOUBLE")
        if isinstance(expr, Literal):
            return double(float(expr.value))
        if own != "number":
            return _cast(self.typed(expr, "integer"), "DOUBLE")
        if isinstance(expr, Column):
            return _cast(exp.column(expr.name, quoted=True), "DOUBLE")
        if expr.name in _PLAIN:
            return _PLAIN[expr.name](*map(self._raw, expr.args))
        if expr.name in _GUARDED:
            return _GUARDED[expr.name](*map(self.number, expr.args))
        if expr.name in tree.ARITHMETIC:
            return self._division_or_power(expr.name, *expr.args)
        return self._call(expr, own)

    def _division_or_power(self, name: str, left: Expr, right: Expr) -> Node:
        fixed = right.value if isinstance(right, Literal) else None
        b = self.number(right)
        if name == "**":
            a = self.number(left)
            whole = fixed is not None and fixed >= 0 and float(fixed).is_integer()
            return _function("POWER", a, b) if whole else _power(a, b)
        a = self._raw(left)
        ratio = _op("/", a, b)
        if not fixed:
            ratio = _case((_op("==", b, 0), _op("*", a, math.inf)), default=ratio)
        return ratio if name == "/" else _op("-", a, _op("*", b, _floor(ratio)))

    def _call(self, call: Call, kind: Kind) -> Node:
        name, args = call.name, call.args
        if name in tree.COMPARISONS:
            return self._comparison(name, *args)
        if name in tree.MEMBERSHIP:
            found = self._member(args[0], cast(Literal, args[1]).value)
            return found if name == "in" else _not(found)
        if name in tree.CALENDAR:
            return self._calendar(name, self.typed(args[0], "time"))
        if name == "is_null":
            return _is_null(self.typed(args[0], known_kind(args[0], self.kinds)))
        if name == "if_else":
            test = self.typed(args[0], "boolean")
            a, b = (self.typed(arg, kind) for arg in args[1:])
            return _case((test, a), (_not(test), b))
        nodes = [self.typed(arg, kind) for arg in args]
        if name == "fill_null":
            return _function("COALESCE", *nodes)
        if name in tree.EXTREMES:
            return _extreme(name, nodes)
        if name == "not":
            return _not(nodes[0])
        return (exp.and_ if name == "and" else exp.or_)(*nodes)

    def _comparison(self, symbol: str, a: Expr, b: Expr) -> Node:
        kinds = {known_kind(a, self.kinds), known_kind(b, self.kinds)}
        if kinds == {"integer", "number"}:  # A whole 1e18 must not round the integers.
            a, b = _as_integer(a), _as_integer(b)
            kinds = {known_kind(a, self.kinds), known_kind(b, self.kinds)}
        order: tuple[Kind, ...] = ("time", "text", "number", "integer")
        kind = next((kind for kind in order if kind in kinds), order[-1])
        if kind == "time" and self._has_zone(a) and self._has_zone(b):
            return _op(symbol, _instant(a), _instant(b))
        x, y = self.typed(a, kind), self.typed(b, kind)
        if kind == "text" and self.dialect == "postgres" and symbol not in ("==", "!="):
            by_code_point = exp.to_identifier("C", quoted=True)
            y = exp.Collate(this=_operand(y), expression=by_code_point)
        return _op(symbol, x, y)

    def _member(self, expr: Expr, values: tuple[Any, ...]) -> Node:
        kind = known_kind(expr, self.kinds)
        choices: list[Expr] = [Literal(value) for value in values]
        if kind == "time" and choices:
            return exp.or_(*(self._comparison("==", expr, c) for c in choices))
        if kind in ("boolean", "integer"):
            kind = "integer"
            choices = [_as_integer(choice) for choice in choices]
            choices = [c for c in choices if known_kind(c, {}) != "number"]
        node = self.typed(expr, kind)
        if not choices or kind is None:
            return _case((_not(_is_null(node)), exp.false()))
        listed = [self.typed(choice, kind) for choice in choices]
        return exp.In(this=_operand(node), expressions=listed)

    def _has_zone(self, expr: Expr) -> bool:
        if isinstance(expr, Literal):
            return isinstance(expr.value, str) and bool(moment(expr.value).tzinfo)
        return isinstance(expr, Column) and expr.name in self.zones

    def _clock(self, expr: Column | Literal) -> Node:
        """A time without a zone: for a zoned column, that on its own clock."""
        if isinstance(expr, Literal):
            if self._has_zone(expr):
                raise FormulaError(
                    f"In SQL, {expr.value!r} can be compared only with a column whose "
                    "time zone is known: leave the zone out."
                )
            text = moment(expr.value).isoformat(" ")
            return _cast(exp.Literal.string(text), "TIMESTAMP")
        node = exp.column(expr.name, quoted=True)
        if not (zone := self.zones.get(expr.name)):
            return _cast(node, "TIMESTAMP")
        # Databases disagree on the sign of a zone such as +02:00, so add it by hand.
        offset = re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone)
        name = exp.Literal.string("UTC" if offset else zone)
        node = _cast(exp.AtTimeZone(this=node, zone=name), "TIMESTAMP")
        if not offset:
            return node
        minutes = exp.Literal.string(60 * int(offset[2]) + int(offset[3]))
        return _op(offset[1], node, exp.Interval(this=minutes, unit=exp.var("MINUTE")))

    def _calendar(self, name: str, time: Node) -> Node:
        def extract(field: str) -> Node:
            return _cast(exp.Extract(this=exp.var(field), expression=time), "BIGINT")

        if name != "weekday":
            return extract(name.upper())
        if self.dialect == "spark":
            return _function("WEEKDAY", time)
        if self.dialect == "bigquery":  # Sunday is 1.
            shifted = _op("+", extract("DAYOFWEEK"), exp.convert(5))
            return _function("MOD", shifted, exp.convert(7))
        field = "DAYOFWEEKISO" if self.dialect == "snowflake" else "ISODOW"
        return _op("-", extract(field), exp.convert(1))


def _as_integer(expr: Expr) -> Expr:
    value = expr.value if isinstance(expr, Literal) else None
    if isinstance(value, float) and value.is_integer() and -(2**63) <= value < 2**64:
        return Literal(int(value))
    return expr


def _instant(expr: Expr) -> Node:
    if isinstance(expr, Column):
        return exp.column(expr.name, quoted=True)
    text = moment(cast(Literal, expr).value).isoformat(" ")
    return _cast(exp.Literal.string(text), "TIMESTAMPTZ")


def _own(node: Node | float) -> Node:
    """A node that has no parent yet, as a node may stand in one place only."""
    if isinstance(node, int | float):
        return double(node)
    return node.copy() if node.parent else node


def _operand(node: Node | float) -> Node:
    node = _own(node)
    loose = isinstance(node, exp.Binary | exp.Not | exp.Neg | exp.In)
    return exp.Paren(this=node) if loose else node


def _op(symbol: str, a: Node | float, b: Node | float) -> Node:
    return _OPERATORS[symbol](this=_operand(a), expression=_operand(b))


def _cast(node: Node, to: str) -> Node:
    return exp.Cast(this=_own(node), to=exp.DataType(this=exp.DataType.Type[to]))


def _function(name: str, *args: Node) -> Node:
    """A call that sqlglot prints as it is, with no rewriting for the dialect."""
    return exp.Anonymous(this=name, expressions=[_own(arg) for arg in args])


def _case(*branches: tuple[Node, Node | float], default: Node | None = None) -> Node:
    ifs = [exp.If(this=_own(test), true=_own(value)) for test, value in branches]
    return exp.Case(ifs=ifs, default=None if default is None else _own(default))


def _not(node: Node) -> Node:
    return exp.Not(this=_operand(node))


def _is_null(node: Node) -> Node:
    return exp.Is(this=_operand(node), expression=exp.Null())


def _extreme(name: str, nodes: list[Node]) -> Node:
    missing = exp.or_(*map(_is_null, nodes))
    if name == "clip":
        value = _function("LEAST", _function("GREATEST", *nodes[:2]), nodes[2])
    else:
        value = _function("LEAST" if name == "minimum" else "GREATEST", *nodes)
    return _case((_not(missing), value))


def _log(x: Node) -> Node:
    return _case((_op(">", x, 0), _function("LN", x)), (_op("==", x, 0), -math.inf))


def _log1p(x: Node) -> Node:
    # 1 + x loses the digits of a small x, for which x (1 - x / 2) is within 4e-11.
    small = _op("<", _function("ABS", x), 1e-5)
    series = _op("*", x, _op("-", 1, _op("/", x, 2)))
    return _case((small, series), default=_log(_op("+", 1, x)))


def _exp(x: Node) -> Node:
    overflow, underflow = _op(">", x, 709.782712893384), _op("<", x, -745)
    return _case((overflow, math.inf), (underflow, 0), default=_function("EXP", x))


def _floor(x: Node) -> Node:
    # Spark's FLOOR gives a BIGINT; from 2**53 on, every double is whole.
    small = _op("<", _function("ABS", x), 2.0**53)
    return _case((small, _cast(_function("FLOOR", x), "DOUBLE")), default=x)


def _power(a: Node, b: Node) -> Node:
    pole = exp.and_(_op("==", a, 0), _op("<", b, 0))
    real = exp.or_(_op(">=", a, 0), _op("==", b, _floor(b)))
    return _case((pole, math.inf), (real, _function("POWER", a, b)))


_PLAIN: dict[str, Any] = {
    **{symbol: functools.partial(_op, symbol) for symbol in "+-*"},
    "neg": lambda x: exp.Neg(this=_operand(x)),
    "abs": functools.partial(_function, "ABS"),
}
_GUARDED: dict[str, Any] = {
    "log": _log,
    "log1p": _log1p,
    "exp": _exp,
    "floor": _floor,
    "sqrt": lambda x: _case((_op(">=", x, 0), _function("SQRT", x))),
}
