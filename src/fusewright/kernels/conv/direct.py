"""Direct convolution on channels-last images: each pixel of the result is a row of a matrix product."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fusewright.codegen.language import Buffer, let, loop, unflatten
from fusewright.ir import Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, product
from fusewright.kernels.context import KernelContext, Writer, kernel, size_hint
from fusewright.kernels.conv.input_bands import InputBand, Placement, rows_share_evenly
from fusewright.kernels.gemm.driver import multiply_rows, product_cycles, split_product
from fusewright.kernels.gemm.microkernel import Depth, Product, Tile, pairing, product_dtype, room_for_corrections
from fusewright.kernels.tasks import each, moved_by_bands, share
from fusewright.machine import Machine


@primitive
def direct_conv(
    x: Value, panels: Value, *, shape: Shape, placement: Placement, tile: Tile, fill: int = 0
) -> TensorType:
    """`panels` packs [groups, window * channels of a group, filters of a group]. The padding holds `fill`."""
    return TensorType(product_dtype(x.dtype), shape)


def _bands(
    context: KernelContext, most: Dimension, *, shape: Shape, placement: Placement, tile: Tile, fill: int
) -> Callable[..., None]:
    x, panels = context.inputs
    input_band, groups = InputBand(context.machine, x, placement, most, fill=fill), panels.shape[0]
    channels, filters, across = x.shape[-1] // groups, shape[-1] // groups, product(shape[2:-1])
    gaps = tuple(stride * gap for stride, gap in zip(input_band.strides, placement.dilations, strict=True))
    if groups == 1 and placement.dilations[-1] == 1:  # Neighbouring pixels continue one run of channels.
        depth = Depth(channels * placement.window[-1], placement.window[:-1], gaps[:-1])
    else:
        depth = Depth(channels, placement.window, gaps)

    corrections = room_for_corrections(context.machine, tile, most * across)

    def band(image: Dimension, first: Dimension, count: Dimension, write: Writer | None, chosen: Any = None) -> None:
        corner = input_band(image, first, count)
        for group in loop(groups):

            def locate(pixel: Dimension) -> Buffer:
                spans = zip(unflatten(pixel, (2, *shape[2:-1])), placement.strides, input_band.strides, strict=True)
                return corner + group * channels + sum(position * step * stride for position, step, stride in spans)

            def offset(pixel: Dimension) -> Dimension:
                place = (image * shape[1] + first) * across + let(pixel, (shape[1] - first) * across)
                return place * shape[-1] + group * filters

            own = panels.memory + group * product(panels.shape[1:])
            products = Product(tile, count * across, locate, depth, corrections=corrections)
            products.finish_each(context, own, chosen or (0, panels.shape[1]), filters, offset, write)

    return band


def _takes_bands(machine: Machine, node: Node, feeder: Node) -> bool:
    """A pointwise convolution takes a depthwise one's bands, if its threads would split the rows anyway."""
    if not node.attributes["placement"].is_pointwise or feeder.op is direct_conv:
        return False
    pixels = math.prod(size_hint(size, 32) for size in node.output.shape[1:-1])
    return pixels > size_hint(node.output.shape[-1], 1) and rows_share_evenly(machine, node)


@kernel(
    direct_conv,
    in_memory=[1],
    bands=_bands,
    takes_bands=_takes_bands,
    flops=lambda node: 2 * node.output.size * node.inputs[1].shape[2] * pairing(node.inputs[1].dtype),
)
def convolve(context: KernelContext, *, shape: Shape, placement: Placement, tile: Tile, fill: int) -> None:
    (x, panels), machine = context.inputs, context.machine
    groups, batch, rows, across = panels.shape[0], shape[0], shape[1], product(shape[2:-1])
    if placement.is_pointwise and groups == 1 and not x.feeder:
        return multiply_rows(context, x, panels.memory, (), shape[-1], tile)
    cycles = batch * product_cycles(tile, rows * across, panels.shape[2] + 16 * bool(x.feeder), shape[-1])
    row_bytes = placement.strides[0] * product(x.shape[2:]) * x.dtype.itemsize
    most = maximum(machine.level2_bytes // 4 // maximum(row_bytes, 1), ceil_divide(8 * tile.rows, across))
    pixels = math.prod(size_hint(size, 32) for size in shape[1:-1])
    by_rows = bool(x.feeder) or pixels * size_hint(batch, 1) > size_hint(shape[-1], 256)
    unit = tile.rows if across == 1 else 1
    panel_parts, row_parts = split_product(
        machine, tile, cycles, batch, rows, unit, most, shape[-1] // groups, by_rows, True
    )
    band = _bands(context, row_parts.largest, shape=shape, placement=placement, tile=tile, fill=fill)
    for (image, _), chosen, (first, count) in share(
        machine, cycles, each(batch), panel_parts, row_parts, moved=moved_by_bands(machine, shape)
    ):
        band(image, first, count, None, chosen)
