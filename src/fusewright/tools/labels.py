"""Names for graphs that were built by hand, so that the tools can speak of every node and value."""

from __future__ import annotations

from typing import Any

from fusewright.ir import Graph, Node, Value, rebuild


def labelled(graph: Graph) -> Graph:
    """The graph, in which each node that computes something has an origin, and each such node's value a name."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    output_names = {value: name for name, value in graph.outputs.items()}

    def label(node: Node, inputs: list[Any]) -> tuple[Value, ...] | None:
        if node.origins or not node.operands:
            return None
        name, types = f"{node.op.name}_{positions[node]}", [value.type for value in node.outputs]
        copy = Node(node.op, tuple(inputs), node.attributes, types, node.requirements, (name,))
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.name = old.name or output_names.get(old) or f"{name}:{old.index}"
        return copy.outputs

    return rebuild(graph, label)
