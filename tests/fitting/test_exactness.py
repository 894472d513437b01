"""Data that are hard on the arithmetic or on the pilot still get the exact optimum."""

import itertools

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from tests.fitting import reference as ref
from tests.fitting.reference import assert_exact, assert_same, fit, frame, glm, matrix

FAMILIES = ["gaussian", "binomial", "poisson", "gamma", "tweedie(1.5)"]
_folders = itertools.count()


@pytest.fixture(params=[20_000, 500], ids=["whole", "pilot"])
def route(request):
    with ref.pilot_of(request.param):
        yield


@settings(max_examples=20)
@given(
    family=st.sampled_from([*FAMILIES, "negative_binomial", "beta"]),
    order=st.sampled_from(["x", "y", "g", "w"]),
    files=st.integers(1, 5),
    row_group=st.sampled_from([200, 700, 5000]),
    memory=st.sampled_from([None, "100kB", "1MB"]),
    threads=st.integers(1, 3),
)
def test_order_layout_budget_and_threads_change_nothing(
    tmp_path_factory, family, order, files, row_group, memory, threads
):
    data, formula = frame(3000, family), "y ~ bs(x, df=5) + g * z + qcut(w, 3)"
    folder = tmp_path_factory.getbasetemp() / f"layout{next(_folders)}"
    lake = ref.write_lake(data.sort_values(order), folder, files, row_group)
    with ref.pilot_of(1200), dask.config.set(num_workers=threads):
        model = fit(formula, lake, family=family, memory=memory)
    assert_same(model, fit(formula, data, family=family, tol=1e-7))


@settings(max_examples=25)
@given(
    family=st.sampled_from(FAMILIES),
    power=st.integers(-60, 60),
    shift=st.sampled_from([0, 1e3, -1e8]),
    pilot=st.sampled_from([300, 20_000]),
)
def test_a_columns_unit_and_origin_change_only_its_slope(family, power, shift, pilot):
    data, unit = frame(1200, family), 10.0**power
    base = fit("y ~ x + z + g", data, family=family, tol=1e-7)
    with ref.pilot_of(pilot):
        model = fit(
            "y ~ x + z + g", data.assign(x=(data.x + shift) * unit), family=family
        )
    units = np.where(base.coef.index == "x", unit, 1)
    assert_exact(
        model, base.coef / units, base.std_errors / units, ["x", "z", "g[T.c]"]
    )


@pytest.mark.parametrize(
    "family", ["gaussian", "gamma", "quasipoisson", "tweedie(1.5)"]
)
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_units_of_response_and_weights_change_no_test(route, family, unit):
    data = frame(2000, family)
    base = fit("y ~ x + g", data, family=family, weights="w").table().statistic
    for scaled in (data.assign(y=data.y * unit), data.assign(w=data.w * unit)):
        model = fit("y ~ x + g", scaled, family=family, weights="w")
        np.testing.assert_allclose(model.table().statistic[1:], base[1:], rtol=2e-4)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial"])
@pytest.mark.parametrize(("degree", "first"), [(3, 1995), (4, 1900)])
def test_raw_powers_of_the_year_keep_their_digits(route, family, degree, first):
    data = frame(3000, family)
    data["year"] = np.random.default_rng(1).integers(first, 2026, len(data))
    powers = " + ".join(f"I(year ** {n})" for n in range(1, degree + 1))
    model = fit(f"y ~ {powers}", data, family=family)
    # Fit in a centred variable, and expand the polynomial.
    t = (data.year.to_numpy() - 2000) / 32
    centred = glm(data.y.to_numpy(), np.vander(t, degree + 1, True), family)
    line = np.polynomial.Polynomial([-2000 / 32, 1 / 32])
    change = np.array(
        [np.pad((line**n).coef, (0, degree - n)) for n in range(degree + 1)]
    )
    errors = np.sqrt((change.T @ centred.cov_params() @ change).diagonal())
    assert_exact(model, centred.params @ change, errors)
    np.testing.assert_allclose(model.predict(data), centred.fittedvalues, rtol=1e-5)


@pytest.mark.parametrize("left", [1e-3, 1e-5, 1e-6])
@pytest.mark.parametrize("terms", ["x + near", "g + level", "level + g"])
def test_nearly_collinear_columns_are_exact_or_rightly_aliased(route, terms, left):
    data = frame(3000, "gaussian")
    noise = left * np.random.default_rng(2).normal(size=len(data))
    data["near"] = data.x + noise
    data["level"] = data.g.map({"a": 1.0, "b": 3.0, "c": 2.0}) + noise
    model = fit(f"y ~ {terms}", data)
    if terms == "level + g" and left <= 1e-5 and model.aliased:
        assert model.aliased == ["g[T.c]"] or model.aliased == ["g[T.b]"]
    else:
        assert model.aliased == []
    x = matrix(data, *terms.split(" + ")).drop(columns=model.aliased)
    assert_exact(model, *ref.least_squares(data.y, x), list(x.columns))


