"""Dense layers that an unrolled loop applies to each step, before or after its cell."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import Node, Value
from fusewright.ops.movement import replaced
from fusewright.rewrite import Match, rule
from fusewright.rules.recurrence.affine import before_reshapes, row_count
from fusewright.rules.recurrence.views import concatenation, view_of


@rule(ops.concatenate)
def apply_to_all_steps(node: Node, match: Match) -> Value | None:
    """The same work on each step of a sequence, with the results joined, is done once on the whole sequence."""
    parts, axis, shape = list(node.inputs), node.attributes["axis"], node.inputs[0].shape
    if len(parts) < 2 or axis == len(shape) - 1 or any(part.shape != shape for part in parts):
        return None
    repeated_nodes = []
    while (position := _varying_input(parts := [before_reshapes(part) for part in parts], match)) is not None:
        repeated_nodes.append((parts[0].node, position))
        parts = [part.node.inputs[position] for part in parts]
    if not repeated_nodes or any(part.type != parts[0].type for part in parts):
        return None
    features = parts[0].shape[-1]
    steps = [view_of(ops.reshape(part, shape=(*shape[:-1], features))) for part in parts]
    value = concatenation(steps, axis, (*node.output.shape[:-1], features))
    if value is None:
        return None
    for first, position in reversed(repeated_nodes):
        others = [item and _as_row(item) if first.op.elementwise else item for item in first.inputs]
        value = first.with_inputs(replaced(others, position, value)).output
    return value


def _as_row(value: Value) -> Value:
    return ops.reshape(value, shape=value.shape[-1:]) if value.rank > 1 and row_count(value) == 1 else value


def _varying_input(parts: Sequence[Value], match: Match) -> int | None:
    """The one input in which the parts' nodes differ, if they treat each of its rows alone and alike."""
    nodes, first = [part.node for part in parts if part.node], parts[0].node
    if first is None or len(nodes) < len(parts) or not (first.op.elementwise or first.op is ops.matmul):
        return None
    if not first.op.pure or any(node.op is not first.op or node.attributes != first.attributes for node in nodes):
        return None
    varying = {index for node in nodes for index, value in enumerate(node.inputs) if value is not first.inputs[index]}
    if len(varying) != 1 or not all(map(match.only_user, parts)):
        return None
    (position,) = varying
    if not all((x := node.inputs[position]) and x.rank and row_count(x) == row_count(node.output) for node in nodes):
        return None
    if first.op is ops.matmul:
        return position if position == 0 and first.inputs[1].rank == 2 else None
    return position if all(row_count(other) == 1 for other in replaced(first.inputs, position) if other) else None
