"""float32 times weights that stay packed as codes of 2, 4 or 8 bits, with a scale for each block of the depth."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    below,
    let,
    local,
    loop,
    multiply_add,
    otherwise,
    scratch,
    when,
)
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.gemm.driver import product_cycles
from fusewright.kernels.gemm.microkernel import CHAINS, Depth, Product, Tile, tile_height
from fusewright.kernels.gemm.tiles import line_of, write_rows
from fusewright.kernels.tasks import share, split, tasks_wanted
from fusewright.machine import CACHE_LINE

FEW_ROWS = 2
"""Up to here, decoding the weights again for each row costs less than storing them."""
PREFETCH_BYTES = 2048


@primitive
def code_matmul(
    x: Value, words: Value, scales: Value, offsets: Value | None = None, *, bits: int, columns: int, tile: Tile
) -> TensorType:
    """`x` times `(codes - offsets) * scales`, all in panels. Each int32 word holds signed codes along the depth."""
    return TensorType(x.dtype, (*x.shape[:-1], columns))


class Panel:
    """Reads one panel of the weights."""

    def __init__(self, context: KernelContext, number: Dimension) -> None:
        self.tile, self.bits = context.node.attributes["tile"], context.node.attributes["bits"]
        _, words, scales, _ = sources = context.inputs
        self.blocks, self.block_words, self.word_codes = (
            scales.shape[1],
            words.shape[1] // scales.shape[1],
            32 // self.bits,
        )
        self.words, self.scales, self.offsets = (
            item and item.memory + number * product(item.shape[1:]) for item in sources[1:]
        )

    def _codes(self, block: Dimension, word: Dimension) -> Iterator[tuple[Dimension, list[Expression]]]:
        """Each place along the depth that a line of words covers, with the centred codes there."""
        line = block * self.block_words + word
        for start in range(0, self.tile.width, CACHE_LINE // 4):
            self.words.prefetch(line * self.tile.width + start + PREFETCH_BYTES // 4)
        for code in range(self.word_codes):
            raised = [item << 32 - self.bits * (code + 1) for item in line_of(self.tile, self.words, line)]
            codes = [(item >> 32 - self.bits).to(np.float32) for item in raised]
            if self.offsets:
                codes = [
                    item - offset for item, offset in zip(codes, line_of(self.tile, self.offsets, block), strict=True)
                ]
            yield line * self.word_codes + code, codes

    def times(self, row: Buffer) -> list[Expression]:
        """One row's results, straight from the codes."""
        tile, ways = self.tile, max(CHAINS // 2 // self.tile.vectors, 1) + 1
        totals = [Variable(0, np.float32, tile.lanes) for _ in range(tile.vectors)]
        for block in loop(self.blocks):
            partials = [[Variable(0, np.float32, tile.lanes) for _ in range(ways)] for _ in totals]
            for word in loop(self.block_words):
                for turn, (place, codes) in enumerate(self._codes(block, word)):
                    for sums, code in zip(partials, codes, strict=True):
                        sums[turn % ways].value = multiply_add(code, row.load(place), sums[turn % ways].value)
            for total, (first, *others), scale in zip(
                totals, partials, line_of(self.tile, self.scales, block), strict=True
            ):
                total.value = multiply_add(sum((item.value for item in others), first.value), scale, total.value)
        return [total.value for total in totals]

    def unpack(self, target: Buffer) -> None:
        for block in loop(self.blocks):
            scales = line_of(self.tile, self.scales, block)
            for word in loop(self.block_words):
                for place, codes in self._codes(block, word):
                    for vector, (code, scale) in enumerate(zip(codes, scales, strict=True)):
                        target.store(place * self.tile.width + vector * self.tile.lanes, code * scale)


def _row(x: Buffer, depth: Dimension, row: Dimension) -> Buffer:
    return x + row * depth


@kernel(code_matmul, in_memory=[0, 1, 2, 3], flops=lambda node: 2 * node.output.size * node.inputs[0].shape[-1])
def multiply(context: KernelContext, *, bits: int, columns: int, tile: Tile) -> None:
    (x, words, *_), machine = context.inputs, context.machine
    rows, depth, panels = product(x.shape[:-1]), x.shape[-1], words.shape[0]
    cycles, few = product_cycles(tile, rows, depth, columns), below(rows, FEW_ROWS + 1)
    room = scratch(np.float32, 0 if few is True else depth * tile.width, machine.threads > 1)
    panel_parts = split(panels, 1, tasks_wanted(machine, cycles))
    row_parts = split(rows, tile.rows, 1, max(machine.level2_bytes // 2 // (4 * depth), 16 * tile.rows))
    for (first, height), (first_panel, count) in share(machine, cycles, row_parts, panel_parts, moved=4 * rows * depth):
        own, results = x.memory + first * depth, local(np.float32, (tile.rows + 1) * tile.width)
        many = Product(tile, height, partial(_row, own, depth), Depth(depth))
        for step in loop(count):
            panel = Panel(context, number := let(first_panel + step, panels))
            for group in loop(many.tiles):
                with when(few):
                    for row in loop(0 if few is False else tile_height(tile, height, group)):
                        for vector, total in enumerate(panel.times(many.locate(group * tile.rows + row))):
                            results.store(row * tile.width + vector * tile.lanes, total)
                with otherwise():
                    if few is not True:
                        with when(below(group, 1)):
                            panel.unpack(room)
                        many.into(results, room, group)
                write_rows(context, tile, results, first + group * tile.rows, tile_height(tile, height, group), number)
