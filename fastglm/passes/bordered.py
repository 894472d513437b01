"""The Hessians of a model with a large random factor, without a matrix of all columns.

The factor's products with dense columns and with small factors fill a table with a row for
each level. Those with larger factors are summed only for the pairs of levels that occur.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastglm.design.basis import slot_values
from fastglm.design.matrix import Design
from fastglm.engine.memory import free_memory
from fastglm.errors import FormulaError
from fastglm.jit import kernel
from fastglm.kernels.block import Block
from fastglm.kernels.bordered import Border, BorderedMatrix
from fastglm.passes.cross_products import submatrix
from fastglm.passes.derivatives import (
    Derivatives,
    add_curvature,
    assembled,
    pairs,
    row_terms,
    weighted,
)
from fastglm.passes.objective import Objective, Point
from fastglm.passes.pairs import HashedPairSums
from fastglm.passes.sweep import Job, Sums, View, ask

# Up to this many columns, the whole Hessian is summed, as its kernels are the faster.
MOST_WHOLE = 1_500
# A sparse term joins the table if it has at most this many columns, which take no more
# room than one observed pair does, or if it adds at most this many numbers in all.
_FEW_COLUMNS, _SMALL_TABLE = 6, 2**22
# About what an observed pair takes while the tasks' hash tables are being joined.
_PAIR_BYTES = 80


def without_eliminated(design: Design, block: Block) -> Block:
    """The block up to the columns of the eliminated factor, which are its last."""
    width = design.eliminated[0].start
    slots = block.slots[block.slots[:, 1] < width]
    ends = tuple(end for end in block.ends if end <= width)
    return block._replace(slots=slots, width=width, ends=ends)


def eliminated_entries(design: Design, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Each row's level of the eliminated factor, and a row of values for each effect."""
    found = [slot_values(block, effect.start) for effect in design.eliminated]
    return found[0][0].astype(np.intp), np.array([values for _, values in found])


def tabled_columns(design: Design) -> np.ndarray:
    """Marks those of the other columns whose products with every level are kept."""
    width = design.eliminated[0].start
    is_tabled = np.ones(width, bool)
    for product in design.products:
        if not product.dense and product.size > _FEW_COLUMNS:
            is_tabled[product.span] = (
                product.size * (design.width - width) <= _SMALL_TABLE
            )
    return is_tabled


@dataclass(frozen=True, eq=False)
class _Layout:
    """Where the products with the other parameters go.

    `parameters` lists those, the first `tabled` of them in the table and the rest among
    the pairs. `places` has each column's position in that list, or -1 if it is not free.
    """

    parameters: np.ndarray
    tabled: int
    places: np.ndarray

    @classmethod
    def of(cls, objective: Objective) -> "_Layout":
        design, free = objective.design, objective.free
        width, is_tabled = design.eliminated[0].start, tabled_columns(design)
        columns = free[free < width]
        tabled, paired = columns[is_tabled[columns]], columns[~is_tabled[columns]]
        parameters = np.r_[tabled, free[free >= design.width], paired]
        places, is_column = np.full(width, -1), parameters < width
        places[parameters[is_column]] = np.flatnonzero(is_column)
        return cls(parameters, len(parameters) - len(paired), places)


@dataclass(frozen=True, eq=False)
class _BorderedDerivatives:
    """What `derivatives` sums, with each Hessian as a corner, a table and pairs.

    The table has a row for each effect of each level: its products with the tabled
    parameters, and then with the effects of the same level. Pairs past `most_pairs` are
    given up.
    """

    derivatives: Derivatives
    layout: _Layout
    most_pairs: int
    hessian = True

    def add(self, sums: Sums, view: View) -> None:
        design, predictor = view.design, self.derivatives.predictor
        block, terms = row_terms(predictor, view)
        self.derivatives.add_without_curvatures(sums, block, terms, view.weight)
        for name in self.derivatives.curvatures:
            rows = weighted(getattr(terms, name)(), view.weight)
            add_curvature(sums, name, without_eliminated(design, block), rows, 1)
            self._add_by_level(sums, name, view, rows)

    def _add_by_level(
        self, sums: Sums, name: str, view: View, curvatures: np.ndarray
    ) -> None:
        layout, design = self.layout, view.design
        block = view.written_out(self.derivatives.predictor.basis)
        levels, values = eliminated_entries(design, block)
        block, shares = without_eliminated(design, block), values * curvatures[0]
        count, effects = design.eliminated[0].size, len(values)
        table = sums.zeros(f"{name} table", (count, effects, layout.tabled + effects))
        dense = block.numbers, block.dense, block.centre, block.start
        _add_dense(*dense, layout.places, levels, shares, table)
        for at, own in enumerate(values, layout.tabled):
            _add_entries(levels, np.full(block.rows, at), shares * own, table)
        auxiliary = np.flatnonzero(layout.parameters >= design.width)
        for parameter, at in enumerate(auxiliary.tolist(), 1):
            products = values * curvatures[pairs(parameter + 1).index((parameter, 0))]
            _add_entries(levels, np.full(block.rows, at), products, table)
        if f"{name} pairs" not in sums:
            shape = count * effects, len(layout.parameters)
            sums[f"{name} pairs"] = HashedPairSums((0, 0), shape, self.most_pairs)
        for start in block.slots[:, 1]:
            cells, own = slot_values(block, start)
            places, products = layout.places[start:][cells], shares * own
            if not len(paired := np.flatnonzero(places >= layout.tabled)):
                _add_entries(levels, places, products, table)
                continue
            for effect, own in enumerate(products):
                codes = np.array([levels * effects + effect, places], np.uint32)
                sums[f"{name} pairs"].add(*codes.take(paired, axis=1), own[paired])


