"""Compare fits of seeded panels with those of R's fixest, and print the worst gaps.

    python -m benchmarks.agreement.with_fixest --panels 140

It needs R with fixest and jsonlite, and fails if any gap is beyond its bound.
"""

import json
import math
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd

import fastglm

COVARIANCES: dict[str, dict[str, Any]] = {
    "classical": {},
    "HC0": {"cov": "HC0"},
    "HC1": {"cov": "HC1"},
    "HC0 by firm": {"cov": "HC0", "cluster": "firm"},
    "HC1 by firm": {"cov": "HC1", "cluster": "firm"},
    "HC1 by market": {"cov": "HC1", "cluster": "market"},
    "HC0 two-way": {"cov": "HC0", "cluster": ["firm", "year"]},
    "HC1 two-way": {"cov": "HC1", "cluster": ["firm", "year"]},
}
# Coefficients are compared in standard errors, R² and counts plainly, and the rest as ratios.
BOUNDS = {"coef": 1e-4, "errors": 2e-4, "first stage": 4e-4, "r2": 1e-6, "counts": 0.0}


class Kind(NamedTuple):
    """A kind of model. Its formulas are taken in turn."""

    name: str
    family: str
    formulas: tuple[str, ...]


_EFFECTS = ("firm", "firm + year", "firm + year + market", "firm + sector^year")
_SLOPES = ("firm[t]", "firm[t] + year", "firm[t, z3] + market", "year + firm[[z3]]")
_EVENTS = "i(since, ref=[-1, -1000])", "i(since, wave, ref=[-1, -1000])"
KINDS = (
    Kind("least squares", "gaussian", tuple(f"y ~ x + d | {e}" for e in _EFFECTS)),
    Kind("Poisson", "poisson", tuple(f"count ~ x + z1 | {e}" for e in _EFFECTS)),
    Kind("logit", "binomial", tuple(f"sold ~ x + z1 | {e}" for e in _EFFECTS)),
    Kind(
        "instruments",
        "gaussian",
        (
            "y ~ x | d ~ z1",
            "y ~ x | firm + year | d ~ z1 + z2",
            "y ~ x | firm + sector^year | d + e ~ z1 + z2 + z3",
            "y ~ x + wave | d + e ~ z1 + z2",
            "y ~ 1 | firm + year + market | d ~ z1",
        ),
    ),
    Kind("events", "gaussian", tuple(f"y ~ x + {i} | firm + year" for i in _EVENTS)),
    Kind(
        "slopes",
        "gaussian",
        (*(f"y ~ x + d | {e}" for e in _SLOPES), "y ~ x | firm[t] | d ~ z1 + z2"),
    ),
    Kind("Poisson slopes", "poisson", tuple(f"many ~ x + z1 | {e}" for e in _SLOPES)),
)


