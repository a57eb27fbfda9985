"""Ops that left the standard with opset 10, but that older files still use."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.microsoft import standard
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value


@converts("Affine")
def _(node: OnnxNode, x: Value) -> Value:
    return x * node.attribute("alpha", 1.0) + node.attribute("beta", 0.0)


@converts("Scale", "ImageScaler")
def _(node: OnnxNode, x: Value) -> Value:
    scaled, bias = x * node.attribute("scale", 1.0), node.attribute("bias", ())
    return scaled + ops.along_axis(ops.constant(np.array(bias, x.dtype)), 1, x.rank) if bias else scaled


@converts("ScaledTanh", "ParametricSoftplus")
def _(node: OnnxNode, x: Value) -> Value:
    activation = ops.tanh if node.op_type == "ScaledTanh" else ops.softplus
    return activation(x * node.attribute("beta")) * node.attribute("alpha")


@converts("Crop")
def _(node: OnnxNode, x: Value) -> Value:
    left, top, right, bottom = node.attribute("border")
    space = node.attribute("scale", ()) or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.slice(x, starts=(0, 0, top, left), sizes=(*x.shape[:2], *space))


@converts("DynamicSlice")
def _(node: OnnxNode, *inputs: Value | None) -> Value:
    return standard("Slice", node, *inputs)
