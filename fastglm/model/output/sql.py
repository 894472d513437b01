"""A model's prediction as one SQL expression.

It is a CASE whose branches take the rows without a prediction, so that its last value,
the arithmetic, never meets a NULL.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastglm.design.curves import Curve
from fastglm.design.layout import ABSORBED
from fastglm.design.matrix import Design, Product
from fastglm.errors import choose
from fastglm.expressions.sql import exp
from fastglm.families import Multinomial
from fastglm.families.base import MOVED
from fastglm.model.output import sql_links
from fastglm.model.output.sql_dialect import Dialect, case, total
from fastglm.model.output.sql_levels import Bands, Levels, number
from fastglm.model.scoring import UNSEEN
from fastglm.model.state import State

Branches = Iterator[tuple[str, str]]
# Numbers from here on are refused by `predict`.
TOO_LARGE = 1e150


def to_sql(state: State, dialect: str, unseen: str) -> str | dict[Any, str]:
    """See `Model.to_sql`."""
    sql = Dialect(dialect, state.design.layout.kinds, state.zones)
    printer = _Printer(state, sql, choose("unseen", unseen, UNSEEN))
    guards = [*printer.missing(), *printer.refused()]
    if state.several:
        shares = _shares(state, printer)
        return {name: case(guards, text) for name, text in zip(state.classes, shares)}
    (coefficients,) = state.predictor.coefficients
    eta = total([printer.linear(coefficients), *printer.offsets])
    mean = sql_links.MEANS[state.predictor.family.link](sql, eta)
    return case([*guards, *_limits(state, printer)], mean)


def select_list(expressions: Mapping[Any, str], dialect: str) -> str:
    """The expressions of several classes, each named `prediction_<class>`."""
    sql = Dialect(dialect)
    return ",\n".join(
        f"{text} AS {sql.print(exp.to_identifier(f'prediction_{name}', quoted=True))}"
        for name, text in expressions.items()
    )


def _limits(state: State, printer: "_Printer") -> Branches:
    """The rows whose linear predictor is infinite or unknown."""
    sql, predictor = printer.sql, state.predictor
    family = predictor.family
    for (limit,) in predictor.limits:
        ends = family.mean(family.push(np.zeros((1, 2)), np.array([[-1.0, 1.0]])))[0]
        move = printer.linear(limit)
        yield f"{move} < {sql.number(-MOVED)}", sql.number(ends[0])
        yield f"{move} > {sql.number(MOVED)}", sql.number(ends[1])
    for effect in state.design.absorbed:
        if (lost := np.isnan(predictor.coefficients[0, effect.span])).any():
            marks = ["1" if mark else "0" for mark in lost]
            yield f"{printer.factors[effect.factors[0]].lookup(marks, '0')} = 1", "NULL"
    for offset in printer.offsets if family.function.ends[0] else ():
        yield f"{offset} = {sql.number(-math.inf)}", printer.zero  # no exposure


def _shares(state: State, printer: "_Printer") -> Iterator[str]:
    """Each class's share. An offset adds the same to all, and cancels."""
    predictor, family = state.predictor, state.predictor.family
    reference = isinstance(family, Multinomial) and not family.symmetric
    coefficients, *limits = (
        np.vstack([np.zeros((int(reference), predictor.width)), rows])
        for rows in (predictor.coefficients, *predictor.limits)
    )
    if limits:
        etas, *moves = ([*map(printer.linear, b)] for b in (coefficients, *limits))
        for own in range(len(etas)):
            yield sql_links.limiting_share(printer.sql, etas, moves, own)
        return
    for own, row in enumerate(coefficients):
        leads = np.delete(coefficients, own, axis=0) - row
        yield sql_links.share(printer.sql, [*map(printer.linear, leads)])


