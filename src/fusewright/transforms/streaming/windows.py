"""Streaming the ops that slide a window along the signal: convolutions, pools, slices, frames and resizing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.ir import Array, Dimension, Graph, Node, Value, specialise
from fusewright.ir.dimensions import ceil_divide
from fusewright.ops.movement import replaced
from fusewright.ops.reductions import identity_element
from fusewright.ops.resize import CENTRED, REACH
from fusewright.transforms.streaming.context import Context, divided_step, streams
from fusewright.transforms.streaming.padding import mirrored
from fusewright.transforms.streaming.pointwise import on_first_operand
from fusewright.transforms.streaming.streams import WHOLE_SIGNAL, NotStreamable, Stream

PROBED_POSITIONS = 2**15
"""The length of signal for which a gather's indices are computed, to see whether they cut frames."""


def _sliding(stream: Stream, reach: int, stride: int, low: int) -> tuple[Stream, int, int]:
    """The positions of the result that are complete in each call, and the span of the operand that they read."""
    if stream.is_merged:
        raise NotStreamable("slides along an axis into which the signal's was merged")
    step, end = divided_step(stream, stride), (stream.end + low - reach) // stride + 1
    end = min(end, (1 - stream.ready) * step) if stream.ready else end
    start = stream.start_for(end, step)
    return (
        replace(stream, step=step, start=start, end=end, ready=0),
        start * stride - low,
        (end - 1) * stride - low + reach,
    )


def _settings(context: Context, node: Node, stream: Stream) -> tuple[int, int, int, int]:
    """The taps, stride, dilation and padding along time."""
    if stream.axis == 1:
        raise NotStreamable(WHOLE_SIGNAL)
    window = node.attributes.get("window") or node.inputs[1].shape[2:]
    lists = window, *(node.attributes[name] for name in ("strides", "dilations", "low"))
    taps, stride, dilation, low = (context.fixed(items[stream.axis - 2]) for items in lists)
    return taps, stride, dilation, low


def _along_time(node: Node, axis: int, x: Value, **settings: int) -> Value:
    changes = {name: replaced(node.attributes[name], axis - 2, item) for name, item in settings.items()}
    return node.with_inputs([x, *node.inputs[1:]], **changes).output


@streams(ops.conv, ops.integer_conv, ops.max_pool, ops.sum_pool, ops.average_pool)
def _(context: Context, node: Node) -> Stream:
    x, stream = node.inputs[0], context.signal(node)
    if stream.axis == 0:
        return on_first_operand(context, node)
    axis, (taps, stride, dilation, low) = stream.axis, _settings(context, node, stream)
    if taps > 1 and node.output.shape[axis] == 1:
        raise NotStreamable(WHOLE_SIGNAL)
    result, start, end = _sliding(stream, (taps - 1) * dilation + 1, stride, low)
    fill = identity_element("maximum", x.dtype) if node.op is ops.max_pool else 0
    fill = (node.inputs[2] or 0) if node.op is ops.integer_conv else fill
    length = end - start - (taps - 1) * dilation
    if length < dilation and taps > 1:  # Most positions between the taps would not be read.
        firsts, dilation = range(start, start + taps * dilation, dilation), length
        parts = [context.span(x, first, first + length, fill if low else None).value for first in firsts]
        chunk = ops.concatenate(*parts, axis=axis)
    else:
        chunk = context.span(x, start, end, fill if low else None).value
    value = _along_time(node, axis, chunk, low=0, high=0, dilations=dilation)
    if node.op is ops.average_pool and low and not node.attributes["count_padding"]:
        firsts = context.memory.positions(result.start, result.end, result.step, most=low) * stride - low
        gap = node.attributes["dilations"][axis - 2]
        counted = ops.maximum(taps - (ops.maximum(-firsts, 0) + (gap - 1)) / gap, 1)
        value = value * ops.along_axis(taps / ops.as_dtype(counted, x.dtype), axis, x.rank)
    return result.holding(value)


