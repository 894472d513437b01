"""The meat of a sandwich: outer products of scores, by row or by cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from fastglm.design.matrix import Design
from fastglm.design.rows import Rows
from fastglm.engine import Scan
from fastglm.hashing import mix
from fastglm.kernels.block import Block, product
from fastglm.kernels.groups import (
    Groups,
    add_by_group,
    add_outer_products,
    grouped,
    packed,
)
from fastglm.passes.derivatives import add_curvature, pairs, row_terms, weighted
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sums, Sweeper, View, combine, views

# A part sums its clusters' scores itself while they take no more than this.
TABLE_BYTES = 2**25
BUCKET_BYTES = 2**24
_DEAL_ROWS = 2**17


@dataclass(frozen=True, eq=False)
class Scores:
    """Each row's score. With a `projection`, the columns are the block times its rows."""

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
        """The columns, and the weighted slope by each parameter of the family."""
        block, terms = row_terms(self.predictor, view)
        slopes = weighted(terms.gradient, view.weight)
        if self.projection is None:
            return block, slopes
        size, none = len(self.projection), block.slots[:0]
        columns = product(block, self.projection[:, : block.width])
        if len(slopes) > 1:  # a global parameter is projected out like an effect
            columns, slopes = (
                columns * slopes[0] + self.projection[:, block.width :] @ slopes[1:],
                np.ones((1, block.rows)),
            )
        dense = (columns, np.arange(size), np.zeros(size))
        return Block(*dense, block.codes, none, 0, block.rows, size + 1), slopes

    def add(self, sums: Sums, view: View) -> None:
        """Add the rows' outer products. A repeated row counts once for each repeat."""
        block, slopes = self.of(view)
        once = slopes / view.weights.frequency
        rows = np.array([slopes[a] * once[b] for a, b in pairs(len(slopes))])
        add_curvature(sums, "meat", block, rows, self.predictor.family.predictors)


class Record(NamedTuple):
    """Keys with their scores: whole vectors, or rows packed with their sparse `columns`."""

    way: int
    keys: np.ndarray
    values: np.ndarray
    columns: np.ndarray | None = None

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self[1:] if isinstance(array, np.ndarray))


class _Table:
    """Running sums of score vectors by key."""

    def __init__(self, size: int) -> None:
        self.groups, self._sums = Groups(), np.zeros((0, size))

    @property
    def sums(self) -> np.ndarray:
        return self._sums[: self.groups.count]

    def number(self, keys: np.ndarray) -> np.ndarray:
        numbers = self.groups.number(keys)
        if self.groups.count > len(self._sums):
            old, size = self._sums, max(self.groups.count, 2 * len(self._sums))
            self._sums = np.zeros((size, old.shape[1]))
            self._sums[: len(old)] = old
        return numbers

    def add(self, keys: np.ndarray, block: Block, slopes: np.ndarray, k: int) -> None:
        numbers = self.number(keys)
        constant = block._replace(dense=block.dense[:0], slots=block.slots[:0])
        for a, slope in enumerate(slopes):
            at = min(a, k) * block.width + max(a - k, 0)
            add_by_group(block if a < k else constant, slope, numbers, self._sums, at)


def _keys(rows: Rows, way: tuple[int, ...]) -> np.ndarray:
    return reduce(mix, (rows.keys[at, rows.window] for at in way))


