"""The register-tile product that matmul, convolution, Winograd, attention and recurrent layers share.

The left operand is read where it lies, one element at a time. The right one is packed into panels of
[depth, tile width]. int16 operands go in pairs along the depth, uint8 by int8 in fours, and both give int32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    Variable,
    all_of,
    below,
    dot_pairs,
    dot_quads,
    either,
    flatten,
    let,
    lift,
    local,
    loop,
    loops,
    multiply_add,
    otherwise,
    ramp,
    ramp_in,
    same,
    scratch,
    when,
)
from fusewright.ir import Dimension, DType, Shape, Value
from fusewright.ir.dimensions import ceil_divide, minimum, product
from fusewright.kernels.context import KernelContext, Writer, size_hint
from fusewright.kernels.gemm.inner_product import crossed, row_correction
from fusewright.machine import CACHE_LINE, Machine

LOAD_COST = 0.3
"""Of a load in the inner loop, against a multiply-add."""

CHAINS = 8
"""The independent multiply-adds that keep two units of latency four busy."""


def pairing(dtype: DType) -> int:
    """How many elements along the depth one multiply-add takes."""
    return max(4 // dtype.itemsize, 1)


def product_dtype(dtype: DType) -> DType:
    return np.dtype(np.int32) if pairing(dtype) > 1 else dtype


@dataclass(frozen=True)
class Tile:
    """The block of results that stays in registers."""

    rows: int
    vectors: int
    lanes: int
    crosses: bool = False
    """Whether pairs of int16 go by `crossed`. The sums then lack the corrections of their columns."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def across(self, start: Dimension = 0, limit: Dimension | None = None) -> Dimension:
        """A ramp over a whole row of the tile. Vectors have a power of two lanes, so some may be unused."""
        lanes = 1 << (self.width - 1).bit_length()
        return ramp(start, lanes, self.width, limit, aligned=lanes == self.width)


