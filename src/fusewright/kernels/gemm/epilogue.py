"""Passing a tile of a product's results through the epilogue, to memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fusewright.codegen.language import Buffer, all_of, below, let, loop, otherwise, ramp, same, when
from fusewright.ir import Dimension
from fusewright.ir.dimensions import minimum
from fusewright.kernels.context import KernelContext, Writer
from fusewright.kernels.gemm.tiles import Tile
from fusewright.machine.costs import size_hint


def write_tile(
    context: KernelContext,
    tile: Tile,
    results: Buffer,
    height: Dimension,
    panel: Dimension,
    columns: Dimension,
    offset: Callable[[Dimension], Dimension],
    write: Writer | None = None,
) -> None:
    """Writes `height` rows of a panel's results, as far as they lie within `columns`.

    `offset` says where each row begins. They go to the `context`, unless there is another writer.
    """
    for rows in context.groups(height, tile.rows, tile.width if _spans_registers(tile, columns) else tile.lanes):
        for place, column in panel_columns(tile, panel, columns):
            elements = [(offset(row) + column, results.load_for(column, row * tile.width + place)) for row in rows]
            (write or context.write_all)(elements)


def _spans_registers(tile: Tile, columns: Dimension) -> bool:
    """Whether enough panels are full to be worth code of their own."""
    return tile.lanes > 1 and (columns % tile.width == 0 or size_hint(columns, 0) >= 4 * tile.width)


def panel_columns(
    tile: Tile, panel: Dimension, columns: Dimension, wide: bool = True
) -> Iterator[tuple[Dimension, Dimension]]:
    """The vectors of a panel that hold real columns: each one's place in the panel, and its columns.

    If `wide`, a full panel's vector spans several registers, whose instructions then hide each other's latency.
    """
    lanes, full_vectors, exact = tile.lanes, columns // tile.lanes, columns % tile.width == 0
    with when(full := wide and _spans_registers(tile, columns) and (exact or below(panel, columns // tile.width))):
        if full is not False:
            yield 0, tile.across(panel * tile.width, columns)
    with otherwise():
        count = tile.vectors if exact else minimum(tile.vectors, full_vectors - panel * tile.vectors)
        for vector in loop(0 if full is True else count):
            yield vector * lanes, ramp(panel * tile.width + vector * lanes, lanes, limit=columns)
    if (rest := columns % lanes) != 0:
        with when(all_of(below(0, rest), same(panel, full_vectors // tile.vectors))):
            yield full_vectors % tile.vectors * lanes, ramp(full_vectors * lanes, lanes, let(rest, lanes), columns)
