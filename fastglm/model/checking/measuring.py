"""The pass behind an evaluation: from batches to a few sums and histograms."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastglm.design.rows import Rows
from fastglm.expressions import Expr, evaluate, numbers
from fastglm.expressions.arrays import wrap
from fastglm.families.binomial import x_log_x
from fastglm.kernels.block import Block, product
from fastglm.kernels.elementary import exp
from fastglm.model.checking.bins import Binner, Bins, float_keys, merge_bins
from fastglm.model.checking.groups import Grouper, SumsByValue, merge_groups
from fastglm.model.checking.keys import ByKey
from fastglm.model.checking.observed import observed_amounts, observed_size
from fastglm.model.scoring import Matched, Scorer
from fastglm.passes.sweep import Sums, combine
from fastglm.sources import Batch

# The bins of the predictions: for one class, for all together, and the fewest for each.
MOST_BINS, ALL_BINS, LEAST_BINS = 2**14, 2**17, 2**10
# Predictions that differ only in this many last bits do so by rounding, and are ties.
ROUNDING_BITS = 10
PROFILE_BINS = 1024


@dataclass(frozen=True, eq=False)
class Measured:
    """The sums and histograms of some rows. If none was scored, only `counts` is filled.

    `rates` has, for each class, the exposure, actual and expected by predicted rate.
    `chances` has the weight and actual by probability, where that is not the rate.
    `by` has `observed_amounts`, then each class's expected, the loss and the weight.
    `profiles` has the exposure by each number that an effect is plotted against.
    """

    counts: Counter[str]
    sums: Sums
    rates: Sequence[Bins] = ()
    chances: Sequence[Bins] = ()
    by: Sequence[SumsByValue] = ()
    profiles: Sequence[Bins] = ()


def merge_measured(parts: Sequence[Measured]) -> Measured:
    """The sums of all the parts' rows."""
    full = [part for part in parts if part.sums]
    return Measured(
        sum((part.counts for part in parts), Counter[str]()),
        combine([[part.sums] for part in parts])[0],
        [merge_bins(x) for x in zip(*(part.rates for part in full))],
        [merge_bins(x) for x in zip(*(part.chances for part in full))],
        [merge_groups(x) for x in zip(*(part.by for part in full))],
        [merge_bins(x) for x in zip(*(part.profiles for part in full))],
    )


def odds(p: np.ndarray) -> np.ndarray:
    """`p / (1 - p)`, capped, so that bins of it are as fine near 1 as near 0."""
    return p / np.maximum(1 - p, 2.0**-54)


def from_odds(ratio: np.ndarray) -> np.ndarray:
    """The inverse of `odds`."""
    return np.where(ratio < 2.0**54, ratio / (1 + ratio), ratio * 2.0**-54)


def has_exposure(scorer: Scorer) -> bool:
    """Whether the offset multiplies the mean."""
    family = scorer.predictor.family
    logged = family.link == "log" and family.columns[1] <= 2
    return logged and bool(scorer.layout.inputs.offsets)


def ranks_by_odds(scorer: Scorer) -> bool:
    """Whether every predicted rate lies from 0 to 1."""
    family = scorer.predictor.family
    return family.function.ends[1] is not None or family.columns[1] > 2


