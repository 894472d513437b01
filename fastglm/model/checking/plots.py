"""Observed against predicted rates as matplotlib figures: lift, calibration and groups."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastglm.design.levels import MISSING, OTHER
from fastglm.errors import ArgumentError
from fastglm.model.checking.figures import (
    COLOURS,
    MOST_CLASSES,
    across,
    add_legend,
    focus,
    ladder,
    new_figure,
    plain_text,
    series_steps,
)
from fastglm.model.checking.keys import OUTSIDE, ByName, spelled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RATE = "Response per unit of exposure"
# A table by several columns has at most this many panels, those with the most exposure.
MOST_PANELS = 6
# A group with under this share of the usual group's exposure is faint, and may lie off the plot.
_THIN = 0.1


def _by_class(
    table: pd.DataFrame, keys: int = 1
) -> tuple[list[Any], list[pd.DataFrame]]:
    if table.index.nlevels == keys:
        return [None], [table]
    classes = table.index.get_level_values(0)
    names = list(classes.unique()[:MOST_CLASSES])
    return names, [table[classes == name].droplevel(0) for name in names]


def _pair(
    figure: "Figure", lines: list[tuple[Any, ...]], names: list[Any], note: str
) -> None:
    """Name the observed and the predicted series, or else the classes."""
    if len(lines) == 1:
        add_legend(figure, lines[0], ["Observed", "Predicted"][: len(lines[0])])
    else:
        add_legend(figure, [observed for observed, _ in lines], names)
        figure.axes[0].set_title(note, loc="left", fontsize=8)


def lift(table: pd.DataFrame) -> "Figure":
    """See `Evaluation.plot_lift`."""
    figure, (axis,) = new_figure("Lift", 3.5)
    (names, parts), lines = _by_class(table), []
    for part, colour in zip(parts, COLOURS):
        (dots,) = axis.plot(part.index, part["observed"], "o", color=colour)
        other = colour if len(parts) > 1 else COLOURS[1]
        style: dict[str, Any] = {"color": other, "marker": "_", "zorder": 1.9}
        lines.append((dots, *axis.plot(part.index, part["predicted"], **style)))
    axis.set(
        xticks=range(1, max(map(len, parts)) + 1),
        xlabel="Groups of about equal exposure, by predicted rate",
        ylabel=_RATE,
    )
    _pair(figure, lines, names, "Dots are observed, and lines predicted")
    return figure


def calibration(table: pd.DataFrame) -> "Figure":
    """See `Evaluation.plot_calibration`."""
    figure, (axis,) = new_figure("Calibration", 3.5)
    (names, parts), handles = _by_class(table), []
    for part, colour in zip(parts, COLOURS):
        x, sizes = part["predicted"], 6 + 90 * part["exposure"] / part["exposure"].max()
        axis.plot(x, x, color="0.5", linewidth=0.8, zorder=0.9)
        dots = axis.scatter(x, part["observed"], sizes, colour, alpha=0.8, linewidths=0)
        handles.append(dots)
    axis.set(xlabel="Predicted (larger dots have more exposure)", ylabel="Observed")
    add_legend(figure, handles, names)
    return figure


def double_lift(table: pd.DataFrame, names: Sequence[str], by_ratio: bool) -> "Figure":
    """See `Comparison.plot_double_lift`."""
    figure, (axis,) = new_figure("Double lift", 3.8)
    first, second = table["first"], table["second"]
    gaps = second / first if by_ratio else second - first
    x = across(axis, [f"{gap:.3g}" for gap in gaps], table["exposure"].to_numpy())
    handles = axis.plot(x, table["observed"], "o", color="0.15", zorder=3)
    for rates, colour, marker in zip((first, second), COLOURS, "s^"):
        handles += axis.plot(x, rates, color=colour, marker=marker, markersize=3.5)
    rates = table[["observed", "first", "second"]].to_numpy()
    sides = [plain_text(name, 24) for name in names[::-1]]
    gap = (" over " if by_ratio else " less ").join(sides)
    axis.set(xlabel=f"Groups of rows, by {gap}", ylabel=_RATE)
    _limit_rates(axis, focus(rates, rates, 0.6), rates)
    add_legend(figure, handles, ["Observed", *names])
    return figure


def _limit_rates(axis: "Axes", limits: Any, rates: np.ndarray) -> None:
    """Set the vertical limits, which stop at zero if no rate is negative."""
    if limits:
        axis.set_ylim(
            max(limits[0], 0) if np.nanmin(rates) >= 0 else limits[0], limits[1]
        )


def _is_thin(table: pd.DataFrame) -> pd.Series:
    exposure = table["exposure"]
    return exposure < _THIN * (exposure**2).sum() / exposure.sum()


def _along(axis: "Axes", parts: Sequence[pd.DataFrame], ordered: bool) -> list[Any]:
    """Draw each class's groups across a plot, and return its observed and fitted series."""
    names, lines = list(parts[0].index), []
    x = across(axis, names, parts[0]["exposure"].to_numpy())
    apart = np.array(
        [name in (MISSING, OTHER, OUTSIDE) or not ordered for name in names]
    )
    size = 3.5 if len(x) < 60 else 2
    for part, colour in zip(parts, COLOURS):
        series = []
        if "observed" in part:
            alpha: Any = np.where(_is_thin(part), 0.1, 0.4)
            axis.vlines(
                x, part["lower"], part["upper"], colour, alpha=alpha, linewidth=1
            )
            series += axis.plot(x, part["observed"], "o", color=colour, markersize=size)
        if "predicted" in part:
            rates, colour = (
                part["predicted"].to_numpy(),
                colour if parts[1:] else COLOURS[1],
            )
            series += axis.plot(x, np.where(apart, np.nan, rates), color=colour)
            alone = apart | (np.count_nonzero(~apart) == 1)
            axis.plot(x[alone], rates[alone], "_", color=colour, markersize=12, mew=1.5)
        lines.append(tuple(series))
    return lines


