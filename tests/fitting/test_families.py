"""Every family and link against an independent fit, by each route."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.fitting import reference as ref
from tests.fitting.reference import assert_exact, assert_same, fit, frame, glm, matrix

POWERS = ("identity", "log", "sqrt", "inverse", "inverse_squared")
SHARES = ("logit", "probit", "cloglog", "cauchit")
PAIRS = [
    *[("binomial", link) for link in (*SHARES, "log", "identity", "sqrt")],
    *[(f, k) for f in ("gaussian", "poisson", "gamma") for k in POWERS],
    *[("inverse_gaussian", link) for link in POWERS],
    *[("tweedie(1.5)", link) for link in POWERS[:4]],
    *[("negative_binomial(2.0)", link) for link in POWERS[:3]],
    ("quasibinomial", "probit"),
    ("quasipoisson", "log"),
    ("exponential", "log"),
    ("exponential", "inverse"),
]
ROUTES = ("whole", "cached", "streamed")


def routed(route, formula, data, **options):
    with ref.pilot_of({"whole": 20_000, "cached": 600, "streamed": 2400}[route]):
        memory = "100kB" if route == "streamed" else None
        model = fit(formula, data, memory=memory, **options)
    assert (model.reads > 1) == (route == "streamed" and model.passes > 0)
    return model


@pytest.mark.parametrize(("family", "link"), PAIRS)
def test_a_weighted_fit_with_an_offset_equals_statsmodels(family, link):
    data = frame(4000, family, link)
    x, options = matrix(data, "x", "z", "g"), {"var_weights": data.w, "offset": data.o}
    full = glm(data.y, x, family, link, **options)
    null = glm(data.y, x[["Intercept"]], family, link, **options)
    for route in ROUTES:
        formula = "y ~ x + z + g + offset(o)"
        model = routed(route, formula, data, family=family, link=link, weights="w")
        assert_exact(model, full.params, full.bse)
        assert model.deviance == pytest.approx(full.deviance, rel=1e-8)
        assert model.null_deviance == pytest.approx(null.deviance, rel=1e-7)
        assert model.dispersion == pytest.approx(full.scale, rel=2e-4)
        assert (model.nobs, model.df_resid, model.warnings) == (4000, 3995, [])


def _densities(family, y, mu, w, deviance):
    """As the `aic` functions of R's families have them."""
    spread = deviance / w.sum()
    return {
        "gaussian": lambda: stats.norm.logpdf(y, mu, np.sqrt(deviance / len(y) / w)),
        "poisson": lambda: w * stats.poisson.logpmf(y, mu),
        "binomial": lambda: w * stats.bernoulli.logpmf(y, mu),
        "gamma": lambda: w * stats.gamma.logpdf(y, 1 / spread, scale=mu * spread),
        "exponential": lambda: w * stats.expon.logpdf(y, scale=mu),
        "inverse_gaussian": lambda: (
            w * stats.invgauss.logpdf(y, mu * spread, scale=1 / spread)
        ),
        "negative_binomial(2.0)": lambda: w * stats.nbinom.logpmf(y, 2, 2 / (2 + mu)),
    }[family]()


@pytest.mark.parametrize(
    "family", [*ref.FIXED, "gaussian", "gamma", "inverse_gaussian"]
)
def test_the_likelihood_is_the_sum_of_log_densities(family):
    data = frame(300, family)
    if family == "binomial":  # its prior weights count trials
        data = data.assign(w=data.f)
    model = fit("y ~ x + g", data, family=family, weights="w")
    mu, count = model.predict(data), 4 + (family not in ref.FIXED)
    loglik = _densities(family, data.y, mu, data.w, model.deviance).sum()
    assert model.loglik == pytest.approx(loglik, rel=1e-9)
    assert model.aic == pytest.approx(2 * count - 2 * loglik)
    assert model.bic == pytest.approx(np.log(300) * count - 2 * loglik)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x", "quasipoisson"),
        ("y ~ x", "tweedie(1)"),
        ("y / 3 ~ x", "poisson"),
    ],
)
def test_without_a_likelihood_the_criteria_are_nan(formula, family):
    model = fit(formula, frame(100), family=family)
    assert np.isnan([model.loglik, model.aic, model.bic]).all()
    assert np.isfinite(model.deviance)


def test_the_spellings_of_a_binomial_response_agree():
    data = frame(300, "binomial")
    data["s"] = np.random.default_rng(1).binomial(data.f, 0.4 + 0.3 * data.x)
    counts = fit("cbind(s, f - s) ~ x", data, family="binomial")
    shares = fit("s / f ~ x", data, family="binomial", weights="f")
    expected = glm(np.c_[data.s, data.f - data.s], matrix(data, "x"), "binomial")
    for model in (counts, shares):
        assert_exact(model, expected.params, expected.bse)
        assert model.loglik == pytest.approx(expected.llf)
    numbers = fit("y ~ x", data, family="binomial")
    for y in (data.y == 1, np.where(data.y, "yes", "no")):
        assert_same(fit("y ~ x", data.assign(y=y), family="binomial"), numbers)


