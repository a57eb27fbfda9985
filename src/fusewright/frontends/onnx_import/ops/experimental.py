"""Ops that left the standard with opset 10, but that older files still use."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import convert_as, converts
from fusewright.ir import Value


@converts("Affine")
def _(node: OnnxNode, x: Value) -> Value:
    return x * node.number("alpha", 1.0) + node.number("beta", 0.0)


@converts("Scale", "ImageScaler")
def _(node: OnnxNode, x: Value) -> Value:
    scaled, bias = x * node.number("scale", 1.0), node.numbers("bias", ())
    return scaled + ops.along_axis(ops.constant(np.array(bias, x.dtype)), 1, x.rank) if bias else scaled


@converts("ScaledTanh", "ParametricSoftplus")
def _(node: OnnxNode, x: Value) -> Value:
    activation = ops.tanh if node.op_type == "ScaledTanh" else ops.softplus
    return activation(x * node.number("beta")) * node.number("alpha")


@converts("Crop")
def _(node: OnnxNode, x: Value) -> Value:
    left, top, right, bottom = node.integers("border")
    space = node.integers("scale", ()) or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.slice(x, starts=(0, 0, top, left), sizes=(*x.shape[:2], *space))


@converts("DynamicSlice")
def _(node: OnnxNode, *inputs: Value | None) -> Value:
    return convert_as("Slice", node, *inputs)
