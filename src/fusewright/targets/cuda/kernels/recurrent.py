"""The time loop of a recurrent layer. The cell is the epilogue of the product with the hidden weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fusewright.codegen.language import Expression, Variable, below, choose, flatten, lift, loop, same, select, when
from fusewright.codegen.triton.tiles import COLUMNS, ROWS, Lanes, guarded, lanes, tile_size
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import at_most, ceil_divide, maximum
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.recurrent import advance_cell
from fusewright.ops.recurrent import Cell
from fusewright.targets.cuda.kernels.context import KernelContext, kernel
from fusewright.targets.cuda.kernels.products import SMALLEST_SIDE, Tile, multiply

WIDEST_IN_REGISTERS = 64

StateReader = Callable[[int, Lanes], Expression]
"""Reads some units of the hidden state (0) or the memory (1), as they were before the step."""


@primitive
def time_steps(
    inputs: Value,
    weights: Value,
    bias: Value | None,
    lengths: Value | None,
    peepholes: Value | None,
    *first: Value,
    cells: tuple[Cell, ...],
) -> tuple[TensorType, ...]:
    """The results of `recurrent`, and then room for each state of two consecutive steps.

    `inputs` is [time, batch, directions, gates, width], after the input weights. `weights` is [directions, gates,
    width, width] and multiplies from the right. The hidden `bias` and `peepholes` are [directions, gates, width].
    """
    time, batch, directions, _, width = inputs.shape
    state = TensorType(inputs.dtype, (directions, batch, width))
    room = TensorType(inputs.dtype, (2, len(first), *state.shape))
    return TensorType(inputs.dtype, (time, batch, directions * width)), *[state] * len(first), room


time_steps.required_inputs = 2


class Layer:
    """A program's part of a layer: some units of some rows of the batch, in one direction."""

    def __init__(self, context: KernelContext, cells: Sequence[Cell], units: int) -> None:
        self.context, self.cells = context, cells
        self.inputs, self.weights, self.bias, self.lengths, self.peepholes, *self.first = context.inputs
        self.time, batch, directions, self.gates, self.width = self.inputs.shape
        self.direction, row, column = context.grid.spread(
            directions, ceil_divide(batch, SMALLEST_SIDE), ceil_divide(self.width, units)
        )
        self.rows, self.units = lanes(row, SMALLEST_SIDE, batch, ROWS), lanes(column, units, self.width, COLUMNS)
        self.step = WIDEST_IN_REGISTERS if self.inputs.dtype == np.float32 else max(units, SMALLEST_SIDE)

    def offset(self, units: Lanes) -> Dimension:
        return flatten((self.direction, self.rows.at, units.at), self.context.node.outputs[1].shape)

    def read_first(self, state: int, units: Lanes) -> Expression:
        return self.first[state][self.direction, self.rows.at, units.at]

    def _products(self, gates: Sequence[int], units: Lanes, left: Callable[[Lanes], Expression]) -> list[Expression]:
        rights = [lambda depth, gate=gate: self.weights[self.direction, gate, depth, units.at] for gate in gates]
        totals = multiply(self.context, Tile(self.rows, units, self.step), self.width, left, *rights)
        pairs = zip(gates, totals, strict=True)
        return [total + self.bias[self.direction, gate, units.at] if self.bias else total for gate, total in pairs]

    def _by_direction(self, compute: Callable[[Cell], list[Expression]]) -> list[Expression]:
        """Directions may differ in their activations. Where they do not, both sides are one expression."""
        pairs = zip(compute(self.cells[0]), compute(self.cells[-1]), strict=True)
        return [first if first is last else select(same(self.direction, 0), first, last) for first, last in pairs]

    def advance(self, step: Dimension, read: StateReader) -> list[Expression]:
        """Writes one step of the sequence, and returns the states after it."""
        backwards = self.direction if len(self.cells) == 2 else int(self.cells[0].reverse)
        exists = below(step, self.time)
        now = guarded(step + backwards * (self.time - 1 - 2 * step), exists, self.time)
        units, like, resets_first = self.units, self.inputs.value, self.cells[0].resets_first

        def inputs(gate: int, units: Lanes) -> Expression:
            return self.inputs[now, self.rows.at, self.direction, gate, units.at]

        def reset_hidden(units: Lanes) -> Expression:
            """Each program computes the whole reset gate, since it cannot wait for the others' parts."""
            operands = [inputs(1, units), *self._products([1], units, partial(read, 0)), read(0, units)]
            return self._by_direction(
                lambda cell: evaluate(lambda x, y, h: [cell.reset_hidden([x, x], [y, y], h)], [like] * 3, operands)
            )[0]

        products = self._products(range(self.gates - resets_first), units, partial(read, 0))
        products += self._products([2], units, reset_hidden) if resets_first else []
        old = [read(state, units) for state in range(len(self.first))]
        peepholes = [self.peepholes[self.direction, gate, units.at] for gate in range(3 if self.peepholes else 0)]
        operands = [[inputs(gate, units) for gate in range(self.gates)], products, old, peepholes]
        new = self._by_direction(lambda cell: advance_cell(cell, like, operands))
        running = (self.lengths[(self.rows.at,)] > now) & exists if self.lengths else exists
        with when(exists):
            offset = flatten((now, self.rows.at, self.direction * self.width + units.at), self.context.shape)
            self.context.outputs[0][offset] = select(running, new[0], lift(0, new[0].dtype))
        return [select(running, *pair) for pair in zip(new, old, strict=True)]

    def write_last(self, states: Sequence[Expression]) -> None:
        is_empty = self.lengths[(self.rows.at,)].equals(0) if self.lengths else False
        for target, state in zip(self.context.outputs[1:], states, strict=False):
            target[self.offset(self.units)] = select(is_empty, lift(0, state.dtype), state)


@kernel(time_steps, read_once=(), epilogue=False)
def run_layer(context: KernelContext, *, cells: tuple[Cell, ...]) -> None:
    width = context.inputs[0].shape[-1]
    if at_most(width, WIDEST_IN_REGISTERS if context.node.output.dtype == np.float32 else SMALLEST_SIDE):
        _loop_in_registers(Layer(context, cells, tile_size(width, WIDEST_IN_REGISTERS, SMALLEST_SIDE)))
    else:
        _launch_each_step(Layer(context, cells, SMALLEST_SIDE))


def _loop_in_registers(layer: Layer) -> None:
    """One program holds all the units, so it can run all the steps."""
    states = [Variable(layer.read_first(state, layer.units)) for state in range(len(layer.first))]
    # A loop that is certain to run lets the weights be loaded before it.
    for step in loop(maximum(layer.time, 1)):
        for state, new in zip(states, layer.advance(step, lambda state, units: states[state].value), strict=True):
            state.value = new
    layer.write_last([state.value for state in states])


def _launch_each_step(layer: Layer) -> None:
    """Programs share the units, and a launch is how they wait for each other. Steps take turns in the room's halves."""
    step, room = layer.context.grid.repeat(maximum(layer.time, 1)), layer.context.outputs[-1]

    def place(step: Dimension, state: int, units: Lanes) -> Dimension:
        return (step % 2 * len(layer.first) + state) * layer.context.node.outputs[1].size + layer.offset(units)

    def read(state: int, units: Lanes) -> Expression:
        first = partial(layer.read_first, state, units)
        return choose(same(step, 0), first, lambda: room[place(step, state, units)], room.dtype)

    states = layer.advance(step, read)
    for state, new in enumerate(states):
        room[place(step + 1, state, layer.units)] = new
    with when(below(layer.time - 2, step)):
        layer.write_last(states)
