"""From linear predictors, which are never NULL, to means in SQL."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fastglm.families.base import MOVED
from fastglm.families.links import FAR
from fastglm.model.output.sql_dialect import Dialect, case, total

# The normal tail is a polynomial of this degree in (z - 4) / (z + 4), to 1e-14.
_TAIL_DEGREE, _TAIL_CENTRE = 23, 4
# The predictor of a class that a limit has ruled out.
_GONE = -1e30


def _probit(sql: Dialect, eta: str) -> str:
    """The normal distribution function, as most databases have no `erf`."""
    from numpy.polynomial import chebyshev
    from scipy.special import erfcx

    def smooth(u: Any) -> Any:  # (1 + z) exp(z^2 / 2) Phi(-z)
        z = _TAIL_CENTRE * (1 + u) / (1 - u)
        return (1 + z) * erfcx(z / math.sqrt(2)) / 2

    rising = chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, _TAIL_DEGREE))

    def body(names: list[str]) -> str:
        x, z = names[0], f"ABS({names[0]})"
        u = f"(({z} - {_TAIL_CENTRE}) / ({z} + {_TAIL_CENTRE}))"
        tail = f"EXP(-{x} * {x} / 2) * {sql.polynomial(rising.tolist(), u)} / (1 + {z})"
        low = f"{x} < 0"
        return f"({case([(low, '0')], '1')} + {case([(low, '1')], '-1')} * {tail})"

    return sql.let([sql.clip(eta, -37, 37)], body)


def _cloglog(sql: Dialect, eta: str) -> str:
    def body(names: list[str]) -> str:
        (rate,) = names  # 1 - exp(-rate) loses the digits of a small rate
        series = f"{rate} * (1 - {rate} * ({sql.number(0.5)} - {rate} / 6))"
        small = f"{rate} < {sql.number(1e-4)}"
        return case([(small, series)], f"1 - {sql.exp(f'-{rate}')}")

    return sql.let([sql.exp(eta)], body)


MEANS: dict[str, Callable[[Dialect, str], str]] = {
    "identity": lambda sql, eta: eta,
    "log": lambda sql, eta: sql.exp(eta),
    "logit": lambda sql, eta: f"(1 / (1 + {sql.exp(f'-{eta}')}))",
    "probit": _probit,
    "cloglog": _cloglog,
    "cauchit": lambda sql, eta: f"(ATAN2(1, -{eta}) / {sql.number(math.pi)})",
    "sqrt": lambda sql, eta: f"POWER({eta}, 2)",
    "inverse": lambda sql, eta: f"(1 / NULLIF({eta}, 0))",
    "inverse_squared": lambda sql, eta: f"(1 / NULLIF(SQRT(GREATEST({eta}, 0)), 0))",
}


def share(sql: Dialect, leads: Sequence[str]) -> str:
    """A class's softmax share, given how far each other class's predictor is ahead."""
    odds = [f"EXP({sql.clip(lead, -700, 700)})" for lead in leads]
    return f"(1 / {total(['1', *odds])})"


def limiting_share(
    sql: Dialect, etas: Sequence[str], moves: Sequence[Sequence[str]], own: int
) -> str:
    """The share of class `own` at the limits, as `Multinomial.push` finds it."""
    gone = sql.number(_GONE)

    def behind(values: list[str], margin: float, among: Sequence[str]) -> list[str]:
        """`among`, less the classes whose values trail the best by the margin."""
        bound = f"GREATEST({', '.join(values)}) - {sql.number(margin)}"
        return [
            case([(f"{v} < {bound}", gone)], kept) for v, kept in zip(values, among)
        ]

    def after(level: int, eta: list[str]) -> str:
        if level == len(moves):
            others = eta[:own] + eta[own + 1 :]
            return share(sql, [f"{other} - {eta[own]}" for other in others])
        return sql.let(
            behind(eta, FAR - 1, moves[level]),
            lambda move: sql.let(
                behind(move, MOVED, eta), lambda left: after(level + 1, left)
            ),
        )

    return sql.let(etas, lambda eta: after(0, eta))
