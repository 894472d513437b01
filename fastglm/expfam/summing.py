"""The one pass that turns the rows of any source into sufficient statistics by group."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.design.formula import Formula, Term, Variable
from fastglm.design.layout import Inputs, VariableLayout
from fastglm.design.reading import read
from fastglm.engine import Engine, Scan
from fastglm.engine.aggregation import SAMPLE_SHARE, Aggregator
from fastglm.errors import DataError
from fastglm.expfam.distribution import Distribution
from fastglm.expfam.sufficient import SufficientStatistics
from fastglm.expressions import Column, columns, evaluate, result_kind
from fastglm.expressions.arrays import wrap
from fastglm.expressions.resolving import Types, as_operand, resolve
from fastglm.kernels.groups import GroupSums, group
from fastglm.sources import Batch, Source, open_source
from fastglm.sources.column_types import is_text

# Batches are joined until they hold this many values, so that a group has several rows.
_RUN_VALUES = 2**19
# Under a small budget runs are shorter, as each value may become a group of this size.
_GROUP_BYTES = 64
# The columns whose values an error shows.
_MOST_SHOWN = 9


@dataclass(frozen=True)
class Summed:
    """The sums of the usable rows, and the counts of those left out, by cause and column."""

    sums: Aggregator
    dropped: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)

    def notice(self) -> str | None:
        """The warning that counts incomplete rows."""
        if not (rows := self.dropped["missing"]):
            return None
        each = ", ".join(f"{name}: {count:,}" for name, count in self.missing.items())
        noun = "row" if rows == 1 else "rows"
        return f"Dropped {rows:,} {noun} with missing values ({each})."


def _merged(parts: list[Summed]) -> Summed:
    return Summed(
        Aggregator.merged([part.sums for part in parts]),
        sum((part.dropped for part in parts), Counter()),
        sum((part.missing for part in parts), Counter()),
    )


class _Observations(NamedTuple):
    """Checked rows: their key columns, a row of `values` for each, and their weights."""

    keys: Sequence[pa.Array]
    values: np.ndarray
    weights: np.ndarray | None


@dataclass(frozen=True)
class SummingPass:
    """Sums `values`, which `distribution` must support, into `sufficient` by `keys`."""

    distribution: type[Distribution]
    sufficient: type[SufficientStatistics]
    values: Sequence[Variable]
    keys: Sequence[Variable]
    weight: Variable | None = None

    def run(self, data: Any, memory: int | float | str | None) -> tuple[Summed, Source]:
        """Read the data once, and return the sums and the opened source."""
        variables = filter(None, (*self.values, self.weight, *self.keys))
        used = (name for variable in variables for name in columns(variable.expr))
        names = list(dict.fromkeys(used))
        labels = [v.expr.name for v in self.keys if isinstance(v.expr, Column)]
        with Engine(memory) as engine:
            source = open_source(data, names, threads=engine.threads, labels=labels)
            resolved = self._resolved(source.types)
            layout = resolved._layout(source)
            scan = Scan(engine, source)
            allowance = SAMPLE_SHARE * scan.sample_bytes
            task = partial(resolved._sum_batches, layout, allowance)
            summed: Summed = scan.stream(task, _merged, "Summing")
        summed.sums.compact()
        if not summed.sums.at_least:
            reason = summed.notice() or "Check its filter and its weights."
            raise DataError(f"{source.name} has no rows to sum. {reason}")
        return summed, source

    def _resolved(self, types: Types) -> "SummingPass":
        """This pass, with each expression as its columns' types define it."""
        values, keys = (
            [replace(variable, expr=resolve(variable.expr, types)) for variable in part]
            for part in (self.values, self.keys)
        )
        weight = self.weight and replace(
            self.weight, expr=as_operand(self.weight.expr, types)
        )
        return replace(self, values=values, keys=keys, weight=weight)

    def _layout(self, source: Source) -> VariableLayout:
        """The values, read as the predictors of a formula that has no response."""
        for variable in filter(None, (*self.values, self.weight)):
            kind = result_kind(variable.expr, source.kinds)
            if kind in ("text", "time", "duration"):
                held = "text" if kind == "text" else f"{kind}s"
                raise DataError(
                    f"{variable.name} holds {held} in {source.name}, but it must hold "
                    "numbers or booleans to be summed."
                )
        terms = tuple(Term(variable.name, (variable,)) for variable in self.values)
        formula = Formula(
            text="", response=(), intercept=False, terms=terms, offsets=(), absorbed=()
        )
        return VariableLayout(Inputs(formula, frequencies=self.weight), source.kinds)

    def _sum_batches(
        self, layout: VariableLayout, allowance: float, batches: Iterator[Batch]
    ) -> Summed:
        summed = Summed(Aggregator(allowance, self.sufficient.pool))
        checked = (self._read(batch, layout, summed) for batch in batches)
        for run in _runs(checked, min(_RUN_VALUES, allowance / _GROUP_BYTES)):
            codes, groups, keys = group(run.keys, len(run.values))
            # Text is widened, since all the keys together may pass 2 GB.
            keys = tuple(
                k.cast(pa.large_string()) if is_text(k.type) else k for k in keys
            )
            summands = self.distribution._summands(run.values)
            stats = self.sufficient.of(codes, groups, summands, run.weights)
            summed.sums.add(GroupSums(keys, stats.state))
        return summed

    def _read(
        self, batch: Batch, layout: VariableLayout, summed: Summed
    ) -> _Observations:
        """A batch's usable rows. Those left out are counted in `summed`."""
        named = {key.name: evaluate(key.expr, batch.table) for key in self.keys}
        reading = read(batch, layout, required=named)
        summed.dropped.update(reading.dropped)
        summed.missing.update(reading.missing)
        keys = [named[key.name] for key in self.keys]
        if reading.kept is not None:
            keys = [column.take(wrap(reading.kept)) for column in keys]
        rows = [reading.rows.numbers[layout.number_rows[v.name]] for v in self.values]
        values = np.column_stack(rows) if len(rows) > 1 else rows[0][:, None]
        if fault := self.distribution._fault(values):
            shown = self.values if fault.column is None else [self.values[fault.column]]
            name = self.distribution.__name__
            rule = f"{name} takes {fault.wording}. Fix or filter out such rows"
            reading.refuse(
                np.arange(len(values)) != fault.row, shown[:_MOST_SHOWN], rule
            )
        return _Observations(keys, values, layout.weight(reading.rows))


def _runs(batches: Iterator[_Observations], least: float) -> Iterator[_Observations]:
    """The same rows, in runs of at least `least` values, but for the last."""
    waiting: list[_Observations] = []
    for batch in batches:
        if len(batch.values):
            waiting.append(batch)
        if sum(rows.values.size for rows in waiting) >= least:
            run, waiting = _joined(waiting), []
            yield run
    if waiting:
        yield _joined(waiting)


def _joined(batches: list[_Observations]) -> _Observations:
    if len(batches) == 1:
        return batches[0]
    keys, values, weights = zip(*batches)
    return _Observations(
        [pa.concat_arrays(column) for column in zip(*keys)],
        np.concatenate(values),
        None if weights[0] is None else np.concatenate(weights),
    )
