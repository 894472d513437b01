"""`Path`: the models of many penalties."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fastglm.errors import Error, require
from fastglm.model.model import Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The plot draws this many coefficients, and names the first few, largest first.
_DRAWN, _NAMED = 200, 8


class Path:
    """What `fit_path` returns: a `Model` for each of the `alphas`, in `models`.

    `cv_deviance` is the held-out deviance for each unit of weight, and `cv_error` its
    standard error between the folds. Both are None without cross-validation. Where
    theta or a precision is estimated, the deviance gives way to twice the negative
    log-likelihood, up to a constant.
    """

    def __init__(
        self,
        alphas: np.ndarray,
        models: list[Model],
        folds: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        self.alphas, self.models = alphas, models
        self.cv_deviance: pd.Series | None = None
        self.cv_error: pd.Series | None = None
        if folds is not None:
            deviances, weights = folds
            mean = np.average(deviances, 0, weights)
            with np.errstate(invalid="ignore"):
                variance = np.average((deviances - mean) ** 2, 0, weights) / (
                    len(weights) - 1
                )
            self.cv_deviance = pd.Series(mean, self._index, name="cv_deviance")
            self.cv_error = pd.Series(np.sqrt(variance), self._index, name="cv_error")

    def __repr__(self) -> str:
        return f"<fastglm.Path {self.models[0].formula!r}, {len(self.alphas)} alphas>"

    @property
    def _index(self) -> pd.Index:
        return pd.Index(self.alphas, name="alpha")

    @property
    def coef(self) -> pd.DataFrame:
        """The coefficients, with a column for each alpha."""
        first = self.models[0]
        estimates = np.array([model.state.estimates for model in self.models]).T
        return pd.DataFrame(
            estimates[first.state.shown], first.table().index, self._index
        )

    @property
    def best(self) -> Model | None:
        """The model with the least `cv_deviance`; None without cross-validation."""
        if self.cv_deviance is None:
            return None
        if not np.isfinite(self.cv_deviance).any():
            raise Error(
                "Every alpha gives some held-out row an invalid mean. Use the log link."
            )
        return self.models[int(np.argmin(self.cv_deviance))]

    @property
    def best_1se(self) -> Model | None:
        """The most penalised model whose `cv_deviance` is within a standard error of the
        least, as glmnet's `lambda.1se`; None without cross-validation.
        """
        best = self.best
        if best is None or self.cv_deviance is None or self.cv_error is None:
            return None
        at, deviances = self.models.index(best), self.cv_deviance.to_numpy()
        near = deviances <= deviances[at] + self.cv_error.iloc[at]
        return self.models[int(np.argmax(np.where(near, self.alphas, -np.inf)))]

    @property
    def passes(self) -> int:
        """The sweeps over all the rows, after the survey."""
        return self.models[-1].passes

    @property
    def reads(self) -> int:
        """The times that the source was decoded, the survey included."""
        return self.models[-1].reads

    def plot(self) -> "Figure":
        """The coefficients against alpha, above the cross-validated deviance."""
        count = 1 + (self.cv_deviance is not None)
        figure = require("matplotlib.figure", "report").Figure(
            (8, 3.6 * count), layout="constrained"
        )
        axes = figure.subplots(count, sharex=True, squeeze=False)[:, 0]
        order = np.argsort(self.alphas)
        alphas, coef = self.alphas[order], self.coef.iloc[:, order]
        coef = coef[coef.index.get_level_values(-1) != "Intercept"]
        largest = np.argsort(-coef.abs().max(axis=1).to_numpy())[:_DRAWN]
        axes[0].plot(
            alphas, coef.iloc[largest[_NAMED:]].T.to_numpy(), color="0.8", linewidth=0.7
        )
        lines = axes[0].plot(alphas, coef.iloc[largest[:_NAMED]].T.to_numpy())
        names = [
            str(name)[:40].replace("$", r"\$") for name in coef.index[largest[:_NAMED]]
        ]
        figure.legend(
            lines, names, loc="outside right upper", frameon=False, fontsize="small"
        )
        axes[0].set(ylabel="Coefficient", xscale="log" if alphas[0] > 0 else "linear")
        if self.cv_deviance is not None and self.cv_error is not None:
            axes[1].errorbar(
                alphas,
                self.cv_deviance.iloc[order],
                self.cv_error.iloc[order],
                fmt=".-",
            )
            axes[1].set(ylabel="Held-out deviance per unit of weight")
            for axis in axes:
                axis.axvline(self.cv_deviance.idxmin(), color="0.4", linestyle=":")
        axes[-1].set(xlabel="alpha")
        return figure
