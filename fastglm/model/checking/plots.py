"""Effects, lift, calibration and groups as matplotlib figures, without pyplot."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastglm.errors import require
from fastglm.expressions import Expr
from fastglm.model.checking.bins import Bins
from fastglm.model.checking.effects import Effect, Surface, main_effects, surfaces
from fastglm.model.state import State

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A figure shows this many levels, those with the most exposure, and this many classes.
MOST_LEVELS, MOST_CLASSES, LABEL_LENGTH = 200, 8, 44
COLOURS = (
    *("#1f5fa8", "#d9631e", "#2a8a5c", "#a03a8f"),
    *("#8a6d1f", "#1a9bb0", "#c23b3b", "#555555"),
)
PALE, WIDTH = "#c9d1da", 6.0
# A figure taller than this is twice as wide, with room for longer names.
TALL = 7.0


def number(value: float) -> str:
    """A number to read, with separators and about five digits."""
    if math.isnan(value):
        return "NA"
    if abs(value) < 1e15 and (abs(value) >= 1e4 or value == round(value)):
        return f"{value + 0.0:,.0f}"
    return f"{value:.5g}"


def _text(value: object, length: int = LABEL_LENGTH) -> str:
    """Users' text on one short line, which matplotlib will not read as mathematics."""
    text = "".join(c if c.isprintable() else " " for c in str(value))
    if len(text) > length:  # long names tend to differ at their ends
        text = f"{text[: length // 2]}…{text[1 - length // 2 :]}"
    return text.replace("$", r"\$")


