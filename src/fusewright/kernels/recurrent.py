"""The time loop of a recurrent layer. The cell is the epilogue of the product with the hidden weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from fusewright.codegen.language import (
    Buffer,
    Expression,
    below,
    either,
    flatten,
    let,
    loop,
    loops,
    otherwise,
    same,
    scratch,
    vectors,
    when,
)
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import maximum, minimum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import column_range
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.gemm.product import Depth, Product
from fusewright.kernels.gemm.tiles import Tile
from fusewright.kernels.tasks import Part, each, share, size_if, split, tasks_wanted
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import RECURRENT_ROWS, gemm_cycles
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
    units: Dimension,
    from_zero: bool,
) -> tuple[TensorType, ...]:
    """The results of `recurrent`, for cells that are alike but for their direction.

    `inputs` is [time, batch, directions, gates, width], after the input weights. A thread takes blocks of `units`
    of the width, and `panels` packs [directions, blocks, width, gates * units]. The hidden `bias` is [directions,
    gates, width] and `peepholes` [directions, 3, width]. `from_zero` promises that the first step's products are zero.
    """
    time, batch, directions, _, width = inputs.shape
    return TensorType(inputs.dtype, (time, batch, directions * width)), *[first_hidden.tensor] * (
        1 + bool(first_memory)
    )


class Task(NamedTuple):
    """A thread's share of a step."""

    direction: Dimension
    rows: Part
    blocks: Part


