"""Conjugate gradients against a direct solution."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastglm.solve.conjugate_gradients import conjugate_gradients


@given(st.integers(0, 10**6), st.integers(2, 30), st.booleans())
def test_several_systems_are_solved_together_even_if_singular(seed, rows, hinted):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 12))
    hessian = X.T @ X
    right = np.vstack([rng.normal(size=(2, rows)) @ X, np.zeros(12)])

    def times(directions):
        yield from ()
        return directions @ hessian

    job = conjugate_gradients(
        times,
        lambda r: r / hessian.diagonal(),
        right,
        lambda p: p.error < 1e-14,
        hint=rng.normal(size=right.shape) if hinted else None,
    )
    try:
        next(job)
    except StopIteration as stop:
        found = stop.value.x
    np.testing.assert_allclose(found @ X.T, right @ np.linalg.pinv(X), atol=1e-5)
