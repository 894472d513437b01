"""`fit`: from a formula and data to a frame, a problem, its optimum and a model."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fastglm.engine import Engine
from fastglm.errors import ArgumentError, FitWarning
from fastglm.families import Family
from fastglm.files import check_output
from fastglm.fitting.assembly import Assembly
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.driver import solve
from fastglm.fitting.opening import open_frame
from fastglm.fitting.options import FitOptions, fit_options, refuse_others
from fastglm.fitting.problem import Problem, penalty_scale
from fastglm.fitting.smoothing import with_penalties
from fastglm.fitting.starting import matched
from fastglm.model import Model
from fastglm.model.state import State
from fastglm.solve.penalties import Penalty
from fastglm.sources.places import Place, input_places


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
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    fixed: Mapping[str, float] | None = None,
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
        Such as `"claims ~ s(age) + region + offset(log(exposure))"`.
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
    bounds
        Limits on coefficients by name, with None for no limit: `{"age": (0, None)}`.
    fixed
        Coefficients held at a value, on the link's scale: `{"fuel[T.diesel]": 0.18}`.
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
        cov=cov,
        cluster=cluster,
        reference=reference,
        penalty=penalty,
        tol=tol,
        max_passes=max_passes,
        bounds=bounds,
        fixed=fixed,
    )
    places = input_places(data)
    if checkpoint is not None:
        check_output(checkpoint, "checkpoint", places)
    with Engine(memory, progress) as engine:
        state = fit_state(options, data, engine, start_of(start), checkpoint, places)
    warn(state.warnings)
    return Model(state)


def start_of(start: object) -> State | None:
    """What the argument `start` holds."""
    if start is not None and not isinstance(start, Model):
        raise ArgumentError(
            f"start is an earlier Model, and not a {type(start).__name__}."
        )
    return start.state if start else None


def fit_state(
    options: FitOptions,
    data: Any,
    engine: Engine,
    start: State | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    places: tuple[Place, ...] = (),
) -> State:
    """One whole fit, once its arguments are checked. It gives no warning itself."""
    penalty = options.penalty
    frame = open_frame(options, data, engine, options.cov == "classical")
    saved = Checkpoint(checkpoint, frame, options)
    problem = Problem(
        frame, frame.family, options.rule, constraints=options.constraints
    )
    if penalty:
        scale = frame.rows.run(penalty_scale(frame, penalty))
        function = scale.function(penalty.alpha, frame.survey.weight)
        problem = replace(problem, penalty=function)
    problem = with_penalties(problem)
    first = saved.start("fit")
    if start and not first:
        first = matched(start, frame.design, frame.family.predictors)
    remember = None if checkpoint is None else partial(saved.save, "fit")
    assembly = Assembly(frame, saved, places, {})
    result = assembly.run(solve(problem, first, remember))
    (model,) = assembly.models([result], [penalty], options.cov)
    saved.finish()
    return options.recorded(model.state)


def warn(notes: Sequence[str]) -> None:
    """Give each note as a warning at the caller's line."""
    for note in notes:
        warnings.warn(note, FitWarning, stacklevel=3)
