"""Float layers with int8 weights. Scaling the sums in place of the weights lets these stay bytes in flash."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.evaluate import run_node
from fusewright.ir import Array, Graph, Node, Value, rebuild
from fusewright.lower.qdq.scaled_integers import compact


def _steps_and_scales(weights: Value) -> tuple[Array, Array] | None:
    """Both in the shape of the weights, if these are a view of dequantised int8 constants without a zero point."""
    views = []
    while weights.node and weights.op in (ops.transpose, ops.reshape):
        views.append(weights.node)
        weights = weights.node.inputs[0]
    if not weights.node or weights.op is not ops.dequantize or weights.dtype != np.float32:
        return None
    steps, scales, zero = (value.constant if value else np.array(0) for value in weights.node.inputs)
    if steps is None or scales is None or zero is None or zero.any() or steps.dtype != np.int8:
        return None
    arrays = list(np.broadcast_arrays(steps.astype(np.float32), scales))
    for view in reversed(views):
        arrays = [run_node(view, [array])[0] for array in arrays]
    return arrays[0], arrays[1]


def scale_sums_not_weights(graph: Graph) -> Graph:
    def transform(node: Node, inputs: list[Any]) -> Value | None:
        is_layer = node.op is ops.conv or (node.op is ops.matmul and inputs[1].rank == 2)
        if not is_layer or not inputs[1].size or not (found := _steps_and_scales(inputs[1])):
            return None
        scales, axis = compact(found[1]), 0 if node.op is ops.conv else 1
        if scales.ndim and scales.size != scales.shape[axis]:
            return None
        if node.op is ops.matmul:
            return (inputs[0] @ found[0]) * scales.ravel()
        total = ops.conv(inputs[0], found[0], **node.attributes) * scales.reshape(-1, *[1] * (node.output.rank - 2))
        return total + ops.along_axis(inputs[2], 1, total.rank) if inputs[2] else total

    return rebuild(graph, transform)


def narrowest(weights: Array) -> Array:
    """Float weights as int8, if that holds them all exactly."""
    whole = np.all(np.abs(weights) <= 128) and np.array_equal(weights.clip(max=127).astype(np.int8), weights)
    return np.ascontiguousarray(weights, np.int8 if whole else np.float32)
