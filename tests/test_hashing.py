import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.errors import DataError
from fastglm.hashing import hash_values, mix, uniform

quick = settings(derandomize=True, max_examples=50, deadline=None)


def hashes(values, kind=None):
    return hash_values(pa.array(values, kind)).tolist()


def splitmix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_zero_hashes_to_the_first_output_of_splitmix64():
    assert hashes([0]) == [0xE220A8397B1DCDAF]


@quick
@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_integers_follow_the_written_formula(values):
    assert hashes(values, pa.int64()) == [splitmix(v % 2**64) for v in values]


@quick
@given(st.lists(st.text(), min_size=1))
def test_text_follows_the_written_formula_in_any_layout(values):
    def naive(text):
        data = text.encode()
        state = (0x3C6EF372FE94F82B + len(data) * 0x9E3779B97F4A7C15) % 2**64
        for i in range(0, len(data), 8):
            state = splitmix(state ^ int.from_bytes(data[i : i + 8], "big"))
        return state

    padded = pa.array(["before", *values])
    layouts = [padded, padded.cast(pa.string_view()), padded.dictionary_encode()]
    for array in layouts:
        assert hash_values(array[1:]).tolist() == [naive(text) for text in values]


@pytest.mark.parametrize("kind", ["int8", "uint16", "uint64", "float32", "float64"])
def test_equal_numbers_hash_alike(kind):
    assert hashes([0, 7, None], kind) == hashes([0, 7, None], "int64")


def test_large_integers_stay_apart_and_match_their_floats():
    assert len({*hashes([2**53, 2**53 + 1, -1]), *hashes([2**64 - 1], "uint64")}) == 4
    assert hashes([2**63], "uint64") == hashes([2.0**63])
    assert hashes([-0.0]) == hashes([0]) != hashes([0.5])


def test_null_and_nan_share_one_hash():
    assert len({*hashes([None, np.nan]), hashes(["a", None])[1], *hashes([None])}) == 1


def test_a_moment_hashes_alike_in_any_unit():
    day = dt.datetime(1960, 3, 4)
    assert hashes([day], pa.timestamp("ns")) == hashes([day.date()])


def test_lists_are_refused():
    with pytest.raises(DataError, match="list"):
        hashes([[1]])


def test_mix_depends_on_order_and_takes_one_integer_for_all():
    a, b = hash_values(pa.array([1, 2])), hash_values(pa.array([2, 1]))
    assert mix(a, b)[0] != mix(a, b)[1]
    assert (mix(a, 5) == mix(a, np.full(2, 5, np.uint64))).all()


def test_uniform_is_even_and_independent_between_seeds_and_neighbours():
    ids = np.arange(100_000)
    first, second = uniform(ids, 0), uniform(ids, 1)
    assert first.min() >= 0
    assert first.max() < 1
    assert np.abs(np.sort(first) - ids / len(ids)).max() < 0.006
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.015
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.015
