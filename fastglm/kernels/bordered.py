"""A symmetric matrix with a small block for each level of one factor, and a border.

With `Z` the columns of that factor's random effects and `X` all others, `X'WX` is the
corner, `Z'WX` the border, and `Z'WZ` is block diagonal, since a row has one level. Arrays
over `Z` have the shape `(effects, levels)`, and its blocks `(effects, effects, levels)`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from fastglm.jit import kernel

# SciPy's compressed rows, which are imported only when a fit has random effects.
SparseArray = Any
# Levels are multiplied in runs of about this many numbers, which stay in the L2 cache,
# but of at least this many levels, which keep BLAS busy.
_RUN, _SHORTEST_RUN = 2**16, 256


def block_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each level's block times its own block, or its own vector."""
    return np.einsum("ijl,j...l->i...l", left, right)


def block_inverse(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each symmetric block's inverse, and its pivots, by Gauss-Jordan elimination."""
    out, pivots = blocks.copy(), np.empty(blocks.shape[1:])
    with np.errstate(divide="ignore", invalid="ignore"):
        for at in range(len(out)):
            column, pivots[at] = out[:, at].copy(), out[at, at]
            multiples = column / pivots[at]
            out -= column[:, None] * multiples
            out[at], out[:, at], out[at, at] = multiples, multiples, -1 / pivots[at]
    return -out, pivots


@dataclass(frozen=True, eq=False)
class Border:
    """A matrix `B` with a row for each effect of each level, the effect varying fastest.

    Its first columns are `dense[level, effect]`. `sparse` has the whole shape, and holds
    the other columns, in ascending order within a row.
    """

    dense: np.ndarray
    sparse: SparseArray

    @classmethod
    def of_dense(cls, dense: np.ndarray) -> "Border":
        """The border without sparse columns."""
        from scipy import sparse

        levels, effects, width = dense.shape
        return cls(dense, sparse.csr_array((levels * effects, width)))

    @property
    def _entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        return self.dense, self.sparse.indptr, self.sparse.indices, self.sparse.data

    def _runs(self) -> Iterator[slice]:
        step = max(_RUN // max(self.dense[0].size, 1), _SHORTEST_RUN)
        return (slice(at, at + step) for at in range(0, len(self.dense), step))

    def times(self, vector: np.ndarray) -> np.ndarray:
        """`B v`."""
        levels, effects, size = self.dense.shape
        out = self.dense.transpose(1, 0, 2) @ vector[:size]
        return out + (self.sparse @ vector).reshape(levels, effects).T

    def transposed(self, vector: np.ndarray) -> np.ndarray:
        """`B'u`."""
        out = vector.T.ravel() @ self.sparse
        for effect, own in enumerate(vector):
            out[: self.dense.shape[2]] += own @ self.dense[:, effect]
        return out

    def sandwich(self, blocks: np.ndarray) -> np.ndarray:
        """`B'MB`, where `M` has these symmetric blocks."""
        size, out = self.dense.shape[2], np.zeros((self.sparse.shape[1],) * 2)
        for run in self._runs():
            dense = self.dense[run]
            mixed = np.einsum("ijl,ljc->lic", blocks[..., run], dense)
            for effect in range(len(blocks)):
                out[:size, :size] += dense[:, effect].T @ mixed[:, effect]
        if self.sparse.nnz:
            _add_sparse_sandwich(*self._entries, np.ascontiguousarray(blocks), out)
        return np.tril(out) + np.tril(out, -1).T

    def mixed(self, blocks: np.ndarray) -> "Border":
        """`MB`, where `M` has these blocks."""
        from scipy import sparse

        starts = np.arange(len(self.dense) + 1)
        left = sparse.bsr_array((blocks.transpose(2, 0, 1), starts[:-1], starts))
        dense = np.einsum("ijl,ljc->lic", blocks, self.dense, order="C")
        return Border(dense, (left.tocsr() @ self.sparse).sorted_indices())

    def with_copies(self, column: int, count: int) -> "Border":
        """The border with `count` more columns, each a copy of a dense one."""
        from scipy import sparse

        copies = [sparse.csr_array(self.dense[..., column].reshape(-1, 1))] * count
        return Border(self.dense, sparse.hstack([self.sparse, *copies], format="csr"))

    def quadratic_forms(self, matrix: np.ndarray) -> np.ndarray:
        """The diagonal of `B V B'`, for a symmetric `V`."""
        levels, effects, size = self.dense.shape
        out, corner = np.zeros((effects, levels)), matrix[:size, :size].copy()
        for run in self._runs():
            for effect in range(effects):
                dense = self.dense[run, effect]
                out[effect, run] = np.einsum("lc,lc->l", dense @ corner, dense)
        if self.sparse.nnz:
            _add_sparse_forms(*self._entries, np.ascontiguousarray(matrix), out)
        return out

    def of_rows(self, levels: np.ndarray, values: np.ndarray) -> "Border":
        """`ZB`, for rows with these levels and a row of `values` for each effect."""
        effects = len(values)
        dense = np.einsum("en,nec->nc", values, self.dense[levels])[:, None]
        parts = (
            self.sparse[levels * effects + at] * values[at][:, None]
            for at in range(effects)
        )
        return Border(dense, reduce(add, parts).tocsr())

    def times_each(self, vectors: np.ndarray) -> np.ndarray:
        """`B v` for each row `v` of `vectors`, where a level has one effect."""
        leading = vectors[:, : self.dense.shape[2]]
        return leading @ self.dense[:, 0].T + (self.sparse @ vectors.T).T


@dataclass(frozen=True, eq=False)
class BorderedMatrix:
    """The matrix whose `corner` is at the positions `others`, and `blocks` at `levels`."""

    corner: np.ndarray
    border: Border
    blocks: np.ndarray
    others: np.ndarray
    levels: np.ndarray

    __array_ufunc__ = None  # so that NumPy leaves `vector @ matrix` to this class

    @classmethod
    def of(cls, matrix: np.ndarray, levels: np.ndarray) -> "BorderedMatrix":
        """The parts of a matrix that is held whole."""
        others = np.setdiff1d(np.arange(len(matrix)), levels)
        border = Border.of_dense(matrix[levels.T[..., None], others])
        blocks = matrix[levels[:, None], levels]
        return cls(matrix[np.ix_(others, others)], border, blocks, others, levels)

    def __len__(self) -> int:
        return len(self.others) + self.levels.size

    def joined(self, others: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """The vector with these two parts."""
        out = np.empty(len(self))
        out[self.others], out[self.levels] = others, levels
        return out

    def diagonal(self) -> np.ndarray:
        """The diagonal."""
        return self.joined(self.corner.diagonal(), self.blocks.diagonal().T)

    def among_others(self, positions: np.ndarray) -> np.ndarray:
        """These rows and columns, which must all be in the corner."""
        order = np.argsort(self.others)
        within = order[np.searchsorted(self.others, positions, sorter=order)]
        return self.corner[np.ix_(within, within)]

    def decoupled(self, first: int) -> "BorderedMatrix":
        """The matrix without the products of positions before `first` with later ones."""
        early, dense = self.others < first, self.border.dense
        corner = self.corner * (early == early[:, None])
        border = replace(self.border, dense=dense * early[: dense.shape[2]])
        return replace(self, corner=corner, border=border)

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        others, levels = vector[self.others], vector[self.levels]
        return self.joined(
            self.corner @ others + self.border.transposed(levels),
            self.border.times(others) + block_product(self.blocks, levels),
        )

    __rmatmul__ = __matmul__


@kernel
def _add_sparse_sandwich(
    dense: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    blocks: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the sparse rows of the lower triangle of `B'MB`."""
    effects = len(blocks)
    for at in range(len(starts) - 1):
        level = at // effects
        for i in range(starts[at], starts[at + 1]):
            row = out[columns[i]]
            for effect in range(effects):
                share = blocks[at % effects, effect, level] * values[i]
                for j in range(dense.shape[2]):
                    row[j] += share * dense[level, effect, j]
                other = level * effects + effect
                for j in range(starts[other], starts[other + 1]):
                    if columns[j] > columns[i]:
                        break
                    row[columns[j]] += share * values[j]


@kernel
def _add_sparse_forms(
    dense: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    matrix: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the terms of `diag(B V B')` that involve a sparse column."""
    for at in range(len(starts) - 1):
        level, effect = divmod(at, len(out))
        for i in range(starts[at], starts[at + 1]):
            row, earlier, own = matrix[columns[i]], 0.0, values[i]
            for j in range(dense.shape[2]):
                earlier += row[j] * dense[level, effect, j]
            for j in range(starts[at], i):
                earlier += row[columns[j]] * values[j]
            out[effect, level] += own * (2 * earlier + row[columns[i]] * own)
