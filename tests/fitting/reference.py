"""Small data sets, and fits of dense matrices that share no code with fastglm."""

import warnings
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special, stats

import fastglm
from fastglm.passes import sampling

_L = sm.families.links
LINKS = {
    "identity": _L.Identity,
    "log": _L.Log,
    "logit": _L.Logit,
    "probit": _L.Probit,
    "cloglog": _L.CLogLog,
    "cauchit": _L.Cauchy,
    "sqrt": _L.Sqrt,
    "inverse": _L.InversePower,
    "inverse_squared": _L.InverseSquared,
}
_F = sm.families
FAMILIES = {
    "gaussian": _F.Gaussian,
    "binomial": _F.Binomial,
    "quasibinomial": _F.Binomial,
    "poisson": _F.Poisson,
    "quasipoisson": _F.Poisson,
    "gamma": _F.Gamma,
    "exponential": _F.Gamma,
    "inverse_gaussian": _F.InverseGaussian,
    "tweedie(1.5)": partial(_F.Tweedie, var_power=1.5),
    "negative_binomial(2.0)": partial(_F.NegativeBinomial, alpha=0.5),
}
FIXED = ("binomial", "poisson", "exponential", "negative_binomial(2.0)")


def fit(*args, call=None, **options):
    """`fastglm.fit`, or another `call`, whose warnings the tests read from the model."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", fastglm.FitWarning)
        return (call or fastglm.fit)(*args, **options)


@contextmanager
def pilot_of(rows):
    """Draw a pilot of about this many rows, so that small data act as large data do."""
    with mock.patch.object(sampling, "LEAST_ROWS", rows):
        yield


def draw(family, mu, rng):
    """A response with these means."""
    name = family.removeprefix("quasi").partition("(")[0]
    return {
        "gaussian": lambda: rng.normal(mu, 0.1),
        "binomial": lambda: rng.binomial(1, mu),
        "poisson": lambda: rng.poisson(mu),
        "gamma": lambda: rng.gamma(4, mu / 4),
        "exponential": lambda: rng.exponential(mu),
        "inverse_gaussian": lambda: rng.wald(mu, 20),
        "tweedie": lambda: rng.gamma(rng.poisson(np.sqrt(mu)), np.sqrt(mu)),
        "negative_binomial": lambda: rng.negative_binomial(2, 2 / (2 + mu)),
        "beta": lambda: rng.beta(12 * mu, 12 * (1 - mu)),
    }[name]().astype(float)


def frame(rows, family="poisson", link=None, seed=0):
    """Columns `x`, `z`, `g`, a weight `w`, count `f`, offset `o` and response `y`."""
    rng = np.random.default_rng(seed)
    share = "binomial" in family.replace("negative_binomial", "") or family == "beta"
    link = link or ("logit" if share else "identity" if family == "gaussian" else "log")
    level = rng.integers(0, 3, rows)
    data = pd.DataFrame(
        {
            "x": rng.uniform(-1, 1, rows),
            "z": rng.uniform(4, 6, rows),
            "g": np.array(["a", "b", "c"])[level],
            "w": rng.uniform(0.5, 2, rows),
            "f": rng.integers(1, 4, rows),
        }
    )
    low, high = LINKS[link]()(np.array([0.2, 0.7] if share else [1.0, 3.0]))
    data["o"] = rng.uniform(-0.05, 0.05, rows) * (high - low)
    place = 0.4 + 0.3 * data.x + 0.1 * (data.z - 5) + 0.1 * level
    mu = LINKS[link]().inverse((low + (high - low) * place + data.o).to_numpy())
    return data.assign(y=draw(family, mu, rng))


def matrix(data, *columns):
    """The intercept and these columns, with a dummy for each later level of a text."""
    out = {"Intercept": np.ones(len(data))}
    for name in columns:
        if pd.api.types.is_string_dtype(data[name]):
            for level in sorted(set(data[name]))[1:]:
                out[f"{name}[T.{level}]"] = data[name] == level
        else:
            out[name] = data[name]
    return pd.DataFrame(out, data.index).astype(float)


def glm(y, x, family="gaussian", link=None, **options):
    """statsmodels' fit by Fisher scoring, until the coefficients stand still."""
    link = link or {"gaussian": "identity", "binomial": "logit"}.get(family, "log")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = sm.GLM(
            y, x, FAMILIES[family](LINKS[link](), check_link=False), **options
        )
        scale = 1.0 if family in FIXED else "X2"
        start = None
        if link == "inverse_squared":  # its own start leaves the link's range
            start = 0.2 * np.eye(x.shape[1])[0]
        return model.fit(start, 60, scale=scale, tol=1e-11, tol_criterion="params")


