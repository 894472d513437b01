"""Sums by key in bounded memory: hash aggregation that spills to the temporary folder."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastglm.kernels.groups import GroupSums, Reducer, pool, stack, sum_rows
from fastglm.spill import SpillFile

# Spilled sums are pooled one partition at a time, which takes a 64th of the memory.
PARTITIONS = 64
# Below this allowance, a partition of a run would be too small to be worth a write.
LEAST_BYTES = 2**20
# The part of the sample's memory that one aggregator may hold. A dozen may be waiting to
# be merged, and pooling copies what it pools.
SAMPLE_SHARE = 1 / 4
# Tables are pooled when they have grown by these factors since they last were. So the
# work is linear in the rows, and the space is linear in the distinct keys.
_MEMORY_GROWTH, _DISK_GROWTH = 3, 4
# Keeping one more table costs about as much as this many groups in it.
_TABLE_OVERHEAD = 64


class _Run(NamedTuple):
    """Spilled sums: a table for each partition, and their total length."""

    tables: SpillFile
    groups: int


class Aggregator:
    """Collects tables of sums by key, and keeps about `allowance` bytes of them in memory.

    The rest is split by the keys' hashes and written out in runs. `reducer` must give
    the same result however a key's rows are grouped, as a sum does. `at_least` is a lower
    bound on the number of distinct keys, which is exact after `compact`.
    """

    def __init__(
        self, allowance: float = math.inf, reducer: Reducer = sum_rows
    ) -> None:
        self._allowance, self._reducer = max(allowance, LEAST_BYTES), reducer
        self._tables: list[GroupSums] = []
        self._runs: list[_Run] = []
        self._bytes = self._groups = self.at_least = 0
        self._compact = True  # no key is held twice

    @classmethod
    def of(cls, table: GroupSums, allowance: float) -> "Aggregator":
        """An aggregator of plain sums that starts with one table."""
        aggregator = cls(allowance)
        aggregator.add(table)
        return aggregator

    def emptied(self) -> "Aggregator":
        """A new aggregator with the same allowance and reducer."""
        return Aggregator(self._allowance, self._reducer)

    @staticmethod
    def merged(parts: Sequence["Aggregator"]) -> "Aggregator":
        """The sums of all the parts, which stay as they are: a task may be run again."""
        total = parts[0].emptied()
        total.at_least = max(part.at_least for part in parts)
        total._runs = [run for part in parts for run in part._runs]
        total._compact = False
        for part in parts:
            for table in part._tables:
                total._keep(table)
        total._pool_tables()
        total._pool_runs_if_grown()
        return total

    def add(self, table: GroupSums) -> None:
        """Take in more sums."""
        self._keep(table)
        if self._tables and self._groups >= _MEMORY_GROWTH * (
            len(self._tables[0]) + _TABLE_OVERHEAD
        ):
            self._pool_tables()
        self._pool_runs_if_grown()

    def compact(self) -> None:
        """Pool all that is held, so that each key is held once."""
        if self._compact:
            return
        self._pool_tables()
        if self._runs:
            self._spill_tables()
            self._pool_runs()
        self._compact = True

    def partitions(self) -> Iterator[GroupSums]:
        """The pooled sums, in tables that share no key. Some may be empty."""
        runs: list[SpillFile | list[GroupSums]] = [run.tables for run in self._runs]
        if runs and self._tables:
            runs.append(stack(self._tables).partitioned(PARTITIONS))
        for tables in zip(*runs) if runs else filter(None, [self._tables]):
            yield tables[0] if self._compact else pool(tables, self._reducer)

    def result(self) -> GroupSums:
        """All the pooled sums in one table. Some table must have been added."""
        return stack(list(self.partitions()))

    def _is_large(self, table: GroupSums) -> bool:
        return bool(table.keys) and 2 * table.__sizeof__() > self._allowance

    def _keep(self, table: GroupSums) -> None:
        self._compact = False
        if self._is_large(table):
            self._spill(table)
            return
        self._tables.append(table)
        self._groups += len(table) + _TABLE_OVERHEAD
        if len(self._tables) > 1:  # the first is at most half of the allowance
            self._bytes += table.__sizeof__()
        if 2 * self._bytes > self._allowance:
            self._pool_tables()

    def _pool_tables(self) -> None:
        if not self._tables:
            return
        table = pool(self._tables, self._reducer)
        self.at_least = max(self.at_least, len(table))
        self._tables, self._bytes = [table], 0
        self._groups = len(table) + _TABLE_OVERHEAD
        if self._is_large(table):
            self._spill_tables()
        self._compact = not self._runs

    def _spill_tables(self) -> None:
        if self._tables:
            self._spill(stack(self._tables))
        self._tables, self._bytes, self._groups = [], 0, 0

    def _spill(self, table: GroupSums) -> None:
        self._runs.append(_Run(SpillFile(table.partitioned(PARTITIONS)), len(table)))

    def _pool_runs_if_grown(self) -> None:
        sizes = [run.groups for run in self._runs]
        if sum(sizes) > _DISK_GROWTH * max(sizes, default=0):
            self._pool_runs()

    def _pool_runs(self) -> None:
        pooled, groups = SpillFile(), 0
        for tables in zip(*(run.tables for run in self._runs)):
            table = pool(tables, self._reducer)
            pooled.append(table)
            groups += len(table)
        self._runs = [_Run(pooled, groups)]
        self.at_least = max(self.at_least, groups)
