"""Sufficient statistics in one read, and the estimates that follow from them."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastglm.design.formula import Variable
from fastglm.design.layout import named_expression
from fastglm.engine.aggregation import Aggregator
from fastglm.errors import ArgumentError, DataError, FitWarning
from fastglm.expfam.conjugate import update
from fastglm.expfam.distribution import Distribution
from fastglm.expfam.empirical import empirical_prior
from fastglm.expfam.groups import Groups
from fastglm.expfam.keys import in_common_type, key_at
from fastglm.expfam.parameters import Parameters, brief
from fastglm.expfam.summing import SummingPass
from fastglm.expressions import Column
from fastglm.kernels.groups import GroupSums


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
    _sums: Aggregator

    def __repr__(self) -> str:
        rows, groups = 0.0, 0
        for table in self._sums.partitions():
            rows += self.distribution._sufficient(table.sums).weight.sum()
            groups += len(table)
        return f"<Summary of {self._subject}: {rows:,.15g} rows in {groups:,} groups>"

    @property
    def _subject(self) -> str:
        grouped = f" by {self.by!r}" if self._key_names else ""
        return f"{self.distribution.__name__} for {list(self.columns)}{grouped}"

    @property
    def _key_names(self) -> tuple[str, ...]:
        return (self.by,) if isinstance(self.by, str) else self.by

    @property
    def _key_types(self) -> list[Any]:
        return [column.type for column in next(self._sums.partitions()).keys]

    @cached_property
    def _sorted(self) -> GroupSums:
        return self._sums.result().sorted()

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        if self._subject != other._subject:
            raise ArgumentError(
                f"A summary of {self._subject} does not add to one of "
                f"{other._subject}. Give both the same distribution, columns and by."
            )
        if self._key_types == other._key_types:
            return replace(self, _sums=Aggregator.merged([self._sums, other._sums]))
        # The type that holds the keys of both depends on all of them.
        left, right = self._sums.result(), other._sums.result()
        pairs = map(in_common_type, self._key_names, left.keys, right.keys)
        total = self._sums.emptied()
        for table, keys in zip((left, right), zip(*pairs)):
            total.add(GroupSums(keys, table.sums))
        return replace(self, _sums=total)

    def __radd__(self, other: int) -> "Summary":
        return self if other == 0 else NotImplemented  # where `sum` starts

    def mle(self) -> Any:
        """The maximum-likelihood distribution, or with `by`, the `Groups` of them.

        A group too small for its estimate gets NaN for what it cannot tell, and one
        `FitWarning` names such groups. Without `by`, that is a `DataError`.
        """
        kind, sums = self.distribution, self._sorted
        with np.errstate(all="ignore"):
            stack = kind._mle(kind._sufficient(sums.sums))
        if len(small := np.flatnonzero(stack._unknown())):
            need = f"{kind.__name__} needs {kind._needs}"
            if not sums.keys:
                raise DataError(
                    f"There is too little in {', '.join(self.columns)} for an "
                    f"estimate: {need}."
                )
            keys = [key_at(sums.keys, at) for at in small[:5]]
            shown = [repr(key[0] if isinstance(self.by, str) else key) for key in keys]
            if len(small) > len(shown):
                shown.append("...")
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
        stats = self.distribution._sufficient(self._sorted.sums)
        if isinstance(prior, str):
            if prior != "empirical":
                raise ArgumentError(
                    f"prior is a distribution or 'empirical', and not {brief(prior)}."
                )
            prior, warning = empirical_prior(self.distribution, stats)
            if warning:
                warnings.warn(warning, FitWarning, stacklevel=2)
        return self._result(update(self.distribution, stats, prior), prior)

    def _result(self, stack: Parameters, prior: Any) -> Any:
        if not self._key_names:
            return stack._member(0)
        return Groups(stack, self._sorted.keys, self.by, self.columns, prior)


def summarize(
    distribution: type[Distribution],
    data: Any,
    columns: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    *,
    memory: int | float | str | None = None,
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
    memory
        A budget for each process, such as `"2GB"`, as in `fastglm.fit`. Sums that it has
        no room for wait in the temporary folder.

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
    values, groups = ([Variable(n, Column(n)) for n in part] for part in (names, keys))
    weight = named_expression("weights", weights, data)
    summing = SummingPass(
        distribution, distribution._sufficient, values, groups, weight
    )
    summed, _ = summing.run(data, memory)
    if notice := summed.notice():
        warnings.warn(notice, FitWarning, stacklevel=2)
    return Summary(
        distribution, names, by if isinstance(by, str) else keys, summed.sums
    )


def _names(argument: str, given: Any) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str | set)
    names = tuple(given) if several else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f"{argument} is a column's name or a list of names, and not {brief(given)}."
        )
    return tuple(map(str, names))
