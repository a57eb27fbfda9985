"""Winograd's inner product for float32, on processors whose adders work beside their multipliers.

Of every three steps along the depth, two go as `(a1 + b2) * (a2 + b1)`. That is two additions and two multiply-adds
in place of three multiply-adds. The surplus `a1 * a2` and `b1 * b2` is summed once for a row and once for a column.

Each result still depends on its own row and column only. It is about as accurate as the plain sum if both have elements
of about the same size, so they are scaled to a mean square near one. Scales are powers of two, and change no digit.
A tile is multiplied plainly if one of its rows or columns is still uneven, or is not finite.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace

import numpy as np

from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    across_lanes,
    apply,
    below,
    flatten,
    lift,
    loop,
    loops,
    multiply_add,
    ramp_in,
    same,
    select,
    vectors,
    when,
)
from fusewright.ir import Dimension, DType
from fusewright.ir.dimensions import round_up
from fusewright.kernels.gemm.microkernel import Block, Microkernel
from fusewright.kernels.gemm.product import Depth, Product, Triples
from fusewright.kernels.tasks import size_if
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import FEW_ROWS, size_hint

FEWEST_TERMS = 24
"""A row needs so many elements of weight, by the square of its L1 norm over its L2 norm. The error follows the L2 norm,
and it may be 1e-5 of the sum of the absolute terms. For that sum to be too small, all these must meet tiny weights.
"""
LARGEST_SURPLUS = 8.0
"""Of the mean square of a row's or a column's surplus terms. The sums carry those, and so their rounding errors."""
SAFE_SQUARES = 2.0**100
"""Between this and its reciprocal, a mean square has lost nothing to overflow or underflow."""

LINE = CACHE_LINE // 4
SCALE, CORRECTION, IS_EVEN = range(3)
"""The lines of a panel's terms. The correction cancels the surplus. The same three numbers lead each copied row, and a
tile's first row says whether all its rows are even.
"""


@dataclass(frozen=True)
class FloatInnerProduct(Microkernel):
    """Its operands are the panels for the `plain` microkernel, each panel's terms, and a factor for each channel."""

    plain: Microkernel
    panels_first = copies_rows = True

    def room(self, rows: Dimension, depth: Dimension) -> Dimension:
        return round_up(rows, self.tile.rows) * _row_words(depth) + self.plain.room(rows, depth)

    def prepare(self, block: Block) -> None:
        rows, depth, tile = block.rows, block.rows.depth.size, self.tile
        for number in loop(rows.tiles):
            head, height = _copy(block, number * tile.rows), rows.height(number)
            filled = _filled(rows).height(number)
            is_even = Variable(lift(same(filled, tile.rows), np.dtype(np.bool_)))
            for place in vectors((filled - height) * _row_words(depth), tile.lanes):
                head[height * _row_words(depth) + place] = 0
            for row in loop(height):
                is_even.value &= self._copy_row(block, number * tile.rows + row)
            with when(is_even.value):
                for row in loop(height):
                    is_even.value &= self._scale_row(_copy(block, number * tile.rows + row), depth)
            head[IS_EVEN] = is_even.value.to(np.float32)

    def _copy_row(self, block: Block, row: Dimension) -> Expression:
        """Copies a row with each channel's factor, and says whether it is even. Its head gets its mean square."""
        depth, lanes = block.rows.depth, 2 * self.tile.lanes
        source, head, factors = block.rows.locate(row), _copy(block, row), block.weights[2].memory + block.start
        sizes, squares = (Variable(0, np.float32, lanes) for _ in range(2))
        for run in loops(depth.runs):
            start, first = depth.start_of(run), flatten(run, depth.runs) * depth.length
            for step in vectors(depth.length, lanes):
                element = _in_use(step, source[start + step * depth.step] * factors[first + step], lanes)
                head[LINE + first + step] = element if ramp_in(step) else element.lane(0)
                sizes.value += apply("absolute", element)
                squares.value = multiply_add(element, element, squares.value)
        size, square = (across_lanes(operator.add, total.value) for total in (sizes, squares))
        head[SCALE], head[CORRECTION] = 1, (mean := square * (1 / size_hint(depth.size)))
        return (mean > 1 / SAFE_SQUARES) & (mean < SAFE_SQUARES) & (size * size >= square * FEWEST_TERMS)

    def _scale_row(self, head: Buffer, depth: Dimension) -> Expression:
        """Brings a copied row's mean square between 1/2 and 2, sums its surplus, and says whether that is small."""
        row, lanes = head + LINE, self.tile.lanes
        exponent = (head[CORRECTION].bits_as(np.int32) >> 23) + 128 >> 1
        head[SCALE], factor = ((bits << 23).bits_as(np.float32) for bits in (exponent, 254 - exponent))
        total, squares = (Variable(0, np.float32, lanes) for _ in range(2))
        for triple in vectors(depth // 3, lanes):
            surplus = _in_use(triple, row[triple] * (factor * factor) * row[triple + depth // 3], lanes)
            total.value += surplus
            squares.value = multiply_add(surplus, surplus, squares.value)
        for step in vectors(depth, 2 * lanes):
            row[step] *= factor
        head[CORRECTION] = -across_lanes(operator.add, total.value)
        return across_lanes(operator.add, squares.value) <= LARGEST_SURPLUS * size_hint(depth)

    def multiply(self, block: Block, panel: Dimension, number: Dimension, dtype: DType) -> Buffer:
        tile, rows, terms = self.tile, block.rows, block.panel(panel, 1)
        is_even = (_copy(block, number * tile.rows)[IS_EVEN] * terms[IS_EVEN * tile.width]).differs(0)
        copies = replace(_filled(rows), locate=lambda row: _copy(block, row) + LINE, depth=Depth(rows.depth.size))
        room = None if self.plain.room(rows.rows, copies.depth.size) == 0 else _copy(block, rows.tiles * tile.rows)

        def correction(row: Dimension, vector: int) -> Expression:
            return tile.line(terms, CORRECTION)[vector] + _copy(block, row)[CORRECTION]

        copies = replace(copies, triples=Triples(is_even, correction), unrolled=1)
        inner = block._replace(rows=copies, weights=block.weights[:1], room=room)
        results, scales = self.plain.multiply(inner, panel, number, dtype), tile.line(terms, SCALE)
        for row in loop(rows.height(number)):
            row_scale = _copy(block, number * tile.rows + row)[SCALE]
            for vector, scale in enumerate(scales):
                place = results + row * tile.width + vector * tile.lanes
                place.store(0, place.load(0, tile.lanes) * scale * row_scale)
        return results


def _filled(rows: Product) -> Product:
    """With rows of zeros to fill the last tile, unless that has so few rows that they are quicker alone."""
    rest, full = rows.rows % rows.tile.rows if rows.remainder is None else rows.remainder, rows.tiles * rows.tile.rows
    if isinstance(rest, int):
        return replace(rows, rows=full, remainder=0) if rest > FEW_ROWS else rows
    return replace(rows, rows=size_if(below(FEW_ROWS, rest), full, rows.rows))


def _in_use(index: Dimension, x: Expression, lanes: int) -> Expression:
    """`x` in the lanes of the index that are in use, and zero in the others."""
    used = ramp_in(index)
    return select(used.in_use() if used else lift(tuple(range(lanes)), np.dtype(np.int32), lanes) < 1, x, 0)


def _row_words(depth: Dimension) -> Dimension:
    return LINE + round_up(depth, LINE)


def _copy(block: Block, row: Dimension) -> Buffer:
    """A line of the row's own terms, and then its elements."""
    assert block.room
    return block.room.view(np.float32) + row * _row_words(block.rows.depth.size)
