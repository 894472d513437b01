"""A caller's arguments, checked before any row is read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from fastglm.design.constraints import (
    UNCONSTRAINED,
    Constraints,
    check_constrainable,
    given_constraints,
)
from fastglm.design.formula import Formula, needs_columns, parse_formula
from fastglm.design.instruments import check_instrumented, with_instruments
from fastglm.design.layout import Inputs, named_expression, named_keys
from fastglm.errors import ArgumentError, FormulaError, choose, suggestion
from fastglm.expressions import columns
from fastglm.families import Family, resolve
from fastglm.model.state import State
from fastglm.solve.covariance import check_kind
from fastglm.solve.penalties import Penalty
from fastglm.solve.steps import StoppingRule
from fastglm.sources import column_names
from fastglm.sources.names import spellings

# Rounding hides a smaller drift, and a larger one may be that of a separated fit.
_LEAST_DRIFT, _MOST_DRIFT = 1e-9, 0.02
# Arguments of other libraries, and what does their job here.
_HABITS = {
    "sample_weight": "weights='column'",
    "var_weights": "weights='column'",
    "weight": "weights='column'",
    "offset": "offset(column) in the formula",
    "exposure": "offset(log(column)) in the formula",
    "fit_intercept": "'0 +' in the formula, to leave the intercept out",
    "alpha": "penalty=fastglm.Ridge(alpha), Lasso(alpha) or ElasticNet(...)",
    "l1_ratio": "penalty=fastglm.ElasticNet(alpha, l1_ratio)",
    "C": "penalty=fastglm.Ridge(alpha)",
    "cov_type": "cov='HC0' or 'HC1', and cluster='column'",
    "vcov": "cov='HC0' or 'HC1', and cluster='column'",
    "groups": "cluster='column'",
    "subset": "fastglm.dataset(data, where=...)",
    "where": "fastglm.dataset(data, where=...)",
    "storage_options": "fastglm.dataset(data, storage_options=...)",
    "max_iter": "max_passes=",
    "maxiter": "max_passes=",
    "start_params": "start=an_earlier_model",
    "na_action": "missing='drop' or 'error'",
    "lower_bounds": "bounds={'name': (lower, None)}",
    "upper_bounds": "bounds={'name': (None, upper)}",
    "positive": "bounds={'name': (0, None)}",
    "constraints": "bounds=, fixed=, or monotone= in a term",
    "monotone": "a term such as C(band, monotone='increasing')",
    "solver": "nothing: fastglm chooses the solver",
    "n_jobs": "dask.config.set(num_workers=...)",
}


def refuse_others(others: Mapping[str, object], known: Sequence[str]) -> None:
    """Name our spelling of an argument that does not exist."""
    for name in others:
        hint = f" Use {_HABITS[name]}." if name in _HABITS else suggestion(name, known)
        raise ArgumentError(f"There is no argument {name!r}.{hint}")


@dataclass(frozen=True)
class FitOptions:
    """What to fit, and how."""

    inputs: Inputs
    family: Family
    refuse_missing: bool
    largest: bool
    penalty: Penalty | None
    tol: float
    max_passes: int | None
    constraints: Constraints = UNCONSTRAINED
    cov: str = "classical"

    @property
    def rule(self) -> StoppingRule:
        """A drift of twice `tol` moves a standard error by `tol`, or half that drift does
        where the dispersion moves too.
        """
        drift = self.tol * (1 if self.family.estimates_dispersion else 2)
        return StoppingRule(self.tol, min(max(drift, _LEAST_DRIFT), _MOST_DRIFT))

    def recorded(self, state: State) -> State:
        """A model that knows the rest of these options, so that it can be refitted."""
        arguments: dict[str, str | int | float | None] = {
            "missing": "error" if self.refuse_missing else "drop",
            "reference": "largest" if self.largest else "first",
            "tol": self.tol,
            "max_passes": self.max_passes and int(self.max_passes),
        }
        return replace(state, history=replace(state.history, arguments=arguments))


def _check_smooths(formula: Formula, family: Family, penalty: Penalty | None) -> None:
    """Refuse what a smooth cannot be combined with."""
    for name in (term.name for term in formula.terms if term.smooth):
        if penalty:
            raise FormulaError(
                f"{name} chooses its own penalty, so it cannot be fitted with penalty= or "
                "along a path. Leave the penalty out, or use cr(x, df=5)."
            )
        if formula.absorbed:
            effect = formula.absorbed[0].name
            raise FormulaError(
                f"{name} cannot be fitted beside absorbed effects. Write (1 | {effect}) or "
                f"C({effect}), or use cr(x, df=5)."
            )
        if family.columns[1] > 2 and not family.is_ordinal:
            raise FormulaError(
                f"{name} needs a family with one linear predictor, and {family.name} has "
                "one for each class. Use cr(x, df=5)."
            )


def _check_random(formula: Formula, family: Family, penalty: Penalty | None) -> None:
    """Refuse what a random effect cannot be combined with."""
    for name in (effect.group.name for effect in formula.random):
        if penalty:
            raise FormulaError(
                f"The random effect of {name} chooses its own penalty, so it cannot be "
                f"fitted with penalty= or along a path. Leave that out, or use C({name})."
            )
        if formula.absorbed:
            effect = formula.absorbed[0].name
            raise FormulaError(
                f"The random effect of {name} cannot be fitted beside absorbed effects. "
                f"Write (1 | {effect}) or C({effect})."
            )
        if family.columns[1] > 2 and not family.is_ordinal:
            raise FormulaError(
                "Random effects need a family with one linear predictor, and "
                f"{family.name} has one for each class. Use C({name}) with a Ridge penalty."
            )


def fit_options(
    formula: str,
    data: Any,
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
    weights: str | None = None,
    freq_weights: str | None = None,
    missing: str = "drop",
    cov: str = "classical",
    cluster: str | Sequence[str] | None = None,
    reference: str = "first",
    penalty: Penalty | None = None,
    tol: float = 1e-4,
    max_passes: int | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    fixed: Mapping[str, float] | None = None,
    aside: Sequence[str] = (),
) -> FitOptions:
    """Parse and check the arguments that `fit` and `fit_path` share.

    A `.` in the formula does not stand for the columns set `aside`.
    """
    if not isinstance(formula, str):
        raise FormulaError(
            "The formula comes first, as text: fastglm.fit('y ~ x + z', data)."
        )
    if not (isinstance(tol, Real) and 1e-10 <= tol < math.inf):
        raise ArgumentError(
            f"tol is in standard errors, from 1e-10 up, and not {tol!r}."
        )
    if max_passes is not None and not (
        isinstance(max_passes, Integral) and max_passes > 0
    ):
        raise ArgumentError(
            f"max_passes is a whole number above 0, and not {max_passes!r}."
        )
    if penalty is not None and not isinstance(penalty, Penalty):
        raise ArgumentError(
            "penalty is fastglm.Ridge(alpha), Lasso(alpha), "
            "ElasticNet(alpha, l1_ratio) or "
            f"GroupLasso(alpha), and not {penalty!r}."
        )
    kind = check_kind(cov)
    if penalty and (kind != "classical" or cluster):
        raise ArgumentError(
            "A penalised fit has no standard errors. Remove cov= and cluster=."
        )
    resolved = resolve(family, link)
    prior = named_expression("weights", weights, data)
    counts = named_expression("freq_weights", freq_weights, data)
    clusters = named_keys("cluster", cluster, data)
    available: tuple[str, ...] = ()
    if needs_columns(formula):
        names = column_names(data, index=False)
        used = [name for v in (prior, counts) if v for name in columns(v.expr)]
        taken = set(spellings([*used, *aside], names, "The data").values())
        available = tuple(name for name in names if name not in taken)
    parsed = parse_formula(formula, available)
    if parsed.endogenous:
        check_instrumented(parsed, resolved, penalty is not None)
        parsed = with_instruments(parsed)
    if parsed.absorbed and (penalty or resolved.columns[1] > 2):
        where = "under a penalty" if penalty else f"in the {resolved.name} family"
        raise FormulaError(
            f"Effects cannot be absorbed {where}. "
            f"Write them as terms, as in C({parsed.absorbed[0].name})"
            + (", and name them in the penalty's free=." if penalty else ".")
        )
    _check_smooths(parsed, resolved, penalty)
    _check_random(parsed, resolved, penalty)
    if penalty:
        penalty.term_weights(parsed)
    constraints = given_constraints(bounds, fixed)
    check_constrainable(parsed, resolved, constraints)
    return FitOptions(
        Inputs(parsed, resolved, prior, counts, clusters),
        resolved,
        choose("missing", missing, ("drop", "error")) == "error",
        choose("reference", reference, ("first", "largest")) == "largest",
        penalty,
        float(tol),
        max_passes,
        constraints,
        kind,
    )
