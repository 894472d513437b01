"""`compare`: several models' coefficients side by side, and their errors on the same rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastglm.errors import ArgumentError, suggestion
from fastglm.expressions import unparse
from fastglm.families import Gaussian
from fastglm.model.checking import plots
from fastglm.model.checking.bins import Bins, key_floats
from fastglm.model.checking.common_rows import Pair, by_ratio, measure_together
from fastglm.model.checking.evaluation import LIFT_GROUPS
from fastglm.model.checking.keys import spelled
from fastglm.model.checking.side_by_side import Row, SideBySide, estimate_cells, number
from fastglm.model.model import Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The attributes of `Model` that are compared, each with its name in print, if it has one.
_MEASURES = {
    "nobs": "Observations",
    "df_resid": None,
    "r2": "R²",
    "r2_within": "Within R²",
    "deviance": "Deviance",
    "dispersion": None,
    "loglik": "Log-likelihood",
    "aic": "AIC",
    "bic": "BIC",
}
_METRICS = {
    "rows": "Rows scored",
    "mean_deviance": "Mean deviance on those",
    "rmse": "RMSE on those",
    "auc": "AUC on those",
    "gini": "Gini on those",
}
# Sums over all the rows, which are printed with one decimal.
_TOTALS = ("deviance", "loglik", "aic", "bic")


def _shared_names(models: Iterable[Model]) -> dict[str, str]:
    """The first spelling of each product that models write in different orders."""
    first: dict[frozenset[str], str] = {}
    shared = {}
    for model in models:
        design = model.state.design
        for name, at in zip(design.columns.names, design.columns.terms):
            parts = name.split(":")
            # A colon inside a level or a name would cut it in the wrong place.
            if at >= 0 and 1 < len(parts) == len(design.formula.terms[at].variables):
                shared[name] = first.setdefault(frozenset(parts), name)
    return shared


def _table(model: Model, names: Mapping[str, str]) -> pd.DataFrame:
    table = model.table().rename(names)
    if model.state.by_class:
        table.index = pd.Index([f"{of}: {name}" for of, name in table.index])
    if model.family.is_ordinal:
        table = pd.concat([table, model.thresholds.rename("Threshold {}".format)])
    return table


def _covariance(model: Model) -> str:
    covariance = model.state.covariance
    if covariance and covariance.clusters:
        return f"clustered by {', '.join(covariance.clusters)}"
    return covariance.kind if covariance else "none"


def _facts(model: Model) -> dict[str, str]:
    """What sets a model apart beside its coefficients, by the name of its row."""
    state, formula = model.state, model.state.design.formula
    inputs = state.design.layout.inputs
    factors = {factor.variable.name: factor for factor in state.design.factors}
    facts = {
        f"Reference of {variable.name}": factor.names[factor.reference]
        for product in state.design.products
        for variable, drops in product.piece
        if drops and (factor := factors.get(variable.name))
    }
    facts |= {
        "Response": ", ".join(variable.name for variable in formula.response),
        "Family": f"{model.family} ({model.family.link})",
        "Offset": " + ".join(unparse(offset.expr) for offset in formula.offsets),
        "Weights": ", ".join(v.name for v in (inputs.weights, inputs.frequencies) if v),
        "Penalty": str(state.penalty or ""),
        "Instrumented": ", ".join(model.first_stage.index),
        "Instruments": ", ".join(term.name for term in formula.instruments),
        "Standard errors": _covariance(model),
    }
    return {name: text for name, text in facts.items() if text}


def _effects(model: Model) -> list[str]:
    """The terms that have no rows among the coefficients."""
    formula = model.state.design.formula
    return [
        *(f"Absorbed: {name}" for name in model.fixed_effects),
        *(f"Random: {effect.name}" for effect in formula.random),
        *(f"Smooth: {term.name}" for term in formula.terms if term.smooth),
    ]


class Comparison:
    """What `compare` returns. Each table has a column for each model.

    Attributes
    ----------
    coefficients, std_errors, p_values
        By coefficient, with NaN where a model has none of that name.
    measures
        Those of each model's own fit, such as `nobs`, `deviance` and `aic`.
    """

    def __init__(
        self,
        models: Mapping[Any, Model],
        metrics: Sequence[pd.Series] = (),
        pairs: Mapping[Pair, Bins] | None = None,
    ) -> None:
        self._models, self._pairs = dict(models), pairs or {}
        self._names = pd.Index(list(models), tupleize_cols=False)
        names = _shared_names(models.values())
        self._tables = [_table(model, names) for model in models.values()]
        self.coefficients, self.std_errors, self.p_values = (
            self._joined([table[column] for table in self._tables])
            for column in ("estimate", "std_error", "p_value")
        )
        self.measures = self._joined(
            [
                pd.Series(
                    {name: getattr(model, name) for name in _MEASURES}, dtype=float
                )
                for model in models.values()
            ]
        )
        self._metrics = self._joined(metrics) if metrics else None

    def _joined(self, columns: Sequence[pd.Series]) -> pd.DataFrame:
        return pd.concat(columns, axis=1, sort=False).set_axis(self._names, axis=1)

    @property
    def metrics(self) -> pd.DataFrame:
        """Those of `evaluate`, on the rows of the data that every model can score."""
        if self._metrics is None:
            raise ArgumentError(
                "This needs rows to score: write compare(models, data)."
            )
        return self._metrics

    def __repr__(self) -> str:
        return self._cells(3).text()

    def to_markdown(self, digits: int = 3) -> str:
        """The table in Markdown. This and the next two need the `tables` extra."""
        return self._cells(digits).markdown()

    def to_latex(self, digits: int = 3) -> str:
        """The table as a LaTeX `tabular`, for a document that loads `booktabs`."""
        return self._cells(digits).latex()

    def to_html(self, digits: int = 3) -> str:
        """The table as an HTML element."""
        return self._cells(digits).html()

    def _cells(self, digits: int) -> SideBySide:
        own = [
            {
                name: estimate_cells(estimate, error, p, digits)
                for name, estimate, error, _, p, *_ in table.itertuples()
            }
            for table in self._tables
        ]
        estimates: list[Row] = []
        for name in self.coefficients.index:
            above, under = zip(*(cells.get(name, ("", "")) for cells in own))
            estimates.append([name, *above])
            if any(under):
                estimates.append(["", *under])
        effects = [dict.fromkeys(_effects(m), "Yes") for m in self._models.values()]
        facts = [_facts(model) for model in self._models.values()]
        by_kind = sorted(_rows(effects, "No"), key=lambda row: row[0].split(":")[0])
        blocks = [estimates, by_kind, _rows(facts, "")]
        blocks.append(self._fit_rows(digits))
        if self._metrics is not None:
            blocks.append(_measure_rows(self._metrics, _METRICS, digits + 1))
        return SideBySide(["", *(spelled(name, ", ") for name in self._models)], blocks)

    def _fit_rows(self, digits: int) -> list[Row]:
        """The measures of each model's own fit, and the strength of its instruments."""
        models, labels = self._models.values(), dict(_MEASURES)
        if not all(isinstance(model.family, Gaussian) for model in models):
            labels["r2"] = "Deviance R²"
        strengths = [
            {
                f"First-stage F: {name}": number(statistic, 1)
                for name, statistic in model.first_stage["statistic"].items()
            }
            for model in models
        ]
        return _measure_rows(self.measures, labels, digits) + _rows(strengths, "")

    def _pair(self, first: Any, second: Any) -> Pair:
        names = list(self._models)
        if len(self.metrics.columns) < 2 or not self._pairs:
            raise ArgumentError(
                "A double lift needs two models of one predicted column."
            )
        for name in (first, second):
            if name is not None and name not in names:
                hint = suggestion(str(name), map(str, names))
                raise ArgumentError(f"The comparison has no model {name!r}.{hint}")
        others = (at for at, name in enumerate(names) if name not in (first, second))
        i, j = (next(others) if x is None else names.index(x) for x in (first, second))
        if i == j:
            raise ArgumentError("A double lift needs two different models.")
        return i, j

    def double_lift(self, first: Any = None, second: Any = None) -> pd.DataFrame:
        """Up to 10 groups of about equal exposure, by where two models disagree.

        They are in order of the second's prediction over the first's, from `lower` to
        `upper`; or less the first's, if one may be negative. `observed`, `first` and
        `second` are per unit of exposure. By default, the models are the first two.
        """
        i, j = self._pair(first, second)
        bins = self._pairs[min(i, j), max(i, j)]
        bins = bins.quantiles(bins.sums[0], LIFT_GROUPS)
        ends, (exposure, *totals) = (
            key_floats(np.array([bins.low, bins.high])),
            bins.sums,
        )
        if i > j:
            with np.errstate(divide="ignore"):
                ends = (1 / ends if self._by_ratio(i, j) else -ends)[::-1]
            totals[1:] = totals[:0:-1]
        columns = {"lower": ends[0], "upper": ends[1], "exposure": exposure}
        columns |= dict(zip(("observed", "first", "second"), totals / exposure))
        table = pd.DataFrame(columns).sort_values("lower")
        return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="group"))

    def _by_ratio(self, i: int, j: int) -> bool:
        models = list(self._models.values())
        return by_ratio(models[i].state, models[j].state)

    def plot_double_lift(self, first: Any = None, second: Any = None) -> "Figure":
        """`double_lift` as a chart. The better model follows the observed rate."""
        i, j = self._pair(first, second)
        names = [spelled(self._names[at], ", ") for at in (i, j)]
        table = self.double_lift(first, second)
        return plots.double_lift(table, names, self._by_ratio(i, j))


