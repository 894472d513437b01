"""The working columns, in which sums of products keep their digits."""

from dataclasses import dataclass, field

import numpy as np

from fastglm.kernels.block import Block, product


@dataclass(frozen=True, eq=False)
class Basis:
    """Dense columns less their `centre`, and a few of them less earlier columns too.

    Working column `targets[i]` is the centred block times `mixes[i]`. Each column only
    loses multiples of earlier ones, so every leading set of columns keeps its span.
    """

    centre: np.ndarray
    targets: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    mixes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    def apply(self, block: Block) -> Block:
        """The block in working columns."""
        block = block._replace(centre=self.centre)
        if not len(self.targets):
            return block
        window = slice(block.start, block.stop)
        dense, centre = block.dense.copy(), self.centre.copy()
        dense[self.targets - 1] = len(block.numbers) + np.arange(len(self.targets))
        centre[self.targets - 1] = 0
        numbers = np.vstack([block.numbers[:, window], product(block, self.mixes)])
        codes = block.codes[:, window].copy()
        return Block(
            numbers, dense, centre, codes, block.slots, 0, block.rows, block.width
        )

    def _centred(self, working: np.ndarray) -> np.ndarray:
        out = working.copy()
        if len(self.targets):
            out[..., self.targets] = 0
            out += working[..., self.targets] @ self.mixes
        return out

    def refined(self, targets: np.ndarray, mixes: np.ndarray) -> "Basis":
        """The basis in which `targets` become these mixes of the working columns."""
        rows = dict(zip(self.targets, self.mixes))
        rows.update(zip(targets, self._centred(mixes)))
        return Basis(self.centre, np.array(list(rows)), np.array(list(rows.values())))

    def to_plain(self, working: np.ndarray) -> np.ndarray:
        """Coefficients of the columns as the formula has them, along the last axis."""
        out = self._centred(working)
        out[..., 0] -= out[..., 1 : 1 + len(self.centre)] @ self.centre
        return out

    def to_working(self, plain: np.ndarray) -> np.ndarray:
        """The inverse of `to_plain`."""
        out = plain.copy()
        out[..., 0] += out[..., 1 : 1 + len(self.centre)] @ self.centre
        if len(self.targets):
            own = out[..., self.targets] @ np.linalg.inv(self.mixes[:, self.targets])
            out -= own @ self.mixes
            out[..., self.targets] = own
        return out
