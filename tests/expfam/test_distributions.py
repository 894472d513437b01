"""Each distribution's natural form, against SciPy and against derivatives of A."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import fastglm
from fastglm import expfam
from fastglm.errors import ArgumentError


def matrix(rng, size):
    root = rng.normal(size=(size, size + 3))
    return root @ root.T / size + 0.3 * np.eye(size)


def positive(rng, size=None):
    return rng.uniform(0.6, 6, size)


# For each distribution: random parameters of a given size, and SciPy's version.
KINDS = {
    "Bernoulli": (lambda r, d: [r.uniform(0.05, 0.95)], stats.bernoulli),
    "Binomial": (lambda r, d: [9 * d, r.uniform(0.05, 0.95)], stats.binom),
    "Multinomial": (lambda r, d: [5, r.dirichlet([9] * (d + 1))], stats.multinomial),
    "Poisson": (lambda r, d: [positive(r)], stats.poisson),
    "Exponential": (lambda r, d: [positive(r)], lambda r: stats.expon(0, 1 / r)),
    "Gamma": (lambda r, d: positive(r, 2), lambda a, r: stats.gamma(a, 0, 1 / r)),
    "Beta": (lambda r, d: positive(r, 2), stats.beta),
    "Dirichlet": (lambda r, d: [positive(r, d + 1)], stats.dirichlet),
    "Normal": (
        lambda r, d: [r.normal(), positive(r)],
        lambda m, v: stats.norm(m, v**0.5),
    ),
    "MultivariateNormal": (
        lambda r, d: [r.normal(size=d), matrix(r, d)],
        stats.multivariate_normal,
    ),
    "Wishart": (lambda r, d: [d + positive(r), matrix(r, d)], stats.wishart),
}


@pytest.fixture(params=[(name, size) for name in KINDS for size in (1, 2, 4)], ids=str)
def pair(request):
    """Two members of a family, each with SciPy's version."""
    name, size = request.param
    draw, in_scipy = KINDS[name]
    rng = np.random.default_rng(size)
    both = draw(rng, size), draw(rng, size)
    return [(getattr(expfam, name)(*values), in_scipy(*values)) for values in both]


def sample(member, law, rows):
    x = law.rvs(rows, random_state=np.random.default_rng(8))
    return x.reshape(rows, *member._event)


def log_density(law, x):
    function = getattr(law, "logpmf", None) or law.logpdf
    return np.array([function(row) for row in x]).ravel()


def trials(member):
    return {"n": member.n} if hasattr(member, "n") else {}


def assert_same(found, member, rtol):
    for name, value in member.parameters.items():
        assert_allclose(getattr(found, name), value, rtol, strict=True)


def test_density_and_entropy_are_scipys(pair):
    member, law = pair[0]
    x = sample(member, law, 30)
    expected = log_density(law, x)
    natural = member.statistics(x) @ member.natural - member.log_partition()
    assert_allclose(member.logpdf(x), expected, 1e-10, 1e-10)
    assert_allclose(member.log_base(x) + natural, expected, 1e-10, 1e-10)
    assert member.entropy() == pytest.approx(float(law.entropy()), abs=1e-9)


def test_moments_and_information_are_derivatives_of_the_log_partition(pair):
    member, h = pair[0][0], 1e-6
    moved = [
        [
            member.from_natural(member.natural + s, **trials(member))
            for s in (step, -step)
        ]
        for step in h * np.eye(len(member.natural))
    ]
    gradient = [(a.log_partition() - b.log_partition()) / (2 * h) for a, b in moved]
    hessian = [(a.moments() - b.moments()) / (2 * h) for a, b in moved]
    assert_allclose(member.moments(), gradient, 1e-6, 1e-6, strict=True)
    assert_allclose(member.information(), hessian, 1e-6, 1e-6, strict=True)


def test_natural_and_mean_parameters_lead_back(pair):
    member = pair[0][0]
    assert_same(member.from_natural(member.natural, **trials(member)), member, 1e-10)
    assert_same(member.from_moments(member.moments(), **trials(member)), member, 1e-10)
    assert pickle.loads(pickle.dumps(member)) == member != pair[1][0]


def test_divergence_is_the_mean_log_ratio_under_the_first(pair):
    (p, law), (q, _) = pair
    x = sample(p, law, 20_000)
    ratio = p.logpdf(x) - q.logpdf(x)
    assert p.kl(q) == pytest.approx(ratio.mean(), abs=4 * stats.sem(ratio))
    assert p.kl(p) == 0


scales = st.floats(-3, 6).map(lambda power: 10.0**power)


@given(st.lists(scales, min_size=2, max_size=5))
def test_shapes_are_found_from_moments_at_any_scale(values):
    for member in (
        expfam.Gamma(*values[:2]),
        expfam.Beta(*values[:2]),
        expfam.Dirichlet(values),
        expfam.Wishart(1 + values[0], np.diag(values[:2])),
    ):
        assert_same(member.from_moments(member.moments()), member, 1e-4)


