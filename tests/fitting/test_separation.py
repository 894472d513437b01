"""A separated fit names its columns, and is the limit for everything else."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

from tests.fitting import reference as ref
from tests.fitting.reference import assert_exact, fit, frame, glm, matrix

MODELS = [
    *[("binomial", link) for link in ("logit", "probit", "cloglog", "cauchit")],
    ("quasibinomial", "logit"),
    *[(f, "log") for f in ("poisson", "quasipoisson", "tweedie(1.5)")],
    ("negative_binomial(2.0)", "log"),
]


@pytest.fixture(params=[20_000, 400], ids=["whole", "pilot"])
def route(request):
    with ref.pilot_of(request.param):
        yield


def assert_limit(model, data, gone, columns, family, link=None, names=None):
    """The rows that are `gone` are fitted perfectly, and the rest as if alone."""
    rest = glm(data.y[~gone], matrix(data[~gone], *columns), family, link)
    errors = rest.bse * np.sqrt(model.dispersion / rest.scale)
    assert_exact(model, rest.params, errors, names)
    if family not in ref.FIXED:
        pearson = model.dispersion * model.df_resid
        assert pearson == pytest.approx(rest.pearson_chi2, rel=2e-4)
    assert model.deviance == pytest.approx(rest.deviance, rel=1e-7)
    predicted = model.predict(data)
    np.testing.assert_allclose(predicted[gone], data.y[gone], atol=1e-12)
    np.testing.assert_allclose(predicted[~gone], rest.fittedvalues, rtol=1e-5)
    assert model.std_errors[model.separated].isna().all()
    assert any(model.separated[0] in note for note in model.warnings)


@pytest.mark.parametrize(("family", "link"), MODELS)
@pytest.mark.parametrize("kind", ["level", "boolean", "amount", "difference"])
def test_one_direction_is_found_in_every_family(route, family, link, kind):
    data = frame(1500, family, link)
    gone = data.index < 12
    data.loc[gone, "y"] = 0
    data["h"] = np.where(gone, "rare", data.g)
    data["flag"], data["amount"] = gone, gone * data.w
    data["near"] = data.z + data.amount
    terms, columns, separated = {
        "level": ("h", ["x", "h"], {"h[T.rare]": -np.inf}),
        "boolean": ("flag", ["x"], {"flag": -np.inf}),
        "amount": ("amount", ["x"], {"amount": -np.inf}),
        "difference": ("z + near", ["x", "z"], {"z": np.inf, "near": -np.inf}),
    }[kind]
    model = fit(f"y ~ x + {terms}", data, family=family, link=link)
    assert model.coef[model.separated].to_dict() == separated
    finite = [name for name in model.coef.index if name not in separated]
    assert_limit(model, data, gone, columns, family, link, finite)


def test_a_pure_reference_takes_the_intercept_and_every_level(route):
    data = frame(1500)
    data.loc[data.g == "a", "y"] = 0
    model = fit("y ~ x + g", data, family="poisson")
    assert model.coef[model.separated].to_dict() == {
        "Intercept": -np.inf,
        "g[T.b]": np.inf,
        "g[T.c]": np.inf,
    }
    assert_limit(model, data, data.g == "a", ["x", "g"], "poisson", names=["x"])


def test_a_pure_cell_separates_its_interaction_alone(route):
    data = frame(1500, "binomial")
    data["h"] = np.where(data.f == 1, "u", "v")
    gone = (data.g == "c") & (data.h == "v")
    data.loc[gone, "y"] = 1
    data["g[T.b]:h[T.v]"] = (data.g == "b") & (data.h == "v")
    model = fit("y ~ x + g * h", data, family="binomial")
    assert model.coef[model.separated].to_dict() == {"g[T.c]:h[T.v]": np.inf}
    assert_limit(model, data, gone, ["x", "g", "h", "g[T.b]:h[T.v]"], "binomial")


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
def test_several_directions_at_once(route, link):
    data = frame(1500, "binomial", link)
    at = data.index
    data["h"] = np.select([at < 5, at < 12], ["ones", "zeros"], "mixed")
    data["up"], data["down"] = (at // 10 == 2) * data.w, (at // 10 == 3) * data.z
    data.loc[at < 12, "y"] = 1.0 * (at[:12] < 5)
    data.loc[data.up > 0, "y"], data.loc[data.down > 0, "y"] = 1, 0
    model = fit("y ~ x + h + up + down", data, family="binomial", link=link)
    assert model.separated == ["h[T.ones]", "h[T.zeros]", "up", "down"]
    gone = (at < 12) | (data.up + data.down > 0)
    assert_limit(model, data, gone, ["x"], "binomial", link)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
@pytest.mark.parametrize("rows", [20, 3000])
def test_complete_separation_leaves_no_estimate(route, link, rows):
    data = frame(rows)
    data["y"] = 1.0 * (data.x + 0.5 * data.z > 2.6)
    model = fit("y ~ x + z", data, family="binomial", link=link)
    assert model.separated == ["Intercept", "x", "z"]
    assert model.deviance == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(model.predict(data), data.y, atol=1e-12)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
def test_quasi_complete_separation_fits_the_rows_on_the_boundary(route, link):
    data = frame(2000, "binomial", link)
    data["age"] = np.random.default_rng(1).integers(30, 50, len(data))
    gone = data.age != 40
    data.loc[gone, "y"] = 1.0 * (data.age > 40)
    model = fit("y ~ x + age", data, family="binomial", link=link)
    assert model.separated == ["Intercept", "age"]
    assert_limit(model, data, gone, ["x"], "binomial", link, ["x"])


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("gap", [1e-2, 1e-4])
def test_one_overlapping_pair_keeps_a_steep_fit_finite(route, link, gap):
    x = np.r_[np.linspace(-1, 1, 1000), -gap, gap]
    data = pd.DataFrame({"x": x, "y": np.r_[x[:-2] > 0, 1, 0].astype(float)})
    model = fit("y ~ x", data, family="binomial", link=link)
    assert (model.separated, model.warnings) == ([], [])
    near = data[data.x.abs() < 30 / model.coef["x"]]  # the others add nothing
    expected = glm(near.y, matrix(near, "x"), "binomial", link)
    assert_exact(model, expected.params, expected.bse)


def test_one_claim_in_a_large_level_is_a_finite_estimate(route):
    data = frame(6000)
    data.loc[data.g == "c", "y"] = 0
    data.loc[data.index[data.g == "c"][-1], "y"] = 1
    model = fit("y ~ x + g", data, family="poisson")
    expected = glm(data.y, matrix(data, "x", "g"), "poisson")
    assert_exact(model, expected.params, expected.bse)


def test_a_level_without_claims_is_the_limit_with_theta_free(route):
    data = frame(1500, "negative_binomial")
    data.loc[data.g == "c", "y"] = 0
    rest = data[data.g != "c"]
    expected = ref.theta_fit(rest.y, matrix(rest, "x", "g"))
    data["amount"] = (data.g == "c") * data.w
    data["b"] = data.g == "b"
    for terms in ("g", "b + amount"):
        model = fit(f"y ~ x + {terms}", data, family="negative_binomial")
        assert model.separated == list(model.coef.index[3:])
        assert_exact(model, expected.b[:3], expected.errors[:3], model.coef.index[:3])
        assert model.loglik == pytest.approx(expected.loglik)


@pytest.mark.parametrize("absent", ["p", "r"])
@pytest.mark.parametrize("term", ["C(flag)", "flag"])
def test_a_class_that_a_level_lacks_gets_no_probability(route, absent, term):
    data = ref.with_classes(frame(1500))
    data["flag"] = (data.g == "c") * 1
    data = data[(data.flag == 0) | (data.k != absent)]
    model = fit(f"k ~ x + {term}", data, family="multinomial")
    assert model.separated == [model.coef.index[2]]
    p, y = model.predict(data), pd.get_dummies(data.k).to_numpy()
    assert p[data.flag == 1, "pqr".index(absent)].max() < 1e-12
    scores = matrix(data, "x", "flag").to_numpy().T @ (y - p)
    np.testing.assert_allclose(scores, 0, atol=1e-4)
    assert np.isfinite(model.std_errors.iloc[:2]).all(axis=None)
    assert model.loglik == pytest.approx(special.xlogy(y, p).sum())


def test_a_class_beyond_a_threshold_leaves_the_logit_of_the_others(route):
    data = frame(1500, "binomial")
    data["k"] = np.select([data.z > 5.7, data.y == 1], ["r", "q"], "p")
    model = fit("k ~ x + z", data, family="multinomial")
    rest = data[data.k != "r"]
    expected = glm(rest.y, matrix(rest, "x", "z"), "binomial")
    np.testing.assert_allclose(model.coef["q"], expected.params, atol=1e-5)
    np.testing.assert_allclose(model.std_errors["q"], expected.bse, rtol=1e-4)
    assert model.std_errors["r"].isna().all()
    assert (model.predict(data, kind="class")[data.k == "r"] == "r").all()


def perfectly_fitted(x, y, family):
    """By linear programming, the rows that some direction of recession moves."""
    side = 2 * y - 1 if family == "binomial" else -1.0 * (y == 0)
    free, width = side != 0, x.shape[1]
    count = int(free.sum())
    found = optimize.linprog(
        np.r_[np.zeros(width), -np.ones(count)],
        np.c_[-side[free, None] * x[free], np.eye(count)],
        np.zeros(count),
        np.c_[x[~free], np.zeros((len(y) - count, count))],
        np.zeros(len(y) - count),
        [(None, None)] * width + [(0, 1)] * count,
    )
    gone = np.zeros(len(y), bool)
    gone[free] = found.x[width:] > 0.5
    return gone


def check_against_linear_programme(seed, family, link):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(8, 40))
    data = pd.DataFrame(
        {
            "x": rng.normal(size=rows),
            "n": rng.integers(0, 3, rows),
            "g": rng.choice(list("abcd"), rows),
        }
    )
    eta = 2 * data.x + data.n - 2 + (data.g == "b")
    mu = special.expit(eta) if family == "binomial" else np.exp(eta / 2 - 1.5)
    data["y"] = ref.draw(family, mu.to_numpy(), rng)
    model = fit("y ~ x + n + g", data, family=family, link=link)
    x = matrix(data, "x", "n", "g").drop(columns=model.aliased)
    gone = perfectly_fitted(x.to_numpy(), data.y.to_numpy(), family)
    rest = x.to_numpy()[~gone]
    undecided = np.abs(np.eye(x.shape[1]) - np.linalg.pinv(rest) @ rest).max(0) > 1e-8
    assert model.separated == list(x.columns[undecided])
    np.testing.assert_allclose(model.predict(data)[gone], data.y[gone], atol=1e-12)


@pytest.mark.parametrize(
    ("family", "link"),
    [("binomial", "logit"), ("binomial", "probit"), ("poisson", "log")],
)
@pytest.mark.parametrize("seed", range(15))
def test_tiny_data_are_separated_as_a_linear_programme_says(seed, family, link):
    check_against_linear_programme(seed, family, link)


def test_a_last_row_that_one_step_fits_perfectly_is_separated():
    check_against_linear_programme(200, "binomial", "cloglog")
