"""Cholesky's factorisation in the columns' own order, skipping redundant ones."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastglm.errors import ConvergenceError

# A pivot above this share of its diagonal entry is beyond doubt.
_CLEAR = 1e-5
# The rounding in a pivot, relative to the sum of the squares that cancel in it.
_NOISE = 2e-15
# A pivot below minus this share of its diagonal entry is more than rounding.
_NEGATIVE = 1e-7
_PANEL = 64


class IndefiniteError(ConvergenceError):
    """A Hessian curves downward, so its quadratic has no minimum."""

    def __init__(self) -> None:
        super().__init__(
            "The fit did not converge: the loss has lost its curvature, as it does when "
            "estimates run off. Rescale the response or the offset, simplify the model, "
            "or use another link."
        )


class Cholesky(NamedTuple):
    """`matrix = L L'` on the `kept` columns, with `L = scale[:, None] * lower`.

    `pivots` holds each column's square that is left after earlier ones. A skipped
    column of `lower` is that of the identity.
    """

    lower: np.ndarray
    scale: np.ndarray
    kept: np.ndarray
    pivots: np.ndarray

    @property
    def indefinite(self) -> bool:
        """Whether the matrix curves downward, beyond rounding."""
        return bool((~(self.pivots >= -_NEGATIVE * self.scale**2)).any())

    def _reduced(self) -> np.ndarray:
        """The kept part, in Fortran's order, which LAPACK takes without a copy."""
        if self.kept.all():
            return self.lower
        return self.lower.T[np.ix_(self.kept, self.kept)].T

    def solve(self, right: np.ndarray) -> np.ndarray:
        """The solution, along the last axis, that is zero in the skipped columns."""
        out = np.zeros(right.shape)
        if self.kept.any():
            scaled = (right / self.scale)[..., self.kept]
            out[..., self.kept] = lapack.dpotrs(self._reduced(), scaled.T, lower=1)[0].T
        return out / self.scale

    def inverse(self) -> np.ndarray:
        """The inverse on the kept columns, and zero elsewhere."""
        if len(self.kept) <= _PANEL or not self.kept.all():
            return self.solve(np.eye(len(self.kept)))  # dpotri would start threads
        out = lapack.dpotri(self.lower, lower=1)[0]
        out /= self.scale
        out /= self.scale[:, None]
        for start in range(0, len(out), _PANEL):  # mirror it, without a second matrix
            panel = slice(start, start + _PANEL)
            out[panel, start:] += np.tril(out[start:, panel], -1).T
        return out

    def pivot_errors(self, noise: np.ndarray) -> np.ndarray:
        """Each pivot's relative error, given the absolute error of each diagonal entry.

        A pivot is a difference of squares, and carries the errors of all of them.
        """
        errors = np.full(len(self.kept), np.inf)
        if self.kept.any():
            lower = self._reduced()
            is_copy = lower is not self.lower
            squares = lapack.dtrtri(lower, lower=1, overwrite_c=is_copy)[0]
            squares *= squares
            errors[self.kept] = squares @ (noise / self.scale**2)[self.kept]
        return errors

    def draws(self, count: int) -> np.ndarray:
        """Rows of seeded normal numbers whose covariance is the inverse."""
        normal = np.random.default_rng(0).normal(size=(len(self.kept), count))
        if not len(normal):
            return normal.T
        normal *= self.kept[:, None]
        return lapack.dtrtrs(self.lower, normal, lower=1, trans=1)[0].T / self.scale

    def remainders(self, columns: np.ndarray) -> np.ndarray:
        """For each column, its mix with earlier kept ones that is orthogonal to those."""
        if not len(columns):
            return np.zeros((0, len(self.kept)))
        earlier = self.kept & (np.arange(len(self.kept)) < columns[:, None])
        rows = self.lower[columns] * earlier
        mixes = -lapack.dtrtrs(self.lower, rows.T, lower=1, trans=1)[0].T
        mixes[np.arange(len(columns)), columns] = 1
        return mixes * self.scale[columns, None] / self.scale


def _multiples(lower: np.ndarray, kept: np.ndarray, column: int) -> np.ndarray:
    """The coefficients of the projection of a column on the earlier ones."""
    if not column:
        return np.zeros(0)
    row = lower[column, :column] * kept[:column]
    return lapack.dtrtrs(lower[:, :column], row, lower=1, trans=1, lda=len(lower))[0]


def _fill_scaled(out: np.ndarray, matrix: np.ndarray, scale: np.ndarray) -> None:
    """Write a symmetric matrix to `out`, with its rows and columns divided by `scale`."""
    np.divide(matrix, scale, out=out.T)
    out /= scale


def factorise(matrix: np.ndarray, floor: np.ndarray | float = 0.0) -> Cholesky:
    """Skip each column whose pivot is at most its `floor`, or no more than rounding."""
    size = len(matrix)
    scale = np.sqrt(np.abs(matrix.diagonal()))
    scale[~(scale > 1e-150)] = 1
    lower, floors = np.empty((size, size), order="F"), floor / scale**2 + 1e-300
    if size:
        _fill_scaled(lower, matrix, scale)
        lower, failed = lapack.dpotrf(lower, lower=1, clean=1, overwrite_a=1)
        pivots = lower.diagonal() ** 2
        if not failed and (pivots > np.maximum(floors, _CLEAR)).all():
            return Cholesky(lower, scale, np.ones(size, bool), pivots * scale**2)
    _fill_scaled(lower, matrix, scale)
    kept, pivots = np.zeros(size, bool), np.zeros(size)
    for start in range(0, size, _PANEL):
        stop = min(start + _PANEL, size)
        panel = (
            lower[start:, start:stop]
            - lower[start:, :start] @ lower[start:stop, :start].T
        )
        lower[:, start:stop] = 0
        for j in range(start, stop):
            column = (
                panel[j - start :, j - start] - lower[j:, start:j] @ lower[j, start:j]
            )
            pivots[j], kept[j] = column[0], column[0] > floors[j]
            if kept[j] and column[0] < _CLEAR:
                kept[j] = column[0] > _NOISE * (
                    1 + (_multiples(lower, kept, j) ** 2).sum()
                )
            if kept[j]:
                lower[j:, j] = column / np.sqrt(column[0])
            else:
                lower[j, j] = 1
    return Cholesky(lower, scale, kept, pivots * scale**2)
