"""What smooths learn from all the rows: their knots, and the means that centre them."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from fastglm.design import smooths
from fastglm.design.curves import Curve
from fastglm.design.formula import Variable
from fastglm.design.layout import VariableLayout
from fastglm.design.rows import Rows
from fastglm.design.transforms import SMOOTHS
from fastglm.engine import Store
from fastglm.errors import DataError
from fastglm.passes import quantiles
from fastglm.passes.survey import Survey
from fastglm.passes.sweep import Sums, combine

# Knots are quantiles of a number's distinct values up to this many, and then of its rows.
MOST_DISTINCT = 2**16
# The rows taken at a time, so that a spline's columns stay in the processor's cache.
_PIECE = 2**13


def learn_smooths(
    layout: VariableLayout, survey: Survey, pilot: Rows, store: Store
) -> dict[str, Curve]:
    """The basis of each `s()`, and of each margin of a `te()`.

    A coded number needs no pass. The others share one for their distinct values, if the
    pilot leaves their count open, and those for their quantiles and for their means.
    """
    variables = {
        layout.number_rows[variable.name]: variable
        for variable in layout.inputs.predictors
        if variable.transform in SMOOTHS
    }
    if not variables:
        return {}
    distinct = _distinct_values(list(variables), survey, pilot, store)
    levels = {
        row: np.linspace(0, 1, variable.size or 2)
        for row, variable in variables.items()
        if row not in distinct
    }
    of_rows = quantiles.learn(store, layout, pilot, levels, {}, {}).quantiles
    curves = {
        row: _basis(variable, distinct[row] if row in distinct else of_rows[row])
        for row, variable in variables.items()
    }
    # A smooth that multiplies a number keeps its constant, as that number's coefficient.
    # A tensor product is centred as a whole, after the fit.
    to_centre = [
        layout.number_rows[term.name]
        for term in layout.inputs.formula.terms
        if term.smooth == "s" and all(map(layout.is_factor, term.variables[1:]))
    ]
    means = _means({row: curves[row] for row in to_centre}, layout, survey, store)
    curves |= {row: smooths.centred(curves[row], means[row]) for row in to_centre}
    return {variables[row].name: curve for row, curve in curves.items()}


def _basis(variable: Variable, values: np.ndarray) -> Curve:
    """The splines with the knots given, or with knots at the quantiles of `values`."""
    values, least = np.unique(values), 3
    if len(values) < least:
        raise DataError(
            f"{variable.name} needs at least {least} distinct values, but the rows fitted "
            f"have {len(values)}. Use the column as a plain term, or as a factor with C()."
        )
    if variable.cyclic:
        values = np.unique(np.r_[np.clip(values, *variable.cyclic), variable.cyclic])
    if variable.breaks:
        knots = np.array(variable.breaks)
    else:
        count = min(variable.size or 0, len(values))
        knots = np.quantile(values, np.linspace(0, 1, count))
    if variable.cyclic:
        return smooths.cyclic_basis(knots)
    return smooths.natural_basis(knots, values[0], values[-1])


class _DistinctValues:
    """A set of numbers in ascending order, which stops growing past `MOST_DISTINCT`."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def copy(self) -> "_DistinctValues":
        return _DistinctValues(self.values)

    def __iadd__(self, other: "_DistinctValues") -> "_DistinctValues":
        if len(self.values) <= MOST_DISTINCT:
            self.values = np.union1d(self.values, other.values)
        return self


def _collect_distinct(wanted: list[int], items: Iterator[Rows]) -> list[Sums]:
    sums = Sums({str(row): _DistinctValues(np.zeros(0)) for row in wanted})
    for rows in (piece for item in items for piece in item.pieces(2 * MOST_DISTINCT)):
        for row in wanted:
            if len(sums[str(row)].values) <= MOST_DISTINCT:
                sums.add(str(row), _DistinctValues(rows.number(row)))
    return [sums]


def _distinct_values(
    wanted: list[int], survey: Survey, pilot: Rows, store: Store
) -> dict[int, np.ndarray]:
    """The distinct values of those of these numbers that have at most `MOST_DISTINCT`."""
    found = {row: survey.values[row].values for row in wanted if row in survey.values}
    unknown = [
        row
        for row in wanted
        if row not in found and len(np.unique(pilot.number(row))) <= MOST_DISTINCT
    ]
    if unknown:
        (sums,) = store.reduce(partial(_collect_distinct, unknown), combine, "Knots")
        found |= {row: sums[str(row)].values for row in unknown}
    return {
        row: values for row, values in found.items() if len(values) <= MOST_DISTINCT
    }


def _sum_columns(
    curves: Mapping[int, Curve], layout: VariableLayout, items: Iterator[Rows]
) -> list[Sums]:
    sums = Sums()
    for rows in (piece for item in items for piece in item.pieces(_PIECE)):
        counts = np.ones(len(rows)) * layout.weights(rows).frequency
        for row, curve in curves.items():
            sums.add(str(row), curve.columns(rows.number(row)) @ counts)
    return [sums]


def _means(
    curves: Mapping[int, Curve], layout: VariableLayout, survey: Survey, store: Store
) -> dict[int, np.ndarray]:
    """The mean of each column of each curve, with rows repeated by their frequencies."""
    totals = {
        row: curve.columns(survey.values[row].values) @ survey.values[row].counts
        for row, curve in curves.items()
        if row in survey.values
    }
    if others := {row: curve for row, curve in curves.items() if row not in totals}:
        (sums,) = store.reduce(partial(_sum_columns, others, layout), combine, "Means")
        totals |= {row: sums[str(row)] for row in others}
    return {row: own / own[0] for row, own in totals.items()}  # the first column is 1
