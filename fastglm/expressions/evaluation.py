"""An expression's values on a batch of rows."""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastglm.errors import DataError
from fastglm.expressions import text, times, tree
from fastglm.expressions.arrays import numbers, present, valid, values, wrap
from fastglm.expressions.choosing import choose
from fastglm.expressions.comparing import compare, member
from fastglm.expressions.kinds import Kind, kind_of, known_kind, require_condition
from fastglm.expressions.tree import Column, Expr, Literal, columns

Floats = NDArray[np.float64]


def evaluate(expr: Expr, table: pa.RecordBatch) -> pa.Array:
    """The expression's value on each row: null or NaN where it is missing.

    Examples
    --------
    >>> from fastglm.expressions import parse
    >>> evaluate(parse("x / 2"), pa.record_batch({"x": [1, None]})).to_pylist()
    [0.5, nan]
    """
    if isinstance(expr, Column):
        try:
            return table.column(expr.name)
        except KeyError:
            pass  # The check below names the nearest column.
    return _run(expr, table, where=False)


def selects(expr: Expr, table: pa.RecordBatch) -> pa.BooleanArray:
    """The rows that a ``where`` keeps. A comparison with a missing value is false."""
    return _settled(_run(expr, table, where=True))


def _run(expr: Expr, table: pa.RecordBatch, where: bool) -> pa.Array:
    try:
        arrays = {name: _column(table, name) for name in columns(expr)}
    except KeyError:
        absent = next(n for n in columns(expr) if n not in table.schema.names)
        known_kind(Column(absent), dict.fromkeys(table.schema.names))
        raise
    _check(expr, tuple(_kinds(arrays).items()), where)
    with np.errstate(all="ignore"):
        result = _value(expr, arrays, where)
    if len(result) == table.num_rows:
        return result
    return result.take(wrap(np.zeros(table.num_rows, np.int8)))


def _kinds(arrays: dict[str, pa.Array]) -> dict[str, Kind | None]:
    return {name: kind_of(array.type) for name, array in arrays.items()}


def _column(table: pa.RecordBatch, name: str) -> pa.Array:
    array = table.column(name)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if kind_of(array.type) is None and not pa.types.is_null(array.type):
        raise DataError(
            f"Column {name!r} has the type {array.type}, which an expression cannot "
            "use: store it as numbers, text, booleans or times."
        )
    return array


@functools.lru_cache(maxsize=1024)
def _check(expr: Expr, kinds: tuple[tuple[str, Kind | None], ...], where: bool) -> None:
    (require_condition if where else known_kind)(expr, dict(kinds))


def _value(expr: Expr, arrays: dict[str, pa.Array], where: bool) -> pa.Array:
    """The values, in an array of one row if they are constant."""
    if isinstance(expr, Column):
        return arrays[expr.name]
    if isinstance(expr, Literal):
        return _constant(expr)
    name = expr.name
    if name == "-" and known_kind(expr, _kinds(arrays)) == "duration":
        return times.difference(*[_value(arg, arrays, where) for arg in expr.args])
    if name in _ARITHMETIC:
        return wrap(_floats(expr, arrays, where))
    if name == "rank":
        order = cast(Literal, expr.args[1]).value
        return text.ranks(_value(expr.args[0], arrays, where), order, expr.args[0])
    if name in tree.MEMBERSHIP:
        choices = cast(Literal, expr.args[1]).value
        result = member(_value(expr.args[0], arrays, where), choices)
        result = result if name == "in" else _not(result)
        return _settled(result) if where else result
    args = [_value(arg, arrays, where) for arg in expr.args]
    if name in tree.COMPARISONS:
        result = compare(name, *args)
        return _settled(result) if where else result
    return _FUNCTIONS[name](*args)


def _floats(expr: Expr, arrays: dict[str, pa.Array], where: bool) -> Floats:
    """Arithmetic, which stays in NumPy from one operation to the next."""
    if isinstance(expr, tree.Call) and expr.name in _ARITHMETIC:
        return _ARITHMETIC[expr.name](*[_floats(a, arrays, where) for a in expr.args])
    return numbers(_value(expr, arrays, where))


