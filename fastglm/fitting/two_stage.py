"""Two-stage least squares, from one least-squares fit on all the columns.

The driver regresses the response on `W`: the exogenous columns, the instruments and the
endogenous columns, in that order, after any absorbed effects. With `W'W = R'R`, the columns
of `Q = W R⁻¹` are orthonormal, and the leading ones span the exogenous columns and the
instruments. So the first stage only drops the later coordinates of a column in `Q`, the
second is a small regression, and the estimates need no pass of their own.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fastglm.design.instruments import (
    converted,
    instrument_terms,
    restricted,
    without_instruments,
)
from fastglm.errors import DataError, FormulaError
from fastglm.fitting.model_frame import ModelFrame
from fastglm.fitting.problem import Problem
from fastglm.fitting.result import FitResult, aliased_directions
from fastglm.fitting.structure import Structure, examine_fully, first_structure
from fastglm.model.state import State, Statistics
from fastglm.passes.cross_products import CrossProducts, PriorWeights
from fastglm.passes.stage_scores import StageScores
from fastglm.passes.sweep import Job
from fastglm.solve.cholesky import factorise
from fastglm.solve.covariance import (
    Covariance,
    absorbed_parameters,
    cluster_warnings,
    hc1_factor,
    robust_meat,
)
from fastglm.solve.effects import with_first_levels_at_zero
from fastglm.solve.first_stage import FirstStage, first_stage
from fastglm.solve.information import Information, information
from fastglm.solve.steps import StoppingRule

# The instruments do not move a column if they explain less than this share of the length
# that earlier columns leave of it. It is the bound at which a column is aliased.
_UNMOVED = 1e-7
# A robust covariance of the first stage has a row for each of this many coefficients.
MOST_FIRST_STAGE = 5_000
# The second stage's columns are examined for aliasing, and never searched.
_NO_RULE = StoppingRule(math.inf, math.inf)


class TwoStageFit(NamedTuple):
    """The second stage, in a design whose instruments have coefficients of zero."""

    result: FitResult
    statistics: Statistics
    covariance: Covariance
    first_stage: FirstStage


class _Roles(NamedTuple):
    """The places of a design's instruments and of its endogenous columns."""

    instruments: np.ndarray
    endogenous: np.ndarray


def _roles(frame: ModelFrame) -> _Roles:
    own, columns = instrument_terms(frame.design.formula), frame.design.columns
    return _Roles(
        columns.indices[np.isin(columns.terms, own)],
        columns.indices[columns.terms >= own.stop],
    )


@dataclass(frozen=True, eq=False)
class _Coordinates:
    """Working columns of the fit on all columns, in terms of the orthonormal `Q`.

    The first `rank` columns of `information` are those of `W`. Any others are regressors
    that `W` reproduces, as when schooling and experience add up to an instrument, age.
    """

    information: Information
    rank: int
    width: int

    @cached_property
    def _triangle(self) -> np.ndarray:
        factor = factorise(self.information.matrix[: self.rank, : self.rank])
        return factor.lower.T * factor.scale

    @cached_property
    def _of_columns(self) -> np.ndarray:
        others = self.information.matrix[: self.rank, self.rank :]
        return np.c_[self._triangle, solve_triangular(self._triangle, others, "T")]

    def of(self, directions: np.ndarray) -> np.ndarray:
        """The coordinates of each mix of working columns, once the effects are taken out."""
        return directions[..., self.information.indices] @ self._of_columns.T

    def directions(self, coordinates: np.ndarray) -> np.ndarray:
        """For each row of coordinates, the mix of working columns that has them."""
        mixes = np.zeros((len(coordinates), len(self.information.indices)))
        mixes[:, : self.rank] = solve_triangular(self._triangle, coordinates.T).T
        return self.information.spread(mixes, self.width)


def _regressors(problem: Problem, fitted: FitResult) -> Job[Structure]:
    """The basis and the aliasing of the second stage's own columns."""
    structure = yield from first_structure(problem)
    unexplained = set(fitted.structure.aliased).difference(
        problem.excluded, structure.aliased
    )
    if unexplained and len(problem.effects):
        structure = yield from examine_fully(problem, structure)
    return structure


def _coordinates(
    problem: Problem, fitted: FitResult, regressors: np.ndarray
) -> Job[_Coordinates]:
    """They take passes only if a regressor was aliased with the instruments."""
    bread, design = fitted.bread, problem.design
    assert bread is not None
    reproduced = regressors[~np.isin(regressors, bread.indices)]
    if len(reproduced):
        products = CrossProducts(design, fitted.predictor.basis, PriorWeights())
        indices = np.r_[bread.indices, reproduced]
        effects = fitted.structure.estimable(problem, problem.effects)
        found = yield from information(products, indices, effects)
    else:
        matrix = factorise(bread.inverse).inverse()
        found = Information.of(bread.indices, matrix, math.nan)
        found = found._replace(projection=bread.projection)
    return _Coordinates(found, len(bread.indices), design.width)


