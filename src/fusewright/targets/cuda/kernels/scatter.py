"""Scatter. A program owns some columns of every row and applies the updates in order, so results never vary."""

from __future__ import annotations

from fusewright import ops
from fusewright.codegen.language import let, loop, unflatten
from fusewright.codegen.triton.tiles import COLUMNS, ROWS, barrier, lanes, sweep, tile_size
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.scalar.table import SCALARS
from fusewright.targets.cuda.kernels.context import KernelContext, kernel


@kernel(ops.scatter, read_once=(0, 1, 2), epilogue=False)
def scatter(context: KernelContext, *, reduction: str | None) -> None:
    (x, indices, updates), (result,) = context.inputs, context.outputs
    height, width = x.shape[0], product(x.shape[1:])
    size = tile_size(width, 128)
    (number,) = context.grid.spread(ceil_divide(width, size))
    column = lanes(number, size, width, COLUMNS).at
    at = unflatten(column, x.shape[1:])
    for rows in sweep(height, tile_size(height, 2048 // size), ROWS):
        result[rows.at * width + column] = x[(rows.at, *at)]
    for update in loop(indices.shape[0]):
        offset = let(checked_index(indices[(update,)], size=height)) * width + column
        new = updates[(update, *at)]
        barrier()
        if reduction:
            new = SCALARS[getattr(ops, reduction)](result[offset], new)
            barrier()
        result[offset] = new
