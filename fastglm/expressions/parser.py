"""Python's syntax tree to ours, keeping only what the language has."""

import ast
import itertools
import math
from typing import Any

from fastglm.errors import FormulaError, suggestion
from fastglm.expressions.syntax import column_name, read, shown
from fastglm.expressions.tree import FUNCTIONS, Call, Column, Expr, Literal

# Whole terms of a formula, which the design reads: they are no part of an expression.
TRANSFORMS = ("C", "i", "cut", "qcut", "bs", "cr", "s", "te", "poly", "scale", "center")

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "in",
    ast.NotIn: "not in",
    ast.And: "and",
    ast.Or: "or",
    ast.BitAnd: "and",
    ast.BitOr: "or",
}
_CONSTANTS = {"np.inf": math.inf, "np.nan": None, "np.pi": math.pi, "np.e": math.e}

# What to write, for the functions that other libraries have taught.
_HABITS = {
    name: spelling
    for spelling, names in {
        "C(x)": "factor as.factor as.character ordered Categorical categorical astype",
        "C(g, ref='b')": "relevel Treatment",
        "cr(x, df=5)": "ns cs rcs",
        "s(x), or bs(x, df=5)": "spline",
        "s(x, cyclic=[0, 24])": "cc",
        "te(x, z)": "ti t2",
        "if_else(condition, a, b)": "ifelse where iif case_when fifelse",
        "is_null(x)": "is.na isna isnan isnull is_nan notna notnull",
        "fill_null(x, value)": "fillna coalesce nan_to_num ifnull replace_na",
        "minimum(a, b)": "min pmin least fmin",
        "maximum(a, b)": "max pmax greatest fmax",
        "scale(x)": "standardize std sd zscore",
        "center(x)": "mean demean centre",
        "log(x)": "ln",
        "exp(x) - 1": "expm1",
        "x ** 2": "pow square",
        "-floor(-x)": "ceil ceiling",
        "floor(x + 0.5)": "round",
        "x in ['a', 'b']": "isin is_in",
        "low <= x <= high": "between",
        "a list, such as [1, 2]": "c list array",
        "a:b": "interaction",
        "weekday(x)": "wday dayofweek",
        "the column alone": "as.numeric as.integer float int",
        "the date as text, such as '2024-01-31'": "date Date as.Date Timestamp",
    }.items()
    for name in names.split()
}


def parse(text: str) -> Expr:
    """Read an expression, without running any of it.

    Examples
    --------
    >>> parse("np.log(`net gain`)")
    Call(name='log', args=(Column(name='net gain'),))
    """
    if not isinstance(text, str):
        raise FormulaError(
            f"An expression is text, such as 'x' or 'x > 0', not {type(text).__name__}."
        )
    if not text.strip():
        raise FormulaError("An expression is empty: name a column, such as 'x'.")
    return convert(read(text))


def convert(node: ast.expr) -> Expr:
    """The expression for a tree that `read` gave."""
    match node:
        case ast.Name(id=name) if (known := _plain(name)) in _CONSTANTS:
            return Literal(_CONSTANTS[known])
        case ast.Name(id=name):
            return Column(column_name(name))
        case ast.Constant(value=int() as value) if not -(2**63) <= value < 2**64:
            return Literal(float(str(value)))
        case ast.Constant(value=None | int() | float() | str() as value):
            return Literal(value)
        case ast.UnaryOp(op=ast.Not() | ast.Invert()):
            return Call("not", (convert(node.operand),))
        case ast.UnaryOp(op=ast.UAdd()):
            return convert(node.operand)
        case ast.UnaryOp(op=ast.USub()):
            return _negated(convert(node.operand))
        case ast.BinOp(op=ast.FloorDiv()):
            ratio = Call("/", (convert(node.left), convert(node.right)))
            return Call("floor", (ratio,))
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            return Call(_OPERATORS[type(op)], (convert(node.left), convert(node.right)))
        case ast.BoolOp(op=op):
            return Call(_OPERATORS[type(op)], tuple(map(convert, node.values)))
        case ast.Compare():
            return _comparison(node)
        case ast.Call():
            return _call(node)
    raise FormulaError(
        f"{_shown(node)} is not in the expression language, which has columns, "
        "numbers, text, arithmetic, comparisons and functions such as log(x)."
    )


def constant(node: ast.expr) -> Any:
    """The value of a number, a text or a boolean, or a tuple for a list of them."""
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return tuple(map(_single, node.elts))
    return _single(node)


def _single(node: ast.expr) -> Any:
    expr = _bound(node)
    if isinstance(expr, Literal):
        return expr.value
    raise FormulaError(
        f"{_shown(node)} must be a plain value here: a number, True, False, or text "
        "in quotes."
    )


