"""The one order of an ordered category, from those that its files or parts give."""

import graphlib
import heapq
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, TypeAlias

import pyarrow as pa
from pyarrow import types

from fastglm.errors import DataError
from fastglm.expressions import kind_of
from fastglm.expressions.text import composed, nfc

Order: TypeAlias = tuple[Any, ...]
# A column's orders, each with the name of a file that has it.
Orders: TypeAlias = Mapping[Order, str]


def is_ordered(stored: pa.DataType) -> bool:
    """Whether a type is an ordered category. Times and fractions go by their value."""
    return (
        types.is_dictionary(stored)
        and stored.ordered
        and (
            kind_of(stored.value_type) in ("text", "integer", "boolean")
            or stored.value_type == pa.float64()
        )
    )


def order_of(array: pa.Array) -> Order:
    """The values of an ordered dictionary array, used or not, from first to last."""
    entries = composed(array.dictionary).to_pylist()
    return tuple(dict.fromkeys(v for v in entries if v is not None and v == v))


def parquet_orders(reader: Any, leaf: int) -> Iterator[Order]:
    """The orders of a Parquet column of text, from each row group's dictionary page.

    Parquet keeps no order for a category of numbers.
    """
    (name,) = reader.column_paths[leaf]
    notes = reader.schema_arrow.field(name).metadata or {}
    if listed := notes.get(b"_PL_ENUM_VALUES2"):
        yield tuple(map(nfc, _enum_values(listed)))
        return
    for index in range(reader.metadata.num_row_groups):
        group = reader.metadata.row_group(index)
        if group.num_rows and group.column(leaf).has_dictionary_page:
            rows = reader.iter_batches(1, [index], [leaf], use_threads=False)
            if types.is_dictionary((array := next(rows).column(0)).type):
                yield order_of(array)


def _enum_values(listed: bytes) -> Iterator[str]:
    """The values of a Polars `Enum`, each written as its length in bytes, `;`, itself."""
    start = 0
    while start < len(listed):
        first = listed.index(b";", start) + 1
        start = first + int(listed[start : first - 1])
        yield listed[first:start].decode()


def common_order(name: str, orders: Orders) -> Order | None:
    """The order that agrees with all. Values that none puts in order go by value.

    Examples
    --------
    >>> common_order("risk", {("low", "high"): "a", ("low", "medium", "high"): "b"})
    ('low', 'medium', 'high')
    """
    if len(orders) <= 1:
        return next(iter(orders), None) or None
    graph: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    stated: dict[tuple[Any, Any], str] = {}
    for order, file in orders.items():
        for value in order:
            graph.add(value)
        for before, after in pairwise(order):
            graph.add(after, before)
            stated.setdefault((before, after), file)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        steps = [f"{a!r} < {b!r} in {stated[a, b]}" for a, b in pairwise(error.args[1])]
        raise DataError(
            f"The ordered category {name!r} has orders that contradict each other: "
            f"{', '.join(steps[:6])}. Give it the same order throughout."
        ) from None
    ready: list[Any] = []
    common = []
    while graph.is_active():
        for value in graph.get_ready():
            heapq.heappush(ready, value)
        common.append(heapq.heappop(ready))
        graph.done(common[-1])
    return tuple(common) or None
