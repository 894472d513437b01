"""A small model of each kind, for the tests of saving, writing and SQL."""

import datetime as dt
import warnings
from functools import cache

import numpy as np
import pyarrow as pa

import fastglm

LEVELS = ["l'est", 'the "north" \\', "west'); -- ${x} %s é"]


@cache
def rows(count=240):
    rng = np.random.default_rng(5)
    x, z = rng.normal(size=count), rng.uniform(1, 3, count)
    g, k = rng.integers(0, 3, count), rng.integers(1, 4, count)
    firm, at = rng.integers(0, 6, count), np.arange(count)
    signal = 0.4 * x + 0.3 * g - 0.2
    claims = rng.poisson(z * np.exp(signal))
    sold = rng.random(count) < 1 / (1 + np.exp(-signal))
    shares = rng.dirichlet([2, 3, 4], count)
    choice = rng.integers(0, 3, count)
    return pa.table(
        {
            "x": x,
            "z": z,
            "twice": 2 * x,
            "g": np.array(LEVELS)[g],
            "k": k.astype("int8"),
            "flag": rng.random(count) < 0.5,
            "id": 2**53 + k,
            "huge": 2**63 + k.astype("uint64"),
            "ratio": np.array([0.1, 1 / 3, np.inf])[firm % 3],
            "coded": pa.array(10 * (at % 3)).dictionary_encode(),
            "gaps": [[None, "a", "b"][n % 3] for n in firm],
            "rare": [f"r{n}" if n < 12 else "ab"[n % 2] for n in at],
            "firm": firm,
            "day": [dt.date(2024, 1 + n % 3, 1) for n in at],
            "zoned": pa.array(3600 * (at % 4), pa.timestamp("s", "Asia/Tokyo")),
            "stamp": 1.7e18 + 1e9 * np.round(100 * z),
            "year": 2000.0 + at % 25,
            "y": signal + z + rng.normal(size=count),
            "cost": rng.gamma(20, np.exp(signal / 4) / 20),
            "claims": claims,
            "spread": rng.negative_binomial(2, 2 / (2 + np.exp(1 + signal))),
            "even": 2 + at % 2,
            "none": claims * (g != 1) * (firm != 2),
            "sold": sold,
            "word": np.where(sold, "yes", "no"),
            "sure": (sold | (g == 1)) & (firm != 2),
            "choice": np.array(["bus", "car", "it's"])[choice],
            "never": np.where(g == 1, choice % 2, choice),
            **dict(zip("abc", shares.T)),
        }
    )


def _kind(formula, family="gaussian", **options):
    return formula, {"family": family, **options}


