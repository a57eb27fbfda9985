"""A microkernel for uint8 times constant int8 in 16-bit sums: twice the rate of 32-bit ones, on x86 without VNNI.

Two things could go wrong, and neither is left to chance:

- A pair of products saturates if its weights are large. Packing moves one of them to an extra step.
- A run of sums overflows. Sums wrap, so only the final one must fit, and that is at most the norm of the centred
  activations times the norm of the weights. Where this bound fails, the run is summed in 32 bits instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    across_lanes,
    at_least,
    constant,
    dot_pairs,
    emit,
    let,
    lift,
    loop,
    mark,
    otherwise,
    shuffle,
    when,
)
from fusewright.ir import Dimension, DType
from fusewright.ir.dimensions import ceil_divide, minimum
from fusewright.kernels.gemm.int16_sums_packing import Runs
from fusewright.kernels.gemm.microkernel import Block, Microkernel
from fusewright.kernels.gemm.tiles import Tile
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import size_hint
from fusewright.machine.variants import variant

INT16_SUMS = variant("int16_sums", "Sums products of bytes in 16 bits, wherever a bound proves that they fit.")
UNROLLED, LONGEST_UNROLLED = 2, 4

Cell = tuple[int, int]
"""A row of a tile, and a vector of its columns."""
Step = Callable[[Expression, Expression, Expression], Expression]


@dataclass(frozen=True)
class Int16Sums(Microkernel):
    """Computes `(a - zero) @ weights`. Its operands are the two arrays of `pack_bytes`, and then the zero point.

    Its room holds a tile of results, and then each tile's norms. LLVM would try to keep a local array of results in
    registers, which the 16-bit sums need.
    """

    runs: Runs
    panels_first = prepares_rows = True

    def room(self, rows: Dimension, depth: Dimension) -> Dimension:
        return (self.tile.rows + 1) * self.tile.width + ceil_divide(rows, self.tile.rows) * (depth // self.runs.depth)

    def _parts(self, block: Block) -> tuple[Buffer, Buffer, Expression, Dimension]:
        """The results, the norms, the zero point and the number of runs."""
        assert block.room
        zero = block.weights[2][()].to(np.int32) if self.runs.centred else constant(0, np.int32)
        return block.room, block.room + self.room(0, 0), zero, block.rows.depth.length // self.runs.depth

    def prepare(self, block: Block) -> None:
        """For each tile of rows and each run, finds the largest squared norm."""
        (_, norms, zero, count), rows, depth = self._parts(block), block.rows, self.runs.depth
        for number in loop(rows.tiles):
            first = number * self.tile.rows
            starts = [rows.locate(let(minimum(first + row, rows.rows - 1))) for row in range(self.tile.rows)]
            for run in loop(count):
                each_row = (_squared_norm(start + run * depth, depth, zero, self.tile.lanes) for start in starts)
                norms[number * count + run] = across_lanes(at_least, reduce(at_least, each_row))

    def multiply(self, block: Block, panel: Dimension, number: Dimension, dtype: DType) -> Buffer:
        (results, norms, zero, count), tile, runs = self._parts(block), self.tile, self.runs
        words, plan, run_size = block.panel(panel), block.panel(panel, 1), runs.lines * tile.width
        pace = let(ceil_divide(run_size, block.rows.tiles))
        for place, chosen in block.rows.row_groups(number):
            rows = [block.rows.locate(row).view(np.int32) for row in chosen]
            sums = _Sums(tile, runs, rows, words, zero, results + place * tile.width)
            lines = count * runs.lines
            sums.extra_steps(lines, plan + count, block.weights[0].shape[-2] - lines - runs.centred)
            for run in loop(count):
                for part in range(0, run_size // size_hint(block.rows.tiles, 5), CACHE_LINE // 4) or [0]:
                    block.panel(panel + 1).prefetch((number * count + run) * pace + part)
                with when(norms[number * count + run] <= plan[run]):
                    mark(INT16_SUMS)
                    sums.run_in_16_bits(run)
                with otherwise():
                    sums.run_in_32_bits(run)
        return results


def _int16_step(a: Expression, b: Expression, addend: Expression) -> Expression:
    """Adds neighbouring products of the uint8 in `a` and the int8 in `b` to int16 lanes. Each pair's sum must fit."""
    return emit("dot_byte_pairs", addend.dtype, addend.lanes, [a, b, addend])