def _check_order(
    frame: ModelFrame, fitted: FitResult, endogenous: np.ndarray, instruments: int
) -> None:
    """Refuse a model with nothing to instrument, or with too few instruments."""
    design, roles = frame.design, _roles(frame)
    earlier = (
        "the absorbed effects or other terms" if design.absorbed else "other terms"
    )
    if not len(endogenous):
        names = design.names_at(roles.endogenous.tolist())
        raise DataError(
            f"Nothing is left to instrument: {_listed(names) or 'the endogenous term'} "
            f"is constant, or aliased with {earlier}."
        )
    if instruments >= len(endogenous):
        return
    counts = (
        f"Too few instruments: {instruments} for {len(endogenous)} endogenous "
        f"column{'s' if len(endogenous) > 1 else ''} "
        f"({_listed(design.names_at(endogenous.tolist()))})."
    )
    lost = np.intersect1d(roles.instruments, fitted.structure.aliased).tolist()
    if not lost:
        raise FormulaError(f"{counts} Each column needs one of its own.")
    raise DataError(
        f"{counts} These do not count, being constant or aliased with {earlier}: "
        f"{_listed(design.names_at(lost))}."
    )


def _listed(names: list[str], most: int = 10) -> str:
    return ", ".join(names if len(names) <= most else [*names[:most], "..."])


def _second_stage(
    frame: ModelFrame, regressors: np.ndarray, columns: np.ndarray, span: int
) -> np.ndarray:
    """`(X̂'X̂)⁻¹ X̂'` in coordinates, where `X̂` is the first `span` of each of the `columns`."""
    orthonormal, triangle = np.linalg.qr(columns[:, :span].T)
    whole = np.linalg.qr(columns.T).R.diagonal()
    unmoved = np.abs(triangle.diagonal()) <= _UNMOVED * np.abs(whole)
    if unmoved.any():
        (name,) = frame.design.names_at([regressors[np.argmax(unmoved)]])
        raise DataError(
            f"The model is not identified: the instruments do not move {name} apart from "
            "the other columns. Add an instrument that does."
        )
    influence = np.zeros(columns.shape)
    influence[:, :span] = solve_triangular(triangle, orthonormal.T)
    return influence


def two_stage_least_squares(
    frame: ModelFrame, fitted: FitResult, measures: Statistics, kind: str
) -> TwoStageFit:
    """Both stages, given least squares on all the columns and the `measures` of that fit."""
    design, roles, wide = frame.design, _roles(frame), fitted.predictor
    problem = Problem(
        frame, frame.family, _NO_RULE, excluded=tuple(roles.instruments.tolist())
    )
    structure = frame.rows.run(_regressors(problem, fitted))
    regressors = structure.estimable(problem, problem.examined)
    endogenous = regressors[np.isin(regressors, roles.endogenous)]
    assert fitted.bread is not None
    instruments = np.flatnonzero(np.isin(fitted.bread.indices, roles.instruments))
    _check_order(frame, fitted, endogenous, len(instruments))
    span = int(instruments[-1]) + 1  # the first stage's coordinates come before this
    space = frame.rows.run(_coordinates(problem, fitted, regressors))

    directions = converted(
        _units(regressors, design.width), structure.basis, wide.basis
    )
    columns, response = space.of(directions), space.of(wide.coefficients[0])
    influence = _second_stage(frame, regressors, columns, span)
    b = influence @ response
    # The effects make up for the change from least squares' slopes to these.
    change = (b @ directions - wide.coefficients)[:, space.information.indices]
    second = replace(
        wide,
        coefficients=wide.coefficients + space.information.spread(change, design.width),
    )
    deviance = measures.deviance + float(np.sum((response - b @ columns) ** 2))
    statistics = _statistics(measures, deviance, space.rank - len(regressors))

    # The first stage is reported for the formula's own columns.
    plain = space.of(wide.basis.to_working(_units(endogenous, design.width)))
    residuals = plain.copy()
    residuals[:, :span] = 0
    first_df = measures.df_resid + space.rank - span
    if kind == "classical" and not design.layout.inputs.clusters:
        matrix = influence @ influence.T * statistics.dispersion
        covariance = Covariance(kind, {}, regressors, matrix, statistics.df_resid)
        first = residuals @ residuals.T / (first_df if first_df > 0 else math.nan)
    else:
        scores = StageScores(
            second,
            projection=space.directions(influence),
            instruments=space.directions(np.eye(space.rank)[instruments]),
            residuals=space.directions(residuals),
        )
        covariance, first = _robust(frame, scores, kind, regressors, statistics, span)
    tests = first_stage(
        design.names_at(endogenous.tolist()),
        plain[:, instruments],
        residuals,
        first,
        covariance.df if covariance.clusters else first_df,
    )
    return TwoStageFit(
        _result(frame, fitted, structure, second.coefficients, regressors, b),
        statistics,
        replace(covariance, warnings=covariance.warnings + tests.warnings),
        tests,
    )


