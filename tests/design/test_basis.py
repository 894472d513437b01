import numpy as np

from fastglm.design.basis import Basis, CellCentring
from fastglm.kernels.block import Block, product
from fastglm.kernels.gram import Gram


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


def test_sparse_columns_can_be_centred_by_cell_and_replaced():
    rng = np.random.default_rng(1)
    numbers = rng.normal(5, 1, (3, 50))
    codes = rng.integers(3, size=(2, 50), dtype=np.uint16)
    slots = np.array([(0, 2, -1), (1, 5, -1), (0, 8, 1), (0, 11, 2)])
    block = Block(numbers, np.array([0]), np.zeros(1), codes, slots, 10, 50, 14)
    pairs = [(8, 2), (11, 2), (11, 8)]
    cells = tuple(CellCentring(*pair, rng.normal(size=3)) for pair in pairs)
    targets = np.array([1, 6, 12])
    mixes = np.tril(rng.normal(size=(14, 14)), -1)[targets] + np.eye(14)[targets]
    basis = Basis(np.array([5.0]), cells=cells).refined(targets, mixes)
    b = rng.normal(size=(2, 14))
    plain = basis.to_plain(b)
    np.testing.assert_allclose(product(basis.apply(block), b), product(block, plain))
    np.testing.assert_allclose(basis.to_working(plain), b)
    columns, gram = product(basis.apply(block), np.eye(14)), Gram(basis.apply(block))
    gram.add(basis.apply(block), np.ones((1, 40)))
    np.testing.assert_allclose(gram.matrix(), columns @ columns.T, atol=1e-9)
