"""All that a model consists of, and its coefficients under the formula's names."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fastglm.design.constraints import UNCONSTRAINED, Constraints
from fastglm.design.matrix import Design
from fastglm.families import Family
from fastglm.model.constraints import Held, held, on_bounds
from fastglm.passes.predictor import Predictor
from fastglm.solve.covariance import Covariance
from fastglm.solve.first_stage import FirstStage
from fastglm.solve.penalties import Penalty
from fastglm.solve.random_effects import RandomPosterior
from fastglm.sources.places import Place


@dataclass(frozen=True)
class Statistics:
    """The measures of a fit. `pearson` is Pearson's statistic over `df_resid`.

    `within_deviance` is that of the absorbed effects alone, in least squares.
    """

    nobs: float
    df_resid: float = math.nan
    parameters: float = math.nan
    deviance: float = math.nan
    null_deviance: float = math.nan
    loglik: float = math.nan
    dispersion: float = 1.0
    pearson: float = math.nan
    within_deviance: float = math.nan

    def explained(self, baseline: float) -> float:
        """The share of another model's deviance that this one explains."""
        return 1 - self.deviance / baseline if baseline > 0 else math.nan

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * self.parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return math.log(self.nobs) * self.parameters - 2 * self.loglik


@dataclass(frozen=True)
class History:
    """How a fit went. `fingerprint` is a sum of hashes that stands for its rows.

    `arguments` are those of `fit` that nothing else in a model records.
    """

    dropped: dict[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    passes: int = 0
    hessian_passes: int = 0
    reads: int = 1
    fingerprint: int = 0
    arguments: dict[str, str | int | float | None] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class FittedSmooth:
    """One curve or surface, and the places in a block of its estimated `columns`.

    With `F = (H + S)⁻¹H`, `edf` is their part of the trace of `F`, and `test_df` of
    `2F - F²`. `gram` is their part of `H`, by which the test weighs the rows. The smooth
    is made of its columns less their `means`, which are zero except in a tensor product.
    """

    name: str
    columns: np.ndarray
    edf: float
    test_df: float
    gram: np.ndarray
    means: np.ndarray


@dataclass(frozen=True, eq=False)
class State:
    """A fitted model, without its methods.

    `aliased` holds places in a block. `separated` maps places among the parameters to
    the infinity that they run to, or to NaN. `zones` has the time zone of each column
    that had one.

    Each row `v` of `null_space` is a direction, in working columns, along which the
    coefficients can move without changing any fitted value. It is scaled so that the fit
    determines the prediction of a row `x` just when `|x @ v| <= 1` for every `v`.

    `input_places` says where the fitted data lives, so that `save` does not write into
    it. It is not saved.

    `smoothing` has the parameter that REML chose for each penalty, by name.
    """

    design: Design
    predictor: Predictor
    statistics: Statistics
    history: History
    covariance: Covariance | None = None
    aliased: tuple[int, ...] = ()
    separated: dict[int, float] = field(default_factory=dict)
    penalty: Penalty | None = None
    zones: dict[str, str] = field(default_factory=dict)
    null_space: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    input_places: tuple[Place, ...] = ()
    first_stage: FirstStage | None = field(default=None, kw_only=True)
    smooths: tuple[FittedSmooth, ...] = ()
    smoothing: dict[str, float] = field(default_factory=dict)
    constraints: Constraints = UNCONSTRAINED
    random: RandomPosterior | None = None

    @property
    def family(self) -> Family:
        """The family, with its auxiliary parameters held at their estimates."""
        return self.predictor.family.fitted(self.predictor.auxiliary)

    @property
    def warnings(self) -> list[str]:
        """The warnings of the fit, and then of its covariance."""
        later = self.covariance.warnings if self.covariance else ()
        return [*self.history.warnings, *later]

    @property
    def reference_df(self) -> float:
        """The degrees of freedom of Student's t in tests; infinite for the normal."""
        return self.covariance.df if self.covariance else math.inf

    @cached_property
    def null_space_terms(self) -> tuple[str, ...]:
        """For each direction of `null_space`, the terms that it involves, as a phrase.

        A term is involved if a unit step in one of its columns crosses the bound of 1.
        That misses a column in huge units, so an aliased one that moves at all counts.
        """
        design, phrases = self.design, []
        aliased = np.isin(np.arange(design.width), self.aliased)
        for direction in self.null_space:
            size = np.abs(self.predictor.basis.to_plain(direction))
            moves = (size > 1) | (aliased & (size > 0))
            names = (
                design.name_of(product)
                for product in design.products
                if moves[product.span].any()
            )
            phrases.append(", ".join(dict.fromkeys(names)) or "the numbers")
        return tuple(phrases)

    @cached_property
    def classes(self) -> list[Any]:
        """The classes as the response spells them; none unless the response has any."""
        design, family = self.design, self.predictor.family
        response = design.formula.response
        if design.layout.labelled:
            return design.factors[-1].labels.to_pylist()
        if family.is_multiclass:
            return [variable.name for variable in response]
        if not family.counts_trials:
            return []
        boolean = len(response) == 1 and design.layout.kind(response[0]) == "boolean"
        return [False, True] if boolean else [0, 1]

    @property
    def several(self) -> bool:
        """Whether predictions have a column for each class."""
        return self.predictor.family.is_multiclass

    @property
    def predictor_names(self) -> list[Any]:
        """The class of each linear predictor, or `[None]` if there is just one in all.

        An ordinal family has several classes and one predictor, which belongs to none.
        """
        return (
            self.classes[-self.predictor.family.predictors :]
            if self.by_class
            else [None]
        )

    @property
    def by_class(self) -> bool:
        """Whether classes have linear predictors, and so coefficients, of their own."""
        family = self.predictor.family
        return family.is_multiclass and not family.is_ordinal

    @cached_property
    def shown(self) -> np.ndarray:
        """The positions of the named coefficients that tables show.

        Smooths have a table of their own, and thresholds replace an ordinal intercept.
        """
        design, family = self.design, self.predictor.family
        hidden = [at for at, term in enumerate(design.formula.terms) if term.smooth]
        if family.is_ordinal:
            hidden.append(-1)
        terms = np.tile(design.columns.terms, family.predictors)
        return np.flatnonzero(~np.isin(terms, hidden))

    def positions(self, columns: np.ndarray) -> np.ndarray:
        """Where some named columns of a block stand among the named coefficients."""
        order = np.argsort(self.design.columns.indices)
        return order[self.design.columns.indices[order].searchsorted(columns)]

    @cached_property
    def indices(self) -> np.ndarray:
        """The named coefficients' places among the parameters, by predictor."""
        starts = np.arange(self.predictor.family.predictors) * self.design.width
        return (starts[:, None] + self.design.columns.indices).ravel()

    @cached_property
    def plain(self) -> np.ndarray:
        """The coefficients of a block's columns as the formula has them, uncentred."""
        return self.predictor.basis.to_plain(self.predictor.coefficients)

    @cached_property
    def undefined(self) -> np.ndarray:
        """Which named coefficients are aliased or separated."""
        aliased = np.isin(self.indices % self.design.width, self.aliased)
        return aliased | np.isin(self.indices, list(self.separated))

    @cached_property
    def held(self) -> Held:
        """Which named coefficients the constraints hold."""
        return held(self.design, self.constraints, self.indices)

    @cached_property
    def estimates(self) -> np.ndarray:
        """The named coefficients."""
        every = self.plain.flatten()
        every[self.indices[self.undefined]] = np.nan
        every[list(self.separated)] = list(self.separated.values())
        return on_bounds(self.design, self.constraints, every[self.indices])

    @cached_property
    def variances(self) -> np.ndarray | None:
        """The covariance of the named coefficients."""
        if self.covariance is None:
            return None
        shape, basis = self.predictor.coefficients.shape, self.predictor.basis
        own = self.covariance.indices < math.prod(shape)  # not the global parameters
        indices, matrix = (
            self.covariance.indices[own],
            self.covariance.matrix[np.ix_(own, own)],
        )
        for _ in range(2):  # T V T', a side at a time, a few rows at a time
            step = max(2**22 // math.prod(shape), 1)
            out = np.empty((len(matrix), len(self.indices)))
            for at in range(0, len(matrix), step):
                rows = np.zeros((len(matrix[at : at + step]), math.prod(shape)))
                rows[:, indices] = matrix[at : at + step]
                plain = basis.to_plain(rows.reshape(-1, *shape)).reshape(rows.shape)
                out[at : at + step] = plain[:, self.indices]
            matrix = out.T
        matrix[self.held.pinned], matrix[:, self.held.pinned] = 0, 0
        matrix[self.undefined], matrix[:, self.undefined] = np.nan, np.nan
        return matrix

    @property
    def errors(self) -> np.ndarray:
        """The standard errors of the named coefficients; NaN where there is none."""
        if self.variances is None:
            return np.full(len(self.indices), np.nan)
        variances = self.variances.diagonal()
        return np.sqrt(
            np.where((variances >= 0) & ~self.held.pinned, variances, np.nan)
        )
