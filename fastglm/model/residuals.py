"""Pearson and deviance residuals, as R's `residuals.glm` defines them."""

from dataclasses import replace

import numpy as np

from fastglm.design.layout import Inputs, VariableLayout
from fastglm.design.rows import Rows
from fastglm.errors import ArgumentError
from fastglm.families import Family

RESIDUALS = ("pearson", "deviance")


def residual_inputs(fitted: Inputs, family: Family, kind: str, offset: bool) -> Inputs:
    """What a residual reads: the predictors, the response and the prior weights.

    A row has the residual of one observation, whatever its frequency.
    """
    if not offset:
        raise ArgumentError("A residual needs the offset, so leave out offset=False.")
    if fitted.family is None or family.is_multiclass:
        raise ArgumentError(
            f"The {family.name} family has no single residual for a row. Compare "
            "kind='response' with the observed classes."
        )
    if kind == "deviance" and not family.saturates:
        raise ArgumentError(
            f"The {family.name} family has no deviance residuals. Use kind='pearson'."
        )
    return replace(fitted, frequencies=None, clusters=(), fold_by=None)


def residuals(
    kind: str, family: Family, layout: VariableLayout, rows: Rows, eta: np.ndarray
) -> np.ndarray:
    """The signed root of each row's share of Pearson's statistic, or of the deviance."""
    y, _, weight, _ = layout.outcome(rows, family)
    terms = family.terms(y, eta, np.zeros(0))
    if kind == "deviance":
        squares = 2 * terms.loss()
    elif terms.pearson:
        squares = terms.pearson()
    else:
        raise ArgumentError(f"The {family.name} family has no Pearson residuals.")
    squares = np.maximum(squares if weight is None else squares * weight, 0)
    return np.sign(y - family.mean(eta)) * np.sqrt(squares)
