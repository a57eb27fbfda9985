"""A quantised ONNX model converts from and to floats at its ends. In C, those ends are its integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Value, rebuild

Scaling = tuple[float, int]
"""A scale and a zero point."""

VIEWS = (ops.reshape, ops.transpose)


def _scaling(node: Node, steps: Value) -> Scaling | None:
    """That of a `quantize` or a `dequantize`, if one serves the whole tensor."""
    scale, zero = node.inputs[1].constant, node.inputs[2].constant if node.inputs[2] else np.array(0)
    fits = steps.dtype in (np.int8, np.uint8, np.int16, np.uint16) and node.inputs[0].shape == node.output.shape
    if not fits or scale is None or zero is None or scale.size != 1 or zero.size != 1 or not 0 < scale.item() < np.inf:
        return None
    return float(scale.item()), int(zero.item())


def _quantisers(graph: Graph, value: Value) -> list[Node]:
    """The nodes that quantise an input alike, perhaps behind views. None unless they are all that reads it."""
    found, pending = [], [value]
    while pending:
        if (current := pending.pop()) in graph.roots:
            return []
        for user in graph.users.get(current, ()):
            if user.op in VIEWS:
                pending.append(user.output)
            elif user.op is ops.quantize and _scaling(user, user.output):
                found.append(user)
            else:
                return []
    return found if len({(_scaling(node, node.output), node.output.dtype) for node in found}) == 1 else []


def with_integer_ends(graph: Graph) -> tuple[Graph, dict[str, Scaling]]:
    """The graph without those conversions, and the scaling of each input and output that lost one."""
    scalings: dict[str, Any] = {}
    inputs, dropped = {value: value for value in graph.inputs}, set()
    for value in graph.inputs:
        if nodes := _quantisers(graph, value):
            inputs[value] = ops.input(value.name, value.shape, nodes[0].output.dtype)
            scalings[value.name] = _scaling(nodes[0], nodes[0].output)
            dropped.update(nodes)
    graph = rebuild(graph, lambda node, new: new[0] if node in dropped else None, inputs, inputs=list(inputs.values()))
    outputs = dict(graph.outputs)
    for name, value in graph.outputs.items():
        views = []
        while value.node and value.op in VIEWS:
            views.append(value.node)
            value = value.node.inputs[0]
        if value.node and value.op is ops.dequantize and (scaling := _scaling(value.node, value.node.inputs[0])):
            outputs[name], scalings[name] = value.node.inputs[0], scaling
            for view in reversed(views):
                outputs[name] = view.with_inputs([outputs[name]]).output
    return graph.replace(outputs=outputs), scalings