@streams(ops.conv_transpose)
def _(context: Context, node: Node) -> Stream:
    stream = context.signal(node)
    if stream.axis == 0:
        return on_first_operand(context, node)
    if stream.is_merged:
        raise NotStreamable("slides along an axis into which the signal's was merged")
    taps, stride, dilation, low = _settings(context, node, stream)
    reach, step, end = (taps - 1) * dilation + 1, stream.step * stride, stream.end * stride - low
    start = stream.start_for(end, step)
    first = min(-((reach - 1 - start - low) // stride), (start + low) // stride)
    chunk = context.span(node.inputs[0], first, stream.end, 0).value
    value = _along_time(node, stream.axis, chunk, low=start + low - first * stride, high=reach - stride)
    return replace(stream, value=value, step=step, start=start, end=end)


def _check_advances(context: Context, size: Dimension, length: Dimension) -> None:
    """A result that does not grow with the signal is a fixed part of it."""
    if size == 1 or (context.follows_length(length) and context.growth(size) == 0):
        raise NotStreamable("picks fixed positions of the whole signal")


@streams(ops.slice)
def _(context: Context, node: Node) -> Stream:
    x, stream = node.inputs[0], context.signal(node)
    axis, starts, sizes, steps = stream.axis, *(node.attributes[name] for name in ("starts", "sizes", "steps"))
    if (starts[axis], sizes[axis], steps[axis]) == (0, x.shape[axis], 1):
        return on_first_operand(context, node, sizes=stream.shape_like(sizes))
    _check_advances(context, sizes[axis], x.shape[axis])
    if steps[axis] < 0:
        raise NotStreamable(WHOLE_SIGNAL)
    result, start, end = _sliding(stream, 1, context.fixed(steps[axis]), -context.fixed(starts[axis]))
    chunk, starts = context.span(x, start, end).value, replaced(starts, axis, 0)
    return result.holding(node.with_inputs([chunk], starts=starts, sizes=result.shape_like(sizes)).output)


@streams(ops.gather)
def _(context: Context, node: Node) -> Stream:
    (x, indices), axis = node.inputs, node.attributes["axis"]
    if (stream := context.stream(x)) is None:
        picks = context.stream(indices)
        assert picks is not None
        return picks.holding(node.with_inputs([x, picks.value]).output, axis + picks.axis)
    if stream.axis != axis:
        return on_first_operand(context, node, stream.axis + (indices.rank - 1) * (axis < stream.axis))
    read = {indices, *Graph(context.inputs, [indices]).users}
    if not indices.rank or not read.isdisjoint(context.inputs):
        raise NotStreamable(WHOLE_SIGNAL)
    sizes = context.sizes_after(ceil_divide(PROBED_POSITIONS, min(context.steps.values(), default=1)))
    (places,) = interpret(specialise(Graph([], [indices]), sizes), {}).values()
    return _frames(context, node, stream, places.astype(np.int64))


def _frames(context: Context, node: Node, stream: Stream, places: Array) -> Stream:
    """A gather of equal frames that are evenly spaced, as a short-time Fourier transform begins with."""
    growing = [axis for axis, size in enumerate(node.inputs[1].shape) if context.follows_length(size)]
    for along in growing or range(places.ndim):
        hops = np.unique(np.diff(places, axis=along))
        if len(hops) == 1 and hops[0] > 0 and places.min() >= 0:
            break
    else:
        raise NotStreamable(WHOLE_SIGNAL)
    _check_advances(context, node.inputs[1].shape[along], node.inputs[0].shape[stream.axis])
    frame = np.take(places, [0], along) - places.min()
    result, start, end = _sliding(stream, int(frame.max()) + 1, int(hops[0]), -int(places.min()))
    offsets = np.arange(result.end - result.start).reshape(-1, *[1] * (places.ndim - 1 - along)) * hops[0]
    value = ops.gather(context.span(node.inputs[0], start, end).value, frame + offsets, axis=stream.axis)
    return result.holding(value, stream.axis + along)


@streams(ops.resize)
def _(context: Context, node: Node) -> Stream:
    """Upsampling by a whole factor, of a chunk with enough neighbours that its own edges do not show."""
    (x, *others), stream, settings = node.inputs, context.signal(node), node.attributes
    if stream.axis not in settings["axes"]:
        return on_first_operand(context, node)
    place, mode = settings["axes"].index(stream.axis), settings["mode"]
    length, size = x.shape[stream.axis], settings["sizes"][place]
    factor, coordinates = size // length, settings["coordinate_transformation_mode"]
    exact = isinstance(factor, int) and factor > 0 and size == factor * length
    if others[0] is not None:
        exact = exact and others[0].constant is not None and others[0].constant[place] == factor
    plain = settings["keep_aspect_ratio_policy"] == "stretch" and not (mode == "cubic" and settings["exclude_outside"])
    if not (exact and plain) or coordinates == "tf_crop_and_resize":
        raise NotStreamable("resizes the signal by other than a whole factor")
    if factor == 1 and coordinates != "tf_half_pixel_for_nn":
        return on_first_operand(context, node, sizes=stream.shape_like(settings["sizes"], place))
    if coordinates not in (*CENTRED, "asymmetric") or stream.is_merged:
        raise NotStreamable(WHOLE_SIGNAL)
    rounding = settings["nearest_mode"]
    repeats = rounding == "floor" if coordinates == "asymmetric" else rounding.startswith("round")
    halo = REACH[mode] or int(not repeats)
    wide = mirrored(context, x, stream.start_for(stream.end - halo) - halo, "edge" if halo else None)
    sizes = replaced(settings["sizes"], place, (wide.end - wide.start) * factor)
    value = node.with_inputs([wide.value, *others], sizes=sizes).output
    value = ops.slice_axis(value, stream.axis, halo * factor, sizes[place] - halo * factor)
    return replace(
        stream,
        value=value,
        step=stream.step * factor,
        start=(wide.start + halo) * factor,
        end=(wide.end - halo) * factor,
    )
