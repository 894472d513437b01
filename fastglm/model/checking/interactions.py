"""Interactions as pictures: all the terms that they tie together, over two variables."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from fastglm.design.matrix import Design, Product
from fastglm.expressions import Column, Expr, columns, result_kind
from fastglm.model import grids
from fastglm.model.checking import effects
from fastglm.model.checking.bins import Bins
from fastglm.model.checking.effects import (
    FEW_VALUES,
    GRID,
    MOST_EFFECTS,
    POINTS,
    Effect,
    Surface,
)
from fastglm.model.checking.figures import MOST_CLASSES, MOST_LEVELS
from fastglm.model.state import State
from fastglm.model.tables import critical_value

# A factor, by its place, or what a number is drawn against.
Axis: TypeAlias = int | Expr


class _Scale(NamedTuple):
    """The values along an axis, which have `names` if they are few, and its base value.

    `exposure` and `edges` are those of `Effect`.
    """

    label: str
    values: np.ndarray
    names: list[str] | None
    base: float
    exposure: np.ndarray | None = None
    edges: np.ndarray | None = None
    ordered: bool = True

    def largest(self, most: int) -> "_Scale":
        """The named values with the most exposure, in their order."""
        if self.names is None or len(self.names) <= most:
            return self
        size = np.ones(len(self.names)) if self.exposure is None else self.exposure
        kept = np.sort(np.argsort(-size, kind="stable")[:most])
        return self._replace(
            values=self.values[kept],
            names=[self.names[at] for at in kept],
            exposure=None if self.exposure is None else size[kept],
        )


def _axes(design: Design) -> list[tuple[Product, tuple[Axis, ...]]]:
    """Each parametric product's axes. A factor made from a number goes by that number."""
    measures = list(design.layout.measures)
    products = [p for p in design.products if p.term >= 0 and not p.smooth]
    numbers = [
        [
            effects.number_axis(design, measures[at])
            for at in (*product.numbers, *(at for at, _ in product.curves))
        ]
        for product in products
    ]
    drawn = {axis for own in numbers for axis in own}

    def factor_axis(at: int) -> Axis:
        used = [Column(name) for name in columns(design.factors[at].variable.expr)]
        return used[0] if len(used) == 1 and used[0] in drawn else at

    found = []
    for product, own in zip(products, numbers):
        factors = list(map(factor_axis, product.factors))
        is_factor_first = product.piece[0][0].name in design.layout.factor_rows
        axes = [*factors, *own] if is_factor_first else [*own, *factors]
        found.append((product, tuple(dict.fromkeys(axes))))
    return found


class Interaction(NamedTuple):
    """The `axes` of a term, and all the `products` that share any of them."""

    axes: tuple[Axis, ...]
    products: list[Product]
    others: list[Axis]


def interactions(design: Design) -> Iterator[Interaction]:
    """The interactions that no larger one contains."""
    every = _axes(design)
    crossed = {frozenset(axes): axes for _, axes in every if len(axes) > 1}
    largest = (a for own, a in crossed.items() if not any(own < b for b in crossed))
    for axes in islice(largest, MOST_EFFECTS):
        tied = [(p, own) for p, own in every if not set(own).isdisjoint(axes)]
        others = dict.fromkeys(a for _, own in tied for a in own if a not in axes)
        yield Interaction(axes, [product for product, _ in tied], list(others))


def interacting(design: Design) -> set[int]:
    """The first columns of the products that would mislead if they were drawn alone."""
    every = _axes(design)
    crossed = {axis for _, axes in every if len(axes) > 1 for axis in axes}
    return {product.start for product, axes in every if crossed.intersection(axes)}


def profile_axes(design: Design) -> list[Expr]:
    """The numbers whose exposure the plots show."""
    crossed = (a for own in interactions(design) for a in (*own.axes, *own.others))
    numbers = [axis for axis in crossed if not isinstance(axis, int)]
    return list(dict.fromkeys([*effects.profile_axes(design), *numbers]))


