"""Tests of terms, and of one model against another."""

import math

import numpy as np
import pandas as pd
from scipy import special

from fastglm.errors import ArgumentError, DataError
from fastglm.model import smooth_tests
from fastglm.model.inference.nesting import outside
from fastglm.model.state import State
from fastglm.model.tables import require_covariance
from fastglm.solve.cholesky import factorise

# The relative error of two converged deviances, by which the larger model may seem worse.
DEVIANCE_SLACK = 1e-6


def wald_p_value(state: State, statistic: float, df: int) -> float:
    """By chi-square or, where the model's tests use t, by F for `statistic / df`."""
    if math.isinf(state.reference_df) or not df:
        return special.chdtrc(df, statistic)
    return special.fdtrc(df, state.reference_df, statistic / df)


def term_tests(state: State) -> pd.DataFrame:
    """See `Model.term_tests`. Columns without an estimate of their own are left out."""
    require_covariance(state, "term_tests")
    assert state.variances is not None
    terms = np.tile(state.design.columns.terms, state.predictor.family.predictors)
    rows = {}
    for at, term in enumerate(state.design.formula.terms):
        if term.smooth:
            columns = state.design.columns.indices[terms == at]
            for smooth in state.smooths:
                if np.isin(smooth.columns, columns).any():
                    rows[smooth.name] = smooth_tests.wald_test(state, smooth)
            continue
        own = np.flatnonzero((terms == at) & ~state.undefined & ~state.held.dependent)
        factor = factorise(state.variances[np.ix_(own, own)])
        b = state.estimates[own]
        # Fewer clusters than columns leave a covariance that cannot test them all.
        statistic = b @ factor.solve(b) if len(own) and factor.kept.all() else math.nan
        rows[term.name] = statistic, len(own), wald_p_value(state, statistic, len(own))
    table = pd.DataFrame.from_dict(
        rows, "index", columns=["statistic", "df", "p_value"]
    )
    return table.rename_axis("term")


def likelihood_ratio(one: State, other: State, assume_nested: bool) -> pd.Series:
    """See `Model.lr_test`."""
    if one.first_stage or other.first_stage:
        raise ArgumentError(
            "Two-stage least squares has no likelihood, so lr_test does not apply to it. "
            "Use term_tests()."
        )
    small, large = sorted((one, other), key=lambda state: state.statistics.parameters)
    _check_comparable(small, large)
    if not assume_nested and (lacking := outside(small.design, large.design)):
        raise ArgumentError(
            "The models may not be nested: as far as their terms show, the larger one "
            f"cannot reproduce {', '.join(lacking)}. If you know that it can, as when each "
            "town lies in one region, pass assume_nested=True. Otherwise compare their aic."
        )
    if not assume_nested:
        _check_constraints(small, large)
    few, many = small.statistics, large.statistics
    df, family = many.parameters - few.parameters, large.predictor.family
    # Deviances are comparable only under the same theta, precision or power.
    asked = large.design.layout.inputs.family
    estimated = asked is not None and (asked.auxiliary or asked.estimates_power)
    gain = 2 * (many.loglik - few.loglik) if estimated else few.deviance - many.deviance
    if df == 0:
        raise ArgumentError(
            "The models have equally many parameters, so neither is nested within the "
            "other. Compare their aic instead."
        )
    if gain < -DEVIANCE_SLACK * (abs(many.deviance) + many.dispersion):
        raise ArgumentError(
            "The models are not nested: the one with more parameters must fit at "
            "least as well. Compare their aic instead."
        )
    statistic = max(gain, 0) / (1.0 if estimated else many.dispersion)
    if estimated or not family.estimates_dispersion:
        return pd.Series(
            {"statistic": statistic, "df": df, "p_value": special.chdtrc(df, statistic)}
        )
    p_value = special.fdtrc(df, many.df_resid, statistic / df)
    values = {
        "statistic": statistic / df,
        "df": df,
        "df_resid": many.df_resid,
        "p_value": p_value,
    }
    return pd.Series(values)


def _check_constraints(small: State, large: State) -> None:
    """Refuse models whose constraints make the usual reference distribution wrong."""
    own, other = small.constraints, large.constraints
    if len(own.active) or len(other.active):
        raise ArgumentError(
            "A bound or monotone= is active, so the likelihood ratio is not chi-square. "
            "Compare their aic, or pass assume_nested=True to take those as equalities."
        )
    lacking = [
        name for name in other.fixed if other.fixed[name] != own.fixed.get(name, 0)
    ]
    freed = set(other.fixed) & set(small.design.columns.names) - set(own.fixed)
    if lacking or freed:
        raise ArgumentError(
            f"The models are not nested: the larger fixes {', '.join(lacking or freed)}, "
            "and the smaller does not fix it alike. Compare their aic instead."
        )


def _check_comparable(small: State, large: State) -> None:
    for state in (small, large):
        require_covariance(state, "a likelihood-ratio test")
        if state.smoothing:
            raise ArgumentError(
                "The likelihood ratio of models with smooths or random effects has no "
                "chi-square distribution. Use smooths or term_tests(), or compare their aic."
            )
    few, many = (state.design.layout.inputs for state in (small, large))
    if few.family != many.family:
        raise ArgumentError("The models must have the same family and link.")
    counts = small.statistics.nobs, large.statistics.nobs
    marks = [(s.history.fingerprint, _class_rows(s)) for s in (small, large)]
    if marks[0] != marks[1] or not math.isclose(*counts):
        raise DataError(
            "The models were fitted to different rows, responses or weights "
            f"({counts[0]:,.0f} and {counts[1]:,.0f} observations). Fit both to the "
            "same source, filtered to the rows that are complete for the larger."
        )


def _class_rows(state: State) -> list[float]:
    """The rows of each class of a labelled response, which the fingerprint omits."""
    design = state.design
    return design.factors[-1].rows.round(6).tolist() if design.layout.labelled else []
