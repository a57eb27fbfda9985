"""The kernel for a group of nodes that are all fusible: a loop over the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    Expression,
    below,
    flatten,
    let,
    loop,
    loops,
    mark,
    ramp,
    ramp_in,
    unflatten,
    vectors,
)
from fusewright.ir import Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.kernels.context import KernelContext, Source, kernel
from fusewright.kernels.fusion.composition import Fusion
from fusewright.kernels.fusion.strides import Strides, axes_of, merge_axes, operand_strides, strides_of
from fusewright.kernels.fusion.views import keeps_order, reshaped
from fusewright.kernels.scalar.table import LONG_OPS, POLYNOMIAL_OPS
from fusewright.kernels.tasks import each_row, share, size_if, split, tasks_wanted, threads_of
from fusewright.kernels.transpose import (
    INTERLEAVED_AXIS,
    REGISTER_TRANSPOSE,
    interleaves,
    store_interleaved,
    transpose_range,
)
from fusewright.machine import Machine
from fusewright.machine.costs import LONG_OP_COST, SHORT_ROW, TRANSPOSE_BLOCK, WIDE_REGISTERS, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.movement import replaced

WIDE_VECTORS = variant("wide_vectors", "Takes several registers as one vector, so that their instructions overlap.")


@primitive
def stored(x: Value) -> TensorType:
    """`x`, computed into memory once instead of wherever it is read."""
    return x.tensor


@kernel(stored, epilogue=False, flops=lambda node: 0)
def store(context: KernelContext) -> None:
    x = context.node.inputs[0]
    store_all(context.machine, context.fusion, x, context.outputs[0], list(context.fusion.nodes_of(x)))


def store_all(machine: Machine, fusion: Fusion, root: Value, target: Buffer, nodes: Sequence[Node] = ()) -> None:
    """Computes every element of `root` from the fused `nodes`."""
    while root.node in nodes and root.node and keeps_order(root.node):
        root = root.node.inputs[0]
    node, cost = root.node if root.node in nodes else None, len(nodes) + LONG_OP_COST * sum(map(_is_long, nodes))
    if node and node.op is ops.concatenate:
        axis, start = node.attributes["axis"], 0
        for part in node.inputs:
            part = (
                part
                if (shape := replaced(root.shape, axis, part.shape[axis])) == part.shape
                else ops.assume_shape(part, shape=shape)
            )
            _store(
                machine,
                fusion,
                part,
                lambda at: target + flatten(replaced(at, axis, at[axis] + start), root.shape),
                cost,
            )
            start += part.shape[axis]
    elif node and node.op is ops.pad and machine.lanes > 1 and root.rank and node.inputs[0].shape[-1] != root.shape[-1]:
        # The margins get vectors of their own, so that none straddles an edge.
        pieces = node.attributes["low"][-1], node.inputs[0].shape[-1], node.attributes["high"][-1]
        for row in each_row(machine, product(root.shape[:-1]), root.size * (cost + 4) // (2 * machine.lanes)):
            for number, size in enumerate(pieces):
                for column in vectors(size, machine.lanes):
                    at = (*unflatten(row, root.shape[:-1]), sum(pieces[:number]) + column)
                    target[flatten(at, root.shape)] = fusion.read(root, at)
    else:
        _store(machine, fusion, root, lambda at: target + flatten(at, root.shape), cost)


def _is_long(node: Node) -> bool:
    return node.output.dtype == np.float32 and (node.op in POLYNOMIAL_OPS or node.op in LONG_OPS)


def wide_lanes(machine: Machine, length: Dimension) -> int:
    """The lanes for a loop whose steps would wait for their own results, along a row of this `length`."""
    wide, usual = WIDE_REGISTERS * machine.lanes, size_hint(length)
    # LLVM drops the registers past the end of a row whose length is fixed.
    if machine.lanes == 1 or not WIDE_VECTORS.wanted(usual >= wide // 2):
        return machine.lanes
    mark(WIDE_VECTORS)
    return wide


def _store(machine: Machine, fusion: Fusion, value: Value, place: Callable[[Shape], Buffer], cost: int) -> None:
    """`place` says where an element goes. The vectors run along whichever axis most operands lie along."""
    axes, at = axes_of(value.shape)
    shape, (written, *operands) = merge_axes(
        value.shape, [strides_of(place(at).offset, axes), *operand_strides(fusion, value)]
    )
    source, across = Source(fusion, value), _axis_to_read_along(shape, operands)
    block, lanes = None, source.lanes(machine)
    if across is not None:
        if written[across:] == (shape[-1], 1) and interleaves(machine.lanes, *shape[-2:]):
            mark(INTERLEAVED_AXIS)
            return _interleave(machine, source, shape, place, cost)
        side = min(size_hint(shape[across]), size_hint(shape[-1]))
        if machine.lanes > 1 and REGISTER_TRANSPOSE.wanted(2 * side >= machine.lanes):
            return _transpose(machine, source, shape, across, place, cost)
        block = TRANSPOSE_BLOCK**2 // max(min(side, TRANSPOSE_BLOCK), 1)
    elif shape and all(strides[-1] in (0, 1) for strides in operands) and any(map(_is_long, fusion.nodes_of(value))):
        lanes = wide_lanes(machine, shape[-1])
    for index in elements(machine, shape, cost, block, lanes):
        at = reshaped(index, shape, value.shape)
        place(at)[0] = source[at]


def _interleave(machine: Machine, source: Source, shape: Shape, place: Callable[[Shape], Buffer], cost: int) -> None:
    count = size_hint(shape[-1])
    for index in elements(machine, shape[:-1], count * (cost + 4)):
        places = [reshaped((*index, last), shape, source.shape) for last in range(count)]
        store_interleaved(place(places[0]), ramp_in(*index), [source[at] for at in places])


def _axis_to_read_along(shape: Shape, operands: Sequence[Strides]) -> int | None:
    """An axis along which fewer operands need gathers than along the last."""
    gathers = [sum(strides[axis] not in (0, 1) for strides in operands) for axis in range(len(shape))]
    dense = [axis for axis in range(len(shape)) if any(strides[axis] == 1 for strides in operands)]
    return min((axis for axis in dense if gathers[axis] < gathers[-1]), key=gathers.__getitem__, default=None)


def _transpose(
    machine: Machine, source: Source, shape: Shape, across: int, place: Callable[[Shape], Buffer], cost: int
) -> None:
    lanes, others, limits = machine.lanes, replaced(shape[:-1], across, 1), (shape[across], shape[-1])
    cycles, count = product(shape) * (cost + 12) // (2 * lanes), product(others)
    strides = source.strides()
    outer = split(count, 1, tasks_wanted(machine, cycles))
    columns = split(
        limits[1], lanes, tasks_wanted(machine, cycles, outer.parts, 1), 4 * TRANSPOSE_BLOCK, threads_of(machine)
    )
    rows = split(limits[0], lanes, tasks_wanted(machine, cycles, outer.parts * columns.parts, 1))
    for (first, number), (left, width), (top, height) in share(machine, cycles, outer, columns, rows):
        for step in loop(number):
            fixed = unflatten(let(first + step, count), others)

            def index(row: Dimension, column: Dimension) -> Shape:
                return reshaped((*replaced(fixed, across, row), column), shape, source.shape)

            def write(row: Dimension, column: Dimension, element: Expression) -> None:
                place(index(row, column))[0] = element
                place(index(row + lanes, column)).prefetch(lanes - 1, write=True)  # For the next block.

            def read(row: Dimension, column: Dimension) -> Expression:
                if strides:  # For the next pass down the rows.
                    source.locate(index(row, column + lanes)).prefetch(0)
                return source[index(row, column)]

            transpose_range(source.dtype, lanes, (top, left), (height, width), limits, read, write)


def elements(
    machine: Machine, shape: Shape, cost: int = 1, block: int | None = None, lanes: int | None = None
) -> Iterator[Shape]:
    """Every index of a shape, shared among threads, in vectors along the last axis that is longer than 1.

    With `block`, it goes through so many columns of all rows at a time, which suits transposing.
    """
    if 0 in shape:
        return
    axis = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
    if axis is None:
        yield (0,) * len(shape)
        return
    # Short axes just outside a short last one get loops of their own, which spares dividing for every few elements.
    first, columns, lanes = axis, shape[axis], lanes or machine.lanes
    while first > 1 and size_hint(product(shape[first - 1 : axis + 1]), SHORT_ROW) < SHORT_ROW:
        first -= 1
    rows, middle = product(shape[:first]), shape[first:axis]
    cycles = rows * product(middle) * ceil_divide(columns, machine.lanes) * (cost + 4 + (8 if block else 0)) // 2
    wanted = tasks_wanted(machine, cycles)
    row_parts = split(rows, 1, wanted, block)
    few_rows = size_hint(columns) > SHORT_ROW and below(rows, 4 * threads_of(machine))
    column_parts = split(columns, lanes, size_if(few_rows, wanted, 1), block)
    for (first_row, height), (first_column, width) in share(machine, cycles, row_parts, column_parts):
        for row in loop(height):
            outer = unflatten(let(first_row + row, rows), shape[:first])
            for between in loops(middle):
                for column in column_range(first_column, width, columns, lanes):
                    yield (*outer, *between, column, *[0] * (len(shape) - axis - 1))


def column_range(start: Dimension, count: Dimension, limit: Dimension, lanes: int) -> Iterator[Dimension]:
    """`vectors` for a part of a `Split`, of which only the last can end in a partial vector."""
    if count == limit or limit % lanes != 0:
        yield from vectors(count, lanes, start, limit)
    else:
        for step in loop(count // lanes):
            yield ramp(start + step * lanes, lanes, limit=limit)