def _int32_step(a: Expression, b: Expression, addend: Expression) -> Expression:
    return _widened(_int16_step(a, b, constant(0, np.int16, 2 * b.lanes)), addend)


def _widened(halves: Expression, addend: Expression) -> Expression:
    """Adds each column's two 16-bit sums to a 32-bit one."""
    return dot_pairs(halves.bits_as(np.int32), constant(0x10001, np.int32), addend)


class _Sums:
    """Multiplies a few rows by one panel, into `results`."""

    def __init__(
        self, tile: Tile, runs: Runs, rows: list[Buffer], words: Buffer, zero: Expression, results: Buffer
    ) -> None:
        self.tile, self.runs, self.rows, self.words, self.zero, self.results = tile, runs, rows, words, zero, results
        self.cells = [(row, vector) for row in range(len(rows)) for vector in range(tile.vectors)]

    def _place(self, cell: Cell) -> int:
        return cell[0] * self.tile.width + cell[1] * self.tile.lanes

    def _step(self, totals: dict[Cell, Variable], place: Dimension, line: Dimension, add: Step) -> None:
        weights = self.tile.line(self.words, line)
        for (row, vector), total in totals.items():
            total.value = add(lift(self.rows[row].load(place), lanes=self.tile.lanes), weights[vector], total.value)

    def extra_steps(self, line: Dimension, plan: Buffer, most: Dimension) -> None:
        """Starts the results. Each vector of columns has up to `most` steps of its own."""
        for vector, sums in enumerate(
            self.tile.line(self.words, line) if self.runs.centred else [None] * self.tile.vectors
        ):
            own, start = (
                plan + vector * (1 + most),
                constant(0, np.int32, self.tile.lanes) if sums is None else sums * -self.zero,
            )
            first, count = line + self.runs.centred, let(own[0].to(np.int64))
            steps = ((let(own[1 + step].to(np.int64)), first + step) for step in loop(count))
            self._int32_steps({(row, vector): start for row in range(len(self.rows))}, steps)

    def run_in_32_bits(self, run: Dimension) -> None:
        head, count = run * self.runs.lines, self.runs.steps
        starts = {cell: self.results.load(self._place(cell), self.tile.lanes) for cell in self.cells}
        if self.runs.centred:
            sums, both = self.tile.line(self.words, head), (-self.zero & 0xFFFF) * 0x10001
            starts = {cell: dot_pairs(sums[cell[1]], both, start) for cell, start in starts.items()}
        self._int32_steps(starts, ((run * count + step, head + self.runs.centred + step) for step in loop(count)))

    def _int32_steps(self, starts: dict[Cell, Expression], steps: Iterable[tuple[Dimension, Dimension]]) -> None:
        totals = {cell: Variable(start) for cell, start in starts.items()}
        for place, line in steps:
            self._step(totals, place, line, _int32_step)
        for cell, total in totals.items():
            self.results.store(self._place(cell), total.value)

    def run_in_16_bits(self, run: Dimension) -> None:
        head, count = run * self.runs.lines, self.runs.steps
        starts = [constant(0, np.int16, 2 * self.tile.lanes)] * self.tile.vectors
        if self.runs.centred:
            starts = [sums.bits_as(np.int16) * (-self.zero).to(np.int16) for sums in self.tile.line(self.words, head)]
        totals = {cell: Variable(starts[cell[1]]) for cell in self.cells}
        unrolled = UNROLLED if count > LONGEST_UNROLLED else count
        for block in loop(count // unrolled):
            for step in (block * unrolled + within for within in range(unrolled)):
                self._step(totals, run * count + step, head + self.runs.centred + step, _int16_step)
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
