"""Least squares in one read: statsmodels' answer, from moments or else from the rows."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from fastglm.passes import moments, sampling
from fastglm.sources import chunks

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
ROWS = 6000


@pytest.fixture(autouse=True, scope="module")
def small_pilot():
    with (
        mock.patch.object(sampling, "LEAST_ROWS", 500),
        mock.patch.object(chunks, "LONE_CHUNK_ROWS", 1000),
    ):
        yield


def draw(seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(5, 2, ROWS),
            "z": rng.exponential(size=ROWS),
            "g": rng.choice(list("abcd"), ROWS, p=[0.1, 0.5, 0.3, 0.1]),
            "h": rng.choice(list("uv"), ROWS),
            "year": np.sort(rng.integers(2019, 2024, ROWS)),
            "w": rng.uniform(0.5, 2, ROWS),
        }
    )
    frame.loc[rng.random(ROWS) < 0.02, "z"] = np.nan
    return frame.assign(y=100 + frame.x + (frame.g == "b") + rng.normal(size=ROWS))


def lake(frame, folder, files=5):
    for at, rows in enumerate(np.array_split(np.arange(len(frame)), files)):
        frame.iloc[rows].to_parquet(folder / f"{at}.parquet", index=False)
    return folder


def assert_matches(model, expected):
    names = expected.params.index
    error = (model.coef[names] - expected.params) / expected.bse
    assert len(model.coef) == len(names)
    assert error.abs().max() < 1e-6
    np.testing.assert_allclose(model.std_errors[names], expected.bse, rtol=1e-7)
    assert model.nobs == expected.nobs
    assert model.deviance == pytest.approx(expected.ssr, rel=1e-9)
    assert model.loglik == pytest.approx(expected.llf, rel=1e-9)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 100),
    terms=st.sampled_from(
        [
            "1",
            "x + z + year",
            "g * h + x",
            "x * g + x:z",
            "0 + x + z",
            "0 + g + x",
            "C(year) + g",
        ]
    ),
    order=st.sampled_from(["year", "g", "x"]),
    weighted=st.booleans(),
)
def test_the_fit_needs_no_pass(tmp_path_factory, seed, terms, order, weighted):
    frame = draw(seed).sort_values(order)
    folder = lake(frame, tmp_path_factory.mktemp("lake"))
    weights = "w" if weighted else None
    model = fastglm.fit(f"y ~ {terms}", folder, weights=weights, memory="1MB")
    expected = smf.wls(
        f"y ~ {terms}", frame, weights=frame.w if weighted else 1.0
    ).fit()
    assert_matches(model, expected)
    assert (model.reads, model.passes) == (1, 0)
    if not terms.startswith("0"):
        assert model.null_deviance == pytest.approx(expected.centered_tss, rel=1e-9)


def test_no_rows_are_kept(tmp_path):
    with mock.patch("fastglm.spill.SpillFile.hold") as hold:
        fastglm.fit("y ~ x + g + year", lake(draw(), tmp_path))
    assert not hold.called


def test_offsets_frequencies_and_pooled_levels_are_those_of_the_rows(tmp_path):
    frame = draw().assign(n=lambda d: d.year - 2018)
    formula = "y ~ C(g, min_count=2500) + cut(x, [-99, 4, 6, 99]) + offset(3 * z)"
    model = fastglm.fit(formula, lake(frame, tmp_path), freq_weights="n")
    with mock.patch.object(moments, "MOST_COLUMNS", 0):
        expected = fastglm.fit(formula, tmp_path, freq_weights="n")
    assert (model.passes, expected.passes) == (0, 1)
    pd.testing.assert_frame_equal(model.table(), expected.table(), rtol=1e-8)
    for name in "nobs", "null_deviance", "loglik":
        assert getattr(model, name) == pytest.approx(getattr(expected, name))


def test_numbers_far_from_zero_keep_their_digits(tmp_path):
    frame = draw().round({"x": 3, "y": 3})
    far = frame.assign(x=frame.x + 2.0**30, y=frame.y + 2.0**30)
    model = fastglm.fit("y ~ x + g", lake(far, tmp_path))
    expected = smf.ols(
        "y ~ x + g", far.assign(x=far.x - 2.0**30, y=far.y - 2.0**30)
    ).fit()
    assert model.passes == 0
    assert abs(model.coef["x"] - expected.params["x"]) < 1e-5 * expected.bse["x"]
    assert model.deviance == pytest.approx(expected.ssr, rel=1e-8)


@pytest.mark.parametrize("case", ["collinear", "perfect", "constant"])
def test_rows_decide_where_the_moments_lack_digits(tmp_path, case):
    frame, noise = draw(), np.random.default_rng(1).normal(size=ROWS)
    frame["v"] = {
        "collinear": frame.x + 1e-5 * noise,
        "perfect": noise,
        "constant": 3.0,
    }[case]
    if case == "perfect":
        frame["y"] = frame.x + frame.v + 1e-6 * frame.y
    model = fastglm.fit("y ~ x + v", lake(frame, tmp_path))
    assert model.passes > 0
    # The first rows foretell it, and are kept, unless a number is constant in them.
    assert model.reads == 1 or case == "constant"
    expected = smf.ols("y ~ x" if case == "constant" else "y ~ x + v", frame).fit(
        method="qr"
    )
    error = (model.coef - expected.params) / expected.bse
    assert error.abs().max() < 1e-4
    np.testing.assert_allclose(
        model.std_errors[expected.bse.index], expected.bse, rtol=1e-4
    )


def test_levels_that_grow_too_many_late_are_fitted_from_the_rows(tmp_path):
    frame = draw()
    frame.loc[5000:, "g"] = [f"k{at % 30}" for at in range(1000)]
    with mock.patch.object(moments, "MOST_COLUMNS", 20):
        model = fastglm.fit("y ~ x + g", lake(frame, tmp_path))
    assert model.passes == 1
    assert_matches(model, smf.ols("y ~ x + g", frame).fit())


@pytest.mark.parametrize("far", ["x", "y"])
def test_levels_in_place_of_the_constant_keep_the_digits_of_far_numbers(far):
    frame = draw()
    frame[far] += 1e7
    near = frame.assign(**{far: frame[far] - 1e7})
    expected = smf.wls("y ~ 0 + g + x", near, weights=near.w).fit()
    model = fastglm.fit("y ~ 0 + g + x", frame, weights="w")
    assert abs(model.coef["x"] - expected.params["x"]) < 1e-5 * expected.bse["x"]
    assert model.std_errors["x"] == pytest.approx(expected.bse["x"], rel=1e-6)
    assert model.deviance == pytest.approx(expected.ssr, rel=1e-7)
    assert model.reads == 1
