import pickle
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from fastglm.errors import DataError
from fastglm.sources import column_names, dataset, open_source

TABLE = pa.table({"x": [0.5, 1.5, 2.5], "g": ["b", None, "a"], "k": [2**60 + 1, 2, 3]})
ROUTES = {
    "arrow": lambda t: pa.concat_tables([t[:1], t[1:]]),
    "batch": lambda t: t.to_batches()[0],
    "dataset": ds.dataset,
    "pandas": lambda t: t.to_pandas().set_axis([0] * len(t)),
    "objects": lambda t: t.to_pandas().astype(object),
    "nullable": lambda t: t.to_pandas().convert_dtypes(),
    "arrow-backed": lambda t: t.to_pandas(types_mapper=pd.ArrowDtype),
    "categories": lambda t: t.to_pandas().astype({"g": "category"}),
    "polars": pl.from_arrow,
    "polars-categories": lambda t: pl.from_arrow(t).cast({"g": pl.Categorical}),
    "lazy": lambda t: pl.from_arrow(t).lazy(),
    "dask": lambda t: dd.from_pandas(t.to_pandas(), 2),
    "dask-categories": lambda t: dd.from_pandas(t.to_pandas(), 3).astype(
        {"g": "category"}
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_table_gives_the_same_columns(read, route):
    data = ROUTES[route](TABLE)
    result = read(data, ["k", "g", "x"], verbatim=["g"])
    assert result.values == TABLE.to_pydict()
    assert result.kept["g"].to_pylist() == ["b", None, "a"]
    assert result.source.kinds == {"k": "integer", "g": "text", "x": "number"}
    assert column_names(data) == ("x", "g", "k")
    assert len(read(data, []).ids) == 3
    assert read(dataset(data, where="g == 'a'"), ["x"]).values == {"x": [2.5]}


@pytest.mark.parametrize("route", ["arrow", "pandas", "polars"])
def test_a_chunk_pickles_only_its_own_rows(route):
    table = pa.table({"x": np.arange(200_000.0), "unused": np.arange(200_000)})
    chunks = open_source(ROUTES[route](table), ["x"], threads=2).chunks
    assert len(chunks) == 8
    assert sum(len(pickle.dumps(chunk)) for chunk in chunks) < 1.1 * table["x"].nbytes


def test_pandas_numbers_are_not_copied():
    frame = pd.DataFrame({"x": np.arange(9.0), "z": np.arange(9.0)})
    (batch,) = open_source(frame, ["z"], threads=1).chunks[0].batches(2**20)
    assert np.shares_memory(batch.table["z"].to_numpy(), frame["z"].to_numpy())


def test_odd_pandas_columns(read):
    frame = pd.DataFrame(
        {
            0: pd.Categorical([10, None]),
            "bins": pd.cut([1, 3], [0, 2, 4]),
            "sparse": pd.arrays.SparseArray([0, 4]),
            "money": [Decimal("0.1"), np.nan],
            "flag": [True, None],
            "half": np.array([1, 2], "float16"),
        }
    )
    result = read(frame, column_names(frame))
    assert result.source.kinds["0"] == "text"
    assert result.values == {
        "0": [10, None],
        "bins": ["(0, 2]", "(2, 4]"],
        "sparse": [0, 4],
        "money": [0.1, None],
        "flag": [True, None],
        "half": [1, 2],
    }


def test_a_null_in_a_dictionary_is_a_null_row(read):
    array = pa.array(["a", None, "b"]).dictionary_encode(null_encoding="encode")
    (batch,) = read(pa.table({"g": array}), ["g"]).batches
    assert batch.table["g"].indices.to_pylist() == [0, None, 1]


def test_an_arrow_dataset_keeps_its_partitions_and_filter(lake, read):
    folder = lake(("k=1/p", {"x": [1, 2]}), ("k=2/p", {"x": [3]}))
    data = ds.dataset(folder, partitioning="hive")
    assert read(data, ["k", "x"]).values == {"k": [1, 1, 2], "x": [1, 2, 3]}
    (chunk,) = open_source(data.filter(ds.field("x") > 1), ["x"], threads=1).chunks
    assert next(chunk.batches(2**20)).table["x"].to_pylist() == [2, 3]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pd.DataFrame({"x": [1, "a"]}), "'x'.*int, str"),
        (pd.DataFrame({"x": [1j]}), "'x'.*complex"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "two columns"),
        (pd.DataFrame({"x": []}), "no rows"),
        (np.zeros(3), "ndarray"),
    ],
)
def test_an_unusable_table_is_refused(read, data, cause):
    with pytest.raises(DataError, match=cause):
        read(data, ["x"])
