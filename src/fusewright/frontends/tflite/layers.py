"""Convolutions, dense layers and pools."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tensorflow_common.contents import permuted, sizes
from fusewright.frontends.tensorflow_common.windows import (
    channels_first,
    channels_last,
    group_count,
    placement,
    transposed_conv,
)
from fusewright.frontends.tflite.conversion import converts
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import activated, real_value, rescaled, steps_of, stored
from fusewright.ir import Array, Value
from fusewright.ops.fixed_point import centred

SAME = 0


def _geometry(operator: Operator) -> tuple[bool, tuple[int, int], tuple[int, int]]:
    options = operator.options
    dilations = options.get("DilationHFactor", 1), options.get("DilationWFactor", 1)
    return options["Padding"] == SAME, (options["StrideH"], options["StrideW"]), dilations


def _zero_point(tensor: Tensor) -> Value | None:
    if np.any(tensor.zero_points != tensor.zero_point):
        raise UnsupportedError(f"the channels of {tensor.name!r} differ in their zero points")
    return ops.constant(tensor.zero_point, tensor.dtype) if tensor.zero_point else None


def layer_factor(x: Tensor, weights: Tensor, output_scale: Any) -> Array:
    """What takes a layer's sums to steps of its output: one factor, or one for each channel."""
    return (float(x.scale) * weights.scales.astype(np.float64) / float(output_scale)).squeeze()


def _needs_64_bits(x: Value, weights: Tensor, filter_axis: int) -> bool:
    """Whether the products of 16-bit activations and any one filter can overflow an int32."""
    if x.dtype != np.int16 or weights.array is None:
        return x.dtype == np.int16
    others = tuple(axis for axis in range(weights.array.ndim) if axis != filter_axis)
    return bool(np.abs(weights.array.astype(np.int32)).sum(others).max() >= 2**16)


def _wide(x: Value, like: Tensor) -> Value:
    return ops.cast(centred(x, like.zero_point), dtype=np.int64)


def _with_bias(total: Value, x: Value, bias: Tensor | None, rank: int) -> Value:
    """Adds the bias along the first of the last `rank` axes. Its dtype decides how the sum is rounded later."""
    if bias is None:
        return ops.as_dtype(total, np.int64) if x.dtype == np.int16 else total
    return ops.as_dtype(total, bias.dtype) + ops.along_axis(bias.value, 0, rank)


def dense_steps(x: Value, like: Tensor, weights: Tensor, bias: Tensor | None, output_scale: Any) -> Value:
    """A dense layer in steps of `output_scale`, on rows that are quantised as `like` is."""
    matrix = permuted(weights.value, 1, 0)
    if _needs_64_bits(x, weights, 0):
        total = _wide(x, like) @ _wide(matrix, weights)
    else:
        total = ops.integer_matmul(x, matrix, _zero_point(like), _zero_point(weights))
    return rescaled(_with_bias(total, x, bias, 1), layer_factor(like, weights, output_scale))


def _stored_image(operator: Operator, total: Value, x: Tensor, weights: Tensor) -> Value:
    factor = layer_factor(x, weights, operator.output.scale)
    return channels_last(stored(operator, rescaled(total, factor.reshape(-1, 1, 1) if factor.ndim else factor)))


@converts("CONV_2D", "DEPTHWISE_CONV_2D")
def _conv(operator: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    depthwise = operator.kind == "DEPTHWISE_CONV_2D"
    image = channels_first(x.value)
    filters = permuted(
        weights.value if x.quantised else real_value(weights), *((3, 0, 1, 2) if depthwise else (0, 3, 1, 2))
    )
    placed = placement(image.shape[2:], filters.shape[2:], *_geometry(operator))
    placed["groups"] = group_count(image, filters)
    if not x.quantised:
        return channels_last(activated(operator, ops.conv(image, filters, bias and bias.value, **placed)))
    if _needs_64_bits(image, weights, 3 if depthwise else 0):
        total = ops.conv(_wide(image, x), _wide(filters, weights), **placed)
    else:
        total = ops.integer_conv(image, filters, _zero_point(x), _zero_point(weights), **placed)
    return _stored_image(operator, _with_bias(total, image, bias, 3), x, weights)


@converts("TRANSPOSE_CONV")
def _transpose_conv(operator: Operator, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None) -> Value:
    def convolve(image: Value, filters: Value) -> Value:
        space = sizes(shape.value)[1:3]
        return transposed_conv(channels_first(image), permuted(filters, 3, 0, 1, 2), space, *_geometry(operator))

    if not x.quantised:
        total = convolve(x.value, real_value(weights))
        return channels_last(activated(operator, _with_bias(total, x.value, bias, 3)))
    dtype = np.int64 if x.dtype == np.int16 else np.int32
    total = convolve(*(ops.as_dtype(steps_of(item), dtype) for item in (x, weights)))
    total = total + ops.along_axis(ops.as_dtype(bias.value, dtype), 0, 3) if bias else total
    return _stored_image(operator, total, x, weights)


@converts("FULLY_CONNECTED")
def _dense(operator: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    if operator.options.get("WeightsFormat"):
        raise UnsupportedError("shuffled weights are not supported")
    rows = x.value
    if (rows.rank != 2 and not operator.options.get("KeepNumDims")) or rows.shape[-1] != weights.value.shape[1]:
        rows = ops.reshape(rows, shape=(-1, weights.value.shape[1]))
    if not x.quantised:
        total = rows @ permuted(real_value(weights), 1, 0)
        return activated(operator, total + bias.value if bias else total)
    return stored(operator, dense_steps(rows, x, weights, bias, operator.output.scale))


@converts("BATCH_MATMUL")
def _batch_matmul(operator: Operator, a: Tensor, b: Tensor) -> Value:
    def oriented(first: Value, second: Value) -> list[Value]:
        flags = operator.options.get("AdjX"), operator.options.get("AdjY")
        return [ops.move_axis(x, -1, -2) if flag else x for x, flag in zip((first, second), flags, strict=True)]

    if not a.quantised:
        return ops.matmul(*oriented(a.value, real_value(b)))
    if a.dtype == np.int16:
        total = ops.matmul(*oriented(_wide(a.value, a), _wide(b.value, b)))
    else:
        total = ops.integer_matmul(*oriented(a.value, b.value), _zero_point(a), _zero_point(b))
    return stored(operator, rescaled(total, layer_factor(a, b, operator.output.scale)))


@converts("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def _pool(operator: Operator, x: Tensor) -> Value:
    image, window = channels_first(x.value), (operator.options["FilterHeight"], operator.options["FilterWidth"])
    placed = {"window": window, **placement(image.shape[2:], window, *_geometry(operator))}
    if operator.kind == "MAX_POOL_2D":
        pooled = ops.max_pool(image, **placed)
    elif operator.kind == "L2_POOL_2D":
        pooled = ops.sqrt(ops.average_pool(image * image, **placed))
    elif not x.quantised:
        pooled = ops.average_pool(image, **placed)
    else:
        total, count = ops.sum_pool(ops.cast(image, dtype=np.int32), **placed), _window_sizes(image, placed)
        pooled = ops.cast((total + ops.where(total < 0, -(count / 2), count / 2)) / count, dtype=x.dtype)
    return channels_last(activated(operator, pooled))


def _window_sizes(image: Value, placed: dict[str, Any]) -> Value:
    """How many elements of the image each window holds."""
    if all(amount == 0 for amount in (*placed["low"], *placed["high"])):
        return ops.constant(np.prod(placed["window"]), np.int32)
    return ops.sum_pool(ops.full((1, 1, *image.shape[2:]), 1, np.int32), **placed)
