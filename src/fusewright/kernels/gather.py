"""Gathering much of each row of a large tensor. The processor cannot foresee such reads, so rows are prefetched."""

from __future__ import annotations

from fusewright.codegen.language import flatten, let, loop
from fusewright.ir import TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.lines import each_line
from fusewright.machine import CACHE_LINE


@primitive
def gathered_from_rows(x: Value, indices: Value) -> TensorType:
    """`gather_elements` along the last axis."""
    return TensorType(x.dtype, indices.shape)


@kernel(gathered_from_rows, in_memory=(0,), read_once=(1,), epilogue=False, flops=lambda node: 0)
def gather_from_rows(context: KernelContext) -> None:
    (x, indices), (result,), shape = context.inputs, context.outputs, context.shape
    length, line = x.shape[-1], CACHE_LINE // x.dtype.itemsize
    for number, along in each_line(context.machine, shape, len(shape) - 1, 2 * product(shape)):
        row = x.memory + flatten(along(0), x.shape)
        for step in loop(ceil_divide(length, line)):
            row.prefetch(length + step * line)
        for position in loop(shape[-1]):
            result[number * shape[-1] + position] = row[
                let(checked_index(indices[along(position)], size=length), length)
            ]
