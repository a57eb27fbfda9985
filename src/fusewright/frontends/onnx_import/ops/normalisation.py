"""The norms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.precision import in_full_precision
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ir.dimensions import product
from fusewright.ops.movement import normal_axis


def _epsilon(node: OnnxNode) -> float:
    return node.number("epsilon", 1e-5)


def _moments(x: Value, axes: int | Sequence[int]) -> tuple[Value, Value]:
    mean = ops.reduce_mean(x, axes=axes, keepdims=True)
    centred = x - mean
    return mean, ops.reduce_mean(centred * centred, axes=axes, keepdims=True)


@converts("BatchNormalization")
def batch_norm(node: OnnxNode, x: Value, *parameters: Value) -> list[Value]:
    shape, dtype = x.shape, x.dtype
    node.ignore("is_test")  # The outputs that a node asks for tell the same.
    momentum = node.number("momentum", 0.9)
    if (not node.flag("spatial", True) and parameters[0].rank > 1) or x.rank < 2:
        x = ops.reshape(x, shape=[shape[0], product(shape[1:])])
    wide = max((value.dtype for value in (x, *parameters)), key=lambda item: item.itemsize)
    x = ops.as_dtype(x, wide)
    scale, bias, *stored = (ops.reshaped(ops.as_dtype(value, wide), [x.shape[1]]) for value in parameters)
    used, updated = stored, []
    if node.flag("training_mode") or (node.opset < 14 and any(map(node.wants, range(1, 5)))):
        used = [ops.reshaped(moment, [x.shape[1]]) for moment in _moments(x, [0, *range(2, x.rank)])]
        updated = [old * momentum + new * (1 - momentum) for old, new in zip(stored, used, strict=True)] + used
    result = ops.as_dtype(ops.batch_norm(x, scale, bias, *used, epsilon=_epsilon(node)), dtype)
    return [ops.reshaped(result, shape), *(ops.as_dtype(value, parameters[2].dtype) for value in updated)]


def _trailing_axes(node: OnnxNode, x: Value) -> range:
    return range(normal_axis(node.integer("axis", -1), x.rank), x.rank)


@converts("LayerNormalization")
def layer_norm(node: OnnxNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axes = _trailing_axes(node, x)
    result = ops.layer_norm(x, scale, bias, axes=axes, epsilon=_epsilon(node))
    stash = node.dtype("stash_type", np.float32)
    if node.output_count == 1:
        return [result]
    mean, variance = _moments(x if x.dtype == np.float64 else ops.as_dtype(x, np.float32), axes)
    return [result, ops.as_dtype(mean, stash), ops.as_dtype(1 / ops.sqrt(variance + _epsilon(node)), stash)]


@converts("RMSNormalization")
def rms_norm(node: OnnxNode, x: Value, scale: Value) -> Value:
    node.ignore("stash_type")  # Statistics are computed in float32 at least.
    options = {"axes": _trailing_axes(node, x), "epsilon": _epsilon(node)}
    if x.dtype == scale.dtype:
        return ops.rms_norm(x, scale, **options)
    return ops.cast(ops.rms_norm(x, **options), dtype=scale.dtype) * scale


@converts("InstanceNormalization")
def instance_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    scale, bias = (ops.along_axis(ops.reshaped(value, [x.shape[1]]), 1, x.rank) for value in (scale, bias))
    return ops.layer_norm(x, scale, bias, axes=range(2, x.rank), epsilon=_epsilon(node))


def group_norm(x: Value, scale: Value, bias: Value, groups: int, epsilon: float) -> Value:
    """`scale` and `bias` have an element for each channel or, as before opset 21, for each group."""
    if groups < 1:
        raise GraphError(f"there cannot be {groups} groups")
    batch, channels, *space = x.shape
    grouped = ops.reshape(x, shape=(batch, groups, channels // groups, *space))
    each = 1 if scale.size == groups else channels // groups
    scale, bias = (ops.reshape(value, shape=(groups, each, *[1] * len(space))) for value in (scale, bias))
    result = ops.layer_norm(grouped, scale, bias, axes=range(2, grouped.rank), epsilon=epsilon)
    return ops.reshape(result, shape=x.shape)


@converts("GroupNormalization")
def _(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    node.ignore("stash_type")  # Statistics are computed in float32 at least.
    return group_norm(x, scale, bias, node.integer("num_groups"), _epsilon(node))


@converts("LRN")
@in_full_precision
def _(node: OnnxNode, x: Value) -> Value:
    size = node.integer("size")
    if x.rank < 2:
        raise GraphError(f"{x.type} has no channels")
    squares = ops.reshape(x * x, shape=(x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    sums = ops.reshape(
        ops.sum_pool(squares, window=(size, 1), low=((size - 1) // 2, 0), high=(size // 2, 0)), shape=x.shape
    )
    base, exponent = (
        sums * (node.number("alpha", 1e-4) / size) + node.number("bias", 1.0),
        node.number("beta", 0.75),
    )
    return x / (ops.sqrt(base) * ops.sqrt(ops.sqrt(base)) if exponent == 0.75 else base**exponent)


@converts("LpNormalization")
def _(node: OnnxNode, x: Value) -> Value:
    order, axis = node.number("p", 2), node.integer("axis", -1)
    if order not in (1, 2):
        raise GraphError(f"p must be 1 or 2, not {order}")
    total = ops.reduce_sum(x * x if order == 2 else ops.absolute(x), axes=axis, keepdims=True)
    return ops.where(ops.equal(total, 0), 0, x / (ops.sqrt(total) if order == 2 else total))


@converts("MeanVarianceNormalization")
@in_full_precision
def _(node: OnnxNode, x: Value) -> Value:
    axes = node.integers("axes", () if node.flag("across_channels") else (0, 2, 3)) or None
    centred = x - ops.reduce_mean(x, axes=axes, keepdims=True)
    epsilon = node.number("epsilon", 1e-9)
    if not node.flag("normalize_variance", True):
        return centred
    deviation = ops.sqrt(ops.reduce_mean(centred * centred, axes=axes, keepdims=True))
    return centred / (deviation + epsilon)
