"""Convolutions, dense layers and pools."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.shape_arithmetic import known, sizes
from fusewright.frontends.tensorflow_common.arrays import depth_to_space
from fusewright.frontends.tensorflow_common.functions import oriented
from fusewright.frontends.tensorflow_common.windows import (
    Placement,
    channels_first,
    channels_last,
    filters_first,
    group_count,
    permuted,
    placement,
    transposed_conv,
)
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import activated, real_value, stored
from fusewright.ir import Array, Shape, Value
from fusewright.ir.dimensions import ceil_divide, maximum
from fusewright.ops.fixed_point import rescale
from fusewright.ops.quantisation import Quantisation


def geometry(operator: Operator, axes: str = "hw") -> tuple[bool, list[int], list[int]]:
    """Whether the padding is SAME, the strides and the dilations."""
    dilations = [operator.option(f"dilation_{axis}_factor", 1) for axis in axes]
    same = {0: True, 1: False}[operator.option("padding")]
    return same, [operator.option(f"stride_{axis}") for axis in axes], dilations


def _zero_point(tensor: Tensor) -> Value | None:
    return ops.constant(tensor.zero_point, tensor.dtype) if tensor.zero_point else None


def _factor(x: Tensor, weights: Tensor, output_scale: float) -> Array:
    """What takes a layer's sums to steps of its output: one factor, or one for each channel."""
    if weights.codes.blocks:
        raise UnsupportedError("weights that are quantised in blocks need float activations")
    return (float(x.scale) * weights.codes.scale.astype(np.float64) / float(output_scale)).squeeze()


def _needs_64_bits(x: Value, weights: Value, filter_axis: int) -> bool:
    """Whether the products of 16-bit activations and any one filter can overflow an int32."""
    if x.dtype != np.int16 or weights.constant is None:
        return x.dtype == np.int16
    others = tuple(axis for axis in range(weights.rank) if axis != filter_axis)
    return bool(np.abs(np.asarray(weights.constant, np.int32)).sum(others).max() >= 2**16)


def _steps64(x: Value, like: Tensor) -> Value:
    return ops.cast(x, dtype=np.int64) - like.zero_point


def _with_bias(total: Value, x: Value, bias: Value | None, rank: int) -> Value:
    """Adds the bias along the first of the last `rank` axes. Its dtype decides how the sum is rounded later."""
    if bias is None:
        return ops.as_dtype(total, np.int64) if x.dtype == np.int16 else total
    return ops.as_dtype(total, bias.dtype) + ops.along_axis(bias, 0, rank)


def _integer_product(a: Value, b: Value, a_like: Tensor, b_like: Tensor, in_64_bits: bool) -> Value:
    if in_64_bits:
        return _steps64(a, a_like) @ _steps64(b, b_like)
    return ops.integer_matmul(a, b, _zero_point(a_like), _zero_point(b_like))


def dense_steps(x: Value, like: Tensor, weights: Tensor, bias: Tensor | None, output_scale: float) -> Value:
    """A dense layer in steps of `output_scale`, on rows that are quantised as `like` is."""
    total = _integer_product(x, permuted(weights.value, 1, 0), like, weights, _needs_64_bits(x, weights.value, 0))
    return rescale(_with_bias(total, x, bias.value if bias else None, 1), _factor(like, weights, output_scale))


