"""How one process's memory is shared among readers, the sample and the cache."""

from typing import NamedTuple

from fastglm.sources import Source

MB = 2**20
# Arrow holds a page and a dictionary for each column that a reader has open.
COLUMN_BYTES = 2 * MB
# For a reader's batches and their copies. Below the least, Python's cost dominates.
LEAST_BATCH_BYTES, MOST_BATCH_BYTES = 24 * MB, 128 * MB
READERS_SHARE = 0.55
SAMPLE_SHARE, MOST_SAMPLE_BYTES = 0.12, 256 * MB


class Shares(NamedTuple):
    """The readers that may run at once, and the bytes for each one's batches, for the
    driver's sample and for the cache.
    """

    readers: int
    batches: int
    sample: int
    cache: int


def divide(budget: int, threads: int, source: Source) -> Shares:
    """The shares of a budget. None is more than the source could fill."""
    columns = max(len(source.kinds), 1)
    sizes = [8 * columns * (chunk.rows or 2**40) for chunk in source.chunks]
    buffers = min(COLUMN_BYTES * columns, 2 * max(sizes))
    least = buffers + min(LEAST_BATCH_BYTES, 4 * max(sizes))
    readers = max(min(threads, len(sizes), int(1.1 * budget / least)), 1)
    batches = READERS_SHARE * budget / readers - buffers
    batches = int(min(max(batches, LEAST_BATCH_BYTES), MOST_BATCH_BYTES))
    sample = int(min(SAMPLE_SHARE * budget, MOST_SAMPLE_BYTES))
    reading = readers * (buffers + min(batches, 4 * max(sizes)))
    cache = budget - reading - min(2 * sample, sum(sizes))
    return Shares(readers, batches, sample, max(cache, 0))
