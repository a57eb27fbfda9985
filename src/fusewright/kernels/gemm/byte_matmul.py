"""uint8 times constant int8 in 16-bit sums, at twice the rate of 32-bit ones, for machines without `dot_quads`.

Two things could go wrong, and neither is left to chance:

- A pair of products saturates if its weights are large. Packing moves one of them to an extra step.
- A run of sums overflows. Sums wrap, so only the final one must fit, and that is at most the norm of the centred
  activations times the norm of the weights. Where this bound fails, the run is summed in 32 bits instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    across_lanes,
    at_least,
    below,
    constant,
    dot_pairs,
    emit,
    let,
    lift,
    loop,
    loops,
    otherwise,
    scratch,
    shuffle,
    unflatten,
    when,
)
from fusewright.ir import Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.context import KernelContext, kernel, size_hint
from fusewright.kernels.conv.input_bands import Placement, copy_window
from fusewright.kernels.gemm.byte_packing import Runs
from fusewright.kernels.gemm.driver import product_cycles
from fusewright.kernels.gemm.microkernel import Tile, tile_height
from fusewright.kernels.gemm.tiles import line_of, write_rows
from fusewright.kernels.tasks import share, split, tasks_wanted
from fusewright.machine import CACHE_LINE

UNROLLED, LONGEST_UNROLLED = 2, 4
ROWS_WORTH_A_THREAD = 24

Rows = Callable[[Dimension, Dimension], Buffer]
"""Gives so many rows, from a first one, in memory."""
Cell = tuple[int, int]
"""A row of a tile, and a vector of its columns."""


@primitive
def byte_matmul(
    a: Value, zero: Value, panels: Value, plans: Value, *, columns: int, tile: Tile, runs: Runs
) -> TensorType:
    """`(a - zero) @ weights`, for a depth of whole runs."""
    return TensorType(np.dtype(np.int32), (*a.shape[:-1], columns))


@primitive
def byte_conv(
    x: Value,
    zero: Value,
    panels: Value,
    plans: Value,
    *,
    shape: Shape,
    placement: Placement,
    fill: int,
    tile: Tile,
    runs: Runs,
) -> TensorType:
    """`byte_matmul` with a row for each window of a channels-last image, whose padding holds `fill`."""
    return TensorType(np.dtype(np.int32), shape)


def _narrow_step(a: Expression, b: Expression, addend: Expression) -> Expression:
    """Adds neighbouring products of the uint8 in `a` and the int8 in `b` to int16 lanes. Each pair's sum must fit."""
    return emit("dot_byte_pairs", addend.dtype, addend.lanes, [a, b, addend])


def _wide_step(a: Expression, b: Expression, addend: Expression) -> Expression:
    return _widened(_narrow_step(a, b, constant(0, np.int16, 2 * b.lanes)), addend)


def _widened(halves: Expression, addend: Any) -> Expression:
    """Adds each column's two 16-bit sums to a 32-bit one."""
    return dot_pairs(halves.bits_as(np.int32), constant(0x10001, np.int32), addend)


