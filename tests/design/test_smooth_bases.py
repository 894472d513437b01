"""The bases of smooths: what they span, and that their penalty is diagonal."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from fastglm.design.smooths import cyclic_basis, natural_basis, roughness

WIDTHS = st.lists(st.floats(1e-3, 10), min_size=3, max_size=15)


@pytest.mark.parametrize("cyclic", [False, True])
@given(widths=WIDTHS, origin=st.floats(-100, 100))
def test_columns_are_rotated_splines_with_a_diagonal_penalty(cyclic, widths, origin):
    knots = origin + np.r_[0, np.cumsum(widths)]
    curve = cyclic_basis(knots) if cyclic else natural_basis(knots, *knots[[0, -1]])
    values = curve.columns(knots[:-1] if cyclic else knots).T
    assert values.T @ values / len(values) == pytest.approx(
        np.eye(len(values)), abs=1e-6
    )

    ends = "periodic" if cyclic else "natural"
    spline = CubicSpline(
        knots, values[np.arange(len(knots)) % len(values)], bc_type=ends
    )
    nodes, masses = np.polynomial.legendre.leggauss(2)  # exact for a squared line
    half = np.diff(knots)[:, None] / 2
    x = (knots[:-1, None] + half * (1 + nodes)).ravel()
    assert spline(x) == pytest.approx(curve.columns(x).T, rel=1e-5, abs=1e-5)

    penalty = spline(x, 2).T * (half * masses).ravel() @ spline(x, 2) * curve.unit**3
    diagonal, flat = roughness(curve), 1 if cyclic else 2
    assert not diagonal[:flat].any()
    scale = np.sqrt(diagonal[flat:])
    relative = penalty[flat:, flat:] / scale / scale[:, None]
    assert relative == pytest.approx(np.eye(len(scale)), abs=1e-5)
