"""Reading a lake into memory, in the form that suits each library best."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from scipy import sparse

from data_gen import Workload


def text_columns(workload: Workload) -> list[str]:
    return workload.factors + ["y"] * (workload.family == "multinomial")


def read(workload: Workload, lake: Path, columns: list[str] | None = None) -> pa.Table:
    """Decode the used columns on all cores, with text as dictionaries."""
    columns = columns or workload.columns
    text = text_columns(workload)
    if workload.csv:
        types = dict.fromkeys(text, pa.dictionary(pa.int32(), pa.string()))
        options = pyarrow.csv.ConvertOptions(
            include_columns=columns, column_types=types
        )
        return pyarrow.csv.read_csv(lake, convert_options=options)
    return pq.read_table(lake, columns=columns, read_dictionary=text)


def complete(workload: Workload, lake: Path) -> pa.Table:
    table = read(workload, lake)
    return table.drop_null() if workload.nulls else table


def frame(workload: Workload, lake: Path, library: str) -> Any:
    """The table that a user of pandas, Polars or Dask would already hold."""
    if library == "dask":
        import dask.dataframe

        return dask.dataframe.read_parquet(sorted(map(str, lake.glob("*.parquet"))))
    if library == "polars":
        import polars as pl

        return pl.from_arrow(read(workload, lake))
    return read(workload, lake).to_pandas()


def matrix(table: pa.Table, names: list[str]) -> np.ndarray:
    """Numeric columns as column-major floats, in one copy."""
    x = np.empty((len(table), len(names)), order="F")
    for j, name in enumerate(names):
        np.concatenate([part.to_numpy() for part in table[name].chunks], out=x[:, j])
    return x


def codes(table: pa.Table, name: str) -> tuple[np.ndarray, list[str]]:
    column = table[name].combine_chunks()
    return column.indices.to_numpy(), column.dictionary.to_pylist()


def with_dummies(
    x: np.ndarray, table: pa.Table, workload: Workload
) -> tuple[sparse.csr_array, list[str]]:
    """A sparse design of the numbers `x` and every level, and its columns' names."""
    names, (rows, count) = workload.numbers, x.shape
    values = np.ones((rows, count + len(workload.factors)))
    values[:, :count] = x
    columns = np.empty(values.shape, np.int32)
    columns[:, :count] = np.arange(count)
    for j, factor in enumerate(workload.factors, count):
        code, levels = codes(table, factor)
        columns[:, j] = code + len(names)
        names += [f"{factor}[{level}]" for level in levels]
    starts = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
    parts = values.ravel(), columns.ravel(), starts
    return sparse.csr_array(parts, shape=(rows, len(names))), names
