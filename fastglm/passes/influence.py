"""Queries for the rows that can move a fit on their own."""

from dataclasses import dataclass

import numpy as np

from fastglm.design.rows import Rows, concatenate
from fastglm.kernels.block import product
from fastglm.passes.derivatives import row_terms, weighted
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View


@dataclass(frozen=True, eq=False)
class Leverage:
    """Estimates `x'Vx` for each row by random projection.

    The rows of `draws` are normal with covariance `V`, so the mean of `(x'draw) ** 2`
    is `x'Vx`. That takes a few products a row, where the exact value takes `p` of them.
    """

    predictor: Predictor
    draws: np.ndarray

    def of(self, view: View) -> np.ndarray:
        """The estimate for each row."""
        moves = product(view.block(self.predictor.basis), self.draws)
        return np.einsum("ij,ij->j", moves, moves) / len(moves)


@dataclass(frozen=True, eq=False)
class LowLeverage:
    """The mask of the rows whose predictor has a variance of at most `most`.

    `leverage` holds the estimates' covariance. Under a link such as the identity, which
    has no scale of its own, the variance is a share of the predictor's square.
    """

    leverage: Leverage
    most: float

    def _variances(self, view: View) -> np.ndarray:
        predictor, variances = self.leverage.predictor, self.leverage.of(view)
        if predictor.family.function.ends[0] is None:
            eta = predictor.eta(view.block(predictor.basis), view.offset)[0]
            variances /= eta**2 + np.finfo(float).tiny ** 0.5
        return variances

    def keeps(self, view: View) -> np.ndarray:
        """True for each row in use."""
        return self._variances(view) <= self.most

    def add(self, sums: Sums, view: View) -> None:
        """Find the greatest variance, and sum the logarithms of all that are not zero."""
        variances = self._variances(view)
        counts = view.rows.counts()[variances > 0]
        sums.add("max variance", variances.max())
        sums.add("logs", np.log(variances[variances > 0]) @ counts)
        sums.add("rows", counts.sum())


@dataclass(frozen=True, eq=False)
class Ranked:
    """At most `most` rows: those with the greatest scores of all that were seen."""

    rows: Rows
    scores: np.ndarray
    most: int

    @property
    def threshold(self) -> float:
        """The least score of these rows, less rounding."""
        return float(self.scores.min()) * (1 - 1e-9)

    def best(self) -> "Ranked":
        """Only the rows with the greatest scores."""
        count = min(self.most, len(self.scores))
        chosen = np.argpartition(-self.scores, count - 1)[:count]
        return Ranked(self.rows.take(chosen), self.scores[chosen], self.most)

    def __add__(self, other: "Ranked") -> "Ranked":
        rows = concatenate([self.rows, other.rows])
        return Ranked(rows, np.r_[self.scores, other.scores], self.most).best()


@dataclass(frozen=True, eq=False)
class Influential:
    """Finds the `most` rows of greatest leverage or loss, each as a multiple of its mean."""

    leverage: Leverage
    mean_loss: float
    most: int

    def scores(self, view: View) -> np.ndarray:
        """Each row's score, whatever its chance of being in a sample."""
        rows = view.rows
        loss = weighted(row_terms(self.leverage.predictor, view)[1].loss(), view.weight)
        if rows.sampling_weight is not None:
            loss = loss / rows.sampling_weight[rows.window]
        scores = self.leverage.of(view) + np.abs(loss) / self.mean_loss
        return np.where(np.isnan(scores), np.inf, scores)

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        sums.add("rows", Ranked(view.rows, self.scores(view), self.most).best())
