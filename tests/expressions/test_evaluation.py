import operator
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from math import inf, nan

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.errors import DataError, FormulaError
from fastglm.expressions import evaluate, numbers, parse, selects

pytestmark = pytest.mark.filterwarnings("error")

BIG = 2**53 + 1
TABLE = pa.record_batch(
    {
        "x": [4.0, 0.0, -1.0, nan, None],
        "k": pa.array([100, 0, -100, 7, None], pa.int8()),
        "id": [BIG, BIG - 1, -BIG, 0, None],
        "u": pa.array([2**64 - 1, 2**63, 1, 0, None], pa.uint64()),
        "b": [True, False, True, False, None],
        "g": pa.array(["b", "a", "b", "c", None]).dictionary_encode(),
        "s": pa.array(["a", "a", "c", None, "z"], pa.large_string()),
        "day": [date(2024, 1, 1), date(2023, 12, 31), date(1969, 7, 20), None, None],
        "at": pa.array(
            [datetime(2023, 12, 31, h, tzinfo=UTC) for h in (14, 15, 16)] + [None] * 2,
            pa.timestamp("ns", "Asia/Tokyo"),
        ),
        "nothing": pa.nulls(5),
    }
)
T, F, N = True, False, None


def plain(array):
    return [None if value != value else value for value in array.to_pylist()]


CASES = {
    "k * k": [10_000, 0, 10_000, 49, N],
    "k / 0": [inf, N, -inf, inf, N],
    "k % 3": [1, 0, 2, 1, N],
    "b + b": [2, 0, 2, 0, N],
    "log(x / 4)": [0, -inf, N, N, N],
    "sqrt(x)": [2, 0, N, N, N],
    "x ** 0": [1, 1, 1, N, N],
    "1 ** x": [1, 1, 1, N, N],
    "minimum(x, k)": [4, 0, -100, N, N],
    "clip(k, -1, 5)": [5, 0, -1, 5, N],
    "x != 0": [T, F, T, N, N],
    "x > 0 or b": [T, F, T, N, N],
    "x > 0 and b": [T, F, F, F, N],
    "not x in [4, -1]": [F, T, F, N, N],
    "is_null(x)": [F, F, F, T, T],
    "fill_null(x, 9)": [4, 0, -1, 9, 9],
    "if_else(x > 0, 1, k)": [1, 0, -100, N, N],
    "if_else(b, None, b)": [N, F, N, F, N],
    f"id == {BIG}": [T, F, F, F, N],
    f"id in [{BIG}, 0.5]": [T, F, F, F, N],
    "k in [356, 7.0]": [F, F, F, T, N],
    "fill_null(id, -1)": [BIG, BIG - 1, -BIG, 0, -1],
    "fill_null(u, 5)": [2**64 - 1, 2**63, 1, 0, 5],
    "maximum(u, k)": [2**64 - 1, 2**63, 1, 7, N],
    "u > id": [T, T, T, F, N],
    "g == 'b'": [T, F, T, F, N],
    "'b' > g": [F, T, F, F, N],
    "g == s": [F, T, F, N, N],
    "s not in ['a']": [F, F, T, N, T],
    "fill_null(g, s)": ["b", "a", "b", "c", "z"],
    "if_else(b, 'a', g)": ["a", "a", "a", "c", N],
    "if_else(b, g, None)": ["b", N, "b", N, N],
    "weekday(day)": [0, 6, 6, N, N],
    "year(at)": [2023, 2024, 2024, N, N],
    "hour(at)": [23, 0, 1, N, N],
    "month(fill_null(day, '2000-03-01'))": [1, 12, 7, 3, 3],
    "hour(fill_null(at, '2000-03-01 05:00'))": [23, 0, 1, 5, 5],
    "at >= '2024-01-01'": [F, T, T, N, N],
    "at == '2023-12-31T14:00Z'": [T, F, F, N, N],
    "at < '9999-12-31'": [T, T, T, N, N],
    "at > day": [F, T, T, N, N],
    "day < '2024-01-01 00:00:01'": [T, T, T, N, N],
    "day in ['1969-07-20']": [F, F, T, N, N],
    "log(nothing) > 0 or nothing == 'a' or year(nothing) in [1]": [N] * 5,
    "fill_null(nothing, 'a')": ["a"] * 5,
    "1 + 2": [3] * 5,
    "'a'": ["a"] * 5,
}


@pytest.mark.parametrize("text", CASES)
@pytest.mark.parametrize("rows", [slice(0, 5), slice(2, 5), slice(4, 5), slice(0, 0)])
def test_each_row_gets_its_value_wherever_the_batch_starts(text, rows):
    assert plain(evaluate(parse(text), TABLE[rows])) == CASES[text][rows]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("x != 0", [T, F, T, F, F]),
        ("not x > 0", [F, T, T, T, T]),
        ("g not in ['a']", [T, F, T, T, F]),
        ("b", [T, F, T, F, F]),
        ("nothing", [F] * 5),
    ],
)
def test_in_where_a_comparison_with_a_missing_value_is_false(text, kept):
    assert selects(parse(text), TABLE).to_pylist() == kept


def test_where_needs_a_condition():
    with pytest.raises(FormulaError, match="condition"):
        selects(parse("x"), TABLE)


@pytest.mark.parametrize("text", ["dya", "year(dya)"])
def test_an_unknown_column_gets_the_nearest_name(text):
    with pytest.raises(FormulaError, match="'day'"):
        evaluate(parse(text), TABLE)


def test_integers_that_no_type_holds_are_refused():
    with pytest.raises(DataError, match="negative"):
        evaluate(parse("fill_null(u, -1)"), TABLE)


def test_a_null_in_the_dictionary_is_missing():
    table = pa.record_batch({"g": pa.DictionaryArray.from_arrays([0, 1], ["a", None])})
    assert plain(evaluate(parse("is_null(g)"), table)) == [F, T]
    assert plain(evaluate(parse("g in ['a']"), table)) == [T, N]
    assert plain(evaluate(parse("if_else(True, g, 'z')"), table)) == ["a", N]


@settings(derandomize=True, deadline=None)
@given(st.integers(-(2**63), 2**64 - 1), st.integers(-2, 2), st.booleans())
def test_integers_compare_with_floats_as_python_does(whole, step, large):
    whole = whole | 2**62 if large else whole
    near = float(whole + step)
    dtype = pa.int64() if whole < 2**63 else pa.uint64()
    table = pa.record_batch({"k": pa.array([whole] * 2, dtype), "x": [near] * 2})
    for symbol, test in {"<": operator.lt, "==": operator.eq, ">": operator.gt}.items():
        for text in ("k {} x", f"{whole} {{}} x", f"k {{}} {near!r}"):
            result = evaluate(parse(text.format(symbol)), table)
            assert result[0].as_py() == test(whole, near)


def test_numbers_share_the_memory_of_plain_floats():
    data = np.arange(9.0)
    view = numbers(evaluate(parse("x"), pa.record_batch({"x": data})[3:]))
    assert np.shares_memory(view, data)
    assert view.tolist() == [3, 4, 5, 6, 7, 8]


def test_decimals_round_correctly():
    texts = ["0.1", "1234567.891234567", "72.07"]
    result = numbers(pa.array([Decimal(text) for text in texts]))
    assert result.tolist() == [float(text) for text in texts]


def test_numbers_do_not_import_pandas():
    code = (
        "import sys, numpy; from fastglm.expressions.arrays import numbers, wrap;"
        "numbers(wrap(numpy.arange(2), numpy.array([True, False])));"
        "sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
