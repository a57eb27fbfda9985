"""RoiAlign: the mean or the greatest of the bilinear samples in each bin of each region."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    Expression,
    Variable,
    across_lanes,
    apply,
    at_least,
    flatten,
    let,
    lift,
    loop,
    mark,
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
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.sampling import Tap, crossed, require_pixels, taps_along
from fusewright.kernels.scalar.table import SCALARS
from fusewright.kernels.tasks import each_row
from fusewright.machine.costs import size_hint
from fusewright.machine.variants import variant
from fusewright.ops import maximum

VECTORS_OF_BINS = variant("roi_align_by_bins", "With few channels, the lanes of RoiAlign take neighbouring bins.")


@primitive
def aligned_bins(x: Value, images: Value, *edges: Value, bins: tuple[int, int], samples: int, mode: str) -> TensorType:
    """`ops.sampling.align_regions`, with the channels last in `x` and in the result."""
    return TensorType(x.dtype, (images.size, *bins, x.shape[-1]))


class _BinAxis:
    """The samples of a bin, or of a vector of bins, along one axis, without most that lie outside the image."""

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

    def sample(self, step: Dimension) -> tuple[list[Tap], Expression]:
        """A sample's taps, and whether it counts."""
        place = self.origin + (self.first + lift(step, self.first.dtype) + 0.5) * self.pitch / self.count
        return taps_along(place, self.length), (place >= -1.0) & (place <= lift(self.length, place.dtype))

    @property
    def most_steps(self) -> Dimension:
        return self.steps.detail if self.steps.opcode == "constant" else let(across_lanes(at_least, self.steps))


class _Bins:
    """A bin of a region, or a vector of neighbouring bins."""

    def __init__(self, context: KernelContext, at: Shape, bins: tuple[int, int], samples: int, mode: str) -> None:
        (x, images, *edges), (region, *position) = context.inputs, at
        image = let(checked_index(images[(region,)], size=x.shape[0]), x.shape[0])
        self.image, self.shape, self.is_max = x.memory + image * product(x.shape[1:]), x.shape[1:], mode == "max"
        self.rows, self.columns = (
            _BinAxis(edges[axis][(region,)], edges[2 + axis][(region,)], bins[axis], position[axis], samples, length)
            for axis, length in enumerate(x.shape[1:3])
        )
        has_samples = (self.rows.steps > 0) & (self.columns.steps > 0)
        self.initial = select(has_samples, lift(-np.inf if self.is_max else 0.0, x.dtype), 0.0)
        self.combine = SCALARS[maximum] if self.is_max else Expression.__add__

    def samples(self) -> Iterator[Callable[[Expression, Dimension], Expression]]:
        """A loop over the samples. Each is a function that takes a channel's sample into its total."""
        for row in loop(self.rows.most_steps):
            down, row_inside = self.rows.sample(row)
            for column in loop(self.columns.most_steps):
                across, column_inside = self.columns.sample(column)
                taps = crossed([down, across], self.shape[:2])
                starts = [[let(tap.pixel.lane(lane)) for lane in range(tap.pixel.lanes)] for tap in taps]

                def include(total: Expression, channel: Dimension) -> Expression:
                    values = (vector([self.image[at * self.shape[2] + channel] for at in lanes]) for lanes in starts)
                    sample = reduce(self.combine, (value * tap.weight for value, tap in zip(values, taps, strict=True)))
                    result: Expression = self.combine(total, select(row_inside & column_inside, sample, 0.0))
                    return (
                        result if self.columns.steps.lanes == 1 else select(self.columns.steps > column, result, total)
                    )

                yield include

    def finish(self, total: Expression) -> Expression:
        return total if self.is_max else total / at_least(self.rows.count * self.columns.count, 1.0)


@kernel(aligned_bins, in_memory=(0,), read_once=(), flops=lambda node: 32 * node.output.size)
def align_bins(context: KernelContext, *, bins: tuple[int, int], samples: int, mode: str) -> None:
    machine, shape, dtype = context.machine, context.shape, context.node.output.dtype
    (regions, *_, channels), lanes = shape, machine.lanes_of(dtype)
    cycles = regions * product(bins) * (200 + 20 * channels // lanes)
    require_pixels(context.inputs[0].shape[1:3])
    if VECTORS_OF_BINS.wanted(2 * size_hint(channels) <= min(bins[1], lanes // 2)):
        for row in each_row(machine, regions * bins[0], cycles):
            mark(VECTORS_OF_BINS)
            for channel in loop(channels):
                for column in vectors(bins[1], lanes):
                    pool = _Bins(context, at := (*unflatten(row, shape[:2]), column), bins, samples, mode)
                    total = Variable(pool.initial, lanes=lanes if ramp_in(column) else 1)
                    for include in pool.samples():
                        total.value = include(total.value, channel)
                    context.write(flatten((*at, channel), shape), pool.finish(total.value))
        return
    totals = context.thread_scratch(dtype, channels)
    for number in each_row(machine, regions * product(bins), cycles):
        pool = _Bins(context, unflatten(number, shape[:3]), bins, samples, mode)
        for channel in vectors(channels, lanes):
            totals[channel] = pool.initial
        for include in pool.samples():
            for channel in vectors(channels, lanes):
                totals[channel] = include(totals[channel], channel)
        for channel in vectors(channels, lanes):
            context.write(number * channels + channel, pool.finish(totals[channel]))
