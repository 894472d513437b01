import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.errors import DataError, FormulaError
from fastglm.sources import column_names, dataset
from fastglm.sources.key_types import typed_key

MIDNIGHT = dt.datetime(2024, 1, 2)


def write(writer, table, folder):
    if writer == "duckdb":
        relation = pytest.importorskip("duckdb").from_arrow(table)
        relation.write_parquet(str(folder), partition_by=["k"])
    elif writer == "polars":
        frame = pytest.importorskip("polars").from_arrow(table)
        frame.write_parquet(folder, partition_by=["k"])
    else:
        table.to_pandas().to_parquet(folder, partition_cols=["k"])


@pytest.mark.parametrize("writer", ["duckdb", "polars", "pandas"])
@pytest.mark.parametrize(
    "values",
    [
        [True, False, None],
        [1.0, 1e-7, -1e22],
        [Decimal("1.50"), Decimal("2.00"), None],
        [dt.date(2024, 1, 2), dt.date(1999, 12, 31), None],
        [MIDNIGHT, MIDNIGHT.replace(microsecond=600), None],
        [MIDNIGHT.replace(hour=h, tzinfo=dt.UTC) for h in (0, 1, 2)],
    ],
    ids=["boolean", "float", "decimal", "date", "timestamp", "instant"],
)
def test_keys_come_back_as_they_were_written(tmp_path, read, writer, values):
    write(writer, pa.table({"x": [0, 1, 2], "k": values}), tmp_path / "t")
    found = read(tmp_path / "t", ["x", "k"]).values
    assert dict(zip(found["x"], found["k"])) == dict(enumerate(values))


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["2019", "NULL"], [2019, None]),
        (["01", "NULL"], ["01", None]),
        (["True", "False"], [True, False]),
        (["1.0E10", "1.0E-4", "Infinity"], [1e10, 1e-4, float("inf")]),
        (["2024-01-02 00:00:00.0"], [MIDNIGHT]),
        (["NULL"], [None]),
    ],
)
def test_other_writers_spellings(texts, values):
    assert typed_key(texts, None).to_pylist() == values


@pytest.mark.parametrize(
    "texts",
    [
        *(["1.1", "1.10"], ["12E3", "1"], ["007", "1.5"], ["nan"], ["a", "NULL"]),
        *(["2024-02-30"], ["2024-01"], ["9" * 25, "1"], ["9007199254740993", "0.5"]),
        ["2024-01-02 00:00:00", "2024-01-02 00:00:00Z"],
    ],
)
def test_codes_that_resemble_values_stay_text(texts):
    assert typed_key(texts, None).to_pylist() == texts


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_any_printed_floats_are_read_back_exactly(values):
    assert typed_key(list(map(repr, values)), None).to_pylist() == values


def test_a_key_takes_the_kind_that_it_had_in_the_fit(lake, read):
    folder = lake(("d=2024-01-02/n=2/p", {"x": [1]}))
    found = read(folder, ["d", "n"], kinds={"d": "text", "n": "number"}).values
    assert found == {"d": ["2024-01-02"], "n": [2.0]}
    assert typed_key(["2019", "NULL"], "text").to_pylist() == ["2019", "NULL"]
    with pytest.raises(DataError, match="'d' was of kind integer"):
        read(folder, ["d"], kinds={"d": "integer"})


def test_a_padded_key_stays_text_and_compares_as_a_number(lake, read):
    folder = lake(*((f"_Month={m}/p", {"x": [1]}) for m in ["01", "02", "10", "NULL"]))
    found = read(dataset(folder, where="_month >= 2"), ["_month"]).values
    assert found == {"_month": ["02", "10"]}


def test_a_key_never_prunes_a_file_that_stores_that_column(lake, s3, read):
    folder = lake(
        ("year=2024/t/a", {"x": [1, 2], "year": [2019, 2024]}),
        ("year=2024/t/b", {"x": [3, 4], "YEAR": [2019, 2024]}),
        ("u/year=2019/a", {"x": [5]}),
        ("u/year=2020/a", {"x": [6]}),
    )
    s3.upload(folder, "")
    for root in [str(folder), s3.url]:
        for paths, rows in [
            (["year=2024/t"], [1, 3]),
            (["year=2024/t", "u"], [1, 3, 5]),
        ]:
            data = dataset([f"{root}/{p}" for p in paths], "year < 2020", s3.options)
            assert read(data, ["x"]).values == {"x": rows}


def test_a_filter_that_rules_out_every_partition_leaves_no_rows(lake, read):
    folder = lake(("k=1/a", {"x": [1]}), ("k=2/a", {"x": [2]}))
    with pytest.raises(DataError, match="has no rows with where"):
        read(dataset(folder, where="k > 2"), ["x"])


def test_a_partition_that_lacks_a_column_is_named(lake, read):
    folder = lake(("day=1/a", {"x": [1], "z": [1]}), ("day=2/a", {"x": [2]}))
    latest = dataset(folder, where="day == 2")
    with pytest.raises(DataError, match="day=2 has no column 'z'") as caught:
        read(latest, ["z"])
    assert not isinstance(caught.value, FormulaError)
    with pytest.raises(DataError, match="day=2 has no column 'z'"):
        read(latest, ["z"], kinds={"z": "integer"})
    with pytest.raises(FormulaError, match="no column 'w'"):
        read(latest, ["w"])
    with pytest.raises(DataError, match="no column 'z' in .*day=2") as caught:
        read(folder / "day=2", ["z"], kinds={"z": "integer"})
    assert not isinstance(caught.value, FormulaError)
    assert column_names(folder) == ("x", "z", "day")


def test_a_key_keeps_its_type_when_only_its_null_partition_is_left(lake, read):
    folder = lake(("t=2024-01-02/a", {"x": [1]}), ("t=NULL/a", {"x": [2]}))
    found = read(dataset(folder, where="not t <= '2024-01-03'"), ["x", "t"])
    assert (found.values["x"], found.source.kinds["t"]) == ([2], "time")
