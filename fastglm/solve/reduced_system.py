"""Solves, on the driver, what is left of `X'WX` once its largest factor is eliminated.

The dense columns and the small factors are eliminated next, by Cholesky's factorisation.
That leaves the levels of large factors, for conjugate gradients. Those are quick where
the levels are well connected, which is where a sparse factorisation would fill in. They
are slow on long chains of levels, which factorise with little fill. So they run alone
until they have done as much work as a factorisation could take, and then SuperLU's
factorisation preconditions them.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fastglm.passes.pairs import SparseArray
from fastglm.passes.sweep import Job
from fastglm.solve.cholesky import factorise
from fastglm.solve.conjugate_gradients import Iterate, Operator, conjugate_gradients

# A column that those eliminated before it explain to within this share is left out.
EXPLAINED = 1e-11
# A diagonal entry below this has underflowed, and has no inverse worth the name.
_UNDERFLOW = 1e-200
# Products join the dense block, smallest first, while it has at most `MOST_DENSE` columns,
# and its products with the others have at most so many cells in all, or for each of them.
MOST_DENSE, _FEW_CELLS, _CELLS_PER_COLUMN = 600, 2**19, 40
# `E'E` is formed if that takes at most this many products for each entry of `E`, or so
# few in all. Otherwise it has many more entries than `E`, and is applied in two steps.
_PRODUCTS_PER_ENTRY, _FEW_PRODUCTS = 8, 2**22
# The iterations after which a factorisation is first considered, and the most entries
# that it may have for each entry of the matrix, or in all.
FIRST_ITERATIONS, _MOST_FILL, _FEW_ENTRIES = 300, 40, 2**24
# This share of the diagonal is added before factorising, since the matrix is singular.
_SHIFT = 1e-9
# Iterations on the driver are cheap, so they go on until the squared error is this many
# times below what is asked. That covers small eigenvalues which they have not yet found.
_MARGIN = 1e3
# The rows of dense columns that are copied at a time.
_PANEL = 4096


def reciprocals(values: np.ndarray) -> np.ndarray:
    """`1 / values`, and zero where a value is zero."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > _UNDERFLOW)


class DenseColumns(NamedTuple):
    """Some `tables` side by side with their rows times `scales`, without a copy of them.

    `places` says where each column stands in a wider matrix.
    """

    tables: list[np.ndarray]
    scales: np.ndarray
    places: np.ndarray

    def premultiplied(self, rows: np.ndarray | SparseArray) -> np.ndarray:
        """`rows @ self`."""
        scaled = rows * self.scales
        return np.hstack([scaled @ table for table in self.tables])

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """The product with each row of `vectors`, which are as long as the wider matrix."""
        ends = np.cumsum([table.shape[1] for table in self.tables])
        parts = np.split(vectors[:, self.places], ends[:-1], axis=1)
        return self.scales * sum(x @ table.T for x, table in zip(parts, self.tables))

    def cross_products(self) -> np.ndarray:
        """`self' self`."""
        out = np.zeros((len(self.places),) * 2)
        for rows in (
            slice(at, at + _PANEL) for at in range(0, len(self.scales), _PANEL)
        ):
            panel = np.hstack([table[rows] for table in self.tables])
            panel *= self.scales[rows, None]
            out += panel.T @ panel
        return out


class SchurComplement:
    """`S = C - E'E`, split between a `few` columns and the `many` others.

    `whole` is `C`. `E` is `sparse` plus `dense`.
    `sizes` are those of the runs of columns that stay together; the first is dense.
    The blocks of `S` are `corner`, `side` (few by many) and the one that `times` applies.
    """

    def __init__(
        self,
        whole: SparseArray,
        dense: DenseColumns,
        sparse: SparseArray,
        sizes: list[int],
    ) -> None:
        dense_at = dense.places
        is_few = _few_columns(sizes, dense_at)
        self.few, self.many = np.flatnonzero(is_few), np.flatnonzero(~is_few)
        self.before = whole.diagonal()
        places = np.searchsorted(self.few, dense_at)
        rows = whole[self.few].toarray()
        if sparse.nnz:
            mixed = dense.premultiplied(sparse.T)
            rows -= (sparse[:, self.few].T @ sparse).toarray()
            np.subtract.at(rows, places, mixed.T)
            np.subtract.at(rows.T, dense_at, mixed[self.few].T)
        np.subtract.at(rows, np.ix_(places, dense_at), dense.cross_products())
        self.corner, self.side = rows[:, self.few], rows.take(self.many, axis=1)

        self._main, self._factor = whole[self.many][:, self.many], sparse[:, self.many]
        self._products = float(np.sum(np.diff(self._factor.indptr) ** 2.0))
        if self._products <= max(_PRODUCTS_PER_ENTRY * sparse.nnz, _FEW_PRODUCTS):
            self._multiply_out()
        squares = np.bincount(
            self._factor.indices, self._factor.data**2, len(self.many)
        )
        self.diagonal = self._main.diagonal() - squares
        self.iterations = 0

    def _multiply_out(self) -> None:
        self._main = (self._main - self._factor.T.tocsr() @ self._factor).tocsr()
        self._factor = self._factor[:0]

    def times(self, vector: np.ndarray) -> np.ndarray:
        """The block of the many columns, times a vector."""
        self.iterations += 1
        if not self._factor.nnz:
            return self._main @ vector
        return self._main @ vector - (self._factor @ vector) @ self._factor

    @property
    def is_worth_factorising(self) -> bool:
        """Whether iterations have cost as much as a factorisation of that block could."""
        if self.iterations < FIRST_ITERATIONS:
            return False
        entries = self._main.nnz + 2 * self._factor.nnz + 10 * len(self.many)
        return self.iterations * entries >= self._ordering[1]

    @cached_property
    def _ordering(self) -> tuple[np.ndarray, float]:
        """The reverse Cuthill-McKee order, and a bound on the work of factorising in it.

        No fill lies left of a row's first entry. The bound is infinite if that is too much.
        """
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        entries = self._main.nnz + self._factor.nnz
        most = max(_MOST_FILL * entries, _FEW_ENTRIES)
        if self._factor.nnz and self._products > most:
            return self.many[:0], math.inf
        self._multiply_out()
        order = reverse_cuthill_mckee(self._main, symmetric_mode=True)
        ordered = self._main[order][:, order].tocoo()
        widths = np.zeros(len(order))
        np.maximum.at(widths, ordered.row, (ordered.row - ordered.col).astype(float))
        return order, float(widths @ widths) if widths.sum() <= most else math.inf

    def factorised(self, kept: np.ndarray, ridge: np.ndarray) -> Operator:
        """Nearly the inverse of the block of the many columns, on those that are `kept`."""
        from scipy import sparse
        from scipy.sparse.linalg import splu

        order = self._ordering[0][kept[self._ordering[0]]]
        shift = sparse.diags_array((_SHIFT * self.before[self.many] + ridge)[order])
        matrix = (self._main[order][:, order] + shift).tocsc()
        factor = splu(matrix, "NATURAL", 0.0, options={"SymmetricMode": True})

        def inverse(residuals: np.ndarray) -> np.ndarray:
            out = np.zeros(residuals.shape)
            out[:, order] = factor.solve(residuals[:, order].T).T
            return out

        return inverse


