"""A model's prediction as one SQL expression.

It is a CASE whose branches take the rows without a prediction, so that its last value,
the family's mean, never meets a NULL.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastglm.design.curves import Curve
from fastglm.design.matrix import Product
from fastglm.errors import choose
from fastglm.expressions.sql import exp
from fastglm.families.sql import SqlPredictors
from fastglm.model.output.sql_dialect import Dialect, case, total
from fastglm.model.output.sql_levels import Bands, Levels, number
from fastglm.model.scoring import UNSEEN
from fastglm.model.state import State

Branches = Iterator[tuple[str, str]]
# Numbers from here on are refused by `predict`.
TOO_LARGE = 1e150


def to_sql(
    state: State, dialect: str, unseen: str, offset: bool = True
) -> str | dict[Any, str]:
    """See `Model.to_sql`."""
    sql = Dialect(dialect, state.design.layout.kinds, state.zones)
    printer = _Printer(state, sql, choose("unseen", unseen, UNSEEN), offset)
    guards = [*printer.missing(), *printer.refused(), *printer.undetermined()]
    predictors = SqlPredictors(
        printer.linear,
        state.predictor.coefficients,
        state.predictor.recession,
        printer.offsets,
        printer.without_effect(),
    )
    means = [case(guards, mean) for mean in state.family.mean_sql(sql, predictors)]
    return dict(zip(state.classes, means)) if state.family.is_multiclass else means[0]


def select_list(expressions: Mapping[Any, str], dialect: str) -> str:
    """The expressions of several classes, each named `prediction_<class>`."""
    sql = Dialect(dialect)
    return ",\n".join(
        f"{text} AS {sql.print(exp.to_identifier(f'prediction_{name}', quoted=True))}"
        for name, text in expressions.items()
    )


class _Printer:
    """A design's variables, their checks, and linear functions of its columns."""

    def __init__(self, state: State, sql: Dialect, unseen: str, offset: bool) -> None:
        self.sql, self._unseen, self._basis = sql, unseen, state.predictor.basis
        self._state, self._design = state, state.design
        layout, factors = state.design.layout, state.design.factors
        self.zero = sql.number(0)
        # By absorbed factor with slopes, the first level that has an estimate.
        self._stand_ins = {
            p.factors[0]: int(np.argmax(np.isfinite(state.plain[0, p.span])))
            for p in state.design.absorbed
            if p.numbers
        }
        self._numbers = [number(v.expr, layout, sql) for v in layout.measures.values()]
        offsets = layout.inputs.offsets if offset else ()
        self.offsets = [number(v.expr, layout, sql) for v in offsets]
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
        """The rows outside a `cut`, and those with an unseen level of a fixed effect."""
        for at, levels in enumerate(self.factors):
            if at in self._design.layout.group_rows.values():
                continue
            variable, faults = levels.factor.variable, {}
            if isinstance(levels, Bands) and variable.transform == "cut":
                faults["a value outside its breaks"] = levels.outside()
            if self._unseen != "reference" and (test := levels.unseen()):
                faults["a level that the fit did not see"] = test
            for fault, test in faults.items():
                error = self.sql.failure(f"{variable.name} has {fault}", levels.subject)
                yield test, error if self._unseen == "error" else "NULL"

    def undetermined(self) -> Branches:
        """The rows that move along the fit's null space."""
        if self._unseen == "reference":
            return
        sql, state = self.sql, self._state
        # As in `predict`, a level without an effect gives NULL in any case.
        exceptions = "".join(f" AND NOT ({test})" for test in self.without_effect())
        for direction, terms in zip(state.null_space, state.null_space_terms):
            message = f"the fit does not determine this combination of {terms}"
            # PostgreSQL would raise a constant failure while it plans, for any rows.
            distance = f"ABS({self.linear(direction)})"
            error = sql.failure(f"{message}; its distance is", distance)
            test = f"{distance} > 1{exceptions}"
            yield test, error if self._unseen == "error" else "NULL"

    def without_effect(self) -> list[str]:
        """The conditions for an absorbed level whose rows were all dropped from the fit."""
        tests = []
        for effect in self._design.absorbed:
            dropped = np.isnan(self._state.predictor.coefficients[0, effect.span])
            if dropped.any():
                marks = ["1" if mark else "0" for mark in dropped]
                tests.append(
                    f"{self.factors[effect.factors[0]].lookup(marks, '0')} = 1"
                )
        return list(dict.fromkeys(tests))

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
        """A product's factors and curves times `b`, as nested look-ups by level.

        `b` has an axis for each curve, and then for each factor after the first `done`.
        """
        if not b.any():
            return self.zero
        if done == len(product.factors):
            return self._curves(product.curves, b)
        index = product.factors[done]
        levels = self.factors[index]
        factor, by_level = levels.factor, np.moveaxis(b, len(product.curves), 0)
        values = [self._cells(product, part, done + 1) for part in by_level]
        default = self.zero
        if factor.pooled:
            default = values[-1]
        elif self._unseen == "reference" and self._design.has_reference(index):
            default = values[factor.reference]
        elif self._unseen == "reference" and index in self._stand_ins:
            default = values[self._stand_ins[index]]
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
