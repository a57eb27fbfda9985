"""LSTM, GRU and RNN."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.writer import Spelled, Unspellable, Writer, spells
from fusewright.ir import Node
from fusewright.ops.recurrent import recurrent, tapped_lstm


@spells(recurrent)
def _(writer: Writer, node: Node) -> Spelled:
    x, input_weights, hidden_weights, bias, lengths, *rest = node.inputs
    options, (time, batch, _) = node.attributes, x.shape
    directions, _, width = hidden_weights.shape
    if not isinstance(width, int):
        raise Unspellable("ONNX's recurrent layers need a fixed width")
    activations = options["activations"]
    wire, *states = writer.emit_several(
        options["cell"].upper(),
        len(node.outputs),
        x,
        input_weights,
        hidden_weights,
        bias,
        lengths and ops.as_dtype(lengths, np.int32),
        *(rest if options["cell"] == "lstm" else rest[:1]),
        hidden_size=width,
        direction=options["direction"],
        activations=[name.title().replace("_", "") for name, *_ in activations] or None,
        activation_alpha=[float(item[1]) for item in activations if len(item) > 1] or None,
        activation_beta=[float(item[2]) for item in activations if len(item) > 2] or None,
        clip=options["limit"] and float(options["limit"]),
        linear_before_reset=1 if options["reset_after"] else None,
        input_forget=1 if options["coupled"] else None,
    )
    sequence = writer.value(wire, (time, directions, batch, width))
    if directions > 1 and batch != 1:
        sequence = ops.move_axis(sequence, 1, 2)
    writer.notes[recurrent, node.output] = sequence
    return [ops.reshape(sequence, shape=node.output.shape), *states]


@spells(ops.reshape, first=True)
def _(writer: Writer, node: Node) -> Spelled:
    """A reshape of a layer's sequence starts from the four axes that ONNX gives, and is often not needed."""
    sequence = writer.notes.get((recurrent, node.inputs[0]))
    if sequence is not None and sequence.shape == node.output.shape:
        writer.notes[recurrent, node.output] = sequence
    return sequence and ops.reshape(sequence, shape=node.output.shape)


@spells(ops.transpose, first=True)
def _(writer: Writer, node: Node) -> Spelled:
    """Lets the transpose that restores ONNX's order cancel ours."""
    sequence = writer.notes.get((recurrent, node.inputs[0]))
    return node.with_inputs([sequence]).output if sequence and sequence.type == node.inputs[0].type else None


@spells(tapped_lstm)
def _(writer: Writer, node: Node) -> Spelled:
    """ONNX gives a memory only at a sequence's end, so a second copy of the batch ends where one is wanted."""
    x, input_weights, hidden_weights, bias, *states = node.inputs
    (time, batch, _), (stop, *more) = x.shape, node.attributes["after"]
    if more or not isinstance(time, int):
        raise Unspellable("a copy of the batch for each memory would multiply the work")
    if isinstance(batch, int):
        lengths = ops.constant(np.repeat([time, stop], batch), np.int32)
    else:
        lengths = ops.reshape(ops.full((2, batch), [[time], [stop]], np.int32), shape=(2 * batch,))
    x, *states = [value and ops.concatenate(value, value, axis=1) for value in (x, *states)]
    sequence, _, memory = recurrent(
        x,
        input_weights,
        hidden_weights,
        bias,
        lengths,
        *states,
        cell="lstm",
        activations=node.attributes["activations"],
    )
    halves = ((sequence, 0), (memory, batch), (memory, 0))
    return [ops.slice_axis(value, 1, start, start + batch) for value, start in halves]
