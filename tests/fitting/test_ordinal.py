"""Ordinal models, against a dense likelihood and its finite differences."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools import numdiff

import fastglm
from fastglm.cli import main

LATENT = {
    "logit": stats.logistic,
    "probit": stats.norm,
    "cloglog": stats.gumbel_l,
    "cauchit": stats.cauchy,
}
GRADES = ["poor", "fair", "good", "best"]


def sample(rows=500, link="logit"):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"x": rng.normal(50, 2, rows), "g": rng.choice(list("abc"), rows)})
    d["shift"], d["shop"] = rng.normal(0, 0.3, rows), rng.integers(0, 40, rows)
    latent = (
        0.4 * (d.x - 50) - (d.g == "b") + LATENT[link].rvs(size=rows, random_state=rng)
    )
    return d.assign(y=np.searchsorted([-1, 0, 1.5], latent), n=rng.integers(1, 4, rows))


def shares(b, d, link="logit", offset=0):
    """For the three thresholds at `x = 50`, and then the slopes of `x + g`."""
    eta = b[3] * (d.x - 50) + b[4] * (d.g == "b") + b[5] * (d.g == "c") + offset
    bounds = np.r_[-np.inf, b[:3], np.inf]
    return np.diff(LATENT[link].cdf(bounds - eta.to_numpy()[:, None]))


def dense(d, link="logit", offset=0, weights=1):
    """The estimates, the bread, each row's scores, and the log-likelihood."""

    def each(b):
        return np.log(shares(b, d, link, offset)[np.arange(len(d)), d.y]) * weights

    def scores(b):
        return numdiff.approx_fprime(b, each, 1e-5, centered=True)

    start = np.array([-1, 0, 1.5, 0.4, -1, 0])
    b = optimize.root(lambda b: scores(b).sum(axis=0), start, tol=1e-9).x
    hessian = numdiff.approx_fprime(
        b, lambda b: scores(b).sum(axis=0), 1e-4, centered=True
    )
    uncentre = np.eye(6)
    uncentre[:3, 3] = 50
    return b, uncentre, np.linalg.inv(-hessian), scores(b), each(b).sum()


def assert_table(model, estimates, covariance):
    table, errors = (
        pd.concat([model.thresholds, model.table()]),
        covariance.diagonal() ** 0.5,
    )
    assert_allclose((table.estimate - estimates) / errors, 0, atol=1e-4)
    assert_allclose(table.std_error, errors, rtol=1e-4)


@pytest.mark.parametrize("link", LATENT)
def test_estimates_and_observed_errors_are_the_maximum_likelihood_ones(link):
    d = sample(link=link)
    model = fastglm.fit(
        "y ~ x + g + offset(shift)", d, family="ordinal", link=link, freq_weights="n"
    )
    b, uncentre, bread, _, loglik = dense(d, link, d["shift"], d.n.to_numpy())
    assert_table(model, uncentre @ b, uncentre @ bread @ uncentre.T)
    assert list(model.coef.index) == list(model.cov.index) == ["x", "g[T.b]", "g[T.c]"]
    assert list(model.thresholds.index) == ["0|1", "1|2", "2|3"]
    assert model.aic == pytest.approx(12 - 2 * loglik)
    assert model.df_resid == d.n.sum() - 6
    assert_allclose(model.predict(d), shares(b, d, link, d["shift"]), atol=1e-5)
    linear = b[3] * d.x + b[4] * (d.g == "b") + b[5] * (d.g == "c") + d["shift"]
    assert_allclose(model.predict(d, kind="link"), linear, atol=1e-3)
    null = fastglm.fit(
        "y ~ offset(shift)", d, family="ordinal", link=link, freq_weights="n"
    )
    assert model.null_deviance == pytest.approx(null.deviance)
    assert model.lr_test(null)["df"] == 3


