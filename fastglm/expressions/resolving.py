"""An expression rewritten so that it says what its columns' types make it mean.

`risk >= 'high'` on an ordered category becomes `rank(risk, ['low', 'high']) >= 1`. The
result needs no types but the kinds, so a filter, pruning, a saved model and its SQL
all read it alike, and a model keeps the meaning that it had in the fit.
"""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fastglm.errors import FormulaError, suggestion
from fastglm.expressions import tree
from fastglm.expressions.kinds import Kind
from fastglm.expressions.syntax import shown
from fastglm.expressions.text import nfc
from fastglm.expressions.tree import Call, Column, Expr, Literal, unparse

_ORDERINGS = ("<", "<=", ">", ">=")
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?")
_CHOICES = ("if_else", "fill_null")
# Functions whose result is one of their arguments, or its negative.
_KEEP_PRECISION = ("abs", "neg", "as_number", *_CHOICES, *tree.EXTREMES)


@dataclass(frozen=True)
class ColumnType:
    """What a column means, whichever library or file format holds it.

    Attributes
    ----------
    kind
        The kind of its arrays. Every category is "text".
    values
        For a category of anything but text, the kind of its values.
    float32
        Whether its numbers have only float32's precision.
    order
        For an ordered category, its values from first to last.
    key_widths
        For a partition key of digits that is kept as text, such as `01`, their counts.
    """

    kind: Kind | None
    values: Kind | None = None
    float32: bool = False
    order: tuple[Any, ...] | None = None
    key_widths: frozenset[int] = frozenset()

    @property
    def padded(self) -> bool:
        """Whether it is text that compares with a number as a number."""
        return bool(self.key_widths)


Types = Mapping[str, ColumnType]


def resolve(expr: Expr, types: Types) -> Expr:
    """The expression as its columns' types define it. A bare column stays as it is.

    Examples
    --------
    >>> from fastglm.expressions import parse
    >>> types = {"risk": ColumnType("text", order=("low", "high"))}
    >>> unparse(resolve(parse("risk >= 'high'"), types))
    "rank(risk, ['low', 'high']) >= 1"
    """
    if not isinstance(expr, Call) or expr.name in (*tree.CONVERSIONS, "rank", "nfc"):
        return expr
    if expr.name in tree.COMPARISONS + tree.MEMBERSHIP:
        return _comparison(expr, types)
    args = list(expr.args)
    # In fill_null(k, 'none'), a category of numbers serves as labels.
    as_labels = expr.name in _CHOICES and any(_is_text(arg, types) for arg in args)
    for at, arg in enumerate(args):
        is_condition = expr.name == "if_else" and at == 0
        keeps_text = expr.name == "is_null" or (as_labels and not is_condition)
        args[at] = resolve(arg, types) if keeps_text else as_operand(arg, types)
    return Call(expr.name, tuple(args))


def as_operand(expr: Expr, types: Types) -> Expr:
    """As `resolve`, but a bare category or padded key gives its values."""
    own = _type(expr, types)
    kind = "integer" if own.padded else own.values
    return Call(f"as_{kind}", (expr,)) if kind else resolve(expr, types)


def is_float32(expr: Expr, types: Types) -> bool:
    """Whether each value comes unchanged from a float32 column, or is a constant."""
    if not isinstance(expr, Call):
        return _type(expr, types).float32
    args = expr.args[1:] if expr.name == "if_else" else expr.args
    varying = [arg for arg in args if not isinstance(arg, Literal)]
    return (
        expr.name in _KEEP_PRECISION
        and bool(varying)
        and all(is_float32(arg, types) for arg in varying)
    )


def float32_span(constant: float) -> tuple[float, float]:
    """A constant and the float32 nearest to it, the smaller first.

    That float32 is the only one in the span, which also holds the constant itself, as
    it may arrive in float64 at prediction.
    """
    if not abs(constant) <= float(np.finfo(np.float32).max):
        return constant, constant
    nearest = float(np.float32(constant))
    return min(constant, nearest), max(constant, nearest)


def _type(expr: Expr, types: Types) -> ColumnType:
    unknown = ColumnType(None)
    return types.get(expr.name, unknown) if isinstance(expr, Column) else unknown


def _constants(expr: Expr) -> tuple[Any, ...]:
    if not isinstance(expr, Literal):
        return ()
    return expr.value if isinstance(expr.value, tuple) else (expr.value,)


def _is_text(expr: Expr, types: Types) -> bool:
    """Whether an expression gives words, rather than a category of other values."""
    if isinstance(expr, Call):
        args = expr.args[1:] if expr.name == "if_else" else expr.args
        is_choice = expr.name in (*_CHOICES, "nfc")
        return (
            is_choice
            and any(_is_text(arg, types) for arg in args)
            and not any(_type(arg, types).kind == "time" for arg in args)
        )
    if isinstance(expr, Literal):
        return any(isinstance(value, str) for value in _constants(expr))
    own = _type(expr, types)
    return own.kind == "text" and own.values is None


