"""The tiled matrix product that matmul, convolution and recurrent layers share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusewright import ops
from fusewright.codegen.language import Expression, Variable, loop, select, unflatten
from fusewright.codegen.triton.tiles import COLUMNS, ROWS, Lanes, dot, lanes, tile_size
from fusewright.ir import Dimension
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.kernels.context import size_hint
from fusewright.kernels.fusion.views import stretched
from fusewright.kernels.scalar.casts import storage
from fusewright.targets.cuda.kernels.context import KernelContext, kernel

SMALLEST_SIDE = 16
"""That of a tensor core's tile."""


class Tile(NamedTuple):
    """A program's part of a matrix product. It goes along the depth by at most `step`."""

    rows: Lanes
    columns: Lanes
    step: int


def multiply(
    context: KernelContext,
    tile: Tile,
    depth: Dimension,
    left: Callable[[Lanes], Expression],
    *rights: Callable[[Dimension], Expression],
) -> Sequence[Expression]:
    """The tile of `left @ right` for each of `rights`. Each reads its operand at some places along the depth."""
    step = tile_size(depth, tile.step, SMALLEST_SIDE)
    sizes = (tile.rows.size, step, tile.columns.size)
    totals = [Variable(0, storage(context.node.output.dtype)) for _ in rights]
    for number in loop(ceil_divide(depth, step)):
        across, down = (lanes(number, step, depth, axis) for axis in (COLUMNS, ROWS))
        a = select(across.in_use, left(across), 0)
        for total, right in zip(totals, rights, strict=True):
            total.value = dot(a, select(down.in_use, right(down.at), 0), total.value, sizes, context.machine.precision)
    return [total.value for total in totals]


def share_tiles(
    context: KernelContext, count: Dimension, rows: Dimension, columns: Dimension
) -> tuple[Dimension, Tile]:
    """Gives a program to each tile of `count` results, and returns the running one's result and tile."""
    # Only float32 has `tl.dot`. Other dtypes hold all the terms of a step at once.
    most = 64 if context.node.output.dtype == np.float32 else SMALLEST_SIDE
    likely = [size_hint(size, 256) for size in (rows, columns)]
    sides = [tile_size(size, most, SMALLEST_SIDE) for size in likely]
    while max(sides) > SMALLEST_SIDE:
        if (
            size_hint(count, 1) * size_hint(product(map(ceil_divide, likely, sides)), 1)
            >= context.machine.multiprocessors
        ):
            break
        sides[sides.index(max(sides))] //= 2
    height, width = sides
    number, row, column = context.grid.spread(count, ceil_divide(rows, height), ceil_divide(columns, width))
    step = min(most, 2048 // max(sides))
    return number, Tile(lanes(row, height, rows, ROWS), lanes(column, width, columns, COLUMNS), step)


@kernel(ops.matmul, read_once=())
def matmul(context: KernelContext) -> None:
    """For operands of two axes or more. Against a single matrix, all the leading axes count as rows."""
    (a, b), (*outer, columns) = context.inputs, context.shape
    split = 0 if product(b.shape[:-2]) == 1 else len(outer) - 1
    batch, row_shape = tuple(outer[:split]), tuple(outer[split:])
    number, tile = share_tiles(context, product(batch), product(row_shape), columns)
    *at, row = (*unflatten(number, batch), *unflatten(tile.rows.at, row_shape))
    a_at, b_at = (stretched(tuple(at), context.shape[:-2], operand.shape[:-2]) for operand in (a, b))
    (total,) = multiply(
        context,
        tile,
        b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1],
        lambda depth: a[(*a_at, row, depth.at)],
        lambda depth: b[(*b_at, depth, tile.columns.at)],
    )
    context.write((number * product(row_shape) + tile.rows.at) * columns + tile.columns.at, total)
