"""The microkernel of `block_matmul`: float32 rows are rounded to bytes block by block, and multiplied as integers.

With `x = step * q + low` in a block of a row, and `w = scale * c` in that block of a column, the block's share of
their product is `scale * (step * dot(q, c) + low * sum(c))`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from fusewright.codegen.language import (
    BOOL,
    Buffer,
    Expression,
    Variable,
    across_lanes,
    apply,
    at_least,
    below,
    constant,
    dot_pairs,
    dot_quads,
    emit,
    join,
    let,
    lift,
    loop,
    mark,
    multiply_add,
    no_more_than,
    otherwise,
    select,
    when,
)
from fusewright.ir import Dimension, DType
from fusewright.ir.dimensions import ceil_divide
from fusewright.kernels.gemm.microkernel import Block, Microkernel
from fusewright.kernels.scalar.mathematics import ROUNDER
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import PREFETCH_BYTES, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.block_matmul import SMALLEST_SPAN

BLOCK_SCALED = variant(
    "block_scaled", "Rounds each block of a row to bytes, and multiplies blockwise weights as integers."
)
Method = Literal["quads", "signed quads", "pairs"]
"""The instruction: VNNI or `usdot`, Arm's `sdot`, or that of other x86, which goes through 16-bit lanes."""
UNROLLED = 16
"""Places along the depth in one turn of the inner loop. Every block is a multiple of it."""


class _Row(NamedTuple):
    """A rounded row, in a thread's scratch memory."""

    codes: Buffer
    """Four to a word."""
    steps: Buffer
    lows: Buffer
    unrounded: Buffer
    """Whether some block is not finite. Such a block has a low of 0 and a step of -0, and is multiplied in float."""


