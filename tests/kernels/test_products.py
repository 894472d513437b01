"""The products of a block equal those of the matrix that it stands for."""

from itertools import product as choices

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.kernels.block import Block, add_transposed, product
from fastglm.kernels.bundles import bundled
from fastglm.kernels.gram import Gram


def make_block(rng, rows, dense, ones, valued, start=0, far=False):
    """Dense columns in shuffled order, and slots that may share a factor's codes."""
    length, height = start + rows + 2, dense + valued + 1
    numbers = rng.normal(size=(height, length))
    indices = rng.permutation(height)
    centre = rng.normal(size=dense) + 1.7e9 * far
    numbers[indices[:dense]] += centre[:, None]
    levels = rng.integers(1, 7, size=4)
    codes = rng.integers(levels[:, None], size=(4, length)).astype(np.uint8)
    slots, width = [], 1 + dense
    for value in [-1] * ones + list(indices[dense : dense + valued]):
        factor = rng.integers(4)
        slots.append((factor, width, value))
        width += int(levels[factor])
    slots = np.array(slots, np.int64).reshape(-1, 3)
    window = start, start + rows
    return Block(numbers, indices[:dense], centre, codes, slots, *window, width)


def expanded(block):
    rows = np.arange(block.start, block.stop)
    x = np.zeros((len(rows), block.width))
    x[:, 0] = 1
    for j, (place, centre) in enumerate(zip(block.dense, block.centre)):
        x[:, 1 + j] = block.numbers[place, rows] - centre
    for factor, first, value in block.slots:
        entries = 1 if value < 0 else block.numbers[value, rows]
        x[np.arange(len(rows)), first + block.codes[factor, rows].astype(int)] += (
            entries
        )
    return x


@st.composite
def blocks(draw):
    """A block and vectors over its rows, with sizes on both sides of each tile."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    block = make_block(
        rng,
        rows=draw(st.integers(0, 40) | st.sampled_from([511, 512, 513, 3100, 4097])),
        dense=draw(st.integers(0, 13) | st.sampled_from([46, 47, 48, 49, 97])),
        ones=draw(st.integers(0, 7)),
        valued=draw(st.integers(0, 3)),
        start=draw(st.sampled_from([0, 1, 600])),
        far=draw(st.booleans()),
    )
    return block, rng.normal(size=(draw(st.integers(1, 3)), block.rows))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-10)


@given(blocks())
def test_product_is_that_of_the_expanded_matrix(case):
    block, vectors = case
    b = np.random.default_rng(1).normal(size=(len(vectors), block.width))
    assert_close(product(block, b), b @ expanded(block).T)


@given(blocks())
def test_transposed_product_adds_to_what_is_there(case):
    block, vectors = case
    out = np.full((len(vectors), block.width), 3.0)
    add_transposed(block, vectors, out)
    assert_close(out, 3 + vectors @ expanded(block))


@given(blocks())
def test_gram_is_the_sandwich_under_weights_of_either_sign(case):
    block, weights = case
    gram, x = Gram(block, len(weights)), expanded(block)
    gram.add(block, weights)
    for vector, w in enumerate(weights):
        assert_close(gram.matrix(vector), x.T @ (x * w[:, None]))


@settings(max_examples=30)
@given(blocks())
def test_gram_without_pairs_keeps_its_border_and_diagonal(case):
    block, weights = case
    gram, x = Gram(block, len(weights), pairs=False), expanded(block)
    gram.add(block, weights)
    whole = x.T @ (x * weights[-1][:, None])
    assert_close(gram.border(len(weights) - 1), whole[:, : 1 + len(block.dense)])
    assert_close(gram.diagonal(len(weights) - 1), whole.diagonal())


@settings(max_examples=30)
@given(blocks(), st.floats(0, 1))
def test_grams_of_two_pieces_add_to_that_of_the_whole(case, share):
    block, weights = case
    cut, x = int(share * block.rows), expanded(block)
    first, second = Gram(block), Gram(block)
    first.add(block._replace(stop=block.start + cut), weights[:1, :cut])
    second.add(block._replace(start=block.start + cut), weights[:1, cut:])
    first += second
    assert_close(first.matrix(), x.T @ (x * weights[0][:, None]))


@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_the_last_code_of_a_narrow_type_does_not_wrap(kind):
    codes = np.array(list(choices([0, 255], repeat=4)), kind).T.copy()
    slots = np.array([(s, 1 + 256 * s, -1) for s in range(4)])
    none = np.zeros((1, 16)), np.zeros(0, np.int64), np.zeros(0)
    block, w = Block(*none, codes, slots, 0, 16, 1025), np.arange(16.0)[None]
    gram, x, b = Gram(block), expanded(block), np.arange(1025.0)[None]
    gram.add(block, w)
    assert_close(gram.matrix(), x.T @ (x * w.T))
    assert_close(product(block, b), b @ x.T)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([1, 2, 3, 7, 30, 255, 9000]), min_size=2, max_size=9),
    st.sampled_from([np.uint16, np.uint32]),
)
def test_bundled_factors_give_the_products_of_each_alone(levels, kind):
    rng, rows = np.random.default_rng(len(levels)), 50_000
    codes = rng.integers(np.c_[levels], size=(len(levels), rows + 3)).astype(kind)
    *firsts, width = np.cumsum([1, *levels])
    slots = np.array([(at, first, -1) for at, first in enumerate(firsts)])
    none = np.zeros((0, rows + 3)), np.zeros(0, np.int64), np.zeros(0)
    block = Block(*none, codes, slots, 3, rows + 3, int(width))
    columns = np.r_[np.zeros((1, rows), int), codes[:, 3:] + np.c_[firsts]]
    b, u = rng.normal(size=(2, width)), rng.normal(size=(2, rows))
    assert_close(product(block, b), b[:, columns].sum(axis=1))
    add_transposed(block, u, out := np.zeros((2, width)))
    for sums, own in zip(out, u):
        assert_close(sums, sum(np.bincount(c, own, width) for c in columns))


def test_eight_rating_factors_take_three_look_ups():
    *firsts, width = np.cumsum([1, 4, 6, 11, 12, 22, 40, 60, 150]).tolist()
    slots = np.array([(at, first, -1) for at, first in enumerate(firsts)])
    bundles = bundled(slots, width, 65_536)
    assert (len(bundles.slots), len(bundles.rest)) == (3, 0)


def test_a_gram_refuses_a_block_with_other_slots():
    block = make_block(np.random.default_rng(2), rows=9, dense=2, ones=3, valued=0)
    gram = Gram(block._replace(slots=block.slots[:1]))
    with pytest.raises(ValueError, match="arranged like its first"):
        gram.add(block, np.ones((1, 9)))


def test_a_weight_that_is_not_a_number_is_not_hidden():
    block = make_block(np.random.default_rng(2), rows=9, dense=2, ones=1, valued=1)
    weights, gram, out = np.ones((1, 9)), Gram(block), np.zeros((1, block.width))
    weights[0, 4] = np.nan
    gram.add(block, weights)
    add_transposed(block, weights, out)
    assert np.isnan(gram.matrix()[:3, :3]).all()
    assert np.isnan(out[0, :3]).all()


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