SEVERAL = [
    ("k", "multinomial"),
    ("cbind(n0, n1, n2)", "multinomial"),
    ("cbind(s0, s1, s2)", "dirichlet"),
]


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize(
    ("response", "family"),
    [*SEVERAL, *[("y", f) for f in (*ref.FAMILIES, "beta", "negative_binomial")]],
)
def test_frequency_weights_equal_repeated_rows(response, family, cov):
    data = ref.with_classes(frame(200, family if response == "y" else "poisson"))
    options = {"family": family, "weights": "w", "cov": cov}
    model = fit(f"{response} ~ x + g", data, freq_weights="f", **options)
    repeated = fit(
        f"{response} ~ x + g", data.loc[data.index.repeat(data.f)], **options
    )
    assert_same(model, repeated)
    for name in ("nobs", "df_resid", "loglik", "bic", "dispersion"):
        expected = pytest.approx(getattr(repeated, name), rel=1e-6, nan_ok=True)
        assert getattr(model, name) == expected


@pytest.mark.parametrize(("response", "family"), SEVERAL)
def test_families_with_several_predictors_equal_dense_scoring(response, family):
    data = ref.with_classes(frame(4000))
    y = {
        "k": pd.get_dummies(data.k),
        "cbind(n0, n1, n2)": data[["n0", "n1", "n2"]],
        "cbind(s0, s1, s2)": data[["s0", "s1", "s2"]],
    }[response]
    dense = ref.dirichlet_fit if family == "dirichlet" else ref.softmax_fit
    full, null = dense(y, matrix(data, "x", "g")), dense(y, matrix(data))
    for route in ROUTES:
        model = routed(route, f"{response} ~ x + g", data, family=family)
        assert_exact(model, full.b.reshape(-1, 4).T, full.errors.reshape(-1, 4).T)
        assert model.loglik == pytest.approx(full.loglik, rel=1e-9)
        gain = model.null_deviance - model.deviance
        assert gain == pytest.approx(2 * (full.loglik - null.loglik), rel=1e-6)
        assert model.aic == pytest.approx(2 * len(full.b) - 2 * full.loglik)


@pytest.mark.parametrize("link", SHARES)
def test_beta_regression_estimates_its_precision(link):
    data = frame(4000, "beta", link)
    full = ref.beta_fit(data.y, matrix(data, "x", "g"), link)
    for route in ROUTES:
        model = routed(route, "y ~ x + g", data, family="beta", link=link)
        assert_exact(model, full.b[:-1], full.errors[:-1])
        assert model.family.precision == pytest.approx(np.exp(full.b[-1]), rel=1e-5)
        assert model.aic == pytest.approx(10 - 2 * full.loglik)
        assert model.df_resid == 4000 - 5  # as in betareg, the precision counts


@pytest.mark.parametrize("theta", [0.1, 2, 25])
def test_theta_is_estimated_with_the_coefficients(theta):
    data = frame(4000)
    mu = np.exp(1 + data.x)
    data["y"] = np.random.default_rng(3).negative_binomial(theta, theta / (theta + mu))
    full = ref.theta_fit(data.y, matrix(data, "x", "g"))
    for route in ROUTES:
        model = routed(route, "y ~ x + g", data, family="negative_binomial")
        assert_exact(model, full.b[:-1], full.errors[:-1])
        assert abs(np.log(model.family.theta) - full.b[-1]) < 1e-4 * full.errors[-1]
        assert model.aic == pytest.approx(10 - 2 * full.loglik)
        assert model.df_resid == 4000 - 4  # as in glm.nb, theta does not
    given = fit("y ~ x + g", data, family=f"negative_binomial({model.family.theta})")
    assert_same(model, given)


@pytest.mark.parametrize("route", ROUTES)
def test_counts_without_overdispersion_get_the_poisson_limit(route):
    data = frame(4000)
    data["y"] = np.random.default_rng(0).binomial(6, 0.3 + 0.2 * data.x)
    model = routed(route, "y ~ x", data, family="negative_binomial")
    poisson = glm(data.y, matrix(data, "x"), "poisson")
    assert_exact(model, poisson.params, poisson.bse)
    assert model.family.theta == np.inf
    assert model.loglik == pytest.approx(poisson.llf)
    assert "not overdispersed" in model.warnings[0]


@pytest.mark.parametrize("seed", range(8))
def test_poisson_counts_never_fit_worse_with_theta_free(seed):
    data = frame(500, seed=seed)
    model = fit("y ~ x + g", data, family="negative_binomial")
    mu = model.predict(data)
    for theta in (3, 30, 300, 3000):
        other = stats.nbinom.logpmf(data.y, theta, theta / (theta + mu)).sum()
        assert model.loglik >= other - 1e-7
