import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.solve.cholesky import factorise


@settings(max_examples=30)
@given(
    size=st.sampled_from([3, 20, 140]), seed=st.integers(0, 99), share=st.floats(0, 0.5)
)
def test_it_skips_exactly_the_later_copies_in_any_units(size, seed, share):
    rng = np.random.default_rng(seed)
    x, copies = rng.normal(size=(3 * size, size)), rng.random(size) < share
    for j in np.flatnonzero(copies):
        x[:, j] = x[:, :j] @ rng.normal(size=j)
        x[:, j] /= max(np.abs(x[:, j]).max(), 1)
    units = 10 ** rng.uniform(-20, 20, size)
    matrix, kept = (x * units).T @ (x * units), np.ix_(~copies, ~copies)
    factor = factorise(matrix, 1e-12 * matrix.diagonal())
    assert (factor.kept == ~copies).all()
    inverse = (factor.inverse() * np.outer(units, units))[kept]
    np.testing.assert_allclose(inverse, np.linalg.inv((x.T @ x)[kept]), atol=1e-9)
    skipped = np.flatnonzero(copies)
    for j, remainder in zip(skipped, factor.remainders(skipped)):
        left = x @ (remainder * units / units[j])
        np.testing.assert_allclose(left, 0, atol=1e-9)


def test_only_a_matrix_that_curves_downward_is_indefinite():
    assert factorise(np.array([[1.0, 2], [2, 1]])).indefinite
    assert not factorise(np.ones((2, 2))).indefinite
    assert factorise(np.zeros((0, 0))).inverse().shape == (0, 0)


@pytest.mark.parametrize("copies", [0, 3])
def test_a_factor_takes_one_more_matrix_and_its_inverse_another(copies):
    x = np.random.default_rng(0).normal(size=(1200, 1000))
    x[:, 900 : 900 + copies] = x[:, :copies]
    matrix = x.T @ x
    tracemalloc.start()
    factor = factorise(matrix, 1e-12 * matrix.diagonal())
    _, factorising = tracemalloc.get_traced_memory()
    factor.pivot_errors(np.ones(1000))
    inverse = None if copies else factor.inverse()
    _, inverting = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert factorising < 1.3 * matrix.nbytes
    assert inverting < 2.3 * matrix.nbytes
    assert factor.kept.sum() == 1000 - copies
    if not copies:
        np.testing.assert_allclose(inverse @ matrix, np.eye(1000), atol=1e-9)
