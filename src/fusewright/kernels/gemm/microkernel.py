"""What the GEMM driver asks of a microkernel, and the plain one: dense panels of floats, int16 pairs or int8 quads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from fusewright.codegen.language import Buffer, local, loop, mark
from fusewright.ir import Dimension, DType
from fusewright.ir.dimensions import product
from fusewright.kernels.context import Source
from fusewright.kernels.gemm.inner_product import row_correction
from fusewright.kernels.gemm.product import Prefetch, Product
from fusewright.kernels.gemm.tiles import Tile, pairing
from fusewright.machine.variants import variant

QUADS = variant("int8_quads", "Multiplies four bytes at a time into 32-bit sums (VNNI, or Arm's usdot).")
SIGNED_QUADS = variant("int8_signed_quads", "The same for two signed operands, for Arm cores that have only sdot.")


class Block(NamedTuple):
    """A thread's block of rows, and what it needs to multiply them."""

    rows: Product
    weights: Sequence[Source]
    """The packed operands. Of each, the last two axes belong to one panel."""
    room: Buffer | None
    """The thread's own int32 words, as many as the microkernel asked for."""
    prefetching_tiles: int
    """How many tiles the block is expected to have, which share the fetching of the next panel. 0 if none do."""
    start: Dimension = 0
    """Where the block begins along the depth."""
    to_next_panel: Dimension = 1

    def panel(self, number: Dimension, operand: int = 0) -> Buffer:
        return self.weights[operand].memory + number * product(self.weights[operand].shape[-2:])

    def next_panel(self, number: Dimension, width: int) -> Prefetch | None:
        following = self.panel(number + self.to_next_panel)
        return Prefetch(following, width, self.prefetching_tiles) if self.prefetching_tiles else None


@dataclass(frozen=True)
class Microkernel:
    """Multiplies one tile of rows by one panel. Subclasses are other ways to multiply, or other forms of weights."""

    tile: Tile
    depth_blocks: int = field(default=1, kw_only=True)
    """The equal parts of the depth that the driver multiplies in turn. Each has its own panels."""
    panels_first: ClassVar[bool] = False
    """Whether it must take a panel past all tiles of a block before the next panel."""
    copies_rows: ClassVar[bool] = False
    """Whether `prepare` copies the rows, which are then read only once where they lie."""

    @property
    def prepares_rows(self) -> bool:
        return self.copies_rows or self.tile.inner_product

    def room(self, rows: Dimension, depth: Dimension) -> Dimension:
        """The words of scratch memory that it needs for a block of at most so many rows."""
        return rows * self.tile.inner_product

    def prepare(self, block: Block) -> None:
        """Runs once for each block, before any panel."""
        for row in loop(block.rows.rows if self.prepares_rows else 0):
            assert block.room
            block.room[row] = row_correction(block.rows.locate(row), block.rows.depth.length, self.tile.lanes)

    def multiply(self, block: Block, panel: Dimension, number: Dimension, dtype: DType) -> Buffer:
        """The results of tile `number`, as rows of the tile's width."""
        results, weights, room = self.tile_of_results(dtype), block.panel(panel), block.room
        if pairing(weights.dtype) == 4:
            mark(SIGNED_QUADS if block.rows.locate(0).dtype.kind == "i" else QUADS)
        ahead = block.next_panel(panel, self.tile.width * pairing(weights.dtype))
        block.rows.into(results, weights, number, ahead, (lambda row, vector: room[row]) if room else None)
        return results

    def tile_of_results(self, dtype: DType) -> Buffer:
        return local(dtype, (self.tile.rows + 1) * self.tile.width)
