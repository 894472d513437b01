import datetime as dt
import operator
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.errors import DataError
from fastglm.sources import dataset

NAN = float("nan")
COLUMNS = {
    "f": [1.0, 1.0, 1.0, NAN, 2.0, None, 0.0, 3.0, NAN, NAN],
    "i": [1, 1, 2, None, 0, 3, None, None, 2, 2],
}
SIGNS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


def comparison(name, sign, value):
    test = getattr(operator, SIGNS[sign])
    rows = [v is not None and v == v and test(v, value) for v in COLUMNS[name]]
    return f"{name} {sign} {value}", np.array(rows)


conditions = st.recursive(
    st.builds(
        comparison,
        st.sampled_from("fi"),
        st.sampled_from(list(SIGNS)),
        st.integers(0, 3),
    ),
    lambda inner: (
        st.builds(lambda a: (f"not ({a[0]})", ~a[1]), inner)
        | st.builds(lambda a, b: (f"({a[0]}) and ({b[0]})", a[1] & b[1]), inner, inner)
        | st.builds(lambda a, b: (f"({a[0]}) or ({b[0]})", a[1] | b[1]), inner, inner)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    path = tmp_path_factory.mktemp("pruning") / "pairs.parquet"
    pq.write_table(pa.table(COLUMNS), path, row_group_size=2)
    return path


@settings(derandomize=True, max_examples=200, deadline=None)
@given(condition=conditions)
def test_pruning_never_loses_a_row(pairs, read, condition):
    where, expected = condition
    try:
        ids = read(dataset(pairs, where=where), []).ids
    except DataError:
        ids = []
    assert ids == np.flatnonzero(expected).tolist()


@pytest.mark.parametrize(
    ("values", "where"),
    [
        ([2**53, 2**53 + 1], f"x == {2**53 + 1}"),
        (pa.array([1, 2**64 - 1], "uint64"), "5 < x"),
        ([1, 2], "not x < 2"),
        ([-5, 2], "x > -1"),
        (["a", "ø"], "x in ['ø', 'b']"),
        ([Decimal("0.1"), Decimal("0.3")], "x >= 0.3"),
        ([dt.date(2020, 1, 1), dt.date(2021, 1, 1)], "x >= '2021-01-01'"),
        ([dt.datetime(2020, 1, 1), dt.datetime(2021, 1, 1)], "x >= '2021-01-01'"),
    ],
)
def test_statistics_skip_row_groups(lake, read, values, where):
    result = read(dataset(lake({"x": values}, row_group_size=1), where=where), ["x"])
    assert result.ids == [1]
    assert [chunk.rows for chunk in result.source.chunks] == [1]
