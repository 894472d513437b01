"""Links and likelihoods: from a row's response and predictors to its loss."""

from fastglm.families.base import Family, RowTerms
from fastglm.families.binomial import Binomial, QuasiBinomial
from fastglm.families.counts import NegativeBinomial, Poisson, QuasiPoisson
from fastglm.families.links import LINKS, Link
from fastglm.families.multinomial import Multinomial
from fastglm.families.names import FAMILIES, resolve
from fastglm.families.ordinal import Ordinal
from fastglm.families.power import (
    Exponential,
    Gamma,
    Gaussian,
    InverseGaussian,
    Tweedie,
)
from fastglm.families.shares import Beta, Dirichlet

__all__ = [
    "FAMILIES",
    "LINKS",
    "Beta",
    "Binomial",
    "Dirichlet",
    "Exponential",
    "Family",
    "Gamma",
    "Gaussian",
    "InverseGaussian",
    "Link",
    "Multinomial",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "QuasiBinomial",
    "QuasiPoisson",
    "RowTerms",
    "Tweedie",
    "resolve",
]