def _shown(node: ast.expr) -> str:
    return shown(ast.unparse(node))


def _plain(name: str) -> str:
    return "np." + name[6:] if name.startswith("numpy.") else name


def _negated(expr: Expr) -> Expr:
    if isinstance(expr, Literal) and type(expr.value) in (int, float):
        return Literal(-expr.value if expr.value <= 2**63 else -float(expr.value))
    return Call("neg", (expr,))


def _bound(node: ast.expr) -> Expr:
    """An expression in a place for a limit, where a bare ``inf`` is not a column."""
    match node:
        case ast.Name(id="inf"):
            return Literal(math.inf)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Name(id="inf")):
            return Literal(-math.inf if isinstance(node.op, ast.USub) else math.inf)
    return convert(node)


def _comparison(node: ast.Compare) -> Expr:
    sides = [node.left, *node.comparators]
    for middle in sides[1:-1]:  # It is used twice, so nested chains would double.
        if any(isinstance(n, ast.Compare) and n.ops[1:] for n in ast.walk(middle)):
            raise FormulaError(
                f"{_shown(node)} nests chains of comparisons: join them with 'and'."
            )
    pairs = zip(node.ops, itertools.pairwise(sides), strict=True)
    tests = tuple(_test(_OPERATORS[type(op)], *pair) for op, pair in pairs)
    return tests[0] if len(tests) == 1 else Call("and", tests)


def _test(name: str, left: ast.expr, right: ast.expr) -> Expr:
    args: tuple[Expr, Expr]
    if name in ("in", "not in"):
        if not isinstance(right, ast.List | ast.Tuple | ast.Set | ast.Constant):
            raise FormulaError(
                f"'in' takes a list, such as x in [1, 2], not {_shown(right)}."
            )
        values = constant(right)
        values = values if isinstance(values, tuple) else (values,)
        args = (convert(left), Literal(values))
    else:
        args = (_bound(left), _bound(right))
        if all(isinstance(arg, Literal) for arg in args):  # inf > 2 is about a column.
            args = (convert(left), convert(right))
        values = tuple(arg.value for arg in args if isinstance(arg, Literal))
    if None in values:
        raise FormulaError(
            "A comparison with a missing value is never true: write is_null(x)."
        )
    return Call(name, args)


def _call(node: ast.Call) -> Expr:
    if not isinstance(node.func, ast.Name):
        raise FormulaError(
            f"{_shown(node)} is not in the expression language: it calls only "
            "functions, by name, such as log(x)."
        )
    name = _plain(node.func.id).removeprefix("np.")
    if name == "Q":
        return _quoted_column(node)
    if name not in FUNCTIONS:
        raise FormulaError(_no_function(name, node))
    parameters = FUNCTIONS[name]
    if node.keywords or len(node.args) != len(parameters):
        raise FormulaError(
            f"{_shown(node)} has the wrong arguments: write "
            f"{name}({', '.join(parameters)}), without their names."
        )
    first = convert(node.args[0])
    if name == "I":
        return first
    if name == "rank":
        return Call(name, (first, _order(node.args[1])))
    if name == "power":
        return Call("**", (first, convert(node.args[1])))
    if name != "clip":
        return Call(name, (first, *map(convert, node.args[1:])))
    low, high = map(_bound, node.args[1:])
    low = Literal(-math.inf) if low == Literal(None) else low
    high = Literal(math.inf) if high == Literal(None) else high
    return Call(name, (first, low, high))


def _quoted_column(node: ast.Call) -> Column:
    match node:
        case ast.Call(args=[ast.Constant(value=str() as name)], keywords=[]) if name:
            return Column(name)
    raise FormulaError(
        f"{_shown(node)} must hold a column's name in quotes, as in Q('unit price')."
    )


def _order(node: ast.expr) -> Literal:
    order = constant(node)
    if not isinstance(order, tuple) or not all(isinstance(v, str) for v in order):
        raise FormulaError(
            f"rank() takes a list of texts, such as ['low', 'high'], not {_shown(node)}."
        )
    return Literal(order)


def _no_function(name: str, node: ast.Call) -> str:
    if name in (*TRANSFORMS, "offset", "cbind"):
        return (
            f"{_shown(node)} cannot be inside an expression or a transform: {name}() "
            "stands alone in a formula, with any arithmetic inside its brackets."
        )
    start = f"{_shown(node)} is not in the expression language"
    method = name.rpartition(".")[2]
    if habit := _HABITS.get(name) or _HABITS.get(method):
        return f"{start}: write {habit}."
    nearest = suggestion(method, [*FUNCTIONS, *TRANSFORMS, "offset", "cbind"])
    return f"{start}, which has no function {shown(name)}." + (
        nearest or f" It has {', '.join(sorted(FUNCTIONS))}."
    )
