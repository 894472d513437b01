"""How well a model predicts some rows: metrics, lift, calibration and groups."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastglm.engine import Engine, Scan
from fastglm.errors import DataError, FitWarning
from fastglm.expressions import Expr
from fastglm.families import Family
from fastglm.model.caveats import warn_about_rows
from fastglm.model.checking import plots
from fastglm.model.checking.bins import Bins, key_floats
from fastglm.model.checking.figures import number
from fastglm.model.checking.groups import SumsByValue, listed
from fastglm.model.checking.interactions import profile_axes
from fastglm.model.checking.keys import ByKey, ByName, parse_by, typed_keys
from fastglm.model.checking.measuring import (
    ROUNDING_BITS,
    Measured,
    from_odds,
    has_exposure,
    measure,
    merge_measured,
    ranks_by_odds,
)
from fastglm.model.checking.observed import observed_size, observed_tables
from fastglm.model.scoring import Scorer, open_scorer
from fastglm.model.state import State

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LIFT_GROUPS, CALIBRATION_GROUPS = 10, 20
# The calibration's outer intervals also take this share of the exposure, each.
TAIL = 0.005
_BY_COLUMNS = [
    *("rows", "exposure", "actual", "expected", "observed", "predicted", "ratio"),
    *("lower", "upper", "mean_deviance"),
]
Decode = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `Model.evaluate` returns.

    In every table, `actual` and `expected` are weighted totals of the response and the
    prediction, and `observed` and `predicted` are those per unit of `exposure`. With
    several classes, the first level of each index is the class.

    Attributes
    ----------
    metrics
        The deviance, and measures that suit the family. `auc_error` and `gini_error`
        bound the effect of binning the predictions.
    lift
        Up to 10 groups of about equal exposure, in order of the predicted rate.
    calibration
        Up to 20 equally wide intervals of the predicted rate.
    by
        A table for each item of `by=`. `lower` and `upper` are the ends of a 95% interval
        for `observed`.
    dropped
        The rows left out, by reason.
    profiles
        The exposure by each numeric predictor, where effect plots asked for it.

    Examples
    --------
    >>> import fastglm, pandas as pd
    >>> data = pd.DataFrame({"y": [0, 1, 0, 1, 1], "x": [1, 2, 3, 4, 5]})
    >>> model = fastglm.fit("y ~ x", data, family="binomial")
    >>> print(model.evaluate(data).metrics["auc"].round(3))
    0.833
    """

    metrics: pd.Series
    lift: pd.DataFrame
    calibration: pd.DataFrame
    by: dict[ByName, pd.DataFrame]
    dropped: dict[str, int] = field(default_factory=dict)
    profiles: dict[Expr, Bins] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.metrics.to_string(float_format=number)

    def plot_lift(self) -> "Figure":
        """The observed and predicted rate of each group of `lift`."""
        return plots.lift(self.lift)

    def plot_calibration(self) -> "Figure":
        """The observed rate against the predicted one."""
        return plots.calibration(self.calibration)

    def plot_by(self, column: ByName) -> "Figure":
        """The observed and predicted rate, and the exposure, by a key of `by`."""
        return plots.groups(self.by, column)


def evaluate(
    state: State,
    data: Any,
    by: Sequence[ByName] | None,
    unseen: str,
    memory: int | str | None = None,
    progress: bool | None = None,
    profiles: bool = False,
) -> Evaluation:
    """See `Model.evaluate`. With `profiles`, it also sums what effect plots need."""
    keys, axes = parse_by(by, data), profile_axes(state.design) if profiles else []
    inputs = replace(state.design.layout.inputs, clusters=(), fold_by=None)
    classes = state.classes if state.several else [None]
    names = tuple(name for key in keys for name in key.columns)
    with Engine(memory, progress) as engine:
        scorer, source = open_scorer(state, data, engine, unseen, inputs, names)
        keys = typed_keys(keys, source, state.design.factors)
        job = partial(measure, scorer, len(classes), keys, axes)
        found: Measured = Scan(engine, source).stream(job, merge_measured, "Evaluating")
    dropped = _dropped(found, unseen)
    left_out = ", ".join(f"{count:,} {why}" for why, count in dropped.items())
    if not found.sums:
        raise DataError(
            f"{source.name} has no rows to evaluate ({left_out or 'it is empty'})."
        )
    warn_about_rows(found.counts, unseen)
    if dropped.keys() - {"zero weight", "unseen"}:
        text = f"The evaluation leaves out some of {found.counts['rows']:,} rows"
        warnings.warn(f"{text}: {left_out}.", FitWarning, stacklevel=3)

    def decode(keys: np.ndarray) -> np.ndarray:
        values = key_floats(keys)
        return from_odds(values) if ranks_by_odds(scorer) else values

    return Evaluation(
        metrics(found, state.predictor.family),
        _stacked([_lift(bins, decode) for bins in found.rates], classes),
        _stacked([_calibration(bins, decode) for bins in found.rates], classes),
        {
            key.name: _by(key, groups, classes, -found.sums["max_negated"], scorer)
            for key, groups in zip(keys, found.by)
        },
        dropped,
        dict(zip(axes, found.profiles)),
    )


