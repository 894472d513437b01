"""The tree of an expression, and its spelling as text."""

import keyword
import math
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Column:
    """The values of a column."""

    name: str


@dataclass(frozen=True, eq=False)
class Literal:
    """A number, text, boolean or None (missing); after ``in``, a tuple of them."""

    value: Any

    def __eq__(self, other: object) -> bool:
        # Python holds 1, 1.0 and True equal, but they give results of different kinds.
        return (
            isinstance(other, Literal)
            and type(self.value) is type(other.value)
            and self.value == other.value
        )

    def __hash__(self) -> int:
        return hash(self.value)


@dataclass(frozen=True)
class Call:
    """A function, or an operator named by its symbol (``neg`` for the unary minus)."""

    name: str
    args: tuple["Expr", ...]


Expr: TypeAlias = Column | Literal | Call

ARITHMETIC = ("+", "-", "*", "/", "%", "**", "neg")
MATHS = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "floor")
EXTREMES = ("minimum", "maximum", "clip")
CALENDAR = ("year", "month", "weekday", "hour")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
# The comparison that holds with its two sides swapped.
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
MEMBERSHIP = ("in", "not in")
LOGIC = ("and", "or", "not")
# The values of a category, which otherwise counts as text. `resolve` writes these.
CONVERSIONS = ("as_number", "as_integer", "as_boolean", "as_time")

# Each function that users can call, with the names of its arguments.
FUNCTIONS = {
    **dict.fromkeys((*MATHS, *CALENDAR, *CONVERSIONS), ("x",)),
    **dict.fromkeys(("days", "nfc", "is_null", "I"), ("x",)),
    "power": ("x", "exponent"),
    "rank": ("x", "order"),
    "minimum": ("a", "b"),
    "maximum": ("a", "b"),
    "clip": ("x", "low", "high"),
    "if_else": ("condition", "a", "b"),
    "fill_null": ("x", "value"),
}

_BINDING = {
    "or": 1,
    "and": 2,
    "not": 3,
    **dict.fromkeys(COMPARISONS + MEMBERSHIP, 4),
    **dict.fromkeys(("+", "-"), 5),
    **dict.fromkeys(("*", "/", "%"), 6),
    "neg": 7,
    "**": 8,
}


def columns(expr: Expr) -> tuple[str, ...]:
    """The columns that an expression reads, each once, from left to right."""
    if isinstance(expr, Column):
        return (expr.name,)
    if isinstance(expr, Literal):
        return ()
    return tuple(dict.fromkeys(name for arg in expr.args for name in columns(arg)))


def unparse(expr: Expr) -> str:
    """Text that parses back to the same tree."""
    return _spell(expr, 0)


def _spell(expr: Expr, binding: int) -> str:
    """The text, in brackets if its operator binds less tightly than ``binding``."""
    if isinstance(expr, Column):
        return _spell_name(expr.name)
    if isinstance(expr, Literal):
        text = _spell_value(expr.value)
        return f"({text})" if text[0] == "-" and binding > _BINDING["neg"] else text
    if expr.name not in _BINDING:
        return f"{expr.name}({', '.join([_spell(arg, 0) for arg in expr.args])})"
    own = _BINDING[expr.name]
    first, *rest = expr.args
    if not rest:
        text = ("-" if expr.name == "neg" else "not ") + _spell(first, own)
    elif expr.name == "**":
        text = f"{_spell(first, own + 1)} ** {_spell(rest[0], own - 1)}"
    else:
        left = _spell(first, own if expr.name in ARITHMETIC else own + 1)
        text = f" {expr.name} ".join([left, *[_spell(arg, own + 1) for arg in rest]])
    return f"({text})" if own < binding else text


def _spell_name(name: str) -> str:
    if name.isidentifier() and not keyword.iskeyword(name) and name != "inf":
        return name
    return "`" + name.replace("`", "``") + "`"


def _spell_value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_spell_value, value))}]"
    if isinstance(value, float) and math.isinf(value):
        return "np.inf" if value > 0 else "-np.inf"
    return repr(value)
