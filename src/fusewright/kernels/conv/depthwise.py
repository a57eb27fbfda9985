"""Windows that keep channels apart, on NHWC images: depthwise convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    Expression,
    all_of,
    below,
    either,
    flatten,
    let,
    lift,
    local,
    loops,
    multiply_add,
    ramp_in,
    select,
    unflatten,
    vectors,
)
from fusewright.ir import Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.context import KERNELS, Bands, KernelContext, Writer, kernel
from fusewright.kernels.conv.input_bands import InputBand, Placement, overlap, rows_share_evenly
from fusewright.kernels.reduce.reductions import Totals
from fusewright.kernels.tasks import each, each_row, moved_by_bands, share, split, tasks_wanted, threads_of
from fusewright.machine.costs import LONGEST_UNROLLED_WINDOW, size_hint


@primitive
def depthwise(
    x: Value, weights: Value | None = None, *, shape: Shape, placement: Placement, combiner: str = "add"
) -> TensorType:
    """Combines each window, after multiplying by `weights` of [*window, channels] if there are any."""
    return TensorType(x.dtype, shape)


class Windows:
    """Computes blocks of neighbouring windows, which share their loads, straight from the unpadded image."""

    def __init__(self, context: KernelContext, most: Dimension) -> None:
        self.context, self.placement, self.combiner = (
            context,
            context.node.attributes["placement"],
            context.node.attributes["combiner"],
        )
        self.x, self.weights = context.inputs
        register_lanes = context.machine.vector_bytes // self.x.dtype.itemsize
        self.lanes = (
            register_lanes
            if register_lanes > context.machine.lanes > 1 and context.shape[-1] % register_lanes == 0
            else context.machine.lanes
        )
        self.input_band = InputBand(context, self.placement, most, padded=False)
        pixels, widest = size_hint(context.shape[-2]), context.machine.registers // 2
        self.block = min(range(1, widest + 1), key=lambda block: ceil_divide(pixels, block) * max(block + 2, 6))
        self.grid = (*context.shape[1:-2], ceil_divide(context.shape[-2], self.block))

    def origin(self, image: Dimension, first: Dimension, count: Dimension) -> Buffer:
        """The image's first element, as far as these rows of windows read it."""
        start = first * self.placement.strides[0] - self.placement.low[0]
        return self.input_band(image, first, count) + -start * self.input_band.strides[0]

    def run(self, origin: Buffer, image: Dimension, at: Shape, write: Writer) -> None:
        """The block at an index into `grid`."""
        placement, block, lanes, shape = self.placement, self.block, self.lanes, self.context.shape
        *outer, left = (*at[:-1], at[-1] * block)
        *corner, column = (
            let(place * step - low)
            for place, step, low in zip((*outer, left), placement.strides, placement.low, strict=True)
        )
        taps = [self._taps_inside(axis, start) for axis, start in enumerate(corner)]
        reach = (block - 1) * placement.strides[-1] + (placement.window[-1] - 1) * placement.dilations[-1]
        exact, results = shape[-2] % block == 0, local(self.x.dtype, block * lanes)
        padded = placement.low[-1] != 0 or placement.high[-1] != 0
        inside = (exact and not padded) or all_of(below(-1, column), below(column + reach, self.x.shape[-2]))

        def compute(channel: Dimension, guarded: bool) -> None:
            for position, total in enumerate(self._totals(origin + channel, corner, column, taps, channel, guarded)):
                results.store(position * lanes, total)

        for channel in vectors(shape[-1], lanes):
            either(inside, partial(compute, channel, False), partial(compute, channel, True))
            count, used = block if exact else minimum(block, shape[-2] - left), lanes if ramp_in(channel) else 1
            for pixels in self.context.groups(count, block, used):
                offsets = [flatten((image, *outer, let(left + pixel, shape[-2]), channel), shape) for pixel in pixels]
                totals = [results.load(pixel * lanes, used) for pixel in pixels]
                write(list(zip(offsets, totals, strict=True)))

    def _taps_inside(self, axis: int, start: Dimension) -> tuple[Dimension, Dimension]:
        """The first tap that lies on the image, and how many do."""
        taps, _, gap, low, high = (item[axis] for item in self.placement)
        return (0, taps) if low == high == 0 else overlap(start, taps, self.x.shape[1 + axis], gap)

    def _totals(
        self,
        origin: Buffer,
        corner: Sequence[Dimension],
        column: Dimension,
        taps: Sequence[tuple[Dimension, Dimension]],
        channel: Dimension,
        guarded: bool,
    ) -> list[Expression]:
        placement, channels, width = self.placement, self.x.shape[-1], self.x.shape[-2]
        length, step, gap = placement.window[-1], placement.strides[-1], placement.dilations[-1]
        unrolled = length if isinstance(length, int) and length <= LONGEST_UNROLLED_WINDOW else 1
        op = ops.reduce_sum if self.combiner == "add" else ops.reduce_max
        totals = Totals(op, self.x.dtype, self.lanes if ramp_in(channel) else 1, self.block)
        runs, identity = length // unrolled * (minimum(width, 1) if guarded else 1), totals.identity
        counts = (*(count for _, count in taps), runs)
        for (*steps, run), partial_totals in totals.over_all(counts, unrolled):
            outer = [first + more for (first, _), more in zip(taps, steps, strict=True)]
            spans = zip(corner, outer, placement.dilations, self.input_band.strides, strict=False)
            row = origin + sum((start + tap * spacing) * stride for start, tap, spacing, stride in spans)
            first = flatten((*outer, run * unrolled, channel), (*placement.window, channels))
            factors = [self.weights.memory[first + tap * channels] for tap in range(unrolled)] if self.weights else []
            loaded: dict[int, Expression] = {}
            for place, pixel, tap in sorted(
                (pixel * step + tap * gap, pixel, tap) for pixel in range(self.block) for tap in range(unrolled)
            ):
                if place not in loaded:
                    position = column + run * unrolled * gap + place
                    if guarded:
                        present = lift(position).to(np.uint64) < lift(width).to(np.uint64)
                        loaded[place] = select(present, row[let(select(present, position, 0)) * channels], identity)
                    else:
                        loaded[place] = row[position * channels]
                if self.weights:
                    total = partial_totals.variables[pixel]
                    total.value = multiply_add(loaded[place], factors[tap], total.value)
                else:
                    partial_totals.add(pixel, loaded[place])
        return totals.values


