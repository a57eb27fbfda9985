"""Convolution and pooling on NCHW images, with vectors along the last axis of space.

This suits images of few channels, and layers that stand alone, which would not repay a change of layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    below,
    flatten,
    let,
    local,
    loop,
    loops,
    mark,
    multiply_add,
    ramp_in,
    unflatten,
    vectors,
    when,
)
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.conv.input_bands import InputBand, Placement
from fusewright.kernels.gemm.epilogue import panel_columns, write_tile
from fusewright.kernels.gemm.product import Depth, Product
from fusewright.kernels.gemm.tiles import Tile
from fusewright.kernels.reduce.reductions import Totals
from fusewright.kernels.tasks import each_row, share, split, tasks_wanted
from fusewright.machine.costs import PLANAR_ROWS, PLANAR_UNROLLED_ROWS, gemm_cycles, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.reductions import identity_element

PLANAR_DEPTHWISE = variant(
    "planar_depthwise", "Pools or convolves each channel by itself, with vectors along its rows."
)
PLANAR_CONV = variant("planar_conv", "Convolves an NCHW image by im2col, with the pixels as a product's columns.")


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
    lanes, unit = (
        (PLANAR_ROWS * machine.lanes,) * 2 if is_line else (machine.lanes, PLANAR_ROWS if len(space) == 2 else 1)
    )
    cycles = product(shape) * (product(placement.window) + 8) // machine.lanes
    row_bytes = placement.strides[0] * product(x.shape[2:]) * x.dtype.itemsize
    most = maximum(machine.level1_bytes // 2 // maximum(row_bytes, 1), 4 * placement.window[0])
    plane_parts = split(planes, 1, tasks_wanted(machine, cycles))
    bands = split(space[0], unit, tasks_wanted(machine, cycles, plane_parts.parts, 1), most)
    band = InputBand(context, placement, bands.largest, fill=identity_element(combiner, x.dtype))
    steps = [step * stride for step, stride in zip(placement.strides, band.strides, strict=True)]
    gaps = [gap * stride for gap, stride in zip(placement.dilations, band.strides, strict=True)]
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
        context.write_all([(offset + row * space[-1], total) for row, total in enumerate(totals.values)])

    for (first_plane, count), (first, height) in share(machine, cycles, plane_parts, bands):
        for step in loop(count):
            mark(PLANAR_DEPTHWISE)
            plane = let(first_plane + step, planes)
            origin = band(plane, first, height) + -first * steps[0]
            for outer, rows in [((), 1)] if is_line else _row_groups(space, first, height):
                for column in vectors(height, lanes, first, space[0]) if is_line else vectors(space[-1], lanes):
                    at = (*outer, column)
                    windows(origin + sum(place * size for place, size in zip(at, steps, strict=True)), plane, at, rows)


def _row_groups(space: Shape, first: Dimension, height: Dimension) -> Iterator[tuple[Shape, int]]:
    """A loop over the rows of a band: the index of a first row, and how many go with it."""
    start, count, outer = (first, height, ()) if len(space) == 2 else (0, space[-2], (height, *space[1:-2]))
    for at in loops(outer):
        at = (let(first + at[0], space[0]), *at[1:]) if at else ()
        for group in loop(count // PLANAR_ROWS):
            yield (*at, let(start + group * PLANAR_ROWS, space[-2] - PLANAR_ROWS + 1)), PLANAR_ROWS
        for rest in loop(count % PLANAR_ROWS):
            yield (*at, let(start + count // PLANAR_ROWS * PLANAR_ROWS + rest, space[-2])), 1


@primitive
def planar_conv(x: Value, weights: Value, *, shape: Shape, placement: Placement, tile: Tile) -> TensorType:
    """`x` is NCHW and padded already. `weights` is [filters, channels of a group, *window]."""
    return TensorType(x.dtype, shape)


@kernel(
    planar_conv,
    in_memory=[1],
    read_once=(),
    flops=lambda node: 2 * node.output.size * product(node.inputs[1].shape[1:]),
)
def convolve(context: KernelContext, *, shape: Shape, placement: Placement, tile: Tile) -> None:
    (x, weights), machine, (batch, _, *space) = context.inputs, context.machine, shape
    channels, depth = weights.shape[1], product(weights.shape[1:])
    groups, columns = x.shape[1] // channels, space[-1]
    filters, grid = shape[1] // groups, (batch, groups, *space[:-1], ceil_divide(columns, tile.width))
    room = context.thread_scratch(x.dtype, depth * tile.width)
    for number in each_row(machine, product(grid), product(grid) * gemm_cycles(tile.lanes, filters, depth, tile.width)):
        mark(PLANAR_CONV)
        image, group, *outer, panel = map(let, unflatten(number, grid), grid)
        left = panel * tile.width
        width = tile.width if columns % tile.width == 0 else let(minimum(tile.width, columns - left), tile.width + 1)
        with when(is_partial := below(width, tile.width)):
            for place in vectors(0 if is_partial is False else depth * tile.width, tile.lanes):
                room[place] = 0
        for place, column in panel_columns(tile, panel, columns, wide=False):
            for channel, *taps in loops(weights.shape[1:]):
                spans = zip((*outer, column), taps, placement.strides, placement.dilations, strict=True)
                element = x[
                    (image, group * channels + channel, *(at * step + tap * gap for at, tap, step, gap in spans))
                ]
                room.store(flatten((channel, *taps), weights.shape[1:]) * tile.width + place, element, tile.lanes)
        rows = Product(tile, filters, lambda row: weights.memory + (group * filters + row) * depth, Depth(depth))
        results = local(x.dtype, (tile.rows + 1) * tile.width)
        for step in loop(rows.tiles):

            def offset(row: Dimension) -> Dimension:
                return flatten((image, let(group * filters + step * tile.rows + row, shape[1]), *outer, 0), shape)

            rows.into(results, room, step)
            write_tile(context, tile, results, rows.height(step), panel, columns, offset)
