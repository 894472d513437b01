"""One cache line of floats as a single vector, for scatter-adds of short rows.

The compiler leaves a loop over seven or eight columns scalar, which is four times slower.
"""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

LANES, HALF = 8, 4


def padded(count: int) -> int:
    """The least multiple of `LANES` that holds `count`."""
    return -(-count // LANES) * LANES


def aligned_zeros(*shape: int) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    space = np.zeros(size + LANES)
    start = -(space.ctypes.data // 8) % LANES
    return space[start : start + size].reshape(shape)


def _adder(lanes: int) -> Any:
    """An unchecked `out.flat[to : to + lanes] += scale * rows.flat[at : at + lanes]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), lanes)

        def address(position: int) -> Any:
            kind, (array, index) = signature.args[position], arguments[position:][:2]
            data = context.make_array(kind)(context, builder, array).data
            return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())

        factor = ir.Constant(vector, ir.Undefined)
        for lane in range(lanes):
            factor = builder.insert_element(factor, arguments[4], ir.IntType(32)(lane))
        target = address(0)
        added = builder.fmul(builder.load(address(2), align=8), factor)
        builder.store(
            builder.fadd(builder.load(target, align=8), added), target, align=8
        )

    def add(typing: Any, out: Any, to: Any, rows: Any, at: Any, scale: Any) -> Any:
        return numba.void(out, numba.intp, rows, numba.intp, numba.float64), generate

    return intrinsic(add)


add_lanes, add_half = _adder(LANES), _adder(HALF)
