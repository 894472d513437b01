"""A fit is the same whether its curves are tabulated or written out."""

import numpy as np
import pandas as pd
import pytest

import fastglm
from fastglm.design import matrix


@pytest.fixture(scope="module")
def policies():
    rng, rows = np.random.default_rng(0), 60_000
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 91, rows),
            "year": rng.integers(2000, 2025, rows),
            "density": np.round(rng.lognormal(4, 1.5, rows)),
            "x": rng.normal(size=rows),
            "fuel": rng.choice(["diesel", "petrol", "electric"], rows),
            "firm": rng.integers(300, size=rows),
        }
    )
    frame["near_age"] = frame.age + 1e-3 * rng.normal(size=rows)
    frame["y"] = rng.poisson(np.exp(np.sin(frame.age / 15) + 0.2 * np.tanh(frame.x)))
    frame["grade"] = np.minimum(frame.y, 2).astype(str)
    return frame


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ cr(age, df=6) + cr(density, df=8) + cr(x, df=5) + year + fuel", {}),
        ("y ~ fuel * cr(age, df=5) + bs(x, df=14)", {"cluster": "firm"}),
        ("y ~ cr(age, df=4) * cr(year, df=3) * cr(x, df=3)", {"cov": "HC1"}),
        ("y ~ poly(year, 4) + year:cr(age, df=4) + fuel:bs(density, df=5)", {}),
        ("y ~ near_age + cr(age, df=5)", {}),
        ("y ~ age + cr(age, df=5) + cr(x, df=4) | firm", {}),
        (
            "y ~ cr(age, df=8) + fuel:cr(x, df=4)",
            {"penalty": fastglm.Lasso(1e-3, standardize=True)},
        ),
        ("grade ~ cr(age, df=5) + cr(x, df=4) + fuel", {"family": "multinomial"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(aliased|collinear)")
def test_tabulating_changes_no_estimate(policies, formula, options, monkeypatch):
    options = {"family": "poisson", "tol": 1e-8, **options}
    tabulated = fastglm.fit(formula, policies, **options)
    monkeypatch.setattr(matrix, "LEAST_TABULATED", np.inf)
    written_out = fastglm.fit(formula, policies, **options)
    assert tabulated.deviance == pytest.approx(written_out.deviance, rel=1e-11)
    np.testing.assert_allclose(tabulated.coef, written_out.coef, rtol=1e-6, atol=1e-7)
    if "penalty" not in options:
        np.testing.assert_allclose(
            tabulated.std_errors, written_out.std_errors, rtol=1e-6
        )
