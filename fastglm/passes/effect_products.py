"""`X'WX` times several directions at once, among the constant and absorbed effects alone."""

from dataclasses import dataclass

import numpy as np

from fastglm.kernels.edges import add_level_products
from fastglm.kernels.lanes import LANES, aligned_zeros
from fastglm.passes.cross_products import CrossProducts
from fastglm.passes.sweep import Job, Sums, View, ask


@dataclass(frozen=True, eq=False)
class _ByLevel:
    products: CrossProducts
    table: np.ndarray

    def add(self, sums: Sums, view: View) -> None:
        block = view.block(self.products.basis)
        starts = [effect.start for effect in view.design.absorbed]
        slots = block.slots[np.isin(block.slots[:, 1], starts)]
        if "products" not in sums:
            sums["products"] = aligned_zeros(*self.table.shape)
        weights = np.ascontiguousarray(self.products.weights.of(view)[0])
        rows = block.numbers, block.codes, slots, block.start, weights
        add_level_products(*rows, self.table, sums["products"])


def times_effects(products: CrossProducts, directions: np.ndarray) -> Job[np.ndarray]:
    """`products.times` for up to `LANES` directions, with the named columns taken as zero.

    A level's entries for all the directions lie side by side, so that one look-up serves
    them all.
    """
    design, count = products.design, len(directions)
    intercepts = next(effect.span for effect in design.absorbed if effect.indicator)
    table = aligned_zeros(design.width, LANES)
    table[:, :count] = directions.T
    table[intercepts] += table[0]  # the constant is the sum of those columns
    out = (yield from ask(_ByLevel(products, table)))["products"]
    out[0] = out[intercepts].sum(axis=0)
    return np.ascontiguousarray(out[:, :count].T)
