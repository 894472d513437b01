"""An expression as SQL that gives what `evaluate` gives, with NULL for missing.

Databases raise on log(0) or 1 / 0, sort NaN above every number, and skip NULL in
LEAST, so each such operation is guarded. Every name and value enters as a sqlglot node.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from fastglm.errors import ArgumentError, FormulaError, suggestion
from fastglm.expressions import sql_times, tree
from fastglm.expressions.kinds import Kind, known_kind, moment, result_kind
from fastglm.expressions.sql_labels import composed, lookup, padded, text_constant
from fastglm.expressions.sql_nodes import (
    Node,
    binary,
    case,
    cast_to,
    double,
    exp,
    function,
    is_null,
    negation,
    operand,
)
from fastglm.expressions.syntax import shown
from fastglm.expressions.times import SECONDS_PER_DAY
from fastglm.expressions.tree import Call, Column, Expr, Literal, unparse

__all__ = ["DIALECTS", "Node", "double", "exp", "to_number", "to_sqlglot"]

DIALECTS = ("duckdb", "postgres", "spark", "bigquery", "snowflake")
MAX_PARTS = 20_000  # A guard repeats its operand, so nested guards multiply.

_REPEATS = {"/": 2, "%": 7, "**": 6, "log": 3, "log1p": 6, "exp": 3, "sqrt": 2}
_REPEATS |= dict.fromkeys(("floor", "log2", "log10", *tree.EXTREMES), 3)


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
    return operand(printer.typed(expr, result_kind(expr, kinds)))


def to_number(
    expr: Expr,
    kinds: Mapping[str, Kind],
    dialect: str,
    zones: Mapping[str, str] | None = None,
) -> Node:
    """As `to_sqlglot`, but always a DOUBLE, with booleans as 0 and 1."""
    if (kind := result_kind(expr, kinds)) in ("text", "time", "duration"):
        raise FormulaError(f"{shown(unparse(expr))} gives {kind}, not a number.")
    return operand(_printer(expr, kinds, dialect, zones).number(expr))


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
            clock = sql_times.clock_type(self.dialect)
            types = {"integer": "BIGINT", "text": "TEXT", "time": clock}
            return cast_to(exp.Null(), types.get(str(kind), "BOOLEAN"))
        if kind == "integer" and own == "boolean":
            return cast_to(self.typed(expr, own), "INT")
        if isinstance(expr, Call):
            return self._call(expr, own)
        if kind == "time":
            return sql_times.clock(expr, self.zones, self.dialect)
        if isinstance(expr, Literal):
            is_text = isinstance(expr.value, str)
            return text_constant(expr.value) if is_text else exp.convert(expr.value)
        column = exp.column(expr.name, quoted=True)
        return cast_to(column, "TEXT") if kind == "text" else column

    def number(self, expr: Expr) -> Node:
        """A DOUBLE that is never NaN."""
        node = self._raw(expr)
        if isinstance(expr, Literal) or (
            isinstance(expr, Call) and expr.name not in tree.ARITHMETIC + tree.MATHS
        ):
            return node
        if self.dialect == "bigquery":  # The only one in which NaN is not NaN.
            return case((function("IS_NAN", node), exp.Null()), default=node)
        return function("NULLIF", node, double(math.nan))

    def _raw(self, expr: Expr) -> Node:
        """A DOUBLE that may be NaN, as arithmetic carries NaN along."""
        own = known_kind(expr, self.kinds)
        if own is None:
            return cast_to(exp.Null(), "DOUBLE")
        if isinstance(expr, Literal):
            return double(float(expr.value))
        if own != "number":
            return cast_to(self.typed(expr, "integer"), "DOUBLE")
        if isinstance(expr, Column):
            return cast_to(exp.column(expr.name, quoted=True), "DOUBLE")
        if expr.name in _PLAIN:
            return _PLAIN[expr.name](*map(self._raw, expr.args))
        if expr.name in ("log2", "log10"):
            return _log(self.number(expr.args[0]), expr.name.upper(), self.dialect)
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
            return function("POWER", a, b) if whole else _power(a, b)
        a = self._raw(left)
        ratio = binary("/", a, b)
        if not fixed:
            ratio = case((binary("==", b, 0), binary("*", a, math.inf)), default=ratio)
        return ratio if name == "/" else binary("-", a, binary("*", b, _floor(ratio)))

    def _call(self, call: Call, kind: Kind) -> Node:
        name, args = call.name, call.args
        if name in tree.COMPARISONS:
            return self._comparison(name, *args)
        if name in tree.MEMBERSHIP:
            found = self._member(args[0], cast(Literal, args[1]).value)
            return found if name == "in" else negation(found)
        if name in tree.CALENDAR:
            return sql_times.calendar(name, self.typed(args[0], "time"), self.dialect)
        if name == "days":
            return binary("/", self._seconds(args[0]), SECONDS_PER_DAY)
        if kind == "duration":
            return self._seconds(call)
        if name in tree.CONVERSIONS:
            return self._converted(args[0], kind)
        if name == "nfc":
            return composed(self.typed(args[0], "text"), (), self.dialect)
        if name == "rank":
            order = cast(Literal, args[1]).value
            subject = self._text(Call("nfc", args[:1]), order)
            return lookup(subject, [(v, exp.convert(at)) for at, v in enumerate(order)])
        if name == "is_null":
            return is_null(self.typed(args[0], known_kind(args[0], self.kinds)))
        if name == "if_else":
            test = self.typed(args[0], "boolean")
            a, b = (self.typed(arg, kind) for arg in args[1:])
            return case((test, a), (negation(test), b))
        nodes = [self.typed(arg, kind) for arg in args]
        if name == "fill_null":
            return function("COALESCE", *nodes)
        if name in tree.EXTREMES:
            return _extreme(name, nodes)
        if name == "not":
            return negation(nodes[0])
        return (exp.and_ if name == "and" else exp.or_)(*nodes)

    def _converted(self, expr: Expr, kind: Kind) -> Node:
        own = known_kind(expr, self.kinds)
        if own in (kind, None) or (kind == "number" and own != "text"):
            return self.typed(expr, kind)
        types = {"number": "DOUBLE", "integer": "BIGINT", "boolean": "BOOLEAN"}
        to = types.get(kind, sql_times.clock_type(self.dialect))
        return cast_to(self.typed(expr, own), to)

    def _seconds(self, expr: Expr) -> Node:
        """The seconds of a duration, or of a time since 1970, as a DOUBLE."""
        if known_kind(expr, self.kinds) != "duration":
            return self._since_1970(expr, self._has_zone(expr))
        if isinstance(expr, Column):
            return sql_times.duration_seconds(expr.name, self.dialect)
        sides = cast(Call, expr).args
        zoned = all(map(self._has_zone, sides))
        return binary("-", *(self._since_1970(side, zoned) for side in sides))

    def _since_1970(self, expr: Expr, zoned: bool) -> Node:
        if zoned:
            return sql_times.instant_seconds(self._instant(expr), self.dialect)
        return sql_times.clock_seconds(self.typed(expr, "time"), self.dialect)

    def _text(self, expr: Expr, constants: Sequence[str]) -> Node:
        """Text, spelled as the constants are that it will be compared with."""
        if isinstance(expr, Call) and expr.name == "nfc":
            inner = self._text(expr.args[0], constants)
            return composed(inner, constants, self.dialect)
        if isinstance(expr, Column):
            return padded(expr.name, constants, self.dialect)
        return self.typed(expr, "text")

    def _comparison(self, symbol: str, a: Expr, b: Expr) -> Node:
        kinds = {known_kind(a, self.kinds), known_kind(b, self.kinds)}
        if kinds == {"integer", "number"}:  # A whole 1e18 must not round the integers.
            a, b = _as_integer(a), _as_integer(b)
            kinds = {known_kind(a, self.kinds), known_kind(b, self.kinds)}
        order: tuple[Kind, ...] = ("time", "text", "number", "integer")
        kind = next((kind for kind in order if kind in kinds), order[-1])
        if kind == "time" and self._has_zone(a) and self._has_zone(b):
            return binary(symbol, self._instant(a), self._instant(b))
        if kind == "text":
            texts = [side.value for side in (a, b) if isinstance(side, Literal)]
            x, y = self._text(a, texts), self._text(b, texts)
        else:
            x, y = self.typed(a, kind), self.typed(b, kind)
        if kind == "text" and self.dialect == "postgres" and symbol not in ("==", "!="):
            by_code_point = exp.to_identifier("C", quoted=True)
            y = exp.Collate(this=operand(y), expression=by_code_point)
        return binary(symbol, x, y)

    def _member(self, expr: Expr, values: tuple[Any, ...]) -> Node:
        kind = known_kind(expr, self.kinds)
        choices: list[Expr] = [Literal(value) for value in values]
        if kind == "time" and choices:
            return exp.or_(*(self._comparison("==", expr, c) for c in choices))
        if kind in ("boolean", "integer"):
            kind = "integer"
            choices = [_as_integer(choice) for choice in choices]
            choices = [c for c in choices if known_kind(c, {}) != "number"]
        node = self._text(expr, values) if kind == "text" else self.typed(expr, kind)
        if not choices or kind is None:
            return case((negation(is_null(node)), exp.false()))
        listed = [self.typed(choice, kind) for choice in choices]
        return exp.In(this=operand(node), expressions=listed)

    def _has_zone(self, expr: Expr) -> bool:
        if isinstance(expr, Literal):
            return isinstance(expr.value, str) and bool(moment(expr.value).tzinfo)
        if isinstance(expr, Column):
            return expr.name in self.zones
        return any(name in self.zones for name in tree.columns(_choices(expr)))

    def _instant(self, expr: Expr) -> Node:
        """A time that `_has_zone`, as the instant that it is in any zone."""
        if isinstance(expr, Column):
            return exp.column(expr.name, quoted=True)
        if isinstance(expr, Literal) and self._has_zone(expr):
            return sql_times.instant(moment(expr.value).isoformat(" "))
        call = cast(Call, expr)
        if call.name == "as_time":
            return self._instant(call.args[0])
        used = tree.columns(_choices(call))
        zone = next(self.zones[name] for name in used if name in self.zones)
        a, b = (
            self._instant(arg)
            if self._has_zone(arg)
            else sql_times.in_zone(self.typed(arg, "time"), zone, self.dialect)
            for arg in call.args[-2:]
        )
        if call.name == "fill_null":
            return function("COALESCE", a, b)
        test = self.typed(call.args[0], "boolean")
        return case((test, a), (negation(test), b))


def _choices(call: Call) -> Call:
    """The call without the conditions that only choose among its values."""
    args = call.args[1:] if call.name == "if_else" else call.args
    return Call(
        call.name, tuple(_choices(a) if isinstance(a, Call) else a for a in args)
    )


def _as_integer(expr: Expr) -> Expr:
    value = expr.value if isinstance(expr, Literal) else None
    if isinstance(value, float) and value.is_integer() and -(2**63) <= value < 2**64:
        return Literal(int(value))
    return expr


def _extreme(name: str, nodes: list[Node]) -> Node:
    missing = exp.or_(*map(is_null, nodes))
    if name == "clip":
        value = function("LEAST", function("GREATEST", *nodes[:2]), nodes[2])
    else:
        value = function("LEAST" if name == "minimum" else "GREATEST", *nodes)
    return case((negation(missing), value))


def _log(x: Node, name: str = "LN", dialect: str = "") -> Node:
    value = function(name, x)
    if name == "LOG2" and dialect not in ("duckdb", "spark"):
        value = binary("/", function("LN", x), math.log(2))
    elif name == "LOG10" and dialect == "snowflake":
        value = function("LOG", double(10), x)
    return case((binary(">", x, 0), value), (binary("==", x, 0), -math.inf))


def _log1p(x: Node) -> Node:
    # 1 + x loses the digits of a small x, for which x (1 - x / 2) is within 4e-11.
    small = binary("<", function("ABS", x), 1e-5)
    series = binary("*", x, binary("-", 1, binary("/", x, 2)))
    return case((small, series), default=_log(binary("+", 1, x)))


def _exp(x: Node) -> Node:
    overflow, underflow = binary(">", x, 709.782712893384), binary("<", x, -745)
    return case((overflow, math.inf), (underflow, 0), default=function("EXP", x))


def _floor(x: Node) -> Node:
    # Spark's FLOOR gives a BIGINT; from 2**53 on, every double is whole.
    small = binary("<", function("ABS", x), 2.0**53)
    return case((small, cast_to(function("FLOOR", x), "DOUBLE")), default=x)


def _power(a: Node, b: Node) -> Node:
    pole = exp.and_(binary("==", a, 0), binary("<", b, 0))
    real = exp.or_(binary(">=", a, 0), binary("==", b, _floor(b)))
    return case((pole, math.inf), (real, function("POWER", a, b)))


_PLAIN: dict[str, Any] = {
    **{symbol: functools.partial(binary, symbol) for symbol in "+-*"},
    "neg": lambda x: exp.Neg(this=operand(x)),
    "abs": functools.partial(function, "ABS"),
}
_GUARDED: dict[str, Any] = {
    "log": _log,
    "log1p": _log1p,
    "exp": _exp,
    "floor": _floor,
    "sqrt": lambda x: case((binary(">=", x, 0), function("SQRT", x))),
}
