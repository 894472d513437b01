"""`fit_path`: a model for each of many penalties, and their cross-validation."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from fastglm.design.formula import Key
from fastglm.design.layout import named_keys
from fastglm.engine import Engine
from fastglm.errors import ArgumentError, DataError
from fastglm.families import Family
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.estimate import Riders
from fastglm.fitting.fit import finish, warn
from fastglm.fitting.frame import ModelFrame, prepare
from fastglm.fitting.homotopy import Training, first_alpha, solve_path
from fastglm.fitting.options import fit_options, refuse_others
from fastglm.fitting.penalised import Problem
from fastglm.model.path import Path
from fastglm.passes.folds import FoldKeys, FoldWeights, HeldOut, deal
from fastglm.passes.sweep import ask, together
from fastglm.solve.newton import Solution
from fastglm.solve.penalties import ElasticNet

POISSON_THETA = 1e5
MOST_ALPHAS, MOST_FOLDS = 1_000, 100
# After this many reads, what does not fit in memory goes to the temporary folder.
_MOST_READS = 13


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
    memory: int | str | None = None,
    progress: bool | None = None,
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
        As for a penalty. The other arguments are those of `fit`.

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
        penalty=penalty,
        tol=tol,
        max_passes=max_passes,
    )
    if folds:
        (key,) = named_keys("fold_by", fold_by, data) or (Key("rows", ()),)
        options = replace(options, inputs=replace(options.inputs, fold_by=key))
    with Engine(memory, progress) as engine:
        frame = prepare(options, data, engine)
        frame.full.spill_after = _MOST_READS
        trainings = [Training(None, frame.survey.weight), *_folds(frame, folds)]
        problem = Problem(frame, frame.family, penalty)
        riders = Riders(frame, Checkpoint(None, frame))
        grid = _grid(problem, alphas)
        solutions, *trained = solve_path(problem, grid, trainings, riders)
        validation = _validate(problem, trainings[1:], trained) if folds else None
        models = [
            finish(
                frame,
                problem.estimate(found),
                riders,
                penalty=replace(penalty, alpha=alpha),
            )
            for alpha, found in zip(grid.tolist(), solutions)
        ]
    notes = [note for model in models for note in model.warnings]
    if frame.family.auxiliary and any(
        (getattr(model.family, "theta", 0) or 0) > POISSON_THETA for model in models
    ):
        notes.append(
            "At some alphas the counts are not overdispersed, so theta is very large, and "
            "the fit is the Poisson one."
        )
    warn(list(dict.fromkeys(notes)))
    return Path(grid, models, validation)


def _validate(
    problem: Problem, trainings: list[Training], trained: list[list[Solution]]
) -> tuple[np.ndarray, np.ndarray]:
    """Each fold's held-out deviance per unit of weight at each alpha, and its weight.

    This takes a pass, since an optimum lies one step past the last point summed.
    """
    frame, predictor = problem.frame, problem.objective.predictor
    jobs = [
        ask(HeldOut(training.fold, tuple(predictor(s.b) for s in solutions)))
        for training, solutions in zip(trainings, trained)
        if training.fold
    ]
    losses = np.array([sums["losses"] for sums in frame.full.run(together(*jobs))])
    shares = frame.survey.weight - np.array([t.weight for t in trainings])
    return np.nan_to_num(
        2 * losses / shares[:, None], nan=np.inf, posinf=np.inf
    ), shares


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


def _folds(frame: ModelFrame, count: int | None) -> list[Training]:
    """The rows that each fold trains on."""
    if count is None:
        return []
    keys = frame.full.run(ask(FoldKeys()))["keys"]
    if len(keys.found) < count:
        key = frame.options.inputs.fold_by
        what = f"groups of {key.name}" if key and key.parts else "rows"
        raise DataError(
            f"There are {len(keys.found)} {what}, too few for {count} folds. "
            "Use fewer folds."
        )
    folds = deal(keys, count)
    sums = frame.full.run(ask(FoldWeights(folds)))
    return list(map(Training, folds, sums["weights"].tolist()))


def _grid(problem: Problem, alphas: int | Sequence[float]) -> np.ndarray:
    if np.ndim(alphas):
        return np.array(alphas, float)
    assert isinstance(alphas, Integral)
    wide = len(problem.objective.free) > problem.frame.survey.rows
    return first_alpha(problem) * np.geomspace(1, 1e-2 if wide else 1e-4, int(alphas))
