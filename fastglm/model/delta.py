"""Standard errors of functions of the parameters, by the delta method."""

import numpy as np

from fastglm.model.state import State

# The most numbers in one slice of the basis's matrix.
_SLICE = 2**22


def delta_errors(state: State, gradient: np.ndarray) -> np.ndarray:
    """The root of `g'Vg`, found in the working columns, where `V` keeps its digits.

    The last two axes of `gradient` are the predictor and the plain column. Any auxiliary
    parameters follow the predictors, each with its derivative in the constant's column.
    """
    basis, covariance = state.predictor.basis, state.covariance
    if covariance is None:
        return np.full(gradient.shape[:-2], np.nan)
    count, width = state.predictor.coefficients.shape
    own = covariance.indices < count * width + gradient.shape[-2] - count
    indices = covariance.indices[own]
    auxiliary = indices >= count * width
    rows = np.where(auxiliary, count + indices - count * width, indices // width)
    columns = np.where(auxiliary, 0, indices % width)
    # The gradient by a working coefficient is the plain one times that coefficient's image.
    working, free = np.zeros(gradient.shape), np.unique(columns)
    for some in np.array_split(free, 1 + len(free) * width // _SLICE):
        units = (some[:, None] == np.arange(width)).astype(float)
        working[..., some] = gradient @ basis.to_plain(units).T
    g = working[..., rows, columns]
    if state.random:
        every = np.zeros((*g.shape[:-1], len(own)))
        every[..., own], first = g, state.design.eliminated[0].start
        by_level = gradient[..., 0, first:]
        return np.sqrt(state.random.variance_of(every, by_level, covariance.matrix))
    return np.sqrt(((g @ covariance.matrix[np.ix_(own, own)]) * g).sum(axis=-1))
