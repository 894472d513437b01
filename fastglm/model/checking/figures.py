"""What every matplotlib figure shares: its frame, labels and bars of exposure."""

import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from fastglm.design.levels import MISSING
from fastglm.errors import require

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
# Across a plot, up to `_FEW_TICKS` numbers are spaced evenly, and at most `_MOST_TICKS`
# groups are named. Their names are slanted past this many characters in all.
_FEW_TICKS, _MOST_TICKS, _UPRIGHT_CHARACTERS = 12, 22, 75
# More bars than this are narrower than a pixel or two.
_MOST_BARS = 400
# Values within this share of one another differ only by rounding.
_FLAT = 1e-9


def number(value: float) -> str:
    """A number to read, with separators and about five digits."""
    if math.isnan(value):
        return "NA"
    if abs(value) < 1e15 and (abs(value) >= 1e4 or value == round(value)):
        return f"{value + 0.0:,.0f}"
    return f"{value:.5g}"


def plain_text(value: object, length: int = LABEL_LENGTH) -> str:
    """Users' text on one short line, which matplotlib will not read as mathematics."""
    text = "".join(c if c.isprintable() else " " for c in str(value))
    if len(text) > length:  # long names tend to differ at their ends
        text = f"{text[: length // 2]}…{text[1 - length // 2 :]}"
    return text.replace("$", r"\$")


def new_figure(title: str, height: float, **grid: Any) -> tuple["Figure", list["Axes"]]:
    """A figure without pyplot, and its grid of plots."""
    module = require("matplotlib.figure", "report")
    figure = module.Figure(
        (WIDTH * (1 + (height > TALL)), height), layout="constrained"
    )
    if title:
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


def add_legend(figure: "Figure", handles: Sequence[Any], names: Sequence[Any]) -> None:
    """Name the series outside the plot, unless they are one without a name."""
    if names[0] is not None:
        place: Any = (
            "outside upper right"
            if figure.get_figheight() > TALL
            else "outside lower center"
        )
        labels = [plain_text(name, 20) for name in names[: len(handles)]]
        figure.legend(handles, labels, loc=place, ncols=4, frameon=False, fontsize=8)


def count_ticks(side: Any) -> None:
    """A few short ticks, such as 20k."""
    ticker = require("matplotlib.ticker", "report")
    side.set_major_locator(ticker.MaxNLocator(2))
    side.set_major_formatter(
        lambda x, _: ticker.EngFormatter(sep="")(x) if x >= 1 else f"{x:g}"
    )


def ladder(
    title: str, names: Sequence[Any], exposure: np.ndarray | None, series: int
) -> tuple["Figure", "Axes", np.ndarray]:
    """A row for each level, beside its exposure, and the places of the levels shown."""
    sizes = np.ones(len(names)) if exposure is None else exposure
    shown = np.sort(np.argsort(-sizes, kind="stable")[:MOST_LEVELS])
    if len(shown) < len(names):
        title += f"\nThe {len(shown)} of {len(names):,} levels with the most exposure"
    elif len(shown) > 25:
        title += f", {len(shown)} levels"
    series = min(series, MOST_CLASSES)
    height = 1.2 + len(shown) * (0.11 + 0.05 * series) + 0.3 * (series > 1)
    figure, (main, bars) = new_figure(
        title, max(height, 1.9), ncols=2, width_ratios=(4, 1)
    )
    rows, length = np.arange(len(shown)), LABEL_LENGTH * (1 + (height > TALL))
    main.set_yticks(rows, [plain_text(names[at], length) for at in shown])
    bars.set_visible(exposure is not None)
    bars.barh(rows, sizes[shown], 0.7, color=PALE)
    bars.set(xlabel="Exposure", yticks=[])
    count_ticks(bars.xaxis)
    for axis in (main, bars):
        axis.set_ylim(len(shown) - 0.4, -0.6)
        axis.tick_params(axis="x", which="both", labeltop=height > TALL)
        axis.xaxis.set_label_position("top" if height > TALL else "bottom")
    return figure, main, shown


