"""What to evaluate on each row, and where each value goes in `Rows`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from fastglm.design.formula import Formula, Key, Variable, parse_key
from fastglm.design.ordinal_response import check_ordinal
from fastglm.design.rows import Rows
from fastglm.design.transforms import SMOOTHS
from fastglm.errors import ArgumentError, FormulaError
from fastglm.expressions import (
    Call,
    Column,
    Expr,
    Kind,
    columns,
    parse,
    result_kind,
    unparse,
)
from fastglm.expressions.kinds import require_number
from fastglm.families import Family, Multinomial
from fastglm.families.base import Weights
from fastglm.kernels.elementary import exp
from fastglm.sources import column_names

BINNED = ("cut", "qcut")
CURVES = ("bs", "cr", "poly", "scale", "center", *SMOOTHS)
# The transform of a factor that a key gives: an absorbed effect, or a random one's group.
ABSORBED = "absorbed"
MOST_KEYS = 5


class Outcome(NamedTuple):
    """All that a loss needs beside the design; `weight` is None where it would be 1."""

    y: np.ndarray
    offset: np.ndarray | None
    weight: np.ndarray | None
    weights: Weights


def _bare(argument: str, text: object, data: Any) -> Column | None:
    """The column that a text names as it stands, however odd the name is."""
    if not isinstance(text, str):
        raise ArgumentError(
            f"{argument} names a column of the data, as text, and is not a "
            f"{type(text).__name__}. Put the values in a column."
        )
    return Column(text) if text.isidentifier() or text in column_names(data) else None


def named_expression(argument: str, text: str | None, data: Any) -> Variable | None:
    """The variable of an argument that is a column or an expression."""
    if text is None:
        return None
    return Variable(text, _bare(argument, text, data) or parse(text))


def named_keys(
    argument: str, texts: str | Sequence[str] | None, data: Any
) -> tuple[Key, ...]:
    """The distinct keys of an argument that is one column, or a list of them."""
    several = isinstance(texts, list | tuple)
    listed: Any = texts if several else [] if texts is None else [texts]
    if len(listed) > MOST_KEYS:
        raise ArgumentError(f"{argument} takes at most {MOST_KEYS} columns.")
    keys = (
        Key(text, (column,))
        if (column := _bare(argument, text, data))
        else parse_key(text)
        for text in listed
    )
    return tuple(dict.fromkeys(keys))


@dataclass(frozen=True)
class Inputs:
    """The expressions that a job reads. Without a `family`, the response is not read.

    `fold_by` is the key that assigns folds; one with no parts is the row itself.
    """

    formula: Formula
    family: Family | None = None
    weights: Variable | None = None
    frequencies: Variable | None = None
    clusters: tuple[Key, ...] = ()
    fold_by: Key | None = None
    with_offset: bool = True

    @cached_property
    def predictors(self) -> tuple[Variable, ...]:
        """The distinct variables of the terms and of the absorbed and random slopes."""
        variables = [v for term in self.formula.terms for v in term.variables]
        variables += self.formula.absorbed_slopes
        variables += [effect.slope for effect in self.formula.random if effect.slope]
        return tuple({v.name: v for v in variables}.values())

    @property
    def coded_keys(self) -> tuple[Key, ...]:
        """The keys that become factors: absorbed effects, then random effects' groups."""
        return (*self.formula.absorbed, *self.formula.groups)

    @property
    def offsets(self) -> tuple[Variable, ...]:
        """The offsets that are read."""
        return self.formula.offsets if self.with_offset else ()

    @property
    def response(self) -> tuple[Variable, ...]:
        """The response's columns that are read."""
        return self.formula.response if self.family else ()

    @property
    def keys(self) -> tuple[Key, ...]:
        """The keys that are hashed: the clusters, then the folds."""
        return (*self.clusters, *filter(None, [self.fold_by]))

    def _expressions(self) -> list[tuple[Expr, bool]]:
        """Every expression, with whether it serves only as a label."""
        others = (*self.offsets, *self.response, self.weights, self.frequencies)
        found = [
            (v.expr, v.transform in ("C", "i"))
            for v in (*self.predictors, *others)
            if v is not None
        ]
        found += [(v.times, False) for v in self.predictors if v.times is not None]
        keys = (*self.coded_keys, *self.keys)
        return found + [(part, True) for key in keys for part in key.parts]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that are used."""
        used = (name for expr, _ in self._expressions() for name in columns(expr))
        return tuple(dict.fromkeys(used))

    @property
    def label_columns(self) -> frozenset[str]:
        """The columns that are used as levels or keys and nothing else."""
        computed = (
            name
            for expr, label in self._expressions()
            if not (label and isinstance(expr, Column))
            for name in columns(expr)
        )
        return frozenset(self.columns).difference(computed)


@dataclass(frozen=True)
class VariableLayout:
    """Inputs whose types are known, so that each variable is a number or a factor.

    Predictors come first among both, so they stand in the same places when a model is
    fitted and when it predicts. `breaks` holds what `qcut` has learned.
    `tables` has, by their places, the predictors' numbers that all the rows of a fit's
    passes hold as codes, each with its distinct values in ascending order.
    `column_values` has the fitted values of the columns with few, for a rating table.
    """

    inputs: Inputs
    kinds: Mapping[str, Kind]
    breaks: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    tables: Mapping[int, np.ndarray] = field(default_factory=dict, compare=False)
    column_values: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        self._check_response()
        for slope in (effect.slope for effect in self.inputs.formula.random):
            if slope and self.is_factor(slope):
                raise FormulaError(
                    f"A random slope needs a number, and {slope.name} holds labels. For "
                    f"an effect of each label within a group g, write (1 | g^{slope.name})."
                )
        for slope in filter(self.is_factor, self.inputs.formula.absorbed_slopes):
            raise FormulaError(
                f"An absorbed slope needs a number, and {slope.name} holds labels. For "
                f"an effect of each label within a level of g, absorb g^{slope.name}."
            )
        for key in (*self.inputs.coded_keys, *self.inputs.keys):
            for part in key.parts:
                result_kind(part, self.kinds)
        for variable in self.numbers:
            require_number(variable.name, variable.expr, self.kinds)

    def _check_response(self) -> None:
        family, response = self.inputs.family, self.inputs.response
        if family is None:
            return
        if response[0].ref is not None:
            raise FormulaError(
                "A response takes no ref=. Its first class is the reference, so order them "
                "with C(y, levels=[...])."
            )
        if family.is_ordinal:
            check_ordinal(self.inputs.formula, self.kind(response[0]))
        least, most = family.columns
        if not least <= len(response) <= most:
            wanted = {
                1: "one column, not cbind()",
                2: "one column, or cbind(successes, failures)",
                math.inf: "cbind(a, b, ...), with a column for each class",
            }[most]
            raise FormulaError(f"The response of the {family.name} family is {wanted}.")
        if self.is_factor(response[0]) and not self.labelled:
            raise FormulaError(
                f"The response {response[0].name} holds labels, but the {family.name} "
                "family needs numbers. Use the binomial or multinomial family."
            )
        if self.inputs.offsets and isinstance(family, Multinomial):
            raise FormulaError(
                "An offset would add the same to every class of a multinomial model, "
                "and cancel. Remove it, or use it as a term."
            )

    def kind(self, variable: Variable) -> Kind:
        """What a variable's expression gives."""
        return result_kind(variable.expr, self.kinds)

    def is_factor(self, variable: Variable) -> bool:
        """Whether a variable has levels."""
        if variable.transform is None:
            return self.kind(variable) == "text"
        return variable.transform in ("C", "i", *BINNED)

    @cached_property
    def labelled(self) -> bool:
        """Whether the response is one column of labels, and so the last factor."""
        family, response = self.inputs.family, self.inputs.response
        if family is None or not family.counts_trials or len(response) > 1:
            return False
        return family.is_multiclass or self.is_factor(response[0])

    @cached_property
    def factors(self) -> tuple[Variable, ...]:
        """The variables that become codes."""
        absorbed = (
            Variable(key.name, Call("^", key.parts), ABSORBED)
            for key in self.inputs.coded_keys
        )
        response = self.inputs.response if self.labelled else ()
        return (*filter(self.is_factor, self.inputs.predictors), *absorbed, *response)

    @cached_property
    def measures(self) -> dict[str, Variable]:
        """The number that each predictor needs, by the predictor's name."""
        return {
            v.name: v if v.times is None else Variable(unparse(v.times), v.times)
            for v in self.inputs.predictors
            if v.times is not None or v.transform in BINNED or not self.is_factor(v)
        }

    @cached_property
    def numbers(self) -> tuple[Variable, ...]:
        """The variables that become floats: predictors, offsets, response, weights."""
        inputs = self.inputs
        response = () if self.labelled else inputs.response
        weights = filter(None, (inputs.weights, inputs.frequencies))
        return (*self.measures.values(), *inputs.offsets, *response, *weights)

    @cached_property
    def number_rows(self) -> dict[str, int]:
        """Where each predictor's number stands."""
        return {name: row for row, name in enumerate(self.measures)}

    @cached_property
    def factor_rows(self) -> dict[str, int]:
        """Where each predictor's codes stand."""
        names = (v.name for v in self.inputs.predictors if self.is_factor(v))
        return {name: row for row, name in enumerate(names)}

    @cached_property
    def group_rows(self) -> dict[Key, int]:
        """Where the codes of each random effect's group stand."""
        first = len(self.factor_rows) + len(self.inputs.formula.absorbed)
        return {key: at for at, key in enumerate(self.inputs.formula.groups, first)}

    @cached_property
    def offset_rows(self) -> slice:
        """Where the offsets stand."""
        return slice(len(self.measures), len(self.measures) + len(self.inputs.offsets))

    @cached_property
    def response_rows(self) -> slice:
        """Where a numeric response stands."""
        count = 0 if self.labelled else len(self.inputs.response)
        return slice(self.offset_rows.stop, self.offset_rows.stop + count)

    @cached_property
    def weight_rows(self) -> dict[str, int]:
        """Where each of the `Weights` stands. Trials come last, from `cbind` counts."""
        inputs, family = self.inputs, self.inputs.family
        counted = family and family.counts_trials and len(inputs.response) > 1
        present = zip(Weights._fields, (inputs.weights, inputs.frequencies, counted))
        names = [name for name, given in present if given]
        return {name: self.response_rows.stop + i for i, name in enumerate(names)}

    @property
    def height(self) -> int:
        """How many numbers a row has, coded or not."""
        return self.response_rows.stop + len(self.weight_rows)

    @property
    def row_bytes(self) -> int:
        """About how much memory one row takes."""
        return 8 * (self.height + len(self.inputs.keys)) + 2 * len(self.factors)

    def offset(self, rows: Rows) -> np.ndarray | None:
        """The sum of the offsets."""
        offsets = rows.matrix(self.offset_rows)
        return reduce(np.add, offsets) if len(offsets) else None

    def weight(self, rows: Rows) -> np.ndarray | None:
        """The product of all the weights, with a row's repeats and its sampling weight."""
        return _product(rows, self.weights(rows))

    def weights(self, rows: Rows) -> Weights:
        """Each kind of weight on its own. A row's repeats count in its frequency."""
        found = {name: rows.number(at) for name, at in self.weight_rows.items()}
        if rows.repeats is not None:
            found["frequency"] = rows.counts() * found.get("frequency", 1)
        return Weights(**found)

    def exposure(self, rows: Rows) -> np.ndarray | None:
        """The weight, times `exp(offset)` under a log link; None where that is 1."""
        weight, offset, family = (
            self.weight(rows),
            self.offset(rows),
            self.inputs.family,
        )
        if offset is None or family is None or family.link != "log":
            return weight
        return exp(offset) if weight is None else weight * exp(offset)

    def outcome(self, rows: Rows, family: Family) -> Outcome:
        """The response and weights of rows in the design's levels, for a sized family."""
        one = not family.is_multiclass
        if not self.labelled:
            y = rows.matrix(self.response_rows)[: 1 if one else None]
        elif one:
            y = rows.codes[-1:, rows.window].astype(float)
        else:
            classes = np.arange(len(rows.labels[-1]), dtype=rows.codes.dtype)
            y = (rows.codes[-1, rows.window] == classes[:, None]).astype(float)
        weights = self.weights(rows)
        return Outcome(y, self.offset(rows), _product(rows, weights), weights)


def _product(rows: Rows, weights: Weights) -> np.ndarray | None:
    parts = [weight for weight in weights if isinstance(weight, np.ndarray)]
    if rows.sampling_weight is not None:
        parts.append(rows.sampling_weight[rows.window])
    return reduce(np.multiply, parts) if parts else None
