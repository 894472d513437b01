"""Two-stage least squares against the textbook formulas, on dense matrices with dummies."""

import json
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import stats

import fastglm
from fastglm.cli.commands import program

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")


@cache
def panel(rows=1200, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        rng.normal(size=(rows, 5)), columns=["x", "z1", "z2", "z3", "u"]
    )
    firm, year = rng.integers(0, 40, rows), rng.integers(2000, 2008, rows)
    data = data.assign(firm=firm, year=year, g=rng.choice(list("abc"), rows))
    data["judge"] = rng.choice(list("pqrst"), rows)
    data["w"], data["n"] = rng.uniform(0.5, 2, rows), rng.integers(1, 4, rows)
    noise = rng.normal(size=(3, rows))
    data["d"] = data.z1 + 0.5 * data.z2 + data.u + firm / 20 + noise[0]
    data["e"] = data.z3 - data.z2 + 0.3 * data.x - data.u + noise[1]
    leniency = data.judge.map(dict(zip("pqrst", [-2, -1, 0, 1, 2])))
    data["f"] = pd.cut(leniency + data.u, [-99, -1, 1, 99], labels=False).map(
        dict(enumerate(["fine", "jail", "probation"]))
    )
    data["y"] = data.d - data.e + data.x + np.sin(firm) + 2 * data.u
    data["y"] += noise[2] * (1 + data.z1**2) + (year - 2000) / 5
    return data


def dummies(column, first=1):
    return pd.get_dummies(column).to_numpy(float)[:, first:]


def sandwich(columns, residuals, weights, cov, clusters):
    rows, rank = columns.shape
    bread = np.linalg.inv(columns.T * weights @ columns)
    scores = columns * (weights * residuals)[:, None]
    if clusters is not None:
        scores = pd.DataFrame(scores).groupby(np.asarray(clusters)).sum().to_numpy()
        factor = len(scores) / (len(scores) - 1)
        factor *= (rows - 1) / (rows - rank) if cov == "HC1" else 1
    elif cov == "classical":
        return bread * (weights @ residuals**2) / (rows - rank)
    else:
        factor = rows / (rows - rank) if cov == "HC1" else 1
    return factor * bread @ scores.T @ scores @ bread


def textbook(y, exogenous, endogenous, instruments, w=None, cov="classical", by=None):
    """The coefficients, their errors, the fitted values and each first stage's F."""
    y, w = np.asarray(y), np.ones(len(y)) if w is None else np.asarray(w)
    x, z = np.c_[exogenous, endogenous], np.c_[exogenous, instruments]
    root, k = np.sqrt(w)[:, None], np.c_[exogenous].shape[1]
    first = np.linalg.lstsq(z * root, x * root, rcond=None)[0]
    b = np.linalg.lstsq(z @ first * root, y * root[:, 0], rcond=None)[0]
    errors = np.sqrt(sandwich(z @ first, y - x @ b, w, cov, by).diagonal())
    tests = []
    for column, slopes in zip(x.T[k:], first.T[k:]):
        matrix = sandwich(z, column - z @ slopes, w, cov, by)[k:, k:]
        tests.append(slopes[k:] @ np.linalg.pinv(matrix) @ slopes[k:] / len(matrix))
    return b, errors, x @ b, tests


def check(model, data, expected, tests=True):
    b, errors, fitted, statistics = expected
    table = model.table().dropna()
    count = len(table)
    assert_allclose(table.estimate / errors[-count:], (b / errors)[-count:], atol=1e-4)
    assert_allclose(table.std_error, errors[-count:], rtol=1e-4)
    assert_allclose(model.predict(data), fitted, atol=1e-3)
    if tests:
        assert_allclose(model.first_stage.statistic, statistics, rtol=1e-4)


def effects_of(data, absorbed):
    ones = np.ones((len(data), 1))
    return np.c_[ones, dummies(data.firm), dummies(data.year)] if absorbed else ones


