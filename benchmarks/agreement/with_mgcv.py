"""Compare seeded models with smooths and random effects with R's `bam` and `lmer`.

`python -m benchmarks.agreement.with_mgcv` needs `Rscript` with mgcv, lme4 and jsonlite. It prints
each model's gaps and the worst of each kind. Gaps in estimates are in standard errors.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import fastglm

# Our family and link, by R's.
FAMILIES = {
    "lmer": ("gaussian", "identity"),
    "gaussian()": ("gaussian", "identity"),
    "poisson()": ("poisson", "log"),
    "quasipoisson()": ("quasipoisson", "log"),
    "binomial()": ("binomial", "logit"),
    "binomial('probit')": ("binomial", "probit"),
    "Gamma('log')": ("gamma", "log"),
    "Tweedie(1.5, 'log')": ("tweedie(1.5)", "log"),
}
# Families that only the smooths are compared in.
MORE_FAMILIES = {
    "nb()": ("negative_binomial", "log"),
    "binomial('cloglog')": ("binomial", "cloglog"),
}
# Smooths as we spell them, and as mgcv does. R is told that `t` has a cycle of 24.
SMOOTH_TERMS = {
    "s(x)": "s(x, bs='cr')",
    "s(x) + s(z, k=15) + s(idle)": "s(x, bs='cr') + s(z, bs='cr', k=15) + s(idle, bs='cr')",
    "s(age, k=7) + s(log(z))": "s(age, bs='cr', k=7) + s(log(z), bs='cr')",
    "s(x, by=f)": "s(x, by=f, bs='cr')",
    "s(age) + s(x, by=z)": "s(age, bs='cr') + s(x, by=z, bs='cr')",
    "s(t, cyclic=[0, 24]) + s(x)": "s(t, bs='cc') + s(x, bs='cr')",
    "te(x, z)": "te(x, z)",
    "te(x, age, k=[6, 4]) + s(t)": "te(x, age, k=c(6, 4)) + s(t, bs='cr')",
    "te(x, z, age, k=3)": "te(x, z, age, k=3)",
}
# Random effects as we and lme4 spell them, and as mgcv does.
RANDOM_TERMS = {
    "(1 | g)": "s(g, bs='re')",
    "(1 | g) + (1 | h)": "s(g, bs='re') + s(h, bs='re')",
    "(1 | g) + (0 + x | g)": "s(g, bs='re') + s(x, g, bs='re')",
    "(0 + x | g) + (1 | idle)": "s(x, g, bs='re') + s(idle, bs='re')",
    "(1 | h) + (1 | h:f)": "s(h, bs='re') + s(h, f, bs='re')",
}
R_NAMES = {"(Intercept)": "Intercept", "fl1": "f[T.l1]", "fl2": "f[T.l2]"}


class Case(NamedTuple):
    """One model in both spellings. The data's column `w` holds its weights."""

    name: str
    formula: str
    r_formula: str
    r_family: str
    data: pd.DataFrame


def response(rng: np.random.Generator, r_family: str, eta: np.ndarray) -> np.ndarray:
    """Draws from a family at these linear predictors."""
    match (FAMILIES | MORE_FAMILIES)[r_family][0]:
        case "gaussian":
            return rng.normal(eta)
        case "binomial":
            return (rng.logistic(eta) > 0).astype(int)
        case "negative_binomial":
            return rng.poisson(rng.gamma(2, np.exp(eta) / 2))
        case "gamma":
            return rng.gamma(3, np.exp(eta) / 3)
        case "tweedie(1.5)":
            return rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2))
    return rng.poisson(np.exp(eta))


def grouped_rows(seed: int, r_family: str) -> pd.DataFrame:
    """Rows in unequal groups. The levels of `idle` have no effect."""
    rng = np.random.default_rng(seed)
    rows, levels = int(rng.integers(400, 2000)), int(rng.integers(8, 60))
    g = rng.choice(levels, rows, p=rng.dirichlet(np.full(levels, 2.0)))
    h, f, idle = (rng.integers(count, size=rows) for count in (12, 3, 9))
    x, z = rng.normal(0.5, 1, rows), rng.uniform(0, 6, rows)
    effects = rng.normal(size=(4, 60)) * rng.uniform(0.1, 0.6, (4, 1))
    eta = effects[0, g] + effects[1, h] + effects[2, g] * x / 2 + effects[3, 3 * h + f]
    eta += 0.2 * x + 0.2 * f + 0.4 * np.sin(z)
    weighs = seed % 2 and FAMILIES[r_family][0] in ("gaussian", "gamma")
    labels = {"g": g, "h": h, "f": f, "idle": idle}
    return pd.DataFrame(
        {"y": response(rng, r_family, eta), "x": x, "z": z}
        | {"w": rng.uniform(0.5, 2, rows) if weighs else 1.0}
        | {name: [f"l{code}" for code in codes] for name, codes in labels.items()}
    )


def random_effect_cases() -> Iterator[Case]:
    """Each kind of random effect in each family: for `bam`, every other beside a smooth."""
    families = ["lmer"] * 4 + list(FAMILIES)
    for seed, (family, (ours, theirs)) in enumerate(
        product(families, RANDOM_TERMS.items())
    ):
        formula, r_formula = f"y ~ x + f + {ours}", f"y ~ x + f + {theirs}"
        if family == "lmer":
            r_formula = formula
        elif seed % 2:
            formula, r_formula = f"{formula} + s(z)", f"{r_formula} + s(z, bs='cr')"
        data = grouped_rows(seed, family)
        yield Case(f"random-{seed}", formula, r_formula, family, data)


