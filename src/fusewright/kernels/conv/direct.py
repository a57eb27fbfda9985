"""Direct convolution on NHWC images: each pixel of the result is a row of a matrix product."""

from __future__ import annotations

import math

from fusewright.codegen.language import Buffer, let, loop, unflatten
from fusewright.ir import Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, product
from fusewright.kernels.context import KernelContext, Writer, kernel
from fusewright.kernels.conv.input_bands import InputBand, Placement, rows_share_evenly
from fusewright.kernels.gemm.blocks import BlockMultiplier, most_rows
from fusewright.kernels.gemm.driver import (
    WEIGHTS,
    rows_of,
    run_gemm,
    split_panels,
    split_rows,
)
from fusewright.kernels.gemm.microkernel import Microkernel
from fusewright.kernels.gemm.product import Depth, Product
from fusewright.kernels.gemm.tiles import pairing, product_dtype
from fusewright.kernels.tasks import Part, each, moved_by_bands, share
from fusewright.machine.costs import gemm_cycles, image_hint


@primitive
def direct_conv(
    x: Value,
    *weights: Value,
    shape: Shape,
    placement: Placement,
    microkernel: Microkernel,
    groups: int = 1,
    fill: int = 0,
) -> TensorType:
    """The weights pack a matrix of [window * channels, filters] for each group. The padding holds `fill`."""
    return TensorType(product_dtype(x.dtype), shape)


def _depth(node: Node) -> Dimension:
    return product(node.attributes["placement"].window) * (node.inputs[0].shape[-1] // node.attributes["groups"])


class Bands:
    """Convolves bands of at most so many rows. The windows are read where they lie in a padded copy of the band."""

    def __init__(self, context: KernelContext, most: Dimension) -> None:
        self.context, x, options = context, context.inputs[0], context.node.attributes
        self.placement, self.groups, self.microkernel = options["placement"], options["groups"], options["microkernel"]
        self.input, self.channels = (
            InputBand(context, self.placement, most, fill=options["fill"]),
            x.shape[-1] // self.groups,
        )
        window, dilations = self.placement.window, self.placement.dilations
        gaps = tuple(stride * gap for stride, gap in zip(self.input.strides, dilations, strict=True))
        if self.groups == 1 and dilations[-1] == 1:  # Neighbouring pixels continue one run of channels.
            self.depth = Depth(self.channels * window[-1], window[:-1], gaps[:-1])
        else:
            self.depth = Depth(self.channels, window, gaps)
        rows = most * product(context.shape[2:-1])
        self.multiply = BlockMultiplier(context, self.microkernel, rows, self.depth.size, self.groups)

    def __call__(
        self, image: Dimension, first: Dimension, count: Dimension, write: Writer | None, panels: Part | None = None
    ) -> None:
        shape, tile, corner = self.context.shape, self.microkernel.tile, self.input(image, first, count)
        across, filters = product(shape[2:-1]), shape[-1] // self.groups
        for group in loop(self.groups):

            def locate(pixel: Dimension) -> Buffer:
                spans = zip(
                    unflatten(pixel, (2, *shape[2:-1])), self.placement.strides, self.input.strides, strict=True
                )
                return corner + group * self.channels + sum(place * step * stride for place, step, stride in spans)

            def offset(pixel: Dimension) -> Dimension:
                place = (image * shape[1] + first) * across + let(pixel, (shape[1] - first) * across)
                return place * shape[-1] + group * filters

            rows = Product(tile, count * across, locate, self.depth)
            self.multiply(rows, group, panels or (0, ceil_divide(filters, tile.width)), offset, write)


def _takes_bands(node: Node, feeder: Node) -> bool:
    """A pointwise convolution takes a depthwise one's bands, if its threads would split the rows anyway."""
    if not node.attributes["placement"].is_pointwise or feeder.op is direct_conv:
        return False
    _, *space, filters = image_hint(node.output.shape)
    return math.prod(space) > filters and rows_share_evenly(node)


@kernel(
    direct_conv,
    in_memory=WEIGHTS,
    bands=Bands,
    takes_bands=_takes_bands,
    flops=lambda node: 2 * node.output.size * _depth(node),
)
def convolve(
    context: KernelContext, *, shape: Shape, placement: Placement, microkernel: Microkernel, groups: int, fill: int
) -> None:
    x, machine, tile, depth = context.inputs[0], context.machine, microkernel.tile, _depth(context.node)
    if placement.is_pointwise and groups == 1 and not x.feeder:
        return run_gemm(context, microkernel, rows_of(context, x))
    batch, rows, across = shape[0], shape[1], product(shape[2:-1])
    cycles = batch * gemm_cycles(tile.lanes, rows * across, depth // pairing(x.dtype) + 16 * bool(x.feeder), shape[-1])
    row_bytes = placement.strides[0] * product(x.shape[2:]) * x.dtype.itemsize
    most = maximum(machine.level2_bytes // 4 // maximum(row_bytes, 1), ceil_divide(8 * tile.rows, across))
    if microkernel.copies_rows:  # It is the copies that must stay in the cache.
        most = maximum(most_rows(machine, tile, depth // microkernel.depth_blocks * x.dtype.itemsize) // across, 1)
    row_parts = split_rows(context, cycles, batch, rows, across, tile.rows if across == 1 else 1, most, bool(x.feeder))
    panel_parts = split_panels(context, microkernel, cycles, batch * row_parts.parts, True, groups)
    band, moved = Bands(context, row_parts.largest), moved_by_bands(machine, shape)
    for (image, _), panels, (first, count) in share(machine, cycles, each(batch), panel_parts, row_parts, moved=moved):
        band(image, first, count, None, panels)
