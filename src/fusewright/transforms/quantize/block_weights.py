"""Scales and zero points for the blocks of a matrix of weights."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from fusewright.ir import Array
from fusewright.ops.quantisation import Blocks, Quantisation

SHRINKAGES = (1.0, 0.94, 0.88, 0.82)
"""The parts of a block's range from which the search for a 4-bit scale starts."""
AT_ONCE = 2**18
"""Weights. The search goes over them many times, so they should stay in the cache."""


def encode_blocks(matrix: Array, bits: int, block_size: int) -> tuple[Array, Quantisation]:
    """The codes of [depth, columns], in blocks along the depth: symmetric int8, or uint4 with zero points."""
    (depth, columns), count = matrix.shape, -(-len(matrix) // block_size)
    dtype = np.int8 if bits == 8 else ml_dtypes.uint4
    codes, width = np.empty((depth, columns), np.uint8), max(AT_ONCE // depth, 64)
    scales, zero_points = np.empty((count, columns), np.float32), np.empty((count, columns), np.uint8)
    for part in (np.s_[:, start : start + width] for start in range(0, columns, width)):
        blocks = np.pad(matrix[part], ((0, -depth % block_size), (0, 0))).reshape(count, block_size, -1)
        scale, zero_point = _symmetric(blocks) if bits == 8 else _least_error(blocks)
        scales[part], zero_points[part] = scale[:, 0], zero_point[:, 0]
        found = np.clip(np.rint(blocks / scale) + zero_point, *((-127, 127) if bits == 8 else (0, 15)))
        codes[part] = found.reshape(count * block_size, -1)[:depth].astype(np.int8)
    return codes.view(dtype), Quantisation(scales, zero_points.view(dtype), blocks=Blocks(0, block_size))


def _positive(scale: Array) -> Array:
    return np.maximum(scale, np.finfo(np.float32).tiny)


def _symmetric(blocks: Array) -> tuple[Array, Array]:
    scale = _positive(np.abs(blocks).max(1, keepdims=True) / 127)
    return scale, np.zeros_like(scale)


def _least_error(blocks: Array) -> tuple[Array, Array]:
    """Rounds by several scales. For the codes that each gives, least squares has the best scale, and its error."""
    unit = _positive(np.abs(blocks).max(1, keepdims=True))
    blocks = blocks / unit
    low, high = blocks.min(1, keepdims=True).clip(max=0), blocks.max(1, keepdims=True).clip(min=0)
    trials = []
    for shrinkage in SHRINKAGES:
        step = ((high - low) * (shrinkage / 15)).clip(min=2.0**-40)
        centred = 7.5 - (high + low) / 2 / step
        for zero_point in np.floor(centred).clip(0, 15), np.ceil(centred).clip(0, 15):
            steps = np.clip(np.rint(blocks / step), -zero_point, 15 - zero_point)
            overlap, energy = (np.einsum("bic,bic->bc", steps, other)[:, None] for other in (blocks, steps))
            scale = overlap / energy.clip(min=1)
            trials.append((scale * overlap, scale, zero_point))
    explained, scales, zero_points = map(np.stack, zip(*trials, strict=True))
    best = explained.argmax(0, keepdims=True)
    return _positive(np.take_along_axis(scales, best, 0)[0] * unit), np.take_along_axis(zero_points, best, 0)[0]
