"""`fit`: survey, solve, measure, and find the covariance."""

import inspect
import os
import warnings
from collections.abc import Sequence
from typing import Any

from fastglm.engine import Engine
from fastglm.errors import ArgumentError, FitWarning
from fastglm.families import Family, NegativeBinomial
from fastglm.fitting import absorbed, overdispersion, penalised, unpenalised
from fastglm.fitting.checkpoint import Checkpoint, check_path
from fastglm.fitting.estimate import Estimate, Riders, Solver
from fastglm.fitting.frame import ModelFrame, prepare
from fastglm.fitting.options import fit_options, refuse_others
from fastglm.fitting.starting import Guess, matched
from fastglm.model import Model
from fastglm.model.state import History, State
from fastglm.solve.covariance import Sizes, check_kind, covariance
from fastglm.solve.penalties import Penalty


def fit(
    formula: str,
    data: Any,
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
    weights: str | None = None,
    freq_weights: str | None = None,
    missing: str = "drop",
    cov: str = "classical",
    cluster: str | Sequence[str] | None = None,
    reference: str = "first",
    penalty: Penalty | None = None,
    start: Model | None = None,
    memory: int | str | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    tol: float = 1e-4,
    max_passes: int | None = None,
    **others: object,
) -> Model:
    """Fit a generalised linear model to all the rows of `data`, however many.

    Parameters
    ----------
    formula
        Such as `"claims ~ bs(age, df=5) + region + offset(log(exposure))"`.
    data
        A Parquet file, folder, glob, URL or list of these; a Delta table; a CSV file; a
        pandas, Polars, Arrow or Dask table; or a `fastglm.dataset`.
    family
        A name such as `"poisson"` or `"tweedie(1.5)"`, or an object from `fastglm.families`.
    link
        A link's name, or `"canonical"`. By default, the family's usual one.
    weights
        A column or expression of prior (precision) weights. Zero deletes the row.
    freq_weights
        A column or expression of row counts.
    missing
        `"drop"` leaves out rows that lack a used value; `"error"` refuses them.
    cov
        `"classical"`, `"HC0"` or `"HC1"`.
    cluster
        The column, or columns, by which to cluster the standard errors.
    reference
        Each factor's reference level: the `"first"`, or the `"largest"` by exposure.
    penalty
        A `Ridge`, `Lasso`, `ElasticNet` or `GroupLasso`.
    start
        An earlier model, matched by name. It changes only the speed.
    memory
        The bytes that one process may use for data, such as `"2GB"`.
    progress
        Whether to show a progress bar. By default, in terminals and notebooks.
    checkpoint
        A file from which the same call resumes. A finished fit deletes it.
    tol
        The bound on each coefficient's error, in standard errors.
    max_passes
        The most sweeps in search of the optimum, before a `ConvergenceError`.

    Examples
    --------
    >>> import pandas as pd
    >>> data = pd.DataFrame({"claims": [1, 3, 4, 8], "zone": ["a", "a", "b", "b"]})
    >>> fit("claims ~ zone", data, family="poisson").predict(data).round(3)
    array([2., 2., 6., 6.])
    """
    if others:
        refuse_others(others, list(inspect.signature(fit).parameters))
    options = fit_options(
        formula,
        data,
        family=family,
        link=link,
        weights=weights,
        freq_weights=freq_weights,
        missing=missing,
        cluster=cluster,
        reference=reference,
        penalty=penalty,
        tol=tol,
        max_passes=max_passes,
    )
    kind = check_kind(cov)
    if penalty and (kind != "classical" or cluster):
        raise ArgumentError(
            "A penalised fit has no standard errors. Remove cov= and cluster=."
        )
    if start is not None and not isinstance(start, Model):
        raise ArgumentError(
            f"start is an earlier Model, and not a {type(start).__name__}."
        )
    check_path(checkpoint)
    with Engine(memory, progress) as engine:
        frame = prepare(options, data, engine)
        saved = Checkpoint(checkpoint, frame)
        guess = saved.guess("fit")
        if start and not guess:
            guess = matched(start.state, frame.design, frame.family.predictors)
        riders = Riders(frame, saved)
        model = finish(frame, _solve(frame, riders, guess), riders, kind)
    saved.finish()
    warn(model.warnings)
    return model


def _solve(frame: ModelFrame, riders: Riders, guess: Guess | None) -> Estimate:
    solver: Solver = unpenalised.solve
    if frame.options.penalty:
        solver = penalised.solve
    elif frame.design.absorbed:
        solver = absorbed.solve
    if isinstance(frame.family, NegativeBinomial) and frame.family.auxiliary:
        return overdispersion.solve(solver, frame, riders, guess)
    return solver(frame, frame.family, riders, guess)


def finish(
    frame: ModelFrame,
    estimate: Estimate,
    riders: Riders,
    kind: str = "classical",
    penalty: Penalty | None = None,
) -> Model:
    """The model of an optimum, with its measures and its covariance."""
    frame.full.max_passes = None  # it bounds the search, which is over
    statistics = riders.statistics(estimate, frame.family.auxiliary)
    notes, matrix = [*dict.fromkeys(frame.warnings), *_notes(frame, estimate)], None
    if estimate.bread:
        sizes = Sizes(
            frame.survey.rows,
            statistics.nobs,
            statistics.df_resid,
            statistics.dispersion,
        )
        predictor = estimate.objective.predictor(estimate.solution.b)
        matrix = covariance(
            frame.full, predictor, estimate.bread, kind, sizes, frame.sample
        )
    full = frame.full
    history = History(
        frame.dropped,
        tuple(notes),
        full.passes,
        full.hessian_passes,
        frame.scan.reads,
        frame.survey.fingerprint,
    )
    return Model(
        State(
            frame.design,
            estimate.predictor,
            statistics,
            history,
            matrix,
            estimate.aliased,
            estimate.separated,
            penalty or frame.options.penalty,
            frame.scan.source.zones,
        )
    )


def _notes(frame: ModelFrame, estimate: Estimate) -> list[str]:
    design, notes = frame.design, []
    if names := design.names_at(estimate.aliased):
        earlier = (
            "the absorbed effects or earlier columns"
            if design.absorbed
            else "earlier columns"
        )
        notes.append(
            f"Aliased with {earlier}, so without an estimate: {', '.join(names)}."
        )
    if names := design.names_at(list(estimate.separated)):
        notes.append(
            f"Separated, so without a finite estimate: {', '.join(names)}. Some rows are "
            "fitted perfectly; the other estimates are those of the limit."
        )
    return notes


def warn(notes: Sequence[str]) -> None:
    """Give each note as a warning at the caller's line."""
    for note in notes:
        warnings.warn(note, FitWarning, stacklevel=3)
