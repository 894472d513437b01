"""The eliminated working model against plain linear algebra on the whole matrix."""

import numpy as np
import pytest
from scipy import sparse

from fastglm.kernels.bordered import Border, BorderedMatrix
from fastglm.solve.bordered import BorderedWorkingModel

LEVELS, OTHERS = 30, 9


def problem(seed, effects):
    """A Hessian, whole and bordered with some sparse columns, and rows of penalties."""
    rng, rows = np.random.default_rng(seed), 80
    marks = np.eye(LEVELS)[rng.integers(LEVELS, size=rows)]
    others = np.c_[rng.normal(size=(rows, 4)), np.eye(5)[rng.integers(5, size=rows)]]
    slopes = [marks * rng.normal(1, 1, (rows, 1)) for _ in range(effects)]
    columns = np.hstack([others, *slopes])
    whole = columns.T @ columns
    levels = OTHERS + np.arange(effects * LEVELS).reshape(effects, -1)
    parts = BorderedMatrix.of(whole, levels)
    every = parts.border.dense
    rest = every.reshape(-1, OTHERS) * (np.arange(OTHERS) >= 4)
    border = Border(every[..., :4], sparse.csr_array(rest))
    bordered = BorderedMatrix(parts.corner, border, parts.blocks, parts.others, levels)
    penalties = np.zeros((2 + effects, len(whole)))
    penalties[0, 1:4], penalties[1, 3:OTHERS] = rng.gamma(2, size=3), 0.7
    for own, at in zip(penalties[2:], levels):
        own[at] = rng.gamma(2)
    return whole, bordered, penalties, rng.normal(size=(2, len(whole)))


@pytest.mark.parametrize("effects", [1, 2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_the_fit_and_its_traces_are_those_of_the_whole_matrix(seed, effects):
    whole, bordered, penalties, (b, gradient) = problem(seed, effects)
    diagonal = penalties.sum(axis=0)
    inverse = np.linalg.inv(whole + np.diag(diagonal))
    fit = BorderedWorkingModel(b, gradient, bordered, 0.0).fit(diagonal)
    assert b @ bordered == pytest.approx(whole @ b)
    assert fit.b == pytest.approx(b - inverse @ (gradient + diagonal * b))
    assert fit.log_determinant == pytest.approx(-np.linalg.slogdet(inverse)[1])
    vectors = penalties * b
    products = fit.inverse_products(sparse.csr_array(vectors))
    assert products == pytest.approx(vectors @ inverse @ vectors.T)
    first, second = fit.traces(sparse.csr_array(penalties))
    assert first == pytest.approx(penalties @ inverse.diagonal())
    assert second == pytest.approx(penalties @ inverse**2 @ penalties.T)
    blocks = fit.elimination.inverse
    forms = bordered.border.mixed(blocks).quadratic_forms(fit.inverse)
    by_level = inverse.diagonal()[bordered.levels]
    assert forms + blocks.diagonal().T == pytest.approx(by_level)
