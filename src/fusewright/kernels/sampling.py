"""Interpolating images at places that come from data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    Expression,
    flatten,
    let,
    lift,
    local,
    loop,
    ramp_in,
    select,
    vector,
    vectors,
)
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import at_most, ceil_divide, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.tasks import share, split, tasks_wanted
from fusewright.kernels.transpose import store_interleaved
from fusewright.machine import Machine
from fusewright.machine.costs import USUAL_CHANNELS, size_hint
from fusewright.ops.resize import REACH
from fusewright.ops.sampling import axis_taps


class Tap(NamedTuple):
    """A pixel that a sample reads: its number in the image, its weight, and whether it counts."""

    pixel: Expression
    weight: Expression
    inside: Expression


def taps_along(
    place: Expression, length: Dimension, mode: str = "linear", padding: str = "border", align_corners: bool = False
) -> list[Tap]:
    """Along one axis."""

    def parts(value: Value) -> list[Value]:
        return [part for tap in axis_taps(value, length, mode, padding, align_corners) for part in tap]

    results = evaluate(parts, [TensorType(place.dtype, ())], [place])
    return [Tap(*results[start : start + 3]) for start in range(0, len(results), 3)]


def require_pixels(space: Shape) -> None:
    """Taps are moved into the image, so the run must fail if it is empty."""
    if not at_most(1, product(space)):
        checked_index(lift(0), size=product(space))


def crossed(axes: Sequence[list[Tap]], space: Shape) -> list[Tap]:
    """Every combination of one tap from each axis."""
    taps = axes[0]
    for along, length in zip(axes[1:], space[1:], strict=True):
        pairs = itertools.product(taps, along)
        taps = [Tap(a.pixel * length + b.pixel, a.weight * b.weight, a.inside & b.inside) for a, b in pairs]
    return taps


@primitive
def interpolated_points(
    x: Value, *places: Value, channels_last: bool, mode: str, padding: str, align_corners: bool, copies: bool = False
) -> TensorType:
    """`ops.sampling.sample_points`. `x` and the result may have their `channels_last`.

    If it `copies`, only the result has, and each thread moves the channels of `x` last for itself.
    """
    batch, points = x.shape[0], places[0].shape[1]
    return TensorType(
        x.dtype, (batch, points, x.shape[1 if copies else -1]) if channels_last else (batch, x.shape[1], points)
    )


def _vectors_of_points(
    machine: Machine,
    batch: Dimension,
    points: Dimension,
    lanes: int,
    cost: int,
    begin: Callable[[Dimension], None] | None,
) -> Iterator[tuple[Dimension, Dimension]]:
    """A parallel loop. Unlike `elements`, it never takes a vector of images. A task may `begin` each image."""
    cycles = batch * ceil_divide(points, lanes) * cost // 2
    images = split(batch, 1, tasks_wanted(machine, cycles))
    parts = split(points, lanes, tasks_wanted(machine, cycles, images.parts, 1 if begin else 4))
    for (first, count), (start, width) in share(machine, cycles, images, parts):
        for step in loop(count):
            image = let(first + step, batch)
            if begin:
                begin(image)
            yield from ((image, point) for point in vectors(width, lanes, start, points))


@kernel(interpolated_points, in_memory=(0,), read_once=(1, 2, 3), flops=lambda node: 8 * node.output.size)
def interpolate_points(
    context: KernelContext, *, channels_last: bool, mode: str, padding: str, align_corners: bool, copies: bool
) -> None:
    """Finds the taps of a vector of points once, and then goes through the channels."""
    (x, *places), machine = context.inputs, context.machine
    (batch, points), channels = places[0].shape, context.shape[-1 if channels_last else 1]
    space, lanes = x.shape[1:-1] if channels_last and not copies else x.shape[2:], machine.lanes_of(x.dtype)
    count, bits = max(2 * REACH[mode], 1) ** len(space), np.dtype(f"i{x.dtype.itemsize}")
    channel_lanes = min(lanes, 1 << (size_hint(channels) - 1).bit_length())
    cost = size_hint(channels, USUAL_CHANNELS) * count * (4 if channels_last else 2 * lanes) + 100

    require_pixels(space)
    room = context.thread_scratch(x.dtype, channels * product(space)) if copies else None

    def copy(image: Dimension) -> None:
        assert room
        for pixel in vectors(product(space), lanes):
            planes = (
                x.memory + (image * channels + channel) * product(space) for channel in range(size_hint(channels))
            )
            store_interleaved(room + pixel * channels, ramp_in(pixel), [plane[pixel] for plane in planes])

    def interpolated(values: Sequence[Expression], weights: Sequence[Expression]) -> Expression:
        return values[0] if mode == "nearest" else reduce(Expression.__add__, map(Expression.__mul__, values, weights))

    def masked(value: Expression, mask: Expression) -> Expression:
        return (value.bits_as(bits) & mask).bits_as(x.dtype) if padding == "zeros" else value

    for image, point in _vectors_of_points(machine, batch, points, lanes, cost, copy if copies else None):
        axes = zip(places, space, strict=True)
        taps = crossed(
            [taps_along(at[image, point], length, mode, padding, align_corners) for at, length in axes], space
        )
        all_masks = [select(tap.inside, lift(-1, bits), 0) for tap in taps]
        pixels, source = local(INDEX, count * lanes), room or x.memory + image * channels * product(space)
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
        first, in_use = (used.start, used.count) if (used := ramp_in(point)) else (point, 1)
        for lane in loop(in_use):
            slots = [number * lanes + lane for number in range(count)]
            starts, own_weights = [let(pixels[slot]) for slot in slots], [weights[slot] for slot in slots]
            own_masks, row = [masks[slot] for slot in slots], let(first + lane, points)
            for channel in vectors(channels, channel_lanes):
                values = [masked(source[start + channel], mask) for start, mask in zip(starts, own_masks, strict=True)]
                context.write(flatten((image, row, channel), context.shape), interpolated(values, own_weights))
