"""The part of a saved model that turns rows into columns.

The formula is saved as its parts, so that a file needs neither the columns that `.`
stood for nor the grammar of the version that wrote it.
"""

from itertools import pairwise
from typing import Any, get_args

import numpy as np

from fastglm.design.curves import Curve
from fastglm.design.formula import Formula, Key, Term, Variable
from fastglm.design.layout import BINNED, CURVES, Inputs, VariableLayout
from fastglm.design.levels import Factor
from fastglm.design.matrix import Design
from fastglm.design.terms import MAX_DEGREE
from fastglm.errors import ArgumentError
from fastglm.expressions import Column, Expr, Kind, parse, unparse
from fastglm.families import Family
from fastglm.families.names import FAMILIES, PARAMETERS
from fastglm.model.storage import fields
from fastglm.model.storage.fields import expect, listed, read_array, typed, write_array

Field = dict[str, Any]
_TRANSFORMS = (None, "C", "i", *BINNED, *CURVES)
_SIZES = {"multinomial": ("classes", "symmetric"), "dirichlet": ("classes",)}


def write_family(family: Any) -> Field:
    """A family's name, link, and parameter or classes."""
    if type(family) is not FAMILIES.get(family.name):
        raise ArgumentError(
            f"A model of your own family, {type(family).__name__}, cannot be saved, as "
            "a saved model holds no code. Use one of fastglm's families."
        )
    field: Field = {"name": family.name, "link": family.link}
    if name := PARAMETERS.get(family.name):
        value = getattr(family, name)
        field[name] = None if value is None else fields.write_number(value)
    return field | {name: getattr(family, name) for name in _SIZES.get(family.name, ())}


def read_family(field: Field) -> Family:
    """The inverse of `write_family`."""
    kind = field["name"]
    options: Field = {"link": typed(field["link"], str)}
    if (name := PARAMETERS.get(kind)) and field[name] is not None:
        options[name] = fields.read_number(field[name])
    for name, wanted in zip(_SIZES.get(kind, ()), (int, bool)):
        options[name] = typed(field[name], wanted)
    return FAMILIES[kind](**options)


def _write_expression(expr: Expr) -> Field:
    if isinstance(expr, Column):
        return {"column": expr.name}
    return {"expression": unparse(expr)}


def _read_expression(field: Field) -> Expr:
    if "column" in field:
        return Column(typed(field["column"], str))
    return parse(typed(field["expression"], str))


def _write_variable(variable: Variable) -> Field:
    levels, times = variable.levels, variable.times
    options = {
        "transform": variable.transform,
        "ref": fields.write_constant(variable.ref),
        "levels": levels and [fields.write_constant(level) for level in levels],
        "missing_level": variable.missing_level or None,
        "min_count": variable.min_count,
        "times": None if times is None else _write_expression(times),
        "breaks": variable.breaks and write_array(variable.breaks),
        "right": None if variable.right else False,
        "size": variable.size,
    }
    given = {name: value for name, value in options.items() if value is not None}
    return {"name": variable.name, **_write_expression(variable.expr), **given}


def _read_variable(field: Field) -> Variable:
    def optional(name: str, read: Any) -> Any:
        return read(field[name]) if name in field else None

    transform = field.get("transform")
    expect(transform in _TRANSFORMS, "a transform is unknown")
    expect(transform == "i" or "times" not in field, "only i() has a multiplier")
    return Variable(
        name=typed(field["name"], str),
        expr=_read_expression(field),
        transform=transform,
        ref=optional("ref", fields.read_constant),
        levels=optional("levels", lambda v: tuple(map(fields.read_constant, v))),
        missing_level=typed(field.get("missing_level", False), bool),
        min_count=optional("min_count", lambda v: typed(v, int)),
        times=optional("times", _read_expression),
        breaks=optional("breaks", _read_breaks),
        right=typed(field.get("right", True), bool),
        size=optional("size", lambda v: typed(v, int)),
    )


def _read_breaks(values: Any) -> tuple[float, ...]:
    breaks = tuple(read_array(values, "breaks", [None], finite=False).tolist())
    expect(all(a < b for a, b in pairwise(breaks)), "breaks do not increase")
    return breaks


def _write_key(key: Key) -> Field:
    return {"name": key.name, "parts": [_write_expression(p) for p in key.parts]}


def _read_key(field: Field) -> Key:
    parts = tuple(map(_read_expression, listed(field["parts"], dict)))
    return Key(typed(field["name"], str), parts)


def _write_formula(inputs: Inputs) -> Field:
    formula = inputs.formula
    return {
        "text": formula.text,
        "response": [_write_variable(v) for v in formula.response],
        "intercept": formula.intercept,
        "variables": [_write_variable(v) for v in inputs.predictors],
        "terms": [[v.name for v in term.variables] for term in formula.terms],
        "offsets": [_write_variable(v) for v in formula.offsets],
        "absorbed": [_write_key(key) for key in formula.absorbed],
    }


