"""Queries for the rows that can move a fit on their own."""

from dataclasses import dataclass

import numpy as np

from fastglm.design.rows import Rows, concatenate
from fastglm.kernels.block import product
from fastglm.passes.derivatives import row_terms, weighted
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View

# Stretches a mix of a row's values, whose fraction is then as good as uniform, yet hardly
# moved by rounding.
_STRETCH = 1e5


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
    """Finds the `most` rows of greatest leverage, curvature or loss.

    Each counts as a multiple of its mean over all rows.
    """

    leverage: Leverage
    mean_loss: float
    mean_curvature: float
    most: int

    def scores(self, view: View) -> np.ndarray:
        """Each row's score, whatever its chance of being in a sample."""
        rows, terms = view.rows, row_terms(self.leverage.predictor, view)[1]
        shares = np.abs(terms.loss()) / self.mean_loss
        shares = weighted(
            shares + terms.expected()[0] / self.mean_curvature, view.weight
        )
        if rows.sampling_weight is not None:
            shares /= rows.sampling_weight[rows.window]
        scores = self.leverage.of(view) + shares
        return np.where(np.isnan(scores), np.inf, scores)

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        sums.add("rows", Ranked(view.rows, self.scores(view), self.most).best())


@dataclass(frozen=True, eq=False)
class PrioritySample:
    """Finds the `most` rows of greatest priority: importance over a uniform number.

    The number is a function of the row's own values, so the sample does not depend on
    the rows' order. A row is important for its weight, its leverage, and how far its
    response lies from the `mean`, beside the `variance`.
    """

    leverage: Leverage
    mean: np.ndarray
    variance: np.ndarray
    most: int

    def _scores(self, view: View) -> np.ndarray:
        return (view.y - self.mean[:, None]) / np.sqrt(self.variance[:, None])

    def importance(self, view: View) -> np.ndarray:
        """Each row's importance."""
        surprise = (self._scores(view) ** 2).mean(axis=0)
        return weighted(1 + self.leverage.of(view) + surprise, view.weight)

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block = view.block(self.leverage.predictor.basis)
        mixed = product(block, self.leverage.draws[:1])[0]
        mixed += np.sqrt(2 + np.arange(len(view.y))) @ self._scores(view)
        if view.offset is not None:
            mixed += view.offset
        uniform = 1 - (mixed * _STRETCH) % 1
        priorities = self.importance(view) / uniform
        sums.add("rows", Ranked(view.rows, priorities, self.most).best())
