"""Whether one model's terms lie within another's, as far as their designs can tell.

Each term is multiplied out into parts: a product of atoms, within the cells of some
factors. An atom is an expression that is no polynomial, or a spline's knot.
"""

import math
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from fastglm.design.formula import Variable
from fastglm.design.layout import ABSORBED, BINNED
from fastglm.design.levels import Factor
from fastglm.design.matrix import Design
from fastglm.expressions import Call, Column, Expr, Literal, columns

# An expression with more products than this, or a higher power, stays one atom.
_MOST_PRODUCTS, _MOST_POWER = 64, 25

Monomial = frozenset[tuple[Expr, int]]
_ONE: Monomial = frozenset()


class _Part(NamedTuple):
    monomial: Monomial
    factors: tuple[Factor, ...] = ()


def _atom(expr: Expr) -> set[Monomial]:
    return {frozenset({(expr, 1)})}


def _times(left: set[Monomial], right: set[Monomial]) -> set[Monomial]:
    products = (Counter(dict(a)) + Counter(dict(b)) for a in left for b in right)
    return {frozenset(product.items()) for product in products}


def _monomials(expr: Expr) -> set[Monomial]:
    """The products in an expression once it is multiplied out."""
    if not columns(expr):
        return {_ONE}
    if not isinstance(expr, Call):
        return _atom(expr)
    name, last, found = expr.name, expr.args[-1], _atom(expr)
    if name in ("+", "-", "neg", "I"):
        found = set().union(*map(_monomials, expr.args))
    elif name == "*" or (name == "/" and not columns(last)):
        found = reduce(_times, map(_monomials, expr.args))
    elif name == "**" and isinstance(last, Literal):
        base = _monomials(expr.args[0])
        if last.value in range(1, _MOST_POWER + 1 if len(base) <= 2 else 3):
            found = reduce(_times, [base] * int(last.value))
    return found if len(found) <= _MOST_PRODUCTS else _atom(expr)


def _spanned(design: Design, variable: Variable) -> set[Monomial]:
    """The products that a variable's numbers span."""
    if variable.name in design.layout.factor_rows:
        return {_ONE} if variable.times is None else _monomials(variable.times)
    own, transform = _monomials(variable.expr), variable.transform
    if transform is None:
        return own
    degree = {"bs": 3, "poly": variable.size}.get(transform) or 1
    base = own if len(own) <= 2 else _atom(variable.expr)
    found = reduce(_times, [base | {_ONE}] * degree)
    starts = design.curves[variable.name].starts
    for knot in starts[2:-1] if transform == "cr" else starts[1:]:
        found |= _atom(Call("knot", (variable.expr, Literal(f"{knot:.12g}"))))
    return found


def _parts(design: Design) -> dict[str, list[_Part]]:
    """The parts of the intercept, of each term and of each absorbed effect, by name."""
    found = {"the intercept": [_Part(_ONE)]} if design.constant else {}
    indices = design.layout.factor_rows
    for term in design.formula.terms:
        names = (variable.name for variable in term.variables)
        factors = tuple(design.factors[indices[n]] for n in names if n in indices)
        products = reduce(_times, (_spanned(design, v) for v in term.variables))
        found[term.name] = [_Part(monomial, factors) for monomial in products]
    for factor in design.factors:
        if factor.variable.transform == ABSORBED:
            found[factor.variable.name] = [_Part(_ONE, (factor,))]
    return found


def _read(factors: Iterable[Factor]) -> set[str]:
    return {name for factor in factors for name in columns(factor.variable.expr)}


def _fixed(expr: Expr, factors: tuple[Factor, ...]) -> bool:
    """Whether an atom has one value in each cell. Bands can fix only a comparison."""
    if not isinstance(expr, Call) or expr.name not in ("<", "<=", ">", ">="):
        factors = tuple(f for f in factors if f.variable.transform not in BINNED)
    known: set[Expr] = set()
    for variable in (factor.variable for factor in factors):
        joint = variable.transform == ABSORBED and isinstance(variable.expr, Call)
        known |= set(getattr(variable.expr, "args", ()) if joint else [variable.expr])
    return expr in known or all(Column(name) in known for name in columns(expr))


def _refined(factor: Factor, factors: tuple[Factor, ...]) -> bool:
    """Whether the cells of `factors` may each lie within one level of a factor."""
    if math.prod(other.size for other in factors) < factor.size:
        return False
    for other in factors:
        if other.variable.name == factor.variable.name:
            return True
        same = other.variable.expr == factor.variable.expr
        if same and factor.breaks and other.breaks:
            return set(factor.breaks[1:-1]) <= set(other.breaks)
    if _read([factor]) <= _read(factors):
        return True
    # Only the rows could show that towns lie within regions.
    labels = [f.size for f in factors if f.variable.transform not in BINNED]
    return max(labels, default=0) > factor.size


def _covers(large: _Part, small: _Part) -> bool:
    few, many = (
        {pair for pair in part.monomial if not _fixed(pair[0], large.factors)}
        for part in (small, large)
    )
    return few == many and all(_refined(f, large.factors) for f in small.factors)


def outside(small: Design, large: Design) -> list[str]:
    """The terms of the smaller model, and offsets of either, that the larger lacks."""
    wanted = _parts(small)
    offered = _parts(large)
    few, many = ({v.expr: v.name for v in d.formula.offsets} for d in (small, large))
    for expr in few.keys() ^ many.keys():
        wanted[(few | many)[expr]] = [_Part(product) for product in _monomials(expr)]
    every = [part for parts in offered.values() for part in parts]
    return [
        name
        for name, parts in wanted.items()
        if name not in offered
        and not all(any(_covers(other, part) for other in every) for part in parts)
    ]
