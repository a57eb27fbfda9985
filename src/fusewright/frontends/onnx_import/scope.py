"""Converting the nodes of a graph in order, and the names that they can see."""

from __future__ import annotations

import copy
import itertools
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, TypeProto
from onnx.shape_inference import InferenceError

from fusewright import ops
from fusewright.errors import Error, GraphError
from fusewright.frontends.onnx_import.forks import convert_fork, verdict
from fusewright.frontends.onnx_import.node import Fork, OnnxNode, label_of
from fusewright.frontends.onnx_import.registry import Converter
from fusewright.frontends.onnx_import.schemas import check_signature
from fusewright.frontends.onnx_import.structure import Functions, check_count, check_depth, needed_nodes
from fusewright.frontends.onnx_import.support import converter_for
from fusewright.frontends.onnx_import.tensors import Tensors
from fusewright.frontends.shape_arithmetic import ShapeEvaluator
from fusewright.ir import Requirement, Value, is_float, originating_from
from fusewright.ir.node import describe, serials

MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, InferenceError)
"""What Python raises when a converter meets operands or attributes that the op does not allow."""


class Scope:
    """The values by name in one graph, subgraph or call of a function."""

    def __init__(self, opsets: Mapping[str, int], functions: Functions, tensors: Tensors) -> None:
        self.opsets, self.functions, self.tensors = opsets, functions, tensors
        self.values: ChainMap[str, Value] = ChainMap()
        self.declared: ChainMap[str, TypeProto] = ChainMap()
        self.shapes = ShapeEvaluator()
        self.assumed: dict[Any, bool] = {}
        """The conditions of the branches around this scope."""
        self.requirements: list[Requirement] = []
        """Conditions on the sizes of the model's inputs that no node states."""
        self.depth = 0
        self.prefix = ""
        """Goes before the names inside a function, to tell its calls apart."""
        self.origin: str | None = None
        """The node that all nodes here stand for, inside the standard's definition of an op."""
        self._converted = itertools.count(1)

    def child(self, **changes: Any) -> Scope:
        """A scope inside this one. Nothing that it defines is seen outside."""
        check_depth(self.depth + 1)
        inner = copy.copy(self)
        inner.values, inner.declared = self.values.new_child(), self.declared.new_child()
        inner.shapes, inner.depth = ShapeEvaluator(self.shapes), self.depth + 1
        vars(inner).update(changes)
        return inner

    def enter(self, graph: GraphProto) -> None:
        """Define the graph's initializers and note the types that it declares."""
        self.declared.update((item.name, item.type) for item in (*graph.value_info, *graph.output))
        for tensor in graph.initializer:
            raw = None if self.depth else self.tensors.set_aside.get(tensor.name)
            self._define_constant(tensor.name, self.tensors.array(tensor, raw))
        for sparse in graph.sparse_initializer:
            self._define_constant(sparse.values.name, self.tensors.array(sparse))

    def _define_constant(self, name: str, array: Any) -> None:
        self.values[name] = value = ops.constant(array)
        value.name = self.prefix + name

    def call(self, graph: GraphProto, arguments: Sequence[Value] = ()) -> list[Value]:
        """The outputs of a subgraph on these arguments."""
        inner = self.child()
        inner.enter(graph)
        missing = [item.name for item in graph.input[len(arguments) :] if item.name not in inner.values.maps[0]]
        if missing or len(arguments) > len(graph.input):
            raise GraphError(f"its subgraph has {len(graph.input)} inputs, but is given {len(arguments)}")
        inner.values.update(zip((item.name for item in graph.input), arguments, strict=False))
        return inner.results(graph.node, [item.name for item in graph.output])

    def results(self, nodes: Sequence[NodeProto], wanted: Sequence[str]) -> list[Value]:
        self.convert_all(needed_nodes(nodes, wanted, self.values), wanted)
        return [self.values[name] for name in wanted]

    def label(self, proto: NodeProto) -> str:
        return self.origin or self.prefix + label_of(proto)

    def convert_all(self, nodes: Iterable[NodeProto], wanted: Sequence[str], first: Converter | None = None) -> None:
        """Define the results of sorted nodes, or at least the `wanted` ones. `first` converts the first node."""
        pending = deque(nodes)
        while pending:
            check_count(next(self._converted))
            proto = pending.popleft()
            node = OnnxNode(proto, [self.values[name] if name else None for name in proto.input], self)
            label, start = self.label(proto), next(serials)
            with originating_from([label]):
                try:
                    results = self._results(node, first, pending, wanted)
                except (Error, *MALFORMED) as problem:
                    raise _naming(problem, node, label) from None if isinstance(problem, Error) else problem
                for name, result in results.items():
                    self.values[name] = value = self.shapes.folded(result)
                    if value.serial > start and self.origin is None and not _is_literal(value):
                        value.name = self.prefix + name
            first = None

    def _results(
        self, node: OnnxNode, converter: Converter | None, pending: deque[NodeProto], wanted: Sequence[str]
    ) -> dict[str, Value]:
        check_signature(node)
        inputs = list(node.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        made = (converter or converter_for(node))(node, *inputs)
        while isinstance(made, Fork):
            if (taken := verdict(self, made.condition)) is None:
                return convert_fork(node, made, pending, wanted)
            made = (made.then if taken else made.otherwise)(node, *inputs)
        results = dict(zip(node.proto.output, [made] if isinstance(made, Value) else made, strict=False))
        for position, name in enumerate(node.proto.output):
            if name and results.get(name) is None:
                raise GraphError(f"it has no output number {position + 1}")
        results.pop("", None)
        return results


def _is_literal(value: Value) -> bool:
    """Constants go unnamed, unless they may be weights."""
    return value.constant is not None and not (value.rank and is_float(value.dtype))


def _naming(problem: Exception, node: OnnxNode, label: str) -> Error:
    """The problem as an error that starts with the file's name for the node, in place of our name for its op."""
    if not isinstance(problem, Error):
        types = ", ".join(str(value and value.type) for value in node.inputs)
        problem = GraphError(f"its inputs ({types}) or attributes are malformed: {problem}")
    head, found, rest = str(problem).partition(f" (node {label!r}): ")
    return type(problem)(f"{describe(node.op_type, [label])}: {rest if found and head.isidentifier() else problem}")
