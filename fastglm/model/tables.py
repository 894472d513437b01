"""A model's estimates as pandas tables."""

from numbers import Real

import numpy as np
import pandas as pd
from scipy import special

from fastglm.design.levels import Factor
from fastglm.design.matrix import Product
from fastglm.errors import ArgumentError, Error
from fastglm.model.state import State
from fastglm.solve.covariance import Covariance
from fastglm.solve.first_stage import FirstStage


def require_covariance(state: State, purpose: str) -> Covariance:
    """The covariance, or an error that says why there is none."""
    if state.covariance is None:
        kind = "penalised" if state.penalty else "naive Bayes"
        raise Error(f"A {kind} model has no standard errors, which {purpose} needs.")
    return state.covariance


def critical_value(state: State, level: float) -> float:
    """How many standard errors a two-sided interval reaches."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ArgumentError(
            f"level lies between 0 and 1, such as 0.95, and not {level!r}."
        )
    return float(special.stdtrit(state.reference_df, (1 + level) / 2))


def wald_table(
    state: State,
    estimates: np.ndarray,
    errors: np.ndarray,
    level: float,
    index: pd.Index,
) -> pd.DataFrame:
    """Estimates with their tests and intervals, by the model's reference distribution."""
    reach = critical_value(state, level) * errors
    with np.errstate(all="ignore"):
        statistic = estimates / errors
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "statistic": statistic,
        "p_value": 2 * special.stdtr(state.reference_df, -np.abs(statistic)),
        "lower": estimates - reach,
        "upper": estimates + reach,
    }
    return pd.DataFrame(columns, index)


def _index(state: State) -> pd.Index:
    names = state.design.columns.names
    if not state.by_class:
        return pd.Index(names)[state.shown]
    return pd.MultiIndex.from_product(
        [state.predictor_names, names], names=["class", "column"]
    )


def by_column(state: State, values: np.ndarray) -> pd.Series | pd.DataFrame:
    """A value for each named coefficient."""
    if not state.by_class:
        return pd.Series(values[state.shown], _index(state), copy=True)
    classes = state.predictor_names
    return pd.DataFrame(
        values.reshape(len(classes), -1).T,
        state.design.columns.names,
        classes,
        copy=True,
    )


def covariance(state: State) -> pd.DataFrame:
    """See `Model.cov`."""
    require_covariance(state, "cov")
    assert state.variances is not None
    matrix = state.variances[np.ix_(state.shown, state.shown)]
    return pd.DataFrame(matrix, _index(state), _index(state), copy=True)


def coefficients(state: State, level: float) -> pd.DataFrame:
    """See `Model.table`."""
    estimates, errors = state.estimates[state.shown], state.errors[state.shown]
    return wald_table(state, estimates, errors, level, _index(state))


def first_stage(state: State) -> pd.DataFrame:
    """See `Model.first_stage`."""
    tests = state.first_stage or FirstStage((), (), (), 0, np.nan)
    statistic = np.array(tests.statistic, float)
    columns = {
        "statistic": statistic,
        "df": tests.instruments,
        "df_resid": tests.df,
        "p_value": special.fdtrc(tests.instruments, tests.df, statistic),
        "conditional": np.array(tests.conditional, float),
    }
    return pd.DataFrame(columns, pd.Index(tests.columns, name="endogenous"))


def relativities(state: State, level: float) -> pd.DataFrame:
    """See `Model.relativities`. It covers the factors that are terms of their own."""
    design, reach = state.design, critical_value(state, level)
    # A level without a coefficient is the reference, which is exactly 1.
    values = np.zeros((2, state.predictor.coefficients.size))
    values[:, state.indices] = state.estimates, state.errors
    parts = []
    for predictor, (estimates, errors) in enumerate(
        zip(*values.reshape(2, -1, design.width))
    ):
        for product in design.products:
            if len(product.piece) == 1 and product.indicator:
                part = _levels(
                    design.factors[product.factors[0]],
                    product,
                    estimates,
                    errors * reach,
                )
                parts.append(
                    part.assign(**{"class": state.predictor_names[predictor]})
                    if state.by_class
                    else part
                )
    names = ["term", "level", "relativity", "lower", "upper", "rows", "exposure"]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=names)


def _levels(
    factor: Factor, product: Product, estimates: np.ndarray, reach: np.ndarray
) -> pd.DataFrame:
    estimates, reach = estimates[product.span], reach[product.span]
    whole = (factor.rows == np.rint(factor.rows)).all()
    with np.errstate(over="ignore"):
        return pd.DataFrame(
            {
                "term": factor.variable.name,
                "level": factor.names,
                "relativity": np.exp(estimates),
                "lower": np.exp(estimates - reach),
                "upper": np.exp(estimates + reach),
                "rows": factor.rows.astype(int) if whole else factor.rows,
                "exposure": factor.exposure,
            }
        )


def fixed_effects(state: State) -> dict[str, pd.Series]:
    """See `Model.fixed_effects`. The first factor takes the constant."""
    design, (plain,) = state.design, state.plain[:1]
    effects, constant = {}, plain[0]
    joint = {key.name for key in design.formula.absorbed if len(key.parts) > 1}
    intercepts = [product for product in design.absorbed if product.indicator]
    for product in reversed(design.absorbed):
        factor, name = design.factors[product.factors[0]], design.effect_name(product)
        is_joint = factor.variable.name in joint
        index = factor.names if is_joint else factor.labels.to_pylist()
        effects[name] = pd.Series(plain[product.span], index, name=name).dropna()
        if product.indicator:
            shift = -constant if product is intercepts[0] else effects[name].iloc[0]
            effects[name], constant = effects[name] - shift, constant + shift
    return dict(reversed(effects.items()))
