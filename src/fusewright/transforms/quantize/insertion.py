"""Building the graph of `quantize` and `dequantize` nodes that a plan describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Graph, Node, Value, rebuild
from fusewright.transforms.quantize.calibration import Range, Statistics, grid_for
from fusewright.transforms.quantize.plan import Plan, weights_position

LARGEST_BIAS = 2**24
"""In steps. Larger ones are not exact in the float32 that ONNX dequantises to."""

Candidate = tuple[Graph, dict[Value, Value]]
"""A quantised graph, and which of its values to compare with each value of the float graph."""


def insert_quantisation(plan: Plan, statistics: Mapping[Value, Statistics], ranges: Mapping[Value, Range]) -> Candidate:
    grids = {value: grid_for(*map(np.float64, ranges[source])) for value, source in plan.range_sources.items()}
    rounded: dict[Value, Value] = {}
    biases: dict[Node, Value] = {}
    counterparts: dict[Value, Value] = {}

    def as_stored(old: Value, new: Value) -> Value:
        if old not in rounded:
            scale, zero_point = map(ops.constant, grids[old])
            rounded[old] = ops.dequantize(ops.quantize(new, scale, zero_point), scale, zero_point)
        return rounded[old]

    def transform(node: Node, inputs: list[Any]) -> Any:
        if node in plan.integer:
            inputs = [
                as_stored(old, new) if old in grids else new for old, new in zip(node.inputs, inputs, strict=True)
            ]
            if (position := weights_position(node)) is not None:
                x, adder = node.inputs[1 - position], _bias_adder(plan, node)
                bias = adder and next(value.constant for value in adder.operands[::-1] if value.constant is not None)
                inputs[position], integer_bias = _weights(node, position, bias, grids[x][0], statistics[x])
                if adder and integer_bias:
                    biases[adder] = integer_bias
            if node in biases:
                inputs[2 if node.op is ops.conv else int(node.inputs[0].constant is None)] = biases[node]
        results = node.with_inputs(inputs).outputs
        counterparts.update(zip(node.outputs, results, strict=True))
        if node not in plan.integer or node.output not in grids:
            return results
        result = as_stored(node.output, results[0])
        # A value on the range of a later one is clipped on purpose, which is no error.
        if plan.range_sources[node.output] is node.output or node.output in plan.graph.roots:
            counterparts[node.output] = result
        return result

    return rebuild(plan.graph, transform), counterparts


def _bias_adder(plan: Plan, node: Node) -> Node | None:
    """The node that adds a constant with one entry for each of the layer's channels."""
    if node.op is ops.conv:
        return node if node.inputs[2] else None
    user, weights = plan.only_user(node.output), node.inputs[1].constant
    if user and user.op is ops.add and plan.continues(user, plan.integer) and weights is not None and weights.ndim == 2:
        (bias,) = (value for value in user.inputs if value is not node.output)
        return user if bias.size == weights.shape[1] and bias.shape[-1:] == weights.shape[1:] else None
    return None


def _weights(node: Node, position: int, bias: Any, input_scale: Array, seen: Statistics) -> tuple[Value, Value | None]:
    """The layer's weights in int8 and its bias in int32, each behind a `dequantize`."""
    weights = node.inputs[position].constant
    axis = 0 if node.op is ops.conv else weights.ndim - 2 + position
    shape = (-1, *[1] * (weights.ndim - 1 - axis))
    scale = np.abs(weights).max(tuple(other for other in range(weights.ndim) if other != axis)) / 127
    if bias is not None:
        scale = np.maximum(scale, np.abs(bias.ravel()) / (input_scale * LARGEST_BIAS))
    scale = np.where(scale > 1e-20, scale, max(scale.max(), 1e-20)).astype(np.float32)
    steps = np.rint(weights / scale.reshape(shape)).astype(np.int8)
    stored = ops.dequantize(steps, scale.reshape(shape), np.zeros(scale.shape, np.int8).reshape(shape))
    if bias is None:
        return stored, None
    corrected = bias.ravel() - _mean_shift(node, steps * scale.reshape(shape) - weights, seen)
    bias_steps = np.rint(corrected / (input_scale * scale)).astype(np.int32)
    return stored, ops.dequantize(bias_steps, input_scale * scale)


def _mean_shift(node: Node, error: Array, seen: Statistics) -> Any:
    """How far the error in the weights moves each channel on average. The bias can undo that."""
    mean = seen.means.get(1 if node.op is ops.conv else node.inputs[0].rank - 1)
    if mean is None:
        return 0
    if node.op is ops.matmul:
        return mean @ error
    groups, depth = node.attributes["groups"], error.shape[1]
    by_group = error.reshape(groups, len(error) // groups, depth, -1).sum(3)
    return (by_group @ mean.reshape(groups, depth, 1)).ravel()
