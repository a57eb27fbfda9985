"""Ops that choose elements by their values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ir.dimensions import product
from fusewright.ops import selection
from fusewright.ops.movement import normal_axis


@converts("TopK")
def _(node: OnnxNode, x: Value, count: Value | None = None) -> Sequence[Value]:
    node.ignore("sorted")  # The order is then ours to choose.
    size = node.integer("k") if count is None else node.size(count)
    return selection.top_k(x, count=size, axis=node.integer("axis", -1), largest=node.flag("largest", True))


@converts("Hardmax")
def _(node: OnnxNode, x: Value) -> Value:
    axis, shape = normal_axis(node.integer("axis", -1 if node.opset >= 13 else 1), x.rank), x.shape
    if node.opset < 13:
        x = ops.reshape(x, shape=(*shape[:axis], product(shape[axis:])))
    if x.shape[axis] == 0:
        return ops.reshape(x, shape=shape)
    places = ops.along_axis(ops.iota(size=x.shape[axis]), axis, x.rank)
    return ops.reshape(ops.as_dtype(ops.equal(places, ops.argmax(x, axis=axis, keepdims=True)), x.dtype), shape=shape)


@converts("NonZero")
def _(node: OnnxNode, x: Value) -> Value:
    zero = np.array("", object) if x.dtype == object else np.zeros((), x.dtype)
    positions = ops.true_positions(ops.flattened(x if x.dtype == np.bool_ else ~ops.equal(x, zero)))
    return ops.stack(selection.unravel(positions, x.shape), 0) if x.rank else ops.full((0, positions.size), 0, np.int64)


@converts("Compress")
def _(node: OnnxNode, x: Value, condition: Value) -> Value:
    positions = ops.true_positions(ops.flattened(condition))
    return ops.gather(x if node.has("axis") else ops.flattened(x), positions, axis=node.integer("axis", 0))


@converts("Unique")
def _(node: OnnxNode, x: Value) -> Sequence[Value]:
    return selection.unique(
        x if node.has("axis") else ops.flattened(x), node.integer("axis", 0), node.flag("sorted", True)
    )


@converts("NonMaxSuppression")
def _(node: OnnxNode, boxes: Value, scores: Value, *options: Value | None) -> Value:
    limit, overlap, threshold = (
        None if option is None or option.size == 0 else ops.reshape(option, shape=())
        for option in (*options, None, None, None)[:3]
    )
    limit, overlap = limit or ops.constant(0, np.int64), overlap or ops.constant(0, boxes.dtype)
    return selection.non_max_suppression(boxes, scores, limit, overlap, threshold, node.flag("center_point_box"))


@converts("OneHot")
def _(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    size, axis = node.size(ops.as_dtype(depth, np.int64)), node.integer("axis", -1)
    indices = ops.unsqueeze(ops.as_dtype(indices, np.int64), axis)
    classes = ops.along_axis(ops.iota(size=size), axis, indices.rank)
    values = ops.assume_shape(values, shape=(2,))
    is_hot = ops.equal(ops.where(indices < 0, indices + size, indices), classes)
    return ops.where(is_hot, ops.gather(values, np.int64(1)), ops.gather(values, np.int64(0)))
