"""Streaming what is put before the signal. Padding after it never comes, as a stream has no end."""

from __future__ import annotations

from dataclasses import replace

from fusewright import ops
from fusewright.ir import Node, Value
from fusewright.ops.movement import replaced
from fusewright.transforms.streaming.context import Context, streams
from fusewright.transforms.streaming.pointwise import time_axis
from fusewright.transforms.streaming.streams import WHOLE_SIGNAL, NotStreamable, Stream


def mirrored(context: Context, x: Value, start: int, mode: str | None) -> Stream:
    """`x` from `start` on. With a `mode`, the positions before zero hold its "edge", or "reflect" it."""
    stream = context.stream(x)
    assert stream is not None
    source = context.span(x, start, stream.end)
    if mode is None:
        return source
    places = context.memory.positions(start, stream.end, stream.step, most=0)
    copied = ops.absolute(places) if mode == "reflect" else ops.maximum(places, 0)
    indices = ops.minimum(copied - ops.slice_axis(places, 0, 0, 1), stream.end - start - 1)
    return source.holding(ops.gather(source.value, indices, axis=stream.axis))


def _shifted(stream: Stream, low: int, value: Value) -> Stream:
    if stream.is_merged and low:
        raise NotStreamable("pads an axis into which the signal's was merged")
    return replace(stream, value=value, start=stream.start + low, end=stream.end + low)


@streams(ops.pad)
def _(context: Context, node: Node) -> Stream:
    (x, fill), stream, mode = node.inputs, context.signal(node), node.attributes["mode"]
    low = context.fixed(node.attributes["low"][stream.axis])
    if mode in ("edge", "reflect") and low:
        last_copied = low if mode == "reflect" else 0
        stream = replace(stream, ready=max(stream.ready, (last_copied - stream.end) // stream.step + 1))
    start = stream.start_for(stream.end + low) - low
    if mode == "constant":
        is_zero = fill is None or (fill.constant is not None and not any(fill.constant.tobytes()))
        wide = context.span(x, start, stream.end, None if not low else 0 if is_zero else fill)
    elif mode == "wrap" and low:
        raise NotStreamable(WHOLE_SIGNAL)
    else:
        wide = replace(mirrored(context, x, start, mode if low else None), ready=stream.ready)
    rest = {name: replaced(node.attributes[name], stream.axis, 0) for name in ("low", "high")}
    unpadded = set(rest["low"] + rest["high"]) == {0}
    return _shifted(wide, low, wide.value if unpadded else node.with_inputs([wide.value, fill], **rest).output)


@streams(ops.concatenate)
def _(context: Context, node: Node) -> Stream:
    parts, axis = node.inputs, node.output.rank + time_axis(context, node.inputs)
    if axis != node.attributes["axis"]:
        frame, operands = context.aligned(parts, [axis] * len(parts))
        return frame.holding(node.with_inputs(operands).output, axis)
    (place, *others) = [place for place, part in enumerate(parts) if context.stream(part)]
    if others:
        raise NotStreamable(WHOLE_SIGNAL)
    stream, low = context.stream(parts[place]), context.fixed(sum(part.shape[axis] for part in parts[:place]))
    assert stream is not None
    if not low:
        return stream
    wide = context.span(parts[place], stream.start_for(stream.end + low) - low, stream.end)
    places = context.memory.positions(wide.start, wide.end, wide.step, most=0) + low
    before = ops.gather(ops.concatenate(*parts[:place], axis=axis), ops.clip(places, 0, low - 1), axis=axis)
    return _shifted(wide, low, ops.where(context.memory.has_begun(wide), wide.value, before))
