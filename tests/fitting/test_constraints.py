"""Constrained fits against SciPy's optimisers, and against fits of the reduced model."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import optimize, special
from scipy.interpolate import BSpline

import fastglm
from fastglm.cli.commands import program
from tests.fitting import reference as ref

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
RISING = "C(band, monotone='increasing')"
LOSSES = {
    "gaussian": lambda y, eta: ((y - eta) ** 2 / 2, eta - y),
    "poisson": lambda y, eta: (np.exp(eta) - y * eta, np.exp(eta) - y),
    "binomial": lambda y, eta: (np.logaddexp(0, eta) - y * eta, special.expit(eta) - y),
    "gamma": lambda y, eta: (y * np.exp(-eta) + eta, 1 - y * np.exp(-eta)),
}


def rows(seed=0, family="poisson", count=1500):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, count))
    band, firm = rng.integers(0, 6, count), rng.integers(0, 40, count)
    eta = (
        0.3 * x - 0.2 * z + np.array([0, 0.3, 0.1, 0.5, 0.3, 0.7])[band] + firm % 3 / 9
    )
    y = {
        "gaussian": eta + rng.normal(size=count),
        "poisson": rng.poisson(np.exp(eta)),
        "binomial": rng.random(count) < special.expit(eta),
        "gamma": rng.gamma(3, np.exp(eta) / 3),
    }[family]
    columns = {"y": 1.0 * y, "x": x + 5, "z": z, "band": band, "firm": firm}
    return pd.DataFrame(columns).assign(g=rng.choice(list("abc"), count))


def dummies(column, first=1):
    return np.eye(column.max() + 1)[column][:, first:]


def slsqp(matrix, y, family, rises, bounds, penalty=None):
    """The least mean loss, plus a smooth penalty, with `rises @ b >= 0`."""

    def objective(b):
        loss, slope = LOSSES[family](y, matrix @ b)
        extra, gradient = penalty(b) if penalty else (0, 0)
        return loss.mean() + extra, slope @ matrix / len(y) + gradient

    found = optimize.minimize(
        objective,
        np.zeros(matrix.shape[1]),
        jac=True,
        method="SLSQP",
        bounds=bounds,
        constraints=optimize.LinearConstraint(rises, 0),
        options={"ftol": 1e-15, "maxiter": 500},
    )
    return found.x


@pytest.mark.parametrize("seed", range(12))
def test_estimates_are_those_of_a_general_optimiser(seed):
    family, rng = list(LOSSES)[seed % 4], np.random.default_rng(seed)
    data, low = rows(seed, family), float(rng.uniform(0.2, 0.4))
    bounds = {"x": (low, None), "z": (-0.2, 0), f"{RISING}[T.5]": (None, 0.6)}
    fixed = {f"{RISING}[T.2]": 0.15} if seed % 3 == 0 else {}
    if seed % 5 == 1:
        bounds["Intercept"] = (-1.4, None)
    with ref.pilot_of(400 if seed % 2 else 20_000):
        model = fastglm.fit(
            f"y ~ x + z + {RISING}",
            data,
            family=family,
            link="log" if family == "gamma" else None,
            bounds=bounds,
            fixed=fixed,
            memory="50kB" if seed % 2 else None,
        )
    matrix = np.c_[np.ones(len(data)), data.x, data.z, dummies(data.band)]
    limits = bounds | {name: (value, value) for name, value in fixed.items()}
    rises = np.c_[np.zeros((5, 3)), np.diff(np.eye(6), axis=0)[:, 1:]]
    limits = [limits.get(name, (None, None)) for name in model.coef.index]
    expected = slsqp(matrix, data.y.to_numpy(), family, rises, limits)
    assert_allclose(model.coef, expected, atol=2e-5)
    assert (rises @ model.coef >= 0).all()


def tied():
    """The constrained fit pools bands 1 and 2, and 3 and 4, and puts z at zero."""
    data = rows(1, count=6000)
    return data.assign(pooled=np.array([0, 1, 1, 2, 2, 3])[data.band])


@pytest.mark.parametrize("absorbed", ["", " | firm"])
@pytest.mark.parametrize(
    "errors", [{}, {"cov": "HC1"}, {"cov": "HC1", "cluster": "firm"}], ids=str
)
def test_errors_and_measures_are_those_of_the_reduced_model(absorbed, errors):
    data, options = tied(), {"family": "quasipoisson", "tol": 1e-6}
    formula = f"y ~ x + z + g + {RISING}{absorbed}"
    given = {"bounds": {"z": (0, None), "x": (0, 9)}, "fixed": {"g[T.c]": 0.1}}
    model = fastglm.fit(formula, data, **options, **given, **errors)
    reduced = f"y ~ x + I(g == 'b') + C(pooled) + offset(0.1 * (g == 'c')){absorbed}"
    expected = fastglm.fit(reduced, data, **options, **errors)
    names = [f"{RISING}[T.{band}]" for band in (1, 2, 3, 4)]
    assert model.active == ["z", "g[T.c]", *names]
    assert model.coef[names[0]] == model.coef[names[1]]
    assert (model.coef["z"], model.coef["g[T.c]"]) == (0, 0.1)
    assert model.std_errors[["z", "g[T.c]"]].isna().all()
    kept = model.table().drop(["z", "g[T.c]", *names[::2]])
    assert_allclose(kept, expected.table(), rtol=1e-4, atol=1e-7)
    assert model.df_resid == expected.df_resid
    assert model.dispersion == pytest.approx(expected.dispersion)
    assert_allclose(model.term_tests().iloc[-1], expected.term_tests().iloc[-1], 1e-4)
    again = fastglm.fit(formula, data, **options, **given).with_cov(data, **errors)
    assert_allclose(again.std_errors, model.std_errors, rtol=1e-5)


def test_fixed_coefficients_are_no_part_of_the_offset_or_the_null_model():
    data = rows().assign(years=lambda d: 1 + d.firm / 40)
    formula, fixed = "y ~ x + z + offset(log(years))", {"x": 0.25, "Intercept": -1.0}
    model = fastglm.fit(formula, data, family="poisson", fixed=fixed)
    offset = np.log(data.years) + 0.25 * data.x - 1
    expected = sm.GLM(data.y, data[["z"]], sm.families.Poisson(), offset=offset).fit()
    assert_allclose(model.coef, [-1, 0.25, *expected.params], atol=1e-6)
    assert (model.std_errors["z"], model.aic) == pytest.approx(
        (expected.bse["z"], expected.aic), rel=1e-4
    )
    assert_allclose(model.predict(data, offset=False), expected.mu / data.years, 1e-5)
    free = fastglm.fit(formula, data, family="poisson")
    assert model.null_deviance == pytest.approx(free.null_deviance)
    assert model.lr_test(free).df == 2


def test_fixing_a_column_resolves_its_aliasing_or_separation():
    data = rows().assign(twice=lambda d: 2 * d.x, y=lambda d: d.y * (d.g != "a"))
    model = fastglm.fit(
        "y ~ x + twice + g", data, family="poisson", fixed={"twice": 1, "g[T.b]": 2}
    )
    assert (model.aliased, model.separated) == ([], [])
    formula = "y ~ x + I(g == 'c') + offset(twice + 2 * (g == 'b'))"
    assert_allclose(
        model.predict(data),
        fastglm.fit(formula, data, family="poisson").predict(data),
        1e-5,
    )


@pytest.mark.parametrize(
    "empty", [[0], [2], [5], [0, 1], [0, 3], [0, 1, 2, 3, 4]], ids=str
)
@pytest.mark.parametrize("direction", ["increasing", "decreasing"])
def test_levels_without_claims_run_off_only_where_the_order_allows(empty, direction):
    data = rows().assign(y=lambda d: d.y * ~d.band.isin(empty))
    model = fastglm.fit(f"y ~ C(band, monotone='{direction}')", data, family="poisson")
    totals = data.groupby("band").y.agg(["mean", "size"])
    expected = optimize.isotonic_regression(
        totals["mean"], weights=totals["size"], increasing=direction == "increasing"
    ).x
    assert_allclose(model.predict(totals.reset_index()), expected, 1e-5, 1e-12)
    assert bool(model.separated) == (expected.min() == 0)


@pytest.mark.parametrize("unit", [1, 1e10])
@pytest.mark.parametrize("absorbed", ["", " | firm"])
def test_bound_stops_a_separation_but_not_the_opposite_one(unit, absorbed):
    data = rows(2, "binomial").assign(w=lambda d: unit * d.y * (d.z > 1) * d.x)
    formula, options = f"y ~ x + w{absorbed}", {"family": "binomial"}
    stopped = fastglm.fit(formula, data, bounds={"w": (None, 3 / unit)}, **options)
    assert (stopped.coef["w"], stopped.separated) == (3 / unit, [])
    free = fastglm.fit(formula, data, bounds={"w": (0, None)}, **options)
    assert (free.separated, free.active) == (["w"], [])
    assert free.coef["x"] == pytest.approx(
        fastglm.fit(formula, data, **options).coef["x"], 1e-4
    )


@pytest.mark.parametrize(
    "term",
    [
        "bs(z, df=7, {})",
        "bs(z, df=5, degree=1, {})",
        "bs(z, df=4, degree=2, {}) * g",
        "cr(z, df=6, {})",
        "s(z, {})",
        "s(z, {}) + te(x, firm, k=3) + (1 | band)",
        "s(z, by=g, {}) + g",
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_curves_never_turn_even_beyond_the_range(term, sign):
    data = rows(3, "gaussian").assign(y=lambda d: d.y + sign * (np.sin(2 * d.z) + d.z))
    option = f"monotone='{'increasing' if sign > 0 else 'decreasing'}'"
    model = fastglm.fit(f"y ~ {term.format(option)}", data)
    free = fastglm.fit(f"y ~ {term.format('')}", data)
    assert model.active
    assert model.deviance > free.deviance
    assert model.df_resid > free.df_resid
    for level in "abc":
        grid = pd.DataFrame(
            {"z": np.linspace(-9, 9, 2000), "g": level, "x": 5, "firm": 1, "band": 1}
        )
        found = model.predict_interval(grid)
        assert (sign * np.diff(found["mean"])).min() > -1e-10
        assert np.isfinite(found).all(axis=None)


def test_monotone_cubic_is_nearly_the_best_whose_slope_is_never_negative():
    data = rows(3, "gaussian").assign(y=lambda d: d.y + np.sin(2 * d.z) + d.z)
    model = fastglm.fit("y ~ bs(z, knots=[-1, 0, 1], monotone='increasing')", data)
    low, high = data.z.min(), data.z.max()
    splines = BSpline(np.r_[[low] * 4, -1, 0, 1, [high] * 4], np.eye(7), 3)
    matrix, slopes = splines(data.z), splines(np.linspace(low, high, 400), 1)
    best = matrix @ slsqp(matrix, data.y.to_numpy(), "gaussian", slopes, None)
    assert 0 <= model.deviance - ((data.y - best) ** 2).sum() < 0.2 * model.dispersion


@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("alpha", [0.003, 0.08])
def test_elastic_net_is_that_of_a_general_optimiser(share, family, alpha):
    data, penalty = rows(4, family), fastglm.ElasticNet(alpha, share)
    bounds = {"x": (0.35, None), "z": (None, 0.1)}
    model = fastglm.fit(
        f"y ~ x + z + {RISING}", data, family=family, penalty=penalty, bounds=bounds
    )
    columns = np.c_[data.x, data.z, dummies(data.band, 0)]
    halves = np.c_[np.zeros(8), np.eye(8), -np.eye(8)]  # each slope is a difference

    def smooth(b):
        slopes = halves @ b
        value = share * b[1:].sum() + (1 - share) * slopes @ slopes / 2
        return alpha * value, alpha * (
            share * np.r_[0, np.ones(16)] + (1 - share) * slopes @ halves
        )

    matrix = columns @ halves + np.eye(17)[0]
    limits = [(None, None), (0.35, None), *[(0, None)] * 7, (0, 0), *[(0, None)] * 7]
    found = slsqp(
        matrix, data.y.to_numpy(), family, np.diff(halves[2:], axis=0), limits, smooth
    )
    assert_allclose(model.predict(data, kind="link"), matrix @ found, atol=5e-5)
    assert model.coef["x"] == 0.35
    assert (np.diff(model.coef[3:]) >= 0).all()
    if share == 1:
        distinct = len({*model.coef[2:]} - {0})
        assert model.df_resid == len(data) - 1 - distinct


@pytest.mark.parametrize("term", ["cr(z, df=5, {})", "bs(z, df=8, {})"])
def test_faint_lasso_on_a_curve_ends_where_no_penalty_does(term):
    data, formula = (
        rows(48, count=200),
        "y ~ g + " + term.format("monotone='decreasing'"),
    )
    model = fastglm.fit(formula, data, family="poisson", penalty=fastglm.Lasso(1e-6))
    expected = fastglm.fit(formula, data, family="poisson")
    assert model.deviance == pytest.approx(expected.deviance, abs=0.05)
    assert model.passes < 12


def test_command_line_takes_bounds_and_fixed_values(tmp_path):
    rows().to_parquet(path := tmp_path / "rows.parquet")
    level = "C(g, ref='b')[T.a]"
    start = ["fit", str(path), "y ~ x + z + C(g, ref='b')", "--family", "poisson"]
    given = ["--fixed", f"{level}=0.2", "--bounds", "z=0:", "--bounds", "x=-1:1"]
    printed = CliRunner().invoke(program, [*start, *given]).output
    assert f"{level} = 0.2, 0 <= z, -1 <= x <= 1" in printed
    assert f"Held by constraints: z, {level}." in printed
    refused = CliRunner().invoke(program, [*start, "--bounds", "z=0"])
    assert (refused.exit_code, "NAME=LOWER:UPPER" in refused.output) == (2, True)


def test_group_lasso_and_paths_keep_the_order():
    data, formula = tied(), f"y ~ x + g + {RISING}"
    penalty, fixed = fastglm.GroupLasso(0.01), {"g[b]": 0.2}
    model = fastglm.fit(formula, data, family="poisson", penalty=penalty, fixed=fixed)
    assert model.coef["g[b]"] == 0.2
    with ref.pilot_of(2000):
        path = fastglm.fit_path(formula, data, family="poisson", alphas=4, folds=2)
    for levels in (model.coef[-6:], *path.coef[-6:].T.to_numpy()):
        assert (np.diff(levels) >= 0).all()
    alone = fastglm.fit(
        formula, data, family="poisson", penalty=fastglm.Lasso(path.alphas[2])
    )
    assert_allclose(path.models[2].predict(data), alone.predict(data), 1e-4)


@pytest.mark.parametrize(
    ("family", "response", "absorbed"),
    [
        ("ordinal", "I(minimum(y, 3))", ""),
        ("negative_binomial", "I(y * (1 + firm % 2))", ""),
        ("negative_binomial", "I(y * (1 + firm % 2))", " | g"),
        ("tweedie", "I(y * x)", ""),
        ("gamma", "I(y + 1)", " | firm"),
    ],
)
def test_other_families_match_their_reduced_models(family, response, absorbed):
    data = tied()
    model = fastglm.fit(
        f"{response} ~ x + z + {RISING}{absorbed}",
        data,
        family=family,
        fixed={"z": -0.1},
    )
    expected = fastglm.fit(
        f"{response} ~ x + C(pooled) + offset(-0.1 * z){absorbed}", data, family=family
    )
    assert_allclose(model.predict(data), expected.predict(data), 1e-4)
    assert model.std_errors["x"] == pytest.approx(expected.std_errors["x"], 1e-3)
    assert model.aic == pytest.approx(expected.aic)


def test_random_effects_match_those_of_the_reduced_model():
    data, given = tied(), {"fixed": {"x": 0.3}, "bounds": {"z": (0, 1)}}
    model = fastglm.fit(
        f"y ~ x + z + {RISING} + (1 | firm)", data, family="poisson", **given
    )
    formula = "y ~ C(pooled) + (1 | firm) + offset(0.3 * x)"
    expected = fastglm.fit(formula, data, family="poisson")
    # The variance is chosen as if no inequality held, so the two differ a little.
    assert_allclose(model.predict_interval(data), expected.predict_interval(data), 0.02)
    assert model.df_resid == pytest.approx(expected.df_resid, abs=0.9)
    assert model.std_errors.iloc[-1] == pytest.approx(
        expected.std_errors.iloc[-1], 1e-3
    )
    assert model.coef["z"] == 0


def test_bounds_hold_on_columns_that_the_fit_mixes():
    data = tied().assign(year=lambda d: d.x + 2000)
    model = fastglm.fit(
        "y ~ g * year", data, bounds={"g[T.b]": (0, 0.1), "g[T.c]": (0, 0.1)}
    )
    held = model.coef[["g[T.b]", "g[T.c]"]]
    assert held.between(0, 0.1).all()
    assert model.active == list(held.index)
    expected = fastglm.fit("y ~ g * year", data, fixed=held.round(1))
    assert_allclose(model.table(), expected.table(), 1e-5, 1e-9)


def test_one_level_is_monotone():
    assert fastglm.fit(f"y ~ x + {RISING}", rows().assign(band=1)).active == []


def test_missing_and_pooled_levels_are_outside_the_order():
    data = tied().assign(band=lambda d: d.band.where(d.band != 0))
    model = fastglm.fit("y ~ C(band, monotone='increasing', missing='level')", data)
    assert model.coef.iloc[-1] < 0


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"fixed": {"X": 1}}, "no coefficient"),
        ("y ~ g", {"bounds": {"g[T.a]": (0, 1)}}, "reference level has none"),
        ("y ~ x", {"fixed": {"x": np.nan}}, "finite number"),
        ("y ~ x", {"fixed": [1]}, "is a dict"),
        ("y ~ x", {"bounds": {"x": 0}}, "lower, upper"),
        ("y ~ x", {"bounds": {"x": (1, 0)}}, "lower one comes first"),
        ("y ~ x", {"bounds": {"x": (0, 1)}, "fixed": {"x": 2}}, "outside its bounds"),
        (f"y ~ {RISING}", {"fixed": {f"{RISING}[T.3]": -1}}, "contradict"),
        (
            f"y ~ {RISING}",
            {"bounds": {f"{RISING}[T.1]": (2, None), f"{RISING}[T.4]": (0, 1)}},
            "contradict",
        ),
        (f"y ~ {RISING} * x", {}, "only interact with factors"),
        (f"y ~ C(band) + {RISING}", {}, "aliased"),
        ("y ~ x + firm | firm", {"bounds": {"firm": (0, 1)}}, "aliased"),
        ("y ~ C(band, monotone=True)", {}, "'increasing' or"),
        ("y ~ s(z, cyclic=[0, 1], monotone='increasing')", {}, "ends meet"),
        (f"g ~ {RISING}", {"family": "multinomial"}, "for each class"),
        ("y ~ te(x, z)", {"fixed": {"Intercept": 1}}, "beside te"),
        ("y ~ g | x ~ z", {"fixed": {"x": 1}}, "Two-stage"),
        ("y ~ C(z, monotone='increasing'):g", {}, "can hold 1,500"),
        (
            "y ~ x + C(z)",
            {"penalty": fastglm.Ridge(1), "bounds": {"x": (0, 1)}},
            "at most 1,500",
        ),
    ],
)
def test_mistakes_are_named(formula, options, message):
    with pytest.raises(fastglm.Error, match=message):
        fastglm.fit(formula, rows(), **options)
