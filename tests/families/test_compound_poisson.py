"""The Tweedie likelihood, against the Poisson mixture of gamma densities summed in full."""

import numpy as np
import pytest
from scipy import optimize, special, stats

from fastglm.families import Tweedie
from fastglm.families.base import Weights
from fastglm.families.compound_poisson import saturated


def log_density(y, mu, phi, p, terms=400):
    rate, shape = mu ** (2 - p) / (phi * (2 - p)), (2 - p) / (p - 1)
    n = np.arange(1, terms)[:, None]
    amounts = stats.gamma.logpdf(
        np.where(y > 0, y, 1), n * shape, scale=mu / rate / shape
    )
    mixture = special.logsumexp(stats.poisson.logpmf(n, rate) + amounts, axis=0)
    return np.where(y > 0, mixture, -rate)


def draw(rng, mu, phi, p):
    rate, shape = mu ** (2 - p) / (phi * (2 - p)), (2 - p) / (p - 1)
    return rng.gamma(rng.poisson(rate) * shape, mu / rate / shape)


@pytest.mark.parametrize("power", [1.01, 1.2, 1.5, 1.9, 1.999])
def test_the_series_is_right_at_any_rate(power):
    rate = np.geomspace(1e-30, 3000, 150)
    rate = np.r_[rate, np.linspace(0.5, 40, 50)]
    exact = log_density(np.ones(200), 1.0, 1 / (rate * (2 - power)), power, 4000)
    np.testing.assert_allclose(saturated(np.log(rate), power), exact, 1e-11, 1e-9)


def test_the_series_meets_the_saddlepoint_approximation():
    log_rate = np.array([25.0, 35.0, 37.0, 300.0])
    normal = 0.5 * (log_rate + np.log(0.5 / (2 * np.pi)))
    np.testing.assert_allclose(saturated(log_rate, 1.5), normal, atol=1e-7)


@pytest.mark.parametrize("power", [1.02, 1.3, 1.6, 1.95])
@pytest.mark.parametrize("phi", [0.3, 8.0])
def test_loglik_is_at_the_best_dispersion_however_the_rows_are_split(power, phi):
    rng = np.random.default_rng(0)
    mu, prior = rng.lognormal(0, 0.5, 90), rng.uniform(0.2, 2, 90)
    y, times = draw(rng, mu, phi / prior, power), rng.integers(1, 4, 90).astype(float)
    y[:30] = 0 if phi > 1 else y[:30]  # a part without a positive response
    family = Tweedie(power)
    loss = family.terms(y[None], np.log(mu)[None], np.zeros(0)).loss()
    first, second, third = (
        family.constants(y[None, part], Weights(prior[part], times[part]))
        for part in np.split(np.arange(90), 3)
    )
    found = family.loglik(
        2 * loss @ (prior * times), first + second + third, times.sum()
    )

    def negated(log_phi):
        return -log_density(y, mu, np.exp(log_phi) / prior, power) @ times

    start = min(np.log(phi) + np.linspace(-1, 1, 21), key=negated)
    best = optimize.minimize_scalar(negated, (start - 0.01, start + 0.01), tol=1e-10)
    assert found == pytest.approx(-best.fun, abs=1e-7)


@pytest.mark.parametrize("power", [0, 1, 1.001, 2, 3])
def test_other_powers_have_no_loglik(power):
    family = Tweedie(power)
    assert np.isnan(family.loglik(1.0, family.constants(np.ones((1, 3)), Weights()), 3))
