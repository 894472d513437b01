"""Smoothing parameters that maximise the REML criterion of a working linear model.

The penalty is `S = sum(lambda_j S_j)`, and every `S_j` is diagonal. With `b` the penalised
least-squares fit, `D` its penalised residual sum of squares and `H = X'WX`, the criterion
to minimise is minus twice the restricted log-likelihood,

    D / dispersion + (rows - unpenalised) log(dispersion) + log|H + S| - log|S|+,

and an unknown dispersion is profiled out. It needs no rows. The method is Newton's, on
`log(lambda)`, as in Wood, Goude and Shaw (2015), "Generalized additive models for large
data sets".
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from fastglm.solve.cholesky import Cholesky, factorise
from fastglm.solve.penalty_function import SparseMatrix, diagonal_matrix

# A parameter stands for infinity once its coefficients keep at most this many degrees of
# freedom. Predictions are then those of the limit, to 1e-4 standard errors.
_EDF_AT_BOUNDARY = 1e-8
# Below this many, a parameter that is still rising is tried at the boundary, which
# Newton's method would approach by one unit of its logarithm in each step.
_EDF_NEAR_BOUNDARY = 0.02
# A parameter may fall this far, on the log scale, below where it rivals the data. Only a
# perfect fit gets there.
_DEEPEST = 30.0
# The longest step in a logarithm, over which the criterion is still roughly quadratic.
_LONGEST_STEP = 4.0
# The search ends when a step would gain less than this. The logarithms are then within
# 1e-5 of their own standard errors of the optimum.
_LEAST_GAIN = 1e-10
# The rounding in the criterion, as a share of the terms that it adds up.
_ROUNDING = 1e-14
# Residuals below this share of the fitted terms are rounding, which no curve should follow.
_RESIDUAL_ROUNDING = 1e-14
# The least curvature of the criterion in any direction, once each logarithm's own is 1.
_LEAST_CURVATURE = 1e-7
# A floor for sums of squares, which leaves room below it for any parameter.
_ALMOST_ZERO = 1e-250
_MOST_STEPS, _MOST_HALVINGS = 100, 12
# The criterion may have several optima. So that the one found does not depend on the path
# to the final weights, a search starts afresh if the diagonal of `H` has changed by more
# than this share since the last that did. Otherwise it goes on from the last parameters.
_SAME_WEIGHTS = 0.05
# The working weights depend on the parameters in turn, so the two can chase each other in
# a cycle. After this many updates, no search starts afresh, and each swing back halves
# the moves that follow.
_UNDAMPED_UPDATES = 8


class WorkingFit(Protocol):
    """The penalised least-squares fit of a working model, with `A = H + S` factorised."""

    @property
    def b(self) -> np.ndarray:
        """The coefficients."""

    @property
    def penalised_rss(self) -> float:
        """The weighted residual sum of squares, plus `b'Sb`."""

    @property
    def log_determinant(self) -> float:
        """`log|A|`; infinite if `S` is too small to make up for a singular `H`."""

    def inverse_products(self, vectors: SparseMatrix) -> np.ndarray:
        """`u' A⁻¹ v` for each pair of rows."""

    def traces(self, penalties: SparseMatrix) -> tuple[np.ndarray, np.ndarray]:
        """`tr(A⁻¹ S_j)` and `tr(A⁻¹ S_j A⁻¹ S_k)`, given the diagonals as rows.

        The second only shapes Newton's steps, so it may be approximate.
        """


class WorkingModel(Protocol):
    """The weighted linear model that approximates a loss at some point."""

    @property
    def diagonal(self) -> np.ndarray:
        """The diagonal of `H`."""

    def fit(self, penalty: np.ndarray) -> WorkingFit:
        """The fit under the penalty with this diagonal."""


@dataclass(frozen=True, eq=False)
class DenseFit:
    """A `WorkingFit` from the Cholesky `factor` of the whole of `H + S`."""

    b: np.ndarray
    penalised_rss: float
    log_determinant: float
    factor: Cholesky

    @cached_property
    def inverse(self) -> np.ndarray:
        """`(H + S)⁻¹`."""
        return self.factor.inverse()

    def inverse_products(self, vectors: SparseMatrix) -> np.ndarray:
        """See `WorkingFit`."""
        return vectors @ (vectors @ self.inverse).T

    def traces(self, penalties: SparseMatrix) -> tuple[np.ndarray, np.ndarray]:
        """See `WorkingFit`."""
        inverse = self.inverse
        return penalties @ inverse.diagonal(), penalties @ (penalties @ inverse**2).T


class DenseWorkingModel(NamedTuple):
    """The working model at `b`, from the loss's gradient and expected Hessian there.

    `pearson` is Pearson's statistic, which is the residual sum of squares at `b`.
    """

    b: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    pearson: float

    @property
    def diagonal(self) -> np.ndarray:
        """See `WorkingModel`."""
        return self.hessian.diagonal()

    def fit(self, penalty: np.ndarray) -> DenseFit:
        """See `WorkingModel`."""
        factor = factorise(self.hessian + np.diag(penalty))
        step = -factor.solve(self.gradient + penalty * self.b)
        b = self.b + step
        change = (2 * self.gradient + self.hessian @ step) @ step + (penalty * b) @ b
        log_determinant = math.inf
        if factor.kept[penalty > 0].all():
            log_determinant = float(np.log(factor.pivots[factor.kept]).sum())
        return DenseFit(b, self.pearson + float(change), log_determinant, factor)


class Trial(NamedTuple):
    """The fit at some log parameters, with the criterion and the rounding in it."""

    logs: np.ndarray
    fit: WorkingFit
    value: float
    rounding: float


class CriterionDerivatives(NamedTuple):
    """The criterion's derivatives by the log parameters.

    `edf` has the degrees of freedom that each penalty could still take away.
    """

    gradient: np.ndarray
    hessian: np.ndarray
    edf: np.ndarray


@dataclass(frozen=True, eq=False)
class Criterion:
    """The REML criterion of one working model. Each row of `penalties` is a diagonal.

    The `dispersion` is None where it is unknown.
    """

    model: WorkingModel
    penalties: SparseMatrix
    rows: float
    dispersion: float | None

    @cached_property
    def _penalised(self) -> np.ndarray:
        return self.penalties.sum(axis=0) > 0

    @property
    def _residual_df(self) -> float:
        return max(self.rows - int(np.count_nonzero(~self._penalised)), 1)

    def _rss(self, fit: WorkingFit, diagonal: np.ndarray) -> float:
        """The penalised sum of squares, or what rounding leaves of it in a perfect fit."""
        squares = fit.b**2
        rounding = _RESIDUAL_ROUNDING**2 * float(self.model.diagonal @ squares)
        return max(fit.penalised_rss, float(diagonal @ squares), rounding, _ALMOST_ZERO)

    def at(self, logs: np.ndarray) -> Trial:
        """The criterion at these log parameters, less a constant."""
        diagonal = np.exp(logs) @ self.penalties
        fit = self.model.fit(diagonal)
        if self.dispersion is None:
            misfit = self._residual_df * math.log(self._rss(fit, diagonal))
            size = abs(misfit) + self._residual_df
        else:
            misfit = fit.penalised_rss / self.dispersion
            size = abs(misfit)
        prior = np.log(diagonal[self._penalised])
        value = misfit + fit.log_determinant - float(prior.sum())
        rounding = _ROUNDING * (size + float(np.abs(prior).sum())) + _LEAST_GAIN
        return Trial(logs, fit, value, rounding)

    def derivatives(self, trial: Trial) -> CriterionDerivatives:
        """The exact gradient and Hessian."""
        fit, scaled = trial.fit, diagonal_matrix(np.exp(trial.logs)) @ self.penalties
        diagonal = scaled.sum(axis=0)
        # The penalised sum of squares.
        gradients = scaled @ diagonal_matrix(fit.b)
        dispersion = self.dispersion or self._rss(fit, diagonal) / self._residual_df
        first = gradients @ fit.b / dispersion
        second = np.diag(first) - 2 * fit.inverse_products(gradients) / dispersion
        if self.dispersion is None:
            second -= np.outer(first, first) / self._residual_df
        # The two determinants.
        total = np.where(self._penalised, diagonal, 1)
        shares = scaled @ diagonal_matrix(1 / total)
        traces, cross_traces = fit.traces(scaled)
        edf = shares.sum(axis=1) - traces
        second += (shares @ shares.T).toarray() - cross_traces - np.diag(edf)
        return CriterionDerivatives(first - edf, second, edf)

    def landmarks(self) -> tuple[np.ndarray, np.ndarray]:
        """The log parameters at which each penalty rivals the data, and is as if infinite."""
        penalties, diagonal = self.penalties, self.model.diagonal
        middle, highest = np.zeros((2, penalties.shape[0]))
        for at, (start, stop) in enumerate(zip(penalties.indptr, penalties.indptr[1:])):
            ratios = (
                diagonal[penalties.indices[start:stop]] / penalties.data[start:stop]
            )
            ratios = np.maximum(ratios[ratios > 0], _ALMOST_ZERO)
            if len(ratios):
                middle[at] = np.log(ratios).mean()
                highest[at] = math.log(ratios.sum() / _EDF_AT_BOUNDARY)
        return middle, highest


def minimise(
    criterion: Criterion, start: np.ndarray, lowest: np.ndarray, highest: np.ndarray
) -> Trial:
    """The local minimum that Newton's method reaches from `start`, within the bounds."""
    trial, untried = criterion.at(start), np.ones(len(start), bool)
    for _ in range(_MOST_STEPS):
        logs, (gradient, hessian, edf) = trial.logs, criterion.derivatives(trial)
        rising = gradient < _LEAST_GAIN
        held = ((logs >= highest) & rising) | ((logs <= lowest) & ~rising)
        if (leaving := untried & rising & ~held & (edf < _EDF_NEAR_BOUNDARY)).any():
            untried &= ~leaving
            limit = criterion.at(np.where(leaving, highest, logs))
            if limit.value <= trial.value + trial.rounding:
                trial = limit
                continue
        step = np.zeros(len(logs))
        step[~held] = _descent(gradient[~held], hessian[np.ix_(~held, ~held)])
        if not -gradient @ step > _LEAST_GAIN:
            break
        for share in 0.5 ** np.arange(_MOST_HALVINGS):
            moved = criterion.at(np.clip(logs + share * step, lowest, highest))
            if moved.value <= trial.value + trial.rounding:
                trial = moved
                break
        else:
            break
    return trial


