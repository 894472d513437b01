import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.kernels.groups import GroupSums, RunningSums, pool

KEYS = [
    pa.array([-128, 0, None, 127], pa.int8()),
    pa.array([-(2**63), 2**53, 2**53 + 1, 2**63 - 1]),
    pa.array([0, 2**63, None, 2**64 - 1], pa.uint64()),
    pa.array([2**64 - 2, 2**64 - 1], pa.uint64()),
    pa.array(["", "a", None, "é"]),
    pa.array([False, True, None]),
    pa.array([-0.0, 0.0, None, 1e300]),
    pa.array([dt.date(1960, 1, 1), dt.date(2024, 2, 29)]),
    pa.array([1, 2, None], pa.timestamp("ns", "UTC")),
]


def as_rows(table):
    keys = zip(*(column.to_pylist() for column in table.keys))
    return list(zip(keys, table.sums[:, 0]))


@settings(max_examples=80, deadline=None)
@given(
    st.lists(st.sampled_from(KEYS), min_size=1, max_size=3),
    st.lists(st.integers(0, 30), min_size=1, max_size=4),
)
def test_pooled_sums_are_those_of_a_dictionary_whole_or_by_partition(columns, sizes):
    rng = np.random.default_rng(sizes)
    parts = [
        GroupSums(
            tuple(column.take(rng.integers(len(column), size=n)) for column in columns),
            rng.integers(9, size=(n, 1)).astype(float),
        )
        for n in sizes
    ]
    expected = {}
    for part in parts:
        for key, amount in as_rows(part):
            expected[key] = expected.get(key, 0) + amount
    assert as_rows(pool(parts)) == list(expected.items())
    partitions = zip(*(part.partitioned(5) for part in parts))
    found = [row for tables in partitions for row in as_rows(pool(tables))]
    assert (len(found), dict(found)) == (len(expected), expected)


@pytest.mark.parametrize(
    ("other", "keys"),
    [
        (pa.array([2**64 - 1], pa.uint64()), [7, 2**64 - 1]),
        (pa.array([None], pa.string()), [7, None]),
    ],
)
def test_parts_whose_types_differ_keep_their_keys(other, keys):
    parts = [GroupSums((c,), np.ones((1, 1))) for c in (pa.array([7]), other)]
    assert pool(parts).keys[0].to_pylist() == keys


def test_running_sums_number_keys_as_they_appear_even_if_their_low_bits_collide():
    keys = np.random.default_rng(0).integers(300, size=2000, dtype=np.uint64) << 40
    table, found = RunningSums(1), []
    for part in np.array_split(keys, 50):
        found.append(table.rows_of(part))
        np.add.at(table.sums, found[-1], 1)
    codes, distinct = pd.factorize(keys)
    assert (np.concatenate(found) == codes).all()
    assert (table.keys == distinct).all()
    assert (table.sums[:, 0] == np.bincount(codes)).all()
