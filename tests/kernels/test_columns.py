"""Loops over single columns, against SciPy or plain Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import interpolate, sparse, stats

from fastglm.kernels.columns import (
    copy_column,
    favour_rare,
    join_levels,
    piecewise,
    recode,
)

generators = st.integers(0, 2**32).map(np.random.default_rng)


@given(generators, st.integers(2, 300), st.sampled_from([0, 1.7e9]))
def test_copy_gives_the_values_and_their_kurtosis(rng, rows, centre):
    x, out = centre + rng.standard_t(5, rows), np.empty(rows)
    kurtosis = copy_column(x, out)
    np.testing.assert_array_equal(out, x)
    assert kurtosis == pytest.approx(stats.kurtosis(x - centre, fisher=False), 1e-8)


def test_a_constant_column_has_no_tails():
    assert copy_column(np.full(7, 0.1), np.empty(7)) == 0


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("rows", "at"), [(1, 0), (40, 0), (40, 17), (41, 40)])
def test_a_value_that_is_not_finite_shows_in_the_kurtosis(odd, rows, at):
    x = np.ones(rows)
    x[at] = odd
    assert np.isnan(copy_column(x, np.empty(rows)))


@given(generators, st.integers(0, 100))
def test_recode_looks_up_narrow_codes_even_in_place(rng, rows):
    codes = rng.integers(256, size=rows).astype(np.uint8)
    table = rng.permutation(256).astype(np.uint8)
    expected = [table[code] for code in codes]
    recode(codes, table, codes)
    assert codes.tolist() == expected


@given(generators, st.integers(1, 200), st.floats(0.01, 30))
def test_each_cell_and_class_expects_its_quota(rng, rows, quota):
    cells, classes = rng.integers(5, size=rows), rng.integers(3, size=rows)
    sampling_weight, chance = rng.uniform(1, 4, rows), rng.uniform(0.05, 0.5, rows)
    expected = [
        max(before, quota / sampling_weight[(cells == i) & (classes == j)].sum())
        for i, j, before in zip(cells, classes, chance)
    ]
    favour_rare(cells, classes, sampling_weight, np.zeros((6, 3)), quota, chance, 1)
    np.testing.assert_allclose(chance, expected, rtol=1e-12)


@given(generators, st.integers(1, 6), st.integers(1, 6), st.sampled_from([0, 1.7e9]))
def test_piecewise_polynomials_are_scipys(rng, pieces, terms, centre):
    edges = centre + np.cumsum(rng.uniform(0.5, 2, pieces + 1))
    x = np.r_[rng.uniform(edges[0] - 1, edges[-1] + 1, 50), edges]
    table, shifts = rng.normal(size=(pieces, 3, terms)), rng.integers(3, size=pieces)
    interval, out = np.zeros(len(x), np.int64), np.zeros((5, len(x)))
    piecewise(x, edges[:-1], 0.25, table, shifts, interval, out)

    where = np.searchsorted(edges[1:-1], x, side="right")
    values = interpolate.PPoly(table.transpose(2, 0, 1), edges / 4)(x / 4)
    expected = np.zeros_like(out)
    for row, piece in enumerate(where):
        expected[shifts[piece] : shifts[piece] + 3, row] = values[row]
    np.testing.assert_array_equal(interval, where)
    np.testing.assert_allclose(out, expected, rtol=1e-10, atol=1e-10)


@given(generators, st.integers(1, 30), st.integers(1, 30), st.integers(0, 60))
def test_joined_levels_form_the_connected_components(rng, firms, years, rows):
    left, right = rng.integers(firms, size=rows), rng.integers(years, size=rows)
    nodes = firms + years
    parents = np.arange(nodes)
    for part in (slice(rows // 2), slice(rows // 2, None)):
        join_levels(left[part], right[part], firms, parents)
    for _ in range(nodes):
        parents = parents[parents]
    graph = sparse.coo_array((np.ones(rows), (left, firms + right)), (nodes, nodes))
    _, labels = sparse.csgraph.connected_components(graph, directed=False)
    np.testing.assert_array_equal(
        parents[:, None] == parents, labels[:, None] == labels
    )
