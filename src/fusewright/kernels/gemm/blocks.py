"""What one task of the GEMM driver does: a block of rows times some panels, tile by tile, and then the epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fusewright.codegen.language import Buffer, below, let, loop, loops, mark, otherwise, vectors, when
from fusewright.ir import Dimension
from fusewright.ir.dimensions import ceil_divide, maximum, minimum
from fusewright.kernels.context import KernelContext, Writer
from fusewright.kernels.gemm.epilogue import write_tile
from fusewright.kernels.gemm.microkernel import Block, Microkernel
from fusewright.kernels.gemm.product import Product
from fusewright.kernels.gemm.tiles import Tile
from fusewright.kernels.tasks import Part, Split, size_if, split
from fusewright.machine import CACHE_LINE, Machine
from fusewright.machine.costs import FEWEST_TILES, MOST_UNFINISHED_COLUMNS, size_hint
from fusewright.machine.variants import variant

DEPTH_BLOCKS = variant("depth_blocks", "Multiplies a deep product part by part, so that each part stays in the cache.")

Offset = Callable[[Dimension], Dimension]
"""Where a row's results begin."""


def most_rows(machine: Machine, tile: Tile, row_bytes: Dimension) -> Dimension:
    """Of a block, which stays in the second cache while the panels pass."""
    return maximum(machine.level2_bytes // 3 // maximum(row_bytes, 1), FEWEST_TILES * tile.rows)


class BlockMultiplier:
    """For blocks of at most so many `rows`. Make it outside the parallel loop."""

    def __init__(
        self, context: KernelContext, microkernel: Microkernel, rows: Dimension, depth: Dimension, groups: Dimension = 1
    ) -> None:
        machine, tile, self.dtype = context.machine, microkernel.tile, context.node.output.dtype
        self.context, self.microkernel, self.columns = context, microkernel, context.shape[-1] // groups
        self.weights, self.count = [item for item in context.inputs[1:] if item], ceil_divide(self.columns, tile.width)
        words = microkernel.room(rows, depth // microkernel.depth_blocks)
        self.room = None if words == 0 else context.thread_scratch(np.int32, words)
        self.unfinished: Buffer | None = None
        self.most_panels = MOST_UNFINISHED_COLUMNS // tile.width if microkernel.depth_blocks > 1 else None
        if self.most_panels:
            tiles = ceil_divide(rows, tile.rows) * minimum(self.most_panels, self.count)
            self.unfinished = context.thread_scratch(self.dtype, tiles * tile.rows * tile.width)
        sizes = microkernel.depth_blocks, self.count, *self.weights[0].shape[-2:]
        weight_bytes = math.prod(map(size_hint, sizes)) * self.weights[0].dtype.itemsize
        # Weights that stay in the first cache let rows go outermost, which writes the result in order.
        self.rows_first = weight_bytes <= machine.level1_bytes * 3 // 4 and not microkernel.panels_first
        all_rows = math.prod(size_hint(size, 1) for size in context.shape[:-1])
        usual_tiles = min(max(all_rows // (2 * tile.rows), 2), FEWEST_TILES)
        self.prefetching_tiles = usual_tiles * (weight_bytes > machine.level2_bytes // 4)

    def __call__(
        self, rows: Product, matrix: Dimension, panels: Part, offset: Offset, write: Writer | None = None
    ) -> None:
        """The results go to the context, unless there is another writer."""
        groups = split(panels[1], 1, 1, self.most_panels) if self.most_panels else Split(panels[1], 1, 1)
        for first, count in map(groups.part, loop(groups.parts)):
            self._multiply(rows, matrix, (panels[0] + first, count), offset, write)

    def _multiply(self, rows: Product, matrix: Dimension, panels: Part, offset: Offset, write: Writer | None) -> None:
        microkernel, parts, tiles = self.microkernel, self.microkernel.depth_blocks, rows.tiles
        for part in loop(parts):
            piece, prefetching = rows.depth_block(part, parts), self.prefetching_tiles * (tiles != 1)
            block = Block(piece, self.weights, self.room, prefetching, part * piece.depth.size)
            microkernel.prepare(block)
            for outer, inner in loops((tiles, panels[1]) if self.rows_first else (panels[1], tiles)):
                number, step = (outer, inner) if self.rows_first else (inner, outer)
                panel, is_last = let(panels[0] + step, self.count), below(parts - 2, part)
                if parts > 1:  # After the task's last panel comes its first of the next part.
                    block = block._replace(to_next_panel=size_if(below(step + 1, panels[1]), 1, self.count - step))
                for row in loop(0 if self.rows_first or write else size_if(is_last, rows.height(number), 0)):
                    self._anticipate(offset(number * microkernel.tile.rows + row), panel)
                results = microkernel.multiply(block, (matrix * parts + part) * self.count + panel, number, self.dtype)
                if self.unfinished:
                    results = self._accumulated(results, step * tiles + number, rows.height(number), part)
                with when(is_last):
                    self._write(results, rows, number, panel, offset, write)

    def _anticipate(self, start: Dimension, panel: Dimension) -> None:
        width = self.microkernel.tile.width
        for last in range(width - 1, -1, -CACHE_LINE // self.dtype.itemsize):
            self.context.anticipate(start + panel * width + last)

    def _accumulated(self, results: Buffer, slot: Dimension, height: Dimension, part: Dimension) -> Buffer:
        """A tile's results, plus those of the earlier parts of the depth."""
        assert self.unfinished
        tile = self.microkernel.tile
        sums = self.unfinished + slot * tile.rows * tile.width
        mark(DEPTH_BLOCKS)
        with when(below(0, part)):
            for place in vectors(height * tile.width, tile.lanes):
                sums[place] += results[place]
        with otherwise():
            for place in vectors(height * tile.width, tile.lanes):
                sums[place] = results[place]
        return sums

    def _write(
        self, results: Buffer, rows: Product, number: Dimension, panel: Dimension, offset: Offset, write: Writer | None
    ) -> None:
        tile = self.microkernel.tile
        first, height = number * tile.rows, rows.height(number)
        write_tile(self.context, tile, results, height, panel, self.columns, lambda row: offset(first + row), write)
