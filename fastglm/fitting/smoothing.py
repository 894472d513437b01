"""Smoothing on the driver: a problem's penalties, and what a smoothed optimum gives."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.design.smooth_penalties import Smooth, smoothing_penalties, smooths
from fastglm.fitting.model_frame import ModelFrame
from fastglm.fitting.problem import Problem
from fastglm.fitting.starting import cold_starts
from fastglm.model.state import FittedSmooth
from fastglm.passes.cross_products import CrossProducts
from fastglm.passes.objective import Objective
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, View
from fastglm.solve.cholesky import factorise
from fastglm.solve.covariance import Bread, Covariance
from fastglm.solve.newton import Solution
from fastglm.solve.penalty_function import PenaltyFunction
from fastglm.solve.random_effects import RandomPosterior
from fastglm.solve.reml import Smoothing
from fastglm.solve.smoothing_steps import with_smoothing, working_model

# A smooth that uses more than this share of its columns may be held back by its `k`.
NEARLY_ALL = 0.9


def with_penalties(problem: Problem) -> Problem:
    """The problem with its design's smoothing penalties, if there are any.

    Until a search chooses their parameters, each is 1. That marks the penalised columns.
    """
    if not (penalties := smoothing_penalties(problem.design)):
        return problem
    diagonal = np.zeros(problem.size)
    for penalty in penalties:
        diagonal[penalty.columns] += penalty.weights
    return replace(
        problem, smoothing=penalties, penalty=with_smoothing(problem.penalty, diagonal)
    )


def new_smoothing(
    problem: Problem, objective: Objective, rows_per_row: float = 1.0
) -> Smoothing:
    """Smoothing parameters for the objective's free parameters, not yet chosen.

    A sample whose rows each stand for `rows_per_row` has that many times the dispersion.
    """
    from scipy import sparse

    _, columns, weights = zip(*problem.smoothing)
    starts = np.r_[0, np.cumsum([len(own) for own in columns])]
    parts = np.concatenate(weights), np.concatenate(columns), starts
    penalties = sparse.csr_array(parts, (len(columns), problem.size))[:, objective.free]
    dispersion = None if problem.family.estimates_dispersion else rows_per_row
    return Smoothing(penalties, problem.frame.survey.nobs / rows_per_row, dispersion)


def first_penalty(problem: Problem, objective: Objective) -> PenaltyFunction:
    """The penalty that REML chooses on the sample at a cold start. It only proposes."""
    penalty, sample = problem.penalty_on(objective), problem.sample
    for start in sample.run(cold_starts(objective)):
        if (point := sample.run(objective.with_hessian(start))).valid:
            scale = problem.frame.survey.rows / problem.frame.pilot.counts().sum()
            smoothing = new_smoothing(problem, objective, scale)
            smoothing.update(working_model(objective, point))
            return with_smoothing(penalty, smoothing.diagonal)
    return penalty


class Smoothed(NamedTuple):
    """What smoothing adds to an optimum.

    `penalty` is the diagonal of `S`, at the bread's indices. `edf` is the trace of
    `(H + S)⁻¹H` over the coefficients. `parameters` has each penalty's `lambda` by name,
    which is infinite on the boundary.
    """

    predictor: Predictor
    bread: Bread
    penalty: np.ndarray
    edf: float
    smooths: tuple[FittedSmooth, ...]
    parameters: dict[str, float]
    notes: tuple[str, ...]
    random: RandomPosterior | None = None

    def with_bias(self, found: Covariance, dispersion: float) -> Covariance:
        """A sandwich plus the expected squared bias of smoothing, as in mgcv.

        The classical covariance is Bayesian, and holds that bias already.
        """
        if found.kind == "classical":
            return found
        bias = dispersion * (self.bread.inverse * self.penalty) @ self.bread.inverse
        return replace(found, matrix=found.matrix + bias)


def smoothed(
    problem: Problem,
    objective: Objective,
    solution: Solution,
    squares: np.ndarray | None = None,
) -> Job[Smoothed]:
    """The Bayesian covariance, `(H + S)⁻¹`, and the effective degrees of freedom.

    `squares` is `X'WX`, where the solution's Hessian is only its Schur complement.
    """
    design, free, smoothing = problem.design, objective.free, solution.step.smoothing
    assert smoothing is not None
    hessian = getattr(solution.point, problem.family.information)
    penalty = smoothing.diagonal
    inverse = factorise(hessian + np.diag(penalty)).inverse()
    inverse = problem.equalities.given(inverse, free)
    influence = inverse @ hessian
    edf = objective.spread(influence.diagonal())[: design.width]
    # The trace of `2F - F²`, which sets the rank of a smooth's test.
    squared = objective.spread(np.einsum("ij,ji->i", influence, influence))
    test_df = 2 * edf - squared[: design.width]
    means = yield from _tensor_means(design)
    fitted, squares = [], hessian if squares is None else squares
    for smooth in smooths(design):
        columns = smooth.columns[np.isin(smooth.columns, free)]
        totals = float(edf[columns].sum()), float(test_df[columns].sum())
        gram = _centred_gram(objective, squares, columns, means[columns])
        fitted.append(FittedSmooth(smooth.name, columns, *totals, gram, means[columns]))
    bread = Bread(free, inverse)
    predictor, bread = _centred(design, objective.predictor(solution.b), bread, means)
    parameters = np.where(smoothing.at_boundary, math.inf, smoothing.parameters)
    names = (penalty.name for penalty in problem.smoothing)
    return Smoothed(
        predictor,
        bread,
        np.pad(penalty, (0, len(bread.indices) - len(free))),
        float(edf.sum()),
        tuple(fitted),
        dict(zip(names, parameters.tolist())),
        tuple(_size_notes(problem.frame, fitted)),
    )


def _centred_gram(
    objective: Objective, hessian: np.ndarray, columns: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """`X'WX` of some plain columns less their `means`, from that of the working ones."""
    mixes = np.zeros((len(columns), len(hessian)))
    for mix, column, mean in zip(mixes, columns, means):
        plain = np.zeros(objective.width)
        plain[[0, column]] = -mean, 1
        working = objective.basis.to_working(plain)
        mix[:] = objective.parameters(working, np.zeros(objective.family.auxiliary))
    used = np.flatnonzero(mixes.any(axis=0))
    return mixes[:, used] @ hessian[np.ix_(used, used)] @ mixes[:, used].T


# A tensor product is fitted as it is, without its first column, which is the constant.
# Making it sum to zero then only moves a number between that column and the intercept.


class _Frequencies:
    """Every row counts by its frequency weight."""

    shape = 1, 0

    def of(self, view: View) -> np.ndarray:
        return np.ones((1, len(view.rows))) * view.weights.frequency


def _tensor_means(design: Design) -> Job[np.ndarray]:
    """The mean of each column of a tensor product, and zero for the other columns."""
    means = np.zeros(design.width)
    if tensors := [product for product in design.products if product.smooth == "te"]:
        plain = Basis(np.zeros(design.leading - 1))
        sums, _ = yield from CrossProducts(design, plain, _Frequencies()).moments()
        for product in tensors:
            means[product.span] = sums[product.span] / sums[0]
    return means


def _centred(
    design: Design, predictor: Predictor, bread: Bread, means: np.ndarray
) -> tuple[Predictor, Bread]:
    """The same fit and bread, with each tensor product summing to zero over the rows."""
    for product in design.products:
        if product.smooth != "te":
            continue
        indices, size = np.r_[bread.indices, product.start], len(bread.indices)
        # The product's mean, as a linear function of the working coefficients.
        basis, mean = predictor.basis, np.zeros(design.width + len(predictor.auxiliary))
        mean[product.span] = means[product.span]
        if len(basis.targets):
            mean[basis.targets] = basis.mixes @ mean[: design.width]
        change = np.vstack([np.eye(size), -mean[bread.indices]])
        change[np.flatnonzero(indices == 0)] += mean[bread.indices]
        coefficients = predictor.coefficients.copy()
        shift = mean[: design.width] @ coefficients[0]
        coefficients[0, [0, product.start]] += [shift, -shift]
        predictor = replace(predictor, coefficients=coefficients)
        bread = Bread(indices, change @ bread.inverse @ change.T)
    return predictor, bread


def _size_notes(frame: ModelFrame, fitted: list[FittedSmooth]) -> Iterator[str]:
    """One warning for the smooths that use nearly all of a `k` that could be larger."""
    cramped = [
        f"{own.name} ({own.edf:.1f} of {len(own.columns)})"
        for smooth, own in zip(smooths(frame.design), fitted)
        if own.edf > NEARLY_ALL * len(own.columns) and _can_grow(frame, smooth)
    ]
    if cramped:
        yield (
            "These smooths use nearly all the degrees of freedom that their k allows: "
            f"{', '.join(cramped)}. Double k, and see whether the curve changes."
        )


def _can_grow(frame: ModelFrame, smooth: Smooth) -> bool:
    """Whether some curve of a smooth has fewer knots than its number has values."""
    tables = frame.design.layout.tables
    return any(
        len(tables[row] if row in tables else np.unique(frame.pilot.number(row)))
        > len(np.unique(curve.starts))
        for row, curve in smooth.product.curves
    )
