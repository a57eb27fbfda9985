"""Register tiles, and the packing of a right operand into panels of a tile's width."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusewright import ops
from fusewright.codegen.language import Buffer, Expression, ramp
from fusewright.ir import Dimension, DType, Value
from fusewright.ir.dimensions import ceil_divide
from fusewright.machine import Machine
from fusewright.machine.costs import (
    CHAINS,
    FEW_ROWS,
    LOAD_COST,
    ROWS_FOR_A_WEIGHT_BYTE,
    TRIPLE_PANEL_LOAD,
    TRIPLE_ROW_LOAD,
    TRIPLE_SHARES,
    USUAL_FEW_ROWS,
    size_hint,
)

EVEN_SIZE = 960
"""Stands in for an open size, since every tile divides it."""


def pairing(dtype: DType) -> int:
    """How many elements along the depth one step takes: int16 go in pairs and bytes in fours, to fill 32 bits."""
    return max(4 // dtype.itemsize, 1)


def product_dtype(dtype: DType) -> DType:
    return np.dtype(np.int32) if pairing(dtype) > 1 else dtype


@dataclass(frozen=True)
class Tile:
    """The block of results that stays in registers."""

    rows: int
    vectors: int
    lanes: int
    inner_product: bool = False
    """Whether pairs of int16 go by the trick of `inner_product.py`. The sums then need corrections."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def across(self, start: Dimension = 0, limit: Dimension | None = None) -> Dimension:
        """A ramp over a whole row of the tile. Vectors have a power of two lanes, so some may be unused."""
        lanes = 1 << (self.width - 1).bit_length()
        return ramp(start, lanes, self.width, limit, aligned=lanes == self.width)

    def line(self, panel: Buffer, number: Dimension) -> list[Expression]:
        """The vectors of one line of a panel."""
        return [panel.load(number * self.width + vector * self.lanes, self.lanes) for vector in range(self.vectors)]


def choose_tile_for_triples(machine: Machine, columns: Dimension, rows: Dimension) -> Tile:
    """For the float inner product, whose step holds two lines of the panel, two elements of a row, and two sums."""
    usual_rows = size_hint(rows, USUAL_FEW_ROWS)

    def cost(tile: Tile) -> float:
        full_tiles, rest = divmod(usual_rows, tile.rows)
        tall, short = (
            share * height * tile.vectors + TRIPLE_ROW_LOAD * height + TRIPLE_PANEL_LOAD * tile.vectors
            for share, height in zip(TRIPLE_SHARES, (tile.rows, rest), strict=True)
        )
        panels = ceil_divide(size_hint(columns), tile.width)
        # With few rows the threads split the panels, and two of them wait for the longer half.
        idle = panels % 2 * (usual_rows < min(size_hint(columns), 8 * ROWS_FOR_A_WEIGHT_BYTE))
        return (panels + idle) * (full_tiles * tall + (tall if rest > FEW_ROWS else short * (rest > 0)))

    tallest = {count: min((machine.registers - 2 * count - 4) // count, 8) for count in (2, 3, 4)}
    tiles = (Tile(height - less, count, machine.lanes) for count, height in tallest.items() for less in (0, 1))
    return min((tile for tile in tiles if tile.rows > 2), key=cost)


def choose_tile(machine: Machine, dtype: DType, columns: Dimension, rows: Dimension = EVEN_SIZE) -> Tile:
    """The tile that wastes least on loads and on padding."""
    # Products of pairs pass through registers of their own.
    lanes, spare = machine.lanes_of(dtype), 6 if pairing(dtype) == 2 else 1

    def cost(tile: Tile) -> float:
        full_tiles, rest = divmod(size_hint(rows, EVEN_SIZE), tile.rows)
        steps = [(full_tiles, tile.rows), (rest > 0, rest)]
        per_panel = sum(count * (n * tile.vectors + LOAD_COST * (n + tile.vectors)) for count, n in steps)
        return ceil_divide(size_hint(columns, EVEN_SIZE), tile.width) * per_panel

    if rows == 1 and lanes > 1 and spare == 1:  # One row uses each vector once, so the registers can all hold sums.
        return min((Tile(1, count, lanes) for count in (1, 2, 4, CHAINS)), key=cost)
    widths = range(1, machine.registers // 8 + 2)
    return min((Tile(min((machine.registers - count - spare) // count, 8), count, lanes) for count in widths), key=cost)


def pack(matrices: Value, width: int) -> Value:
    """[..., depth, columns] as panels of [..., panels, steps, width * pairing], padded with zeros. Constants fold."""
    *batch, depth, columns = matrices.shape
    group, none = pairing(matrices.dtype), (0,) * len(batch)
    steps, panels = ceil_divide(depth, group), ceil_divide(columns, width)
    if (missing := (steps * group - depth, panels * width - columns)) != (0, 0):
        matrices = ops.pad(matrices, low=(*none, 0, 0), high=(*none, *missing))
    split, first = ops.reshape(matrices, shape=(*batch, steps, group, panels, width)), len(batch)
    ordered = ops.transpose(split, permutation=(*range(first), first + 2, first, first + 3, first + 1))
    return ops.reshape(ordered, shape=(*batch, panels, steps, width * group))