def series_steps(count: int) -> np.ndarray:
    """How far each of some series stands from the middle of a level's row."""
    count = min(count, MOST_CLASSES)
    return (np.arange(count) - (count - 1) / 2) * 0.7 / count


def across(
    axis: "Axes", at: Sequence[Any] | np.ndarray, exposure: np.ndarray | None
) -> np.ndarray:
    """Lay ordered groups across a plot, over bars of their exposure, and return their places.

    Numbers stand at their values, unless that would leave the bars too thin to see.
    """
    x, numbers = np.arange(len(at), dtype=float), at
    if len(at) > 1 and at[-1] == MISSING:
        numbers = at[:-1]
    spaced = len(at) > _FEW_TICKS and all(isinstance(v, Real) for v in numbers)
    gaps = np.diff(np.array(numbers, float)) if spaced else np.ones(1)
    if spaced and 0 < gaps.sum() < _MOST_BARS * gaps.min():
        x[: len(numbers)], width = numbers, gaps.min()
        if len(numbers) < len(at):
            x[-1] = x[-2] + gaps.sum() / 8
            ticks = require("matplotlib.ticker", "report").MaxNLocator(
                8, steps=[1, 2, 5]
            )
            inside = [t for t in ticks.tick_values(x[0], x[-2]) if x[0] <= t <= x[-2]]
            axis.set_xticks([*inside, x[-1]], [*(f"{t:.15g}" for t in inside), MISSING])
    else:
        width, shown = (
            1.0,
            np.arange(len(at))[::-1][:: -(-len(at) // _MOST_TICKS)][::-1],
        )
        names = [plain_text(_tick(at[i]), 24) for i in shown]
        fits = len(names) * (max(map(len, names)) + 1) < _UPRIGHT_CHARACTERS
        slant: dict[str, Any] = {
            "rotation": 40,
            "ha": "right",
            "rotation_mode": "anchor",
        }
        axis.set_xticks(shown, names, **({} if fits else slant))
    axis.grid(visible=False)
    if exposure is not None:
        bars = axis.twinx()
        if len(at) > _MOST_BARS:
            bars.fill_between(x, exposure, step="mid", color=PALE, linewidth=0)
        else:
            bars.bar(x, exposure, 0.8 * width, color=PALE)
        # The bars keep to the lower part of the plot, behind the lines.
        bars.set_ylim(0, 3 * exposure.max())
        bars.spines[:].set_visible(False)
        bars.tick_params(labelsize=8, color="0.6", labelcolor="0.4")
        bars.set_ylabel("Exposure", fontsize=8.5, color="0.4", loc="bottom")
        count_ticks(bars.yaxis)
        bars.set_yticks([0, float(f"{exposure.max():.1g}")])
        axis.set_zorder(bars.get_zorder() + 1)
        axis.patch.set_visible(False)
    return x


def _tick(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if ends := re.fullmatch(r"\[(-?\d*\.\d+), (-?\d*\.?\d+)\]", str(value)):
        # A band needs its many digits only to be told from its neighbours in a table.
        low, high = (f"{float(f'{float(end):.3g}'):.15g}" for end in ends.groups())
        if low != high:
            return f"{low} to {high}"
    return str(value).replace(" 00:00:00", "")


def focus(low: np.ndarray, high: np.ndarray, room_below: float = 0.0) -> Any:
    """Limits that show these ranges with a margin, or None if there is nothing to show."""
    ends = np.r_[np.ravel(low), np.ravel(high)]
    ends = ends[np.isfinite(ends)]
    if not len(ends) or (size := np.ptp(ends)) <= _FLAT * np.abs(ends).max():
        return None
    return ends.min() - (0.06 + room_below) * size, ends.max() + 0.06 * size
