"""Each variable's main effect on the link scale, with its interval and exposure."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.design.formula import Variable
from fastglm.design.levels import Factor
from fastglm.design.matrix import Design, Product
from fastglm.expressions import (
    Column,
    Expr,
    columns,
    evaluate,
    kind_of,
    numbers,
    unparse,
)
from fastglm.expressions.arrays import wrap
from fastglm.model.checking.bins import Bins, key_floats
from fastglm.model.state import State
from fastglm.model.tables import critical_value

# Effects are drawn for this many numbers, and this many factors.
MOST_EFFECTS = 24
# A number with at most `FEW_VALUES` is drawn at those; others at `POINTS`, over `BARS`.
FEW_VALUES, POINTS, BARS = 12, 161, 40
# The share of the exposure that a curve leaves out at each end.
TAIL = 0.001
# The points along each side of a surface, and the curves of a smooth's levels in a figure.
GRID, CURVES_TOGETHER = 61, 4


@dataclass(frozen=True, eq=False)
class Effect:
    """A variable's effect at some levels or numbers, with a row for each of `classes`.

    `reach` is half the 95% interval. `exposure` belongs to each level, or else to the
    intervals between `edges`. `interacts` says that other terms hold the variable too.
    """

    name: str
    at: list[str] | np.ndarray
    classes: list[Any]
    estimates: np.ndarray
    reach: np.ndarray
    exposure: np.ndarray | None
    interacts: bool
    edges: np.ndarray | None = None
    label: str | None = None  # Of the axis, where that is not the `name`.
    ordered: bool = True  # Whether the levels have an order.
    note: str = ""


def number_axis(design: Design, name: str) -> Expr:
    """What a number is drawn against: its one numeric column, or itself."""
    expr, kinds = design.layout.measures[name].expr, design.layout.kinds
    used = columns(expr)
    plain = len(used) == 1 and kinds[used[0]] in ("number", "integer")
    return Column(used[0]) if plain else expr


class Surface(NamedTuple):
    """A `te()` over a grid of its first two margins, with a row for each value of `y`.

    `reach` is half the 95% interval. `note` says where any third margin is held.
    """

    name: str
    labels: tuple[str, str]
    x: np.ndarray
    y: np.ndarray
    estimates: np.ndarray
    reach: np.ndarray
    note: str


def number_axes(design: Design) -> dict[Expr, list[Product]]:
    """The numbers that have an effect of their own, each with its products."""
    found: dict[Expr, list[Product]] = {}
    for product in design.products:
        if product.piece and not product.factors and product.smooth != "te":
            axis, *others = {number_axis(design, v.name) for v, _ in product.piece}
            if not others:
                found.setdefault(axis, []).append(product)
    return dict(list(found.items())[:MOST_EFFECTS])


def profile_axes(design: Design) -> list[Expr]:
    """The numbers whose exposure the plots show."""
    smooths = [product for product in design.products if product.smooth][:MOST_EFFECTS]
    axes = (number_axis(design, v.name) for own in smooths for v in _margins(own))
    return list(dict.fromkeys([*number_axes(design), *axes]))


def _margins(smooth: Product) -> list[Variable]:
    """The variables of a smooth's curves, without its `by=`."""
    return [variable for variable, _ in smooth.piece[: len(smooth.curves)]]


def has_order(factor: Factor) -> bool:
    """Whether a factor's levels are bands, numbers or in a given order."""
    is_number = kind_of(factor.labels.type) in ("number", "integer")
    return bool(factor.variable.levels) or (is_number and not factor.merges)


def axis_label(axis: Expr) -> str:
    """The name of what a number is drawn against."""
    return axis.name if isinstance(axis, Column) else unparse(axis)


def _interacts(design: Design, expr: Expr, own: list[Product]) -> bool:
    used, terms = set(columns(expr)), {product.term for product in own}
    return any(
        used.intersection(columns(part))
        for at, term in enumerate(design.formula.terms)
        if at not in terms
        for variable in term.variables
        for part in filter(None, (variable.expr, variable.times))
    )


def _factor_effects(state: State, hidden: Collection[int]) -> Iterator[Effect]:
    design = state.design
    values = np.zeros((2, state.predictor.coefficients.size))
    values[:, state.indices] = state.estimates, state.errors
    estimates, errors = values.reshape(2, -1, design.width)
    alone = [p for p in design.products if len(p.piece) == 1 and p.factors]
    alone = [p for p in alone if p.term >= 0 and p.start not in hidden]
    for product in alone[:MOST_EFFECTS]:
        factor = design.factors[product.factors[0]]
        yield Effect(
            factor.variable.name,
            factor.names,
            state.predictor_names,
            estimates[:, product.span],
            errors[:, product.span] * critical_value(state, 0.95),
            factor.exposure,
            _interacts(design, factor.variable.expr, [product]),
            ordered=has_order(factor),
        )


