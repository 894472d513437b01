"""The minimum of a quadratic plus a penalty."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from fastglm.solve.coordinate_descent import Group
from fastglm.solve.penalty_function import PenaltyFunction


@given(st.integers(0, 10**6), st.integers(3, 20), st.booleans(), st.booleans())
def test_no_nearby_point_is_lower(seed, rows, ridge, grouped):
    rng = np.random.default_rng(seed)
    X, y, b = rng.normal(size=(rows, 8)), rng.normal(size=rows), rng.normal(size=8)
    root = rng.normal(size=(8, 3))
    groups = (Group(np.arange(3), rng.uniform(0.5, 2, 3)),) * grouped
    l1 = rng.uniform(0.1, 2, 8) * (np.arange(8) >= 3 * grouped)
    penalty = PenaltyFunction(
        sparse.csr_array(root @ root.T) if ridge else None, l1, groups
    )
    best = b + penalty.minimise(b, X.T @ (X @ b - y), X.T @ X, 1e-16)[0]

    def value(x):
        return np.sum((X @ x - y) ** 2) / 2 + penalty.value(x)

    moves = 1e-4 * np.vstack([np.eye(8), -np.eye(8), rng.normal(size=(20, 8)), -best])
    assert min(value(best + move) for move in moves) >= value(best) - 1e-11