class _Printer:
    """A design's variables, their checks, and linear functions of its columns."""

    def __init__(self, state: State, sql: Dialect, unseen: str) -> None:
        self.sql, self._unseen, self._basis = sql, unseen, state.predictor.basis
        self._design: Design = state.design
        layout, factors = state.design.layout, state.design.factors
        self.zero = sql.number(0)
        self._numbers = [number(v.expr, layout, sql) for v in layout.measures.values()]
        self.offsets = [number(v.expr, layout, sql) for v in layout.inputs.offsets]
        self.factors: list[Bands | Levels] = [
            Bands(factor, layout, sql) if factor.breaks else Levels(factor, layout, sql)
            for factor in factors[: len(factors) - layout.labelled]
        ]

    def missing(self) -> Branches:
        """The rows with an input that is missing or infinite."""
        bound = self.sql.number(TOO_LARGE)
        sizes = [f"ABS({x})" for x in self._numbers] + self.offsets
        # NaN is below the bound in no database.
        tests = [f"NOT COALESCE({size} < {bound}, FALSE)" for size in sizes]
        tests += [test for factor in self.factors for test in factor.missing()]
        return ((test, "NULL") for test in dict.fromkeys(tests))

    def refused(self) -> Branches:
        """The rows outside a `cut`, and those with an unseen level."""
        for levels in self.factors:
            variable, faults = levels.factor.variable, {}
            if isinstance(levels, Bands) and variable.transform == "cut":
                faults["a value outside its breaks"] = levels.outside()
            if self._unseen != "reference" and (test := levels.unseen()):
                faults["a level that the fit did not see"] = test
            for fault, test in faults.items():
                error = self.sql.failure(f"{variable.name} has {fault}", levels.subject)
                yield test, error if self._unseen == "error" else "NULL"

    def linear(self, working: np.ndarray) -> str:
        """The columns times their working coefficients, as an operand."""
        sql, centre = self.sql, self._basis.centre
        # Numbers stay centred, so that one as large as a timestamp keeps its digits.
        b = replace(self._basis, centre=0 * centre).to_plain(np.nan_to_num(working))
        constant, terms = b[0], []
        for product in self._design.products:
            own = b[product.span]
            if not own.any():
                continue
            numbers = [self._numbers[at] for at in product.numbers]
            shifts = centre[product.start - 1 :][: product.size]
            if product.dense and not product.curves:
                shift = f" - {sql.number(shifts[0])}" if shifts[0] else ""
                terms.append(f"{sql.number(own[0])} * ({' * '.join(numbers)}{shift})")
                continue
            constant -= own @ shifts if product.dense else 0
            shape = [curve.size for _, curve in product.curves]
            shape += [self._design.factors[at].size for at in product.factors]
            terms.append(
                " * ".join([self._cells(product, own.reshape(shape)), *numbers])
            )
        return total([sql.number(constant), *terms])

    def _cells(self, product: Product, b: np.ndarray, done: int = 0) -> str:
        """A product less its plain numbers. `b` has an axis for each variable left."""
        if not b.any():
            return self.zero
        if done == len(product.factors):
            return self._curves(product.curves, b)
        levels = self.factors[product.factors[done]]
        factor, by_level = levels.factor, np.moveaxis(b, len(product.curves), 0)
        values = [self._cells(product, part, done + 1) for part in by_level]
        default = self.zero
        referenced = factor.variable.transform not in (ABSORBED, "i")
        if factor.pooled:
            default = values[-1]
        elif (
            self._unseen == "reference" and referenced and not self._design.every_level
        ):
            default = values[factor.reference]
        return levels.lookup(values, default)

    def _curves(self, curves: tuple[tuple[int, Curve], ...], b: np.ndarray) -> str:
        if not curves:
            return self.sql.number(float(b))
        if len(curves) == 1:
            return self._piecewise(*curves[0], b)
        first, others = curves[0], curves[1:]
        return total(
            [
                f"{self._piecewise(*first, alone)} * {self._curves(others, rest)}"
                for alone, rest in zip(np.eye(len(b)), b)
                if rest.any()
            ]
        )

    def _piecewise(self, row: int, curve: Curve, b: np.ndarray) -> str:
        """A curve's columns times `b`, which is one polynomial on each interval."""
        sql, x, pieces = self.sql, self._numbers[row], []
        starts = [sql.number(start) for start in curve.starts]
        for start, first, table in zip(starts, curve.first, curve.table):
            rising = np.trim_zeros(b[first : first + len(table)] @ table, "f")[::-1]
            t = f"(({x} - {start}) * {sql.number(1 / curve.unit)})"
            pieces.append(sql.polynomial(rising.tolist() or [0.0], t))
        return case(zip((f"{x} < {start}" for start in starts[1:]), pieces), pieces[-1])
