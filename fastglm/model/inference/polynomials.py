"""Expressions as polynomials with exact coefficients, and the spaces that they span.

An atom is a part of an expression that is no polynomial, such as `log(x)`.
"""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from functools import reduce
from math import isfinite

from fastglm.expressions import Call, Expr, Literal

# An expression with more products than this, or a higher power, stays one atom.
MOST_PRODUCTS, MOST_POWER = 64, 25

# A product of atoms, each with its power.
Monomial = frozenset[tuple[Expr, int]]
# The coefficient of each monomial. None is zero.
Polynomial = dict[Monomial, Fraction]


def constant(value: float | Fraction) -> Polynomial:
    """A number as a polynomial."""
    return {frozenset(): Fraction(value)} if value else {}


def atom(expr: Expr) -> Polynomial:
    """An expression that is not multiplied out."""
    return {frozenset({(expr, 1)}): Fraction(1)}


def add(
    left: Polynomial, right: Polynomial, multiple: Fraction | int = 1
) -> Polynomial:
    """`left + multiple * right`."""
    total = dict(left)
    for monomial, coefficient in right.items():
        total[monomial] = total.get(monomial, 0) + multiple * coefficient
        if not total[monomial]:
            del total[monomial]
    return total


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    """`left * right`."""
    total: Polynomial = {}
    for monomial, coefficient in left.items():
        shifted = {
            frozenset((Counter(dict(monomial)) + Counter(dict(other))).items()): value
            for other, value in right.items()
        }
        total = add(total, shifted, coefficient)
    return total


def power(base: Polynomial, exponent: int) -> Polynomial:
    """`base ** exponent`."""
    return reduce(multiply, [base] * exponent, constant(1))


def value_of(polynomial: Polynomial) -> Fraction | None:
    """The number that a polynomial is, or None if it holds an atom."""
    return None if any(polynomial) else polynomial.get(frozenset(), Fraction(0))


def expand(expr: Expr) -> Polynomial:
    """An expression, multiplied out."""
    if isinstance(expr, Literal) and isinstance(expr.value, int | float):
        return constant(expr.value) if isfinite(expr.value) else atom(expr)
    if not isinstance(expr, Call) or expr.name not in (
        "I",
        "neg",
        "+",
        "-",
        "*",
        "/",
        "**",
    ):
        return atom(expr)
    operands, found = [expand(operand) for operand in expr.args], atom(expr)
    left, right, number = operands[0], operands[-1], value_of(operands[-1])
    match expr.name:
        case "I":
            found = left
        case "neg":
            found = add({}, left, -1)
        case "+" | "-":
            found = add(left, right, 1 if expr.name == "+" else -1)
        case "*":
            found = multiply(left, right)
        case "/" if number:
            found = add({}, left, 1 / number)
        case "**" if number in range(1, MOST_POWER + 1 if len(left) <= 2 else 3):
            nested = any(n > 1 for monomial in left for _, n in monomial)
            if number and any(left) and not (nested and number > 2):
                found = power(left, int(number))
    return found if len(found) <= MOST_PRODUCTS else atom(expr)


class Span:
    """The linear combinations of some polynomials, by Gaussian elimination."""

    def __init__(self, polynomials: Iterable[Polynomial]) -> None:
        self._pivots: dict[Monomial, Polynomial] = {}
        for polynomial in polynomials:
            if rest := self._remainder(polynomial):
                self._pivots[next(iter(rest))] = rest

    def _remainder(self, polynomial: Polynomial) -> Polynomial:
        for pivot, row in self._pivots.items():
            if pivot in polynomial:
                polynomial = add(polynomial, row, -polynomial[pivot] / row[pivot])
        return polynomial

    def __contains__(self, polynomial: Polynomial) -> bool:
        return not self._remainder(polynomial)
