"""Absorbed fits far from their start, and rows that run off to a perfect fit."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse

import fastglm
from tests.fitting.test_absorbed import PANEL, against_dummies

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")


def staying(frame, slopes, binary):
    """By a linear programme: the rows that no direction takes toward a perfect fit."""
    dummies = pd.get_dummies(frame[["g", "h"]].astype(str), dtype=float)
    X = sparse.csr_array(np.c_[frame[slopes], dummies])
    side = np.where(frame.y > 0, 1.0 * binary, -1.0)
    rows, width = X.shape
    found = optimize.linprog(
        np.r_[np.zeros(width), -np.ones(rows)],
        sparse.hstack([X * -side[:, None], sparse.eye_array(rows)]),
        np.zeros(rows),
        sparse.hstack([X * (side == 0)[:, None], sparse.csr_array((rows, rows))]),
        np.zeros(rows),
        bounds=[(None, None)] * width + [(0, 1)] * rows,
    )
    return found.x[width:] < 0.5


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("link", ["log", "logit", "probit", "cloglog"])
def test_the_rows_kept_are_those_that_no_direction_separates(link, seed):
    """Rows run off at speeds a thousand times apart, some out of any step's sight."""
    rng, rows = np.random.default_rng(seed), 1500
    g, h = rng.integers(120, size=rows), rng.integers(8, size=rows)
    x, (first, second) = rng.normal(size=rows), rng.random((2, rows)) < 0.02
    counts = rng.poisson(np.exp(0.4 * x + rng.normal(size=120)[g])) * ~(first | second)
    frame = pd.DataFrame({"g": g, "h": h, "x": x})
    frame["y"] = counts if link == "log" else 1 * (counts > 0)
    frame["a"] = first * rng.uniform(0.01, 10, rows)
    frame["b"] = second + rng.normal(size=120)[g]
    options = {"family": "poisson" if link == "log" else "binomial", "link": link}
    model = fastglm.fit("y ~ x + a + b | g + h", frame, **options)
    kept = frame[staying(frame, ["x", "a", "b"], link != "log")]
    limit = fastglm.fit("y ~ x + C(g) + C(h)", kept, **options)
    assert model.nobs == len(kept)
    assert model.separated == ["a", "b"]
    assert model.coef["x"] == pytest.approx(limit.coef["x"], abs=1e-5)
    assert model.std_errors["x"] == pytest.approx(limit.std_errors["x"], rel=2e-4)


@pytest.mark.parametrize("obstacle", [1e-2, 1e-3, 1e-4])
def test_a_steep_but_finite_slope_is_not_separated(obstacle):
    frame = PANEL.assign(rare=1.0 * ((PANEL["count"] == 0) & (PANEL.town < 4)))
    frame.loc[frame["count"].idxmax(), "rare"] = obstacle
    model = against_dummies(
        "count ~ x + rare", ["firm", "year"], frame, family="poisson"
    )
    assert (model.separated, model.nobs) == ([], 900)


def test_an_aliased_slope_is_not_called_separated():
    frame = PANEL.assign(rare=1 * ((PANEL["count"] == 0) & (PANEL.town < 4)))
    formula = "count ~ x + I(rare * z) + I(x + year) | firm + year"
    model = fastglm.fit(formula, frame, family="poisson")
    assert (model.separated, model.aliased) == (["I(rare * z)"], ["I(x + year)"])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["negative_binomial(2.0)", "gamma"])
def test_widely_spread_effects_converge_under_a_non_canonical_link(family, seed):
    """A level that overshoots has almost no observed curvature left."""
    rng, rows = np.random.default_rng(seed), 3000
    g, x = np.arange(rows) % 300, rng.normal(size=rows)
    h = np.where(rng.random(rows) < 0.05, rng.integers(40, size=rows), g % 40)
    effects = 2.5 * (rng.normal(size=300)[g] + rng.normal(size=40)[h])
    y = rng.gamma(2, np.exp(0.4 * x + effects) / 2)
    frame = pd.DataFrame({"y": y if family == "gamma" else 1 + rng.poisson(y)})
    against_dummies("y ~ x", ["g", "h"], frame.assign(g=g, h=h, x=x), family=family)
