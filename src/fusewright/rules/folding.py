"""Computing what does not depend on the inputs, and computing nothing twice."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from fusewright import ops
from fusewright.evaluate.folding import folded, is_foldable
from fusewright.ir import HALF_FLOATS, Graph, Node, Op, Value, inline
from fusewright.rewrite import Match, constant, each_node, need, rule
from fusewright.rules.spellings import SMALL_BYTES, is_expendable

EXACT_IN_HALF_FLOATS = (
    *(ops.reshape, ops.transpose, ops.slice, ops.assume_shape, ops.broadcast_to, ops.concatenate, ops.pad),
    *(ops.gather, ops.cast, ops.bitcast, ops.negative, ops.where),
)


def _folded(node: Node, match: Match) -> list[Value] | None:
    if not is_foldable(node):
        return None
    made = _bytes(node.outputs)
    freed = _bytes(value for value in set(node.operands) if node.op is ops.slice or is_expendable(value, match))
    need(made <= max(SMALL_BYTES, freed), "the result would make the model larger")
    rounds = node.op not in EXACT_IN_HALF_FLOATS and any(value.dtype in HALF_FLOATS for value in node.outputs)
    need(not rounds, "half floats are computed in float32, and a constant would round the result")
    results = folded(node)
    need(results, "it fails on these constants, which is reported only if it runs")
    return results


def _bytes(values: Iterable[Value]) -> int:
    return sum(cast(int, value.tensor.bytes) for value in values)


def _folds_early(op: Op) -> bool:
    late = (ops.constant_op, ops.dequantize, ops.dequantize_blocks, ops.matmul, ops.broadcast_to)
    return op.pure and op not in late and bool(op.meaning or op.definition)


@rule(each_node(where=lambda op: op.pure))
def merge_equal_nodes(node: Node, match: Match) -> Sequence[Value] | None:
    """Keeps one of several nodes with the same op, inputs and attributes."""
    twin = match.twin(node)
    return None if twin is node else twin.outputs


@rule(each_node(where=_folds_early))
def fold_constants(node: Node, match: Match) -> list[Value] | None:
    """Computes nodes whose operands are constants, unless that makes the model larger or undoes quantisation."""
    return _folded(node, match)


@rule(ops.matmul)
def fold_constant_products(node: Node, match: Match) -> list[Value] | None:
    """Computes matrix products of constants, once recurrent cells no longer need them to be recognised."""
    return _folded(node, match)


@rule(ops.broadcast_to)
def fold_small_broadcasts(node: Node, match: Match) -> list[Value] | None:
    """Stores a small broadcast of a constant, once no other rule has a use for it."""
    return _folded(node, match)


@rule(lambda condition, *captured, **bodies: ops.branch(constant(condition), *captured, **bodies))
def take_known_branch(
    condition: Value, captured: Sequence[Value], bodies: Mapping[str, Graph], match: Match
) -> dict[Value, Value]:
    """Replaces a branch on a constant by the side that is taken."""
    results = inline(bodies["then" if condition.constant else "otherwise"], captured)
    outputs = match.nodes[0].outputs
    need([new.type for new in results] == [old.type for old in outputs], "the branch decides sizes")
    return dict(zip(outputs, results, strict=True))