def _few_columns(sizes: list[int], dense_at: np.ndarray) -> np.ndarray:
    """Marks the columns of the dense block. It has every run that holds a `dense_at`."""
    runs = np.repeat(np.arange(len(sizes)), sizes)
    chosen = np.zeros(len(sizes), bool)
    chosen[runs[dense_at]] = True
    for at in np.argsort(sizes, kind="stable"):
        few = int(np.dot(chosen, sizes)) + sizes[at]
        many = len(runs) - few
        if few <= MOST_DENSE and few * many <= max(
            _FEW_CELLS, _CELLS_PER_COLUMN * many
        ):
            chosen[at] = True
    return chosen[runs]


class _SlowError(Exception):
    """Ends conjugate gradients that a factorisation would speed up."""


class ReducedSystem:
    """The equations of a Schur complement plus a `ridge`, among the `wanted` columns."""

    def __init__(
        self, schur: SchurComplement, wanted: np.ndarray, ridge: np.ndarray
    ) -> None:
        few, many = schur.few, schur.many
        self._schur, self._ridge = schur, ridge[many]
        corner = (schur.corner + np.diag(ridge[few])) * np.outer(
            wanted[few], wanted[few]
        )
        self._corner = factorise(corner, EXPLAINED * schur.before[few])
        self._side = self._whitened(schur.side)
        diagonal = schur.diagonal + self._ridge
        left = diagonal - np.einsum("ij,ij->j", self._side, self._side)
        self._kept = wanted[many] & (left > EXPLAINED * schur.before[many])
        self._scales = reciprocals(diagonal * self._kept)
        self._factorised: Operator | None = None

    def _whitened(self, columns: np.ndarray) -> np.ndarray:
        """`L⁻¹ columns`, in the rows that the dense block's factor `L` has kept."""
        corner, kept = self._corner, self._corner.kept
        lower = corner.scale[kept, None] * corner.lower[np.ix_(kept, kept)]
        solved = solve_triangular(lower, columns[kept], lower=True, check_finite=False)
        return np.ascontiguousarray(solved)

    def solve(
        self,
        right: np.ndarray,
        energy: np.ndarray,
        done: Callable[[Iterate], np.ndarray],
    ) -> Iterate:
        """The solution for each row, given the `energy` of the eliminated part."""
        few, many = self._schur.few, self._schur.many
        whitened = self._whitened(right[:, few].T).T
        energy = energy + np.einsum("ij,ij->i", whitened, whitened)

        def done_here(iterate: Iterate) -> np.ndarray:
            whole = iterate.energy + energy
            return done(iterate._replace(energy=whole, error=_MARGIN * iterate.error))

        found = self._iterate(
            right.take(many, axis=1) - whitened @ self._side, done_here
        )
        x, residual = np.zeros((2, *right.shape))
        x[:, many], residual[:, many] = found.x, found.residual
        x[:, few] = self._corner.solve(right[:, few] - found.x @ self._schur.side.T)
        return found._replace(x=x, residual=residual, energy=found.energy + energy)

    def _iterate(
        self, right: np.ndarray, done: Callable[[Iterate], np.ndarray]
    ) -> Iterate:
        if not self._factorised and self._schur.is_worth_factorising:
            self._factorised = self._schur.factorised(self._kept, self._ridge)
        inverse = self._factorised or self._scales.__mul__
        job = conjugate_gradients(self._times, inverse, right, done, semidefinite=True)
        try:
            next(job)
        except StopIteration as stop:
            return stop.value
        except _SlowError:
            return self._iterate(right, done)
        raise AssertionError("The driver's iterations need no pass.")

    def _times(self, directions: np.ndarray) -> Job[np.ndarray]:
        yield from ()
        if not self._factorised and self._schur.is_worth_factorising:
            raise _SlowError
        out = directions * self._ridge
        for direction, product in zip(directions, out):
            product += self._schur.times(direction)
            product -= (self._side @ direction) @ self._side
        return out
