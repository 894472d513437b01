import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.errors import DataError
from fastglm.sources import dataset
from fastglm.sources.column_types import convert

DAY = dt.datetime(2020, 1, 2)


@pytest.mark.parametrize(
    ("first", "second", "kind", "expected"),
    [
        (pa.array([1], "int8"), [2**53 + 1], "integer", [1, 2**53 + 1]),
        ([1], pa.array([2**64 - 1], "uint64"), "integer", [1, 2**64 - 1]),
        ([-1], pa.array([2], "uint64"), "integer", [-1, 2]),
        ([2**24 + 1], pa.array([0.5], "float32"), "number", [2**24 + 1, 0.5]),
        ([Decimal("0.1")], [True], "number", [0.1, 1]),
        (pa.array([2**60 + 1], pa.decimal128(38, 0)), [1], "integer", [2**60 + 1, 1]),
        (pa.array([10**30], pa.decimal128(38, 0)), [1], "number", [1e30, 1]),
        (pa.nulls(1), ["a"], "text", [None, "a"]),
        (pa.nulls(1, pa.float64()), ["a"], "text", [None, "a"]),
        (pa.nulls(1, pa.string()), [2**60 + 1], "integer", [None, 2**60 + 1]),
        (pa.array(["b"], pa.large_string()), ["a"], "text", ["b", "a"]),
        (pa.array([5]).dictionary_encode(), [10], "text", [5, 10]),
        ([DAY.date()], pa.array([DAY], pa.timestamp("ms")), "time", [DAY, DAY]),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_files_agree_on_one_type(lake, read, first, second, kind, expected, order):
    result = read(lake(*[{"x": first}, {"x": second}][::order]), ["x"])
    assert result.source.kinds == {"x": kind}
    assert result.values["x"] == expected[::order]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([7], ["007"]),
        ([DAY], [DAY.replace(tzinfo=dt.UTC)]),
        ([1], [[1]]),
        (["a"], [dt.timedelta(1)]),
    ],
)
def test_types_that_disagree_are_refused_by_file(lake, read, first, second):
    with pytest.raises(DataError, match="'x'.*part-1"):
        read(lake({"x": first}, {"x": second}), ["x"])


def test_a_key_is_never_rounded_to_match_another_files_floats(lake, read):
    with pytest.raises(DataError, match="'id'.*part-0"):
        read(lake({"id": [2**53 + 1]}, {"id": [1.0]}), ["id"], labels=["id"])


def test_an_absent_column_is_null_and_an_empty_one_takes_the_fitted_kind(lake, read):
    folder = lake({"x": [1], "e": pa.nulls(1, pa.float64())}, {"z": ["a"], "x": [2]})
    result = read(folder, ["z", "x", "e"], kinds={"e": "text"})
    assert result.values == {"z": [None, "a"], "x": [1, 2], "e": [None, None]}
    assert result.source.kinds["e"] == "text"


def test_verbatim_columns_keep_their_types(lake, read):
    table = pa.table(
        {
            "nest": [{"a": 1, "b": [2]}, None],
            "price": [Decimal("1.10"), Decimal("2.25")],
            "name": ["a", None],
        }
    )
    result = read(lake(table, table), ["name", "price"], verbatim=table.column_names)
    assert result.kept.equals(pa.concat_tables([table, table]))
    assert result.values["price"] == [1.1, 2.25] * 2


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.integers(-(10**37), 10**37) | st.integers(-(10**15), 10**15), st.integers(0, 30)
)
def test_decimals_are_correctly_rounded(digits, scale):
    value = Decimal(f"{digits}e-{scale}")
    array = pa.array([0, value, None], pa.decimal128(38, scale))[1:]
    assert convert(array, pa.float64(), False).to_pylist() == [float(value), None]


@pytest.mark.parametrize("coded", [False, True])
def test_zoned_times_take_the_zone_asked_for_after_the_filter(read, coded):
    times = pa.array([0, 5 * 3600], pa.timestamp("s", "UTC"))
    table = pa.table(
        {
            "t": times.dictionary_encode() if coded else times,
            "naive": times.cast(pa.timestamp("s")),
        }
    )
    assert read(table, ["t", "naive"]).source.zones == {"t": "UTC"}
    data = dataset(table, where=f"hour({'naive' if coded else 't'}) == 5")
    zones = dict.fromkeys(table.column_names, "Asia/Tokyo")
    result = read(data, ["t", "naive"], zones=zones, verbatim=["t"])
    assert result.source.zones == {"t": "Asia/Tokyo"}
    assert [result.values[name][0].hour for name in zones] == [14, 5]
    assert result.kept["t"][0].as_py().hour == 5
