"""uint8 times constant int8 in 16-bit sums, at twice the rate of 32-bit ones, for machines without `dot_quads`.

Two things could go wrong, and neither is left to chance:

- A pair of products saturates if its weights are large. Packing moves one of them to an extra step.
- A run of sums overflows. Sums wrap, so only the final one must fit, and that is at most the norm of the centred
  activations times the norm of the weights. Where this bound fails, the run is summed in 32 bits instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir import Array, Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.dot import Tile
from fusewright.kernels.language import (
    Buffer,
    Expression,
    Variable,
    at_least,
    below,
    constant,
    dot_pairs,
    emit,
    let,
    lift,
    local,
    loop,
    loops,
    otherwise,
    scratch,
    shuffle,
    when,
)
from fusewright.kernels.machine import CACHE_LINE
from fusewright.kernels.matmul import product_cycles
from fusewright.kernels.quantised.tiles import line_of, tile_height, write_tile
from fusewright.kernels.splitting import share, split, tasks_wanted
from fusewright.kernels.work import Work, kernel, typical

STEPS = 16
"""The steps in a run. Each takes four bytes of the depth: a pair for each of a column's two 16-bit sums."""
RUN = 4 * STEPS
LARGEST_SUM = 2**15 - 1
UNROLLED = 2
ROWS_WORTH_A_THREAD = 24


class Packed(NamedTuple):
    panels: Array
    """int32 of [panels, words, tile width]. Each run, and then the extra steps, is headed by the sum of its weights."""
    plans: Array
    """For each panel: the largest squared norm that each run allows, the number of extra steps, and their places."""


def pack_bytes(weights: Array, width: int, most_extra: float) -> Packed | None:
    """Packs int8 of [depth, columns], unless more than a share of the steps would need an extra one."""
    weights = np.pad(weights, ((0, -len(weights) % RUN), (0, -weights.shape[1] % width)))
    runs, count = len(weights) // RUN, weights.shape[1] // width
    # [panel, step, column, which sum, which of the pair]
    pairs = weights.reshape(-1, 2, 2, count, width).transpose(3, 0, 4, 1, 2).copy()
    saturates = np.abs(pairs[..., 0].astype(np.int16) + pairs[..., 1]) > LARGEST_SUM // 255
    needed = saturates.reshape(count, runs * STEPS, -1).any(-1)
    if needed.mean() > most_extra:
        return None
    places = np.argsort(~needed, kind="stable")[:, : needed.sum(1).max()]
    chosen = np.arange(count)[:, None], places
    extra = np.zeros_like(pairs[chosen])
    extra[..., 1] = pairs[chosen][..., 1] * saturates[chosen]
    pairs[chosen] -= extra
    by_run = pairs.reshape(count, runs, STEPS, width, 2, 2)
    sums, squares = (_run_sums(item) for item in (by_run, np.square(by_run, dtype=np.int16)))
    limits = LARGEST_SUM**2 // np.maximum(squares.max((2, 3)), 1)
    heads = sums.astype(np.int16).view(np.int32).reshape(count, runs, 1, width)
    main = np.concatenate([heads, by_run.reshape(count, runs, STEPS, -1).view(np.int32)], 2)
    ending = extra.sum((1, 3, 4), np.int32)[:, None], extra.reshape(count, places.shape[1], 4 * width).view(np.int32)
    return Packed(
        np.concatenate([main.reshape(count, -1, width), *ending], 1),
        np.column_stack([limits, needed.sum(1), places]).astype(np.int32),
    )


def _run_sums(by_run: Array) -> Array:
    sums = by_run.sum(2, np.int32)
    return sums[..., 0] + sums[..., 1]


