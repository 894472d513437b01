"""Families by the names that users write."""

import re
from dataclasses import replace

from fastglm.errors import ArgumentError, suggestion
from fastglm.families.base import Family
from fastglm.families.binomial import Binomial, QuasiBinomial
from fastglm.families.counts import NegativeBinomial, Poisson, QuasiPoisson
from fastglm.families.multinomial import Multinomial
from fastglm.families.ordinal import Ordinal
from fastglm.families.power import (
    Exponential,
    Gamma,
    Gaussian,
    InverseGaussian,
    Tweedie,
)
from fastglm.families.shares import Beta, Dirichlet

FAMILIES: dict[str, type[Family]] = {
    kind.name: kind
    for kind in (
        Gaussian,
        Binomial,
        Poisson,
        Gamma,
        Exponential,
        InverseGaussian,
        QuasiPoisson,
        QuasiBinomial,
        Tweedie,
        NegativeBinomial,
        Multinomial,
        Ordinal,
        Beta,
        Dirichlet,
    )
}
# The families that take a number in brackets, and what it is called.
PARAMETERS = {"tweedie": "power", "negative_binomial": "theta", "beta": "precision"}
# Other libraries' names, for which an error suggests ours.
_ELSEWHERE = {
    "normal": "gaussian",
    "linear": "gaussian",
    "logistic": "binomial",
    "logit": "binomial",
    "bernoulli": "binomial",
    "softmax": "multinomial",
    "ordered": "ordinal",
    "polr": "ordinal",
    "clm": "ordinal",
    "cumulative": "ordinal",
    "tw": "tweedie",
    "nb": "negative_binomial",
    "negbin": "negative_binomial",
}


def resolve(family: str | Family, link: str | None = None) -> Family:
    """The family that a name such as `"tweedie(1.5)"` or an object stands for."""
    if link is not None and not isinstance(link, str):
        raise ArgumentError(f"link is a name such as 'log', and not {link!r}.")
    options = {"link": link.strip().lower()} if link else {}
    if isinstance(family, Family):
        return replace(family, **options)
    if not isinstance(family, str):
        raise ArgumentError(
            "family is a name such as 'poisson', or an object from fastglm.families, "
            f"and not {family!r}."
        )
    name, _, rest = (part.strip() for part in family.lower().partition("("))
    if name not in FAMILIES:
        hint = suggestion(_ELSEWHERE.get(name, name), FAMILIES)
        raise ArgumentError(
            f"Unknown family {family!r}.{hint} The families are {', '.join(FAMILIES)}."
        )
    if rest in ("", ")"):
        return FAMILIES[name](**options)
    if name not in PARAMETERS:
        raise ArgumentError(f"Write family={name!r}, and give a link as link=.")
    number = re.fullmatch(rf"(?:{PARAMETERS[name]}\s*=)?(.*)\)", rest)
    try:
        value = float(number[1] if number else "")
    except ValueError:
        raise ArgumentError(
            f"{family!r} needs its {PARAMETERS[name]} as a number, as in {name}(1.5)."
        ) from None
    return FAMILIES[name](value, **options)  # type: ignore[arg-type, call-arg]
