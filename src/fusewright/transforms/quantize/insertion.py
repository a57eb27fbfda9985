"""Building the graph of `quantize` and `dequantize` nodes that a plan describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Graph, Node, Value, rebuild
from fusewright.lower.qdq.rules import CONVOLUTIONS, SLOPE_STEPS
from fusewright.lower.qdq.scaled_integers import EXACT_IN_FLOAT32
from fusewright.transforms.quantize.calibration import Range, Statistics, grid_for
from fusewright.transforms.quantize.plan import Plan, weights_position

LARGEST_BIAS = EXACT_IN_FLOAT32 // 2
"""In steps. ONNX dequantises it to float32, and the CPU target rescales its sum with the products there."""


class Candidate(NamedTuple):
    graph: Graph
    counterparts: dict[Value, Value]
    """Which of its values to compare with each value of the float graph."""
    biased: dict[Value, Node]
    """For each layer's sums with their bias, the float node that adds it."""


def insert_quantisation(
    plan: Plan, statistics: Mapping[Value, Statistics], ranges: Mapping[Value, Range], drifts: Mapping[Node, Array]
) -> Candidate:
    """`drifts` are taken off the biases of the nodes that add them."""
    grids = {value: grid_for(*map(np.float64, ranges[source])) for value, source in plan.range_sources.items()}
    rounded: dict[Value, Value] = {}
    biases: dict[Node, Value] = {}
    counterparts: dict[Value, Value] = {}
    biased: dict[Value, Node] = {}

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
                x, adder = node.inputs[1 - position], plan.bias_adder(node, plan.integer)
                bias: Any = adder and next(
                    value.constant for value in adder.operands[::-1] if value.constant is not None
                )
                bias = bias.ravel() - drifts[adder] if adder and adder in drifts else bias
                inputs[position], integer_bias = _weights(
                    node, position, bias, grids[x][0], statistics[x], node in plan.last_layers
                )
                if adder and integer_bias:
                    biases[adder] = integer_bias
            if node.op is ops.leaky_relu and inputs[1].size > 1:
                inputs[1] = ops.constant(np.rint(inputs[1].constant * SLOPE_STEPS) / SLOPE_STEPS)
            if node in biases:
                inputs[2 if node.op in CONVOLUTIONS else int(node.inputs[0].constant is None)] = biases[node]
        results = node.with_inputs(inputs).outputs
        counterparts.update(zip(node.outputs, results, strict=True))
        if node in biases:
            biased[results[0]] = node
        if node not in plan.integer or node.output not in grids:
            return results
        result = as_stored(node.output, results[0])
        # A value on the range of a later one is clipped on purpose, which is no error.
        if plan.range_sources[node.output] is node.output or node.output in plan.graph.roots:
            counterparts[node.output] = result
        return result

    return Candidate(rebuild(plan.graph, transform), counterparts, biased)


def _weights(
    node: Node, position: int, bias: Any, input_scale: Array, seen: Statistics, is_last: bool
) -> tuple[Value, Value | None]:
    """The layer's weights in int8 and its bias in int32, each behind a `dequantize`."""
    weights = node.inputs[position].constant
    axis = {ops.conv: 0, ops.conv_transpose: 1}.get(node.op, weights.ndim - 2 + position)
    shape = (-1, *[1] * (weights.ndim - 1 - axis))
    others = tuple(other for other in range(weights.ndim) if other != axis)
    finest, offsets = np.abs(weights).max(others) / 127, 0 if bias is None else np.abs(bias.ravel()) / input_scale
    scale = np.maximum(finest, offsets / LARGEST_BIAS)
    scale = np.where(scale > 1e-20, scale, max(scale.max(), 1e-20)).astype(np.float32)
    if is_last:
        scale = _in_octaves(scale, 255 * np.abs(weights).sum(others) + offsets, scale > finest)
    steps = np.rint(weights / scale.reshape(shape)).astype(np.int8)
    stored = ops.dequantize(steps, scale.reshape(shape), np.zeros(scale.shape, np.int8).reshape(shape))
    if bias is None:
        return stored, None
    corrected = bias.ravel() - _mean_shift(node, steps * scale.reshape(shape) - weights, seen)
    bias_steps = np.rint(corrected / (input_scale * scale)).astype(np.int32)
    return stored, ops.dequantize(bias_steps, input_scale * scale)


def _in_octaves(scale: Array, reach: Array, is_dead: Array) -> Array:
    """The scales, raised to differ by powers of two, so that shifts give all the sums one scale exactly.

    `reach` over a scale bounds a channel's sums. A dead channel is raised until its shift fits 32 bits.
    """
    octaves = np.floor(np.log2(scale.max() / scale.astype(np.float64))).astype(int)
    spare_bits = max(29 - int(reach.max() / scale.max()).bit_length(), 0)
    return np.ldexp(scale.max(), -np.where(is_dead, np.minimum(octaves, spare_bits), octaves))


def _mean_shift(node: Node, error: Array, seen: Statistics) -> Any:
    """How far the error in the weights moves each channel on average. The bias can undo that."""
    mean = seen.means.get(1 if node.op is ops.conv else node.inputs[0].rank - 1)
    if mean is None or node.op is ops.conv_transpose:
        return 0
    if node.op is ops.matmul:
        return mean @ error
    groups, depth = node.attributes["groups"], error.shape[1]
    by_group = error.reshape(groups, len(error) // groups, depth, -1).sum(3)
    return (by_group @ mean.reshape(groups, depth, 1)).ravel()
