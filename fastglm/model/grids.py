"""Some of a model's terms at chosen values: the numbers of rating tables and plots."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fastglm.design.formula import Variable
from fastglm.design.layout import ABSORBED, BINNED
from fastglm.design.levels import Factor, encode, encode_together
from fastglm.design.matrix import Design, Product
from fastglm.expressions import Call, Column, Expr, evaluate, numbers
from fastglm.model.state import State

# The most numbers in one slice of a matrix times the covariance.
_SLICE = 2**22


class GridRows(NamedTuple):
    """A row of `matrix` for each point of a grid, in the formula's own columns.

    `levels` has the level of each factor, by its place, or -1 where it has none.
    """

    matrix: sparse.csr_array
    levels: dict[int, np.ndarray]


def expressions(variable: Variable) -> tuple[Expr, ...]:
    """What a variable evaluates on a row: its expression, or the parts of its key."""
    if variable.transform == ABSORBED and isinstance(variable.expr, Call):
        return variable.expr.args
    return (variable.expr,)


def variables_of(design: Design, product: Product) -> list[Variable]:
    """The factors that a product multiplies, and then its numbers."""
    measures = list(design.layout.measures.values())
    places = [*product.numbers, *(at for at, _ in product.curves)]
    factors = [design.factors[at].variable for at in product.factors]
    return factors + [measures[at] for at in places]


def _evaluate(expr: Expr, points: Mapping[Expr, pa.Array]) -> pa.Array:
    if expr in points:
        return points[expr]
    table = {key.name: x for key, x in points.items() if isinstance(key, Column)}
    count = len(next(iter(points.values())))
    return evaluate(expr, pa.record_batch(table or {"": pa.nulls(count)}))


def _levels(factor: Factor, points: Mapping[Expr, pa.Array]) -> np.ndarray:
    variable = factor.variable
    arrays = [_evaluate(part, points) for part in expressions(variable)]
    if variable.transform in BINNED:
        x, breaks = numbers(arrays[0]), np.array(factor.breaks)
        if variable.transform == "qcut":  # its outer bands have no ends
            breaks = np.r_[-np.inf, breaks[1:-1], np.inf]
        bands = breaks.searchsorted(x, "left" if variable.right else "right") - 1
        return factor.codes(pa.array(bands))
    codes, labels, absent = (
        encode_together(arrays)
        if len(arrays) > 1
        else encode(arrays[0], variable.missing_level)
    )
    levels = np.r_[factor.codes(labels), -1][codes]
    return levels if absent is None else np.where(absent, -1, levels)


def grid_rows(
    design: Design,
    products: Sequence[Product],
    points: Mapping[Expr, pa.Array],
    given: Mapping[int, np.ndarray] | None = None,
) -> GridRows:
    """The products' columns where each key of `points` has these values.

    A key is a column, or the whole expression of a variable. A product is zero where
    one of its factors has no level. Factors whose levels are `given` need no points.
    """
    levels = dict(given or {})
    count = len(next(iter((points or levels).values())))
    measures = list(design.layout.measures.values())
    factors = {at for product in products for at in product.factors}
    levels |= {at: _levels(design.factors[at], points) for at in factors - set(levels)}

    def number(at: int) -> np.ndarray:
        return np.array(numbers(_evaluate(measures[at].expr, points)))

    matrix = sparse.csr_array((count, design.width))
    for product in products:
        values, cells = np.ones((1, count)), np.zeros(count, np.intp)
        for at in product.factors:
            cells = cells * design.factors[at].size + np.maximum(levels[at], 0)
            values = values * (levels[at] >= 0)
        for at in product.numbers:
            values = values * number(at)
        for at, curve in product.curves:
            values = (values[:, None] * curve.columns(number(at))).reshape(-1, count)
        places = product.start + cells[:, None] + product.cells * np.arange(len(values))
        starts = np.arange(count + 1) * len(values)
        part = values.T.ravel(), places.ravel(), starts
        matrix += sparse.csr_array(part, matrix.shape)
    return GridRows(matrix, levels)


def less_row(matrix: sparse.csr_array, row: sparse.csr_array) -> sparse.csr_array:
    """Each row of a matrix less one row: the contrasts with it."""
    return matrix - row[np.zeros(matrix.shape[0], np.intp)]


def contrast_errors(
    state: State, contrasts: sparse.csr_array, predictor: int = 0
) -> np.ndarray:
    """The standard error of each row times one predictor's coefficients.

    An aliased column adds nothing, as in a prediction. Only named columns count.
    """
    if state.variances is None:
        return np.full(contrasts.shape[0], np.nan)
    indices = state.design.columns.indices
    used = np.isin(indices, contrasts.indices) & ~np.isin(indices, state.aliased)
    places = np.flatnonzero(used) + predictor * len(indices)
    covariance = state.variances[np.ix_(places, places)]
    own, step = contrasts[:, indices[used]], _SLICE // (len(places) + 1) + 1
    variances = [
        own[at : at + step].multiply(own[at : at + step] @ np.nan_to_num(covariance))
        for at in range(0, own.shape[0], step)
    ]
    variance = np.concatenate([part.sum(axis=1) for part in variances])
    unknown = abs(own) @ np.isnan(covariance.diagonal()) > 0
    return np.where(unknown, np.nan, np.sqrt(np.maximum(variance, 0)))


def moved_columns(state: State) -> tuple[np.ndarray, np.ndarray]:
    """The null space in the formula's columns, and the columns that each row involves.

    They are those of `State.null_space_terms`.
    """
    if not len(state.null_space):
        return np.zeros((0, state.design.width)), np.zeros(
            (0, state.design.width), bool
        )
    directions = state.predictor.basis.to_plain(state.null_space)
    aliased = np.isin(np.arange(state.design.width), state.aliased)
    return directions, (np.abs(directions) > 1) | (aliased & (directions != 0))


def confined_directions(state: State, products: Sequence[Product]) -> np.ndarray:
    """Which rows of the null space involve only these products and the constant."""
    others = np.ones(state.design.width, bool)
    others[np.r_[0, *(product.span for product in products)]] = False
    return np.asarray(~moved_columns(state)[1][:, others].any(axis=1))


def undetermined(
    state: State, products: Sequence[Product], matrix: sparse.csr_array
) -> np.ndarray:
    """The rows that the fit says nothing about, whatever the other terms' values."""
    directions = moved_columns(state)[0][confined_directions(state, products)]
    moves = matrix @ directions.T + directions[:, 0]
    return (np.abs(moves) > 1).any(axis=1)
