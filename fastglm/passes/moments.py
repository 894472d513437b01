"""The sufficient statistics of least squares, summed while the rows are first read.

They are `Z'WZ`, where `Z` is a block's columns and then the response less the offset.
The levels are not known yet, so each batch has columns for its own labels, and sums are
merged by label. Numbers are centred, and merged by the formula of Chan, Golub and LeVeque
(1979).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from fastglm.design.basis import Basis
from fastglm.design.layout import CURVES, Inputs, VariableLayout
from fastglm.design.levels import Factor
from fastglm.design.matrix import Design
from fastglm.design.rows import Rows
from fastglm.design.tallies import Tally
from fastglm.expressions.arrays import wrap
from fastglm.kernels.block import add_transposed
from fastglm.kernels.groups import GroupSums, group, stack
from fastglm.passes.derivatives import add_curvature, assembled, total, weighted
from fastglm.passes.likelihood import LikelihoodConstants
from fastglm.passes.sweep import Sums, View, combine, views

# Past this many columns, merging each batch's matrix costs more than keeping its rows.
MOST_COLUMNS = 1200
# The relative rounding error of a sum of products, as pairwise merging leaves it.
_ROUNDING = 1e-15
# Up to this condition number, the residual sum of squares keeps nine digits.
_MOST_CONDITION = 1e6
# The share of `tol` that rounding in the moments may take up.
_TOL_SHARE = 0.1


def has_moments(inputs: Inputs) -> bool:
    """Whether the loss is quadratic, in columns that need nothing learned but levels."""
    is_learned = any(v.transform in (*CURVES, "qcut") for v in inputs.predictors)
    is_quadratic = inputs.family is not None and inputs.family.quadratic
    return is_quadratic and not (is_learned or inputs.keys or inputs.coded_keys)


@dataclass(frozen=True)
class Moments:
    """`Z'WZ` of some rows, with each column of `Z` less its `centre`.

    The factors' levels are `labels`. `scale` sums the diagonals that went into the
    matrix, and so measures its rounding. `constants` answers `LikelihoodConstants`.
    """

    labels: tuple[pa.Array, ...]
    matrix: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    constants: Sums

    @property
    def means(self) -> np.ndarray:
        """The weighted mean of each column."""
        return self.centre + self.matrix[0] / self.matrix[0, 0]

    def about(self, centre: np.ndarray) -> "Moments":
        """The same moments about another centre, which leaves the constant alone."""
        shift, sums = self.centre - centre, self.matrix[0]
        half = np.outer(shift, sums + sums[0] * shift / 2)
        return replace(self, matrix=self.matrix + half + half.T, centre=centre)

    def moved(self, places: np.ndarray, size: int) -> "Moments":
        """With column `j` added to column `places[j]` of `size`."""
        if len(places) == size and np.array_equal(places, np.arange(size)):
            return self
        cells = (places[:, None] * size + places).ravel()
        matrix = np.bincount(cells, self.matrix.ravel(), size**2).reshape(size, size)
        centre, scale = (
            np.bincount(places, x, size) for x in (self.centre, self.scale)
        )
        return replace(self, matrix=matrix, centre=centre, scale=scale)

    def suffice(self, columns: np.ndarray, nobs: float, tol: float) -> bool:
        """Whether a fit of these columns to `nobs` rows keeps its digits, without rows.

        It does not if columns are aliased or nearly so, or the fit is nearly perfect.
        A relative error `e` in the matrix moves the estimates by at most about `e` times
        its condition number times `sqrt(nobs)`, in standard errors.
        """
        chosen = np.r_[columns, len(self.matrix) - 1]
        norms = np.sqrt(np.maximum(self.scale, self.matrix.diagonal())[chosen])
        scaled = self.matrix[np.ix_(chosen, chosen)] / np.outer(norms, norms)
        if not np.isfinite(scaled).all():
            return False
        most = min(_MOST_CONDITION, _TOL_SHARE * tol / (_ROUNDING * math.sqrt(nobs)))
        try:  # the least eigenvalue is above 1 / most if this is positive definite
            np.linalg.cholesky(scaled - np.eye(len(scaled)) / most)
        except np.linalg.LinAlgError:
            return False
        return True


@dataclass(frozen=True)
class MomentSummer:
    """Makes and merges the moments of a layout's rows, for a fit within `tol`."""

    layout: VariableLayout
    tol: float
    _designs: dict[tuple[int, ...], Design] = field(default_factory=dict, init=False)

    def _design(self, labels: Sequence[Sequence[object]]) -> Design:
        """A design whose factors have as many levels as there are labels."""
        sizes = tuple(map(len, labels))
        if design := self._designs.get(sizes):
            return design
        factors = tuple(
            Factor(
                variable, wrap(np.arange(size)), False, 0, np.ones(size), np.ones(size)
            )
            for variable, size in zip(self.layout.factors, sizes)
        )
        self._designs.clear()  # the last is the likeliest to be wanted again
        self._designs[sizes] = design = Design(self.layout, factors, {})
        return design

    def of(self, rows: Rows, tallies: Sequence[Tally]) -> Moments | None:
        """The moments of a batch whose labels have these tallies, unless it is too wide."""
        if max(map(len, rows.labels), default=0) > MOST_COLUMNS:
            return None
        design, family = self._design(rows.labels), self.layout.inputs.family
        if design.width > MOST_COLUMNS:
            return None
        assert family is not None
        sums, constants, centre = Sums(), Sums(), np.zeros(0)
        for view in views(iter([rows]), design, family):
            centre = centre if len(centre) else _centre(view)
            _add_products(sums, view, centre)
            LikelihoodConstants(family).add(constants, view)
        matrix = np.empty((design.width + 1,) * 2)
        matrix[:-1, :-1] = assembled(sums, "products", 1)
        matrix[-1] = matrix[:, -1] = np.r_[sums["response"][0], sums["squares"]]
        moments = Moments(
            rows.labels, matrix, centre, matrix.diagonal().copy(), constants
        )
        # Labels without rows have sums of zero, which may go to any level.
        used = [tally.sums[0] > 0 for tally in tallies]
        labels = tuple(some.filter(wrap(u)) for some, u in zip(rows.labels, used))
        levels = [np.maximum(np.cumsum(u) - 1, 0) for u in used]
        return replace(
            _in_levels(moments, design, self._design(labels), levels), labels=labels
        )

    def merged(self, parts: Sequence[Moments]) -> Moments | None:
        """The moments of all the parts' rows, unless they are too wide."""
        labels, levels = [], []
        for some in zip(*(part.labels for part in parts)):
            stacked = stack([GroupSums((x,), np.empty((len(x), 0))) for x in some])
            codes, _, (shared,) = group(stacked.keys, len(stacked))
            labels.append(shared)
            levels.append(np.split(codes, np.cumsum([len(x) for x in some])[:-1]))
        design = self._design(labels)
        if design.width > MOST_COLUMNS:
            return None
        weights = [part.matrix[0, 0] for part in parts]
        centre = np.zeros(design.width + 1)
        centred = np.r_[1 : design.leading, -1]
        centre[centred] = np.average([p.means[centred] for p in parts], 0, weights)
        matrix, scale = np.zeros((len(centre),) * 2), np.zeros(len(centre))
        for at, part in enumerate(parts):
            own = [of_factor[at] for of_factor in levels]
            moved = _in_levels(part, self._design(part.labels), design, own).about(
                centre
            )
            matrix += moved.matrix
            scale += moved.scale
        (constants,) = combine([[part.constants] for part in parts])
        return Moments(tuple(labels), matrix, centre, scale, constants)

    def look_sufficient(self, moments: Moments, nobs: float) -> bool:
        """Whether the moments of `nobs` rows like these would suffice for a fit.

        A number that is constant here, as a partition's key is, may vary elsewhere.
        """
        design = self._design(moments.labels)
        columns = _spanning(design)
        squares = moments.centre**2 * moments.matrix[0, 0]
        is_constant = moments.scale < _ROUNDING**1.5 * squares
        is_constant[1 : design.leading] |= moments.scale[1 : design.leading] == 0
        varying = columns[~is_constant[columns]]
        return _as_fitted(moments, design).suffice(varying, nobs, self.tol)

    def in_design(self, moments: Moments, design: Design) -> Moments | None:
        """The moments of all the rows in the design's columns, if they suffice."""
        levels = [f.codes(labels) for f, labels in zip(design.factors, moments.labels)]
        found = _in_levels(moments, self._design(moments.labels), design, levels)
        nobs = moments.constants["nobs"]
        suffice = _as_fitted(found, design).suffice(_spanning(design), nobs, self.tol)
        return found if suffice else None