def _rows(columns: Sequence[Mapping[str, str]], lacking: str) -> list[Row]:
    names = dict.fromkeys(name for column in columns for name in column)
    # References come first and the covariance last, whichever model brought each row.
    ordered = sorted(
        names,
        key=lambda name: (not name.startswith("Reference"), name == "Standard errors"),
    )
    return [[name, *(own.get(name, lacking) for own in columns)] for name in ordered]


def _measure_rows(
    table: pd.DataFrame, labels: Mapping[str, str | None], digits: int
) -> list[Row]:
    def cell(name: str, value: float) -> str:
        if name in ("nobs", "rows"):
            return f"{value:,.15g}"
        return number(value, 1 if name in _TOTALS else digits)

    return [
        [label, *(cell(name, value) for value in table.loc[name])]
        for name, label in labels.items()
        if label and name in table.index and table.loc[name].notna().any()
    ]


def compare(
    models: Sequence[Model] | Mapping[Any, Model],
    data: Any = None,
    *,
    unseen: str = "nan",
    memory: int | str | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Put models side by side and, with `data`, measure them all from one read.

    Parameters
    ----------
    models
        A dict, what `fit_many` returns, or a list, whose models are named `(1)`, `(2)`
        and so on.
    data
        Rows to score, usually held out. The models must share their response and weights.
    unseen
        As in `predict`. By default, a row that one model cannot score is left out for
        all, with a warning.
    memory, progress
        As in `fit`.

    Examples
    --------
    >>> import fastglm, pandas as pd
    >>> data = pd.DataFrame({"y": [1.0, 3.0, 2.0, 6.0], "x": [0, 1, 2, 3]})
    >>> both = compare([fastglm.fit("y ~ 1", data), fastglm.fit("y ~ x", data)], data)
    >>> both.metrics.loc["rmse"].round(2).to_dict()
    {'(1)': 1.87, '(2)': 1.02}
    """
    if isinstance(models, list | tuple):
        models = {f"({at})": model for at, model in enumerate(models, 1)}
    if not (isinstance(models, Mapping) and models) or not all(
        isinstance(model, Model) for model in models.values()
    ):
        raise ArgumentError("compare takes a list or a dict of fitted models.")
    if data is None:
        return Comparison(models)
    states = {name: model.state for name, model in models.items()}
    return Comparison(models, *measure_together(states, data, unseen, memory, progress))
