"""Scales and zero points for the blocks of a matrix of weights."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from fusewright.ir import Array
from fusewright.ir.dimensions import ceil_divide
from fusewright.ops.quantisation import Blocks, Quantisation

RANGE_SHARES = (1.03, 1.0, 0.95, 0.9)
"""How much of a block's range the 4-bit codes cover, in each trial."""
MOST_GAIN = 64
"""The most that an input counts for above or below the median one."""
AT_ONCE = 2**18
"""Weights. The search goes over them many times, so they should stay in the cache."""


def encode_blocks(matrix: Array, bits: int, block_size: int, gains: Array | None = None) -> tuple[Array, Quantisation]:
    """The codes of [depth, columns], in blocks along the depth: symmetric int8, or uint4 with zero points.

    `gains` are the expected sizes of the inputs, one for each row, if something is known of them.
    """
    (depth, columns), count = matrix.shape, ceil_divide(len(matrix), block_size)
    dtype = np.int8 if bits == 8 else ml_dtypes.uint4
    codes, width = np.empty((depth, columns), np.uint8), max(AT_ONCE // depth, 64)
    scales, zero_points = np.empty((count, columns), np.float32), np.empty((count, columns), np.uint8)
    sizes = np.ones(depth, np.float32) if gains is None else np.abs(gains)
    relative = (sizes / _positive(np.asarray(np.median(sizes)))).clip(1 / MOST_GAIN, MOST_GAIN)
    importance = np.pad(relative**2, (0, -depth % block_size)).reshape(count, block_size, 1)
    for part in (np.s_[:, start : start + width] for start in range(0, columns, width)):
        blocks = np.pad(matrix[part], ((0, -depth % block_size), (0, 0))).reshape(count, block_size, -1)
        scale, zero_point = _symmetric(blocks) if bits == 8 else _least_error(blocks, importance)
        scales[part], zero_points[part] = scale[:, 0], zero_point[:, 0]
        found = np.clip(np.rint(blocks / scale) + zero_point, *((-127, 127) if bits == 8 else (0, 15)))
        codes[part] = found.reshape(count * block_size, -1)[:depth].astype(np.int8)
    return codes.view(dtype), Quantisation(scales, zero_points.view(dtype), blocks=Blocks(0, block_size))


def _positive(scale: Array) -> Array:
    return np.maximum(scale, np.finfo(np.float32).tiny)


def _symmetric(blocks: Array) -> tuple[Array, Array]:
    """Each pair of codes adds up to at most 128, so that x86 without VNNI can add its products in 16 bits."""
    shares = blocks / 127
    scale = _positive(
        np.maximum(*(np.abs(item).max(1, keepdims=True) for item in (shares, shares[:, ::2] + shares[:, 1::2])))
    )
    return scale, np.zeros_like(scale)


def _least_error(blocks: Array, importance: Array) -> tuple[Array, Array]:
    """Tries several steps, and keeps the codes whose weighted squared error is least under the best scale for them.

    Large weights count for more, since clipping them harms a model more than their squared error says.
    """
    unit = _positive(np.abs(blocks).max(1, keepdims=True))
    blocks = blocks / unit
    emphasis = importance * (np.abs(blocks) + np.sqrt(np.square(blocks).mean(1, keepdims=True)))
    weighted = blocks * emphasis
    low, high = blocks.min(1, keepdims=True).clip(max=0), blocks.max(1, keepdims=True).clip(min=0)
    trials = []
    for share in RANGE_SHARES:
        step = _positive((high - low) * (share / 15))
        zero_point = np.rint(7.5 - (high + low) / 2 / step).clip(0, 15)
        steps = np.clip(np.rint(blocks / step), -zero_point, 15 - zero_point)
        overlap = _dot(steps, weighted)
        trials.append((overlap**2 / _positive(_dot(steps, steps * emphasis)), overlap, zero_point))
    explained, overlaps, zero_points = map(np.stack, zip(*trials, strict=True))
    overlap, zero_point = (
        np.take_along_axis(item, explained.argmax(0)[None], 0)[0] for item in (overlaps, zero_points)
    )
    # The scale of least squares would shrink every layer a little. With this one the codes keep the weights' size.
    return _positive(_dot(blocks, weighted) / _positive(overlap) * unit), zero_point


def _dot(first: Array, second: Array) -> Array:
    return np.einsum("bic,bic->bc", first, second)[:, None]
