"""One pass that checks the rows of any source and sums them by group."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.design.formula import Variable
from fastglm.engine import Engine, Scan
from fastglm.errors import DataError
from fastglm.expfam.distribution import Distribution
from fastglm.expfam.keys import Keys, group, order
from fastglm.expfam.tallies import Tally
from fastglm.expressions import Column, columns, evaluate, numbers, result_kind
from fastglm.expressions.arrays import present, wrap
from fastglm.sources import Batch, Source, open_source

# Rows are summed in runs of about this many values, so that a group has several.
_RUN = 2**19


@dataclass(frozen=True)
class Sums:
    """A tally, and the key of each of its groups."""

    keys: Keys
    tally: Tally

    def __len__(self) -> int:
        return len(self.tally.state)

    def sorted(self) -> "Sums":
        """The groups in the order of their keys."""
        if not self.keys:
            return self
        places = order(self.keys)
        keys = tuple(column.take(wrap(places)) for column in self.keys)
        return Sums(keys, self.tally.take(places))


def pool(parts: Sequence[Sums]) -> Sums:
    """The sums of all the parts' rows, with groups matched by key."""
    keys = [pa.concat_arrays(column) for column in zip(*(part.keys for part in parts))]
    codes, count, distinct = group(keys, sum(map(len, parts)))
    tally = parts[0].tally.joined([part.tally for part in parts])
    return Sums(distinct, tally.pooled(codes, count))


@dataclass
class Reading:
    """The sums of the usable rows, if any, and the counts of those left out."""

    sums: Sums | None = None
    dropped: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)

    def notice(self) -> str | None:
        """The warning that counts incomplete rows."""
        if not (rows := self.dropped["missing"]):
            return None
        each = ", ".join(f"{name}: {count:,}" for name, count in self.missing.items())
        return f"Dropped {rows:,} row{'s' * (rows > 1)} with missing values ({each})."


def _combine(readings: list[Reading]) -> Reading:
    parts = [reading.sums for reading in readings if reading.sums]
    return Reading(
        pool(parts) if parts else None,
        sum((reading.dropped for reading in readings), Counter()),
        sum((reading.missing for reading in readings), Counter()),
    )


class _Rows(NamedTuple):
    keys: Sequence[pa.Array]
    values: np.ndarray
    weights: np.ndarray | None


@dataclass(frozen=True)
class Job:
    """What to sum: `values` that `distribution` must support, in a kind of `tally`."""

    distribution: type[Distribution]
    tally: type[Tally]
    values: tuple[Variable, ...]
    keys: tuple[Variable, ...]
    weights: tuple[Variable, ...] = ()  # One or none.

    def run(self, data: Any) -> tuple[Sums, Reading, Source]:
        """Read the data once; the last result is the opened source."""
        used = (*self.values, *self.weights, *self.keys)
        names = list(dict.fromkeys(name for v in used for name in columns(v.expr)))
        labels = [v.expr.name for v in self.keys if isinstance(v.expr, Column)]
        with Engine() as engine:
            source = open_source(data, names, threads=engine.threads, labels=labels)
            for variable in (*self.values, *self.weights):
                kind = result_kind(variable.expr, source.kinds)
                if kind in ("text", "time"):
                    raise DataError(
                        f"{variable.name} holds {kind} in {source.name}, but it must "
                        "hold numbers or booleans to be summed."
                    )
            reading = Scan(engine, source).stream(self._chunk, _combine, "Summing")
        if reading.sums is None:
            reason = reading.notice() or "Check its filter and its weights."
            raise DataError(f"{source.name} has no rows to sum. {reason}")
        return reading.sums, reading, source

    def _chunk(self, batches: Iterator[Batch]) -> Reading:
        reading, parts = Reading(), []
        for run in self._runs(batches, reading):
            codes, count, keys = group(run.keys, len(run.values))
            summands = self.distribution._summands(run.values)
            parts.append(Sums(keys, self.tally.of(codes, count, summands, run.weights)))
            # Pool once the new parts outgrow the old, so that the work stays linear.
            if sum(map(len, parts)) >= 3 * len(parts[0]):
                parts = [pool(parts)]
        # A dictionary may hold one value twice, so even a lone part is pooled.
        return replace(reading, sums=pool(parts) if parts else None)

    def _runs(self, batches: Iterator[Batch], reading: Reading) -> Iterator[_Rows]:
        waiting: list[_Rows] = []
        for batch in batches:
            if len((rows := self._usable(batch, reading)).values):
                waiting.append(rows)
            if sum(rows.values.size for rows in waiting) >= _RUN:
                yield _joined(waiting)
        if waiting:
            yield _joined(waiting)

    def _usable(self, batch: Batch, reading: Reading) -> _Rows:
        """The checked rows that have a weight and all their values."""
        variables = (*self.values, *self.weights, *self.keys)
        arrays = [evaluate(variable.expr, batch.table) for variable in variables]
        size, counted = len(self.values), len(self.values) + len(self.weights)
        weights = numbers(arrays[size]) if self.weights else None
        kept = _complete(variables, arrays, weights, reading)
        if kept is not None:
            arrays = [array.take(wrap(kept)) for array in arrays]
        values = np.empty((len(arrays[0]), size))
        for at in range(size):
            values[:, at] = numbers(arrays[at])

        def refuse(row: int, places: Sequence[int], rule: str) -> DataError:
            found = [f"{variables[i].name} is {arrays[i][row].as_py()}" for i in places]
            where = batch.locate(row if kept is None else kept[row])
            return DataError(
                f"{', '.join(found[:9] + ['...'] * (len(found) > 9))} in {where}, but "
                f"{rule}. Fix or filter out such rows."
            )

        if weights is not None:
            weights = np.array(numbers(arrays[size]))
            for row in np.flatnonzero((weights < 0) | (weights == np.inf))[:1]:
                raise refuse(row, [size], "a weight must be finite, and not negative")
        if fault := self.distribution._fault(values):
            places = range(size) if fault.column is None else [fault.column]
            rule = f"{self.distribution.__name__} takes {fault.wording}"
            raise refuse(fault.row, places, rule)
        return _Rows(arrays[counted:], values, weights)


def _complete(
    variables: Sequence[Variable],
    arrays: Sequence[pa.Array],
    weights: np.ndarray | None,
    reading: Reading,
) -> np.ndarray | None:
    """The rows to keep, or None for all. A zero weight deletes a row unseen."""
    known = {variable.name: present(a) for variable, a in zip(variables, arrays)}
    known = {name: mask for name, mask in known.items() if not mask.all()}
    if not known and (weights is None or weights.all()):
        return None
    counted = np.ones(len(arrays[0]), bool) if weights is None else weights != 0
    kept = np.flatnonzero(np.all([counted, *known.values()], axis=0))
    rows = int(np.count_nonzero(counted))
    reading.dropped += {"zero weight": len(counted) - rows, "missing": rows - len(kept)}
    reading.missing += {
        name: int(np.count_nonzero(counted & ~mask)) for name, mask in known.items()
    }
    return kept


def _joined(waiting: list[_Rows]) -> _Rows:
    """One run, from rows that are taken out of the list."""
    keys, values, weights = zip(*waiting)
    if len(waiting) == 1:
        return waiting.pop()
    waiting.clear()
    return _Rows(
        [pa.concat_arrays(column) for column in zip(*keys)],
        np.concatenate(values),
        None if weights[0] is None else np.concatenate(weights),
    )
