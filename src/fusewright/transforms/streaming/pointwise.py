"""Streaming the ops that treat each position by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from fusewright import ops
from fusewright.ir import Dimension, Node, Value
from fusewright.ir.dimensions import from_terms, product, terms_of
from fusewright.ops.fourier import fourier_rows
from fusewright.ops.reductions import COMBINERS
from fusewright.transforms.streaming.context import MANY_CALLS, Context, divided_step, streams
from fusewright.transforms.streaming.streams import SIGNAL_LENGTH, WHOLE_SIGNAL, NotStreamable, Stream


def time_axis(context: Context, operands: Sequence[Value | None]) -> int:
    """Counted from the end, as broadcasting aligns axes."""
    for value in operands:
        if value and isinstance(stream := context.streams.get(value), Stream):
            return stream.axis - value.rank
    for value in operands:
        context.stream(value)
    raise NotStreamable(SIGNAL_LENGTH)


def _axes(operands: Sequence[Value | None], from_end: int) -> list[int | None]:
    return [value.rank + from_end if value and value.rank + from_end >= 0 else None for value in operands]


def broadcasting(context: Context, node: Node) -> Stream:
    from_end = time_axis(context, node.inputs)
    frame, operands = context.aligned(node.inputs, _axes(node.inputs, from_end))
    return frame.holding(node.with_inputs(operands).output, node.output.rank + from_end)


def on_first_operand(context: Context, node: Node, axis: int | None = None, **changes: object) -> Stream:
    stream = context.signal(node)
    return stream.holding(node.with_inputs([stream.value, *node.inputs[1:]], **changes).output, axis)


@streams(*COMBINERS, ops.reduce_mean, ops.argmax, ops.argmin, ops.argsort, ops.softmax, ops.log_softmax)
@streams(ops.layer_norm, ops.rms_norm)
def along_other_axes(context: Context, node: Node) -> Stream:
    x, axes = node.inputs[0], node.attributes.get("axes", (node.attributes.get("axis"),))
    from_end = time_axis(context, node.inputs)
    if x.rank + from_end in axes:
        raise NotStreamable(WHOLE_SIGNAL)
    if node.output.rank >= x.rank:
        return broadcasting(context, node)
    return on_first_operand(context, node, x.rank + from_end - sum(axis < x.rank + from_end for axis in axes))


@streams(ops.batch_norm, ops.packed_matmul, ops.block_matmul)
def _(context: Context, node: Node) -> Stream:
    if context.signal(node).axis == (1 if node.op is ops.batch_norm else node.inputs[0].rank - 1):
        raise NotStreamable(WHOLE_SIGNAL)
    return on_first_operand(context, node)


@streams(fourier_rows)
def _(context: Context, node: Node) -> list[Stream]:
    if time_axis(context, node.inputs) == -1:
        raise NotStreamable(WHOLE_SIGNAL)
    frame, operands = context.aligned(node.inputs, [0, 0])
    return [frame.holding(part, 0) for part in node.with_inputs(operands).outputs]


@streams(ops.matmul, ops.integer_matmul)
def _(context: Context, node: Node) -> Stream:
    (a, b, *zeros), rank = node.inputs, node.output.rank
    left = isinstance(context.streams.get(a), Stream)
    from_end = time_axis(context, [a, b])
    if from_end == (-1 if left or b.rank == 1 else -2):
        raise NotStreamable(WHOLE_SIGNAL)
    axes = _axes([a, b], from_end) if from_end < -2 else [a.rank - 2, None] if left else [None, b.rank - 1]
    frame, operands = context.aligned(node.inputs, [*axes, *[None] * len(zeros)])
    lost = (b.rank == 1) + (a.rank == 1 and from_end < -1)
    return frame.holding(node.with_inputs(operands).output, rank + from_end + lost)


@streams(ops.transpose)
def _(context: Context, node: Node) -> Stream:
    return on_first_operand(context, node, node.attributes["permutation"].index(context.signal(node).axis))


@streams(ops.broadcast_to, ops.assume_shape)
def _(context: Context, node: Node) -> Stream:
    if (stream := context.stream(node.inputs[0])) is None:
        raise NotStreamable(SIGNAL_LENGTH)
    axis = stream.axis + node.output.rank - stream.value.rank
    return on_first_operand(context, node, axis, shape=stream.shape_like(node.output.shape, axis))


@streams(ops.iota)
def _(context: Context, node: Node) -> Stream:
    step, rest = divmod(context.fixed(context.growth(node.attributes["size"])), MANY_CALLS)
    if rest or step < 1:
        raise NotStreamable("counts positions that do not advance evenly with the step")
    return Stream(context.memory.positions(0, step, step), 0, step, 0, step)


def _factors(size: Dimension) -> tuple[int, Dimension]:
    """A product of sizes as its number and its open part."""
    if len(terms := terms_of(size)) != 1:
        return 1, size
    ((monomial, number),) = terms.items()
    return number, from_terms({monomial: 1})


@streams(ops.reshape)
def _(context: Context, node: Node) -> Stream:
    """Merging time with the axes after it raises the rate, and splitting it lowers the rate."""
    x, shape, stream = node.inputs[0], node.output.shape, context.signal(node)
    before = product(x.shape[: stream.axis]) * stream.outer
    axis = next((axis for axis in range(len(shape)) if before % product(shape[: axis + 1]) != 0), None)
    if axis is None or any(map(context.follows_length, shape[axis + 1 :])):
        raise NotStreamable(WHOLE_SIGNAL)
    outer = before // product(shape[:axis])
    old, old_open = _factors(product(x.shape[stream.axis + 1 :]) * stream.inner)
    new, new_open = _factors(product(shape[axis + 1 :]))
    if old_open % new_open != 0 or (not context.follows_length(shape[axis]) and shape[axis] % outer != 0):
        raise NotStreamable("mixes the signal's axis with others")
    up, down = Fraction(old, new).as_integer_ratio()
    step, end = divided_step(stream, down), stream.end // down
    start = stream.start_for(end, step)
    result = replace(
        stream, axis=axis, step=step * up, start=start * up, end=end * up, outer=outer, inner=old_open // new_open
    )
    return result.holding(ops.reshape(context.span(x, start * down, end * down).value, shape=result.shape_like(shape)))
