"""Winograd convolution on channels-last images.

Patches of the input are transformed, each place in a patch gets a matrix product over the channels, and a second
transform gives a block of results. This goes through the image in runs of patches that fit the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusewright.ir import Array, Dimension, DType, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.dot import Depth, Product, Tile, lanes_in, pairing, panel_columns, product_dtype
from fusewright.kernels.language import (
    Buffer,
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
from fusewright.kernels.machine import CACHE_LINE
from fusewright.kernels.matmul import product_cycles
from fusewright.kernels.splitting import each, share, split, tasks_wanted
from fusewright.kernels.staging import Placement, copy_box, fill_margins, overlap, row_major_strides
from fusewright.kernels.winograd_matrices import Transform
from fusewright.kernels.work import Work, kernel, typical
from fusewright.ops.movement import replaced

Transforms = tuple[Transform, ...]

MOST_REPEATS = 4
"""So many threads that split the filters each transform all the patches, which beats passing them between caches."""


@primitive
def transform_filters(weights: Value, *, transforms: Transforms) -> TensorType:
    """Constant weights of [filters, channels, *window], as a matrix of [channels, filters] for each place."""
    return TensorType(weights.dtype, (product(item.span for item in transforms), weights.shape[1], weights.shape[0]))


@transform_filters.means
def _(weights: Array, *, transforms: Transforms) -> Array:
    matrix: Any = np.ones((1, 1))
    for transform in transforms:
        matrix = np.kron(matrix, transform.filter_matrix())
    filters, channels = weights.shape[:2]
    return (matrix @ weights.reshape(filters, channels, -1).T.reshape(-1, channels * filters)).reshape(
        -1, channels, filters
    )


@primitive
def winograd_conv(
    x: Value, panels: Value, *, shape: Shape, placement: Placement, tile: Tile, transforms: Transforms, fill: int = 0
) -> Any:
    """`panels` is [panels, places, channels, tile width], in the dtype of transformed data.

    The padding holds `fill`. Panels with several times the image's channels hold a long filter of one axis in
    segments, each of which applies to the next patch.
    """
    return TensorType(product_dtype(panels.dtype), shape)


def _separably(
    functions: Sequence[Callable[..., list[Expression]]],
    spans: tuple[int, ...],
    counts: Shape,
    dtype: DType,
    lanes: int,
    load: Callable[[Shape], Expression],
    store: Callable[[Shape, Expression], None],
) -> None:
    """Applies a function along each axis in turn. Of each result but the last only `counts` places go further."""

    def from_room(room: Buffer, at: Shape) -> Expression:
        return room.load(flatten(at, spans) * lanes, lanes)

    for axis, function in enumerate(functions):
        room = local(dtype, math.prod(spans) * lanes)
        for at in loops((*counts[:axis], 1, *spans[axis + 1 :])):
            results = function([load(replaced(at, axis, place)) for place in range(spans[axis])])
            for place, result in enumerate(results):
                if axis < len(spans) - 1:
                    room.store(flatten(replaced(at, axis, place), spans) * lanes, result)
                else:
                    with when(below(place, counts[axis])):
                        store(replaced(at, axis, place), result)
        load = partial(from_room, room)


class Patches:
    """The steps of one convolution. `most` patches are transformed at a time."""

    def __init__(self, work: Work, most: Dimension, shared: bool) -> None:
        self.work, self.x, self.panels = work, work.inputs[0], work.inputs[1].memory
        self.tile, self.transforms = work.node.attributes["tile"], work.node.attributes["transforms"]
        self.spans, self.channels = tuple(item.span for item in self.transforms), self.x.shape[-1]
        self.gaps = work.node.attributes["placement"].dilations
        self.places, threads, line = product(self.spans), work.machine.threads, CACHE_LINE // self.panels.dtype.itemsize
        # An odd number of cache lines between places keeps them out of each other's cache sets.
        self.data_stride = let(ceil_divide((most + _lookahead(work.node)) * self.channels, 2 * line) * 2 * line + line)
        self.result_stride = let(ceil_divide(most, self.tile.rows) * self.tile.rows * self.tile.width + line)
        self.data = scratch(self.panels.dtype, self.places * self.data_stride, 1 if shared else threads)
        self.results = scratch(work.node.output.dtype, self.places * self.result_stride, threads)
        self.patch = scratch(self.x.dtype, self.places * self.channels, threads)

    def corner(self, number: Dimension) -> tuple[Dimension, list[Dimension]]:
        """A patch's image, and the position of its first result. Under a dilation, patches interleave."""
        grid = _grid(self.work.node)
        image, *blocks = map(let, unflatten(let(number, product(grid)), grid), grid)
        spans = zip(blocks, self.transforms, self.gaps, strict=True)
        return image, [block // gap * gap * transform.outputs + block % gap for block, transform, gap in spans]

    def transform(self, number: Dimension, slot: Dimension) -> None:
        number = minimum(number, product(_grid(self.work.node)) - 1) if _lookahead(self.work.node) else number
        x, spans, lanes = self.x, self.spans, self.work.machine.lanes * 4 // self.data.dtype.itemsize
        image, corner = self.corner(number)
        corner = [
            position - low for position, low in zip(corner, self.work.node.attributes["placement"].low, strict=True)
        ]
        shape, space = (*spans, self.channels), x.shape[1:-1]
        inside = x.is_dense(2) and all_of(
            *(
                all_of(below(-1, start), below(start + (span - 1) * gap, size))
                for start, span, gap, size in zip(corner, spans, self.gaps, space, strict=True)
            )
        )
        pointer, steps = Variable(self.patch.address()), [Variable(stride) for stride in row_major_strides(shape)[:-1]]
        with when(inside):
            if inside is not False:
                pointer.value = x.locate((image, *corner, 0)).address()
                for step, stride, gap in zip(steps, x.strides()[1:], self.gaps, strict=False):
                    step.value = stride * gap
        with otherwise():
            before, sizes = zip(*map(overlap, corner, spans, space, self.gaps), strict=True)
            fill_margins(self.patch, shape, before, sizes, self.work.node.attributes["fill"], lanes)
            starts = tuple(start + skipped * gap for start, skipped, gap in zip(corner, before, self.gaps, strict=True))
            copy_box(x, image, starts, sizes, self.patch + flatten((*before, 0), shape), shape, lanes, self.gaps)
        source, strides = Buffer(pointer.value, x.dtype), [let(step.value) for step in steps]
        strides[-1] = self.channels if self.gaps[-1] == 1 else strides[-1]
        for channel in vectors(self.channels, lanes):

            def load(at: Shape) -> Expression:
                offset = sum(place * stride for place, stride in zip(at, strides, strict=True)) + channel
                source.prefetch(offset + self.transforms[-1].outputs * self.channels)  # For the next patch.
                return source[offset]

            def store(at: Shape, value: Expression) -> None:
                self.data[flatten(at, spans) * self.data_stride + slot * self.channels + channel] = value

            functions = [transform.of_data for transform in self.transforms]
            _separably(functions, spans, spans, self.data.dtype, lanes if ramp_in(channel) else 1, load, store)

    def finish(self, first: Dimension, count: Dimension, panel: Dimension) -> None:
        """One panel of filters, for the `count` transformed patches from `first`."""
        tile, shape, channels = self.tile, self.work.shape, self.channels
        depth = Depth(channels, (_segments(self.work.node),), (self.gaps[-1] * channels,))
        for place in loop(self.places):
            rows = self.data + place * self.data_stride
            products = Product(tile, count, lambda row: rows + row * channels, depth)
            weights = self.panels + (panel * self.places + place) * depth.size * tile.width
            for number in loop(products.tiles):
                products.into(
                    self.results + place * self.result_stride + number * tile.rows * tile.width, weights, number, True
                )
        for slot in loop(count):
            image, corner = self.corner(first + slot)
            counts = tuple(
                item.outputs
                if size % (item.outputs * gap) == 0 and depth.size == channels
                else let(minimum(item.outputs, ceil_divide(size - start, gap)))
                for item, start, gap, size in zip(self.transforms, corner, self.gaps, shape[1:-1], strict=True)
            )
            for place, column in panel_columns(tile, panel, shape[-1], wide=False):
                here, lanes = self.results + slot * tile.width + place, lanes_in(column)

                def load(at: Shape) -> Expression:
                    return here.load(flatten(at, self.spans) * self.result_stride, lanes)

                def store(at: Shape, value: Expression) -> None:
                    position = [
                        let(start + step * gap, size)
                        for start, step, gap, size in zip(corner, at, self.gaps, shape[1:-1], strict=True)
                    ]
                    self.work.write(flatten((image, *position, column), shape), value)

                _separably(
                    [transform.of_products for transform in self.transforms],
                    self.spans,
                    counts,
                    here.dtype,
                    lanes,
                    load,
                    store,
                )


def _segments(node: Node) -> Dimension:
    _, _, steps, _ = node.inputs[1].shape
    return steps * pairing(node.inputs[1].dtype) // node.inputs[0].shape[-1]


def _lookahead(node: Node) -> Dimension:
    """How many further patches the segments of a filter reach."""
    return (_segments(node) - 1) * node.attributes["placement"].dilations[-1]


def _grid(node: Node) -> Shape:
    """The number of images, and of patches along each axis."""
    (batch, *space, _), attributes = node.output.shape, node.attributes
    spans = zip(space, attributes["transforms"], attributes["placement"].dilations, strict=True)
    return batch, *(ceil_divide(size, item.outputs * gap) * gap + _lookahead(node) for size, item, gap in spans)


def _flops(node: Node) -> Dimension:
    return 2 * product(_grid(node)) * product(node.inputs[1].shape[1:3]) * node.output.shape[-1]


@kernel(winograd_conv, in_memory=[1], flops=_flops)
def convolve(work: Work, *, shape: Shape, placement: Placement, tile: Tile, transforms: Transforms, fill: int) -> None:
    machine, (panels, places, channels, _) = work.machine, work.inputs[1].shape
    grid = _grid(work.node)
    total, usual = let(product(grid)), typical(grid[0], 1) * math.prod(typical(size, 12) for size in grid[1:])
    cycles = places * product_cycles(tile, total, channels, shape[-1])
    most = maximum(machine.level2_bytes // 2 // (4 * places * work.inputs[0].shape[-1]), 4 * tile.rows)
    by_rows = usual >= 3 * tile.rows * machine.threads
    if by_rows or machine.threads <= MOST_REPEATS:
        runs = split(
            total,
            tile.rows,
            tasks_wanted(machine, cycles, each=1) if by_rows else 1,
            most if by_rows else maximum(most, usual),
            machine.threads if by_rows else 1,
        )
        panel_parts = split(panels, 1, tasks_wanted(machine, cycles, runs.parts, 1))
        patches = Patches(work, runs.largest, shared=False)
        for (first_panel, panel_count), (first, count) in share(machine, cycles, panel_parts, runs):
            for slot in loop(count + _lookahead(work.node)):
                patches.transform(first + slot, slot)
            for panel in loop(panel_count):
                patches.finish(first, count, let(first_panel + panel, panels))
        return
    # Many threads and few patches: the threads transform the patches together, and split the filters.
    runs = split(total, tile.rows, 1, 3 * tile.rows * machine.threads + tile.rows)
    patches = Patches(work, runs.largest, shared=True)
    for run in loop(runs.parts):
        first, count = runs.part(run)
        for ((slot, _),) in share(machine, count * places * channels, each(count + _lookahead(work.node))):
            patches.transform(first + slot, slot)
        for ((panel, _),) in share(machine, cycles, each(panels)):
            patches.finish(first, count, panel)
