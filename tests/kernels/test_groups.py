import numpy as np
import pandas as pd

from fastglm.kernels import groups
from fastglm.kernels.block import Block


def test_keys_are_numbered_as_they_first_appear_even_if_their_low_bits_collide():
    keys = np.random.default_rng(0).integers(0, 300, 2000).astype(
        np.uint64
    ) << np.uint64(40)
    found = groups.Groups()
    numbers = np.concatenate([found.number(part) for part in np.array_split(keys, 50)])
    codes, distinct = pd.factorize(keys)
    assert (numbers == codes).all()
    assert (found.keys == distinct).all()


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
    groups.add_by_group(block, score, group, sums, 0)
    np.testing.assert_allclose(sums, expected, atol=1e-12)

    indices, starts = groups.grouped(group, 20)
    half, order = np.zeros((8, 8)), np.arange(80, dtype=np.uint32)
    groups.add_outer_products(
        *groups.packed(block, score, indices), order, starts, 2, half
    )
    whole = half + half.T - np.diag(half.diagonal())
    np.testing.assert_allclose(whole, expected.T @ expected, atol=1e-10)