@pytest.mark.parametrize("origin", [2000, 1e6, 1.7e9])
def test_a_distant_number_in_an_interaction_is_exact(route, origin):
    data = frame(3000, "gaussian")
    data["t"] = origin + data.x * max(origin * 1e-4, 3)
    x = matrix(data, "g", "t")
    for level in "bc":
        x[f"g[T.{level}]:t"] = (data.g == level) * data.t
    assert_exact(fit("y ~ g * t", data), *ref.least_squares(data.y, x), list(x.columns))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_exact_combinations_are_aliased_and_the_later_column_goes(route, family):
    data = frame(3000, family)
    data["sum"], data["same"] = 0.1 * data.x + 0.7 * data.z, 3.3
    data["b"], data["zero"] = data.g == "b", 0.0
    model = fit("y ~ x + z + sum + same + g + b + zero", data, family=family)
    assert model.aliased == ["sum", "same", "b", "zero"]
    assert model.coef[model.aliased].isna().all()
    expected = glm(data.y, matrix(data, "x", "z", "g"), family)
    assert_exact(model, expected.params, expected.bse)
    assert model.df_resid == expected.df_resid
    np.testing.assert_allclose(model.predict(data), expected.fittedvalues, rtol=1e-6)


def test_nested_factors_with_tiny_levels_lose_one_column_for_each_parent(route):
    data = frame(3000, "gamma")
    town = np.minimum(np.random.default_rng(4).geometric(0.4, len(data)), 14)
    data["town"] = data.g + pd.Series(town).map("{:02}".format)
    model = fit("y ~ x + g + town", data, family="gamma")
    assert len(model.aliased) == 2
    x = matrix(data, "x", "g", "town").drop(columns=model.aliased)
    expected = glm(data.y, x, "gamma")
    assert_exact(model, expected.params, expected.bse)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("memory", [None, "100kB"])
@pytest.mark.parametrize("trap", ["aliased", "pure", "leverage", "weight"])
def test_rows_that_the_pilot_misses_still_count(family, memory, trap):
    data, options = frame(8000, family), {}
    few = np.isin(data.index, [1001, 2502, 4003, 5504, 7005])
    data.loc[few, "y"] = [1, 0, 1, 0, 1] if family == "binomial" else [1, 2, 9, 1, 3]
    if trap == "aliased":  # the columns differ in five rows alone
        data["u"] = data.z + 0.3 * few
    elif trap == "pure":  # five rows keep a large group from being all zeros
        data["u"] = 1.0 * (few | (data.index % 3 == 0))
        data.loc[(data.u == 1) & ~few, "y"] = 1e-3 * (family == "gamma")
    elif trap == "leverage":
        data["u"] = data.z + np.where(few, 1, 0.01 * data.w)
    else:
        data["u"], data["w"] = data.f, np.where(few, 3000, data.w)
        options = {"var_weights": data.w}
    with ref.pilot_of(800):
        weights = "w" if options else None
        model = fit(
            "y ~ x + z + u", data, family=family, memory=memory, weights=weights
        )
    expected = glm(data.y, matrix(data, "x", "z", "u"), family, **options)
    assert model.warnings == []
    assert_exact(model, expected.params, expected.bse)


def test_sparse_cells_are_aliased_only_if_they_are_empty(route):
    data = frame(4000, "gamma")
    rng = np.random.default_rng(5)
    data["a"] = [f"a{n}" for n in np.minimum(rng.geometric(0.6, len(data)), 6)]
    data["b"] = [f"b{n}" for n in np.minimum(rng.geometric(0.6, len(data)), 6)]
    model = fit("y ~ a * b", data, family="gamma")
    cells = data.groupby(["a", "b"]).y
    assert len(model.aliased) == 36 - cells.ngroups > 0
    np.testing.assert_allclose(model.predict(data), cells.transform("mean"), rtol=1e-4)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma", "inverse_gaussian"])
@pytest.mark.parametrize("slope", [0, 0.5])
def test_a_perfect_fit_and_a_constant_response_converge(route, family, slope):
    data = frame(1500)
    eta = 1 + slope * data.x
    data["y"] = eta if family == "gaussian" else np.exp(eta)
    model = fit("y ~ x + g", data, family=family)
    np.testing.assert_allclose(model.coef, [1, slope, 0, 0], atol=1e-9)
    assert model.deviance == pytest.approx(0, abs=1e-9)
    assert "Intercept" in str(model.summary())


