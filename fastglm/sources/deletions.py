"""The rows of a data file that its table has deleted without rewriting the file."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

Mask = npt.NDArray[np.bool_]


@dataclass(frozen=True)
class Deletions:
    """A bit for each row from the row `first` on, set if that row is deleted.

    The rows past the last bit are live.
    """

    first: int
    bits: bytes = field(repr=False)

    @classmethod
    def of(cls, deleted: Mask, first: int = 0) -> "Deletions":
        """The deletions that a mask of the rows from `first` on marks."""
        return cls(first, np.packbits(deleted).tobytes())

    def including(self, positions: npt.NDArray[np.int64], rows: int) -> "Deletions":
        """These deletions in a whole file of `rows` rows, and those at `positions`."""
        deleted = ~self.live(0, rows)
        deleted[positions] = True
        return Deletions.of(deleted)

    def within(self, start: int, rows: int) -> "Deletions | None":
        """The deletions among `rows` rows from `start`, or None if there are none."""
        deleted = ~self.live(start, rows)
        return Deletions.of(deleted, start) if deleted.any() else None

    def live(self, start: int, rows: int) -> Mask:
        """Which of `rows` rows from `start` are not deleted."""
        byte, bit = divmod(start - self.first, 8)
        packed = np.frombuffer(self.bits, np.uint8)[byte : byte + (bit + rows + 7) // 8]
        deleted = np.unpackbits(packed)[bit : bit + rows]
        live = np.ones(rows, bool)
        live[: len(deleted)] = deleted == 0
        return live

    def live_rows(self, start: int, rows: int) -> int:
        """How many of `rows` rows from `start` are not deleted."""
        return int(np.count_nonzero(self.live(start, rows)))


NO_DELETIONS = Deletions(0, b"")
