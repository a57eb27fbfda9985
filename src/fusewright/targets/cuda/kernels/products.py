"""The tiled matrix product (GEMM) that matmul, convolution and recurrent layers share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fusewright.codegen.language import Expression, Variable, below, multiply_add, select, unflatten
from fusewright.codegen.triton.tiles import (
    COLUMNS,
    LONGEST_RUN,
    ROWS,
    Lanes,
    across,
    guarded,
    lane_numbers,
    lanes,
    summing,
)
from fusewright.ir import Array, Dimension, DType, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, product, round_up
from fusewright.kernels.context import Source, size_hint
from fusewright.kernels.fusion.views import stretched
from fusewright.targets.cuda.kernels.context import KernelContext, kernel
from fusewright.targets.cuda.kernels.factors import HALVES, add_product, parts_of, parts_of_weights
from fusewright.targets.cuda.kernels.tiling import Tiling, likely

UNROLLED_STEPS = 8
"""Of a matrix-vector product, so that many loads are in flight."""

Left = Callable[[Dimension, Lanes], Expression]
"""Reads a row of the left operand at some places along the depth."""
Right = Callable[[Dimension, Lanes], Sequence[Expression]]
"""Reads the parts of the right operand's tile, given the number of a step along the depth and its places."""


class Tile(NamedTuple):
    """A program's results. A matrix-vector product holds them transposed, so that each warp can sum a column."""

    tiling: Tiling
    row_number: Dimension
    row_count: Dimension
    rows: Lanes
    columns: Lanes
    split: Dimension = 0

    @classmethod
    def at(
        cls, tiling: Tiling, row: Dimension, column: Dimension, shape: tuple[Dimension, Dimension], split: Dimension = 0
    ) -> Tile:
        axes = (COLUMNS, ROWS) if tiling.method == "matrix_vector" else (ROWS, COLUMNS)
        rows = lanes(row, tiling.rows, shape[0], axes[0])
        return cls(tiling, row, shape[0], rows, lanes(column, tiling.columns, shape[1], axes[1]), split)


def step_count(tiling: Tiling, depth: Dimension) -> Dimension:
    """Of each split. The last steps may lie past the depth."""
    steps = ceil_divide(depth, tiling.step * tiling.splits)
    return round_up(steps, _unrolled(tiling, depth))


def _unrolled(tiling: Tiling, depth: Dimension) -> int:
    steps = ceil_divide(likely(depth), tiling.step * tiling.splits)
    return ceil_divide(steps, ceil_divide(steps, UNROLLED_STEPS)) if tiling.method == "matrix_vector" else 1


def _places(tiling: Tiling, number: Dimension, depth: Dimension, axis: int) -> Lanes:
    return lanes(number, tiling.step, depth, axis, step_count(tiling, depth) * tiling.splits * tiling.step != depth)


def multiply(tile: Tile, dtype: DType, depth: Dimension, left: Left, *rights: Right) -> list[Expression]:
    """The tile of `left @ right` for each of `rights`."""
    tiling, steps = tile.tiling, step_count(tile.tiling, depth)
    if tiling.method == "matrix_vector":
        return _multiply_vectors(tile, dtype, depth, left, rights)
    totals, sizes = [Variable(0, dtype) for _ in rights], (tiling.rows, tiling.step, tiling.columns)
    block = 2 * LONGEST_RUN // tiling.step if tiling.method == "multiply_add" else LONGEST_RUN
    for step, sums in summing(steps, totals, block):
        number = tile.split * steps + step
        along, down = (_places(tiling, number, depth, axis) for axis in (COLUMNS, ROWS))
        a = parts_of(select(along.in_use, left(tile.rows.at, along), 0), tiling.method)
        for total, right in zip(sums, rights, strict=True):
            total.value = add_product(a, right(number, down), total.value, sizes, tiling.method)
    return [total.value for total in totals]


