"""A checkpoint saves passes, holds no rows, and never serves another fit."""

import numpy as np
import pandas as pd
import pytest

import fastglm

FITS = [
    ("y ~ x + g", {"family": "poisson"}),
    ("y ~ x + g", {"family": "negative_binomial"}),
    ("y ~ x | g", {"family": "poisson"}),
    ("y ~ x + g", {"family": "poisson", "penalty": fastglm.Lasso(0.01)}),
]


@pytest.fixture
def data(tmp_path):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=2000), rng.choice(["private-a", "private-b"], 2000)
    y = rng.poisson(np.exp(x) * rng.gamma(2, 0.5, 2000))
    pd.DataFrame({"y": y, "x": x, "g": g}).to_parquet(tmp_path / "private.parquet")
    return tmp_path / "private.parquet"


def interrupted(formula, data, passes=3, **options):
    file = data.with_name("checkpoint")
    with pytest.raises(fastglm.ConvergenceError):
        fastglm.fit(formula, data, checkpoint=file, max_passes=passes, **options)
    return file


@pytest.mark.parametrize(("formula", "options"), FITS, ids=str)
def test_the_same_call_resumes_and_then_deletes_it(data, formula, options):
    whole = fastglm.fit(formula, data, **options)
    file = interrupted(formula, data, whole.passes - 2, **options)
    assert "private" not in file.read_text()
    assert file.stat().st_size < 1000
    model = fastglm.fit(formula, data, checkpoint=file, **options)
    np.testing.assert_allclose(model.coef, whole.coef, atol=1e-5)
    assert model.null_deviance == pytest.approx(whole.null_deviance)
    assert model.passes < whole.passes
    assert list(data.parent.iterdir()) == [data]


@pytest.mark.parametrize("change", ["data", "formula", "family", "cut short"])
def test_another_fit_replaces_it_with_a_warning(data, change):
    file = interrupted("y ~ x", data, family="poisson")
    if change == "data":
        pd.read_parquet(data).eval("x = -x").to_parquet(data)
    elif change == "cut short":
        file.write_text(file.read_text()[:60])
    formula = "y ~ g" if change == "formula" else "y ~ x"
    family = "gaussian" if change == "family" else "poisson"
    with pytest.warns(fastglm.FitWarning, match="was replaced"):
        model = fastglm.fit(formula, data, family=family, checkpoint=file)
    assert model.coef.equals(fastglm.fit(formula, data, family=family).coef)


def test_another_kind_of_file_is_never_overwritten(data):
    before = data.read_bytes()
    with pytest.raises(fastglm.DataError, match="not a fastglm checkpoint"):
        fastglm.fit("y ~ x", data, checkpoint=data)
    assert data.read_bytes() == before


def test_a_missing_folder_is_refused_at_once(tmp_path):
    with pytest.raises(fastglm.DataError, match="folder does not exist"):
        fastglm.fit("y ~ x", "nowhere", checkpoint=tmp_path / "no" / "file")
