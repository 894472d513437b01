"""Symmetric matrices on the last two axes, and their lower triangles as vectors."""

import math

import numpy as np

# Asymmetry, beside the diagonal, that float32 rounding can explain.
_ASYMMETRY = 1e-6
# A variable must keep this share of its variance, given those before it.
_LEAST_PIVOT = 1e-13


def lower(matrix: np.ndarray) -> np.ndarray:
    """The lower triangle, row by row."""
    i, j = np.tril_indices(matrix.shape[-1])
    return matrix[..., i, j]


def from_lower(entries: np.ndarray) -> np.ndarray:
    """The symmetric matrix with this lower triangle."""
    size = math.isqrt(2 * entries.shape[-1])
    i, j = np.tril_indices(size)
    matrix = np.empty((*entries.shape[:-1], size, size))
    matrix[..., i, j] = matrix[..., j, i] = entries
    return matrix


def trace_form(matrix: np.ndarray) -> np.ndarray:
    """The vector `v` with `v . lower(X) = -trace(matrix X) / 2` for symmetric `X`."""
    return lower(matrix * (np.eye(matrix.shape[-1]) / 2 - 1))


def from_trace_form(vector: np.ndarray) -> np.ndarray:
    """The inverse of `trace_form`."""
    matrix = from_lower(vector)
    return matrix / (np.eye(matrix.shape[-1]) / 2 - 1)


def outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The outer products of the vectors on the last axis."""
    return left[..., :, None] * right[..., None, :]


def paired(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a[i, k] b[j, l] + a[i, l] b[j, k]` for `ij` and `kl` in the lower triangle."""
    k, m = np.tril_indices(a.shape[-1])
    i, j = k[:, None], m[:, None]
    return a[..., i, k] * b[..., j, m] + a[..., i, m] * b[..., j, k]


def inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse, exactly symmetric."""
    if matrix.shape[-1] == 1:
        return 1 / matrix
    return from_lower(lower(np.linalg.inv(matrix)))


def symmetric(matrix: np.ndarray) -> np.ndarray:
    """Whether each matrix equals its transpose, up to rounding."""
    size = np.sqrt(np.abs(matrix.diagonal(0, -2, -1)))
    close = np.abs(matrix - matrix.mT) <= _ASYMMETRY * outer(size, size)
    return close.all(axis=(-2, -1))


def log_det(matrix: np.ndarray) -> np.ndarray:
    """The log determinant, or NaN for a matrix that is not positive definite.

    It eliminates a column of every matrix at once, since LAPACK's Cholesky routine
    would refuse the whole stack for one bad matrix.
    """
    rest, total = matrix, np.zeros(matrix.shape[:-2])
    for j in range(matrix.shape[-1]):
        pivot, column = rest[..., 0, 0], rest[..., 1:, 0]
        usable = pivot > _LEAST_PIVOT * np.abs(matrix[..., j, j])
        pivot = np.where(usable, pivot, np.nan)
        total = total + np.log(pivot)
        rest = rest[..., 1:, 1:] - outer(column, column / pivot[..., None])
    return total


def positive_definite(matrix: np.ndarray) -> np.ndarray:
    """Whether each matrix is positive definite by more than rounding."""
    return np.isfinite(log_det(matrix))
