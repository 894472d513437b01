"""One variable of a formula: an expression, or a transform with checked options."""

import ast
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastglm.errors import FormulaError, suggestion
from fastglm.expressions import Call, Expr, Literal, columns
from fastglm.expressions.parser import constant, convert
from fastglm.expressions.syntax import column_name, shown
from fastglm.expressions.text import nfc

MISSING, OTHER = "(missing)", "(other)"
# Between the parts of a label of `a^b`: a control character that labels do not hold.
JOINT = "\x1f"
_TREATMENT = ("Treatment", "contr.treatment")
SMOOTHS = ("s", "te")
MAX_POLY_DEGREE = 25
MAX_SPLINE_DEGREE = 5
MAX_SIZE = 1_000  # Of a spline's df or knots, and of the bands of cut and qcut.


@dataclass(frozen=True)
class Variable:
    """What a term multiplies: ``x``, ``log(x)``, ``C(g, ref='b')``, ``bs(x, df=5)``."""

    name: str  # As it appears in column names.
    expr: Expr  # Evaluated on each row; for a transform, its first argument.
    transform: str | None = None
    ref: object = None
    levels: tuple[Any, ...] | None = None
    missing_level: bool = False
    min_count: int | None = None
    times: Expr | None = None  # The x of i(f, x).
    breaks: tuple[float, ...] | None = None  # cut's breaks, or the knots of bs or cr.
    right: bool = True
    size: int | None = None  # qcut's n, poly's degree, or the df of bs or cr.
    float32: bool = False  # Whether its levels or breaks have float32's precision.
    more_refs: tuple[Any, ...] = ()  # The references of i() after the first.
    second_refs: tuple[Any, ...] | None = None  # Those of `times`, if it is a factor.
    second: bool = False  # Whether this is the g of i(f, g), split off as a factor.
    cyclic: tuple[float, float] | None = (
        None  # The ends at which a smooth meets itself.
    )
    # While a formula is read, the other variables of a smooth's term: by=, or margins.
    partners: tuple["Variable", ...] = ()
    degree: int = 3  # Of the pieces of bs.
    labels: tuple[str, ...] | None = None  # The names of the bands of cut or qcut.
    # Each merged level's name, and the names of the levels that it takes in.
    groups: tuple[tuple[str, tuple[str, ...]], ...] | None = None
    monotone: str | None = None  # "increasing" or "decreasing".


@dataclass(frozen=True)
class _Options:
    """The options that one call gives, each read with its own check."""

    call: str
    nodes: dict[str, ast.expr]

    def error(self, reason: str) -> FormulaError:
        return FormulaError(f"In {shown(self.call)}, {reason}.")

    def value(self, name: str, default: object = None) -> Any:
        if name not in self.nodes:
            return default
        try:
            return constant(self.nodes[name])
        except FormulaError as error:
            raise self.error(f"{name}={str(error).rstrip('.')}") from None

    def whole(self, name: str, low: int, high: int, default: int | None = None) -> int:
        value = self.value(name, default)
        if type(value) not in (int, float) or not low <= value <= high or value % 1:
            span = f"{low} to {high:,}" if high < 2**63 else f"{low} up"
            raise self.error(f"{name}= needs a whole number from {span}")
        return int(value)

    def numbers(self, name: str, most: int) -> tuple[float, ...]:
        values = self.value(name)
        values = values if isinstance(values, tuple) else (values,)
        if len(values) > most:
            raise self.error(
                f"{name}= lists {len(values):,} numbers, and the limit is {most:,}"
            )
        if any(type(value) not in (int, float) for value in values):
            raise self.error(f"{name}= needs a list of numbers, such as [18, 30, 65]")
        return tuple(map(float, values))

    def refs(self, name: str) -> tuple[Any, ...]:
        if name not in self.nodes:
            return ()
        refs = self.value(name)
        refs = refs if isinstance(refs, tuple) else (refs,)
        if not refs or (None in refs and len(refs) > 1):
            raise self.error(f"{name}= needs a level or a list of them, as in [-1, 0]")
        return tuple(ref for ref in dict.fromkeys(refs) if ref is not None)

    def ref(self) -> object:
        ref = self.value("ref")
        if isinstance(ref, tuple):
            raise self.error("ref= needs one level, such as ref='b' or ref=0")
        return ref

    def knots(self) -> tuple[float, ...]:
        if "df" in self.nodes:
            raise self.error("give df= or knots=, not both")
        knots = sorted(self.numbers("knots", MAX_SIZE))
        if len(set(knots)) < len(knots) or not all(map(math.isfinite, knots)):
            raise self.error("the knots must be finite and all different")
        return tuple(knots)

    def labels(self, bands: int) -> tuple[str, ...] | None:
        if "labels" not in self.nodes:
            return None
        labels = self.value("labels")
        if not isinstance(labels, tuple) or len(labels) != bands or None in labels:
            raise self.error(f"labels= needs a name for each of the {bands} bands")
        names = tuple(map(_spelled, labels))
        if len(set(names)) < len(names):
            raise self.error("labels= gives two bands the same name")
        return names

    def groups(self) -> tuple[tuple[str, tuple[str, ...]], ...] | None:
        if "groups" not in self.nodes:
            return None
        node, groups = self.nodes["groups"], []
        usage = self.error(
            "groups= needs new levels with the values that each takes in, such as "
            "{'south': ['a', 'b']}"
        )
        if not isinstance(node, ast.Dict) or not node.keys:
            raise usage
        for key, listed in zip(node.keys, node.values):
            name, members = key and constant(key), constant(listed)
            members = members if isinstance(members, tuple) else (members,)
            if isinstance(name, tuple) or not members or None in (name, *members):
                raise usage
            groups.append((_spelled(name), tuple(map(_spelled, members))))
        for names in ([g[0] for g in groups], [m for g in groups for m in g[1]]):
            ((most_common, count),) = Counter(names).most_common(1)
            if count > 1:
                raise self.error(f"groups= lists {most_common!r} twice")
        return tuple(groups)

    def monotone(self) -> str | None:
        direction = self.value("monotone")
        if direction not in (None, "increasing", "decreasing"):
            raise self.error("monotone= is 'increasing' or 'decreasing'")
        return direction


