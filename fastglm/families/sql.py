"""What links and families need in order to write their means in SQL."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Sql(Protocol):
    """Writes operands for one database. No operand is ever NULL."""

    def number(self, value: float) -> str:
        """A DOUBLE, exactly."""

    def exp(self, x: str) -> str:
        """`exp(x)`, without an error on overflow or underflow."""

    def clip(self, x: str, low: float, high: float) -> str:
        """`x`, held within bounds."""

    def polynomial(self, rising: Sequence[float], t: str) -> str:
        """The polynomial in `t` with these coefficients, the constant first."""

    def total(self, terms: Sequence[str]) -> str:
        """The sum of one term or more."""

    def case(self, branches: Iterable[tuple[str, str]], default: str) -> str:
        """The value of the first branch whose condition holds."""

    def let(self, values: Sequence[str], body: Callable[[list[str]], str]) -> str:
        """`body` of short names for the values, each of which is computed once."""


class SqlPredictors(NamedTuple):
    """A model's linear predictors, ready to be written in SQL.

    `linear` writes the design's columns times a vector of coefficients. `coefficients`, and
    each direction of `recession` of a separated fit, have such a vector for each predictor. The
    conditions in `undefined` mark the rows that have a prediction only at a limit.
    """

    linear: Callable[[np.ndarray], str]
    coefficients: np.ndarray
    recession: Sequence[np.ndarray] = ()
    offsets: Sequence[str] = ()
    undefined: Sequence[str] = ()
