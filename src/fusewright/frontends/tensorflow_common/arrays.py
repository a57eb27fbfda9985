"""Shapes, slicing, joining and rearranging."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.selection import RANK_CHANGES
from fusewright.frontends.shape_arithmetic import integers, is_less, sizes, tensor_of_sizes
from fusewright.frontends.tensorflow_common.functions import single_axis
from fusewright.frontends.tensorflow_common.operators import SHARED, SourceOperator
from fusewright.ir import Dimension, Value, broadcast_shapes, require
from fusewright.ir.dimensions import ceil_divide, maximum, minimum
from fusewright.ops.movement import normal_axis

SHARED.update(
    Shape=lambda operator, x: tensor_of_sizes(x.shape, operator.option("out_type", np.int32)),
    Size=lambda operator, x: ops.as_value(x.size, operator.option("out_type", np.int32)),
    Rank=lambda _, x: ops.constant(x.rank, np.int32),
    BroadcastArgs=lambda _, a, b: tensor_of_sizes(broadcast_shapes(tuple(sizes(a)), tuple(sizes(b))), a.dtype),
    Reshape=lambda _, x, shape: ops.reshape(x, shape=sizes(shape)),
    ExpandDims=lambda _, x, axis: ops.unsqueeze(x, single_axis(axis)),
    Concat=lambda _, axis, *parts: ops.concatenate(*parts, axis=single_axis(axis)),
    ConcatV2=lambda _, *operands: ops.concatenate(*operands[:-1], axis=single_axis(operands[-1])),
    Pack=lambda operator, *parts: ops.stack(parts, operator.option("axis", 0)),
    ReverseV2=lambda _, x, axes: ops.flip(x, integers(axes, "the axes")),
    BroadcastTo=lambda _, x, shape: ops.broadcast_to(x, shape=sizes(shape)),
    Fill=lambda _, shape, fill: ops.full(sizes(shape), fill),
    ZerosLike=lambda _, x: ops.full(x.shape, 0, x.dtype),
    OnesLike=lambda _, x: ops.full(x.shape, 1, x.dtype),
)


@SHARED("StridedSlice")
def strided_slice(operator: SourceOperator, x: Value, begins: Value, ends: Value, strides: Value) -> Value:
    """NumPy's indexing. Bit `i` of each mask says how to read entry `i` of `begins`, `ends` and `strides`."""
    begin, end, ellipsis, new_axis, shrink = (
        operator.option(f"{name}_mask", 0) for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    firsts, lasts, steps = sizes(begins), sizes(ends), integers(strides, "the strides")
    counts_from_start = operator.option("offset", False)
    unnamed = x.rank - sum(not (ellipsis | new_axis) >> place & 1 for place in range(len(steps)))
    if unnamed < 0:
        raise GraphError(f"it has more indices than {x.type} has axes")
    spans: list[tuple[Dimension, Dimension, int]] = []
    shape: list[Dimension] = []
    for place, (first, last, step) in enumerate(zip(firsts, lasts, steps, strict=True)):
        if ellipsis >> place & 1:
            skipped = x.shape[len(spans) :][:unnamed]
            spans += [(0, size, 1) for size in skipped]
            shape += skipped
        elif new_axis >> place & 1:
            shape.append(1)
        elif shrink >> place & 1:
            spans.append((0 if begin >> place & 1 else _from_start(first, x.shape[len(spans)]), 1, 1))
        else:
            bounds = None if begin >> place & 1 else first, None if end >> place & 1 else last
            spans.append(_span(x.shape[len(spans)], *bounds, step, counts_from_start))
            shape.append(spans[-1][1])
    rest = x.shape[len(spans) :]
    starts, counts, gaps = zip(*spans, *((0, size, 1) for size in rest), strict=True) if x.rank else ((), (), ())
    return ops.reshape(ops.slice(x, starts=starts, sizes=counts, steps=gaps), shape=(*shape, *rest))


def _from_start(index: Dimension, length: Dimension) -> Dimension:
    return index + length * is_less(index, 0)


def _span(
    length: Dimension, first: Dimension | None, last: Dimension | None, step: int, counts_from_start: bool
) -> tuple[Dimension, Dimension, int]:
    if not step:
        raise GraphError("a stride cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)
    start, stop = (low, high) if step > 0 else (high, low)
    if first is not None:
        start = minimum(maximum(_from_start(first, length), low), high)
    if last is not None:
        stop = minimum(maximum(_from_start(last + start * counts_from_start, length), low), high)
    return start, maximum(ceil_divide(stop - start if step > 0 else start - stop, abs(step)), 0), step


@SHARED("Slice")
def _slice(_: SourceOperator, x: Value, begins: Value, counts: Value) -> Value:
    """A count of -1 takes the rest of the axis."""
    starts = sizes(begins)
    spans = zip(x.shape, starts, sizes(counts), strict=True)
    return ops.slice(x, starts=starts, sizes=[n + is_less(n, 0) * (size - start + 1) for size, start, n in spans])


@SHARED("Split")
def _split_evenly(operator: SourceOperator, axis: Value, x: Value) -> list[Value]:
    count, total = operator.option("num_split"), x.shape[normal_axis(single_axis(axis), x.rank)]
    if isinstance(total, int) and count > total > 0:
        raise GraphError(f"an axis of length {total} cannot be split into {count} parts")
    return _parts(x, single_axis(axis), [total // count] * count)


@SHARED("SplitV")
def _split(operator: SourceOperator, x: Value, lengths: Value, axis: Value) -> list[Value]:
    require(lengths.size, "equal", operator.option("num_split", lengths.size), "the number of parts")
    return _parts(x, single_axis(axis), sizes(lengths))


def _parts(x: Value, axis: int, lengths: Sequence[Dimension]) -> list[Value]:
    """One of the `lengths` may be -1."""
    total = x.shape[normal_axis(axis, x.rank)]
    lengths = [total - sum(lengths) - 1 if length == -1 else length for length in lengths]
    require(sum(lengths), "equal", total, "the total length of the parts")
    return [ops.slice_axis(x, axis, end - n, end) for n, end in zip(lengths, accumulate(lengths), strict=True)]


@SHARED("Unpack")
def _unstack(operator: SourceOperator, x: Value) -> list[Value]:
    axis, count = operator.option("axis", 0), operator.option("num")
    require(x.shape[normal_axis(axis, x.rank)], "equal", count, "the number of parts")
    return [ops.squeeze(part, axis) for part in _parts(x, axis, [1] * count)]


@SHARED("Transpose")
def _transpose(_: SourceOperator, x: Value, order: Value) -> Value:
    return ops.transpose(x, permutation=[normal_axis(axis, x.rank) for axis in integers(order, "the order")])


@SHARED("Squeeze")
def _squeeze(operator: SourceOperator, x: Value) -> Value:
    """With no axes listed, every axis of length 1 goes. A graph has fixed ranks, so an open size may then not be 1."""
    gone = {normal_axis(axis, x.rank) for axis in operator.option("squeeze_dims", ())}
    if not gone:
        gone = {axis for axis, size in enumerate(x.shape) if size == 1}
        for size in set(x.shape) - {1}:
            subject = f"{RANK_CHANGES} at {operator.name!r} if this size is 1, so pass it in shapes="
            require(minimum(size, 1) * 2, "be at most", size, subject)
    return ops.reshape(x, shape=[size for axis, size in enumerate(x.shape) if axis not in gone])


@SHARED("Pad", "PadV2")
def _pad(operator: SourceOperator, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    amounts = sizes(paddings)
    return ops.pad(
        x, ops.reshape(fill, shape=()) if fill else operator.zero(x.dtype), low=amounts[::2], high=amounts[1::2]
    )


@SHARED("MirrorPad")
def _mirror_pad(operator: SourceOperator, x: Value, paddings: Value) -> Value:
    amounts, skip = sizes(paddings), {"REFLECT": 1, "SYMMETRIC": 0}[operator.option("mode", "REFLECT")]
    for axis, (size, before, after) in enumerate(zip(x.shape, amounts[::2], amounts[1::2], strict=True)):
        if (before, after) != (0, 0):
            first = ops.slice_axis(x, axis, skip, skip + before)
            last = ops.slice_axis(x, axis, size - skip - after, size - skip)
            x = ops.concatenate(ops.flip(first, [axis]), x, ops.flip(last, [axis]), axis=axis)
    return x


@SHARED("Tile")
def _tile(_: SourceOperator, x: Value, multiples: Value) -> Value:
    return ops.tile(x, sizes(multiples))


def _regrouped(x: Value, parts: Sequence[Dimension], order: Sequence[int], shape: Sequence[Dimension]) -> Value:
    return ops.reshape(ops.transpose(ops.reshape(x, shape=parts), permutation=order), shape=shape)


def _block_size(operator: SourceOperator) -> int:
    if operator.option("data_format", "NHWC") != "NHWC":
        raise UnsupportedError("it is supported only with channels last")
    return operator.option("block_size")


def depth_to_space(x: Value, rows: int, columns: int) -> Value:
    """Each pixel's channels become a block of so many pixels."""
    batch, height, width, channels = x.shape
    depth = channels // (rows * columns)
    parts = (batch, height, width, rows, columns, depth)
    return _regrouped(x, parts, (0, 1, 3, 2, 4, 5), (batch, height * rows, width * columns, depth))


SHARED["DepthToSpace"] = lambda operator, x: depth_to_space(x, *[_block_size(operator)] * 2)


@SHARED("SpaceToDepth")
def _space_to_depth(operator: SourceOperator, x: Value) -> Value:
    (batch, height, width, depth), block = x.shape, _block_size(operator)
    parts = (batch, height // block, block, width // block, block, depth)
    return _regrouped(x, parts, (0, 1, 3, 2, 4, 5), (batch, height // block, width // block, depth * block**2))


@SHARED("SpaceToBatchND")
def _space_to_batch(operator: SourceOperator, x: Value, blocks: Value, paddings: Value) -> Value:
    steps, amounts = integers(blocks, "the block shape"), sizes(paddings)
    count, untouched = len(steps), [0] * (x.rank - len(steps) - 1)
    x = ops.pad(x, operator.zero(x.dtype), low=[0, *amounts[::2], *untouched], high=[0, *amounts[1::2], *untouched])
    space, rest = [size // step for size, step in zip(x.shape[1:], steps, strict=False)], x.shape[count + 1 :]
    parts = [x.shape[0], *(n for pair in zip(space, steps, strict=True) for n in pair), *rest]
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, len(parts))]
    return _regrouped(x, parts, order, (x.shape[0] * math.prod(steps), *space, *rest))


@SHARED("BatchToSpaceND")
def _batch_to_space(_: SourceOperator, x: Value, blocks: Value, crops: Value) -> Value:
    steps, amounts = integers(blocks, "the block shape"), sizes(crops)
    count, batch = len(steps), x.shape[0] // math.prod(steps)
    space = [size * step for size, step in zip(x.shape[1:], steps, strict=False)]
    woven = [axis for place in range(count) for axis in (count + 1 + place, place)]
    order = [count, *woven, *range(2 * count + 1, count + x.rank)]
    x = _regrouped(x, (*steps, batch, *x.shape[1:]), order, (batch, *space, *x.shape[count + 1 :]))
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        x = ops.slice_axis(x, axis, before, x.shape[axis] - after)
    return x