def level_name(label: object) -> str:
    """A label as the names of coefficients spell it."""
    # So that a null, or another file's type, renames nothing.
    if isinstance(label, float) and label.is_integer() and abs(label) < 1e15:
        return str(int(label))
    return MISSING if label is None else str(label).replace(JOINT, "^")


def _spelled(label: object) -> str:
    return nfc(level_name(label))


def _factor(options: _Options) -> dict[str, Any]:
    ref, levels = options.ref(), options.value("levels")
    if options.value("missing", "level") != "level":
        raise options.error("missing= can only be 'level'; leave it out to drop rows")
    found: dict[str, Any] = {"ref": ref, "missing_level": "missing" in options.nodes}
    found |= {"groups": options.groups(), "monotone": options.monotone()}
    if "min_count" in options.nodes:
        found["min_count"] = options.whole("min_count", 1, 2**63)
    if levels is None:
        return found
    if not isinstance(levels, tuple) or not levels or None in levels:
        raise options.error("levels= needs a list of values, such as ['low', 'high']")
    if len(set(levels)) < len(levels):
        raise options.error("levels= names a level twice")
    added = {MISSING} if found["missing_level"] else set()
    added |= {OTHER} if "min_count" in found else set()
    added |= {name for name, _ in found["groups"] or ()}
    if len({isinstance(level, str) for level in set(levels) - added}) > 1:
        raise options.error("levels= mixes text with numbers")
    if ref is not None and ref not in levels and ref not in added:
        raise options.error(f"ref={ref!r} is not among the levels")
    return found | {"levels": levels}


def _indicators(options: _Options) -> dict[str, Any]:
    first, *more = options.refs("ref") or (None,)
    found: dict[str, Any] = {"ref": first, "more_refs": tuple(more)}
    node, is_factor = options.nodes.get("x"), "ref2" in options.nodes
    if node is None:
        if is_factor:
            raise options.error("ref2= belongs to a second factor: i(f, g, ref2='a')")
        return found
    if isinstance(node, ast.Constant | ast.List):
        raise options.error("the second argument is a column; name a level with ref=")
    if isinstance(node, ast.Call) and function_name(node) == "C":
        if len(node.args) != 1 or node.keywords:
            raise options.error("the second factor takes no options but ref2=")
        node, is_factor = node.args[0], True
    second_refs = options.refs("ref2") if is_factor else None
    return found | {"times": convert(node), "second_refs": second_refs}


def _cut(options: _Options) -> dict[str, Any]:
    breaks, right = (
        options.numbers("breaks", MAX_SIZE + 1),
        options.value("right", True),
    )
    if len(breaks) < 2:
        raise options.error(
            "breaks= needs two numbers or more, such as [0, 18, inf]; for bands of "
            "equal counts, write qcut(x, n)"
        )
    if any(low >= high for low, high in itertools.pairwise(breaks)):
        raise options.error("the breaks must increase")
    if not isinstance(right, bool):
        raise options.error("right= needs True or False")
    return {"breaks": breaks, "right": right} | _bands(options, len(breaks) - 1)


