"""float16 and bfloat16 models compute in float32, and round at casts and outputs."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.ir import HALF_FLOATS, Graph, Node, TensorType, Value, map_subgraphs, rebuild, subgraphs


def _is_half(value: Value | None) -> bool:
    return value is not None and isinstance(value.type, TensorType) and value.dtype in HALF_FLOATS


def _widened(value: Value) -> Value:
    return ops.cast(value, dtype=np.float32) if _is_half(value) else value


def widen_half_floats(graph: Graph) -> Graph:
    """The same graph, in which only casts, control flow and host nodes see half floats."""
    values = (*graph.inputs, *(output for node in graph.nodes for output in node.outputs))
    if not any(map(_is_half, values)) and not any(map(subgraphs, graph.nodes)):
        return graph

    def transform(node: Node, inputs: list[Value]) -> list[Value]:
        if node.op is ops.bitcast or "types" in node.attributes:
            pairs = zip(inputs, node.inputs, strict=True)
            inputs = [ops.as_dtype(new, old.dtype) if _is_half(old) else new for new, old in pairs]
        return [_widened(output) for output in map_subgraphs(node, inputs, widen_half_floats).outputs]

    wide = rebuild(graph, transform, {value: _widened(value) for value in graph.inputs})
    pairs = zip(graph.outputs.items(), wide.outputs.values(), strict=True)
    return wide.replace(
        outputs={name: ops.as_dtype(new, old.dtype) if _is_half(old) else new for (name, old), new in pairs}
    )