@dataclass(frozen=True)
class BlockScaled(Microkernel):
    """Its operands are the words of codes, the scales, and for each block `sum(c) << 8 | zero_point`.

    A word holds four int8, or in the low and the high halves of its bytes two runs of four uint4.
    """

    bits: int
    block: int
    activation_bits: int
    method: Method
    prepares_rows = True

    def room(self, rows: Dimension, depth: Dimension) -> Dimension:
        """A tile of results comes first. As a local array, it would compete with the sums for registers."""
        return (self.tile.rows + 1) * self.tile.width + rows * (depth // 4 + 2 * (depth // self.block) + 1)

    def _row(self, block: Block, row: Dimension) -> _Row:
        assert block.room
        depth = block.rows.depth.length
        codes, count = block.room + self.room(row, depth), depth // self.block
        steps = (codes + depth // 4).view(np.float32)
        return _Row(codes, steps, steps + count, codes + depth // 4 + 2 * count)

    def prepare(self, block: Block) -> None:
        lanes, top = min(self.tile.lanes, self.block), 2**self.activation_bits - 1
        middle = 128 if self.method == "signed quads" and top > 127 else 0
        for row in loop(block.rows.rows):
            source, target, unrounded = block.rows.locate(row), self._row(block, row), Variable(0, np.int32)
            for number in loop(block.rows.depth.length // self.block):
                parts = [source.load(number * self.block + start, lanes) for start in range(0, self.block, lanes)]
                low, high = (across_lanes(pick, reduce(pick, parts)) for pick in (no_more_than, at_least))
                has_nan = emit("any", BOOL, 1, [reduce(operator.or_, (part.differs(part) for part in parts))])
                finite = ((span := high - low) < math.inf) & ~has_nan
                factor = select(span > SMALLEST_SPAN, top / span, 0.0)
                codes = join([((part - low) * factor + ROUNDER).bits_as(np.int32) & top for part in parts])
                target.codes.view(np.uint8).store(number * self.block, (codes - middle).to(np.uint8))
                low = low + span * (middle / top) if middle else low
                target.steps[number], target.lows[number] = (
                    select(finite, span * (1 / top), -0.0),
                    select(finite, low, 0.0),
                )
                unrounded.value |= (~finite).to(np.int32)
            target.unrounded[0] = unrounded.value

    def multiply(self, block: Block, panel: Dimension, number: Dimension, dtype: DType) -> Buffer:
        assert block.room
        mark(BLOCK_SCALED)
        results, tile, count = block.room.view(dtype), self.tile, block.rows.depth.length // self.block
        for place, chosen in block.rows.row_groups(number):
            rows, totals = [self._row(block, row) for row in chosen], results + place * tile.width
            for start in range(0, len(rows) * tile.width, tile.lanes):
                totals.store(start, 0, tile.lanes)
            for step in loop(count):
                self._prefetch(block, panel, number, step)
                self._add_block(block, panel, step, rows, totals)
        for row in loop(block.rows.height(number)):
            with when(self._row(block, number * tile.rows + row).unrounded[0].differs(0), rarely=True):
                self._add_unrounded(block, panel, number * tile.rows + row, results + row * tile.width)
        return results

    def _weights(self, block: Block, panel: Dimension, step: Dimension) -> Iterator[tuple[Dimension, list[Expression]]]:
        """A loop over block `step`: the word of a row, and the centred int8 that it meets, for each vector."""
        tile, per_word = self.tile, 8 // self.bits
        zeros = [((word & 0xFF) * 0x01010101).bits_as(np.int8) for word in tile.line(block.panel(panel, 2), step)]
        for turn in loop(self.block // UNROLLED):
            for quad in range(UNROLLED // 4):
                first = step * (self.block // 4 // per_word) + turn * (UNROLLED // 4 // per_word)
                words = tile.line(block.panel(panel), first + quad // per_word)
                if self.bits == 4:
                    halves = ((word >> 4 * (quad % 2) & 0x0F0F0F0F).bits_as(np.int8) for word in words)
                    words = [(half - zero).bits_as(np.int32) for half, zero in zip(halves, zeros, strict=True)]
                yield first * per_word + quad, words

    def _add_block(self, block: Block, panel: Dimension, step: Dimension, rows: list[_Row], totals: Buffer) -> None:
        tile = self.tile
        sums = [[Variable(0, np.int32, tile.lanes) for _ in range(tile.vectors)] for _ in rows]
        for word, weights in self._weights(block, panel, step):
            for row, line in zip(rows, sums, strict=True):
                codes = lift(row.codes.load(word), lanes=tile.lanes)
                for total, weight in zip(line, weights, strict=True):
                    total.value = self._dot(codes, weight, total.value)
        for vector in range(tile.vectors):
            place = step * tile.width + vector * tile.lanes
            scale, packed = (block.panel(panel, item).load(place, tile.lanes) for item in (1, 2))
            offset = (packed >> 8).to(np.float32) * scale
            for position, (row, line) in enumerate(zip(rows, sums, strict=True)):
                cell = totals + position * tile.width + vector * tile.lanes
                shifted = multiply_add(row.lows.load(step), offset, cell.load(0, tile.lanes))
                cell.store(0, multiply_add(line[vector].value.to(np.float32) * row.steps.load(step), scale, shifted))

    def _dot(self, codes: Expression, weights: Expression, total: Expression) -> Expression:
        if self.method == "quads":
            return dot_quads(codes, weights, total)
        if self.method == "signed quads":
            return apply("dot_signed_quads", codes, weights, total)
        pairs = emit(
            "dot_byte_pairs",
            np.dtype(np.int16),
            2 * total.lanes,
            [codes, weights, constant(0, np.int16, 2 * total.lanes)],
        )
        return dot_pairs(pairs.bits_as(np.int32), constant(0x10001, np.int32), total)

    def _add_unrounded(self, block: Block, panel: Dimension, row: Dimension, totals: Buffer) -> None:
        tile, source = self.tile, block.rows.locate(row)
        for step in loop(block.rows.depth.length // self.block):
            with when(self._row(block, row).steps[step].bits_as(np.int32) < 0):
                for word, weights in self._weights(block, panel, step):
                    for byte in loop(4):
                        shift, x = (3 - lift(byte, np.dtype(np.int32))) * 8, source.load(word * 4 + byte)
                        for vector, scale in enumerate(tile.line(block.panel(panel, 1), step)):
                            weight = (weights[vector] << shift >> 24).to(np.float32) * scale
                            totals.store(vector * tile.lanes, totals.load(vector * tile.lanes, tile.lanes) + x * weight)

    def _prefetch(self, block: Block, panel: Dimension, number: Dimension, step: Dimension) -> None:
        """The tiles of a panel together fetch the next one. A single tile fetches ahead of itself."""
        tiles, line, count = block.rows.tiles, CACHE_LINE // 4, block.rows.depth.length // self.block
        sizes = [lines * self.tile.width for lines in (self.block * self.bits // 32, 1, 1)]
        with when(alone := below(tiles, 2)):
            for operand, size in enumerate(sizes if alone is not False else ()):
                ahead = block.panel(panel, operand) + (step + ceil_divide(PREFETCH_BYTES // 4, sizes[0])) * size
                for start in range(0, size, line):
                    ahead.prefetch(start)
        with otherwise():
            for operand, size in enumerate(sizes if alone is not True else ()):
                ahead = block.panel(panel + 1, operand) + (number * count + step) * let(ceil_divide(size, tiles))
                for start in range(0, ceil_divide(size, max(size_hint(tiles, 2), 1)), line):
                    ahead.prefetch(start)
