"""Sufficient statistics in one read, and the estimates that follow from them."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastglm.design.formula import Variable
from fastglm.errors import ArgumentError, DataError, FitWarning
from fastglm.expfam.conjugate import update
from fastglm.expfam.distribution import Distribution
from fastglm.expfam.empirical import empirical_prior
from fastglm.expfam.groups import Groups
from fastglm.expfam.keys import alike, key_at
from fastglm.expfam.parameters import Parameters, brief
from fastglm.expfam.reading import Job, Sums, pool
from fastglm.expressions import Column, parse
from fastglm.sources import column_names


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """The sufficient statistics of each group, from `summarize`.

    Summaries of the same distribution, columns and groups add with `+`, and pickle.

    Examples
    --------
    >>> import pandas as pd
    >>> from fastglm.expfam import Beta, Bernoulli
    >>> old = summarize(Bernoulli, pd.DataFrame({"won": [1, 0, 0]}), "won")
    >>> new = summarize(Bernoulli, pd.DataFrame({"won": [0]}), "won")
    >>> (old + new).mle()
    Bernoulli(p=0.25)
    >>> (old + new).posterior(Beta(a=1, b=1))
    Beta(a=2.0, b=4.0)
    """

    distribution: type[Distribution]
    columns: tuple[str, ...]
    by: str | tuple[str, ...]
    _sums: Sums

    def __repr__(self) -> str:
        rows = f"{self._sums.tally.weight.sum():,.15g} rows"
        return f"<Summary of {self._subject}: {rows} in {len(self._sums):,} groups>"

    @property
    def _subject(self) -> str:
        grouped = f" by {self.by!r}" if self._sums.keys else ""
        return f"{self.distribution.__name__} for {list(self.columns)}{grouped}"

    @cached_property
    def _sorted(self) -> Sums:
        return self._sums.sorted()

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        if self._subject != other._subject:
            raise ArgumentError(
                f"A summary of {self._subject} does not add to one of "
                f"{other._subject}. Give both the same distribution, columns and by."
            )
        names = [self.by] if isinstance(self.by, str) else self.by
        pairs = list(map(alike, names, self._sums.keys, other._sums.keys))
        parts = [
            Sums(tuple(pair[side] for pair in pairs), summary._sums.tally)
            for side, summary in enumerate((self, other))
        ]
        return replace(self, _sums=pool(parts))

    def __radd__(self, other: int) -> "Summary":
        return self if other == 0 else NotImplemented  # where `sum` starts

    def mle(self) -> Any:
        """The maximum-likelihood distribution, or with `by`, the `Groups` of them.

        A group too small for its estimate gets NaN for what it cannot tell, and one
        `FitWarning` names such groups. Without `by`, that is a `DataError`.
        """
        kind, sums = self.distribution, self._sorted
        with np.errstate(all="ignore"):
            stack = kind._likeliest(sums.tally)
        if len(small := np.flatnonzero(stack._unknown())):
            need = f"{kind.__name__} needs {kind._needs}"
            if not sums.keys:
                raise DataError(
                    f"There is too little in {', '.join(self.columns)} for an "
                    f"estimate: {need}."
                )
            keys = [key_at(sums.keys, at) for at in small[:5]]
            shown = [repr(key[0] if isinstance(self.by, str) else key) for key in keys]
            shown += ["..."] * (len(small) > 5)
            warnings.warn(
                f"Too small for an estimate, and so NaN: {len(small):,} of "
                f"{len(sums):,} groups ({', '.join(shown)}). {need}.",
                FitWarning,
                stacklevel=2,
            )
        return self._result(stack, None)

    def posterior(self, prior: Any) -> Any:
        """The conjugate update of `prior`, or with `by`, the `Groups` of them.

        Parameters
        ----------
        prior
            A `Beta` for Bernoulli and binomial sums, a `Dirichlet` for multinomial, a
            `Gamma` for Poisson and exponential, or a `NormalWishart` for normal ones.
            `"empirical"` fits the beta or gamma prior to the groups.
        """
        tally = self._sorted.tally
        if isinstance(prior, str):
            if prior != "empirical":
                raise ArgumentError(
                    f"prior is a distribution or 'empirical', and not {brief(prior)}."
                )
            prior, warning = empirical_prior(self.distribution, tally)
            if warning:
                warnings.warn(warning, FitWarning, stacklevel=2)
        return self._result(update(self.distribution, tally, prior), prior)

    def _result(self, stack: Parameters, prior: Any) -> Any:
        if not self._sums.keys:
            return stack._member(0)
        return Groups(stack, self._sorted.keys, self.by, self.columns, prior)


def summarize(
    distribution: type[Distribution],
    data: Any,
    columns: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
) -> Summary:
    """Read the data once, and return the sufficient statistics of each group.

    Rows that lack a value, a key or a weight are dropped, with one `FitWarning`. A
    value outside the distribution's support is a `DataError`.

    Parameters
    ----------
    distribution
        A class, such as `expfam.Poisson`.
    data
        Anything that `fastglm.fit` reads.
    columns
        A name, or a list: successes and failures for `Binomial`, a count for each class
        for `Multinomial`, and the matrix row by row for `Wishart`.
    by
        A name, or a list of names, whose values make the groups.
    weights
        A column or an expression that counts how many rows each row stands for.

    Examples
    --------
    >>> import pandas as pd
    >>> from fastglm.expfam import Normal
    >>> summarize(Normal, pd.DataFrame({"x": [1.0, 2.0, 6.0, 7.0]}), "x").mle()
    Normal(mean=4.0, variance=6.5)
    """
    is_class = isinstance(distribution, type) and issubclass(distribution, Distribution)
    if not (is_class and hasattr(distribution, "rules")):
        raise ArgumentError(
            "summarize takes a class first, such as expfam.Poisson without brackets, "
            f"and not {brief(distribution)}."
        )
    names, keys = _names("columns", columns), _names("by", () if by is None else by)
    if not (names and distribution._takes(len(names))):
        raise ArgumentError(
            f"{distribution.__name__} is summed from {distribution._columns}, "
            f"and not from {brief(list(names))}."
        )
    plain = [tuple(Variable(n, Column(n)) for n in part) for part in (names, keys)]
    job = Job(
        distribution, distribution._tally, plain[0], plain[1], _weights(weights, data)
    )
    sums, reading, _ = job.run(data)
    if notice := reading.notice():
        warnings.warn(notice, FitWarning, stacklevel=2)
    return Summary(distribution, names, by if isinstance(by, str) else keys, sums)


def _names(argument: str, given: Any) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str | set)
    names = tuple(given) if several else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f"{argument} is a column's name or a list of names, and not {brief(given)}."
        )
    return tuple(map(str, names))


def _weights(text: str | None, data: Any) -> tuple[Variable, ...]:
    if text is None:
        return ()
    if not isinstance(text, str):
        raise ArgumentError(
            f"weights is a column's name or an expression, and not {brief(text)}."
        )
    named = text.isidentifier() or text in column_names(data)
    return (Variable(text, Column(text) if named else parse(text)),)
