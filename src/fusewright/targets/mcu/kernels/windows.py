"""One row of the windows that keep channels apart: depthwise convolution and pooling."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fusewright import ops
from fusewright.codegen.c.intrinsics import WORD, Intrinsic, MultiplyHighHalves, MultiplyLowHalves, WidenBytes
from fusewright.codegen.language import (
    POINTER,
    VOID,
    Buffer,
    Expression,
    Variable,
    let,
    lift,
    loop,
    loops,
    same,
    scratch,
    when,
)
from fusewright.ir import Array, Dimension, DType, Shape, TensorType, Value, primitive
from fusewright.kernels.context import kernel
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.scalar.table import SCALARS
from fusewright.ops.reductions import identity_element
from fusewright.targets.mcu.kernels.rows import FixedPlacement, RowContext, Sizes, blocked_sums, unrolled, words_of

UNROLLED_TAPS = 9
LONGEST_SPAN, LARGEST_OFFSET = 48, 4095
"""The most pixels that one `SlideThree` covers, and how far a load instruction reaches."""
WAITING_SUMS = 192


@primitive
def row_windows(
    x: Value,
    weights: Value | None = None,
    *,
    shape: Shape,
    placement: Placement,
    fill: float,
    combiner: str,
    dtype: DType,
    by_words: bool = False,
) -> TensorType:
    """Combines each window in `dtype`, after multiplying by `weights` of [*window, filters] if there are any.

    `by_words` multiplies four int8 channels at once.
    """
    return TensorType(dtype, shape)


@kernel(row_windows, in_memory=[0, 1])
def slide_row(
    context: RowContext,
    *,
    shape: Sizes,
    placement: FixedPlacement,
    fill: float,
    combiner: str,
    dtype: DType,
    by_words: bool,
) -> None:
    """A few taps at a time go over all the channels, so that their addresses are found once."""
    weights, (_, _, width, filters), (height, taps) = context.inputs[1], shape, placement.window
    combine, together = SCALARS[getattr(ops, combiner)], 4 if by_words else 1

    def combined(
        pixel: Dimension, unit: Dimension, places: Iterable[Shape], totals: list[Expression]
    ) -> list[Expression]:
        for row, tap in places:
            source = context.pixel(
                row, let(pixel * placement.strides[1] + tap * placement.dilations[1] - placement.low[1])
            )
            factors = weights and weights.memory + (row * taps + tap) * filters
            if by_words:
                totals = _add_four_products(words_of(source)[unit], words_of(factors)[unit], totals)
                continue
            element = source[unit // (filters // context.source_shape[3])].to(dtype)
            element = element * factors[unit].to(dtype) if factors else element
            totals = [combine(totals[0], element) if totals else element]
        return totals

    if height * taps <= UNROLLED_TAPS and not by_words:
        for pixel, channel in loops((width, filters)):
            context.write_pixel(pixel, channel, *combined(pixel, channel, np.ndindex(height, taps), []))
        return
    waiting, (blocks, rest) = scratch(dtype, filters), divmod(taps, UNROLLED_TAPS)
    for pixel in loop(width):
        for channel in unrolled(filters, 4):
            waiting[channel] = identity_element(combiner, dtype)
        for row in loop(height):
            for count, size, start in ((blocks, UNROLLED_TAPS, 0), (min(rest, 1), rest, taps - rest)):
                for block, unit in loops((count, filters // together)):
                    places, own = [(row, start + block * size + tap) for tap in range(size)], waiting + unit * together
                    for lane, total in enumerate(
                        combined(pixel, unit, places, [own[lane] for lane in range(together)])
                    ):
                        own[lane] = total
        for channel in loop(filters):
            context.write_pixel(pixel, channel, waiting[channel])


def _add_four_products(inputs: Expression, weights: Expression, totals: list[Expression]) -> list[Expression]:
    pairs = [(WidenBytes(first)(inputs), WidenBytes(first)(weights)) for first in (0, 1)]
    multipliers = MultiplyLowHalves(), MultiplyHighHalves()
    return [multipliers[byte // 2](*pairs[byte % 2], total) for byte, total in enumerate(totals)]


@primitive
def row_totals(x: Value, *, placement: Placement, combiner: str, dtype: DType) -> TensorType:
    """Combines all the pixels of each image. A call adds one row of `x`, so the image is never all in memory."""
    return TensorType(dtype, (x.shape[0], 1, 1, x.shape[3]))


@kernel(row_totals, in_memory=[0], epilogue=False)
def add_row(context: RowContext, *, placement: Placement, combiner: str, dtype: DType) -> None:
    _, height, width, channels = context.source_shape
    totals = context.outputs[0] + context.row // height * channels
    with when(same(context.row % height, 0)):
        for channel in loop(channels):
            totals[channel] = identity_element(combiner, dtype)
    for channel in loop(channels):
        if combiner == "add" and dtype.kind == "f":

            def add_pixel(pixel: Dimension, sums: list[Variable]) -> None:
                sums[0].value += context.pixel(0, pixel)[channel]

            totals[channel] += blocked_sums(width, 1, dtype, add_pixel, unroll=8)[0].value
            continue
        total = Variable(totals[channel])
        for pixel in unrolled(width, 8):
            total.value = SCALARS[getattr(ops, combiner)](total.value, context.pixel(0, pixel)[channel].to(dtype))
        totals[channel] = total.value


def pack_columns(weights: Array) -> Array:
    """[channels, 3, 3] as five words of int16 a channel: the upper two of each column, then the bottom row."""
    upper = weights[:, :2].swapaxes(1, 2).reshape(-1, 6)
    return np.ascontiguousarray(np.pad(np.hstack([upper, weights[:, 2]]), [(0, 0), (0, 1)]), "<i2").view("<i4")


@dataclass(frozen=True)
class SlideThree(Intrinsic):
    """3 by 3 windows along three rows of int8, a channel at a time, which keeps its weights in registers.

    The rows have `columns` pixels, and `low` more of `fill` before them. `sums` are [count, pitch].
    """

    pixels: int
    stride: int
    low: int
    columns: int
    channels: int
    pitch: int
    fill: int
    parameters = (POINTER, POINTER, POINTER, POINTER, POINTER, WORD)
    result = VOID

    def uses(self) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Each column that is read, with the pixels that it adds to and its tap in each."""
        for place in range((self.pixels - 1) * self.stride + 3):
            taps = [(pixel, place - pixel * self.stride) for pixel in range(self.pixels)]
            if used := [(pixel, tap) for pixel, tap in taps if 0 <= tap < 3]:
                yield place - self.low, used

    def define(self, *arguments: Expression) -> None:
        rows, weights = [Buffer(row, np.dtype(np.int8)) for row in arguments[:3]], Buffer(arguments[3], np.dtype("i2"))
        sums = Buffer(arguments[4], WORD)
        for channel in loop(let(arguments[5].to(np.int64))):
            for pixel in loop(self.pixels):
                total = Variable(0, WORD)
                for tap in loop(3):
                    column = let(pixel * self.stride + tap - self.low)
                    elements = [Variable(self.fill, WORD) for _ in rows]
                    with when(lift(column).to(np.uint32) < self.columns):
                        for row, element in zip(rows, elements, strict=True):
                            element.value = row[column * self.channels + channel].to(WORD)
                    for element, place in zip(elements, (2 * tap, 2 * tap + 1, 6 + tap), strict=True):
                        total.value += element.value * weights[channel * 10 + place].to(WORD)
                sums[channel * self.pitch + pixel] = total.value