def choose_tile(machine: Machine, dtype: DType, columns: Dimension, rows: Dimension | None = None) -> Tile:
    """The tile that wastes least on loads and on padding."""
    # Products of pairs pass through registers of their own.
    lanes, spare = machine.lanes_of(dtype), 6 if pairing(dtype) == 2 else 1

    def cost(tile: Tile) -> float:
        width, height = size_hint(columns, 960), size_hint(960 if rows is None else rows, 960)
        whole, rest = divmod(height, tile.rows)
        steps = [(whole, tile.rows), (rest > 0, rest)]
        context = sum(count * (n * tile.vectors + LOAD_COST * (n + tile.vectors)) for count, n in steps)
        return -(-width // tile.width) * context

    if rows == 1 and lanes > 1 and spare == 1:  # One row uses each vector once, so the registers can all hold sums.
        return min((Tile(1, count, lanes) for count in (1, 2, 4, CHAINS)), key=cost)
    widths = range(1, machine.registers // 8 + 2)
    return min((Tile(min((machine.registers - count - spare) // count, 8), count, lanes) for count in widths), key=cost)


def pack(matrices: Value, width: int) -> Value:
    """[..., depth, columns] as panels of [..., panels, depth, width], padded with zeros. Constants fold."""
    *batch, depth, columns = matrices.shape
    group, none = pairing(matrices.dtype), (0,) * len(batch)
    steps, panels = ceil_divide(depth, group), ceil_divide(columns, width)
    if (missing := (steps * group - depth, panels * width - columns)) != (0, 0):
        matrices = ops.pad(matrices, low=(*none, 0, 0), high=(*none, *missing))
    split, first = ops.reshape(matrices, shape=(*batch, steps, group, panels, width)), len(batch)
    ordered = ops.transpose(split, permutation=(*range(first), first + 2, first, first + 3, first + 1))
    return ops.reshape(ordered, shape=(*batch, panels, steps, width * group))


@dataclass(frozen=True)
class Depth:
    """Where a row's elements lie: runs of `length`, `step` apart, one for each index into `runs` with its `strides`."""

    length: Dimension
    runs: Shape = ()
    strides: Shape = ()
    step: Dimension = 1

    @property
    def size(self) -> Dimension:
        return self.length * product(self.runs)


@dataclass(frozen=True)
class Product:
    """`rows` rows, each found by `locate`, times panels."""

    tile: Tile
    rows: Dimension
    locate: Callable[[Dimension], Buffer]
    depth: Depth
    target_stride: Dimension | None = None
    """Between the rows that `into` stores, if not the tile's width."""
    corrections: Buffer | None = None
    """Room for a word for each row, which `finish_each` needs if the tile crosses."""

    @property
    def stride(self) -> Dimension:
        return self.tile.width if self.target_stride is None else self.target_stride

    @property
    def tiles(self) -> Dimension:
        return ceil_divide(self.rows, self.tile.rows)

    def into(
        self, target: Buffer, panel: Buffer, number: Dimension, prefetch: bool = False, initial: Any = None
    ) -> None:
        """Stores tile `number` as rows `stride` apart, and may write a whole tile's worth.

        With `prefetch`, the tiles of a panel together fetch the panel behind it. `initial(row, place, vector)`
        gives the value to add to.
        """
        height, rows = self.tile.rows, self.rows
        ahead = (number, self.tiles) if prefetch else None

        def run(first: Dimension, count: int, place: Dimension, exact: bool = True) -> None:
            chosen = [first + row if exact or not row else minimum(first + row, rows - 1) for row in range(count)]
            self._multiply(chosen, panel, target + place * self.stride, ahead, initial)

        if rows % height == 0:
            return run(number * height, height, 0)

        def last_rows() -> None:
            if isinstance(rest := rows % height, int):
                return run(rows - rest, rest, 0)
            size = 2 - height % 2
            for pair in loop(ceil_divide(rows - number * height, size)):
                run(let(number * height + pair * size, rows), size, pair * size, exact=False)

        either(below(number, rows // height), lambda: run(number * height, height, 0), last_rows)

    def _multiply(self, chosen: list[Dimension], panel: Buffer, target: Buffer, ahead: Any, initial: Any) -> None:
        tile, depth, group, rows = self.tile, self.depth, pairing(panel.dtype), list(map(self.locate, chosen))
        words = 2 if tile.crosses else 1
        dtype, length, lanes = product_dtype(panel.dtype), depth.length // (group * words), tile.lanes
        if group > 1:
            rows, panel = [row.view(dtype) for row in rows], panel.view(dtype)
        cells = [(row, vector) for row in range(len(rows)) for vector in range(tile.vectors)]
        # Few rows would wait for their own sums, so alternate steps go to separate sets of them.
        ways = max(min(CHAINS // len(cells), size_hint(length, 64) // 4), 1) if lanes > 1 else 1
        unrolled = length if isinstance(length, int) and 0 < length <= 6 else max(ways, 2)
        totals = [{cell: Variable(0, dtype, lanes) for cell in cells} for _ in range(ways)]
        for row, vector in cells if initial else ():
            totals[0][row, vector].value = initial(chosen[row], target + row * self.stride, vector)
        combine = {1: multiply_add, 2: dot_pairs, 4: dot_quads}[group]

        def advance(way: int, left: Dimension, right: Dimension) -> None:
            scalars: dict[int, Any] = {}
            columns: dict[int, Any] = {}
            for row, vector in cells if len(rows) >= tile.vectors else sorted(cells, key=lambda cell: cell[1]):
                if vector not in columns:
                    columns[vector] = [
                        panel.load((right * words + word) * tile.width + vector * lanes, lanes) for word in range(words)
                    ]
                if row not in scalars:
                    scalars[row] = [lift(rows[row].load(left * words + word), lanes=lanes) for word in range(words)]
                total, a, b = totals[way][row, vector], scalars[row], columns[vector]
                total.value = crossed(a, b, total.value) if tile.crosses else combine(a[0], b[0], total.value)

        for run in loops(depth.runs):
            left = sum(position * stride for position, stride in zip(run, depth.strides, strict=True)) // (
                group * words
            )
            right = flatten(run, depth.runs) * length
            for block in loop(length // unrolled):
                if ahead:
                    self._prefetch(panel, (right + block * unrolled) * words, unrolled * words, *ahead)
                for step in range(unrolled):
                    advance(step % ways, left + (block * unrolled + step) * depth.step, right + block * unrolled + step)
            for extra in loop(length % unrolled):
                position = length // unrolled * unrolled + extra
                advance(0, left + position * depth.step, right + position)
        for row, vector in cells:
            first, *others = (total[row, vector].value for total in totals)
            target.store(row * self.stride + vector * lanes, sum(others, first))

    def _prefetch(self, panel: Buffer, position: Dimension, steps: int, number: Dimension, tiles: Dimension) -> None:
        """Spreads the next panel's fetch evenly over this panel's arithmetic."""
        size, width = self.depth.size // pairing(self.locate(0).dtype), self.tile.width
        pace, line = let(ceil_divide(width, tiles)), CACHE_LINE // panel.dtype.itemsize
        for part in range(-(-steps * size_hint(pace, width // 2) // line)):
            panel.prefetch(size * width + (number * size + position) * pace + part * line)

    def finish_each(
        self,
        context: KernelContext,
        panels: Buffer,
        chosen: tuple[Dimension, Dimension],
        columns: Dimension,
        offset: Callable[[Dimension], Dimension],
        write: Writer | None = None,
    ) -> None:
        """Multiplies by the `chosen` panels, a first and a count, and writes the results that lie within `columns`.

        `offset` says where a row's results begin. They go to the `context`, unless there is another writer.
        """
        tile, dtype, machine, group = self.tile, product_dtype(panels.dtype), context.machine, pairing(panels.dtype)
        panel_size, total = ceil_divide(self.depth.size, group) * group * tile.width, ceil_divide(columns, tile.width)
        weight_bytes = size_hint(panel_size, 256 * tile.width) * size_hint(total, 16) * panels.dtype.itemsize
        streams = weight_bytes > machine.level2_bytes // 4 and self.tiles != 1
        results, line = local(dtype, (tile.rows + 1) * tile.width), CACHE_LINE // dtype.itemsize
        if corrections := self.corrections:
            for row in loop(self.rows):
                corrections[row] = row_correction(self.locate(row), self.depth.length, tile.lanes)
        initial = corrections and (lambda row, place, vector: corrections[row])
        # Weights that stay in the first cache let rows go outermost, which writes the result in order.
        rows_first = weight_bytes <= machine.level1_bytes * 3 // 4
        for outer, inner in loops((self.tiles, chosen[1]) if rows_first else (chosen[1], self.tiles)):
            number, step = (outer, inner) if rows_first else (inner, outer)
            panel = let(chosen[0] + step, total)
            height = tile_height(tile, self.rows, number)
            for row in loop(0 if rows_first or write else height):
                for last in range(tile.width - 1, -1, -line):
                    context.anticipate(offset(number * tile.rows + row) + panel * tile.width + last)
            self.into(results, panels + panel * panel_size, number, streams, initial)
            write_tile(
                context, tile, results, height, panel, columns, lambda row: offset(number * tile.rows + row), write
            )


def tile_height(tile: Tile, rows: Dimension, number: Dimension) -> Dimension:
    return tile.rows if rows % tile.rows == 0 else minimum(tile.rows, rows - number * tile.rows)


def room_for_corrections(machine: Machine, tile: Tile, rows: Dimension) -> Buffer | None:
    return scratch(np.int32, rows, machine.threads > 1) if tile.crosses else None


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
    """Passes `height` rows of a panel's results through the epilogue. `offset` says where each row begins."""
    for rows in context.groups(height, tile.rows, tile.width if _spans_registers(tile, columns) else tile.lanes):
        for place, column in panel_columns(tile, panel, columns):
            elements = [
                (offset(row) + column, results.load(row * tile.width + place, lanes_in(column))) for row in rows
            ]
            (write or context.write_all)(elements)


def _spans_registers(tile: Tile, columns: Dimension) -> bool:
    """Whether enough panels are full to be worth code of their own."""
    return tile.lanes > 1 and (columns % tile.width == 0 or size_hint(columns, 0) >= 4 * tile.width)


def lanes_in(column: Dimension) -> int:
    return used.lanes if (used := ramp_in(column)) else 1


def panel_columns(
    tile: Tile, panel: Dimension, columns: Dimension, wide: bool = True
) -> Iterator[tuple[Dimension, Dimension]]:
    """The vectors of a panel that hold real columns: each one's place in the panel, and its columns.

    A `wide` one spans several registers. Their instructions then alternate, which hides the latency of long chains.
    """
    lanes, whole, exact = tile.lanes, columns // tile.lanes, columns % tile.width == 0
    wide = wide and _spans_registers(tile, columns)
    with when(full := wide and (exact or below(panel, columns // tile.width))):
        if full is not False:
            yield 0, tile.across(panel * tile.width, columns)
    with otherwise():
        for vector in loop(
            0 if full is True else tile.vectors if exact else minimum(tile.vectors, whole - panel * tile.vectors)
        ):
            yield vector * lanes, ramp(panel * tile.width + vector * lanes, lanes, limit=columns)
    if (rest := columns % lanes) != 0:
        with when(all_of(below(0, rest), same(panel, whole // tile.vectors))):
            yield whole % tile.vectors * lanes, ramp(whole * lanes, lanes, let(rest, lanes), columns)
