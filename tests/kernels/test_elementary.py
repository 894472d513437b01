"""The vectorised elementary functions, against NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from fastglm.kernels import elementary

ODD = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, -1.0, -2.0, 1.0, 5e-324])


def floats(low, high):
    shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9)
    return arrays(float, shapes, elements=st.floats(low, high))


@given(floats(-707, 709))
def test_exp_is_right_to_rounding_in_any_shape_and_layout(x):
    assert_allclose(elementary.exp(x.T), np.exp(x.T), rtol=1e-15)


def test_exp_saturates_far_out():
    x = np.array([-1e300, -1e18, -750.0, 710.0, 1e18, 1e300])
    assert_array_equal(elementary.exp(x), [0, 0, 0, np.inf, np.inf, np.inf])


@given(floats(5e-324, 1.7e308) | floats(0.5, 2))
def test_log_is_right_to_rounding(x):
    assert_allclose(elementary.log(x), np.log(x), rtol=1e-15)


@given(floats(-0.999999, 1e300) | floats(-1e-8, 1e-8))
def test_log1p_keeps_the_digits_of_small_arguments(x):
    assert_allclose(elementary.log1p(x), np.log1p(x), rtol=1e-15)


@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
def test_odd_arguments_give_what_numpy_gives(name):
    x = np.tile(ODD, 5)  # long enough for the vector loop and its remainder
    with np.errstate(all="ignore"):
        assert_allclose(getattr(elementary, name)(x), getattr(np, name)(x), rtol=1e-15)


def test_long_sweeps_cross_every_range_reduction():
    x = np.linspace(-707, 709, 50_001)
    assert_allclose(elementary.exp(x), np.exp(x), rtol=1e-15)
    assert_allclose(elementary.log(np.exp(x)), np.log(np.exp(x)), rtol=1e-15)
    assert_allclose(elementary.log1p(np.exp(x)), np.log1p(np.exp(x)), rtol=1e-15)


@given(floats(1e-100, 1e100) | floats(0.01, 30))
def test_gammas_are_scipys(x):
    expected = special.gammaln(x), special.digamma(x), special.polygamma(1, x)
    assert_allclose(elementary.gammas(x), expected, rtol=1e-13, atol=3e-14)


@given(floats(1e5, 1e100))
def test_stirling_errors_keep_their_digits_where_the_functions_lose_them(x):
    u = 1 / x
    expected = u / 12 - u**3 / 360, -u / 2 - u * u / 12, u * u / 2 + u**3 / 6
    assert_allclose(elementary.stirling_errors(x), expected, rtol=1e-14)
