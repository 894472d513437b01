"""Results on standard output, as text or as standard JSON."""

import json
import math
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    import pandas as pd

    from fastglm.model import Model

_MEASURES = (
    *("nobs", "df_resid", "deviance", "null_deviance", "loglik", "aic", "bic"),
    *("r2", "r2_within"),
    *("dispersion", "aliased", "separated", "dropped", "warnings", "passes", "reads"),
)


def _plain(value: Any) -> Any:
    """A value that JSON can hold: NaN is null, and an infinity is text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value.item() if hasattr(value, "item") else value


def print_json(document: Any) -> None:
    """Print one JSON document."""
    click.echo(json.dumps(_plain(document), indent=2, allow_nan=False, default=str))


def _records(table: "pd.DataFrame") -> list[dict[Any, Any]]:
    import pandas as pd

    counted = isinstance(table.index, pd.RangeIndex) and table.index.name is None
    return table.reset_index(drop=counted).to_dict("records")


def print_model(model: "Model", as_json: bool) -> None:
    """Print a model's summary."""
    if not as_json:
        click.echo(str(model.summary()))
        return
    state, table = model.state, model.table()
    covariance = state.covariance
    print_json(
        {
            "formula": model.formula,
            "family": str(model.family),
            "link": model.family.link,
            **{
                name: getattr(model.family, name)
                for name in ("theta", "precision", "power")
                if hasattr(model.family, name)
            },
            "classes": model.classes,
            "penalty": state.penalty and str(state.penalty),
            "active": model.active,
            "covariance": covariance and covariance.kind,
            "clusters": covariance.clusters if covariance else {},
            "absorbed": {name: len(e) for name, e in model.fixed_effects.items()},
            "coefficients": _records(
                table if state.by_class else table.rename_axis("column")
            ),
            "thresholds": _records(model.thresholds.rename_axis("threshold")),
            "first_stage": _records(model.first_stage),
            **{name: getattr(model, name) for name in _MEASURES},
        }
    )


def print_evaluation(results: Any, as_json: bool) -> None:
    """Print the metrics, lift, calibration and actual against expected."""
    tables = {"lift": results.lift, "calibration": results.calibration}
    if as_json:
        print_json(
            {
                "metrics": results.metrics.to_dict(),
                **{name: _records(table) for name, table in tables.items()},
                "by": {name: _records(table) for name, table in results.by.items()},
            }
        )
        return
    tables |= {f"by {name}": table for name, table in results.by.items()}
    sections = (
        f"{title[0].upper()}{title[1:]}\n"
        + table.to_string(float_format=lambda value: f"{value:,.6g}")
        for title, table in {"metrics": results.metrics, **tables}.items()
    )
    click.echo("\n\n".join(sections))
