"""What every family must do under every link that it accepts.

Families and links are found in their registries. A new family passes through all of
this once `LAWS` names the SciPy distribution of its response.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from fastglm.families import FAMILIES, LINKS, Family, resolve
from fastglm.families.base import Weights
from fastglm.families.names import PARAMETERS
from fastglm.families.ordinal import Ordinal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROWS = 12
VALUES = {"tweedie": [0, 1, 1.2, 1.5, 2, 2.5, 3, 4], "negative_binomial": [2.5, np.inf]}


def tweedie(family, mu, eta, phi):
    """A stand-in with the Tweedie's mean and variance, which is all that it uses."""
    return stats.gamma(
        mu ** (2 - family.power) / phi, scale=phi * mu ** (family.power - 1)
    )


def negative_binomial(family, mu, eta, phi):
    theta = family.theta
    return (
        stats.poisson(mu)
        if theta == np.inf
        else stats.nbinom(theta, theta / (theta + mu))
    )


def ordinal(family, mu, eta, phi):
    latent = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
    bounds = np.array([-np.inf, 0, *family.distances, np.inf])
    shares = np.diff(latent.get(family.link, stats.cauchy).cdf(bounds - eta))
    return stats.multinomial(1, shares)


# One row's distribution, at the mean `mu` or predictors `eta`, and dispersion `phi`.
LAWS = {
    "gaussian": lambda f, mu, eta, phi: stats.norm(mu, phi**0.5),
    "binomial": lambda f, mu, eta, phi: stats.bernoulli(mu),
    "quasibinomial": lambda f, mu, eta, phi: stats.bernoulli(mu),
    "poisson": lambda f, mu, eta, phi: stats.poisson(mu),
    "quasipoisson": lambda f, mu, eta, phi: stats.poisson(mu),
    "gamma": lambda f, mu, eta, phi: stats.gamma(1 / phi, scale=mu * phi),
    "exponential": lambda f, mu, eta, phi: stats.expon(scale=mu),
    "inverse_gaussian": lambda f, mu, eta, phi: stats.invgauss(mu * phi, scale=1 / phi),
    "tweedie": tweedie,
    "negative_binomial": negative_binomial,
    "multinomial": lambda f, mu, eta, phi: stats.multinomial(1, mu),
    "ordinal": ordinal,
    "beta": lambda f, mu, eta, phi: stats.beta(
        mu * f.precision, (1 - mu) * f.precision
    ),
    "dirichlet": lambda f, mu, eta, phi: stats.dirichlet(np.exp(eta)),
}
WITHOUT_LIKELIHOOD = {"quasibinomial", "quasipoisson", "tweedie"}


def every_family():
    yield from (Ordinal(classes, link="probit") for classes in (2, 5))
    for name in FAMILIES:
        values = VALUES.get(name, [7.0]) if name in PARAMETERS else []
        spellings = [name] * (name != "tweedie") + [f"{name}({v})" for v in values]
        for family in map(resolve, spellings):
            for link in filter(family.accepts, LINKS):
                yield resolve(family, link)
            if family.sized(4) != family:
                yield from dict.fromkeys(family.sized(4, s) for s in (False, True))


@dataclass
class Case:
    family: Family
    eta: np.ndarray
    auxiliary: np.ndarray

    @property
    def given(self):
        return self.family.fitted(self.auxiliary)

    def law(self, row, phi=1.0):
        eta = self.eta[:, row]
        mu = np.squeeze(self.given.mean(eta[:, None]))
        return LAWS[self.family.name](self.given, mu, eta, phi)

    def draw(self):
        rng = np.random.default_rng(5)
        rows = [self.law(row, 0.5).rvs(1, random_state=rng) for row in range(ROWS)]
        return np.array([np.ravel(row) for row in rows], float).T.copy()

    def terms(self, y, step=None):
        k = self.family.predictors
        step = np.zeros(k + len(self.auxiliary)) if step is None else step
        return self.family.terms(
            y, self.eta + step[:k, None], self.auxiliary + step[k:]
        )


@pytest.fixture(params=every_family(), ids=lambda f: f"{f}-{f.link}-{f.predictors}")
def case(request):
    family, rng = request.param, np.random.default_rng(4)
    if family.predictors > 1:
        eta = rng.uniform(0.7, 2, (family.predictors, ROWS))
    else:
        eta = family.function.forward(rng.uniform(0.3, 0.7, (1, ROWS)))
    return Case(family, eta, np.linspace(2, 3, family.auxiliary))


def log_density(law, y):
    return (getattr(law, "logpmf", None) or law.logpdf)(np.squeeze(y))


