"""The two designs of an instrumented model: the one that is fitted, and the one that predicts.

The first has the exogenous terms, the instruments and the endogenous terms, in that order.
The second lacks the instruments.
"""

from dataclasses import replace

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.formula import Formula
from fastglm.design.matrix import Design
from fastglm.errors import ArgumentError, FormulaError
from fastglm.families import Family


def check_instrumented(formula: Formula, family: Family, penalised: bool) -> None:
    """Refuse what two-stage least squares cannot be combined with."""
    if not family.quadratic:
        raise ArgumentError(
            "Instruments are fitted by two-stage least squares, so they need the gaussian "
            f"family with the identity link, and not {family.name} with the "
            f"{family.link} link."
        )
    terms = (*formula.terms, *formula.instruments)
    others = {
        "a penalty": penalised,
        "random effects": formula.random,
        "s() or te(); write bs() or cr()": any(term.smooth for term in terms),
    }
    for other, given in others.items():
        if given:
            raise ArgumentError(f"Instruments cannot be combined with {other}.")
    if not formula.instruments:
        raise FormulaError(
            "Too few instruments: each one named is also a term of the model. Add one "
            "that is not."
        )


def with_instruments(formula: Formula) -> Formula:
    """The formula whose terms include its instruments."""
    at = len(formula.terms) - formula.endogenous
    terms = (*formula.terms[:at], *formula.instruments, *formula.terms[at:])
    return replace(formula, terms=terms)


def instrument_terms(formula: Formula) -> range:
    """Where the instruments stand among the terms of a formula `with_instruments`."""
    stop = len(formula.terms) - formula.endogenous
    return range(stop - len(formula.instruments), stop)


def without_instruments(design: Design) -> tuple[Design, np.ndarray]:
    """The design that predicts, and the place of each of its columns in this one."""
    formula, own = design.formula, instrument_terms(design.formula)
    formula = replace(
        formula,
        terms=formula.terms[: own.start] + formula.terms[own.stop :],
        instruments=formula.terms[own.start : own.stop],
    )
    inputs = replace(design.layout.inputs, formula=formula)
    names = {variable.name for variable in inputs.predictors}
    breaks = {name: b for name, b in design.layout.breaks.items() if name in names}
    layout = replace(design.layout, inputs=inputs, breaks=breaks, tables={})
    factors = {factor.variable: factor for factor in design.factors}
    smaller = replace(
        design,
        layout=layout,
        pair_plan=None,
        factors=tuple(factors[variable] for variable in layout.factors),
        curves={name: c for name, c in design.curves.items() if name in names},
    )
    places = np.zeros(smaller.width, int)
    kept = (product for product in design.products if product.term not in own)
    for new, old in zip(smaller.products, kept, strict=True):
        places[new.span] = np.r_[old.span]
    empty = tuple(places.searchsorted(design.empty).tolist())
    return replace(smaller, empty=empty), places


def converted(directions: np.ndarray, old: Basis, new: Basis) -> np.ndarray:
    """Coefficients in another basis. A centre that both have costs no digits."""
    plain = replace(old, centre=old.centre - new.centre).to_plain(directions)
    return replace(new, centre=0 * new.centre).to_working(plain)


def restricted(basis: Basis, places: np.ndarray) -> Basis:
    """The basis of the columns at these ascending places, which draw on no others."""
    dense = places[(places > 0) & (places <= len(basis.centre))]
    cells = tuple(
        step._replace(
            start=int(places.searchsorted(step.start)),
            earlier=int(places.searchsorted(step.earlier)),
        )
        for step in basis.cells
    )
    mixes = basis.mixes[:, places] if len(basis.targets) else basis.mixes
    return Basis(
        basis.centre[dense - 1], places.searchsorted(basis.targets), mixes, cells
    )
