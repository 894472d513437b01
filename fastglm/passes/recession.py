"""Queries about separation.

A direction of recession takes some rows toward a perfect fit and leaves all the others
where they are, so the likelihood rises along it for ever. A row's *margin* is how far a
direction takes it toward a perfect fit. With several classes, each class has one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastglm.design.basis import Basis
from fastglm.families import Family, Multinomial
from fastglm.families.base import RECESSION_THRESHOLD
from fastglm.kernels.block import add_transposed, product
from fastglm.passes.cross_products import row_counts
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, View

# Margins are counted by their binary exponent, which this shift makes positive.
EXPONENT_SHIFT = 1100
# A curvature below this at neutral predictors is what a class at its limit has left.
_AT_LIMIT = 1e-40


@dataclass(frozen=True, eq=False)
class OutcomeCounts:
    """For each sparse column, its rows, then those that bar each way for it to run off."""

    family: Family

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block = view.block()
        rows = np.vstack([view.rows.counts(), self.family.opposing_rows(view.y)])
        out = sums.zeros("counts", (len(rows), block.width))
        if slopes := [p.start for p in view.design.absorbed if p.numbers]:
            slots = block.slots.copy()  # a slope has the rows of its level
            slots[np.isin(slots[:, 1], slopes), 2] = -1
            block = block._replace(
                slots=slots[np.argsort(slots[:, 2] >= 0, stable=True)]
            )
        add_transposed(block.sparse_part(), rows, out)


@dataclass(frozen=True, eq=False)
class NotSeparated:
    """The mask of the rows that no direction of recession moves, for one predictor."""

    basis: Basis
    recession: tuple[np.ndarray, ...]

    def keeps(self, view: View) -> np.ndarray:
        """True for each row in use."""
        moves = product(view.block(self.basis), np.vstack(self.recession))
        return (np.abs(moves) <= RECESSION_THRESHOLD).all(axis=0)


def margins(predictor: Predictor, view: View, direction: np.ndarray) -> np.ndarray:
    """The margins of a direction, and zero for all that is already at its limit."""
    family, block = predictor.family, view.block(predictor.basis)
    found = family.margins(view.y, product(block, direction))
    for earlier in predictor.recession:
        found *= family.margins(view.y, product(block, earlier)) <= RECESSION_THRESHOLD
    return found


class Candidate(NamedTuple):
    """A direction that may separate. Rows recede along it if their margin exceeds `by`."""

    direction: np.ndarray
    by: float


@dataclass(frozen=True, eq=False)
class StayingRows:
    """Equal weights for the rows that stay, and none for those at a limit or receding.

    A row recedes if every one of the `candidates` says so and, given a `gap`, its loss
    is that close to a perfect fit's. With neither, no row does.
    """

    predictor: Predictor
    candidates: tuple[Candidate, ...] = ()
    gap: float | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The family's predictors, without its auxiliary parameters."""
        return self.predictor.family.predictors, 0

    def _receding(self, view: View) -> np.ndarray:
        predictor, family = self.predictor, self.predictor.family
        tests = [margins(predictor, view, c.direction) > c.by for c in self.candidates]
        if self.gap is not None:
            eta = predictor.eta(view.block(predictor.basis), view.offset)
            if isinstance(family, Multinomial):
                near = (view.y == 0) & (family.mean(eta) < self.gap)
            else:
                loss = family.terms(view.y, eta, predictor.auxiliary).loss()
                near = ((family.limit_sides(view.y) != 0) & (loss < self.gap))[None]
            for earlier in predictor.recession:
                move = product(view.block(predictor.basis), earlier)
                near &= family.margins(view.y, move) <= RECESSION_THRESHOLD
            tests.append(near)
        return np.logical_and.reduce(tests)

    def of(self, view: View) -> np.ndarray:
        """The weights of one view."""
        family, block = self.predictor.family, view.block(self.predictor.basis)
        eta = self.predictor.at_limit(np.zeros((family.predictors, block.rows)), block)
        if self.candidates or self.gap is not None:
            eta = family.at_limit(eta, np.full_like(eta, -1.0), self._receding(view))
        if not isinstance(family, Multinomial):
            return (eta == 0) * row_counts(view)
        rows = family.terms(view.y, eta, self.predictor.auxiliary).expected()
        rows[np.abs(rows) < _AT_LIMIT] = 0
        return rows * row_counts(view)

    def add(self, sums: Sums, view: View) -> None:
        """Count the rows that recede."""
        sums.add("receding", int(np.count_nonzero(self._receding(view))))


@dataclass(frozen=True, eq=False)
class MarginCounts:
    """The positive margins of a direction by their exponent, and the negative ones' size."""

    predictor: Predictor
    direction: np.ndarray

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        found = margins(self.predictor, view, self.direction)
        exponents = np.frexp(found[found > 0])[1] + EXPONENT_SHIFT
        sums.add("ahead", np.bincount(exponents, minlength=2 * EXPONENT_SHIFT))
        behind = np.minimum(found, 0)
        sums.add("max behind", -behind.min())
        sums.add("squares behind", (behind * behind * row_counts(view)).sum())


@dataclass(frozen=True, eq=False)
class SquaredMoves:
    """For each of some directions, the sum over rows of its squared moves.

    If the predictor has directions of recession, rows at their limit count nothing.
    """

    predictor: Predictor
    directions: np.ndarray

    def add(self, sums: Sums, view: View) -> None:
        """Add one view's share."""
        block, counts = view.block(self.predictor.basis), row_counts(view)[0]
        out = sums.zeros("squares", (len(self.directions),))
        for at, direction in enumerate(self.directions):
            direction = direction.reshape(-1, block.width)
            if self.predictor.recession:
                moves = margins(self.predictor, view, direction)
            else:
                moves = product(block, direction)
            out[at] += np.einsum("ai,ai,i", moves, moves, counts)
