"""A model in figures: its inputs, outputs, layers and nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright import ops
from fusewright.api import Shapes
from fusewright.evaluate.samples import sample_sizes
from fusewright.frontends import read
from fusewright.ir import Graph, Node, OpaqueType, Symbol, Value, subgraphs
from fusewright.tools import units
from fusewright.tools.costs import bytes_moved, bytes_of, evaluated, operations, type_text
from fusewright.transforms.extract import varying_values

OPENS_LAYER = (ops.matmul, ops.attention, ops.integer_matmul, ops.branch, ops.loop, ops.opaque)
PLACES = ("compiled", "unknown", "host", "unsupported")
"""Where a node runs. That is unknown if it reads an unsupported op's result, whose type the file does not give."""


@dataclass(frozen=True)
class Row:
    """One node of the source model, or a layer of them. A shared weight counts for its first reader.

    `outputs` have symbolic types, and `result` is the largest of them in numbers. `runs` is one of `PLACES`.
    The rows of a branch's or a loop's bodies follow its own, at a greater `depth`.
    """

    name: str
    depth: int
    nodes: list[str]
    ops: list[str]
    inputs: list[str]
    outputs: dict[str, str]
    result: str
    parameters: int
    operations: int
    bytes: int
    runs: str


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
    sizes = sizes or sample_sizes(graph)
    costs = _Costs(graph, sizes)
    weights = [weight for node in costs.working for weight in costs.weights[node]]
    nodes = list(costs.rows(by_layer=False))
    return Summary(
        name=graph.name,
        inputs={value.name: type_text(value) for value in graph.inputs if value.name not in graph.defaults},
        outputs={name: type_text(value) for name, value in graph.outputs.items()},
        sizes={str(symbol): size for symbol, size in sizes.items()},
        parameters=_elements(weights, sizes),
        parameter_bytes=bytes_of(weights, sizes),
        operations=sum(costs.arithmetic.values()),
        op_counts=dict(Counter(name for row in nodes for name in row.ops).most_common()),
        layers=list(costs.rows(by_layer=True)),
        nodes=nodes,
    )


class _Costs:
    """The nodes of one graph that work on its inputs, as against those that prepare weights or shapes."""

    def __init__(self, graph: Graph, sizes: Mapping[Symbol, int], depth: int = 0) -> None:
        self.graph, self.sizes, self.depth, self.varying = graph, sizes, depth, varying_values(graph)
        self.working = [node for node in graph.nodes if node.output in self.varying or node.op is ops.opaque]
        self.weights = _weights_by_reader(graph, self.working)
        self.arithmetic = {node: operations(node, sizes) for node in self.working}
        self.bodies = {
            node: [_Costs(body, sizes, depth + 1) for body in subgraphs(node).values()] for node in self.working
        }

    def rows(self, by_layer: bool) -> Iterator[Row]:
        groups = _by_origin(self.working)
        for nodes in _layers(groups, self.varying) if by_layer else groups:
            yield self._row(nodes)
            for body in (body for node in nodes for body in self.bodies[node]):
                yield from body.rows(by_layer)

    def _row(self, nodes: Sequence[Node]) -> Row:
        made, inside, users = [value for node in nodes for value in node.outputs], set(nodes), self.graph.users
        operands = dict.fromkeys(value for node in nodes for value in node.operands if value.node not in inside)
        results = [value for value in made if value in self.graph.roots or not inside.issuperset(users.get(value, ()))]
        return Row(
            name=units.listed(nodes[0].origins) or nodes[0].op.name,
            depth=self.depth,
            nodes=list(dict.fromkeys(origin for node in nodes for origin in node.origins)),
            ops=[op_name(node) for node in nodes],
            inputs=[value.name for value in operands if value.name],
            outputs={value.name or f"%{place}": type_text(value) for place, value in enumerate(results)},
            result=type_text(max(reversed(results), key=lambda value: bytes_of([value], self.sizes)), self.sizes),
            parameters=_elements((weight for node in nodes for weight in self.weights[node]), self.sizes),
            operations=sum(self.arithmetic[node] for node in nodes),
            bytes=bytes_moved(nodes, self.sizes),
            runs=max(map(where_it_runs, nodes), key=PLACES.index),
        )


def op_name(node: Node) -> str:
    return node.attributes["kind"] if node.op is ops.opaque else node.op.name


def where_it_runs(node: Node) -> str:
    if node.op is not ops.opaque:
        inner = (where_it_runs(item) for body in subgraphs(node).values() for item in body.nodes)
        return max(inner, key=PLACES.index, default="compiled")
    if node.attributes["run"] is None:
        return "unsupported"
    return "unknown" if any(value.type == OpaqueType() for value in node.operands) else "host"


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
