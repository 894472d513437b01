"""Preconditioned conjugate gradients, for several right sides in the same passes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from fastglm.errors import ConvergenceError
from fastglm.passes.sweep import Job
from fastglm.solve.cholesky import IndefiniteError

MOST_ITERATIONS = 20_000
# A squared residual below this share of the first is rounding.
_CONVERGED = 1e-26
# The preconditioned matrix has eigenvalues near 1. A direction whose curvature is below
# `_FLAT` is rounding in a null space, and one below `-_NEGATIVE` truly curves downward.
_FLAT, _NEGATIVE = 1e-13, 1e-9
# Smaller estimates of the least eigenvalue come from rounding in a null space.
_LEAST_EIGENVALUE = 1e-10

Operator = Callable[[np.ndarray], np.ndarray]


class Iterate(NamedTuple):
    """Approximate solutions `x` of `H x = right`, one in each row.

    `residual` is `right - H x` and `energy` is `x'Hx`. `error` bounds each one's squared
    error in that norm, given `least`, the estimated least eigenvalue of the
    preconditioned `H`.
    """

    x: np.ndarray
    residual: np.ndarray
    energy: np.ndarray
    error: np.ndarray
    least: float


def conjugate_gradients(
    times: Callable[[np.ndarray], Job[np.ndarray]],
    precondition: Operator,
    right: np.ndarray,
    done: Callable[[Iterate], np.ndarray],
    least: float = 1.0,
    hint: np.ndarray | None = None,
    semidefinite: bool = False,
) -> Job[Iterate]:
    """Solve for each row of `right`, sharing the passes, until `done` says so of each.

    Each starts from the best multiple of its row of `hint`, which takes a pass. `least`
    is an earlier estimate of the least eigenvalue. If the matrix is known to be
    `semidefinite`, any downward curvature is taken for rounding.
    """
    x, residual = np.zeros_like(right), right.copy()
    if hint is not None:
        products = yield from times(hint)
        curvature = _dots(hint, products)
        share = _dots(hint, right) / np.where(curvature > 0, curvature, np.inf)
        x, residual = share[:, None] * hint, right - share[:, None] * products
    energy, direction = _dots(x, right), precondition(residual)
    norms = _dots(residual, direction)
    rounding, unsolved = _CONVERGED * norms, norms > 0
    history: list[list[tuple[float, float]]] = [[] for _ in right]
    for _ in range(MOST_ITERATIONS):
        iterate = Iterate(x, residual, energy, np.maximum(norms, 0) / least, least)
        if (unsolved & done(iterate)).any():  # only then is the estimate worth renewing
            least = min([least, *map(_least_eigenvalue, filter(None, history))])
            iterate = iterate._replace(error=np.maximum(norms, 0) / least, least=least)
            unsolved &= ~((energy > 0) & done(iterate))
        unsolved &= norms > rounding
        if not unsolved.any():
            return iterate
        live = slice(None) if unsolved.all() else unsolved  # a slice copies nothing
        products = yield from times(direction[live])
        curvature = _dots(direction[live], products)
        if not semidefinite and (curvature < -_NEGATIVE * norms[live]).any():
            raise IndefiniteError
        flat = curvature <= _FLAT * norms[live]
        share = np.where(flat, 0, norms[live] / np.where(flat, 1, curvature))
        x[live] += share[:, None] * direction[live]
        residual[live] -= share[:, None] * products
        energy[live] += share * norms[live]
        z = precondition(residual[live])
        fresh = _dots(residual[live], z) * ~flat
        ratio, norms[live] = fresh / norms[live], fresh
        direction[live] *= ratio[:, None]
        direction[live] += z
        for at, a, b in zip(np.flatnonzero(unsolved), share, ratio):
            if a > 0 and b > 0:
                history[at].append((a, b))
    raise ConvergenceError(
        "The fit did not converge: the factors are too weakly connected. Absorb fewer of "
        "them, raise the penalty, or raise memory= so that their pairs of levels fit."
    )


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def _least_eigenvalue(history: list[tuple[float, float]]) -> float:
    """The least eigenvalue of the Lanczos matrix that the iteration has built."""
    share, ratio = np.array(history).T
    diagonal = 1 / share + np.r_[0, (ratio / share)[:-1]]
    beside = (np.sqrt(ratio) / share)[:-1]
    return max(
        float(eigvalsh_tridiagonal(diagonal, beside, "i", (0, 0))[0]), _LEAST_EIGENVALUE
    )
