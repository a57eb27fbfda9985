"""ATen's ops that make tensors, or move and index their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.pytorch.registry import Operand, Scalar, converts, register
from fusewright.ir import Dimension, Shape, Value, broadcast_shapes, is_integer
from fusewright.ir.dimensions import LARGEST_SIZE, at_most, ceil_divide, maximum, minimum, product
from fusewright.ops.movement import normal_axis

SCATTER_REDUCTIONS = {None: None, "add": "add", "sum": "add", "multiply": "multiply", "prod": "multiply"}
SCATTER_REDUCTIONS |= {"amax": "maximum", "amin": "minimum"}


def _exactly(number: Operand) -> Value:
    return ops.as_value(number, np.float64 if isinstance(number, float) else None)


def _from_start(index: Dimension, length: Dimension) -> Dimension:
    """A negative index counts from the end."""
    return index if at_most(0, index) else index + length * minimum(maximum(-index, 0), 1)


def _not_negative(indices: Value, x: Value, axis: int) -> Value:
    """For the ops that take a negative index as an error, and not as one that counts from the end."""
    return ops.where(indices < 0, x.shape[normal_axis(axis, x.rank)], indices)


@converts("arange")
def _(*bounds: Scalar) -> Value:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if isinstance(start, float) or isinstance(stop, float) or isinstance(step, float):
        if not all(isinstance(bound, (int, float)) for bound in bounds):
            raise UnsupportedError("its length is no polynomial of sizes")
        return ops.constant(np.arange(math.ceil((stop - start) / step)) * step + start)  # type: ignore[operator]
    count = ceil_divide(stop - start, step) if at_most(0, step) else ceil_divide(start - stop, -step)
    return ops.iota(size=count) * step + start


@converts("expand")
def _(x: Value, size: Shape, implicit: bool = False) -> Value:
    pairs = zip(size, (1,) * (len(size) - x.rank) + x.shape, strict=True)
    return ops.broadcast_to(x, shape=[old if new == -1 else new for new, old in pairs])


@converts("squeeze")
def _(x: Value, dim: int | Sequence[int] | None = None) -> Value:
    axes = range(x.rank) if dim is None or not x.rank else np.mod(np.ravel(dim), x.rank)
    return ops.reshape(x, shape=[size for axis, size in enumerate(x.shape) if axis not in axes or size != 1])


@converts("slice")
def _(x: Value, dim: int = 0, start: Dimension | None = None, end: Dimension | None = None, step: int = 1) -> Value:
    length = x.shape[dim]
    start, end = (
        length if bound is None or at_most(LARGEST_SIZE, bound) else maximum(_from_start(bound, length), 0)
        for bound in (start or 0, end)
    )
    end = minimum(end, length)
    return ops.slice_axis(x, dim, minimum(start, end), end, step)


@converts("select")
def _(x: Value, dim: int, index: Dimension) -> Value:
    index = _from_start(index, x.shape[dim])
    return ops.squeeze(ops.slice_axis(x, dim, index, index + 1), dim)


@converts("split_with_sizes")
def _(x: Value, split_sizes: Shape, dim: int = 0) -> list[Value]:
    edges = itertools.pairwise(itertools.accumulate(split_sizes, initial=0))
    return [ops.slice_axis(x, dim, start, stop) for start, stop in edges]


@converts("cat", promotes=True)
def _(tensors: Sequence[Value], dim: int = 0) -> Value:
    """PyTorch skips empty vectors, whatever the rank of the others."""
    return ops.concatenate(*([part for part in tensors if part.shape != (0,)] or tensors[:1]), axis=dim)


@converts("repeat")
def _(x: Value, repeats: Shape) -> Value:
    return ops.tile(ops.reshaped(x, (1,) * (len(repeats) - x.rank) + x.shape), repeats)


@converts("constant_pad_nd")
def _(x: Value, pad: Shape, value: Operand = 0) -> Value:
    """`pad` starts at the last axis. Negative padding cuts."""
    low, high = ((0,) * (x.rank - len(pad) // 2) + tuple(reversed(pad[side::2])) for side in (0, 1))
    starts = [maximum(-edge, 0) for edge in low]
    sizes = [size - start + minimum(edge, 0) for size, start, edge in zip(x.shape, starts, high, strict=True)]
    low, high = (tuple(maximum(edge, 0) for edge in edges) for edges in (low, high))
    x = ops.pad(x, ops.as_dtype(_exactly(value), x.dtype), low=low, high=high)
    return ops.slice(x, starts=starts, sizes=[sum(items) for items in zip(sizes, low, high, strict=True)])


def _indexed_axes(indices: Sequence[Value | None]) -> tuple[dict[int, Value], Shape, int]:
    """The indices by axis, the shape that they broadcast to, and the axis at which that stands in the result."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not all(is_integer(index.dtype) and index.dtype != np.uint8 for index in given.values()):
        raise UnsupportedError("it indexes by a mask")
    adjacent = max(given) - min(given) + 1 == len(given)
    return given, broadcast_shapes(*(index.shape for index in given.values())), min(given) if adjacent else 0


def _as_rows(x: Value, given: dict[int, Value]) -> tuple[Value, Value, list[int]]:
    """`x` with the indexed axes merged into a first axis, the positions along that, and the new order of the axes."""
    order = [*given, *(axis for axis in range(x.rank) if axis not in given)]
    positions = ops.constant(0, np.int64)
    for axis, index in given.items():
        positions = positions * x.shape[axis] + ops.checked_index(index, size=x.shape[axis])
    x = ops.transpose(x, permutation=order)
    return ops.reshape(x, shape=(product(x.shape[: len(given)]), *x.shape[len(given) :])), positions, order


