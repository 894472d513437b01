"""Absorbed slopes against the same model with dummies."""

import warnings

import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from fastglm.errors import DataError, FormulaError


def panel(seed, firms=25, years=9, kept=0.8):
    rng = np.random.default_rng(seed)
    firm, t = np.divmod(np.arange(firms * years), years)
    data = pd.DataFrame({"firm": firm, "year": 2010 + t, "t": t - 4.0})
    data["g"], data["u"] = rng.integers(5, size=len(t)), rng.normal(size=len(t))
    data["w"], trend = rng.uniform(0.5, 2, len(t)), rng.normal(0, 0.1, firms)[firm] * t
    data["x"] = rng.normal(trend)
    data["y"] = rng.normal(0.4 * data.x + trend)
    data["count"] = rng.poisson(np.exp(2.5 + 0.2 * data.x + trend))
    return data[rng.random(len(t)) < kept].reset_index(drop=True)


def dummies(column, *numbers):
    """The indicators of a factor, times each of some numbers in turn."""
    marks = pd.get_dummies(column).to_numpy(float)
    return np.hstack([marks * np.asarray(x, float).reshape(-1, 1) for x in numbers])


def span(columns):
    """An orthonormal basis, so that the reference needs no generalised inverse."""
    u, s, _ = np.linalg.svd(np.hstack(columns), full_matrices=False)
    return u[:, s > 1e-9 * s[0]]


EFFECTS = {
    "firm[year]": lambda d: [dummies(d.firm, 1, d.t)],
    "firm[year, u] + year": lambda d: [dummies(d.firm, 1, d.t, d.u), dummies(d.t, 1)],
    "g + firm[year, I(year**2), I(year**3)]": lambda d: [
        dummies(d.firm, 1, d.t, d.t**2, d.t**3),
        dummies(d.g, 1),
    ],
    "firm[[u]] + year": lambda d: [dummies(d.firm, d.u), dummies(d.t, 1)],
    "firm + g[year] + firm[[u]]": lambda d: [
        dummies(d.firm, 1, d.u),
        dummies(d.g, 1, d.t),
    ],
}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from(list(EFFECTS)), st.sampled_from([0.5, 1]))
def test_least_squares_equals_dummies_also_for_short_units(seed, effects, kept):
    data = panel(seed, kept=kept)
    X = np.c_[data.x, span(EFFECTS[effects](data))]
    expected = sm.WLS(data.y.to_numpy(), X, data.w.to_numpy()).fit(cov_type="HC0")
    model = fastglm.fit(f"y ~ x | {effects}", data, weights="w", cov="HC0")
    assert model.coef["x"] == pytest.approx(expected.params[0], abs=1e-7)
    assert model.table().iloc[0, 1] == pytest.approx(expected.bse[0], rel=1e-6)
    np.testing.assert_allclose(model.predict(data), expected.fittedvalues, atol=1e-5)


@pytest.mark.parametrize("effects", list(EFFECTS)[:2])
def test_poisson_equals_dummies(effects):
    data = panel(1)
    X = np.c_[data.x, span(EFFECTS[effects](data))]
    expected = sm.GLM(data["count"].to_numpy(), X, sm.families.Poisson()).fit()
    model = fastglm.fit(f"count ~ x | {effects}", data, family="poisson")
    assert model.coef["x"] == pytest.approx(expected.params[0], abs=1e-5)
    assert model.table().iloc[0, 1] == pytest.approx(expected.bse[0], rel=1e-3)


def test_a_trend_that_fits_a_units_zeros_perfectly_drops_them():
    data = panel(2, kept=1)
    zeros = ((data.firm == 0) & (data.year < 2018)) | (data.firm == 1)
    data.loc[zeros, "count"] = 0
    with pytest.warns(fastglm.FitWarning, match="Dropped 17 rows"):
        model = fastglm.fit("count ~ x | firm[year]", data, family="poisson")
    rest = fastglm.fit("count ~ x | firm[year]", data[~zeros], family="poisson")
    pd.testing.assert_frame_equal(model.table(), rest.table(), rtol=1e-3)


