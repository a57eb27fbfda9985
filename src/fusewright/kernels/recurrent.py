"""The time loop of a recurrent layer. The cell is the epilogue of the product with the hidden weights."""

from __future__ import annotations

from typing import Any

from fusewright.codegen.language import (
    Buffer,
    Expression,
    below,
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
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import maximum, minimum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import column_range
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.gemm.product import Depth, Product
from fusewright.kernels.gemm.tiles import Tile
from fusewright.kernels.tasks import Part, each, share, size_if, split, tasks_wanted
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import gemm_cycles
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


class Layer:
    def __init__(self, context: KernelContext) -> None:
        self.context, self.options = context, context.node.attributes
        self.inputs, self.panels, self.bias, *self.first, self.peepholes = context.inputs
        self.time, self.batch, self.directions, self.gates, self.width = self.inputs.shape
        self.states, self.columns = self.first[0].shape, self.panels.shape[2] * self.options["tile"].width
        self.halves, self.stride = (
            scratch(self.inputs.dtype, 2 * product(self.states)),
            self.panels.shape[1] * self.columns,
        )
        self.products = context.thread_scratch(
            self.inputs.dtype, (self.batch + self.options["tile"].rows) * self.stride
        )

    def hidden(self, step: Dimension) -> Buffer:
        """The state before a step. Steps read one half of the memory and write the other."""
        return self.halves + let(step % 2) * product(self.states)

    def begin(self) -> None:
        for target, source in zip((self.halves, *self.context.outputs[2:]), self.first, strict=False):
            for at in loops(self.states[:2]):
                for unit in vectors(self.width, self.context.machine.lanes):
                    target[flatten((*at, unit), self.states)] = source[(*at, unit)]

    def advance(self, step: Dimension, direction: Dimension, blocks: Part) -> None:
        backwards = direction if self.directions == 2 else int(self.options["cells"][0].reverse)
        now = let(step + backwards * (self.time - 1 - 2 * step), maximum(self.time, 1))
        with when(below(blocks[1], self.panels.shape[1])):
            self._fetch(step, now, direction, blocks)
        self._multiply(step, direction, blocks)
        units, lanes = self.options["units"], self.context.machine.lanes
        if lanes > 1 and units % (2 * lanes) == 0:
            lanes *= 2  # Two registers at a time hide the latency of the cell's long chains.
        for row, number in loops((self.batch, blocks[1])):
            first = let(blocks[0] + number, self.panels.shape[1]) * units
            count = units if self.width % units == 0 else minimum(units, self.width - first)
            products = self.products + row * self.stride + number * self.columns
            for unit in column_range(first, count, self.width, lanes):
                self._cell(step, now, direction, row, unit, products + (unit - first))

    def _fetch(self, step: Dimension, now: Dimension, direction: Dimension, blocks: Part) -> None:
        """Other cores hold what this step reads and writes, so it asks for all of that at once."""
        line, units = CACHE_LINE // self.inputs.dtype.itemsize, self.options["units"]
        for offset in loop(self.batch * self.width // line):
            self.hidden(step).prefetch(direction * self.batch * self.width + offset * line)
        for row, offset in loops((self.batch, blocks[1] * units // line)):
            unit = blocks[0] * units + offset * line
            self.hidden(step + 1).prefetch(flatten((direction, row, unit), self.states), write=True)
            self.context.outputs[0].prefetch(self._place(now, row, direction, unit), write=True)
            for gate in range(self.gates if self.inputs.strides() else 0):
                self.inputs.locate((now, row, direction, gate, unit)).prefetch(0)

    def _multiply(self, step: Dimension, direction: Dimension, blocks: Part) -> None:
        tile, count, hidden = self.options["tile"], blocks[1] * self.panels.shape[2], self.hidden(step)
        hidden += direction * self.batch * self.width
        rows = Product(tile, self.batch, lambda row: hidden + row * self.width, Depth(self.width), self.stride)
        with when(self.options["from_zero"] and same(step, 0)):
            for offset in vectors(self.batch * self.stride, tile.lanes):
                self.products[offset] = 0.0
        with otherwise():
            for turn, number in loops((count, rows.tiles)):
                # Going back and forth finds the latest weights still in the cache.
                panel = let(turn + step % 2 * (count - 1 - 2 * turn), count)
                weights = self.panels.memory + flatten((direction, blocks[0], panel, 0, 0), self.panels.shape)
                rows.into(self.products + number * tile.rows * self.stride + panel * tile.width, weights, number)

    def _cell(
        self, step: Dimension, now: Dimension, direction: Dimension, row: Dimension, unit: Dimension, products: Buffer
    ) -> None:
        state, memories, gates = (
            flatten((direction, row, unit), self.states),
            self.context.outputs[2:],
            range(self.gates),
        )
        operands = [
            [self.inputs[now, row, direction, gate, unit] for gate in gates],
            [products[gate * self.options["units"]] + self.bias[direction, gate, unit] for gate in gates],
            [buffer[state] for buffer in (self.hidden(step), *memories)],
            [self.peepholes[direction, gate, unit] for gate in range(3 if self.peepholes else 0)],
        ]
        results = advance_cell(self.options["cells"][0], self.inputs.value, operands)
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
def run_steps(context: KernelContext, *, tile: Tile, **options: Any) -> None:
    layer, machine = Layer(context), context.machine
    layer.begin()
    cycles = layer.directions * layer.gates * gemm_cycles(tile.lanes, layer.batch, layer.width, layer.width)
    blocks = split(layer.panels.shape[1], 1, tasks_wanted(machine, cycles, layer.directions, 1))
    # Threads that split the width must meet after each step. Otherwise each takes a direction through all steps.
    meets = below(1, blocks.parts)
    steps, moved = size_if(meets, 1, layer.time), size_if(meets, 4 * layer.batch * layer.width, machine.level2_bytes)
    for meeting in loop(size_if(meets, layer.time, 1)):
        for (direction, _), part in share(machine, steps * cycles, each(layer.directions), blocks, moved=moved):
            for step in loop(steps):
                layer.advance(let(meeting + step), direction, part)
    for offset in vectors(product(layer.states), machine.lanes):
        context.outputs[1][offset] = layer.hidden(layer.time)[offset]


def advance_cell(cell: Cell, like: Value, groups: list[list[Expression]]) -> list[Expression]:
    def regrouped(*values: Value) -> list[Value]:
        remaining = iter(values)
        return cell.advance(*([next(remaining) for _ in group] for group in groups))

    operands = [operand for group in groups for operand in group]
    return evaluate(regrouped, [like] * len(operands), operands)
