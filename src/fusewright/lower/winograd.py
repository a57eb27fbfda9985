"""Choosing Winograd's algorithm for a convolution, by an estimate of its cycles and of its error.

The algorithm needs a short filter of stride 1. So each phase of a stride becomes a further set of channels, and
a long filter of one axis is cut into segments.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import NamedTuple, cast

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Dimension, Shape, Value
from fusewright.ir.dimensions import ceil_divide, maximum, product
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.conv.winograd.guard import channel_weights
from fusewright.kernels.conv.winograd.kernel import transform_filters, winograd_conv
from fusewright.kernels.conv.winograd.patches import PHASES, SEGMENTS, WINOGRAD
from fusewright.kernels.conv.winograd.transforms import POINTS, Transform
from fusewright.kernels.elementwise import stored
from fusewright.kernels.gemm.product import LONGEST_SUM
from fusewright.kernels.gemm.tiles import Tile, choose_tile, pack
from fusewright.lower.balancing import are_whole
from fusewright.machine import Machine, costs
from fusewright.machine.costs import FLOAT_PACE, image_hint, size_hint, streamed_gemm_cycles
from fusewright.machine.variants import Variant
from fusewright.ops.movement import pad_axis

ERROR_GROWTH = {1: 0.5, 3: 0.5, 4: 0.55, 5: 0.8, 6: 0.9, 7: 1.4, 8: 1.8}
"""How much each span of a transform magnifies rounding errors, relative to the others. Measured."""
ERROR_SCALE = 0.35
"""Times those factors: the largest error that one channel of a patch causes, as a share of the 1e-5 that the same
values would allow in a window. It grows with the root of the terms in a sum, from 64 on.
"""
ORDINARY_CONTRAST = 10
"""How far a patch's largest values exceed those of its faintest window in ordinary activations. Transforms that the
guard would refuse at this contrast are not used.
"""


class Axis(NamedTuple):
    """One way to treat an axis."""

    transform: Transform
    segments: int
    stride: int
    gap: int


def transforms_of(axes: tuple[Axis, ...]) -> tuple[Transform, ...]:
    return tuple(axis.transform for axis in axes)


class Arithmetic(NamedTuple):
    """What the choice needs to know of float32, or of integers. `machine.costs` explains a pace."""

    variant: Variant
    transform: Callable[[int, int], Transform]
    spans: Collection[int]
    allows: Callable[[tuple[Axis, ...], int], bool]
    """Whether these axes are accurate enough at this depth."""
    itemsize: int = 4
    pace: float = FLOAT_PACE
    direct_itemsize: int = 4
    direct_pace: float = FLOAT_PACE


def _error_factor(axes: tuple[Axis, ...], depth: int) -> float:
    growth = math.prod(ERROR_GROWTH[axis.transform.span] for axis in axes)
    return ERROR_SCALE * growth * math.sqrt(min(max(depth, 64), LONGEST_SUM) / 64)


def _expects_exact_sums(filters: Array) -> bool:
    """Whether some filter is of a kind whose results people compare exactly, or whose sign they rely on.

    That is one of whole numbers or simple fractions, of weights of one sign, or mostly of zeros, or with a masked tap.
    """
    flat = filters.reshape(len(filters), -1)
    least, greatest = flat.min(1), flat.max(1)
    largest = np.maximum(-least, greatest)
    used = (filters != 0).reshape(*filters.shape[:2], -1)
    is_sparse = ~used.any(1).all(1) | (np.count_nonzero(used, (1, 2)) < 0.5 * np.count_nonzero(used.any(0)))
    is_special = are_whole(flat) | is_sparse | (least >= 0) | (greatest <= 0)
    return bool((is_special & (largest > 1e-7 * largest.max())).any())


def by_winograd(machine: Machine, x: Value, weights: Value, shape: Shape, placement: Placement) -> Value | None:
    """The convolution of an NHWC image, or None if the direct form is better."""
    if weights.constant is None or weights.dtype != np.float32 or machine.lanes == 1 or weights.size == 0:
        return None
    filters, channels = cache(lambda: np.asarray(weights.constant)), cast(int, weights.shape[1])
    guard_weights = cache(lambda: channel_weights(_sizes_by_phase(filters(), placement.strides)))

    def is_accurate(axes: tuple[Axis, ...], depth: int) -> bool:
        upper, lower = guard_weights()
        return _error_factor(axes, depth) * ORDINARY_CONTRAST * math.sqrt(upper.sum() * upper.max()) <= lower.sum()

    arithmetic = Arithmetic(WINOGRAD, Transform, POINTS, is_accurate)
    if any(size_hint(taps) < step for taps, step in zip(placement.window, placement.strides, strict=True)):
        return None  # No position would lie in a window with all its phases, as the guard needs.
    with np.errstate(invalid="ignore"):  # Weights that are not finite fail every comparison.
        axes = fastest_axes(machine, shape, channels, placement, arithmetic)
    if axes is None or _expects_exact_sums(filters()):
        return None
    tile, depth = choose_tile(machine, x.dtype, shape[-1]), channels * math.prod(placement.strides) * axes[-1].segments
    saving = _direct_cycles(machine, shape, channels, placement, arithmetic) - _cycles(
        machine, shape, channels, axes, arithmetic
    )
    phased, placement = without_strides(x, axes, shape, placement)
    matrix = ops.move_axis(ops.reshape(ops.move_axis(weights, 1, -1), shape=(shape[-1], -1)), 0, 1)
    return winograd_conv(
        phased,
        filter_panels(weights, axes, tile),
        None,
        pack(matrix, tile.width),
        (guard_weights() * [[_error_factor(axes, depth)], [1]]).astype(np.float32),
        None if phased is x else _phases_as_positions(phased, placement.strides),
        shape=shape,
        placement=placement,
        tile=tile,
        transforms=transforms_of(axes),
        segments=axes[-1].segments,
        saving=saving,
    )


def _sizes_by_phase(filters: Array, strides: tuple[int, ...]) -> Array:
    """Each filter's absolute weights, summed for each channel of the image that `without_strides` makes."""
    phases = itertools.product(*(range(stride) for stride in strides))
    taps = (filters[tuple(map(slice, (0, 0, *phase), itertools.repeat(None), (1, 1, *strides)))] for phase in phases)
    return np.concatenate([np.einsum("fct->fc", np.abs(part).reshape(*part.shape[:2], -1)) for part in taps], 1)