def _multiply_vectors(
    tile: Tile, dtype: DType, depth: Dimension, left: Left, rights: Sequence[Right]
) -> list[Expression]:
    tiling, steps, unrolled = tile.tiling, step_count(tile.tiling, depth), _unrolled(tile.tiling, depth)
    # A guard of the weights' shape gives the vectors the weights' layout, so none goes through shared memory.
    everywhere = lane_numbers(tiling.columns, ROWS) < tiling.columns
    rows = [
        tile.row_number * tiling.rows + row for row in range(min(tiling.rows, size_hint(tile.row_count, tiling.rows)))
    ]
    rows = [guarded(row, below(row, tile.row_count), tile.row_count) for row in rows]
    totals = [Variable(0, dtype) for _ in range(len(rights) * len(rows))]
    for group, sums in summing(steps // unrolled, totals, LONGEST_RUN // unrolled):
        numbers = [tile.split * steps + group * unrolled + step for step in range(unrolled)]
        places = [_places(tiling, number, depth, COLUMNS) for number in numbers]
        # Weights come first, as they can be loaded while the kernel before this one runs.
        weights = [[right(*pair)[0] for right in rights] for pair in zip(numbers, places, strict=True)]
        for along, own_weights in zip(places, weights, strict=True):
            repeated = along._replace(at=guarded(along.at, everywhere, depth))
            vectors = [select(along.in_use, left(row, repeated), 0) for row in rows]
            for total, (b, a) in zip(sums, ((b, a) for b in own_weights for a in vectors), strict=True):
                total.value = multiply_add(a, b, total.value)
    results = [across("sum", total.value, tile.columns, Lanes(0, True, tiling.step)) for total in totals]
    row = lane_numbers(tile.rows.size, COLUMNS)
    return [
        reduce(lambda rest, n: select(row.equals(n), results[first + n], rest), range(1, len(rows)), results[first])  # noqa: B023
        for first in range(0, len(results), len(rows))
    ]


def unpacked(tiling: Tiling, read: Callable[[Dimension], Expression]) -> Right:
    """A right operand that `read` gives at any places along the depth."""
    return lambda number, places: parts_of(select(places.in_use, read(places.at), 0), tiling.method)


def pack(weights: Array, tiling: Tiling) -> Array:
    """From [..., depth, columns] to [..., tiles of columns, steps, parts, a step's elements], filled up with zeros."""
    *batch, depth, columns = weights.shape
    steps, tiles = likely(step_count(tiling, depth)) * tiling.splits, ceil_divide(columns, tiling.columns)
    filling = [(0, 0)] * len(batch) + [(0, steps * tiling.step - depth), (0, tiles * tiling.columns - columns)]
    blocks = np.pad(weights, filling).reshape(*batch, steps, tiling.step, tiles, tiling.columns)
    blocks = np.moveaxis(blocks, -2, -4)
    blocks = blocks if tiling.method == "multiply_add" else blocks.swapaxes(-1, -2)
    return np.stack(parts_of_weights(blocks.reshape(*batch, tiles, steps, -1), tiling.method), -2)


def _packed(tiling: Tiling, weights: Source, at: Shape, columns: Dimension) -> Right:
    down, along = (COLUMNS, ROWS) if tiling.method == "matrix_vector" else (ROWS, COLUMNS)
    # All lanes of a single column have the same index and write the same element, so none may read the filling.
    width = 1 if columns == 1 else tiling.columns

    def read(number: Dimension, places: Lanes) -> list[Expression]:
        place, column = lanes(0, tiling.step, tiling.step, down).at, lanes(0, width, width, along).at
        offset = place * tiling.columns + column if tiling.method == "multiply_add" else column * tiling.step + place
        parts = (weights.locate((*at, number, part, offset)) for part in range(likely(weights.shape[-2])))
        return [part.view(HALVES.get(tiling.method, part.dtype))[0] for part in parts]

    return read


def write_products(
    context: KernelContext,
    sizes: tuple[Dimension, Dimension, Dimension, Dimension],
    left: Callable[[Dimension, Dimension, Lanes], Expression],
    matrix: Callable[[Dimension], Shape],
    offset: Callable[[Dimension, Dimension, Dimension], Dimension],
) -> None:
    """Computes products, of which `sizes` are the count, the rows, the columns and the depth.

    Each function first takes the number of a product. `matrix` gives its index in the node's second operand, and
    `offset` that of a row and a column in the result. Each split of the depth writes a result of its own.
    """
    (count, rows, columns, depth), b, grid = sizes, context.inputs[1], context.grid
    tiling: Tiling = context.node.attributes["tiling"]
    grid.warps, grid.stages = tiling.warps, tiling.stages
    tiles = (ceil_divide(rows, tiling.rows), ceil_divide(columns, tiling.columns))
    split, number, row, column = grid.spread(tiling.splits, count, *tiles)
    tile, at = Tile.at(tiling, row, column, (rows, columns), split), matrix(number)
    if context.node.attributes["packed"]:
        right = _packed(tiling, b, (*at, column), columns)
    else:
        right = unpacked(tiling, lambda place: b[(*at, place, tile.columns.at)])
    (total,) = multiply(tile, context.inputs[0].dtype, depth, lambda row, places: left(number, row, places), right)
    context.write(split * count * rows * columns + offset(number, tile.rows.at, tile.columns.at), total)


def split_shape(shape: Shape, tiling: Tiling | None) -> Shape:
    return (tiling.splits, *shape) if tiling and tiling.splits > 1 else shape


def matmul_rows(shape: Shape, batch: Shape) -> tuple[Shape, Shape]:
    """The axes of a result that count its products, and those of their rows: all of them, against a single matrix."""
    first = 0 if product(batch) == 1 else len(shape) - 2
    return shape[:first], shape[first:-1]


@primitive
def gemm(a: Value, b: Value, *, shape: Shape, depth: Dimension, tiling: Tiling, packed: bool) -> TensorType:
    """A matmul of operands with two axes or more, whose result has `shape`. If `packed`, `b` is as `pack` gives it."""
    return TensorType(a.dtype, split_shape(shape, tiling))


@kernel(gemm, read_once=())
def multiply_matrices(context: KernelContext, *, shape: Shape, depth: Dimension, tiling: Tiling, packed: bool) -> None:
    a, b = context.inputs
    b_batch = b.shape[: -4 if packed else -2]
    batch, row_shape = matmul_rows(shape, b_batch)
    rows, columns = product(row_shape), shape[-1]

    def left(number: Dimension, row: Dimension, places: Lanes) -> Expression:
        *at, last = (*unflatten(number, batch), *unflatten(row, row_shape))
        return a[(*stretched(tuple(at), shape[:-2], a.shape[:-2]), last, places.at)]

    write_products(
        context,
        (product(batch), rows, columns, depth),
        left,
        lambda number: stretched(unflatten(number, batch), batch, b_batch) if batch else (0,) * len(b_batch),
        lambda number, row, column: (number * rows + row) * columns + column,
    )