def _bands(context: KernelContext, most: Dimension) -> Bands:
    windows = Windows(context, most)

    def band(image: Dimension, first: Dimension, count: Dimension, write: Writer) -> None:
        origin = windows.origin(image, first, count)
        for row, *rest in loops((count, *windows.grid[1:])):
            windows.run(origin, image, (first + row, *rest), write)

    return band


def _takes_bands(node: Node, feeder: Node) -> bool:
    """Pooling takes a convolution's bands, at the price of computing again the rows that bands share."""
    return node.inputs[1] is None and feeder.inputs[1] is not None and rows_share_evenly(node)


@kernel(
    depthwise,
    in_memory=[0, 1],
    bands=_bands,
    takes_bands=_takes_bands,
    flops=lambda node: node.output.size * product(node.attributes["placement"].window) * len(node.operands),
)
def slide(context: KernelContext, *, shape: Shape, placement: Placement, combiner: str) -> None:
    x, machine = context.inputs[0], context.machine
    cycles = product(shape) * (product(placement.window) + 8) // machine.lanes // 2
    if not x.feeder:
        windows = Windows(context, shape[1])
        grid = (shape[0], *windows.grid)
        for number in each_row(machine, product(grid), cycles, moved_by_bands(machine, shape)):
            image, *at = map(let, unflatten(number, grid), grid)
            windows.run(windows.origin(image, 0, shape[1]), image, tuple(at), context.write_all)
        return
    cycles += KERNELS[x.feeder.node.op].flops(x.feeder.node) // (4 * machine.lanes)
    row_bytes = maximum(placement.strides[0] * product(x.shape[2:]) * x.dtype.itemsize, 1)
    shared_rows = maximum(placement.rows_under(1) - placement.strides[0], 0)
    most = maximum(machine.level2_bytes // 2 // row_bytes, 16 * shared_rows // placement.strides[0])
    rows = split(shape[1], 1, tasks_wanted(machine, cycles, shape[0], 1), most, threads_of(machine))
    band = _bands(context, rows.largest)
    for (image, _), (first, count) in share(
        machine, cycles, each(shape[0]), rows, moved=moved_by_bands(machine, shape)
    ):
        band(image, first, count, context.write_all)
