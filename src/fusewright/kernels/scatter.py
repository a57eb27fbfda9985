"""Scatter: a copy of the operand, whose rows are then updated in the order of the indices."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright import ops
from fusewright.codegen.language import all_of, below, flatten, let, loop, loops, mark, vectors, when
from fusewright.ir import Dimension, Shape
from fusewright.ir.dimensions import product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.scalar.table import SCALARS
from fusewright.kernels.tasks import share, split, tasks_wanted
from fusewright.machine.costs import SHORT_ROW, size_hint
from fusewright.machine.variants import variant

SHARED_SCATTER = variant("shared_scatter", "Each thread applies the updates that fall on its own rows.")


@kernel(ops.scatter, read_once=(0, 1, 2), epilogue=False, updates_results=True, flops=lambda node: node.inputs[2].size)
def scatter(context: KernelContext, *, reduction: str | None) -> None:
    x, indices, updates = context.inputs
    (result,), machine = context.outputs, context.machine
    rows, size = x.shape[0], product(x.shape[1:])

    def update_rows(first: Dimension, count: Dimension) -> None:
        for update in loop(indices.shape[0]):
            row = let(checked_index(indices[(update,)], size=rows), rows)
            with when(all_of(below(first - 1, row), below(row, first + count))):
                for at in _row_elements(x.shape[1:], machine.lanes):
                    offset, new = flatten((row, *at), x.shape), updates[(update, *at)]
                    result[offset] = SCALARS[getattr(ops, reduction)](result[offset], new) if reduction else new

    for at in elements(machine, x.shape):
        result[flatten(at, x.shape)] = x[at]
    if not machine.threaded or not SHARED_SCATTER.wanted(size_hint(size) >= SHORT_ROW):
        return update_rows(0, rows)
    # Each thread goes through all the indices and takes those of its own rows, which keeps their order.
    cycles = indices.shape[0] * (4 * size // machine.lanes + 16)
    for (part,) in share(machine, cycles, split(rows, 1, tasks_wanted(machine, cycles, each=1))):
        mark(SHARED_SCATTER)
        update_rows(*part)


def _row_elements(shape: Shape, lanes: int) -> Iterator[Shape]:
    for outer in loops(shape[:-1]):
        yield from ((*outer, column) for column in vectors(shape[-1], lanes)) if shape else [()]
