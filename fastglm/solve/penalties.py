"""The penalties that users name, and what they mean for a design's coefficients."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import ClassVar

import numpy as np

from fastglm.design.formula import Formula
from fastglm.errors import ArgumentError, suggestion
from fastglm.solve.coordinate_descent import Group
from fastglm.solve.penalty_function import PenaltyFunction, diagonal_matrix


def _check(name: str, value: object, most: float = math.inf) -> None:
    if not (
        isinstance(value, Real) and 0 <= float(value) <= most and value != math.inf
    ):
        allowed = "0 or more" if most == math.inf else f"from 0 to {most:g}"
        raise ArgumentError(f"{name} must be a number, {allowed}, and not {value!r}.")


@dataclass(frozen=True)
class Penalty:
    """A penalty of strength `alpha`, added to `deviance / (2 * total weight)`.

    Parameters
    ----------
    alpha
        The strength.
    standardize
        Multiply each coefficient by its column's weighted standard deviation.
    free
        Terms that are not penalised. The intercept never is.
    weights
        Multipliers of `alpha`, by term.
    """

    alpha: float
    _: KW_ONLY
    standardize: bool = False
    free: Sequence[str] = ()
    weights: Mapping[str, float] = field(default_factory=dict)

    name: ClassVar[str]

    def __post_init__(self) -> None:
        _check("alpha", self.alpha)
        free = (self.free,) if isinstance(self.free, str) else tuple(self.free)
        object.__setattr__(self, "free", free)
        if not isinstance(self.weights, Mapping):
            raise ArgumentError(
                "A penalty's weights map terms to numbers: {'age': 0.5}."
            )
        for term, weight in self.weights.items():
            _check(f"The penalty's weight for {term}", weight)

    def __str__(self) -> str:
        parts = [f"{self.alpha:.6g}"]
        if isinstance(self, ElasticNet):
            parts.append(f"{self.lasso_share:g}")
        if self.standardize:
            parts.append("standardize=True")
        if self.free:
            parts.append(f"free={list(self.free)}")
        if self.weights:
            parts.append(f"weights={dict(self.weights)}")
        return f"{self.name}({', '.join(parts)})"

    @property
    def lasso_share(self) -> float:
        """The share of `alpha` that goes to absolute values."""
        return 1.0

    def term_weights(self, formula: Formula) -> np.ndarray:
        """The multiplier of each term, and last a zero for the intercept."""
        names = [term.name for term in formula.terms]
        indices = {_spelling(name): at for at, name in enumerate(names)}
        out = np.append(np.ones(len(names)), 0.0)
        for term, weight in (*self.weights.items(), *((term, 0) for term in self.free)):
            if _spelling(term) in indices:
                out[indices[_spelling(term)]] = weight
            elif (term, weight) != ("Intercept", 0):
                raise ArgumentError(
                    f"The penalty names {term!r}, which is no term of the formula."
                    f"{suggestion(str(term), names)} Its terms start with {', '.join(names[:8])}."
                )
        return out

    def function(
        self,
        strength: np.ndarray,
        units: np.ndarray,
        terms: np.ndarray,
        predictors: int,
    ) -> PenaltyFunction:
        """The penalty on parameters, given each one's multiplier of alpha, unit and term."""
        l1, l2 = (
            self.alpha * share * strength
            for share in (self.lasso_share, 1 - self.lasso_share)
        )
        return PenaltyFunction(
            diagonal_matrix(l2 * units**2) if l2.any() else None,
            l1 * units if l1.any() else None,
        )


def _spelling(term: object) -> frozenset[str]:
    """A term's name, whatever its spaces, quotes and order."""
    return frozenset(re.sub(r"[\s`]", "", str(term)).replace('"', "'").split(":"))


@dataclass(frozen=True)
class Ridge(Penalty):
    """`alpha / 2` times the sum of the squared coefficients.

    Examples
    --------
    >>> print(Ridge(0.01, free=["age"]))
    ridge(0.01, free=['age'])
    """

    name: ClassVar[str] = "ridge"
    lasso_share: ClassVar[float] = 0.0


@dataclass(frozen=True)
class Lasso(Penalty):
    """`alpha` times the sum of the coefficients' absolute values."""

    name: ClassVar[str] = "lasso"


@dataclass(frozen=True)
class ElasticNet(Penalty):
    """The lasso with the share `l1_ratio` of `alpha`, and the ridge with the rest."""

    l1_ratio: float = 0.5

    name: ClassVar[str] = "elastic_net"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("l1_ratio", self.l1_ratio, 1)

    @property
    def lasso_share(self) -> float:
        """`l1_ratio`."""
        return self.l1_ratio


@dataclass(frozen=True)
class GroupLasso(Penalty):
    """For each term, `alpha * sqrt(columns)` times the length of its coefficients."""

    name: ClassVar[str] = "group_lasso"

    def function(
        self,
        strength: np.ndarray,
        units: np.ndarray,
        terms: np.ndarray,
        predictors: int,
    ) -> PenaltyFunction:
        """A group for each term. That of a single parameter is a lasso."""
        l1, groups = np.zeros(len(terms)), []
        order = np.argsort(terms, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(terms[order])) + 1):
            weights = (self.alpha * strength * units)[members] * math.sqrt(
                len(members) / predictors
            )
            members, weights = members[weights > 0], weights[weights > 0]
            if len(members) > 1:
                groups.append(Group(members, weights))
            else:
                l1[members] = weights
        return PenaltyFunction(None, l1, tuple(groups))


PENALTIES = {kind.name: kind for kind in (Ridge, Lasso, ElasticNet, GroupLasso)}
