"""Distributions as their parameters: checked one at a time, or stacked by group."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastglm.errors import ArgumentError
from fastglm.expfam.matrices import positive_definite, symmetric
from fastglm.families.shares import SUM_TOLERANCE


class Rule(NamedTuple):
    """A parameter's number of axes, and the condition that it meets."""

    axes: int
    holds: Callable[[np.ndarray], Any]
    wording: str


NUMBER = Rule(0, lambda x: True, "a finite number")
POSITIVE = Rule(0, lambda x: x > 0, "a number above 0")
NOT_NEGATIVE = Rule(0, lambda x: x >= 0, "a number from 0 up")
PROBABILITY = Rule(0, lambda x: 0 <= x <= 1, "a number from 0 to 1")
TRIALS = Rule(0, lambda x: x >= 1 and x % 1 == 0, "a whole number from 1 up")
VECTOR = Rule(1, lambda x: True, "a vector of finite numbers")
POSITIVES = Rule(1, lambda x: len(x) > 1 and x.min() > 0, "two or more numbers above 0")
SHARES = Rule(
    1,
    lambda x: len(x) > 1 and x.min() >= 0 and abs(x.sum() - 1) <= SUM_TOLERANCE,
    "two or more shares from 0 up that sum to 1",
)
MATRIX = Rule(
    2,
    lambda x: len(x) == x.shape[1] and symmetric(x) and positive_definite(x),
    "a symmetric, positive definite matrix",
)


def brief(value: Any) -> str:
    """A value on one short line."""
    text = " ".join(repr(value.tolist() if hasattr(value, "tolist") else value).split())
    return text if len(text) <= 80 else text[:77] + "..."


def checked(owner: str, name: str, value: Any, rule: Rule) -> Any:
    """The value as a float or a read-only array of its own, if it meets the rule."""
    try:
        array = np.array(value, dtype=float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    shaped = array.ndim == rule.axes and array.size
    if not (shaped and np.isfinite(array).all() and rule.holds(array)):
        raise ArgumentError(
            f"{owner} needs {name} to be {rule.wording}, and not {brief(value)}."
        )
    return int(array) if rule is TRIALS else _frozen(array)


def _frozen(array: np.ndarray) -> Any:
    if array.ndim == 0:
        return float(array)
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False)
class Parameters:
    """A frozen record of parameters, with a rule for each field in order.

    A *stack* holds many members in one record: each parameter has a leading axis of
    groups. Every formula works on the trailing axes, so it serves a stack too.
    """

    rules: ClassVar[tuple[Rule, ...]]

    def __post_init__(self) -> None:
        for (name, value), rule in zip(self.parameters.items(), self._rules()):
            value = checked(type(self).__name__, name, value, rule)
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Parameters)
            and type(other) is type(self)
            and all(
                map(np.array_equal, self.parameters.values(), other.parameters.values())
            )
        )

    def __hash__(self) -> int:
        return hash(tuple(tuple(np.ravel(v)) for v in self.parameters.values()))

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _rules(self) -> tuple[Rule, ...]:
        return self.rules

    @classmethod
    def _of(cls, *values: Any) -> Self:
        """A member or a stack, unchecked."""
        record = object.__new__(cls)
        for field, value in zip(fields(cls), values, strict=True):
            object.__setattr__(record, field.name, value)
        return record

    def _member(self, group: int) -> Self:
        """One member of a stack. Trials that differed between rows become None."""
        values = [_frozen(np.array(v[group])) for v in self.parameters.values()]
        if self.rules[0] is TRIALS:
            values[0] = None if np.isnan(values[0]) else int(values[0])
        return self._of(*values)

    def _unknown(self) -> np.ndarray:
        """The members of a stack that lack an estimate."""
        flags = [
            ~np.isfinite(value).reshape(len(value), -1).all(axis=1)
            for value, rule in zip(self.parameters.values(), self.rules)
            if rule is not TRIALS
        ]
        return np.any(flags, axis=0)
