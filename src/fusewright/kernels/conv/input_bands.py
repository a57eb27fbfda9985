"""Copying part of an NHWC image into scratch memory, with its padding and whatever is fused into it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fusewright.codegen.language import Buffer, Expression, flatten, let, loop, loops, mark, ramp_in, unflatten, vectors
from fusewright.codegen.language.values import Operand
from fusewright.ir import Dimension, Node, Shape
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.context import KERNELS, Elements, KernelContext, Source
from fusewright.kernels.transpose import (
    INTERLEAVED_AXIS,
    REGISTER_TRANSPOSE,
    interleaves,
    store_interleaved,
    transpose_range,
)
from fusewright.machine import Machine
from fusewright.machine.costs import ROWS_IN_A_BAND, image_hint, size_hint
from fusewright.machine.variants import variant

FUSED_BANDS = variant("fused_bands", "Computes a convolution band by band for the layer after it, and never stores it.")


class Placement(NamedTuple):
    """How windows lie on an image."""

    window: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    low: Shape
    high: Shape

    @property
    def is_padded(self) -> bool:
        return any(size != 0 for size in (*self.low, *self.high))

    @property
    def is_pointwise(self) -> bool:
        return not self.is_padded and all(size == 1 for size in (*self.window, *self.strides))

    def of_axes(self, axes: slice) -> Placement:
        window, strides, dilations, low, high = self
        return Placement(window[axes], strides[axes], dilations[axes], low[axes], high[axes])

    def rows_under(self, windows: Dimension) -> Dimension:
        return (windows - 1) * self.strides[0] + (self.window[0] - 1) * self.dilations[0] + 1


def rows_share_evenly(node: Node) -> bool:
    """Whether the node's result has enough whole rows for bands of them to give threads about the same work."""
    batch, rows, *rest = image_hint(node.output.shape)
    return len(rest) > 1 and (batch * rows == 2 or batch * rows >= ROWS_IN_A_BAND)


def row_major_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def fill_margins(target: Buffer, shape: Shape, before: Shape, inside: Shape, fill: Operand, lanes: int) -> None:
    """Fills all of [*space, channels] but the box of the sizes `inside` that starts at `before`."""
    if not before:
        return
    stride, end = product(shape[1:]), before[0] + inside[0]
    for start, count in ((0, before[0]), (end, shape[0] - end)):
        for offset in _whole_vectors(count * stride, lanes):
            target[start * stride + offset] = fill
    if shape[1:-1] != inside[1:]:
        for row in loop(inside[0]):
            fill_margins(target + (before[0] + row) * stride, shape[1:], before[1:], inside[1:], fill, lanes)


