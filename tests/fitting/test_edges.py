"""Combinations of features that are each simple alone."""

import numpy as np
import pandas as pd
import pytest

import fastglm
from fastglm.fitting import problem

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"x": rng.normal(size=900), "g": rng.choice(list("abcde"), 900)}
    )
    data["y"] = rng.poisson(np.exp(0.4 * data.x + (data.g == "c")))
    return data


@pytest.fixture(params=["narrow", "wide"])
def width(request, monkeypatch):
    if request.param == "wide":
        monkeypatch.setattr(problem, "MOST_NARROW", 0)


def test_a_ridge_does_not_remember_an_unbalanced_start(rows, width):
    options = {"family": "poisson", "penalty": fastglm.Ridge(1e-3)}
    start = fastglm.fit(
        "y ~ x + g", rows, family="poisson", penalty=fastglm.Lasso(0.01)
    )
    warm = fastglm.fit("y ~ x + g", rows, start=start, **options)
    assert warm.coef.filter(like="g[").sum() == pytest.approx(0, abs=1e-6)


def test_a_free_level_without_events_is_separated_under_a_penalty(rows, width):
    rows.loc[rows.g == "b", "y"] = 0
    penalty = fastglm.Lasso(0.05, free=["g"])
    model = fastglm.fit("y ~ x + g", rows, family="poisson", penalty=penalty)
    rest = rows[rows.g != "b"]
    same = fastglm.Lasso(0.05 * len(rows) / len(rest), free=["g"])
    limit = fastglm.fit("y ~ x + g", rest, family="poisson", penalty=same)
    assert model.separated == ["g[T.b]"]
    np.testing.assert_allclose(model.predict(rest), limit.predict(rest), rtol=1e-4)
    assert model.predict(rows[rows.g == "b"]).max() < 1e-30


def test_a_path_without_overdispersion_is_the_poisson_path(rows, width):
    rows["y"] = np.random.default_rng(1).binomial(3, 1 / (1 + np.exp(-0.3 * rows.x)))
    options = {"alphas": 4, "folds": 3}
    with pytest.warns(fastglm.FitWarning, match="not overdispersed"):
        path = fastglm.fit_path("y ~ x", rows, family="negative_binomial", **options)
    poisson = fastglm.fit_path("y ~ x", rows, family="poisson", **options)
    np.testing.assert_allclose(path.coef, poisson.coef, atol=2e-6)


def test_a_new_absorbed_level_gets_the_first_fitted_effect(rows):
    rows.loc[rows.g == "a", "y"] = 0
    model = fastglm.fit("y ~ x | g", rows, family="poisson")
    new = pd.DataFrame({"x": [0.5, 0.5], "g": ["new", "b"]})
    unseen, first = model.predict(new, unseen="reference")
    assert unseen == pytest.approx(first)


@pytest.mark.parametrize("formula", ["z ~ 1", "z ~ x | g"])
def test_the_summary_notes_overdispersion_without_a_whole_hessian(rows, formula):
    model = fastglm.fit(formula, rows.assign(z=10 * rows.y), family="poisson")
    assert "Pearson dispersion" in str(model.summary())


def test_a_warning_stands_once_though_the_fit_is_solved_twice(rows):
    rows["y"] *= 5 * (rows.g != "a")
    assert len(fastglm.fit("y ~ x | g", rows, family="negative_binomial").warnings) == 1


def test_a_reference_for_the_response_is_refused(rows):
    with pytest.raises(fastglm.FormulaError, match="levels="):
        fastglm.fit("C(g, ref='b') ~ x", rows, family="multinomial")


def test_dense_columns_count_toward_the_limit_in_every_class():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 150))).add_prefix(
        "x"
    )
    with pytest.raises(fastglm.FormulaError, match="coefficients"):
        fastglm.fit("y ~ .", data.assign(y=np.arange(400) % 100), family="multinomial")


def test_the_pass_for_a_sandwich_is_not_held_to_max_passes(rows):
    passes = fastglm.fit("y ~ x", rows, family="poisson").passes
    model = fastglm.fit("y ~ x", rows, family="poisson", cov="HC0", max_passes=passes)
    assert model.passes == passes + 1


@pytest.mark.parametrize("light", [1e-6, 1e-8, 1e-10])
def test_columns_that_are_collinear_only_under_the_weights_keep_their_digits(light):
    rng, odd = np.random.default_rng(0), np.arange(10_000) < 4
    x, w = rng.normal(size=10_000), np.where(odd, light, 1)
    data = pd.DataFrame({"x": x, "s": x + odd, "w": w, "y": rng.normal(x)})
    model = fastglm.fit("y ~ x + s", data, weights="w")
    columns = np.c_[np.ones(10_000), x, data.s - x, data.y]
    r = np.linalg.qr(columns * np.sqrt(w)[:, None], "r")
    error = abs(r[3, 3] / r[2, 2]) / np.sqrt(10_000 - 3)
    assert model.std_errors["s"] == pytest.approx(error, rel=1e-6)
    assert model.coef["s"] == pytest.approx(r[2, 3] / r[2, 2], abs=1e-4 * error)
