"""One row of a convolution. The patches of a few pixels are gathered once (im2col), and meet every filter."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright.codegen.c.intrinsics import WORD
from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    all_of,
    below,
    let,
    lift,
    loop,
    loops,
    multiply_add,
    otherwise,
    scratch,
    when,
)
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, minimum
from fusewright.kernels.context import kernel
from fusewright.kernels.conv.input_bands import Placement
from fusewright.targets.mcu.kernels.microkernel import MultiplyTile, widen_inputs
from fusewright.targets.mcu.kernels.rows import RowContext, Sizes, blocked_sums, unrolled, words_of

FILTERS_AT_ONCE = 32
"""So many filters' sums wait in scratch memory for the epilogue."""

UNROLLED_COPIES = 40


class Tiling(NamedTuple):
    """The sums that stay in registers. `by_words` reads four int8 channels at once; `merged` is as in `microkernel`."""

    pixels: int
    filters: int
    by_words: bool = False
    merged: bool = False


@primitive
def row_conv(
    x: Value, weights: Value, *, shape: Shape, placement: Placement, fill: float, tiling: Tiling
) -> TensorType:
    """`weights` are [groups of filters, depth, filters]: for floats any numbers, or else words from `pack_words`."""
    return TensorType(x.dtype if x.dtype.kind == "f" else WORD, shape)


class Patches:
    """The elements under the windows of neighbouring pixels, interleaved as the product reads them."""

    def __init__(self, context: RowContext, tiling: Tiling) -> None:
        self.context, self.tiling, weights = context, tiling, context.node.inputs[1]
        self.words = weights.shape[1] * (2 if weights.dtype == WORD else 1)
        self.memory = scratch(context.node.output.dtype, self.words * tiling.pixels)
        self.unit = 4 if tiling.by_words else 1
        self.units = context.source_shape[3] // self.unit
        if weights.dtype == WORD and not tiling.by_words:
            for place in range(self.units * int(np.prod(context.placement.window)), 2 * self.words):
                for pixel in range(tiling.pixels):
                    self._store_half(pixel, place, 0)

    def gather(self, first: Dimension) -> None:
        context, units, pixels = self.context, self.units, self.tiling.pixels
        height, taps = context.placement.window
        stride, gap, low, high = (pair[1] for pair in context.placement[1:])
        if height == taps == 1 and not low and not high:
            for unit in unrolled(units, 2):
                for place in range(pixels):
                    self._copy(context.pixel(0, (first + place) * stride), unit, place, 0)
            return
        for pixel in loop(pixels):
            column = let((first + pixel) * stride - low)
            inside = all_of(
                gap == 1, not low or below(-1, column), not high or below(column + taps - 1, context.source_shape[2])
            )
            run = taps * units
            with when(inside):
                for row in range(height) if height * run <= UNROLLED_COPIES or height <= 3 else loop(height):
                    source = context.source(row) + column * context.source_shape[3]
                    for unit in unrolled(run, 12):
                        self._copy(source, unit, pixel, row * run)
            with otherwise():
                for row, tap in loops((height, taps)):
                    source = context.pixel(row, let(column + tap * gap))
                    for unit in unrolled(units, 4):
                        self._copy(source, unit, pixel, row * run + tap * units)

    def _copy(self, source: Buffer, unit: Dimension, pixel: Dimension, start: Dimension) -> None:
        pixels, place = self.tiling.pixels, start + unit
        if self.tiling.by_words:
            word = words_of(source)[unit]
            for half, pair in enumerate(widen_inputs(word, self.tiling.merged)):
                self.memory[(2 * place + half) * pixels + pixel] = pair
        elif self.memory.dtype == WORD:
            self._store_half(pixel, place, source[unit].to(np.int16))
        else:
            self.memory[place * pixels + pixel] = source[unit]

    def _store_half(self, pixel: Dimension, place: Dimension, element: Expression | int) -> None:
        self.memory.view(np.int16)[(place // 2 * self.tiling.pixels + pixel) * 2 + place % 2] = element


def _multiply_floats(
    patches: Buffer, weights: Buffer, sums: Buffer, groups: Dimension, depth: int, tiling: Tiling
) -> None:
    for group in loop(groups):

        def add_products(step: Dimension, totals: list[Variable]) -> None:
            inputs = [patches[step * tiling.pixels + pixel] for pixel in range(tiling.pixels)]
            first = (group * depth + step) * tiling.filters
            factors = [weights[first + number].to(sums.dtype) for number in range(tiling.filters)]
            for place, total in enumerate(totals):
                total.value = multiply_add(inputs[place % tiling.pixels], factors[place // tiling.pixels], total.value)

        totals = blocked_sums(depth, tiling.filters * tiling.pixels, sums.dtype, add_products, unroll=4)
        for place, total in enumerate(totals):
            sums[group * len(totals) + place] = total.value


@kernel(row_conv, in_memory=[0, 1])
def convolve_row(context: RowContext, *, shape: Sizes, placement: Placement, fill: float, tiling: Tiling) -> None:
    weights, depth = context.inputs[1].memory, context.inputs[1].shape[1]
    (_, _, width, filters), pixels = shape, tiling.pixels
    in_place = pixels == 1 and placement.is_pointwise and (tiling.by_words or weights.dtype != WORD)
    patches = None if in_place else Patches(context, tiling)
    batch = filters if filters <= FILTERS_AT_ONCE * min(pixels, 2) else FILTERS_AT_ONCE
    batch += -batch % tiling.filters
    sums = scratch(context.node.output.dtype, batch * pixels)
    for tile in loop(ceil_divide(width, pixels)):
        # A last tile that would overhang moves back.
        first = tile * pixels if width % pixels == 0 else let(minimum(tile * pixels, width - pixels))
        if patches:
            patches.gather(first)
        inputs = patches.memory if patches else context.pixel(0, first)
        for part in loop(ceil_divide(filters, batch)):
            count = batch if filters % batch == 0 else let(minimum(batch, filters - part * batch))
            own, groups = weights + part * batch * depth, ceil_divide(count, tiling.filters)
            if weights.dtype == WORD:
                multiply = MultiplyTile(pixels, tiling.filters, depth, tiling.merged, in_place)
                multiply(inputs.address(), own.address(), sums.address(), lift(groups, WORD))
            else:
                _multiply_floats(inputs, own, sums, groups, depth, tiling)
            for number in loop(count):
                channel = let(part * batch + number, filters)
                for pixel in range(pixels):
                    context.write_pixel(first + pixel, channel, sums[number * pixels + pixel])