def test_slopes_alone_leave_the_intercept():
    data = panel(3)
    X = np.c_[np.ones(len(data)), data.x, dummies(data.firm, data.u)]
    expected = sm.OLS(data.y.to_numpy(), X).fit()
    model = fastglm.fit("y ~ x | firm[[u]]", data)
    assert list(model.coef.index) == ["Intercept", "x"]
    np.testing.assert_allclose(model.coef, expected.params[:2], atol=1e-8)
    np.testing.assert_allclose(model.table().iloc[:, 1], expected.bse[:2], rtol=1e-6)
    np.testing.assert_allclose(model.fixed_effects["firm[[u]]"], expected.params[2:])
    assert model.df_resid == expected.df_resid


def test_every_slope_costs_a_degree_of_freedom_even_if_nested_in_the_clusters():
    data = panel(4)
    formula, rows = "y ~ x | firm[year, u] + year", len(data)
    hc0 = fastglm.fit(formula, data, cov="HC0", cluster="firm")
    hc1 = fastglm.fit(formula, data, cov="HC1", cluster="firm")
    assert hc1.df_resid == rows - 1 - 3 * 25 - 8
    ratio = (hc1.table().iloc[0, 1] / hc0.table().iloc[0, 1]) ** 2
    assert ratio == pytest.approx((rows - 1) / (rows - 1 - 2 * 25 - 9))
    again = fastglm.fit(formula, data).with_cov(data, cov="HC1", cluster="firm")
    pd.testing.assert_frame_equal(again.table(), hc1.table())


@pytest.fixture
def short():
    """A panel whose firm 3 has one row, and its model."""
    data = panel(5, kept=1).query("firm != 3 or year == 2012")
    return data, fastglm.fit("y ~ x | firm[year] + g", data)


def test_effects_and_slopes_add_up_to_the_prediction(short):
    data, model = short
    effects = model.fixed_effects
    assert list(effects) == ["firm", "firm[[year]]", "g"]
    total = data.firm.map(effects["firm"]) + data.g.map(effects["g"])
    total += data.firm.map(effects["firm[[year]]"]) * data.year
    np.testing.assert_allclose(total + model.coef["x"] * data.x, model.predict(data))


def test_a_unit_with_one_row_determines_only_its_own_year(short, tmp_path):
    model = short[1]
    model.save(tmp_path / "model.json")
    new = pd.DataFrame({"firm": [3, 3, 4, 99], "year": [2012, 2013, 2030, 2015]})
    new = new.assign(x=0.0, g=1)
    with pytest.raises(DataError, match="does not determine"):
        model.predict(new[:3])
    with warnings.catch_warnings(action="ignore"):
        for unseen in ("nan", "reference"):
            found = fastglm.load(tmp_path / "model.json").predict(new, unseen=unseen)
            query = f"SELECT {model.to_sql('duckdb', unseen=unseen)} AS p FROM new"
            np.testing.assert_allclose(duckdb.sql(query).df().p, found, atol=1e-9)
            missing = [False, True, False, True] if unseen == "nan" else [False] * 4
            assert np.isnan(found).tolist() == missing
    assert found[3] == pytest.approx(model.predict(new[3:].assign(firm=0))[0])


def test_a_term_that_the_slopes_absorb_is_aliased():
    with pytest.warns(fastglm.FitWarning, match="Aliased"):
        assert list(fastglm.fit("y ~ x + t | firm[year]", panel(6)).aliased) == ["t"]


@pytest.mark.parametrize(
    "effects",
    ["firm[]", "firm[C(g)]", "firm[name]", "firm[y]", "[t]", "firm[1]", "firm[t][u]"],
)
def test_a_slope_that_is_no_number_is_refused(effects):
    with pytest.raises(FormulaError):
        fastglm.fit(f"y ~ x | {effects}", panel(7).assign(name="a"))