@primitive
def row_three_by_three(x: Value, weights: Value, *, shape: Shape, placement: Placement, fill: int) -> TensorType:
    """A depthwise convolution of int8, with weights from `pack_columns`."""
    return TensorType(WORD, shape)


@kernel(row_three_by_three, in_memory=[0, 1])
def slide_three(context: RowContext, *, shape: Sizes, placement: FixedPlacement, fill: int) -> None:
    (_, _, width, channels), stride = shape, placement.strides[1]
    span = min(LONGEST_SPAN, (LARGEST_OFFSET // channels - 2) // stride + 1)
    batch = max(size for size in range(1, max(WAITING_SUMS // width, 1) + 1) if channels % size == 0)
    sums = scratch(WORD, batch * width)
    for part in loop(channels // batch):
        for first in range(0, width, span):
            start, pixels = first * stride - placement.low[1], min(span, width - first)
            columns = min(context.source_shape[2], start + (pixels - 1) * stride + 3) - max(start, 0)
            rows = [context.source(row).address(max(start, 0) * channels + part * batch) for row in range(3)]
            slide = SlideThree(pixels, stride, max(-start, 0), columns, channels, width, fill)
            slide(*rows, context.inputs[1].memory.address(part * batch * 5), sums.address(first), batch)
        for number in loop(batch):
            for pixel in unrolled(width, 12):
                context.write_pixel(pixel, let(part * batch + number, channels), sums[number * width + pixel])
