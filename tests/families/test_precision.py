"""Every family's terms, under every link, against arithmetic with hundreds of digits.

A term may be wrong by what rounding its arguments would do, and by little more. The exact
derivatives are differences of the exact loss, so they share no formula with the product.
"""

import itertools

import mpmath as mp
import numpy as np
import pytest

from fastglm.families import LINKS, resolve
from fastglm.families.counts import saturated_poisson
from fastglm.families.ordinal import Ordinal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RELATIVE, ROUNDING = 1e-10, 1e-14
# Terms beyond these sizes are as good as zero, or as infinite.
LEAST, MOST = 1e-130, 1e130

MEANS = {
    "identity": lambda eta: eta,
    "log": mp.exp,
    "logit": lambda eta: 1 / (1 + mp.exp(-eta)),
    "probit": mp.ncdf,
    "cloglog": lambda eta: -mp.expm1(-mp.exp(eta)),
    "cauchit": lambda eta: mp.atan2(1, -eta) / mp.pi,
    "sqrt": lambda eta: eta**2,
    "inverse": lambda eta: 1 / eta,
    "inverse_squared": lambda eta: 1 / mp.sqrt(eta),
}


def complement(link, eta):
    if link == "cloglog":
        return mp.exp(-mp.exp(eta))
    return MEANS[link](-eta) if LINKS[link].ends[1] else 1 - MEANS[link](eta)


def x_log_ratio(x, y):
    return x * mp.log(x / y) if x else 0


def tweedie(y, mu, p):
    if p == 0:
        return (y - mu) ** 2 / 2
    if p == 1:
        return x_log_ratio(y, mu) - y + mu
    if p == 2:
        return y / mu - 1 - mp.log(y / mu)
    saturated = y ** (2 - p) / (1 - p) / (2 - p)
    return saturated - y * mu ** (1 - p) / (1 - p) + mu ** (2 - p) / (2 - p)


def negative_binomial(y, mu, theta):
    return x_log_ratio(y, mu) - x_log_ratio(y + theta, mu + theta)


def dirichlet(y, alpha):
    each = (mp.loggamma(a) - (a - 1) * mp.log(share) for a, share in zip(alpha, y))
    return sum(each) - mp.loggamma(sum(alpha))


def exact_loss(family, y, at):
    """The loss at the predictors and global parameters `at`."""
    if family.name == "dirichlet":
        return dirichlet(y, [mp.exp(eta) for eta in at])
    if family.name == "multinomial":
        odds = [mp.exp(eta) for eta in (at if family.symmetric else [0, *at])]
        return sum(x_log_ratio(seen, o / sum(odds)) for seen, o in zip(y, odds))
    if family.name == "ordinal":
        k, ends = y.index(1), [bound - at[0] for bound in (0, *at[1:])]
        below = [0, *(MEANS[family.link](end) for end in ends), 1]
        above = [1, *(complement(family.link, end) for end in ends), 0]
        low = below[k] < 0.5
        return -mp.log(below[k + 1] - below[k] if low else above[k] - above[k + 1])
    (y,), mu = y, MEANS[family.link](at[0])
    if family.name == "binomial":
        return x_log_ratio(y, mu) + x_log_ratio(1 - y, complement(family.link, at[0]))
    if family.name == "beta":
        phi = family.precision or mp.exp(at[1])
        return dirichlet([y, 1 - y], [phi * mu, phi * complement(family.link, at[0])])
    if family.name != "negative_binomial":
        return tweedie(y, mu, mp.mpf(family.exponent))
    if family.theta:
        return negative_binomial(y, mu, mp.mpf(family.theta))
    theta = mp.exp(at[1])  # Poisson's saturated log-likelihood, less this one
    gammas = mp.loggamma(y + theta) - mp.loggamma(theta)
    shares = theta * mp.log(theta / (mu + theta)) + y * mp.log(mu / (mu + theta))
    return x_log_ratio(y, 1) - y - gammas - shares


