"""The time loop of a recurrent layer. The cell is the epilogue of the product with the hidden weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fusewright.codegen.language import (
    Expression,
    Variable,
    all_of,
    below,
    choose,
    flatten,
    lift,
    loop,
    same,
    select,
    when,
)
from fusewright.codegen.triton.tiles import guarded, tile_size, transposed
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.recurrent import advance_cell
from fusewright.ops.recurrent import Cell
from fusewright.targets.cuda.kernels.context import KernelContext, kernel
from fusewright.targets.cuda.kernels.products import Left, Tile, multiply, unpacked
from fusewright.targets.cuda.kernels.tiling import Tiling, recurrent_tiling

REGISTER_BYTES = 128 << 10
"""Half of a multiprocessor's registers. Hidden weights that fit stay there for the whole sequence."""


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
    """The results of `recurrent`, and then room for two values of each state and one of the reset hidden state.

    `inputs` is [time, batch, directions, gates, width], after the input weights. `weights` is [directions, gates,
    units, width]. The hidden `bias` and `peepholes` are [directions, gates, width].
    """
    time, batch, directions, _, width = inputs.shape
    state = TensorType(inputs.dtype, (directions, batch, width))
    room = TensorType(inputs.dtype, (2 * len(first) + 1, *state.shape))
    return TensorType(inputs.dtype, (time, batch, directions * width)), *[state] * len(first), room


time_steps.required_inputs = 2


class Layer:
    """A program's part of a layer: some units of some rows of the batch, in one direction."""

    def __init__(self, context: KernelContext, cells: Sequence[Cell], tiling: Tiling) -> None:
        self.context, self.cells, grid = context, cells, context.grid
        self.inputs, self.weights, self.bias, self.lengths, self.peepholes, *self.first = context.inputs
        self.time, batch, directions, self.gates, self.width = self.inputs.shape
        grid.warps, grid.stages = tiling.warps, tiling.stages
        self.direction, row, column = grid.spread(
            directions, ceil_divide(batch, tiling.rows), ceil_divide(self.width, tiling.columns)
        )
        self.tile = Tile.at(tiling, row, column, (batch, self.width))
        self.row, self.unit = self.tile.rows.at, self.tile.columns.at

    def offset(self, row: Dimension, unit: Dimension) -> Dimension:
        return flatten((self.direction, row, unit), self.context.node.outputs[1].shape)

    def _products(self, gates: Sequence[int], left: Left) -> list[Expression]:
        def read(gate: int, place: Dimension) -> Expression:
            return self.weights[self.direction, gate, self.unit, place]

        rights = [unpacked(self.tile.tiling, partial(read, gate)) for gate in gates]
        pairs = zip(gates, multiply(self.tile, self.inputs.dtype, self.width, left, *rights), strict=True)
        return [total + self.bias[self.direction, gate, self.unit] if self.bias else total for gate, total in pairs]

    def _by_direction(self, compute: Callable[[Cell], list[Expression]]) -> list[Expression]:
        """Directions may differ in their activations. Where they do not, both sides are one expression."""
        pairs = zip(compute(self.cells[0]), compute(self.cells[-1]), strict=True)
        return [first if first is last else select(same(self.direction, 0), first, last) for first, last in pairs]

    def advance(
        self,
        step: Dimension,
        hidden: Left,
        own_states: Callable[[], list[Expression]],
        share: Callable[[Expression], Left],
        finishes: Expression | bool = True,
    ) -> list[Expression]:
        """Returns the states after one step, and writes that step of the sequence if it `finishes`.

        `hidden` reads all units of the hidden state. Where a GRU resets that state before it multiplies it,
        `share` makes this program's units of it known to the product.
        """
        backwards = self.direction if len(self.cells) == 2 else int(self.cells[0].reverse)
        exists, like, resets_first = below(step, self.time), self.inputs.value, self.cells[0].resets_first
        now = guarded(step + backwards * (self.time - 1 - 2 * step), exists, self.time)

        products = self._products(range(self.gates - resets_first), hidden)
        inputs = [self.inputs[now, self.row, self.direction, gate, self.unit] for gate in range(self.gates)]
        old = own_states()
        if resets_first:
            (reset,) = self._by_direction(
                lambda cell: evaluate(
                    lambda x, y, h: [cell.reset_hidden([x, x], [y, y], h)], [like] * 3, [inputs[1], products[1], old[0]]
                )
            )
            products += self._products([2], share(reset))
        peepholes = [self.peepholes[self.direction, gate, self.unit] for gate in range(3 if self.peepholes else 0)]
        new = self._by_direction(lambda cell: advance_cell(cell, like, [inputs, products, old, peepholes]))
        running = (self.lengths[(self.row,)] > now) & exists if self.lengths else exists
        with when(all_of(exists, finishes)):
            offset = flatten((now, self.row, self.direction * self.width + self.unit), self.context.shape)
            self.context.outputs[0][offset] = select(running, new[0], lift(0, new[0].dtype))
        return [select(running, *pair) for pair in zip(new, old, strict=True)]

    def write_last(self, states: Sequence[Expression]) -> None:
        is_empty = self.lengths[(self.row,)].equals(0) if self.lengths else False
        for target, state in zip(self.context.outputs[1:], states, strict=False):
            target[self.offset(self.row, self.unit)] = select(is_empty, lift(0, state.dtype), state)