class Layer:
    """A step has one phase, or two for a GRU that resets first: its last gate's product needs the other gates."""

    def __init__(self, context: KernelContext) -> None:
        self.context, self.options = context, context.node.attributes
        self.inputs, self.panels, self.bias, *self.first, self.peepholes = context.inputs
        self.time, self.batch, self.directions, self.gates, self.width = self.inputs.shape
        self.cell, self.tile, self.units = self.options["cells"][0], self.options["tile"], self.options["units"]
        self.states, self.columns = self.first[0].shape, self.panels.shape[2] * self.tile.width
        self.phases, self.stride = 1 + self.cell.resets_first, self.panels.shape[1] * self.columns
        self.copies = scratch(self.inputs.dtype, (1 + self.phases) * product(self.states))
        self._products = scratch(self.inputs.dtype, self.directions * (self.batch + self.tile.rows) * self.stride)

    def hidden(self, step: Dimension, phase: Dimension = 0) -> Buffer:
        """The state before a step. Steps read one copy and write the other, and a third holds the reset state."""
        return self.copies + let(step % 2 + phase * (2 - step % 2)) * product(self.states)

    def products(self, direction: Dimension, row: Dimension, block: Dimension) -> Buffer:
        return self._products + (direction * (self.batch + self.tile.rows) + row) * self.stride + block * self.columns

    def begin(self) -> None:
        for target, source in zip((self.copies, *self.context.outputs[2:]), self.first, strict=False):
            for at in loops(self.states[:2]):
                for unit in vectors(self.width, self.context.machine.lanes):
                    target[flatten((*at, unit), self.states)] = source[(*at, unit)]

    def advance(self, step: Dimension, phase: Dimension, task: Task) -> None:
        backwards = task.direction if self.directions == 2 else int(self.cell.reverse)
        now = let(step + backwards * (self.time - 1 - 2 * step), maximum(self.time, 1))
        with when(below(task.blocks[1], self.panels.shape[1])):
            self._fetch(step, phase, now, task)
        self._multiply(step, phase, task)
        either(
            same(phase, self.phases - 1), partial(self._cells, step, now, task), partial(self._reset, step, now, task)
        )

    def _fetch(self, step: Dimension, phase: Dimension, now: Dimension, task: Task) -> None:
        """Other cores hold what this step reads and writes, so it asks for all of that at once."""
        line, (direction, (first, count), blocks) = CACHE_LINE // self.inputs.dtype.itemsize, task
        for offset in loop(count * self.width // line):
            self.hidden(step, phase).prefetch(flatten((direction, first, 0), self.states) + offset * line)
        for number, offset in loops((count, blocks[1] * self.units // line)):
            row, unit = first + number, blocks[0] * self.units + offset * line
            self.hidden(step + 1).prefetch(flatten((direction, row, unit), self.states), write=True)
            self.context.outputs[0].prefetch(self._place(now, row, direction, unit), write=True)
            for gate in range(self.gates if self.inputs.strides() else 0):
                self.inputs.locate((now, row, direction, gate, unit)).prefetch(0)

    def _multiply(self, step: Dimension, phase: Dimension, task: Task) -> None:
        (direction, (first, height), blocks), tile, panels = task, self.tile, self.panels.shape[2]
        hidden = self.hidden(step, phase) + flatten((direction, first, 0), self.states)
        rows = Product(tile, height, lambda row: hidden + row * self.width, Depth(self.width), self.stride)
        target = self.products(direction, first, blocks[0])
        # With two phases, the first takes two gates' panels of each block, and the second takes the third gate's.
        skipped, each = (0, panels) if self.phases == 1 else (phase * 2 * (panels // 3), (2 - phase) * (panels // 3))
        with when(self.options["from_zero"] and same(step, 0)):
            for row in loop(height):
                for offset in vectors(blocks[1] * self.columns, tile.lanes):
                    target[row * self.stride + offset] = 0.0
        with otherwise():
            for turn, number in loops((count := blocks[1] * each, rows.tiles)):
                # Going back and forth finds the latest weights still in the cache.
                place = let(turn + step % 2 * (count - 1 - 2 * turn), count)
                panel = let(place // each * panels + place % each + skipped)
                weights = self.panels.memory + flatten((direction, blocks[0], panel, 0, 0), self.panels.shape)
                rows.into(target + number * tile.rows * self.stride + panel * tile.width, weights, number)

    def _each_unit(self, now: Dimension, task: Task, gates: int) -> Iterator[tuple[Shape, list[list[Expression]]]]:
        """A loop over vectors of units: each one's index in the state, and the first gates' inputs and products."""
        direction, units, lanes = task.direction, self.units, self.context.machine.lanes
        if lanes > 1 and units % (2 * lanes) == 0:
            lanes *= 2  # Two registers at a time hide the latency of the cell's long chains.
        for step, number in loops((task.rows[1], task.blocks[1])):
            row, block = let(task.rows[0] + step, self.batch), let(task.blocks[0] + number, self.panels.shape[1])
            count = units if self.width % units == 0 else minimum(units, self.width - block * units)
            for unit in column_range(block * units, count, self.width, lanes):
                products = self.products(direction, row, block) + (unit - block * units)
                inputs = [self.inputs[now, row, direction, gate, unit] for gate in range(gates)]
                sums = [products[gate * units] + self.bias[direction, gate, unit] for gate in range(gates)]
                yield (direction, row, unit), [inputs, sums]

    def _reset(self, step: Dimension, now: Dimension, task: Task) -> None:
        for at, (inputs, sums) in self._each_unit(now, task, 2):
            state = flatten(at, self.states)
            (self.hidden(step, 1)[state],) = evaluate(
                lambda *values: [self.cell.reset_hidden(values[:2], values[2:4], values[4])],
                [self.inputs.value] * 5,
                [*inputs, *sums, self.hidden(step)[state]],
            )

    def _cells(self, step: Dimension, now: Dimension, task: Task) -> None:
        for (direction, row, unit), operands in self._each_unit(now, task, self.gates):
            state, memories = flatten((direction, row, unit), self.states), self.context.outputs[2:]
            states = [buffer[state] for buffer in (self.hidden(step), *memories)]
            peepholes = [self.peepholes[direction, gate, unit] for gate in range(3 if self.peepholes else 0)]
            results = advance_cell(self.cell, self.inputs.value, [*operands, states, peepholes])
            for buffer, result in zip((self.hidden(step + 1), *memories), results, strict=True):
                buffer[state] = result
            self.context.outputs[0][self._place(now, row, direction, unit)] = results[0]

    def _place(self, *at: Dimension) -> Dimension:
        return flatten(at, (self.time, self.batch, self.directions, self.width))


@kernel(
    time_loop,
    in_memory=[1],
    epilogue=False,
    updates_results=True,
    flops=lambda node: 2 * node.inputs[0].size * node.inputs[0].shape[-1],
)
def run_steps(context: KernelContext, *, tile: Tile, **options: object) -> None:
    layer, machine = Layer(context), context.machine
    layer.begin()
    cycles = layer.directions * layer.gates * gemm_cycles(tile.lanes, layer.batch, layer.width, layer.width)
    # Threads that split the directions or the batch go through all steps alone. Those that split the width must meet.
    stays_cached = below(layer.panels.value.tensor.bytes, layer.directions * machine.level2_bytes)
    most_parts = size_if(stays_cached, maximum(layer.batch // RECURRENT_ROWS, 1), 1)
    rows = split(layer.batch, 2, minimum(tasks_wanted(machine, layer.time * cycles, layer.directions, 1), most_parts))
    blocks = split(layer.panels.shape[1], 1, tasks_wanted(machine, cycles, layer.directions * rows.parts, 1))
    meets, phases = below(1, blocks.parts), layer.time * layer.phases
    turns, moved = size_if(meets, 1, phases), size_if(meets, 4 * layer.batch * layer.width, machine.level2_bytes)
    for meeting in loop(size_if(meets, phases, 1)):
        parts = each(layer.directions), rows, blocks
        for (direction, _), *ranges in share(machine, turns * cycles // layer.phases, *parts, moved=moved):
            for turn in loop(turns):
                now = let(meeting + turn)
                layer.advance(let(now // layer.phases), let(now % layer.phases, layer.phases), Task(direction, *ranges))
    for offset in vectors(product(layer.states), machine.lanes):
        context.outputs[1][offset] = layer.hidden(layer.time)[offset]


def advance_cell(cell: Cell, like: Value, groups: list[list[Expression]]) -> list[Expression]:
    def regrouped(*values: Value) -> list[Value]:
        remaining = iter(values)
        return cell.advance(*([next(remaining) for _ in group] for group in groups))

    operands = [operand for group in groups for operand in group]
    return evaluate(regrouped, [like] * len(operands), operands)
