"""The root of a covariance, which turns a quadratic form into a sum of squares."""

import numpy as np


def signed_root(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows `r` and signs `s` such that the matrix is the sum of `s r r'`.

    All are NaN if any entry is.
    """
    matrix = np.nan_to_num(covariance)
    scale = np.sqrt(np.abs(matrix.diagonal())) + 1e-300
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    if np.isnan(covariance).any():
        values[:] = np.nan
    return (vectors * np.sqrt(np.abs(values))).T * scale, np.sign(values)