def test_robust_and_clustered_errors_cover_the_thresholds():
    d = sample()
    b, uncentre, bread, scores, _ = dense(d)
    plain = fastglm.fit("y ~ x + g", d, family="ordinal")
    sums = pd.DataFrame(scores).groupby(d.shop).sum().to_numpy()
    for options, meat in [
        ({"cov": "HC1"}, scores.T @ scores * 500 / 494),
        ({"cluster": "shop"}, sums.T @ sums * 40 / 39),
    ]:
        covariance = uncentre @ bread @ meat @ bread @ uncentre.T
        model = fastglm.fit("y ~ x + g", d, family="ordinal", **options)
        assert_table(model, uncentre @ b, covariance)
        assert_table(plain.with_cov(d, **options), uncentre @ b, covariance)


def test_a_streamed_fit_with_a_pilot_and_a_rare_class_is_the_same():
    d = sample(60_000)
    d.loc[(d.y == 1) & (d.index > 12), "y"] = 2
    model = fastglm.fit("y ~ x + g", d, family="ordinal", memory="2MB")
    again = fastglm.fit(
        "y ~ x + g", d.sort_values("y"), family=model.family, start=model
    )
    table = pd.concat([again.thresholds, again.table()])
    assert_table(model, table.estimate, np.diag(table.std_error**2))
    assert_allclose(model.evaluate(d).metrics["deviance"], model.deviance)


def test_two_classes_are_a_logistic_model():
    d = sample().assign(y=lambda d: d.y > 1)
    model = fastglm.fit("y ~ x + g", d, family="ordinal")
    logit = fastglm.fit("y ~ x + g", d, family="binomial")
    assert_table(model, logit.coef.to_numpy() * [-1, 1, 1, 1], logit.cov.to_numpy())
    assert model.predict(d).shape == (500, 2)


