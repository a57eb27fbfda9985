"""Tensors made from attributes and sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.movement import as_scalar
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Value, is_float
from fusewright.ir.dimensions import ceil_divide, maximum

LITERAL_DTYPES: dict[str, Any] = {"value_float": np.float32, "value_int": np.int64, "value_string": STRING}


@converts("Constant")
def constant(node: OnnxNode) -> Value:
    if len(node.attributes) != 1:
        raise GraphError(f"it needs exactly one attribute, but has {list(node.attributes)}")
    (name,) = node.attributes
    return ops.constant(node.attribute(name), LITERAL_DTYPES.get(name.removesuffix("s")))


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    return ops.full(node.sizes(shape), node.attribute("value", np.zeros(1, np.float32)).reshape(()))


@converts("Shape")
def shape_of(node: OnnxNode, x: Value) -> Value:
    sizes = x.shape[node.attribute("start", 0) : node.attribute("end", None)]
    return _holding(sizes, (len(sizes),))


@converts("Size")
def size_of(node: OnnxNode, x: Value) -> Value:
    return _holding([x.size], ())


def _holding(sizes: Any, shape: tuple[int, ...]) -> Value:
    if all(isinstance(size, int) for size in sizes):
        return ops.constant(np.array(sizes, np.int64).reshape(shape))
    return ops.dimensions(values=sizes, shape=shape)


@converts("Range")
def number_range(node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    dtype = start.dtype
    start, limit, delta = map(as_scalar, (start, limit, delta))
    if (known := node.known(delta)) is not None and known == 0:
        raise GraphError("delta cannot be 0")
    ends = [node.scope.shapes.dimensions(value) for value in (start, limit)]
    if known is not None and ends[0] and ends[1]:
        distance, step = ends[1][0] - ends[0][0], int(known)
        count = maximum(ceil_divide(distance if step > 0 else -distance, abs(step)), 0)
    else:
        wide = np.float64 if is_float(dtype) else np.int64
        first, last, gap = (ops.as_dtype(value, wide) for value in (start, limit, delta))
        if is_float(dtype):
            steps = ops.cast(ops.ceil((last - first) / gap), dtype=np.int64)
        else:
            steps = (last - first + gap - ops.sign(gap)) / gap
        count = node.size(ops.maximum(steps, 0))
    result = ops.iota(size=count)
    if is_float(dtype) and dtype.itemsize < 4:
        start, delta = (ops.cast(value, dtype=np.float32) for value in (start, delta))
    result = ops.as_dtype(result, start.dtype)
    result = result if known == 1 else result * delta
    return ops.as_dtype(result if node.known(start) == 0 else result + start, dtype)
