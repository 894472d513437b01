"""Results on standard output, as text or as standard JSON."""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    import pandas as pd

    from fastglm.model import Model, Models
    from fastglm.model.path import Path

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


def records(table: "pd.DataFrame") -> list[dict[Any, Any]]:
    """A table's rows, each with its index unless that only counts them."""
    import pandas as pd

    counted = isinstance(table.index, pd.RangeIndex) and table.index.name is None
    return table.reset_index(drop=counted).to_dict("records")


def _text(table: "pd.DataFrame | pd.Series") -> str:
    return table.to_string(float_format=lambda value: f"{value:,.6g}")


def print_table(table: "pd.DataFrame", as_json: bool) -> None:
    """Print a table."""
    if as_json:
        print_json(records(table))
    else:
        click.echo(_text(table))


def print_fitted(fitted: "Model | Models", as_json: bool) -> None:
    """Print a model's summary, or a line for each of many."""
    if not isinstance(fitted, Mapping):
        if as_json:
            print_json(_document(fitted))
        else:
            click.echo(str(fitted.summary()))
    elif as_json:
        models = [{"key": key} | _document(model) for key, model in fitted.items()]
        errors = [{"key": key, "error": str(e)} for key, e in fitted.errors.items()]
        print_json(
            {"by": fitted.by, "models": models, "errors": errors, "reads": fitted.reads}
        )
    else:
        click.echo(_text(fitted.measures()))
        for member, error in fitted.collection.errors.items():
            click.echo(f"Not fitted: {fitted.collection.describe(member)}. {error}")


def print_path(path: "Path", selected: "Model | None", as_json: bool) -> None:
    """Print a line for each alpha, and then the selected model."""
    table = (path.coef != 0).sum().to_frame("nonzero")
    table["deviance"] = [model.deviance for model in path.models]
    if path.cv_deviance is not None and path.cv_error is not None:
        table["cv_deviance"] = path.cv_deviance.to_numpy()
        table["cv_error"] = path.cv_error.to_numpy()
    alpha = selected.penalty.alpha if selected and selected.penalty else None
    if as_json:
        model = selected and _document(selected)
        print_json({"path": records(table), "alpha": alpha, "model": model})
        return
    click.echo(
        table.reset_index().to_string(index=False, float_format="{:,.6g}".format)
    )
    if selected:
        click.echo(f"\nSelected alpha: {alpha:.6g}\n\n{selected.summary()}")


def _document(model: "Model") -> dict[str, Any]:
    state, table = model.state, model.table()
    covariance = state.covariance
    return {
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
        "coefficients": records(
            table if state.by_class else table.rename_axis("column")
        ),
        "thresholds": records(model.thresholds.rename_axis("threshold")),
        "first_stage": records(model.first_stage),
        "smooths": records(model.smooths),
        "variances": model.variances.to_dict(),
        **{name: getattr(model, name) for name in _MEASURES},
    }


def print_evaluation(results: Any, as_json: bool) -> None:
    """Print the metrics, lift, calibration and actual against expected."""
    tables = {"lift": results.lift, "calibration": results.calibration}
    if as_json:
        print_json(
            {
                "metrics": results.metrics.to_dict(),
                **{name: records(table) for name, table in tables.items()},
                "by": {name: records(table) for name, table in results.by.items()},
            }
        )
        return
    tables |= {f"by {name}": table for name, table in results.by.items()}
    sections = (
        f"{title[0].upper()}{title[1:]}\n" + _text(table)
        for title, table in {"metrics": results.metrics, **tables}.items()
    )
    click.echo("\n\n".join(sections))
