"""Quantisation by a tensor's own range: one pass to find it and one to convert, each thread on the same part."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fusewright import ops
from fusewright.codegen.language import Variable, across_lanes, at_least, lift, loop, no_more_than, scratch, select
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import column_range
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.tasks import each, share, split, tasks_wanted
from fusewright.machine import CACHE_LINE
from fusewright.ops.packed import covering_grid

REGISTERS = 4
"""So many registers of floats make one of bytes."""


@primitive
def range_quantize(x: Value) -> tuple[TensorType, ...]:
    """`dynamic_quantize` of float32."""
    return TensorType(np.dtype(np.uint8), x.shape), TensorType(x.dtype, ()), TensorType(np.dtype(np.uint8), ())


@kernel(range_quantize, in_memory=[0], epilogue=False)
def quantize(context: KernelContext) -> None:
    machine, x, size = context.machine, context.inputs[0].memory, context.node.inputs[0].size
    lanes, cycles, line = REGISTERS * machine.lanes, size * 4 // machine.lanes, CACHE_LINE // 4
    parts = split(size, lanes, tasks_wanted(machine, cycles, each=1))
    ends = scratch(np.float32, parts.parts * line)

    def shared() -> Iterator[tuple[Dimension, Iterator[Dimension]]]:
        for ((number, _),) in share(machine, cycles, each(parts.parts), moved=0):
            yield number, column_range(*parts.part(number), size, lanes)

    for number, offsets in shared():
        # The range includes zero, which is also what unused lanes hold.
        low, high, unordered = (Variable(0, dtype, lanes) for dtype in (np.float32, np.float32, np.int32))
        for offset in offsets:
            element = lift(x[offset], lanes=lanes)
            low.value, high.value = no_more_than(low.value, element), at_least(high.value, element)
            unordered.value = select(element.differs(element), -1, unordered.value)
        any_nan = across_lanes(at_least, unordered.value & 1).differs(0)
        ends[number * line] = select(any_nan, np.nan, across_lanes(no_more_than, low.value))
        ends[number * line + 1] = across_lanes(at_least, high.value)
    low, high = Variable(0, np.float32), Variable(0, np.float32)
    for number in loop(parts.parts):
        least = ends[number * line]
        low.value = select(least.differs(least), least, no_more_than(low.value, least))
        high.value = at_least(high.value, ends[number * line + 1])
    real, byte = context.node.outputs[1:]
    grid = evaluate(covering_grid, [real, real], [low.value, high.value])
    context.outputs[1][0], context.outputs[2][0] = grid
    for _, offsets in shared():
        for offset in offsets:
            (steps,) = evaluate(lambda *values: [ops.quantize(*values)], [real, real, byte], [x[offset], *grid])
            context.outputs[0][offset] = steps