def quadrature(law):
    """Responses, one in each column, and the probability that each stands for."""
    if hasattr(law, "alpha"):  # shares, by Gauss-Legendre on each stick that is broken
        u, w = special.roots_legendre(32)
        u, w = (
            special.betainc(3, 3, (u + 1) / 2),
            w / 2 * stats.beta.pdf((u + 1) / 2, 3, 3),
        )
        y, mass = np.ones((1, 1)), np.ones(1)
        for _ in law.alpha[1:]:
            mass = np.outer(mass * y[-1], w).ravel()
            parts = [np.outer(y[-1], share).ravel() for share in (u, 1 - u)]
            y = np.vstack([np.repeat(y[:-1], len(u), axis=1), *parts])
        return y, mass * law.pdf(y)
    if hasattr(law, "p"):
        return np.eye(len(law.p)), law.p
    if hasattr(law, "pmf"):
        y = np.arange(min(law.support()[1], 80) + 1.0)
        return y[None], law.pmf(y)
    t = np.linspace(-25, 25, 201)  # the trapezoid rule on the logit of the quantile
    y = np.where(t < 0, law.ppf(special.expit(t)), law.isf(special.expit(-t)))
    return y[None], 0.25 * special.expit(t) * special.expit(-t)


def test_gradient_and_observed_curvature_are_derivatives_of_the_loss(case):
    y, h = case.draw(), 1e-6
    assert case.family.valid(y).all()
    terms = case.terms(y)
    steps = h * np.eye(case.family.predictors + case.family.auxiliary)
    pairs = [(case.terms(y, step), case.terms(y, -step)) for step in steps]
    gradient = [(up.loss() - down.loss()) / (2 * h) for up, down in pairs]
    second = np.array([(up.gradient - down.gradient) / (2 * h) for up, down in pairs])
    assert terms.loss().shape == (ROWS,)
    assert_allclose(terms.gradient, gradient, rtol=1e-6, atol=1e-6, strict=True)
    expected = second[np.tril_indices(len(steps))]
    assert_allclose(terms.observed(), expected, rtol=1e-6, atol=1e-6, strict=True)


def test_expected_curvature_is_the_mean_of_the_observed(case):
    y, mass = quadrature(case.law(0))
    eta = np.repeat(case.eta[:, :1], len(mass), axis=1)
    terms = case.family.terms(y, eta, case.auxiliary)
    assert mass.sum() == pytest.approx(1)
    assert_allclose(terms.gradient @ mass, 0, atol=1e-6)
    assert_allclose(terms.expected() @ mass, terms.observed() @ mass, 1e-6, 1e-6)
    assert_allclose(y @ mass, case.given.mean(eta)[:, 0], 1e-6)
    if terms.pearson:
        assert terms.pearson() @ mass == pytest.approx(1, 1e-5)


def test_the_canonical_link_makes_both_curvatures_equal(case):
    terms = case.terms(case.draw())
    if case.family.link == case.family.canonical_link:
        up, down = (case.terms(case.draw() * scale) for scale in (0.9, 0.5))
        assert_allclose(up.observed(), down.observed())
        assert_allclose(terms.observed(), terms.expected())
    elif not (case.family.is_ordinal and case.family.classes == 2):
        assert not np.allclose(terms.observed(), terms.expected())


@pytest.mark.parametrize("counted", [False, True], ids=["plain", "counted"])
def test_loglik_is_scipys(case, counted):
    family, y = case.given, case.draw()
    times = np.arange(1.0, ROWS + 1) if counted else np.ones(ROWS)
    deviance = 2 * family.terms(y, case.eta, np.zeros(0)).loss() @ times
    constants = family.constants(y, Weights(frequency=times))
    loglik = family.loglik(deviance, constants, times.sum())
    if family.name == "tweedie" and family.has_likelihood:
        return  # test_compound_poisson.py has its density
    if family.name in WITHOUT_LIKELIHOOD:
        assert np.isnan(loglik)
        return
    phi = deviance / times.sum() if family.estimates_dispersion else 1.0
    each = [log_density(case.law(row, phi), y[:, row]) for row in range(ROWS)]
    assert loglik == pytest.approx(times @ each, 1e-10)


def test_the_loss_changes_as_the_negative_log_density(case):
    y = case.draw()
    moved = Case(case.family, case.eta * 1.1, case.auxiliary + 0.3)
    if case.family.name == "tweedie":  # its density has no closed form
        power, (before, after) = (
            case.family.power,
            (case.family.mean(c.eta)[0] for c in (case, moved)),
        )
        expected = [
            integrate.quad(lambda t, y=value: (t - y) / t**power, a, b)[0]
            for value, a, b in zip(y[0], before, after)
        ]
    else:
        if case.family.bounds[1] == 1 and not case.family.is_multiclass:  # stay within
            moved.eta = case.family.function.forward(case.family.mean(case.eta) * 0.9)
        expected = [
            log_density(case.law(row), y[:, row])
            - log_density(moved.law(row), y[:, row])
            for row in range(ROWS)
        ]
    assert_allclose(moved.terms(y).loss() - case.terms(y).loss(), expected, 1e-8, 1e-10)


