"""The norms."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.movement import reshaped
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ir.dimensions import product
from fusewright.ops.movement import normal_axis


def _epsilon(node: OnnxNode) -> float:
    return node.attribute("epsilon", 1e-5)


def _moments(x: Value, axes: Any) -> tuple[Value, Value]:
    mean = ops.reduce_mean(x, axes=axes, keepdims=True)
    centred = x - mean
    return mean, ops.reduce_mean(centred * centred, axes=axes, keepdims=True)


@converts("BatchNormalization")
def batch_norm(node: OnnxNode, x: Value, *parameters: Value) -> list[Value]:
    shape, dtype = x.shape, x.dtype
    if x.rank < 2 or (not node.attribute("spatial", 1) and parameters[0].rank > 1):
        x = ops.reshape(x, shape=[shape[0], product(shape[1:])])
    wide = max((value.dtype for value in (x, *parameters)), key=lambda item: item.itemsize)
    x = ops.as_dtype(x, wide)
    scale, bias, *stored = (reshaped(ops.as_dtype(value, wide), [x.shape[1]]) for value in parameters)
    used, updated = stored, []
    if node.attribute("training_mode", 0) or (node.opset < 14 and any(map(node.wants, range(1, 5)))):
        used = [reshaped(moment, [x.shape[1]]) for moment in _moments(x, [0, *range(2, x.rank)])]
        momentum = node.attribute("momentum", 0.9)
        updated = [old * momentum + new * (1 - momentum) for old, new in zip(stored, used, strict=True)] + used
    result = ops.as_dtype(ops.batch_norm(x, scale, bias, *used, epsilon=_epsilon(node)), dtype)
    return [reshaped(result, shape), *(ops.as_dtype(value, parameters[2].dtype) for value in updated)]


def _trailing_axes(node: OnnxNode, x: Value) -> range:
    return range(normal_axis(node.attribute("axis", -1), x.rank), x.rank)


@converts("LayerNormalization")
def layer_norm(node: OnnxNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axes = _trailing_axes(node, x)
    result = ops.layer_norm(x, scale, bias, axes=axes, epsilon=_epsilon(node))
    if node.output_count == 1:
        return [result]
    stash = node.dtype("stash_type", np.float32)
    mean, variance = _moments(x if x.dtype == np.float64 else ops.as_dtype(x, np.float32), axes)
    return [result, ops.as_dtype(mean, stash), ops.as_dtype(1 / ops.sqrt(variance + _epsilon(node)), stash)]


@converts("RMSNormalization")
def rms_norm(node: OnnxNode, x: Value, scale: Value) -> Value:
    options = {"axes": _trailing_axes(node, x), "epsilon": _epsilon(node)}
    if x.dtype == scale.dtype:
        return ops.rms_norm(x, scale, **options)
    return ops.cast(ops.rms_norm(x, **options), dtype=scale.dtype) * scale


@converts("InstanceNormalization")
def instance_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    scale, bias = (ops.along_axis(reshaped(value, [x.shape[1]]), 1, x.rank) for value in (scale, bias))
    return ops.layer_norm(x, scale, bias, axes=range(2, x.rank), epsilon=_epsilon(node))


@converts("GroupNormalization")
def group_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    if (groups := node.attribute("num_groups")) < 1:
        raise GraphError(f"there cannot be {groups} groups")
    batch, channels, *space = x.shape
    grouped = ops.reshape(x, shape=(batch, groups, channels // groups, *space))
    # Before opset 21 there was one scale for each group, not for each channel.
    each = 1 if node.opset < 21 and scale.size != channels else channels // groups
    scale, bias = (ops.reshape(value, shape=(groups, each, *[1] * len(space))) for value in (scale, bias))
    result = ops.layer_norm(grouped, scale, bias, axes=range(2, grouped.rank), epsilon=_epsilon(node))
    return ops.reshape(result, shape=x.shape)
