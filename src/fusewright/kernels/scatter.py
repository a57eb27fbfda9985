"""Scatter: a copy of the operand, whose rows are then updated one after another."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright import ops
from fusewright.codegen.language import flatten, let, loop, loops, vectors
from fusewright.ir import Shape
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.scalar.table import SCALARS


@kernel(ops.scatter, read_once=(0, 1, 2), epilogue=False, updates_results=True, flops=lambda node: node.inputs[2].size)
def scatter(context: KernelContext, *, reduction: str | None) -> None:
    x, indices, updates = context.inputs
    (result,) = context.outputs
    for at in elements(context.machine, x.shape):
        result[flatten(at, x.shape)] = x[at]
    for update in loop(indices.shape[0]):
        row = let(checked_index(indices[(update,)], size=x.shape[0]), x.shape[0])
        for at in _row_elements(x.shape[1:], context.machine.lanes):
            offset, new = flatten((row, *at), x.shape), updates[(update, *at)]
            result[offset] = SCALARS[getattr(ops, reduction)](result[offset], new) if reduction else new


def _row_elements(shape: Shape, lanes: int) -> Iterator[Shape]:
    for outer in loops(shape[:-1]):
        yield from ((*outer, column) for column in vectors(shape[-1], lanes)) if shape else [()]