def with_bordered_hessian(objective: Objective, b: np.ndarray) -> Job[Point]:
    """`Objective.with_hessian`, with each Hessian as a `BorderedMatrix`."""
    design, free, family = objective.design, objective.free, objective.family
    positions = objective.spread(np.arange(len(free))).astype(np.intp)
    first, effects = design.eliminated[0].start, len(design.eliminated)
    levels = positions[first : design.width].reshape(effects, -1)
    matrices: list[Any] = []  # a `Point` holds them in the place of arrays
    if design.width <= MOST_WHOLE:
        point = yield from objective.with_hessian(b)
        for name in objective.curvatures:
            matrices.append(BorderedMatrix.of(getattr(point, name), levels))
        return replace(point, observed=matrices[0], expected=matrices[-1])
    layout = _Layout.of(objective)
    derivatives = Derivatives(objective.predictor(b), objective.curvatures)
    most_pairs = free_memory() // (_PAIR_BYTES * len(objective.curvatures))
    sums = yield from ask(_BorderedDerivatives(derivatives, layout, most_pairs))
    if any(sums[f"{name} pairs"].abandoned for name in objective.curvatures):
        raise FormulaError(
            f"The levels of {design.name_of(design.eliminated[0])} occur with those of the "
            f"other factors in more than {most_pairs:,} pairs, and there is no memory for "
            "more. Group the levels of a large factor, or keep fewer rows with a lower "
            "memory=."
        )
    others = layout.parameters
    in_corner = np.where(others < first, others, others - levels.size)
    for name in objective.curvatures:
        whole = assembled(sums, name, 1, family.auxiliary)
        del sums[name]
        sums["total curvature"] = whole[0, 0]
        dense, blocks = np.split(sums.pop(f"{name} table"), [layout.tabled], axis=2)
        border = Border(dense, sums.pop(f"{name} pairs").matrix().sorted_indices())
        parts = submatrix(whole, in_corner), border, blocks.transpose(1, 2, 0).copy()
        matrices.append(BorderedMatrix(*parts, positions[others], levels))
    gradient = sums["gradient"][free]
    return Point(b, sums["loss"], gradient, sums, True, matrices[0], matrices[-1])


@kernel
def _add_dense(
    numbers: np.ndarray,
    dense: np.ndarray,
    centre: np.ndarray,
    start: int,
    places: np.ndarray,
    levels: np.ndarray,
    shares: np.ndarray,
    table: np.ndarray,
) -> None:
    """Add the constant and the dense columns, times each effect's `shares`, by level."""
    for r in range(len(levels)):
        for effect in range(len(shares)):
            sums, share = table[levels[r], effect], shares[effect, r]
            if places[0] >= 0:
                sums[places[0]] += share
            for j in range(len(dense)):
                if places[1 + j] >= 0:
                    x = numbers[dense[j], start + r] - centre[j]
                    sums[places[1 + j]] += share * x


@kernel
def _add_entries(
    levels: np.ndarray, places: np.ndarray, products: np.ndarray, table: np.ndarray
) -> None:
    """Add each row's product for each effect at its level and place, if it has one."""
    for r in range(len(levels)):
        if places[r] >= 0:
            for effect in range(len(products)):
                table[levels[r], effect, places[r]] += products[effect, r]
