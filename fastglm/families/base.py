"""What every family provides, and what follows for those with one predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastglm.errors import ArgumentError, suggestion
from fastglm.families.links import LINKS, Link
from fastglm.families.sql import Sql, SqlPredictors
from fastglm.kernels.elementary import log

# How far a direction of recession must move a predictor before it counts as moved.
RECESSION_THRESHOLD = 1e-3
# Added to a divisor, or under a logarithm, so that 0 / 0 and 0 log 0 are both 0.
TINY = 1e-307
# How far inside its range a starting mean is put, if the sample's mean is on the edge.
_INSIDE = 1e-3


class RowTerms(NamedTuple):
    """Each row's loss at unit weight, and its derivatives.

    The derivatives are by the family's predictors and then its auxiliary parameters.
    `gradient` has a row for each, and the curvatures a row for each pair, in the order of
    `np.tril_indices`. The callables cost nothing until a pass needs them.
    """

    loss: Callable[[], np.ndarray]
    gradient: np.ndarray
    observed: Callable[[], np.ndarray]
    expected: Callable[[], np.ndarray]
    pearson: Callable[[], np.ndarray] | None = None


def pearson_squares(gradient: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """`(y - mu) ** 2 / variance`, which is the squared score over its information."""
    return gradient * (gradient / (expected + TINY))


class Weights(NamedTuple):
    """The three weights of a row, whose product multiplies its loss."""

    prior: np.ndarray | float = 1.0
    frequency: np.ndarray | float = 1.0
    trials: np.ndarray | float = 1.0


@dataclass(frozen=True)
class Family:
    """A likelihood with `predictors` linear predictors and some `auxiliary` parameters.

    The loss is half the unit deviance or, where the deviance depends on a parameter that
    is estimated, the negative log-likelihood. Responses `y` and predictors `eta` have a
    column for each observation.
    """

    link: str = field(default="", kw_only=True)

    name: ClassVar[str]
    default_link: ClassVar[str] = "log"
    # Whether the variance has a free multiplier, estimated from Pearson's statistic.
    estimates_dispersion: ClassVar[bool] = False
    # The least and most columns in cbind(), and whether they count trials.
    columns: ClassVar[tuple[int, float]] = (1, 1)
    counts_trials: ClassVar[bool] = False
    support: ClassVar[str] = "a number"
    # Whether the mean, and so each prediction, has a value for every class.
    is_multiclass: ClassVar[bool] = False
    # Whether the classes are ordered, with thresholds in place of the intercept.
    is_ordinal: ClassVar[bool] = False
    # Whether the reference class has coefficients too. `Multinomial` makes this a field.
    symmetric = False
    # The Hessian whose inverse is the classical covariance: "expected" or "observed".
    information: ClassVar[str] = "expected"
    # Whether the deviance is measured from a saturated model, and so is never negative.
    saturates: ClassVar[bool] = True
    # Whether `df_resid` counts the auxiliary parameters: R's betareg does, and glm.nb does not.
    counts_auxiliary: ClassVar[bool] = False

    def __post_init__(self) -> None:
        link = self.link or self.default_link
        if link == "canonical":
            if self.canonical_link is None:
                raise ArgumentError(
                    f"fastglm lacks the canonical link of {self}. "
                    f"Use link={self.default_link!r}."
                )
            link = self.canonical_link
        if link not in LINKS:
            raise ArgumentError(
                f"Unknown link {link!r}.{suggestion(str(link), LINKS)} "
                f"The links are {', '.join(LINKS)} and canonical."
            )
        if not self.accepts(link):
            known = ", ".join(filter(self.accepts, LINKS))
            raise ArgumentError(
                f"The {link} link does not suit the {self.name} family. Use {known}."
            )
        object.__setattr__(self, "link", link)

    def __str__(self) -> str:
        return self.name

    # What the family is

    @property
    def canonical_link(self) -> str | None:
        """The link under which observed and expected information agree."""
        return None

    @property
    def function(self) -> Link:
        """The link's functions."""
        return LINKS[self.link]

    @property
    def predictors(self) -> int:
        """The number of linear predictors of each row."""
        return 1

    @property
    def auxiliary(self) -> int:
        """The number of auxiliary parameters that are estimated with the coefficients."""
        return 0

    @property
    def auxiliary_in_mean(self) -> int:
        """How many auxiliary parameters the mean depends on, as it does on thresholds."""
        return 0

    @property
    def estimates_power(self) -> bool:
        """Whether the variance's power is still to be estimated, by refits."""
        return False

    @property
    def estimates_deviance(self) -> bool:
        """Whether the deviance's own formula holds an estimate, such as theta or a power."""
        return self.auxiliary > self.auxiliary_in_mean or self.estimates_power

    @property
    def curvatures(self) -> tuple[str, ...]:
        """The Hessians that a fit needs. The last is never indefinite."""
        if self.link == self.canonical_link:
            return ("observed",)
        return ("observed", "expected")

    @property
    def quadratic(self) -> bool:
        """Whether the loss is quadratic, so that one Newton step ends the fit."""
        return False

    @property
    def convex(self) -> bool:
        """Whether the loss is convex in all the parameters, whatever the response.

        Where it is not, a fit may have more than one local optimum.
        """
        return False

    def accepts(self, link: str) -> bool:
        """Whether the link suits this family. Those onto (0, 1) suit few."""
        return LINKS[link].ends[1] is None

    def sized(self, classes: int, symmetric: bool = False) -> Self:
        """The family for this many classes; `symmetric` keeps a reference class free."""
        return self

    def fitted(self, auxiliary: np.ndarray) -> Self:
        """The family with its auxiliary parameters held at these estimates."""
        return self

    # Rows

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Whether each response lies in the support."""
        return np.ones(y.shape[1], bool)

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """Each row's loss and derivatives; not finite where the mean is invalid."""
        raise NotImplementedError

    def curvature_sizes(
        self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray
    ) -> np.ndarray:
        """Matrices of values whose relative changes bound that of a row's Hessians.

        The first axis is the kind of Hessian. They are NaN where the mean is invalid.
        """
        terms = self.terms(y, eta, auxiliary)
        own = [a * (a + 3) // 2 for a in range(self.predictors)]  # the diagonal
        hessians = [getattr(terms, kind)()[own] for kind in reversed(self.curvatures)]
        return np.array(hessians) + 0 * terms.loss().sum()

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Predictors and auxiliary parameters that roughly give these moments."""
        low, high = self.bounds
        inside = np.where(mean > low, mean, low + _INSIDE)
        inside = np.where(inside < high, inside, high - _INSIDE)
        eta = self.function.forward(inside)
        # A Gaussian mean may lie outside the link's range. Its spread is then the scale.
        fallback = self.function.forward(np.sqrt(variance) + _INSIDE)
        return np.where(np.isfinite(eta), eta, fallback)

    # The mean, of a family whose auxiliary parameters are `fitted`

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The expected response: one row, or a row for each class."""
        return self.function.mean(eta)

    def mean_jacobian(self, eta: np.ndarray) -> np.ndarray:
        """The mean's derivatives, with the axes (class, parameter, observation).

        The parameters are the predictors, and then the `auxiliary_in_mean`.
        """
        return self.function.derivative(eta)[None]

    def mean_hessian_product(self, eta: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The derivative of `mean_jacobian` along `vector`, which is shaped as `eta` is."""
        return (self.function.second_derivative(eta) * vector)[None]

    def inverse_link_sql(self, sql: Sql, eta: str) -> list[str]:
        """Each row of `mean` in SQL, for one finite predictor."""
        return [self.function.mean_sql(sql, eta)]

    def mean_sql(self, sql: Sql, predictors: SqlPredictors) -> list[str]:
        """Each row of `mean` in SQL, at the limits of a separated fit too."""
        # Each condition comes with the predictor that it stands for; NaN means NULL.
        conditions: list[tuple[str, float]] = []
        for (limit,) in predictors.recession:
            low, high = self.at_limit(np.zeros((1, 2)), np.array([[-1.0, 1.0]]))[0]
            move = predictors.linear(limit)
            conditions.append((f"{move} < {sql.number(-RECESSION_THRESHOLD)}", low))
            conditions.append((f"{move} > {sql.number(RECESSION_THRESHOLD)}", high))
        conditions += [(test, math.nan) for test in predictors.undefined]
        if self.function.ends[0] is not None:  # the logarithm of no exposure
            none = sql.number(-math.inf)
            conditions += [(f"{x} = {none}", -math.inf) for x in predictors.offsets]
        tests = [test for test, _ in conditions]
        means = self.mean(np.array([[eta for _, eta in conditions]]))
        linear = predictors.linear(predictors.coefficients[0])
        usual = self.inverse_link_sql(sql, sql.total([linear, *predictors.offsets]))
        return [
            sql.case(
                zip(
                    tests, ["NULL" if math.isnan(v) else sql.number(v) for v in values]
                ),
                otherwise,
            )
            for values, otherwise in zip(means, usual)
        ]

    # The likelihood

    def constants(self, y: np.ndarray, weights: Weights) -> Any:
        """The sums over these rows that `loglik` needs beside the deviance."""
        return np.zeros(0)

    def loglik(self, deviance: float, constants: Any, nobs: float) -> float:
        """The log-likelihood, or NaN where there is none."""
        return math.nan

    # For counts that are not whole, where `loglik` is NaN: the log-likelihood of some rows
    # at their rounded counts, if the family has that convention.
    rounded_loglik: ClassVar[Callable[..., float] | None] = None

    # Limits, where a mean reaches the edge of its range at an infinite predictor

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest mean."""
        return 0.0, math.inf

    @property
    def can_separate(self) -> bool:
        """Whether a row can be fitted perfectly by an infinite predictor alone."""
        return False

    def limit_sides(self, y: np.ndarray) -> np.ndarray:
        """-1 or 1 for rows fitted perfectly at that infinity, and otherwise 0."""
        side = np.zeros(y.shape[1], np.int8)
        for end, bound, sign in zip(
            self.function.ends, self.bounds, (-1, 1), strict=True
        ):
            if end is not None and self.can_separate:
                side += (y[0] == bound).view(np.int8) * np.int8(sign)
        return side

    def opposing_rows(self, y: np.ndarray) -> np.ndarray:
        """For each of the `cell_directions`, 1 in the rows that it would make impossible."""
        side = self.limit_sides(y)
        return np.array([side != -1, side != 1], float)

    @property
    def cell_directions(self) -> np.ndarray:
        """The directions, one in each row, in which a group's predictors may run off."""
        return np.array([[-1.0], [1.0]])

    def margins(self, y: np.ndarray, move: np.ndarray) -> np.ndarray:
        """How far `move` takes each row toward a perfect fit; negative if away."""
        side = self.limit_sides(y)
        return np.where(side == 0, -np.abs(move), side * move)

    def at_limit(
        self, eta: np.ndarray, move: np.ndarray, which: np.ndarray | None = None
    ) -> np.ndarray:
        """The limit of `eta + t * move` as `t` grows, where `which` margins say so."""
        low, high = self.function.ends
        low, high = low or -math.inf, high or math.inf
        which = np.abs(move) > RECESSION_THRESHOLD if which is None else which
        fresh = (eta != low) & (eta != high)  # an earlier limit is infinitely farther
        return np.where(which & fresh, np.where(move < 0, low, high), eta)


@dataclass(frozen=True)
class PositiveFamily(Family):
    """A family with a positive mean, whose terms are written as functions of `log(mu)`.

    On that scale they neither overflow nor cancel. The other links that suit such a family
    are powers of the mean, and follow by the chain rule.
    """

    def log_mean_terms(
        self, y: np.ndarray, log_mu: np.ndarray, auxiliary: np.ndarray
    ) -> RowTerms:
        """The `terms` under the log link, for vectors `y` and `log_mu`."""
        raise NotImplementedError

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """By the chain rule through `log(mu) = log(eta) / power`."""
        power = self.function.power
        if not power:
            return self.log_mean_terms(y[0], eta[0], auxiliary)
        positive = np.where(eta[0] > 0, eta[0], np.nan)
        inner = self.log_mean_terms(y[0], log(positive) / power, auxiliary)
        scale = np.ones((1 + self.auxiliary, len(positive)))
        scale[0] = 1 / (power * positive)
        left, right = np.tril_indices(len(scale))

        def expected() -> np.ndarray:
            return inner.expected() * scale[left] * scale[right]

        def observed() -> np.ndarray:
            if self.link == self.canonical_link:
                return expected()
            curvature = inner.observed().copy()
            curvature[0] -= power * inner.gradient[0]
            return curvature * scale[left] * scale[right]

        gradient = inner.gradient * scale
        return RowTerms(inner.loss, gradient, observed, expected, inner.pearson)
