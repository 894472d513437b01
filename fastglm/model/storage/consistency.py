"""What the parts of a model must agree on, beyond the types that msgspec checks.

Compiled kernels check no bounds, so a loaded model's shapes and indices are all checked.
Each fault is a `ValueError`, which `load` reports as a damaged file.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from fastglm.design.basis import Basis
from fastglm.design.curves import Curve
from fastglm.design.layout import ABSORBED, BINNED, CURVES, VariableLayout
from fastglm.design.levels import Factor
from fastglm.design.matrix import Design
from fastglm.design.smooth_penalties import smooths
from fastglm.expressions import kind_of, result_kind
from fastglm.model.state import State


def expect(condition: object, fault: str) -> None:
    """Refuse the model unless the condition holds."""
    if not condition:
        raise ValueError(fault)


def _expect_finite(name: str, array: np.ndarray, *shape: int) -> None:
    fits = array.shape == shape or array.size == len(array) == shape[0] == 0
    expect(fits, f"{name} has the wrong shape")
    expect(np.isfinite(array).all(), f"{name} is not finite")


def _expect_indices(name: str, indices: Iterable[int], start: int, stop: int) -> None:
    listed = list(indices)
    expect(all(start <= at < stop for at in listed), f"{name} is out of range")
    expect(len(set(listed)) == len(listed), f"{name} repeats an index")


def check_design(design: Design) -> None:
    """The formula, its factors and its curves."""
    layout, formula = design.layout, design.formula
    variables = layout.inputs.predictors
    for found, transforms in ((layout.breaks, ("qcut",)), (design.curves, CURVES)):
        wanted = {v.name for v in variables if v.transform in transforms}
        expect(found.keys() == wanted, "its transforms are not those of its formula")
    for term in formula.terms:
        distinct = len(set(term.variables)) == len(term.variables)
        expect(distinct, f"{term.name} repeats a variable")
    expect(
        all(v.transform == "i" or not v.times for v in variables), "only i() multiplies"
    )
    expect(
        all(key.parts for key in layout.inputs.coded_keys), "an effect has no column"
    )
    expect(not (formula.random and formula.absorbed), "it mixes two kinds of effect")
    for effect in design.random:
        expect(effect.size == effect.cells, "a random slope has several columns")
    expect(
        all(key.intercept or key.slopes for key in formula.absorbed)
        and not any(slope.transform for slope in formula.absorbed_slopes),
        "an absorbed effect has neither intercepts nor plain slopes",
    )
    _expect_indices("free_terms", design.free_terms, 0, len(formula.terms))
    expect(
        formula.endogenous <= len(formula.terms)
        and bool(formula.endogenous) == bool(formula.instruments),
        "its instruments do not suit its terms",
    )
    for factor in design.factors:
        _check_factor(factor, layout)
    for name, curve in design.curves.items():
        _check_curve(name, curve)


def _check_factor(factor: Factor, layout: VariableLayout) -> None:
    variable, name, labels = factor.variable, factor.variable.name, factor.labels
    expect(len(labels.unique()) == len(labels), f"{name} repeats a level")
    expect(variable.missing_level or not labels.null_count, f"{name} has a null level")
    expect(factor.reference < factor.size, f"the reference of {name} is out of range")
    sized = factor.rows.shape == factor.exposure.shape == (factor.size,)
    expect(sized, f"the counts of {name} have the wrong shape")
    if variable.transform in BINNED:
        breaks = factor.breaks or ()
        expect((np.diff(breaks) > 0).all(), f"the breaks of {name} do not increase")
        _expect_indices(name, labels.to_pylist(), 0, len(breaks) - 1)
        return
    absorbed = {key.name: key.parts for key in layout.inputs.coded_keys}
    parts = absorbed[name] if variable.transform == ABSORBED else (variable.expr,)
    # Several columns give labels of text. A dictionary counts as text, whatever it holds.
    kind = result_kind(parts[0], layout.kinds) if len(parts) == 1 else "time"
    numeric = kind in ("number", "integer", "boolean", "duration")
    suits = kind == "text" or numeric == (kind_of(labels.type) != "text")
    expect(suits, f"the levels of {name} are not of its column's kind")


def _check_curve(name: str, curve: Curve) -> None:
    pieces, shape = len(curve.starts), curve.table.shape
    expect(len(shape) == 3 and all(shape), f"{name} has no polynomials")
    _expect_finite(name, curve.table, pieces, *shape[1:])
    low, high = curve.fitted_range or (0, 0)
    _expect_finite(name, np.r_[curve.starts, curve.unit, low, high], pieces + 3)
    ordered = low <= high and (np.diff(curve.starts) >= 0).all()
    expect(ordered, f"the knots of {name} are out of order")
    steps = set(np.diff(curve.first))
    sound = len(curve.first) == pieces and curve.first[0] == 0 and steps <= {0, 1}
    expect(sound, f"the columns of {name} are out of range")


def check_state(state: State) -> None:
    """The estimates against a design that has been checked."""
    design, predictor = state.design, state.predictor
    family, coefficients = predictor.family, predictor.coefficients.copy()
    _check_family(state)
    _check_basis(predictor.basis, design)
    for effect in design.absorbed:  # a level whose rows were all dropped has no effect
        effects = coefficients[..., effect.span]
        expect(np.isfinite(effects).any(), "an absorbed factor has no estimate")
        effects[np.isnan(effects)] = 0
    for array in (coefficients, *predictor.recession):
        _expect_finite("a coefficient", array, family.predictors, design.width)
    expect(not predictor.recession or family.function.ends[0], "its link has no limits")
    expect(
        predictor.auxiliary.shape == (family.auxiliary,), "extras has the wrong shape"
    )
    _expect_finite("null_space", state.null_space, len(state.null_space), design.width)
    given = state.constraints
    _expect_indices("a constraint", given.columns, 0, design.width)
    _expect_finite("a constraint", given.active, len(given.active), len(given.columns))
    if limited := {*given.fixed, *given.bounds}:
        expect(limited <= {*design.columns.names}, "a constraint names no coefficient")
    _expect_indices("aliased", state.aliased, 0, design.width)
    expect(set(design.empty) <= set(state.aliased), "an empty cell is not aliased")
    tests = state.first_stage
    expect(bool(tests) == bool(design.formula.endogenous), "its first stage is amiss")
    if tests:
        sized = len(tests.columns) == len(tests.statistic) == len(tests.conditional)
        expect(sized, "its first stage has the wrong shape")
    _expect_indices("separated", state.separated, 0, coefficients.size)
    if state.covariance:
        parameters = coefficients.size + family.auxiliary
        _expect_indices("the covariance", state.covariance.indices, 0, parameters)
    _check_smooths(state)
    expect(0 < state.statistics.nobs < np.inf, "its nobs is not positive")
    for zone in state.zones.values():
        pa.scalar(0, pa.timestamp("s", zone)).cast(pa.string())  # fails if unknown


def _check_smooths(state: State) -> None:
    expected = list(smooths(state.design))
    names = [smooth.name for smooth in state.smooths]
    expect(
        names == [smooth.name for smooth in expected], "a smooth is missing or extra"
    )
    expect(state.covariance or not names, "its smooths have no covariance")
    for smooth, own in zip(state.smooths, expected):
        named = np.intersect1d(own.columns, state.design.columns.indices)
        size = len(smooth.columns)
        expect(np.isin(smooth.columns, named).all(), f"{own.name} is out of range")
        _expect_finite(own.name, smooth.gram, size, size)
        _expect_finite(
            own.name, np.r_[smooth.edf, smooth.test_df, smooth.means], size + 2
        )
        cubic = all(curve.table.shape[2] == 4 for _, curve in own.product.curves)
        ranged = all(curve.fitted_range for _, curve in own.product.curves)
        expect(
            cubic and ranged and len(own.product.factors) < 2,
            f"{own.name} is no smooth",
        )


def _check_family(state: State) -> None:
    design, family = state.design, state.predictor.family
    asked, labelled = design.layout.inputs.family, design.layout.labelled
    classes = design.factors[-1].size if labelled else len(design.formula.response)
    expect(
        asked
        and (asked.name, asked.link) == (family.name, family.link)
        and family == family.sized(classes, design.every_level)
        and (2 if labelled else 1) <= classes <= family.columns[1]
        and not family.estimates_power
        and state.family,  # which checks the auxiliary parameters
        "its family does not suit its response",
    )


def _check_basis(basis: Basis, design: Design) -> None:
    _expect_finite("centre", basis.centre, design.leading - 1)
    _expect_indices("targets", basis.targets, 1, design.width)
    _expect_finite("mixes", basis.mixes, len(basis.targets), design.width)
    # The first column and the cells of each run of sparse columns.
    runs = {
        start: product.cells
        for product in design.products
        if product.factors and not product.local
        for start in range(product.start, product.span.stop, product.cells)
    }
    for start, earlier, multiples in basis.cells:
        sound = start != earlier and runs.get(start, -1) == runs.get(earlier)
        expect(sound, "cells is out of range")
        _expect_finite("cells", multiples, runs[start])
