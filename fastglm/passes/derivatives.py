"""Queries for the loss and its derivatives."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from fastglm.families import RowTerms
from fastglm.kernels.block import Block, add_transposed, product
from fastglm.kernels.gram import Gram
from fastglm.passes.columns import ColumnBounds, ColumnSubset
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View

# A row with under this share of the greatest curvature cannot matter, however it changes.
_NO_CURVATURE = 1e-60
# Beyond this predictor, an exponential tail has underflowed.
_UNDERFLOW = 700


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


def row_terms(predictor: Predictor, view: View) -> tuple[Block, RowTerms]:
    """A view's block in working columns, and its rows' terms."""
    block = view.block(predictor.basis, predictor.width)
    eta = predictor.eta(block, view.offset)
    return block, predictor.family.terms(view.y, eta, predictor.auxiliary)


def add_gradient(sums: Sums, name: str, block: Block, rows: np.ndarray, k: int) -> None:
    """Add `X'r` for the first `k` rows, then the plain sums of the others, in one vector."""
    out = sums.zeros(name, (k * block.width + len(rows) - k,))
    add_transposed(block, rows[:k], out[: k * block.width].reshape(k, block.width))
    if len(rows) > k:
        out[k * block.width :] += rows[k:].sum(axis=1)


def add_curvature(
    sums: Sums, name: str, block: Block, rows: np.ndarray, k: int, whole: bool = True
) -> None:
    """Add a symmetric matrix over `k` predictors and any auxiliary parameters.

    `rows` has a row for each pair. Unless the matrix is `whole`, it leaves out the
    products of different sparse columns.
    """
    own = len(pairs(k))
    if name not in sums:
        sums[name] = Gram(block, own, whole)
    sums[name].add(block, rows[:own])
    if len(rows) > own:
        border = sums.zeros(f"{name} border", (len(rows) - own, block.width))
        for a in range(k, math.isqrt(2 * len(rows))):  # each auxiliary parameter
            first = len(pairs(a))
            weights, out = rows[first : first + a + 1], border[first - own :]
            add_transposed(block, weights[:k], out[:k])
            out[k : a + 1, 0] += weights[k:].sum(axis=1)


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
    """The loss and its gradient, and the `curvatures` named: observed or expected.

    The curvatures are those of the `subset` of the columns, if one is given. Unless they
    are `whole`, they leave out the products of different sparse columns.
    """

    predictor: Predictor
    curvatures: tuple[str, ...] = ()
    whole: bool = True
    subset: ColumnSubset | None = None

    @property
    def hessian(self) -> bool:
        """Whether a Hessian of more than the constant is summed."""
        alone = self.predictor.width == 1 or (self.subset and self.subset.is_constant)
        return bool(self.curvatures) and self.whole and not alone

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        predictors = self.predictor.family.predictors
        block, terms = row_terms(self.predictor, view)
        self.add_without_curvatures(sums, block, terms, view.weight)
        block = self.subset.of(view, self.predictor.basis) if self.subset else block
        for name in self.curvatures:
            rows = weighted(getattr(terms, name)(), view.weight)
            add_curvature(sums, name, block, rows, predictors, self.whole)

    def add_without_curvatures(
        self, sums: Sums, block: Block, terms: RowTerms, weight: np.ndarray | None
    ) -> None:
        """Add the loss, the gradient, Pearson's statistic and the columns' bounds."""
        family = self.predictor.family
        sums.add("loss", total(terms.loss(), weight))
        gradients = weighted(terms.gradient, weight)
        add_gradient(sums, "gradient", block, gradients, family.predictors)
        if terms.pearson and (self.curvatures or family.estimates_dispersion):
            sums.add("pearson", total(terms.pearson(), weight))
        if self.curvatures and not family.quadratic:
            sums.add("bounds", ColumnBounds.of(block))


@dataclass(frozen=True, eq=False)
class LossesAlong:
    """The loss at each of several `shares` of a step from `start`."""

    start: Predictor
    step: Predictor
    shares: np.ndarray

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        start, block = self.start, view.block(self.start.basis, self.start.width)
        origin = product(block, start.coefficients)
        if view.offset is not None:
            origin += view.offset
        move = product(block, self.step.coefficients)
        losses = sums.zeros("losses", self.shares.shape)
        for at, share in enumerate(self.shares):
            eta = start.at_limit(origin + share * move, block)
            auxiliary = start.auxiliary + share * self.step.auxiliary
            terms = start.family.terms(view.y, eta, auxiliary)
            losses[at] += total(terms.loss(), view.weight)


@dataclass(frozen=True, eq=False)
class LargestMove:
    """The most that a step moves any row's predictor, or one class's against another's.

    A row whose curvature has underflowed counts its move as a share of its distance.
    """

    start: Predictor
    step: Predictor

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block = view.block(self.step.basis, self.step.width)
        if len(self.step.coefficients) > 1:
            move = product(block, self.step.coefficients)
            move = move.max(axis=0, initial=0) - move.min(axis=0, initial=0)
        else:
            both = np.vstack([self.step.coefficients, self.start.coefficients])
            move, eta = product(block, both)
            move, eta = (
                np.abs(move),
                np.abs(eta if view.offset is None else eta + view.offset),
            )
            if eta.max() > _UNDERFLOW:
                move /= np.maximum(eta / _UNDERFLOW, 1)
        sums.add("max move", move.max())


@dataclass(frozen=True, eq=False)
class CurvatureChange:
    """The greatest relative change that a step makes in any row's curvature."""

    before: Predictor
    after: Predictor

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block = view.block(self.before.basis, self.before.width)
        old, new = (
            at.family.curvature_sizes(view.y, at.eta(block, view.offset), at.auxiliary)
            for at in (self.before, self.after)
        )
        scale = np.abs(old).max(axis=0) if len(old) > 1 else old[0]
        scale = scale + (_NO_CURVATURE * scale.max() + np.finfo(float).tiny)
        change = (np.abs(new - old) / scale).max()
        sums.add("max change", change if np.isfinite(change) else np.inf)
