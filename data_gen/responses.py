"""From a linear predictor to a random response.

Nothing here comes from fastglm, so that a fault there cannot hide in its own data.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

SHAPE = 2.0  # of the gamma and the inverse Gaussian
THETA = 2.0  # of the negative binomial
PRECISION = 10.0  # of the beta

MEANS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "cauchit": lambda eta: 0.5 + np.arctan(eta) / np.pi,
    "sqrt": np.square,
    "inverse": np.reciprocal,
    "inverse_squared": lambda eta: eta**-0.5,
}

LINKS: dict[str, Callable[[float], float]] = {
    "identity": lambda mu: mu,
    "log": np.log,
    "logit": special.logit,
    "probit": special.ndtri,
    "cloglog": lambda mu: np.log(-np.log1p(-mu)),
    "cauchit": lambda mu: np.tan(np.pi * (mu - 0.5)),
    "sqrt": np.sqrt,
    "inverse": lambda mu: 1 / mu,
    "inverse_squared": lambda mu: mu**-2,
}


def _tweedie(rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
    # With power 1.5 and dispersion 2: Poisson(sqrt mu) exponential claims of sqrt mu.
    return rng.gamma(rng.poisson(np.sqrt(mu)), np.sqrt(mu))


def _overdispersed(rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
    return rng.negative_binomial(THETA, THETA / (THETA + mu))


def _event(rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
    return (rng.random(len(mu)) < mu).astype(np.int8)


DRAWS: dict[str, Callable[[np.random.Generator, np.ndarray], np.ndarray]] = {
    "gaussian": lambda rng, mu: rng.normal(mu),
    "binomial": _event,
    "quasibinomial": _event,
    "poisson": lambda rng, mu: rng.poisson(mu),
    "quasipoisson": _overdispersed,
    "negative_binomial": _overdispersed,
    "gamma": lambda rng, mu: rng.gamma(SHAPE, mu / SHAPE),
    "exponential": lambda rng, mu: rng.exponential(mu),
    "inverse_gaussian": lambda rng, mu: rng.wald(mu, SHAPE),
    "tweedie(1.5)": _tweedie,
    "beta": lambda rng, mu: rng.beta(mu * PRECISION, (1 - mu) * PRECISION),
}


def draw_class(rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
    """Draw each row's class from the softmax of its predictors: Gumbel's maximum."""
    return np.argmax(eta + rng.gumbel(size=eta.shape), axis=1)


def draw_shares(rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
    """Draw Dirichlet shares, where `eta` is the log of alpha."""
    parts = rng.gamma(np.exp(eta))
    return parts / parts.sum(axis=1, keepdims=True)
