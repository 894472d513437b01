"""Least squares from its moments: the queries that then need no pass over the rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastglm.passes.derivatives import Derivatives
from fastglm.passes.likelihood import LikelihoodConstants
from fastglm.passes.moments import Moments
from fastglm.passes.sweep import Job, Query, Sums, Sweeper, T


class _KnownGram(NamedTuple):
    """A matrix that stands in for the `Gram` that a pass would have summed."""

    products: np.ndarray

    def matrix(self, at: int = 0) -> np.ndarray:
        return self.products.copy()

    def diagonal(self) -> np.ndarray:
        return self.products.diagonal().copy()


@dataclass(frozen=True, kw_only=True)
class MomentSweeper(Sweeper):
    """Answers from `moments` what they can tell, and reads the rows for anything else."""

    moments: Moments

    def run(self, job: Job[T]) -> T:
        """The job's result."""
        return super().run(job if self.mask else self._without_passes(job))

    def _without_passes(self, job: Job[T]) -> Job[T]:
        try:
            queries = next(job)
            while True:
                known = [self._answer(query) for query in queries]
                others = [q for q, sums in zip(queries, known) if sums is None]
                swept = iter((yield others) if others else [])
                answers = [next(swept) if sums is None else sums for sums in known]
                queries = job.send(answers)
        except StopIteration as stop:
            return stop.value

    def _answer(self, query: Query) -> Sums | None:
        if type(query) is LikelihoodConstants and query.family == self.family:
            return Sums(self.moments.constants)
        if type(query) is not Derivatives or query.predictor.family != self.family:
            return None
        is_plain = query.whole and not (query.subset or query.predictor.recession)
        return self._derivatives(query) if is_plain else None

    def _derivatives(self, query: Derivatives) -> Sums:
        """The loss `r'Wr / 2` at the residuals `r = y - Xb`, its gradient and its Hessian."""
        predictor, matrix, centre = (
            query.predictor,
            self.moments.matrix,
            self.moments.centre,
        )
        width, basis = predictor.width, predictor.basis
        # Row `j` makes working column `j` of the centred ones. Only the difference of the
        # two centres enters, so a number far from zero loses no digits.
        shift = basis.centre - centre[1 : 1 + len(basis.centre)]
        working = replace(basis, centre=shift).to_plain(np.eye(width))
        mix = np.zeros(len(matrix))  # of the columns that makes `-r`
        mix[:width], mix[-1] = predictor.coefficients[0] @ working, -1
        mix[0] -= centre[-1]
        products = matrix @ mix
        squares = float(mix @ products)
        sums = Sums(
            loss=squares / 2, gradient=working @ products[:width], pearson=squares
        )
        if query.curvatures:
            hessian = working @ matrix[:width, :width] @ working.T
            sums |= dict.fromkeys(
                query.curvatures, _KnownGram((hessian + hessian.T) / 2)
            )
        return sums