def _units(places: np.ndarray, width: int) -> np.ndarray:
    units = np.zeros((len(places), width))
    units[np.arange(len(places)), places] = 1
    return units


def _statistics(measures: Statistics, deviance: float, fewer: int) -> Statistics:
    """The measures of the second stage, which has `fewer` coefficients and no likelihood."""
    df_resid = measures.df_resid + fewer
    dispersion = deviance / df_resid if df_resid > 0 else math.nan
    return replace(
        measures,
        df_resid=df_resid,
        parameters=measures.parameters - fewer,
        deviance=deviance,
        loglik=math.nan,
        dispersion=dispersion,
        pearson=dispersion,
    )


def _robust(
    frame: ModelFrame,
    scores: StageScores,
    kind: str,
    regressors: np.ndarray,
    statistics: Statistics,
    first_slopes: int,
) -> tuple[Covariance, np.ndarray]:
    """The robust or clustered covariances of the second stage and the first, in one pass."""
    slopes, nobs = len(regressors), statistics.nobs
    if (count := scores.width - 1 - slopes) > MOST_FIRST_STAGE:
        raise FormulaError(
            f"The first stage has {count:,} coefficients of instruments, and the limit "
            f"for robust or clustered errors is {MOST_FIRST_STAGE:,}. Use fewer."
        )
    kind = "HC0" if kind == "classical" else kind
    meat, clusters = robust_meat(
        frame.rows, scores, kind, frame.survey.rows, frame.pilot
    )
    second, first = meat[1 : 1 + slopes, 1 : 1 + slopes], meat[-count:, -count:]
    if kind == "HC1":
        effects = nobs - statistics.df_resid - slopes
        if clusters and frame.design.absorbed:
            effects = absorbed_parameters(frame.rows)
        second = second * hc1_factor(nobs, effects + slopes, bool(clusters))
        first = first * hc1_factor(nobs, effects + first_slopes, bool(clusters))
    df = min(clusters.values()) - 1 if clusters else statistics.df_resid
    notes = cluster_warnings(clusters, second)
    return Covariance(kind, clusters, regressors, second, df, notes), first


def _result(
    frame: ModelFrame,
    fitted: FitResult,
    structure: Structure,
    in_wide_basis: np.ndarray,
    regressors: np.ndarray,
    b: np.ndarray,
) -> FitResult:
    """The second stage in its own basis, which draws on no instrument."""
    design, wide, basis = frame.design, fitted.predictor.basis, structure.basis
    coefficients = converted(in_wide_basis, wide, basis)
    coefficients[0, design.columns.indices] = 0
    coefficients[0, regressors] = b
    predictor = replace(fitted.predictor, basis=basis, coefficients=coefficients)
    of_effects = fitted.null_space[len(fitted.structure.null_space) :]
    null_space = np.vstack(
        [*aliased_directions(structure), converted(of_effects, wide, basis)]
    )
    lost = np.intersect1d(_roles(frame).instruments, fitted.structure.aliased).tolist()
    notes = fitted.notes
    if names := design.names_at([at for at in lost if fitted.structure.spreads[at]]):
        notes += (f"Left out instruments that are aliased: {_listed(names)}.",)
    return replace(
        fitted,
        predictor=with_first_levels_at_zero(design, predictor),
        structure=structure,
        bread=None,
        null_space=null_space,
        notes=notes,
    )


def for_prediction(state: State) -> State:
    """The same model in a design without the instruments."""
    design, places = without_instruments(state.design)
    predictor, covariance = state.predictor, state.covariance
    assert covariance is not None
    return replace(
        state,
        design=design,
        predictor=replace(
            predictor,
            basis=restricted(predictor.basis, places),
            coefficients=predictor.coefficients.take(places, axis=1),
        ),
        covariance=replace(covariance, indices=places.searchsorted(covariance.indices)),
        aliased=tuple(places.searchsorted(state.aliased).tolist()),
        null_space=state.null_space.take(places, axis=1),
    )
