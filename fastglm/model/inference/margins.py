"""Average marginal effects on the response, with errors by the delta method.

The pass sums each effect and its gradient by the coefficients of the plain columns. A
level moves only its own section of the design, so the rest is evaluated once.
"""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fastglm.design.formula import Variable
from fastglm.design.layout import BINNED, Inputs
from fastglm.design.levels import encode
from fastglm.design.reading import binned
from fastglm.design.rows import Rows
from fastglm.engine import Engine, Scan
from fastglm.errors import DataError, FitWarning
from fastglm.expressions import evaluate, numbers
from fastglm.expressions.arrays import wrap
from fastglm.families import Family
from fastglm.families.base import RECESSION_THRESHOLD
from fastglm.kernels.block import Block, add_transposed, product
from fastglm.model.caveats import warn_about_rows
from fastglm.model.delta import delta_errors
from fastglm.model.inference.changes import Contrast, Section, Slope, changes
from fastglm.model.inference.slopes import ONE
from fastglm.model.scoring import Scorer, open_scorer
from fastglm.model.state import State
from fastglm.model.tables import critical_value, wald_table
from fastglm.passes.sweep import Sums, combine, view_rows
from fastglm.sources import Batch

# Two rows that the fit determines differ by at most this along `State.null_space`.
_DETERMINED = 2
# A predictor's derivative along a limit that is below this is rounding.
_LIMIT_ROUNDING = 1e-9 * RECESSION_THRESHOLD
# A standard deviation below this share of the mean is lost in the sums of squares.
_CONSTANT = 1e-7


@dataclass(frozen=True, eq=False)
class _Plan:
    """What the pass needs, with all coefficients for the plain columns.

    `stack` has the fitted coefficients, and under them those of each limit. `aliased` holds
    the indices of columns, and `gradients` says whether standard errors are wanted.
    """

    scorer: Scorer
    family: Family
    changes: Sequence[Slope | Contrast]
    stack: np.ndarray
    null_space: np.ndarray
    classes: int
    aliased: np.ndarray
    gradients: bool


def _section_product(section: Section, block: Block, rows: np.ndarray) -> np.ndarray:
    """A section's block times its part of each row of coefficients."""
    if not len(rows):
        return np.zeros((0, block.rows))
    return product(block, np.c_[np.zeros(len(rows)), rows[:, section.indices]])


def _accumulate(block: Block, vectors: np.ndarray) -> np.ndarray:
    """`X'r` for each class, and each parameter of the mean's Jacobian."""
    out = np.zeros((*vectors.shape[:2], block.width))
    add_transposed(block, vectors.reshape(-1, block.rows), out.reshape(-1, block.width))
    return out


