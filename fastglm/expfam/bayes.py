"""Naive Bayes, as the logistic or softmax model that it implies.

With `x` as its own statistic, class `k` has the log odds
`log(share_k) + sum_j (eta_kj x_j - A(eta_kj))`, which is linear in `x`.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastglm.design.formula import Formula, needs_columns, parse_formula
from fastglm.design.levels import encode, in_order
from fastglm.errors import (
    ArgumentError,
    DataError,
    FitWarning,
    FormulaError,
    suggestion,
)
from fastglm.expfam.discrete import Bernoulli, Poisson
from fastglm.expfam.distribution import Distribution
from fastglm.expfam.normal import Normal
from fastglm.expfam.sufficient import SampleSums, SufficientStatistics, Variances
from fastglm.expfam.summing import SummingPass
from fastglm.expressions import Column, unparse
from fastglm.sources import column_names
from fastglm.sources.places import input_places

if TYPE_CHECKING:
    from fastglm.model import Model

_LIKELIHOODS: dict[str, tuple[type[Distribution], type[SufficientStatistics]]] = {
    "gaussian": (Normal, Variances),
    "poisson": (Poisson, SampleSums),
    "bernoulli": (Bernoulli, SampleSums),
}
# Stands for log 0: it outweighs any evidence, yet sums with it keep ten decimals.
_IMPOSSIBLE = -1e6

# Each class's intercept and slopes, and a warning.
_LogOdds = tuple[np.ndarray, np.ndarray, str | None]


def naive_bayes(
    formula: str,
    data: Any,
    likelihood: str = "gaussian",
    *,
    memory: int | float | str | None = None,
) -> "Model":
    """Fit naive Bayes in one read, and return the `Model` that it implies.

    Class shares and parameters are the maximum-likelihood ones, unsmoothed.

    Parameters
    ----------
    formula
        The class on the left, and numeric columns or expressions on the right.
    data
        Anything that `fastglm.fit` reads.
    likelihood
        `"gaussian"`, with each column's variance shared among the classes, `"poisson"`
        or `"bernoulli"`.
    memory
        A budget for each process, such as `"2GB"`, as in `fastglm.fit`.

    Examples
    --------
    >>> import pandas as pd
    >>> trees = pd.DataFrame({"kind": list("aabb"), "girth": [1.0, 3.0, 5.0, 7.0]})
    >>> naive_bayes("kind ~ girth", trees).coef.round(6).to_dict()
    {'Intercept': -16.0, 'girth': 4.0}
    """
    from fastglm.fitting import implied_model
    from fastglm.model import Model

    if not isinstance(likelihood, str) or likelihood not in _LIKELIHOODS:
        raise ArgumentError(
            f"Unknown likelihood {likelihood!r}."
            f"{suggestion(str(likelihood), _LIKELIHOODS)} "
            f"The likelihoods are {', '.join(_LIKELIHOODS)}."
        )
    available = column_names(data, index=False) if needs_columns(formula) else ()
    parsed = parse_formula(formula, available)
    _check(parsed)
    variables = tuple(term.variables[0] for term in parsed.terms)
    distribution, sufficient = _LIKELIHOODS[likelihood]
    summing = SummingPass(distribution, sufficient, variables, parsed.response)
    summed, source = summing.run(data, memory)
    table = summed.sums.result().sorted()
    if isinstance(response := parsed.response[0].expr, Column):
        table = table.take(in_order(table.keys[0], source.types[response.name].order))
    classes, stats = table.keys[0], sufficient(table.sums)
    if len(classes) < 2:
        raise DataError(
            f"{parsed.response[0].name} has only the class {classes[0].as_py()!r}, "
            "but naive Bayes needs two or more."
        )
    names = [variable.name for variable in variables]
    if isinstance(stats, Variances):
        intercepts, slopes, warning = _gaussian(stats, names)
    else:
        assert isinstance(stats, SampleSums)
        intercepts, slopes, warning = _counted(stats, names, likelihood == "bernoulli")
    notices = tuple(filter(None, (summed.notice(), warning)))
    for notice in notices:
        warnings.warn(notice, FitWarning, stacklevel=2)
    rows = stats.weight.sum()
    model = implied_model(
        _written_out(parsed) if available else formula,
        source.types,
        encode(classes)[1],  # in the type that a fit gives its levels
        intercepts + np.log(stats.weight / rows),
        slopes,
        nobs=int(rows),
        dropped=dict(summed.dropped),
        warnings=notices,
    )
    return Model(
        replace(model.state, zones=source.zones, input_places=input_places(data))
    )


def _check(formula: Formula) -> None:
    for term in formula.terms:
        if len(term.variables) > 1 or term.variables[0].transform:
            raise FormulaError(
                f"Naive Bayes cannot take the term {term.name}. Each term is one "
                "number: a column, or an expression such as log(x) or I(g == 'a')."
            )
    faults = {
        "one column of classes before '~', not cbind()": len(formula.response) > 1,
        "at least one term": not formula.terms,
        "its intercept, which holds the class shares": not formula.intercept,
        "a formula without offset()": formula.offsets,
        "a formula without absorbed effects": formula.absorbed,
        "a formula without random effects": formula.random,
        "a formula without instruments": formula.endogenous,
    }
    for need, broken in faults.items():
        if broken:
            raise FormulaError(f"Naive Bayes needs {need}: {formula.text!r}.")


def _written_out(formula: Formula) -> str:
    """The formula with its columns in place of `.`, so that it needs no data."""
    variables = (*formula.response, *(term.variables[0] for term in formula.terms))
    response, *terms = (
        unparse(v.expr) if v.expr == Column(v.name) else v.name for v in variables
    )
    return f"{response} ~ {' + '.join(terms)}"


def _listed(names: Sequence[str], which: np.ndarray) -> str:
    chosen = [name for name, wanted in zip(names, which) if wanted]
    return ", ".join(chosen if len(chosen) <= 10 else [*chosen[:10], "..."])


def _gaussian(stats: Variances, names: Sequence[str]) -> _LogOdds:
    # Measured from the first class's mean, which changes every class's line alike.
    variance = np.average(stats.spread, axis=0, weights=stats.weight)
    apart = (stats.origin - stats.origin[0]) + (stats.offset - stats.offset[0])
    flat = variance == 0
    if (separating := flat & apart.any(axis=0)).any():
        raise DataError(
            f"{_listed(names, separating)} does not vary within any class, so its "
            "variance is 0 and it tells the classes apart exactly. Leave it out."
        )
    slopes = apart / np.where(flat, 1.0, variance)
    intercepts = -(slopes * (stats.mean[0] + apart / 2)).sum(axis=1)
    warning = f"Constant in all rows, and so without effect: {_listed(names, flat)}."
    return intercepts, slopes, warning if flat.any() else None


def _counted(stats: SampleSums, names: Sequence[str], binary: bool) -> _LogOdds:
    mean = stats.mean
    with np.errstate(divide="ignore"):
        slopes = np.maximum(np.log(mean), _IMPOSSIBLE)
        at_zero = np.maximum(np.log1p(-mean), _IMPOSSIBLE) if binary else -mean
    certain = ((mean == 0) | (binary & (mean == 1))).any(axis=0)
    warning = (
        f"Always 0{' or always 1' if binary else ''} in some class: {_listed(names, certain)}. "
        "Without smoothing, any other value rules that class out; a coefficient near "
        f"{-_IMPOSSIBLE:.0e} stands for the infinite one."
    )
    slopes = slopes - at_zero if binary else slopes
    # Against the first class, column by column, so that shared infinities cancel first.
    intercepts = (at_zero - at_zero[0]).sum(axis=1)
    return intercepts, slopes - slopes[0], warning if certain.any() else None
