"""Kernels that go along lines: reductions, softmax and the norms, running totals and sorting."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from fusewright import ops
from fusewright.codegen.language import INDEX, Expression, Variable, flatten, lift, select, unflatten
from fusewright.codegen.triton.tiles import (
    COLUMNS,
    ROWS,
    Lanes,
    across,
    guarded,
    lanes,
    last_column,
    summing,
    sweep,
    tile_size,
)
from fusewright.ir import Dimension, DType, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.kernels.context import size_hint
from fusewright.kernels.reduce.softmax_and_norms import ROW_OPS, row_definition
from fusewright.kernels.scalar.table import SCALARS
from fusewright.kernels.selection.keys import sorts_before
from fusewright.ops.movement import replaced
from fusewright.ops.reductions import COMBINERS, identity_element
from fusewright.targets.cuda.kernels.context import Gpu, KernelContext, kernel

TILE = 2048
"""The most elements that a program holds at once. A line of up to so many is read only once."""
SHORTEST_SPLIT = 16
"""A program takes about as long for so many tiles as a second kernel takes to start."""


def combine_columns(combiner: str, x: Expression, rows: Lanes, columns: Lanes) -> Expression:
    if combiner == "multiply":
        return last_column(across("cumprod", x, rows, columns), rows, columns)
    result = across({"add": "sum", "maximum": "max", "minimum": "min"}[combiner], x, rows, columns)
    if combiner == "add" or x.dtype.kind != "f":
        return result
    return select(across("max", x.differs(x), rows, columns), np.nan, result)  # Triton's extremes skip NaN.


class Lines:
    """The lines along `axes` of the first operand. A tile has one in each row, and a program takes one set of rows.

    With `each_element`, a line has a row for each of its elements. With `splits`, so many programs share a line.
    """

    def __init__(
        self, context: KernelContext, axes: Sequence[int], each_element: bool = False, splits: int = 1
    ) -> None:
        shape = context.inputs[0].shape
        self.kept = tuple(1 if axis in axes and not each_element else size for axis, size in enumerate(shape))
        self.along = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        count, self.length = product(self.kept), product(self.along)
        # Where neighbours in memory are on different lines, a tile needs many lines to read whole sectors.
        interleaved = product(shape[max(axes, default=-1) + 1 :])
        height = 32 if each_element else tile_size(interleaved, 32)
        self.width = tile_size(size_hint(self.length, 256), TILE // height)
        height = tile_size(count, max(height, 512 // self.width))
        self.splits = splits
        self.split, number = context.grid.spread(splits, ceil_divide(count, height))
        self.rows = lanes(number, height, count, ROWS)

    def index(self, position: Dimension) -> Shape:
        pairs = zip(unflatten(self.rows.at, self.kept), unflatten(position, self.along), strict=True)
        return tuple(outer + inner for outer, inner in pairs)

    def tiles(self) -> Iterator[Lanes]:
        return sweep(self.length, self.width)

    def combine(self, combiner: str, dtype: DType, read: Callable[[Lanes], Expression]) -> Expression:
        """For each line, all that `read` gives along it, combined."""
        identity = lift(identity_element(combiner, dtype), dtype)
        result, steps = Variable(identity), ceil_divide(self.length, self.width * self.splits)
        for step, (total,) in summing(steps, [result], levels=2 if combiner == "add" else 0):
            columns = lanes(self.split * steps + step, self.width, self.length, COLUMNS, self.splits > 1)
            total.value = SCALARS[getattr(ops, combiner)](total.value, select(columns.in_use, read(columns), identity))
        return combine_columns(combiner, result.value, self.rows, Lanes(0, True, self.width))

    def reduce(self, combiner: str, dtype: DType, read: Callable[[Shape], Expression]) -> Expression:
        return self.combine(combiner, dtype, lambda columns: read(self.index(columns.at)))


@kernel(*COMBINERS)
def reduce(context: KernelContext, *, axes: tuple[int, ...], keepdims: bool) -> None:
    (x,), lines = context.inputs, Lines(context, axes)
    context.write(lines.rows.at, lines.reduce(COMBINERS[context.node.op], x.dtype, x.__getitem__))


def split_count(gpu: Gpu, shape: Shape, axes: Sequence[int]) -> int:
    """Among how many programs to share each line, so that a reduction to a few values uses the whole card."""
    elements, length = product(shape), product([shape[axis] for axis in axes])
    if not isinstance(elements, int) or not isinstance(length, int) or not elements:
        return 1
    height = tile_size(product(shape[max(axes, default=-1) + 1 :]), 32)
    programs, steps = ceil_divide(elements, length * height), length * height // TILE
    return max(min(4 * gpu.multiprocessors // programs, steps // 2), 1) if steps >= SHORTEST_SPLIT else 1


@primitive
def partial_reduction(x: Value, *, axes: tuple[int, ...], combiner: str, splits: int) -> TensorType:
    """The reductions of so many parts of each line, as [splits, lines]."""
    return TensorType(x.dtype, (splits, product([size for axis, size in enumerate(x.shape) if axis not in axes])))


@kernel(partial_reduction)
def reduce_parts(context: KernelContext, *, axes: tuple[int, ...], combiner: str, splits: int) -> None:
    (x,), lines = context.inputs, Lines(context, axes, splits=splits)
    context.write(flatten((lines.split, lines.rows.at), context.shape), lines.reduce(combiner, x.dtype, x.__getitem__))


@kernel(*ROW_OPS)
def normalise(context: KernelContext, **attributes: object) -> None:
    """Follows the op's definition: a pass along the line for each reduction, then one to write."""
    given, fusion = context.node.attributes, context.fusion
    lines = Lines(context, given["axes"] if "axes" in given else [given["axis"]])
    result, reductions, _ = row_definition(context)
    for value in reductions:
        assert value.node is not None
        total = lines.reduce(COMBINERS[value.node.op], value.dtype, partial(fusion.read, value.node.inputs[0]))
        fusion = fusion.knowing({value: lambda at, total=total: total})  # type: ignore[misc]
    for columns in lines.tiles():
        at = lines.index(columns.at)
        context.write(flatten(at, context.shape), fusion.read(result, at))