def test_the_order_comes_from_numbers_categories_or_levels():
    d = sample()
    expected = fastglm.fit("y ~ x", d, family="ordinal").predict(d)
    d["text"] = np.array(GRADES)[d.y]
    d["ordered"] = pd.Categorical(d.text, GRADES, ordered=True)
    for response in [
        "ordered",
        f"C(text, levels={GRADES})",
        "I(y * 5)",
    ]:
        model = fastglm.fit(f"{response} ~ x", d, family="ordinal")
        assert_allclose(model.predict(d), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("g ~ x", "levels="),
        ("C(g) ~ x", "levels="),
        ("C(y, min_count=100) ~ x", "no place in the order"),
        ("cbind(y, n) ~ x", "one column"),
        ("y ~ 0 + x", "thresholds"),
        ("y ~ x | shop", "ordinal"),
        ("I(floor(x * 15)) ~ g", "at most 100"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(formula, message):
    with pytest.raises(fastglm.Error, match=message):
        fastglm.fit(formula, sample(), family="ordinal")


def test_a_level_that_is_always_in_the_top_class_is_separated():
    d = sample()
    d.loc[d.g == "c", "y"] = 3
    with pytest.warns(fastglm.FitWarning):
        model = fastglm.fit("y ~ x + g", d, family="ordinal")
    rest = fastglm.fit("y ~ x + g", d[d.g != "c"], family="ordinal")
    assert model.separated == ["g[T.c]"]
    assert model.coef["g[T.c]"] == np.inf
    assert_allclose(model.thresholds, rest.thresholds, rtol=1e-3)
    assert_allclose(model.predict(d[d.g == "c"])[:, 3], 1)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_a_column_that_splits_the_classes_gets_no_finite_estimate(link):
    d = sample().assign(high=lambda d: d.y > 1)
    with pytest.raises(fastglm.ConvergenceError, match="perfectly|separated"):
        fastglm.fit("y ~ x + high", d, family="ordinal", link=link)


@pytest.mark.parametrize("rows", [500, 60_000])
def test_levels_that_share_only_a_middle_class_get_no_finite_estimate(rows):
    d = sample(rows)
    d["y"] = np.where(d.g == "a", d.y.clip(0, 1), d.y.clip(1, 2))
    with pytest.raises(fastglm.ConvergenceError, match="perfectly|separated"):
        fastglm.fit("y ~ x + g", d, family="ordinal")


def test_a_penalty_shrinks_the_slopes_and_leaves_the_thresholds_free():
    d = sample()
    model = fastglm.fit("y ~ x + g", d, family="ordinal", penalty=fastglm.Lasso(10))
    assert (model.coef == 0).all()
    cumulative = np.cumsum(np.bincount(d.y))[:-1] / len(d)
    assert_allclose(
        model.thresholds.estimate, stats.logistic.ppf(cumulative), atol=1e-5
    )
    path = fastglm.fit_path(
        "y ~ x + g", d, family="ordinal", alphas=[0.1, 0.001], folds=3
    )
    assert list(path.coef.index) == list(path.best.coef.index)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_marginal_effects_carry_the_thresholds_error(link):
    d = sample(link=link)
    b, _, bread, *_ = dense(d, link)

    def effects(b):
        def mean(**columns):
            return shares(b, d.assign(**columns), link).mean(axis=0)

        slope = (mean(x=d.x + 1e-4) - mean(x=d.x - 1e-4)) / 2e-4
        return np.c_[
            slope, mean(g="b") - mean(g="a"), mean(g="c") - mean(g="a")
        ].ravel()

    gradient = numdiff.approx_fprime(b, effects, 1e-4, centered=True)
    found = fastglm.fit("y ~ x + g", d, family="ordinal", link=link).marginal_effects(d)
    assert_allclose(found.estimate, effects(b), atol=1e-5)
    assert_allclose(
        found.std_error**2, np.diag(gradient @ bread @ gradient.T), rtol=1e-3
    )


@pytest.mark.parametrize("link", LATENT)
@pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
def test_it_scores_the_same_saved_written_and_in_sql(link, tmp_path):
    duckdb = pytest.importorskip("duckdb")
    d = sample(link=link)
    d.loc[d.g == "c", "y"] = 0
    model = fastglm.fit("y ~ x + g + offset(shift)", d, family="ordinal", link=link)
    rows = d[:40].assign(x=np.linspace(20, 80, 40))
    expected = model.predict(rows)
    model.save(tmp_path / "model.json")
    loaded = fastglm.load(tmp_path / "model.json")
    assert (loaded.predict(rows) == expected).all()
    assert loaded.thresholds.equals(model.thresholds)
    assert (model.predict(rows, kind="class") == expected.argmax(axis=1)).all()
    for kind in ("response", "link"):
        model.predict_to(rows, tmp_path / kind, kind=kind)
        written = pd.read_parquet(tmp_path / kind).to_numpy().squeeze()
        assert_allclose(written, model.predict(rows, kind=kind))
    scores = duckdb.from_df(rows).select(", ".join(model.to_sql().values())).fetchall()
    assert_allclose(scores, expected, rtol=1e-9, atol=1e-250)


def test_a_saved_model_whose_thresholds_fall_is_refused(tmp_path):
    state = fastglm.fit("y ~ x", sample(), family="ordinal").state
    predictor = replace(state.predictor, auxiliary=state.predictor.auxiliary[::-1])
    fastglm.Model(replace(state, predictor=predictor)).save(tmp_path / "model.json")
    with pytest.raises(fastglm.DataError, match="distances"):
        fastglm.load(tmp_path / "model.json")


def test_the_summary_the_report_and_the_command_line_show_the_thresholds(
    tmp_path, capsys
):
    d = sample()
    model = fastglm.fit("y ~ x + g", d, family="ordinal")
    model.report(d, tmp_path / "report.html", by=["g"])
    for text in (str(model.summary()), (tmp_path / "report.html").read_text()):
        assert "1|2" in text
        assert "Intercept" not in text
    d.to_parquet(tmp_path / "d.parquet")
    arguments = ["fit", str(tmp_path / "d.parquet"), "y ~ x + g", "--family", "ordinal"]
    assert main([*arguments, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    found = [row["estimate"] for row in printed["thresholds"]]
    assert_allclose(found, model.thresholds.estimate, rtol=1e-5)