def _focus_on_rates(axis: "Axes", table: pd.DataFrame) -> None:
    """Fit the vertical axis to the groups that are not thin, and to every prediction."""
    if "observed" not in table:
        axis.set_yticks([])
        return
    rates = table.loc[~_is_thin(table), ["observed", "lower", "upper"]].to_numpy()
    limits = focus(rates, table.get("predicted", rates), 0.35)
    _limit_rates(axis, limits, table["observed"].to_numpy())
    axis.set_ylabel(_RATE)


def _down(title: str, parts: Sequence[pd.DataFrame]) -> tuple["Figure", list[Any]]:
    """Groups without an order, a row for each."""
    exposure, lines = parts[0]["exposure"].to_numpy(), []
    figure, axis, shown = ladder(title, list(parts[0].index), exposure, len(parts))
    for part, step, colour in zip(parts, series_steps(len(parts)), COLOURS):
        part, rows, series = part.iloc[shown], np.arange(len(shown)) + step, []
        if "observed" in part:
            axis.hlines(rows, part["lower"], part["upper"], colour, alpha=0.35)
            series += axis.plot(
                part["observed"], rows, "o", color=colour, markersize=3.5
            )
            axis.set_xlabel(_RATE)
        if "predicted" in part:
            colour = colour if parts[1:] else COLOURS[1]
            series += axis.plot(
                part["predicted"], rows, "|", color=colour, ms=7, mew=1.5
            )
        lines.append(tuple(series))
    return figure, lines


def _panels(
    title: str, parts: Sequence[pd.DataFrame], ordered: Sequence[bool]
) -> tuple["Figure", list[Any]]:
    """The longest ordered key across each panel, and a panel for each value of the others."""
    index = parts[0].index
    along = max(
        range(len(ordered)), key=lambda at: (ordered[at], len(index.levels[at]))
    )
    others = index.droplevel(along).to_flat_index()
    codes, panels = pd.factorize(others)
    sizes = np.bincount(codes, parts[0]["exposure"])
    shown = np.sort(np.argsort(-sizes, kind="stable")[:MOST_PANELS])
    if len(shown) < len(panels):
        title += f"\nThe {len(shown)} of {len(panels):,} panels with the most exposure"
    figure, axes = new_figure(
        title, 1.2 + 1.9 * len(shown), nrows=len(shown), sharey=True
    )
    keys = ", ".join(name for at, name in enumerate(index.names) if at != along)
    for axis, code in zip(axes, shown):
        own = [
            part.set_axis(index.get_level_values(along))[codes == code].reindex(
                index.levels[along]
            )
            for part in parts
        ]
        lines = _along(
            axis, [part.fillna({"exposure": 0}) for part in own], ordered[along]
        )
        name = f"{plain_text(keys)} = {plain_text(spelled(panels[code], ', '))}"
        axis.set_title(name, loc="right", fontsize=8.5)
    _focus_on_rates(axes[len(axes) // 2], pd.concat(parts))
    axes[-1].set_xlabel(plain_text(index.names[along]))
    return figure, lines


def groups(tables: Mapping[ByName, pd.DataFrame], key: ByName) -> "Figure":
    """See `Evaluation.plot_by`. A table may lack the prediction, or the response too."""
    if not isinstance(key, str | tuple) or key not in tables:
        raise ArgumentError(f"There is no table by {key!r}. Name it in by=.")
    table, ordered = tables[key], tables[key].attrs["ordered"]
    names, parts = _by_class(table, len(ordered))
    subject = "Observed" if "observed" in table else "Exposure"
    subject = "Actual and expected" if "predicted" in table else subject
    title = f"{subject} by {plain_text(spelled(key))}"
    if len(ordered) > 1:
        figure, lines = _panels(title, parts, ordered)
    elif ordered[0]:
        figure, (axis,) = new_figure(title, 3.6)
        lines = _along(axis, parts, True)
        _focus_on_rates(axis, pd.concat(parts))
        axis.set_xlabel(plain_text(key))
    else:
        figure, lines = _down(title, parts)
    if "observed" in table:
        _pair(figure, lines, names, "Dots are observed, and lines predicted")
    return figure