def _scale(design: Design, axis: Axis, profiles: Mapping[Expr, Bins]) -> _Scale | None:
    """An axis's scale, unless it is a number whose range is not known."""
    if isinstance(axis, int):
        factor = design.factors[axis]
        variable = factor.variable
        return _Scale(
            effects.axis_label(variable.expr)
            if variable.transform == "i"
            else variable.name,
            np.arange(factor.size),
            factor.names,
            factor.reference,
            factor.exposure,
            ordered=effects.has_order(factor),
        )
    label, exposure, edges = effects.axis_label(axis), None, None
    is_flag = result_kind(axis, design.layout.kinds) == "boolean"
    fitted = design.layout.column_values.get(label, np.zeros(0))
    ranges = [
        curve.fitted_range
        for name, curve in design.curves.items()
        if curve.fitted_range and design.layout.measures[name].expr == axis
    ]
    if bins := profiles.get(axis):
        x, base, exposure, edges = effects.spread(bins)
    elif is_flag:
        x, base = np.arange(2.0), 0.0
    elif len(x := fitted[~np.isnan(fitted)]):
        base = x[len(x) // 2 if len(x) > FEW_VALUES else 0]
    elif ranges:
        x, base = np.linspace(*ranges[0], POINTS), float(np.mean(ranges[0]))
    else:
        return None
    names = None
    if len(x) <= FEW_VALUES and edges is None:
        names = [str(bool(value)) if is_flag else f"{value:.15g}" for value in x]
    return _Scale(label, x, names, base, exposure, edges)


def _on_grid(
    state: State,
    products: Sequence[Product],
    scales: Mapping[Axis, _Scale],
    across: Axis,
    down: Axis,
) -> tuple[np.ndarray, np.ndarray]:
    """By predictor and then by the two axes, the effects against the base, and their reach."""
    mesh = dict(
        zip((across, down), np.meshgrid(scales[across].values, scales[down].values))
    )
    shape = mesh[across].shape
    values = {  # the base comes last
        axis: np.r_[np.broadcast_to(mesh.get(axis, scale.base), shape).flat, scale.base]
        for axis, scale in scales.items()
    }
    levels = {a: x.astype(int) for a, x in values.items() if isinstance(a, int)}
    points = {a: pa.array(x) for a, x in values.items() if not isinstance(a, int)}
    matrix = grids.grid_rows(state.design, products, points, levels).matrix
    contrasts = grids.less_row(matrix[:-1], matrix[-1:])
    estimates = (contrasts @ state.plain.T).T
    estimates[:, grids.undetermined(state, products, matrix[:-1])] = np.nan
    separated = np.array(list(state.separated), int) % state.design.width
    estimates[:, abs(contrasts[:, separated]).sum(axis=1) > 0] = np.nan
    errors = [grids.contrast_errors(state, contrasts, k) for k in range(len(estimates))]
    reach = np.array(errors) * critical_value(state, 0.95)
    return estimates.reshape(-1, *shape), reach.reshape(-1, *shape)


def _held(scale: _Scale) -> str:
    if scale.names is None:
        return f"{scale.label} = {scale.base:.4g}"
    return f"{scale.label} = {scale.names[int(np.argmax(scale.values == scale.base))]}"


def _pictures(
    state: State, found: Interaction, scales: dict[Axis, _Scale]
) -> Iterator[Effect | Surface]:
    """Curves or levels of one variable for each level of another, or else a map."""
    name = ":".join(scales[axis].label for axis in found.axes)
    across, down, *rest = sorted(
        found.axes, key=lambda axis: -len(scales[axis].names or range(2**32))
    )
    held = [_held(scales[axis]) for axis in (*rest, *found.others)]
    notes = [f"at {', '.join(held)}"] if held else []
    for axis, most in ((across, MOST_LEVELS), (down, MOST_CLASSES)):
        scale = scales[axis]
        if scales[down].names is None:
            low, high = scale.values[[0, -1]]
            scales[axis] = scale._replace(values=np.linspace(low, high, GRID))
        elif len(scale.names or ()) > most:
            scales[axis] = scale.largest(most)
            notes.append(f"the {most} largest levels of {scale.label}")
    with np.errstate(all="ignore"):
        estimates, reach = _on_grid(state, found.products, scales, across, down)
    x, y, note = scales[across], scales[down], "; ".join(notes)
    for of, values, widths in zip(
        state.predictor_names[:MOST_CLASSES], estimates, reach
    ):
        own = name if of is None else f"{name}, class {of}"
        if y.names is None:
            yield Surface(
                own, (x.label, y.label), x.values, y.values, values, widths, note
            )
            continue
        yield Effect(
            own,
            x.names or x.values,
            [
                f"{y.label} = {level}" if len(y.label) < 9 else level
                for level in y.names
            ],
            values,
            widths,
            x.exposure,
            False,
            x.edges,
            x.label,
            x.ordered,
            note,
        )


def interaction_effects(
    state: State, profiles: Mapping[Expr, Bins]
) -> Iterator[Effect | Surface]:
    """Each interaction with its main effects, against the references and the medians."""
    for found in interactions(state.design):
        axes = (*found.axes, *found.others)
        scales = {a: own for a in axes if (own := _scale(state.design, a, profiles))}
        if len(scales) == len(axes):
            yield from _pictures(state, found, scales)
