"""Folds for cross-validation: ranges of a stable hash of the row or its group."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fastglm.passes.derivatives import Fold, fold_hashes, row_terms, total
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View

# Up to this many groups are dealt out evenly. More are even enough by their hashes.
MOST_DEALT = 10_000


class Smallest:
    """The smallest distinct hashes seen, one more than can be dealt."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.found = np.unique(hashes)[: MOST_DEALT + 1]

    def __add__(self, other: "Smallest") -> "Smallest":
        return Smallest(np.concatenate([self.found, other.found]))


class FoldKeys:
    """Collects the `Smallest` hashes of the folds' key."""

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        hashes = fold_hashes(view)
        if "keys" in sums and len(sums["keys"].found) > MOST_DEALT:
            hashes = hashes[hashes < sums["keys"].found[-1]]
        sums.add("keys", Smallest(hashes))


def deal(keys: Smallest, count: int) -> tuple[Fold, ...]:
    """Folds with equal numbers of groups, as nearly as can be."""
    starts = [2**64 * at // count for at in range(count)]
    if len(keys.found) <= MOST_DEALT:
        starts = [int(keys.found[len(keys.found) * at // count]) for at in range(count)]
    return tuple(Fold(low, high - 1) for low, high in pairwise([*starts, 2**64]))


@dataclass(frozen=True)
class FoldWeights:
    """The total weight that each fold trains on."""

    folds: tuple[Fold, ...]

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        sums.add(
            "weights", np.array([fold.weights(view)[0].sum() for fold in self.folds])
        )


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The loss of each of the `predictors` on the rows that a fold holds out."""

    fold: Fold
    predictors: tuple[Predictor, ...]

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        losses = sums.zeros("losses", (len(self.predictors),))
        rows = view.rows.take(np.flatnonzero(self.fold.weights(view)[1]))
        if len(rows):
            out = View(rows, view.design, self.predictors[0].family)
            losses += [
                total(row_terms(predictor, out)[1].loss(), out.weight)
                for predictor in self.predictors
            ]
