"""Rows give the same numbers whichever of them are held as codes."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastglm.design.rows import Coded, Rows, concatenate

PLACES = st.sets(st.integers(0, 3))


def rows_of(matrix, places):
    coded = {}
    for at in places:
        values, codes = np.unique(matrix[at], return_inverse=True)
        coded[at] = Coded(codes.astype(np.uint8), values)
    size = matrix.shape[1]
    plain = np.delete(matrix, list(places), axis=0)
    empty = np.zeros((0, size), np.uint16), np.zeros((0, size), np.uint64)
    return Rows(plain, *empty, 0, size, coded=coded)


@given(PLACES, PLACES, st.integers(0, 10**6))
def test_windows_copies_and_joins_keep_the_numbers(first, second, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 3, (2, 4, 9)) / 2
    one, two = rows_of(a, first)[2:8], rows_of(b, second)
    np.testing.assert_array_equal(one.matrix(slice(1, 3)), a[1:3, 2:8])
    np.testing.assert_array_equal(one.take(np.array([4, 0])).number(3), a[3, [6, 2]])
    joined = concatenate([one, replace(two, repeats=np.full(9, 5.0))])
    np.testing.assert_array_equal(joined.expanded().numbers, np.c_[a[:, 2:8], b])
    assert joined.counts().tolist() == [1] * 6 + [5] * 9