def _dropped(found: Measured, unseen: str) -> dict[str, int]:
    counts = found.counts
    reasons = {
        "missing": counts["missing"],
        "unseen": counts["unseen"] if unseen == "nan" else 0,
        "without a finite prediction": counts["invalid"],
    }
    reasons["zero weight"] = counts["rows"] - counts["scored"] - sum(reasons.values())
    return {why: count for why, count in reasons.items() if count}


def _concordance(bins: Bins, base: np.ndarray) -> tuple[float, float]:
    """The chance that a unit of actual outranks one of `base`, and its error's bound.

    A pair in one bin counts a half. That is exact for a tie, and else out by a half.
    """
    actual = bins.sums[1]
    if not (actual.sum() > 0 and base.sum() > 0):
        return math.nan, math.nan
    actual = actual / actual.sum()
    mixed = bins.high.view(np.uint64) - bins.low.view(np.uint64) >= 2**ROUNDING_BITS
    doubt = actual[mixed] @ base[mixed] / base.sum() / 2
    return float(actual @ bins.shares(base)), float(doubt)


def _over_classes(pairs: list[tuple[float, float]]) -> np.ndarray:
    """The mean over the classes that have a value."""
    known = [pair for pair in pairs if not math.isnan(pair[0])]
    return np.mean(known or pairs, axis=0)


def metrics(found: Measured, family: Family) -> pd.Series:
    """See `Evaluation.metrics`."""
    sums = found.sums
    weight, (rows, exposure, *totals) = sums["weight"], sums["amounts"]
    deviance = max(2 * sums["loss"], 0.0) if family.saturates else 2 * sums["loss"]
    values = {"rows": rows, "exposure": exposure}
    if len(found.rates) == 1:
        values["actual"], values["expected"] = totals
    values |= {
        "deviance": deviance,
        "mean_deviance": deviance / weight,
        "rmse": math.sqrt(sums["squared"] / weight),
        "mae": sums["absolute"] / weight,
    }
    if family.counts_trials:
        values["log_loss"] = sums["log_loss"] / weight
        values["accuracy"] = sums["right"] / weight
        values["auc"], values["auc_error"] = _over_classes(
            [
                _concordance(bins, np.maximum(bins.sums[0] - bins.sums[1], 0))
                for bins in found.chances or found.rates
            ]
        )
    if sums["max_negated"] <= 0:  # a Lorenz curve needs shares of a total
        area, doubt = _over_classes([_concordance(b, b.sums[0]) for b in found.rates])
        values["gini"], values["gini_error"] = 2 * area - 1, 2 * doubt
    return pd.Series(values, dtype=float)


def _totals(
    exposure: np.ndarray, actual: np.ndarray, expected: np.ndarray
) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
        return {
            "exposure": exposure,
            "actual": actual,
            "expected": expected,
            "observed": actual / exposure,
            "predicted": expected / exposure,
        }


def _ranked(bins: Bins, decode: Decode) -> pd.DataFrame:
    ends = {"lower": decode(bins.low), "upper": decode(bins.high)}
    index = pd.RangeIndex(1, len(bins) + 1, name="group")
    return pd.DataFrame(ends | _totals(*bins.sums), index)


def _lift(bins: Bins, decode: Decode) -> pd.DataFrame:
    table = _ranked(bins.quantiles(bins.sums[0], LIFT_GROUPS), decode)
    overall = table["actual"].sum() / table["exposure"].sum()
    return table.assign(lift=table["observed"] / overall)


def _calibration(bins: Bins, decode: Decode) -> pd.DataFrame:
    rates, shares = decode(bins.low), np.cumsum(bins.sums[0]) / bins.sums[0].sum()
    low, high = rates[shares[:-1].searchsorted([TAIL, 1 - TAIL])]
    edges = np.linspace(low, high, CALIBRATION_GROUPS + 1)[1:-1]
    return _ranked(bins.joined(edges.searchsorted(rates)), decode)


def _by(
    key: ByKey, groups: SumsByValue, classes: list[Any], least: float, scorer: Scorer
) -> pd.DataFrame:
    index, sums = listed(key, groups)
    *expected, loss, weight = sums[observed_size(len(classes)) :]
    family = scorer.predictor.family
    are_shares = ranks_by_odds(scorer) or family.counts_trials
    are_shares = are_shares and not has_exposure(scorer)
    tables = observed_tables(sums, index, len(classes), least, are_shares)
    table = _stacked([t.assign(expected=e) for t, e in zip(tables, expected)], classes)
    deviance = np.maximum(2 * loss, 0) if family.saturates else 2 * loss
    table = table.assign(
        predicted=table["expected"] / table["exposure"],
        ratio=table["actual"] / table["expected"],
        mean_deviance=np.tile(deviance / weight, len(classes)),
    )[_BY_COLUMNS]
    table.attrs["ordered"] = key.ordered
    return table


def _stacked(tables: list[pd.DataFrame], classes: list[Any]) -> pd.DataFrame:
    if len(tables) == 1:
        return tables[0]
    return pd.concat(tables, keys=classes, names=["class"])