class _View:
    """Some rows at the fitted coefficients, and their share of each effect.

    Under a change's number `n`, the sums hold each level's `value` and `gradient`,
    whether the fit leaves it `undetermined`, and whether it moves along a `limit`.
    """

    def __init__(
        self,
        plan: _Plan,
        rows: Rows,
        table: pa.RecordBatch,
        known: dict[int, np.ndarray],
    ) -> None:
        self.plan, self.table, self.known = plan, table, known
        self.design, self.layout = plan.scorer.design, plan.scorer.layout
        self.family, weight = plan.family, self.layout.weight(rows)
        self.weight = np.ones(len(rows)) if weight is None else weight
        self.offset, self.block = (
            self.layout.offset(rows),
            self.design.block(rows, known),
        )
        self.linear = product(self.block, plan.stack)
        window = rows.window
        matrix = np.vstack(
            [rows.matrix(slice(0, self.layout.height)), np.ones(len(rows))]
        )
        codes = rows.codes[:, window].copy()
        self.rows = Rows(matrix, codes, rows.keys[:, window], 0, len(rows))
        self.eta, self.mean, self.jacobian = self._means(self.linear, self.offset)

    def _means(
        self, linear: np.ndarray, offset: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The predictors, the means, and the means' weighted derivatives."""
        eta, *moves = linear.reshape(-1, self.family.predictors, linear.shape[1])
        eta = eta if offset is None else eta + offset
        for move in moves:
            eta = self.family.at_limit(eta, move)
        mean = self.family.mean(eta)
        return eta, mean, self.family.mean_jacobian(eta) * self.weight

    def _part(
        self, section: Section, rows: Rows, known: dict[int, np.ndarray]
    ) -> tuple[Block, np.ndarray]:
        """A section's block, and its share of the linear predictors."""
        block = section.block(rows, known)
        return block, _section_product(section, block, self.plan.stack)

    def _null_part(self, section: Section, block: Block) -> np.ndarray:
        """A section's share of each row's move along the null space."""
        return _section_product(section, block, self.plan.null_space)

    def _uses_aliased(self, section: Section, block: Block, weight: np.ndarray) -> bool:
        """Whether some row has a value in an aliased column of the section."""
        lost = np.isin(section.indices, self.plan.aliased)
        if not lost.any():
            return False
        return bool((product(block, np.r_[0.0, lost][None]) * weight).any())

    def _record(self, sums: Sums, n: int, size: int, at: Any, **values: Any) -> None:
        plan = self.plan
        parameters = self.jacobian.shape[1]
        shapes = {
            "value": (plan.classes,),
            "gradient": (plan.classes, parameters, self.design.width),
        }
        for name, value in values.items():
            sums.zeros(f"{name} {n}", (size, *shapes.get(name, ())))[at] += value

    def add_slope(self, sums: Sums, n: int, slope: Slope) -> None:
        """The mean's derivative is its Jacobian times that of the predictors."""
        count, parts = self.family.predictors, []
        derivative, undetermined = np.zeros(self.linear.shape), False
        along_null = np.zeros((len(self.plan.null_space), len(self.rows)))
        for expr, section in slope.chain:
            inner = 1.0 if expr == ONE else numbers(evaluate(expr, self.table))
            block, part = self._part(section, self.rows, self.known)
            derivative += np.where(part == 0, 0, part * inner)
            along_null += self._null_part(section, block) * inner
            undetermined |= self._uses_aliased(section, block, self.weight * inner)
            parts.append((section, block, inner))
        for expr in slope.offsets:
            derivative[:count] += numbers(evaluate(expr, self.table))
        of_eta, of_limits = derivative[:count], derivative[count:]
        # Along a limit the mean is a step, and has no slope.
        undetermined |= bool(np.abs(of_limits).max(initial=0) > _LIMIT_ROUNDING)
        value = np.einsum("kjr,jr->k", self.jacobian[:, :count], of_eta)
        self._record(sums, n, 1, 0, value=value, undetermined=undetermined, limit=0)
        if len(along_null):
            x = np.nan_to_num(numbers(evaluate(slope.expr, self.table)))
            moments = np.array([x, x * x, (along_null**2).max(axis=0)]) @ self.weight
            sums.add(f"moments {n}", moments)
        if self.plan.gradients:
            second = self.family.mean_hessian_product(self.eta, of_eta) * self.weight
            gradient = _accumulate(self.block, second)
            for section, block, inner in parts:
                direct = _accumulate(block, self.jacobian[:, :count] * inner)
                gradient[:, :count, section.indices] += direct[..., 1:]
            self._record(sums, n, 1, 0, gradient=gradient)

    def add_contrast(self, sums: Sums, n: int, contrast: Contrast) -> None:
        """The sum of the means with every row at each level in turn."""
        section, size = contrast.section, len(contrast.levels)
        block, part = self._part(section, self.rows, self.known)
        rest, origin = self.linear - part, self._null_part(section, block)
        alone = not contrast.others and section.width == 1 + size
        simple = len(rest) == len(self.mean) == 1 and section.chosen[0].indicator
        if alone and simple and self.family.link in ("log", "identity"):
            self._add_factored(sums, n, contrast, rest, origin)
            return
        rows, count = self.rows.take(np.arange(len(self.rows))), self.family.predictors
        known = {at: mask for at, mask in self.known.items() if at != contrast.factor}
        for level in sorted(range(size), key=lambda at: at != contrast.reference):
            self._set(rows, contrast, level)
            block, part = self._part(section, rows, known)
            _, mean, jacobian = self._means(rest + part, self.layout.offset(rows))
            along_null = self._null_part(section, block)
            if level == contrast.reference:
                base = part[count:]
                # Under the identity link, only the difference must be determined.
                origin = along_null if self.family.link == "identity" else origin
            left_span = (np.abs(along_null - origin) > _DETERMINED) & (self.weight > 0)
            found = {
                "value": np.einsum("kr,r->k", mean, self.weight),
                "undetermined": left_span.any()
                or self._uses_aliased(section, block, self.weight),
                "limit": np.abs(part[count:] - base).max(initial=0)
                > RECESSION_THRESHOLD,
            }
            if self.plan.gradients:
                gradient = found["gradient"] = _accumulate(self.block, jacobian)
                gradient[..., section.indices] = _accumulate(block, jacobian)[..., 1:]
            self._record(sums, n, size, level, **found)

    def _add_factored(
        self,
        sums: Sums,
        n: int,
        contrast: Contrast,
        rest: np.ndarray,
        origin: np.ndarray,
    ) -> None:
        """All levels at once, where a level only multiplies the mean or adds to it.

        `rest` is the predictor without the factor, and `origin` the factor's `_null_part`.
        """
        indices = contrast.section.indices
        b, size = self.plan.stack[0, indices], len(indices)
        jacobian = self._means(rest, self.offset)[2]
        logged, total = self.family.link == "log", jacobian.sum()
        scale = np.exp(b) if logged else np.ones(size)
        along_null = self.plan.null_space[:, indices]
        origin = (
            origin[:, self.weight > 0]
            if logged
            else along_null[:, [contrast.reference]]
        )
        farthest = np.maximum(
            along_null - origin.min(axis=1, keepdims=True, initial=np.inf),
            origin.max(axis=1, keepdims=True, initial=-np.inf) - along_null,
        )
        found = {
            "value": (total * (scale if logged else b))[:, None],  # up to a constant
            "undetermined": np.isin(indices, self.plan.aliased)
            | (farthest > _DETERMINED).any(axis=0),
            "limit": 0,
        }
        if self.plan.gradients:
            gradient = np.outer(scale, _accumulate(self.block, jacobian))
            gradient[:, indices] = np.diag(total * scale)
            found["gradient"] = gradient[:, None, None]
        self._record(sums, n, size, slice(None), **found)

    def _set(self, rows: Rows, contrast: Contrast, level: int) -> None:
        """Put every row at a level."""
        table = self.table
        if contrast.others and contrast.values is not None:
            same = contrast.values.take(wrap(np.full(len(rows), level)))
            at = table.schema.get_field_index(contrast.column)
            table = table.set_column(at, contrast.column, same)
        for variable in contrast.others:
            if contrast.column is None:
                rows.numbers[self.layout.number_rows[variable.name]] = level
            else:
                self._evaluate(rows, variable, table)
        if contrast.factor is not None:
            rows.codes[contrast.factor] = level

    def _evaluate(self, rows: Rows, variable: Variable, table: pa.RecordBatch) -> None:
        """Write a variable's values on a table into the rows."""
        layout, name = self.layout, variable.name
        if variable in layout.inputs.offsets:
            row = layout.offset_rows.start + layout.inputs.offsets.index(variable)
            rows.numbers[row] = numbers(evaluate(variable.expr, table))
        if name in layout.measures:
            value = evaluate(layout.measures[name].expr, table)
            rows.numbers[layout.number_rows[name]] = numbers(value)
        if name not in layout.factor_rows:
            return
        at = layout.factor_rows[name]
        if variable.transform in BINNED:
            cut = binned(
                replace(rows, labels=(wrap(np.zeros(0)),) * len(rows.codes)), layout
            )
            codes, labels, absent = cut.codes[at], cut.labels[at], None
        else:
            value = evaluate(variable.expr, table)
            codes, labels, absent = encode(value, variable.missing_level)
        levels = self.design.factors[at].codes(labels)
        if absent is not None or (levels[codes] < 0).any():
            raise DataError(
                f"A marginal effect gives {name} a level that the fit did not see. "
                "Store that variable as a column of its own."
            )
        rows.codes[at] = levels[codes]


def _sum_effects(plan: _Plan, batches: Iterator[Batch]) -> list[Sums]:
    sums, scorer = Sums(), plan.scorer
    size = view_rows(scorer.design, scorer.predictor.family)
    for batch in batches:
        matched, table = scorer.match(batch), batch.table
        sums.add("counts", matched.counts)
        if len(matched.rows) < table.num_rows:
            table = table.take(wrap(matched.positions))
        for rows in matched.rows.pieces(size):
            known = {at: 1.0 - no[rows.window] for at, no in matched.unknown.items()}
            with np.errstate(all="ignore"):
                view = _View(plan, rows, table[rows.window], known)
                sums.add("weight", view.weight.sum())
                for n, change in enumerate(plan.changes):
                    if isinstance(change, Slope):
                        view.add_slope(sums, n, change)
                    else:
                        view.add_contrast(sums, n, change)
    return [sums]


def _moves_along_null_space(mean: float, mean_square: float, squared: float) -> bool:
    """Whether a step of one standard deviation in a number leaves what the fit determines.

    `squared` is the mean squared derivative of the rows' moves along the null space.
    """
    spread = math.sqrt(max(mean_square - mean * mean, 0))
    if spread <= _CONSTANT * abs(mean):
        spread = abs(mean) or 1.0
    return spread * math.sqrt(squared) > _DETERMINED


def _finish(
    state: State, sums: Sums, n: int, change: Slope | Contrast
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names of a change's effects, and their estimates and errors by class."""
    value, gradient = sums[f"value {n}"], sums.get(f"gradient {n}")
    undetermined, limit = sums[f"undetermined {n}"] > 0, sums[f"limit {n}"] > 0
    names = ["slope"]
    if f"moments {n}" in sums:
        undetermined |= _moves_along_null_space(*sums[f"moments {n}"] / sums["weight"])
    if isinstance(change, Contrast):
        base, levels = change.reference, change.levels
        rest = np.flatnonzero(np.arange(len(levels)) != base)
        names = [f"{levels[at]} - {levels[base]}" for at in rest]
        value, limit = value[rest] - value[base], limit[rest]
        undetermined = undetermined[rest] | undetermined[base]
        gradient = None if gradient is None else gradient[rest] - gradient[base]
    errors = np.full(value.shape, np.nan)
    if gradient is not None:
        errors = delta_errors(state, gradient / sums["weight"])
    value[undetermined], errors[undetermined | limit] = np.nan, np.nan
    return names, value / sums["weight"], errors


def _plan(state: State, scorer: Scorer) -> _Plan:
    design, predictor = state.design, state.predictor
    recession = [predictor.basis.to_plain(limit) for limit in predictor.recession]
    # Absorbed effects have no covariance, and cancel only under the identity link.
    covered = not design.absorbed or predictor.family.link == "identity"
    null_space = np.zeros((0, design.width))
    if len(state.null_space) and scorer.unseen != "reference":
        null_space = predictor.basis.to_plain(state.null_space)
    return _Plan(
        scorer,
        state.family,
        list(changes(design, scorer.layout.height)),
        np.vstack([state.plain, *recession]),
        null_space,
        len(state.classes) if state.family.is_multiclass else 1,
        np.intersect1d(state.aliased, [*design.columns.indices, *design.empty]),
        covered and state.covariance is not None,
    )


def marginal_effects(
    state: State, data: Any, level: float, unseen: str, memory: int | str | None = None
) -> pd.DataFrame:
    """See `Model.marginal_effects`."""
    critical_value(state, level)  # a wrong level is refused before the read
    fitted = state.design.layout.inputs
    inputs = Inputs(fitted.formula, None, fitted.weights, fitted.frequencies)
    with Engine(memory) as engine:
        scorer, source = open_scorer(state, data, engine, unseen, inputs)
        plan = _plan(state, scorer)
        job = partial(_sum_effects, plan)
        (sums,) = Scan(engine, source).stream(job, combine, "Marginal effects")
    if "weight" not in sums:
        raise DataError(f"{source.name} has no complete rows to average over.")
    counts: Counter[str] = sums["counts"]
    warn_about_rows(counts, unseen)
    if counts["missing"]:
        text = f"{counts['missing']:,} of {counts['rows']:,} rows lack a value"
        warnings.warn(f"{text}, and are left out of the average.", FitWarning, 3)
    keys, parts = [], [np.zeros((2, 0, plan.classes))]
    with np.errstate(all="ignore"):
        for n, change in enumerate(plan.changes):
            names, *found = _finish(state, sums, n, change)
            keys += [(change.name, name) for name in names]
            parts.append(np.array(found))
    estimates, errors = np.concatenate(parts, axis=1).transpose(0, 2, 1).reshape(2, -1)
    heads = ["variable", "contrast"]
    if state.family.is_multiclass:
        by_class = [(name, *key) for name in state.classes for key in keys]
        index = pd.MultiIndex.from_tuples(by_class, names=["class", *heads])
    else:
        index = pd.MultiIndex.from_tuples(keys, names=heads)
    return wald_table(state, estimates, errors, level, index)
