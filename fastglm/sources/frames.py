"""pandas, Polars and Arrow tables in memory, behind one small interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastglm.errors import DataError
from fastglm.sources.names import spellings
from fastglm.sources.orders import Order, order_of

_SCAN_ROWS = 1_000_000


class Frame(ABC):
    """A view of some columns of a table. Only its own rows are pickled."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The columns' names."""

    @abstractmethod
    def select(self, names: Sequence[str]) -> "Frame":
        """A view of these columns, under these names."""

    def spelled(self, names: Sequence[str]) -> dict[str, str]:
        """The table's own name for each of these, which may differ in case."""
        return dict(zip(names, names)) | spellings(names, self.names, "The table")

    @abstractmethod
    def column(self, name: str) -> pa.Array | pa.ChunkedArray:
        """A column as Arrow holds it, which may be a copy."""

    def slice(self, start: int, rows: int) -> "Frame":
        """A view of these rows."""
        return type(self)(self.table.slice(start, rows))

    def types(self, name: str) -> set[pa.DataType]:
        """The Arrow types that parts of a column convert to."""
        return {self.select([name]).slice(0, 0).column(name).type}

    def orders(self, name: str) -> Iterator[Order]:
        """The orders that the parts of an ordered category have."""
        array = self.select([name]).slice(0, 0).column(name)
        return map(order_of, getattr(array, "chunks", [array]))

    def scan(self, name: str) -> Iterator[pa.Array | pa.ChunkedArray]:
        """A whole column, a part at a time."""
        alone = self.select([name])
        for start in range(0, len(self), _SCAN_ROWS):
            yield alone.slice(start, _SCAN_ROWS).column(name)


class ArrowFrame(Frame):
    """A `pyarrow.Table`."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would carry the whole buffers of its table.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as writer:
            writer.write_table(self.table)
        return _read_stream, (sink.getvalue(),)

    @property
    def names(self) -> list[str]:
        return self.table.column_names

    def select(self, names: Sequence[str]) -> "Frame":
        spelled = self.spelled(names)
        chosen = self.table.select(list(spelled.values()))
        return type(self)(chosen.rename_columns(list(spelled)) if names else chosen)

    def column(self, name: str) -> pa.ChunkedArray:
        return self.table.column(name)

    def orders(self, name: str) -> Iterator[Order]:
        return map(order_of, self.column(name).chunks)


def _read_stream(content: pa.Buffer) -> ArrowFrame:
    return ArrowFrame(pa.ipc.open_stream(content).read_all())


class PolarsFrame(Frame):
    """A `polars.DataFrame`."""

    @property
    def names(self) -> list[str]:
        return self.table.columns

    def select(self, names: Sequence[str]) -> "Frame":
        spelled = self.spelled(names).items()
        chosen = [self.table.get_column(own).alias(name) for name, own in spelled]
        return type(self)(type(self.table)(chosen))

    def column(self, name: str) -> pa.Array:
        import polars as pl

        series = self.table.get_column(name)
        if series.dtype == pl.Object:
            raise DataError(
                f"Column {name!r} holds Python objects. Store it as numbers or text."
            )
        if str(series.dtype) in ("Int128", "UInt128"):  # which Arrow lacks
            series = series.cast(pl.Decimal(38, 0))
        return series.to_arrow()


class PandasFrame(Frame):
    """A `pandas.DataFrame`. Its index is ignored, and NaN is missing."""

    @property
    def names(self) -> list[str]:
        return [str(name) for name in self.table.columns]

    def select(self, names: Sequence[str]) -> "PandasColumns":
        labels = dict(zip(self.names, self.table.columns, strict=True))
        spelled = self.spelled(names).items()
        arrays = {name: self.table[labels[own]].array for name, own in spelled}
        return PandasColumns(arrays, len(self))

    def column(self, name: str) -> pa.Array | pa.ChunkedArray:
        return self.select([name]).column(name)


class PandasColumns(Frame):
    """pandas' arrays by name, which are far cheaper to slice than a data frame."""

    def __init__(self, table: dict[str, Any], rows: int) -> None:
        self.table, self.rows = table, rows

    def __len__(self) -> int:
        return self.rows

    @property
    def names(self) -> list[str]:
        return list(self.table)

    def select(self, names: Sequence[str]) -> "PandasColumns":
        return PandasColumns({name: self.table[name] for name in names}, self.rows)

    def slice(self, start: int, rows: int) -> "PandasColumns":
        stop = min(start + rows, self.rows)
        views = {name: array[start:stop] for name, array in self.table.items()}
        return PandasColumns(views, stop - start)

    def types(self, name: str) -> set[pa.DataType]:
        import pandas as pd

        array = self.table[name]
        if array.dtype.name != "object":
            return {_from_pandas(name, array[:0]).type}
        if pd.api.types.infer_dtype(np.asarray(array)) == "string":
            return {pa.string()}
        return {part.type for part in self.scan(name)}

    def column(self, name: str) -> pa.Array | pa.ChunkedArray:
        return _from_pandas(name, self.table[name])


def _from_pandas(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    import pandas as pd

    if isinstance(values, pd.Categorical):
        levels = values.categories
        if levels.dtype == object or isinstance(
            levels, pd.IntervalIndex | pd.PeriodIndex
        ):
            uniform = ("boolean", "integer", "floating", "date", "decimal")
            levels = levels if levels.inferred_type in uniform else levels.astype(str)
        codes = pa.array(values.codes, mask=values.codes < 0)
        entries = pa.array(levels)
        if isinstance(entries, pa.ChunkedArray):
            entries = entries.combine_chunks()
        return pa.DictionaryArray.from_arrays(
            codes, entries, ordered=values.ordered, safe=False
        )
    if (
        isinstance(values, pd.arrays.SparseArray)
        or type(values) is pd.arrays.NumpyExtensionArray
    ):
        values = np.asarray(values)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if values.dtype.kind == "f":  # NaN is missing as it is, without a bitmap
            return pa.array(values if values.itemsize <= 8 else values.astype(float))
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        kinds = sorted({type(value).__name__ for value in values[~pd.isna(values)]})
        kinds = kinds or [str(values.dtype)]
        raise DataError(
            f"Column {name!r} holds values of type {', '.join(kinds)} that do not make "
            f"one column of numbers or text: {error}. Convert it with astype."
        ) from None
