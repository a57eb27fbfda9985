"""The backward pass: visits nodes from last to first, and sums what each value's readers send back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, reduce
from typing import TypeAlias

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.ir import Node, Op, TensorType, Value, originating_from, subgraphs, topological_order
from fusewright.ir.node import serials
from fusewright.ops.movement import replaced
from fusewright.ops.reductions import sum_to_shape
from fusewright.transforms.gradients.paths import Paths

Gradients = dict[Value, Value]
Seeds = Iterable[tuple[Value, Value | None]]
Rules: TypeAlias = Mapping[Op, Callable[[Node, Sequence[Value | None], list[Value], "Rules"], Gradients]]
"""For ops with subgraphs: from a node, its outputs' gradients and its varying operands to their gradients."""


def zeros_like(value: Value) -> Value:
    return ops.full(value.shape, 0, value.dtype)


def check_repeatable(node: Node) -> None:
    graphs = list(subgraphs(node).values())
    for body in graphs:
        for inner in body.nodes:
            graphs.extend(subgraphs(inner).values())
            if not inner.op.pure and inner.op is not ops.fail:
                raise UnsupportedError(
                    f"{node.label} has no gradient: {inner.label} may not give the same result twice"
                )


def nodes_since(start: int, roots: Iterable[Value]) -> list[Node]:
    """The nodes that `roots` need, of those built after the serial number `start`."""
    return topological_order(roots, lambda value: value.serial < start, lambda symbol: None)


def backpropagate(seeds: Seeds, sources: Collection[Value], rules: Rules, start: int = -1) -> Gradients:
    """The gradients of `sources`, given those of some values that were computed from them. Zeros are left out.

    Only nodes built after the serial number `start` are visited.
    """
    parts: dict[Value, list[Value]] = {}

    def add(value: Value, gradient: Value) -> None:
        parts.setdefault(value, []).append(gradient)

    @cache
    def total(value: Value) -> Value:
        return _sum(parts[value])

    for value, seed in seeds:
        if seed is not None:
            add(value, ops.with_shape(seed, value.shape))
    nodes = nodes_since(start, parts)
    paths = Paths(nodes, sources)
    for node in reversed(nodes):
        gradients = [total(output) if output in parts and output in paths.varying else None for output in node.outputs]
        if not any(gradients):
            continue
        if rounder := paths.lost_at(node):
            raise UnsupportedError(f"{rounder.label} has no gradient: it gives integers, which {node.label} reads")
        if varying := [value for value in dict.fromkeys(node.operands) if value in paths.varying]:
            with originating_from(node.origins):
                for value, gradient in _through(node, gradients, varying, rules):
                    add(value, sum_to_shape(gradient, value.shape))
    return {source: total(source) for source in sources if source in parts}


def _sum(parts: list[Value]) -> Value:
    """Each piece of a split sends back its gradient padded with zeros. Joining the pieces costs less than their sum."""
    pads = [part.node for part in parts if part.node and part.op is ops.pad and part.node.inputs[1] is None]
    pads = [pad for pad in pads if pad.attributes["mode"] == "constant"]
    for axis in range(parts[0].rank if len(pads) == len(parts) > 1 else 0):
        starts, pieces, end = {pad.attributes["low"][axis]: pad.inputs[0] for pad in pads}, [], 0
        while end in starts:
            pieces.append(starts.pop(end))
            end += pieces[-1].shape[axis]
        if [replaced(piece.shape, axis, end) for piece in pieces] == [part.shape for part in parts]:
            return ops.concatenate(*pieces, axis=axis)
    return reduce(ops.add, parts)


def _through(
    node: Node, gradients: list[Value | None], varying: list[Value], rules: Rules
) -> Iterable[tuple[Value, Value]]:
    """What one node sends back to its varying operands. An operand may get several parts, still broadcast."""
    op = node.op
    if all(isinstance(value.type, TensorType) for value in varying):
        if op.gradient:
            parts = zip(node.inputs, op.gradient(node, *gradients), strict=True)
            wanted = set(varying)
            return [(value, part) for value, part in parts if value in wanted and part is not None]
        if op in rules:
            return rules[op](node, gradients, varying, rules).items()
        if op.definition:
            start = next(serials)
            return backpropagate(zip(op.expand(node), gradients, strict=True), varying, rules, start).items()
    kind = f": it is {node.attributes['kind']}, which runs on the host" if op is ops.opaque else ""
    raise UnsupportedError(f"{node.label} has no gradient{kind}")
