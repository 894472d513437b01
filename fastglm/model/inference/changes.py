"""What a marginal effect changes: a number by a little, or a variable to each level."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.design.formula import Variable
from fastglm.design.layout import BINNED
from fastglm.design.matrix import Design, Product
from fastglm.expressions import Column, Expr, columns
from fastglm.model.inference.slopes import ONE, ZERO, curve_derivative, derivative


@dataclass(frozen=True, eq=False)
class Section(Design):
    """Some of a design's products, in a block of their own."""

    chosen: tuple[Product, ...] = ()

    @property
    def _predictors(self) -> slice:
        """All the numbers, since a derivative uses the row of ones that follows them."""
        return slice(0, self.layout.height + 1)

    @cached_property
    def products(self) -> list[Product]:
        """The chosen products, dense ones first."""
        starts = np.cumsum([1, *(product.size for product in self.chosen)])
        return [p._replace(start=int(start)) for p, start in zip(self.chosen, starts)]

    @cached_property
    def indices(self) -> np.ndarray:
        """Where the columns after the constant stand in the whole design's block."""
        return np.r_[tuple(product.span for product in self.chosen)]


def _section(design: Design, products: Sequence[Product]) -> Section:
    chosen = tuple(sorted(products, key=lambda product: product.start))
    return Section(design.layout, design.factors, design.curves, chosen=chosen)


def _holding(design: Design, variables: Sequence[Variable]) -> list[Product]:
    names = {variable.name for variable in variables}
    random = zip(design.random, design.formula.random)
    slopes = [p for p, effect in random if effect.slope and effect.slope.name in names]
    return [
        p for p in design.products if any(v.name in names for v, _ in p.piece)
    ] + slopes


class Slope(NamedTuple):
    """The derivative of the predictors by a number, whose values are `expr`.

    `chain` has a term of the chain rule for each variable that depends on the number: the
    variable's derivative by it, and the section whose columns are the design's derivatives
    by that variable. `offsets` are the derivatives of the offsets.
    """

    name: str
    expr: Expr
    chain: tuple[tuple[Expr, Section], ...]
    offsets: tuple[Expr, ...] = ()


class Contrast(NamedTuple):
    """A variable with `levels`, and the `section` of the design that it moves.

    `factor` is the index of the codes that take each level in turn. The `others`,
    which may be offsets, are computed with `column` set to each of `values`; without a
    column, they are 0 and then 1.
    """

    name: str
    levels: list[str]
    reference: int
    section: Section
    factor: int | None = None
    others: tuple[Variable, ...] = ()
    column: str | None = None
    values: pa.Array | None = None


def _by_variable(design: Design, variable: Variable, ones: int) -> Section:
    """The derivatives of the design's columns by a variable.

    Where a product holds the variable itself, the row of ones takes its place.
    """
    row, products = design.layout.number_rows[variable.name], []
    for product in _holding(design, [variable]):
        numbers = tuple(ones if at == row else at for at in product.numbers)
        curves = tuple(
            (at, curve_derivative(curve) if at == row else curve)
            for at, curve in product.curves
        )
        products.append(product._replace(numbers=numbers, curves=curves))
    return _section(design, products)


def _of_factor(design: Design, name: str, variable: Variable) -> Contrast:
    at = design.layout.factor_rows[variable.name]
    factor, section = design.factors[at], _section(design, _holding(design, [variable]))
    return Contrast(name, factor.names, factor.reference, section, at)


def _of_levels(design: Design, column: str, users: list[Variable]) -> Contrast | None:
    """The contrast of a column that is itself a factor or a boolean."""
    layout, section = design.layout, _section(design, _holding(design, users))
    offsets = [v for v in layout.inputs.offsets if column in columns(v.expr)]
    for variable in users:
        own = variable.expr == Column(column) and variable.transform not in BINNED
        if own and layout.is_factor(variable):
            found = _of_factor(design, column, variable)
            others = [v for v in users if v != variable or column in _used(v)[1:]]
            labels = design.factors[layout.factor_rows[variable.name]].labels
            # No one value of the column stands for the pooled level.
            count = len(labels) if others or offsets else None
            return found._replace(
                levels=found.levels[:count],
                reference=found.reference if found.reference != count else 0,
                section=section,
                others=(*others, *offsets),
                column=column,
                values=labels,
            )
    if layout.kinds[column] != "boolean":
        return None
    both = pa.array([False, True])
    moved = (*users, *offsets)
    return Contrast(column, ["False", "True"], 0, section, None, moved, column, both)


def _of_number(
    design: Design, column: str, users: list[Variable], ones: int
) -> Slope | None:
    """The slope of a column, unless every variable only jumps with it."""
    layout, chain = design.layout, []
    for variable in users:
        if variable.name in layout.measures and variable.transform not in BINNED:
            slope = derivative(layout.measures[variable.name].expr, column)
            if slope != ZERO:
                chain.append((slope, _by_variable(design, variable, ones)))
    offsets = (derivative(v.expr, column) for v in layout.inputs.offsets)
    moving = tuple(slope for slope in offsets if slope != ZERO)
    return Slope(column, Column(column), tuple(chain), moving) if chain else None


def _of_variable(
    design: Design, name: str, variable: Variable, ones: int
) -> Slope | Contrast:
    """The change in a variable as it stands, such as `year(date)` or `I(x > 3)`."""
    if design.layout.is_factor(variable):
        return _of_factor(design, name, variable)
    if design.layout.kind(variable) == "boolean":
        section = _section(design, _holding(design, [variable]))
        return Contrast(name, ["False", "True"], 0, section, None, (variable,))
    expr = design.layout.measures[variable.name].expr
    return Slope(name, expr, ((ONE, _by_variable(design, variable, ones)),))


def _used(variable: Variable) -> tuple[str, ...]:
    return (*columns(variable.expr), *(columns(variable.times or ZERO)))


def changes(design: Design, ones: int) -> Iterator[Slope | Contrast]:
    """The change for each data column that the terms use: its slope, or its levels.

    `ones` is the index of a row of ones among the numbers. Columns of absorbed effects
    are left out.
    """
    users: dict[str, list[Variable]] = {}
    for variable in design.layout.inputs.predictors:
        if _holding(design, [variable]):
            for column in dict.fromkeys(_used(variable)):
                users.setdefault(column, []).append(variable)
    keys = design.formula.absorbed
    absorbed = {name for key in keys for part in key.parts for name in columns(part)}
    absorbed.update(*map(_used, design.formula.absorbed_slopes))
    done = set()
    for column, variables in users.items():
        if column in absorbed:
            continue
        found: Slope | Contrast | None = _of_levels(design, column, variables)
        if found := found or _of_number(design, column, variables, ones):
            yield found
            continue
        for variable in variables:
            if variable.name not in done:
                done.add(variable.name)
                banded = variable.transform in BINNED and len(variables) == 1
                alone = banded and variable.expr == Column(column)
                name = column if alone else variable.name
                yield _of_variable(design, name, variable, ones)
