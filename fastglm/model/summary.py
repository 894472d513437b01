"""A fit at a glance, laid out as R's `summary.glm` is."""

import html
import math
import textwrap

import numpy as np

from fastglm.model import constraints, random_effects, smooth_tests, tables, thresholds
from fastglm.model.state import State

# Coefficients past this many are left to `table()`.
MOST_ROWS = 500
OVERDISPERSED = 2
_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))


def _number(value: float, digits: int = 5) -> str:
    if math.isnan(value):
        return "NA"
    return f"{value:,.1f}" if 1e4 <= abs(value) < 1e12 else f"{value:.{digits}g}"


def _p_value(p: float) -> str:
    return "<2e-16" if p < 2e-16 else _number(p, 3)


def _stars(p: float) -> str:
    return next((mark for bound, mark in _STARS if p < bound), "")


def _count(value: float) -> str:
    return "NA" if math.isnan(value) else f"{value:,.15g}"


def _aligned(rows: list[list[str]]) -> list[str]:
    """Names to the left and numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    sides = [str.ljust, *[str.rjust] * (len(widths) - 2), str.ljust]
    return [
        "  ".join(s(c, w) for s, c, w in zip(sides, row, widths)).rstrip()
        for row in rows
    ]


class Summary:
    """A model's summary, as text and as HTML."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __repr__(self) -> str:
        sections = (
            self.heading(),
            self._coefficients(),
            self._smooths(),
            self._random_effects(),
            self.measures(),
            self.notes(),
        )
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def __contains__(self, text: str) -> bool:
        return text in str(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Summary | str) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def heading(self) -> list[str]:
        """What was fitted, a line for each fact."""
        state = self._state
        inputs, covariance = state.design.layout.inputs, state.covariance
        formula = " ".join(state.design.formula.text.split())
        rows = _count(state.statistics.nobs) + "".join(
            f"; {n:,} dropped ({why})" for why, n in state.history.dropped.items()
        )
        instruments = ", ".join(term.name for term in inputs.formula.instruments)
        facts = {
            "Formula": formula if len(formula) < 1000 else f"{formula[:1000]} ...",
            "Family": f"{state.family}, {state.family.link} link",
            "Observations": rows,
            "Weights": inputs.weights and inputs.weights.name,
            "Frequencies": inputs.frequencies and inputs.frequencies.name,
            "Penalty": state.penalty,
            "Constraints": constraints.described(state.constraints),
            "Absorbed": ", ".join(
                f"{n} ({len(e):,} levels)"
                for n, e in tables.fixed_effects(state).items()
            ),
            "Instruments": instruments and f"{instruments} (two-stage least squares)",
            "Covariance": covariance and covariance.kind,
        }
        if state.design.layout.labelled and not state.several:
            failure, success = state.classes
            facts["Modelled"] = f"the probability of {success!r}, against {failure!r}"
        if covariance and covariance.clusters:
            keys = (
                f"{name} ({count:,} clusters)"
                for name, count in covariance.clusters.items()
            )
            facts["Covariance"] = f"{covariance.kind}, clustered by {', '.join(keys)}"
        return [f"{name + ':':<14}{value}" for name, value in facts.items() if value]

    def _coefficients(self) -> list[str]:
        state, table = self._state, tables.coefficients(self._state, 0.95)
        hidden = []
        if (
            state.penalty
            and len(table) > MOST_ROWS
            and (zeros := (table.estimate == 0).sum())
        ):
            table, hidden = table[table.estimate != 0], [f"({zeros:,} more are zero)"]
        if len(table) > MOST_ROWS:
            hidden.append(f"({len(table) - MOST_ROWS:,} more are in table())")
        letter = "t" if state.reference_df < math.inf else "z"
        rows = [
            ["", "Estimate", "Std. Error", f"{letter} value", f"Pr(>|{letter}|)", ""]
        ]
        shown = [*table[:MOST_ROWS].itertuples()]
        shown += thresholds.table(state).rename("Threshold {}".format).itertuples()
        for name, estimate, error, statistic, p, *_ in shown:
            label = f"{name[0]}: {name[1]}" if state.by_class else name
            cells = (
                _number(estimate),
                _number(error, 4),
                "NA" if np.isnan(statistic) else f"{statistic:.2f}",
            )
            rows.append([label, *cells, _p_value(p), _stars(p)])
        if state.covariance is None:
            return _aligned([[*row[:2], ""] for row in rows]) + hidden
        legend = "Signif. codes: *** 0.001, ** 0.01, * 0.05, . 0.1"
        return [*_aligned(rows), *hidden, "---", legend]

    def _smooths(self) -> list[str]:
        state = self._state
        if not state.smooths:
            return []
        statistic = "F" if state.reference_df < math.inf else "Chi.sq"
        rows = [["Smooth terms", "edf", "Ref.df", statistic, "p-value", ""]]
        for name, *values, p in smooth_tests.table(state).itertuples():
            cells = ("NA" if math.isnan(value) else f"{value:,.2f}" for value in values)
            rows.append([name, *cells, _p_value(p), _stars(p)])
        return _aligned(rows)

    def _random_effects(self) -> list[str]:
        if not self._state.random:
            return []
        table = random_effects.overview(self._state)
        head = ["Random effects", "Levels", "Variance", "Std.Dev.", "Mean credibility"]
        rows = [
            [name, _count(levels), _number(variance), _number(sd), f"{mean:.3f}", ""]
            for name, levels, variance, sd, mean in table.itertuples()
        ]
        return _aligned([[*head, ""], *rows])

    def _first_stage(self) -> list[str]:
        """The strength of the instruments, in a line for each endogenous column."""
        table, lines = tables.first_stage(self._state), []
        for name, f, df, df_resid, p, conditional in table[:MOST_ROWS].itertuples():
            lines.append(
                f"First stage:       {name}, F = {_number(f, 4)} on {df} and "
                f"{_count(df_resid)} degrees of freedom, p-value {_p_value(p)}"
            )
            if len(table) > 1:
                lines[-1] += f"   Conditional F = {_number(conditional, 4)}"
        return lines

    def measures(self) -> list[str]:
        """The deviances and the likelihood, if the model has them."""
        measures, history = self._state.statistics, self._state.history
        if math.isnan(measures.deviance):
            return []
        df = _count(round(measures.df_resid, 2))
        how = "estimated" if self._state.family.estimates_dispersion else "fixed"
        lines = [
            f"Dispersion:        {_number(measures.dispersion)} ({how})",
            f"Null deviance:     {_number(measures.null_deviance)}",
            f"Residual deviance: {_number(measures.deviance)} on {df} degrees of freedom",
        ]
        if self._state.family.quadratic:
            r2 = _number(measures.explained(measures.null_deviance), 4)
            lines.append(f"R-squared:         {r2}")
            if not math.isnan(within := measures.explained(measures.within_deviance)):
                lines[-1] += f"   Within: {_number(within, 4)}"
        if not math.isnan(measures.loglik):
            values = (
                _number(value)
                for value in (measures.loglik, measures.aic, measures.bic)
            )
            lines.append("Log-likelihood:    {}   AIC: {}   BIC: {}".format(*values))
        lines += self._first_stage()
        return [*lines, f"Passes: {history.passes}   Reads: {history.reads}"]

    def notes(self) -> list[str]:
        """The fit's warnings, and a note if the errors ignore overdispersion."""
        state = self._state
        notes = [f"Warning: {text}" for text in state.warnings]
        if active := constraints.active_names(state.design, state.held):
            listed = textwrap.shorten(", ".join(active), 1000, placeholder=" ...")
            notes.append(f"Held by constraints: {listed}.")
        notes += random_effects.bias_notes(state)
        pearson, covariance = state.statistics.pearson, state.covariance
        ignored = (
            covariance
            and covariance.kind == "classical"
            and state.statistics.dispersion == 1
        )
        if ignored and pearson > OVERDISPERSED:
            notes.append(
                f"Note: the Pearson dispersion is {pearson:.3g}, which the classical standard "
                "errors ignore, so they are too small. Use cov='HC1' or a quasi family."
            )
        return notes
