import datetime as dt
import subprocess
import sys
import uuid

import pandas as pd
import pyarrow as pa
import pytest

import fastglm
from fastglm import DataError
from fastglm.sources.orders import common_order

IDS = [uuid.UUID(int=3**80), None, uuid.UUID(int=7)]
NOON = dt.datetime(2024, 1, 1, 12)


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16)])
def test_uuids_are_their_text(lake, read, kind):
    ids = pa.array([value and value.bytes for value in IDS], kind)
    expected = [value and str(value) for value in IDS]
    assert read(lake({"id": ids}), ["id"]).values["id"] == expected
    assert read(pa.table({"id": ids[1:]}), ["id"]).values["id"] == expected[1:]
    assert read(pa.table({"id": ids}), [], verbatim=["id"]).kept["id"].type == kind


def test_bytes_are_text_if_they_are_utf8(lake, read):
    data = lake({"g": ["é".encode(), None]}, {"g": ["a"]})
    assert read(data, ["g"]).values["g"] == ["é", None, "a"]
    with pytest.raises(DataError, match="'g'.*neither UTF-8 text nor a UUID"):
        read(lake({"g": [b"\xff"]}), ["g"])


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
@pytest.mark.parametrize("memory", [2**26, 2**10])
def test_text_in_a_delta_encoding(lake, read, encoding, memory):
    texts = ["user-1", None, "user-2"]
    data = lake({"g": texts}, use_dictionary=False, column_encoding={"g": encoding})
    assert read(data, ["g"], memory).values["g"] == texts


def test_int96_is_utc_unless_arrow_or_the_fit_had_no_zone(lake, read):
    table, options = {"t": [NOON]}, {"use_deprecated_int96_timestamps": True}
    assert read(lake(table, **options), ["t"]).values["t"] == [NOON]
    as_spark = lake(table, store_schema=False, **options)
    assert read(as_spark, ["t"]).values["t"] == [NOON.replace(tzinfo=dt.UTC)]
    assert read(as_spark, ["t"], kinds={"t": "time"}).values["t"] == [NOON]


def test_periods_are_a_factor_of_their_first_instants(tmp_path):
    quarters = pd.period_range("2023Q4", periods=3, freq="Q").repeat(2)
    data = pd.DataFrame({"q": quarters, "y": [1.0, 2, 4, 5, 9, 8]})
    data.to_parquet(path := tmp_path / "rows.parquet")
    for given in (data, path):
        model = fastglm.fit("y ~ q", given)
        assert list(model.coef.index[1:]) == ["q[T.2024-01-01]", "q[T.2024-04-01]"]
        assert model.predict(data) == pytest.approx([1.5, 1.5, 4.5, 4.5, 8.5, 8.5])
        assert fastglm.fit("y ~ year(q)", given).coef.iloc[1] == pytest.approx(5)
        assert (
            fastglm.fit("y ~ 1", fastglm.dataset(given, where="q >= '2024-01'")).nobs
            == 4
        )
    # Arrow reads the column as integers in a process that has not met pandas' type.
    code = f"import fastglm; print(fastglm.fit('y ~ q', {str(path)!r}).coef.index[1])"
    fresh = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert fresh.stdout.strip() == "q[T.2024-01-01]"


def test_values_that_no_file_puts_in_order_go_by_value():
    orders = {("z", "c"): "one", ("z", "b"): "two", ("a",): "three"}
    assert common_order("g", orders) == ("a", "z", "b", "c")
    assert common_order("g", dict(reversed(orders.items()))) == ("a", "z", "b", "c")


def test_int96_is_not_taken_for_the_int64_of_the_file_before(lake, read):
    table, options = {"t": [NOON]}, {"store_schema": False}
    lake(("a", table), **options)
    data = lake(("b", table), use_deprecated_int96_timestamps=True, **options)
    with pytest.raises(DataError, match="without a zone.*a.parquet.*with a zone"):
        read(data, ["t"])


@pytest.mark.parametrize(
    "form", ["pandas", "arrow", "polars", "query", "dask", "dataset"]
)
def test_a_tables_columns_are_found_in_another_case(lake, read, form):
    import dask.dataframe as dd
    import polars as pl
    import pyarrow.dataset as ds

    risk = pd.Categorical(["high", "low"], ["low", "high"], ordered=True)
    frame = pd.DataFrame({"Z": [0, 0], "X": [1, 2], "Risk": risk, "z": [3, 4]})
    polars = pl.from_pandas(frame).cast({"Risk": pl.Enum(risk.categories.tolist())})
    data = {
        "pandas": frame,
        "arrow": pa.table(frame),
        "polars": polars,
        "query": polars.lazy(),
        "dask": dd.read_parquet(lake(frame)),
        "dataset": ds.dataset(lake(frame)),
    }[form]
    result = read(
        fastglm.dataset(data, where="risk > 'low'"), ["z", "x"], verbatim=["x"]
    )
    assert result.values == {"z": [3], "x": [1]}
    assert result.kept.to_pydict() == {"x": [1]}
