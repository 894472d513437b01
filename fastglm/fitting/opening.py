"""The model frame of a fit, within the limits on a model's size."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastglm.design.formula import requested_columns
from fastglm.engine import Engine
from fastglm.engine.process import one_blas_thread
from fastglm.errors import ArgumentError, FormulaError
from fastglm.fitting.model_frame import ModelFrame, model_frame
from fastglm.fitting.options import FitOptions
from fastglm.fitting.random_effects import check_random_size
from fastglm.fitting.sizing import SMALLER_MODEL, sized
from fastglm.solve.pair_planning import plan_pairs

# Coefficients of a fit that forms their Hessian, and of one that does not.
MOST_COEFFICIENTS, MOST_PENALISED = 10_000, 5_000_000
# Coefficients from which BLAS starts threads, and from which their Hessian needs them.
_SEVERAL_BLAS_THREADS, _WORTH_BLAS_THREADS = 32, 2_000


def open_frame(
    options: FitOptions, data: Any, engine: Engine, classical: bool = False
) -> ModelFrame:
    """Read the data once, refuse a model that is too large, and set up the passes.

    `classical` says that one fit follows, whose standard errors need no further pass.
    """
    formula, penalty = options.inputs.formula, options.penalty
    if formula.random and (options.inputs.clusters or not classical):
        raise ArgumentError(
            "Random effects model the dependence within their groups, and have only "
            "their own standard errors. Remove cov= and cluster=."
        )
    most = MOST_PENALISED if penalty else MOST_COEFFICIENTS
    _check_size(requested_columns(formula), most)
    free = (
        np.flatnonzero(penalty.term_weights(formula)[:-1] == 0).tolist()
        if penalty
        else []
    )
    frame = model_frame(
        options.inputs,
        data,
        engine,
        most_levels=most,
        refuse_missing=options.refuse_missing,
        largest=options.largest,
        every_level=penalty is not None,
        free_terms=tuple(free),
        least_squares_tol=options.tol if classical and not penalty else None,
    )
    design, predictors = frame.design, frame.family.predictors
    if design.random:
        check_random_size(frame, engine)
    absorbed = sum(effect.size for effect in (*design.absorbed, *design.eliminated))
    references = sum(bool(product.factors) for product in design.products)
    _check_size((design.width - references - absorbed) * predictors, most)
    size = design.eliminated[0].start if design.random else design.width * predictors
    if (size >= _SEVERAL_BLAS_THREADS or not frame.complete) and (
        size < _WORTH_BLAS_THREADS or design.absorbed or penalty
    ):
        engine.cleanup.enter_context(one_blas_thread())
    frame.rows.count.most = options.max_passes
    if design.absorbed:
        rows = frame.survey.rows
        budget = engine.budget(rows * len(frame.source.kinds))
        plan = plan_pairs(design, frame.pilot, rows, budget)
        frame = replace(frame, design=replace(design, pair_plan=plan))
    return frame if penalty else sized(frame, engine)


def _check_size(coefficients: int, most: int) -> None:
    if coefficients > most:
        advice = "Leave out its largest interactions."
        if most == MOST_COEFFICIENTS:
            advice = SMALLER_MODEL
        raise FormulaError(
            f"The model has about {coefficients:,} coefficients, and the limit is "
            f"{most:,}. {advice}"
        )
