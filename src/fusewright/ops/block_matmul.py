"""Products whose weights are quantised in blocks along the depth, and whose activations are too, at run time."""

from __future__ import annotations

import math

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Value, composite
from fusewright.ir.dimensions import ceil_divide
from fusewright.ops.elementwise import round, where
from fusewright.ops.linear import matmul
from fusewright.ops.movement import pad_axis, reshape, slice_axis
from fusewright.ops.quantised import dequantize_blocks
from fusewright.ops.reductions import reduce_max, reduce_min

SMALLEST_SPAN = 1e-30
"""A block whose values lie closer together than this counts as constant, since its step would have no inverse."""


@composite
def block_matmul(
    x: Value,
    codes: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    block_size: int,
    activation_bits: int = 8,
) -> Value:
    """float32 `x` times the matrix of `codes`, which has a scale for each `block_size` rows of a column.

    Each block of a row of `x` is first rounded to even steps from its least value to its greatest, so that a kernel
    can multiply integers. A block that holds an infinity or a NaN is left as it is.
    """
    if x.dtype != np.float32 or not x.rank or codes.rank != 2:
        raise GraphError(f"it multiplies float32 by a matrix, not {x.type} by {codes.type}")
    if not 2 <= activation_bits <= 8:
        raise GraphError(f"activations have 2 to 8 bits, not {activation_bits}")
    weights = dequantize_blocks(codes, scales, zero_points, axis=0, block_size=block_size)
    *rows, depth = x.shape
    count, last = ceil_divide(depth, block_size), x.rank - 1
    blocks = reshape(pad_axis(x, last, 0, count * block_size - depth), shape=(*rows, count, block_size))
    low = reduce_min(blocks, axes=-1, keepdims=True)
    span, top = reduce_max(blocks, axes=-1, keepdims=True) - low, 2**activation_bits - 1
    steps = round((blocks - low) * where(span > SMALLEST_SPAN, top / span, 0))
    rounded = where(span < math.inf, steps * (span * (1 / top)) + low, blocks)
    return matmul(slice_axis(reshape(rounded, shape=(*rows, count * block_size)), last, 0, depth), weights)
