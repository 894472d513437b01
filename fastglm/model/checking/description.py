"""A first look at some data: each column's summary and one-way table, from one read."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fastglm.design.layout import named_expression
from fastglm.design.reading import LARGEST
from fastglm.design.transforms import Variable
from fastglm.engine import Engine, Scan
from fastglm.engine.aggregation import SAMPLE_SHARE, Aggregator
from fastglm.errors import ArgumentError, DataError, FitWarning
from fastglm.expressions import Column, columns, evaluate, kind_of, numbers, result_kind
from fastglm.expressions.arrays import present, values, wrap
from fastglm.expressions.resolving import as_operand
from fastglm.expressions.text import composed
from fastglm.kernels.groups import GroupSums, group
from fastglm.model.checking import plots
from fastglm.model.checking.groups import Grouper, SumsByValue, listed, merge_groups
from fastglm.model.checking.keys import ByKey, ByName, parse_by, typed_keys
from fastglm.model.checking.observed import (
    observed_amounts,
    observed_size,
    observed_tables,
)
from fastglm.passes.sweep import Sums, combine
from fastglm.sources import Batch, Source, column_names, open_source
from fastglm.sources.column_types import unify

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A one-way table lists this many labels, so that an id does not fill the memory.
MOST_LABELS = 10_000
# A batch is summed in pieces of this many rows, whose amounts stay in the cache.
_PIECE_ROWS = 2**16


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """What `describe` returns.

    Attributes
    ----------
    rows
        The number of rows.
    columns
        Each column's `kind`, its `missing` rows, its `distinct` values, and its `min`,
        `mean` and `max`. They are exact, and not weighted.
    by
        For each column, `rows` and `exposure` by its values or bands. With a response,
        also its total `actual`, and its mean `observed` between `lower` and `upper`.
    """

    rows: int
    columns: pd.DataFrame
    by: dict[ByName, pd.DataFrame]

    def __repr__(self) -> str:
        table = self.columns.to_string(na_rep="", float_format="{:,.6g}".format)
        return f"{self.rows:,} rows\n{table}"

    def plot_by(self, column: ByName) -> "Figure":
        """The exposure and the observed mean, by a column of `by`."""
        return plots.groups(self.by, column)


@dataclass(frozen=True, eq=False)
class _ColumnSums:
    """A column's known values: their count, sum, extremes and set."""

    count: int
    total: float
    ends: list[pa.Scalar]
    values: Aggregator

    @staticmethod
    def merged(parts: Sequence["_ColumnSums"]) -> "_ColumnSums":
        ends = sorted((end for part in parts for end in part.ends), key=_value)
        return _ColumnSums(
            sum(part.count for part in parts),
            sum(part.total for part in parts),
            ends[:1] + ends[-1:],
            Aggregator.merged([part.values for part in parts]),
        )

    def with_rows(self, array: pa.Array) -> "_ColumnSums":
        if not (known := present(array)).all():
            array = array.filter(wrap(known))
        if not len(array):
            return self
        (distinct,) = group([array], len(array)).keys
        ends, total = self.ends, np.nan
        if kind_of(distinct.type) != "text":
            x = values(distinct)
            least, greatest = distinct[int(x.argmin())], distinct[int(x.argmax())]
            ends = sorted([*ends, least, greatest], key=_value)
        if kind_of(distinct.type) in ("number", "integer", "boolean"):
            total = float(numbers(array).sum())
        self.values.add(GroupSums((composed(distinct),), np.zeros((len(distinct), 0))))
        count = self.count + len(array)
        return _ColumnSums(count, self.total + total, ends[:1] + ends[-1:], self.values)

    def row(self, rows: int) -> dict[str, Any]:
        ends = [_value(end) for end in self.ends] or [np.nan]
        low, high = (int(x) if isinstance(x, bool) else x for x in (ends[0], ends[-1]))
        return {
            "missing": rows - self.count,
            "distinct": sum(map(len, self.values.partitions())),
            "min": low,
            "mean": self.total / self.count if self.count else np.nan,
            "max": high,
        }


def _value(scalar: pa.Scalar) -> Any:
    return scalar.as_py()


_Result = tuple[Sums, list[_ColumnSums], list[SumsByValue]]