class Accumulator:
    """Adds up the rows of one task."""

    def __init__(
        self, scorer: Scorer, classes: int, by: Sequence[ByKey], axes: Sequence[Expr]
    ) -> None:
        self.scorer, predictor = scorer, scorer.predictor
        self.family = predictor.family.fitted(predictor.auxiliary)
        self.counts, self.sums = Counter[str](), Sums()
        most = min(max(ALL_BINS // classes, LEAST_BINS), MOST_BINS)
        self.rates = [Binner(most, 3, ROUNDING_BITS) for _ in range(classes)]
        apart = self.family.counts_trials and has_exposure(scorer)
        self.chances = [Binner(most, 2, ROUNDING_BITS)] if apart else []
        levels = scorer.layout.inputs.label_columns
        size = observed_size(classes) + classes + 2
        self.by = [(key, Grouper(key, size, key.name in levels)) for key in by]
        self.profiles = {axis: Binner(PROFILE_BINS, 1) for axis in axes}

    def add(self, matched: Matched, table: pa.RecordBatch) -> None:
        """Take in the matched rows of a table."""
        self.counts.update(matched.counts)
        arrays = [array for key, _ in self.by for array in key.arrays(table)]
        arrays += [evaluate(axis, table) for axis in self.profiles]
        if len(matched.rows) < table.num_rows:
            arrays = [array.take(wrap(matched.positions)) for array in arrays]
        for rows, block in self.scorer.blocks(matched):
            self._add_rows(rows, block, [array[rows.window] for array in arrays])

    def _add_rows(self, rows: Rows, block: Block, arrays: list[pa.Array]) -> None:
        predictor, family = self.scorer.predictor, self.family
        y, offset, weight, weights = self.scorer.layout.outcome(rows, family)
        weight = np.ones(len(rows)) if weight is None else weight
        bare = product(block, predictor.coefficients)
        eta = predictor.at_limit(bare if offset is None else bare + offset, block)
        rate = mean = family.mean(eta)
        exposure, count = weight, np.broadcast_to(weights.frequency, len(rows))
        if offset is not None and has_exposure(self.scorer):
            # From the predictor itself, since a division would break ties.
            rate = family.mean(predictor.at_limit(bare, block))
            exposure = weight * exp(offset)
        if not (scored := np.isfinite(mean).all(axis=0)).all():
            self.counts["invalid"] += int(np.count_nonzero(~scored))
            y, eta, rate, mean, weight, exposure, count = (
                x.compress(scored, -1)
                for x in (y, eta, rate, mean, weight, exposure, count)
            )
            arrays = [array.filter(wrap(scored)) for array in arrays]
            if not scored.any():
                return
        self.counts["scored"] += len(weight)
        loss = self._add_losses(y, eta, mean, weight)
        amounts = np.vstack([count, exposure, weight * y, weight * mean])
        self.sums.add("amounts", amounts.sum(axis=1))
        ranks = odds(rate) if ranks_by_odds(self.scorer) else rate
        for k, binner in enumerate(self.rates):
            binner.add(float_keys(ranks[k]), amounts[[1, 2 + k, 2 + len(y) + k]])
        for binner in self.chances:
            binner.add(float_keys(odds(mean[0])), np.array([weight, amounts[2]]))
        if self.by:
            actual, expected = np.split(amounts[2:], 2)
            observed = observed_amounts(count, exposure, actual)
            amounts = np.vstack([observed, expected, weight * loss, weight])
        remaining = iter(arrays)
        for key, grouper in self.by:
            grouper.add([next(remaining) for _ in key.parts], amounts)
        for binner, array in zip(self.profiles.values(), remaining):
            x = numbers(array)
            known = slice(None) if np.isfinite(x.sum()) else np.isfinite(x)
            binner.add(float_keys(x[known]), exposure[None, known])

    def _add_losses(
        self, y: np.ndarray, eta: np.ndarray, mean: np.ndarray, weight: np.ndarray
    ) -> np.ndarray:
        """Add up each kind of error, and return the rows' losses."""
        error = y - mean
        each = {
            "loss": self.family.terms(y, eta, np.zeros(0)).loss(),
            "squared": (error * error).mean(axis=0),
            "absolute": np.abs(error).mean(axis=0),
        }
        if self.family.counts_trials:
            if len(y) == 1:
                each["right"] = np.where(mean[0] > 0.5, y[0], 1 - y[0])
                y = np.vstack([y, 1 - y])
            else:
                each["right"] = np.take_along_axis(y, mean.argmax(axis=0)[None], 0)[0]
            pure = np.count_nonzero(y) == len(weight)
            each["log_loss"] = each["loss"] - (0 if pure else x_log_x(y).sum(axis=0))
        for name, values in each.items():
            self.sums.add(name, float(np.einsum("i,i->", weight, values)))
        self.sums.add("weight", float(weight.sum()))
        self.sums.add("max_negated", -float(y.min()))
        return each["loss"]

    def measured(self) -> Measured:
        """The sums so far."""
        if not self.sums:
            return Measured(self.counts, self.sums)
        return Measured(
            self.counts,
            self.sums,
            [binner.bins() for binner in self.rates],
            [binner.bins() for binner in self.chances],
            [grouper.groups() for _, grouper in self.by],
            [binner.bins() for binner in self.profiles.values()],
        )


def measure(
    scorer: Scorer,
    classes: int,
    by: Sequence[ByKey],
    axes: Sequence[Expr],
    batches: Iterator[Batch],
) -> Measured:
    """The sums of these batches, for predictions with this many columns."""
    accumulator = Accumulator(scorer, classes, by, axes)
    with np.errstate(all="ignore"):
        for batch in batches:
            accumulator.add(scorer.match(batch), batch.table)
    return accumulator.measured()