@functools.lru_cache(maxsize=1024)
def _constant(literal: Literal) -> pa.Array:
    if literal.value is None:
        return pa.nulls(1)
    if isinstance(literal.value, str):
        return pa.array([literal.value])
    return wrap(np.array([literal.value]))


def _power(base: Floats, exponent: Floats) -> Floats:
    if len(exponent) == 1 and exponent[0] != 0 and not np.isnan(exponent[0]):
        result: Floats = base ** float(exponent[0])
        return result
    # NumPy gives 1 for nan ** 0 and 1 ** nan.
    return np.where(np.isnan(base) | np.isnan(exponent), np.nan, base**exponent)


def _settled(flags: pa.Array) -> pa.Array:
    """False in place of null."""
    if pa.types.is_boolean(flags.type) and not flags.null_count:
        return flags
    return wrap(values(flags) & valid(flags))


def _not(flags: pa.Array) -> pa.Array:
    return wrap(~values(flags), valid(flags))


def _junction(decisive: bool, *operands: pa.Array) -> pa.Array:
    """Kleene's ``or`` (one true value decides) or ``and`` (one false value does)."""
    masks = [valid(flags) for flags in operands]
    deciding = (
        known & (values(flags) if decisive else ~values(flags))
        for flags, known in zip(operands, masks, strict=True)
    )
    decided = functools.reduce(np.logical_or, deciding)
    known = decided | functools.reduce(np.logical_and, masks)
    return wrap(decided if decisive else ~decided, known)


def _if_else(condition: pa.Array, a: pa.Array, b: pa.Array) -> pa.Array:
    return choose(values(condition), a, b, valid(condition))


def _fill_null(array: pa.Array, filling: pa.Array) -> pa.Array:
    return choose(present(array), array, filling, np.ones(len(array), np.bool_))


def _converted(name: str, array: pa.Array) -> pa.Array:
    """A category's values, or what text spells, in the kind that `name` asks for."""
    if pa.types.is_dictionary(array.type):
        return _converted(name, array.dictionary).take(array.indices)
    kind, target = _CONVERSIONS[name]
    if kind_of(array.type) == kind:
        return array
    if pa.types.is_floating(array.type):  # NaN is missing
        array = wrap(values(array), present(array))
    try:
        return array.cast(target)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"A column is used as {kind} values, but holds others: {error}. Store it "
            "in one type throughout."
        ) from None


def _extreme(symbol: str, a: pa.Array, b: pa.Array) -> pa.Array:
    if "number" in (kind_of(a.type), kind_of(b.type)):
        pick = np.minimum if symbol == "<" else np.maximum
        return wrap(pick(numbers(a), numbers(b)))
    a, b = (x if pa.types.is_integer(x.type) else x.cast(pa.int64()) for x in (a, b))
    return _if_else(compare(symbol, a, b), a, b)


_CONVERSIONS = {
    "as_number": ("number", pa.float64()),
    "as_integer": ("integer", pa.int64()),
    "as_boolean": ("boolean", pa.bool_()),
    "as_time": ("time", pa.timestamp("us")),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": lambda a, b: a - b * np.floor(a / b),  # As SQL can say it in every dialect.
    "**": _power,
    "neg": np.negative,
    **{name: getattr(np, name) for name in tree.MATHS},
}
_FUNCTIONS: dict[str, Callable[..., pa.Array]] = {
    "and": functools.partial(_junction, False),
    "or": functools.partial(_junction, True),
    "not": _not,
    "is_null": lambda array: wrap(~present(array)),
    "if_else": _if_else,
    "fill_null": _fill_null,
    "minimum": functools.partial(_extreme, "<"),
    "maximum": functools.partial(_extreme, ">"),
    "clip": lambda x, low, high: _extreme("<", _extreme(">", x, low), high),
    **{name: functools.partial(times.calendar_field, name) for name in tree.CALENDAR},
    **{name: functools.partial(_converted, name) for name in tree.CONVERSIONS},
    "days": times.days,
    "nfc": text.composed,
}
