"""A model in figures: its inputs, outputs, layers and nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Unpack

from fusewright import ops
from fusewright.ir import Graph, Node, OpaqueType, Symbol, Value, subgraphs, with_bodies
from fusewright.ir.state import state_pairs
from fusewright.tools import stages, units
from fusewright.tools.costs import bytes_moved, bytes_of, evaluated, operations
from fusewright.tools.file_nodes import FileNode, file_nodes, op_names
from fusewright.tools.inputs import Feed, sizes_for
from fusewright.tools.size_names import SizeNames, type_in_numbers
from fusewright.transforms.extract import varying_values

OPENS_LAYER = (ops.matmul, ops.attention, ops.integer_matmul, ops.branch, ops.loop, ops.opaque)
PLACES = ("compiled", "unknown", "host", "unsupported")
"""Where a node runs. That is unknown if it reads an unsupported op's result, whose type the file does not give."""


@dataclass(frozen=True)
class Row:
    """One node of the source model, or a layer of them. A shared weight counts for its first reader.

    `outputs` have symbolic types, and `result` is the largest of them in numbers. `runs` is one of `PLACES`.
    The rows of a branch's or a loop's bodies follow its own, at a greater `depth` and with their `body`'s name.
    """

    name: str
    depth: int
    body: str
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
    """Figures that depend on open sizes are for `sizes`. `size_names` explains the short names in the types.

    `state` has the type of each input that is state, and the output that feeds it. `op_counts` counts every node of
    the file by the file's name for its op. `nodes` has only those that work on the inputs.
    """

    name: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    state: dict[str, tuple[str, str]]
    sizes: dict[str, int]
    size_names: dict[str, str]
    parameters: int
    parameter_bytes: int
    operations: int
    op_counts: dict[str, int]
    layers: list[Row]
    nodes: list[Row]

    def sizes_note(self, given: bool) -> str:
        origin = "the given inputs' sizes" if given else "made-up sizes, which --shape or -i would replace"
        return f"The figures are for {origin}: {units.assignments(self.sizes)}."


def summarise(source: object, *, feed: Feed | None = None, **options: Unpack[stages.Options]) -> Summary:
    """Describe a graph, or whatever `load` takes, for the sizes of `feed`. Unsupported ops are marked, not refused."""
    graph = stages.loaded(source, options, keep_unknown=True)
    return summarise_graph(
        graph, file_nodes(source, options.get("signature")), sizes_for(graph, feed), SizeNames(graph)
    )


def summarise_graph(
    graph: Graph, in_file: Sequence[FileNode], sizes: Mapping[Symbol, int], names: SizeNames
) -> Summary:
    costs, pairs = _Costs(graph, sizes, names, {node.name: node for node in in_file}), state_pairs(graph)
    types = {value.name: names.type(value) for value in graph.inputs if value in costs.varying}
    outputs = {name: names.type(value) for name, value in graph.outputs.items() if name not in pairs.values()}
    weights = [weight for node in costs.computing for weight in costs.weights[node]]
    nodes = list(costs.rows(by_layer=False))
    op_types = [node.op for node in in_file if not node.inlined] or [name for row in nodes for name in row.ops]
    return Summary(
        name=graph.name,
        inputs={name: type for name, type in types.items() if name not in pairs},
        outputs=outputs,
        state={name: (types[name], output) for name, output in pairs.items()},
        sizes={names.size(symbol.dimension): size for symbol, size in sizes.items()},
        size_names=names.legend,
        parameters=_elements(weights, sizes),
        parameter_bytes=bytes_of(weights, sizes),
        operations=sum(costs.arithmetic.values()),
        op_counts=dict(Counter(op_types).most_common()),
        layers=list(costs.rows(by_layer=True)),
        nodes=nodes,
    )


@dataclass
class _Costs:
    """The nodes of one graph that work on its inputs, as against those that prepare weights or shapes."""

    graph: Graph
    sizes: Mapping[Symbol, int]
    names: SizeNames
    in_file: Mapping[str, FileNode]
    depth: int = 0
    body: str = ""

    def __post_init__(self) -> None:
        self.varying = varying_values(self.graph)
        self.computing = [node for node in self.graph.nodes if node.output in self.varying or node.op is ops.opaque]
        self.weights = _weights_by_reader(self.graph, self.computing, self.varying)
        self.arithmetic = {node: operations(node, self.sizes) for node in self.computing}

    def rows(self, by_layer: bool) -> Iterator[Row]:
        groups = by_origin(self.computing)
        for nodes in _layers(groups, self.varying) if by_layer else groups:
            yield self._row(nodes)
            for name, body in (item for node in nodes for item in subgraphs(node).items()):
                yield from replace(self, graph=body, depth=self.depth + 1, body=stages.BODY_NAMES[name]).rows(by_layer)

    def _row(self, nodes: Sequence[Node]) -> Row:
        inside, results = set(nodes), self.graph.results_of(nodes)
        operands = dict.fromkeys(value for node in nodes for value in node.operands if value.node not in inside)
        return Row(
            name=units.listed(nodes[0].origins) or nodes[0].op.name,
            depth=self.depth,
            body=self.body,
            nodes=list(dict.fromkeys(origin for node in nodes for origin in node.origins)),
            ops=op_names(nodes, self.in_file),
            inputs=[value.name for value in operands if value.name],
            outputs={value.name or f"%{place}": self.names.type(value) for place, value in enumerate(results)},
            result=type_in_numbers(max(reversed(results), key=lambda value: bytes_of([value], self.sizes)), self.sizes),
            parameters=_elements((weight for node in nodes for weight in self.weights[node]), self.sizes),
            operations=sum(self.arithmetic[node] for node in nodes),
            bytes=bytes_moved(nodes, self.sizes),
            runs=max(map(where_it_runs, nodes), key=PLACES.index),
        )


def where_it_runs(node: Node) -> str:
    if node.op is not ops.opaque:
        inner = (where_it_runs(item) for body in subgraphs(node).values() for item in body.nodes)
        return max(inner, key=PLACES.index, default="compiled")
    if node.attributes["run"] is None:
        return "unsupported"
    return "unknown" if any(value.type == OpaqueType() for value in node.operands) else "host"


def _elements(values: Iterable[Value], sizes: Mapping[Symbol, int]) -> int:
    return sum(evaluated(value.size, sizes) for value in values)


def _weights_by_reader(graph: Graph, computing: Sequence[Node], varying: set[Value]) -> dict[Node, list[Value]]:
    """The stored tensors behind each node's fixed operands. Single numbers are settings, not weights."""
    seen = {value for node in computing for value in node.outputs}
    weights: dict[Node, list[Value]] = {node: [] for node in computing}
    for node in computing:
        pending = [*node.operands, *(inner.output for inner in with_bodies([node]) if inner.op is ops.constant_op)]
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            is_stored = value.constant is not None if value.node else value not in varying
            if is_stored and value.size != 1:
                weights[node].append(value)
            elif value.node:
                pending.extend(value.node.operands)
    return weights


def by_origin(nodes: Iterable[Node]) -> list[list[Node]]:
    groups: dict[Hashable, list[Node]] = {}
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
