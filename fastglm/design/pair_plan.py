"""Which products of sparse columns a fit with absorbed effects sums, pair by pair."""

from typing import NamedTuple


class PairRequest(NamedTuple):
    """Which pairs to sum: those among the products whose first columns are `starts`.

    Two products get a full table if it has at most `most_cells` cells. Otherwise their
    pairs are hashed, and given up if there are more than `most_pairs`.
    """

    starts: tuple[int, ...] = ()
    most_cells: int = 2**20
    most_pairs: int = 2**62


class PairPlan(NamedTuple):
    """The pairs that are summed at `first`, and the `fullest` set that memory allows.

    A solver turns to the second if the first leaves it slow. Neither changes a result.
    `budget` is the bytes that the fit may use.
    """

    first: PairRequest
    fullest: PairRequest
    budget: float