@pytest.mark.parametrize("absorbed", ["", "| firm + year"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("cov", "cluster"),
    [("classical", None), ("HC0", None), ("HC1", None), ("HC0", "key"), ("HC1", "key")],
)
def test_two_endogenous_columns_under_every_covariance(absorbed, weights, cov, cluster):
    data = panel().assign(key=np.arange(1200) % 50)
    formula = f"y ~ x + g {absorbed} | d + e ~ z1 + z2 + z3"
    model = fastglm.fit(formula, data, weights=weights, cov=cov, cluster=cluster)
    exogenous = np.c_[effects_of(data, absorbed), data.x, dummies(data.g)]
    columns = data[["d", "e"]], data[["z1", "z2", "z3"]]
    w, by = data.get(weights), data.get(cluster)
    expected = textbook(data.y, exogenous, *columns, w, cov, by)
    check(model, data.drop(columns=["y", "z1", "z2", "z3"]), expected)
    assert model.df_resid == len(data) - exogenous.shape[1] - 2
    df = 49 if cluster else model.df_resid - 1
    p_values = stats.f.sf(expected[3], 3, df)
    assert_allclose(np.log(model.first_stage.p_value), np.log(p_values), rtol=1e-3)
    changed = fastglm.fit(formula, data, weights=weights).with_cov(data, cov, cluster)
    check(changed, data, expected)


@pytest.mark.parametrize("absorbed", ["", "| firm + year"])
def test_factors_and_interactions_in_both_stages(absorbed):
    data = panel()
    formula = f"y ~ g + offset(x) {absorbed} | f + d:g ~ judge + z1:g + bs(z2, df=4)"
    model = fastglm.fit(formula, data, cov="HC1")
    spline = fastglm.fit("y ~ bs(z2, df=4)", data).state.design.curves["bs(z2, df=4)"]
    every, x = dummies(data.g, 0), data.x.to_numpy()
    b, errors, fitted, tests = textbook(
        data.y - x,
        np.c_[effects_of(data, absorbed), dummies(data.g)],
        np.c_[dummies(data.f), every * data[["d"]].to_numpy()],
        np.c_[
            dummies(data.judge),
            every * data[["z1"]].to_numpy(),
            spline.columns(data.z2.to_numpy())[1:].T,
        ],
        cov="HC1",
    )
    check(
        model,
        data[["g", "x", "f", "d", "firm", "year"]],
        (b, errors, fitted + x, tests),
    )


def test_without_an_intercept_each_stage_keeps_every_level():
    data = panel()
    model = fastglm.fit("y ~ 0 + x | f ~ judge", data)
    columns = dummies(data.f, 0), dummies(data.judge, 0)
    check(model, data, textbook(data.y, data.x, *columns))


@pytest.mark.parametrize("absorbed", ["", "| firm + year"])
@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_endogenous_columns_that_add_up_to_an_instrument(absorbed, cov):
    """Card's (1995) design: experience is age less schooling."""
    data = panel().assign(age=lambda t: 40 + 5 * t.z3, experience=lambda t: t.age - t.d)
    model = fastglm.fit(f"y ~ x {absorbed} | d + experience ~ z1 + age", data, cov=cov)
    exogenous = np.c_[effects_of(data, absorbed), data.x]
    columns = data[["d", "experience"]], data[["z1", "age"]]
    check(model, data, textbook(data.y, exogenous, *columns, cov=cov))
    assert model.aliased == []


def test_a_perfect_instrument_gives_least_squares():
    data = panel().assign(offered=lambda t: 2 * t.d)
    model = fastglm.fit("y ~ x | firm | d ~ offered", data, cov="HC1")
    plain = fastglm.fit("y ~ x + d | firm", data, cov="HC1")
    assert_allclose(model.table(), plain.table(), rtol=1e-5)
    assert model.first_stage.statistic["d"] == np.inf
    assert_allclose([model.r2, model.r2_within], [plain.r2, plain.r2_within])


@pytest.mark.parametrize("absorbed", ["", "| firm + year"])
def test_aliased_columns_in_each_role_change_nothing(absorbed):
    data = panel().assign(twice=lambda t: 2 * t.x, same=lambda t: t.z1 - t.x)
    data = data.assign(more=data.d + data.x, size=data.firm**2 if absorbed else 3)
    formula = f"y ~ x + twice + size {absorbed} | d + more ~ z1 + same + z2 + x"
    model = fastglm.fit(formula, data)
    exogenous = np.c_[effects_of(data, absorbed), data.x]
    check(model, data, textbook(data.y, exogenous, data.d, data[["z1", "z2"]]))
    assert model.aliased == ["twice", "size", "more"]
    assert any("instruments that are aliased: same" in note for note in model.warnings)
    with pytest.raises(fastglm.DataError, match="does not determine"):
        model.predict(data.assign(twice=1.0))


@pytest.mark.parametrize("seed", range(4))
def test_only_the_span_of_the_instruments_matters(seed):
    rng, data, names = np.random.default_rng(seed), panel(400, seed), ["z1", "z2", "z3"]
    mixes = rng.normal(size=(5, 3)) * 10.0 ** rng.integers(-6, 7, 3)
    mixed = data.copy()
    mixed[names] = data[[*names, "x", "firm"]].to_numpy() @ mixes
    one, other = (
        fastglm.fit("y ~ x | firm | d + e ~ z1 + z2 + z3", rows, cluster="firm")
        for rows in (data, mixed.sample(frac=1, random_state=seed))
    )
    assert_allclose(other.table(), one.table(), rtol=1e-5)
    assert_allclose(other.first_stage, one.first_stage, rtol=1e-5)


def test_absorbed_slopes_equal_their_dummies():
    data = panel()
    model = fastglm.fit("y ~ x | firm[year] | d ~ z1 + z2", data, cov="HC1")
    firms = dummies(data.firm, 0)
    exogenous = np.c_[firms, firms * (data[["year"]].to_numpy() - 2004), data.x]
    expected = textbook(data.y, exogenous, data.d, data[["z1", "z2"]], cov="HC1")
    check(model, data, expected)


def test_large_numbers_and_calendar_years_keep_their_digits():
    data = panel().assign(t=lambda t: t.year - 2003.0)
    far = data.assign(d=data.d + 1e7, z1=data.z1 + 1e7)
    formula = "y ~ g * year + I(year ** 2) + I(year ** 3) | d + d:g ~ z1 + z1:g"
    model = fastglm.fit(formula, far, cov="HC1")
    near = fastglm.fit(formula.replace("year", "t"), data, cov="HC1")
    assert_allclose(model.table()[-3:], near.table()[-3:], rtol=1e-4, atol=1e-6)
    assert_allclose(model.first_stage, near.first_stage, rtol=1e-3)
    assert_allclose(model.predict(far), near.predict(data), atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"cluster": ["firm", "year"]}])