def float_dense(x: Value, weights: Tensor, bias: Tensor | None = None) -> Value:
    """A dense layer on floats. Weights of 4 bits with a scale for each block stay packed."""
    codes, blocks = weights.value.constant, weights.quantisation and weights.quantisation.blocks
    if codes is not None and blocks and weights.bits == 4 and blocks.size % 16 == codes.shape[1] % blocks.size == 0:
        offset = 8 * (codes.dtype == np.int8)
        pairs = (np.asarray(codes) + offset).astype(np.uint8).reshape(len(codes), -1, blocks.size // 2, 2)
        zero_points = weights.codes.zero_point.astype(np.float32) + offset
        stated = None if np.all(zero_points == 8) else zero_points
        total = ops.packed_matmul(x, pairs[..., 0] | pairs[..., 1] << 4, weights.codes.scale, stated)
    else:
        total = x @ permuted(real_value(weights), 1, 0)
    return total + real_value(bias) if bias else total


@CONVERTERS("FULLY_CONNECTED")
def _dense(operator: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    rows, keeps_axes = x.value, operator.option("keep_num_dims", False)
    if (rows.rank != 2 and not keeps_axes) or rows.shape[-1] != weights.value.shape[1]:
        rows = ops.reshape(rows, shape=(-1, weights.value.shape[1]))
    if not x.quantised:
        return activated(operator, float_dense(rows, weights, bias))
    return stored(operator, dense_steps(rows, x, weights, bias, float(operator.output.scale)))


@CONVERTERS("BATCH_MATMUL")
def _batch_matmul(operator: Operator, a: Tensor, b: Tensor) -> Value | None:
    if not a.quantised:
        return None
    first, second = oriented(operator, a.value, b.value)
    total = _integer_product(first, second, a, b, a.dtype == np.int16)
    if not operator.output.quantised and operator.output.dtype == np.int32:
        return ops.as_dtype(total, np.int32)
    return stored(operator, rescale(total, _factor(a, b, float(operator.output.scale))))


def _integer_conv(
    operator: Operator, x: Tensor, weights: Tensor, filters: Value, bias: Value | None, placed: Placement
) -> Value:
    """`filters` are the codes of `weights` as [filters, channels, height, width]."""
    image = channels_first(x.value)
    groups = group_count(image, filters)
    if _needs_64_bits(image, filters, 0):
        total = ops.conv(_steps64(image, x), _steps64(filters, weights), groups=groups, **placed)
    else:
        total = ops.integer_conv(image, filters, _zero_point(x), _zero_point(weights), groups=groups, **placed)
    factor = _factor(x, weights, float(operator.output.scale))
    steps = rescale(_with_bias(total, image, bias, 3), factor.reshape(-1, 1, 1) if factor.ndim else factor)
    return channels_last(stored(operator, steps))


@CONVERTERS("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def _conv(operator: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    order = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "CONV_3D": (4, 3, 0, 1, 2)}[operator.kind]
    in_integers = x.quantised and len(order) == 4
    filters = permuted(weights.value if in_integers else real_value(weights), *order)
    placed = placement(x.value.shape[1:-1], filters.shape[2:], *geometry(operator, "dhw"[2 - len(order) :]))
    if in_integers:
        return _integer_conv(operator, x, weights, filters, bias.value if bias else None, placed)
    image = channels_first(real_value(x))
    total = ops.conv(image, filters, real_value(bias) if bias else None, groups=group_count(image, filters), **placed)
    return channels_last(activated(operator, total))


@CONVERTERS("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _transpose_conv(operator: Operator, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None) -> Value:
    space = tuple(sizes(shape.value)[1:-1])
    if x.quantised and len(space) == 2:
        return _by_phases(operator, x, weights, bias, space)
    return float_transpose_conv(operator, x, weights, bias, space)


def float_transpose_conv(operator: Operator, x: Tensor, weights: Tensor, bias: Tensor | None, space: Shape) -> Value:
    filters = permuted(real_value(weights), 3, 0, 1, 2) if len(space) == 2 else filters_first(real_value(weights))
    total = transposed_conv(channels_first(real_value(x)), filters, space, *geometry(operator, "dhw"[-len(space) :]))
    return channels_last(
        activated(operator, _with_bias(total, total, real_value(bias) if bias else None, len(space) + 1))
    )


def _by_phases(operator: Operator, x: Tensor, weights: Tensor, bias: Tensor | None, space: Shape) -> Value:
    """A transposed convolution as a plain one, with filters of its own for each position within a stride.

    ONNX has an integer form only of the plain one.
    """
    (same, strides, _), array = geometry(operator), known(weights.value, "the weights")
    count, *window, channels = array.shape
    (rows, columns), taps = strides, [-(-size // step) for size, step in zip(window, strides, strict=True)]
    spare = [(0, -size % step) for size, step in zip(window, strides, strict=True)]
    array = np.pad(array, [(0, 0), *spare, (0, 0)], constant_values=weights.zero_point)
    array = array.reshape(count, taps[0], rows, taps[1], columns, channels)[:, ::-1, :, ::-1]
    filters = ops.constant(array.transpose(2, 4, 0, 5, 1, 3).reshape(-1, channels, *taps))
    cut = placement(space, tuple(window), same, strides)["low"]
    spans = zip(x.value.shape[1:3], space, cut, strides, strict=True)
    high = tuple(maximum(ceil_divide(low + new, step) - old, 0) for old, new, low, step in spans)
    placed = Placement(strides=(1, 1), dilations=(1, 1), low=(taps[0] - 1, taps[1] - 1), high=high)
    scale = weights.codes.scale
    scales = Quantisation(np.tile(scale.ravel(), rows * columns) if scale.ndim else scale, weights.codes.zero_point)
    dtype = np.int64 if x.dtype == np.int16 else np.int32
    biases = ops.constant(np.tile(known(bias.value, "the bias"), rows * columns), dtype) if bias else None
    phases = _integer_conv(operator, x, replace(weights, quantisation=scales), filters, biases, placed)
    image = depth_to_space(phases, rows, columns)
    return ops.slice(image, starts=(0, *cut, 0), sizes=(image.shape[0], *space, count))


def pool_window(operator: Operator, image: Value) -> tuple[Shape, Placement]:
    window = operator.option("filter_height"), operator.option("filter_width")
    return window, placement(image.shape[2:], window, *geometry(operator))


@CONVERTERS("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def _pool(operator: Operator, x: Tensor) -> Value:
    image = channels_first(real_value(x) if operator.kind == "L2_POOL_2D" else x.value)
    window, placed = pool_window(operator, image)
    if operator.kind == "MAX_POOL_2D":
        pooled = ops.max_pool(image, window=window, **placed)
    elif operator.kind == "L2_POOL_2D":
        pooled = ops.sqrt(ops.average_pool(image * image, window=window, **placed))
    elif not x.quantised:
        pooled = ops.average_pool(image, window=window, **placed)
    else:
        total = ops.sum_pool(ops.cast(image, dtype=np.int32), window=window, **placed)
        count = ops.constant(window[0] * window[1], np.int32)
        if any(amount != 0 for amount in (*placed["low"], *placed["high"])):
            count = ops.sum_pool(ops.full((1, 1, *image.shape[2:]), 1, np.int32), window=window, **placed)
        pooled = ops.cast((total + ops.where(total < 0, -(count / 2), count / 2)) / count, dtype=x.dtype)
    return channels_last(activated(operator, pooled))
