"""Spellings of quantised arithmetic: QDQ by tensor, by axis or by block, and the integer products."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.elementwise import is_scalar
from fusewright.frontends.onnx_export.windows import window_attributes
from fusewright.frontends.onnx_export.writer import Spelled, Writer, expect, spells
from fusewright.ir import Dimension, Node, Shape, Value
from fusewright.ops.packed import dynamic_quantize
from fusewright.ops.quantisation import compact


def _shaped(value: Value, aligned: Shape, shape: Shape) -> Value:
    """The value stretched to `aligned`, and then as `shape`. Runtimes fuse only on parameters that are stored so."""
    if value.constant is not None and all(isinstance(size, int) for size in aligned):
        return ops.constant(np.broadcast_to(value.constant, aligned).reshape(shape))  # type: ignore[arg-type]
    return ops.reshape(ops.broadcast_to(value, shape=aligned), shape=shape)


def _granularity(x: Value, scale: Value, zero_point: Value | None) -> tuple[list[Value], dict[str, Dimension | None]]:
    """The scale and any zero point as ONNX wants them, with the attributes that say what they cover."""
    given = [scale] if zero_point is None else [scale, zero_point]
    shapes = [(1,) * (x.rank - value.rank) + value.shape for value in given]
    axes = [axis for axis in range(x.rank) if any(shape[axis] != 1 for shape in shapes)]
    aligned = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    if len(axes) < 2:
        shape = tuple(x.shape[axis] for axis in axes)
        return [_shaped(value, aligned, shape) for value in given], {"axis": axes[0] if axes else None}
    blocked = [axis for axis in range(x.rank) if aligned[axis] != x.shape[axis]] or [0]
    expect(len(blocked) == 1, "quantisation in blocks that span several axes")
    block_size = x.shape[blocked[0]] if aligned[blocked[0]] == 1 else 1
    return [_shaped(value, aligned, aligned) for value in given], {"axis": blocked[0], "block_size": block_size}


@spells(ops.quantize)
def requantised_product(writer: Writer, node: Node) -> Spelled:
    """An integer product, dequantised and then quantised in steps of 1, is what the QLinear ops compute."""
    x, step, zero_point = node.inputs
    scaling = writer.absorbable(x, ops.dequantize)
    if scaling is None or not is_scalar(step, 1) or zero_point.size != 1 or x.dtype != np.float32:
        return None
    (total, factor, offset), bias = scaling.inputs, None
    if factor.constant is None or offset is not None or total.shape != x.shape:
        return None
    if addition := writer.absorbable(total, ops.add):
        total, bias = sorted(addition.inputs, key=lambda value: value.op is not ops.integer_conv)
    product = writer.absorbable(total, ops.integer_conv) or writer.absorbable(total, ops.integer_matmul)
    if product is None or total.shape != x.shape or product.inputs[0].dtype != zero_point.dtype:
        return None
    (data, weights, data_zero, weights_zero), one = product.inputs, np.array(1, np.float32)
    convolves = product.op is ops.integer_conv
    axis, attributes = (1 if convolves else x.rank - 1), {}
    (factor,), covers = _granularity(x, factor, None)
    if covers["axis"] not in (None, axis) or "block_size" in covers or (not convolves and (bias or weights.rank != 2)):
        return None
    if convolves:
        attributes = {
            "group": product.attributes["groups"],
            **window_attributes(data, weights.shape[2:], product.attributes),
        }
    if bias is not None:
        (bias,), covers = _granularity(x, bias, None)
        if covers != {"axis": 1}:
            return None
    data_zero = _zero_point(data_zero or ops.constant(0, data.dtype))
    weights_zero = _zero_point(weights_zero or ops.constant(0, weights.dtype))
    inputs = data, one, data_zero, weights, factor, _shaped(weights_zero, factor.shape, factor.shape), one  # type: ignore[arg-type]
    op_type = "QLinearConv" if convolves else "QLinearMatMul"
    return writer.emit(op_type, *inputs, ops.reshape(zero_point, shape=()), bias, **attributes)


@spells(ops.quantize)
def _(writer: Writer, node: Node) -> Spelled:
    x, scale, zero_point = node.inputs
    if x.shape != node.output.shape:
        return None
    parameters, attributes = _granularity(x, scale, zero_point)
    saturate = None if node.attributes["saturate"] or "float8" not in zero_point.dtype.name else 0
    return writer.emit("QuantizeLinear", ops.as_dtype(x, scale.dtype), *parameters, saturate=saturate, **attributes)


@spells(ops.dequantize)
def _(writer: Writer, node: Node) -> Spelled:
    x, scale, zero_point = node.inputs
    if x.shape != node.output.shape:
        return None
    if zero_point is not None and x.dtype == np.int32:  # ONNX allows int32 no zero point but 0.
        if zero_point.constant is None or zero_point.constant.any():
            return None
        zero_point = None
    parameters, attributes = _granularity(x, scale, zero_point)
    return writer.emit("DequantizeLinear", x, *parameters, **attributes)


@spells(ops.dequantize_blocks)
def _(writer: Writer, node: Node) -> Spelled:
    same_shapes = len({value.shape for value in node.operands[1:]}) == 1
    return writer.emit("DequantizeLinear", *node.inputs, **node.attributes) if same_shapes else None


@spells(ops.block_matmul)
def _(writer: Writer, node: Node) -> Spelled:
    """The rounding of the activations goes in the model's metadata."""
    x, *weights = node.inputs
    return x @ ops.dequantize_blocks(*weights, axis=0, block_size=node.attributes["block_size"])


@spells(dynamic_quantize)
def _(writer: Writer, node: Node) -> Spelled:
    return writer.emit_several("DynamicQuantizeLinear", 3, node.inputs[0])


def _zero_point(value: Value | None, vector_of: Dimension | None = None) -> Value | None:
    """A zero point as a scalar, or as a vector if that length is allowed."""
    if value is None:
        return None
    value = value if value.constant is None or compact(value.constant).ndim else ops.constant(compact(value.constant))
    expect(
        value.size == 1 or value.shape[-1:] == (value.size,) == (vector_of,), "integer product with such zero points"
    )
    return _shaped(value, value.shape, () if value.size == 1 else (value.size,))


@spells(ops.integer_matmul)
def _(writer: Writer, node: Node) -> Spelled:
    a, b, a_zero, b_zero = node.inputs
    if any(zero and zero.rank > operand.rank for operand, zero in ((a, a_zero), (b, b_zero))):
        return None
    return writer.emit(
        "MatMulInteger", a, b, _zero_point(a_zero), _zero_point(b_zero, b.shape[1] if b.rank == 2 else None)
    )


@spells(ops.integer_conv)
def _(writer: Writer, node: Node) -> Spelled:
    x, weights, x_zero, weights_zero = node.inputs
    zeros = _zero_point(x_zero), _zero_point(weights_zero, weights.shape[0])
    attributes = window_attributes(x, weights.shape[2:], node.attributes)
    return writer.emit("ConvInteger", x, weights, *zeros, group=node.attributes["groups"], **attributes)
