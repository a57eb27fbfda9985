"""The names that the nodes of one graph, subgraph or function can see."""

from __future__ import annotations

import copy
import itertools
from collections import ChainMap
from collections.abc import Mapping

from onnx import GraphProto, NodeProto, TypeProto

from fusewright import ops
from fusewright.frontends.onnx_import.structure import Functions, check_count, check_depth, label_of
from fusewright.frontends.onnx_import.tensors import Tensors
from fusewright.frontends.shape_arithmetic import ShapeEvaluator
from fusewright.ir import Dimension, Requirement, Value


class Scope:
    """The values by name in one graph, subgraph or call of a function."""

    def __init__(self, opsets: Mapping[str, int], functions: Functions, tensors: Tensors) -> None:
        self.opsets, self.functions, self.tensors = opsets, functions, tensors
        self.values: ChainMap[str, Value] = ChainMap()
        self.declared: ChainMap[str, TypeProto] = ChainMap()
        self.shapes = ShapeEvaluator()
        self.assumed: dict[Dimension | Value, bool] = {}
        """The conditions of the branches around this scope."""
        self.requirements: list[Requirement] = []
        """Conditions on the sizes of the model's inputs that no node states."""
        self.depth = 0
        self.prefix = ""
        """Goes before the names inside a function, to tell its calls apart."""
        self.origin: str | None = None
        """The node that all nodes here stand for, inside the standard's definition of an op."""
        self._converted = itertools.count(1)

    def child(self, **changes: object) -> Scope:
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
        raw = {} if self.depth else self.tensors.set_aside
        arrays = {tensor.name: self.tensors.array(tensor, raw.get(tensor.name)) for tensor in graph.initializer}
        arrays |= {sparse.values.name: self.tensors.array(sparse) for sparse in graph.sparse_initializer}
        self.values.update((name, ops.constant(array, name=self.prefix + name)) for name, array in arrays.items())

    def label(self, proto: NodeProto) -> str:
        return self.origin or self.prefix + label_of(proto)

    def count_node(self) -> None:
        """Loops and branches convert their nodes more than once, so the file's own count is no bound."""
        check_count(next(self._converted))