def _qcut(options: _Options) -> dict[str, Any]:
    size = options.whole("n", 2, MAX_SIZE)
    return {"size": size} | _bands(options, size)


def _bands(options: _Options, count: int) -> dict[str, Any]:
    labels, monotone = options.labels(count), options.monotone()
    return {"ref": options.ref(), "labels": labels, "monotone": monotone}


def _b_spline(options: _Options) -> dict[str, Any]:
    degree = options.whole("degree", 1, MAX_SPLINE_DEGREE, default=3)
    found = {"degree": degree, "monotone": options.monotone()}
    if "knots" in options.nodes and (knots := options.knots()):
        return found | {"breaks": knots}
    return found | {"size": options.whole("df", degree, MAX_SIZE, default=degree)}


def _natural_spline(options: _Options) -> dict[str, Any]:
    found = {"monotone": options.monotone()}
    if "knots" not in options.nodes:
        return found | {"size": options.whole("df", 2, MAX_SIZE)}
    if len(knots := options.knots()) < 2:
        raise options.error("knots= lists every knot, the two outer ones included")
    return found | {"breaks": knots}


def _polynomial(options: _Options) -> dict[str, Any]:
    return {"size": options.whole("degree", 1, MAX_POLY_DEGREE, default=1)}


def _smooth(options: _Options) -> dict[str, Any]:
    found: dict[str, Any] = {"monotone": options.monotone()}
    if "by" in options.nodes:
        by = variable(options.nodes["by"])
        if by.transform not in (None, "C", "cut", "qcut") or not columns(by.expr):
            raise options.error(
                "by= is a factor or a number, without quotes: by=region"
            )
        found["partners"] = (by,)
    ends: tuple[float, ...] = ()
    if "cyclic" in options.nodes:
        ends = () if options.value("cyclic") is True else options.numbers("cyclic", 9)
        if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
            raise options.error("cyclic= gives the two ends that meet, such as [0, 24]")
        if found["monotone"]:
            raise options.error("a curve whose ends meet cannot be monotone")
        found["cyclic"] = ends
    least = 4 if ends else 3
    if "knots" not in options.nodes:
        return found | {"size": options.whole("k", least, MAX_SIZE, default=10)}
    if "k" in options.nodes:
        raise options.error("give k= or knots=, not both")
    knots = sorted({*options.numbers("knots", MAX_SIZE), *ends})
    if len(knots) < least or not all(map(math.isfinite, knots)):
        raise options.error(f"knots= lists at least {least} different, finite numbers")
    if ends and (knots[0], knots[-1]) != ends:
        raise options.error("the knots must lie between the ends of the cycle")
    return found | {"breaks": tuple(knots)}


def _tensor_product(options: _Options) -> dict[str, Any]:
    """The first margin, which has the term's name, with the others as its partners."""
    margins = [options.nodes[name] for name in ("z", "w") if name in options.nodes]
    if not margins or any(isinstance(node, ast.Constant) for node in margins):
        raise options.error("te() takes two or three numbers; for one, write s(x)")
    sizes = options.value("k", 5)
    sizes = sizes if isinstance(sizes, tuple) else (sizes,) * (len(margins) + 1)
    if len(sizes) != len(margins) + 1 or not all(
        type(k) is int and 3 <= k <= MAX_SIZE for k in sizes
    ):
        raise options.error(
            f"k= needs a whole number from 3 to {MAX_SIZE:,}, or one for each margin"
        )
    partners = (
        Variable(f"{ast.unparse(node)} in {options.call}", convert(node), "te", size=k)
        for node, k in zip(margins, sizes[1:])
    )
    return {"size": sizes[0], "partners": tuple(partners)}


def _within_cycle(x: Expr, low: float, high: float) -> Expr:
    """`x` less its whole periods, which leaves a value from `low` to `high` as it is."""
    period = Literal(high - low)
    cycles = Call("floor", (Call("/", (Call("-", (x, Literal(low))), period)),))
    return Call("-", (x, Call("*", (period, cycles))))


@dataclass(frozen=True)
class _Signature:
    usage: str
    positional: tuple[str, ...] = ()  # After the first argument; these take names too.
    named: tuple[str, ...] = ()
    read: Callable[[_Options], dict[str, Any]] = lambda options: {}


