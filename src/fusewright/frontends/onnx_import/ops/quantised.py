"""Quantisation, and the products of quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.windows import checked_weights, placement
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value, is_float
from fusewright.ops.packed import dynamic_quantize
from fusewright.ops.quantised import spread_blocks

Parameter = TypeVar("Parameter", Value, Value | None)


def per_axis(parameter: Parameter, axis: int, rank: int) -> Parameter:
    """A scale or zero point, if any, as a scalar or to broadcast along `axis`. One of several axes stays as it is."""
    if parameter is None or parameter.rank == 0:
        return parameter
    if parameter.size == 1:
        return ops.reshape(parameter, shape=())
    return ops.along_axis(parameter, axis, rank) if parameter.rank == 1 else parameter


def _spread(node: OnnxNode, x: Value, parameter: Parameter) -> Parameter:
    """A scale or zero point, if any, that broadcasts to `x`."""
    if parameter is None:
        return parameter
    axis, block = node.integer("axis", 1), node.integer("block_size", 0)
    if block > 0 and parameter.size != 1:
        return spread_blocks(parameter, x, axis, block)
    return per_axis(parameter, axis, x.rank)


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain="com.microsoft")
def _(node: OnnxNode, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    dtype = node.dtype("output_dtype", zero_point.dtype if zero_point else np.uint8)
    zero_point = zero_point or ops.constant(0, dtype)
    if zero_point.dtype != dtype:
        raise GraphError(f"output_dtype is {dtype.name}, but the zero point is {zero_point.type}")
    natural = scale.dtype if is_float(scale.dtype) and scale.dtype.itemsize > 1 else np.float32
    scale = ops.as_dtype(scale, node.dtype("precision", natural))
    saturate = node.flag("saturate", True)
    return ops.with_shape(
        ops.quantize(x, _spread(node, x, scale), _spread(node, x, zero_point), saturate=saturate), x.shape
    )


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain="com.microsoft")
def _(node: OnnxNode, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    scale = ops.as_dtype(scale, node.dtype("output_dtype", scale.dtype))
    if (block := node.integer("block_size", 0)) > 0 and scale.size != 1:
        return ops.dequantize_blocks(x, scale, zero_point, axis=node.integer("axis", 1), block_size=block)
    return ops.with_shape(ops.dequantize(x, _spread(node, x, scale), _spread(node, x, zero_point)), x.shape)


@converts("DynamicQuantizeLinear")
def _(node: OnnxNode, x: Value) -> Sequence[Value]:
    return dynamic_quantize(x)


@converts("MatMulInteger")
def integer_matmul(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return ops.integer_matmul(a, b, per_axis(a_zero, 0, 2), per_axis(b_zero, 0, 1))


@converts("ConvInteger")
def integer_conv(
    node: OnnxNode, x: Value, weights: Value, x_zero: Value | None = None, weights_zero: Value | None = None
) -> Value:
    weights = checked_weights(node, weights)
    zeros = per_axis(x_zero, 1, x.rank), per_axis(weights_zero, 0, 1)
    return ops.integer_conv(
        x, weights, *zeros, groups=node.integer("group", 1), **placement(node, x, weights.shape[2:])
    )


def requantized(total: Value, total_scale: Value, scale: Value, zero_point: Value) -> Value:
    """An int32 `total` in steps of `scale`. The scales are combined first, so that the total is rounded once.

    Like any other pair of `dequantize` and `quantize`, this is lowered to `requantize` if the scales are constant.
    """
    factor = total_scale / ops.as_dtype(per_axis(scale, 0, 1), np.float32)
    return ops.quantize(ops.dequantize(total, factor), np.float32(1), per_axis(zero_point, 0, 1))


def product_scale(a_scale: Value, b_scale: Value) -> Value:
    """The scale of a product of matrices that are quantised by rows and by columns."""
    return ops.as_dtype(per_axis(a_scale, 0, 2), np.float32) * ops.as_dtype(per_axis(b_scale, 0, 1), np.float32)


@converts("QLinearMatMul")
def _(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero_point: Value,
) -> Value:
    if is_float(a.dtype) or is_float(b.dtype):
        left = ops.dequantize(a, ops.as_dtype(per_axis(a_scale, 0, 2), np.float32), per_axis(a_zero, 0, 2))
        right = ops.dequantize(b, ops.as_dtype(b_scale, np.float32), b_zero)
        return ops.quantize(left @ right, ops.as_dtype(per_axis(scale, 0, 1), np.float32), per_axis(zero_point, 0, 1))
    return requantized(integer_matmul(node, a, b, a_zero, b_zero), product_scale(a_scale, b_scale), scale, zero_point)


@converts("QLinearConv")
def _(
    node: OnnxNode,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
) -> Value:
    total = integer_conv(node, x, weights, x_zero, weights_zero)
    if bias is not None:
        total = total + ops.along_axis(bias, 1, x.rank)
    return requantized(total, per_axis(x_scale, 0, 1) * per_axis(weights_scale, 1, x.rank), scale, zero_point)