def assert_exact(model, coef, errors, names=None):
    """Estimates within 0.0001 standard errors, and those within a relative 0.0001."""
    ours, own = model.coef, model.std_errors
    if isinstance(coef, pd.Series):
        names = list(coef.index) if names is None else names
        coef, errors = coef[names], errors[names]
    if names is not None:
        ours, own = ours[names], own[names]
    ours, own, coef, errors = (np.asarray(v, float) for v in (ours, own, coef, errors))
    assert np.abs((ours - coef) / errors).max() < 1e-4
    assert np.abs(own / errors - 1).max() < 1e-4


def assert_same(model, other):
    """The same fit, within the bounds of exactness."""
    assert list(model.coef.index) == list(other.coef.index)
    assert_exact(model, other.coef, other.std_errors)
    assert np.isclose(model.deviance, other.deviance, rtol=1e-7)
    assert np.isclose(model.null_deviance, other.null_deviance, rtol=1e-7)


def write_lake(data, folder, files=3, row_group=1000):
    """The rows, in order, as Parquet files."""
    folder.mkdir(parents=True, exist_ok=True)
    for at, rows in enumerate(np.array_split(np.arange(len(data)), files)):
        path = folder / f"{at:03}.parquet"
        data.iloc[rows].to_parquet(path, index=False, row_group_size=row_group)
    return str(folder)


class Dense(NamedTuple):
    """Estimates, predictor by predictor, with each row's score and the information."""

    b: np.ndarray
    scores: np.ndarray
    information: np.ndarray
    loglik: float

    @property
    def errors(self):
        return np.sqrt(np.linalg.inv(self.information).diagonal())


def _scoring(designs, terms, b):
    """Fisher scoring; `terms` gives the rows' log densities, slopes and information."""
    ends = np.cumsum([x.shape[1] for x in designs])[:-1]
    for _ in range(200):
        eta = np.array([x @ part for x, part in zip(designs, np.split(b, ends))])
        logs, slopes, weights = terms(eta)
        scores = np.hstack([x * s[:, None] for x, s in zip(designs, slopes)])
        information = np.block(
            [
                [x.T * weights[i][j] @ z for j, z in enumerate(designs)]
                for i, x in enumerate(designs)
            ]
        )
        step = np.linalg.solve(information, scores.sum(axis=0))
        if step @ information @ step < 1e-16:
            return Dense(b, scores, information, logs.sum())
        b = b + step / max(1, np.abs(step).max())
    raise AssertionError("The reference fit did not converge.")


def softmax_fit(counts, x, allowed=True):
    """Multinomial regression, in which a row can have only its `allowed` classes."""
    y, x = np.asarray(counts, float).T, np.asarray(x, float)
    trials, k = y.sum(axis=0), len(y) - 1

    def terms(eta):
        every = np.where(allowed, np.vstack([0 * eta[0], eta]), -np.inf)
        p = special.softmax(every, axis=0)
        logs = special.xlogy(y, p).sum(axis=0) + special.gammaln(trials + 1)
        logs -= special.gammaln(y + 1).sum(axis=0)
        weights = trials * p[1:, None] * (np.eye(k)[:, :, None] - p[None, 1:])
        return logs, (y - trials * p)[1:], weights

    return _scoring([x] * k, terms, np.zeros(k * x.shape[1]))


