"""The first working columns of a fit: numbers centred, also inside interactions.

Any centres give the same model, so the pilot may choose them.
"""

from collections import defaultdict

import numpy as np

from fastglm.design.basis import Basis, CellCentring, slot_values
from fastglm.design.layout import ABSORBED
from fastglm.design.matrix import Design, Product
from fastglm.design.rows import Rows
from fastglm.expressions import Call
from fastglm.kernels.block import Block
from fastglm.passes.cross_products import CrossProducts, EqualWeights
from fastglm.passes.sweep import Job

# An interaction is centred if that leaves under this share of some cell's squares.
_WORTH_CENTRING = 1e-4
# What is left of a cell's squares is rounding below this share.
_ROUNDING = 1e-24


def centres(design: Design) -> Job[np.ndarray]:
    """The mean of each dense column, or zero where it is below the standard deviation.

    Centring gains nothing there, and would blur the zeros and the smallest values of a
    column that spans many orders of magnitude. Nor is a spline centred: each of its
    columns is zero at some knot, and one with a centre could not stay tabulated.
    """
    none = np.zeros(design.leading - 1)
    if not (design.constant and len(none)):
        return none
    sums, squares = yield from CrossProducts(
        design, Basis(none), EqualWeights()
    ).moments()
    means, mean_squares = (x[1 : design.leading] / sums[0] for x in (sums, squares))
    centre = np.where(2 * means**2 > mean_squares, means, 0.0)
    for product in design.products:
        if product.dense and product.is_spline:
            centre[product.start - 1 : product.span.stop - 1] = 0
    return centre


def cell_centrings(
    design: Design, pilot: Rows, columns: np.ndarray
) -> tuple[CellCentring, ...]:
    """Orthogonalise, cell by cell, the products of the same factors among these columns.

    So `firm:year` loses its mean in each firm, and `firm:I(year ** 2)` its line too.
    """
    usable = np.zeros(design.width, bool)
    usable[columns] = True
    by_factors: dict[tuple[int, ...], list[tuple[int, Product]]] = defaultdict(list)
    for product in sorted(design.products, key=lambda product: bool(product.piece)):
        if product.factors and not product.local and usable[product.span].any():
            key = tuple(_first_alike(design, at) for at in product.factors)
            starts = range(product.start, product.span.stop, product.cells)
            by_factors[key] += [(start, product) for start in starts]
    groups = [
        group
        for group in by_factors.values()
        if len(group) > 1 and not any(product.indicator for _, product in group[1:])
    ]
    if not groups:
        return ()
    block = design.block(pilot)
    return tuple(
        step
        for group in groups
        for step in _orthogonalised(
            block, [start for start, _ in group], group[0][1].cells, usable
        )
    )


def _first_alike(design: Design, factor: int) -> int:
    """The first factor with the same codes, as `C(firm)` and an absorbed `firm` have."""

    def source(at: int) -> object:
        expr = design.factors[at].variable.expr
        if design.factors[at].variable.transform == ABSORBED and isinstance(expr, Call):
            return expr.args
        return (expr,)

    labels = design.factors[factor].labels
    return next(
        at
        for at in range(factor + 1)
        if source(at) == source(factor) and design.factors[at].labels.equals(labels)
    )


def _orthogonalised(
    block: Block, starts: list[int], size: int, usable: np.ndarray
) -> list[CellCentring]:
    """Gram-Schmidt within each of `size` cells; nothing if no cell would lose digits."""
    cells = slot_values(block, starts[0])[0].astype(np.intp)
    enough = np.bincount(cells, minlength=size) > len(starts)
    steps, needed = [], False
    done: list[tuple[int, np.ndarray, np.ndarray]] = []
    for start in starts:
        values = slot_values(block, start)[1]
        own = np.bincount(cells, values**2, size)
        for earlier, other, inverse in done:
            multiples = np.bincount(cells, values * other, size) * inverse
            steps.append(CellCentring(start, earlier, multiples))
            values = values - multiples[cells] * other
        left = np.bincount(cells, values**2, size)
        needed |= bool((enough & (left < _WORTH_CENTRING * own)).any())
        serves = usable[start : start + size] & (left > _ROUNDING * own)
        done.append(
            (start, values, np.divide(1, left, out=np.zeros(size), where=serves))
        )
    return steps if needed else []