def _moved(x: Value, count: int, source: int, destination: int) -> Value:
    """`move_axis` for `count` neighbouring axes."""
    others = [axis for axis in range(x.rank) if not source <= axis < source + count]
    return ops.transpose(x, permutation=(*others[:destination], *range(source, source + count), *others[destination:]))


@converts("index _unsafe_index")
def _(x: Value, indices: Sequence[Value | None]) -> Value:
    given, shape, place = _indexed_axes(indices)
    if len(given) == 1:
        return ops.gather(x, given[place], axis=place)
    # Resizing indexes a grid, whose axes can be gathered one by one.
    grid = {place + axis: (size, *(1,) * (len(shape) - axis - 1)) for axis, size in enumerate(shape)}
    if grid == {axis: index.shape for axis, index in given.items()}:
        for axis, index in given.items():
            x = ops.gather(x, ops.flattened(index), axis=axis)
        return x
    rows, positions, _ = _as_rows(x, given)
    return _moved(ops.gather(rows, positions), len(shape), 0, place)


def _scattered(x: Value, given: dict[int, Value], updates: Value, reduction: str | None) -> Value:
    """`updates` has the indices' axes first, and then those of `x` that are not indexed."""
    rows, positions, order = _as_rows(x, given)
    updates = ops.reshape(ops.as_dtype(updates, x.dtype), shape=(positions.size, *rows.shape[1:]))
    rows = ops.scatter(rows, ops.flattened(positions), updates, reduction=reduction)
    restored = ops.reshape(rows, shape=[x.shape[axis] for axis in order])
    return ops.transpose(restored, permutation=np.argsort(order).tolist())


@converts("index_put _unsafe_index_put")
def _(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == np.bool_ and not values.rank and not accumulate:
        mask = ops.reshape(mask, shape=mask.shape + (1,) * (x.rank - mask.rank))
        return ops.where(mask, ops.as_dtype(values, x.dtype), x)
    given, shape, place = _indexed_axes(indices)
    kept = [size for axis, size in enumerate(x.shape) if axis not in given]
    values = _moved(ops.broadcast_to(values, shape=(*kept[:place], *shape, *kept[place:])), len(shape), place, 0)
    return _scattered(x, given, values, "add" if accumulate else None)


@converts("scatter scatter_reduce")
def _scatter(
    x: Value, dim: int, index: Value, src: Operand, reduce: str | None = None, include_self: bool = True
) -> Value:
    if not include_self or reduce not in SCATTER_REDUCTIONS:
        raise UnsupportedError("it takes a mean, or leaves the old elements out")
    given = {axis: ops.along_axis(ops.iota(size=size), axis, x.rank) for axis, size in enumerate(index.shape)}
    given[normal_axis(dim, x.rank)] = _not_negative(index, x, dim)
    src = _exactly(src)
    updates = ops.slice(src, starts=(0,) * x.rank, sizes=index.shape) if src.rank else ops.full(index.shape, src)
    return _scattered(x, given, updates, SCATTER_REDUCTIONS[reduce])


@converts("slice_scatter")
def _(
    x: Value, src: Value, dim: int = 0, start: Dimension | None = None, end: Dimension | None = None, step: int = 1
) -> Value:
    dim, src, length = normal_axis(dim, x.rank), ops.as_dtype(src, x.dtype), x.shape[dim]
    start = minimum(maximum(_from_start(start or 0, length), 0), length)
    if step != 1:
        return _scattered(x, {dim: ops.iota(size=src.shape[dim]) * step + start}, ops.move_axis(src, dim, 0), None)
    after = ops.slice_axis(x, dim, start + src.shape[dim], length)
    return ops.concatenate(ops.slice_axis(x, dim, 0, start), src, after, axis=dim)


@converts("unfold")
def _(x: Value, dimension: int, size: int, step: int) -> Value:
    axis = normal_axis(dimension, x.rank)
    starts = ops.unsqueeze(ops.iota(size=(x.shape[axis] - size) // step + 1), 1) * step
    return ops.move_axis(ops.gather(x, starts + ops.iota(size=size), axis=axis), axis + 1, -1)


def _index_select(x: Value, dim: int, index: Value) -> Value:
    return ops.gather(x, _not_negative(ops.flattened(index), x, dim), axis=dim)


register(
    {
        "alias clone lift_fresh_copy": lambda x: x,
        "copy": lambda x, src, non_blocking=False: ops.broadcast_to(src, shape=x.shape),
        "scalar_tensor": _exactly,
        "full": lambda size, fill_value: ops.full(size, _exactly(fill_value)),
        "full_like": lambda x, fill_value: ops.full(x.shape, _exactly(fill_value)),
        "empty empty_permuted empty_strided": lambda size, order=(): ops.full(size, 0),
        "view.default": lambda x, size: ops.reshape(x, shape=size),
        "permute": lambda x, dims: ops.transpose(x, permutation=[axis % x.rank for axis in dims]),
        "unsqueeze": ops.unsqueeze,
        "flip": ops.flip,
        "embedding": lambda weight, indices, *training: ops.gather(weight, _not_negative(indices, weight, 0)),
        "index_select": _index_select,
        "gather": lambda x, dim, index: ops.gather_elements(x, _not_negative(index, x, dim), axis=dim),
        "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, "add"),
    }
)
