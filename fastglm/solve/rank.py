"""The one rank check: which columns of an information matrix do earlier ones reproduce?

Cholesky's factorisation only names suspects. A suspect is redundant if its remainder,
what earlier columns leave of it, is shown to vanish on the rows themselves. Any other
column whose pivot has lost its digits is replaced by its remainder, and the caller sums
the matrix again. That is Gram-Schmidt, repeated, so it sees what `X'X` alone cannot.
"""

from typing import NamedTuple

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.passes.cross_products import CrossProducts, EqualWeights
from fastglm.passes.predictor import Predictor
from fastglm.passes.recession import SquaredMoves
from fastglm.passes.sweep import Job, ask, together
from fastglm.solve.cholesky import Cholesky, factorise
from fastglm.solve.information import Information

# A column is aliased if earlier ones leave at most this share of its sum of squares
# about its mean. The root is half of the 1e-7 that is promised.
ALIASED = 0.25e-14
# The squared relative rounding in a column's values, which no remainder can get below.
_ROUNDING = 1e-30
# A pivot with a greater relative error could spoil a standard error.
PIVOT_ERROR = 1e-5


class RankCheck(NamedTuple):
    """What one information matrix shows. Its arrays follow the matrix's columns.

    `suspects` marks those that have next to no information of their own, `redundant`
    those of them that earlier ones reproduce, and `errors` has the relative error of each
    pivot. `spreads` is the newest value of `column_spreads`.
    """

    information: Information
    factor: Cholesky
    suspects: np.ndarray
    redundant: np.ndarray
    errors: np.ndarray
    spreads: np.ndarray

    def remainders(self, chosen: np.ndarray, size: int) -> np.ndarray:
        """The remainder of each column that is marked, among `size` parameters."""
        mixes = self.factor.remainders(np.flatnonzero(chosen))
        return self.information.spread(mixes, size)

    def refined(self, basis: Basis, width: int, most_error: float) -> Basis:
        """The basis with each column of a greater error replaced by its remainder.

        A basis serves all the linear predictors, so only the first of them is asked.
        """
        information = self.information
        predictor, columns = np.divmod(information.indices, width)
        weak = (self.errors > most_error) & ~self.redundant & (columns > 0)
        weak &= (predictor == predictor[:1]) & (information.noise > 0)
        if not weak.any():
            return basis
        first, size = predictor[0] * width, (predictor.max() + 2) * width
        mixes = self.remainders(weak, size)[:, first : first + width]
        return basis.refined(columns[weak], mixes)


def column_spreads(design: Design, centre: np.ndarray) -> Job[np.ndarray]:
    """Each plain column's sum of squares about its mean; for the constant, the rows."""
    products = CrossProducts(design, Basis(centre), EqualWeights())
    sums, squares = yield from products.moments()
    rows, raw = sums[0], squares.copy()
    raw[1 : 1 + len(centre)] += rows * centre**2
    spreads = np.maximum(squares - sums**2 / rows, 0) + raw * (_ROUNDING / ALIASED)
    spreads[0] = rows
    return spreads


def check_rank(
    design: Design, at_rest: Predictor, information: Information, spreads: np.ndarray
) -> Job[RankCheck]:
    """Find the redundant columns. That takes a pass only if some column is a suspect.

    `at_rest` gives the working columns. Rows that its directions of recession move count
    nothing, so a column that only they tell apart is redundant too.
    """
    indices, noise = information.indices, information.noise
    size, columns = at_rest.coefficients.size, indices % design.width
    is_coefficient = indices < size
    floors = ALIASED * spreads[columns] * information.total_weight / spreads[0]
    factor = factorise(information.matrix, np.maximum(floors * is_coefficient, noise))
    suspects = ~factor.kept & is_coefficient
    redundant = suspects.copy()
    if redundant.any():
        # A column of zeros is its own remainder, and needs no product to say so.
        tested = redundant & (spreads[columns] > 0)
        mixes = factor.remainders(np.flatnonzero(tested))
        remainders = information.spread(mixes, size + len(at_rest.auxiliary))[:, :size]
        sums, spreads = yield from together(
            ask(SquaredMoves(at_rest, remainders)),
            column_spreads(design, at_rest.basis.centre),
        )
        redundant &= spreads[columns] == 0
        redundant[tested] = sums["squares"] <= ALIASED * spreads[columns[tested]]
        if (~factor.kept & ~redundant).any():
            factor = factorise(information.matrix, np.where(redundant, np.inf, noise))
    return RankCheck(
        information, factor, suspects, redundant, factor.pivot_errors(noise), spreads
    )
