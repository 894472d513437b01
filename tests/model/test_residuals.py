"""Residuals and linear hypotheses, against statsmodels."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fastglm


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(
        {"x": rng.normal(size=400), "g": rng.choice(list("abc"), 400)}
    ).assign(w=rng.uniform(0.5, 2, 400), years=rng.uniform(0.5, 2, 400))
    return frame.assign(
        count=rng.poisson(np.exp(frame.x / 3)),
        cost=rng.gamma(2, np.exp(frame.x / 3)),
        hit=rng.integers(2, size=400),
    )


@pytest.mark.parametrize(
    ("response", "ours", "theirs"),
    [
        ("count", "poisson", sm.families.Poisson()),
        ("cost", "gamma", sm.families.Gamma(sm.families.links.Log())),
        ("cost", "gaussian", sm.families.Gaussian()),
        ("hit", "binomial", sm.families.Binomial()),
    ],
)
def test_residuals_are_those_of_statsmodels(rows, tmp_path, response, ours, theirs):
    formula = f"{response} ~ x + g"
    model = fastglm.fit(
        f"{formula} + offset(years)", rows, family=ours, weights="w", tol=1e-8
    )
    truth = smf.glm(
        formula, rows, family=theirs, var_weights=rows.w, offset=rows.years
    ).fit(tol=1e-13)
    for kind in "pearson", "deviance":
        expected = getattr(truth, f"resid_{kind}")
        np.testing.assert_allclose(model.predict(rows, kind), expected, atol=1e-5)
        model.predict_to(rows, tmp_path / kind, kind=kind)
        written = pd.read_parquet(tmp_path / kind).prediction
        np.testing.assert_allclose(written, expected, atol=1e-5)


def test_residuals_of_counts_and_labels_add_up_to_the_deviance(rows):
    rows = rows.assign(label=rows.hit.map({0: "no", 1: "yes"}))
    for formula, family in [
        ("cbind(count, hit + 1) ~ x", "binomial"),
        ("label ~ x", "binomial"),
        ("count ~ x | g", "negative_binomial"),
    ]:
        model = fastglm.fit(
            formula, rows.assign(count=rows["count"] ** 2), family=family
        )
        found = model.predict(rows.assign(count=rows["count"] ** 2), "deviance")
        assert found @ found == pytest.approx(model.deviance)
    with pytest.raises(fastglm.Error, match="no single residual"):
        fastglm.fit("g ~ x", rows, family="multinomial").predict(rows, "pearson")


def test_sql_without_the_offset_needs_no_exposure(rows):
    model = fastglm.fit("count ~ x + offset(log(years))", rows, family="poisson")
    rates = duckdb.from_df(rows[["x"]]).select(model.to_sql(offset=False)).fetchall()
    np.testing.assert_allclose(np.ravel(rates), model.predict(rows) / rows.years)


def test_linear_hypotheses_give_the_f_test_of_statsmodels(rows):
    model, truth = (
        fastglm.fit("cost ~ x + g", rows),
        smf.ols("cost ~ x + g", rows).fit(),
    )
    expected = truth.f_test("g[T.b] = g[T.c], g[T.c] = 0.1, 2 * x - Intercept = -1")
    test = model.wald(
        "g[T.b] = `g[T.c]` == 0.1", "(x - Intercept / 2) * 2 + 1", "g[T.b] = 0.1"
    )
    assert (test.df, len(test.table)) == (3, 4)
    assert test.statistic / 3 == pytest.approx(expected.fvalue)
    assert test.p_value == pytest.approx(expected.pvalue)


@pytest.mark.parametrize(
    ("hypotheses", "cause"),
    [
        (["1 = 1"], "names no coefficient"),
        (["xx = 0"], "no coefficient 'xx'. Did you mean 'x'"),
        (["x * x = 0"], "not linear"),
        (["x >= 0"], "is an equation"),
        (["x = 0", "2 * x = 1"], "contradict"),
        (["x / 0 = 1"], "not finite"),
        ([], "one hypothesis or more"),
    ],
)
def test_a_bad_hypothesis_names_its_cause(rows, hypotheses, cause):
    with pytest.raises(fastglm.FormulaError, match=cause):
        fastglm.fit("cost ~ x + g", rows).wald(*hypotheses)
