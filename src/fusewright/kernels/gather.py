"""Gathering much of each row of a large tensor. The processor cannot foresee such reads, so rows are prefetched."""

from __future__ import annotations

from fusewright.codegen.language import flatten, let, loop
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.lines import each_line
from fusewright.machine import CACHE_LINE

PICKS = 8
"""The elements that are picked between prefetches."""


@primitive
def gathered_from_rows(x: Value, indices: Value) -> TensorType:
    """`gather_elements` along the last axis."""
    return TensorType(x.dtype, indices.shape)


@kernel(gathered_from_rows, in_memory=(0,), read_once=(1,), epilogue=False, flops=lambda node: 0)
def gather_from_rows(context: KernelContext) -> None:
    (x, indices), (result,), shape = context.inputs, context.outputs, context.shape
    (length, count), line = (x.shape[-1], shape[-1]), CACHE_LINE // x.dtype.itemsize
    # A burst of prefetches would stall, so each group of picks fetches its share of the next row.
    lines = let(ceil_divide(length, line * maximum(count // PICKS, 1)))
    for number, along in each_line(context.machine, shape, len(shape) - 1, 2 * product(shape)):
        row = x.memory + flatten(along(0), x.shape)

        def pick(position: Dimension) -> None:
            found = checked_index(indices[along(let(position, count))], size=length)
            result[number * count + position] = row[let(found, length)]

        for group in loop(count // PICKS):
            for step in loop(lines):
                row.prefetch(length + (group * lines + step) * line)
            for step in range(PICKS):
                pick(group * PICKS + step)
        for step in loop(count % PICKS):
            pick(count // PICKS * PICKS + step)
