"""Conjugate updates against Bayes' rule, and empirical priors against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fastglm
from fastglm import expfam
from fastglm.errors import ArgumentError
from fastglm.expfam import summarize

pytestmark = pytest.mark.filterwarnings(
    "error::fastglm.FitWarning", "error::RuntimeWarning"
)

RATES = np.array([0.1, 0.35, 0.8])
SHARES = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.25, 0.5, 0.25]])
WON, LOST, DRAWN = np.array([[3, 0, 1, 1], [1, 0, 4, 0], [0, 2, 2, 7]])


@pytest.mark.parametrize(
    ("kind", "columns", "prior", "points", "loglik"),
    [
        (
            "Bernoulli",
            [WON > 0],
            expfam.Beta(2, 3),
            RATES,
            lambda p: stats.bernoulli.logpmf(WON > 0, p),
        ),
        (
            "Binomial",
            [WON, LOST],
            expfam.Beta(2, 3),
            RATES,
            lambda p: stats.binom.logpmf(WON, WON + LOST, p),
        ),
        (
            "Multinomial",
            [WON, LOST, DRAWN],
            expfam.Dirichlet([1, 2, 0.5]),
            SHARES,
            lambda p: stats.multinomial.logpmf(
                np.c_[WON, LOST, DRAWN], WON + LOST + DRAWN, p
            ),
        ),
        (
            "Poisson",
            [WON],
            expfam.Gamma(2, 3),
            RATES,
            lambda r: stats.poisson.logpmf(WON, r),
        ),
        (
            "Exponential",
            [WON / 2],
            expfam.Gamma(2, 3),
            RATES,
            lambda r: stats.expon.logpdf(WON / 2, 0, 1 / r),
        ),
    ],
)
def test_posterior_is_prior_times_likelihood(
    lake, kind, columns, prior, points, loglik
):
    table = dict(zip("abc", columns))
    posterior = summarize(getattr(expfam, kind), lake(table), list(table)).posterior(
        prior
    )
    joint = prior.logpdf(points) + [loglik(point).sum() for point in points]
    assert np.ptp(posterior.logpdf(points) - joint) < 1e-12


def test_normal_wishart_posterior_is_prior_times_likelihood(lake):
    rng = np.random.default_rng(1)
    x, shop = rng.normal(3, 2, (20, 2)), np.arange(20) // 19
    prior = expfam.NormalWishart([1, -1], 0.5, 3, [[1, 0.2], [0.2, 0.5]])
    data = lake({"u": x[:, 0], "v": x[:, 1], "shop": shop})
    fits = summarize(expfam.MultivariateNormal, data, ["u", "v"], "shop").posterior(
        prior
    )

    def density(law, mean, precision):
        cov = np.linalg.inv(law.count * precision)
        given = stats.multivariate_normal.logpdf(mean, law.mean, cov)
        return given + stats.wishart.logpdf(precision, law.df, law.scale)

    for key, posterior in fits.items():  # the second group is a single row
        ratios = []
        for precision in stats.wishart(4, np.eye(2)).rvs(8, random_state=rng):
            mean, cov = rng.normal(size=2), np.linalg.inv(precision)
            loglik = stats.multivariate_normal.logpdf(x[shop == key], mean, cov).sum()
            before, after = (
                density(law, mean, precision) for law in (prior, posterior)
            )
            ratios.append(after - before - loglik)
        assert np.ptp(ratios) < 1e-9


def test_a_normals_posterior_is_four_numbers_that_keep_their_digits(lake):
    sums = summarize(expfam.Normal, lake({"x": 1.7e9 + np.array([1.0, 2.0, 6.0])}), "x")
    posterior = sums.posterior(expfam.NormalWishart(1.7e9 - 1, 1, 2, 0.5))
    # 1 / scale = 2, plus the squares about the mean (14), plus 3 / 4 of 4 ** 2.
    assert posterior == expfam.NormalWishart(1.7e9 + 2, 4, 5, 1 / 28)


@pytest.mark.parametrize(
    ("kind", "columns", "prior", "cause"),
    [
        ("Poisson", "a", expfam.Beta(1, 1), "prior of Poisson is a Gamma.*not Beta"),
        ("Bernoulli", "a", expfam.Beta, "parameters given"),
        ("Gamma", "a", expfam.Gamma(1, 1), "no conjugate prior for Gamma"),
        ("Multinomial", ["a", "b"], expfam.Dirichlet([1, 1, 1]), "length 3"),
        ("Normal", "a", expfam.NormalWishart([0, 0], 1, 2, np.eye(2)), "length 2"),
        ("Normal", "a", "empirical", "not for Normal"),
        ("Poisson", "a", "flat", "'empirical', and not 'flat'"),
    ],
)
def test_a_prior_that_does_not_suit_is_refused(lake, kind, columns, prior, cause):
    sums = summarize(getattr(expfam, kind), lake({"a": [1], "b": [2]}), columns)
    with pytest.raises(ArgumentError, match=cause):
        sums.posterior(prior)


@pytest.mark.parametrize("kind", ["Bernoulli", "Poisson", "Exponential"])
@pytest.mark.parametrize("truth", [(0.3, 2.0), (12.0, 30.0)])
def test_the_empirical_prior_maximises_the_marginal_likelihood(lake, kind, truth):
    rng = np.random.default_rng(2)
    rows = rng.integers(1, 60, 400)
    shop, (a, b) = np.repeat(np.arange(400), rows), truth
    rates = (rng.beta(a, b, 400) if kind == "Bernoulli" else rng.gamma(a, 1 / b, 400))[
        shop
    ]
    y, marginal = {
        "Bernoulli": (
            rng.random(len(shop)) < rates,
            lambda a, b: stats.betabinom(rows, a, b).logpmf,
        ),
        "Poisson": (
            rng.poisson(rates),
            lambda a, b: stats.nbinom(a, b / (b + rows)).logpmf,
        ),
        "Exponential": (
            rng.exponential(1 / rates),
            lambda a, b: stats.betaprime(rows, a, 0, b).logpdf,
        ),
    }[kind]
    sums = summarize(getattr(expfam, kind), lake({"y": y, "shop": shop}), "y", "shop")
    fits, totals = sums.posterior("empirical"), np.bincount(shop, y)
    best = optimize.minimize(
        lambda logs: -marginal(*np.exp(logs))(totals).sum(),
        np.log(truth),
        method="Nelder-Mead",
        options={"xatol": 1e-7},
    )
    assert_allclose(list(fits.prior.parameters.values()), np.exp(best.x), 1e-5)
    assert fits == sums.posterior(fits.prior)


@pytest.mark.parametrize("size", [10, 10**7])
def test_groups_that_differ_only_by_noise_are_pooled_with_a_warning(lake, size):
    won = np.array([3 * size - 1, 3 * size, 3 * size + 1])
    data = lake({"won": won, "lost": 10 * size - won, "shop": [1, 2, 3]})
    with pytest.warns(fastglm.FitWarning, match="sampling noise"):
        beta = summarize(expfam.Binomial, data, ["won", "lost"], "shop").posterior(
            "empirical"
        )
    with pytest.warns(fastglm.FitWarning, match="sampling noise"):
        gamma = summarize(expfam.Poisson, data, "won", "shop").posterior("empirical")
    assert_allclose([fit.a / (fit.a + fit.b) for fit in beta.values()], 0.3, 1e-5)
    assert_allclose([fit.shape / fit.rate for fit in gamma.values()], 3 * size, 1e-5)


def test_groups_of_one_outcome_each_get_a_weak_prior_and_a_warning(lake):
    data = lake({"won": [9, 0, 0], "lost": [0, 8, 7], "shop": [1, 2, 3]})
    sums = summarize(expfam.Binomial, data, ["won", "lost"], "shop")
    with pytest.warns(fastglm.FitWarning, match="almost no weight"):
        assert sums.posterior("empirical")[1].a == pytest.approx(9)


@pytest.mark.parametrize(
    ("y", "shop", "cause"),
    [
        ([0, 1, 1], [1, 1, 1], "two groups"),
        ([0, 0, 0], [1, 1, 2], "a success and a failure"),
        ([0, 1, 1], [1, 2, 3], "more than one trial"),
    ],
)
def test_groups_that_cannot_tell_a_prior_are_refused(lake, y, shop, cause):
    sums = summarize(expfam.Bernoulli, lake({"y": y, "shop": shop}), "y", "shop")
    with pytest.raises(fastglm.DataError, match=cause):
        sums.posterior("empirical")
