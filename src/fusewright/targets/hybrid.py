"""Graphs with nodes that run on the host: the parts between those nodes are compiled, and Python joins them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.evaluate import prepare_inputs, widen_half_floats
from fusewright.evaluate.sizes import Sizes
from fusewright.ir import Graph, Node, TensorType, Value, subgraphs, with_bodies
from fusewright.ir.detaching import detached
from fusewright.ops.control import HostFunction
from fusewright.targets.hybrid_stages import HostStage, HostTest, Part, in_phases, joined
from fusewright.targets.model import Model, Options, Signature

MOST_PLANS = 256
"""For so many sets of input shapes, a model remembers that they are valid and what its stages are."""
Plan = tuple[Sizes, list[HostFunction | None]]
"""The sizes that the inputs decide, and the function of each stage that needs no others."""


def is_numeric(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype.kind not in "OUSc"


def needs_host(node: Node) -> bool:
    """Whether no target can generate code for the node."""
    if node.op is ops.opaque or not all(map(is_numeric, (*node.operands, *node.outputs))):
        return True
    is_built_in = getattr(ops, node.op.name, None) is node.op or node.op is ops.constant_op
    generates = is_built_in or node.op.definition or node.op.has_kernel
    return not generates or any(needs_host(inner) for body in subgraphs(node).values() for inner in body.nodes)


def _label(node: Node) -> str:
    return node.label.replace("opaque", node.attributes["kind"], 1) if node.op is ops.opaque else node.label


def refuse_unknown_ops(graph: Graph) -> None:
    opaque = (node for node in with_bodies(graph.nodes) if node.op is ops.opaque)
    if missing := [_label(node) for node in opaque if node.attributes["run"] is None]:
        raise UnsupportedError(f"these ops are not supported: {'; '.join(missing)}")


def refuse_host_nodes(graph: Graph, reason: str, on_host: HostTest = needs_host) -> None:
    labels = [_label(node) for node in graph.nodes if on_host(node)]
    labels += [f"the value {value.name!r} of {value.type}" for value in graph.inputs if not is_numeric(value)]
    if labels:
        raise UnsupportedError(f"{reason}, and these would run on the host: {'; '.join(labels)}")


class HybridModel(Model):
    """In its copy of the graph, compiled nodes and their weights have no attributes, so weights are held only once."""

    def __init__(self, graph: Graph, compile_part: Callable[[Graph], Model], on_host: HostTest) -> None:
        graph = widen_half_floats(graph)
        stages: list[Node | Part] = []
        for is_hosted, group in itertools.groupby(in_phases(graph, on_host), on_host):
            nodes = list(group)
            stages += nodes if is_hosted else [Part.of(graph, nodes, compile_part)]
        hosted = [stage for stage in stages if isinstance(stage, Node)]
        read = (*graph.roots, *(value for node in hosted for value in node.operands))
        constants = {value: value.constant for value in read if value.constant is not None}
        needed = {
            id(node.attributes) for node in with_bodies([*hosted, *filter(None, (value.node for value in constants))])
        }
        emptied = {id(node.attributes) for node in graph.nodes} - needed
        self.graph, stages, self.constants = detached((graph, stages, constants), emptied)
        self.stages = [stage if isinstance(stage, Part) else HostStage(stage) for stage in stages]
        self.parts = [stage.model for stage in stages if isinstance(stage, Part)]
        self._joined = joined(self.graph, self.stages, self.constants)
        self._names, self._plans = [value.name for value in graph.inputs], dict[Hashable, Plan]()
        super().__init__(Signature.of(self.graph), self._run, tuple(map(_label, hosted)))

    def __getstate__(self) -> dict[str, object]:
        """The functions that were made at run time do not pickle, and are made again."""
        return vars(self) | {"_joined": None, "_plans": {}}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._joined = joined(self.graph, self.stages, self.constants)

    def _run(self, feed: Mapping[str, object]) -> dict[str, Any]:
        """Plain arrays like those of an earlier call need no second check."""
        given = [*map(feed.get, self._names)] if type(feed) is dict and len(feed) == len(self._names) else [None]
        key = tuple([(item.dtype, item.shape) if type(item) is np.ndarray else None for item in given])
        if plan := self._plans.get(key):
            return self._joined(given, *plan)
        graph, (arguments, sizes) = self.graph, prepare_inputs(self.graph, feed)
        settled = {symbol for symbol in sizes if not graph.sizes.get(symbol)}
        plan = sizes, [stage.prepared(graph, sizes) if settled >= {*stage.symbols} else None for stage in self.stages]
        if None not in key and all(map(operator.is_, given, arguments)):
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return self._joined(arguments, *plan)


def build_around_host_nodes(
    graph: Graph, options: Options, compile_part: Callable[[Graph], Model], on_host: HostTest = needs_host
) -> Model:
    """Compiles the graph whole if it can be, and otherwise in parts."""
    refuse_unknown_ops(graph)
    if options.strict:
        refuse_host_nodes(graph, "strict=True allows only generated code", on_host)
    if all(map(is_numeric, graph.inputs)) and not any(map(on_host, graph.nodes)):
        return compile_part(graph)
    return HybridModel(graph, compile_part, on_host)
