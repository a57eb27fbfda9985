"""The contents of values that are known before the model runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.evaluate import run_node
from fusewright.ir import Array, Dimension, Node, Op, Value, dimensions, is_integer, topological_order
from fusewright.ir.dimensions import as_dimension, product

LARGEST_FOLDED = 1024
MOVES = {ops.reshape, ops.slice, ops.concatenate, ops.transpose, ops.broadcast_to, ops.gather}
ON_SIZES: dict[Op, Callable[..., Dimension]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.maximum: dimensions.maximum,
    ops.minimum: dimensions.minimum,
}


def contents(value: Value) -> Array | None:
    """The array of a constant, or of a small value made from constants and sizes. Symbolic sizes give objects."""
    if value.constant is not None:
        return value.constant
    known: dict[Any, Any] = {}
    for node in topological_order([value], lambda item: item.constant is None and not _is_small(item)):
        operands = [item and known.get(item) for item in node.inputs]
        if all(item in known for item in node.operands) and (results := _evaluate(node, operands)) is not None:
            known.update(zip(node.outputs, results, strict=True))
    return known.get(value)


def _is_small(value: Value) -> bool:
    return isinstance(value.size, int) and value.size <= LARGEST_FOLDED


def _evaluate(node: Node, operands: list[Any]) -> list[Array] | None:
    result: Any
    if node.op is ops.dimensions:
        result = np.array(node.attributes["values"], object).reshape(node.output.shape)
    elif node.symbols or not node.op.pure:
        return None
    elif all(array is None or array.dtype != object for array in operands):
        return run_node(node, operands)
    elif node.op in MOVES and node.op.meaning:
        result = node.op.meaning(*operands, **node.attributes)
    elif node.op in ON_SIZES:
        result = np.frompyfunc(ON_SIZES[node.op], 2, 1)(*(array.astype(object) for array in operands))
    elif node.op is ops.reduce_product and node.output.size == 1:
        result = np.full(node.output.shape, product(operands[0].flat), object)
    elif node.op is ops.cast and is_integer(node.output.dtype):
        result = operands[0]
    else:
        return None
    result = np.asarray(result, object)
    return [result.astype(node.output.dtype) if all(isinstance(item, int) for item in result.flat) else result]


def known(value: Value, role: str) -> Array:
    """The contents of a value that must not depend on the inputs."""
    array = contents(value)
    if array is None or array.dtype == object:
        raise UnsupportedError(f"{role} must be constant")
    return array


def integers(value: Value, role: str) -> list[int]:
    return [int(item) for item in known(value, role).flat]


def sizes(value: Value) -> list[Dimension]:
    """The elements of an integer tensor as sizes. They may be negative, and may depend on data."""
    array = contents(value)
    if array is not None:
        return [as_dimension(item) for item in array.ravel().tolist()]
    if not _is_small(value):
        raise UnsupportedError(f"{value.type} cannot be a list of sizes")
    flat = ops.reshape(ops.as_dtype(value, np.int64), shape=(-1,))
    return [ops.as_size(ops.gather(flat, np.array(index)), signed=True) for index in range(int(flat.size))]


def tensor_of_sizes(values: Sequence[Dimension], dtype: Any) -> Value:
    if all(isinstance(size, int) for size in values):
        return ops.constant(values, dtype)
    return ops.as_dtype(ops.dimensions(values=tuple(values), shape=(len(values),)), dtype)


def permuted(x: Value, *permutation: int) -> Value:
    """A transpose. A constant stays one, as a view."""
    if x.constant is not None and len(permutation) == x.rank:
        return ops.constant(x.constant.transpose(permutation))
    return ops.transpose(x, permutation=permutation)
