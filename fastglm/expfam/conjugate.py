"""Conjugate updates, for all groups at once."""

from typing import Any

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.expfam import matrices
from fastglm.expfam.discrete import Bernoulli, Binomial, Multinomial, Poisson
from fastglm.expfam.distribution import Distribution
from fastglm.expfam.normal import MultivariateNormal, Normal, NormalWishart
from fastglm.expfam.parameters import Parameters, brief
from fastglm.expfam.positive import Exponential, Gamma
from fastglm.expfam.shares import Beta, Dirichlet
from fastglm.expfam.sufficient import Covariances, SampleSums

PRIORS: dict[type[Distribution], type[Parameters]] = {
    Bernoulli: Beta,
    Binomial: Beta,
    Multinomial: Dirichlet,
    Poisson: Gamma,
    Exponential: Gamma,
    Normal: NormalWishart,
    MultivariateNormal: NormalWishart,
}


def evidence(
    kind: type[Distribution], stats: SampleSums
) -> tuple[np.ndarray, np.ndarray]:
    """What each group adds to the two parameters of a beta or gamma prior."""
    total = stats.totals[:, 0]
    if kind is Bernoulli:
        return total, np.maximum(stats.weight - total, 0.0)
    if kind is Binomial:
        return total, stats.totals[:, 1]
    return (total, stats.weight) if kind is Poisson else (stats.weight, total)


def update(kind: type[Distribution], stats: Any, prior: Any) -> Parameters:
    """Each group's posterior, in one record whose parameters have an axis of groups."""
    if kind not in PRIORS:
        raise ArgumentError(
            f"fastglm has no conjugate prior for {kind.__name__}. Use mle()."
        )
    if not isinstance(prior, PRIORS[kind]):
        raise ArgumentError(
            f"The conjugate prior of {kind.__name__} is a {PRIORS[kind].__name__} with "
            f"its parameters given, and not {brief(prior)}."
        )
    if isinstance(prior, NormalWishart):
        _require_size("mean", np.size(prior.mean), stats.size)
        return _normal_wishart(stats, prior, plain=kind is Normal)
    if isinstance(prior, Dirichlet):
        _require_size("alpha", len(prior.alpha), stats.size)
        return Dirichlet._of(prior.alpha + stats.totals)
    return prior._of(*map(np.add, prior.parameters.values(), evidence(kind, stats)))


def _require_size(name: str, size: int, columns: int) -> None:
    if size != columns:
        raise ArgumentError(
            f"The prior's {name} has the length {size}, but it needs an entry for each "
            f"column that was summed: {columns}."
        )


def _normal_wishart(
    stats: Covariances, prior: NormalWishart, plain: bool
) -> NormalWishart:
    weight, count = stats.weight, prior.count + stats.weight
    shift = (stats.origin - prior.mean) + stats.offset
    prior_share = (prior.count / count)[:, None]
    spread = matrices.from_lower(stats.spread) + matrices.outer(
        shift, prior_share * shift
    )
    before = matrices.inverse(np.atleast_2d(prior.scale))
    scale = matrices.inverse(before + weight[:, None, None] * spread)
    mean = stats.origin + (stats.offset - prior_share * shift)
    if plain:
        mean, scale = mean[:, 0], scale[:, 0, 0]
    return NormalWishart._of(mean, count, prior.df + weight, scale)
