"""An approximate inverse of `X'WX`, from its diagonal and its dense border."""

from typing import NamedTuple

import numpy as np

from fastglm.design.matrix import Design
from fastglm.passes.derivatives import pairs
from fastglm.passes.sweep import Sums
from fastglm.solve.cholesky import Cholesky, factorise

# A dense column that the largest factor explains to within this share is left out.
_EXPLAINED = 1e-11
# A diagonal entry below this has underflowed, and has no inverse worth the name.
_UNDERFLOW = 1e-200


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
        inverse = np.divide(
            wanted, diagonal, out=0 * diagonal, where=diagonal > _UNDERFLOW
        )
        corner = (border[:leading] + np.diag(ridge[:leading])) * wanted[:leading, None]
        loadings = border[largest] * inverse[largest, None]
        schur = corner - border[largest].T @ loadings
        dense = factorise(schur, _EXPLAINED * corner.diagonal())
        return _Part(own, diagonal, inverse, loadings, dense)

    def __call__(self, residuals: np.ndarray) -> np.ndarray:
        """The approximate solution for each row, with zeros where it is not wanted."""
        residuals, leading = residuals * self._wanted, self._leading
        out = residuals / self._auxiliary
        for own, diagonal, inverse, loadings, dense in self._parts:
            r = residuals[:, own]
            z = r * inverse
            for span in self._others:
                if total := diagonal[span].sum():
                    z[:, span] -= r[:, span].sum(axis=1, keepdims=True) / total
            z[:, :leading] = dense.solve(
                r[:, :leading] - r[:, self._largest] @ loadings
            )
            z[:, self._largest] -= z[:, :leading] @ loadings.T
            out[:, own] = z
        return out
