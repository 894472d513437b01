"""A block with tabulated curves has the products of the matrix written out."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.design import curves
from fastglm.design.formula import Variable
from fastglm.expressions import Column
from fastglm.kernels import gram as gram_module
from fastglm.kernels import tabulated_gram
from fastglm.kernels.block import Block, add_transposed, product
from fastglm.kernels.gram import Gram
from fastglm.kernels.tabulated import Tabulated, Tensor

KINDS = (
    "coded cr",
    "many coded cr",
    "plain cr",
    "plain bs",
    "coded bs",
    "coded poly",
    "coded scale",
)


def one_curve(rng, kind, rows):
    """A margin, the number that it is given, and its columns for each row."""
    values = np.sort(rng.lognormal(size=9000 if "many" in kind else 12))
    codes = rng.integers(len(values), size=rows).astype(np.uint16)
    knots = np.quantile(values, np.linspace(0, 1, rng.integers(3, 6)))
    if "cr" in kind:
        curve = curves.natural_spline(knots)
    elif "bs" in kind:
        curve = curves.b_spline(Variable("x", Column("x"), "bs"), knots[[0, 1, -1]])
    else:
        curve = curves.rough_polynomials(values, np.ones(len(values)), 2)
        if "scale" in kind:
            curve = replace(curve, table=curve.table[:, 1:2].copy())
    columns = curve.columns(values[codes]).T
    if "coded" in kind:
        return curve.margin(values), codes, columns
    return curve.margin(None), values[codes], columns


def rowwise(left, right):
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def make_block(rng, terms, stored, rows):
    """Tensors on both sides of the `stored` dense columns, a factor, and a slope by it."""
    numbers = rng.normal(size=(stored + 1, rows + 2))
    codes = rng.integers(3, size=(1, rows + 2)).astype(np.uint16)
    centre = rng.normal(size=stored)
    x = np.c_[np.ones(rows), numbers[:stored, 2:].T - centre]
    dense, tabulated = list(range(stored)), []
    for kinds, levels, scaled, zeroes in sorted(terms, key=lambda term: term[1]):
        margins, own, parts = zip(*(one_curve(rng, kind, rows) for kind in kinds))
        scale = rng.normal(size=rows) if scaled else None
        level = rng.integers(levels, size=rows).astype(np.uint16) if levels else None
        columns = np.ones((rows, 1)) if scale is None else scale[:, None]
        for part in parts:
            columns = rowwise(columns, part)
        if levels:
            columns = rowwise(columns, np.eye(levels)[level])
        else:
            dense += [-1] * columns.shape[1]
        zeroed = (columns.shape[1] // 2, columns.shape[1] - 1) if zeroes else ()
        columns[:, zeroed] = 0
        tensor = Tensor(x.shape[1], margins, levels or 1)
        tabulated.append(Tabulated(tensor, own, level, scale, zeroed))
        x = np.c_[x, columns]
    slots = np.array([(0, x.shape[1], -1), (0, x.shape[1] + 3, stored)])
    marks = np.eye(3)[codes[0, 2:]]
    x = np.c_[x, marks, marks * numbers[stored, 2:, None]]
    centre = np.r_[centre, np.zeros(len(dense) - stored)]
    fields = numbers, np.array(dense, np.intp), centre, codes, slots, 2, rows + 2
    return Block(*fields, x.shape[1], (), tuple(tabulated)), x


@st.composite
def blocks(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    term = st.tuples(
        st.lists(st.sampled_from(KINDS), min_size=1, max_size=3),
        st.sampled_from([0, 0, 1, 3]),
        st.booleans(),
        st.booleans(),
    )
    terms = draw(st.lists(term, min_size=1, max_size=3))
    block, x = make_block(rng, terms, draw(st.sampled_from([0, 2, 9])), 60)
    return block, x, rng.normal(size=(draw(st.integers(1, 2)), len(x)))


def assert_close(actual, expected):
    atol = 1e-13 * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=atol)


@settings(max_examples=40)
@given(blocks())
def test_products_with_vectors_are_those_of_the_matrix(case):
    block, x, vectors = case
    b = np.random.default_rng(1).normal(size=(len(vectors), block.width))
    assert_close(product(block, b), b @ x.T)
    add_transposed(block, vectors, out := np.full(b.shape, 3.0))
    assert_close(out, 3 + vectors @ x)


@settings(max_examples=40)
@given(blocks(), st.sampled_from([1, 300, 2**17]), st.booleans())
def test_gram_is_the_same_however_small_the_tables_must_be(case, most, pairs):
    block, x, weights = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tabulated_gram, "MOST_ENTRIES", most)
        patch.setattr(gram_module, "_MOST_PADDED", most)
        gram = Gram(block, len(weights), pairs)
        gram.add(block, weights)
    whole, last = x.T @ (x * weights[-1][:, None]), len(weights) - 1
    assert_close(gram.border(last), whole[:, : 1 + len(block.dense)])
    assert_close(gram.diagonal(last), whole.diagonal())
    if pairs:
        assert_close(matrix := gram.matrix(last), whole)
        assert np.array_equal(matrix, matrix.T)


@settings(max_examples=40)
@given(blocks())
def test_no_row_moves_further_than_the_bound(case):
    block, x, vectors = case
    for own in block.tabulated:
        if own.scale is None and not own.zeroed:
            columns = x[:, own.tensor.span]
            b = np.random.default_rng(1).normal(size=(len(vectors), columns.shape[1]))
            moves = np.ptp(np.r_[b @ columns.T, np.zeros((1, len(x)))], axis=0)
            assert moves.max() <= own.tensor.largest_move(b) * (1 + 1e-12)


@settings(max_examples=20)
@given(blocks())
def test_squares_are_the_diagonal(case):
    block, x, (weights, *_) = case
    for own in block.tabulated:
        assert_close(own.squares(weights), weights @ x[:, own.tensor.span] ** 2)


def test_a_curve_of_one_column_is_not_taken_for_a_count():
    rng = np.random.default_rng(0)
    kinds = ["coded scale", "coded cr"], ["coded cr"], ["coded bs"]
    block, x = make_block(rng, [(own, 0, False, False) for own in kinds], 0, 50)
    gram, w, b = Gram(block), rng.normal(size=(1, 50)), np.ones((1, block.width))
    gram.add(block, w)
    assert_close(gram.matrix(), x.T @ (x * w.T))
    assert_close(product(block, b), b @ x.T)


def test_sums_go_on_after_they_are_folded_copied_and_sent():
    rng = np.random.default_rng(0)
    terms = [(["coded cr"], 0, False, False), (["plain bs"], 3, False, False)]
    block, x = make_block(rng, terms, 1, 50)
    first, second, w = Gram(block), Gram(block), rng.normal(size=(3, 1, 50))
    first.add(block, w[0])
    before = first.copy()
    first.add(block, w[1])
    second.add(block, w[2])
    first += pickle.loads(pickle.dumps(second))
    assert_close(first.matrix(), x.T @ (x * w.sum(axis=0).T))
    assert_close(before.matrix(), x.T @ (x * w[0].T))


def test_the_tables_of_many_curves_and_classes_stay_within_their_limit():
    values, rng = np.arange(300.0), np.random.default_rng(0)
    margin = curves.natural_spline(np.linspace(0, 299, 5)).margin(values)
    one = Tabulated(None, (rng.integers(300, size=9).astype(np.uint16),))
    many = [replace(one, tensor=Tensor(1 + 5 * n, (margin,), 1)) for n in range(12)]
    none = np.zeros((0, 9), np.uint16), np.zeros((0, 3), np.intp)
    dense = np.zeros((0, 9)), np.full(60, -1), np.zeros(60)
    block = Block(*dense, *none, 0, 9, 61, (), tuple(many))
    gram = Gram(block, 10)
    gram.add(block, np.ones((10, 9)))
    assert gram.__sizeof__() < 1.1 * 8 * tabulated_gram.MOST_ENTRIES_IN_ALL
    gram.shrink()
    assert gram.__sizeof__() < 8 * 10 * 61**2