def panel(seed: int) -> pd.DataFrame:
    """An unbalanced panel of firms, in which a shock moves both `d` and the response.

    Firms change their sector, so that the effects are connected, as fixest assumes.
    """
    rng = np.random.default_rng(seed)
    firms, years = rng.integers(35, 90), rng.integers(14, 22)
    firm, t = np.divmod(np.arange(firms * years), years)
    kept = rng.random(len(firm)) < rng.uniform(0.8, 1)
    firm, t, rows = firm[kept], t[kept], kept.sum()
    x, z1, z2, z3, shock, *noise = rng.normal(size=(8, rows))
    effect = rng.normal(0, 0.6, firms)[firm] + rng.normal(0, 0.3, years)[t]
    x += effect
    d = z1 + 0.5 * z2 + shock + effect + noise[0]
    e = z3 - z2 + 0.3 * x - shock + noise[1]
    start = np.array([4, 8, 0])[firm % 3]
    since = np.where(start > 0, np.clip(t - start, -4, 4), -1000)
    eta = 0.3 * x - 0.2 * z1 + 0.5 * effect
    y = d - e + eta + (since >= 0) + shock + noise[2] * (1 + np.abs(x))
    return pd.DataFrame(
        {
            "firm": firm,
            "t": t,
            "year": 2000 + t,
            "sector": (firm + t // (4 + firm % 5)) % 2,
            "market": rng.integers(0, 31, rows),
            "w": rng.uniform(0.5, 3, rows),
            "x": x,
            "z1": z1,
            "z2": z2,
            "z3": z3,
            "d": d,
            "e": e,
            "y": y,
            "since": since,
            "wave": np.array(["early", "late", "never"])[firm % 3],
            "count": rng.poisson(np.exp(eta - 0.5)),
            "many": rng.poisson(np.exp(eta + 2)),
            "sold": (rng.logistic(size=rows) < eta).astype(int),
        }
    )


def _fixest_name(name: str) -> str:
    """A column's name as fixest spells it."""
    name = re.sub(r"^i\((\w+),.*\)\[(-?\d+)\]", r"\1::\2", name)
    name = re.sub(r"\[T\.(\w+)\]", r"\1", name)
    name = re.sub(r"\[(\w+)\]", r"::\1", name)
    return {"Intercept": "(Intercept)", "d": "fit_d", "e": "fit_e"}.get(name, name)


def _ordered(values: dict[str, Any], model: fastglm.Model) -> np.ndarray:
    names = [n if n in values else _fixest_name(n) for n in model.coef.index]
    if set(names) != set(values):
        raise click.ClickException(f"{model.formula} has other columns in fixest.")
    return np.array([values[name] for name in names], float)


def _gap(ours: Any, theirs: Any, scale: Any = 1.0) -> float:
    """The greatest difference. A value that only one side lacks is infinitely far off."""
    ours, theirs = np.array(ours, float), np.array(theirs, float)
    gaps = np.nan_to_num(np.abs(ours - theirs) / scale, nan=math.inf)
    return float(np.where(np.isnan(ours) & np.isnan(theirs), 0, gaps).max(initial=0))


def gaps(
    case: dict[str, Any], data: pd.DataFrame, theirs: dict[str, Any]
) -> Iterator[tuple[str, str, float]]:
    """Each quantity's gap from fixest, under each covariance."""
    weights, linear = "w" if case["weighted"] else None, case["family"] == "gaussian"
    for label, options in COVARIANCES.items():
        model = fastglm.fit(
            case["ours"], data, family=case["family"], weights=weights, **options
        )
        expected = theirs["covariances"][label]
        errors = _ordered(expected["errors"], model)
        yield "errors", label, _gap(model.std_errors, errors, errors)
        if tests := expected["first_stage"]:
            gap = _gap(model.first_stage.statistic, tests, np.array(tests, float))
            yield "first stage", label, gap
        if linear or "cluster" in options:
            yield "counts", label, _gap(model.state.reference_df, expected["df"])
        if options:
            continue
        yield "coef", label, _gap(model.coef, _ordered(theirs["coef"], model), errors)
        counts = [theirs["nobs"], theirs["df_resid"]]
        yield "counts", label, _gap([model.nobs, model.df_resid], counts)
        if linear:
            yield "r2", label, _gap([model.r2, model.r2_within], theirs["r2"])


def _case(seed: int) -> dict[str, Any]:
    turn, at = divmod(seed, len(KINDS))
    kind = KINDS[at]
    turn, at = divmod(turn, len(kind.formulas))
    return {
        "kind": kind.name,
        "file": f"{seed}.csv",
        "family": kind.family,
        "ours": kind.formulas[at],
        "formula": kind.formulas[at].replace("[-1, -1000]", "c(-1, -1000)"),
        "weighted": turn % 2 == 1,
    }


@click.command(help=__doc__)
@click.option("--panels", default=140, show_default=True)
@click.option("--rscript", default="Rscript", show_default=True)
def main(panels: int, rscript: str) -> None:
    """Fit all the panels in one R process, and then here."""
    if not shutil.which(rscript):
        raise click.ClickException(
            f"{rscript} is not installed. Give it with --rscript."
        )
    cases, rows = [_case(seed) for seed in range(panels)], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for seed, case in enumerate(cases):
            panel(seed).to_csv(folder / case["file"], index=False)
        (folder / "panels.json").write_text(json.dumps(cases))
        subprocess.run([rscript, Path(__file__).with_suffix(".R"), folder], check=True)
        results = json.loads((folder / "results.json").read_text())
    with warnings.catch_warnings(action="ignore", category=fastglm.FitWarning):
        for seed, (case, theirs) in enumerate(zip(cases, results, strict=True)):
            about = case["kind"], seed, case["ours"]
            rows += [(*about, *gap) for gap in gaps(case, panel(seed), theirs)]
    table = pd.DataFrame(rows, columns=["kind", "seed", "formula", "of", "cov", "gap"])
    worst = table.pivot_table("gap", "kind", "of", "max", sort=False)
    click.echo(worst.to_string(float_format="{:.1e}".format, na_rep=""))
    beyond = table[table.gap > table.of.map(BOUNDS)]
    if len(beyond):
        listed = beyond.groupby(["formula", "of", "cov"]).gap.max().to_string()
        raise click.ClickException(f"Some gaps are beyond their bounds:\n{listed}")


if __name__ == "__main__":
    main()