@kernel(ops.argmax, ops.argmin)
def find_extreme(context: KernelContext, *, axis: int, keepdims: bool, last: bool) -> None:
    (x,), lines = context.inputs, Lines(context, [axis])
    extreme = lines.reduce("maximum" if context.node.op is ops.argmax else "minimum", x.dtype, x.__getitem__)

    def candidates(columns: Lanes) -> Expression:
        element = x[lines.index(columns.at)]
        return select(element.equals(extreme) | element.differs(element), lift(columns.at), 0 if last else lines.length)

    context.write(lines.rows.at, lines.combine("maximum" if last else "minimum", INDEX, candidates))


@kernel(ops.cumulative)
def accumulate(context: KernelContext, *, axis: int, combiner: str) -> None:
    (x,), lines = context.inputs, Lines(context, [axis])
    carried = Variable(identity_element(combiner, x.dtype), x.dtype)
    for columns in lines.tiles():
        at = lines.index(columns.at)
        within_tile = across("cumsum" if combiner == "add" else "cumprod", x[at], lines.rows, columns)
        running = SCALARS[getattr(ops, combiner)](carried.value, within_tile)
        context.write(flatten(at, x.shape), running)
        carried.value = last_column(running, lines.rows, columns)


@kernel(ops.argsort, read_once=(), epilogue=False)
def sort_by_counting(context: KernelContext, *, axis: int, descending: bool) -> None:
    """An element's place is the number of those that go before it, which needs no exchange between programs."""
    (x,), length, lines = context.inputs, context.shape[axis], Lines(context, [axis], each_element=True)
    at = unflatten(lines.rows.at, x.shape)
    own = x[at]

    def goes_before(columns: Lanes) -> Expression:
        other = x[replaced(at, axis, columns.at)]
        first, second = (own, other) if descending else (other, own)
        return select(lift(columns.at) < at[axis], ~sorts_before(second, first), sorts_before(first, second)).to(
            np.int32
        )

    place = guarded(lines.combine("add", np.dtype(np.int32), goes_before).to(INDEX), lines.rows.in_use, length)
    context.outputs[0][flatten(replaced(at, axis, place), x.shape)] = lift(at[axis])
