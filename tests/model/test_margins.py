"""Marginal effects against statsmodels and finite differences of predictions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fastglm

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")


@pytest.fixture
def d():
    rng, n = np.random.default_rng(0), 800
    d = pd.DataFrame({"x": rng.uniform(1, 3, n), "z": rng.normal(size=n)})
    d["g"], d["k"] = rng.choice(list("abc"), n), rng.integers(1, 4, n)
    d["b"], d["w"] = rng.random(n) < 0.5, rng.uniform(1, 2, n)
    d["y"] = rng.poisson(np.exp(0.3 * d.z + 0.2 * d.x - 0.5 * (d.g == "b")))
    d[["s1", "s2", "s3"]] = rng.dirichlet([2, 3, 4], n)
    return d.assign(hit=1 * (d.y > 0), kind=d.y.clip(0, 2))


def by_differences(model, d, weights):
    def mean(**columns):
        return np.average(model.predict(d.assign(**columns)), 0, weights)

    return np.array(
        [
            (mean(x=d.x + 1e-6) - mean(x=d.x - 1e-6)) / 2e-6,
            mean(g="c") - mean(g="a"),
            mean(b=True) - mean(b=False),
            mean(k=3) - mean(k=1),
        ]
    ).T.ravel()


def chosen(table):
    keys = [("x", "slope"), ("g", "c - a"), ("b", "True - False"), ("k", "3 - 1")]
    classes = table.index.unique(0) if table.index.nlevels == 3 else [None]
    return table.loc[[k if c is None else (c, *k) for c in classes for k in keys]]


@pytest.mark.parametrize(
    ("formula", "family", "link"),
    [
        ("y ~ bs(x, df=4) * g + b + C(k) + offset(log(x * k))", "poisson", None),
        ("y ~ poly(x, 2) + g + b * z + C(k)", "gaussian", None),
        ("hit ~ I(x ** 2) + log(x):b + g + C(k) + k:z", "binomial", "probit"),
        (
            "hit ~ clip(x, 1.5, 2.5) + I(z / x) + i(g, x, ref='a') + b + C(k)",
            "binomial",
            None,
        ),
        ("kind ~ cr(x, df=3) + g + b + C(k)", "multinomial", None),
        ("cbind(s1, s2, s3) ~ sqrt(x) + g + b + C(k)", "dirichlet", None),
        ("s1 ~ scale(x) + g + I(g == 'c'):z + b + C(k)", "beta", None),
    ],
)
def test_effects_and_errors_match_finite_differences(d, formula, family, link):
    model = fastglm.fit(formula, d, family=family, link=link, weights="w", cov="HC1")
    found, truth = chosen(model.marginal_effects(d)), by_differences(model, d, d.w)
    np.testing.assert_allclose(found.estimate, truth, rtol=1e-5, atol=1e-8)
    state, gradient = model.state, []
    own = state.covariance.indices < state.predictor.coefficients.size
    for place in state.covariance.indices[own]:
        b = state.predictor.coefficients.copy()
        b.flat[place] += 1e-4
        moved = replace(state, predictor=replace(state.predictor, coefficients=b))
        gradient.append((by_differences(fastglm.Model(moved), d, d.w) - truth) / 1e-4)
    g, cov = np.array(gradient), state.covariance.matrix[np.ix_(own, own)]
    np.testing.assert_allclose(found.std_error**2, (cov @ g * g).sum(0), rtol=3e-3)


def test_logit_matches_statsmodels_even_with_a_huge_mean(d):
    truth = smf.logit("hit ~ b + x + z", d).fit(disp=0).get_margeff(dummy=True)
    d["x"] += 1e8
    found = fastglm.fit("hit ~ b + x + z", d, family="binomial").marginal_effects(d)
    np.testing.assert_allclose(found.estimate, truth.margeff, rtol=1e-4)
    np.testing.assert_allclose(found.std_error, truth.margeff_se, rtol=1e-3)


def test_bands_and_steps_are_contrasts(d):
    model = fastglm.fit("y ~ cut(x, [1, 2, 3]) + I(z > 0)", d)
    found = model.marginal_effects(d)
    assert list(found.index) == [("x", "(2, 3] - (1, 2]"), ("I(z > 0)", "True - False")]
    np.testing.assert_allclose(found, model.table()[1:])


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_absorbed_effects_give_errors_only_where_they_cancel(d, family):
    found = fastglm.fit("y ~ x + g | k", d, family=family).marginal_effects(d)
    truth = fastglm.fit("y ~ x + g + C(k)", d, family=family).marginal_effects(d)[:3]
    np.testing.assert_allclose(found.estimate, truth.estimate, atol=1e-4)
    errors = truth.std_error if family == "gaussian" else np.nan
    np.testing.assert_allclose(found.std_error, errors, rtol=1e-3)


def test_a_penalised_fit_has_estimates_alone(d):
    formula, penalty = "y ~ x + g + b + C(k)", fastglm.Ridge(0.1)
    model = fastglm.fit(formula, d, family="poisson", penalty=penalty)
    found = chosen(model.marginal_effects(d))
    np.testing.assert_allclose(found.estimate, by_differences(model, d, None), 1e-5)
    assert found.std_error.isna().all()


def test_separated_columns_get_no_error(d):
    d = d.assign(y=d.y * (d.g != "c"))
    model = fastglm.fit("y ~ x + g + b + C(k)", d, family="poisson")
    found = model.marginal_effects(d)
    truth = by_differences(model, d, None)
    np.testing.assert_allclose(chosen(found).estimate, truth, 1e-5)
    assert list(found.index[found.std_error.isna()]) == [("g", "c - a")]


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial"])
def test_effects_that_leave_the_span_of_the_data_are_undetermined(d, family):
    d = d.assign(twice=2 * d.x, in_c=1.0 * (d.g == "c"))
    model = fastglm.fit("hit ~ x + twice + z + g + in_c", d, family=family)
    effects = model.marginal_effects(d).estimate
    assert list(effects[["x", "twice", "z"]].isna()) == [True, True, False]
    assert np.isnan(effects["g", "c - a"])
    # Rows of c would leave the span at a and at b alike, which cancels in a linear model.
    assert np.isnan(effects["g", "b - a"]) == (family != "gaussian")
    assert not model.marginal_effects(d, unseen="reference").estimate["g"].isna().any()


def test_a_contrast_into_an_empty_cell_is_undetermined(d):
    d = d[(d.g != "a") | (d.k != 1)]  # the cell of both references
    effects = fastglm.fit("y ~ g * C(k) + z", d, family="poisson").marginal_effects(d)
    assert list(effects.index[effects.estimate.notna()]) == [("z", "slope")]


def test_sql_gives_no_number_where_the_fit_determines_none(d):
    duckdb = pytest.importorskip("duckdb")
    model = fastglm.fit("y ~ x + twice", d.assign(twice=2 * d.x), family="poisson")
    rows = duckdb.from_df(pd.DataFrame({"x": [1.0, 1.0], "twice": [2.0, 3.0]}))
    (first,), (second,) = rows.select(model.to_sql("duckdb", unseen="nan")).fetchall()
    assert first == pytest.approx(np.exp(model.coef["Intercept"] + model.coef["x"]))
    assert second is None
    with pytest.raises(duckdb.Error, match="does not determine.*x, twice"):
        rows.select(model.to_sql("duckdb")).fetchall()


def test_slopes_of_logarithms_in_other_bases(d):
    natural = fastglm.fit("y ~ log(x)", d, family="poisson").marginal_effects(d)
    for name in ("log2", "log10"):
        model = fastglm.fit(f"y ~ {name}(x)", d, family="poisson")
        np.testing.assert_allclose(model.marginal_effects(d), natural, rtol=1e-4)
