"""Graphs with nodes that run on the host: the parts between those nodes are compiled, and Python joins them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.evaluate import prepare_inputs, run_node, widen_half_floats
from fusewright.evaluate.interpreter import owned
from fusewright.evaluate.sizes import Sizes, bind_decided, check_requirements
from fusewright.ir import Graph, Node, TensorType, Value, subgraphs, unknown
from fusewright.ir.attributes import symbols_in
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


def _opaque_nodes(graph: Graph) -> list[Node]:
    inner = [found for node in graph.nodes for body in subgraphs(node).values() for found in _opaque_nodes(body)]
    return [node for node in graph.nodes if node.op is ops.opaque] + inner


def _label(node: Node) -> str:
    return node.label.replace("opaque", node.attributes["kind"], 1) if node.op is ops.opaque else node.label


def refuse_unknown_ops(graph: Graph) -> None:
    if missing := [_label(node) for node in _opaque_nodes(graph) if node.attributes["run"] is None]:
        raise UnsupportedError(f"these ops are not supported: {'; '.join(missing)}")


def refuse_host_nodes(graph: Graph, reason: str, on_host: HostTest = needs_host) -> None:
    labels = [_label(node) for node in graph.nodes if on_host(node)]
    labels += [f"the value {value.name!r} of {value.type}" for value in graph.inputs if not _is_numeric(value)]
    if labels:
        raise UnsupportedError(f"{reason}, and these would run on the host: {'; '.join(labels)}")


class Part:
    """Consecutive nodes as a graph of their own. Its inputs are flat, and its sizes arrive as scalar inputs."""

    def __init__(self, whole: Graph, nodes: Sequence[Node], compile_part: Callable[[Graph], Model]) -> None:
        made, members = {value for node in nodes for value in node.outputs}, set(nodes)
        self.inputs = list(
            dict.fromkeys(
                value for node in nodes for value in node.operands if value not in made and value.constant is None
            )
        )
        self.outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value in whole.roots or not members.issuperset(whole.users.get(value, ()))
        ]
        mentioned = symbols_in(
            (*(value.type for value in self.inputs), *(item.dimension for node in nodes for item in node.symbols))
        )
        self.symbols = [symbol for symbol in mentioned if whole.sizes.get(symbol) not in made]
        flat = [ops.input(str(position), [unknown()], value.dtype) for position, value in enumerate(self.inputs)]
        scalars = {symbol: ops.input(f"size_{position}", (), np.int64) for position, symbol in enumerate(self.symbols)}
        mapping: dict[Any, Any] = {
            value: ops.reshape(source, shape=value.shape) for value, source in zip(self.inputs, flat, strict=True)
        }
        for node in nodes:
            mapping.update(
                zip(
                    node.outputs,
                    node.with_inputs([mapping.get(value, value) for value in node.inputs]).outputs,
                    strict=True,
                )
            )
        sizes = {**{symbol: mapping[source] for symbol, source in whole.sizes.items() if source in made}, **scalars}
        self.model = compile_part(
            Graph([*flat, *scalars.values()], [mapping[value] for value in self.outputs], sizes=sizes)
        )

    def run(self, arrays: Mapping[Any, Any], sizes: Sizes) -> list[Any]:
        given = [
            *(arrays[value].ravel() for value in self.inputs),
            *(np.array(sizes[symbol], np.int64) for symbol in self.symbols),
        ]
        return list(self.model.run(dict(zip(self.model.inputs, given, strict=True))).values())


class HybridModel(Model):
    def __init__(self, graph: Graph, compile_part: Callable[[Graph], Model], on_host: HostTest) -> None:
        self.graph = graph = widen_half_floats(graph)
        self.constants = {node.output: node.output.constant for node in graph.nodes if node.op is ops.constant_op}
        self.stages: list[Node | Part] = []
        computing = (node for node in graph.nodes if node.op is not ops.constant_op)
        for hosted, group in itertools.groupby(computing, on_host):
            nodes = list(group)
            self.stages += nodes if hosted else [Part(graph, nodes, compile_part)]
        super().__init__(
            Signature.of(graph), self._run, tuple(_label(stage) for stage in self.stages if isinstance(stage, Node))
        )

    def _run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        graph, (arguments, sizes) = self.graph, prepare_inputs(self.graph, feed)
        arrays: dict[Any, Any] = {None: None}

        def record(values: Any, results: Any) -> None:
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
