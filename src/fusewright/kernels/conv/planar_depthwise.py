"""Depthwise convolution and pooling on NCHW images, with vectors along the last axis of space.

This suits images of few channels, and layers that stand alone, which would not repay a change of layout.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    flatten,
    let,
    loop,
    loops,
    mark,
    multiply_add,
    ramp_in,
    vectors,
)
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import at_most, maximum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.conv.input_bands import InputBand, Placement
from fusewright.kernels.reduce.reductions import Totals
from fusewright.kernels.tasks import share, split, tasks_wanted
from fusewright.machine.costs import CHAINS, PLANAR_UNROLLED_ROWS, WIDE_REGISTERS, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.reductions import identity_element

PLANAR_DEPTHWISE = variant(
    "planar_depthwise", "Pools or convolves each channel by itself, with vectors along its rows."
)


@primitive
def planar_depthwise(
    planes: Value, weights: Value | None = None, *, shape: Shape, placement: Placement, combiner: str = "add"
) -> TensorType:
    """`planes` is [batch * channels, *space, 1], `weights` is [channels, *window], and `shape` is NCHW."""
    return TensorType(planes.dtype, shape)


@kernel(
    planar_depthwise, in_memory=[1], flops=lambda node: node.output.size * product(node.attributes["placement"].window)
)
def slide(context: KernelContext, *, shape: Shape, placement: Placement, combiner: str) -> None:
    (x, weights), machine, space, planes = context.inputs, context.machine, shape[2:], shape[0] * shape[1]
    # Several rows at a time share their loads. A line has no rows, so it takes several registers at a time.
    is_line, op = len(space) == 1, ops.reduce_sum if combiner == "add" else ops.reduce_max
    together = 1 if is_line else _rows_together(space[-2])
    lanes, unit = (
        (WIDE_REGISTERS * machine.lanes,) * 2 if is_line else (machine.lanes, together if len(space) == 2 else 1)
    )
    cycles = product(shape) * (product(placement.window) + 8) // machine.lanes
    row_bytes = placement.strides[0] * product(x.shape[2:]) * x.dtype.itemsize
    most = maximum(machine.level1_bytes // 2 // maximum(row_bytes, 1), 4 * placement.window[0])
    plane_parts = split(planes, 1, tasks_wanted(machine, cycles))
    bands = split(space[0], unit, tasks_wanted(machine, cycles, plane_parts.parts, 1), most)
    band = InputBand(context, placement, bands.largest, fill=identity_element(combiner, x.dtype))
    steps = [step * stride for step, stride in zip(placement.strides, band.strides, strict=True)]
    gaps = [gap * stride for gap, stride in zip(placement.dilations, band.strides, strict=True)]
    is_dense = band.room is not None and x.is_dense(len(x.shape))
    # The taps along the rows' axis are unrolled, and the others are loops.
    unrolled = (
        size_hint(placement.window[-2])
        if not is_line and size_hint(placement.window[-2]) <= PLANAR_UNROLLED_ROWS
        else 1
    )
    looped = placement.window if unrolled == 1 else (*placement.window[:-2], 1, placement.window[-1])

    def windows(source: Buffer, plane: Dimension, at: Shape, rows: int) -> None:
        """So many rows of windows, from the one at `at`, whose first tap lies at `source`."""
        totals = Totals(op, x.dtype, lanes if ramp_in(at[-1]) else 1, rows)
        for taps, partial in totals.over_all(looped, unrolled):
            corner = source + sum(tap * gap for tap, gap in zip(taps, gaps, strict=True))
            load = cache(corner.__getitem__)
            for tap in range(unrolled):
                number = plane % shape[1] * product(placement.window) + flatten(taps, placement.window)
                weight = weights and weights.memory[number + tap * placement.window[-1]]
                for row, total in enumerate(partial.variables):
                    place = 0 if is_line else row * steps[-2] + tap * gaps[-2]
                    element = load(place)
                    total.value = (
                        multiply_add(element, weight, total.value) if weights else totals.combine(total.value, element)
                    )
        offset = plane * product(space) + flatten(at, space)
        if is_dense and len(space) == 2:  # Copying the next plane's band would otherwise wait for memory.
            (down, across), start = placement.strides, x.memory + (plane + 1) * product(x.shape[1:])
            for row, part in itertools.product(range(rows * min(down, 2)), range(min(across, 2))):
                start.prefetch((at[0] * down + row) * x.shape[2] + at[1] * across + part * lanes)
        context.write_all([(offset + row * space[-1], total) for row, total in enumerate(totals.values)])

    for (first_plane, count), (first, height) in share(machine, cycles, plane_parts, bands):
        for step in loop(count):
            mark(PLANAR_DEPTHWISE)
            plane = let(first_plane + step, planes)
            origin = band(plane, first, height) + -first * steps[0]
            for outer, rows in [((), 1)] if is_line else _row_groups(space, first, height, together):
                for column in vectors(height, lanes, first, space[0]) if is_line else vectors(space[-1], lanes):
                    at = (*outer, column)
                    windows(origin + sum(place * size for place, size in zip(at, steps, strict=True)), plane, at, rows)


def _rows_together(rows: Dimension) -> int:
    """Enough for their sums not to wait for each other, and such that the last group has enough too."""
    if not isinstance(rows, int):
        return CHAINS // 2
    return min(range(CHAINS, CHAINS + 4), key=lambda size: rows // size * size + CHAINS * bool(rows % size))


def _row_groups(space: Shape, first: Dimension, height: Dimension, size: int) -> Iterator[tuple[Shape, int]]:
    """A loop over the rows of a band, `size` at a time: the index of a first row, and how many go with it."""
    start, count, outer = (first, height, ()) if len(space) == 2 else (0, space[-2], (height, *space[1:-2]))
    last_size = rest if isinstance(rest := space[-2] % size, int) else 1
    for at in loops(outer):
        at = (let(first + at[0], space[0]), *at[1:]) if at else ()
        for group in loop(0 if at_most(space[-2], size - 1) else count // size):
            yield (*at, let(start + group * size, space[-2] - size + 1)), size
        for step in loop(last_size and count % size // last_size):
            yield (*at, let(start + count // size * size + step, space[-2] - last_size + 1)), last_size
