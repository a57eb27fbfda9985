"""Names for graphs that were built by hand, so that the tools can speak of every node and value."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.ir import Graph, Node, Value, rebuild, subgraphs


def labelled(graph: Graph, prefix: str = "") -> Graph:
    """The graph, in which each node that computes something has an origin, and each such node's value a name."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    output_names = {} if prefix else {value: name for name, value in graph.outputs.items()}

    def label(node: Node, inputs: Sequence[Value | None]) -> tuple[Value, ...] | None:
        if node.origins or not node.operands:
            return None
        name = f"{prefix}{node.op.name}_{positions[node]}"
        bodies = {key: labelled(body, f"{name}/{key}/") for key, body in subgraphs(node).items()}
        copy = node.copy(inputs, (name,), bodies)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.name = old.name or output_names.get(old) or f"{name}:{old.index}"
        return copy.outputs

    return rebuild(graph, label)
