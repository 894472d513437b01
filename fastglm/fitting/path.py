"""`fit_path`: a model for each of many penalties, and their cross-validation."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from numbers import Integral
from typing import Any

import numpy as np

from fastglm.design.formula import Key
from fastglm.design.layout import named_keys
from fastglm.engine import Engine
from fastglm.errors import ArgumentError, DataError
from fastglm.families import Family
from fastglm.files import check_output
from fastglm.fitting.assembly import Assembly
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.fit import start_of, warn
from fastglm.fitting.homotopy import Homotopy, TrainingSet
from fastglm.fitting.model_frame import ModelFrame
from fastglm.fitting.opening import open_frame
from fastglm.fitting.options import FitOptions, fit_options, refuse_others
from fastglm.fitting.problem import Problem, penalty_scale
from fastglm.fitting.result import FitResult
from fastglm.fitting.starting import Start, matched
from fastglm.model import Model
from fastglm.model.path import Path
from fastglm.model.state import State
from fastglm.passes.folds import Fold, FoldKeys, FoldWeights, HeldOut, partition
from fastglm.passes.sweep import Job, ask, together
from fastglm.solve.penalties import ElasticNet
from fastglm.sources.places import input_places

MOST_ALPHAS, MOST_FOLDS = 1_000, 100
# As in glmnet, a path ends at this share of its first alpha, or at the greater one if
# there are more coefficients than rows.
_LAST, _LAST_WIDE = 1e-4, 1e-2
# The loss, for each unit of weight, that is left in rows at their limit.
_NO_LOSS = 1e-20


def fit_path(
    formula: str,
    data: Any,
    *,
    family: str | Family = "gaussian",
    l1_ratio: float = 1.0,
    alphas: int | Sequence[float] = 50,
    folds: int | None = 5,
    fold_by: str | None = None,
    standardize: bool = False,
    free: Sequence[str] = (),
    link: str | None = None,
    weights: str | None = None,
    freq_weights: str | None = None,
    missing: str = "drop",
    reference: str = "first",
    start: Model | Path | None = None,
    memory: int | str | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    tol: float = 1e-4,
    max_passes: int | None = None,
    **others: object,
) -> Path:
    """Fit the elastic net for many strengths and cross-validate, in shared passes.

    Parameters
    ----------
    l1_ratio
        The lasso's share of the penalty: 1 is the lasso, and 0 the ridge.
    alphas
        A list, which keeps its order, or a count. A count runs down from the least
        alpha that makes every penalised coefficient zero to 1e-4 of it (1e-2 with more
        coefficients than rows), evenly in the logarithm.
    folds
        The number of folds, or None for no cross-validation.
    fold_by
        A column whose groups stay together in one fold.
    standardize, free
        As for a penalty.
    start
        An earlier path or model, which starts the fits at the nearest alphas. It changes
        only the speed. The other arguments are those of `fit`, but for `penalty`, `cov`
        and `cluster`.

    Examples
    --------
    >>> import pandas as pd
    >>> data = pd.DataFrame({"y": [-2.0, 0.0, 2.0, 4.0], "x": [-1, -1, 1, 1]})
    >>> path = fit_path("y ~ x", data, alphas=[3, 0.5], folds=None)
    >>> path.coef.loc["x"].round(3).tolist()
    [0.0, 1.5]
    """
    if others:
        refuse_others(others, list(inspect.signature(fit_path).parameters))
    penalty = ElasticNet(1.0, l1_ratio, standardize=standardize, free=free)
    _check(penalty, alphas, folds, fold_by)
    options = fit_options(
        formula,
        data,
        family=family,
        link=link,
        weights=weights,
        freq_weights=freq_weights,
        missing=missing,
        reference=reference,
        penalty=penalty,
        tol=tol,
        max_passes=max_passes,
    )
    if options.family.estimates_power:
        raise ArgumentError(
            "A path compares deviances, which need one Tweedie power. Give it, as in "
            "family='tweedie(1.5)', or take it from a fit with family='tweedie'."
        )
    if folds:
        (key,) = named_keys("fold_by", fold_by, data) or (Key("rows", ()),)
        options = replace(options, inputs=replace(options.inputs, fold_by=key))
    earlier = start.models if isinstance(start, Path) else [start] if start else []
    states, places = list(filter(None, map(start_of, earlier))), input_places(data)
    if checkpoint is not None:
        check_output(checkpoint, "checkpoint", places)
    with Engine(memory, progress) as engine:
        frame = open_frame(options, data, engine)
        saved = Checkpoint(checkpoint, frame, options)
        assembly = Assembly(frame, saved, places, {})
        scale = frame.rows.run(penalty_scale(frame, penalty))
        homotopy = Homotopy(Problem(frame, frame.family, options.rule), scale, saved)
        totals = {None: frame.survey.weight} | _folds(frame, options, folds)
        sets = assembly.run(together(*starmap(homotopy.training_set, totals.items())))
        _check_folds(sets)
        grid = frame.rows.run(_grid(homotopy, sets[0], alphas))
        homotopy = replace(homotopy, earlier=_starts(states, grid, frame))
        job = homotopy.solve(grid, sets, from_zero=not np.ndim(alphas))
        results, *trained = frame.rows.run(saved.saving(job))
        validation, notes = None, list[str]()
        if folds:
            validation, notes = frame.rows.run(_validate(sets[1:], trained))
        penalties = [replace(penalty, alpha=alpha) for alpha in grid.tolist()]
        fitted = assembly.models(results, penalties)
    saved.finish()
    models = [Model(options.recorded(model.state)) for model in fitted]
    warn(
        list(dict.fromkeys([*(n for model in models for n in model.warnings), *notes]))
    )
    return Path(grid, models, validation)


def _starts(
    earlier: list[State], grid: np.ndarray, frame: ModelFrame
) -> dict[float, Start]:
    """Each earlier model as the start at the nearest alpha. The greatest needs none."""
    starts = {}
    for state in earlier:
        alpha = state.penalty.alpha if state.penalty else 0.0
        nearest = float(grid[np.abs(grid - alpha).argmin()])
        start = matched(state, frame.design, frame.family.predictors)
        if start and (nearest < grid.max() or len(grid) == 1):
            starts[nearest] = start
    return starts


def _validate(
    sets: list[TrainingSet], trained: list[list[FitResult]]
) -> Job[tuple[tuple[np.ndarray, np.ndarray], list[str]]]:
    """Each fold's held-out deviance per unit of weight at each alpha, and its weight."""
    queries = [
        HeldOut(rows.fold, tuple(result.predictor for result in results))
        for rows, results in zip(sets, trained)
        if rows.fold
    ]
    found = yield from together(*map(ask, queries))
    notes = []
    if impossible := sum(sums["impossible"] for sums in found):
        notes.append(
            f"Cross-validation leaves out {impossible:,} held-out rows. Without their fold, "
            "an unpenalised column is separated, so their outcome is impossible at every alpha."
        )
    found = [sums for sums in found if sums["weight"]]
    weights = np.array([sums["weight"] for sums in found])
    deviances = 2 * np.array([sums["losses"] for sums in found]) / weights[:, None]
    return (np.nan_to_num(deviances, nan=np.inf, posinf=np.inf), weights), notes