def _comparison(call: Call, types: Types) -> Expr:
    name, (left, right) = call.name, call.args
    if isinstance(left, Literal) and name in tree.MIRRORED:
        if isinstance(right, Literal):
            return call
        mirrored = Call(tree.MIRRORED[name], (right, left))
        found = _comparison(mirrored, types)
        return call if found == mirrored else found
    own = _type(left, types)
    # Digits of one width have the order of their numbers, which is all that Spark sees.
    widths = {len(str(constant)) for constant in _constants(right)}
    same_order = name in _ORDERINGS and own.padded and widths == own.key_widths
    if own.values in ("integer", "number") or same_order:
        right = _unquoted(right)
    if own.values == "time" and isinstance(right, Literal):
        return Call(name, (as_operand(left, types), right))
    if _compares_text(left, right, types):
        if name in _ORDERINGS and (order := _shared_order(call, types)):
            return Call(name, tuple(_rank(side, order, types) for side in call.args))
        return _in_one_form(Call(name, (resolve(left, types), resolve(right, types))))
    left, right = as_operand(left, types), as_operand(right, types)
    if is_float32(left, types) and isinstance(right, Literal):
        return _at_float32(name, left, right)
    return Call(name, (left, right))


def _compares_text(left: Expr, right: Expr, types: Types) -> bool:
    sides = [(_type(side, types), _is_text(side, types)) for side in (left, right)]
    if not all(is_text or own.values for own, is_text in sides):
        return False
    if any(own.padded for own, _ in sides):
        return all(is_text for _, is_text in sides)
    return any(is_text for _, is_text in sides)


def _unquoted(expr: Expr) -> Expr:
    """A constant's quoted numbers as numbers, if it holds nothing else."""
    texts = _constants(expr)
    if not texts or not all(isinstance(t, str) and _NUMBER.fullmatch(t) for t in texts):
        return expr
    numbers = [float(text) if "." in text else int(text) for text in texts]
    is_list = isinstance(cast(Literal, expr).value, tuple)
    return Literal(tuple(numbers) if is_list else numbers[0])


def _order(expr: Expr, types: Types) -> tuple[Any, ...] | None:
    """The order of an ordered category of text, also with its gaps filled."""
    if isinstance(expr, Call) and expr.name in _CHOICES:
        return next(filter(None, (_order(arg, types) for arg in expr.args[-2:])), None)
    own = _type(expr, types)
    return None if own.values else own.order


def _shared_order(call: Call, types: Types) -> tuple[Any, ...] | None:
    orders = {order for side in call.args if (order := _order(side, types))}
    if len(orders) > 1:
        raise FormulaError(
            f"{shown(unparse(call))} compares ordered categories whose orders differ. "
            "Give both columns the same categories."
        )
    return next(iter(orders), None)


def _rank(expr: Expr, order: tuple[Any, ...], types: Types) -> Expr:
    if not isinstance(expr, Literal):
        return Call("rank", (resolve(expr, types), Literal(order)))
    if nfc(expr.value) not in order:
        raise FormulaError(
            f"{shown(expr.value)} has no place among the ordered categories that it is "
            f"compared with ({' < '.join(order[:8])}).{suggestion(expr.value, order)}"
        )
    return Literal(order.index(nfc(expr.value)))


def _in_one_form(call: Call) -> Expr:
    """A comparison of text in NFC, unless its constants have only one form."""
    left, right = call.args
    if isinstance(right, Literal):
        texts = [text for text in _constants(right) if isinstance(text, str)]
        if all(
            unicodedata.normalize("NFD", text) == nfc(text) == text for text in texts
        ):
            return call
        listed = tuple(nfc(v) if isinstance(v, str) else v for v in _constants(right))
        right = Literal(listed if isinstance(right.value, tuple) else listed[0])
    return Call(call.name, (_composed(left), _composed(right)))


def _composed(expr: Expr) -> Expr:
    done = isinstance(expr, Literal) or (isinstance(expr, Call) and expr.name == "nfc")
    return expr if done else Call("nfc", (expr,))


def _at_float32(name: str, left: Expr, right: Literal) -> Expr:
    """The comparison with each constant rounded to float32, as DuckDB and NumPy do."""
    constants = _constants(right)
    if not all(type(value) in (int, float) for value in constants):
        return Call(name, (left, right))
    spans = [float32_span(value) for value in constants]
    if all(low == high for low, high in spans):
        return Call(name, (left, right))
    if name in _ORDERINGS:
        low, high = spans[0]
        return Call(name, (left, Literal(low if name in ("<", ">=") else high)))
    ends = Literal(tuple(dict.fromkeys(end for span in spans for end in span)))
    return Call("in" if name in ("==", "in") else "not in", (left, ends))
