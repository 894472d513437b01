"""The estimators under scikit-learn's own checks, and beside its models."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastglm
from fastglm.estimators import GLMClassifier, GLMRegressor

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(400, 3)), RNG.uniform(1, 2, 400)
Y = RNG.poisson(np.exp(0.5 * X[:, 0]))


@parametrize_with_checks([GLMRegressor(), GLMClassifier(), GLMClassifier(alpha=0.01)])
def test_scikit_learn_accepts_it(estimator, check):
    if "sample_weight_equivalence" in check.func.__name__:
        # It fits 30 columns to 15 rows, which leaves most predictions undetermined.
        estimator = clone(estimator).set_params(unseen="reference")
    check(estimator)


def test_ridge_poisson_matches_scikit_learn():
    ours = GLMRegressor("poisson", alpha=0.1).fit(X, Y, W)
    theirs = PoissonRegressor(alpha=0.1, tol=1e-10).fit(X, Y, W)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    assert ours.intercept_ == pytest.approx(theirs.intercept_, abs=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_match_scikit_learn(classes):
    y = np.array(list("zyx"))[Y.clip(0, classes - 1)]
    ours = GLMClassifier().fit(X, y, W)
    theirs = LogisticRegression(C=1e12, tol=1e-10).fit(X, y, W)
    np.testing.assert_allclose(
        ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4
    )
    assert ours.coef_.shape == theirs.coef_.shape


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_tables_with_text_and_formulas_equal_fit(table):
    columns = {"y": X[:, 0], "g": ["a", "b"] * 200}
    frame, data = table(columns), pd.DataFrame(columns).assign(n=Y)
    for formula, right in [(None, "y + g"), ("y * g", "y * g")]:
        found = GLMRegressor(formula=formula).fit(frame, Y).predict(frame)
        np.testing.assert_allclose(
            found, fastglm.fit(f"n ~ {right}", data).predict(data)
        )
    assert list(frame.columns) == ["y", "g"]
    with pytest.raises(ValueError, match="right side"):
        GLMRegressor(formula="n ~ g").fit(frame, Y)


def test_an_array_is_not_copied():
    assert np.shares_memory(GLMRegressor()._frame(X, True)["x1"].to_numpy(), X)


def test_a_grid_search_over_a_pipeline_rejects_a_crushing_penalty():
    pipeline = make_pipeline(StandardScaler(), GLMRegressor("poisson", l1_ratio=1))
    search = GridSearchCV(pipeline, {"glmregressor__alpha": [10, 0.01]}, cv=3).fit(X, Y)
    assert search.best_params_ == {"glmregressor__alpha": 0.01}