def _figure(title: str, height: float, **grid: Any) -> tuple["Figure", list["Axes"]]:
    module = require("matplotlib.figure", "report")
    figure = module.Figure(
        (WIDTH * (1 + (height > TALL)), height), layout="constrained"
    )
    figure.suptitle(title, x=0.01, ha="left", fontsize=10, fontweight="bold")
    axes = list(figure.subplots(squeeze=False, **grid).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.spines[["bottom", "left"]].set_color("0.6")
        axis.tick_params(labelsize=8, color="0.6")
        axis.set_axisbelow(True)
        axis.grid(color="0.93")
        for side in (axis.xaxis, axis.yaxis):
            side.label.set_fontsize(8.5)
            side.get_offset_text().set_fontsize(8)
    return figure, axes


def _legend(figure: "Figure", handles: Sequence[Any], names: Sequence[Any]) -> None:
    if names[0] is not None:
        place: Any = (
            "outside upper right"
            if figure.get_figheight() > TALL
            else "outside lower center"
        )
        labels = [_text(name, 20) for name in names[: len(handles)]]
        figure.legend(handles, labels, loc=place, ncols=4, frameon=False, fontsize=8)


def _count_ticks(side: Any) -> None:
    ticker = require("matplotlib.ticker", "report")
    side.set_major_locator(ticker.MaxNLocator(2))
    side.set_major_formatter(
        lambda x, _: ticker.EngFormatter(sep="")(x) if x >= 1 else f"{x:g}"
    )


def _ladder(
    title: str, names: Sequence[Any], exposure: np.ndarray, series: int
) -> tuple["Figure", "Axes", np.ndarray]:
    """A row for each level, beside its exposure, and the places of the levels shown."""
    shown = np.sort(np.argsort(-exposure, kind="stable")[:MOST_LEVELS])
    if len(shown) < len(names):
        title += f"\nThe {len(shown)} of {len(names):,} levels with the most exposure"
    elif len(shown) > 25:
        title += f", {len(shown)} levels"
    series = min(series, MOST_CLASSES)
    height = 1.2 + len(shown) * (0.11 + 0.05 * series) + 0.3 * (series > 1)
    figure, (main, bars) = _figure(
        title, max(height, 1.9), ncols=2, width_ratios=(4, 1)
    )
    rows, length = np.arange(len(shown)), LABEL_LENGTH * (1 + (height > TALL))
    main.set_yticks(rows, [_text(names[at], length) for at in shown])
    bars.barh(rows, exposure[shown], 0.7, color=PALE)
    bars.set(xlabel="Exposure", yticks=[])
    _count_ticks(bars.xaxis)
    for axis in (main, bars):
        axis.set_ylim(len(shown) - 0.4, -0.6)
        axis.tick_params(axis="x", which="both", labeltop=height > TALL)
        axis.xaxis.set_label_position("top" if height > TALL else "bottom")
    return figure, main, shown


def _steps(count: int) -> np.ndarray:
    """How far each of some series stands from the middle of a level's row."""
    count = min(count, MOST_CLASSES)
    return (np.arange(count) - (count - 1) / 2) * 0.7 / count


def _scale(state: State) -> tuple[str, bool]:
    """What effects are called, and whether they are ratios."""
    family = state.predictor.family
    if family.link == "log":
        return "Ratio of alpha" if state.by_class else "Relativity", True
    if family.link == "logit":
        if state.by_class and family.predictors < len(state.classes):
            return f"Odds ratio against {_text(state.classes[0], 20)}", True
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
    assert effect.exposure is not None
    count = len(effect.classes)
    figure, axis, shown = _ladder(title, list(effect.at), effect.exposure, count)
    axis.axvline(float(ratio), color="0.5", linewidth=0.8)
    handles = []
    for band, step, colour in zip(_bands(effect, ratio), _steps(count), COLOURS):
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
    _legend(figure, handles, effect.classes)
    return figure


def _curve(effect: Effect, title: str, label: str, ratio: bool) -> "Figure":
    grid = {"nrows": 2, "sharex": True, "height_ratios": (4, 1)}
    figure, axes = _figure(title, 3.5, **({} if effect.edges is None else grid))
    axis, handles = axes[0], []
    axis.axhline(float(ratio), color="0.5", linewidth=0.8)
    for (middle, low, high), colour in zip(_bands(effect, ratio), COLOURS):
        axis.fill_between(effect.at, low, high, color=colour, alpha=0.18, linewidth=0)
        handles += axis.plot(effect.at, middle, color=colour)
    if not np.isfinite(effect.estimates).any():
        axis.annotate("no finite estimate", (0.02, 0.9), xycoords="axes fraction")
    axis.set_ylabel(label)
    if ratio:
        _ratio_scale(axis, "y")
    if effect.edges is not None and effect.exposure is not None:
        axes[1].stairs(effect.exposure, effect.edges, fill=True, color=PALE)
        axes[1].set_ylabel("Exposure")
        _count_ticks(axes[1].yaxis)
    axes[-1].set_xlabel(_text(effect.label or effect.name))
    _legend(figure, handles, effect.classes)
    return figure


def _map(surface: Surface, label: str, ratio: bool) -> "Figure":
    """A surface in colours that diverge from no effect, beside its uncertainty."""
    ticker = require("matplotlib.ticker", "report")
    title = f"{_text(surface.name, 60)} {_text(surface.note)}"
    figure, axes = _figure(title, 3.5, ncols=2, sharey=True)
    # Corners without rows may run far out, so the colours span the better-known part.
    known = surface.reach <= np.nanmedian(surface.reach) * 2
    most = np.abs(surface.estimates[known]).max(initial=0) or 1.0
    widest = surface.reach[known].max(initial=0) * 2 or 1.0
    interval = "95% interval, times or over" if ratio else "95% interval, plus or minus"
    panels = (
        (surface.estimates, np.linspace(-most, most, 22), "RdBu_r", "both", label),
        (surface.reach, np.linspace(0, widest, 13), "Greys", "max", interval),
    )
    for axis, (values, levels, colours, extend, name) in zip(axes, panels):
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
        axis.set_xlabel(_text(surface.labels[0], 30))
    axes[0].set_ylabel(_text(surface.labels[1], 30))
    return figure


def effects(state: State, profiles: Mapping[Expr, Bins]) -> dict[str, "Figure"]:
    """See `Model.plot_effects`."""
    figures = {}
    for effect in main_effects(state, profiles):
        title = _text(effect.name, 60)
        if effect.interacts:
            title += " (without its other terms)"
        draw = _levels if isinstance(effect.at, list) else _curve
        figures[effect.name] = draw(effect, title, *_scale(state))
    for surface in surfaces(state, profiles):
        figures[surface.name] = _map(surface, *_scale(state))
    return figures


def _by_class(table: pd.DataFrame) -> tuple[list[Any], list[pd.DataFrame]]:
    if table.index.nlevels == 1:
        return [None], [table]
    classes = table.index.get_level_values(0)
    names = list(classes.unique()[:MOST_CLASSES])
    return names, [table[classes == name].droplevel(0) for name in names]


def _pair(
    figure: "Figure", lines: list[tuple[Any, ...]], names: list[Any], note: str
) -> None:
    """Name the observed and the predicted series, or else the classes."""
    if len(lines) == 1:
        _legend(figure, lines[0], ["Observed", "Predicted"])
    else:
        _legend(figure, [observed for observed, _ in lines], names)
        figure.axes[0].set_title(note, loc="left", fontsize=8)


def lift(table: pd.DataFrame) -> "Figure":
    """See `Evaluation.plot_lift`."""
    figure, (axis,) = _figure("Lift", 3.5)
    (names, parts), lines = _by_class(table), []
    for part, colour in zip(parts, COLOURS):
        (dots,) = axis.plot(part.index, part["observed"], "o", color=colour)
        other = colour if len(parts) > 1 else COLOURS[1]
        style: dict[str, Any] = {"color": other, "marker": "_", "zorder": 1.9}
        lines.append((dots, *axis.plot(part.index, part["predicted"], **style)))
    axis.set(
        xticks=range(1, max(map(len, parts)) + 1),
        xlabel="Groups of about equal exposure, by predicted rate",
        ylabel="Response per unit of exposure",
    )
    _pair(figure, lines, names, "Dots are observed, and lines predicted")
    return figure


def calibration(table: pd.DataFrame) -> "Figure":
    """See `Evaluation.plot_calibration`."""
    figure, (axis,) = _figure("Calibration", 3.5)
    (names, parts), handles = _by_class(table), []
    for part, colour in zip(parts, COLOURS):
        x, sizes = part["predicted"], 6 + 90 * part["exposure"] / part["exposure"].max()
        axis.plot(x, x, color="0.5", linewidth=0.8, zorder=0.9)
        dots = axis.scatter(x, part["observed"], sizes, colour, alpha=0.8, linewidths=0)
        handles.append(dots)
    axis.set(xlabel="Predicted (larger dots have more exposure)", ylabel="Observed")
    _legend(figure, handles, names)
    return figure


def groups(table: pd.DataFrame, column: str) -> "Figure":
    """See `Evaluation.plot_by`."""
    (names, parts), lines = _by_class(table), []
    title = f"Actual and expected by {_text(column)}"
    exposure = parts[0]["exposure"].to_numpy()
    figure, axis, shown = _ladder(title, list(parts[0].index), exposure, len(parts))
    for part, step, colour in zip(parts, _steps(len(parts)), COLOURS):
        part, rows = part.iloc[shown], np.arange(len(shown)) + step
        axis.hlines(rows, part["observed"], part["predicted"], PALE)
        (dots,) = axis.plot(part["observed"], rows, "o", color=colour, markersize=3.5)
        other = colour if len(parts) > 1 else COLOURS[1]
        style: dict[str, Any] = {
            "color": other,
            "markersize": 7,
            "markeredgewidth": 1.5,
        }
        lines.append((dots, *axis.plot(part["predicted"], rows, "|", **style)))
    axis.set_xlabel("Response per unit of exposure")
    _pair(figure, lines, names, "Dots are observed, and ticks predicted")
    return figure
