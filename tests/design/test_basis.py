import numpy as np

from fastglm.design.basis import Basis
from fastglm.kernels.block import Block, product


def test_working_and_plain_coefficients_give_the_same_predictor():
    rng = np.random.default_rng(0)
    x, b = rng.normal(size=(3, 20)), rng.normal(size=(2, 4))
    none = np.zeros((0, 20), np.uint16), np.zeros((0, 3), np.intp)
    block = Block(x, np.arange(3), np.zeros(3), *none, 0, 20, 4)
    basis = Basis(x.mean(axis=1)).refined(np.array([2]), np.array([[0.3, -2, 1, 0]]))
    basis = basis.refined(np.array([3]), np.array([[0.1, 0.5, -4, 1]]))
    plain = basis.to_plain(b)
    np.testing.assert_allclose(
        product(basis.apply(block), b), plain[:, :1] + plain[:, 1:] @ x
    )
    np.testing.assert_allclose(basis.to_working(plain), b)
