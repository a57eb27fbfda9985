"""Streaming the ops that carry a value from each position to the next: recurrent layers and running sums."""

from __future__ import annotations

from dataclasses import replace

from fusewright import ops
from fusewright.ir import Node, Value
from fusewright.ops.movement import replaced
from fusewright.ops.recurrent import join
from fusewright.ops.reductions import identity_element
from fusewright.transforms.streaming.context import Context, Result, streams
from fusewright.transforms.streaming.pointwise import on_first_operand
from fusewright.transforms.streaming.streams import WHOLE_SIGNAL, NotStreamable, Stream

LENGTHS, FIRST_HIDDEN = 4, 5
"""Places among the operands of a recurrent layer."""


def _each_position_once(context: Context, x: Value, fill: float | None = None) -> Stream:
    stream = context.stream(x)
    if stream is None or stream.is_merged:
        raise NotStreamable(WHOLE_SIGNAL)
    start = stream.start_for(stream.end)
    return replace(context.span(x, start, start + stream.step, fill), ready=0)


@streams(ops.cumulative)
def _(context: Context, node: Node) -> Stream:
    (x,), axis, combiner = node.inputs, node.attributes["axis"], node.attributes["combiner"]
    if context.signal(node).axis != axis:
        return on_first_operand(context, node)
    chunk = _each_position_once(context, x, identity_element(combiner, x.dtype))
    state = total = context.memory.state("total", replaced(chunk.value.shape, axis, 1), x)
    if combiner != "add":
        total = ops.where(context.memory.calls(1) > 0, state, 1)
    # The total goes first, so that terms are added in the whole model's order.
    running = node.with_inputs([ops.concatenate(total, chunk.value, axis=axis)]).output
    context.memory.updates[state] = ops.slice_axis(running, axis, chunk.step, chunk.step + 1)
    return chunk.holding(ops.slice_axis(running, axis, 1, chunk.step + 1))


@streams(ops.recurrent)
def _(context: Context, node: Node) -> Result:
    x, stream = node.inputs[0], context.stream(node.inputs[0])
    if stream and stream.axis == 1:  # Each position is a batch entry, and the layer runs along another axis.
        frame, operands = context.aligned(node.inputs, [1, None, None, None, 0, 1, 1, None])
        return [frame.holding(output, 1) for output in node.with_inputs(operands).outputs]
    if context.signal(node).axis != 0 or node.attributes["direction"] != "forward" or node.inputs[LENGTHS]:
        raise NotStreamable(WHOLE_SIGNAL)
    chunk, firsts = _each_position_once(context, x), node.inputs[FIRST_HIDDEN:][: len(node.outputs) - 1]
    kinds = zip(("hidden", "cell"), node.outputs[1:], strict=False)
    carried = states = [context.memory.state(kind, output.shape, x) for kind, output in kinds]
    # The signal begins in this call, at this place of its chunk. The states start there, whatever came before.
    call, place = divmod(-chunk.start, chunk.step)
    pieces = []
    for start, stop in (0, place), (place, chunk.step):
        if start == stop:
            continue
        if start == place and (chunk.start or any(firsts)):
            begun = context.memory.calls(call + 1) > call
            carried = [ops.where(begun, state, first or 0) for state, first in zip(carried, firsts, strict=True)]
        operands = [ops.slice_axis(chunk.value, 0, start, stop), *node.inputs[1:]]
        operands[FIRST_HIDDEN : FIRST_HIDDEN + len(carried)] = carried
        piece, *carried = node.with_inputs(operands).outputs
        pieces.append(piece)
    context.memory.updates.update(zip(states, carried, strict=True))
    last = NotStreamable(f"gives its last state, which {WHOLE_SIGNAL}")
    return [chunk.holding(join(pieces, 0)), *[last] * len(states)]
