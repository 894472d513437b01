"""Random effects, against the textbook formulas on the whole design matrix."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from threadpoolctl import threadpool_limits

import fastglm
from fastglm.fitting import random_effects
from fastglm.passes import bordered

FORMULA = "y ~ x + f + (1 | g) + (0 + x | g) + (1 | h)"


def rows(seed=0, count=400, levels=25):
    rng = np.random.default_rng(seed)
    g, h, f = (rng.integers(size, size=count) for size in (levels, 8, 3))
    x, z, effects = (
        rng.normal(1, 1, count),
        rng.random(count),
        rng.normal(size=(3, levels)),
    )
    eta = 0.3 * (x + f) + 0.5 * effects[0, g] + 0.3 * effects[1, g] * x
    eta += 0.5 * effects[2, h] + 0.4 * np.sin(6 * z) - 0.5
    latent = rng.logistic(eta)
    return pd.DataFrame(
        {"x": x, "z": z, "g": g, "h": np.array(list("abcdefgh"))[h]}
        | {"f": np.array(list("pqr"))[f], "w": rng.uniform(0.5, 2, count)}
        | {
            "y": rng.normal(eta),
            "yes": latent > 0,
            "grade": np.digitize(latent, [-1, 0, 1]),
        }
        | {"n": rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, count))}
        | {"cost": rng.gamma(3, np.exp(eta) / 3)}
        | {"share": rng.beta(8 * stats.logistic.cdf(eta), 8 * stats.logistic.sf(eta))}
    )


def matrices(data):
    """The fixed columns of `FORMULA`, and those of each random effect."""
    f, g, h = (pd.get_dummies(data[name]).to_numpy(float) for name in "fgh")
    x = data[["x"]].to_numpy()
    return np.c_[np.ones(len(data)), x, f[:, 1:]], [g, g * x, h]


def restricted_deviance(variances, noise, fixed, random, y):
    """Minus twice the restricted log-likelihood, from the covariance of the rows."""
    covariance = np.diag(noise) + sum(v * z @ z.T for v, z in zip(variances, random))
    precision = np.linalg.inv(covariance)
    information = fixed.T @ precision @ fixed
    residual = y - fixed @ np.linalg.solve(information, fixed.T @ precision @ y)
    determinants = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(information)[1]
    return determinants + residual @ precision @ residual


def posterior(model, data, weights):
    """All the columns, and `dispersion * (X'WX + S)⁻¹` at the model's variances."""
    fixed, random = matrices(data)
    columns = np.hstack([fixed, *random])
    ridge = [np.full(z.shape[1], 1 / v) for z, v in zip(random, model.variances)]
    information = columns.T * np.asarray(weights) @ columns / model.dispersion
    return columns, np.linalg.inv(information + np.diag(np.r_[0, 0, 0, 0, *ridge]))


def every(model, column):
    by_level = [table[column] for table in model.random_effects.values()]
    return np.concatenate([model.table()[column], *by_level])


@pytest.fixture(params=["whole", "table", "pairs"])
def sums(request, monkeypatch):
    """Each way to sum the products with the levels, which else follows from their number."""
    if request.param != "whole":
        monkeypatch.setattr(bordered, "MOST_WHOLE", 0)
    if request.param == "pairs":
        monkeypatch.setattr(bordered, "_SMALL_TABLE", 0)


def test_a_gaussian_model_has_the_most_restricted_likelihood():
    data = rows(count=150, levels=12)
    model = fastglm.fit(FORMULA, data, weights="w")
    fixed, random = matrices(data)

    def deviance(logs):
        *variances, noise = np.exp(logs)
        return restricted_deviance(
            variances, noise / data.w, fixed, random, data.y.values
        )

    with threadpool_limits(1):
        best = np.exp(optimize.minimize(deviance, np.full(4, -1.0)).x)
    assert list(model.variances.index) == ["g", "x | g", "h"]
    assert [*model.variances, model.dispersion] == pytest.approx(best, rel=1e-3)