_SIGNATURES = {
    "C": _Signature(
        "C(g, ref='b', levels=[...], missing='level', min_count=50, groups={...})",
        (),
        ("ref", "levels", "missing", "min_count", "groups", "monotone"),
        _factor,
    ),
    "i": _Signature(
        "i(f, x, ref=0) or i(f, C(g), ref=[0, 1], ref2='a')",
        ("x",),
        ("ref", "ref2"),
        _indicators,
    ),
    "cut": _Signature(
        "cut(x, breaks, right=True, labels=[...])",
        ("breaks", "right"),
        ("ref", "labels", "monotone"),
        _cut,
    ),
    "qcut": _Signature("qcut(x, n)", ("n",), ("ref", "labels", "monotone"), _qcut),
    "bs": _Signature(
        "bs(x, df=5) or bs(x, knots=[...])",
        ("df", "knots"),
        ("degree", "monotone"),
        _b_spline,
    ),
    "cr": _Signature(
        "cr(x, df=5) or cr(x, knots=[...])",
        ("df",),
        ("knots", "monotone"),
        _natural_spline,
    ),
    "s": _Signature(
        "s(x, k=10, by=f, cyclic=[0, 24]), or te(x, z) for a surface",
        (),
        ("k", "knots", "by", "cyclic", "monotone"),
        _smooth,
    ),
    "te": _Signature("te(x, z, k=5)", ("z", "w"), ("k",), _tensor_product),
    "poly": _Signature(
        "poly(x, degree), or x + I(x ** 2) for raw powers", ("degree",), (), _polynomial
    ),
    "scale": _Signature("scale(x) or center(x)"),
    "center": _Signature("center(x)"),
}


def function_name(node: ast.expr) -> str | None:
    """The function that the node calls, if it is a call by name."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id
    return None


def variable(node: ast.expr) -> Variable:
    """The variable that a syntax tree spells."""
    name = column_name(node.id) if isinstance(node, ast.Name) else ast.unparse(node)
    transform = function_name(node)
    if not isinstance(node, ast.Call) or transform not in _SIGNATURES:
        return Variable(name, convert(node))
    signature = _SIGNATURES[transform]
    options = _bind(name, node, signature)
    expr, fields = convert(node.args[0]), signature.read(options)
    if "cyclic" in fields:
        expr = _within_cycle(expr, *fields["cyclic"])
    return Variable(name, expr, transform, **fields)


def _bind(name: str, call: ast.Call, signature: _Signature) -> _Options:
    if function_name(call) == "C":
        call = _without_contrast(name, call)
    options = _Options(name, dict(zip(signature.positional, call.args[1:])))
    if not 1 <= len(call.args) <= len(signature.positional) + 1:
        raise options.error(f"the arguments are wrong: write {signature.usage}")
    known = signature.positional + signature.named
    for keyword in call.keywords:
        if keyword.arg not in known:
            nearest = suggestion(keyword.arg or "", known)
            raise FormulaError(
                f"In {shown(name)}, there is no option {keyword.arg or '**'}=: write "
                f"{signature.usage}.{nearest}"
            )
        if keyword.arg in options.nodes:
            raise options.error(f"{keyword.arg}= is given twice")
        options.nodes[keyword.arg] = keyword.value
    return options


def _without_contrast(name: str, call: ast.Call) -> ast.Call:
    """`C(g, Treatment('b'))`, as patsy and formulaic spell it, as `C(g, ref='b')`."""
    named = [k for k in call.keywords if k.arg in ("contrast", "contrasts")]
    contrasts = [*call.args[1:], *(keyword.value for keyword in named)]
    if len(contrasts) != 1 or isinstance(contrasts[0], ast.Constant | ast.List):
        return call
    keywords = [keyword for keyword in call.keywords if keyword not in named]
    match contrasts[0]:
        case ast.Name(id=coding) if coding in _TREATMENT:
            pass
        case ast.Call(ast.Name(id=coding), [], []) if coding in _TREATMENT:
            pass
        case ast.Call(ast.Name(id=coding), [ref], []) | ast.Call(
            ast.Name(id=coding), [], [ast.keyword("reference" | "base", ref)]
        ) if coding in _TREATMENT:
            keywords.append(ast.keyword("ref", ref))
        case _:
            raise _Options(name, {}).error(
                "the only coding is against a reference level: write C(g, ref='b')"
            )
    return ast.Call(call.func, call.args[:1], keywords)