def _descent(gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Newton's step, with every curvature made positive, and not too long."""
    scale = np.sqrt(
        np.maximum(np.abs(hessian.diagonal()), np.abs(gradient) / _LONGEST_STEP)
    )
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
    values = np.maximum(np.abs(values), _LEAST_CURVATURE)
    step = -vectors @ (vectors.T @ (gradient / scale) / values) / scale
    clipped = np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
    if gradient @ clipped < 0:
        return clipped
    return step * _LONGEST_STEP / np.abs(step).max(initial=_LONGEST_STEP)


@dataclass
class Smoothing:
    """The smoothing parameters of one search, which each new working model updates.

    Each row of `penalties` is the diagonal of one `S_j`, and the `dispersion` is None
    where it is unknown. After an update, `parameters` has each `lambda`, and
    `at_boundary` marks those that stand for infinity.
    """

    penalties: SparseMatrix
    rows: float
    dispersion: float | None
    parameters: np.ndarray = field(init=False)
    at_boundary: np.ndarray = field(init=False)
    _updates: int = field(default=0, init=False)
    _fresh_diagonal: np.ndarray | None = field(default=None, init=False)
    _last_move: np.ndarray = field(init=False)
    _share: float = field(default=1.0, init=False)

    def __post_init__(self) -> None:
        count = self.penalties.shape[0]
        self.parameters, self.at_boundary = np.ones(count), np.zeros(count, bool)
        self._last_move = np.zeros(count)

    @property
    def diagonal(self) -> np.ndarray:
        """The diagonal of `S`."""
        return self.parameters @ self.penalties

    def update(self, model: WorkingModel) -> WorkingFit:
        """Move the parameters to this model's optimum, and return its fit there."""
        criterion = Criterion(model, self.penalties, self.rows, self.dispersion)
        start, highest = criterion.landmarks()
        lowest = start - _DEEPEST
        if self._starts_afresh(model.diagonal):
            self._fresh_diagonal = model.diagonal
        else:
            start = np.clip(np.log(self.parameters), lowest, highest)
            start[self.at_boundary] = highest[self.at_boundary]
        best = minimise(criterion, start, lowest, highest)
        move, last = best.logs - start, self._last_move
        if self._updates >= _UNDAMPED_UPDATES and move @ last < -(last @ last) / 2:
            self._share /= 2
        if self._share < 1:
            best = criterion.at(start + self._share * move)
        self._updates, self._last_move = self._updates + 1, move
        self.parameters, self.at_boundary = np.exp(best.logs), best.logs >= highest
        return best.fit

    def _starts_afresh(self, diagonal: np.ndarray) -> bool:
        if (before := self._fresh_diagonal) is None:
            return True
        changed = (np.abs(diagonal - before) > _SAME_WEIGHTS * before).any()
        return bool(changed) and self._updates < _UNDAMPED_UPDATES