def test_estimates_errors_and_intervals_solve_hendersons_equations(sums):
    data = rows(1)
    model = fastglm.fit(FORMULA, data, weights="w")
    columns, covariance = posterior(model, data, data.w)
    b = covariance @ columns.T @ (data.w * data.y) / model.dispersion
    assert every(model, "estimate") == pytest.approx(b, abs=1e-6)
    assert every(model, "std_error") == pytest.approx(np.sqrt(covariance.diagonal()))
    variances = (columns @ covariance * columns).sum(axis=1)
    edf = variances @ data.w / model.dispersion
    assert model.df_resid == pytest.approx(len(data) - edf)
    interval, critical = (
        model.predict_interval(data),
        stats.t.isf(0.025, model.df_resid),
    )
    reach = (interval["upper"] - interval["mean"]).to_numpy()
    assert reach == pytest.approx(critical * np.sqrt(variances))


def test_a_poisson_model_is_the_reml_fit_of_its_own_working_model(sums):
    data = rows(1, 200, 12)
    model = fastglm.fit("n" + FORMULA[1:], data, family="poisson")
    mean, (fixed, random) = model.predict(data), matrices(data)
    working = np.log(mean) + (data.n.to_numpy() - mean) / mean
    columns, covariance = posterior(model, data, mean)
    b = covariance @ columns.T @ (mean * working)
    assert every(model, "estimate") == pytest.approx(b, abs=1e-4)
    slopes = optimize.approx_fprime(
        np.log(model.variances.to_numpy()),
        lambda logs: restricted_deviance(
            np.exp(logs), 1 / mean, fixed, random, working
        ),
        1e-5,
    )
    assert slopes == pytest.approx(0, abs=2e-3)
    # The slope of x is averaged over the rows, each with its own group's.
    of_x = np.zeros(columns.shape)
    of_x[:, 1], of_x[:, 16:28] = 1, random[0]
    gradient = mean @ (of_x + columns * (of_x @ b)[:, None]) / len(data)
    effect = model.marginal_effects(data).loc[("x", "slope")]
    assert effect["estimate"] == pytest.approx(np.mean(mean * (of_x @ b)), rel=1e-3)
    error = np.sqrt(gradient @ covariance @ gradient)
    assert effect["std_error"] == pytest.approx(error, rel=1e-3)


@pytest.mark.filterwarnings("ignore:These smooths")
@pytest.mark.parametrize(
    ("response", "family", "link"),
    [
        ("yes", "binomial", "probit"),
        ("yes", "binomial", "cauchit"),
        ("n", "negative_binomial", None),
        ("cost", "gamma", None),
        ("cost", "inverse_gaussian", "log"),
        ("share", "beta", None),
        ("grade", "ordinal", None),
    ],
)
def test_every_way_to_sum_gives_one_fit(response, family, link, monkeypatch):
    data = rows(2, 1500)
    formula = f"{response} ~ f + te(x, z, k=3) + (1 + x || g) + (1 | h)"
    whole = fastglm.fit(formula, data, family=family, link=link)
    monkeypatch.setattr(bordered, "MOST_WHOLE", 0)
    monkeypatch.setattr(bordered, "_SMALL_TABLE", 0)
    paired = fastglm.fit(formula, data, family=family, link=link)
    assert whole.variances["g"] > 0.02
    for column in ("estimate", "std_error"):
        assert every(paired, column) == pytest.approx(every(whole, column), abs=1e-6)
    pd.testing.assert_frame_equal(paired.thresholds, whole.thresholds)


