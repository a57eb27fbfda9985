"""The three steps of a Winograd convolution, for a run of patches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from fusewright.codegen.language import (
    Buffer,
    BufferVariable,
    Expression,
    Variable,
    all_of,
    below,
    flatten,
    let,
    local,
    loop,
    loops,
    otherwise,
    ramp_in,
    scratch,
    unflatten,
    vectors,
    when,
)
from fusewright.ir import Dimension, DType, Node, Shape
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.context import KernelContext
from fusewright.kernels.conv.input_bands import copy_window, row_major_strides
from fusewright.kernels.conv.winograd.guard import Repair
from fusewright.kernels.gemm.inner_product import row_correction
from fusewright.kernels.gemm.microkernel import Depth, Product, lanes_in, panel_columns
from fusewright.machine import CACHE_LINE
from fusewright.ops.movement import replaced


def _separably(
    functions: Sequence[Callable[..., list[Expression]]],
    spans: tuple[int, ...],
    counts: Shape,
    dtype: DType,
    lanes: int,
    load: Callable[[Shape], Expression],
    store: Callable[[list[tuple[Shape, Expression]]], None],
    together: bool = False,
) -> None:
    """Applies a function along each axis in turn. Of each result only `counts` places go further.

    `together` stores a line of results at once. Those past the count then come first, at the last place within it.
    """

    def from_room(room: Buffer, at: Shape) -> Expression:
        return room.load(flatten(at, spans) * lanes, lanes)

    for axis, function in enumerate(functions):
        room = local(dtype, math.prod(spans) * lanes)
        for at in loops((*counts[:axis], 1, *spans[axis + 1 :])):
            results = list(enumerate(function([load(replaced(at, axis, place)) for place in range(spans[axis])])))
            if axis < len(spans) - 1:
                for place, result in results:
                    room.store(flatten(replaced(at, axis, place), spans) * lanes, result)
            elif together:
                store(
                    [(replaced(at, axis, minimum(place, counts[axis] - 1)), result) for place, result in results[::-1]]
                )
            else:
                for place, result in results:
                    with when(below(place, counts[axis])):
                        store([(replaced(at, axis, place), result)])
        load = partial(from_room, room)


class Patches:
    """The steps of one convolution. `most` patches are transformed at a time."""

    def __init__(self, context: KernelContext, most: Dimension, shared: bool) -> None:
        self.context, self.x, self.panels = context, context.inputs[0], context.inputs[1].memory
        self.tile, self.transforms = context.node.attributes["tile"], context.node.attributes["transforms"]
        self.spans, self.channels = tuple(item.span for item in self.transforms), self.x.shape[-1]
        self.gaps = context.node.attributes["placement"].dilations
        dtype = self.panels.dtype
        self.places, threads, line = product(self.spans), context.machine.threads, CACHE_LINE // dtype.itemsize
        # An odd number of cache lines between places keeps them out of each other's cache sets.
        self.data_stride = let(
            ceil_divide((most + lookahead(context.node)) * self.channels, 2 * line) * 2 * line + line
        )
        self.result_stride = let(ceil_divide(most, self.tile.rows) * self.tile.rows * self.tile.width + line)
        self.data = scratch(dtype, self.places * self.data_stride, not shared and threads > 1)
        self.results = scratch(context.node.output.dtype, self.places * self.result_stride, threads > 1)
        self.most, self.corrections = most, context.inputs[2] and context.inputs[2].memory
        if self.corrections:
            self.row_corrections = scratch(np.int32, self.places * most, not shared and threads > 1)
        self.repair = context.inputs[3] and Repair(context, most + lookahead(context.node), 1 if shared else threads)
        self.patch = scratch(self.x.dtype, self.places * self.channels, threads > 1)

    def corner(self, number: Dimension) -> tuple[Dimension, list[Dimension]]:
        """A patch's image, and the position of its first result. Under a dilation, patches interleave."""
        grid = patch_grid(self.context.node)
        image, *blocks = map(let, unflatten(let(number, product(grid)), grid), grid)
        spans = zip(blocks, self.transforms, self.gaps, strict=True)
        return image, [block // gap * gap * transform.outputs + block % gap for block, transform, gap in spans]

    def transform(self, number: Dimension, slot: Dimension) -> None:
        for cleaning in self.repair.attempts(slot) if self.repair else [False]:
            self._transform(number, slot, cleaning)
        for place in loop(self.places if self.corrections else 0):
            row = self.data + place * self.data_stride + slot * self.channels
            self.row_corrections[place * self.most + slot] = row_correction(row, self.channels, self.tile.lanes)

    def _transform(self, number: Dimension, slot: Dimension, cleaning: Any) -> None:
        number = minimum(number, product(patch_grid(self.context.node)) - 1) if lookahead(self.context.node) else number
        x, spans, lanes = self.x, self.spans, self.context.machine.lanes * 4 // self.data.dtype.itemsize
        image, corner = self.corner(number)
        corner = [
            position - low for position, low in zip(corner, self.context.node.attributes["placement"].low, strict=True)
        ]
        shape, space = (*spans, self.channels), x.shape[1:-1]
        inside = x.is_dense(2) and all_of(
            cleaning is False or ~cleaning,
            *(
                all_of(below(-1, start), below(start + (span - 1) * gap, size))
                for start, span, gap, size in zip(corner, spans, self.gaps, space, strict=True)
            ),
        )
        pointer, steps = BufferVariable(self.patch), [Variable(stride) for stride in row_major_strides(shape)[:-1]]
        with when(inside):
            if inside is not False:
                pointer.value = x.locate((image, *corner, 0))
                for step, stride, gap in zip(steps, x.strides()[1:], self.gaps, strict=False):
                    step.value = stride * gap
        with otherwise():
            fill = self.context.node.attributes["fill"]
            copy_window(self.context.machine, x, image, tuple(corner), spans, self.gaps, fill, self.patch)
            if self.repair:
                with when(cleaning, rarely=True):
                    self.repair.clean(self.patch, self.places * self.channels)
        source, strides = pointer.value, [let(step.value) for step in steps]
        strides[-1] = self.channels if self.gaps[-1] == 1 else strides[-1]
        for channel in vectors(self.channels, lanes):

            def load(at: Shape) -> Expression:
                offset = sum(place * stride for place, stride in zip(at, strides, strict=True)) + channel
                source.prefetch(offset + self.transforms[-1].outputs * self.channels)  # For the next patch.
                return source[offset]

            def store(results: list[tuple[Shape, Expression]]) -> None:
                for at, value in results:
                    self.data[flatten(at, spans) * self.data_stride + slot * self.channels + channel] = value

            functions = [transform.of_data for transform in self.transforms]
            _separably(functions, spans, spans, self.data.dtype, lanes if ramp_in(channel) else 1, load, store)
            if self.repair:
                self.repair.inspect(self.data + slot * self.channels, self.data_stride, spans, channel)

    def multiply(self, first: Dimension, count: Dimension, panel: Dimension) -> None:
        """The products of the transformed patches and one panel of filters, for every place."""
        tile, channels = self.tile, self.channels
        depth = Depth(channels, (self.context.node.attributes["segments"],), (self.gaps[-1] * channels,))
        for place in loop(self.places):
            rows = self.data + place * self.data_stride
            products = Product(tile, count, lambda row: rows + row * channels, depth)
            weights = self.panels + (panel * self.places + place) * depth.size * tile.width
            for number in loop(self.tiles_needed(first, products.tiles, place)):
                target = self.results + place * self.result_stride + number * tile.rows * tile.width
                products.into(
                    target, weights, number, True, self.corrections and partial(self.correction, panel, place)
                )

    def tiles_needed(self, first: Dimension, tiles: Dimension, place: Dimension) -> Dimension:
        """The last places along an axis serve only a patch's last result, which the lowest patches may not have."""
        (batch, down, *others), outputs = patch_grid(self.context.node), self.transforms[0].outputs
        if (
            batch != 1
            or not others
            or self.gaps[0] > 1
            or self.context.shape[1] % outputs == 0
            or not isinstance(down, int)
        ):
            return tiles
        whole = ceil_divide(maximum((down - 1) * product(others) - first, 0), self.tile.rows)
        is_last = place // (self.places - self.places // self.spans[0])
        return let(tiles - is_last * maximum(tiles - whole, 0))

    def correction(self, panel: Dimension, place: Dimension, row: Dimension, _: Buffer, vector: int) -> Expression:
        offset = (panel * self.places + place) * self.tile.width + vector * self.tile.lanes
        return self.corrections.load(offset, self.tile.lanes) + self.row_corrections[place * self.most + row]

    def finish(self, first: Dimension, count: Dimension, panel: Dimension) -> None:
        """One panel of filters, for the `count` transformed patches from `first`."""
        tile, shape = self.tile, self.context.shape
        self.multiply(first, count, panel)
        if repair := self.repair:
            repair.clear()
        for slot in loop(count):
            image, corner = self.corner(first + slot)
            counts = tuple(
                item.outputs
                if size % (item.outputs * gap) == 0 and not lookahead(self.context.node)
                else let(minimum(item.outputs, ceil_divide(size - start, gap)))
                for item, start, gap, size in zip(self.transforms, corner, self.gaps, shape[1:-1], strict=True)
            )
            spoilt: Any = repair and repair.is_needed(slot, lookahead(self.context.node))
            for place, column in panel_columns(tile, panel, shape[-1], wide=False):
                here, lanes = self.results + slot * tile.width + place, lanes_in(column)

                def load(at: Shape) -> Expression:
                    return here.load(flatten(at, self.spans) * self.result_stride, lanes)

                def offset(at: Shape) -> Dimension:
                    spans = zip(corner, at, self.gaps, shape[1:-1], strict=True)
                    return flatten(
                        (image, *(let(start + step * gap, size) for start, step, gap, size in spans), column), shape
                    )

                def store(results: list[tuple[Shape, Expression]]) -> None:
                    self.context.write_all(
                        [(offset(at), value + repair.addend(at, lanes) if repair else value) for at, value in results]
                    )

                functions = [transform.of_products for transform in self.transforms]
                with repair.adding(spoilt, image, corner, column) if repair else nullcontext():
                    _separably(
                        functions, self.spans, counts, here.dtype, lanes, load, store, self.context.ways(lanes) > 1
                    )


def lookahead(node: Node) -> Dimension:
    """How many further patches the segments of a filter reach."""
    return (node.attributes["segments"] - 1) * node.attributes["placement"].dilations[-1]


def patch_grid(node: Node) -> Shape:
    """The number of images, and of patches along each axis."""
    (batch, *space, _), attributes = node.output.shape, node.attributes
    spans = zip(space, attributes["transforms"], attributes["placement"].dilations, strict=True)
    return batch, *(ceil_divide(size, item.outputs * gap) * gap + lookahead(node) for size, item, gap in spans)
