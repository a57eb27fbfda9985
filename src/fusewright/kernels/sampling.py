"""Interpolating images at places that come from data: the points of a grid, and the bins of regions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    Expression,
    apply,
    at_least,
    flatten,
    let,
    lift,
    local,
    loop,
    loops,
    no_more_than,
    ramp_in,
    select,
    unflatten,
    vector,
    vectors,
)
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.scalar.table import SCALARS
from fusewright.kernels.tasks import each_row
from fusewright.machine.costs import USUAL_CHANNELS, size_hint
from fusewright.ops import maximum
from fusewright.ops.resize import REACH
from fusewright.ops.sampling import axis_taps


class _Tap(NamedTuple):
    """A pixel that a sample reads: its number in the image, its weight, and whether it counts."""

    pixel: Expression
    weight: Expression
    inside: Expression


def _taps(places: Sequence[Expression], space: Shape, mode: str, padding: str, align_corners: bool) -> list[_Tap]:
    def along(place: Expression, length: Dimension) -> list[_Tap]:
        def parts(value: Value) -> list[Value]:
            return [part for tap in axis_taps(value, length, mode, padding, align_corners) for part in tap]

        results = evaluate(parts, [TensorType(place.dtype, ())], [place])
        return [_Tap(*results[start : start + 3]) for start in range(0, len(results), 3)]

    taps = along(places[0], space[0])
    for place, length in zip(places[1:], space[1:], strict=True):
        pairs = itertools.product(taps, along(place, length))
        taps = [_Tap(a.pixel * length + b.pixel, a.weight * b.weight, a.inside & b.inside) for a, b in pairs]
    return taps


@primitive
def interpolated_points(
    x: Value, *places: Value, channels_last: bool, mode: str, padding: str, align_corners: bool
) -> TensorType:
    """`ops.sampling.sample_points`. `x` and the result may have their `channels_last`."""
    batch, points = x.shape[0], places[0].shape[1]
    return TensorType(x.dtype, (batch, points, x.shape[-1]) if channels_last else (batch, x.shape[1], points))


@kernel(interpolated_points, in_memory=(0,), read_once=(1, 2, 3), flops=lambda node: 8 * node.output.size)
def interpolate_points(
    context: KernelContext, *, channels_last: bool, mode: str, padding: str, align_corners: bool
) -> None:
    """Finds the taps of a vector of points once, and then goes through the channels."""
    (x, *places), machine = context.inputs, context.machine
    (batch, points), channels = places[0].shape, x.shape[-1 if channels_last else 1]
    space, lanes = x.shape[1:-1] if channels_last else x.shape[2:], machine.lanes_of(x.dtype)
    count, bits = max(2 * REACH[mode], 1) ** len(space), np.dtype(f"i{x.dtype.itemsize}")
    channel_lanes = min(lanes, 1 << (size_hint(channels) - 1).bit_length())
    cost = size_hint(channels, USUAL_CHANNELS) * count * (4 if channels_last else 2 * lanes) + 100

    def interpolated(values: Sequence[Expression], weights: Sequence[Expression]) -> Expression:
        return values[0] if mode == "nearest" else reduce(Expression.__add__, map(Expression.__mul__, values, weights))

    def masked(value: Expression, mask: Expression) -> Expression:
        return (value.bits_as(bits) & mask).bits_as(x.dtype) if padding == "zeros" else value

    for image, point in elements(machine, (batch, points), cost, lanes=lanes):
        taps = _taps([along[image, point] for along in places], space, mode, padding, align_corners)
        all_masks = [select(tap.inside, lift(-1, bits), 0) for tap in taps]
        pixels, source = local(INDEX, count * lanes), x.memory + image * channels * product(space)
        for number, tap in enumerate(taps):
            pixels.store(number * lanes, tap.pixel * channels if channels_last else tap.pixel, lanes)
        if not channels_last:
            width = used.lanes if (used := ramp_in(point)) else 1
            for channel in loop(channels):
                plane = source + channel * product(space)
                values = [
                    masked(vector([plane[let(pixels[number * lanes + lane])] for lane in range(width)]), mask)
                    for number, mask in enumerate(all_masks)
                ]
                result = interpolated(values, [tap.weight for tap in taps])
                context.write(flatten((image, channel, point), context.shape), result)
            continue
        weights, masks = local(x.dtype, count * lanes), local(bits, count * lanes)
        for number, (tap, mask) in enumerate(zip(taps, all_masks, strict=True)):
            weights.store(number * lanes, tap.weight, lanes)
            masks.store(number * lanes, mask, lanes)
        first, width = (used.start, used.count) if (used := ramp_in(point)) else (point, 1)
        for lane in loop(width):
            slots = [number * lanes + lane for number in range(count)]
            starts, own_weights = [let(pixels[slot]) for slot in slots], [weights[slot] for slot in slots]
            own_masks, row = [masks[slot] for slot in slots], let(first + lane, points)
            for channel in vectors(channels, channel_lanes):
                values = [masked(source[start + channel], mask) for start, mask in zip(starts, own_masks, strict=True)]
                context.write(flatten((image, row, channel), context.shape), interpolated(values, own_weights))


@primitive
def aligned_bins(x: Value, images: Value, *edges: Value, bins: tuple[int, int], samples: int, mode: str) -> TensorType:
    """`ops.sampling.align_regions`, with the channels last in `x` and in the result."""
    return TensorType(x.dtype, (images.size, *bins, x.shape[-1]))


class _BinAxis:
    """The samples of one bin along one axis, without most of those that lie outside the image."""

    def __init__(
        self, start: Expression, extent: Expression, bins: int, number: Dimension, samples: int, length: Dimension
    ) -> None:
        self.pitch, self.length, dtype = extent / bins, length, start.dtype
        self.origin = start + lift(number, dtype) * self.pitch
        self.count, self.first, self.steps = lift(samples, dtype), lift(0, dtype), lift(samples)
        if not samples:
            # Samples are then over half a pixel apart, which bounds the time that a huge region takes.
            self.count = at_least(apply("ceil", self.pitch), 0.0)
            self.first = at_least(apply("floor", (-1.0 - self.origin) * self.count / self.pitch) - 1.0, 0.0)
            steps = self.count - self.first
            self.steps = select(steps > 0.0, no_more_than(steps, lift(2 * length + 8, dtype)), 0.0).to(INDEX)

    def place(self, step: Dimension) -> tuple[Expression, Expression]:
        """Where a sample lies, and whether it counts."""
        place = self.origin + (self.first + lift(step, self.first.dtype) + 0.5) * self.pitch / self.count
        return place, (place >= -1.0) & (place <= lift(self.length, place.dtype))


@kernel(aligned_bins, in_memory=(0,), read_once=(), flops=lambda node: 32 * node.output.size)
def align_bins(context: KernelContext, *, bins: tuple[int, int], samples: int, mode: str) -> None:
    (x, images, *edges), machine, (regions, *_, channels) = context.inputs, context.machine, context.shape
    space, lanes = x.shape[1:3], machine.lanes_of(x.dtype)
    combine = SCALARS[maximum] if mode == "max" else Expression.__add__
    totals, count = context.thread_scratch(x.dtype, channels), regions * product(bins)
    for number in each_row(machine, count, count * (200 + 20 * channels // lanes)):
        region, *position = unflatten(number, context.shape[:3])
        image = let(checked_index(images[(region,)], size=x.shape[0]), x.shape[0])
        source = x.memory + image * product(x.shape[1:])
        rows, columns = (
            _BinAxis(edges[axis][(region,)], edges[2 + axis][(region,)], bins[axis], position[axis], samples, length)
            for axis, length in enumerate(space)
        )
        steps = (samples, samples) if samples else (let(rows.steps), let(columns.steps))
        initial = select(lift(product(steps)) > 0, lift(-np.inf, x.dtype), 0.0) if mode == "max" else 0.0
        for channel in vectors(channels, lanes):
            totals[channel] = initial
        for row, column in loops(steps):
            (down, row_inside), (across, column_inside) = rows.place(row), columns.place(column)
            taps = _taps([down, across], space, "linear", "border", False)
            starts = [let(tap.pixel * channels) for tap in taps]
            for channel in vectors(channels, lanes):
                terms = (source[start + channel] * tap.weight for start, tap in zip(starts, taps, strict=True))
                sample = select(row_inside & column_inside, reduce(combine, terms), 0.0)
                totals[channel] = combine(totals[channel], sample)
        divisor = at_least(rows.count * columns.count, 1.0)
        for channel in vectors(channels, lanes):
            context.write(number * channels + channel, totals[channel] if mode == "max" else totals[channel] / divisor)
