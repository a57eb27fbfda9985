"""The time loop of a recurrent layer. The cell is the epilogue of the product with the hidden weights."""

from __future__ import annotations

from typing import Any

from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import maximum, minimum
from fusewright.kernels.dot import Depth, Product, Tile, lanes_in, panel_columns
from fusewright.kernels.fusion import evaluate
from fusewright.kernels.language import Expression, flatten, let, loop, loops, same, scratch, vectors, when
from fusewright.kernels.machine import CACHE_LINE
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
    from_zero: bool,
) -> tuple[TensorType, ...]:
    """The results of `recurrent`, for cells that are alike but for their direction.

    `inputs` is [time, batch, directions, gates, width], after the input weights. `panels` is [directions, panels,
    gates, width, tile width], the hidden `bias` [directions, gates, width] and `peepholes` [directions, 3, width].
    `from_zero` promises that the first step's products are zero.
    """
    time, batch, directions, _, width = inputs.shape
    return TensorType(inputs.dtype, (time, batch, directions * width)), *[first_hidden.tensor] * (
        1 + bool(first_memory)
    )


@kernel(time_loop, in_memory=[1], epilogue=False, flops=lambda node: 2 * node.inputs[0].size * node.inputs[0].shape[-1])
def run_steps(work: Work, *, cells: tuple[Cell, ...], tile: Tile, from_zero: bool) -> None:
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
        # Another core may hold these, and they have the time of the product to arrive.
        for row, line in loops((batch, -(-tile.width * inputs.dtype.itemsize // CACHE_LINE))):
            unit = panel * tile.width + line * (CACHE_LINE // inputs.dtype.itemsize)
            half(step + 1).prefetch(flatten((direction, row, unit), states), write=True)
            sequence.prefetch(flatten((now, row, direction, unit), (time, batch, directions, width)), write=True)
            for each_gate in range(gates if inputs.strides() else 0):
                inputs.locate((now, row, direction, each_gate, unit)).prefetch(0)
        with when(from_zero and same(step, 0)):
            for offset in vectors(gates * gate_size, machine.lanes):
                products[offset] = 0.0
        for gate, number in loops((gates * minimum(step, 1) if from_zero else gates, rows.tiles)):
            weights = panels.memory + flatten((direction, panel, gate, 0, 0), panels.shape)
            rows.into(
                products + gate * gate_size + number * tile.rows * tile.width,
                weights,
                number,
            )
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

    def advance_all(step: Dimension, direction: Dimension, first: Dimension, size: Dimension) -> None:
        backwards = direction if directions == 2 else int(cells[0].reverse)
        now = let(step + backwards * (time - 1 - 2 * step), maximum(time, 1))
        line = CACHE_LINE // inputs.dtype.itemsize
        for offset in loop(batch * width // line):
            half(step).prefetch(direction * batch * width + offset * line)
        for turn in loop(size):
            advance(now, step, direction, let(first + turn + step % 2 * (size - 1 - 2 * turn), count))

    if machine.threads <= int(directions):  # No thread needs another's results.
        for ((direction, _),) in share(machine, time * cycles, each(directions)):
            for step in loop(time):
                advance_all(step, direction, 0, count)
    else:
        for step in loop(time):
            for (direction, _), chosen in share(machine, cycles, each(directions), parts, moved=4 * batch * width):
                advance_all(step, direction, *chosen)
    for offset in vectors(first_hidden.value.size, machine.lanes):
        last_hidden[offset] = half(time)[offset]


def advance_cell(cell: Cell, like: Value, groups: list[list[Expression]]) -> list[Expression]:
    def regrouped(*values: Value) -> list[Value]:
        remaining = iter(values)
        return cell.advance(*([next(remaining) for _ in group] for group in groups))

    operands = [operand for group in groups for operand in group]
    return evaluate(regrouped, [like] * len(operands), operands)
