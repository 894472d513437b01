"""The meat of a sandwich: outer products of scores, by row or by cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from fastglm.design.matrix import Design
from fastglm.design.rows import Rows
from fastglm.hashing import mix
from fastglm.kernels.block import Block, product
from fastglm.kernels.cluster_scores import add_by_group, add_outer_products, packed
from fastglm.kernels.groups import RunningSums, partition, scattered, sort_by_code
from fastglm.passes.derivatives import add_curvature, pairs, row_terms, weighted
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import RowMask, Sums, Sweeper, View, combine, views

# A task sums its rows' scores by cluster until the sums take this much, and sends them on.
TABLE_BYTES = 2**25
# The scores that one task of the second stage gathers.
BUCKET_BYTES = 2**24
# Past this many buckets, each is made as large as memory allows, to save tasks.
_MANY_BUCKETS = 256
# The rows scored at a time, so that each bucket gets a record worth sending.
_LEAST_ROWS, _MOST_ROWS = 256, 2**17
# If each of those rows is a new cluster, a table grows by at most this many numbers.
_MOST_NEW_SUMS = 2**23
# Where the pilot has fewer rows than this for each cluster, most clusters lie outside it.
_ROWS_PER_CLUSTER = 3


@dataclass(frozen=True, eq=False)
class Scores:
    """Each row's score: the gradient of its loss by the coefficients.

    With a `projection`, the design's columns are replaced by their combinations in its
    rows, which is how absorbed effects are partialled out.
    """

    predictor: Predictor
    projection: np.ndarray | None = None

    @property
    def width(self) -> int:
        """The number of columns, the constant included."""
        return (
            self.predictor.width
            if self.projection is None
            else 1 + len(self.projection)
        )

    def of(self, view: View) -> tuple[Block, np.ndarray]:
        """The two factors of the scores: the columns, and the loss's weighted gradient."""
        block, terms = row_terms(self.predictor, view)
        gradient = weighted(terms.gradient, view.weight)
        if self.projection is None:
            return block, gradient
        size, none = len(self.projection), block.slots[:0]
        columns = product(block, self.projection[:, : block.width])
        if len(gradient) > 1:  # a global parameter is projected out like an effect
            columns, gradient = (
                columns * gradient[0]
                + self.projection[:, block.width :] @ gradient[1:],
                np.ones((1, block.rows)),
            )
        dense = (columns, np.arange(size), np.zeros(size))
        return Block(*dense, block.codes, none, 0, block.rows, size + 1), gradient

    def add(self, sums: Sums, view: View) -> None:
        """Add the rows' outer products. A repeated row counts once for each repeat."""
        block, gradient = self.of(view)
        once = gradient / view.weights.frequency
        rows = np.array([gradient[a] * once[b] for a, b in pairs(len(gradient))])
        add_curvature(sums, "meat", block, rows, self.predictor.family.predictors)


class _Record(NamedTuple):
    """Clusters' hashes with sums of their scores or, with `columns`, with packed rows."""

    way: int
    keys: np.ndarray
    values: np.ndarray
    columns: np.ndarray | None = None

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self[1:] if isinstance(array, np.ndarray))


def _keys(rows: Rows, way: tuple[int, ...]) -> np.ndarray:
    """The hash of each row's cluster, in one combination of the cluster keys."""
    return reduce(mix, (rows.keys[at, rows.window] for at in way))


