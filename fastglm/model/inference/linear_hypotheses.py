"""Wald tests of linear hypotheses, written as equations in the coefficients' names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from fastglm.errors import ArgumentError, FormulaError, suggestion
from fastglm.expressions import Call, Column, Expr, Literal, parse, unparse
from fastglm.model.inference.hypotheses import wald_p_value
from fastglm.model.state import State
from fastglm.model.tables import require_covariance, wald_table
from fastglm.solve.cholesky import factorise

_QUOTED = r"`(?:[^`]|``)*`"
_EXAMPLE = 'as in "x + `g[T.b]` = 0"'


@dataclass(frozen=True)
class WaldTest:
    """The joint test of some hypotheses, and a `table` of each left side less its right.

    `statistic` is referred to chi-square or, where the model's tests use Student's t,
    `statistic / df` to F. Hypotheses that follow from the others add nothing to `df`.
    """

    statistic: float
    df: int
    p_value: float
    table: pd.DataFrame

    def __repr__(self) -> str:
        return (
            f"Wald test: statistic {self.statistic:.6g} on {self.df} df, "
            f"p = {self.p_value:.4g}\n{self.table}"
        )


def wald(state: State, hypotheses: Sequence[str], level: float) -> WaldTest:
    """See `Model.wald`."""
    require_covariance(state, "wald")
    assert state.variances is not None
    if len(hypotheses) == 1 and isinstance(hypotheses[0], list | tuple):
        hypotheses = hypotheses[0]
    if not hypotheses or not all(isinstance(text, str) for text in hypotheses):
        raise ArgumentError(f"wald takes one hypothesis or more, as text, {_EXAMPLE}.")
    places = _places(state)
    labels, rows = zip(*(e for h in hypotheses for e in _equations(h, places, state)))
    matrix = np.array(rows)
    used = np.flatnonzero(matrix[:, :-1].any(axis=0))
    for name in (
        name for name, at in places.items() if at in used[state.undefined[used]]
    ):
        raise ArgumentError(
            f"{name} is aliased or separated, so it has no estimate to test."
        )
    for name, at in places.items():
        if at in used and not state.errors[at] >= 0:
            raise ArgumentError(
                f"{name} has no standard error, so it cannot be tested."
            )
    weights = matrix[:, used]
    gaps = weights @ state.estimates[used] + matrix[:, -1]
    covariance = weights @ state.variances[np.ix_(used, used)] @ weights.T
    own = _independent(weights, matrix[:, -1])
    factor = factorise(covariance[np.ix_(own, own)])
    # Fewer clusters than hypotheses leave a covariance that cannot test them all.
    statistic = gaps[own] @ factor.solve(gaps[own]) if factor.kept.all() else np.nan
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(covariance.diagonal())
    index = pd.Index(labels, name="hypothesis")
    p_value = float(wald_p_value(state, statistic, len(own)))
    table = wald_table(state, gaps, errors, level, index)
    return WaldTest(float(statistic), len(own), p_value, table)


def _places(state: State) -> dict[str, int]:
    """Where each coefficient stands, by its name, or by `class:name` if classes have own."""
    names = state.design.columns.names
    if state.by_class:
        names = [f"{label}:{name}" for label in state.predictor_names for name in names]
    return {names[at]: at for at in np.arange(len(names))[state.shown].tolist()}


def _equations(
    text: str, places: dict[str, int], state: State
) -> list[tuple[str, np.ndarray]]:
    """Each equation of `a = b = c`: its text, and its left side less its right, as a
    multiplier for each coefficient and then a constant. A lone side equals zero.
    """
    odd = sorted((n for n in places if not n.isidentifier() and n in text), key=len)
    bare = "|".join([_QUOTED, *(rf"(?<![\w.]){re.escape(n)}(?!\w)" for n in odd[::-1])])
    quoted = re.sub(
        bare, lambda m: m[0] if m[0][0] == "`" else unparse(Column(m[0])), text
    )
    hidden = re.sub(_QUOTED, lambda m: "_" * len(m[0]), quoted)
    if re.search(r"[<>!]", hidden):
        raise FormulaError(
            f"A hypothesis is an equation, {_EXAMPLE}, and not {text!r}."
        )
    signs = [end for sign in re.finditer("==?", hidden) for end in sign.span()]
    ends = [0, *signs, len(quoted)]
    sides = [quoted[a:b].strip() for a, b in zip(ends[::2], ends[1::2])]
    found = []
    for left, right in pairwise(sides if signs else [*sides, "0"]):
        with np.errstate(all="ignore"):
            one, other = (
                _linear(parse(s), places, len(state.indices)) for s in (left, right)
            )
            row = one - other
        if not row[:-1].any():
            raise FormulaError(
                f"The hypothesis {text!r} names no coefficient, or they cancel. Write it "
                f"{_EXAMPLE}."
            )
        if not np.isfinite(row).all():
            raise FormulaError(
                f"The hypothesis {text!r} has a number that is not finite."
            )
        found.append((text if len(sides) < 3 else f"{left} = {right}", row))
    return found


def _linear(expr: Expr, places: dict[str, int], size: int) -> np.ndarray:
    """An expression as a multiplier for each of `size` coefficients, and then a constant."""
    row = np.zeros(size + 1)
    match expr:
        case Literal(int() | float() as number):
            row[-1] = number
            return row
        case Column(name) if name in places:
            row[places[name]] = 1
            return row
        case Column(name):
            listed = f" The model's start with {', '.join(map(repr, [*places][:6]))}."
            raise FormulaError(
                f"There is no coefficient {name!r}.{suggestion(name, places) or listed}"
            )
        case Call("neg", (operand,)):
            return -_linear(operand, places, size)
        case Call("+" | "-" | "*" | "/" as sign, (left, right)):
            a, b = _linear(left, places, size), _linear(right, places, size)
            if sign in "+-":
                return a + b if sign == "+" else a - b
            if not b[:-1].any():
                return a * b[-1] if sign == "*" else a / b[-1]
            if sign == "*" and not a[:-1].any():
                return a[-1] * b
    raise FormulaError(
        f"{unparse(expr)} is no coefficient, and is not linear in them. Add coefficients, "
        f"or multiply them by numbers, {_EXAMPLE}."
    )


def _independent(weights: np.ndarray, constants: np.ndarray) -> np.ndarray:
    """The hypotheses that do not follow from earlier ones. None may contradict those."""
    lengths = np.linalg.norm(weights, axis=1, keepdims=True)
    rows, ends = weights / lengths, constants / lengths[:, 0]
    kept = factorise(rows @ rows.T).kept
    if not kept.all():
        solution = np.linalg.lstsq(rows[kept], ends[kept])[0]
        if not np.allclose(rows @ solution, ends, atol=1e-9 * np.abs(ends).max()):
            raise ArgumentError(
                "These hypotheses contradict each other. Leave one out."
            )
    return np.flatnonzero(kept)