@primitive
def byte_matmul(a: Value, zero: Value, panels: Value, plans: Value, *, columns: int, tile: Tile) -> TensorType:
    """`(a - zero) @ weights`, for a depth that is a multiple of RUN."""
    return TensorType(np.dtype(np.int32), (*a.shape[:-1], columns))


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

    def __init__(self, tile: Tile, rows: list[Buffer], words: Buffer, zero: Expression, results: Buffer) -> None:
        self.tile, self.rows, self.words, self.zero, self.results = tile, rows, words, zero, results
        self.cells = [(row, vector) for row in range(len(rows)) for vector in range(tile.vectors)]

    def _places(self) -> list[int]:
        return [row * self.tile.width + vector * self.tile.lanes for row, vector in self.cells]

    def _step(self, totals: list[Variable], place: Dimension, line: Dimension, add: Callable[..., Any]) -> None:
        weights = line_of(self.tile, self.words, line)
        for (row, vector), total in zip(self.cells, totals, strict=True):
            total.value = add(lift(self.rows[row].load(place), lanes=self.tile.lanes), weights[vector], total.value)

    def extra_steps(self, line: Dimension, plan: Buffer) -> None:
        """Starts the results."""
        starts = [sums * -self.zero for sums in line_of(self.tile, self.words, line)]
        steps = ((let(plan[1 + step].to(np.int64)), line + 1 + step) for step in loop(let(plan[0].to(np.int64))))
        self._wide_steps([starts[vector] for _, vector in self.cells], steps)

    def wide_run(self, run: Dimension) -> None:
        head, both = run * (STEPS + 1), (-self.zero & 0xFFFF) * 0x10001
        sums, lanes = line_of(self.tile, self.words, head), self.tile.lanes
        places = zip(self.cells, self._places(), strict=True)
        starts = [dot_pairs(sums[vector], both, self.results.load(place, lanes)) for (_, vector), place in places]
        self._wide_steps(starts, ((run * STEPS + step, head + 1 + step) for step in loop(STEPS)))

    def _wide_steps(self, starts: list[Expression], steps: Iterable[tuple[Dimension, Dimension]]) -> None:
        totals = [Variable(start) for start in starts]
        for place, line in steps:
            self._step(totals, place, line, _wide_step)
        for place, total in zip(self._places(), totals, strict=True):
            self.results.store(place, total.value)

    def narrow_run(self, run: Dimension) -> None:
        head = run * (STEPS + 1)
        starts = [sums.bits_as(np.int16) * (-self.zero).to(np.int16) for sums in line_of(self.tile, self.words, head)]
        totals = [Variable(starts[vector]) for _, vector in self.cells]
        for block in loop(STEPS // UNROLLED):
            for step in (block * UNROLLED + within for within in range(UNROLLED)):
                self._step(totals, run * STEPS + step, head + 1 + step, _narrow_step)
        for place, total in zip(self._places(), totals, strict=True):
            self.results.store(place, _widened(total.value, self.results.load(place, self.tile.lanes)))


def _squared_norm(run: Buffer, zero: Expression, lanes: int) -> Expression:
    """Of a run's centred activations, in two lanes: one for each 16-bit sum."""
    total = constant(0, np.int32, lanes)
    for start in range(0, RUN, 2 * lanes):
        centred = (run.load(start, 2 * lanes).to(np.int16) - zero.to(np.int16)).bits_as(np.int32)
        total = dot_pairs(centred, centred, total)
    while (half := total.lanes // 2) > 1:
        total = shuffle(total, range(half)) + shuffle(total, range(half, 2 * half))
    return total


def _store_norms(tile: Tile, a: Buffer, rows: Dimension, runs: Dimension, zero: Expression, norms: Buffer) -> None:
    """For each tile of rows and each run, the largest squared norm."""
    for number, run in loops((ceil_divide(rows, tile.rows), runs)):
        largest = Variable(0, np.int32, 2)
        for row in loop(tile_height(tile, rows, number)):
            start = a + ((number * tile.rows + row) * runs + run) * RUN
            largest.value = at_least(largest.value, _squared_norm(start, zero, tile.lanes))
        norms[number * runs + run] = at_least(largest.value.lane(0), largest.value.lane(1))


@kernel(byte_matmul, in_memory=[0, 2, 3], flops=lambda node: 2 * node.output.size * node.inputs[0].shape[-1])
def multiply(work: Work, *, columns: int, tile: Tile) -> None:
    (a, zero, panels, plans), machine = work.inputs, work.machine
    rows, depth, zero = product(a.shape[:-1]), a.shape[-1], zero[()].to(np.int32)
    runs, panel_size, run_size = depth // RUN, panels.shape[1] * tile.width, (STEPS + 1) * tile.width
    cycles, most = (
        product_cycles(tile, rows, depth // 4, columns),
        max(machine.level2_bytes // 3 // depth, 8 * tile.rows),
    )
    # Byte weights are cheap to read, and rows that stay with their thread need not move between caches.
    if typical(rows, 64) >= ROWS_WORTH_A_THREAD * machine.threads:
        wanted = minimum(tasks_wanted(machine, cycles, each=1), maximum(rows // ROWS_WORTH_A_THREAD, 1))
        row_parts = split(rows, 2, wanted, most, machine.threads)
    else:
        row_parts = split(rows, 2, 1, most)
    panel_parts = split(panels.shape[0], 1, tasks_wanted(machine, cycles, row_parts.parts, 1))
    norms = scratch(np.int32, ceil_divide(row_parts.largest, tile.rows) * runs, machine.threads)
    for (first_panel, count), (first, height) in share(machine, cycles, panel_parts, row_parts, moved=rows * depth):
        own, tiles = a.memory + first * depth, let(ceil_divide(height, tile.rows))
        _store_norms(tile, own, height, runs, zero, norms)
        results, pace = local(np.int32, (tile.rows + 1) * tile.width), let(ceil_divide(run_size, tiles))
        for step, number in loops((count, tiles)):
            panel = let(first_panel + step, panels.shape[0])
            words, plan = panels.memory + panel * panel_size, plans.memory + panel * plans.shape[1]
            for place, chosen in _row_groups(tile, height, number):
                located = [(own + row * depth).view(np.int32) for row in chosen]
                sums = Panel(tile, located, words, zero, results + place * tile.width)
                sums.extra_steps(runs * (STEPS + 1), plan + runs)
                for run in loop(runs):
                    for part in range(0, run_size // typical(tiles, 5), CACHE_LINE // 4):
                        words.prefetch(panel_size + (number * runs + run) * pace + part)  # The next panel.
                    with when(norms[number * runs + run] <= plan[run]):
                        sums.narrow_run(run)
                    with otherwise():
                        sums.wide_run(run)
            write_tile(work, tile, results, first + number * tile.rows, tile_height(tile, height, number), panel)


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
