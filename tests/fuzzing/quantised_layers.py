"""Random quantised layers, in the manner of `layers.py`."""

import math

import numpy as np
from fuzzing import estimates, layers, samples
from fuzzing.estimates import Estimate
from fuzzing.layers import Case, Layer, chain, pick

from fusewright import ops
from fusewright.ops.fixed_point import rescale


def _zero_point(random):
    """Any at all, though most often one that quantisers choose."""
    dtype = pick(random, np.int8, np.uint8)
    low = np.iinfo(dtype).min
    return np.array(low + pick(random, 0, 0, 128, 255, int(random.integers(256)), int(random.integers(256))), dtype)


def _bytes(zero):
    return {"sample": lambda random, shape: samples.codes(random, shape, zero.dtype, zero), "dtype": zero.dtype}


def _weights(random, shape):
    """Codes, and their zero point."""
    zero = pick(random, np.int8(0), np.int8(0), np.int8(0), np.uint8(128), _zero_point(random))
    return samples.codes(random, shape, zero.dtype, zero), np.array(zero)


def integer_convolution(random):
    rank, zero = pick(random, 1, 1, 2, 2, 2, 3), _zero_point(random)
    (channels, filters, groups), (window, where) = layers.grouping(random), layers.placement(random, rank)
    codes, weights_zero = _weights(random, (filters, channels // groups, *window))
    layer = Layer(
        f"integer_conv({codes.shape}, groups={groups}, {where}, zeros={zero!r}, {weights_zero!r})",
        lambda x: ops.integer_conv(x, codes, zero, weights_zero, groups=groups, **where),
        lambda x: Estimate.of(estimates.correlate(x.exact - zero, codes - np.float64(weights_zero), groups, **where)),
    )
    return layers.image_case(random, layer, channels, window, where, **_bytes(zero))


def integer_product(random):
    (rows, depth, columns), zero = layers.product_sizes(random), _zero_point(random)
    codes, weights_zero = _weights(random, (min(depth, 30_000), columns))
    layer = Layer(
        f"integer_matmul({codes.shape}, zeros={zero!r}, {weights_zero!r})",
        lambda x: ops.integer_matmul(x, codes, zero, weights_zero),
        lambda x: Estimate.of((x.exact - zero) @ (codes - np.float64(weights_zero))),
    )
    return Case(layer, [("rows", len(codes))], {"rows": (0, rows)}, **_bytes(zero))


def _rounding(random, scale):
    scale, zero = np.array(scale * random.uniform(0.5, 2), np.float32), _zero_point(random)
    limits = np.iinfo(zero.dtype)
    return scale, Layer(
        f"round({scale}, {zero!r})",
        lambda x: ops.dequantize(ops.quantize(x, scale, zero), scale, zero),
        lambda x: estimates.requantised(x, float(scale), int(zero), (limits.min, limits.max)),
    )


def _quantised_conv(random, scale, channels, filters, window, where, groups):
    codes = samples.codes(random, (filters, channels // groups, *window), np.int8)
    norms = np.linalg.norm(codes.reshape(filters, -1), axis=1) + 1
    steps = (
        random.uniform(0.5, 2, filters) / norms if random.integers(2) else np.full(filters, 1 / norms.mean())
    ).astype(np.float32)
    bias = np.rint(random.standard_normal(filters) * 0.3 / (scale * steps)).astype(np.int32)
    by_filter = (-1, *[1] * (len(window) + 1))

    def build(x):
        weights = ops.dequantize(codes, steps.reshape(by_filter))
        return ops.conv(x, weights, ops.dequantize(bias, scale * steps), groups=groups, **where)

    def estimate(x):
        result = estimates.conv(x, codes * steps.reshape(by_filter).astype(np.float64), groups, **where)
        return result.plus((bias * np.float64(scale * steps)).reshape(by_filter[:-1]))

    return Layer(f"quantised_conv({codes.shape}, groups={groups}, {where})", build, estimate)


def qdq(random):
    """As quantisers write it: float ops between pairs of `quantize` and `dequantize`."""
    rank, is_residual = pick(random, 1, 2, 2), not random.integers(4)
    channels, filters, groups = layers.grouping(random, is_residual)
    window, where = layers.placement(random, rank, is_residual)
    if not random.integers(3):
        window, where = (1,) * rank, layers.plain_placement(rank)
    scale, entry = _rounding(random, 0.03)
    block = [
        _quantised_conv(random, scale, channels, filters, window, where, groups),
        *[layers.RELU] * random.integers(2),
    ]
    block.append(_rounding(random, 0.03)[1])
    if random.integers(2):
        block += [pick(random, *layers.ACTIVATIONS, layers.ACTIVATIONS[-1]), _rounding(random, 0.02)[1]]
    if is_residual:
        block = [layers.residual(chain(*block)), *[layers.RELU] * random.integers(2), _rounding(random, 0.05)[1]]
    if not random.integers(4):
        block += [layers.small_pool(random, rank), _rounding(random, 0.03)[1]]
    return layers.image_case(
        random,
        chain(entry, *block),
        channels,
        window,
        where,
        sample=lambda *given: samples.activations(*given, finite=True),
    )


def block_quantised_product(random):
    (rows, depth, columns), bits, size = (
        layers.product_sizes(random),
        pick(random, 2, 4, 4, 8),
        pick(random, 16, 32, 128),
    )
    blocks = math.ceil(depth / size)
    codes = random.integers(2**bits, size=(columns, blocks, size))
    packed = (codes.reshape(columns, blocks, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    scales = random.standard_normal((columns, blocks), np.float32)
    zeros = pick(random, None, random.integers(2**bits, size=scales.shape).astype(np.float32))
    centred = codes - (2 ** (bits - 1) if zeros is None else zeros[..., None])
    weights = (centred * scales[..., None].astype(np.float64)).reshape(columns, -1)[:, :depth].T
    layer = Layer(
        f"packed_matmul({packed.shape}, bits={bits}, zeros={zeros is not None})",
        lambda x: ops.packed_matmul(x, packed, scales, zeros, bits=bits),
        lambda x: estimates.matmul(x, weights),
    )
    return Case(
        chain(layer, *layers.epilogue(random, (columns,))), [("rows", depth)], {"rows": (0, rows)}, layers.by_last_axis
    )


def requantisation(random):
    """TFLite's way from sums to bytes, or to wider integers, and then perhaps a pool."""
    factors, zero, is_wide = 0.5 ** random.uniform(1, 12, (24, 1)), _zero_point(random), random.integers(2)
    dtype, rounding = np.dtype(np.int16) if is_wide else zero.dtype, pick(random, "twice", "even", "exact")
    limits = np.iinfo(dtype).min, np.iinfo(dtype).max

    def estimate(x):
        # Rounding twice moves a value by up to its factor first.
        real = Estimate.of(x.exact * factors, factors * 2 * (rounding == "twice") + 1e-3)
        return estimates.requantised(real, 1, int(zero), limits).plus(zero)

    layer = Layer(
        f"requantize({rounding}, {dtype}, {zero})",
        lambda x: ops.cast(ops.clip(rescale(x, factors, rounding) + int(zero), *limits), dtype=dtype),
        estimate,
    )
    pool = layers.max_pool((3,), layers.plain_placement(1) | {"strides": (2,)})
    return Case(
        chain(layer, *[pool] * random.integers(2)),
        [(2, 24, "length")],
        {"length": (3, 90)},
        lambda random, shape: (random.standard_normal(shape) * 100 / factors).astype(np.int32),
        np.int32,
    )


FAMILIES = [requantisation, *[integer_convolution] * 3, integer_product, *[qdq] * 4, block_quantised_product]