@pytest.mark.parametrize(
    ("family", "y"),
    [("poisson", 0), ("binomial", 0), ("binomial", 1), ("tweedie(1.5)", 0)],
)
def test_a_constant_response_on_the_boundary_is_separated(route, family, y):
    data = frame(1500).assign(y=y)
    model = fit("y ~ x", data, family=family)
    assert "Intercept" in model.separated
    assert (model.deviance, model.null_deviance) == pytest.approx((0, 0), abs=1e-9)
    np.testing.assert_allclose(model.predict(data), y, atol=1e-12)


@pytest.mark.parametrize("family", ["gaussian", "gamma", "poisson"])
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_no_more_rows_than_columns_gives_a_saturated_fit(family, rows):
    data = frame(rows, "gamma")
    model = fit("y ~ x + z + w", data, family=family)
    assert (model.aliased, model.df_resid) == (["x", "z", "w"][rows - 1 :], 0)
    np.testing.assert_allclose(model.predict(data), data.y, rtol=1e-7)
    assert np.isnan(model.std_errors["Intercept"]) == (family != "poisson")


def test_a_model_without_columns_is_its_offset(route):
    data = frame(1500)
    model = fit("y ~ 0 + offset(x)", data, family="poisson")
    expected = ref.FAMILIES["poisson"]().deviance(data.y, np.exp(data.x))
    assert (model.deviance, model.null_deviance) == pytest.approx((expected, expected))
    assert model.table().empty
    assert "offset(x)" in str(model.summary())
    np.testing.assert_allclose(model.predict(data), np.exp(data.x))


def test_a_response_far_from_zero_keeps_its_digits(route):
    data = frame(3000, "gaussian")
    data["y"] += 1e8
    model = fit("y ~ x + g", data)
    assert_exact(model, *ref.least_squares(data.y, matrix(data, "x", "g")))


def test_levels_with_vastly_different_means_are_each_exact(route):
    data = frame(3000)
    mu = data.g.map({"a": 0.02, "b": 1e7, "c": 30.0})
    data["y"] = np.random.default_rng(0).poisson(mu)
    model = fit("y ~ g", data, family="poisson")
    means, totals = data.groupby("g").y.mean(), data.groupby("g").y.sum()
    later = np.array([0, 1, 1])
    coef = np.log(means) - later * np.log(means["a"])
    errors = np.sqrt(1 / totals + later / totals["a"])
    assert_exact(model, coef.to_numpy(), errors.to_numpy())


@pytest.mark.parametrize("tol", [1e-1, 1e-4, 1e-8])
@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "cloglog"), ("gamma", "log")]
)
def test_tol_bounds_the_error_in_standard_errors(route, family, link, tol):
    data = frame(3000, family, link)
    expected = glm(data.y, matrix(data, "x", "z", "g"), family, link)
    model = fit("y ~ x + z + g", data, family=family, link=link, tol=tol)
    assert ((model.coef - expected.params) / expected.bse).abs().max() < tol


def test_too_few_passes_raise():
    with pytest.raises(fastglm.ConvergenceError, match="max_passes"):
        fit("y ~ x + g", frame(500), family="poisson", max_passes=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_large_fit_takes_few_passes_and_reads(tmp_path, family):
    lake = ref.write_lake(frame(120_000, family), tmp_path, 2, 30_000)
    cached = fit("y ~ x + z + g", lake, family=family)
    streamed = fit("y ~ x + z + g", lake, family=family, memory="4MB")
    assert_same(streamed, cached)
    assert cached.reads == 1
    assert max(cached.hessian_passes, streamed.hessian_passes) <= 3
    assert streamed.reads in ([1] if family == "gaussian" else [2, 3, 4])


def test_a_pure_level_costs_no_extra_read():
    data = frame(60_000)
    data.loc[:40, ["g", "y"]] = "rare", 0
    model = fit("y ~ x + g", data, family="poisson", memory="1MB")
    assert model.separated == ["g[T.rare]"]
    assert model.reads <= 4


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "binomial"])
def test_a_start_changes_only_the_speed(route, family):
    data = frame(3000, family)
    cold = fit("y ~ x + g", data, family=family)
    warm = fit("y ~ x + g", data, family=family, start=cold)
    assert_same(warm, cold)
    assert warm.passes <= cold.passes
    pure = data.assign(y=data.y * (data.g != "b"))
    for earlier in (
        fit("y ~ x + z + g", data.assign(x=data.x / 5000), family=family),
        fit("y ~ x + g", pure, family=family),
        fit("I(100 * w) ~ x + I(2 * x)", data),
        fit("g ~ x", data, family="multinomial"),
    ):
        assert_same(fit("y ~ x + g", data, family=family, start=earlier), cold)
