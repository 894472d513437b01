"""Directions that change no row's predictor, because factors overlap.

Adding 1 to every level of a factor and taking 1 from the constant is one. So is the
same exchange between two factors, within one connected component of their levels.
"""

from itertools import combinations

import numpy as np

from fastglm.design.matrix import Design, Product
from fastglm.passes.components import Pair, connected_components
from fastglm.passes.objective import Objective
from fastglm.passes.sweep import Job, Sweeper
from fastglm.solve.penalty_function import PenaltyFunction, SparseMatrix

# Keeps the projection's matrix invertible where the directions repeat each other.
_JITTER = 1e-10


def whole_factors(design: Design) -> list[Product]:
    """The products that mark a cell for every row. `i()` may leave a level out."""
    return [
        product
        for product in design.products
        if product.indicator and all(v.transform != "i" for v, _ in product.piece)
    ]


def disconnected(
    factors: list[Product], pilot: Sweeper | None
) -> Job[dict[Pair, np.ndarray]]:
    """The pairs of factors with several connected components, and each level's component.

    A pair whose levels the pilot joins into one needs no pass.
    """
    pairs = list(combinations(factors, 2))
    if pilot:
        found = pilot.run(connected_components(pairs))
        pairs = [pair for pair, parts in zip(pairs, found) if parts.any()]
    found = yield from connected_components(pairs)
    return {pair: parts for pair, parts in zip(pairs, found) if parts.max() > 0}


def overlaps(design: Design, components: dict[Pair, np.ndarray]) -> SparseMatrix:
    """A sparse matrix with one such direction in each row, over a block's columns."""
    from scipy import sparse

    spans = [np.r_[product.span] for product in whole_factors(design)]
    if design.constant:
        spans.insert(0, np.zeros(1, int))
    exchanges = [
        (spans[0], b, np.zeros(len(spans[0]) + len(b), int)) for b in spans[1:]
    ]
    for (first, second), parts in components.items():
        # All the components together are an exchange that is listed already.
        exchanges.append((np.r_[first.span], np.r_[second.span], parts - 1))
    blocks = [sparse.csr_array((0, design.width))]
    for a, b, parts in exchanges:
        signs, used = np.r_[np.ones(len(a)), -np.ones(len(b))], parts >= 0
        entries = signs[used], (parts[used], np.r_[a, b][used])
        blocks.append(sparse.csr_array(entries, (parts.max() + 1, design.width)))
    return sparse.vstack(blocks, "csr")


def _in_named_columns(null: SparseMatrix, objective: Objective) -> SparseMatrix:
    """The same directions, with each reference's share moved to the other columns.

    Those that still need a column outside the fit are dropped.
    """
    from scipy import sparse

    design, used = objective.design, np.zeros(objective.width, bool)
    counts = np.bincount(objective.free % design.width, minlength=design.width)
    used[: len(counts)] = counts >= objective.family.predictors
    for product in whole_factors(design) if design.constant else ():
        missing = product.start + np.flatnonzero(~used[product.span])
        if len(missing) == 1:
            exchange = np.zeros((1, design.width))
            exchange[0, 0], exchange[0, product.span] = 1, -1
            null = null + null[:, missing] @ sparse.csr_array(exchange)
    sizes = abs(null)
    return null[(sizes @ ~used == 0) & (sizes @ used > 0)]


class NullSpaceProjection:
    """Moves coefficients to where a ridge is least, along directions that change no row.

    Only the ridge curves those directions, so conjugate gradients would crawl along them.
    With a coefficient for every class, adding to all the classes is one more.
    """

    def __init__(
        self, null: SparseMatrix, objective: Objective, penalty: PenaltyFunction
    ) -> None:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        self._objective, self._null = objective, _in_named_columns(null, objective)
        ridge = objective.spread(penalty.diagonal(len(objective.free)))
        self._ridge, self._solver = ridge[: objective.width], None
        self._all_classes = np.zeros(objective.width, bool)
        if objective.family.symmetric:
            counts = np.bincount(
                objective.free % objective.width, None, objective.width
            )
            self._all_classes = counts == objective.family.predictors
        if self._null.shape[0]:
            inner = (self._null * self._ridge) @ self._null.T
            jitter = _JITTER * inner.diagonal() + (inner.diagonal() == 0)
            self._solver = splu((inner + sparse.diags_array(jitter)).tocsc())

    def of_coefficients(self, vectors: np.ndarray) -> np.ndarray:
        """Each row, moved to where the ridge is least."""
        return self._projected(vectors, self._ridge, 1.0)

    def of_gradients(self, vectors: np.ndarray) -> np.ndarray:
        """The transpose of that projection, applied to each row."""
        return self._projected(vectors, 1.0, self._ridge)

    def _projected(
        self, vectors: np.ndarray, before: np.ndarray | float, after: np.ndarray | float
    ) -> np.ndarray:
        objective, k = self._objective, self._objective.family.predictors
        every = objective.spread(vectors)
        own = every[:, : k * objective.width].reshape(-1, objective.width)
        if self._solver is not None:
            shares = self._solver.solve(self._null @ (own * before).T)
            own = own - (self._null.T @ shares).T * after
        by_class = own.reshape(len(every), k, -1)
        if self._all_classes.any():
            by_class = (
                by_class - by_class.mean(axis=1, keepdims=True) * self._all_classes
            )
        every[:, : k * objective.width] = by_class.reshape(len(every), -1)
        return every[:, objective.free]
