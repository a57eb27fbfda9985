"""What a kernel that computes one row is given. The rows that it reads may lie anywhere."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from fusewright.codegen.c.intrinsics import WORD
from fusewright.codegen.language import BYTE, INDEX, Buffer, Expression, Variable, let, lift, loop, select, table
from fusewright.ir import Dimension, DType
from fusewright.kernels.context import KernelContext
from fusewright.kernels.conv.input_bands import Placement

SUM_BLOCK = 256
"""The most floats that are added to one running total. Its rounding errors grow with their number."""

Sizes = tuple[int, ...]


def fixed(sizes: Iterable[Dimension]) -> Sizes:
    """On this target every size is a number."""
    return cast(Sizes, tuple(sizes))


class FixedPlacement(Placement):
    """A `Placement` as the kernels see it."""

    window: Sizes
    low: Sizes
    high: Sizes


@dataclass(kw_only=True)
class RowContext(KernelContext):
    """The context for one row of [batch, height, width, channels], counted through all the images.

    The rows of the first operand under the window lie at `offsets` bytes from `base`. The largest offset that
    their dtype holds stands for a row of padding.
    """

    row: Dimension
    base: Expression
    offsets: Buffer
    source_shape: Sizes = field(init=False)

    def __post_init__(self) -> None:
        self.source_shape = fixed(self.node.inputs[0].shape)

    @property
    def placement(self) -> FixedPlacement:
        return self.node.attributes["placement"]

    def source(self, tap: Dimension) -> Buffer:
        """The row under a row of the window."""
        offset = self.offsets[tap]
        pointer = Buffer(self.base, BYTE).address(let(offset.to(INDEX)))
        if self.placement.low[0] or self.placement.high[0]:
            padding = self._padding(self.source_shape[2] * self.source_shape[3])
            pointer = select(offset.equals(np.iinfo(offset.dtype).max), padding, pointer)
        return self._elements(pointer)

    def pixel(self, tap: Dimension, column: Dimension) -> Buffer:
        """The channels at a column of that row, which may lie in the padding."""
        _, _, width, channels = self.source_shape
        place = self.source(tap) + column * channels
        if not (self.placement.low[1] or self.placement.high[1]):
            return place
        inside = lift(column).to(np.uint32) < width
        return self._elements(select(inside, place.address(), self._padding(channels)))

    def write_pixel(self, column: Dimension, channel: Dimension, element: Expression) -> None:
        _, _, width, channels = self.shape
        self.write((self.row * width + let(column, width)) * channels + channel, element)

    def _padding(self, count: int) -> Expression:
        return table(np.full(count, self.node.attributes["fill"], self.node.inputs[0].dtype)).pointer

    def _elements(self, pointer: Expression) -> Buffer:
        return Buffer(pointer, self.node.inputs[0].dtype)


def words_of(elements: Buffer) -> Buffer:
    """Bytes from a multiple of four on, as words."""
    return Buffer(elements.pointer, WORD, elements.offset // 4)


def blocked_sums(
    terms: int, sums: int, dtype: DType, add_term: Callable[[Dimension, list[Variable]], None], unroll: int
) -> list[Variable]:
    """So many `sums` of floats, to which `add_term(number, totals)` adds. Long ones are sums of the sums of blocks."""

    def add_up(start: Dimension, count: int) -> list[Variable]:
        totals, size = [Variable(0, dtype) for _ in range(sums)], 1
        while size * SUM_BLOCK < count:
            size *= SUM_BLOCK
        if size == 1:
            for number in unrolled(count, unroll):
                add_term(start + number, totals)
            return totals
        # Blocks of equal length share their code.
        size = next((length for length in range(size, size // 2, -1) if count % length == 0), size)
        for blocks, length, first in (
            (count // size, size, 0),
            (min(count % size, 1), count % size, count // size * size),
        ):
            for block in loop(blocks):
                for total, part in zip(totals, add_up(start + first + block * size, length), strict=True):
                    total.value += part.value
        return totals

    return add_up(0, terms)


def unrolled(count: int, most: int) -> Iterator[Dimension]:
    """A loop whose body is repeated up to `most` times in the code."""
    if count <= most:
        yield from range(count)
        return
    size = next((size for size in range(most, most // 2, -1) if count % size == 0), most)
    for block in loop(count // size):
        yield from (block * size + step for step in range(size))
    yield from (count // size * size + step for step in loop(count % size))
