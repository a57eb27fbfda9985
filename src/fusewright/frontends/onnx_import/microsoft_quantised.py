"""The quantised ops of com.microsoft."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx_import.microsoft import DOMAIN, plus, standard
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.quantised import integer_matmul, per_axis, product_scale, requantized
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.ops.movement import normal_axis, replaced
from fusewright.ops.packed import dynamic_quantize, packed_matmul, unpack_bits
from fusewright.ops.selection import flattened


@converts("MatMulNBits", domain=DOMAIN)
def _(
    node: OnnxNode,
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    inner, outputs, block, bits = (*map(node.attribute, ("K", "N", "block_size")), node.attribute("bits", 4))
    if node.attribute("weight_prepacked", 0):
        raise UnsupportedError("weights that are prepacked for one device cannot be read")
    x, blocks = ops.assume_shape(x, shape=(*x.shape[:-1], inner)), ceil_divide(inner, block)
    if weights.size == 0:
        return plus(ops.full((*x.shape[:-1], outputs), 0, x.dtype), bias)
    weights, scales = (
        ops.reshape(weights, shape=(outputs, blocks, block * bits // 8)),
        ops.reshape(scales, shape=(outputs, blocks)),
    )
    if zero_points is not None:
        zero_points = ops.reshape(zero_points, shape=(outputs, -1))
        if zero_points.dtype == np.uint8:
            zero_points = ops.as_dtype(unpack_bits(zero_points, bits, blocks), x.dtype)
    if groups is None:
        return plus(packed_matmul(x, weights, scales, zero_points, bits=bits), bias)
    groups = ops.slice_axis(groups, 0, 0, inner)
    codes = ops.as_dtype(unpack_bits(ops.reshape(weights, shape=(outputs, -1)), bits, inner), x.dtype)
    centred = codes - (2 ** (bits - 1) if zero_points is None else ops.gather(zero_points, groups, axis=1))
    return plus(x @ ops.move_axis(centred * ops.gather(scales, groups, axis=1), 0, 1), bias)


@converts("GatherBlockQuantized", domain=DOMAIN)
def _(node: OnnxNode, table: Value, indices: Value, scales: Value, zero_points: Value | None = None) -> Value:
    """Picks the rows before it dequantises them. An index out of range gives zeros."""
    axis = normal_axis(node.attribute("gather_axis", 0), table.rank)
    blocked = normal_axis(node.attribute("quantize_axis", 1), table.rank)
    length, bits = table.shape[axis], node.attribute("bits", 4)
    block = node.attribute("block_size", 128) or table.shape[blocked]
    indices = ops.as_dtype(indices, np.int64)
    indices = ops.where(indices < 0, indices + length, indices)
    rows = ops.clip(flattened(indices), 0, length - 1)
    codes = ops.gather(table, rows, axis=axis)
    codes = unpack_bits(codes, bits) if table.dtype == np.uint8 else codes

    def spread(parameter: Value) -> Value:
        if parameter.shape[axis] != 1:
            parameter = ops.gather(parameter, rows / block if axis == blocked else rows, axis=axis)
        if parameter.dtype == np.uint8:
            parameter = unpack_bits(parameter, bits, scales.shape[-1])
        return (
            parameter
            if axis == blocked
            else ops.gather(parameter, ops.iota(size=codes.shape[blocked]) / block, axis=blocked)
        )

    middle = np.uint8(2 ** (bits - 1)) if table.dtype == np.uint8 else None
    result = ops.dequantize(codes, spread(scales), middle if zero_points is None else spread(zero_points))
    result = ops.where(ops.along_axis(ops.equal(rows, flattened(indices)), axis, table.rank), result, 0)
    return ops.reshape(result, shape=replaced(result.shape, axis, *indices.shape))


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
    a, b = (ops.move_axis(x, 0, 1) if node.attribute(name, 0) else x for x, name in ((a, "transA"), (b, "transB")))
    total = plus(integer_matmul(node, a, b, a_zero, b_zero), bias)
    total_scale = product_scale(a_scale * node.attribute("alpha", 1.0), b_scale)
    if scale is None or zero_point is None:
        return ops.as_dtype(total, np.float32) * total_scale
    return requantized(total, total_scale, scale, zero_point)


def _real(x: Any, scale: Any, zero_point: Value | None) -> Value:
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
    channels_last = node.attribute("channels_last", 0)
    real = _real(x, x_scale, x_zero)
    result = standard(node.op_type.removeprefix("QLinear"), node, ops.move_axis(real, -1, 1) if channels_last else real)
    return _like(x, ops.move_axis(result, 1, -1) if channels_last else result, scale, zero_point)


@converts("QLinearSoftmax", domain=DOMAIN)
def _(node: OnnxNode, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero_point: Value) -> Value:
    axis, real = normal_axis(node.attribute("axis", -1), x.rank), _real(x, x_scale, x_zero)
    if node.attribute("opset") < 13:
        real = ops.reshape(real, shape=(*x.shape[:axis], product(x.shape[axis:])))
    return _like(x, ops.reshape(ops.softmax(real, axis=axis), shape=x.shape), scale, zero_point)


@converts("QLinearConcat", domain=DOMAIN)
def _(node: OnnxNode, scale: Value, zero_point: Value, *triples: Value) -> Value:
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return ops.concatenate(*(_like(zero_point, part, scale, zero_point) for part in parts), axis=node.attribute("axis"))


@converts("QLinearWhere", domain=DOMAIN)
def _(node: OnnxNode, condition: Value, *operands: Value) -> Value:
    return _like(operands[0], ops.where(condition, _real(*operands[:3]), _real(*operands[3:6])), *operands[6:])
