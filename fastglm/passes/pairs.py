"""The products of different sparse columns, summed only for the pairs that rows have.

For two factors these are the weighted edges of a bipartite graph: a level of one is
joined to a level of the other if some row has both. With `Gram`'s diagonal and border,
they complete `X'WX` as a sparse matrix.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fastglm.design.matrix import Design, Product
from fastglm.design.pair_plan import PairRequest
from fastglm.kernels.block import Block
from fastglm.kernels.edges import add_by_code, add_by_pair, pair_keys
from fastglm.kernels.groups import RunningSums
from fastglm.passes.cross_products import CrossProducts
from fastglm.passes.sweep import Job, Sums, View, ask

__all__ = [
    "Graph",
    "PairBlock",
    "PairRequest",
    "SparseArray",
    "add_pairs",
    "sum_graph",
    "take_pairs",
]

# SciPy's sparse array, which is imported only when a fit needs one.
SparseArray = Any


class PairSums:
    """The sums for two runs of columns, which begin at the two `starts`.

    They are a full table or, where the runs share their codes, only its diagonal.
    """

    def __init__(self, starts: tuple[int, int], shape: tuple[int, ...]) -> None:
        self.starts, self.values = starts, np.zeros(shape)

    def add(self, left: np.ndarray, right: np.ndarray, weights: np.ndarray) -> None:
        """Add some rows, given their codes in each run."""
        if self.values.ndim == 1:
            add_by_code(left, weights, self.values)
        else:
            add_by_pair(left, right, weights, self.values)

    def __add__(self, other: "PairSums") -> "PairSums":
        both = PairSums(self.starts, (0,))
        both.values = self.values + other.values
        return both

    def __sizeof__(self) -> int:
        return self.values.nbytes

    def matrix(self) -> np.ndarray | SparseArray:
        """The block of `X'WX`."""
        from scipy import sparse

        if self.values.ndim == 1:
            return sparse.diags_array(self.values, format="csr")
        return self.values


class HashedPairSums:
    """The same, for only the pairs that occur. Past `most` of them, it is `abandoned`."""

    def __init__(
        self, starts: tuple[int, int], shape: tuple[int, int], most: int
    ) -> None:
        self.starts, self.shape, self.most = starts, shape, most
        self._table: RunningSums | None = RunningSums(1)
        self._pooled: SparseArray = None

    @property
    def abandoned(self) -> bool:
        """Whether the pairs proved too many."""
        return self._table is None and self._pooled is None

    def add(self, left: np.ndarray, right: np.ndarray, weights: np.ndarray) -> None:
        """Add some rows, given their codes in each run."""
        if self._table is not None:
            rows = self._table.rows_of(pair_keys(left, right))
            add_by_code(rows, weights, self._table.sums.reshape(-1))
            if len(self._table) > self.most:
                self._table = None

    def __add__(self, other: "HashedPairSums") -> "HashedPairSums":
        both = HashedPairSums(self.starts, self.shape, self.most)
        both._table = None
        if not (self.abandoned or other.abandoned):
            pooled = self.matrix() + other.matrix()
            both._pooled = pooled if pooled.nnz <= self.most else None
        return both

    def __sizeof__(self) -> int:
        if self._table is not None:
            return 32 * len(self._table)
        return 0 if self.abandoned else 12 * self._pooled.nnz

    def matrix(self) -> SparseArray:
        """The block of `X'WX`."""
        from scipy import sparse

        if self._table is None:
            return self._pooled
        keys = self._table.keys
        codes = (keys >> np.uint64(32)).astype(np.int32), keys.astype(np.int32)
        return sparse.csr_array((self._table.sums[:, 0], codes), self.shape)


class _Run(NamedTuple):
    """A slot of a block: the columns that it can reach, and each row's entry there.

    `factors` is empty for a named term. Otherwise, runs of the same have the same codes.
    """

    start: int
    size: int
    factors: tuple[int, ...]
    codes: np.ndarray
    values: np.ndarray | None


def _runs(design: Design, block: Block, starts: tuple[int, ...]) -> list[_Run]:
    """The slots of these products: absorbed ones first, and then the longest."""
    runs, window = [], slice(block.start, block.stop)
    for product in (p for p in design.products if p.start in starts):
        for codes, start, row in block.slots.tolist():
            if product.start <= start < product.span.stop:
                size = product.span.stop - start
                runs.append(
                    _Run(
                        start,
                        size if product.local else min(size, product.cells),
                        () if product.piece else product.factors,
                        block.codes[codes, window],
                        None if row < 0 else block.numbers[row, window],
                    )
                )
    return sorted(runs, key=lambda run: (not run.factors, -run.size, run.factors))


def add_pairs(
    sums: Sums, design: Design, block: Block, weights: np.ndarray, request: PairRequest
) -> None:
    """Add the products of each two slots that are requested, with a weight for each row."""
    runs = _runs(design, block, request.starts)
    for at, (a, b) in enumerate(combinations(runs, 2)):
        name, starts, shape = f"pairs {at}", (a.start, b.start), (a.size, b.size)
        if name not in sums:
            if a.factors and a.factors == b.factors:
                sums[name] = PairSums(starts, (a.size,))
            elif a.size * b.size <= request.most_cells:
                sums[name] = PairSums(starts, shape)
            else:
                sums[name] = HashedPairSums(starts, shape, request.most_pairs)
        products = weights
        for values in (a.values, b.values):
            products = products if values is None else products * values
        sums[name].add(a.codes, b.codes, np.ascontiguousarray(products))


class PairBlock(NamedTuple):
    """A block of `X'WX` off its diagonal, with its first row and column.

    Its transpose is not listed. Blocks may overlap, and then they add.
    """

    row: int
    column: int
    matrix: np.ndarray | SparseArray


def take_pairs(sums: Sums) -> list[PairBlock | None]:
    """Remove from `sums` what `add_pairs` summed. None stands for an abandoned block."""
    tables = [sums.pop(name) for name in list(sums) if name.startswith("pairs ")]
    return [
        None
        if isinstance(table, HashedPairSums) and table.abandoned
        else PairBlock(table.starts[0], table.starts[1], table.matrix())
        for table in tables
    ]


class Graph(NamedTuple):
    """All the `blocks` among some sparse `products`: those of a `request` that had room."""

    request: PairRequest
    products: list[Product]
    blocks: list[PairBlock]


@dataclass(frozen=True, eq=False)
class _Pairs:
    products: CrossProducts
    request: PairRequest

    def add(self, sums: Sums, view: View) -> None:
        block = view.written_out(self.products.basis)
        weights = self.products.weights.of(view)[0]
        add_pairs(sums, view.design, block, weights, self.request)


def sum_graph(products: CrossProducts, request: PairRequest) -> Job[Graph]:
    """The graph of a request, in one pass unless it has a single product.

    Where two products have too many pairs, the smaller is left out.
    """
    chosen = [p for p in products.design.products if p.start in request.starts]
    if len(chosen) == 1:
        return Graph(request, chosen, [])
    sums = yield from ask(_Pairs(products, request))
    lost = [
        table.starts[1]
        for table in sums.values()
        if isinstance(table, HashedPairSums) and table.abandoned
    ]
    dropped = [p for p in chosen if _holds([p], *lost)]
    blocks = [
        block
        for block in take_pairs(sums)
        if block and not _holds(dropped, block.row, block.column)
    ]
    return Graph(request, [p for p in chosen if p not in dropped], blocks)


def _holds(products: list[Product], *columns: int) -> bool:
    return any(p.start <= at < p.span.stop for p in products for at in columns)
