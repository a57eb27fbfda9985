"""A quantised ONNX model converts from and to floats at its ends. In C, those ends are its integers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Value, rebuild
from fusewright.ir.state import state_pairs
from fusewright.lower.ranges import Range, find_ranges
from fusewright.ops.fixed_point import rescale
from fusewright.ops.quantisation import Quantisation

Scaling = tuple[float, int]
"""A scale and a zero point."""

PORT_DTYPES = (np.int8, np.uint8, np.int16, np.uint16, np.int32)
VIEWS = (ops.reshape, ops.transpose)


def _scaling(node: Node) -> Scaling | None:
    """That of a `quantize` or a `dequantize`, if one serves the whole tensor."""
    found = Quantisation.of(node)
    if not found or not found.per_tensor or found.dtype not in PORT_DTYPES or not 0 < found.scale < np.inf:
        return None
    return float(found.scale), int(found.zero_point)


def _quantisers(graph: Graph, value: Value) -> list[Node]:
    """The nodes that quantise an input alike, perhaps behind views. None unless they are all that reads it."""
    found, pending = [], [value]
    while pending:
        if (current := pending.pop()) in graph.roots:
            return []
        for user in graph.users.get(current, ()):
            if user.op in VIEWS:
                pending.append(user.output)
            elif user.op is ops.quantize and _scaling(user):
                found.append(user)
            else:
                return []
    return found if len({(_scaling(node), node.output.dtype) for node in found}) == 1 else []


def _steps(ranges: Mapping[Value, Range], node: Node) -> tuple[Value, Scaling] | None:
    """The integers that stand for the result of a `dequantize`. A layer's sums get one fine scale for all channels."""
    steps, scales = node.inputs[0], node.inputs[1].constant
    if scaling := _scaling(node):
        return steps, scaling
    if node.inputs[2] or scales is None or scales.dtype != np.float32 or not np.all((scales > 0) & (scales < np.inf)):
        return None
    if steps.shape != node.output.shape or (limits := ranges.get(steps)) is None:
        return None
    shares = scales.astype(np.float64) / scales.max()
    spare_bits = 30 - int(np.max(np.maximum(-limits[0], limits[1]) * shares) + 1).bit_length()
    unit = float(scales.max()) / 2 ** max(spare_bits, 0)
    return (rescale(steps, shares * 2**spare_bits), (unit, 0)) if spare_bits >= 0 else None


def with_integer_ports(graph: Graph) -> tuple[Graph, dict[str, Scaling]]:
    """The graph without those conversions, and the scaling of each input and output that lost one. State keeps them."""
    scalings: dict[str, Scaling] = {}
    inputs, dropped, pairs = {value: value for value in graph.inputs}, set(), state_pairs(graph)
    for value in graph.inputs:
        if value.name not in pairs and (nodes := _quantisers(graph, value)) and (scaling := _scaling(nodes[0])):
            inputs[value] = ops.input(value.name, value.shape, nodes[0].output.dtype)
            scalings[value.name] = scaling
            dropped.update(nodes)
    graph = rebuild(graph, lambda node, new: new[0] if node in dropped else None, inputs, inputs=list(inputs.values()))
    outputs, ranges = dict(graph.outputs), find_ranges(graph)
    for name, value in graph.outputs.items():
        if name in pairs.values():
            continue
        last = []
        while value.node and value.op in (*VIEWS, ops.relu):
            last.append(value.node)
            value = value.node.inputs[0]
        if value.node and value.op is ops.dequantize and (found := _steps(ranges, value.node)):
            steps, scalings[name] = found
            for node in reversed(last):
                steps = ops.maximum(steps, found[1][1]) if node.op is ops.relu else node.with_inputs([steps]).output
            outputs[name] = steps
    return graph.replace(outputs=outputs), scalings
