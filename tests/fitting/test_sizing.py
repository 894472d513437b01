"""Models whose Hessians are large beside the memory."""

import numpy as np
import pandas as pd
import pytest

import fastglm
from fastglm.fitting import sizing
from fastglm.passes import cross_products


@pytest.fixture(scope="module")
def shops():
    rng, rows = np.random.default_rng(0), 200_000
    frame = pd.DataFrame(
        {"shop": rng.integers(1600, size=rows), "x": rng.normal(size=rows)}
    )
    return frame.assign(y=rng.poisson(np.exp(0.3 * frame.x + np.sin(frame.shop) / 2)))


def test_a_model_without_room_for_its_hessians_is_refused(shops, monkeypatch):
    monkeypatch.setattr(sizing, "free_memory", lambda threads: 50 * 10**6)
    with pytest.raises(fastglm.FormulaError, match=r"1,602 coefficients, whose Hess"):
        fastglm.fit("y ~ x + C(shop)", shops, family="poisson")
    assert len(fastglm.fit("y ~ x | shop", shops, family="poisson").coef) == 1


def test_a_wide_model_without_a_pilot_equals_the_absorbed_one(shops):
    options = {"family": "poisson", "cov": "HC0", "tol": 1e-7, "memory": "128MB"}
    wide = fastglm.fit("y ~ C(shop) + x", shops, **options)
    absorbed = fastglm.fit("y ~ x | shop", shops, **options)
    assert wide.coef["x"] == pytest.approx(absorbed.coef["x"], rel=1e-8)
    assert wide.std_errors["x"] == pytest.approx(absorbed.std_errors["x"], rel=1e-5)


@pytest.mark.parametrize("size", [300, 290, 257, 100])
def test_a_matrix_cut_down_in_place_is_its_submatrix(size, monkeypatch):
    monkeypatch.setattr(cross_products, "_LEAST_IN_PLACE", 1)
    rng = np.random.default_rng(size)
    matrix, indices = rng.normal(size=(300, 300)), rng.integers(300, size=size)
    expected = matrix[np.ix_(indices, indices)]
    assert np.array_equal(cross_products.cut_down(matrix, indices), expected)
