"""Working columns for absorbed slopes, and the slopes that a level's rows cannot tell.

A trend in calendar years is nearly collinear with its level's intercept, and its square
more so. So within each level the columns are made orthogonal, by Cholesky's factor of
their products, repeated until nothing is left to lose (Cholesky QR). This takes all the
rows, since a sample has too few of each level.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastglm.design.basis import Basis, CellCentring, slot_values
from fastglm.design.matrix import Design, Product
from fastglm.kernels.edges import add_by_code
from fastglm.passes.cross_products import row_counts
from fastglm.passes.sweep import Job, Sums, View, ask
from fastglm.solve.elimination import level_factors

# What earlier columns leave of a level's squares is rounding below this share.
_ROUNDING = 1e-24
# A pivot below this share of its square has too few digits for later columns to draw on.
_UNSOUND = 1e-10
# Columns are orthogonal enough once each pivot is this share of its square.
_ORTHOGONAL = 0.5
# Each round gains about ten digits in the squares, and needs another to confirm it.
_MOST_ROUNDS = 8
# A new row leaves a level's fitted values if it differs by this share of their size.
_DIFFERENT = 1e-11


class LevelSlopes(NamedTuple):
    """The absorbed slopes' `columns`, with the centrings that make them working columns.

    `squares` has each one's sum of squares after that. The `aliased` ones vanish, as a
    unit's trend does if it has one row, and `null_space` is as in `Structure`.
    """

    columns: np.ndarray
    squares: np.ndarray
    cells: tuple[CellCentring, ...] = ()
    aliased: tuple[int, ...] = ()
    null_space: tuple[np.ndarray, ...] = ()


@dataclass(frozen=True, eq=False)
class _WithinLevels:
    """For each factor's products, the lower triangle of their cross products by level."""

    basis: Basis
    factors: list[list[Product]]

    def add(self, sums: Sums, view: View) -> None:
        block, counts = self.basis.apply(view.written_out()), row_counts(view)[0]
        for at, products in enumerate(self.factors):
            size = len(products)
            out = sums.zeros(str(at), (size, size, products[0].size))
            entries = [slot_values(block, product.start) for product in products]
            for j, (codes, values) in enumerate(entries):
                for k in range(j + 1):
                    add_by_code(codes, counts * values * entries[k][1], out[j, k])


def level_slopes(design: Design) -> Job[LevelSlopes]:
    """Orthogonalise the absorbed slopes. Without any, this takes no pass."""
    by_factor = defaultdict(list)
    for product in design.absorbed:
        by_factor[product.factors].append(product)
    factors = [own for own in by_factor.values() if own[-1].numbers]
    if not factors:
        return LevelSlopes(np.zeros(0, int), np.zeros(0))
    lowers = [np.eye(len(own))[:, :, None] * np.ones(own[0].size) for own in factors]
    plain = np.zeros(design.width)
    for done in range(_MOST_ROUNDS):
        basis = Basis(np.zeros(design.leading - 1), cells=_centrings(factors, lowers))
        sums = yield from ask(_WithinLevels(basis, factors))
        squares, settled = np.zeros(design.width), True
        for at, products in enumerate(factors):
            columns = np.array([np.r_[product.span] for product in products])
            squares[columns] = own = np.einsum("jjl->jl", sums[str(at)])
            if not done:
                plain[columns] = own
            rounding = _ROUNDING * plain[columns]
            floors = np.maximum(_UNSOUND * own, rounding)
            lower, pivots = level_factors(sums[str(at)], floors)
            if not ((own <= rounding) | (pivots >= _ORTHOGONAL * own)).all():
                lowers[at], settled = (
                    np.einsum("jkl,kml->jml", lowers[at], lower),
                    False,
                )
        if settled:
            break
    slopes = [product for product in design.absorbed if product.numbers]
    columns = np.r_[tuple(product.span for product in slopes)]
    vanishes = squares <= _ROUNDING * plain
    null_space = tuple(
        basis.to_plain(_null_direction(design, product, plain, vanishes))
        for product in slopes
        if vanishes[product.span].any()
    )
    aliased = tuple(columns[vanishes[columns]].tolist())
    return LevelSlopes(columns, squares[columns], basis.cells, aliased, null_space)


def _centrings(
    factors: list[list[Product]], lowers: list[np.ndarray]
) -> tuple[CellCentring, ...]:
    """The steps to working columns `z`, where each level's plain ones are `lower @ z`."""
    return tuple(
        CellCentring(product.start, products[k].start, lower[j, k].copy())
        for products, lower in zip(factors, lowers)
        for j, product in enumerate(products)
        for k in range(j)
        if lower[j, k].any()
    )


def _null_direction(
    design: Design, slope: Product, plain: np.ndarray, vanishes: np.ndarray
) -> np.ndarray:
    """The slopes that vanish, together: a row has one level, so they never cancel."""
    rows, squares = design.factors[slope.factors[0]].rows, plain[slope.span]
    usual = squares.sum() / rows.sum() or 1.0
    sizes = np.sqrt(np.where(squares > 0, squares / rows, usual))
    direction = np.zeros(design.width)
    direction[slope.span] = vanishes[slope.span] / (_DIFFERENT * sizes)
    return direction
