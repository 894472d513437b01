"""Queries for the loss and its derivatives."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from fastglm.design.matrix import Design
from fastglm.families import Family, RowTerms
from fastglm.hashing import mix
from fastglm.kernels.block import Block, add_transposed, product
from fastglm.kernels.columns import recode
from fastglm.kernels.gram import Gram
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View


@cache
def pairs(count: int) -> list[tuple[int, int]]:
    """The pairs of parameters in the order of a family's curvatures."""
    return [(a, b) for a in range(count) for b in range(a + 1)]


def weighted(values: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    """`values * weight`, where None stands for 1."""
    return values if weight is None else values * weight


def total(values: np.ndarray, weight: np.ndarray | None) -> float:
    """The weighted sum."""
    return float(values.sum() if weight is None else np.einsum("i,i", values, weight))


def fold_hashes(view: View) -> np.ndarray:
    """The number that places each row in a fold."""
    return mix(view.rows.keys[-1, view.rows.window], 1)


class Selection(Protocol):
    """Some of the rows."""

    def weights(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """The weights with only those rows, and with only the others."""


class Fold(NamedTuple):
    """The rows that are held out: those whose hash lies from `low` to `high`."""

    low: int
    high: int

    def weights(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """The weights for training, and those for validation."""
        if self not in view.shared:
            hashes = fold_hashes(view)
            out = ((hashes >= self.low) & (hashes <= self.high)).astype(float)
            view.shared[self] = (
                weighted(1 - out, view.weight),
                weighted(out, view.weight),
            )
        return view.shared[self]


class Subset:
    """Some columns of a design, as blocks of their own with the others merged away.

    `indices` holds where each of the columns stands in the smaller block.
    """

    def __init__(self, design: Design, columns: np.ndarray) -> None:
        self._dense = columns[(columns > 0) & (columns < design.leading)] - 1
        kept = np.union1d(columns, [0])
        # One spare column at the end takes every sparse entry that is not wanted.
        self._table = np.full(design.width, len(kept), np.uint32)
        self._table[kept] = np.arange(len(kept))
        self.indices, self.width = self._table[columns].astype(np.intp), len(kept) + 1

    def apply(self, block: Block) -> Block:
        """The smaller block."""
        leading = 1 + len(self._dense)
        table, window = self._table - np.uint32(leading), slice(block.start, block.stop)
        codes = np.empty((len(block.slots), block.stop), np.uint32)
        for out, (row, start, _) in zip(codes, block.slots):
            recode(block.codes[row, window], table[start:], out[window])
        slots = block.slots.copy()
        slots[:, 0], slots[:, 1] = np.arange(len(slots)), leading
        dense, centre = block.dense[self._dense], block.centre[self._dense]
        return block._replace(
            dense=dense, centre=centre, codes=codes, slots=slots, width=self.width
        )


def row_terms(predictor: Predictor, view: View) -> tuple[Block, RowTerms]:
    """A view's block in working columns, and its rows' terms."""
    block = view.block(predictor.basis, predictor.width)
    eta = predictor.eta(block, view.offset)
    return block, predictor.family.terms(view.y, eta, predictor.auxiliary)


def add_slopes(sums: Sums, name: str, block: Block, rows: np.ndarray, k: int) -> None:
    """Add `X'r` for the first `k` rows, then the plain sums of the others, in one vector."""
    out = sums.zeros(name, (k * block.width + len(rows) - k,))
    add_transposed(block, rows[:k], out[: k * block.width].reshape(k, block.width))
    if len(rows) > k:
        out[k * block.width :] += rows[k:].sum(axis=1)


def add_curvature(
    sums: Sums, name: str, block: Block, rows: np.ndarray, k: int, whole: bool = True
) -> None:
    """Add a symmetric matrix over `k` predictors and any global parameters.

    `rows` has a row for each pair. Unless the matrix is `whole`, it leaves out the
    products of different sparse columns.
    """
    own = len(pairs(k))
    if name not in sums:
        sums[name] = Gram(block, own, whole)
    sums[name].add(block, rows[:own])
    if len(rows) > own:
        border = sums.zeros(f"{name} border", (len(rows) - own, block.width))
        add_transposed(block, rows[own:], border)


def assembled(sums: Sums, name: str, k: int, auxiliary: int = 0) -> np.ndarray:
    """The matrix that `add_curvature` summed, predictor by predictor."""
    gram = sums[name]
    if k == 1 and not auxiliary:
        return gram.matrix()
    width = len(gram.diagonal())
    spans = [slice(a * width, (a + 1) * width) for a in range(k)]
    spans += [slice(k * width + a, k * width + a + 1) for a in range(auxiliary)]
    out = np.empty((spans[-1].stop,) * 2)
    for at, (a, b) in enumerate(pairs(k + auxiliary)):
        if a < k:
            part = gram.matrix(at)
        else:
            part = sums[f"{name} border"][
                at - len(pairs(k)), None, : 1 if b >= k else None
            ]
        out[spans[a], spans[b]], out[spans[b], spans[a]] = part, part.T
    return out


@dataclass(frozen=True, eq=False)
class Derivatives:
    """The loss and its gradient, and the `curvatures` named: observed or expected."""

    predictor: Predictor
    curvatures: tuple[str, ...] = ()
    whole: bool = True
    subset: Subset | None = None
    fold: Selection | None = None

    @property
    def hessian(self) -> bool:
        """Whether a Hessian of the model's columns is summed."""
        return bool(self.curvatures) and self.whole and self.predictor.width > 1

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        family, weight = self.predictor.family, view.weight
        block, terms = row_terms(self.predictor, view)
        if self.fold:
            weight = self.fold.weights(view)[0]
        sums.add("loss", total(terms.loss(), weight))
        slopes = weighted(terms.gradient, weight)
        add_slopes(sums, "gradient", block, slopes, family.predictors)
        if terms.pearson and (self.curvatures or family.estimates_dispersion):
            sums.add("pearson", total(terms.pearson(), weight))
        block = self.subset.apply(block) if self.subset else block
        for name in self.curvatures:
            rows = weighted(getattr(terms, name)(), weight)
            add_curvature(sums, name, block, rows, family.predictors, self.whole)


@dataclass(frozen=True, eq=False)
class Products:
    """The Hessian times each row of `directions`, without forming it."""

    predictor: Predictor
    directions: np.ndarray
    curvature: str
    fold: Selection | None = None

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block, terms = row_terms(self.predictor, view)
        weight = self.fold.weights(view)[0] if self.fold else view.weight
        rows = weighted(getattr(terms, self.curvature)(), weight)
        k, size = self.predictor.family.predictors, self.predictor.coefficients.size
        out = sums.zeros("products", self.directions.shape)
        if len(rows) == 1:
            for at in range(0, len(out), 8):
                moved = product(block, self.directions[at : at + 8])
                moved *= rows
                add_transposed(block, moved, out[at : at + 8])
            return
        for direction, result in zip(self.directions, out):
            moves = [
                *product(block, direction[:size].reshape(k, -1)),
                *direction[size:],
            ]
            pulls = np.zeros((len(moves), block.rows))
            for row, (a, b) in zip(rows, pairs(len(moves))):
                pulls[a] += row * moves[b]
                if a != b:
                    pulls[b] += row * moves[a]
            add_transposed(block, pulls[:k], result[:size].reshape(k, -1))
            result[size:] += pulls[k:].sum(axis=1)


@dataclass(frozen=True, eq=False)
class Drift:
    """The greatest relative change that a step makes in any row's curvature."""

    before: Predictor
    after: Predictor

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block = view.block(self.before.basis, self.before.width)
        old, new = (
            at.family.stiffness(view.y, at.eta(block, view.offset), at.auxiliary)
            for at in (self.before, self.after)
        )
        # Rows at a limit, or as good as at one, weigh nothing before or after.
        scale = np.abs(old).max(axis=0) if len(old) > 1 else old[0]
        drift = (np.abs(new - old) / (scale + (1e-60 * scale.max() + 1e-300))).max()
        sums.add("max drift", drift if np.isfinite(drift) else np.inf)


@dataclass(frozen=True, eq=False)
class Totals:
    """The observations, and the constants of the family's likelihood."""

    family: Family

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        count, frequency = len(view.rows), view.weights.frequency
        sums.add("nobs", float(np.sum(frequency) if np.ndim(frequency) else count))
        sums.add("constants", self.family.constants(view.y, view.weights))


@dataclass(frozen=True, eq=False)
class Rounded:
    """The log-likelihood at rounded counts, which the deviance does not give."""

    predictor: Predictor

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        eta = self.predictor.eta(view.block(self.predictor.basis), view.offset)
        assert self.predictor.family.rounded_loglik is not None
        sums.add(
            "loglik", self.predictor.family.rounded_loglik(view.y, eta, view.weights)
        )


@dataclass(frozen=True, eq=False)
class Overdispersion:
    """At a Poisson fit: the score for `1 / theta`, twice its information, and its noise."""

    predictor: Predictor

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        eta = self.predictor.eta(view.block(self.predictor.basis), view.offset)
        y, mu = view.y[0], self.predictor.family.mean(eta)[0]
        excess = weighted((y - mu) ** 2 - y, view.weight)
        sums.add("excess", excess.sum())
        sums.add("squares", total(mu * mu, view.weight))
        sums.add("noise", total(excess, excess))
