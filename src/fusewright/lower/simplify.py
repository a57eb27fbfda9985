"""Two passes that lowering repeats: spelling out composites, and folding constants."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import cast

from fusewright import ops
from fusewright.evaluate.folding import folded, is_foldable
from fusewright.ir import Graph, Node, Op, Value, rebuild

REARRANGEMENTS = (ops.reshape, ops.transpose, ops.slice, ops.pad, ops.concatenate, ops.assume_shape)
SMALL_TENSOR = 4096
PACKING_GROWTH = 64


def expand_composites(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """Replaces each node that has a definition by it, unless `keep` says otherwise."""

    def expands(node: Node) -> bool:
        return node.op.definition is not None and not keep(node)

    while any(map(expands, graph.nodes)):
        graph = rebuild(graph, lambda node, inputs: node.op.expand(node, inputs) if expands(node) else None)
    return graph


def fold_constants(graph: Graph, always: tuple[Op, ...] = (), defer: bool = False) -> Graph:
    """Computes what depends only on constants, unless that takes more memory than they do.

    The ops in `always` pack weights, and may grow them by `PACKING_GROWTH`. With `defer`, a large weight is packed
    only when it is read, so that a target can hold one at a time.
    """

    def fold(node: Node, inputs: list[Value | None]) -> list[Value] | None:
        if any(value and value.constant is None for value in inputs) or not is_foldable(
            new := node.with_inputs(inputs)
        ):
            return None
        allowed = (_elements(new.operands) + SMALL_TENSOR) * (PACKING_GROWTH if node.op in always else 1)
        if _elements(new.outputs) > allowed:
            return None
        # Each reader of a deferred result would compute it again.
        cannot_fail = node.op.elementwise or node.op in (*REARRANGEMENTS, *always)
        return folded(new, later=defer and cannot_fail and len(graph.users.get(node.output, ())) == 1)

    return rebuild(graph, fold) if any(map(is_foldable, graph.nodes)) else graph


def _elements(values: Iterable[Value]) -> int:
    return sum(cast(int, value.size) for value in values)
