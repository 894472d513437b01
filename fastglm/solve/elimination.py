"""Eliminates the largest absorbed factor from `X'WX`, level by level.

No row has two of its levels, so its own block is diagonal; with slopes, it has one small
matrix for each level. Write that block as `R'R`, and its products with the other columns
as `B`. With `E = R⁻ᵀB`, what is left of their matrix `C` is the Schur complement
`C - E'E`. For workers and firms, that is the Laplacian of the firms that movers join.
"""

import copy
from collections.abc import Callable

import numpy as np

from fastglm.design.matrix import Design
from fastglm.kernels.gram import Gram
from fastglm.passes.pairs import Graph, PairBlock, SparseArray
from fastglm.solve.conjugate_gradients import Iterate
from fastglm.solve.pair_planning import largest_factor
from fastglm.solve.reduced_system import (
    EXPLAINED,
    DenseColumns,
    ReducedSystem,
    SchurComplement,
    reciprocals,
)

# A full table of pairs stays dense up to this many columns.
_MOST_DENSE = 64


def level_factors(
    blocks: np.ndarray, floors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`L` and the pivots `D` of `L D L'`, for the matrix `blocks[:, :, level]` of each level.

    Only their lower triangles are read. A pivot at or below its floor is set to zero.
    """
    lower, pivots = np.zeros(blocks.shape), np.zeros(floors.shape)
    for j in range(len(blocks)):
        column = blocks[j:, j].copy()
        for k in range(j):
            column -= lower[j:, k] * (lower[j, k] * pivots[k])
        pivots[j] = np.where(column[0] > floors[j], column[0], 0)
        lower[j + 1 :, j], lower[j, j] = column[1:] * reciprocals(pivots[j]), 1
    return lower, pivots


class Elimination:
    """Solves the equations of the constant, the dense columns and a graph's products.

    `columns` marks all those. Of the largest factor, only the `wanted` take part.
    """

    _system: ReducedSystem

    def __init__(
        self, design: Design, gram: Gram, graph: Graph, wanted: np.ndarray
    ) -> None:
        largest = largest_factor(graph.products)
        others = [product.span for product in graph.products if product not in largest]
        self._spans = [product.span for product in largest]
        self._rest = np.r_[(slice(0, design.leading), *others)]
        self._wanted = self._own(wanted)
        self.columns = np.zeros(design.width, bool)
        self.columns[np.r_[(self._rest, *self._spans)]] = True

        order = {product.start: at for at, product in enumerate(largest)}
        diagonal, border = gram.diagonal(), gram.border()
        own = self._own(diagonal) * self._wanted
        within = np.eye(len(own))[:, :, None] * own
        crossing = [[PairBlock(p.start, 0, border[p.span])] for p in largest]
        between = []
        for block in graph.blocks:
            if block.column in order:
                j, k = order[block.column], order[block.row]
                within[max(j, k), min(j, k)] = block.matrix.diagonal()
            elif block.row in order:
                crossing[order[block.row]].append(block)
            else:
                between.append(block)
        floors = np.where(self._wanted, EXPLAINED * own, np.inf)
        self._lower, pivots = level_factors(within, floors)
        self._scales = np.sqrt(reciprocals(pivots))
        self._whiten(crossing)
        whole = self._whole(diagonal, border[self._rest], between)
        sizes = [span.stop - span.start for span in others]
        self._schur = SchurComplement(
            whole, self._dense, self._sparse, [design.leading, *sizes]
        )

    def _own(self, values: np.ndarray) -> np.ndarray:
        """The largest factor's entries, with a new first axis for its products."""
        return np.stack([values[..., span] for span in self._spans])

    def _place(self, column: int) -> int:
        """Where a column stands among those that are left."""
        return int(np.searchsorted(self._rest, column))

    def _whiten(self, crossing: list[list[PairBlock]]) -> None:
        """Form `E`, as a dense matrix for a few columns and a sparse one for the rest."""
        from scipy import sparse

        levels, left = self._scales.shape[1], len(self._rest)
        dense: list[list[np.ndarray]] = []
        wide = []
        for j, blocks in enumerate(crossing):
            tables, places = [], []
            wide.append(sparse.csr_array((levels, left)))
            for _, column, matrix in blocks:
                place = self._place(column)
                if isinstance(matrix, np.ndarray) and (
                    column == 0 or matrix.shape[1] <= _MOST_DENSE
                ):
                    tables.append(matrix)
                    places.append(place + np.arange(matrix.shape[1]))
                else:
                    part = sparse.csr_array(matrix)
                    entries = part.data, part.indices + place, part.indptr
                    wide[j] += sparse.csr_array(entries, (levels, left))
            for k in range(j):
                multiples = self._lower[j, k]
                tables = [a - multiples[:, None] * b for a, b in zip(tables, dense[k])]
                wide[j] -= sparse.diags_array(multiples) @ wide[k]
            dense.append(tables)
        if len(dense) > 1:
            tables = [np.vstack(parts) for parts in zip(*dense)]
        scales = self._scales.ravel()
        self._dense = DenseColumns(tables, scales, np.concatenate(places))
        self._sparse = sparse.vstack(wide, "csr") if len(wide) > 1 else wide[0]
        self._sparse.data *= np.repeat(scales, np.diff(self._sparse.indptr))

    def _whole(
        self, diagonal: np.ndarray, border: np.ndarray, between: list[PairBlock]
    ) -> SparseArray:
        """`C`, from its diagonal, its first columns and its other blocks."""
        from scipy import sparse

        shape = len(self._rest), len(self._rest)
        half = sparse.csr_array(shape)
        for row, column, matrix in [PairBlock(0, 0, np.tril(border, -1)), *between]:
            part = sparse.coo_array(matrix)
            places = part.row + self._place(row), part.col + self._place(column)
            half += sparse.csr_array((part.data, places), shape)
        return half + half.T + sparse.diags_array(diagonal[self._rest])

    def suits(self, wanted: np.ndarray) -> bool:
        """Whether the same levels of the largest factor are wanted."""
        return np.array_equal(self._own(wanted), self._wanted)

    def restricted(self, wanted: np.ndarray, ridge: np.ndarray) -> "Elimination":
        """A copy that is ready to solve for these of the other columns, under a ridge."""
        ready = copy.copy(self)
        ready._system = ReducedSystem(
            self._schur, wanted[self._rest], ridge[self._rest]
        )
        return ready

    def solve(
        self, right: np.ndarray, done: Callable[[Iterate], np.ndarray]
    ) -> Iterate:
        """The solution for each row of `right`, which is zero outside `columns`."""
        own, count = self._own(right), len(self._spans)
        for j in range(count):
            for k in range(j):
                own[j] -= self._lower[j, k] * own[k]
        own *= self._scales[:, None]
        whitened = np.hstack(list(own))
        reduced = right[:, self._rest] - whitened @ self._sparse
        explained = self._dense.premultiplied(whitened)
        np.subtract.at(reduced.T, self._dense.places, explained.T)
        energy = np.einsum("ij,ij->i", whitened, whitened)
        found = self._system.solve(reduced, energy, done)
        whitened -= self._dense.times(found.x)
        whitened -= (self._sparse @ found.x.T).T
        x, residual = np.zeros(right.shape), np.zeros(right.shape)
        x[:, self._rest], residual[:, self._rest] = found.x, found.residual
        parts = np.split(whitened, count, axis=1)
        for j in reversed(range(count)):
            x[:, self._spans[j]] = parts[j] * self._scales[j]
            for k in range(j + 1, count):
                x[:, self._spans[j]] -= self._lower[k, j] * x[:, self._spans[k]]
        return found._replace(x=x, residual=residual)