def _read_formula(field: Field) -> Formula:
    def variables(name: str) -> tuple[Variable, ...]:
        return tuple(map(_read_variable, listed(field[name], dict)))

    known = {variable.name: variable for variable in variables("variables")}
    terms = []
    for names in listed(field["terms"], list):
        sound = 0 < len(set(names)) == len(names) <= MAX_DEGREE
        expect(sound, "a term has the wrong variables")
        terms.append(Term(":".join(names), tuple(known[name] for name in names)))
    absorbed = tuple(map(_read_key, listed(field["absorbed"], dict)))
    expect(all(key.parts for key in absorbed), "an absorbed effect has no column")
    return Formula(
        text=typed(field["text"], str),
        response=variables("response"),
        intercept=typed(field["intercept"], bool),
        terms=tuple(terms),
        offsets=variables("offsets"),
        absorbed=absorbed,
    )


def _write_factor(factor: Factor) -> Field:
    return {
        "name": factor.variable.name,
        "labels": fields.write_labels(factor.labels),
        "pooled": bool(factor.pooled),
        "reference": int(factor.reference),
        "rows": write_array(factor.rows),
        "exposure": write_array(factor.exposure),
    }


def _read_factor(field: Field, variable: Variable, layout: VariableLayout) -> Factor:
    name, labels = variable.name, fields.read_labels(field["labels"])
    expect(field["name"] == name, "the factors are not those of the formula")
    pooled, reference = typed(field["pooled"], bool), typed(field["reference"], int)
    size = len(labels) + pooled
    expect(0 <= reference < size, f"the reference of {name} is out of range")
    breaks = None
    if variable.transform in BINNED:
        breaks = layout.breaks.get(name, variable.breaks) or ()
        fields.read_places(labels.to_pylist(), name, 0, len(breaks) - 1)
    rows, exposure = (
        read_array(field[sums], f"the {sums} of {name}", [size], finite=False)
        for sums in ("rows", "exposure")
    )
    return Factor(variable, labels, pooled, reference, rows, exposure, breaks)


def _write_curve(curve: Curve) -> Field:
    return {
        "starts": write_array(curve.starts),
        "unit": float(curve.unit),
        "first": curve.first.tolist(),
        "polynomials": write_array(curve.table),
    }


def _read_curve(field: Field, name: str) -> Curve:
    starts, first = (
        read_array(field["starts"], name, [None]),
        listed(field["first"], int),
    )
    table = read_array(field["polynomials"], name, [len(starts), None, None])
    unit = fields.read_number(field["unit"])
    expect(table.size and 0 < unit < np.inf, f"{name} has no polynomials")
    expect((np.diff(starts) >= 0).all(), f"the knots of {name} are out of order")
    steps = {b - a for a, b in pairwise(first)}
    sound = len(first) == len(starts) and first[0] == 0 and steps <= {0, 1}
    expect(sound, f"the columns of {name} are out of range")
    return Curve(starts, table, np.array(first, np.intp), unit)


def write_design(design: Design) -> Field:
    """The fields that describe the inputs, and what the fit learned of them."""
    layout, inputs = design.layout, design.layout.inputs
    return {
        "formula": _write_formula(inputs),
        "family": write_family(inputs.family),
        "weights": inputs.weights and _write_variable(inputs.weights),
        "freq_weights": inputs.frequencies and _write_variable(inputs.frequencies),
        "cluster": [_write_key(key) for key in inputs.clusters],
        "fold_by": inputs.fold_by and _write_key(inputs.fold_by),
        "kinds": dict(layout.kinds),
        "quantiles": {name: write_array(b) for name, b in layout.breaks.items()},
        "factors": [_write_factor(factor) for factor in design.factors],
        "curves": {name: _write_curve(c) for name, c in design.curves.items()},
        "every_level": design.every_level,
    }


def read_design(file: Field) -> Design:
    """The inverse of `write_design`."""
    weights, frequencies = (
        None if file[name] is None else _read_variable(file[name])
        for name in ("weights", "freq_weights")
    )
    inputs = Inputs(
        formula=_read_formula(file["formula"]),
        family=read_family(file["family"]),
        weights=weights,
        frequencies=frequencies,
        clusters=tuple(map(_read_key, listed(file["cluster"], dict))),
        fold_by=None if file["fold_by"] is None else _read_key(file["fold_by"]),
    )
    kinds = typed(file["kinds"], dict)
    expect(set(kinds.values()) <= set(get_args(Kind)), "a column's kind is unknown")
    breaks = {name: _read_breaks(b) for name, b in file["quantiles"].items()}
    curves = {name: _read_curve(c, name) for name, c in file["curves"].items()}
    for found, transforms in ((breaks, ("qcut",)), (curves, CURVES)):
        wanted = {v.name for v in inputs.predictors if v.transform in transforms}
        expect(found.keys() == wanted, "the transforms are not those of the formula")
    layout, saved = VariableLayout(inputs, kinds, breaks), listed(file["factors"], dict)
    expect(len(saved) == len(layout.factors), "a factor is missing or extra")
    factors = tuple(_read_factor(*pair, layout) for pair in zip(saved, layout.factors))
    return Design(layout, factors, curves, typed(file["every_level"], bool))