def test_frequency_weights_are_repeated_rows(options):
    data, formula = panel(), "y ~ x | year | d ~ z1 + z2"
    counted = fastglm.fit(formula, data, freq_weights="n", **options)
    repeated = fastglm.fit(formula, data.loc[data.index.repeat(data.n)], **options)
    assert_allclose(counted.table(), repeated.table(), rtol=1e-5)
    assert_allclose(counted.first_stage, repeated.first_stage, rtol=1e-5)


@pytest.mark.parametrize(("cov", "passes"), [("classical", 0), ("HC1", 2)])
def test_more_rows_than_the_pilot_take_the_passes_of_least_squares(cov, passes):
    data = panel(150_000)
    model = fastglm.fit("y ~ x | d + e ~ z1 + z2 + z3", data, cov=cov)
    columns = data[["d", "e"]], data[["z1", "z2", "z3"]]
    exogenous = np.c_[np.ones(len(data)), data.x]
    check(model, data, textbook(data.y, exogenous, *columns, cov=cov))
    assert model.passes <= passes


def test_the_conditional_f_sees_instruments_that_cannot_tell_two_columns_apart():
    data = panel().assign(e=lambda t: t.d + np.random.default_rng(1).normal(size=1200))
    with pytest.warns(fastglm.FitWarning, match="Weak instruments"):
        model = fastglm.fit("y ~ x | d + e ~ z1 + z2 + z3", data)
    assert model.first_stage.statistic.min() > 100
    exogenous, z = np.c_[np.ones(1200), data.x], data[["z1", "z2", "z3"]]
    left = data.d - textbook(data.d, exogenous, data.e, z)[2]
    (statistic,) = textbook(data.y, exogenous, left, z)[3]
    assert_allclose(model.first_stage.conditional["d"], statistic * 3 / 2)


