"""Softmax, and the norms over the last axes. The kernel follows each op's definition.

It makes a pass over the row for each reduction, and then one that writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.codegen.language import Expression, flatten, loop, loops, mark, ramp_in, unflatten, vectors
from fusewright.ir import Node, Shape, Value, topological_order
from fusewright.ir.dimensions import product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements, wide_lanes
from fusewright.kernels.fusion.composition import Fusion, everywhere
from fusewright.kernels.fusion.indexing import Reader
from fusewright.kernels.fusion.views import reshaped
from fusewright.kernels.reduce.reductions import (
    ROWS_IN_LANES,
    Totals,
    each_index,
    reduce_row,
    reduce_unrolled,
    rows_in_lanes,
)
from fusewright.kernels.scalar import mathematics
from fusewright.kernels.scalar.table import SCALARS
from fusewright.kernels.tasks import each_row
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import size_hint
from fusewright.machine.variants import variant
from fusewright.ops.movement import replaced
from fusewright.ops.reductions import COMBINERS

ROW_OPS = (ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm)
COLUMN_SOFTMAX = variant("column_softmax", "Takes a softmax over channels in one kernel, with a pixel in each lane.")


@kernel(*ROW_OPS, flops=lambda node: 8 * node.output.size)
def over_rows(context: KernelContext, **attributes: Any) -> None:
    x, machine, shape = context.inputs[0], context.machine, context.shape
    first = min(attributes.get("axes", [attributes.get("axis")]))
    outer, inner = shape[:first], shape[first:]
    result, reductions, exponentials = row_definition(context)
    if attributes.get("axis", len(shape) - 1) < len(shape) - 1:
        return _down_columns(context, first, result, reductions, exponentials)
    if outer and rows_in_lanes(machine, inner, outer[-1]):
        return _side_by_side(context, outer, inner, result, reductions)
    # What is dear to compute and needed again stays in a row of scratch memory.
    kept = [*[x.value] * (x.strides() is None), *exponentials * (context.node.op is ops.softmax)]
    rooms = {value: context.thread_scratch(x.dtype, product(inner)) for value in kept}
    row_bytes = size_hint(product(inner)) * x.dtype.itemsize
    prefetches = exponentials and x.is_dense(len(shape)) and row_bytes <= machine.level1_bytes
    is_wide = bool(exponentials) and x.dtype == np.float32 and wide_lanes(machine, inner[-1]) > machine.lanes

    def from_room(value: Value) -> Reader:
        return lambda at: rooms[value][flatten(at[first:], inner)]

    def after(fusion: Fusion, row: Shape, reduction: Any) -> Fusion:
        """Makes one pass, and returns a fusion that knows what it found."""
        (operand,) = reduction.inputs
        needed = {operand, *(value for node in _between(context.node.inputs, operand) for value in node.inputs)}
        fresh = [value for value in rooms if value in needed and value not in fusion.given]

        def read(at: Shape) -> Expression:
            known = fusion.knowing({value: _exponential(fusion, value) for value in exponentials})
            if prefetches and reduction.op is ops.reduce_sum and (used := ramp_in(*at)):
                # This pass computes most, so it hides the fetching of the result's row and of the next operand's.
                for step in range(0, used.lanes, CACHE_LINE // x.dtype.itemsize):
                    context.anticipate(flatten((*row, *at), shape) + step)
                    x.locate((*row, *at)).prefetch(product(inner) + step)
            for value in fresh:
                rooms[value][flatten(at, inner)] = known.read(value, (*row, *at))
            return known.read(operand, (*row, *at))

        total = reduce_row(
            reduction.op, x.dtype, machine.lanes, inner, read, wide=is_wide and reduction.op is ops.reduce_sum
        )
        return fusion.knowing({reduction.output: everywhere(total), **{value: from_room(value) for value in fresh}})

    for number in each_row(context.machine, product(outer), x.value.size * 8 // machine.lanes):
        row, fusion = unflatten(number, outer), context.fusion
        for reduction in reductions:
            fusion = after(fusion, row, reduction.node)
        for line in loops(inner[:-1]):
            for column in vectors(inner[-1], machine.lanes):
                at = (*row, *line, column)
                context.write(flatten(at, shape), fusion.read(result, at))


def _side_by_side(
    context: KernelContext, outer: Shape, inner: Shape, result: Value, reductions: Sequence[Value]
) -> None:
    for row in elements(context.machine, outer, 32 * size_hint(product(inner))):
        mark(ROWS_IN_LANES)
        fusion = context.fusion
        for node in (reduction.node for reduction in reductions if reduction.node):
            total = reduce_unrolled(node.op, inner, lambda at: fusion.read(node.inputs[0], (*row, *at)))
            fusion = fusion.knowing({node.output: everywhere(total)})
        # All are read before any is written, since the result may replace the operand.
        results = [((*row, *at), fusion.read(result, (*row, *at))) for at in each_index(inner)]
        for at, element in results:
            context.write(flatten(at, context.shape), element)


def _down_columns(
    context: KernelContext, axis: int, result: Value, reductions: Sequence[Value], exponentials: Sequence[Value]
) -> None:
    """A softmax along another axis than the last. Each lane takes a line, which stays cached between the passes."""
    x, machine, shape = context.inputs[0], context.machine, context.shape
    merged = (*shape[: axis + 1], product(shape[axis + 1 :])) if x.is_dense(len(shape) - axis - 1) else shape
    length, lanes, in_memory = shape[axis], wide_lanes(machine, merged[-1]), x.strides() is not None
    for line in elements(machine, replaced(merged, axis, 1), 32 * size_hint(length), lanes=lanes):
        mark(COLUMN_SOFTMAX)
        fusion, at = context.fusion, reshaped(line, replaced(merged, axis, 1), replaced(shape, axis, 1))
        for node in (reduction.node for reduction in reductions if reduction.node):
            totals = Totals(node.op, x.dtype, lanes if ramp_in(*at) else 1, 1)
            for position, partial in totals.over(length):
                place = replaced(at, axis, position)
                known = fusion.knowing({value: _exponential(fusion, value) for value in exponentials})
                partial.add(0, known.read(node.inputs[0], place))
                # The processor follows fewer streams than there may be channels.
                for step in range(0, lanes * (node.op is ops.reduce_sum), CACHE_LINE // x.dtype.itemsize):
                    context.anticipate(flatten(place, shape) + lanes + step)
                    if in_memory:
                        x.locate(place).prefetch(2 * lanes + step)
            fusion = fusion.knowing({node.output: everywhere(totals.values[0])})
        fusion = fusion.knowing({value: _exponential(fusion, value) for value in exponentials})
        for position in loop(length):
            place = replaced(at, axis, position)
            context.write(flatten(place, shape), fusion.read(result, place))


def _between(inputs: Sequence[Value], result: Value) -> list[Node]:
    return topological_order([result], inputs.__contains__, lambda symbol: None)


def _exponential(fusion: Fusion, value: Value) -> Reader:
    """A softmax's exponents are never positive, which allows a shorter `exp`."""
    assert value.node is not None
    function = mathematics.exp_of_normal if value.dtype == np.float32 else SCALARS[ops.exp]
    operand = value.node.inputs[0]
    return lambda at: function(fusion.read(operand, at))


def row_definition(context: KernelContext) -> tuple[Value, list[Value], list[Value]]:
    """The node's result in primitives and elementwise ops, with the reductions and exponentials among them."""
    replacements: dict[Value, Value] = {}

    def expand(node: Node, inputs: list[Value]) -> Value:
        (result,) = node.op.expand(node, inputs)
        for inner in _between(inputs, result):
            operands = [replacements.get(value, value) for value in inner.inputs]
            is_composite = inner.op.definition and not inner.op.elementwise
            replacements[inner.output] = expand(inner, operands) if is_composite else inner.with_inputs(operands).output
        return replacements[result]

    result = expand(context.node, list(context.node.inputs))
    nodes = _between(context.node.inputs, result)
    return (
        result,
        [node.output for node in nodes if node.op in COMBINERS],
        [node.output for node in nodes if node.op is ops.exp],
    )
