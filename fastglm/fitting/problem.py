"""`Problem`: what is minimised, over which columns and rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.constraints import UNCONSTRAINED, Constraints, Rows, inequalities
from fastglm.design.matrix import Design, Product
from fastglm.design.smooth_penalties import TermPenalty
from fastglm.families import Family
from fastglm.fitting.model_frame import ModelFrame
from fastglm.passes.cross_products import CrossProducts, PriorWeights
from fastglm.passes.objective import Objective, parameter_indices
from fastglm.passes.sweep import Job, RowMask, Sweeper
from fastglm.solve.centring import centres
from fastglm.solve.inequalities import NO_EQUALITIES, Equalities
from fastglm.solve.penalties import Penalty
from fastglm.solve.penalty_function import NO_PENALTY, PenaltyFunction
from fastglm.solve.steps import StoppingRule

# Up to this many coefficients, a penalised fit forms its whole Hessian.
MOST_NARROW = 1_500
# In a wider one, an unpenalised term of more columns is eliminated like an absorbed one.
MOST_EXAMINED = 1_500
# A variance below these shares of the mean square, or of the squared centre, is rounding.
_ROUNDING_SQUARES, _ROUNDING_CENTRE = 1e-14, 1e-26


@dataclass(frozen=True, eq=False)
class Problem:
    """A frame's loss under a family, plus a penalty, on the rows that a `mask` keeps.

    The penalty is a function of all the parameters, by their indices. The coefficients of
    the `excluded` columns are held at zero. Given `smoothing` penalties, REML chooses the
    quadratic part as a mix of them. The `constraints` add to the design's `monotone=`, and
    `equalities` are those of both that an optimum has ended on, in working columns.
    """

    frame: ModelFrame
    family: Family
    rule: StoppingRule
    penalty: PenaltyFunction = NO_PENALTY
    mask: RowMask | None = None
    excluded: tuple[int, ...] = ()
    smoothing: tuple[TermPenalty, ...] = ()
    constraints: Constraints = UNCONSTRAINED
    equalities: Equalities = NO_EQUALITIES

    @property
    def design(self) -> Design:
        """The frame's design."""
        return self.frame.design

    @cached_property
    def sample(self) -> Sweeper:
        """Sweeps the pilot's rows in use, which may be all the rows in use."""
        return replace(self.frame.sample, mask=self.mask)

    @property
    def pilot(self) -> Sweeper | None:
        """The `sample`, unless it is all the rows."""
        return None if self.frame.complete else self.sample

    @property
    def size(self) -> int:
        """The number of parameters, with a place for every column of a block."""
        return (
            self.frame.family.predictors * self.design.width
            + self.frame.family.auxiliary
        )

    @cached_property
    def inequalities(self) -> Rows | None:
        """The bounds and monotone terms, in plain columns."""
        return inequalities(self.design, self.constraints)

    @cached_property
    def penalised(self) -> np.ndarray:
        """The columns in use that the penalty holds back."""
        named = self._named
        return named[self.penalty.penalises(self.size)[named]]

    @cached_property
    def _named(self) -> np.ndarray:
        """The named columns in use, then those of random effects, in a block's order."""
        random = sorted(self.design.random, key=lambda effect: effect.start)
        named = np.r_[self.design.columns.indices, *(effect.span for effect in random)]
        return named[~np.isin(named, self.excluded)] if self.excluded else named

    @cached_property
    def _unpenalised(self) -> np.ndarray:
        return self._named[~self.penalty.penalises(self.size)[self._named]]

    @cached_property
    def large_terms(self) -> list[Product]:
        """The unpenalised terms of a penalised model that are too large to examine."""
        design = self.design
        return [
            product
            for product in (design.products if design.every_level else ())
            if product.size > MOST_EXAMINED
            and np.isin(np.r_[product.span], self._unpenalised).any()
        ]

    @cached_property
    def effects(self) -> np.ndarray:
        """The unpenalised columns that are eliminated by conjugate gradients."""
        spans = [np.r_[effect.span] for effect in self.design.absorbed]
        spans += [
            np.intersect1d(np.r_[p.span], self._unpenalised) for p in self.large_terms
        ]
        has_own_intercept = self.design.absorbed and 0 in self._named
        if spans and self.design.constant and not has_own_intercept:
            spans.insert(0, np.zeros(1, int))
        return np.concatenate([np.zeros(0, int), *spans])

    @cached_property
    def examined(self) -> np.ndarray:
        """The other unpenalised columns, which may be aliased, in the formula's order."""
        return self._unpenalised[~np.isin(self._unpenalised, self.effects)]

    @property
    def narrow(self) -> bool:
        """Whether the fit forms its whole Hessian."""
        if len(self.effects) or self.design.eliminated:
            return False
        if self.smoothing:
            return True
        coefficients = len(self._named) * self.family.predictors
        return coefficients <= MOST_NARROW or not (
            len(self.penalised)
            or (self.design.every_level and len(self._named) > MOST_EXAMINED)
        )

    def unpenalised_parameters(self, columns: np.ndarray) -> np.ndarray:
        """The parameters of these columns that the loss alone can determine.

        Where every class has coefficients, the first class is their reference.
        """
        indices = parameter_indices(self.design.width, self.family.predictors, columns)
        return indices[len(columns) :] if self.family.symmetric else indices

    def penalty_on(self, objective: Objective) -> PenaltyFunction:
        """The penalty as a function of an objective's free parameters."""
        if not (len(self.penalised) or self.penalty.constraints):
            return NO_PENALTY
        return self.penalty.restricted(objective.free, self.size)


@dataclass(frozen=True, eq=False)
class PenaltyScale:
    """What turns a user's penalty of any strength into a function of the parameters."""

    penalty: Penalty
    predictors: int
    multipliers: np.ndarray
    units: np.ndarray
    terms: np.ndarray

    def function(self, alpha: float, weight: float) -> PenaltyFunction:
        """The penalty at `alpha`, beside a loss summed over this total weight."""
        return replace(self.penalty, alpha=alpha).function(
            self.multipliers * weight, self.units, self.terms, self.predictors
        )


def penalty_scale(frame: ModelFrame, penalty: Penalty) -> Job[PenaltyScale]:
    """Each parameter's term, its multiplier of alpha, and the unit that it is measured in."""
    design, family = frame.design, frame.family
    terms, units = np.full(design.width, -1), np.ones(design.width)
    terms[design.columns.indices] = design.columns.terms
    if penalty.standardize:
        basis = Basis(frame.sample.run(centres(design)))
        sums, squares = yield from CrossProducts(
            design, basis, PriorWeights()
        ).moments()
        variances = squares / sums[0] - (sums / sums[0]) ** 2
        rounding = _ROUNDING_SQUARES * squares / sums[0]
        rounding[1 : design.leading] += _ROUNDING_CENTRE * basis.centre**2
        # A constant column keeps its own units, so that its coefficient is zero.
        units = np.sqrt(np.where(variances > rounding, variances, 1))
    terms = np.r_[np.tile(terms, family.predictors), np.full(family.auxiliary, -1)]
    units = np.r_[np.tile(units, family.predictors), np.ones(family.auxiliary)]
    multipliers = penalty.term_weights(design.formula)[terms]
    return PenaltyScale(penalty, family.predictors, multipliers, units, terms)
