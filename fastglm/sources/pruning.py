"""Which files or row groups a filter can skip, from what is known without reading."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastglm.expressions import Call, Column, Expr, Literal, columns, selects
from fastglm.expressions.arrays import Mask, valid, values
from fastglm.expressions.tree import MIRRORED


class Bounds(NamedTuple):
    """A column's extremes in each unit, null if unknown.

    Where `complete`, no value is missing. Statistics ignore NaN, so floats never are.
    """

    low: pa.Array
    high: pa.Array
    complete: Mask


def survivors(
    filters: Sequence[Expr],
    units: int,
    constants: Mapping[str, pa.Array],
    bounds: Mapping[str, Bounds],
) -> Mask:
    """Whether each unit may hold a row that passes; `constants` have a value a unit."""

    def judge(test: Expr) -> tuple[Mask, Mask]:
        """Where some row may pass, and where every row must."""
        used = columns(test)
        if used and all(name in constants for name in used):
            passes = _passes(test, {name: constants[name] for name in used})
            # In a filter, a comparison with null is false, but a bare null stays null.
            fails = _passes(Call("not", (test,)), {n: constants[n] for n in used})
            return passes | ~fails, passes
        if isinstance(test, Call) and test.name == "not":
            may, must = judge(test.args[0])
            return ~must, ~may
        if isinstance(test, Call) and test.name in ("and", "or"):
            join = np.logical_and if test.name == "and" else np.logical_or
            mays, musts = zip(*map(judge, test.args), strict=True)
            return join.reduce(mays), join.reduce(musts)
        return _by_bounds(test, bounds) or (np.ones(units, bool), np.zeros(units, bool))

    return np.logical_and.reduce(
        [np.ones(units, bool), *(judge(t)[0] for t in filters)]
    )


def _passes(test: Expr, arrays: Mapping[str, pa.Array]) -> Mask:
    table = pa.RecordBatch.from_arrays(list(arrays.values()), names=list(arrays))
    return values(selects(test, table))


def _by_bounds(test: Expr, bounds: Mapping[str, Bounds]) -> tuple[Mask, Mask] | None:
    """The verdict on a column compared with a constant, by the filter's own rules."""
    if not isinstance(test, Call) or test.name not in (*MIRRORED, "in"):
        return None
    symbol, (column, constant) = test.name, test.args
    if not columns(column) and symbol != "in":
        symbol, column, constant = MIRRORED[symbol], constant, column
    if not isinstance(column, Column) or columns(constant) or column.name not in bounds:
        return None
    low, high, complete = bounds[column.name]
    known = valid(low) & valid(high)

    def holds(end: pa.Array, symbol: str, value: Expr) -> Mask:
        return _passes(Call(symbol, (Column("end"), value)), {"end": end})

    def spans(value: Expr) -> Mask:
        return holds(low, "<=", value) & holds(high, ">=", value)

    must = np.zeros(len(known), bool)
    if symbol == "in":
        assert isinstance(constant, Literal)
        may = np.logical_or.reduce([must, *(spans(Literal(v)) for v in constant.value)])
    else:
        ends = holds(low, symbol, constant), holds(high, symbol, constant)
        may = spans(constant) if symbol == "==" else ends[0] | ends[1]
        must = (
            ends[0] & ends[1] & ~spans(constant)
            if symbol == "!="
            else ends[0] & ends[1]
        )
    return may | ~known, must & known & complete
