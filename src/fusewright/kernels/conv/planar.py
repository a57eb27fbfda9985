"""Convolution on NCHW images, as a product with a filter in each row and a pixel in each column.

A band of the image is copied with its padding, each phase of a stride to a plane of its own. Read as one line, such a
plane holds the operands of a tap for consecutive results, so no window is copied. The results that fall on the
padding between rows are dropped.

This suits images of few channels, and layers that stand alone, which would not repay a change of layout.
"""

from __future__ import annotations

from fusewright.codegen.language import INDEX, Buffer, flatten, let, loop, loops, mark, scratch, unflatten, vectors
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product, round_up
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.conv.input_bands import Placement, copy_window
from fusewright.kernels.gemm.product import Depth, Product
from fusewright.kernels.gemm.tiles import Tile
from fusewright.kernels.tasks import Split, each, share, split, tasks_wanted, threads_of
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import PLANAR_PIXELS, gemm_cycles
from fusewright.machine.variants import variant

PLANAR_CONV = variant("planar_conv", "Convolves an NCHW image where it lies, with the pixels as a product's columns.")


@primitive
def planar_conv(
    planes: Value, weights: Value, *, shape: Shape, placement: Placement, groups: int, tile: Tile
) -> TensorType:
    """`planes` is [batch * channels, *space, 1], with at least two axes of space, and `shape` is NCHW.

    `weights` is [filters, channels of a group, *window].
    """
    return TensorType(planes.dtype, shape)


class _Band:
    """What a box of results reads, as [channels, *phases, *taps of the outer axes, rows, columns]."""

    def __init__(
        self, context: KernelContext, placement: Placement, tile: Tile, cycles: Dimension, boxes: Dimension
    ) -> None:
        self.context, self.placement, self.tile = context, placement, tile
        self.channels = context.inputs[1].shape[1]
        spans = [(taps - 1) * gap for taps, gap in zip(placement.window[-2:], placement.dilations[-2:], strict=True)]
        steps = placement.strides[-2:]
        self.phases = tuple(minimum(span + 1, step) for span, step in zip(spans, steps, strict=True))
        more_rows, more_columns = (span // step for span, step in zip(spans, steps, strict=True))
        self.rows, self.columns = self._splits(more_rows, more_columns, cycles, boxes)
        self.pitch = let(self.columns.largest + more_columns)
        self.plane = (*placement.window[:-2], let(self.rows.largest + more_rows), self.pitch)
        self.shape = (self.channels, *self.phases, *self.plane)
        self.room = context.thread_scratch(context.inputs[0].dtype, product(self.shape) + tile.width)

    def _splits(
        self, more_rows: Dimension, more_columns: Dimension, cycles: Dimension, boxes: Dimension
    ) -> tuple[Split, Split]:
        """Boxes whose operands stay cached, and that have more rows than they share with the next."""
        machine, (rows, columns), width = self.context.machine, self.context.shape[-2:], self.tile.width
        planes = self.channels * product(self.phases) * product(self.placement.window[:-2])
        # With one tap, no line is read again before the next tile of filters.
        room = machine.level1_bytes * 2 // 3 if self.placement.is_pointwise else machine.level2_bytes // 4
        fitting = room // maximum(planes * self.context.inputs[0].dtype.itemsize, 1)
        wanted, threads = tasks_wanted(machine, cycles, boxes, 1), threads_of(machine)
        if rows == 1:
            return split(1, 1, 1), split(columns, width, wanted, minimum(fitting, PLANAR_PIXELS), threads)
        column_parts = split(columns, width, 1, 2 * PLANAR_PIXELS)
        pitch = maximum(column_parts.largest + more_columns, 1)
        most = minimum(maximum(PLANAR_PIXELS // pitch, 4 * more_rows), fitting // pitch - more_rows)
        return split(rows, 1, wanted, maximum(most, ceil_divide(4 * width, pitch)), threads), column_parts

    def tap_starts(self) -> Buffer:
        """For each weight of a filter, where the first result's operand lies."""
        window, strides, dilations = self.placement[:3]
        starts = scratch(INDEX, self.channels * product(window))
        for channel, *taps in loops((self.channels, *window)):
            axes = [(tap * gap, step) for tap, gap, step in zip(taps, dilations, strides, strict=True)][-2:]
            at = (
                channel,
                *(place % step for place, step in axes),
                *taps[:-2],
                *(place // step for place, step in axes),
            )
            starts[flatten((channel, *taps), (self.channels, *window))] = flatten(at, self.shape)
        return starts

    def fill(self, first_plane: Dimension, first: Shape) -> None:
        """For the box whose `first` result has this position."""
        x, machine, (_, strides, dilations, low, _) = self.context.inputs[0], self.context.machine, self.placement
        gaps, outer = (*dilations[:-2], *strides[-2:]), (0,) * (len(first) - 2)
        for channel, *phases in loops(self.shape[:3]):
            axes = zip(first, strides, low, (*outer, *phases), strict=True)
            corner = tuple(place * step - before + phase for place, step, before, phase in axes)
            target = self.room + flatten((channel, *phases), self.shape[:3]) * product(self.plane)
            copy_window(machine, x, let(first_plane + channel, x.shape[0]), corner, self.plane, gaps, 0, target)
        for place in vectors(self.tile.width, self.tile.lanes):  # The last panel reads on past the last plane.
            self.room[product(self.shape) + place] = 0


@kernel(planar_conv, in_memory=[1], flops=lambda node: 2 * node.output.size * product(node.inputs[1].shape[1:]))
def convolve(context: KernelContext, *, shape: Shape, placement: Placement, groups: int, tile: Tile) -> None:
    (x, weights), machine, (batch, _, *space) = context.inputs, context.machine, shape
    filters, depth, grid = shape[1] // groups, product(weights.shape[1:]), (batch, groups, *space[:-2])
    cycles = batch * groups * gemm_cycles(tile.lanes, filters, depth, product(space))
    band = _Band(context, placement, tile, cycles, product(grid))
    starts, stride = band.tap_starts(), let(round_up(band.rows.largest * band.pitch, tile.width))
    results = context.thread_scratch(x.dtype, (tile.rows + 1) * stride)
    lanes = tile.lanes * min(context.ways(tile.lanes), 4)
    for (box, _), (top, height), (left, width) in share(machine, cycles, each(product(grid)), band.rows, band.columns):
        mark(PLANAR_CONV)
        image, group, *outer = map(let, unflatten(box, grid), grid)
        band.fill((image * groups + group) * band.channels, (*outer, top, left))
        own = weights.memory + group * filters * depth
        rows = Product(tile, filters, lambda row: own + row * depth, Depth(depth), stride, line_starts=starts)
        for step in loop(rows.tiles):

            def offset(number: Dimension, row: Dimension, column: Dimension) -> Dimension:
                channel = let(group * filters + step * tile.rows + number, shape[1])
                return flatten((image, channel, *outer, let(top + row, space[-2]), column), shape)

            for panel in loop(ceil_divide((height - 1) * band.pitch + width, tile.width)):
                for number in loop(rows.height(step)):
                    for place in range(0, tile.width, CACHE_LINE // x.dtype.itemsize):
                        context.anticipate(offset(number, 0, left) + panel * tile.width + place)
                rows.into(results + panel * tile.width, band.room + panel * tile.width, step)
            for number, row in loops((rows.height(step), height)):
                line = results + number * stride + row * band.pitch
                for column in vectors(width, lanes, left, space[-1]):
                    context.write(offset(number, row, column), line[column - left])
