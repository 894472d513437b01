"""Links between a mean `mu` and its linear predictor `eta`."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastglm.families.sql import Sql
from fastglm.kernels.elementary import exp, log, log1p

# The predictor that stands for infinity in a separated fit. An exponential tail is at its
# limit there to any precision, yet its square and cube do not underflow.
LIMIT_ETA = 200.0
# The greatest argument that is given to `exp` where an infinite result would lead to NaN.
_MOST_EXPONENT = 700.0


class Tails(NamedTuple):
    """Both tails of a probability `p = 1 - q`, neither of which rounds to zero.

    With `f = dp/deta`, the hazard is `f / q` and the reversed hazard `f / p`. They are the
    derivatives of `-log q` and of `log p`.
    """

    log_p: np.ndarray
    log_q: np.ndarray
    reversed_hazard: np.ndarray
    hazard: np.ndarray


class Link:
    """A link function, with its inverse, that inverse's derivatives, and its SQL."""

    # The predictors that stand for a mean of 0 and of 1, where no finite one gives that mean.
    ends: tuple[float | None, float | None] = (None, None)
    # The power of the mean that the predictor is, with 0 for the logarithm; or else None.
    power: float | None = None
    # Whether `log(mu)` and `log(1 - mu)` are both concave in the predictor.
    log_concave = True

    def forward(self, mu: np.ndarray) -> np.ndarray:
        """The predictor that gives this mean."""
        raise NotImplementedError

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The inverse link."""
        raise NotImplementedError

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        """`dmu/deta`; NaN outside the link's range."""
        raise NotImplementedError

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        """`d2mu/deta2`."""
        raise NotImplementedError

    def mean_sql(self, sql: Sql, eta: str) -> str:
        """The inverse link in SQL."""
        raise NotImplementedError

    def complement(self, eta: np.ndarray) -> np.ndarray:
        """One less the mean, to its own last digit, for a link that is symmetric about 0."""
        return self.mean(-eta)

    def complement_sql(self, sql: Sql, eta: str) -> str:
        """The same in SQL."""
        return self.mean_sql(sql, f"(-{eta})")

    def tails(self, eta: np.ndarray) -> Tails:
        """The mean as a probability; NaN where it is none."""
        density = self.derivative(eta)
        p = np.where(np.isnan(density), np.nan, self.mean(eta))
        return Tails(log(p), log1p(-p), density / p, density / (1 - p))

    def tail_curvatures(
        self, eta: np.ndarray, tails: Tails
    ) -> tuple[np.ndarray, np.ndarray]:
        """The second derivatives of `-log p` and of `-log q`."""
        second = self.second_derivative(eta)
        return (
            tails.reversed_hazard**2 - second / exp(tails.log_p),
            tails.hazard**2 + second / exp(tails.log_q),
        )


class Identity(Link):
    """`eta = mu`."""

    power = 1.0

    def forward(self, mu: np.ndarray) -> np.ndarray:
        return mu

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return eta

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        return np.ones(eta.shape)

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        return np.zeros(eta.shape)

    def mean_sql(self, sql: Sql, eta: str) -> str:
        return eta


class Sqrt(Link):
    """`eta = sqrt(mu)`, the positive root."""

    power = 0.5

    def forward(self, mu: np.ndarray) -> np.ndarray:
        return np.sqrt(mu)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return eta * eta

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        return np.where(eta > 0, 2 * eta, np.nan)

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        return np.full(eta.shape, 2.0)

    def mean_sql(self, sql: Sql, eta: str) -> str:
        return f"POWER({eta}, 2)"


class Inverse(Link):
    """`eta = 1 / mu`."""

    power = -1.0
    log_concave = False

    def forward(self, mu: np.ndarray) -> np.ndarray:
        return 1 / mu

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return 1 / eta

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        return -1 / (eta * eta)

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        return 2 / (eta * eta * eta)

    def mean_sql(self, sql: Sql, eta: str) -> str:
        return f"(1 / NULLIF({eta}, 0))"


class InverseSquared(Link):
    """`eta = 1 / mu ** 2`."""

    power = -2.0
    log_concave = False

    def forward(self, mu: np.ndarray) -> np.ndarray:
        return 1 / (mu * mu)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(eta)

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        return -0.5 / (eta * np.sqrt(eta))

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        return 0.75 / (eta * eta * np.sqrt(eta))

    def mean_sql(self, sql: Sql, eta: str) -> str:
        return f"(1 / NULLIF(SQRT(GREATEST({eta}, 0)), 0))"


