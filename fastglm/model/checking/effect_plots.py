"""A model's effects as matplotlib figures."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastglm.errors import require
from fastglm.expressions import Expr
from fastglm.model import random_effects
from fastglm.model.checking.bins import Bins
from fastglm.model.checking.effects import Effect, Surface, main_effects, surfaces
from fastglm.model.checking.figures import (
    COLOURS,
    PALE,
    across,
    add_legend,
    count_ticks,
    focus,
    ladder,
    new_figure,
    plain_text,
    series_steps,
)
from fastglm.model.checking.interactions import interacting, interaction_effects
from fastglm.model.state import State
from fastglm.model.tables import critical_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A random effect with more levels than this is drawn against their exposure, and of
# those at most `_MOST_DOTS`, evenly by rank, so that the report stays small.
_NAMED_LEVELS, _MOST_DOTS = 30, 2000
# There, this many levels at each extreme are named.
_NAMED_EXTREMES = 3
# An interval this many times as wide as the usual one may run off the plot.
_WIDE = 4
# An axis of ratios reaches at least this far each way, so that a flat curve looks flat.
_LEAST_RATIO = 1.005


def _scale(state: State) -> tuple[str, bool]:
    """What effects are called, and whether they are ratios."""
    family = state.predictor.family
    if family.link == "log":
        return "Ratio of alpha" if state.by_class else "Relativity", True
    if family.link == "logit":
        if state.by_class and family.predictors < len(state.classes):
            return f"Odds ratio against {plain_text(state.classes[0], 20)}", True
        return "Odds ratio", True
    return "Effect" if family.link == "identity" else f"Effect ({family.link})", False


def _bands(effect: Effect, ratio: bool) -> np.ndarray:
    """For each class, the estimates and the ends of their intervals."""
    with np.errstate(all="ignore"):
        low, high = effect.estimates - effect.reach, effect.estimates + effect.reach
        bands = np.stack([effect.estimates, low, high], axis=1)
        bands = np.exp(np.clip(bands, -100, 100) + 0 * bands) if ratio else bands
    return np.where(np.isfinite(bands), bands, np.nan)


def _ratio_scale(axis: "Axes", side: str) -> None:
    """A logarithmic axis with plain numbers."""
    ticker = require("matplotlib.ticker", "report")
    axis.set(**{f"{side}scale": "log"})
    low, high = getattr(axis, f"get_{side}lim")()
    if high / low < 6:
        locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
    else:
        locator = ticker.LogLocator(
            subs=(1, 2, 5) if high / low < 60 else (1,), numticks=6
        )
    line = getattr(axis, f"{side}axis")
    line.set_major_locator(locator)
    line.set_major_formatter(ticker.FormatStrFormatter("%.8g"))
    line.set_minor_locator(ticker.NullLocator())


def _levels(effect: Effect, title: str, label: str, ratio: bool) -> "Figure":
    count = len(effect.classes)
    figure, axis, shown = ladder(title, list(effect.at), effect.exposure, count)
    axis.axvline(float(ratio), color="0.5", linewidth=0.8)
    handles = []
    for band, step, colour in zip(_bands(effect, ratio), series_steps(count), COLOURS):
        (middle, low, high), rows = band[:, shown], np.arange(len(shown)) + step
        axis.hlines(rows, low, high, colour, alpha=0.55, linewidth=1.4)
        handles += axis.plot(middle, rows, "o", color=colour, markersize=3.5)
        for row in rows[np.isnan(middle)]:
            where = axis.get_yaxis_transform()
            style: dict[str, Any] = {
                "size": 7,
                "color": colour,
                "va": "center",
                "style": "italic",
            }
            axis.annotate("no finite estimate", (0.02, row), xycoords=where, **style)
    axis.set_xlabel(label)
    if ratio:
        _ratio_scale(axis, "x")
    add_legend(figure, handles, effect.classes)
    return figure


def _effect_axis(
    axis: "Axes", effect: Effect, label: str, ratio: bool, room: float
) -> None:
    """Label the vertical axis, and fit it to the estimates that are well determined."""
    axis.set_ylabel(label)
    reach = np.nan_to_num(effect.reach, posinf=0)
    usual = np.median(reach[reach > 0]) if reach.any() else 0
    known = reach <= _WIDE * usual
    estimates = np.clip(effect.estimates[known], -100, 100)
    low, high = np.r_[0, estimates - reach[known]], np.r_[0, estimates + reach[known]]
    if limits := focus(low, high, room):
        if ratio:
            low, high = np.exp(np.clip(limits, -100, 100))
            limits = min(low, 1 / _LEAST_RATIO), max(high, _LEAST_RATIO)
        axis.set_ylim(*limits)
    if ratio:
        _ratio_scale(axis, "y")


def _ordered_levels(effect: Effect, title: str, label: str, ratio: bool) -> "Figure":
    figure, (axis,) = new_figure(title, 3.5)
    x, handles = across(axis, effect.at, effect.exposure), []
    axis.axhline(float(ratio), color="0.5", linewidth=0.8)
    steps = series_steps(len(effect.classes)) / 2
    for (middle, low, high), step, colour in zip(_bands(effect, ratio), steps, COLOURS):
        axis.vlines(x + step, low, high, colour, alpha=0.55, linewidth=1.4)
        style: dict[str, Any] = {"color": colour, "markersize": 3.5, "linewidth": 0.8}
        handles += axis.plot(x + step, middle, "o-", **style)
    axis.set_xlabel(plain_text(effect.label or effect.name))
    _effect_axis(axis, effect, label, ratio, 0.3)
    add_legend(figure, handles, effect.classes)
    return figure


def _curve(effect: Effect, title: str, label: str, ratio: bool) -> "Figure":
    grid = {"nrows": 2, "sharex": True, "height_ratios": (4, 1)}
    figure, axes = new_figure(title, 3.5, **({} if effect.edges is None else grid))
    axis, handles = axes[0], []
    axis.axhline(float(ratio), color="0.5", linewidth=0.8)
    for (middle, low, high), colour in zip(_bands(effect, ratio), COLOURS):
        axis.fill_between(effect.at, low, high, color=colour, alpha=0.18, linewidth=0)
        handles += axis.plot(effect.at, middle, color=colour)
    if not np.isfinite(effect.estimates).any():
        axis.annotate("no finite estimate", (0.02, 0.9), xycoords="axes fraction")
    _effect_axis(axis, effect, label, ratio, 0)
    if effect.edges is not None and effect.exposure is not None:
        axes[1].stairs(effect.exposure, effect.edges, fill=True, color=PALE)
        axes[1].set_ylabel("Exposure")
        count_ticks(axes[1].yaxis)
    axes[-1].set_xlabel(plain_text(effect.label or effect.name))
    add_legend(figure, handles, effect.classes)
    return figure


def _map(surface: Surface, label: str, ratio: bool) -> "Figure":
    """A surface in colours that diverge from no effect, beside its uncertainty."""
    ticker = require("matplotlib.ticker", "report")
    title = f"{plain_text(surface.name, 60)} {plain_text(surface.note)}"
    figure, axes = new_figure(title, 3.5, ncols=2, sharey=True)
    # Corners without rows may run far out, so the colours span the better-known part.
    reach = np.nan_to_num(surface.reach)
    known = (reach <= np.median(reach) * 2) & np.isfinite(surface.estimates)
    most = np.abs(surface.estimates[known]).max(initial=0) or 1.0
    widest = reach[known].max(initial=0) * 2 or 1.0
    interval = "95% interval, times or over" if ratio else "95% interval, plus or minus"
    panels = (
        (surface.estimates, np.linspace(-most, most, 22), "RdBu_r", "both", label),
        (reach, np.linspace(0, widest, 13), "Greys", "max", interval),
    )
    axes[1].set_visible(bool(reach.any()))
    for axis, (values, levels, colours, extend, name) in zip(
        axes, panels if reach.any() else panels[:1]
    ):
        axis.grid(visible=False)
        filled = axis.contourf(
            surface.x, surface.y, values, levels, cmap=colours, extend=extend
        )
        bar = figure.colorbar(filled, location="bottom", aspect=25)
        ticks = ticker.MaxNLocator(5).tick_values(levels[0], levels[-1])
        shown = np.exp(np.clip(ticks, -100, 100)) if ratio else ticks
        # Enough digits to tell neighbouring ticks apart, which then stand at those values.
        digits = 2 + ratio * max(math.ceil(-math.log10(ticks[1] - ticks[0])) - 1, 0)
        shown = np.array([float(f"{value:.{digits}g}") for value in shown])
        ticks = np.log(shown) if ratio else shown
        inside = (ticks >= levels[0]) & (ticks <= levels[-1])
        bar.set_ticks(ticks[inside], labels=[f"{value:g}" for value in shown[inside]])
        bar.ax.tick_params(labelsize=8)
        bar.set_label(name, fontsize=8.5)
        axis.set_xlabel(plain_text(surface.labels[0], 30))
    axes[0].set_ylabel(plain_text(surface.labels[1], 30))
    return figure


def _random(state: State, name: str, table: pd.DataFrame) -> "Figure":
    """A random effect's levels by name or, if they are many, against their exposure."""
    label, ratio = _scale(state)
    title, exposure = f"{plain_text(name, 60)} (random)", table["exposure"].to_numpy()
    estimates, errors = table[["estimate", "std_error"]].to_numpy().T[:, None]
    names, reach = list(map(str, table.index)), errors * critical_value(state, 0.95)
    if len(table) <= _NAMED_LEVELS:
        effect = Effect(name, names, [None], estimates, reach, exposure, False)
        return _levels(effect, title, label, ratio)
    order = np.argsort(estimates[0])
    extremes = np.r_[order[:_NAMED_EXTREMES], order[-_NAMED_EXTREMES:]]
    shown = np.union1d(order[:: -(-len(table) // _MOST_DOTS)], extremes)
    count = f"{len(shown):,} of " if len(shown) < len(table) else ""
    figure, (axis,) = new_figure(f"{title}, {count}{len(table):,} levels", 3.5)
    axis.axhline(float(ratio), color="0.5", linewidth=0.8)
    values = np.exp(estimates[0]) if ratio else estimates[0]
    axis.plot(
        exposure[shown], values[shown], "o", color=COLOURS[0], markersize=2.5, alpha=0.5
    )
    for at in extremes:
        style: dict[str, Any] = {
            "textcoords": "offset points",
            "size": 7,
            "va": "center",
        }
        axis.annotate(
            plain_text(names[at], 20), (exposure[at], values[at]), (3, 0), **style
        )
    axis.set(xlabel="Exposure of the level", ylabel=label)
    _ratio_scale(axis, "x")
    if ratio:
        _ratio_scale(axis, "y")
    return figure


def effects(state: State, profiles: Mapping[Expr, Bins]) -> dict[str, "Figure"]:
    """See `Model.plot_effects`."""
    found = (
        *main_effects(state, profiles, interacting(state.design)),
        *interaction_effects(state, profiles),
        *surfaces(state, profiles),
    )
    figures = {}
    for effect in found:
        if isinstance(effect, Surface):
            figures[effect.name] = _map(effect, *_scale(state))
            continue
        title = plain_text(effect.name, 60)
        if effect.interacts:
            title += " (without its other terms)"
        if effect.note:
            title += f"\n{plain_text(effect.note, 75)}"
        named = _ordered_levels if effect.ordered else _levels
        draw = named if isinstance(effect.at, list) else _curve
        figures[effect.name] = draw(effect, title, *_scale(state))
    for name, table in random_effects.by_level(state).items():
        figures[f"({name})" if name in figures else name] = _random(state, name, table)
    return figures