def _check_folds(sets: list[TrainingSet]) -> None:
    """Refuse a fold that leaves nothing to train on."""

    def is_perfect(rows: TrainingSet) -> bool:
        result = rows.unpenalised
        return bool(result.structure.recession) and result.loss < _NO_LOSS * rows.weight

    for number, rows in enumerate(sets[1:], 1):
        if is_perfect(rows) and not is_perfect(sets[0]):
            raise DataError(
                f"Outside fold {number}, the response has only one kind of outcome, or "
                "unpenalised columns fit it perfectly, so that fold has nothing to "
                "train on. Use folds=None, or data with more of the rare outcome."
            )


def _check(
    penalty: ElasticNet,
    alphas: int | Sequence[float],
    folds: int | None,
    fold_by: str | None,
) -> None:
    listed = np.asarray(alphas, object)
    count = listed.size * (listed.ndim == 1)
    if isinstance(alphas, Integral) and not isinstance(alphas, bool):
        count = int(alphas)
    if not 1 <= count <= MOST_ALPHAS:
        raise ArgumentError(
            f"alphas is a count, or a list, of 1 to {MOST_ALPHAS:,} strengths."
        )
    for alpha in listed.tolist() if listed.ndim else ():
        replace(penalty, alpha=alpha)
    if folds is not None and not (
        isinstance(folds, Integral) and 2 <= folds <= MOST_FOLDS
    ):
        raise ArgumentError(
            f"folds is None, or from 2 to {MOST_FOLDS}, and not {folds!r}."
        )
    if fold_by is not None and (folds is None or not isinstance(fold_by, str)):
        raise ArgumentError("fold_by is one column, or a^b for pairs, and needs folds.")


def _folds(
    frame: ModelFrame, options: FitOptions, count: int | None
) -> dict[Fold, float]:
    """Each fold, with the total weight of the rows that it trains on."""
    if count is None:
        return {}
    keys = frame.rows.run(ask(FoldKeys()))["keys"]
    if len(keys.found) < count:
        key = options.inputs.fold_by
        what = f"groups of {key.name}" if key and key.parts else "rows"
        raise DataError(
            f"There are {len(keys.found)} {what}, too few for {count} folds. "
            "Use fewer folds."
        )
    folds = partition(keys, count)
    return dict(zip(folds, frame.rows.run(ask(FoldWeights(folds)))["weights"].tolist()))


def _grid(
    homotopy: Homotopy, whole: TrainingSet, alphas: int | Sequence[float]
) -> Job[np.ndarray]:
    if np.ndim(alphas):
        return np.array(alphas, float)
    assert isinstance(alphas, Integral)
    frame = homotopy.base.frame
    wide = len(frame.design.columns.names) * frame.family.predictors > frame.survey.rows
    first = yield from homotopy.first_alpha(whole)
    return first * np.geomspace(1, _LAST_WIDE if wide else _LAST, int(alphas))
