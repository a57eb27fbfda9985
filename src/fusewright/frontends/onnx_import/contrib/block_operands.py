"""The constant operands of MatMulNBits, as `block_matmul` takes them."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from fusewright.ir import Array, Value


def block_operands(
    words: Value, scales: Value, zero_points: Value | None, depth: int, columns: int, bits: int, block_size: int
) -> list[Array] | None:
    """The codes, the scales and any zero points. None if the kernel of `block_matmul` could not take them."""
    count = -(-depth // block_size)
    if bits not in (4, 8) or words.constant is None or scales.constant is None:
        return None
    if words.constant.size * 8 != columns * count * block_size * bits or scales.size != columns * count:
        return None
    codes, factors = words.constant.reshape(columns, -1), scales.constant.reshape(columns, count).T
    if bits == 8:
        return None if zero_points else [(codes ^ np.uint8(128)).view(np.int8).T[:depth], factors]
    middle = np.full((columns, -(-count // 2)), 0x88, np.uint8)
    zeros = zero_points.constant if zero_points else middle
    if zeros is None or (zeros.dtype, zeros.size) != (middle.dtype, middle.size):
        return None

    def halves(array: Array) -> Array:
        return np.stack([array & 15, array >> 4], -1).reshape(columns, -1).view(ml_dtypes.uint4).T

    return [halves(codes)[:depth], factors, halves(zeros)[:count]]
