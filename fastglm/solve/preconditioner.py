"""Approximate inverses of `X'WX`, from its diagonal, its dense border and its graph."""

from typing import NamedTuple

import numpy as np

from fastglm.design.matrix import Design
from fastglm.passes.derivatives import pairs
from fastglm.passes.sweep import Sums
from fastglm.solve.cholesky import Cholesky, factorise
from fastglm.solve.elimination import Elimination
from fastglm.solve.reduced_system import EXPLAINED, reciprocals

# As a preconditioner, the graph's system is solved to this share of the solution's energy.
_GRAPH_ERROR = 1e-8


class _Part(NamedTuple):
    """One predictor's share. `loadings` regress the dense columns on the largest factor."""

    parameters: slice
    diagonal: np.ndarray
    inverse_diagonal: np.ndarray
    loadings: np.ndarray
    dense: Cholesky


class Preconditioner:
    """Approximates the inverse of `X'WX + diag(ridge)` on the `wanted` parameters.

    It is exact for the constant, the dense columns and the largest factor together, since
    that factor's block is diagonal. Other columns get their diagonal, less each factor's
    overlap with the constant. `border` is the result of `CrossProducts.border`.
    """

    def __init__(
        self, design: Design, border: Sums, wanted: np.ndarray, ridge: np.ndarray
    ) -> None:
        self._wanted, self._leading = wanted, design.leading
        predictors, auxiliary = divmod(len(wanted), design.width)
        factors = [p for p in design.products if p.indicator and wanted[p.span].any()]
        self._largest = slice(0, 0)
        if factors:
            self._largest = max(factors, key=lambda p: p.size).span
        self._others = [
            p.span
            for p in factors
            if p.span != self._largest and wanted[0] and wanted[p.span].all()
        ]
        self._parts = []
        for a in range(predictors):
            own = slice(a * design.width, (a + 1) * design.width)
            at, gram = pairs(a + 1).index((a, a)), border["expected"]
            part = self._part(own, gram.diagonal(at), gram.border(at), ridge[own])
            self._parts.append(part)
        self._auxiliary = border["expected border"][-1, 0] if auxiliary else 1.0

    def _part(
        self, own: slice, diagonal: np.ndarray, border: np.ndarray, ridge: np.ndarray
    ) -> _Part:
        wanted, leading, largest = self._wanted[own], self._leading, self._largest
        diagonal, border = diagonal + ridge, border * wanted[:leading]
        inverse = reciprocals(diagonal * wanted)
        corner = (border[:leading] + np.diag(ridge[:leading])) * wanted[:leading, None]
        loadings = border[largest] * inverse[largest, None]
        schur = corner - border[largest].T @ loadings
        dense = factorise(schur, EXPLAINED * corner.diagonal())
        return _Part(own, diagonal, inverse, loadings, dense)

    def __call__(self, residuals: np.ndarray) -> np.ndarray:
        """The approximate solution for each row, with zeros where it is not wanted."""
        residuals, leading = residuals * self._wanted, self._leading
        out = residuals / self._auxiliary
        for own, diagonal, inverse, loadings, dense in self._parts:
            r = residuals[:, own]
            z = _by_diagonal(r, diagonal, inverse, self._others)
            z[:, :leading] = dense.solve(
                r[:, :leading] - r[:, self._largest] @ loadings
            )
            z[:, self._largest] -= z[:, :leading] @ loadings.T
            out[:, own] = z
        return out


class GraphPreconditioner:
    """The same for a model with absorbed effects, given the `elimination` of its graph.

    It is exact for the constant, the dense columns and the graph's products together.
    """

    def __init__(
        self,
        design: Design,
        border: Sums,
        wanted: np.ndarray,
        ridge: np.ndarray,
        elimination: Elimination,
    ) -> None:
        self._wanted, self._elimination = wanted, elimination
        self._own = own = slice(design.width)
        self._diagonal = border["expected"].diagonal() + ridge[own]
        outside = wanted[own] & ~elimination.columns
        self._inverse = reciprocals(self._diagonal * outside)
        self._others = [
            p.span
            for p in design.products
            if p.indicator and wanted[0] and outside[p.span].all()
        ]
        has_auxiliary = len(wanted) > design.width
        self._auxiliary = border["expected border"][-1, 0] if has_auxiliary else 1.0

    def __call__(self, residuals: np.ndarray) -> np.ndarray:
        """The approximate solution for each row, with zeros where it is not wanted."""
        residuals = residuals * self._wanted
        out, own = residuals / self._auxiliary, residuals[:, self._own]
        found = self._elimination.solve(
            own, lambda iterate: iterate.error <= _GRAPH_ERROR * iterate.energy
        )
        rest = _by_diagonal(own, self._diagonal, self._inverse, self._others)
        out[:, self._own] = found.x + rest
        return out


def _by_diagonal(
    right: np.ndarray, diagonal: np.ndarray, inverse: np.ndarray, factors: list[slice]
) -> np.ndarray:
    """Each row over the diagonal, less the overlap of these factors with the constant."""
    out = right * inverse
    for span in factors:
        if total := diagonal[span].sum():
            out[:, span] -= right[:, span].sum(axis=1, keepdims=True) / total
    return out