def exact_terms(family, y, at):
    """The loss, its gradient, and its Hessian, by central differences."""
    size = len(at)
    steps = [mp.mpf(10) ** -30 * (abs(x) or 1) for x in at]
    y, unit = [mp.mpf(value) for value in y], np.eye(size, dtype=int)

    def loss(move):
        point = [mp.mpf(x) + int(m) * h for x, m, h in zip(at, move, steps)]
        return exact_loss(family, y, point)

    centre = loss(0 * unit[0])
    up, down = ([loss(sign * e) for e in unit] for sign in (1, -1))
    gradient = [(a - b) / (2 * h) for a, b, h in zip(up, down, steps)]
    hessian = np.zeros((size, size))
    for a, b in zip(*np.tril_indices(size)):
        second = up[a] + down[a] - 2 * centre
        if a != b:
            both = loss(unit[a] + unit[b]) + loss(-unit[a] - unit[b])
            second = (both - second - up[b] - down[b]) / 2
        hessian[a, b] = hessian[b, a] = second / (steps[a] * steps[b])
    return float(centre), np.array(gradient, float), hessian


def exact_information(family, at):
    """The expected Hessian by the predictors, which is the observed one at `y = E[y]`."""
    if family.name in ("beta", "dirichlet", "multinomial", "ordinal"):
        return None
    eta = mp.mpf(at[0])
    mu, derivative = MEANS[family.link](eta), mp.diff(MEANS[family.link], eta)
    if family.name == "binomial":
        derivative = (
            mp.diff(lambda x: complement(family.link, x), eta)
            if eta > 0
            else derivative
        )
        variance = mu * complement(family.link, eta)
    elif family.name == "negative_binomial":
        variance = mu + mu**2 / (family.theta or mp.exp(at[1]))
    else:
        variance = mu ** mp.mpf(family.exponent)
    return float(derivative**2 / variance)


def check(family, y, at):
    with mp.workdps(220):
        loss, gradient, hessian = exact_terms(family, y, at)
        information = exact_information(family, at)
    if not max(abs(loss), *np.abs(hessian).ravel(), information or 0) < MOST:
        return
    k, at = family.predictors, np.array(at, float)
    terms = family.terms(np.array(y, float)[:, None], at[:k, None], at[k:])
    where = f"{family}, {family.link} link, y={y}, at {at}"
    # How far each argument is taken to be off, by rounding in it or in the mean.
    relative = family.function.power not in (None, 0)
    moves = ROUNDING * np.where(relative & (np.arange(len(at)) < k), 0, 1)
    moves = moves + ROUNDING * np.abs(at)
    if relative:
        moves[0] *= 1 + abs(np.log(abs(at[0])))
    exact_tails = family.saturates and not family.is_ordinal
    floor = LEAST if exact_tails else ROUNDING * (10 + np.abs(at).max())
    slack = np.abs(gradient) @ moves + moves @ np.abs(hessian) @ moves + floor
    assert abs(terms.loss()[0] - loss) <= RELATIVE * abs(loss) + slack, where
    slack = np.abs(hessian) @ moves + floor
    error = np.abs(terms.gradient[:, 0] - gradient)
    assert (error <= RELATIVE * np.abs(gradient) + slack).all(), where

    pairs = np.tril_indices(len(at))
    expected, scale = terms.expected()[:, 0], np.abs(hessian)
    if (
        not family.convex or relative
    ):  # terms of both signs, as large as the information
        roots = np.sqrt(np.maximum(scale.diagonal(), expected[pairs[0] == pairs[1]]))
        scale = np.maximum(scale, np.outer(roots, roots))
    if relative:  # and as large as the gradient over the predictor
        scale[0, 0] += 1e-4 * abs(gradient[0] / at[0])
    error = np.abs(terms.observed()[:, 0] - hessian[pairs])
    assert (error <= RELATIVE * scale[pairs] + floor).all(), where
    if information is not None:
        assert expected[0] == pytest.approx(information, RELATIVE, LEAST), where
        if information > LEAST and abs(gradient[0]) > 1e8 * slack[0]:
            pearson = gradient[0] ** 2 / information
            assert terms.pearson()[0] == pytest.approx(pearson, 1e-7, LEAST), where


def predictors(link, unit_interval=False):
    """Predictors over the link's whole range."""
    if link in ("identity", "sqrt", "inverse", "inverse_squared"):
        means = [1e-30, 1e-5, 0.3, 0.999] if unit_interval else [1e-30, 0.3, 7.0, 1e25]
        return list(LINKS[link].forward(np.array(means)))
    sizes = {"cauchit": [0.7, 45, 1e9, 1e30], "probit": [0.7, 9, 45, 60, 1e7]}
    sizes = sizes.get(link, [0.7, 4, 45, 250, 800, 1e5])
    if link == "log" and unit_interval:
        return [-1e-9, *(-size for size in sizes)]
    most = 250 if link == "cloglog" else np.inf
    return [eta for size in sizes for eta in (-size, size) if eta <= most]