def _whole_vectors(count: Dimension, lanes: int) -> Iterator[Dimension]:
    """`vectors`, ending in scalars where masks, which are slow to store through, would be needed."""
    if isinstance(count % lanes, int):
        yield from vectors(count, lanes)
    else:
        yield from vectors(count // lanes * lanes, lanes)
        yield from (count // lanes * lanes + step for step in loop(count % lanes))


def overlap(start: Dimension, size: Dimension, length: Dimension, gap: int = 1) -> tuple[Dimension, Dimension]:
    """Of `size` positions from `start`, `gap` apart: how many precede an axis of `length`, and how many are in it."""
    before = let(minimum(ceil_divide(maximum(-start, 0), gap), size))
    return before, let(maximum(minimum(size, ceil_divide(length - start, gap)) - before, 0))


def copy_box(
    x: Source, image: Dimension, corner: Shape, sizes: Shape, target: Buffer, shape: Shape, lanes: int, gaps: Shape = ()
) -> None:
    """Copies pixels of an image, `gaps` apart, to the start of an array of `shape`."""
    gaps, channels, strides = gaps or (1,) * len(sizes), x.shape[-1], x.strides()
    is_planar = strides is not None and strides[-2] == gaps[-1] == 1 != channels and lanes > 1
    for offsets in loops(sizes[:-1]):
        spans = zip(corner, offsets, gaps, x.shape[1:-1], strict=False)
        outer = (image, *(let(start + offset * gap, length) for start, offset, gap, length in spans))
        row = target + flatten((*offsets, 0, 0), shape)

        def read(pixel: Dimension, channel: Dimension) -> Expression:
            return x[(*outer, corner[-1] + pixel * gaps[-1], channel)]

        def write(pixel: Dimension, channel: Dimension, element: Expression) -> None:
            row[pixel * channels + channel] = element

        if channels == 1:
            for pixel in _whole_vectors(sizes[-1], lanes):
                row[pixel] = read(pixel, 0)
        elif interleaves(lanes, shape[-2], channels):
            mark(INTERLEAVED_AXIS)
            for pixel in _whole_vectors(sizes[-1], lanes):
                parts = [read(pixel, channel) for channel in range(size_hint(channels))]
                store_interleaved(row + pixel * channels, ramp_in(pixel), parts)
        elif is_planar and REGISTER_TRANSPOSE.wanted(min(size_hint(shape[-2]), 2 * size_hint(channels)) >= lanes):
            counts = sizes[-1], channels
            transpose_range(x.dtype, lanes, (0, 0), counts, (shape[-2], channels), read, write)
        else:
            for pixel in loop(sizes[-1]):
                column = let(corner[-1] + pixel * gaps[-1], x.shape[-2])
                for start, part in x.parts():
                    for channel in vectors(part.shape[-1], lanes):
                        write(pixel, start + channel, part[(*outer, column, channel)])


def copy_window(
    machine: Machine, x: Source, image: Dimension, corner: Shape, window: Shape, gaps: Shape, fill: int, target: Buffer
) -> None:
    """One window of an image as [*window, channels], with `fill` where it lies outside."""
    before, sizes = zip(*map(overlap, corner, window, x.shape[1:-1], gaps), strict=True)  # type: ignore[arg-type]
    shape, lanes = (*window, x.shape[-1]), x.lanes(machine)
    fill_margins(target, shape, before, sizes, fill, lanes)
    starts = tuple(start + skipped * gap for start, skipped, gap in zip(corner, before, gaps, strict=True))
    copy_box(x, image, starts, sizes, target + flatten((*before, 0), shape), shape, lanes, gaps)


class InputBand:
    """Presents the rows under a band of windows as plain memory. Make it outside the parallel loop.

    `strides` are that memory's, for the spatial axes. If `padded`, it includes the padding, which holds `fill`.
    """

    def __init__(
        self, context: KernelContext, placement: Placement, most: Dimension, padded: bool = True, fill: float = 0
    ) -> None:
        self.x = x = context.inputs[0]
        self.machine, self.placement, self.padded, self.fill = context.machine, placement, padded, fill
        spans = zip(x.shape[2:-1], placement.low[1:], placement.high[1:], strict=True)
        self.row_shape = (*(size + (low + high) * padded for size, low, high in spans), x.shape[-1])
        self.strides = row_major_strides((0, *self.row_shape))[:-1]
        self.room = None
        if (padded and placement.is_padded) or not x.is_dense(len(x.shape) - 1):
            most = placement.rows_under(most)
            self.room = context.thread_scratch(x.dtype, most * self.strides[0])
            if x.feeder:
                bands = KERNELS[x.feeder.node.op].bands
                assert bands is not None
                self.produce = bands(x.feeder, most)

    def __call__(self, image: Dimension, first: Dimension, count: Dimension) -> Buffer:
        """Where the first of `count` rows of windows begins."""
        x, low, lanes = self.x, self.placement.low, self.x.lanes(self.machine)
        start, rows = first * self.placement.strides[0] - low[0], self.placement.rows_under(count)
        if self.room is None:
            return x.locate((image, *[0] * (len(x.shape) - 1))) + start * self.strides[0]
        before, inside = (0, rows) if low[0] == self.placement.high[0] == 0 else overlap(start, rows, x.shape[1])
        shape, sizes = (rows, *self.row_shape), (inside, *x.shape[2:-1])
        margins = (before, *(size * self.padded for size in low[1:]))
        if self.padded:
            fill_margins(self.room, shape, margins, sizes, self.fill, lanes)
        target, top = self.room + flatten((*margins, 0), shape), let(start + before, x.shape[1] + 1)
        if (feeder := x.feeder) is None:
            copy_box(x, image, (top, *[0] * len(low[1:])), sizes, target, shape, lanes)
            return self.room

        def write(elements: Elements) -> None:
            for offset, element in feeder.finish(elements):
                within = unflatten(offset - (image * x.shape[1] + top) * product(x.shape[2:]), (2, *x.shape[2:]))
                target[flatten(within, shape)] = element

        mark(FUSED_BANDS)
        self.produce(image, top, inside, write)
        return self.room