def test_credibility_is_buhlmanns():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"g": rng.integers(20, size=200), "w": rng.uniform(1, 5, 200)})
    data["y"] = rng.normal(rng.normal(size=20)[data.g], 3 / np.sqrt(data.w))
    model = fastglm.fit("y ~ (1 | g)", data, weights="w")
    table, exposure = model.random_effects["g"], data.groupby("g").w.sum()
    credibility = exposure / (exposure + model.dispersion / model.variances["g"])
    means = (data.w * data.y).groupby(data.g).sum() / exposure
    collective = np.average(means, weights=credibility)
    assert list(table) == ["estimate", "std_error", "rows", "exposure", "credibility"]
    assert table.rows.to_dict() == data.g.value_counts().to_dict()
    assert table.exposure.to_numpy() == pytest.approx(exposure)
    assert table.credibility.to_numpy() == pytest.approx(credibility)
    assert table.estimate.to_numpy() == pytest.approx(
        credibility * (means - collective)
    )


def test_a_variance_of_zero_gives_the_model_without_the_effect():
    data = rows(4)
    data["y"] -= data.groupby("g").y.transform("mean")
    model, plain = (fastglm.fit(f"y ~ 1{more}", data) for more in (" + (1 | g)", ""))
    assert model.variances["g"] == 0
    assert not model.random_effects["g"][["estimate", "credibility"]].any(axis=None)
    assert model.std_errors["Intercept"] == pytest.approx(plain.std_errors["Intercept"])
    assert not model.warnings


@pytest.mark.parametrize("unseen", ["error", "nan", "reference"])
def test_a_new_level_scores_as_zero_with_the_variance_of_its_prior(unseen):
    data = rows(1)
    model = fastglm.fit("y ~ x + (1 + x || g) + (1 | h^f)", data)
    new = pd.DataFrame({"x": [2.0, 2.0], "g": [99, 3], "h": "z", "f": "p"})
    columns, effects = np.array([1, 2.0]), model.random_effects
    own = effects["g"].estimate[3] + 2 * effects["x | g"].estimate[3]
    expected = columns @ model.coef + np.array([0, own])
    assert model.predict(new, unseen=unseen) == pytest.approx(expected)
    scores = duckdb.from_df(new).select(model.to_sql(unseen=unseen)).fetchall()
    assert np.ravel(scores) == pytest.approx(expected)
    variance = columns @ model.cov @ columns + model.variances @ [1, 4, 1]
    reach = stats.t.isf(0.025, model.df_resid) * np.sqrt(variance)
    upper = model.predict_interval(new, unseen=unseen)["upper"][0]
    assert upper == pytest.approx(expected[0] + reach)


def test_a_saved_model_keeps_its_tables_and_intervals(sums, tmp_path):
    data = rows()
    model = fastglm.fit(
        "n ~ te(x, z, k=3) + (1 + x || g) + (1 | h)", data, family="poisson"
    )
    model.save(tmp_path / "model.json")
    loaded = fastglm.load(tmp_path / "model.json")
    assert loaded.summary() == model.summary()
    assert "Random effects" in loaded.summary()
    assert loaded.random_effects["x | g"].equals(model.random_effects["x | g"])
    assert loaded.predict_interval(data).equals(model.predict_interval(data))
    terms = loaded.predict(data, kind="terms")
    assert list(terms)[2:5] == ["(1 | g)", "(x | g)", "(1 | h)"]
    assert terms.sum(axis=1).to_numpy() == pytest.approx(model.predict(data, "link"))


@pytest.mark.parametrize(
    "held", [{"fixed": {"x": 0.1}}, {"bounds": {"x": (None, 0.1)}}]
)
def test_errors_take_a_coefficient_that_is_held_as_known(held):
    data = rows(1)
    model = fastglm.fit(FORMULA, data, **held)
    _, covariance = posterior(model, data, np.ones(len(data)))
    given_x = covariance.diagonal() - covariance[1] ** 2 / covariance[1, 1]
    assert every(model, "std_error")[2:] == pytest.approx(np.sqrt(given_x[2:]))


def test_repeated_rows_are_frequency_weights():
    data = rows().assign(times=lambda d: 1 + d.index % 3)
    counted = fastglm.fit(FORMULA, data, freq_weights="times")
    repeated = fastglm.fit(FORMULA, data.loc[data.index.repeat(data.times)])
    for column in ("estimate", "std_error"):
        assert every(counted, column) == pytest.approx(every(repeated, column))