def curved_rows(seed: int, r_family: str) -> pd.DataFrame:
    """Rows with curves of random strength in all the numbers but `idle`."""
    rng = np.random.default_rng(seed)
    rows, size = int(rng.integers(500, 3000)), rng.uniform(0.1, 1, 5)
    x, idle, t = rng.uniform(size=rows), rng.normal(size=rows), rng.uniform(0, 24, rows)
    z, age, f = (
        rng.gamma(5, 0.2, rows),
        rng.integers(18, 80, rows),
        rng.integers(3, size=rows),
    )
    curves = (
        np.sin(rng.uniform(3, 9) * x) * (1 + f) / 2,
        np.tanh(3 * (z - 1)),
        np.exp((18 - age) / 10),
        np.cos(np.pi * t / 12) / 2,
        np.sin(4 * x * z) / 2,
    )
    y = response(rng, r_family, size @ curves + 0.1 * f)
    weighs = seed % 2 and r_family in ("gaussian()", "Gamma('log')")
    return pd.DataFrame(
        {"y": y, "x": x, "z": z, "age": age, "t": t, "idle": idle}
        | {"w": rng.uniform(0.5, 2, rows) if weighs else 1.0, "f": [f"l{n}" for n in f]}
    )


def smooth_cases() -> Iterator[Case]:
    """Each kind of smooth in each family."""
    families = [family for family in FAMILIES | MORE_FAMILIES if family != "lmer"]
    for seed, (family, (ours, theirs)) in enumerate(
        product(families, SMOOTH_TERMS.items())
    ):
        formulas = f"y ~ f + {ours}", f"y ~ f + {theirs}"
        yield Case(f"smooth-{seed}", *formulas, family, curved_rows(seed, family))


def fitted_in_r(cases: list[Case], rscript: str) -> list[dict[str, Any]]:
    """R's results, from one process."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for case in cases:
            case.data.to_csv(folder / f"{case.name}.csv", index=False)
        listed = [case._replace(data=None)._asdict() for case in cases]
        (folder / "cases.json").write_text(json.dumps(listed))
        subprocess.run([rscript, Path(__file__).with_suffix(".R"), folder], check=True)
        return [json.loads((folder / f"{c.name}.json").read_text()) for c in cases]


def gaps(case: Case, theirs: dict[str, Any]) -> dict[str, float]:
    """The largest difference of each kind. Variances are measured against the largest."""
    family, link = (FAMILIES | MORE_FAMILIES)[case.r_family]
    model = fastglm.fit(case.formula, case.data, family=family, link=link, weights="w")
    eta = model.predict(case.data, kind="link")
    # One standard error above the estimate, whatever the reference distribution.
    upper = model.predict_interval(case.data)["upper"].to_numpy()
    table = model.table().iloc[0]
    critical = (table["upper"] - table["estimate"]) / table["std_error"]
    errors = (model.family.function.forward(upper) - eta) / critical
    theirs = theirs | {
        key: {R_NAMES.get(name, name): value for name, value in theirs[key].items()}
        for key in ("coef", "errors")
    }
    shared = [name for name in model.coef.index if name in theirs["coef"]]
    coef, coef_errors = (pd.Series(theirs[key])[shared] for key in ("coef", "errors"))
    variances = np.sort(model.variances) - theirs["variances"]
    found = {
        "coef": (model.coef[shared] - coef) / coef_errors,
        "std_error": model.std_errors[shared] / coef_errors - 1,
        "link": (eta - theirs["link"]) / errors,
        "link_error": errors / np.array(theirs.get("link_errors", np.nan)) - 1,
        "variance": variances / max(theirs["variances"], default=1),
        "dispersion": model.dispersion / theirs["dispersion"] - 1,
        "edf": model.nobs - model.df_resid - theirs.get("edf", np.nan),
    }
    if case.name.startswith("smooth"):
        # mgcv tests a cyclic smooth as a random effect, by another statistic.
        smooths = model.smooths[~model.smooths.index.str.contains("cyclic")]
        found["p_value"] = smooths["p_value"] - theirs["p_values"]
    return {k: float(np.abs(np.asarray(v)).max(initial=0)) for k, v in found.items()}


def main() -> None:
    """Print the table of gaps."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", nargs="?", default="", help="of the cases' names")
    parser.add_argument("--rscript", default="Rscript")
    arguments = parser.parse_args()
    every = (*smooth_cases(), *random_effect_cases())
    cases = [c for c in every if c.name.startswith(arguments.prefix)]
    warnings.simplefilter("ignore", fastglm.FitWarning)
    results = fitted_in_r(cases, arguments.rscript)
    index = [f"{case.name} {case.r_family} {case.formula}" for case in cases]
    table = pd.DataFrame(list(map(gaps, cases, results)), index)
    table.loc[f"worst of {len(cases)}"] = table.max()
    print(table.to_string(float_format="{:.1e}".format, na_rep=""))


if __name__ == "__main__":
    main()
