"""One HTML file that shows a model and its evaluation, and needs no network."""

import base64
import io
import math
import os
import warnings
from collections.abc import Callable
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from fastglm.errors import require
from fastglm.files import write_whole
from fastglm.model import random_effects, smooth_tests, tables, thresholds
from fastglm.model.checking import effect_plots, figures
from fastglm.model.checking.effects import MOST_EFFECTS
from fastglm.model.checking.keys import spelled
from fastglm.model.state import State
from fastglm.model.summary import Summary
from fastglm.sources.datasets import dataset
from fastglm.version import VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fastglm.model.checking.evaluation import Evaluation

MOST_ROWS = 2000
# Text stays text, for the browser to set, and the same model gives the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "fastglm", "text.usetex": False}
_LABELS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "auc": "AUC",
    "edf": "Effective df",
    "df": "Test df",
    "p_value": "p-value",
    "std_dev": "Std. deviation",
    "std_error": "Std. error",
    "ratio": "Actual / expected",
}


class _Table(NamedTuple):
    """Cells as text. The first `names` columns name the rows; `more` were left out."""

    head: list[str]
    rows: list[list[str]]
    names: int
    more: int


class _Picture(NamedTuple):
    title: str
    source: str
    tall: bool


def _label(name: str) -> str:
    return _LABELS.get(name, name.replace("_", " ").capitalize())


def _p_value(p: float) -> str:
    return "<2e-16" if p < 2e-16 else "NA" if math.isnan(p) else f"{p:.3g}"


def _table(frame: pd.DataFrame) -> _Table:
    names = frame.index.nlevels
    formats: list[Callable[[Any], str]] = [
        _p_value if column == "p_value" else figures.number for column in frame
    ]
    rows = [
        [*map(str, key if names > 1 else [key])]
        + [spell(value) for spell, value in zip(formats, values)]
        for key, *values in frame.iloc[:MOST_ROWS].itertuples()
    ]
    head = [*(name or "" for name in frame.index.names), *map(_label, frame.columns)]
    return _Table(head, rows, names, len(frame) - len(rows))


def _picture(title: str, figure: "Figure") -> _Picture:
    """A figure as an image, in which a browser runs no script and loads nothing."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return _Picture(title, source, figure.get_figheight() > figures.TALL)


def _coefficients(state: State) -> tuple[_Table, int]:
    """The estimates, and how many zeros were left out to make room for the others."""
    table = tables.coefficients(state, 0.95)
    if state.family.is_ordinal:
        table = pd.concat(
            [thresholds.table(state).rename("Threshold {}".format), table]
        )
    if state.covariance is None:
        table = table[["estimate"]]
    kept = table[table["estimate"] != 0] if len(table) > MOST_ROWS else table
    return _table(kept), len(table) - len(kept)


def _metrics(metrics: pd.Series) -> list[tuple[str, str, str]]:
    """Each metric's label and value, and the bound on its error if it has one."""
    bounds = {name: metrics.get(f"{name}_error", 0) for name in metrics.index}
    return [
        (
            _label(name),
            figures.number(metrics[name]),
            f"{bound:.1g}" if bound > 0 else "",
        )
        for name, bound in bounds.items()
        if not name.endswith("_error")
    ]


def _pictures(state: State, results: "Evaluation") -> dict[str, Any]:
    style = require("matplotlib.style", "report")
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser has fonts that matplotlib, which only measures the text, lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does")
        effects = effect_plots.effects(state, results.profiles)
        return {
            "effects": [_picture(f"Effect of {n}", f) for n, f in effects.items()],
            "lift": _picture("Lift", results.plot_lift()),
            "calibration": _picture("Calibration", results.plot_calibration()),
            "by": {
                name: _picture(
                    f"Actual and expected by {spelled(name)}", results.plot_by(name)
                )
                for name in results.by
            },
        }


def _source(data: Any) -> dict[str, str]:
    """The rows evaluated: where they are, with no password, and how they were chosen."""
    described = dataset(data)
    origin = described.origin
    selections = [
        own.selection for own in {id(d): d for d in (origin, described)}.values()
    ]
    version = "" if origin.version is None else f", version {origin.version}"
    filters = ", ".join(str(selection) for selection in selections if selection)
    return {"Data": described.name + version, "Filter": filters or "none"}


def write(
    state: State,
    results: "Evaluation",
    data: Any,
    path: str | os.PathLike[str],
    title: str,
) -> None:
    """See `Model.report`."""
    jinja = require("jinja2", "report")
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    environment = jinja.Environment(
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    summary, (coefficients, zeros) = Summary(state), _coefficients(state)
    page = environment.from_string(template).render(
        state=state,
        title=title,
        source=_source(data),
        random=_table(random_effects.overview(state)),
        version=VERSION,
        facts=[
            line.split(":", 1) for line in (*summary.heading(), *summary.measures())
        ],
        notes=summary.notes(),
        metrics=_metrics(results.metrics),
        dropped=results.dropped,
        coefficients=coefficients,
        zeros=zeros,
        smooths=_table(smooth_tests.table(state)),
        lift=_table(results.lift),
        calibration=_table(results.calibration),
        by={spelled(name): _table(table) for name, table in results.by.items()},
        pictures=_pictures(state, results),
        most_effects=MOST_EFFECTS,
        most_classes=figures.MOST_CLASSES,
    )
    write_whole(path, page)
