"""Reading panels and writing tiles, for the products that have inner loops of their own."""

from __future__ import annotations

from fusewright.codegen.language import Buffer, Expression, let
from fusewright.ir import Dimension
from fusewright.ir.dimensions import product
from fusewright.kernels.context import KernelContext
from fusewright.kernels.gemm.microkernel import Tile, write_tile


def line_of(tile: Tile, panel: Buffer, line: Dimension) -> list[Expression]:
    return [panel.load(line * tile.width + vector * tile.lanes, tile.lanes) for vector in range(tile.vectors)]


def write_rows(
    context: KernelContext, tile: Tile, results: Buffer, first: Dimension, height: Dimension, panel: Dimension
) -> None:
    """Passes `height` rows of a panel's results, from row `first` of the product on, through the epilogue."""
    rows, columns = product(context.shape[:-1]), context.shape[-1]
    write_tile(context, tile, results, height, panel, columns, lambda row: let(first + row, rows) * columns)
