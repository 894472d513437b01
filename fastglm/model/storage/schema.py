"""A model's file as a whole. docs/deploying.md describes each field."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from fastglm.design.formula import Formula, RandomEffect, Term
from fastglm.design.instruments import with_instruments
from fastglm.design.layout import BINNED, Inputs, VariableLayout
from fastglm.design.levels import Factor
from fastglm.design.matrix import Design
from fastglm.design.terms import MAX_DEGREE
from fastglm.expressions import Kind
from fastglm.model.state import History, State, Statistics
from fastglm.model.storage import parts
from fastglm.model.storage.consistency import check_design, check_state, expect
from fastglm.model.storage.parts import Floats, Index, Saved, SavedKey, SavedVariable
from fastglm.model.storage.random_effects import (
    SavedPosterior,
    read_posterior,
    write_posterior,
)


class SavedRandomEffect(Saved):
    original = RandomEffect
    group: SavedKey
    slope: SavedVariable | None


TermNames = list[Annotated[list[str], Meta(min_length=1, max_length=2 * MAX_DEGREE)]]


class SavedFormula(Saved):
    """The formula's parts, so that a file needs neither the columns that `.` stood for
    nor the grammar of the version that wrote it. Each term names its `variables`.
    """

    text: str
    response: Annotated[tuple[SavedVariable, ...], Meta(min_length=1)]
    intercept: bool
    variables: tuple[SavedVariable, ...]
    terms: TermNames
    offsets: tuple[SavedVariable, ...]
    absorbed: tuple[SavedKey, ...]
    random: tuple[SavedRandomEffect, ...] = ()
    endogenous: Index = 0
    instruments: TermNames = field(default_factory=list)

    def restore(self, **changes: Any) -> Formula:
        fields = super().restore()
        known = {variable.name: variable for variable in fields.pop("variables")}
        for key in ("terms", "instruments"):
            fields[key] = tuple(
                Term.of(tuple(known[n] for n in t)) for t in fields[key]
            )
        return Formula(**fields)


class SavedFactor(Saved):
    name: str
    labels: parts.SavedLabels
    pooled: bool
    reference: Index
    rows: Floats
    exposure: Floats


class SavedSeparation(Saved):
    places: list[Index]
    limits: list[float]

    def restore(self, **changes: Any) -> dict[int, float]:
        return dict(zip(self.places, self.limits, strict=True))


def _unconstrained() -> parts.SavedConstraints:
    return parts.SavedConstraints({}, {}, parts.Indices(0, int), Floats(0))


class SavedModel(Saved):
    """`layout` and `estimates` follow from the rest, and are there for other readers."""

    formula: SavedFormula
    family: dict[str, Any]
    weights: SavedVariable | None
    freq_weights: SavedVariable | None
    cluster: tuple[SavedKey, ...]
    fold_by: SavedKey | None
    kinds: dict[str, Kind]
    quantiles: dict[str, tuple[float, ...]]
    factors: tuple[SavedFactor, ...]
    curves: dict[str, parts.SavedCurve]
    every_level: bool
    layout: dict[str, Any]
    estimates: Floats
    predictor: parts.SavedPredictor
    aliased: tuple[Index, ...]
    separated: SavedSeparation
    penalty: parts.SavedPenalty | None
    statistics: Statistics
    history: History
    covariance: parts.SavedCovariance | None
    zones: dict[str, str] = field(default_factory=dict)
    free_terms: tuple[Index, ...] = ()
    empty: tuple[Index, ...] = ()
    first_stage: parts.SavedFirstStage | None = None
    null_space: Floats = field(default_factory=lambda: Floats(0))
    smooths: tuple[parts.SavedSmooth, ...] = ()
    smoothing: dict[str, float] = field(default_factory=dict)
    column_values: dict[str, Floats] = field(default_factory=dict)
    constraints: parts.SavedConstraints = field(default_factory=_unconstrained)
    random: SavedPosterior | None = None


# These are saved under the names that they have in `State`.
_STATE_FIELDS = (
    *("zones", "predictor", "aliased", "separated", "null_space", "penalty"),
    *(
        "statistics",
        "history",
        "covariance",
        "first_stage",
        "smooths",
        "smoothing",
        "constraints",
    ),
)


def write_state(state: State) -> dict[str, Any]:
    """The fields of a `SavedModel`, as JSON values."""
    design, inputs = state.design, state.design.layout.inputs
    terms, instruments = (
        [[v.name for v in term.variables] for term in some]
        for some in (design.formula.terms, design.formula.instruments)
    )
    variables = Inputs(with_instruments(design.formula)).predictors
    learned = SavedFactor.__struct_fields__[1:]
    fields = {
        "formula": vars(design.formula)
        | {"variables": variables, "terms": terms, "instruments": instruments}
        | {"random": [vars(effect) for effect in design.formula.random]},
        "family": inputs.family,
        "weights": inputs.weights,
        "freq_weights": inputs.frequencies,
        "cluster": inputs.clusters,
        "fold_by": inputs.fold_by,
        "kinds": design.layout.kinds,
        "quantiles": design.layout.breaks,
        "column_values": design.layout.column_values,
        "factors": [
            {"name": f.variable.name} | {name: getattr(f, name) for name in learned}
            for f in design.factors
        ],
        "curves": design.curves,
        "every_level": design.every_level,
        "free_terms": design.free_terms,
        "empty": design.empty,
        "layout": _columns(design),
        "estimates": state.estimates,
    }
    fields |= {name: getattr(state, name) for name in _STATE_FIELDS}
    fields |= {
        "separated": {
            "places": [*state.separated],
            "limits": [*state.separated.values()],
        },
        "statistics": {name: float(v) for name, v in vars(state.statistics).items()},
        "history": vars(state.history),
    }
    if state.random:
        fields["random"] = write_posterior(state.random)
    return parts.written(fields)


def read_state(fields: dict[str, Any]) -> State:
    """The inverse of `write_state`, with everything checked."""
    # Without `strict`, msgspec reads "nan", "inf" and "-inf" as floats.
    saved = msgspec.convert(fields, SavedModel, strict=False, dec_hook=parts.read_array)
    found = saved.restore()
    state = State(_read_design(found), **{name: found[name] for name in _STATE_FIELDS})
    check_state(state)
    random = read_posterior(found["random"], state.design, state.covariance)
    return replace(state, random=random)


def _read_design(found: dict[str, Any]) -> Design:
    others = (found[name] for name in ("weights", "freq_weights", "cluster", "fold_by"))
    inputs = Inputs(found["formula"], parts.restore_family(found["family"]), *others)
    values, factors = found["column_values"], []
    expect(
        all(x.ndim == 1 and len(x) for x in values.values()),
        "a column's values are no list",
    )
    layout = VariableLayout(
        inputs, found["kinds"], found["quantiles"], column_values=values
    )
    names = [fields.pop("name") for fields in found["factors"]]
    expect(names == [v.name for v in layout.factors], "a factor is missing or extra")
    for variable, fields in zip(layout.factors, found["factors"]):
        if variable.transform in BINNED:
            fields["breaks"] = layout.breaks.get(variable.name, variable.breaks)
        factors.append(Factor(variable, **fields))
    coding = found["every_level"], found["free_terms"]
    design = Design(layout, tuple(factors), found["curves"], *coding)
    design = replace(design, empty=found["empty"])
    check_design(design)
    expect(found["layout"] == _columns(design), "its layout is not that of its formula")
    return design


def _columns(design: Design) -> dict[str, Any]:
    """Which of the predictor's columns belong to what."""
    products = [
        {
            "variables": [variable.name for variable, _ in product.piece]
            or [design.effect_name(product)],
            "start": product.start,
            "size": product.size,
        }
        for product in design.products
    ]
    names, indices, _ = design.columns
    return {"products": products, "names": names, "places": indices.tolist()}
