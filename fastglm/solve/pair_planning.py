"""Chooses the products whose pairs of levels are worth summing, and fit in memory."""

from functools import reduce

import numpy as np

from fastglm.design.matrix import Design, Product
from fastglm.design.pair_plan import PairPlan, PairRequest
from fastglm.design.rows import Rows
from fastglm.hashing import mix
from fastglm.kernels.groups import RunningSums

# The pairs may take this share of the budget, and this many bytes for each level.
_BUDGET_SHARE, _LEVEL_BYTES = 0.6, 100
# The budget of a design that was given no plan.
_USUAL_BUDGET = 2**29
# The memory for a cell of a full table and for a hashed pair, with all their copies.
_CELL_BYTES, _PAIR_BYTES = 24, 72
# A table this small stays in the cache. A larger one may have this many cells for a row.
_FEW_CELLS, _CELLS_PER_ROW = 2**16, 2
# Pairs are summed from the start if so few are hashed, or so many for each level. More
# suggest that the factors are well connected, and cost more than a few passes.
_FEW_PAIRS, _PAIRS_PER_LEVEL = 100_000, 5
# Least squares sums them only once, so it can afford this many, or one for so many rows.
_FEW_PAIRS_ONCE, _ROWS_PER_PAIR_ONCE = 1_000_000, 2
# Factors of so few levels are seldom weakly connected, so they alone must cost little.
_FEW_LEVELS, _FEW_BYTES = 64, 2**27
# Each two slots cost a sweep of the rows, so named terms join only up to this many.
_MOST_SLOTS = 12


def largest_factor(products: list[Product]) -> list[Product]:
    """The absorbed factor with the most levels: its intercepts and its slopes."""
    absorbed = [product for product in products if product.term == -2]
    first = min(absorbed, key=lambda product: (-product.size, product.factors))
    return [product for product in absorbed if product.factors == first.factors]


def pair_plan(design: Design) -> PairPlan:
    """The design's plan or, if it has none, one that assumes nothing of the rows."""
    rows = float(design.factors[design.absorbed[0].factors[0]].rows.sum())
    return design.pair_plan or plan_pairs(design, None, rows, _USUAL_BUDGET)


def plan_pairs(
    design: Design, pilot: Rows | None, rows: float, budget: float
) -> PairPlan:
    """Take products while their pairs fit: absorbed ones by size, and then named ones."""
    largest = largest_factor(design.absorbed)
    allowed = _BUDGET_SHARE * budget + _LEVEL_BYTES * design.width
    most_cells = int(max(min(_CELLS_PER_ROW * rows, allowed / _CELL_BYTES), _FEW_CELLS))
    sparse = [p for p in design.products if not p.dense]
    chosen, used, hashed = list(largest), 0.0, 0.0
    for product in sorted(sparse, key=lambda p: (p not in design.absorbed, -p.size)):
        slots = sum(map(_slots, [*chosen, product]))
        if product in chosen or (product.piece and slots > _MOST_SLOTS):
            continue
        cells = pairs = 0.0
        for other in chosen:
            tables = _slots(product) * _slots(other)
            if not product.piece and product.factors == other.factors:
                cells += product.size
            elif product.size * other.size <= most_cells:
                cells += product.size * other.size
            else:
                factors = product.factors + other.factors
                pairs += tables * _distinct(pilot, factors, rows)
        needed = _CELL_BYTES * cells + _PAIR_BYTES * pairs
        if used + needed <= allowed:
            chosen.append(product)
            used, hashed = used + needed, hashed + pairs
    # The estimates can be low, so a table is given up only well past its share.
    limits = most_cells, int(2 * allowed / _PAIR_BYTES)
    fullest = PairRequest(tuple(p.start for p in chosen), *limits)
    others = [product for product in chosen if product not in largest]
    is_whole = len(chosen) == len(sparse)
    if not others or (
        (is_whole or hashed) and _pays(design, others, used, hashed, rows)
    ):
        return PairPlan(fullest, fullest, budget)
    alone = PairRequest(tuple(p.start for p in largest), *limits)
    return PairPlan(alone, fullest, budget)


def _pays(
    design: Design, others: list[Product], used: float, hashed: float, rows: float
) -> bool:
    """Whether to sum pairs from the start, which take `used` bytes, `hashed` of them by key."""
    if all(product.size <= _FEW_LEVELS for product in others):
        return used <= _FEW_BYTES
    most: float = max(_FEW_PAIRS, _PAIRS_PER_LEVEL * design.width)
    family = design.layout.inputs.family
    if family and family.quadratic:
        most = max(most, _FEW_PAIRS_ONCE, rows / _ROWS_PER_PAIR_ONCE)
    return hashed <= most


def _slots(product: Product) -> int:
    """The entries that a row has in a product; a cubic spline's are four."""
    return min(product.size // product.cells, 4 if product.local else product.size)


def _distinct(pilot: Rows | None, factors: tuple[int, ...], rows: float) -> float:
    """An estimate of the combinations of these factors among all the `rows`.

    It is Chao's, from those seen once and twice, for sampling without replacement.
    """
    if pilot is None:
        return rows
    codes = (pilot.codes[at, pilot.window].astype(np.uint64) for at in factors)
    counts = np.bincount(RunningSums(0).rows_of(reduce(mix, codes)))
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    if pilot.sampling_weight is None or len(pilot) >= rows or not once:
        return len(counts)
    odds = len(pilot) / (rows - len(pilot))
    return len(counts) + once**2 / (2 * twice + once * odds)
