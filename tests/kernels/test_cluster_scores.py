import numpy as np

from fastglm.kernels import cluster_scores, groups
from fastglm.kernels.block import Block


def test_summed_and_packed_scores_equal_dense_sums_by_group():
    rng = np.random.default_rng(1)
    x, codes = rng.normal(size=(2, 90)), rng.integers(0, 3, (2, 90)).astype(np.uint16)
    slots = np.array([[0, 2, -1], [1, 5, 1]], np.intp)
    block = Block(x, np.array([0]), np.array([0.5]), codes, slots, 10, 90, 8)
    dummies = np.eye(3)[codes]
    dense = np.c_[np.ones(90), x[0] - 0.5, dummies[0], dummies[1] * x[1, :, None]][10:]
    score, group = rng.normal(size=80), rng.integers(0, 20, 80).astype(np.uint32)
    expected = np.eye(20)[group].T @ (dense * score[:, None])

    sums = np.zeros((20, 8))
    cluster_scores.add_by_group(block, score, group, sums, 0)
    np.testing.assert_allclose(sums, expected, atol=1e-12)

    indices, starts = groups.sort_by_code(group, 20)
    half, order = np.zeros((8, 8)), np.arange(80, dtype=np.uint32)
    cluster_scores.add_outer_products(
        *cluster_scores.packed(block, score, indices), order, starts, 2, half
    )
    whole = half + half.T - np.diag(half.diagonal())
    np.testing.assert_allclose(whole, expected.T @ expected, atol=1e-10)
