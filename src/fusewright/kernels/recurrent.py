"""The time loop of a recurrent layer. The cell is the epilogue of the product with the hidden weights."""

from __future__ import annotations

from typing import Any

from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import maximum
from fusewright.kernels.dot import Depth, Product, Tile, lanes_in, panel_columns
from fusewright.kernels.fusion import evaluate
from fusewright.kernels.language import Expression, flatten, let, loop, loops, scratch, vectors
from fusewright.kernels.matmul import product_cycles
from fusewright.kernels.splitting import each, share, split, tasks_wanted
from fusewright.kernels.work import Work, kernel
from fusewright.ops.recurrent import Cell


@primitive
def time_loop(
    inputs: Value,
    panels: Value,
    bias: Value,
    first_hidden: Value,
    first_memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    cells: tuple[Cell, ...],
    tile: Tile,
) -> tuple[TensorType, ...]:
    """The results of `recurrent`, for cells that are alike but for their direction.

    `inputs` is [time, batch, directions, gates, width], after the input weights. `panels` is [directions, panels,
    gates, width, tile width], the hidden `bias` [directions, gates, width] and `peepholes` [directions, 3, width].
    """
    time, batch, directions, _, width = inputs.shape
    return TensorType(inputs.dtype, (time, batch, directions * width)), *[first_hidden.tensor] * (
        1 + bool(first_memory)
    )


@kernel(time_loop, in_memory=[1], epilogue=False, flops=lambda node: 2 * node.inputs[0].size * node.inputs[0].shape[-1])
def run_steps(work: Work, *, cells: tuple[Cell, ...], tile: Tile) -> None:
    inputs, panels, bias, first_hidden, first_memory, peepholes = work.inputs
    sequence, last_hidden, *memories = work.outputs
    machine, (time, batch, directions, gates, width), count = work.machine, inputs.shape, panels.shape[1]
    states, gate_size = first_hidden.shape, (batch + tile.rows) * tile.width
    # Steps read one half of `hidden` and write the other.
    hidden, products = (
        scratch(inputs.dtype, 2 * first_hidden.value.size),
        scratch(inputs.dtype, gates * gate_size, machine.threads),
    )

    def half(step: Dimension) -> Any:
        return hidden + let(step % 2) * first_hidden.value.size

    for target, source in zip((hidden, *memories), (first_hidden, first_memory), strict=False):
        for at in loops(states[:2]):
            for unit in vectors(width, machine.lanes):
                target[flatten((*at, unit), states)] = source[(*at, unit)]

    def advance(now: Dimension, step: Dimension, direction: Dimension, panel: Dimension) -> None:
        rows = Product(tile, batch, lambda row: half(step) + flatten((direction, row, 0), states), Depth(width))
        for gate, number in loops((gates, rows.tiles)):
            weights = panels.memory + flatten((direction, panel, gate, 0, 0), panels.shape)
            rows.into(products + gate * gate_size + number * tile.rows * tile.width, weights, number)
        for row in loop(batch):
            for place, unit in panel_columns(tile, panel, width):
                here, state = products + row * tile.width + place, flatten((direction, row, unit), states)
                operands: list[list[Expression]] = [
                    [inputs[now, row, direction, gate, unit] for gate in range(gates)],
                    [
                        here.load(gate * gate_size, lanes_in(unit)) + bias[direction, gate, unit]
                        for gate in range(gates)
                    ],
                    [buffer[state] for buffer in (half(step), *memories)],
                    [peepholes[direction, gate, unit] for gate in range(3 if peepholes else 0)],
                ]
                results = advance_cell(cells[0], inputs.value, operands)
                for buffer, result in zip((half(step + 1), *memories), results, strict=True):
                    buffer[state] = result
                sequence[flatten((now, row, direction, unit), (time, batch, directions, width))] = results[0]

    cycles = directions * gates * product_cycles(tile, batch, width, width)
    # Each thread gets the same panels at every step. Going back and forth finds the latest still in its cache.
    parts = split(count, 1, tasks_wanted(machine, cycles, directions, 1))
    for step in loop(time):
        for (direction, _), (first, size) in share(machine, cycles, each(directions), parts, moved=4 * batch * width):
            backwards = direction if directions == 2 else int(cells[0].reverse)
            now = let(step + backwards * (time - 1 - 2 * step), maximum(time, 1))
            for turn in loop(size):
                advance(now, step, direction, let(first + turn + step % 2 * (size - 1 - 2 * turn), count))
    for offset in vectors(first_hidden.value.size, machine.lanes):
        last_hidden[offset] = half(time)[offset]


def advance_cell(cell: Cell, like: Value, groups: list[list[Expression]]) -> list[Expression]:
    def regrouped(*values: Value) -> list[Value]:
        remaining = iter(values)
        return cell.advance(*([next(remaining) for _ in group] for group in groups))

    operands = [operand for group in groups for operand in group]
    return evaluate(regrouped, [like] * len(operands), operands)
