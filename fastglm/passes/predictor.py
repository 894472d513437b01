"""Coefficients in working columns, which give each row its linear predictors."""

from dataclasses import dataclass

import numpy as np

from fastglm.design.basis import Basis
from fastglm.families import Family
from fastglm.kernels.block import Block, product


@dataclass(frozen=True, eq=False)
class Predictor:
    """`coefficients` has a row for each predictor, and a column for each of a block's.

    A separated fit lies infinitely far along each of the `limits`, the first farthest.
    """

    family: Family
    basis: Basis
    coefficients: np.ndarray
    auxiliary: np.ndarray
    limits: tuple[np.ndarray, ...] = ()

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.coefficients.shape[1]

    def eta(self, block: Block, offset: np.ndarray | None) -> np.ndarray:
        """The linear predictors of a block in working columns."""
        eta = product(block, self.coefficients)
        if offset is not None:
            eta += offset
        return self.pushed(eta, block)

    def pushed(self, eta: np.ndarray, block: Block) -> np.ndarray:
        """Predictors taken to the limits."""
        for limit in self.limits:
            eta = self.family.push(eta, product(block, limit))
        return eta
