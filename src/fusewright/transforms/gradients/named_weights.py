"""Weights are the named float constants of a graph and of its branches and loops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.ir import Array, Graph, Node, Value, is_float, rebuild, subgraphs


def weight_constants(graph: Graph) -> dict[str, list[Value]]:
    """For each weight, the constants that have its name."""
    found: dict[str, list[Value]] = {}
    graphs = [graph]
    for current in graphs:
        for node in current.nodes:
            graphs.extend(subgraphs(node).values())
            if node.op is ops.constant_op and node.output.name and is_float(node.output.dtype):
                found.setdefault(node.output.name, []).append(node.output)
    return found


def weights(graph: Graph, names: Iterable[str] | None = None) -> dict[str, Array]:
    """The arrays of all weights, or of those in `names`. They are not copies."""
    found = weight_constants(graph)
    arrays = {}
    for name in found if names is None else [names] if isinstance(names, str) else names:
        if name not in found:
            raise GraphError(f"the graph has no weight {name!r}; its weights are {listed(found)}")
        first, *others = (value.node.attributes["array"] for value in found[name] if value.node)
        if not all(other is first or np.array_equal(other, first, equal_nan=True) for other in others):
            raise GraphError(f"different constants share the name {name!r}")
        arrays[name] = first
    return arrays


def listed(names: Collection[str], shown: int = 12) -> str:
    return ", ".join([*map(repr, list(names)[:shown]), *["..."] * (len(names) > shown)]) or "none"


def weights_as_inputs(graph: Graph, names: Iterable[str] | None = None) -> Graph:
    """The graph with further inputs in place of all its weights, or of those in `names`.

    Callers may leave these inputs out, since the old arrays become their defaults.
    """
    arrays = weights(graph, names)
    for value in graph.inputs:
        if value.name in arrays:
            raise GraphError(f"{value.name!r} names both an input and a weight")
    inputs = {name: ops.input(name, array.shape, array.dtype) for name, array in arrays.items()}
    return _reading(graph, inputs).replace(defaults={**graph.defaults, **arrays})


def _reading(graph: Graph, inputs: Mapping[str, Value]) -> Graph:
    """The graph with these further inputs, each in place of the weight that it is keyed by."""

    def transform(node: Node, operands: list[Value | None]) -> Value | Sequence[Value] | None:
        if node.op is ops.constant_op:
            return inputs.get(node.output.name) if is_float(node.output.dtype) else None
        bodies = subgraphs(node)
        needed = dict.fromkeys(name for body in bodies.values() for name in weight_constants(body) if name in inputs)
        if not needed:
            return None
        # Branches and loops pass their last operands on to their bodies.
        captured = {name: Value(inputs[name].type, f"weight_{name}") for name in needed}
        bodies = {role: _reading(body, captured) for role, body in bodies.items()}
        return node.with_inputs([*operands, *(inputs[name] for name in needed)], **bodies).outputs

    return rebuild(graph, transform, inputs=[*graph.inputs, *inputs.values()])


def inputs_as_weights(graph: Graph, names: Collection[str]) -> Graph:
    """Undoes `weights_as_inputs` for these inputs."""
    given = {
        value: ops.constant(graph.defaults[value.name], name=value.name)
        for value in graph.inputs
        if value.name in names
    }
    inputs = [value for value in graph.inputs if value not in given]
    defaults = {name: array for name, array in graph.defaults.items() if name not in names}
    return rebuild(graph, lambda node, operands: None, given, inputs=inputs, defaults=defaults)
