"""Merged rows and coded numbers change no statistic of a fit."""

import warnings
from contextlib import contextmanager
from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest

import fastglm
from fastglm.design import repeats
from fastglm.passes import sampling, survey

ROWS = 60_000


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 30, ROWS),
            "g": rng.choice(["a", "b", "c", None], ROWS, p=[0.6, 0.3, 0.09, 0.01]),
            "years": rng.choice([0.5, 1.0], ROWS),
            "w": rng.choice([0, 0.5, 2], ROWS, p=[0.02, 0.49, 0.49]),
            "shop": rng.integers(12, size=ROWS),
        }
    )
    frame["y"] = np.minimum(rng.poisson(frame.years * np.exp(frame.age / 30 - 1)), 4)
    frame.loc[frame.shop == 0, "y"] = 0
    frame["sold"] = np.where(frame.y > 0, "yes", "no")
    return frame


@pytest.fixture(scope="module")
def lake(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repeats")
    for at, part in enumerate(np.array_split(np.arange(ROWS), 2)):
        frame.iloc[part].to_parquet(folder / f"{at}.parquet", index=False)
    return folder


@contextmanager
def as_floats():
    """Fit row by row, with no codes for numbers."""
    with (
        mock.patch.object(repeats, "LEAST_ROWS", np.inf),
        mock.patch.object(survey, "LEAST_CODED_ROWS", np.inf),
    ):
        yield


@contextmanager
def merging(pilot_rows=sampling.MOST_ROWS):
    """Fail unless rows are merged. A pilot may hold at most this many cells."""
    merged = repeats._Cells.merged
    with (
        mock.patch.object(sampling, "MOST_ROWS", pilot_rows),
        mock.patch.object(sampling, "LEAST_ROWS", min(pilot_rows, sampling.LEAST_ROWS)),
        mock.patch.object(repeats._Cells, "merged", autospec=True) as spy,
        dask.config.set(num_workers=1),
    ):
        spy.side_effect = merged
        yield
    assert spy.called


def fitted(formula, data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastglm.FitWarning)
        return fastglm.fit(formula, data, tol=1e-7, **options)


def assert_same(model, other):
    pd.testing.assert_frame_equal(model.table(), other.table(), rtol=1e-5, atol=1e-7)
    for name in "nobs", "deviance", "null_deviance", "loglik", "dispersion", "df_resid":
        expected = pytest.approx(getattr(other, name), rel=1e-8, nan_ok=True)
        assert getattr(model, name) == expected, name
    assert model.warnings == other.warnings
    assert model.dropped == other.dropped
    assert model.state.history.fingerprint == other.state.history.fingerprint
    for a, b in zip(model.state.design.factors, other.state.design.factors):
        assert a.names == b.names
        np.testing.assert_allclose([a.rows, a.exposure], [b.rows, b.exposure])


CASES = {
    "offset": ("y ~ log(age) + g + offset(log(years))", {"family": "poisson"}),
    "robust": ("y ~ age + g", {"weights": "w", "cov": "HC1"}),
    "clustered": ("y ~ age * g", {"family": "poisson", "cluster": "shop"}),
    "frequencies": ("y ~ bs(age, df=5)", {"freq_weights": "w", "cov": "HC0"}),
    "curves": ("I(y + 1) ~ poly(age, 2) + cr(shop, df=3)", {"family": "gamma"}),
    "bands": ("sold ~ qcut(age, 3) + cut(shop, [-1, 4, 20])", {"family": "binomial"}),
    "pooled": ("y ~ C(g, min_count=6000)", {"reference": "largest"}),
    "trials": ("cbind(y, 4 - y) ~ age + g", {"family": "binomial"}),
    "classes": ("C(y) ~ age", {"family": "multinomial"}),
    "theta": ("I(y ** 2) ~ age", {"family": "negative_binomial"}),
    "absorbed": ("y ~ age | shop + g", {"family": "poisson", "cluster": "shop"}),
    "separated": ("y ~ age + C(shop)", {"family": "poisson"}),
    "lasso": ("y ~ age + g", {"family": "poisson", "penalty": fastglm.Lasso(0.001)}),
}


@pytest.mark.parametrize("pilot_rows", [sampling.MOST_ROWS, 40])
@pytest.mark.parametrize("case", CASES)
def test_merged_rows_give_the_fit_of_the_rows(lake, case, pilot_rows):
    formula, options = CASES[case]
    with as_floats():
        expected = fitted(formula, lake, **options)
    with merging(pilot_rows):
        model = fitted(formula, lake, **options)
    if "penalty" in options:
        pd.testing.assert_series_equal(model.coef, expected.coef, atol=1e-6)
    else:
        assert_same(model, expected)


@pytest.mark.parametrize("case", [case for case in CASES if case != "lasso"])
def test_coded_numbers_give_the_fit_of_their_floats(lake, case):
    formula, options = CASES[case]
    with as_floats():
        expected = fitted(formula, lake, **options)
    with mock.patch.object(repeats, "LEAST_ROWS", np.inf):
        assert_same(fitted(formula, lake, **options), expected)


@pytest.mark.parametrize("fold_by", [None, "shop"])
def test_folds_are_those_of_the_rows(lake, fold_by):
    def deviances():
        options = {"alphas": [0.01, 0.001], "folds": 3, "fold_by": fold_by}
        return fastglm.fit_path("y ~ age + years", lake, **options).cv_deviance

    with as_floats():
        expected = deviances()
    np.testing.assert_allclose(deviances(), expected, rtol=1e-6)


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_a_column_may_stop_repeating_in_the_last_file(frame, tmp_path, memory):
    frame = frame.astype({"age": float})
    frame.loc[40_000:, "age"] += np.random.default_rng(1).random(ROWS - 40_000)
    frame[:40_000].to_parquet(tmp_path / "0.parquet")
    frame[40_000:].to_parquet(tmp_path / "1.parquet")
    with as_floats():
        expected = fitted("y ~ cr(age, df=4) + shop", tmp_path, family="poisson")
    with merging():
        model = fitted(
            "y ~ cr(age, df=4) + shop", tmp_path, family="poisson", memory=memory
        )
    assert_same(model, expected)


def test_an_error_among_merged_rows_names_the_source_row(frame, tmp_path):
    frame = frame.copy()
    frame.loc[51_234, "y"] = -1
    frame.to_parquet(path := tmp_path / "rows.parquet")
    with merging(), pytest.raises(fastglm.DataError, match=r"rows.parquet, row 51235"):
        fastglm.fit("y ~ age", path, family="poisson")
    first = int(frame.g.isna().argmax()) + 1
    with (
        merging(),
        pytest.raises(fastglm.DataError, match=rf"g is missing.*row {first}\."),
    ):
        fastglm.fit("age ~ g", path, missing="error")
