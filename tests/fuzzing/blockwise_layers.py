"""Random products by blockwise weights, whose activations are rounded at run time."""

import ml_dtypes
import numpy as np
from fuzzing import estimates, layers, samples
from fuzzing.estimates import Estimate
from fuzzing.layers import Case, Layer, chain, pick

from fusewright import ops


def _rounded(x, size, top):
    """In float32 up to the codes, since they must be the same ones. Also the greatest size in each element's block."""
    (rows, depth), count = x.shape, -(-x.shape[1] // size)
    blocks = np.pad(np.float32(x), ((0, 0), (0, -depth % size))).reshape(rows, count, size)
    low, span = blocks.min(2, keepdims=True), np.ptp(blocks, 2, keepdims=True)
    codes = np.rint((blocks - low) * np.where(span > 1e-30, np.float32(top) / span, 0))
    finite = np.isfinite(span)
    result = np.where(finite, codes * np.float64(span) / top + low, blocks)
    largest = np.where(finite, np.abs(blocks).max(2, keepdims=True), np.zeros(size))
    return (array.reshape(rows, count * size)[:, :depth] for array in (result, largest))


def block_scaled_product(random):
    (rows, depth, columns), bits, size = layers.product_sizes(random), pick(random, 4, 8), pick(random, 16, 32, 32, 256)
    scales = random.standard_normal((-(-depth // size), columns), np.float32)
    codes, zeros = (
        samples.codes(random, (depth, columns), np.int8),
        random.integers(16, size=scales.shape) * (bits == 4),
    )
    codes = codes & 15 if bits == 4 else codes
    weights = (codes - zeros.repeat(size, 0)[:depth]) * np.float64(scales).repeat(size, 0)[:depth]
    operands = (codes.astype(ml_dtypes.uint4), scales, zeros.astype(ml_dtypes.uint4)) if bits == 4 else (codes, scales)
    activation_bits = pick(random, 5, 7, 8)

    def estimate(x):
        rounded, largest = _rounded(x.exact, size, 2**activation_bits - 1)
        # An element is the sum of its block's least value and some steps, so it has the rounding error of those.
        return estimates.matmul(Estimate.of(rounded, largest * 2.0**-21), weights)

    layer = Layer(
        f"block_matmul({codes.shape}, bits={bits}, block_size={size}, activation_bits={activation_bits})",
        lambda x: ops.block_matmul(x, *operands, block_size=size, activation_bits=activation_bits),
        estimate,
    )
    epilogue = layers.epilogue(random, (columns,))
    return Case(chain(layer, *epilogue), [("rows", depth)], {"rows": (0, rows)}, layers.by_last_axis)


FAMILIES = [block_scaled_product]
