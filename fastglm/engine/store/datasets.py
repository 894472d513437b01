"""The public `Dataset`: an input that can also be looked at, counted and cached."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from fastglm import sources
from fastglm.engine.executor import Engine
from fastglm.engine.scan import Scan
from fastglm.engine.store.columns import ColumnStore
from fastglm.errors import ArgumentError
from fastglm.sources import Batch, column_names, open_source
from fastglm.sources.datasets import RowFilter
from fastglm.sources.layout import NoRowsError

if TYPE_CHECKING:
    import pandas as pd


class Dataset(sources.Dataset):
    """An input with a row filter and storage options. `dataset` makes one."""

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(column_names(self))

    def count(self, memory: int | str | None = None) -> int:
        """The number of rows that meet the filter. Only the filter's columns are read."""
        with Engine(memory) as engine:
            try:
                source = open_source(self, [], threads=engine.threads)
            except NoRowsError:
                return 0
            return Scan(engine, source).stream(_count, sum, "Counting")

    def head(self, n: int = 5, memory: int | str | None = None) -> "pd.DataFrame":
        """The first `n` rows that meet the filter, as a pandas table."""
        if not hasattr(n, "__index__") or (n := operator.index(n)) < 0:
            raise ArgumentError(f"n is a number of rows, and not {n!r}.")
        names, data = self.columns, self._uncached_unless_kept(self.columns)
        with Engine(memory, progress=False) as engine:
            try:
                source = open_source(data, [], threads=engine.threads, verbatim=names)
            except NoRowsError:
                return pa.table(dict.fromkeys(names, pa.nulls(0))).to_pandas()
            found: list[pa.RecordBatch] = []
            for chunk in source.chunks:
                if wanted := n - sum(map(len, found)):
                    scan = Scan(engine, replace(source, chunks=(chunk,)))
                    found += scan.stream(partial(_first_rows, wanted), _only)
        return pa.Table.from_batches(found, source.kept_schema).to_pandas()

    def _uncached_unless_kept(self, names: Sequence[str]) -> sources.Dataset:
        """These rows from their source, if a cache would first decode all of it."""
        if not isinstance(self.data, ColumnStore) or self.data.has(names):
            return self
        self.data.check_source()
        before, own = self.origin.selection, self.selection
        selection = RowFilter(before.filters + own.filters, before.splits + own.splits)
        return replace(self.origin, selection=selection)

    def cache(
        self, columns: Sequence[str] | None = None, memory: int | str | None = None
    ) -> Self:
        """A dataset that decodes each column once, and keeps it for every later call.

        Columns are kept in their narrowest exact form, in memory or on the cluster's
        workers, and past `memory` in the temporary folder. The dataset is a snapshot:
        once the files have changed, a column that it lacks is refused. `close`, or the
        end of a `with` block, frees it. A dataset that is cached already keeps its
        cache and budget, and gains the columns.

        Parameters
        ----------
        columns : list of str, optional
            Columns to decode now. Any other is decoded when it is first used.
        memory : int or str, optional
            The bytes that one process may keep, such as `"2GB"`. By default, half of what
            a fit would take.

        Examples
        --------
        >>> import pandas as pd
        >>> from fastglm import fit
        >>> policies = pd.DataFrame({"claims": [1, 3, 4, 8], "age": [20, 30, 40, 50]})
        >>> with dataset(policies).cache(["claims", "age"]) as cached:
        ...     fit("claims ~ age", cached, family="poisson").reads
        0
        """
        names = [columns] if isinstance(columns, str) else columns
        try:
            names = [] if names is None else list(names)
        except TypeError:
            names = [names]  # type: ignore[list-item]
        if not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"columns= lists names, but is {columns!r:.80}.")
        cached = self
        if not isinstance(self.data, ColumnStore):
            selection = RowFilter(earlier_splits=len(self.selection.splits))
            cached = type(self)(ColumnStore(self, memory), selection, {})
        cached.data.fetch(names, names)
        return cached

    def close(self) -> None:
        """Free the cache, if there is one. The datasets that share it end too."""
        if isinstance(self.data, ColumnStore):
            self.data.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _count(batches: Iterator[Batch]) -> int:
    return sum(batch.table.num_rows for batch in batches)


def _first_rows(rows: int, batches: Iterator[Batch]) -> list[pa.RecordBatch]:
    found = []
    for batch in batches:
        # A slice would bring its whole batch along from a worker.
        found.append(pa.concat_batches([batch.kept.slice(0, rows)]))
        if not (rows := rows - len(found[-1])):
            break
    return found


def _only(results: list[Any]) -> Any:
    (result,) = results
    return result


def dataset(
    data: Any,
    where: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    version: int | None = None,
    csv: Mapping[str, Any] | None = None,
) -> Dataset:
    """Describe an input, with a filter on its rows. Nothing is read yet.

    Parameters
    ----------
    data : path, URL, list, table or Dataset
        Parquet or CSV files, a Delta or Iceberg table, or a pandas, Polars, Arrow or
        Dask table. A dataset keeps its own filter and options, and gains these.
    where : str, optional
        A condition that rows must meet. A comparison with a null or NaN is false.
    storage_options : dict, optional
        Credentials and settings for an object store.
    version : int, optional
        A Delta table's version or an Iceberg table's snapshot id; else the latest.
    csv : dict, optional
        `delimiter`, `decimal`, `encoding`, `skip_rows` and `date_format`, for CSV
        files that are ambiguous without them.

    Examples
    --------
    >>> dataset("lake/policies", where="year >= 2020")
    Dataset(lake/policies, where='year >= 2020')
    """
    described = sources.dataset(data, where, storage_options, version=version, csv=csv)
    return Dataset(*(getattr(described, field.name) for field in fields(described)))