class Log(Link):
    """`eta = log(mu)`."""

    ends = (-LIMIT_ETA, None)
    power = 0.0

    def forward(self, mu: np.ndarray) -> np.ndarray:
        return np.log(mu)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return exp(eta)

    derivative = second_derivative = mean

    def mean_sql(self, sql: Sql, eta: str) -> str:
        return sql.exp(eta)

    def tails(self, eta: np.ndarray) -> Tails:
        p, q = exp(eta), -np.expm1(eta)
        return Tails(eta, _log_tail(q, p), np.ones(eta.shape), p / q)

    def tail_curvatures(
        self, eta: np.ndarray, tails: Tails
    ) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(eta.shape), tails.hazard * (tails.hazard + 1)


def _log_tail(tail: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`log(tail)`, which near 1 is known better from `other = 1 - tail`."""
    return np.where(tail < 0.5, log(tail), log1p(-other))


class Logit(Link):
    """The logistic distribution's quantile function."""

    ends = (-LIMIT_ETA, LIMIT_ETA)

    def forward(self, mu: np.ndarray) -> np.ndarray:
        return np.log(mu / (1 - mu))

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return 1 / (1 + exp(-eta))

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        odds = exp(-np.abs(eta))
        return odds / (1 + odds) ** 2

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        return self.derivative(eta) * np.tanh(-eta / 2)

    def mean_sql(self, sql: Sql, eta: str) -> str:
        return f"(1 / (1 + {sql.exp(f'-{eta}')}))"

    def tails(self, eta: np.ndarray) -> Tails:
        shared = log1p(exp(-np.abs(eta)))
        log_p, log_q = np.minimum(eta, 0) - shared, np.minimum(-eta, 0) - shared
        return Tails(log_p, log_q, exp(log_q), exp(log_p))

    def tail_curvatures(
        self, eta: np.ndarray, tails: Tails
    ) -> tuple[np.ndarray, np.ndarray]:
        variance = tails.hazard * tails.reversed_hazard
        return variance, variance


class Probit(Link):
    """The normal distribution's quantile function."""

    ends = (-LIMIT_ETA, LIMIT_ETA)
    # From here on, five terms of a series give `hazard(z) - z` better than subtraction does.
    _SERIES_FROM = 50.0
    # In SQL the tail is a polynomial of this degree in `(z - 4) / (z + 4)`, good to 1e-14,
    # up to the `z` past which it would underflow.
    _SQL_DEGREE, _SQL_CENTRE, _SQL_MOST = 23, 4, 37

    def forward(self, mu: np.ndarray) -> np.ndarray:
        from scipy.special import ndtri

        return ndtri(mu)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        return ndtr(eta)

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        return exp(-0.5 * eta * eta) / math.sqrt(2 * math.pi)

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        return -eta * self.derivative(eta)

    def mean_sql(self, sql: Sql, eta: str) -> str:
        """By a Chebyshev approximation, as most databases have no `erf`."""
        from numpy.polynomial import chebyshev
        from scipy.special import erfcx

        centre = self._SQL_CENTRE

        def smooth(u: Any) -> Any:  # (1 + z) exp(z^2 / 2) Phi(-z)
            z = centre * (1 + u) / (1 - u)
            return (1 + z) * erfcx(z / math.sqrt(2)) / 2

        series = chebyshev.chebinterpolate(smooth, self._SQL_DEGREE)
        rising = chebyshev.cheb2poly(series).tolist()

        def body(names: list[str]) -> str:
            x, z = names[0], f"ABS({names[0]})"
            u = f"(({z} - {centre}) / ({z} + {centre}))"
            tail = f"EXP(-{x} * {x} / 2) * {sql.polynomial(rising, u)} / (1 + {z})"
            step = sql.case([(f"{x} < 0", "0")], "1")
            sign = sql.case([(f"{x} < 0", "1")], "-1")
            return f"({step} + {sign} * {tail})"

        return sql.let([sql.clip(eta, -self._SQL_MOST, self._SQL_MOST)], body)

    def tails(self, eta: np.ndarray) -> Tails:
        from scipy.special import erfcx

        # The smaller tail is the density times Mills' ratio, which never underflows.
        mills = erfcx(np.abs(eta) / math.sqrt(2)) * math.sqrt(math.pi / 2)
        density = self.derivative(eta)
        small = density * mills
        log_small = log(mills) - 0.5 * (eta * eta + math.log(2 * math.pi))
        log_large, negative = log1p(-small), eta < 0
        over_small, over_large = 1 / mills, density / (1 - small)
        return Tails(
            np.where(negative, log_small, log_large),
            np.where(negative, log_large, log_small),
            np.where(negative, over_small, over_large),
            np.where(negative, over_large, over_small),
        )

    def tail_curvatures(
        self, eta: np.ndarray, tails: Tails
    ) -> tuple[np.ndarray, np.ndarray]:
        return (
            self._hazard_derivative(-eta, tails.reversed_hazard),
            self._hazard_derivative(eta, tails.hazard),
        )

    def _hazard_derivative(self, z: np.ndarray, hazard: np.ndarray) -> np.ndarray:
        excess = hazard - z
        if (far := z > self._SERIES_FROM).any():
            excess[far] = np.polyval([706, -74, 10, -2, 1], z[far] ** -2) / z[far]
        return hazard * excess


class Cloglog(Link):
    """`eta = log(-log(1 - mu))`: the chance of any event, at the rate `exp(eta)`."""

    ends = (-LIMIT_ETA, LIMIT_ETA)
    # Below these rates, three terms of a series are better than a difference from 1.
    _SERIES_BELOW, _SQL_SERIES_BELOW = 1e-2, 1e-4

    def forward(self, mu: np.ndarray) -> np.ndarray:
        return np.log(-np.log1p(-mu))

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return -np.expm1(-exp(eta))

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        return exp(eta - exp(eta))

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        return self.derivative(eta) * -np.expm1(np.minimum(eta, _MOST_EXPONENT))

    def mean_sql(self, sql: Sql, eta: str) -> str:
        def body(names: list[str]) -> str:
            (rate,) = names
            series = f"{rate} * (1 - {rate} * ({sql.number(0.5)} - {rate} / 6))"
            small = f"{rate} < {sql.number(self._SQL_SERIES_BELOW)}"
            return sql.case([(small, series)], f"1 - {sql.exp(f'-{rate}')}")

        return sql.let([sql.exp(eta)], body)

    def complement(self, eta: np.ndarray) -> np.ndarray:
        return exp(-exp(eta))

    def complement_sql(self, sql: Sql, eta: str) -> str:
        return sql.exp(f"-{sql.exp(eta)}")

    def tails(self, eta: np.ndarray) -> Tails:
        rate = exp(np.clip(eta, -_MOST_EXPONENT, _MOST_EXPONENT))
        p, q = -np.expm1(-rate), exp(-rate)
        log_p = _log_tail(p, q) + np.minimum(eta + _MOST_EXPONENT, 0)
        return Tails(log_p, -rate, rate * q / p, rate)

    def tail_curvatures(
        self, eta: np.ndarray, tails: Tails
    ) -> tuple[np.ndarray, np.ndarray]:
        rate = tails.hazard
        small = np.minimum(rate, self._SERIES_BELOW)
        series = small * (1 / 2 + small * (1 / 12 - small * small / 720))
        excess = np.where(rate == small, series, tails.reversed_hazard - 1 + rate)
        return tails.reversed_hazard * excess, rate


class Cauchit(Link):
    """The Cauchy distribution's quantile function."""

    # Its tails fall only as `1 / eta`, so its limits lie much farther out.
    ends = (-1e30, 1e30)
    log_concave = False

    def forward(self, mu: np.ndarray) -> np.ndarray:
        return np.tan(math.pi * (mu - 0.5))

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return np.arctan2(1, -eta) / math.pi

    def derivative(self, eta: np.ndarray) -> np.ndarray:
        return 1 / (math.pi * (1 + eta * eta))

    def second_derivative(self, eta: np.ndarray) -> np.ndarray:
        return -2 * math.pi * eta * self.derivative(eta) ** 2

    def mean_sql(self, sql: Sql, eta: str) -> str:
        return f"(ATAN2(1, -{eta}) / {sql.number(math.pi)})"

    def tails(self, eta: np.ndarray) -> Tails:
        p, q, density = self.mean(eta), self.mean(-eta), self.derivative(eta)
        return Tails(_log_tail(p, q), _log_tail(q, p), density / p, density / q)


LINKS: dict[str, Link] = {
    "identity": Identity(),
    "log": Log(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": Cloglog(),
    "cauchit": Cauchit(),
    "sqrt": Sqrt(),
    "inverse": Inverse(),
    "inverse_squared": InverseSquared(),
}