@dataclass(frozen=True, eq=False)
class _ClusterShuffle:
    """The two stages that bring each cluster's scores together, for each of the `ways`.

    `partition` sends scores to one of a way's `buckets` by their cluster, and `meat` sums
    the outer products of one bucket. A score has `size` entries. Where a way `packs`,
    its clusters are small and its scores sparse, so rows travel without being summed.
    """

    design: Design
    mask: RowMask | None
    scores: Scores
    ways: tuple[tuple[int, ...], ...]
    packs: tuple[bool, ...]
    buckets: int
    size: int

    def partition(self, items: Iterator[Rows]) -> Iterator[tuple[int, _Record]]:
        family = self.scores.predictor.family
        summed = [way for way, packs in enumerate(self.packs) if not packs]
        tables = {way: RunningSums(self.size) for way in summed}
        rows = max(_MOST_NEW_SUMS // self.size, _LEAST_ROWS) if tables else _MOST_ROWS
        for view in views(items, self.design, family, min(rows, _MOST_ROWS), self.mask):
            block, gradient = self.scores.of(view)
            if block.tabulated:
                block = view.written_out(self.scores.predictor.basis)
            for way, combination in enumerate(self.ways):
                keys = _keys(view.rows, combination)
                if self.packs[way]:
                    indices, starts = partition(keys, self.buckets)
                    arrays = packed(block, gradient[0], indices)
                    yield from self._records(
                        way, starts, scattered(keys, indices), *arrays
                    )
                    continue
                self._add_scores(tables[way], keys, block, gradient)
                if tables[way].sums.nbytes > TABLE_BYTES:
                    yield from self._flush(way, tables[way])
                    tables[way] = RunningSums(self.size)
        for way, table in tables.items():
            yield from self._flush(way, table)

    def _add_scores(
        self, table: RunningSums, keys: np.ndarray, block: Block, gradient: np.ndarray
    ) -> None:
        """A linear predictor's score has every column, an auxiliary parameter's only one."""
        clusters = table.rows_of(keys)
        constant = block._replace(dense=block.dense[:0], slots=block.slots[:0])
        predictors, start = self.scores.predictor.family.predictors, 0
        for at, row in enumerate(gradient):
            columns, width = (block, block.width) if at < predictors else (constant, 1)
            add_by_group(columns, row, clusters, table.sums, start)
            start += width

    def _flush(self, way: int, table: RunningSums) -> Iterator[tuple[int, _Record]]:
        indices, starts = partition(table.keys, self.buckets)
        arrays = (scattered(array, indices) for array in (table.keys, table.sums))
        return self._records(way, starts, *arrays)

    def _records(
        self, way: int, starts: np.ndarray, *arrays: np.ndarray
    ) -> Iterator[tuple[int, _Record]]:
        for bucket, (start, stop) in enumerate(pairwise(starts.tolist())):
            if start < stop:
                record = _Record(way, *(array[start:stop] for array in arrays))
                yield way * self.buckets + bucket, record

    def meat(self, records: list[_Record]) -> list[Sums]:
        if not records:
            return [Sums()]
        way = records[0].way
        table = RunningSums(0 if self.packs[way] else self.size)
        if self.packs[way]:
            keys, values, columns = map(np.concatenate, list(zip(*records))[1:])
            indices, starts = sort_by_code(table.rows_of(keys), len(table))
            order = scattered(np.arange(len(keys), dtype=np.uint32), indices)
            half = np.zeros((self.size, self.size))
            add_outer_products(
                values, columns, order, starts, self.design.leading, half
            )
            meat = half + half.T - np.diag(half.diagonal())
        else:
            for record in records:
                clusters = table.rows_of(record.keys)  # distinct within a record
                table.sums[clusters] += record.values
            meat = table.sums.T @ table.sums
        return [Sums({f"meat {way}": meat, f"count {way}": len(table)})]


class Way(NamedTuple):
    """The meat from clustering by the combination of some keys, and the clusters' count."""

    keys: tuple[int, ...]
    meat: np.ndarray
    clusters: int


def cluster_meats(
    sweeper: Sweeper, scores: Scores, sample: Rows, rows: int
) -> list[Way]:
    """The meat of each combination of the cluster keys, in one pass.

    `sample`, the pilot of all the `rows`, only chooses how the scores travel.
    """
    design, family = sweeper.design, scores.predictor.family
    count = len(design.layout.inputs.clusters)
    ways = tuple(w for n in range(count) for w in combinations(range(count), n + 1))
    auxiliary = family.auxiliary if scores.projection is None else 0
    size = family.predictors * scores.width + auxiliary
    sparse = scores.projection is None and design.leading < design.width == size
    packs, most = [], 0.0
    for way in ways:
        seen = len(np.unique(_keys(sample, way)))
        many = 8 * seen * size > TABLE_BYTES or seen > len(sample) / _ROWS_PER_CLUSTER
        packs.append(sparse and many)
        width = design.leading + len(design.products) if packs[-1] else size
        most = max(most, 8 * width * (rows if many else seen))
    store, label = sweeper.store, sweeper.begin()
    buckets = int(most // BUCKET_BYTES) + 1
    if buckets > _MANY_BUCKETS:
        buckets = max(_MANY_BUCKETS, int(4 * most // store.working_bytes))
    job = _ClusterShuffle(
        design, sweeper.mask, scores, ways, tuple(packs), buckets, size
    )
    (sums,) = store.shuffle(
        job.partition, buckets * len(ways), job.meat, combine, label
    )
    return [
        Way(w, sums[f"meat {at}"], sums[f"count {at}"]) for at, w in enumerate(ways)
    ]