def test_a_normal_far_from_zero_keeps_its_digits():
    near, x = expfam.Normal(0, 2), np.array([-1.0, 0.5])
    far = expfam.Normal(1.7e9, 2)
    assert_allclose(far.logpdf(1.7e9 + x), stats.norm.logpdf(x, 0, 2**0.5), 1e-14)
    assert far.entropy() == pytest.approx(near.entropy(), 1e-14)
    assert far.kl(expfam.Normal(1.7e9 + 1, 2)) == pytest.approx(0.25, 1e-14)


@pytest.mark.parametrize("mean", [2e3, 1e6, 1e9])
def test_entropy_of_large_counts_follows_its_expansion(mean):
    normal = 0.5 * np.log(2 * np.pi * np.e * mean)
    poisson = normal - 1 / (12 * mean)
    assert expfam.Poisson(mean).entropy() == pytest.approx(poisson, 1e-5)
    assert expfam.Binomial(4 * mean, 0.5).entropy() == pytest.approx(normal, 1e-5)


@pytest.mark.parametrize(
    ("member", "certain", "impossible", "other"),
    [
        (expfam.Bernoulli(0), 0, 1, expfam.Bernoulli(np.exp(-2) * np.expm1(2))),
        (expfam.Bernoulli(1), 1, 0, expfam.Bernoulli(np.exp(-2))),
        (expfam.Binomial(2, 1), 2, 1, expfam.Binomial(2, np.exp(-1))),
        (expfam.Poisson(0), 0, 3, expfam.Poisson(2)),
        (
            expfam.Multinomial(1, [0, 1, 0]),
            [0, 1, 0],
            [1, 0, 0],
            expfam.Multinomial(1, [1 - np.exp(-2), np.exp(-2), 0]),
        ),
    ],
)
def test_a_certain_outcome_has_no_entropy(member, certain, impossible, other):
    assert member.logpdf([certain, impossible]).tolist() == pytest.approx([0, -np.inf])
    assert member.entropy() == pytest.approx(0, abs=1e-14)
    assert member.kl(other) == pytest.approx(2)
    assert other.kl(member) == np.inf


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: expfam.Bernoulli(1.5), "p to be a number from 0 to 1, and not 1.5"),
        (lambda: expfam.Binomial(2.5, 0.5), "n to be a whole number"),
        (lambda: expfam.Multinomial(3, [0.5, 0.6]), "sum to 1"),
        (lambda: expfam.Gamma(2, np.nan), "rate"),
        (lambda: expfam.Beta("one", 1), "a to be"),
        (lambda: expfam.Normal(0, 0), "variance"),
        (lambda: expfam.Dirichlet([1, 0]), "alpha"),
        (lambda: expfam.Wishart(3, [[1, 2], [2, 1]]), "positive definite"),
        (lambda: expfam.Wishart(3, [[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: expfam.Wishart(1, np.eye(2)), "df above 1"),
        (lambda: expfam.MultivariateNormal([0], np.eye(2)), "row of cov"),
        (lambda: expfam.NormalWishart([0, 0], 1, 1, np.eye(2)), "df above 1"),
        (lambda: expfam.Normal.from_natural([0, 1]), "No Normal has eta"),
        (lambda: expfam.Normal.from_natural([0, 1, 2, 3, 4]), "length 5"),
        (lambda: expfam.Wishart.from_natural([0, 0, 0, 1]), "No Wishart has eta"),
        (lambda: expfam.Gamma.from_moments([1, 1]), "No Gamma has m"),
        (lambda: expfam.Beta.from_moments([-0.1, -0.1]), "No Beta has m"),
        (lambda: expfam.Multinomial.from_moments([2, 2], n=3), "No Multinomial"),
        (lambda: expfam.Binomial.from_moments([2]), "needs n"),
        (lambda: expfam.Poisson(1).kl(expfam.Exponential(1)), "two Poisson"),
        (lambda: expfam.Binomial(2, 0.5).kl(expfam.Binomial(3, 0.5)), "trials"),
    ],
)
def test_impossible_parameters_are_refused_by_name(make, cause):
    with pytest.raises(ArgumentError, match=cause):
        make()


@pytest.mark.parametrize(
    ("member", "x", "cause"),
    [
        (expfam.Poisson(1), [1, 0.5], r"x\[1\] is 0.5.*whole"),
        (expfam.Binomial(3, 0.5), [4], "within the trials"),
        (expfam.Multinomial(3, [0.5, 0.5]), [[1, 1]], "sum to its 3 trials"),
        (expfam.Dirichlet([1, 1]), [[0.5, 0.6]], "sum to 1"),
        (expfam.Dirichlet([1, 1]), [[0.2, 0.3, 0.5]], "shape"),
        (expfam.Wishart(3, np.eye(2)), [-np.eye(2)], "positive definite"),
        (expfam.Normal(0, 1), [np.inf], "finite"),
    ],
)
def test_an_observation_outside_the_support_is_named(member, x, cause):
    with pytest.raises(fastglm.DataError, match=cause):
        member.logpdf(x)


def test_parameters_are_copied_and_cannot_change():
    alpha = np.array([1.0, 2.0])
    member = expfam.Dirichlet(alpha)
    alpha[0] = 9
    assert member.alpha.tolist() == [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        member.alpha[0] = 9
