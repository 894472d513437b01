"""A proof, from their designs alone, that one model's columns lie within another's span.

Each term is written as parts: a polynomial, times any function of some factors' cells.
The proof can fail for models that are nested, since only the rows could show that towns
lie within regions. It never succeeds for models that are not.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import reduce
from itertools import product
from typing import NamedTuple

from fastglm.design.curves import Curve
from fastglm.design.formula import Term, Variable
from fastglm.design.layout import ABSORBED
from fastglm.design.levels import Factor
from fastglm.design.matrix import Design
from fastglm.expressions import Call, Expr, Literal, columns, kind_of
from fastglm.model.inference.polynomials import (
    MOST_POWER,
    Polynomial,
    Span,
    add,
    atom,
    constant,
    expand,
    multiply,
    power,
    value_of,
)

# Two fits can differ by rounding in the same quantile, so knots agree to these digits.
KNOT_DIGITS = 13
Cells = tuple[Factor, ...]


class _Part(NamedTuple):
    polynomial: Polynomial
    cells: Cells = ()


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.{KNOT_DIGITS}g}") for value in values]


# What each term spans


def _spline_basis(variable: Variable, x: Polynomial, curve: Curve) -> list[Polynomial]:
    """The truncated power basis, on the range fitted.

    `bs` leaves out its first column, so it spans the splines that are zero at the lowest
    knot. For `cr`, see Hastie, Tibshirani and Friedman (2009), equations 5.4 and 5.5.
    """
    natural = variable.transform == "cr"
    knots, degree = _rounded(curve.starts), Literal(variable.degree)
    if natural or variable.monotone:  # the first and last pieces are straight lines
        knots = knots[1:] if natural else knots[1:-1]
    above_low = add(x, constant(knots[0]), -1)
    powers = [power(above_low, n) for n in range(1, variable.degree + 1)]
    truncated = [
        atom(Call("knot", (variable.expr, Literal(k), degree))) for k in knots[1:]
    ]
    if not natural:
        return [*powers, *truncated]
    cubics = [powers[-1], *truncated]
    high = Fraction(knots[-1])
    scaled = [
        add({}, cubic, 1 / (high - Fraction(knot)))
        for cubic, knot in zip(cubics, knots[:-1])
        if knot < high
    ]
    return [constant(1), x, *(add(cubic, scaled[-1], -1) for cubic in scaled[:-1])]


def _basis(design: Design, variable: Variable) -> list[Polynomial]:
    """Polynomials that span what a variable's numbers do."""
    if variable.name in design.layout.factor_rows:
        return [constant(1) if variable.times is None else expand(variable.times)]
    x = expand(variable.expr)
    if variable.transform is None:
        return [x]
    x = x if len(x) <= 2 else atom(variable.expr)
    if variable.transform in ("bs", "cr"):
        return _spline_basis(variable, x, design.curves[variable.name])
    # Each power loses its mean over the rows, a number that is not known here.
    return [
        add(power(x, n), atom(Call("mean", (Literal(f"{variable.expr} {n}"),))), -1)
        for n in range(1, (variable.size or 1) + 1)
    ]


def _term_parts(design: Design, term: Term) -> list[_Part]:
    rows = design.layout.factor_rows
    cells = tuple(
        design.factors[rows[v.name]] for v in term.variables if v.name in rows
    )
    bases = (_basis(design, variable) for variable in term.variables)
    return [_Part(reduce(multiply, choice), cells) for choice in product(*bases)]


def _absorbed(design: Design) -> dict[str, _Part]:
    """The part of each absorbed product, by its name."""
    numbers = [expand(variable.expr) for variable in design.layout.measures.values()]
    return {
        design.effect_name(effect): _Part(
            numbers[effect.numbers[0]] if effect.numbers else constant(1),
            (design.factors[effect.factors[0]],),
        )
        for effect in design.absorbed
    }


# What is constant within a cell


def _is_constant(expr: Expr, cells: Cells) -> bool:
    """Whether an expression has one value in each cell."""
    if not columns(expr):
        return True
    for factor in cells:
        own = factor.variable.expr
        if factor.breaks:
            if _compares_with_break(expr, factor):
                return True
        elif not factor.merges:
            joint = factor.variable.transform == ABSORBED and isinstance(own, Call)
            if expr == own or (joint and expr in getattr(own, "args", ())):
                return True
    return isinstance(expr, Call) and all(_is_constant(e, cells) for e in expr.args)


def _compares_with_break(expr: Expr, bands: Factor) -> bool:
    comparisons = (">", "<=") if bands.variable.right else (">=", "<")
    if not (isinstance(expr, Call) and expr.name in comparisons):
        return False
    inner = (bands.breaks or ())[1:-1]
    return (
        expr.args[0] == bands.variable.expr and value_of(expand(expr.args[1])) in inner
    )


