"""What every family provides, and what follows for those with one predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np

from fastglm.errors import ArgumentError, suggestion
from fastglm.families.links import LINKS, Link

# How far a limit's direction must move a predictor before it counts as moved.
MOVED = 1e-3


class RowTerms(NamedTuple):
    """Each row's loss at unit weight, and its derivatives.

    The derivatives are by the family's predictors and then its global parameters.
    `gradient` has a row for each, and the curvatures a row for each pair, in the order of
    `np.tril_indices`. The callables cost nothing until a pass needs them.
    """

    loss: Callable[[], np.ndarray]
    gradient: np.ndarray
    observed: Callable[[], np.ndarray]
    expected: Callable[[], np.ndarray]
    pearson: Callable[[], np.ndarray] | None = None


class Weights(NamedTuple):
    """The three weights of a row, whose product multiplies its loss."""

    prior: np.ndarray | float = 1.0
    frequency: np.ndarray | float = 1.0
    trials: np.ndarray | float = 1.0


@dataclass(frozen=True)
class Family:
    """A likelihood with `predictors` linear predictors and `auxiliary` global parameters.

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
    # Whether the deviance is measured from a saturated model, and so is never negative.
    saturates: ClassVar[bool] = True
    # Whether `df_resid` counts the global parameters: R's betareg does, and glm.nb does not.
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
        """The number of global parameters that are estimated with the coefficients."""
        return 0

    @property
    def quadratic(self) -> bool:
        """Whether the loss is quadratic, so that one Newton step ends the fit."""
        return False

    def accepts(self, link: str) -> bool:
        """Whether the link suits this family. Those onto (0, 1) suit few."""
        return LINKS[link].ends[1] is None

    def sized(self, classes: int, symmetric: bool = False) -> Self:
        """The family for this many classes; `symmetric` keeps a reference class free."""
        return self

    def fitted(self, auxiliary: np.ndarray) -> Self:
        """The family with its global parameters held at these estimates."""
        return self

    # Rows

    def valid(self, y: np.ndarray) -> np.ndarray:
        """Whether each response lies in the support."""
        return np.ones(y.shape[1], bool)

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """Each row's loss and derivatives; not finite where the mean is invalid."""
        raise NotImplementedError

    def stiffness(
        self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray
    ) -> np.ndarray:
        """Matrices of values whose relative changes bound that of a row's Hessians.

        The first axis is the kind of Hessian. They are NaN where the mean is invalid.
        """
        terms = self.terms(y, eta, auxiliary)
        own = [a * (a + 3) // 2 for a in range(self.predictors)]  # the diagonal
        kinds = [terms.expected] + [terms.observed] * (self.link != self.canonical_link)
        return np.array([kind()[own] for kind in kinds]) + 0 * terms.loss().sum()

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The expected response."""
        return self.function.mean(eta)

    def start(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Predictors and global parameters that roughly give these moments."""
        low, high = self.bounds
        inside = np.where(mean > low, mean, low + 1e-3)
        inside = np.where(inside < high, inside, high - 1e-3)
        eta = self.function.forward(inside)
        usable = np.isfinite(eta)
        return np.where(usable, eta, self.function.forward(np.sqrt(variance) + 1e-3))

    # The likelihood

    def constants(self, y: np.ndarray, weights: Weights) -> np.ndarray:
        """The sums over these rows that `loglik` needs beside the deviance."""
        return np.zeros(0)

    def loglik(self, deviance: float, constants: np.ndarray, nobs: float) -> float:
        """The log-likelihood, or NaN where there is none."""
        return math.nan

    # Where that is NaN because counts are not whole, some rows' share at rounded counts.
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

    def sides(self, y: np.ndarray) -> np.ndarray:
        """-1 or 1 for rows fitted perfectly at that infinity, and otherwise 0."""
        side = np.zeros(y.shape[1], np.int8)
        for end, bound, sign in zip(
            self.function.ends, self.bounds, (-1, 1), strict=True
        ):
            if end is not None and self.can_separate:
                side += (y[0] == bound).view(np.int8) * np.int8(sign)
        return side

    def obstacles(self, y: np.ndarray) -> np.ndarray:
        """For each of the `escapes`, 1 in the rows that it would make impossible."""
        side = self.sides(y)
        return np.array([side != -1, side != 1], float)

    @property
    def escapes(self) -> np.ndarray:
        """The directions, one in each row, in which a group's predictors may run off."""
        return np.array([[-1.0], [1.0]])

    def margins(self, y: np.ndarray, move: np.ndarray) -> np.ndarray:
        """How far `move` takes each row toward a perfect fit; negative if away."""
        side = self.sides(y)
        return np.where(side == 0, -np.abs(move), side * move)

    def push(
        self, eta: np.ndarray, move: np.ndarray, which: np.ndarray | None = None
    ) -> np.ndarray:
        """The limit of `eta + t * move` as `t` grows, where `which` margins say so."""
        low, high = self.function.ends
        low, high = low or -math.inf, high or math.inf
        which = np.abs(move) > MOVED if which is None else which
        fresh = (eta != low) & (eta != high)  # an earlier limit is infinitely farther
        return np.where(which & fresh, np.where(move < 0, low, high), eta)


@dataclass(frozen=True)
class VarianceFamily(Family):
    """A family given by its variance function and its unit deviance."""

    def variance(self, mu: np.ndarray) -> np.ndarray | float:
        """The variance at unit dispersion."""
        raise NotImplementedError

    def growth(self, mu: np.ndarray) -> np.ndarray | float:
        """The derivative of the variance's logarithm."""
        raise NotImplementedError

    def half_deviance(self, y: np.ndarray, mu: np.ndarray) -> np.ndarray:
        """The integral of `(t - y) / variance(t)` from `y` to `mu`."""
        raise NotImplementedError

    def terms(self, y: np.ndarray, eta: np.ndarray, auxiliary: np.ndarray) -> RowTerms:
        """The quasi-likelihood's loss and derivatives."""
        link = self.function
        mu = link.mean(eta)
        error, rise, variance = mu - y, link.slope(eta, mu), self.variance(mu)
        natural = rise is variance or self.quadratic  # the ratio is exactly one
        ratio = 1.0 if natural else _over(rise, variance)
        slope = error if natural else error * ratio

        def loss() -> np.ndarray:
            low = self.bounds[0]
            if link.ends[0] is None and (mu.min() <= low or np.isnan(rise).any()):
                return np.full(eta.shape[1], np.nan)
            return self.half_deviance(y[0], mu[0])

        def expected() -> np.ndarray:
            if natural and not self.quadratic:
                return np.asarray(rise)
            return np.multiply(rise, ratio, out=np.empty(eta.shape))

        def observed() -> np.ndarray:
            if self.link == self.canonical_link:
                return expected()
            bend = link.bend(eta, mu) - rise * self.growth(mu)
            return rise * ratio + slope * bend

        return RowTerms(
            loss, slope, observed, expected, lambda: _over(error * error, variance)[0]
        )


def _over(top: np.ndarray | float, bottom: np.ndarray | float) -> np.ndarray:
    """A ratio that is 0 where both parts have underflowed to 0."""
    return np.asarray(top / (bottom + 1e-307))
