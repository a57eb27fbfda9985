"""Weights that stay compressed in memory, and the microkernel that decodes them to float32 as it multiplies.

Each int32 word of a panel holds the codes of one column at neighbouring places along the depth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    Condition,
    Expression,
    Variable,
    below,
    loop,
    mark,
    multiply_add,
    otherwise,
    shuffle,
    when,
)
from fusewright.ir import Array, Dimension, DType, TensorType, Value, primitive
from fusewright.kernels.gemm.microkernel import Block, Microkernel
from fusewright.kernels.reduce.reductions import Totals
from fusewright.kernels.scalar.casts import widened
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import CHAINS, FEW_ROWS, PREFETCH_BYTES
from fusewright.machine.variants import variant

FROM_CODES = variant("rows_from_codes", "Multiplies a few rows by compressed weights without unpacking them.")
SIXTEEN_BITS = variant("16_bit_weights", "Stores float32 weights in 16 bits where that changes none of them.")


def _signed(word: Expression, place: int, bits: int) -> Expression:
    return (word << 32 - bits * (place + 1) >> 32 - bits).to(np.float32)


def _bfloat16(word: Expression, place: int, bits: int) -> Expression:
    return (word & -(1 << 16) if place else word << 16).bits_as(np.float32)


def _float16(word: Expression, place: int, bits: int) -> Expression:
    """The first half of a vector's bits holds one place for all its columns, as the conversion wants them."""
    return widened(shuffle(word.bits_as(np.uint16), range(place * word.lanes, (place + 1) * word.lanes)), FLOAT16)


@dataclass(frozen=True)
class WeightFormat:
    bits: int
    decode: Callable[[Expression, int, int], Expression]
    """Gives the float32 at one place in a vector of words, of codes of so many bits."""


FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
HALF_FORMATS = {BFLOAT16: WeightFormat(16, _bfloat16), FLOAT16: WeightFormat(16, _float16)}
INTEGER_FORMATS = {bits: WeightFormat(bits, _signed) for bits in (2, 4, 8)}


def holds(dtype: DType, weights: Array) -> bool:
    """Whether a 16-bit dtype holds each of these float32 exactly. Most other weights show it in their first part."""
    parts = np.nditer(weights, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 14)
    with np.errstate(all="ignore"):
        return all((part.astype(dtype).astype(part.dtype) == part).all() for part in map(np.asarray, parts))


@primitive
def half_words(panels: Value, *, dtype: DType, lanes: int) -> TensorType:
    """Constant float32 panels in a 16-bit dtype, with each two lines as one line of int32."""
    return TensorType(np.dtype(np.int32), (panels.shape[0], panels.shape[1] // 2, panels.shape[2]))


@half_words.means
def _(panels: Array, *, dtype: DType, lanes: int) -> Array:
    count, depth, width = panels.shape
    halves = panels.astype(dtype).view(np.uint16).reshape(count, depth // 2, 2, -1, lanes if dtype == FLOAT16 else 1)
    return np.stack([halves[:, :, 0], halves[:, :, 1]], 3).reshape(count, depth // 2, 2 * width).view(np.int32)


@dataclass(frozen=True)
class Decoding(Microkernel):
    """The weights are `(codes - offsets) * scales`. After the words, its operands are the scales and the offsets, if
    there are any: one line of a panel for each `block` places along the depth.
    """

    format: WeightFormat
    block: int
    panels_first = True

    def room(self, rows: Dimension, depth: Dimension) -> Dimension:
        return 0 if _has_few(rows) is True else depth * self.tile.width

    def multiply(self, block: Block, panel: Dimension, number: Dimension, dtype: DType) -> Buffer:
        results, rows, tile = self.tile_of_results(dtype), block.rows, self.tile
        if self.format.bits == 16:
            mark(SIXTEEN_BITS)
        with when(few := block.room is None or _has_few(rows.rows)):
            for row in loop(0 if few is False else rows.height(number)):
                mark(FROM_CODES)
                for vector, total in enumerate(self._times(block, panel, rows.locate(number * tile.rows + row))):
                    results.store(row * tile.width + vector * tile.lanes, total)
        with otherwise():
            if block.room and few is not True:
                with when(below(number, 1)):
                    self._unpack(block, panel, block.room.view(dtype))
                ahead = block.next_panel(panel, max(tile.width * self.format.bits // 32, 1))
                rows.into(results, block.room.view(dtype), number, ahead)
        return results

    def _codes(
        self, block: Block, panel: Dimension, number: Dimension
    ) -> Iterator[tuple[int, Dimension, list[Expression]]]:
        """A loop over block `number` of the depth: a turn in the unrolled part, the place, and the centred codes."""
        tile, words, count = self.tile, block.panel(panel), 32 // self.format.bits
        unrolled = max(4 // count, 1)
        for step in loop(self.block // (count * unrolled)):
            for turn in range(count * unrolled):
                line = (number * self.block // count + step * unrolled) + turn // count
                for start in range(0, tile.width, CACHE_LINE // 4) if turn % count == 0 else ():
                    words.prefetch(line * tile.width + start + PREFETCH_BYTES // 4)
                codes = [self.format.decode(word, turn % count, self.format.bits) for word in tile.line(words, line)]
                if len(block.weights) > 2:
                    offsets = tile.line(block.panel(panel, 2), number)
                    codes = [code - offset for code, offset in zip(codes, offsets, strict=True)]
                yield turn, line * count + turn % count, codes

    def _scaled(self, block: Block, panel: Dimension, number: Dimension, line: list[Expression]) -> list[Expression]:
        if len(block.weights) == 1:
            return line
        return [item * scale for item, scale in zip(line, self.tile.line(block.panel(panel, 1), number), strict=True)]

    def _times(self, block: Block, panel: Dimension, row: Buffer) -> list[Expression]:
        """One row's results, straight from the codes."""
        tile, ways = self.tile, CHAINS // 2 // self.tile.vectors + 1
        totals = Totals(ops.reduce_sum, row.dtype, tile.lanes, tile.vectors)
        for number, outer in totals.over(block.rows.depth.length // self.block):
            partials = [[Variable(0, row.dtype, tile.lanes) for _ in range(ways)] for _ in range(tile.vectors)]
            for turn, place, codes in self._codes(block, panel, number):
                for sums, code in zip(partials, codes, strict=True):
                    sums[turn % ways].value = multiply_add(code, row.load(place), sums[turn % ways].value)
            line = [sum((item.value for item in others), first.value) for first, *others in partials]
            for vector, total in enumerate(self._scaled(block, panel, number, line)):
                outer.add(vector, total)
        return totals.values

    def _unpack(self, block: Block, panel: Dimension, target: Buffer) -> None:
        for number in loop(block.rows.depth.length // self.block):
            for _, place, codes in self._codes(block, panel, number):
                for vector, weight in enumerate(self._scaled(block, panel, number, codes)):
                    target.store(place * self.tile.width + vector * self.tile.lanes, weight)


def _has_few(rows: Dimension) -> Condition:
    return FROM_CODES.wanted(below(rows, FEW_ROWS + 1))