def _shares(y, alpha):
    total = alpha.sum(axis=0)
    logs = special.gammaln(total) - special.gammaln(alpha).sum(axis=0)
    logs += ((alpha - 1) * np.log(y)).sum(axis=0)
    slopes = special.digamma(total) - special.digamma(alpha) + np.log(y)
    own = np.eye(len(y))[:, :, None] * special.zeta(2, alpha)
    return logs, slopes, own - special.zeta(2, total)


def dirichlet_fit(shares, x):
    """Dirichlet regression."""
    y, x = np.asarray(shares, float).T, np.asarray(x, float)

    def terms(eta):
        alpha = np.exp(eta)
        logs, slopes, weights = _shares(y, alpha)
        return logs, slopes * alpha, weights * alpha[:, None] * alpha[None]

    return _scoring([x] * len(y), terms, np.zeros(len(y) * x.shape[1]))


def beta_fit(y, x, link="logit"):
    """Beta regression; the last parameter is the precision's logarithm."""
    y, x, link = np.asarray(y, float), np.asarray(x, float), LINKS[link]()

    def terms(eta):
        mu, phi = link.inverse(eta[0]), np.exp(eta[1])
        alpha, rise = phi * np.array([mu, 1 - mu]), phi * link.inverse_deriv(eta[0])
        logs, slopes, weights = _shares(np.array([y, 1 - y]), alpha)
        chain = np.array([[rise, -rise], alpha])
        weights = np.einsum("ain,ijn,bjn->abn", chain, weights, chain)
        return logs, np.einsum("ain,in->an", chain, slopes), weights

    return _scoring([x, x[:, :1] ** 0], terms, np.zeros(x.shape[1] + 1))


def theta_fit(y, x):
    """Negative binomial regression; the last parameter is theta's logarithm."""
    y, x = np.asarray(y, float), np.asarray(x, float)

    def terms(eta):
        mu, theta = np.exp(eta)
        p = theta / (theta + mu)
        own = special.digamma(y + theta) - special.digamma(theta) + np.log(p)
        own = theta * (own + (mu - y) / (theta + mu))
        weights = [[mu * p, 0 * mu], [0 * mu, own**2]]
        return stats.nbinom.logpmf(y, theta, p), [(y - mu) * p, own], weights

    return _scoring([x, x[:, :1] ** 0], terms, np.zeros(x.shape[1] + 1))


def with_classes(data, seed=0):
    """Adds a label `k`, counts `n0` to `n2` and shares `s0` to `s2`."""
    rng, x = np.random.default_rng(seed), data.x.to_numpy()
    eta = np.c_[0 * x, 0.8 * x, 0.4 * (data.g == "b") - 0.5 * x]
    p = special.softmax(eta, axis=1)
    shares = rng.gamma(3 * np.exp(eta))
    out = data.assign(k=np.array(list("pqr"))[rng.multinomial(1, p).argmax(axis=1)])
    out[["n0", "n1", "n2"]] = rng.multinomial(rng.integers(1, 6, len(x)), p)
    out[["s0", "s1", "s2"]] = shares / shares.sum(axis=1, keepdims=True)
    return out


def least_squares(y, x):
    """Estimates and errors by Gram-Schmidt, twice over, in extended precision."""
    q, y = np.array(x, np.longdouble), np.asarray(y, np.longdouble)
    inverse = np.eye(q.shape[1], dtype=np.longdouble)  # q = x @ inverse
    for j in range(q.shape[1]):
        for _ in range(2):
            parts = q[:, j] @ q[:, :j]
            q[:, j] -= q[:, :j] @ parts
            inverse[:, j] -= inverse[:, :j] @ parts
        norm = np.sqrt(q[:, j] @ q[:, j])
        q[:, j], inverse[:, j] = q[:, j] / norm, inverse[:, j] / norm
    left = y - q @ (y @ q)
    variance = left @ left / (len(y) - q.shape[1])
    errors = np.sqrt(variance * (inverse**2).sum(axis=1))
    return (inverse @ (y @ q)).astype(float), errors.astype(float)