@pytest.mark.filterwarnings("ignore:These smooths")
def test_many_levels_streamed_with_a_pilot_recover_their_variances(tmp_path):
    data = rows(5, 120_000, 4_000)
    data.sort_values("g").to_parquet(tmp_path / "rows.parquet", row_group_size=10_000)
    formula = FORMULA.replace("y ~", "cost ~ s(z) +")
    model = fastglm.fit(formula, data, family="gamma")
    streamed = fastglm.fit(formula, tmp_path, family="gamma", memory="2MB")
    assert model.variances.to_numpy()[:2] == pytest.approx([0.25, 0.09], rel=0.1)
    gaps = every(streamed, "estimate") - every(model, "estimate")
    assert np.abs(gaps / every(model, "std_error")).max() < 1e-3


def test_few_rows_in_each_level_settle_within_a_hundredth_of_an_error():
    data = rows(6, 40_000, 20_000)
    model, exact = (
        fastglm.fit("cost ~ x + (1 | g)", data, family="gamma", tol=tol)
        for tol in (1e-4, 1e-9)
    )
    gaps = every(model, "estimate") - every(exact, "estimate")
    assert np.abs(gaps / every(exact, "std_error")).max() < 0.01


def test_the_summary_notes_the_bias_of_small_groups_of_binary_outcomes():
    small, large = (
        fastglm.fit(f"yes ~ (1 | {group})", rows(), family="binomial") for group in "gh"
    )
    assert "too small" in small.summary()
    assert "too small" not in large.summary()


def test_a_row_for_each_level_needs_a_known_dispersion():
    data = rows().reset_index()
    assert fastglm.fit("n ~ (1 | index)", data, family="poisson").variances["index"] > 0
    with pytest.raises(fastglm.DataError, match="index has one row"):
        fastglm.fit("y ~ (1 | index)", data)


@pytest.mark.parametrize("seed", range(4))
def test_a_response_that_is_constant_within_levels_is_refused(seed):
    data = rows(seed)
    data["y"] = data.groupby("g").y.transform("mean") + seed * data.x
    with pytest.raises(fastglm.DataError, match="fitted exactly"):
        fastglm.fit("y ~ x + (1 | g)", data)


def test_pairs_of_levels_that_outgrow_memory_are_refused(monkeypatch):
    monkeypatch.setattr(bordered, "MOST_WHOLE", 0)
    monkeypatch.setattr(bordered, "_SMALL_TABLE", 0)
    monkeypatch.setattr(bordered, "free_memory", lambda: 1_000)
    with pytest.raises(fastglm.FormulaError, match="pairs"):
        fastglm.fit(FORMULA, rows())


def test_two_large_factors_are_refused(monkeypatch):
    monkeypatch.setattr(random_effects, "MOST_OTHER_COLUMNS", 20)
    with pytest.raises(fastglm.FormulaError, match=r"Only one.*\(1 \| g\) has 25"):
        fastglm.fit("y ~ (1 | g) + (1 | g^h)", rows())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ (0 + f | g)", {}, r"g\^f"),
        ("y ~ x + (1 | g) | h", {}, "absorbed"),
        ("y ~ (1 | g) | x ~ z", {}, "(?i)random effect"),
        ("y ~ x + (1 | g)", {"penalty": fastglm.Ridge(1)}, "penalty"),
        ("y ~ x + (1 | g)", {"cluster": "g"}, "cluster="),
        ("y ~ x + (1 | g)", {"cov": "HC1"}, "cov="),
        ("f ~ x + (1 | g)", {"family": "multinomial"}, "one linear predictor"),
    ],
)
def test_what_cannot_be_combined_is_refused_by_name(formula, options, message):
    with pytest.raises(fastglm.Error, match=message):
        fastglm.fit(formula, rows(), **options)
