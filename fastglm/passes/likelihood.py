"""Queries for the measures of a fit, beyond its loss."""

from dataclasses import dataclass

import numpy as np

from fastglm.families import Family
from fastglm.passes.derivatives import total, weighted
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View


@dataclass(frozen=True, eq=False)
class LikelihoodConstants:
    """The observations, and the constants of the family's likelihood."""

    family: Family

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        count, frequency = len(view.rows), view.weights.frequency
        sums.add("nobs", float(np.sum(frequency) if np.ndim(frequency) else count))
        sums.add("constants", self.family.constants(view.y, view.weights))


@dataclass(frozen=True, eq=False)
class RoundedLoglik:
    """The log-likelihood at rounded counts, which the deviance does not give."""

    predictor: Predictor

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        eta = self.predictor.eta(view.block(self.predictor.basis), view.offset)
        assert self.predictor.family.rounded_loglik is not None
        sums.add(
            "loglik", self.predictor.family.rounded_loglik(view.y, eta, view.weights)
        )


@dataclass(frozen=True, eq=False)
class Overdispersion:
    """At a Poisson fit, the sums that test for a finite theta.

    `excess` is twice the score for `1 / theta`, and `noise` estimates its variance.
    `excess / squares` is the moment estimate of `1 / theta`.
    """

    predictor: Predictor

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        eta = self.predictor.eta(view.block(self.predictor.basis), view.offset)
        y, mu = view.y[0], self.predictor.family.mean(eta)[0]
        excess = weighted((y - mu) ** 2 - y, view.weight)
        sums.add("excess", excess.sum())
        sums.add("squares", total(mu * mu, view.weight))
        sums.add("noise", total(excess, excess / view.weights.frequency))