def filter_panels(weights: Value, axes: tuple[Axis, ...], tile: Tile) -> Value:
    matrices = transform_filters(_split_weights(weights, axes), transforms=transforms_of(axes))
    return ops.move_axis(pack(matrices, tile.width), 0, 1)


def _ways(arithmetic: Arithmetic, alone: bool, taps: int, stride: int, gap: int) -> list[Axis]:
    taps, spans = ceil_divide(taps, stride), arithmetic.spans
    ways = [Axis(arithmetic.transform(span - taps + 1, taps), 1, stride, gap) for span in spans if span >= taps]
    # A segment as long as a patch's results reads just the patch that comes next.
    lengths = [length for length in (3, 4) if alone and taps > length and 2 * length - 1 in spans]
    lengths = lengths if SEGMENTS.wanted(True) else []
    ways += [Axis(arithmetic.transform(length, length), ceil_divide(taps, length), stride, gap) for length in lengths]
    return ways if 1 in (stride, gap) else []


def _cycles(machine: Machine, shape: Shape, channels: int, axes: tuple[Axis, ...], arithmetic: Arithmetic) -> Dimension:
    (batch, *space, _), filters, lanes = shape, size_hint(shape[-1]), machine.lanes
    places, phases = math.prod(axis.transform.span for axis in axes), math.prod(axis.stride for axis in axes)
    patches = batch * product(
        (ceil_divide(size, axis.transform.outputs * axis.gap) + axis.segments - 1) * axis.gap
        for size, axis in zip(space, axes, strict=True)
    )
    depth = channels * phases * axes[-1].segments
    multiplying = places * streamed_gemm_cycles(lanes, patches, depth, filters, arithmetic.pace, arithmetic.itemsize)
    inward, outward = (
        ceil_divide(channels * phases * arithmetic.itemsize, machine.vector_bytes),
        ceil_divide(filters, lanes),
    )
    each_place = len(axes) * (costs.INPUT_TRANSFORM * inward + costs.OUTPUT_TRANSFORM * outward) * arithmetic.itemsize
    rearranging = costs.PHASE_COPY * batch * product(space) * phases * ceil_divide(channels, lanes) if phases > 1 else 0
    return multiplying + patches * (places * each_place // 4) + rearranging


def _direct_cycles(
    machine: Machine, shape: Shape, channels: int, placement: Placement, arithmetic: Arithmetic
) -> Dimension:
    depth, pace, itemsize = (
        channels * size_hint(product(placement.window)),
        arithmetic.direct_pace,
        arithmetic.direct_itemsize,
    )
    return streamed_gemm_cycles(machine.lanes, product(shape[:-1]), depth, size_hint(shape[-1]), pace, itemsize)


def fastest_axes(
    machine: Machine, shape: Shape, channels: int, placement: Placement, arithmetic: Arithmetic
) -> tuple[Axis, ...] | None:
    """None if the direct form is better."""
    rank, phases, usual = len(placement.window), math.prod(placement.strides), image_hint(shape)
    if rank > 2 or product(placement.window) == 1 or (phases > 1 and not PHASES.wanted(True)):
        return None
    ways = map(partial(_ways, arithmetic, rank == 1), placement.window, placement.strides, placement.dilations)
    cycles = {axes: cast(int, _cycles(machine, usual, channels, axes, arithmetic)) for axes in itertools.product(*ways)}
    share = costs.STRIDED_WINOGRAD_SHARE if phases > 3 and arithmetic.variant is WINOGRAD else costs.WINOGRAD_SHARE
    limit = share * cast(int, _direct_cycles(machine, usual, channels, placement, arithmetic))
    for axes in sorted(cycles, key=lambda axes: (SEGMENTS.wanted(False) and axes[-1].segments == 1, cycles[axes])):
        depth = channels * phases * axes[-1].segments
        if depth >= 8 and arithmetic.variant.wanted(cycles[axes] < limit) and arithmetic.allows(axes, depth):
            return axes
    return None


def without_strides(
    x: Value, axes: tuple[Axis, ...], shape: Shape, placement: Placement, fill: Value | None = None
) -> tuple[Value, Placement]:
    """The image with the phases of each stride among its channels, and what is left of the padding."""
    if max(placement.strides) == 1:
        return x, placement
    none = (0,) * len(axes)
    return _phases_as_channels(x, axes, shape, placement.low, fill), placement._replace(low=none, high=none)


def _phases_as_positions(x: Value, strides: tuple[int, ...]) -> Value:
    """A view that undoes `_phases_as_channels`, but for its padding."""
    (batch, *lengths, channels), rank = x.shape, len(strides)
    x = ops.reshape(x, shape=(batch, *lengths, *strides, channels // math.prod(strides)))
    order = (0, *(1 + axis + half * rank for axis in range(rank) for half in (0, 1)), 2 * rank + 1)
    space = (length * stride for length, stride in zip(lengths, strides, strict=True))
    return ops.reshape(ops.transpose(x, permutation=order), shape=(batch, *space, x.shape[-1]))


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