def _levels_replace_constant(design: Design) -> bool:
    has_levels = any(p.factors and p.indicator for p in design.products)
    return has_levels and not design.constant


def _as_fitted(moments: Moments, design: Design) -> Moments:
    """The moments whose condition decides how many digits a fit keeps.

    Where a factor's levels replace the constant, the centres cancel against their sums,
    which add up to the constant's only within rounding. So centring saves no digits.
    """
    if _levels_replace_constant(design):
        return moments.about(np.zeros_like(moments.centre))
    return moments


def _spanning(design: Design) -> np.ndarray:
    """The named columns, with the constant unless a factor's levels add up to it."""
    columns = design.columns.indices
    has_constant = design.constant or _levels_replace_constant(design)
    return columns if has_constant else np.r_[0, columns]


def _response(view: View) -> np.ndarray:
    return view.y[0] if view.offset is None else view.y[0] - view.offset


def _centre(view: View) -> np.ndarray:
    """The weighted means of the dense columns and the response, and zero for the rest."""
    block, leading = view.block(), view.design.leading
    weights = weighted(np.ones((1, block.rows)), view.weight)
    sums = np.zeros((1, block.width + 1))
    dense = np.zeros((1, leading))
    add_transposed(block._replace(slots=block.slots[:0]), weights, dense)
    sums[0, 1:leading], sums[0, -1] = dense[0, 1:], total(_response(view), view.weight)
    return sums[0] / dense[0, 0]


def _add_products(sums: Sums, view: View, centre: np.ndarray) -> None:
    block = Basis(centre[1 : view.design.leading]).apply(view.block())
    weights = weighted(np.ones((1, block.rows)), view.weight)
    y = _response(view) - centre[-1]
    add_curvature(sums, "products", block, weights, 1)
    add_transposed(block, weights * y, sums.zeros("response", (1, block.width)))
    sums.add("squares", total(y * y, view.weight))


def _in_levels(
    moments: Moments, old: Design, new: Design, levels: Sequence[np.ndarray]
) -> Moments:
    """Moments in the columns of another design, given each old level's new one."""
    places = np.arange(old.width + 1)
    places[-1] = new.width
    for before, after in zip(old.products, new.products):
        if before.factors:
            cells = np.zeros(1, np.intp)
            for at in before.factors:
                cells = np.add.outer(cells * new.factors[at].size, levels[at]).ravel()
            places[before.span] = after.start + cells
    return moments.moved(places, new.width + 1)
