"""Fitting a model again: with other terms or rows, or with each term dropped or added."""

import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from scipy import special

from fastglm.design.formula import Term, parse_formula
from fastglm.design.rewriting import updated
from fastglm.engine import Engine
from fastglm.errors import ArgumentError, DataError, FitWarning, FormulaError
from fastglm.files import check_output
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.fit import fit, fit_state, start_of
from fastglm.fitting.many import fit_many
from fastglm.fitting.measures import Baseline, statistics
from fastglm.fitting.nested import Terms, fit_nested, is_coded_alike
from fastglm.fitting.opening import open_frame
from fastglm.fitting.options import FitOptions, fit_options, refuse_others
from fastglm.fitting.problem import Problem
from fastglm.fitting.starting import matched
from fastglm.model import Models
from fastglm.model.state import State, Statistics
from fastglm.passes.likelihood import LikelihoodConstants
from fastglm.passes.sweep import ask, together
from fastglm.sources.places import input_places

if TYPE_CHECKING:
    import pandas as pd

# The row of the model itself, as R names it.
UNCHANGED = "<none>"
# The same rows give the same deviance to within this share of it, or to within the
# second share of the null deviance where the fit is perfect.
_SAME_DEVIANCE, _PERFECT_FIT = 1e-6, 1e-12


