"""Coefficients in working columns, which give each row its linear predictors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastglm.design.basis import Basis
from fastglm.families import Family
from fastglm.families.base import RECESSION_THRESHOLD
from fastglm.kernels.block import Block, product


@dataclass(frozen=True, eq=False)
class Predictor:
    """`coefficients` has a row for each predictor, and a column for each of a block's.

    A separated fit lies infinitely far along each direction of `recession`, the first farthest.
    """

    family: Family
    basis: Basis
    coefficients: np.ndarray
    auxiliary: np.ndarray
    recession: tuple[np.ndarray, ...] = ()

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.coefficients.shape[1]

    def eta(self, block: Block, offset: np.ndarray | None) -> np.ndarray:
        """The linear predictors of a block in working columns."""
        eta = product(block, self.coefficients)
        if offset is not None:
            eta += offset
        return self.at_limit(eta, block)

    def at_limit(self, eta: np.ndarray, block: Block) -> np.ndarray:
        """Predictors taken to the limits. Few rows get there, so only those are touched."""
        for limit, columns in zip(self.recession, self._limit_columns):
            move = product(_reaching(block, columns), limit)
            if len(eta) > 1:
                eta = self.family.at_limit(eta, move)
            elif len(rows := np.flatnonzero(np.abs(move[0]) > RECESSION_THRESHOLD)):
                eta = eta.copy()
                eta[:, rows] = self.family.at_limit(eta[:, rows], move[:, rows])
        return eta

    @cached_property
    def _limit_columns(self) -> list[np.ndarray]:
        return [np.flatnonzero(limit.any(axis=0)) for limit in self.recession]


def _reaching(block: Block, columns: np.ndarray) -> Block:
    """The block without the slots that reach none of these columns, in ascending order."""
    firsts = np.searchsorted(columns, block.slots[:, 1])
    stops = np.searchsorted(columns, block.slot_stops())
    return block._replace(slots=block.slots[firsts < stops])
