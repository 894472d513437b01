"""The estimated Tweedie power, against SciPy's optimum of the mixture's likelihood."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tools import numdiff

import fastglm


def sample(power, rows=400, phi=2.0):
    rng = np.random.default_rng(1)
    d = pd.DataFrame({"x": rng.normal(size=rows), "w": rng.uniform(0.3, 2, rows)})
    mu, shape = np.exp(0.5 * d.x), (2 - power) / (power - 1)
    rate = d.w * mu ** (2 - power) / (phi * (2 - power))
    y = rng.gamma(rng.poisson(rate) * shape, mu / rate / shape)
    return d.assign(y=y, shop=rng.integers(0, 12, rows), z=rng.normal(size=rows))


def loglik(b, d):
    """At the intercept, the slope, `log(phi)` and the power."""
    y, mu, p = d.y.to_numpy(), np.exp(b[0] + b[1] * d.x.to_numpy()), b[3]
    rate, shape = (
        d.w.to_numpy() * mu ** (2 - p) / np.exp(b[2]) / (2 - p),
        (2 - p) / (p - 1),
    )
    n = np.arange(1, 60)[:, None]
    amounts = stats.gamma.logpdf(y + (y == 0), n * shape, scale=mu / rate / shape)
    mixture = special.logsumexp(stats.poisson.logpmf(n, rate) + amounts, axis=0)
    return np.where(y > 0, mixture, -rate).sum()


@pytest.mark.parametrize("power", [1.15, 1.5, 1.8])
def test_the_power_and_the_coefficients_have_the_most_likelihood(power):
    d = sample(power)
    model = fastglm.fit("y ~ x", d, family="tweedie", weights="w")

    def score(b):
        return numdiff.approx_fprime(b, loglik, 1e-5, (d,), centered=True)

    best = optimize.root(score, [0, 0.5, np.log(2), power], tol=1e-9).x
    assert model.family.power == pytest.approx(best[3], abs=1e-6)
    assert_allclose((model.coef - best[:2]) / model.std_errors, 0, atol=1e-4)
    assert model.aic == pytest.approx(8 - 2 * loglik(best, d), abs=1e-6)
    given = fastglm.fit("y ~ x", d, family=model.family, weights="w")
    assert given.aic == pytest.approx(model.aic - 2, abs=1e-6)
    assert_allclose(given.table(), model.table(), rtol=1e-4, atol=1e-6)
    assert given.null_deviance == pytest.approx(model.null_deviance)


def test_frequencies_absorbed_effects_and_a_pilot_change_nothing():
    d = sample(1.6)
    power = fastglm.fit("y ~ x + C(shop)", d, family="tweedie").family.power
    for formula, data, options in [
        ("y ~ x | shop", d, {}),
        ("y ~ x + C(shop)", d.assign(n=3), {"freq_weights": "n"}),
        ("y ~ x + C(shop)", pd.concat([d] * 150), {"memory": "2MB"}),
    ]:
        model = fastglm.fit(formula, data, family="tweedie", **options)
        assert model.family.power == pytest.approx(power, abs=1e-5)


def test_it_is_saved_tested_and_given_another_covariance(tmp_path):
    d = sample(1.4)
    small, large = (fastglm.fit(f, d, family="tweedie") for f in ("y ~ x", "y ~ x + z"))
    large.save(tmp_path / "model.json")
    loaded = fastglm.load(tmp_path / "model.json")
    assert loaded.family == large.family
    test, gain = loaded.lr_test(small), 2 * (large.loglik - small.loglik)
    assert_allclose(test, [gain, 1, stats.chi2.sf(gain, 1)])
    robust = fastglm.fit("y ~ x + z", d, family=large.family, cov="HC1")
    assert_allclose(loaded.with_cov(d, "HC1").std_errors, robust.std_errors, rtol=1e-4)


def test_a_response_without_zeros_stops_at_the_bound_and_says_so():
    d = sample(1.5).assign(y=lambda d: np.exp(d.x + d.z))
    with pytest.warns(fastglm.FitWarning, match="bound of 1.99.*gamma"):
        assert fastglm.fit("y ~ x", d, family="tweedie").family.power == 1.99


@pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
def test_a_power_that_cannot_be_estimated_is_asked_for():
    d = sample(1.5)
    with pytest.raises(fastglm.Error, match=r"tweedie\(1.5\)"):
        fastglm.fit("y ~ x", d.assign(y=0.0), family="tweedie")
    with pytest.raises(fastglm.Error, match=r"tweedie\(1.5\)"):
        fastglm.fit_path("y ~ x + z", d, family="tweedie")