def _variable_columns(
    design: Design, variable: Variable, axis: Expr, x: np.ndarray
) -> np.ndarray:
    """A variable's columns where the axis is `x`, as the rows of the result."""
    expr = design.layout.measures[variable.name].expr
    if isinstance(axis, Column) and expr != axis:
        x = numbers(evaluate(expr, pa.record_batch({axis.name: wrap(x)}))).copy()
    curve = design.curves.get(variable.name)
    return curve.columns(x) if curve else x[None]


def _columns(
    design: Design, axis: Expr, products: list[Product], x: np.ndarray
) -> np.ndarray:
    """The products' columns where the axis is `x`, as the rows of the result."""
    found = []
    for product in products:
        part = np.ones((1, len(x)))
        for variable, _ in product.piece:
            more = _variable_columns(design, variable, axis, x)
            part = (part[:, None] * more).reshape(-1, len(x))
        found.append(part)
    return np.vstack(found)


def _combined(
    state: State, indices: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Combinations of the coefficients at some places of a block, and their reach."""
    names = state.design.columns.indices
    # An aliased column adds nothing to a prediction, unless it is all that there is.
    named = np.isin(indices, names)
    if (kept := named & ~np.isin(indices, state.aliased)).any():
        named = kept
    own, weights = state.positions(indices[named]), weights[named]
    estimates, variances = [], []
    for start in range(0, len(state.indices), len(names)):
        at = start + own
        estimates.append(state.estimates[at] @ weights)
        cov = np.nan if state.variances is None else state.variances[np.ix_(at, at)]
        cov = np.broadcast_to(cov, (len(at), len(at)))
        variances.append(np.einsum("ig,ig->g", cov @ weights, weights))
    # Where a monotone curve is flat, rounding can take its variance below zero.
    errors = np.sqrt(np.maximum(variances, 0))
    return np.array(estimates), errors * critical_value(state, 0.95)


def spread(bins: Bins) -> tuple[np.ndarray, float, np.ndarray, np.ndarray | None]:
    """The numbers to draw, their median, and the exposure with its bars' edges."""
    low, high, (exposure,) = key_floats(bins.low), key_floats(bins.high), bins.sums
    total = np.cumsum(exposure)
    first, middle, last = total[:-1].searchsorted(
        total[-1] * np.array([TAIL, 0.5, 1 - TAIL])
    )
    if len(bins) <= FEW_VALUES:
        return low, low[0], exposure, None
    if first == last:
        first, last = 0, len(bins) - 1
    start, stop = low[first], high[last]
    x, edges = np.linspace(start, stop, POINTS), np.linspace(start, stop, BARS + 1)
    if not (np.r_[low, high] % 1).any():
        # Each bar takes as many whole numbers as the next.
        step = np.ceil((stop - start + 1) / (2 * BARS))
        count = np.ceil((stop - start + 1) / step)
        x, edges = np.unique(np.rint(x)), start - 0.5 + step * np.arange(count + 1)
    ends, below = np.c_[low, high].ravel(), np.c_[total - exposure, total].ravel()
    cumulative = np.interp(
        np.r_[np.nextafter(edges[0], -np.inf), edges[1:]], ends, below
    )
    return x, low[middle], np.diff(cumulative), edges


def _knots(design: Design, axis: Expr, products: list[Product]) -> np.ndarray | None:
    """The range of the rows fitted, if a spline of the axis has kept it."""
    for variable, _ in (pair for product in products for pair in product.piece):
        if variable.transform in ("bs", "cr", "s") and variable.expr == axis:
            curve = design.curves[variable.name]
            return curve.starts[0] + curve.unit * np.linspace(0, 1, POINTS)
    return None


def _number_effects(
    state: State, profiles: Mapping[Expr, Bins], hidden: Collection[int]
) -> Iterator[Effect]:
    design = state.design
    for axis, products in number_axes(design).items():
        if any(product.start in hidden for product in products):
            continue
        exposure = edges = None
        if len(products) == 1 and products[0].smooth and len(products[0].piece) == 1:
            yield from _smooth_effects(state, products[0], profiles)
            continue
        if bins := profiles.get(axis):
            x, base, exposure, edges = spread(bins)
        elif (knots := _knots(design, axis, products)) is not None:
            x, base = knots, knots[POINTS // 2]
        else:
            continue
        indices = np.r_[tuple(product.span for product in products)]
        with np.errstate(all="ignore"):
            matrix = _columns(design, axis, products, np.r_[base, x])
            found = _combined(state, indices, matrix[:, 1:] - matrix[:, :1])
        yield Effect(
            axis_label(axis),
            [f"{value:.15g}" for value in x] if bins and edges is None else x,
            state.predictor_names,
            *found,
            exposure,
            _interacts(design, axis, products),
            edges,
        )


def _smooth_axis(
    design: Design, variable: Variable, profiles: Mapping[Expr, Bins], points: int
) -> tuple[Expr, np.ndarray, np.ndarray | None, np.ndarray | None]:
    """What a smooth is drawn against and where, and the exposure with its bars' edges.

    Without a profile, it is drawn over the range fitted, against its own expression.
    """
    axis = number_axis(design, variable.name)
    if not (bins := profiles.get(axis)):
        low, high = design.curves[variable.name].fitted_range or (0, 1)
        axis = axis if variable.cyclic else variable.expr
        return axis, np.linspace(low, high, points), None, None
    x, _, exposure, edges = spread(bins)
    if edges is None:  # a bar for each of a few values, with none between them
        half = 0.3 * np.diff(x).min(initial=np.ptp(x) or 1)
        edges = np.c_[x - half, x + half].ravel()
        exposure = np.c_[exposure, 0 * exposure].ravel()[:-1]
    return axis, np.linspace(x[0], x[-1], points), exposure, edges


def _smooth_effects(
    state: State, product: Product, profiles: Mapping[Expr, Bins]
) -> Iterator[Effect]:
    """An `s()` as it was fitted, summing to zero, with its levels a few to a figure."""
    design, (variable,) = state.design, _margins(product)
    axis, x, exposure, edges = _smooth_axis(design, variable, profiles, POINTS)
    alone = len(product.piece) == 1
    levels: list[Any] = [None]
    if product.factors:
        levels = design.factors[product.factors[0]].names
    cells = np.r_[product.span].reshape(-1, product.cells).T
    for start in range(0, min(len(levels), MOST_EFFECTS), CURVES_TOGETHER):
        shown = slice(start, start + CURVES_TOGETHER)
        with np.errstate(all="ignore"):
            matrix = _variable_columns(design, variable, axis, x)
            curves = [_combined(state, columns, matrix) for columns in cells[shown]]
        name = axis_label(axis) if alone else variable.name
        if len(levels) > CURVES_TOGETHER:
            name += f", levels {start + 1} to {start + len(curves)} of {len(levels)}"
        estimates, reach = map(np.vstack, zip(*curves))
        interacts = alone and _interacts(design, axis, [product])
        yield Effect(
            name,
            x,
            levels[shown],
            estimates,
            reach,
            exposure,
            interacts,
            edges,
            axis_label(axis),
        )


def surfaces(state: State, profiles: Mapping[Expr, Bins]) -> Iterator[Surface]:
    """Each `te()` as it was fitted, summing to zero over the rows."""
    design = state.design
    for product in [p for p in design.products if p.smooth == "te"][:MOST_EFFECTS]:
        labels, grids, matrix, note = [], [], np.ones((1, 1)), ""
        for at, variable in enumerate(_margins(product)):
            axis, x, _, _ = _smooth_axis(design, variable, profiles, GRID)
            if at == 2:
                x = x[GRID // 2 :][:1]
                note = f"at {axis_label(axis)} = {x[0]:.4g}"
            labels.append(axis_label(axis))
            grids.append(x)
            with np.errstate(all="ignore"):
                matrix = np.kron(matrix, _variable_columns(design, variable, axis, x))
        (smooth,) = (
            own for own in state.smooths if own.name == product.piece[0][0].name
        )
        matrix = matrix[smooth.columns - product.start] - smooth.means[:, None]
        found = _combined(state, smooth.columns, matrix)
        estimates, reach = (values.reshape(GRID, GRID).T for values in found)
        yield Surface(
            smooth.name,
            (labels[0], labels[1]),
            grids[0],
            grids[1],
            estimates,
            reach,
            note,
        )


def main_effects(
    state: State, profiles: Mapping[Expr, Bins], hidden: Collection[int] = ()
) -> list[Effect]:
    """The effects of the numbers, given the exposure by each, then of the factors.

    `hidden` has the first columns of the products to leave out.
    """
    design, effects = state.design, list(_number_effects(state, profiles, hidden))
    varying = [p for p in design.products if p.smooth == "s" and len(p.piece) > 1]
    for product in varying[:MOST_EFFECTS]:
        effects += _smooth_effects(state, product, profiles)
    return [*effects, *_factor_effects(state, hidden)]
