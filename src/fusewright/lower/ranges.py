"""The range of the int32 tensors in a quantised graph, from its weights and from the types of its activations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from fusewright import ops
from fusewright.evaluate import run_node
from fusewright.ir import Array, Graph, Node, Value
from fusewright.ir.dimensions import product
from fusewright.ops.fixed_point import requantize

Range: TypeAlias = tuple[Array, Array]
"""The least and greatest values, as int64 arrays that broadcast to the tensor."""
ABSENT: Range = np.array(0), np.array(0)


def range_of(value: Value, known: Mapping[Value, Range]) -> Range:
    if value.constant is not None:
        return (value.constant.astype(np.int64),) * 2
    if value.dtype == np.bool_:
        return np.array(0), np.array(1)
    return known.get(value) or (np.array(np.iinfo(value.dtype).min), np.array(np.iinfo(value.dtype).max))


def requantized(node: Node, x: Array) -> Array:
    arrays = [np.asarray(x, np.int32), *(value.constant for value in node.inputs[1:])]
    return run_node(node.with_inputs([ops.constant(array) for array in arrays]), arrays)[0].astype(np.int64)


def is_fixed_rescaling(node: Node) -> bool:
    if node.op is not requantize or node.inputs[0].dtype != np.int32 or node.attributes["rounding"] == "up":
        return False
    multiplier, shift = (value.constant for value in node.inputs[1:])
    return (
        multiplier is not None and shift is not None and bool(np.all((multiplier >= 0) & (shift >= 0) & (shift < 32)))
    )


def _layer_range(node: Node, known: Mapping[Value, Range]) -> Range | None:
    if (weights := node.inputs[1].constant) is None or weights.dtype.itemsize > 1:
        return None
    x, x_zero, zero = (range_of(value, known) if value else ABSENT for value in (node.inputs[0], *node.inputs[2:]))
    largest = np.max(np.maximum(x[1] - x_zero[0], x_zero[1] - x[0]))
    reach = np.abs(weights, dtype=np.int16) + int(np.max(np.abs(zero)))
    if node.op is ops.integer_conv:
        bound = largest * reach.reshape(len(reach), -1).sum(1, np.int64).reshape(-1, *[1] * (reach.ndim - 2))
    else:
        sums = reach.sum(max(reach.ndim - 2, 0), np.int64)
        bound = largest * (sums if reach.ndim == 2 else sums.max())
    return -bound, bound


def _result_range(node: Node, known: Mapping[Value, Range]) -> Range | None:
    op = node.op
    if op in (ops.integer_conv, ops.integer_matmul):
        return _layer_range(node, known)
    ranges: list[Range] = [range_of(value, known) if value else ABSENT for value in node.inputs]
    if op is ops.cast:
        return ranges[0]
    if op in (ops.transpose, ops.reshape, ops.slice, ops.broadcast_to):
        return np.min(ranges[0][0]), np.max(ranges[0][1])
    if op in (ops.reduce_sum, ops.sum_pool):
        count = product(
            node.attributes.get("window") or [node.inputs[0].shape[axis] for axis in node.attributes["axes"]]
        )
        known_count = isinstance(count, int) and count < 2**31
        return (
            (np.min(ranges[0][0], initial=0) * count, np.max(ranges[0][1], initial=0) * count) if known_count else None
        )
    if is_fixed_rescaling(node):
        return requantized(node, ranges[0][0]), requantized(node, ranges[0][1])
    if (
        op is ops.shift_left
        and node.inputs[1].constant is not None
        and np.all((ranges[1][0] >= 0) & (ranges[1][0] < 31))
    ):
        return ranges[0][0] << ranges[1][0], ranges[0][1] << ranges[1][0]
    if op is ops.pad and node.inputs[1] is None:
        return np.min(ranges[0][0], initial=0), np.max(ranges[0][1], initial=0)
    if op in (ops.where, ops.concatenate):
        parts = ranges[op is ops.where :]
        return min(np.min(low) for low, _ in parts), max(np.max(high) for _, high in parts)
    if op in (ops.add, ops.subtract, ops.multiply):
        corners = np.broadcast_arrays(*(getattr(np, op.name)(a, b) for a in ranges[0] for b in ranges[1]))
        return np.min(corners, 0), np.max(corners, 0)
    return None


def find_ranges(graph: Graph) -> dict[Value, Range]:
    """The ranges of the int32 values that cannot wrap around."""
    known: dict[Value, Range] = {}
    for node in graph.nodes:
        fits = all(value.dtype.kind in "iub" and value.dtype.itemsize <= 4 and value.size for value in node.operands)
        if fits and node.operands and node.output.dtype == np.int32 and node.output.size:
            found = _result_range(node, known)
            if found and np.min(found[0]) >= -(2**31) and np.max(found[1]) < 2**31:
                known[node.output] = found
    return known
