"""Distributions without a formula: densities, sums, posteriors and naive Bayes."""

from fastglm.expfam.bayes import naive_bayes
from fastglm.expfam.discrete import Bernoulli, Binomial, Multinomial, Poisson
from fastglm.expfam.distribution import Distribution
from fastglm.expfam.groups import Groups
from fastglm.expfam.normal import MultivariateNormal, Normal, NormalWishart
from fastglm.expfam.positive import Exponential, Gamma, Wishart
from fastglm.expfam.shares import Beta, Dirichlet
from fastglm.expfam.summary import Summary, summarize

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "Gamma",
    "Groups",
    "Multinomial",
    "MultivariateNormal",
    "Normal",
    "NormalWishart",
    "Poisson",
    "Summary",
    "Wishart",
    "naive_bayes",
    "summarize",
]
