"""Scatter. A program owns some columns of every row and applies the updates in order, so results never vary."""

from __future__ import annotations

from fusewright import ops
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.kernels.language import let, loop, unflatten
from fusewright.kernels.movers import checked_index
from fusewright.kernels.scalars import SCALARS
from fusewright.targets.cuda.kernels.work import Work, kernel
from fusewright.targets.cuda.tiles import COLUMNS, ROWS, barrier, lanes, sweep, tile_size


@kernel(ops.scatter, read_once=(0, 1, 2), epilogue=False)
def scatter(work: Work, *, reduction: str | None) -> None:
    (x, indices, updates), (result,) = work.inputs, work.outputs
    height, width = x.shape[0], product(x.shape[1:])
    size = tile_size(width, 128)
    (number,) = work.grid.spread(ceil_divide(width, size))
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
