"""The one separation detector: it finds a direction of recession, and proves it on all rows.

Cells with one kind of outcome are found by counting. Any other direction shows as a fit
that crawls. Its last step, or its estimates, then say which rows seem to recede. That
direction is projected onto the null space of the rows that stay, and is accepted if it
takes some rows toward a perfect fit and no row away. A finite optimum has no such direction.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fastglm.design.matrix import Design
from fastglm.families import Family
from fastglm.passes.cross_products import CrossProducts
from fastglm.passes.objective import Objective, Point
from fastglm.passes.recession import (
    EXPONENT_SHIFT,
    Candidate,
    MarginCounts,
    StayingRows,
)
from fastglm.passes.sweep import Job, ask, together
from fastglm.solve.cholesky import factorise
from fastglm.solve.inequalities import Inequalities
from fastglm.solve.normal_equations import NormalEquations, summed_border
from fastglm.solve.null_space import whole_factors
from fastglm.solve.rank import ALIASED
from fastglm.solve.steps import Step

# A row that one step takes this far toward a perfect fit may be running off.
_RECEDING = 0.05
# So may a row whose mean lies within this share of the mean loss from its response.
_NEARLY_PERFECT = 1e-3
# The rows that stay leave a column without information if its pivot is below these
# shares of its square on those rows, or of its spread on all rows.
_NULL_PIVOT, _NULL_SPREAD = 1e-11, 1e-26
# The squared move of all the rows that stay, after a projection by conjugate gradients.
_PROJECTION_ERROR = 1e-17
# The margins of rows that recede are at least 2 to this power above all the others.
_GAP = 14
_MOST_ROUNDS = 5


class SeparatedError(Exception):
    """Ends a search that ran off along a `direction` of recession."""

    def __init__(self, direction: np.ndarray) -> None:
        self.direction = direction


def indicator_cells(design: Design, columns: np.ndarray) -> np.ndarray:
    """Marks the cells whose indicators these columns span, reference levels included."""
    chosen, cells = np.zeros((2, design.width), bool)
    chosen[columns] = True
    cells[0] = chosen[0]
    whole = whole_factors(design)
    for product in design.products:
        if product in whole:
            cells[product.span] = chosen[product.span].any()
        elif product.indicator:
            cells[product.span] = chosen[product.span]
    return cells


def pure_cells(family: Family, counts: np.ndarray) -> np.ndarray:
    """The direction in which cells with one kind of outcome run off, from `OutcomeCounts`."""
    rows, opposing_rows = counts[0], counts[1:]
    return family.cell_directions.T @ ((opposing_rows == 0) & (rows > 0))


@dataclass
class SeparationDetector:
    """Looks for a direction of recession among the unpenalised parameters at `indices`.

    `spreads` holds each parameter's sum of squares. With `many`, they are too many for a
    matrix, and projections use conjugate gradients. Both methods raise `SeparatedError`
    if they find one that the `constraints` allow.
    """

    objective: Objective
    indices: np.ndarray
    spreads: np.ndarray
    many: bool
    constraints: Inequalities | None = None
    _last_tried: float = field(default=math.inf, init=False)

    def on_crawl(self, point: Point, step: Step) -> Job[None]:
        """Try the step. A failure costs passes, so the next try waits for a shorter one."""
        if step.squared < self._last_tried / 4:
            self._last_tried, predictor = step.squared, self.objective.predictor
            direction = predictor(step.delta).coefficients
            rows = StayingRows(predictor(point.b), (Candidate(direction, _RECEDING),))
            yield from self._certify(
                rows, (yield from self._projected(rows, direction))
            )
            yield from self.at_end(point)

    def at_end(self, point: Point) -> Job[None]:
        """Try the rows that have run off too far for a step to notice them."""
        predictor = self.objective.predictor(point.b)
        mean_loss = abs(point.loss) / max(self.objective.residual_df, 1)
        gap = _NEARLY_PERFECT * min(max(mean_loss, _NEARLY_PERFECT**2), 1)
        rows = StayingRows(predictor, gap=gap)
        if (yield from ask(rows))["receding"]:
            direction = yield from self._projected(rows, predictor.coefficients)
            # Other columns may have taken the rows there, so the sign proves nothing.
            yield from self._certify(rows, direction)
            yield from self._certify(rows, -direction)

    def _certify(self, rows: StayingRows, direction: np.ndarray) -> Job[None]:
        """Test a direction that moves no row which stays.

        Rows that it takes the wrong way stay too, and it is projected again.
        """
        for rounds in range(_MOST_ROUNDS):
            if rounds:
                rows = replace(
                    rows, candidates=(*rows.candidates, Candidate(direction, 0.0))
                )
                direction = yield from self._projected(rows, direction)
            if not (direction.any() and self._is_allowed(direction)):
                return
            sums = yield from ask(MarginCounts(rows.predictor, direction))
            ahead = 2.0 ** (np.flatnonzero(sums["ahead"]) - EXPONENT_SHIFT)
            if ahead.max(initial=0) < _RECEDING / 10:
                return
            # Rows that stay may move by rounding alone: as little as aliasing allows.
            allowed = ALIASED * direction.ravel() ** 2 @ self.spreads
            sizes = np.r_[sums["max behind"], ahead[ahead > sums["max behind"]]]
            gaps = (sizes[1:] > 2**_GAP * sizes[:-1]) & (sizes[:-1] ** 2 <= allowed)
            if gaps.any() and sums["squares behind"] <= allowed:
                least = sizes[1:][gaps].max() / 2  # above the last gap of mere rounding
                raise SeparatedError(direction / least)

    def _is_allowed(self, direction: np.ndarray) -> bool:
        """Whether no constraint stops a fit that runs this way."""
        if not self.constraints:
            return True
        return bool(
            (self.constraints.rates(direction.ravel(), self.spreads) >= 0).all()
        )

    def _projected(self, rows: StayingRows, direction: np.ndarray) -> Job[np.ndarray]:
        """The part of a direction that moves none of the rows which stay."""
        objective, indices = self.objective, self.indices
        products = CrossProducts(objective.design, objective.basis, rows)
        wanted, out = direction.ravel()[indices], np.zeros(direction.size)
        if self.many:
            out[indices] = wanted
            border, images = yield from together(
                summed_border(products), products.times(out[None])
            )
            found = yield from NormalEquations.among(products, border, indices).solve(
                images, lambda iterate: iterate.error <= _PROJECTION_ERROR
            )
            return (out - found.x[0]).reshape(direction.shape)
        matrix = yield from products.matrix(indices)
        floors = _NULL_PIVOT * matrix.diagonal() + _NULL_SPREAD * self.spreads[indices]
        factor = factorise(matrix, floors)
        null = np.flatnonzero(~factor.kept)
        out[indices] = wanted[null] @ factor.remainders(null)
        return out.reshape(direction.shape)
