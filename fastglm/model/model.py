"""`Model`: what a fit returns."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fastglm.errors import choose
from fastglm.families import Family
from fastglm.files import check_output
from fastglm.model import scoring
from fastglm.model.constraints import active_names
from fastglm.model.state import State

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from fastglm.model.checking.evaluation import Evaluation
    from fastglm.model.inference.linear_hypotheses import WaldTest
    from fastglm.model.rating.table import RatingTable
    from fastglm.model.summary import Summary
    from fastglm.solve.penalties import Penalty

# Attributes of other libraries' results, and ours.
_HABITS = {
    "params": "coef",
    "coef_": "coef",
    "coefficients": "coef",
    "intercept_": "coef['Intercept']",
    "bse": "std_errors",
    "se": "std_errors",
    "pvalues": "table()['p_value']",
    "tvalues": "table()['statistic']",
    "conf_int": "table(level)",
    "confint": "table(level)",
    "tidy": "table()",
    "coef_table": "table()",
    "cov_params": "cov",
    "vcov": "cov",
    "llf": "loglik",
    "scale": "dispersion",
    "fittedvalues": "predict(data)",
    "predict_proba": "predict(data)",
    "ranef": "random_effects",
    "cov_re": "variances",
    "fixef": "fixed_effects",
    "rsquared": "r2",
    "iplot": "plot_coefficients(term)",
    "get_margeff": "marginal_effects(data)",
    "n_iter_": "passes",
    "fit": "fastglm.fit(formula, data), which returns the model already fitted",
}


def _count(value: float) -> float:
    return int(value) if value.is_integer() else value


class Model:
    """A fitted generalised linear model. It holds no rows.

    Examples
    --------
    >>> import fastglm, pandas as pd
    >>> data = pd.DataFrame({"y": [1.0, 3.0, 2.0, 6.0], "x": [0, 1, 2, 3]})
    >>> fastglm.fit("y ~ x", data).coef.round(2).to_dict()
    {'Intercept': 0.9, 'x': 1.4}
    """

    def __init__(self, state: State) -> None:
        self.state = state

    def __getattr__(self, name: str) -> Any:
        hint = f" Use {_HABITS[name]}." if name in _HABITS else ""
        raise AttributeError(f"A fastglm Model has no {name!r}.{hint}")

    def __repr__(self) -> str:
        return f"<fastglm.Model {self.formula!r}, {self.family}, {self.nobs:,} rows>"

    # What was fitted

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self.state.design.formula.text

    @property
    def family(self) -> Family:
        """The family, with its `link` and any estimated `theta`, `precision` or `power`."""
        return self.state.family

    @property
    def classes(self) -> list[Any]:
        """The classes of a binomial, multinomial, ordinal or Dirichlet response, in order."""
        return list(self.state.classes)

    @property
    def penalty(self) -> "Penalty | None":
        """The penalty of the fit, with its `alpha`, or None."""
        return self.state.penalty

    # Estimates

    @cached_property
    def coef(self) -> "pd.Series | pd.DataFrame":
        """The estimates by column name, with a column for each class that has its own."""
        from fastglm.model import tables

        return tables.by_column(self.state, self.state.estimates)

    @cached_property
    def std_errors(self) -> "pd.Series | pd.DataFrame":
        """The standard errors, shaped like `coef`; NaN in a penalised fit."""
        from fastglm.model import tables

        return tables.by_column(self.state, self.state.errors)

    @property
    def cov(self) -> "pd.DataFrame":
        """The covariance of the estimates."""
        from fastglm.model import tables

        return tables.covariance(self.state)

    @property
    def thresholds(self) -> "pd.DataFrame":
        """An ordinal model's thresholds between classes, with the columns of `table()`."""
        from fastglm.model import thresholds

        return thresholds.table(self.state)

    @property
    def smooths(self) -> "pd.DataFrame":
        """Each smooth's effective degrees of freedom, and the test that it is zero.

        `statistic` is a chi-square on `df`, or an F where `table()` uses Student's t.
        """
        from fastglm.model import smooth_tests

        return smooth_tests.table(self.state)

    @property
    def variances(self) -> "pd.Series":
        """The random effects' variances: `g` for `(1 | g)`, `x | g` for `(0 + x | g)`."""
        from fastglm.model import random_effects

        return random_effects.variances(self.state)

    @cached_property
    def random_effects(self) -> "dict[str, pd.DataFrame]":
        """For each of `variances`, a table with a row for each level.

        It has the `estimate` and its `std_error`, the level's `rows` and `exposure`, and
        its `credibility`: the weight of its own rows against the mean of all levels.
        """
        from fastglm.model import random_effects

        return random_effects.by_level(self.state)

    @property
    def fixed_effects(self) -> "dict[str, pd.Series]":
        """Each absorbed factor's effects. Those after the first start at zero."""
        from fastglm.model import tables

        return tables.fixed_effects(self.state)

    @property
    def first_stage(self) -> "pd.DataFrame":
        """The F test of the instruments for each endogenous column, under the model's covariance.

        `conditional` is Sanderson and Windmeijer's F, given the other endogenous columns.
        The table is empty for a model without instruments.
        """
        from fastglm.model import tables

        return tables.first_stage(self.state)

    @property
    def aliased(self) -> list[str]:
        """The columns that earlier ones make redundant. Their estimates are NaN."""
        return self.state.design.names_at(self.state.aliased)

    @property
    def separated(self) -> list[str]:
        """The columns without a finite estimate."""
        return self.state.design.names_at(list(self.state.separated))

    @property
    def active(self) -> list[str]:
        """The coefficients that are fixed, at a bound or held by `monotone=`.

        A smooth is listed by its term. Standard errors take these constraints as equalities.
        """
        return active_names(self.state.design, self.state.held)

    # Measures

    @property
    def deviance(self) -> float:
        """The residual deviance; `-2 * loglik` for the ordinal, beta and Dirichlet families."""
        return self.state.statistics.deviance

    @property
    def null_deviance(self) -> float:
        """The deviance of the intercept and the offset alone."""
        return self.state.statistics.null_deviance

    @property
    def r2(self) -> float:
        """`1 - deviance / null_deviance`, which is R² in least squares.

        It is NaN for the beta and Dirichlet families, whose deviance can be negative.
        """
        measures, family = self.state.statistics, self.family
        bounded = family.saturates or family.is_ordinal
        return measures.explained(measures.null_deviance) if bounded else float("nan")

    @property
    def r2_within(self) -> float:
        """R² against the absorbed effects alone; NaN without them, or outside least squares."""
        return self.state.statistics.explained(self.state.statistics.within_deviance)

    @property
    def loglik(self) -> float:
        """The log-likelihood; NaN where the family has none."""
        return self.state.statistics.loglik

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self.state.statistics.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return self.state.statistics.bic

    @property
    def dispersion(self) -> float:
        """Pearson's estimate where the family has one, and otherwise 1."""
        return self.state.statistics.dispersion

    @property
    def nobs(self) -> float:
        """The rows fitted, each counted by its frequency weight."""
        return _count(float(self.state.statistics.nobs))

    @property
    def df_resid(self) -> float:
        """The residual degrees of freedom."""
        return _count(float(self.state.statistics.df_resid))

    # How the fit went

    @property
    def dropped(self) -> dict[str, int]:
        """The rows left out, by reason."""
        return dict(self.state.history.dropped)

    @property
    def warnings(self) -> list[str]:
        """The fit's warnings."""
        return self.state.warnings

    @property
    def passes(self) -> int:
        """The sweeps over all the rows, after the survey."""
        return self.state.history.passes

    @property
    def hessian_passes(self) -> int:
        """Those of the passes that summed the whole Hessian."""
        return self.state.history.hessian_passes

    @property
    def reads(self) -> int:
        """The times that the source was decoded, the survey included."""
        return self.state.history.reads

    # Inference

    def summary(self) -> "Summary":
        """The fit at a glance, to print or to show in a notebook."""
        from fastglm.model.summary import Summary

        return Summary(self.state)

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Each estimate with its standard error, test and confidence interval."""
        from fastglm.model import tables

        return tables.coefficients(self.state, level)

    def relativities(self, level: float = 0.95) -> "pd.DataFrame":
        """Each level of each factor, with its exponentiated estimate, rows and exposure."""
        from fastglm.model import tables

        return tables.relativities(self.state, level)

    def rating_table(
        self, grid: Mapping[str, Any] | None = None, level: float = 0.95
    ) -> "RatingTable":
        """Under a log link, a base rate and tables whose product is `predict(offset=False)`.

        A number is listed at the values that `grid` gives for its column, or else at those
        fitted, if they were at most 1,000.
        """
        from fastglm.model.rating import table

        return table.rating_table(self.state, grid, level)

    def term_tests(self) -> "pd.DataFrame":
        """The Wald test that all of a term's coefficients are zero.

        `statistic` is referred to chi-square or, where `table()` uses Student's t,
        `statistic / df` to F with the same denominator.
        """
        from fastglm.model.inference import hypotheses

        return hypotheses.term_tests(self.state)

    def wald(self, *hypotheses: str, level: float = 0.95) -> "WaldTest":
        """Test linear hypotheses about the coefficients, such as ``"x + `g[T.b]` = 0"``.

        The result has the joint `statistic`, `df` and `p_value`, as `term_tests` has, and
        a `table` of each left side less its right.
        """
        from fastglm.model.inference import linear_hypotheses

        return linear_hypotheses.wald(self.state, hypotheses, level)

    def lr_test(self, other: "Model", *, assume_nested: bool = False) -> "pd.Series":
        """The likelihood-ratio test against a nested model, fitted to the same rows.

        Where the dispersion is estimated, it is an F test. Models whose terms do not
        show that they are nested are refused, unless `assume_nested` vouches for them.
        """
        from fastglm.model.inference import hypotheses

        return hypotheses.likelihood_ratio(self.state, other.state, assume_nested)

    def with_cov(
        self,
        data: Any,
        cov: str = "classical",
        cluster: str | Sequence[str] | None = None,
        *,
        memory: int | str | None = None,
    ) -> "Model":
        """The same estimates with another covariance, from the data that was fitted."""
        from fastglm.fitting.both_stages import with_both_stages
        from fastglm.model.inference.recovariance import with_cov

        return Model(with_cov(self.state, data, cov, cluster, memory, with_both_stages))

    def marginal_effects(
        self,
        data: Any,
        level: float = 0.95,
        unseen: str = "error",
        *,
        memory: int | str | None = None,
    ) -> "pd.DataFrame":
        """Average effects on the response: a slope for a number, a contrast for a level."""
        from fastglm.model.inference import margins

        return margins.marginal_effects(self.state, data, level, unseen, memory)

    # Refitting. These alone call up into `fitting`, which makes models.

    def update(self, change: str | None, data: Any, **options: Any) -> "Model":
        """Fit again with the same options, starting from this model.

        Parameters
        ----------
        change
            Terms to add and remove, as in `"+ fuel - brand"`; a whole formula, in which a
            `.` stands for the same side of this one; or None for new rows alone.
        options
            Any of `fit`'s, in place of this model's own.
        """
        from fastglm.fitting import refits

        return Model(refits.update(self.state, change, data, options))

    def drop1(
        self,
        data: Any,
        *,
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> "pd.DataFrame":
        """Refit without each term that no interaction contains, on the rows fitted.

        The table has `df`, `deviance`, `aic`, `statistic` and `p_value` by term, after the
        line `<none>` for this model. The test is that of the likelihood ratio, or F
        where the dispersion is estimated, as in R's `drop1`.
        """
        from fastglm.fitting import refits

        return refits.drop1(self.state, data, memory, progress)

    def add1(
        self,
        data: Any,
        terms: str | Sequence[str],
        *,
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> "pd.DataFrame":
        """Refit with each of some more terms. The table is that of `drop1`."""
        from fastglm.fitting import refits

        return refits.add1(self.state, data, terms, memory, progress)

    # Prediction

    def predict(
        self,
        data: Any,
        kind: str = "response",
        unseen: str = "error",
        offset: bool = True,
        *,
        memory: int | str | None = None,
    ) -> Any:
        """A prediction for each row of `data`, in order; NaN where an input is missing.

        Parameters
        ----------
        kind
            `"response"` for the mean, `"link"` for the linear predictor, or `"class"`:
            an array. `"terms"` gives a DataFrame with the `Intercept`, each term and the
            `offset`, which add up to the linear predictor.
            `"pearson"` and `"deviance"` give residuals, and need the response too.
        unseen
            For a level that the fit did not see, or a row whose prediction it does not
            determine: `"error"`, `"nan"` or `"reference"`.
        offset
            Whether to add the offset. Without it, a rate is per unit of exposure.
        memory
            The budget for reading, as in `fit`. The result is held in memory besides.
        """
        if choose("kind", kind, (*scoring.KINDS, "terms")) == "terms":
            from fastglm.model import contributions

            return contributions.predict_terms(self.state, data, unseen, offset, memory)
        return scoring.predict(self.state, data, kind, unseen, offset, memory)

    def predict_interval(
        self,
        data: Any,
        level: float = 0.95,
        unseen: str = "error",
        offset: bool = True,
        *,
        memory: int | str | None = None,
    ) -> "pd.DataFrame":
        """The `mean` of each row, with a confidence interval built on the link scale."""
        from fastglm.model.inference import intervals

        return intervals.predict_interval(
            self.state, data, level, unseen, offset, memory
        )

    def predict_to(
        self,
        data: Any,
        out: str | os.PathLike[str],
        keep: Sequence[str] = (),
        name: str = "prediction",
        overwrite: bool = False,
        *,
        kind: str = "response",
        unseen: str = "error",
        offset: bool = True,
        storage_options: dict[str, Any] | None = None,
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> dict[str, int]:
        """Stream the predictions, and the columns in `keep`, to a Parquet folder or URL.

        `_SUCCESS` is written last. Returns the counts of `rows`, `missing` and `unseen`,
        and of any that lie `outside` the fitted range of a spline or polynomial.
        """
        from fastglm.model.output import writing

        return writing.predict_to(
            writing.OneModel(self.state, kind, unseen, offset),
            data,
            out,
            keep,
            name,
            overwrite,
            storage_options,
            memory,
            progress,
        )

    def evaluate(
        self,
        data: Any,
        by: Sequence[str | tuple[str, ...]] = (),
        *,
        unseen: str = "error",
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> "Evaluation":
        """Out of core: `metrics`, `lift`, `calibration`, and actual against expected `by`.

        Each item of `by` is a column, an expression, `cut()` or `qcut()`, or a tuple of
        those for a table of their combinations.
        """
        from fastglm.model.checking import evaluation

        return evaluation.evaluate(self.state, data, by, unseen, memory, progress)

    def report(
        self,
        data: Any,
        path: str | os.PathLike[str],
        by: Sequence[str | tuple[str, ...]] = (),
        *,
        title: str = "Model report",
        unseen: str = "error",
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> None:
        """Write one self-contained HTML file: the summary, effects, lift and calibration."""
        from fastglm.model.checking import evaluation, report

        check_output(path, "report", data)
        results = evaluation.evaluate(
            self.state, data, by, unseen, memory, progress, True
        )
        report.write(self.state, results, data, path, title)

    def plot_effects(
        self,
        data: Any = None,
        *,
        unseen: str = "error",
        memory: int | str | None = None,
    ) -> "dict[str, Figure]":
        """A matplotlib figure of each variable's effect or interaction, by its name.

        `data` gives each number its range and exposure. Without it, only factors and
        splines are drawn.
        """
        from fastglm.model.checking import effect_plots, evaluation

        if data is None:
            return effect_plots.effects(self.state, {})
        results = evaluation.evaluate(
            self.state, data, (), unseen, memory, profiles=True
        )
        return effect_plots.effects(self.state, results.profiles)

    def plot_coefficients(
        self, term: str | None = None, level: float = 0.95
    ) -> "Figure":
        """An event study's figure: estimates and intervals along the levels of a term.

        `term` is as the formula has it, or its factor's column, and may be left out if
        only one term has levels. The reference stands at zero, on the link's scale. A
        second factor gives a series for each of its levels.
        """
        from fastglm.model.checking import coefficients

        return coefficients.plot_coefficients(self.state, term, level)

    def to_sql(
        self, dialect: str = "duckdb", unseen: str = "error", offset: bool = True
    ) -> str | dict[Any, str]:
        """An SQL expression for the prediction, or one for each class.

        Without the `offset` it is the rate, and uses none of the offset's columns.
        """
        from fastglm.model.output import sql

        return sql.to_sql(self.state, dialect, unseen, offset)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, whole or not at all. `fastglm.load` reads it."""
        from fastglm.model.storage import saving

        saving.save(self.state, path)
