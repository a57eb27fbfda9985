"""Spellings of softmax, the norms and attention. Where ONNX has no op, they take the form that ONNX Runtime fuses."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.movement import zeros
from fusewright.frontends.onnx_export.writer import Spelled, Writer, spells
from fusewright.ir import Node, Shape, Value
from fusewright.ir.attributes import symbols_in


@spells(ops.softmax, ops.log_softmax)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), axis = node.inputs, node.attributes["axis"]
    if writer.opset >= 13 or all(size == 1 for size in x.shape[axis + 1 :]):
        return writer.emit("Softmax" if node.op is ops.softmax else "LogSoftmax", x, axis=axis)
    # Older opsets take all the axes from `axis` on as one.
    return ops.move_axis(node.op(ops.move_axis(x, axis, -1)), -1, axis)


@spells(ops.batch_norm)
def _(writer: Writer, node: Node) -> Spelled:
    x, *statistics = node.inputs
    if x.rank < 2 or any(value.shape != x.shape[1:2] for value in statistics):
        return None
    is_test = 1 if writer.opset < 7 else None
    return writer.emit("BatchNormalization", *node.inputs, epsilon=float(node.attributes["epsilon"]), is_test=is_test)


def _fitted(parameter: Value | None, neutral: int, x: Value, shape: Shape, trailing: int = 0) -> Value | None:
    """A scale or bias as a tensor of `shape`, if it varies just along those axes, which `trailing` more follow."""
    if parameter is None:
        if symbols_in(shape):
            return ops.full(shape, neutral, x.dtype)
        return ops.constant(zeros(shape, x.dtype) + neutral, x.dtype)
    wanted = (*shape, *(1,) * trailing)
    fits = (1,) * (x.rank - parameter.rank) + parameter.shape == (1,) * (x.rank - len(wanted)) + wanted
    return ops.reshape(parameter, shape=shape) if fits else None


def _norm_inputs(node: Node) -> tuple[Value, Value | None, Value | None]:
    return node.inputs[0], node.inputs[1], node.inputs[2] if node.op is ops.layer_norm else None


def _affine(result: Value, scale: Value | None, bias: Value | None) -> Value:
    result = result if scale is None else result * scale
    return result if bias is None else result + bias


@spells(ops.layer_norm)
def instance_norm(writer: Writer, node: Node) -> Spelled:
    (x, scale, bias), axes = node.inputs, node.attributes["axes"]
    if x.rank < 3 or axes != tuple(range(2, x.rank)) or x.dtype == np.float64:
        return None
    parameters = [_fitted(item, neutral, x, x.shape[1:2], len(axes)) for item, neutral in ((scale, 1), (bias, 0))]
    if not all(parameters) or (x.rank == 3 and not scale and not bias and isinstance(x.shape[2], int)):
        return None
    return writer.emit("InstanceNormalization", x, *parameters, epsilon=float(node.attributes["epsilon"]))


@spells(ops.layer_norm, ops.rms_norm)
def _(writer: Writer, node: Node) -> Spelled:
    (x, scale, bias), axes = _norm_inputs(node), node.attributes["axes"]
    if not axes or axes != tuple(range(axes[0], x.rank)) or x.dtype == np.float64:
        return None  # ONNX's norms would compute the statistics in float32.
    shape = x.shape[axes[0] :]
    if not (inner_scale := _fitted(scale, 1, x, shape)):
        return _affine(node.op(x, **node.attributes), scale, bias)
    inner_bias = bias and _fitted(bias, 0, x, shape)
    op_type = "LayerNormalization" if node.op is ops.layer_norm else "RMSNormalization"
    wire = writer.emit(op_type, x, inner_scale, inner_bias, axis=-len(axes), epsilon=float(node.attributes["epsilon"]))
    return _affine(writer.value(wire, x.shape), None, None if inner_bias else bias)


@spells(ops.layer_norm, ops.rms_norm)
def _(writer: Writer, node: Node) -> Spelled:
    (x, scale, bias), axes = _norm_inputs(node), node.attributes["axes"]
    if x.dtype.itemsize < 4 or not axes:
        return None  # The squares would overflow.

    def mean(value: Value) -> Value:
        wire = writer.emit("ReduceMean", value, axes=[axis - x.rank * (writer.opset >= 11) for axis in axes])
        return writer.value(wire, [1 if axis in axes else size for axis, size in enumerate(x.shape)])

    if all(isinstance(size, int) for size in x.shape[axes[0] :]) and axes == tuple(range(axes[0], x.rank)):
        # ONNX Runtime recognises a norm only if it has all its parameters.
        scale = scale or _fitted(None, 1, x, x.shape[axes[0] :])
        bias = bias or (_fitted(None, 0, x, x.shape[axes[0] :]) if node.op is ops.layer_norm else None)
    centred = x - mean(x) if node.op is ops.layer_norm else x
    return _affine(centred / ops.sqrt(mean(centred**2) + node.attributes["epsilon"]), scale, bias)


@spells(ops.attention)
def _(writer: Writer, node: Node) -> Spelled:
    (query, key, value, mask), options = node.inputs, node.attributes
    if mask is not None and mask.dtype == np.bool_:
        if options["fill"] != -np.inf:
            return None
        finite = mask.constant is not None and mask.constant.any(-1).all()
    else:
        finite = mask is None or (mask.constant is not None and np.isfinite(mask.constant).any(-1).all())
    # ONNX gives zeros for a query that sees no key.
    surely_seen = finite and (mask is None or options["causal"] is None)
    if options["causal"] not in (None, 0) or options["scale"] <= 0 or not (surely_seen or options["zero_masked_rows"]):
        return None
    if mask is not None:  # A short last axis would be padded, not stretched.
        mask = ops.broadcast_to(mask, shape=(*mask.shape[:-2], query.shape[2], key.shape[2]))
    is_causal = None if options["causal"] is None else 1
    return writer.emit("Attention", query, key, value, mask, scale=float(options["scale"]), is_causal=is_causal)
