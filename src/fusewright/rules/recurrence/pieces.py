"""Joins layers that are pieces of one, as when a loop calls a framework's own layer on a step at a time."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import Dimension, Graph, Node, Value, originating_from
from fusewright.ops.recurrent import recurrent
from fusewright.rewrite import rule, whole_graph
from fusewright.rules.recurrence.affine import before_reshapes, same_matrix
from fusewright.rules.recurrence.feedback import Run, safe_lengths

SHARED = ("input_weights", "hidden_weights", "bias", "peepholes")


@rule(whole_graph)
def join_layer_pieces(graph: Graph) -> dict[Value, Value]:
    """Layers with the same weights, of which each starts in the last states of the one before, are one layer."""
    ends: dict[Node | None, list[Node]] = {}
    for node in filter(_can_be_piece, graph.nodes):
        state = _operand(node, "first_hidden")
        before = before_reshapes(state).node if state else None
        ends[node] = ends.pop(before) if before and before in ends and _continues(node, before, graph) else []
        ends[node].append(node)
    chains = [pieces for pieces in ends.values() if len(pieces) > 1]
    runs = [
        Run(pieces[0].operands, [piece.inputs[:1] for piece in pieces], [piece.outputs for piece in pieces])
        for pieces in chains
    ]
    changes: dict[Value, Value] = {}
    for pieces, length in zip(chains, safe_lengths(graph, runs), strict=True):
        with originating_from(name for piece in pieces[:length] for name in piece.origins):
            changes |= _one_layer(pieces[:length]) if length else {}
    return changes


def _operand(layer: Node, name: str) -> Value | None:
    return layer.inputs[recurrent.input_names.index(name)]


def _can_be_piece(node: Node) -> bool:
    if node.op is not recurrent or node.attributes["direction"] != "forward" or _operand(node, "lengths"):
        return False
    return isinstance(time := node.output.shape[0], int) and time > 0


def _continues(layer: Node, before: Node, graph: Graph) -> bool:
    if layer.attributes != before.attributes or layer.inputs[0].shape[1:] != before.inputs[0].shape[1:]:
        return False
    for ours, theirs in ((_operand(layer, name), _operand(before, name)) for name in SHARED):
        if ours is not theirs and not (ours and theirs and ours.type == theirs.type and same_matrix(ours, theirs)):
            return False
    # The joined layer has no memories from the middle to give.
    return all(
        _operand(layer, "first_memory") is memory and graph.only_user(memory) is not None
        for memory in before.outputs[2:]
    )


def _one_layer(pieces: Sequence[Node]) -> dict[Value, Value]:
    x = ops.concatenate(*(piece.inputs[0] for piece in pieces), axis=0)
    sequence, *states = recurrent(x, *pieces[0].inputs[1:], **pieces[0].attributes)
    changes = {}
    stop: Dimension = 0
    for piece in pieces:
        start, stop = stop, stop + piece.output.shape[0]
        changes[piece.output] = ops.slice_axis(sequence, 0, start, stop)
        changes[piece.outputs[1]] = ops.slice_axis(sequence, 0, stop - 1, stop)
    return changes | dict(zip(pieces[-1].outputs[2:], states[1:], strict=True))
