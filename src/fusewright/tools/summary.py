"""A model in figures: its inputs, outputs, layers and nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright import ops
from fusewright.api import Shapes
from fusewright.evaluate.samples import sample_sizes
from fusewright.frontends import read
from fusewright.ir import Graph, Node, Symbol, Value, subgraphs
from fusewright.tools.costs import bytes_moved, bytes_of, evaluated, operations
from fusewright.transforms.extract import varying_values

OPENS_LAYER = (ops.matmul, ops.attention, ops.integer_matmul, ops.branch, ops.loop, ops.opaque)


@dataclass(frozen=True)
class Row:
    """One node of the source model, or a layer of them. A shared weight counts for its first reader."""

    name: str
    nodes: list[str]
    ops: list[str]
    inputs: list[str]
    outputs: dict[str, str]
    parameters: int
    operations: int
    bytes: int
    runs: str
    """"compiled", "host" or "unsupported"."""


@dataclass(frozen=True)
class Summary:
    """Figures that depend on symbolic sizes are for `sizes`."""

    name: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    sizes: dict[str, int]
    parameters: int
    parameter_bytes: int
    operations: int
    op_counts: dict[str, int]
    layers: list[Row]
    nodes: list[Row]


def summarise(source: Any, *, shapes: Shapes | None = None, sizes: Mapping[Symbol, int] | None = None) -> Summary:
    """Describe a graph, or whatever `load` takes. Unsupported ops are marked, not refused."""
    graph = read(source, shapes=shapes, keep_unknown=True)
    sizes, varying = sizes or sample_sizes(graph), varying_values(graph)
    working = [node for node in graph.nodes if node.output in varying or node.op is ops.opaque]
    weights = _weights_by_reader(graph, working)
    arithmetic = {node: operations(node, sizes) for node in working}

    def row(nodes: Sequence[Node]) -> Row:
        made, inside = {value for node in nodes for value in node.outputs}, set(nodes)
        operands = dict.fromkeys(value for node in nodes for value in node.operands if value not in made)
        results = [
            value
            for node in nodes
            for value in node.outputs
            if value in graph.roots or not inside.issuperset(graph.users.get(value, ()))
        ]
        return Row(
            name=", ".join(nodes[0].origins) or nodes[0].op.name,
            nodes=list(dict.fromkeys(origin for node in nodes for origin in node.origins)),
            ops=[op_name(node) for node in nodes],
            inputs=[value.name for value in operands if value.name],
            outputs={value.name or f"%{place}": str(value.type) for place, value in enumerate(results)},
            parameters=_elements((weight for node in nodes for weight in weights[node]), sizes),
            operations=sum(arithmetic[node] for node in nodes),
            bytes=bytes_moved(nodes, sizes),
            runs=max(map(where_it_runs, nodes), key=["compiled", "host", "unsupported"].index),
        )

    all_weights = [weight for node in working for weight in weights[node]]
    source_nodes = _by_origin(working)
    return Summary(
        name=graph.name,
        inputs={value.name: str(value.type) for value in graph.inputs if value.name not in graph.defaults},
        outputs={name: str(value.type) for name, value in graph.outputs.items()},
        sizes={str(symbol): size for symbol, size in sizes.items()},
        parameters=_elements(all_weights, sizes),
        parameter_bytes=bytes_of(all_weights, sizes),
        operations=sum(arithmetic.values()),
        op_counts=dict(Counter(map(op_name, working)).most_common()),
        layers=[row(layer) for layer in _layers(source_nodes, varying)],
        nodes=[row(nodes) for nodes in source_nodes],
    )


def op_name(node: Node) -> str:
    return node.attributes["kind"] if node.op is ops.opaque else node.op.name


def where_it_runs(node: Node) -> str:
    hosted = [inner for inner in (node, *_nested(node)) if inner.op is ops.opaque]
    return (
        "unsupported" if any(inner.attributes["run"] is None for inner in hosted) else "host" if hosted else "compiled"
    )


def _nested(node: Node) -> list[Node]:
    return [item for body in subgraphs(node).values() for inner in body.nodes for item in (inner, *_nested(inner))]


def _elements(values: Iterable[Value], sizes: Mapping[Symbol, int]) -> int:
    return sum(evaluated(value.size, sizes) for value in values)


def _weights_by_reader(graph: Graph, working: Sequence[Node]) -> dict[Node, list[Value]]:
    """The stored tensors behind each node's fixed operands. Single numbers are settings, not weights."""
    seen = {value for node in working for value in node.outputs}
    weights: dict[Node, list[Value]] = {node: [] for node in working}
    for node in working:
        pending = [*node.operands, *(inner.output for inner in _nested(node) if inner.op is ops.constant_op)]
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            is_stored = value.constant is not None if value.node else value.name in graph.defaults
            if is_stored and value.size != 1:
                weights[node].append(value)
            elif value.node:
                pending.extend(value.node.operands)
    return weights


def _by_origin(nodes: Iterable[Node]) -> list[list[Node]]:
    groups: dict[Any, list[Node]] = {}
    for node in nodes:
        groups.setdefault(node.origins or node, []).append(node)
    return list(groups.values())


def _layers(source_nodes: Iterable[list[Node]], varying: set[Value]) -> list[list[Node]]:
    """A product, a window, control flow or a node with a matrix of weights opens a layer. Others join the latest."""
    layers: list[list[Node]] = []
    position: dict[Node | None, int] = {}
    for nodes in source_nodes:
        feeders = [position[value.node] for node in nodes for value in node.operands if value.node in position]
        if not feeders or any(_opens_layer(node, varying) for node in nodes):
            feeders = [len(layers)]
            layers.append([])
        layers[max(feeders)].extend(nodes)
        position.update(dict.fromkeys(nodes, max(feeders)))
    return layers


def _opens_layer(node: Node, varying: set[Value]) -> bool:
    if node.op in OPENS_LAYER or "strides" in node.attributes:
        return True
    fixed = [value for value in node.operands if value not in varying]
    return not node.op.elementwise and any(sum(size != 1 for size in value.shape) > 1 for value in fixed)
