"""The quantised ops of com.microsoft."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.contrib.fused import plus
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.quantised import integer_matmul, per_axis, product_scale, requantized
from fusewright.frontends.onnx_import.registry import convert_as, converts
from fusewright.ir import Value
from fusewright.ir.dimensions import product
from fusewright.ops.movement import normal_axis
from fusewright.ops.packed import dynamic_quantize


@converts("MatMulIntegerToFloat", domain=DOMAIN)
def scaled_matmul(
    node: OnnxNode,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = ops.as_dtype(integer_matmul(node, a, b, a_zero, b_zero), np.float32)
    return plus(ops.as_dtype(total * product_scale(a_scale, b_scale), b_scale.dtype), bias)


@converts("DynamicQuantizeMatMul", domain=DOMAIN)
def _(
    node: OnnxNode, x: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = dynamic_quantize(x)
    return scaled_matmul(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("QGemm", domain=DOMAIN)
def _(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero_point: Value | None = None,
) -> Value:
    a, b = (ops.move_axis(x, 0, 1) if node.flag(name) else x for x, name in ((a, "transA"), (b, "transB")))
    total = plus(integer_matmul(node, a, b, a_zero, b_zero), bias)
    total_scale = product_scale(a_scale * node.number("alpha", 1.0), b_scale)
    if scale is None or zero_point is None:
        return ops.as_dtype(total, np.float32) * total_scale
    return requantized(total, total_scale, scale, zero_point)


def _real(x: Value, scale: Value, zero_point: Value | None) -> Value:
    return ops.dequantize(x, per_axis(scale, 0, 1), per_axis(zero_point, 0, 1))


def _like(x: Value, result: Value, scale: Value, zero_point: Value | None) -> Value:
    """`result`, quantised to the dtype of `x`."""
    return ops.quantize(result, per_axis(scale, 0, 1), per_axis(zero_point, 0, 1) or np.zeros((), x.dtype))


@converts("QLinearAdd", "QLinearMul", domain=DOMAIN)
def _(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero_point: Value | None = None,
) -> Value:
    combine = ops.add if node.op_type == "QLinearAdd" else ops.multiply
    return _like(a, combine(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero_point)


@converts("QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool", domain=DOMAIN)
def _(
    node: OnnxNode, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero_point: Value | None = None
) -> Value:
    channels_last = node.flag("channels_last")
    real = _real(x, x_scale, x_zero)
    result = convert_as(
        node.op_type.removeprefix("QLinear"), node, ops.move_axis(real, -1, 1) if channels_last else real
    )
    return _like(x, ops.move_axis(result, 1, -1) if channels_last else result, scale, zero_point)


@converts("QLinearSoftmax", domain=DOMAIN)
def _(node: OnnxNode, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero_point: Value) -> Value:
    axis, real = normal_axis(node.integer("axis", -1), x.rank), _real(x, x_scale, x_zero)
    if node.integer("opset") < 13:
        real = ops.reshape(real, shape=(*x.shape[:axis], product(x.shape[axis:])))
    return _like(x, ops.reshape(ops.softmax(real, axis=axis), shape=x.shape), scale, zero_point)


@converts("QLinearConcat", domain=DOMAIN)
def _(node: OnnxNode, scale: Value, zero_point: Value, *triples: Value) -> Value:
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return ops.concatenate(*(_like(zero_point, part, scale, zero_point) for part in parts), axis=node.integer("axis"))


@converts("QLinearWhere", domain=DOMAIN)
def _(node: OnnxNode, condition: Value, *operands: Value) -> Value:
    return _like(operands[0], ops.where(condition, _real(*operands[:3]), _real(*operands[3:6])), *operands[6:])


@converts("QLinearConv", domain=DOMAIN)
def _(node: OnnxNode, x: Value, *others: Value | None) -> Value:
    if not node.flag("channels_last"):
        return convert_as("QLinearConv", node, x, *others)
    return ops.move_axis(convert_as("QLinearConv", node, ops.move_axis(x, -1, 1), *others), 1, -1)


@converts("NhwcMaxPool", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Value:
    return ops.move_axis(convert_as("MaxPool", node, ops.move_axis(x, -1, 1)), 1, -1)
