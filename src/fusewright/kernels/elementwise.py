"""The kernel for a group of nodes that are all fusible: a loop over the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusewright import ops
from fusewright.codegen.language import Buffer, below, flatten, let, loop, loops, ramp, unflatten, vectors
from fusewright.ir import Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.kernels.context import KernelContext, Source, kernel
from fusewright.kernels.fusion.composition import Fusion
from fusewright.kernels.fusion.views import keeps_order, moves_last_axis, reshaped
from fusewright.kernels.tasks import share, size_if, split, tasks_wanted, threads_of
from fusewright.machine import Machine
from fusewright.machine.costs import SHORT_ROW, TRANSPOSE_BLOCK, size_hint
from fusewright.ops.movement import replaced


@primitive
def stored(x: Value) -> TensorType:
    """`x`, computed into memory once instead of wherever it is read."""
    return x.tensor


@kernel(stored, epilogue=False, flops=lambda node: 0)
def store(context: KernelContext) -> None:
    for at in elements(context.machine, context.shape, 4):
        context.write(flatten(at, context.shape), context.inputs[0][at])


def store_all(machine: Machine, fusion: Fusion, root: Value, target: Buffer, nodes: Sequence[Node] = ()) -> None:
    """Computes every element of `root` from the fused `nodes`."""
    while root.node in nodes and root.node and keeps_order(root.node):
        root = root.node.inputs[0]
    if root.node in nodes and root.node and root.op is ops.concatenate:
        axis, start = root.node.attributes["axis"], 0
        for part in root.node.inputs:
            for at in elements(
                machine,
                replaced(root.shape, axis, part.shape[axis]),
                len(nodes),
                lanes=Source(fusion, part).lanes(machine),
            ):
                target[flatten(replaced(at, axis, at[axis] + start), root.shape)] = fusion.read(part, at)
            start += part.shape[axis]
        return
    moves = any(map(moves_last_axis, nodes))
    shape = _coarsened(root.shape, nodes)
    for at in elements(
        machine, shape, len(nodes), TRANSPOSE_BLOCK if moves else None, Source(fusion, root).lanes(machine)
    ):
        target[flatten(at, shape)] = fusion.read(root, reshaped(at, shape, root.shape))


def _coarsened(shape: Shape, nodes: Sequence[Node]) -> Shape:
    """The shape with its last axes merged, as far as every operand either runs through them or stands still."""
    if not all(node.op.elementwise or keeps_order(node) or node.op is ops.transpose for node in nodes) or not shape:
        return shape
    if all(
        keeps_order(node) or (node.op.elementwise and all(item.size in (1, node.output.size) for item in node.operands))
        for node in nodes
    ):
        return (product(shape),)

    def joins(node: Node, count: int) -> bool:
        if keeps_order(node):
            return True
        if node.output.shape[-count:] != shape[-count:]:
            return False
        if node.op is ops.transpose:
            last = node.attributes["permutation"][-count:]
            return last == tuple(range(last[0], last[0] + count))
        return all(product(item.shape[-count:]) in (1, product(shape[-count:])) for item in node.operands)

    count = 1
    while count < len(shape) and all(joins(node, count + 1) for node in nodes):
        count += 1
    return (*shape[:-count], product(shape[-count:]))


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