def test_an_invalid_mean_has_no_finite_loss(case):
    family, (low, high) = case.family, case.family.bounds
    tried = [np.nan, -3.0, -0.5, 0.5, 3.0]
    for y in case.draw().T:
        for value in tried:
            eta = np.full((family.predictors, 1), value)
            mu = case.given.mean(eta)
            loss = family.terms(y[:, None].copy(), eta, case.auxiliary).loss()
            inside = ((mu > low) & (mu < high)).all() or (
                family.is_ordinal and value > -9
            )
            if inside and not (family.link == "sqrt" and value < 0):
                assert np.isfinite(loss).all(), (y, value)
            else:
                assert not np.isfinite(loss).any(), (y, value)


def test_tails_give_no_nan_and_no_negative_information(case):
    family, y = case.family, case.draw()
    low, high = family.function.ends
    # Links onto (0, 1) hold for any predictor. The others stop where powers overflow.
    values = [1e-6, 1e6] if low is None else [-35.0, 35.0 if high else -1e-6]
    if high is not None and family.counts_trials:
        values += [low, high, -1e4, 1e4]
    if family.is_ordinal:  # farther out, the two bounds of a class round to one
        values = [-200.0, 200.0, 1e4]
    if family.name == "beta":  # a shape underflows to 0 beyond these
        values = [-5.0, min(values[1], 5.0)]
    for value in values:
        eta = np.zeros_like(case.eta)
        eta[0] = value
        top = case.given.mean(eta).max()
        if top > family.bounds[1] or (low is None and top == family.bounds[1]):
            continue
        terms = family.terms(y, eta, case.auxiliary)
        for part in (terms.loss(), terms.gradient, terms.observed(), terms.expected()):
            assert np.isfinite(part).all(), value
        assert (terms.expected()[0] >= 0).all(), value


def test_a_row_fitted_perfectly_in_the_limit_costs_nothing(case):
    family, y = case.given, case.draw()
    if not (family.can_separate and family.predictors == 1):
        assert not family.limit_sides(y).any()
        return
    y[:, :2] = np.eye(len(y))[:, [0, -1]] if family.is_ordinal else [0.0, 1.0]
    side = family.limit_sides(y)
    eta = family.at_limit(case.eta, side[None].astype(float))
    terms = family.terms(y, eta, np.zeros(0))
    assert side[0] == -1
    assert_allclose(terms.loss()[side != 0], 0, atol=1e-12)
    assert_allclose(terms.gradient[0, side != 0], 0, atol=1e-12)
    assert np.isfinite([terms.observed(), terms.expected()]).all()
    assert_allclose(eta[0, side == 0], case.eta[0, side == 0])


def test_the_start_has_the_mean_that_it_was_given(case):
    family = case.family
    mean = case.given.mean(case.eta)[:, 0]
    start = family.start(mean, np.full(len(mean), 0.01))
    assert len(start) == family.predictors + family.auxiliary
    eta, auxiliary = np.split(start, [family.predictors])
    assert_allclose(family.fitted(auxiliary).mean(eta[:, None])[:, 0], mean, 1e-7, 1e-8)


def test_a_family_is_found_again_by_its_name(case):
    again = resolve(str(case.family), case.family.link)
    assert (type(again), str(again)) == (type(case.family), str(case.family))
    assert again.link == case.family.link


def test_the_means_jacobian_and_its_derivative_are_differences_of_the_mean(case):
    family, eta, h = case.given, case.eta, 1e-6
    vector = np.random.default_rng(6).normal(size=eta.shape)
    up, down = eta + h * vector, eta - h * vector
    jacobian = family.mean_jacobian(eta)[:, : family.predictors]
    along = (family.mean(up) - family.mean(down)) / (2 * h)
    assert_allclose(np.einsum("kjr,jr->kr", jacobian, vector), along, 1e-6, 1e-8)
    along = (family.mean_jacobian(up) - family.mean_jacobian(down)) / (2 * h)
    assert_allclose(family.mean_hessian_product(eta, vector), along, 1e-6, 1e-8)
    assert family.is_multiclass == (len(family.mean(eta)) > 1)


def test_a_family_is_convex_just_if_no_row_has_negative_curvature(case):
    family, rng, rows = case.family, np.random.default_rng(7), 400
    k, size = family.predictors, family.predictors + family.auxiliary
    if family.is_multiclass:
        eta = rng.normal(0, 3, (k, rows))
        y = np.tile(case.draw(), rows)[:, :rows].copy()
    else:
        top = min(family.function.mean(np.array([1e6]))[0], family.bounds[1])
        mu = rng.uniform(0.01, 0.99, (1, rows)) * (1 if top <= 1 else 20)
        eta = family.function.forward(mu)
        y = rng.choice([-9, 0, 1e-9, 1e-3, 0.5, 1, 1e3], (1, rows))
    kept = family.valid(y)
    lower = family.terms(
        y[:, kept].copy(), eta[:, kept].copy(), case.auxiliary
    ).observed()
    hessians = np.zeros((kept.sum(), size, size))
    hessians[:, *np.tril_indices(size)] = lower.T
    assert family.convex == (np.linalg.eigvalsh(hessians).min() > -1e-9)