KINDS = {
    "mean": _kind("y ~ 1"),
    "plain": _kind("claims ~ x + g + offset(log(z))", "poisson"),
    "aliased": _kind("y ~ x + twice + I(k * k / 2) + flag"),
    "no_intercept": _kind("y ~ 0 + g + x:z"),
    "labels": _kind("y ~ C(id) + C(ratio, ref=np.inf) + C(flag) + coded"),
    "unsigned": _kind("y ~ C(huge) + C(day) + C(zoned)"),
    "pooled": _kind("y ~ C(rare, min_count=5) + C(gaps, missing='level')"),
    "ordered": _kind("y ~ C(k, levels=[3, 1, 2]) + g", reference="largest"),
    "interactions": _kind("y ~ x * g + g:C(k) + i(firm, z, ref=0)"),
    "splines": _kind("y ~ bs(x, df=5) + cr(z, df=4) + poly(year, 6)"),
    "long_splines": _kind("y ~ bs(x, df=13) + bs(z, knots=[2]):g + scale(year)"),
    "surface": _kind("y ~ poly(x, 2):cr(z, df=3) + center(year):k"),
    "smooths": _kind("y ~ s(x, k=5) + s(z, by=g, k=4) + s(firm, cyclic=[0, 6]) + g"),
    "smooth_surface": _kind("claims ~ te(x, z, k=3) + s(year, by=k, k=4)", "poisson"),
    "bands": _kind("y ~ cut(x, [-inf, -9, 0, 1, 9], right=False) + qcut(z, 3):k"),
    "large_numbers": _kind("y ~ stamp + year + I(year ** 2) + I(year ** 3)"),
    "weighted": _kind("cost ~ x", "gamma", weights="z", freq_weights="k", cov="HC1"),
    "clustered": _kind("claims / z ~ x", "tweedie(1.5)", cluster=["firm", "k^g"]),
    "dot": _kind("y ~ . - twice"),
    **{
        link: _kind("word ~ x + g", "binomial", link=link)
        for link in ("logit", "probit", "cloglog", "cauchit")
    },
    **{
        link: _kind("cost ~ x", "inverse_gaussian", link=link)
        for link in ("sqrt", "inverse", "inverse_squared")
    },
    "trials": _kind("cbind(claims, k) ~ x", "quasibinomial"),
    "theta": _kind("spread ~ x", "negative_binomial"),
    "infinite_theta": _kind("even ~ x", "negative_binomial"),
    "beta": _kind("a ~ x", "beta"),
    "dirichlet": _kind("cbind(a, b, c) ~ x + g", "dirichlet"),
    "multinomial": _kind("choice ~ x + g", "multinomial"),
    "ordinal": _kind("I(minimum(claims, 3)) ~ x + g + offset(log(z))", "ordinal"),
    "power": _kind("I(claims * cost) ~ x + g", "tweedie"),
    "separated": _kind("sure ~ x + g + C(firm)", "binomial"),
    "separated_counts": _kind("none ~ x + g", "poisson"),
    "separated_classes": _kind("never ~ x + g", "multinomial"),
    "absorbed": _kind("y ~ x | firm + g^k^flag + day", cluster="firm"),
    "instruments": _kind("y ~ g | z + z:flag ~ C(k) + poly(x, 2)", cov="HC1"),
    "instruments_absorbed": _kind("y ~ x | firm | z ~ qcut(cost, 3)"),
    "second_factor": _kind("y ~ i(firm, C(ratio), ref=[0, 1], ref2=np.inf)"),
    "absorbed_slopes": _kind("y ~ x | firm[year, z] + g[[z]]", cluster="firm"),
    "absorbed_limits": _kind("none ~ x | firm + g", "poisson"),
    "ridge": _kind("y ~ x + g", penalty=fastglm.Ridge(0.1, free=["x"])),
    "elastic_net": _kind(
        "sold ~ x + z + g * flag",
        "binomial",
        penalty=fastglm.ElasticNet(0.02, 0.9, standardize=True, weights={"x": 2}),
    ),
    "group_lasso": _kind(
        "choice ~ x + g", "multinomial", penalty=fastglm.GroupLasso(0.01)
    ),
    "free_factor": _kind("y ~ x + g + C(k)", penalty=fastglm.Ridge(0.1, free=["g"])),
    "trends": _kind("y ~ g * (year + I(year ** 2))"),
    "empty_cells": _kind("y ~ C(ratio) * C(firm > 3)"),
    "merged": _kind(
        "y ~ C(firm, groups={'few': [0, 1, 9]}) * flag"
        " + C(day, groups={'late': ['2024-02-01', '2024-03-01']})"
        " + C(gaps, groups={'ab': ['a', 'b']}, missing='level')"
        " + cut(z, [0, 2, 9], labels=['low', 'high'])"
        " + bs(x, df=3, degree=1) + cr(year, knots=[2005, 2010, 2020])"
    ),
    "random_effects": _kind("y ~ s(z, k=4) + (1 + x || firm) + (1 | g^flag)"),
    "constrained": _kind(
        "claims ~ bs(x, df=5, monotone='increasing') + C(firm, monotone='decreasing') + z + k",
        "poisson",
        bounds={"z": (None, 0.1)},
        fixed={"k": 0.05},
    ),
    "naive_bayes": _kind("choice ~ x + z"),
    "path": _kind("y ~ x + g"),
}


@cache
def fitted(kind):
    formula, options = KINDS[kind]
    data = rows().select(["g", "y", "twice", "x"]) if kind == "dot" else rows()
    with warnings.catch_warnings(action="ignore", category=fastglm.FitWarning):
        if kind == "naive_bayes":
            return fastglm.expfam.naive_bayes(formula, data)
        if kind == "path":
            return fastglm.fit_path(formula, data, alphas=3, folds=2).best
        return fastglm.fit(formula, data, **options)


def changed(table, **columns):
    """The table with new first values in some columns."""
    for name, firsts in columns.items():
        values = [*firsts, *table[name].to_pylist()[len(firsts) :]]
        at = table.schema.get_field_index(name)
        table = table.set_column(at, name, pa.array(values, table[name].type))
    return table