@kernel(time_steps, read_once=(), epilogue=False)
def run_layer(context: KernelContext, *, cells: tuple[Cell, ...]) -> None:
    (_, batch, _, gates, width), dtype = context.inputs[0].shape, context.inputs[0].dtype
    side = tile_size(width, 1024)
    if (weight_bytes := gates * side * side * dtype.itemsize) <= REGISTER_BYTES:
        warps = 8 if weight_bytes > REGISTER_BYTES // 4 else 4
        _loop_in_registers(Layer(context, cells, Tiling("matrix_vector", 1, side, side, warps=warps)))
    else:
        _launch_each_step(Layer(context, cells, recurrent_tiling(context.machine, dtype, batch, width)))


def _loop_in_registers(layer: Layer) -> None:
    """One program holds all the units of a row, so it can run all the steps."""

    def share(state: Expression) -> Left:
        return lambda row, places: transposed(state)

    states = [Variable(first[layer.direction, layer.row, layer.unit]) for first in layer.first]
    # A loop that is certain to run lets the weights be loaded before it.
    for step in loop(maximum(layer.time, 1)):
        old = [state.value for state in states]
        for state, new in zip(states, layer.advance(step, share(old[0]), old.copy, share), strict=True):
            state.value = new
    layer.write_last([state.value for state in states])


def _launch_each_step(layer: Layer) -> None:
    """Programs share the units, and a launch is how they wait for each other.

    Steps write their states to the room in turns. A step that shares a reset state takes two launches.
    """
    room, count, phases = layer.context.outputs[-1], len(layer.first), 1 + layer.cells[0].resets_first
    launch = layer.context.grid.repeat(phases * maximum(layer.time, 1))
    step, finishes = launch // phases, same(launch % phases, phases - 1)

    def place(slot: Dimension, row: Dimension, unit: Dimension) -> Dimension:
        return slot * layer.context.node.outputs[1].size + layer.offset(row, unit)

    def read(state: int, row: Dimension, unit: Dimension) -> Expression:
        def first() -> Expression:
            return layer.first[state][layer.direction, row, unit]

        return choose(same(step, 0), first, lambda: room[place(step % 2 * count + state, row, unit)], room.dtype)

    def share(reset: Expression) -> Left:
        assert isinstance(finishes, Expression)  # Only a step of two phases shares anything.
        with when(~finishes):
            room[place(2 * count, layer.row, layer.unit)] = reset
        return lambda row, places: room[place(guarded(2 * count, finishes, 2 * count + 1), row, places.at)]

    states = layer.advance(
        step,
        lambda row, places: read(0, row, places.at),
        lambda: [read(state, layer.row, layer.unit) for state in range(count)],
        share,
        finishes,
    )
    with when(finishes):
        for state, new in enumerate(states):
            room[place((step + 1) % 2 * count + state, layer.row, layer.unit)] = new
        with when(below(layer.time - 2, step)):
            layer.write_last(states)
