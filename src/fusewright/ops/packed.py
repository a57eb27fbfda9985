"""Codes of a few bits packed into words, matrices that are stored so, and quantisation by a tensor's own range."""

from __future__ import annotations

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Dimension, Value, composite
from fusewright.ops.elementwise import as_dtype, equal, maximum, minimum, round, shift_right, where
from fusewright.ops.indexing import gather
from fusewright.ops.linear import matmul
from fusewright.ops.movement import assume_shape, move_axis, reshape, slice_axis, unsqueeze
from fusewright.ops.quantised import quantize
from fusewright.ops.reductions import reduce_max, reduce_min
from fusewright.ops.sources import iota


@composite
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """`x` as uint8, with the scale and zero point that just cover its range and zero."""
    scale, zero_point = covering_grid(reduce_min(x), reduce_max(x))
    return quantize(x, scale, zero_point), scale, zero_point


def covering_grid(low: Value, high: Value) -> tuple[Value, Value]:
    low, high = minimum(low, 0), maximum(high, 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    return scale, as_dtype(round(-low / scale), np.uint8)


def unpack_bits(words: Value, bits: int, count: Dimension | None = None) -> Value:
    """The first `count` codes, or all, along the last axis of uint8 `words`. The lowest bits come first."""
    if words.dtype != np.uint8 or not 1 <= bits <= 8:
        raise GraphError(f"codes of {bits} bits cannot be read from {words.type}")
    *rows, length = words.shape
    total = length * 8 // bits
    if bits == 8:
        codes = words
    elif 8 % bits == 0:
        codes = shift_right(unsqueeze(words, -1), np.arange(0, 8, bits, dtype=np.uint8)) & 2**bits - 1
        codes = reshape(codes, shape=(*rows, total))
    else:
        starts, wide = iota(size=total) * bits, as_dtype(words, np.uint16)
        pairs = gather(wide, starts / 8, axis=-1) + gather(wide, minimum(starts / 8 + 1, length - 1), axis=-1) * 256
        codes = as_dtype(shift_right(pairs, as_dtype(starts & 7, np.uint16)) & 2**bits - 1, np.uint8)
    return codes if count in (None, total) else slice_axis(codes, -1, 0, count)


@composite
def packed_matmul(x: Value, weights: Value, scales: Value, zero_points: Value | None = None, *, bits: int = 4) -> Value:
    """`x` times the transpose of a matrix that is quantised in blocks along its rows.

    `weights` is uint8 of [outputs, blocks, bytes], packed as `unpack_bits` reads it. `scales` and `zero_points`
    are [outputs, blocks] in the dtype of `x`. The zero point defaults to the middle code.
    """
    if weights.rank != 3:
        raise GraphError(f"the weights must be [outputs, blocks, bytes], not {weights.type}")
    codes = as_dtype(unpack_bits(weights, bits), x.dtype)
    outputs, blocks, width = codes.shape
    scales = unsqueeze(assume_shape(scales, shape=(outputs, blocks)), 2)
    centred = codes - (2 ** (bits - 1) if zero_points is None else unsqueeze(zero_points, 2))
    matrix = reshape(centred * scales, shape=(outputs, blocks * width))
    return matmul(x, move_axis(slice_axis(matrix, 1, 0, x.shape[-1]), 0, 1))
