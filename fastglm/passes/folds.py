"""Folds for cross-validation: ranges of a stable hash of the row or its group."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fastglm.families.base import RECESSION_THRESHOLD
from fastglm.hashing import mix
from fastglm.kernels.block import product
from fastglm.passes.derivatives import row_terms, total, weighted
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View

# Up to this many groups are shared out evenly. More are even enough by their hashes.
MOST_BALANCED = 10_000


def _hashes(view: View) -> np.ndarray:
    return mix(view.rows.keys[-1, view.rows.window], 1)


@dataclass(frozen=True, eq=False)
class Fold:
    """The mask that holds out the rows whose hash lies from `low` to `high`."""

    low: int
    high: int

    def keeps(self, view: View) -> np.ndarray:
        """True for each row that the fold trains on."""
        hashes = _hashes(view)
        return (hashes < self.low) | (hashes > self.high)


class SmallestHashes:
    """The smallest distinct hashes seen, one more than can be shared out evenly."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.found = np.unique(hashes)[: MOST_BALANCED + 1]

    def __add__(self, other: "SmallestHashes") -> "SmallestHashes":
        return SmallestHashes(np.concatenate([self.found, other.found]))


class FoldKeys:
    """Collects the `SmallestHashes` of the folds' key."""

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        hashes = _hashes(view)
        if "keys" in sums and len(sums["keys"].found) > MOST_BALANCED:
            hashes = hashes[hashes < sums["keys"].found[-1]]
        sums.add("keys", SmallestHashes(hashes))


def partition(keys: SmallestHashes, count: int) -> tuple[Fold, ...]:
    """Folds with equal numbers of groups, as nearly as can be."""
    starts = [2**64 * at // count for at in range(count)]
    if len(keys.found) <= MOST_BALANCED:
        starts = [int(keys.found[len(keys.found) * at // count]) for at in range(count)]
    return tuple(Fold(low, high - 1) for low, high in pairwise([*starts, 2**64]))


@dataclass(frozen=True)
class FoldWeights:
    """The total weight that each fold trains on."""

    folds: tuple[Fold, ...]

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        weights = [total(1.0 * fold.keeps(view), view.weight) for fold in self.folds]
        sums.add("weights", np.array(weights))


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The loss of each of the `predictors` on the rows that a fold holds out.

    Where the training rows are separated, a held-out outcome may be impossible at every
    alpha. Such rows say nothing of alpha, so they are counted and left out.
    """

    fold: Fold
    predictors: tuple[Predictor, ...]

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        first, held_out = self.predictors[0], ~self.fold.keeps(view)
        possible = np.ones(len(view.rows), bool)
        for direction in reversed(first.recession):  # the first has the last word
            move = product(view.block(first.basis), direction)
            margins = first.family.margins(view.y, move)
            possible |= (margins > RECESSION_THRESHOLD).all(axis=0)
            possible &= (margins >= -RECESSION_THRESHOLD).all(axis=0)
        sums.add("impossible", int(np.count_nonzero(held_out & ~possible)))
        sums.add("weight", weighted(1.0 * (held_out & possible), view.weight).sum())
        losses = sums.zeros("losses", (len(self.predictors),))
        rows = view.rows.take(np.flatnonzero(held_out & possible))
        if len(rows):
            out = View(rows, view.design, view.family)
            losses += [
                total(row_terms(predictor, out)[1].loss(), out.weight)
                for predictor in self.predictors
            ]
