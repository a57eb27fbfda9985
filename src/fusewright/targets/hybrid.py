"""Graphs with nodes that run on the host: the parts between those nodes are compiled, and Python joins them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.evaluate import prepare_inputs, run_node, widen_half_floats
from fusewright.evaluate.interpreter import owned
from fusewright.evaluate.sizes import Sizes, bind_decided, check_requirements
from fusewright.ir import Array, Graph, Node, Symbol, TensorType, Value, subgraphs, unknown
from fusewright.ir.attributes import symbols_in
from fusewright.ir.detaching import detached
from fusewright.targets.model import Model, Options, Signature

HostTest = Callable[[Node], bool]


def _is_numeric(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype.kind not in "OUSc"


def needs_host(node: Node) -> bool:
    """Whether no target can generate code for the node."""
    if node.op is ops.opaque or not all(map(_is_numeric, (*node.operands, *node.outputs))):
        return True
    is_built_in = getattr(ops, node.op.name, None) is node.op or node.op is ops.constant_op
    generates = is_built_in or node.op.definition or node.op.has_kernel
    return not generates or any(needs_host(inner) for body in subgraphs(node).values() for inner in body.nodes)


def _label(node: Node) -> str:
    return node.label.replace("opaque", node.attributes["kind"], 1) if node.op is ops.opaque else node.label


def refuse_unknown_ops(graph: Graph) -> None:
    opaque = (node for node in _with_bodies(graph.nodes) if node.op is ops.opaque)
    if missing := [_label(node) for node in opaque if node.attributes["run"] is None]:
        raise UnsupportedError(f"these ops are not supported: {'; '.join(missing)}")


def refuse_host_nodes(graph: Graph, reason: str, on_host: HostTest = needs_host) -> None:
    labels = [_label(node) for node in graph.nodes if on_host(node)]
    labels += [f"the value {value.name!r} of {value.type}" for value in graph.inputs if not _is_numeric(value)]
    if labels:
        raise UnsupportedError(f"{reason}, and these would run on the host: {'; '.join(labels)}")


@dataclass
class Part:
    """Consecutive nodes, compiled as a graph of their own. Its inputs are flat, and its sizes arrive as scalars."""

    inputs: list[Value]
    symbols: list[Symbol]
    outputs: list[Value]
    model: Model

    @classmethod
    def of(cls, graph: Graph, nodes: Sequence[Node], compile_part: Callable[[Graph], Model]) -> Part:
        made, members = [value for node in nodes for value in node.outputs], set(nodes)
        operands = dict.fromkeys(value for node in nodes for value in node.operands)
        inputs = [value for value in operands if value.node not in members and value.constant is None]
        outputs = [
            value for value in made if value in graph.roots or not members.issuperset(graph.users.get(value, ()))
        ]
        inner = {symbol: source for symbol, source in graph.sizes.items() if source and source.node in members}
        stated = (item.dimension for node in nodes for item in node.symbols)
        symbols = [item for item in symbols_in((*(value.type for value in inputs), *stated)) if item not in inner]
        flat = [ops.input(str(position), [unknown()], value.dtype) for position, value in enumerate(inputs)]
        scalars = {symbol: ops.input(f"size_{position}", (), np.int64) for position, symbol in enumerate(symbols)}
        mapping = {value: ops.reshape(source, shape=value.shape) for value, source in zip(inputs, flat, strict=True)}
        for node in nodes:
            copy = node.with_inputs([mapping.get(value, value) for value in node.inputs])
            mapping.update(zip(node.outputs, copy.outputs, strict=True))
        sizes = {symbol: mapping[source] for symbol, source in inner.items()} | scalars
        model = compile_part(Graph([*flat, *scalars.values()], [mapping[value] for value in outputs], sizes=sizes))
        return cls(inputs, symbols, outputs, model)

    def run(self, arrays: Mapping[Value | None, Array], sizes: Sizes) -> list[Array]:
        given = [
            *(arrays[value].ravel() for value in self.inputs),
            *(np.array(sizes[symbol], np.int64) for symbol in self.symbols),
        ]
        return list(self.model.run(dict(zip(self.model.inputs, given, strict=True))).values())


def _with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in subgraphs(node).values():
            yield from _with_bodies(body.nodes)


class HybridModel(Model):
    """In its copy of the graph, compiled nodes and their weights have no attributes, so weights are held only once."""

    def __init__(self, graph: Graph, compile_part: Callable[[Graph], Model], on_host: HostTest) -> None:
        graph = widen_half_floats(graph)
        stages: list[Node | Part] = []
        computing = [node for node in graph.nodes if node.op is not ops.constant_op]
        # Host nodes that need nothing, such as those that draw random keys, go first so that they split no part.
        computing.sort(key=lambda node: bool(node.operands or node.symbols) or not on_host(node))
        for is_hosted, group in itertools.groupby(computing, on_host):
            nodes = list(group)
            stages += nodes if is_hosted else [Part.of(graph, nodes, compile_part)]
        hosted = [stage for stage in stages if isinstance(stage, Node)]
        read = (*graph.roots, *(value for node in hosted for value in node.operands))
        constants = {value: value.constant for value in read if value.constant is not None}
        needed = {
            id(node.attributes) for node in _with_bodies([*hosted, *filter(None, (value.node for value in constants))])
        }
        emptied = {id(node.attributes) for node in graph.nodes} - needed
        self.graph, self.stages, self.constants = detached((graph, stages, constants), emptied)
        self.parts = [stage.model for stage in stages if isinstance(stage, Part)]
        super().__init__(Signature.of(self.graph), self._run, tuple(map(_label, hosted)))

    def _run(self, feed: Mapping[str, object]) -> dict[str, Any]:
        graph, (arguments, sizes) = self.graph, prepare_inputs(self.graph, feed)
        arrays: dict[Value | None, Any] = {None: None}

        def record(values: Iterable[Value], results: Iterable[Array]) -> None:
            for value, array in zip(values, results, strict=True):
                arrays[value] = array
                bind_decided(graph, value, array, sizes)

        record((*graph.inputs, *self.constants), (*arguments, *self.constants.values()))
        for stage in self.stages:
            if isinstance(stage, Part):
                record(stage.outputs, stage.run(arrays, sizes))
            else:
                check_requirements(graph, stage.requirements, sizes)
                record(stage.outputs, run_node(stage, [arrays[value] for value in stage.inputs], sizes))
        return {name: owned(arrays[value]) for name, value in graph.outputs.items()}


def build_around_host_nodes(
    graph: Graph, options: Options, compile_part: Callable[[Graph], Model], on_host: HostTest = needs_host
) -> Model:
    """Compiles the graph whole if it can be, and otherwise in parts."""
    refuse_unknown_ops(graph)
    if options.strict:
        refuse_host_nodes(graph, "strict=True allows only generated code", on_host)
    if all(map(_is_numeric, graph.inputs)) and not any(map(on_host, graph.nodes)):
        return compile_part(graph)
    return HybridModel(graph, compile_part, on_host)