@dataclass(frozen=True)
class _DescribingPass:
    names: Sequence[str]
    keys: Sequence[ByKey]
    response: Variable | None
    weights: Variable | None
    allowance: float

    @np.errstate(all="ignore")
    def __call__(self, batches: Iterator[Batch]) -> _Result:
        sums, size = Sums(rows=0, used=0), observed_size(1)
        found = [
            _ColumnSums(0, 0.0, [], Aggregator(self.allowance)) for _ in self.names
        ]
        groupers = [Grouper(key, size, allowance=self.allowance) for key in self.keys]
        for batch in batches:
            table = batch.table
            sums.add("rows", table.num_rows)
            found = [own.with_rows(table[n]) for n, own in zip(self.names, found)]
            y, weight, used = self._outcome(batch)
            if not used.all():
                table, y, weight = table.filter(wrap(used)), y[used], weight[used]
            for start in range(0, len(y), _PIECE_ROWS):
                own = slice(start, start + _PIECE_ROWS)
                actual = (weight[own] * y[own])[None]
                amounts = observed_amounts(np.ones(actual.size), weight[own], actual)
                for key, grouper in zip(self.keys, groupers):
                    grouper.add(key.arrays(table[own]), amounts)
                sums.add("used", actual.size)
                sums.add("max_negated", -y[own].min())
                sums.add("not_binary", np.count_nonzero(y[own] * (1 - y[own])))
        return sums, found, [grouper.groups() for grouper in groupers]

    def _outcome(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The response, the weights, and the rows that have both and count."""
        ones = np.ones(batch.table.num_rows)
        y, weight = (
            numbers(evaluate(variable.expr, batch.table)) if variable else ones
            for variable in (self.response, self.weights)
        )
        used = ~np.isnan(y) & ~np.isnan(weight) & (weight != 0)
        for variable, x, bad, rule in (
            (self.weights, weight, (weight < 0) | (weight >= LARGEST), "0 or more"),
            (self.response, y, used & (np.abs(y) >= LARGEST), "a number"),
        ):
            if variable and bad.any():
                row = int(np.argmax(bad))
                raise DataError(
                    f"{variable.name} is {x[row]} in {batch.locate(row)}, but it must be "
                    f"finite and {rule}. Fix or filter out such rows."
                )
        return y, weight, used


def _merged(parts: Sequence[_Result]) -> _Result:
    sums, found, groups = zip(*parts)
    return (
        combine([[own] for own in sums])[0],
        [_ColumnSums.merged(column) for column in zip(*found)],
        [merge_groups(key) for key in zip(*groups)],
    )


def _open(
    data: Any, names: Sequence[str], more: Sequence[str], threads: int
) -> tuple[Source, dict[str, str]]:
    """The source without the columns that no model can use, and the types of those."""
    stored = open_source(data, [], threads=threads, verbatim=names).kept_schema
    unusable = {}
    for name, kind in zip(stored.names, stored.types):
        try:
            unify(name, {kind: ""})
        except DataError:
            unusable[name] = str(kind)
    wanted = dict.fromkeys([*(name for name in names if name not in unusable), *more])
    return open_source(data, list(wanted), threads=threads), unusable


def _typed(variable: Variable | None, source: Source) -> Variable | None:
    if variable is None:
        return None
    expr = as_operand(variable.expr, source.types)
    if result_kind(expr, source.kinds) not in ("number", "integer", "boolean"):
        raise ArgumentError(
            f"{variable.name} does not hold numbers, so it has no mean. For the share of "
            f"one class, write {variable.name} == 'yes'."
        )
    return replace(variable, expr=expr)


def describe(
    data: Any,
    response: str | None = None,
    weights: str | None = None,
    *,
    by: Sequence[ByName] = (),
    memory: int | str | None = None,
    progress: bool | None = None,
) -> Description:
    """Summarise every column, and tabulate the response by each, from one read.

    Parameters
    ----------
    data
        Anything that `fit` takes.
    response
        A column or an expression, whose mean each one-way table shows.
    weights
        Each row's exposure. For claims a year, write `response="claims / years"` and
        `weights="years"`.
    by
        Further tables, by expressions, bands or tuples of columns, as in `evaluate`.
    memory, progress
        As in `fit`. Distinct values past the budget wait in the temporary folder.

    Examples
    --------
    >>> import pandas as pd
    >>> data = pd.DataFrame({"y": [0, 1, 1, 1], "g": ["a", "a", "b", "b"]})
    >>> describe(data, response="y").by["g"].observed.tolist()
    [0.5, 1.0]
    """
    given = [
        named_expression("response", response, data),
        named_expression("weights", weights, data),
    ]
    names, further = column_names(data), parse_by(by, data)
    more = [name for variable in filter(None, given) for name in columns(variable.expr)]
    more += [name for key in further for name in key.columns]
    with Engine(memory, progress) as engine:
        source, unusable = _open(data, names, more, engine.threads)
        usable = [name for name in names if name not in unusable]
        keys = {name: ByKey(name, (Variable(name, Column(name)),)) for name in usable}
        typed = typed_keys(
            [*keys.values(), *(k for k in further if k.name not in keys)], source, ()
        )
        scan = Scan(engine, source)
        allowance = SAMPLE_SHARE * scan.sample_bytes / max(len(typed), 1)
        outcome, weight = (_typed(variable, source) for variable in given)
        task = _DescribingPass(usable, typed, outcome, weight, allowance)
        sums, found, groups = scan.stream(task, _merged, "Describing")
    rows, used = sums["rows"], sums["used"]
    if not used:
        lacking = (
            " with a response and a weight above zero"
            if rows
            else " that meet its filter"
        )
        raise DataError(f"{source.name} has no rows{lacking}.")
    if used < rows:
        warnings.warn(
            f"The one-way tables leave out {rows - used:,} of {rows:,} rows, whose "
            "response or weight is missing, or whose weight is zero.",
            FitWarning,
            stacklevel=2,
        )
    summaries = {name: {"kind": kind} for name, kind in unusable.items()}
    for name, own in zip(usable, found):
        kind = "category" if source.types[name].values else source.kinds[name]
        summaries[name] = {"kind": kind} | own.row(rows)
    heading = ["kind", "missing", "distinct", "min", "mean", "max"]
    index = pd.Index(names, name="column")
    table = partial(_one_way, sums if outcome else None)
    return Description(
        rows,
        pd.DataFrame([summaries[name] for name in names], index, heading),
        {key.name: table(key, own) for key, own in zip(typed, groups)},
    )


def _one_way(response: Sums | None, key: ByKey, groups: SumsByValue) -> pd.DataFrame:
    index, sums = listed(key, groups, MOST_LABELS)
    least = -response["max_negated"] if response else 0
    are_shares = response is not None and not response["not_binary"]
    (table,) = observed_tables(sums, index, 1, least, are_shares)
    table = table if response else table[["rows", "exposure"]]
    table.attrs["ordered"] = key.ordered
    return table
