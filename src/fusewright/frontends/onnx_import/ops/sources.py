"""Tensors made from attributes and sizes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.shape_arithmetic import tensor_of_sizes
from fusewright.ir import STRING, Value, is_float
from fusewright.ir.dimensions import ceil_divide, maximum


@converts("Constant")
def constant(node: OnnxNode) -> Value:
    if len(node.attributes) != 1:
        raise GraphError(f"it needs exactly one attribute, but has {list(node.attributes)}")
    readers: dict[str, tuple[Callable[[str], object], DTypeLike | None]] = {
        "value": (node.array, None),
        "sparse_value": (node.array, None),
        "value_float": (node.number, np.float32),
        "value_floats": (node.numbers, np.float32),
        "value_int": (node.integer, np.int64),
        "value_ints": (node.integers, np.int64),
        "value_string": (node.text, STRING),
        "value_strings": (node.texts, STRING),
    }
    (name,) = node.attributes
    read, dtype = readers[name]
    return ops.constant(read(name), dtype)


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    return ops.full(node.sizes(shape), node.array("value").reshape(()) if node.has("value") else np.float32(0))


@converts("Shape")
def shape_of(node: OnnxNode, x: Value) -> Value:
    return tensor_of_sizes(x.shape[node.integer("start", 0) : node.integer("end", x.rank)])


@converts("Size")
def size_of(node: OnnxNode, x: Value) -> Value:
    return ops.as_value(x.size, np.int64)


@converts("Range")
def number_range(node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    dtype = start.dtype
    start, limit, delta = (ops.reshaped(value, ()) for value in (start, limit, delta))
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
    node.ignore("stash_type")  # Half floats count in float32.
    if is_float(dtype) and dtype.itemsize < 4:
        start, delta = (ops.cast(value, dtype=np.float32) for value in (start, delta))
    result = ops.as_dtype(result, start.dtype)
    result = result if known == 1 else result * delta
    return ops.as_dtype(result if node.known(start) == 0 else result + start, dtype)