def _lies_within(factor: Factor, cells: Cells) -> bool:
    """Whether each cell holds one level of a factor."""
    variable = factor.variable
    if factor.size == 1 or _is_constant(variable.expr, cells):
        return True
    for other in cells:
        if other.variable.expr != variable.expr:
            continue
        if factor.breaks and other.breaks and variable.right == other.variable.right:
            if set(_rounded(factor.breaks[1:-1])) <= set(_rounded(other.breaks[1:-1])):
                return True
        elif variable.groups or other.variable.groups:
            if _joins_levels(factor, other):
                return True
        elif factor.pooled and other.pooled and set(factor.names) <= set(other.names):
            return True
    return False


def _joins_levels(coarse: Factor, fine: Factor) -> bool:
    """Whether all the values of each level of `fine` share a level of `coarse`."""
    if coarse.breaks or fine.breaks:
        return False
    labels, levels = fine.members
    pairs = set(zip(levels.tolist(), coarse.codes(labels).tolist()))
    rest_pooled = (
        coarse.pooled and (fine.codes(coarse.members[0]) < fine.size - 1).all()
    )
    return len(pairs) == len(fine.labels) and bool(rest_pooled or not fine.pooled)


# The proof


def _finer(parts: Sequence[_Part], cells: Cells) -> list[_Part]:
    """The parts each of whose cells lies within one of these."""
    return [p for p in parts if all(_lies_within(f, p.cells) for f in cells)]


class _Space:
    """The span of a design's columns."""

    def __init__(self, design: Design) -> None:
        self._parts = list(_absorbed(design).values())
        if design.constant:
            self._parts.append(_Part(constant(1)))
        self._spans: dict[Cells, Span] = {}
        for term in design.formula.terms:  # lower degrees first, to simplify the later
            for part in _term_parts(design, term):
                self._include(part)

    def _include(self, part: _Part) -> None:
        # `i(f, ref=)` leaves out a level, which only the same part without f restores.
        # That cannot restore several.
        for factor in part.cells:
            if factor.variable.transform == "i" and factor.variable.ref is not None:
                others = tuple(f for f in part.cells if f is not factor)
                if factor.variable.more_refs or not self.holds(
                    part._replace(cells=others)
                ):
                    return
        self._parts.append(part._replace(polynomial=self._rest(part)))
        self._spans.clear()

    def _rest(self, part: _Part) -> Polynomial:
        """A part's polynomial, less the monomials that the space holds singly.

        A part that is one monomial holds that times any function of its cells.
        """
        singles = [p for p in self._parts if len(p.polynomial) == 1]
        held = _finer(singles, part.cells)
        return {
            monomial: coefficient
            for monomial, coefficient in part.polynomial.items()
            if not any(
                own <= monomial
                and all(_is_constant(e, cells) for e, _ in monomial - own)
                for (own,), cells in held
            )
        }

    def holds(self, part: _Part) -> bool:
        """Whether every function of a part is a combination of the columns."""
        if not (rest := self._rest(part)):
            return True
        if part.cells not in self._spans:
            finer = _finer(self._parts, part.cells)
            self._spans[part.cells] = Span(
                self._rest(p._replace(cells=part.cells)) for p in finer
            )
        if rest in self._spans[part.cells]:
            return True
        return any(self._holds_as_powers(part, factor) for factor in part.cells)

    def _holds_as_powers(self, part: _Part, factor: Factor) -> bool:
        """A factor of `n` numbers spans the polynomials of degree `n - 1` in them."""
        labels = factor.labels
        numeric = kind_of(labels.type) != "text" and not labels.null_count
        if factor.breaks or factor.merges or not numeric or factor.size > MOST_POWER:
            return False
        x = expand(factor.variable.expr)
        others = tuple(f for f in part.cells if f is not factor)
        return len(x) <= 2 and all(
            self.holds(_Part(multiply(part.polynomial, power(x, n)), others))
            for n in range(factor.size)
        )


def outside(small: Design, large: Design) -> list[str]:
    """The terms and offsets of `small` that `large` cannot be shown to reproduce."""
    wanted = {
        term.name: _term_parts(small, term)
        for term in small.formula.terms
        if term not in large.formula.terms
    }
    wanted |= {name: [part] for name, part in _absorbed(small).items()}
    if small.constant and not large.constant:
        wanted["the intercept"] = [_Part(constant(1))]
    few, many = (
        reduce(add, (expand(v.expr) for v in design.formula.offsets), constant(0))
        for design in (small, large)
    )
    if difference := add(few, many, -1):
        wanted["the difference in offsets"] = [_Part(difference)]
    if not wanted:
        return []
    space = _Space(large)
    return [name for name, parts in wanted.items() if not all(map(space.holds, parts))]