class Panel:
    """Multiplies a few rows by one panel, into `results`."""

    def __init__(
        self, tile: Tile, runs: Runs, rows: list[Buffer], words: Buffer, zero: Expression, results: Buffer
    ) -> None:
        self.tile, self.runs, self.rows, self.words, self.zero, self.results = tile, runs, rows, words, zero, results
        self.cells = [(row, vector) for row in range(len(rows)) for vector in range(tile.vectors)]

    def _place(self, cell: Cell) -> int:
        return cell[0] * self.tile.width + cell[1] * self.tile.lanes

    def _step(self, totals: dict[Cell, Variable], place: Dimension, line: Dimension, add: Callable[..., Any]) -> None:
        weights = line_of(self.tile, self.words, line)
        for (row, vector), total in totals.items():
            total.value = add(lift(self.rows[row].load(place), lanes=self.tile.lanes), weights[vector], total.value)

    def extra_steps(self, line: Dimension, plan: Buffer, most: Dimension) -> None:
        """Starts the results. Each vector of columns has up to `most` steps of its own."""
        for vector, sums in enumerate(
            line_of(self.tile, self.words, line) if self.runs.centred else [None] * self.tile.vectors
        ):
            own, start = (
                plan + vector * (1 + most),
                constant(0, np.int32, self.tile.lanes) if sums is None else sums * -self.zero,
            )
            first, count = line + self.runs.centred, let(own[0].to(np.int64))
            steps = ((let(own[1 + step].to(np.int64)), first + step) for step in loop(count))
            self._wide_steps({(row, vector): start for row in range(len(self.rows))}, steps)

    def wide_run(self, run: Dimension) -> None:
        head, count = run * self.runs.lines, self.runs.steps
        starts = {cell: self.results.load(self._place(cell), self.tile.lanes) for cell in self.cells}
        if self.runs.centred:
            sums, both = line_of(self.tile, self.words, head), (-self.zero & 0xFFFF) * 0x10001
            starts = {cell: dot_pairs(sums[cell[1]], both, start) for cell, start in starts.items()}
        self._wide_steps(starts, ((run * count + step, head + self.runs.centred + step) for step in loop(count)))

    def _wide_steps(self, starts: dict[Cell, Expression], steps: Iterable[tuple[Dimension, Dimension]]) -> None:
        totals = {cell: Variable(start) for cell, start in starts.items()}
        for place, line in steps:
            self._step(totals, place, line, _wide_step)
        for cell, total in totals.items():
            self.results.store(self._place(cell), total.value)

    def narrow_run(self, run: Dimension) -> None:
        head, count = run * self.runs.lines, self.runs.steps
        starts = [constant(0, np.int16, 2 * self.tile.lanes)] * self.tile.vectors
        if self.runs.centred:
            starts = [
                sums.bits_as(np.int16) * (-self.zero).to(np.int16) for sums in line_of(self.tile, self.words, head)
            ]
        totals = {cell: Variable(starts[cell[1]]) for cell in self.cells}
        unrolled = UNROLLED if count > LONGEST_UNROLLED else count
        for block in loop(count // unrolled):
            for step in (block * unrolled + within for within in range(unrolled)):
                self._step(totals, run * count + step, head + self.runs.centred + step, _narrow_step)
        for cell, total in totals.items():
            place = self._place(cell)
            self.results.store(place, _widened(total.value, self.results.load(place, self.tile.lanes)))


def _squared_norm(run: Buffer, depth: int, zero: Expression, lanes: int) -> Expression:
    """Of a run's centred activations, in two lanes: one for each 16-bit sum."""
    total = constant(0, np.int32, lanes := min(lanes, depth // 2))
    for start in range(0, depth, 2 * lanes):
        centred = (run.load(start, 2 * lanes).to(np.int16) - zero.to(np.int16)).bits_as(np.int32)
        total = dot_pairs(centred, centred, total)
    while (half := total.lanes // 2) > 1:
        total = shuffle(total, range(half)) + shuffle(total, range(half, 2 * half))
    return total


def _store_norms(
    tile: Tile, a: Buffer, rows: Dimension, count: Dimension, depth: int, zero: Expression, norms: Buffer
) -> None:
    """For each tile of rows and each of `count` runs, the largest squared norm."""
    for number in loop(ceil_divide(rows, tile.rows)):
        starts = [let(minimum(number * tile.rows + row, rows - 1) * count) for row in range(tile.rows)]
        for run in loop(count):
            each_row = (_squared_norm(a + (start + run) * depth, depth, zero, tile.lanes) for start in starts)
            norms[number * count + run] = across_lanes(at_least, reduce(at_least, each_row))


@kernel(byte_matmul, in_memory=[0, 2, 3], flops=lambda node: 2 * node.output.size * node.inputs[0].shape[-1])
def multiply(context: KernelContext, *, columns: int, tile: Tile, runs: Runs) -> None:
    a = context.inputs[0]
    _multiply(context, tile, runs, a.shape[-1], lambda most: lambda first, count: a.memory + first * a.shape[-1])


def _window_size(node: Node) -> Any:
    return product(node.attributes["placement"].window) * node.inputs[0].shape[-1]


@kernel(byte_conv, in_memory=[2, 3], flops=lambda node: 2 * node.output.size * _window_size(node))
def convolve(context: KernelContext, *, shape: Shape, placement: Placement, fill: int, tile: Tile, runs: Runs) -> None:
    x, depth, windows = context.inputs[0], ceil_divide(_window_size(context.node), runs.depth) * runs.depth, shape[:-1]

    def unfolding(most: Dimension) -> Rows:
        room = scratch(x.dtype, most * depth, context.machine.threads > 1)

        def unfold(first: Dimension, count: Dimension) -> Buffer:
            for row in loop(count):
                image, *at = map(let, unflatten(let(first + row, product(windows)), windows), windows)
                corner = tuple(
                    place * step - low for place, step, low in zip(at, placement.strides, placement.low, strict=True)
                )
                copy_window(
                    context.machine, x, image, corner, placement.window, placement.dilations, fill, room + row * depth
                )
                for rest in loop(depth - _window_size(context.node)):
                    room[(row + 1) * depth - 1 - rest] = fill
            return room

        return unfold

    _multiply(context, tile, runs, depth, unfolding)


def _multiply(context: KernelContext, tile: Tile, runs: Runs, depth: Any, prepare: Callable[[Dimension], Rows]) -> None:
    """`prepare` is given the most rows that a task takes."""
    (_, zero, panels, plans), machine = context.inputs, context.machine
    rows, columns = product(context.shape[:-1]), context.shape[-1]
    zero = zero[()].to(np.int32) if runs.centred else constant(0, np.int32)
    run_count, panel_size, run_size = depth // runs.depth, panels.shape[1] * tile.width, runs.lines * tile.width
    cycles, most = (
        product_cycles(tile, rows, depth // 4, columns),
        max(machine.level2_bytes // 3 // depth, 8 * tile.rows),
    )
    # Byte weights are cheap to read, and rows that stay with their thread need not move between caches.
    if size_hint(rows, 64) >= ROWS_WORTH_A_THREAD * machine.threads:
        wanted = minimum(tasks_wanted(machine, cycles, each=1), maximum(rows // ROWS_WORTH_A_THREAD, 1))
        row_parts = split(rows, 2, wanted, most, machine.threads)
    else:
        row_parts = split(rows, 2, 1, most)
    panel_parts = split(panels.shape[0], 1, tasks_wanted(machine, cycles, row_parts.parts, 1))
    norms = scratch(np.int32, ceil_divide(row_parts.largest, tile.rows) * run_count, machine.threads > 1)
    rows_from = prepare(row_parts.largest)
    # LLVM would try to keep a local array in registers, which the 16-bit sums need.
    results = scratch(np.int32, (tile.rows + 1) * tile.width, machine.threads > 1)
    for (first_panel, count), (first, height) in share(machine, cycles, panel_parts, row_parts, moved=rows * depth):
        own, tiles = rows_from(first, height), let(ceil_divide(height, tile.rows))
        _store_norms(tile, own, height, run_count, runs.depth, zero, norms)
        pace = let(ceil_divide(run_size, tiles))
        for step, number in loops((count, tiles)):
            panel = let(first_panel + step, panels.shape[0])
            words, plan = panels.memory + panel * panel_size, plans.memory + panel * plans.shape[1]
            for place, chosen in _row_groups(tile, height, number):
                located = [(own + row * depth).view(np.int32) for row in chosen]
                sums = Panel(tile, runs, located, words, zero, results + place * tile.width)
                sums.extra_steps(
                    run_count * runs.lines, plan + run_count, panels.shape[1] - run_count * runs.lines - runs.centred
                )
                for run in loop(run_count):
                    for part in range(0, run_size // size_hint(tiles, 5), CACHE_LINE // 4) or [0]:
                        words.prefetch(panel_size + (number * run_count + run) * pace + part)  # The next panel.
                    with when(norms[number * run_count + run] <= plan[run]):
                        sums.narrow_run(run)
                    with otherwise():
                        sums.wide_run(run)
            write_rows(context, tile, results, first + number * tile.rows, tile_height(tile, height, number), panel)


def _row_groups(tile: Tile, rows: Dimension, number: Dimension) -> Iterable[tuple[Dimension, list[Dimension]]]:
    """The rows of tile `number` that go through the registers together, with the place of the first in the tile."""
    first, rest = number * tile.rows, rows % tile.rows
    with when(whole := rest == 0 or below(number, rows // tile.rows)):
        if whole is not False:
            yield 0, [first + row for row in range(tile.rows)]
    with otherwise():
        if not isinstance(rest, int):
            for pair in loop(ceil_divide(rows - first, 2)):
                yield 2 * pair, [first + 2 * pair, minimum(first + 2 * pair + 1, rows - 1)]
        elif rest:
            yield 0, [rows - rest + row for row in range(rest)]