def test_only_weak_instruments_are_warned_of():
    with pytest.warns(fastglm.FitWarning, match=r"Weak instruments.* for d \("):
        weak = fastglm.fit("y ~ x | d ~ z3", panel())
    assert "Weak instruments" in weak.summary()
    with warnings.catch_warnings(action="error"):
        strong = fastglm.fit("y ~ x | d ~ z1", panel())
    assert "First stage" in strong.summary()
    assert "Log-likelihood" not in strong.summary()
    assert fastglm.fit("y ~ x", panel()).first_stage.empty


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x | d + e ~ z1", {}, "Too few instruments: 1 for 2"),
        ("y ~ x | f ~ z1", {}, r"1 for 2 endogenous columns \(f\[T.jail\]"),
        ("y ~ x | d ~ x", {}, "Too few instruments"),
        ("y ~ x | d ~ I(2 * x)", {}, r"0 for 1 .* aliased .*I\(2 \* x\)"),
        ("y ~ x | firm | d ~ I(firm ** 2)", {}, "aliased with the absorbed effects"),
        ("y ~ x | firm | I(firm ** 2) ~ z1", {}, "Nothing is left to instrument"),
        ("y ~ 1 | a ~ b", {}, "do not move a"),
        ("n ~ x | d ~ z1", {"family": "poisson"}, "gaussian family"),
        ("w ~ x | d ~ z1", {"link": "log"}, "identity link"),
        ("y ~ x | d ~ z1", {"penalty": fastglm.Ridge(1)}, "with a penalty"),
        ("y ~ x + (1 | g) | d ~ z1", {}, "with random effects"),
        ("y ~ s(x) | d ~ z1", {}, r"with s\(\)"),
        ("y ~ x | d ~ z1", {"fixed": {"x": 1}}, "takes no monotone="),
        ("y ~ x | firm | (d ~ z1)", {}, "and instruments as in"),
        ("y ~ x + d | d ~ z1", {}, "is endogenous"),
        ("y ~ x | d ~ z1 + d", {}, "is endogenous"),
        ("y ~ x | d ~ y", {}, "is the response"),
        ("y ~ x | d ~ 0 + z1", {}, "belong before the first"),
        ("y ~ x | d ~ z1 | firm", {}, "ends in instruments"),
        ("y ~ d ~ z1", {}, "ends in instruments"),
    ],
)
def test_refusals_name_their_cause(formula, options, message):
    data = panel().assign(a=np.arange(1200) % 2, b=np.arange(1200) // 2 % 2)
    with pytest.raises(fastglm.Error, match=message):
        fastglm.fit(formula, data, **options)


def test_methods_without_a_meaning_and_other_rows_are_refused():
    data = panel()
    model = fastglm.fit("y ~ x | d ~ z1", data)
    with pytest.raises(fastglm.Error, match="lr_test does not apply"):
        fastglm.fit("y ~ x", data).lr_test(model)
    with pytest.raises(fastglm.Error, match="with a penalty"):
        fastglm.fit_path("y ~ x | d ~ z1", data)
    with pytest.raises(fastglm.DataError, match="needs the rows that were fitted"):
        model.with_cov(data.assign(z1=data.z2), "HC1")
    assert np.isnan([model.loglik, model.aic, model.bic]).all()


def test_a_dot_leaves_out_the_first_stage_and_a_missing_instrument_drops_its_row():
    data = panel()[["y", "x", "d", "z1"]]
    model = fastglm.fit("y ~ . | d ~ z1", data.assign(z1=data.z1.where(data.index > 4)))
    assert_allclose(model.coef, fastglm.fit("y ~ x | d ~ z1", data[5:]).coef)


def test_a_saved_model_keeps_its_first_stage_and_can_change_its_covariance(tmp_path):
    data, path = panel(), str(tmp_path / "model.json")
    formula = "y ~ g | firm | d ~ judge + qcut(z1, 4) + poly(z2, 2)"
    fastglm.fit(formula, data, reference="largest").save(path)
    changed = fastglm.load(path).with_cov(data, "HC1", "firm")
    direct = fastglm.fit(formula, data, reference="largest", cov="HC1", cluster="firm")
    assert_allclose(changed.table(), direct.table(), rtol=1e-6)
    assert_allclose(changed.first_stage, direct.first_stage, rtol=1e-6)
    printed = json.loads(
        CliRunner().invoke(program, ["summary", path, "--json"]).stdout
    )
    assert [row["endogenous"] for row in printed["first_stage"]] == ["d"]
    assert printed["r2_within"] == pytest.approx(direct.r2_within)
