"""The backward pass: visits nodes from last to first, and sums what each value's readers send back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.ir import Node, Op, TensorType, Value, originating_from, topological_order
from fusewright.ir.node import serials
from fusewright.ops.reductions import sum_to_shape
from fusewright.transforms.gradients.paths import Paths

Gradients = dict[Value, Value]
Seeds = Iterable[tuple[Value, Value | None]]
Rules = Mapping[Op, Callable[[Node, Sequence[Any], list[Value]], Gradients]]
"""For ops with subgraphs: from a node, its outputs' gradients and its varying operands to their gradients."""


def nodes_since(start: int, roots: Iterable[Value]) -> list[Node]:
    """The nodes that `roots` need, of those built after the serial number `start`."""
    return topological_order(roots, lambda value: value.serial < start, lambda symbol: None)


def backpropagate(seeds: Seeds, sources: Collection[Value], rules: Rules, start: int = -1) -> Gradients:
    """The gradients of `sources`, given those of some values that were computed from them. Zeros are left out.

    Only nodes built after the serial number `start` are visited.
    """
    totals: Gradients = {}

    def add(value: Value, gradient: Value) -> None:
        totals[value] = totals[value] + gradient if value in totals else gradient

    for value, seed in seeds:
        if seed is not None:
            add(value, seed if seed.shape == value.shape else ops.assume_shape(seed, shape=value.shape))
    nodes = nodes_since(start, totals)
    paths = Paths(nodes, sources)
    for node in reversed(nodes):
        gradients = [totals.get(output) if output in paths.varying else None for output in node.outputs]
        if not any(gradients):
            continue
        if rounder := paths.lost_at(node):
            raise UnsupportedError(f"{rounder.label} has no gradient: it gives integers, which {node.label} reads")
        if varying := [value for value in dict.fromkeys(node.operands) if value in paths.varying]:
            with originating_from(node.origins):
                for value, gradient in _through(node, gradients, varying, rules):
                    add(value, sum_to_shape(gradient, value.shape))
    return {source: totals[source] for source in sources if source in totals}


def _through(node: Node, gradients: list[Any], varying: list[Value], rules: Rules) -> Iterable[tuple[Value, Value]]:
    """What one node sends back to its varying operands. An operand may get several parts, still broadcast."""
    op = node.op
    if all(isinstance(value.type, TensorType) for value in varying):
        if op.gradient:
            parts = zip(node.inputs, op.gradient(node, *gradients), strict=True)
            wanted = set(varying)
            return [(value, part) for value, part in parts if value in wanted and part is not None]
        if op in rules:
            return rules[op](node, gradients, varying).items()
        if op.definition:
            start = next(serials)
            return backpropagate(zip(op.expand(node), gradients, strict=True), varying, rules, start).items()
    kind = f": it is {node.attributes['kind']}, which runs on the host" if op is ops.opaque else ""
    raise UnsupportedError(f"{node.label} has no gradient{kind}")
