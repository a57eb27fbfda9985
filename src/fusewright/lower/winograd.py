"""Choosing Winograd's algorithm for a convolution, by an estimate of its cycles and of its error.

The algorithm needs a short filter of stride 1. So each phase of a stride becomes a further set of channels, and
a long filter of one axis is cut into segments.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fusewright import ops
from fusewright.ir import Shape, Value
from fusewright.ir.dimensions import maximum, product
from fusewright.kernels.context import size_hint
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.conv.winograd.guard import pack_signs
from fusewright.kernels.conv.winograd.kernel import transform_filters, winograd_conv
from fusewright.kernels.conv.winograd.transforms import POINTS, Transform
from fusewright.kernels.elementwise import stored
from fusewright.kernels.gemm.microkernel import Tile, choose_tile, pack
from fusewright.machine import MEMORY_BYTES_PER_CYCLE, Machine
from fusewright.ops.movement import pad_axis

ERROR_GROWTH = {1: 0.5, 3: 0.5, 4: 0.55, 5: 0.8, 6: 0.9, 7: 1.4, 8: 1.8}
"""The relative error of a 2-D Winograd layer of 64 channels is about 1e-6 times this factor for each axis's span.

It grows with the square root of the channels.
"""
LARGEST_ERROR = 5e-6


class Axis(NamedTuple):
    """One way to treat an axis."""

    transform: Transform
    segments: int
    stride: int
    gap: int


def transforms_of(axes: tuple[Axis, ...]) -> Any:
    return tuple(axis.transform for axis in axes)


class Arithmetic(NamedTuple):
    """What the choice needs to know of float32, or of integers. Each pace is the cycles that a vector of sums takes
    for one element of the depth.
    """

    transform: Callable[[int, int], Transform]
    spans: Collection[int]
    allows: Callable[[tuple[Axis, ...], int], bool]
    """Whether these axes are accurate enough at this depth."""
    itemsize: int = 4
    pace: float = 0.5
    direct_itemsize: int = 4
    direct_pace: float = 0.5


def _is_accurate(axes: tuple[Axis, ...], depth: int) -> bool:
    return 1e-6 * math.prod(ERROR_GROWTH[axis.transform.span] for axis in axes) * math.sqrt(depth / 64) <= LARGEST_ERROR


def by_winograd(machine: Machine, x: Value, weights: Value, shape: Shape, placement: Placement) -> Value | None:
    """The convolution of a channels-last image, or None if the direct form is better."""
    array = weights.constant
    if array is None or array.dtype != np.float32 or machine.lanes == 1:
        return None
    axes = fastest_axes(machine, shape, array.shape[1], placement, Arithmetic(Transform, POINTS, _is_accurate))
    if axes is None or not np.isfinite(array).all():
        return None
    transforms, tile = transforms_of(axes), choose_tile(machine, x.dtype, shape[-1])
    signs, phases = pack_signs(array), placement.strides
    x, placement = without_strides(x, axes, shape, placement)
    panels = filter_panels(weights, axes, tile)
    return winograd_conv(
        x,
        panels,
        None,
        signs,
        phases=phases,
        shape=shape,
        placement=placement,
        tile=tile,
        transforms=transforms,
        segments=axes[-1].segments,
    )


def filter_panels(weights: Value, axes: tuple[Axis, ...], tile: Tile) -> Value:
    matrices = transform_filters(_split_weights(weights, axes), transforms=transforms_of(axes))
    return ops.move_axis(pack(matrices, tile.width), 0, 1)


def _ways(arithmetic: Arithmetic, alone: bool, taps: int, stride: int, gap: int) -> list[Axis]:
    taps, spans = -(-taps // stride), arithmetic.spans
    ways = [Axis(arithmetic.transform(span - taps + 1, taps), 1, stride, gap) for span in spans if span >= taps]
    # A segment as long as a patch's results reads just the patch that comes next.
    lengths = [length for length in (3, 4) if alone and taps > length and 2 * length - 1 in spans]
    ways += [Axis(arithmetic.transform(length, length), -(-taps // length), stride, gap) for length in lengths]
    return ways if 1 in (stride, gap) else []


def fastest_axes(
    machine: Machine, shape: Shape, channels: int, placement: Placement, arithmetic: Arithmetic
) -> tuple[Axis, ...] | None:
    """None if the direct form is better."""
    lanes, rank, phases = machine.lanes, len(placement.window), math.prod(placement.strides)
    if rank > 2 or product(placement.window) == 1:
        return None
    space = [size_hint(size, 48 if rank > 1 else 512) for size in shape[1:-1]]
    batch, outward = size_hint(shape[0], 1), -(-size_hint(shape[-1], 64) // lanes)

    def product_cycles(rows: int, places: int, depth: int, pace: float, itemsize: int) -> float:
        computing = rows * places * (depth * pace + 1) * outward
        streaming = places * depth * outward * lanes * itemsize / MEMORY_BYTES_PER_CYCLE
        return max(computing, streaming) + 0.25 * min(computing, streaming)

    def cycles(axes: tuple[Axis, ...]) -> float:
        places, depth = math.prod(axis.transform.span for axis in axes), channels * phases * axes[-1].segments
        if depth < 8 or not arithmetic.allows(axes, depth):
            return math.inf
        pairs = zip(space, axes, strict=True)
        patches = batch * math.prod(
            (-(-size // (axis.transform.outputs * axis.gap)) + axis.segments - 1) * axis.gap for size, axis in pairs
        )
        unfolding = 8 * batch * math.prod(space) * phases * -(-channels // lanes) if phases > 1 else 0
        inward = -(-channels * phases * arithmetic.itemsize // machine.vector_bytes)
        transforming = patches * places * rank * (4 * inward + 3 * outward) * arithmetic.itemsize / 4
        return product_cycles(patches, places, depth, arithmetic.pace, arithmetic.itemsize) + transforming + unfolding

    window = [size_hint(taps, 1) for taps in placement.window]
    ways = map(partial(_ways, arithmetic, rank == 1), window, placement.strides, placement.dilations)
    # Of equals, the longer transform goes to the first axis, whose last patches can skip a place.
    best = min(itertools.product(*ways), key=lambda axes: (cycles(axes), -axes[0].transform.span), default=None)
    direct = product_cycles(
        batch * math.prod(space), 1, channels * math.prod(window), arithmetic.direct_pace, arithmetic.direct_itemsize
    )
    return best if best and cycles(best) < 0.9 * direct else None


def without_strides(
    x: Value, axes: tuple[Axis, ...], shape: Shape, placement: Placement, fill: Value | None = None
) -> tuple[Value, Placement]:
    if max(placement.strides) == 1:
        return x, placement
    x, none = _phases_as_channels(x, axes, shape, placement.low, fill), (0,) * len(axes)
    return x, Placement(placement.window, (1,) * len(axes), placement.dilations, none, none)


def stored_by_planes(x: Value) -> Value:
    """Computes each line of an image channel by channel. Few channels would leave most lanes idle as the last axis."""
    return ops.move_axis(stored(ops.move_axis(x, -1, -2)), -2, -1)


def _phases_as_channels(x: Value, axes: tuple[Axis, ...], shape: Shape, low: Shape, fill: Value | None) -> Value:
    """[batch, *space, channels] with its padding, and with the phases of each stride among the channels."""
    pairs = zip(axes, shape[1:-1], strict=True)
    lengths = [count + (axis.segments * axis.transform.taps - 1) * axis.gap for axis, count in pairs]
    wanted = [length * axis.stride for length, axis in zip(lengths, axes, strict=True)]
    high = [maximum(size - before - given, 0) for size, before, given in zip(wanted, low, x.shape[1:-1], strict=True)]
    batch, channels, rank = x.shape[0], x.shape[-1], len(axes)
    planar = x.op is ops.transpose and size_hint(channels, 8) < 8 and x.dtype.itemsize == 1
    x = ops.slice(
        ops.pad(x, fill, low=(0, *low, 0), high=(0, *high, 0)), starts=(0,) * x.rank, sizes=(batch, *wanted, channels)
    )
    x = ops.reshape(
        stored_by_planes(x) if planar else x,
        shape=(
            batch,
            *(size for length, axis in zip(lengths, axes, strict=True) for size in (length, axis.stride)),
            channels,
        ),
    )
    x = ops.transpose(x, permutation=(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1))
    return ops.reshape(stored(x), shape=(batch, *lengths, product(x.shape[rank + 1 :])))


def _split_weights(weights: Value, axes: tuple[Axis, ...]) -> Value:
    """[filters, segments * phases * channels, *taps]."""
    split: list[int] = []
    for position, axis in enumerate(axes, 2):
        split += [axis.segments, axis.transform.taps, axis.stride]
        weights = pad_axis(weights, position, 0, math.prod(split[-3:]) - weights.shape[position])
    starts = range(2, 2 + len(split), 3)
    order = (0, *starts, *(start + 2 for start in starts), 1, *(start + 1 for start in starts))
    ordered = ops.transpose(ops.reshape(weights, shape=(*weights.shape[:2], *split)), permutation=order)
    return ops.reshape(ordered, shape=(weights.shape[0], -1, *split[1::3]))
