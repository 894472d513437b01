"""Each variable's main effect on the link scale, with its interval and exposure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fastglm.design.matrix import Design, Product
from fastglm.expressions import Column, Expr, columns, evaluate, numbers, unparse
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


def _axis(design: Design, name: str) -> Expr:
    """What a number is drawn against: its one numeric column, or itself."""
    expr, kinds = design.layout.measures[name].expr, design.layout.kinds
    used = columns(expr)
    plain = len(used) == 1 and kinds[used[0]] in ("number", "integer")
    return Column(used[0]) if plain else expr


def number_axes(design: Design) -> dict[Expr, list[Product]]:
    """The numbers that have an effect of their own, each with its products."""
    found: dict[Expr, list[Product]] = {}
    for product in design.products:
        if product.piece and not product.factors:
            axis, *others = {_axis(design, v.name) for v, _ in product.piece}
            if not others:
                found.setdefault(axis, []).append(product)
    return dict(list(found.items())[:MOST_EFFECTS])


def _interacts(design: Design, expr: Expr, own: list[Product]) -> bool:
    used, terms = set(columns(expr)), {product.term for product in own}
    return any(
        used.intersection(columns(part))
        for at, term in enumerate(design.formula.terms)
        if at not in terms
        for variable in term.variables
        for part in filter(None, (variable.expr, variable.times))
    )


def _factor_effects(state: State) -> Iterator[Effect]:
    design = state.design
    values = np.zeros((2, state.predictor.coefficients.size))
    values[:, state.indices] = state.estimates, state.errors
    estimates, errors = values.reshape(2, -1, design.width)
    alone = [p for p in design.products if len(p.piece) == 1 and p.factors]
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
        )


def _columns(
    design: Design, axis: Expr, products: list[Product], x: np.ndarray
) -> np.ndarray:
    """The products' columns where the axis is `x`, as the rows of the result."""
    found, layout = [], design.layout
    for product in products:
        part = np.ones((1, len(x)))
        for variable, _ in product.piece:
            expr, value = layout.measures[variable.name].expr, x
            if isinstance(axis, Column) and expr != axis:
                table = pa.record_batch({axis.name: wrap(x)})
                value = numbers(evaluate(expr, table)).copy()
            curve = design.curves.get(variable.name)
            more = curve.columns(value) if curve else value[None]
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
    order = np.argsort(names)
    own, weights = order[names[order].searchsorted(indices[named])], weights[named]
    estimates, variances = [], []
    for start in range(0, len(state.indices), len(names)):
        at = start + own
        estimates.append(state.estimates[at] @ weights)
        cov = np.nan if state.variances is None else state.variances[np.ix_(at, at)]
        cov = np.broadcast_to(cov, (len(at), len(at)))
        variances.append(np.einsum("ig,ig->g", cov @ weights, weights))
    return np.array(estimates), np.sqrt(variances) * critical_value(state, 0.95)


def _spread(
    bins: Bins, whole: bool
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray | None]:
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
    if whole:  # each bar takes as many whole numbers as the next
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
        if variable.transform in ("bs", "cr") and variable.expr == axis:
            curve = design.curves[variable.name]
            return curve.starts[0] + curve.unit * np.linspace(0, 1, POINTS)
    return None


def _number_effects(state: State, profiles: Mapping[Expr, Bins]) -> Iterator[Effect]:
    design = state.design
    for axis, products in number_axes(design).items():
        exposure = edges = None
        if bins := profiles.get(axis):
            values = key_floats(np.r_[bins.low, bins.high])
            x, base, exposure, edges = _spread(bins, bool((values % 1 == 0).all()))
        elif (knots := _knots(design, axis, products)) is not None:
            x, base = knots, knots[POINTS // 2]
        else:
            continue
        indices = np.r_[tuple(product.span for product in products)]
        with np.errstate(all="ignore"):
            matrix = _columns(design, axis, products, np.r_[base, x])
            found = _combined(state, indices, matrix[:, 1:] - matrix[:, :1])
        yield Effect(
            axis.name if isinstance(axis, Column) else unparse(axis),
            [f"{value:.15g}" for value in x] if bins and edges is None else x,
            state.predictor_names,
            *found,
            exposure,
            _interacts(design, axis, products),
            edges,
        )


def main_effects(state: State, profiles: Mapping[Expr, Bins]) -> list[Effect]:
    """The effects of the numbers, given the exposure by each, then of the factors."""
    return [*_number_effects(state, profiles), *_factor_effects(state)]