def arguments_of(state: State, formula: str) -> dict[str, Any]:
    """The arguments of `fit` that gave a model, with the covariance that it has now.

    They leave out what they said of terms that the new `formula` lacks.
    """
    inputs, covariance = state.design.layout.inputs, state.covariance
    if covariance is None and state.penalty is None:
        raise ArgumentError(
            "A naive Bayes model was not fitted, so it cannot be refitted."
        )
    # An early file has no arguments, and only its references show how they were chosen.
    moved = (f.reference and f.variable.ref is None for f in state.design.factors)
    design, penalty = state.design, state.penalty
    gone = {term.name for term in design.formula.terms}
    gone -= {term.name for term in parse_formula(formula).terms}
    lost = {
        name
        for name, at in zip(design.columns.names, design.columns.terms)
        if at >= 0 and design.formula.terms[at].name in gone
    }
    if penalty:
        free = tuple(term for term in penalty.free if term not in gone)
        penalty = replace(penalty, free=free, weights=_without(penalty.weights, gone))
    return {
        "fixed": _without(state.constraints.fixed, lost),
        "bounds": _without(state.constraints.bounds, lost),
        "reference": "largest" if any(moved) else "first",
        **state.history.arguments,
        "family": inputs.family,
        "weights": inputs.weights and inputs.weights.name,
        "freq_weights": inputs.frequencies and inputs.frequencies.name,
        "cov": covariance.kind if covariance else "classical",
        "cluster": list(covariance.clusters) if covariance else None,
        "penalty": penalty,
    }


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _updated(
    state: State, change: str | None, given: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The formula and the arguments of a refit."""
    formula = updated(state.design.formula, change)
    arguments = arguments_of(state, formula)
    if given.get("penalty"):  # it has no standard errors
        arguments |= {"cov": "classical", "cluster": None}
    return formula, arguments | given


def update_many(
    models: Models, change: str | None, data: Any, given: dict[str, Any]
) -> Models:
    """See `Models.update`. The models of one call share their options."""
    collection = models.collection
    states = {member.formula: state for member, state in collection.states.items()}
    texts = {name: updated(s.design.formula, change) for name, s in states.items()}
    formula, arguments = _updated(next(iter(states.values())), change, given)
    arguments = {"by": models.by, "start": models} | arguments
    return fit_many(texts if collection.by_formula else formula, data, **arguments)


def update(state: State, change: str | None, data: Any, given: dict[str, Any]) -> State:
    """See `Model.update`."""
    known = [*inspect.signature(fit).parameters][2:-1]
    refuse_others({name: None for name in given if name not in known}, known)
    start = start_of(given.pop("start", None)) or state
    memory, progress, checkpoint = (
        given.pop(name, None) for name in ("memory", "progress", "checkpoint")
    )
    formula, arguments = _updated(state, change, given)
    options, places = fit_options(formula, data, **arguments), input_places(data)
    if checkpoint is not None:
        check_output(checkpoint, "checkpoint", places)
    with Engine(memory, progress) as engine:
        found = fit_state(options, data, engine, start, checkpoint, places)
    for note in found.warnings:
        warnings.warn(note, FitWarning, stacklevel=3)
    return found


def drop1(
    state: State, data: Any, memory: int | str | None, progress: bool | None
) -> "pd.DataFrame":
    """See `Model.drop1`."""
    options = _options(state, "drop1", None, data)
    terms = options.inputs.formula.terms
    every = tuple(range(len(terms)))
    models = {UNCHANGED: every} | {
        term.name: every[:at] + every[at + 1 :]
        for at, term in enumerate(terms)
        if not any(_variables(term) < _variables(other) for other in terms)
    }
    found = dict(_refits(state, options, data, models, memory, progress))
    _require_same_rows(state, whole := found[UNCHANGED], "drop1")
    tests = {name: _test(state, found[name], whole) for name in models}
    return _table(found, tests)


def add1(
    state: State,
    data: Any,
    terms: str | Sequence[str],
    memory: int | str | None,
    progress: bool | None,
) -> "pd.DataFrame":
    """See `Model.add1`."""
    texts = [terms] if isinstance(terms, str) else terms
    if (
        not isinstance(texts, list | tuple)
        or not texts
        or not all(isinstance(text, str) for text in texts)
    ):
        raise ArgumentError(
            "add1 takes the data, and then terms such as ['fuel', 'a:b']."
        )
    own = {_variables(term) for term in state.design.formula.terms}
    added = {text: _added_terms(state, text, own) for text in texts}
    if isinstance(terms, str):  # a sum stands for each of its terms, as R's scope does
        added = {term.name: [term] for term in added[terms]}
    change = " ".join(f"+ ({text})" for text in texts)
    options = _options(state, "add1", change, data)
    every = [_variables(term) for term in options.inputs.formula.terms]
    models = {
        name: tuple(
            at
            for at, term in enumerate(every)
            if term in own.union(map(_variables, new))
        )
        for name, new in ({UNCHANGED: list[Term]()} | added).items()
    }
    found = dict(_refits(state, options, data, models, memory, progress))
    base, before = found[UNCHANGED], state.statistics.nobs
    if base.nobs < before and not math.isclose(base.nobs, before):
        warnings.warn(
            f"Only {base.nobs:,.0f} of the model's {before:,.0f} observations have all "
            "the added terms, so every line of the table is fitted to those.",
            FitWarning,
            stacklevel=3,
        )
    else:
        _require_same_rows(state, base, "add1")
    return _table(found, {name: _test(state, base, found[name]) for name in models})


def _variables(term: Term) -> frozenset[str]:
    return frozenset(v.name for v in term.variables if not v.second)


def _added_terms(state: State, text: str, own: set[frozenset[str]]) -> list[Term]:
    """The terms of a text that the model lacks."""
    extra = parse_formula(f"`(response)` ~ {text}")
    shaped = any(t.smooth or any(v.monotone for v in t.variables) for t in extra.terms)
    if shaped or extra.offsets or extra.absorbed or extra.random or extra.endogenous:
        raise FormulaError(
            f"add1 tests terms without a penalty or a constraint, which {text} is not. "
            "Use update(), and compare the two models."
        )
    if not (new := [term for term in extra.terms if _variables(term) not in own]):
        raise FormulaError(f"{text} adds no term to {state.design.formula.text}.")
    return new


def _options(state: State, name: str, change: str | None, data: Any) -> FitOptions:
    """The options that give the model's own rows, if its deviances can be tested."""
    formula, what = state.design.formula, None
    if state.penalty:
        what = "a penalty"
    elif state.smoothing or formula.random:
        what = "smooths or random effects"
    elif formula.endogenous:
        what = "instruments"
    elif (
        state.constraints.fixed
        or state.constraints.bounds
        or any(variable.monotone for variable in state.design.layout.inputs.predictors)
    ):
        what = "constraints"
    if what:
        raise ArgumentError(
            f"{name} makes likelihood-ratio tests, which do not hold in a model with "
            f"{what}. Use update(), and compare the models."
        )
    clusters = [key.name for key in state.design.layout.inputs.clusters]
    text, arguments = _updated(state, change, {"cluster": clusters, "max_passes": None})
    return fit_options(text, data, **arguments)


def _refits(
    state: State,
    options: FitOptions,
    data: Any,
    models: dict[str, Terms],
    memory: int | str | None,
    progress: bool | None,
) -> Iterator[tuple[str, Statistics]]:
    """Each model's measures, on the rows that all the terms of `options` leave."""
    formula = options.inputs.formula
    with Engine(memory, progress) as engine:
        frame = open_frame(options, data, engine, classical=True)
        design, family = frame.design, frame.family
        shared = {n: own for n, own in models.items() if is_coded_alike(design, own)}
        is_estimable = not (state.aliased or state.separated) and (
            design.columns.names == state.design.columns.names
        )
        start = matched(state, design, family.predictors)
        whole = Problem(frame, family, options.rule)
        results = frame.rows.run(
            fit_nested(whole, [*shared.values()], start, is_estimable)
        )
        against = None
        if not family.estimates_deviance:
            constants = frame.rows.run(ask(LikelihoodConstants(family)))
            against = Baseline(constants, math.nan)
        nowhere = Checkpoint(None, frame, options)
        jobs = (
            statistics(frame, result, None if result.mask else against, nowhere)
            for result in results
        )
        measures = frame.rows.run(together(*jobs))
    yield from zip(shared, measures)
    for name, own in models.items():
        if name not in shared:
            # A term's coding depends only on those before it, so the others go last.
            order = [*own, *(at for at in range(len(formula.terms)) if at not in own)]
            ordered = replace(formula, terms=tuple(formula.terms[at] for at in order))
            alone = replace(options, inputs=replace(options.inputs, formula=ordered))
            first = {name: tuple(range(len(own)))}
            yield from _refits(state, alone, data, first, memory, progress)


def _require_same_rows(state: State, found: Statistics, name: str) -> None:
    fitted = state.statistics
    slack = _SAME_DEVIANCE * (abs(fitted.deviance) + fitted.dispersion)
    slack += _PERFECT_FIT * abs(fitted.null_deviance)
    # An estimated theta, precision or power moves the deviance, but not the likelihood.
    gaps = abs(found.deviance - fitted.deviance), 2 * abs(found.loglik - fitted.loglik)
    is_same = any(gap <= slack for gap in gaps)
    if not (is_same and math.isclose(found.nobs, fitted.nobs)):
        raise DataError(
            f"{name} needs the rows that were fitted ({fitted.nobs:,.0f} observations), "
            f"but the data gives others ({found.nobs:,.0f}). Pass the same data, or "
            "first refit with update(None, data)."
        )


def _test(
    state: State, small: Statistics, large: Statistics
) -> tuple[int, float, float]:
    """The degrees of freedom, statistic and p-value between two nested fits."""
    family, df = state.design.layout.inputs.family, large.parameters - small.parameters
    assert family is not None
    if df <= 0:
        return 0, math.nan, math.nan
    if family.auxiliary or family.estimates_power:  # deviances differ in their meaning
        gain = max(2 * (large.loglik - small.loglik), 0)
        return round(df), gain, special.chdtrc(df, gain)
    gain = max(small.deviance - large.deviance, 0)
    if not family.estimates_dispersion:
        return round(df), gain, special.chdtrc(df, gain)
    if large.df_resid <= 0 or large.deviance <= 0:
        return round(df), math.nan, math.nan
    statistic = gain / df / (large.deviance / large.df_resid)
    return round(df), statistic, special.fdtrc(df, large.df_resid, statistic)


def _table(
    found: dict[str, Statistics], tests: dict[str, tuple[int, float, float]]
) -> "pd.DataFrame":
    import pandas as pd

    rows = {
        name: (df, found[name].deviance, found[name].aic, statistic, p_value)
        for name, (df, statistic, p_value) in tests.items()
    }
    columns = ["df", "deviance", "aic", "statistic", "p_value"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("term")
