"""Splits a functional FX graph into segments to compile, and the ops that PyTorch runs between them.

A segment gives only new, dense tensors. Views of those are made by PyTorch, so the caller's results share memory
exactly as they would in eager mode. Views and sizes cost nothing, so each side makes its own copy of those it needs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection

import torch
from torch import fx

from fusewright.frontends.pytorch.aten import why_unsupported
from fusewright.frontends.pytorch.decompositions import is_random


def _is_view_or_number(node: fx.Node) -> bool:
    numbers = (int, torch.SymInt, torch.SymFloat, torch.SymBool)
    return getattr(node.target, "is_view", False) or isinstance(node.meta.get("val"), numbers)


def _belongs_to_pytorch(node: fx.Node) -> bool:
    """Its generator must draw the random numbers, and only it knows where in memory an element lies."""
    return (
        is_random(node.target)
        or _is_view_or_number(node)
        or str(node.target).startswith(("aten.as_strided", "aten._assert"))
    )


class Partition:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.eager: set[fx.Node] = set()
        """The nodes that only PyTorch runs."""
        self.shared: set[fx.Node] = set()
        """Views, sizes and constants."""
        self.unsupported: dict[str, str] = {}
        """By op, why it is not compiled, if that is news to the user."""
        for node in module.graph.nodes:
            self._classify(node)

    def _classify(self, node: fx.Node) -> None:
        if node.op == "get_attr" and isinstance(getattr(self.module, str(node.target), None), torch.Tensor):
            self.shared.add(node)
        elif node.op != "call_function":
            self.eager.add(node)
        elif node.target is operator.getitem:
            for group in (self.eager, self.shared):
                if node.args[0] in group:
                    group.add(node)
        elif reason := why_unsupported(node):
            self.eager.add(node)
            if not _belongs_to_pytorch(node):
                self.unsupported[str(node.target)] = reason
        elif _is_view_or_number(node):
            self.shared.add(node)

    def _stages(self) -> list[list[fx.Node]]:
        """PyTorch's stages and compiled ones alternate. PyTorch's ops keep their order, as its generator needs."""
        numbers: dict[fx.Node, int] = {}
        stages: list[list[fx.Node]] = []
        last_eager = 0
        for node in self.module.graph.nodes:
            number = max((numbers[source] for source in node.all_input_nodes), default=0)
            if node in self.eager:
                number = last_eager = max(number + number % 2, last_eager)
            elif node not in self.shared:
                number |= 1
            numbers[node] = number
            stages += [[] for _ in range(number + 1 - len(stages))]
            if node not in self.shared:
                stages[number].append(node)
        return stages

    def joined(self, compile_segment: Callable[[fx.GraphModule], Callable[..., object]]) -> fx.GraphModule:
        """A module like the original, that calls what `compile_segment` makes of each segment."""
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        for number, nodes in enumerate(self._stages()):
            members = set(nodes)
            if number % 2 == 0:
                for node in nodes:
                    copy(node)
            elif outputs := [node for node in nodes if self._is_read_outside(node, members)]:
                segment, inputs = self._segment(nodes, outputs)
                call = graph.call_function(compile_segment(segment), tuple(map(copy, inputs)))
                copies |= {node: graph.call_function(operator.getitem, (call, n)) for n, node in enumerate(outputs)}
        return fx.GraphModule(self.module, graph)

    def _is_read_outside(self, node: fx.Node, members: Collection[fx.Node]) -> bool:
        return any(
            self._is_read_outside(user, members) if user in self.shared else user not in members for user in node.users
        )

    def _segment(self, members: list[fx.Node], outputs: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
        graph, inputs = fx.Graph(), []
        copies: dict[fx.Node, fx.Node] = {}

        def copy(node: fx.Node) -> fx.Node:
            if node in self.shared and node not in copies:
                copies[node] = graph.node_copy(node, copy)
            elif node not in copies:
                inputs.append(node)
                copies[node] = graph.placeholder(node.name)
                copies[node].meta = node.meta
            return copies[node]

        for node in members:
            copies[node] = graph.node_copy(node, copy)
        graph.output([copies[node] for node in outputs])
        return fx.GraphModule(self.module, graph), inputs
