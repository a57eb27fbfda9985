"""A description of a graph that is the same in every process, and differs if anything in the graph does."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Callable, Mapping
from enum import Enum

import numpy as np

from fusewright.ir import Array, Graph, Op, Polynomial, Requirement, Symbol, Value
from fusewright.ir.dimensions import Atom, Call


class GraphDescriber:
    """Gives nested lists of plain data. It raises ValueError for what runs a user's code, such as a user's op."""

    def __init__(self, digest: Callable[[Array], object]) -> None:
        self._digest = digest
        self._numbers: dict[Value | Atom, int] = {}
        self._graphs: dict[Graph, int] = {}

    def _first_met(self, item: Value | Atom) -> bool:
        return self._numbers.setdefault(item, count := len(self._numbers)) == count

    def _graph(self, graph: Graph) -> object:
        if self._graphs.setdefault(graph, count := len(self._graphs)) != count:
            return "graph", self._graphs[graph]
        nodes = [
            (node.op, node.inputs, node.attributes, node.origins, node.requirements, node.outputs)
            for node in graph.nodes
        ]
        return "graph", self.describe([graph.inputs, nodes, *(getattr(graph, name) for name in Graph.FIELDS)])

    def describe(self, item: object) -> object:
        match item:
            case None | bool() | int() | float() | complex() | str() | bytes() | Enum():
                return item
            case Value():
                details = (item.name, self.describe(item.type)) if self._first_met(item) else ()
                return "value", self._numbers[item], details
            case tuple() | list():
                return [self.describe(part) for part in item]
            case Mapping():
                return "mapping", self.describe(list(item.items()))
            case Op() if str(item.__module__).startswith("fusewright."):
                return "op", item.__module__, item.name
            case Polynomial():
                return "size", self.describe(item.ordered_terms)
            case Symbol():
                return (
                    "symbol",
                    self._first_met(item) and (item.name, item.named, item.low, item.high),
                    self._numbers[item],
                )
            case Call():
                return item.function, self._first_met(item) and self.describe(item.arguments), self._numbers[item]
            case np.dtype():
                return "dtype", item.name, item.byteorder
            case np.ndarray() | np.generic():
                content = self.describe(item.tolist()) if item.dtype.hasobject else self._digest(np.asarray(item))
                return "array", self.describe(item.dtype), item.shape, content
            case Requirement():
                # The subject shows unnamed sizes with serial numbers, which depend on what the process did before.
                return self.describe((item.left, item.relation, item.right, re.sub(r"#\d+", "#", item.subject)))
            case Graph():
                return self._graph(item)
        if (
            dataclasses.is_dataclass(item)
            and not isinstance(item, type)
            and str(type(item).__module__).startswith("fusewright.")
        ):
            return type(item).__name__, self.describe([getattr(item, field.name) for field in dataclasses.fields(item)])
        if (protobuf := sys.modules.get("google.protobuf.message")) and isinstance(item, protobuf.Message):
            return "message", item.SerializeToString(deterministic=True)
        raise ValueError(f"a {type(item).__name__} has no fingerprint")
