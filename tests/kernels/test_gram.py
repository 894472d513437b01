def test_many_vectors_of_weights_on_dense_columns_give_each_product():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(17, 700)), rng.normal(size=(21, 600))
    none = np.zeros((0, 700), np.uint16), np.zeros((0, 3), np.intp)
    block = Block(x, np.arange(17), np.full(17, 0.5), *none, 100, 700, 18)
    gram = Gram(block, len(weights))
    gram.add(block, weights)
    columns = np.r_[np.ones((1, 600)), x[:, 100:] - 0.5]
    for at, weight in enumerate(weights):
        expected = (columns * weight) @ columns.T
        np.testing.assert_allclose(gram.matrix(at), expected, atol=1e-10)
