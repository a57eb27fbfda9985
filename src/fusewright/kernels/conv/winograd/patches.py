"""The steps of a Winograd convolution for a run of patches: transform, multiply, and transform back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fusewright.codegen.language import (
    BOOL,
    INDEX,
    Buffer,
    BufferVariable,
    Condition,
    Expression,
    Variable,
    all_of,
    below,
    choose,
    either,
    flatten,
    let,
    local,
    loop,
    loops,
    mark,
    otherwise,
    ramp_in,
    scratch,
    unflatten,
    vectors,
    when,
)
from fusewright.ir import Dimension, DType, Node, Shape
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product, round_up
from fusewright.kernels.context import KernelContext
from fusewright.kernels.conv.input_bands import copy_window, row_major_strides
from fusewright.kernels.conv.winograd.guard import Guard
from fusewright.kernels.gemm.epilogue import write_tile
from fusewright.kernels.gemm.inner_product import row_correction
from fusewright.kernels.gemm.product import Depth, Prefetch, Product
from fusewright.kernels.gemm.tiles import Tile, pairing
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import DIRECT_PATCH_ROWS
from fusewright.machine.variants import variant
from fusewright.ops.movement import replaced

WINOGRAD = variant("winograd", "Winograd's convolution in float32, guarded so that errors stay within their windows.")
INTEGER_WINOGRAD = variant("integer_winograd", "Winograd's convolution of bytes, which is exact.")
SEGMENTS = variant("winograd_segments", "Cuts a long filter of one axis into segments that suit Winograd.")
PHASES = variant("winograd_phases", "Makes the phases of a stride into channels, so that Winograd applies.")
DIRECT_PATCH = variant("winograd_direct_patch", "Convolves a patch directly, for accuracy or because there are few.")


def _separably(
    functions: Sequence[Callable[[list[Expression]], list[Expression]]],
    spans: tuple[int, ...],
    counts: Shape,
    dtype: DType,
    lanes: int,
    load: Callable[[Shape], Expression],
    store: Callable[[Shape, Expression], None],
) -> None:
    """Applies a function along each axis in turn. Of each result only `counts` places go on to the next axis."""

    def from_room(room: Buffer, at: Shape) -> Expression:
        return room.load(flatten(at, spans) * lanes, lanes)

    def to_room(room: Buffer, at: Shape, value: Expression) -> None:
        room.store(flatten(at, spans) * lanes, value)

    for axis, function in enumerate(functions):
        room = local(dtype, math.prod(spans) * lanes) if axis < len(spans) - 1 else None
        for at in loops((*counts[:axis], 1, *spans[axis + 1 :])):
            for place, result in enumerate(function([load(replaced(at, axis, step)) for step in range(spans[axis])])):
                (partial(to_room, room) if room else store)(replaced(at, axis, place), result)
        load = partial(from_room, room) if room else load


class Patches:
    """The steps of one convolution, for runs of at most `most` patches.

    Transformed patches lie in one of several `stores`. The methods take its number, and a patch's `slot` within it.
    """

    def __init__(self, context: KernelContext, most: Dimension, stores: Dimension) -> None:
        self.context, self.options = context, context.node.attributes
        self.x, panels, self.corrections, self.direct_panels, channel_weights, image = context.inputs
        self.panels, self.image = panels.memory, image or self.x
        self.tile, self.transforms, self.placement = (
            self.options[name] for name in ("tile", "transforms", "placement")
        )
        self.spans, self.outputs = (
            tuple(getattr(item, name) for item in self.transforms) for name in ("span", "outputs")
        )
        self.channels, self.gaps, self.places = self.x.shape[-1], self.placement.dilations, math.prod(self.spans)
        self.slots, line = let(most + lookahead(context.node)), CACHE_LINE // self.panels.dtype.itemsize
        # An odd number of cache lines between places keeps them out of each other's cache sets.
        self.data_stride = let(ceil_divide(self.slots * self.channels, 2 * line) * 2 * line + line)
        self.result_stride = let(round_up(most, self.tile.rows) * self.tile.width + line)
        self._data = scratch(self.panels.dtype, stores * (self.places + 1) * self.data_stride)
        self.products = context.thread_scratch(context.node.output.dtype, self.places * self.result_stride)
        self.patch = context.thread_scratch(self.x.dtype, self.places * self.channels)
        self.guard = None
        if channel_weights:
            reach = [taps // step for taps, step in zip(self.placement.window, self.placement.strides, strict=True)]
            self.guard = Guard(self.transforms, reach, channel_weights.memory, self.channels)
            steps = zip(self.outputs, self.placement.strides, self.placement.window, strict=True)
            self.region_shape = (*((count - 1) * step + taps for count, step, taps in steps), self.image.shape[-1])
            self.region = context.thread_scratch(self.x.dtype, product(self.region_shape))
        self.note_size = self.guard.size if self.guard else self.places * bool(self.corrections)
        if self.note_size:
            self._notes = scratch(context.node.output.dtype, stores * (self.slots + CACHE_LINE) * self.note_size)

    def data(self, store: Dimension, place: Dimension, slot: Dimension) -> Buffer:
        return self._data + (store * (self.places + 1) + place) * self.data_stride + slot * self.channels

    def notes(self, store: Dimension, slot: Dimension) -> Buffer:
        """For floats, the guard's summary of a patch. For the inner-product trick, each place's correction."""
        return self._notes + (store * (self.slots + CACHE_LINE) + slot) * self.note_size

    def corner(self, number: Dimension) -> tuple[Dimension, list[Dimension]]:
        """A patch's image, and the position of its first result. Under a dilation, patches interleave."""
        grid = patch_grid(self.context.node)
        image, *blocks = map(let, unflatten(let(number, product(grid)), grid), grid)
        spans = zip(blocks, self.outputs, self.gaps, strict=True)
        return image, [block // gap * gap * outputs + block % gap for block, outputs, gap in spans]

    def _counts(self, corner: Sequence[Dimension]) -> Shape:
        """The results along each axis of the patch at this corner."""
        return tuple(
            outputs
            if size % (outputs * gap) == 0 and not lookahead(self.context.node)
            else let(minimum(outputs, maximum(ceil_divide(size - start, gap), 0)))
            for outputs, start, gap, size in zip(self.outputs, corner, self.gaps, self.context.shape[1:-1], strict=True)
        )

    def _locate(self, number: Dimension) -> Callable[[Shape], Buffer]:
        """Finds the channels at each position of a patch: in the image, or in a padded copy."""
        x, spans, (image, corner) = self.x, self.spans, self.corner(number)
        corner = [position - low for position, low in zip(corner, self.placement.low, strict=True)]
        axes = zip(corner, spans, self.gaps, x.shape[1:-1], strict=True)
        inside = x.is_dense(2) and all_of(
            *(all_of(below(-1, start), below(start + (span - 1) * gap, size)) for start, span, gap, size in axes)
        )
        chosen = BufferVariable(self.patch)
        steps = [Variable(stride) for stride in row_major_strides((*spans, self.channels))[:-1]]
        with when(inside):
            if inside is not False:
                chosen.value = x.locate((image, *corner, 0))
                for step, stride, gap in zip(steps, x.strides()[1:], self.gaps, strict=False):
                    step.value = stride * gap
        with otherwise():
            copy_window(
                self.context.machine, x, image, tuple(corner), spans, self.gaps, self.options["fill"], self.patch
            )
        source, strides = chosen.value, [let(step.value) for step in steps]
        strides[-1] = self.channels if self.gaps[-1] == 1 else strides[-1]
        return lambda at: source + sum(place * stride for place, stride in zip(at, strides, strict=True))

    def transform(self, store: Dimension, number: Dimension, slot: Dimension) -> None:
        """Past the last patch, the segments of a filter reach only results that do not exist."""
        place = self._locate(minimum(number, product(patch_grid(self.context.node)) - 1))
        dtype, lanes = self.panels.dtype, self.context.machine.lanes * 4 // self.panels.dtype.itemsize
        for channel in vectors(self.channels, lanes):

            def load(at: Shape) -> Expression:
                place(at).prefetch(channel + self.outputs[-1] * self.channels)  # For the next patch.
                return place(at)[channel]

            def store_place(at: Shape, value: Expression) -> None:
                self.data(store, flatten(at, self.spans), slot)[channel] = value

            functions = [transform.of_data for transform in self.transforms]
            _separably(functions, self.spans, self.spans, dtype, lanes if ramp_in(channel) else 1, load, store_place)
        if self.guard:
            self.guard.measure(place, lanes, self.notes(store, slot))
        elif self.corrections:
            for each in loop(self.places):
                self.notes(store, slot)[each] = row_correction(
                    self.data(store, each, slot), self.channels, self.tile.lanes
                )

    def are_worth_multiplying(self, store: Dimension, first: Dimension, count: Dimension) -> Condition:
        """Not if the guard will refuse so many of the run's patches that the rest cannot pay for all the products."""
        if self.guard is None or WINOGRAD.wanted(False):
            return True
        passed, segments = Variable(0), self.options["segments"]
        for slot in loop(count):
            counts = self._counts(self.corner(first + slot)[1])
            passed.value += self.guard.passes(self.notes(store, slot), counts, segments, self.gaps[-1]).to(INDEX)
        direct_products = math.prod(self.outputs) * product(self.placement.window) * self.image.shape[-1]
        return below(count * self.places * segments * self.channels, let(passed.value) * direct_products)

    def multiply(self, store: Dimension, count: Dimension, remainder: int | None, panel: Dimension) -> None:
        """The products of `count` transformed patches and one panel of filters, for every place."""
        tile, segments = self.tile, self.options["segments"]
        depth = Depth(self.channels, (segments,), (self.gaps[-1] * self.channels,))
        mark(WINOGRAD if self.guard else INTEGER_WINOGRAD)
        for variation in [SEGMENTS] * (segments > 1) + [PHASES] * (max(self.placement.strides) > 1):
            mark(variation)
        for place in loop(self.places):
            rows = Product(tile, count, partial(self.data, store, place), depth, remainder=remainder)
            weights = self.panels + (panel * self.places + place) * depth.size * tile.width
            ahead = Prefetch(weights + depth.size * tile.width, tile.width * pairing(weights.dtype))

            def correction(row: Dimension, vector: int) -> Expression:
                line = tile.line(self.corrections.memory, panel * self.places + place)
                return line[vector] + self.notes(store, row)[place]

            for number in loop(rows.tiles):
                target = self.products + place * self.result_stride + number * tile.rows * tile.width
                rows.into(target, weights, number, ahead, correction if self.corrections else None)

    def finish(
        self, store: Dimension, number: Dimension, slot: Dimension, panel: Dimension, multiplied: Condition
    ) -> None:
        """Writes one patch's results for one panel of filters. Unless its products were `multiplied`, directly."""
        tile, shape, (image, corner) = self.tile, self.context.shape, self.corner(number)
        counts = self._counts(corner)
        results = local(self.products.dtype, (math.prod(self.outputs) + DIRECT_PATCH_ROWS) * tile.width)
        with when(all_of(*(below(0, count) for count in counts))):
            either(
                self._is_accurate(store, slot, counts, multiplied),
                partial(self._transform_back, slot, panel, counts, results),
                partial(self._convolve_directly, image, corner, panel, counts, results),
            )
            for line in loops(counts[:-1]):

                def offset(step: Dimension) -> Dimension:
                    axes = zip(corner, (*line, step), self.gaps, shape[1:-1], strict=True)
                    return flatten((image, *(let(start + at * gap, size) for start, at, gap, size in axes), 0), shape)

                first = flatten((*line, 0), self.outputs) * tile.width
                line_tile = Tile(self.outputs[-1], tile.vectors, tile.lanes)
                write_tile(self.context, line_tile, results + first, counts[-1], panel, shape[-1], offset)

    def _is_accurate(self, store: Dimension, slot: Dimension, counts: Shape, multiplied: Condition) -> Condition:
        if self.guard is None or DIRECT_PATCH.wanted(False):
            return self.guard is None
        summary, segments = self.notes(store, slot), self.options["segments"]
        passes = partial(self.guard.passes, summary, counts, segments, self.gaps[-1])
        return choose(multiplied, passes, lambda: False, BOOL)

    def _transform_back(self, slot: Dimension, panel: Dimension, counts: Shape, results: Buffer) -> None:
        tile, functions = self.tile, [transform.of_products for transform in self.transforms]
        columns = self.context.shape[-1]
        used = minimum(tile.vectors, ceil_divide(columns, tile.lanes) - panel * tile.vectors)
        for vector in loop(tile.vectors if columns % tile.width == 0 else used):
            source, target = self.products + slot * tile.width + vector * tile.lanes, results + vector * tile.lanes

            def load(at: Shape) -> Expression:
                return source.load(flatten(at, self.spans) * self.result_stride, tile.lanes)

            def store(at: Shape, value: Expression) -> None:
                target.store(flatten(at, self.outputs) * tile.width, value)

            _separably(functions, self.spans, counts, results.dtype, tile.lanes, load, store)

    def _convolve_directly(
        self, image: Dimension, corner: Sequence[Dimension], panel: Dimension, counts: Shape, results: Buffer
    ) -> None:
        """Copies what the patch's windows cover, and takes a few of them at a time, which keeps this code short."""
        mark(DIRECT_PATCH)
        (window, steps, _, low, _), shape = self.placement, self.region_shape
        start = tuple(position * step - before for position, step, before in zip(corner, steps, low, strict=True))
        copy_window(self.context.machine, self.image, image, start, shape[:-1], self.gaps, 0, self.region)
        strides, tile = row_major_strides(shape)[:-1], replace(self.tile, rows=min(self.tile.rows, DIRECT_PATCH_ROWS))
        depth, total = (
            Depth(shape[-1] * window[-1], window[:-1], strides[:-1]),
            flatten((*(count - 1 for count in counts[:-1]), counts[-1]), self.outputs),
        )

        def locate(row: Dimension) -> Buffer:
            at = unflatten(let(minimum(row, total - 1), math.prod(self.outputs)), self.outputs)
            return self.region + sum(
                place * step * stride for place, step, stride in zip(at, steps, strides, strict=True)
            )

        rows = Product(tile, let(ceil_divide(total, tile.rows)) * tile.rows, locate, depth, unrolled=1)
        for number in loop(rows.tiles):
            weights = self.direct_panels.memory + panel * depth.size * tile.width
            rows.into(results + number * tile.rows * tile.width, weights, number)


def lookahead(node: Node) -> Dimension:
    """How many further patches the segments of a filter reach."""
    return (node.attributes["segments"] - 1) * node.attributes["placement"].dilations[-1]


def patch_grid(node: Node) -> Shape:
    """The number of images, and of patches along each axis."""
    (batch, *space, _), attributes = node.output.shape, node.attributes
    spans = zip(space, attributes["transforms"], attributes["placement"].dilations, strict=True)
    return batch, *(ceil_divide(size, item.outputs * gap) * gap + lookahead(node) for size, item, gap in spans)
