"""Columns as codes: exact whatever the type, and given up where values are many."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastglm.design.narrow import MOST_VALUES, may_be_narrow, narrow

VALUES = {
    pa.int8(): st.integers(-128, 127),
    pa.int32(): st.integers(-(2**31), 2**31 - 1),
    pa.int64(): st.integers(-(2**63), 2**63 - 1) | st.integers(2**63 - 9, 2**63 - 1),
    pa.uint64(): st.integers(2**64 - 300, 2**64 - 1) | st.integers(0, 3),
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats(),
    pa.bool_(): st.booleans(),
    pa.date32(): st.dates(dt.date(1960, 1, 1), dt.date(1980, 1, 1)),
    pa.timestamp("us", "Europe/Paris"): st.integers(-(10**15), 10**15),
    pa.dictionary(pa.int32(), pa.string()): st.text(max_size=2),
}


@pytest.mark.parametrize("kind", VALUES, ids=str)
@given(data=st.data())
def test_codes_give_back_every_value_and_null(kind, data):
    pool = data.draw(st.lists(VALUES[kind] | st.none(), min_size=1, max_size=6))
    listed = data.draw(st.lists(st.sampled_from(pool), min_size=2, max_size=40))
    array = pa.array(listed, kind)[1:]
    again = narrow(array).packed().array()
    assert again.type == kind
    assert list(map(repr, again.to_pylist())) == list(map(repr, array.to_pylist()))


@pytest.mark.parametrize("scale", [1, 1000, 0.01])
@pytest.mark.parametrize(("count", "size"), [(256, 1), (257, 2), (MOST_VALUES, 2)])
def test_codes_take_one_or_two_bytes(count, size, scale):
    x = np.random.default_rng(0).permutation(np.arange(20_000) % count) * scale
    column = narrow(pa.array(x))
    assert column.codes.itemsize == size
    np.testing.assert_array_equal(column.array(), x)


def test_many_values_are_given_up_wherever_they_start():
    noise = np.random.default_rng(0).normal(size=2 * MOST_VALUES)
    assert not may_be_narrow(pa.array(noise))
    late = pa.array(np.r_[np.zeros(50_000), noise])
    assert may_be_narrow(late)
    assert narrow(late) is None
    assert narrow(pa.array([[1], [1]])) is None
