"""Tidies up around recurrent layers, so that they read and write whole sequences."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.ir import Node, Value, topological_order
from fusewright.ops.recurrent import USUAL_ACTIVATIONS, recurrent
from fusewright.rewrite import Match, need, rule
from fusewright.rules.recurrence.affine import is_all
from fusewright.rules.recurrence.views import View, concatenation, join_now, view_of

OPPOSITE = {"forward": "reverse", "reverse": "forward"}
ZERO_IF_ABSENT = ("bias", "first_hidden", "first_memory")


@rule(ops.concatenate)
def join_neighbouring_slices(node: Node) -> Value | None:
    """A concatenation of consecutive slices of one value, such as the steps of a sequence, is one slice."""
    if len(node.inputs) < 2 or view_of(node.inputs[0]).base is not view_of(node.inputs[-1]).base:
        return None
    return concatenation([view_of(part) for part in node.inputs], node.attributes["axis"], node.output.shape)


@rule(ops.slice)
def cancel_reversals(node: Node) -> Value | None:
    """Reversing a reversed sequence gives it back, whatever views lie between."""
    axes = [axis for axis, step in enumerate(node.attributes["steps"]) if isinstance(step, int) and step < 0]
    if not axes or not any(map(view_of(node.inputs[0]).runs_backwards, axes)):
        return None
    view = view_of(node.output)
    return None if any(map(view.runs_backwards, range(node.output.rank))) else view.build()


@rule(recurrent)
def drop_zero_operands(node: Node) -> tuple[Value, ...] | None:
    """A layer needs no bias and no first state that is all zeros."""
    pairs = zip(recurrent.input_names, node.inputs, strict=True)
    inputs = tuple(None if name in ZERO_IF_ABSENT and value and is_all(value, 0) else value for name, value in pairs)
    return None if inputs == node.inputs else node.with_inputs(inputs).outputs


@rule(recurrent)
def run_layer_backwards(node: Node) -> list[Value] | None:
    """A layer on a reversed sequence runs in the other direction on the sequence itself."""
    (x, *operands), direction = node.inputs, node.attributes["direction"]
    if direction not in OPPOSITE or not view_of(x).runs_backwards(0):
        return None
    same_lengths = operands[3] is None
    need(same_lengths, "the layer has sequence lengths, so its padding would be read first in one direction only")
    forwards = view_of(ops.flip(x, [0])).build()
    sequence, *states = node.with_inputs([forwards, *operands], direction=OPPOSITE[direction]).outputs
    return [ops.flip(sequence, [0]), *states]


@rule(recurrent)
def pair_directions(node: Node, match: Match) -> dict[Value, Value] | None:
    """Two layers that read one sequence in opposite directions are a bidirectional layer."""
    wanted = OPPOSITE.get(node.attributes["direction"])
    for other in match.users(node.inputs[0]):
        if other.op is recurrent and other.attributes["direction"] == wanted and _form(other) == _form(node):
            pair = (node, other) if wanted == "reverse" else (other, node)
            sources = topological_order(value for layer in pair for value in layer.operands[1:])
            independent = all(source.op is not recurrent for source in sources)
            need(independent, "an initial state comes from another recurrent layer, which may have to run first")
            return _bidirectional(*pair)
    return None


def _form(layer: Node) -> tuple[object, ...]:
    x, _, hidden_weights, _, lengths, *_ = layer.inputs
    options = {name: item for name, item in layer.attributes.items() if name not in ("direction", "activations")}
    return x, lengths, hidden_weights.type, options


def _bidirectional(forward: Node, backward: Node) -> dict[Value, Value]:
    def both(first: Value | None, second: Value | None) -> Value | None:
        if (given := first or second) is None:
            return None
        fixed = given.constant is not None
        zeros = ops.constant(np.zeros_like(given.constant)) if fixed else ops.full(given.shape, 0, given.dtype)
        return join_now([first or zeros, second or zeros], 0)

    operands = [
        first if name in ("x", "lengths") else both(first, second)
        for name, first, second in zip(recurrent.input_names, forward.inputs, backward.inputs, strict=True)
    ]
    usual = USUAL_ACTIVATIONS[forward.attributes["cell"]]
    activations = [item for layer in (forward, backward) for item in layer.attributes["activations"] or usual]
    options = {**forward.attributes, "direction": "bidirectional", "activations": activations}
    sequence, *states = recurrent(*operands, **options)
    changes, width = {}, forward.output.shape[2]
    for index, layer in enumerate((forward, backward)):
        changes[layer.output] = ops.slice_axis(sequence, 2, index * width, (index + 1) * width)
        for old, new in zip(layer.outputs[1:], states, strict=True):
            changes[old] = ops.slice_axis(new, 0, index, index + 1)
    return changes


@rule(recurrent)
def use_last_state(node: Node, match: Match) -> dict[Value, Value] | None:
    """Where only the last step of a layer's sequence is read, its last hidden state serves."""
    (sequence, last, *_), direction = node.outputs, node.attributes["direction"]
    reader, time = match.only_user(sequence), sequence.shape[0]
    if reader is None or direction not in OPPOSITE or node.inputs[4] is not None or not isinstance(time, int):
        return None
    start = time - 1 if direction == "forward" else 0
    final = View.of_all(sequence).sliced((start, 0, 0), last.shape, (1, 1, 1))
    if time == 0 or final is None or view_of(reader.output) != final.reshaped(reader.output.shape):
        return None
    return {reader.output: ops.reshape(last, shape=reader.output.shape)}
