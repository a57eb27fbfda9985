"""The microkernel for a right operand that is not a constant. Each task packs a panel just before it uses it.

A kernel that packed the whole operand would write it to memory, and much of it to the cache of another core.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.codegen.language import Buffer, below, let, loop, mark, unflatten, when
from fusewright.ir import Dimension, DType
from fusewright.ir.dimensions import ceil_divide
from fusewright.kernels.gemm.epilogue import panel_columns
from fusewright.kernels.gemm.microkernel import Block, Microkernel
from fusewright.machine.variants import variant

PANELS_IN_TASKS = variant("panels_packed_in_tasks", "Packs each panel of a variable operand in the task that uses it.")


@dataclass(frozen=True)
class Packing(Microkernel):
    """Its operand is [*batch, depth, columns], where the batch's last axis may count the blocks of the depth."""

    panels_first = True

    def room(self, rows: Dimension, depth: Dimension) -> Dimension:
        return depth * self.tile.width

    def multiply(self, block: Block, panel: Dimension, number: Dimension, dtype: DType) -> Buffer:
        assert block.room
        tile, source, packed = self.tile, block.weights[0], block.room.view(dtype)
        *batch, depth, columns = source.shape
        with when(below(number, 1)):
            mark(PANELS_IN_TASKS)
            sizes = (*batch, ceil_divide(columns, tile.width))
            *matrix, own = map(let, unflatten(panel, sizes), sizes)
            for step in loop(depth):
                line = packed + step * tile.width
                with when(columns % tile.width != 0 and below(columns, (own + 1) * tile.width)):
                    for vector in range(tile.vectors):
                        line.store(vector * tile.lanes, 0, tile.lanes)
                for _, column in panel_columns(tile, own, columns):
                    line[column - own * tile.width] = source[(*matrix, step, column)]
        block.rows.into(results := self.tile_of_results(dtype), packed, number)
        return results
