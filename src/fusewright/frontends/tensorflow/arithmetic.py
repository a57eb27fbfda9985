"""Constants, elementwise ops and reductions."""

from __future__ import annotations

import functools
import math

import numpy as np

from fusewright import ops
from fusewright.frontends.tensorflow.conversion import converts
from fusewright.frontends.tensorflow.graph_file import SourceNode
from fusewright.frontends.tensorflow_common.contents import integers, known, sizes
from fusewright.frontends.tensorflow_common.functions import BINARY, UNARY, select_rows
from fusewright.ir import Value, is_integer
from fusewright.ir.dimensions import ceil_divide, maximum

REDUCTIONS = {
    "Mean": ops.reduce_mean,
    "Sum": ops.reduce_sum,
    "Prod": ops.reduce_product,
    "Max": ops.reduce_max,
    "Min": ops.reduce_min,
    "Any": ops.reduce_max,
    "All": ops.reduce_min,
}


@converts("Const")
def _constant(node: SourceNode) -> Value:
    array = node.attribute("value")
    is_filled = array.size > 1 and not any(array.strides)
    return ops.full(array.shape, array.flat[0], array.dtype) if is_filled else ops.constant(array)


@converts(*UNARY)
def _unary(node: SourceNode, x: Value) -> Value:
    return UNARY[node.kind](x)


@converts(*BINARY)
def _binary(node: SourceNode, x: Value, y: Value) -> Value:
    return BINARY[node.kind](x, y)


@converts("LeakyRelu")
def _leaky_relu(node: SourceNode, x: Value) -> Value:
    return ops.leaky_relu(x, node.attribute("alpha", 0.2))


@converts("ClipByValue")
def _clip(node: SourceNode, x: Value, low: Value, high: Value) -> Value:
    return ops.clip(x, low, high)


@converts("AddN")
def _add_all(node: SourceNode, *terms: Value) -> Value:
    return functools.reduce(ops.add, terms)


@converts("Select", "SelectV2")
def _select(node: SourceNode, condition: Value, x: Value, y: Value) -> Value:
    return (select_rows if node.kind == "Select" else ops.where)(condition, x, y)


@converts("Cast")
def _cast(node: SourceNode, x: Value) -> Value:
    return ops.as_dtype(x, node.attribute("DstT"))


@converts(*REDUCTIONS)
def _reduce(node: SourceNode, x: Value, axes: Value) -> Value:
    return REDUCTIONS[node.kind](x, axes=integers(axes, "the axes"), keepdims=node.attribute("keep_dims", False))


@converts("ArgMax", "ArgMin")
def _extreme_position(node: SourceNode, x: Value, axis: Value) -> Value:
    (position,) = integers(axis, "the axis")
    found = (ops.argmax if node.kind == "ArgMax" else ops.argmin)(x, axis=position)
    return ops.as_dtype(found, node.attribute("output_type", np.int64))


@converts("Range")
def _range(node: SourceNode, start: Value, limit: Value, delta: Value) -> Value:
    if not is_integer(start.dtype):
        low, high, gap = (known(item, "a range of floats").item() for item in (start, limit, delta))
        return ops.cast(ops.iota(size=math.ceil((high - low) / gap)), dtype=start.dtype) * delta + start
    (first,), (last,), (step,) = sizes(start), sizes(limit), integers(delta, "the step")
    count = maximum(ceil_divide(last - first if step > 0 else first - last, abs(step)), 0)
    return ops.as_dtype(ops.iota(size=count) * step + first, start.dtype)


@converts("OneHot")
def _one_hot(node: SourceNode, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = node.attribute("axis", -1)
    classes = ops.along_axis(ops.iota(size=sizes(depth)[0]), axis, indices.rank + 1)
    return ops.where(ops.equal(ops.unsqueeze(ops.as_dtype(indices, np.int64), axis), classes), on, off)
