"""A term's coefficients along its levels: the figure of an event study."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastglm.design.levels import Factor
from fastglm.design.matrix import Design, Product
from fastglm.errors import ArgumentError, require, suggestion
from fastglm.expressions import columns, kind_of, unparse
from fastglm.model.checking.figures import COLOURS, new_figure, plain_text
from fastglm.model.state import State
from fastglm.model.tables import critical_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Markers differ as well as colours, so that series can be told apart in black and white.
_MARKERS = "osD^vPXh"
# Numbers are spaced evenly if one gap between them is this many times the usual one. A
# reference that far from all the other levels is a code, such as -1000 for never treated.
_WIDE_GAP = 10
# Up to this many levels each have a tick, and their labels stand upright within this
# many characters in all.
_MOST_TICKS, _MOST_CHARACTERS = 25, 70
# The share of the space between two levels over which the series are spread.
_SPREAD = 0.6


class Series(NamedTuple):
    """Estimates at each level, NaN where there is none, and half their intervals."""

    name: str
    estimates: np.ndarray
    reach: np.ndarray


def _product(design: Design, term: object) -> Product:
    """The product of the term of this name, or of the one term whose factor is this column."""
    drawn = {
        design.formula.terms[p.term].name: p
        for p in design.products
        if p.piece and 1 <= len(p.factors) <= 2 and not p.curves
        if sum(other.term == p.term for other in design.products) == 1
    }
    if not drawn:
        raise ArgumentError(
            "plot_coefficients draws a term with levels, such as i(since, ref=-1), and "
            "this model has none."
        )

    def bare(name: object) -> str:
        return "".join(str(name).split()).replace('"', "'")

    found = [p for name, p in drawn.items() if bare(name) == bare(term)] or [
        p
        for p in drawn.values()
        if term is None or term in columns(design.factors[p.factors[0]].variable.expr)
    ]
    if len(found) != 1:
        hint = "" if found else suggestion(str(term), drawn)
        raise ArgumentError(
            f"Name one of the terms with levels: {', '.join(list(drawn)[:10])}.{hint}"
        )
    return found[0]


def _series(state: State, product: Product, level: float) -> Iterator[Series]:
    """A series for each level of a second factor, and for each class."""
    design, (first, *second) = state.design, product.factors
    values = np.full((2, state.predictor.coefficients.size), np.nan)
    values[:, state.indices] = state.estimates, state.errors
    values[~np.isfinite(values)] = np.nan
    values[1] *= critical_value(state, level)
    classes, names = state.predictor_names, [None]
    cells = values.reshape(2, len(classes), design.width)[..., product.span]
    cells = cells.reshape(2, len(classes), design.factors[first].size, -1)
    groups: list[Any] = design.factors[second[0]].names if second else names
    for (a, outcome), (b, group) in itertools.product(
        *map(enumerate, (classes, groups))
    ):
        if not np.isnan(cells[0, a, :, b]).all():
            name = ", ".join(str(part) for part in (outcome, group) if part is not None)
            yield Series(name, *cells[:, a, :, b])


def _references(design: Design, product: Product) -> np.ndarray:
    """Which levels of the first factor the term leaves out."""
    factor = design.factors[product.factors[0]]
    drops = any(drops for v, drops in product.piece if v.name == factor.variable.name)
    return np.isin(np.arange(factor.size), factor.left_out(drops))


def _positions(factor: Factor, references: np.ndarray) -> tuple[np.ndarray, bool]:
    """Where each level stands, NaN if it is not shown, and whether that is its number."""
    labels, evenly = factor.labels, np.arange(factor.size, dtype=float)
    numeric = kind_of(labels.type) in ("number", "integer") and not labels.null_count
    if not numeric or factor.breaks or factor.pooled or (~references).sum() < 2:
        return evenly, False
    x = np.array(labels.to_pylist(), float)
    estimated = np.sort(x[~references])
    if not np.isfinite(estimated).all():
        return evenly, False
    wide = _WIDE_GAP * np.quantile(np.diff(estimated), 0.5, method="lower")
    shown = (x > estimated[0] - wide) & (x < estimated[-1] + wide)
    if np.diff(estimated).max() >= wide:
        return np.where(shown, np.cumsum(shown), np.nan), False
    return np.where(shown, x, np.nan), True


def _ticks(axis: "Axes", x: np.ndarray, names: list[str], numeric: bool) -> None:
    shown = np.flatnonzero(~np.isnan(x))
    if numeric and sum(len(names[at]) + 1 for at in shown) > _MOST_CHARACTERS:
        ticker = require("matplotlib.ticker", "report")
        whole = bool((x[shown] % 1 == 0).all())
        locator = ticker.MaxNLocator(integer=whole, steps=[1, 2, 5, 10])
        axis.xaxis.set_major_locator(locator)
        axis.ticklabel_format(axis="x", useOffset=False)
        return
    shown = shown[:: -(-len(shown) // _MOST_TICKS)]
    labels = [plain_text(names[at], 20) for at in shown]
    if numeric:
        labels = [label.replace("-", "\N{MINUS SIGN}") for label in labels]
    crowded = len(labels) * max(map(len, labels)) > _MOST_CHARACTERS and not numeric
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axis.set_xticks(x[shown], labels, **(slant if crowded else {}))


def plot_coefficients(state: State, term: str | None, level: float) -> "Figure":
    """See `Model.plot_coefficients`."""
    design = state.design
    product = _product(design, term)
    factor, series = (
        design.factors[product.factors[0]],
        [*_series(state, product, level)],
    )
    name = design.formula.terms[product.term].name
    if not 0 < len(series) <= len(COLOURS):
        raise ArgumentError(
            f"A figure shows from 1 to {len(COLOURS)} series of estimates, and {name} "
            f"has {len(series)}. table() lists them."
        )
    references = _references(design, product)
    x, numeric = _positions(factor, references)
    shown = np.sort(x[~np.isnan(x)])
    gap = np.diff(shown).min() if len(shown) > 1 else 1.0
    figure, (axis,) = new_figure("", 3.6)
    axis.grid(False, axis="x")
    axis.axhline(0, color="0.35", linewidth=0.8)
    base = x[references & ~np.isnan(x)]
    if numeric and len(base) == 1:
        axis.axvline(base[0], color="0.6", linewidth=0.8, linestyle=(0, (4, 3)))
    size = float(np.clip(200 / (len(shown) * len(series)), 2, 4.5))
    handles = []
    for at, (one, colour, marker) in enumerate(zip(series, COLOURS, _MARKERS)):
        places = x + (at - (len(series) - 1) / 2) * _SPREAD * gap / len(series)
        low, high = one.estimates - one.reach, one.estimates + one.reach
        axis.vlines(places, low, high, colour, linewidth=size / 3.5)
        handles += axis.plot(places, one.estimates, marker, color=colour, ms=size)
    edge = COLOURS[0] if len(series) == 1 else "0.2"
    axis.plot(base, 0 * base, "o", color=edge, mfc="white", ms=size, label="reference")
    axis.set_xlim(shown[0] - 0.6 * gap, shown[-1] + 0.6 * gap)
    _ticks(axis, x, factor.names, numeric)
    _label(figure, state, product, level)
    if series[0].name:
        second = [design.factors[at].variable.expr for at in product.factors[1:]]
        figure.legend(
            handles,
            [plain_text(one.name, 20) for one in series],
            title=plain_text(unparse(second[0]), 20) if second else None,
            loc="outside right upper",
            frameon=False,
            fontsize=9,
            title_fontsize=9,
        )
    return figure


def _label(figure: "Figure", state: State, product: Product, level: float) -> None:
    (axis,), variable = figure.axes, state.design.factors[product.factors[0]].variable
    response, link = state.design.formula.response, state.family.link
    outcome = plain_text(", ".join(v.name for v in response), 30)
    effect = f"Effect on {outcome}" + ("" if link == "identity" else f" ({link} scale)")
    if state.covariance:
        effect += f"\nwith {100 * level:g}% confidence interval"
    axis.set_xlabel(plain_text(unparse(variable.expr)), fontsize=10)
    axis.set_ylabel(effect, fontsize=10)
    axis.tick_params(labelsize=9)