def under_every_link(*names):
    return [
        pytest.param(resolve(name, link), id=f"{name}-{link}")
        for name in names
        for link in filter(resolve(name).accepts, LINKS)
    ]


POWERS = [f"tweedie({p})" for p in (1.000001, 1.5, 1.999999, 4)]
THETAS = [f"negative_binomial({theta})" for theta in (1e-6, 2.5, 1e14)]


@pytest.mark.parametrize(
    "family",
    under_every_link(
        "gaussian", "poisson", "gamma", "inverse_gaussian", *POWERS, *THETAS
    ),
)
def test_amounts_and_counts_keep_their_digits(family):
    for eta in predictors(family.link):
        mu = family.mean(np.array([[eta]]))[0, 0]
        near = [mu * (1 + 1e-6)] if 1e-30 <= mu < 1e30 else []
        for y in [0.0, 1e-12, 3.0, 1e12, *near]:
            if family.valid(np.array([[y]]))[0]:
                check(family, [y], [eta])


@pytest.mark.parametrize("family", under_every_link("negative_binomial"))
def test_an_estimated_theta_keeps_its_digits(family):
    etas = predictors(family.link)[:: 1 if family.link == "log" else 2]
    for eta, y, log_theta in itertools.product(etas, [0, 2, 1e5], [-15, 1, 9, 11, 30]):
        check(family, [y], [eta, log_theta])


@pytest.mark.parametrize("family", under_every_link("binomial"))
def test_both_tails_of_a_probability_keep_their_digits(family):
    for eta in predictors(family.link, unit_interval=True):
        near = family.mean(np.array([[eta]]))[0, 0] * (1 - 1e-6)
        for y in [0.0, 1.0, 0.25, 2.0**-40] + ([near] if near > 1e-30 else []):
            check(family, [y], [eta])


@pytest.mark.parametrize("family", under_every_link("beta"))
def test_beta_keeps_its_digits_at_any_precision(family):
    for eta in predictors(family.link, unit_interval=True)[:8]:
        near = family.mean(np.array([[eta]]))[0, 0] * (1 - 1e-6)
        for y in [1e-20, 0.75] + ([near] if near > 1e-30 else []):
            for log_precision in (-3, 25):
                check(family, [y], [eta, log_precision])


@pytest.mark.parametrize("symmetric", [False, True])
def test_softmax_keeps_its_digits_where_one_class_is_nearly_certain(symmetric):
    family = resolve("multinomial").sized(3, symmetric)
    responses = [[1, 0, 0], [0, 1, 0], [0.25, 0, 0.75], [0.25, 0.25, 0.5]]
    for y, *eta in itertools.product(responses, [-900, -45, 0, 45], [1e-6, 0.7, 120]):
        check(family, y, [0.0, *eta] if symmetric else eta)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
def test_ordinal_keeps_its_digits_in_both_tails(link):
    far = {"logit": 800, "probit": 60, "cloglog": 30, "cauchit": 300}[link]
    for y, eta in itertools.product(np.eye(4), [-far, -9, 0.4, 9, far]):
        check(Ordinal(4, link=link), list(y), [eta, 0.7, 3.0])


def test_dirichlet_keeps_its_digits_at_any_precision():
    family = resolve("dirichlet")
    for y in ([0.25, 0.25, 0.5], [2.0**-40, 0.5 - 2.0**-40, 0.5]):
        for shift, first in itertools.product([-30, 0, 25], [-800, -1.3863, 20]):
            check(family, y, [first + shift, -1.3863 + shift, -0.6932 + shift])


@pytest.mark.parametrize("count", [0, 1, 7, 1e6, 1e13])
def test_the_saturated_poisson_likelihood_keeps_its_digits(count):
    with mp.workdps(50):
        y = mp.mpf(count)
        exact = float(x_log_ratio(y, 1) - y - mp.loggamma(y + 1))
    assert saturated_poisson(np.array([count], float))[0] == pytest.approx(exact, 1e-13)
