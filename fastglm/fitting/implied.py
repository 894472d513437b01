"""The logistic or softmax model that known coefficients stand for."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from fastglm.design.basis import Basis
from fastglm.design.formula import parse_formula
from fastglm.design.layout import Inputs, VariableLayout
from fastglm.design.levels import Factor
from fastglm.design.matrix import Design
from fastglm.design.typed import typed_inputs
from fastglm.expressions import ColumnType
from fastglm.families import Binomial, Family, Multinomial
from fastglm.model import Model
from fastglm.model.state import History, State, Statistics
from fastglm.passes.predictor import Predictor


def implied_model(
    formula: str,
    types: Mapping[str, ColumnType],
    classes: pa.Array,
    intercepts: np.ndarray,
    slopes: np.ndarray,
    *,
    nobs: float,
    dropped: Mapping[str, int],
    warnings: Sequence[str],
) -> Model:
    """The model of numeric terms whose classes have these log-odds, up to a shift."""
    parsed = parse_formula(formula)
    family: Family = Binomial() if len(classes) == 2 else Multinomial(len(classes))
    layout = VariableLayout(*typed_inputs(Inputs(parsed, family), types))
    if not layout.labelled and classes.to_pylist() != [0, 1]:
        left, tilde, right = formula.partition("~")
        parsed = parse_formula(f"C({left.strip()}) {tilde}{right}")
        layout = VariableLayout(*typed_inputs(Inputs(parsed, family), types))
    unknown = np.full(len(classes), np.nan)
    response = Factor(layout.inputs.response[0], classes, False, 0, unknown, unknown)
    design = Design(layout, (response,) * layout.labelled, {})
    every = np.c_[intercepts, slopes]
    basis = Basis(np.zeros(design.leading - 1))
    predictor = Predictor(family, basis, every[1:] - every[0], np.zeros(0))
    history = History(dict(dropped), tuple(warnings))
    return Model(State(design, predictor, Statistics(nobs), history))