@dataclass(frozen=True, eq=False)
class _Clusters:
    """Each of the `ways` to cluster has `buckets` buckets, and says if it packs rows."""

    design: Design
    scores: Scores
    ways: tuple[tuple[int, ...], ...]
    packs: tuple[bool, ...]
    buckets: int
    size: int

    def _order(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The high bits choose the bucket, since the low ones address hash tables.
        high = (keys >> np.uint64(32)) * np.uint64(self.buckets) >> np.uint64(32)
        return grouped(high.astype(np.uint32), self.buckets)

    def _records(
        self, way: int, starts: np.ndarray, *arrays: np.ndarray
    ) -> Iterator[tuple[int, Record]]:
        for bucket, (a, b) in enumerate(pairwise(starts.tolist())):
            if a < b:
                yield (
                    way * self.buckets + bucket,
                    Record(way, *(x[a:b] for x in arrays)),
                )

    def _flush(self, way: int, table: _Table) -> Iterator[tuple[int, Record]]:
        indices, starts = self._order(table.groups.keys)
        arrays = (_placed(x, indices) for x in (table.groups.keys, table.sums))
        return self._records(way, starts, *arrays)

    def deal(self, items: Iterator[Rows]) -> Iterator[tuple[int, Record]]:
        family = self.scores.predictor.family
        tables = {
            at: _Table(self.size) for at, packs in enumerate(self.packs) if not packs
        }
        size = (
            _DEAL_ROWS if not tables else min(_DEAL_ROWS, max(2**23 // self.size, 256))
        )
        for view in views(items, self.design, family, size):
            block, slopes = self.scores.of(view)
            for at, way in enumerate(self.ways):
                keys = _keys(view.rows, way)
                if self.packs[at]:
                    indices, starts = self._order(keys)
                    rows = packed(block, slopes[0], indices)
                    yield from self._records(at, starts, _placed(keys, indices), *rows)
                    continue
                tables[at].add(keys, block, slopes, family.predictors)
                if tables[at].sums.nbytes > TABLE_BYTES:
                    yield from self._flush(at, tables[at])
                    tables[at] = _Table(self.size)
        for at, table in tables.items():
            yield from self._flush(at, table)

    def bucket(self, records: list[Record]) -> list[Sums]:
        if not records:
            return [Sums()]
        way, table = (
            records[0].way,
            _Table(0 if self.packs[records[0].way] else self.size),
        )
        if self.packs[way]:
            keys, values, columns = map(np.concatenate, list(zip(*records))[1:])
            indices, starts = grouped(table.number(keys), table.groups.count)
            order = _placed(np.arange(len(keys), dtype=np.uint32), indices)
            half = np.zeros((self.size, self.size))
            add_outer_products(
                values, columns, order, starts, self.design.leading, half
            )
            meat = half + half.T - np.diag(half.diagonal())
        else:
            for record in records:
                numbers = table.number(record.keys)  # distinct within a record
                table.sums[numbers] += record.values
            meat = table.sums.T @ table.sums
        return [Sums({f"meat {way}": meat, f"count {way}": table.groups.count})]


def _placed(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    out = np.empty_like(array)
    out[indices] = array
    return out


class Way(NamedTuple):
    """The meat from clustering by the combination of some keys, and the clusters' count."""

    keys: tuple[int, ...]
    meat: np.ndarray
    clusters: int


def cluster_meats(
    sweeper: Sweeper, scores: Scores, sample: Rows, rows: int
) -> list[Way]:
    """The meat of each combination of the cluster keys, in one pass.

    The `sample` of the `rows` tells whether clusters are few enough to sum in each part.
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
        many = 8 * seen * size > TABLE_BYTES or seen > len(sample) / 3
        packs.append(sparse and many)
        width = design.leading + len(design.products) if packs[-1] else size
        most = max(most, 8 * width * (rows if many else seen))
    store, label = sweeper.store, sweeper.begin()
    buckets = int(most // BUCKET_BYTES) + 1
    if isinstance(store, Scan) and buckets > 256:  # fewer and larger, if memory allows
        buckets = max(256, int(4 * most // store.working_bytes))
    job = _Clusters(design, scores, ways, tuple(packs), buckets, size)
    (sums,) = store.shuffle(job.deal, buckets * len(ways), job.bucket, combine, label)
    return [
        Way(w, sums[f"meat {at}"], sums[f"count {at}"]) for at, w in enumerate(ways)
    ]
