"""A regressor and a classifier for scikit-learn, as thin wrappers over `fit`."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from fastglm.errors import ArgumentError, DataError, require
from fastglm.expressions import Column, unparse
from fastglm.families import Family, resolve
from fastglm.fitting import fit
from fastglm.solve.penalties import ElasticNet

if not TYPE_CHECKING:
    require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

__all__ = ["GLMClassifier", "GLMRegressor"]


class _InputError(DataError, ValueError):
    """Bad data, as the `ValueError` that scikit-learn's callers expect."""


def _unused(name: str, frame: pd.DataFrame) -> str:
    while name in frame.columns:
        name += "_"
    return name


class _GLM(BaseEstimator):
    """What the two estimators share."""

    def __init__(
        self,
        family: str | Family | None = None,
        *,
        link: str | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        formula: str | None = None,
        unseen: str = "error",
    ) -> None:
        self.family, self.link, self.formula = family, link, formula
        self.alpha, self.l1_ratio, self.unseen = alpha, l1_ratio, unseen

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """`X` as a table on the same memory, whose columns may be `x0`, `x1`..."""
        if hasattr(X, "to_pandas"):  # Polars and Arrow, whose buffers pandas can hold
            table = X.to_arrow() if hasattr(X, "to_arrow") else X
            X = table.to_pandas(types_mapper=pd.ArrowDtype)
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = pd.DataFrame(validate_data(self, X, reset=reset), copy=False)
        unnamed = [f"x{at}" for at in range(X.shape[1])]
        frame = X.copy(deep=False)
        frame.columns = getattr(self, "feature_names_in_", unnamed)
        return frame

    def _target(self, y: Any) -> np.ndarray:
        if y is None:
            raise _InputError(
                "The estimator requires y to be passed, but the target y is None."
            )
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        return y

    def _fit(
        self, frame: pd.DataFrame, y: np.ndarray, sample_weight: Any, family: Any
    ) -> np.ndarray:
        """Fit, and return each predictor's coefficients, the intercept first."""
        check_consistent_length(frame, y)
        response, weights = _unused("y", frame), None
        frame[response] = y
        if sample_weight is not None:
            weights = _unused("sample_weight", frame)
            frame[weights] = _weights(sample_weight, y)
        terms = "." if self.formula is None else self.formula
        if not isinstance(terms, str) or "~" in terms.split("`")[0].lstrip()[1:]:
            raise ArgumentError(
                "formula is the right side alone, such as 'age + region'."
            )
        penalty = ElasticNet(self.alpha, self.l1_ratio)
        try:
            self.model_ = fit(
                f"{unparse(Column(response))} ~ {terms.lstrip().removeprefix('~')}",
                frame,
                family=family,
                link=self.link,
                weights=weights,
                missing="error",
                penalty=penalty if self.alpha else None,
                progress=False,
            )
        except DataError as error:
            raise _InputError(str(error)) from None
        state = self.model_.state
        estimates = state.estimates.reshape(state.predictor.family.predictors, -1)
        named = (state.design.columns.terms == -1).any()
        return estimates if named else np.c_[np.zeros(len(estimates)), estimates]

    def _means(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        try:
            means = self.model_.predict(self._frame(X, False), unseen=self.unseen)
        except DataError as error:
            raise _InputError(str(error)) from None
        if len(lacking := np.nonzero(np.isnan(means))[0]):
            raise _InputError(
                f"Row {lacking[0] + 1} of X has no prediction: a value is missing "
                "(NaN), or outside the model's range. Fill it in, or leave the row out."
            )
        return means


def _weights(sample_weight: Any, y: np.ndarray) -> np.ndarray:
    if np.isscalar(sample_weight):
        sample_weight = np.full(len(y), sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    if weights.shape != y.shape:
        raise _InputError(
            f"sample_weight has the shape {weights.shape}, not {y.shape}."
        )
    if not weights.any():
        raise _InputError("Every sample weight is zero, so there is nothing to fit.")
    return weights


class GLMRegressor(RegressorMixin, _GLM):
    """A generalised linear model of a number.

    Parameters
    ----------
    family, link
        As in `fastglm.fit`.
    alpha, l1_ratio
        The elastic net's strength, 0 by default, and its share of lasso.
    formula
        The right side of a formula. By default every column is a term.
    unseen
        For a level that the fit did not see: `"error"` or `"reference"`.

    Attributes
    ----------
    model_
        The fitted `fastglm.Model`, whose `coef` has the columns' names.
    coef_, intercept_
        The estimates.

    Examples
    --------
    >>> model = GLMRegressor("poisson").fit([[0], [0], [1], [1]], [1, 3, 4, 8])
    >>> model.predict([[0], [1]]).round(3)
    array([2., 6.])
    """

    def __init__(
        self,
        family: str | Family = "gaussian",
        *,
        link: str | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        formula: str | None = None,
        unseen: str = "error",
    ) -> None:
        super().__init__(
            family,
            link=link,
            alpha=alpha,
            l1_ratio=l1_ratio,
            formula=formula,
            unseen=unseen,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        name = str(self.family).strip().lower()
        tags.target_tags.positive_only = name not in ("gaussian", "none")
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array or a table. `sample_weight` holds prior weights."""
        family = resolve(self.family or "gaussian", self.link)
        if family.is_multiclass:
            raise ArgumentError(
                f"GLMRegressor predicts one number, but {family.name} has several. "
                "Use GLMClassifier or fastglm.fit."
            )
        frame, y = self._frame(X, True), self._target(y).astype(float, copy=False)
        (estimates,) = self._fit(frame, y, sample_weight, family)
        self.intercept_, self.coef_ = float(estimates[0]), estimates[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The mean of each row."""
        return self._means(X)


class GLMClassifier(ClassifierMixin, _GLM):
    """Logistic regression of two classes, or multinomial regression of more.

    Parameters
    ----------
    family
        `"binomial"`, `"quasibinomial"` or `"multinomial"`. By default the number of
        classes decides.
    link, alpha, l1_ratio, formula, unseen
        As in `GLMRegressor`.

    Attributes
    ----------
    classes_
        The classes, in order.
    model_
        The fitted `fastglm.Model`, in which a class is its place in `classes_`.
    coef_, intercept_
        The estimates: one row for two classes, and otherwise a row for each class.

    Examples
    --------
    >>> X, y = [[0], [0], [0], [1], [1], [1]], ["a", "a", "b", "a", "b", "b"]
    >>> GLMClassifier().fit(X, y).predict_proba([[1]]).round(3)
    array([[0.333, 0.667]])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array or a table. `sample_weight` holds prior weights."""
        frame, y = self._frame(X, True), self._target(y)
        check_consistent_length(frame, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        count = len(self.classes_)
        counted = (
            codes if sample_weight is None else codes[_weights(sample_weight, y) != 0]
        )
        if counted.min() == counted.max():
            raise _InputError(
                "Only one class of y has weight, but a classifier needs two or more."
            )
        family = resolve(self.family or ("binomial" if count == 2 else "multinomial"))
        if family.is_ordinal:
            raise ArgumentError(
                "GLMClassifier's classes have no order. For an ordinal model, use fastglm.fit."
            )
        if not family.counts_trials or (count > 2 and not family.is_multiclass):
            raise ArgumentError(
                f"The {family.name} family cannot fit {count} classes. Leave it out."
            )
        estimates = self._fit(frame, codes, sample_weight, family)
        if self.model_.state.several:
            # The reference is at zero, and a class without weight infinitely far below.
            every, seen = np.zeros((count, estimates.shape[1])), self.model_.classes
            every[:, 0] = np.where(np.isin(np.arange(count), seen), 0, -np.inf)
            every[seen[-len(estimates) :]] = estimates
            estimates = every if count > 2 else every[1:] - every[0]
        self.intercept_, self.coef_ = estimates[:, 0], estimates[:, 1:]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, in each row."""
        means = self._means(X)
        if means.ndim == 1:
            return np.c_[1 - means, means]
        out = np.zeros((len(means), len(self.classes_)))
        out[:, self.model_.classes] = means
        return out

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
