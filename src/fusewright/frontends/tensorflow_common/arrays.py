"""Slicing, joining and rearranging, as TensorFlow defines them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.tensorflow_common.contents import integers, sizes
from fusewright.ir import Dimension, Value, require
from fusewright.ir.dimensions import at_most, ceil_divide, maximum, minimum
from fusewright.ops.movement import normal_axis


def strided_slice(
    x: Value,
    begins: Value,
    ends: Value,
    strides: Value,
    *,
    begin: int,
    end: int,
    ellipsis: int,
    new_axis: int,
    shrink: int,
) -> Value:
    """NumPy's indexing. Bit `i` of each mask says how to read entry `i` of `begins`, `ends` and `strides`."""
    entries = list(enumerate(zip(sizes(begins), sizes(ends), integers(strides, "the strides"), strict=True)))
    unnamed = x.rank - sum(not (ellipsis | new_axis) >> place & 1 for place, _ in entries)
    if unnamed < 0:
        raise GraphError(f"it has more indices than {x.type} has axes")
    spans: list[tuple[Dimension, Dimension, int]] = []
    shape: list[Dimension] = []
    for place, (first, last, step) in entries:
        if ellipsis >> place & 1:
            whole = x.shape[len(spans) :][:unnamed]
            spans += [(0, size, 1) for size in whole]
            shape += whole
        elif new_axis >> place & 1:
            shape.append(1)
        elif shrink >> place & 1:
            spans.append((0 if begin >> place & 1 else _from_start(first, x.shape[len(spans)]), 1, 1))
        else:
            bounds = None if begin >> place & 1 else first, None if end >> place & 1 else last
            spans.append(_span(x.shape[len(spans)], *bounds, step))
            shape.append(spans[-1][1])
    rest = x.shape[len(spans) :]
    starts, counts, steps = zip(*spans, *((0, size, 1) for size in rest), strict=True) if x.rank else ((), (), ())
    return ops.reshape(ops.slice(x, starts=starts, sizes=counts, steps=steps), shape=(*shape, *rest))


def _from_start(index: Dimension, length: Dimension) -> Dimension:
    return index if at_most(0, index) else index + length * minimum(maximum(-index, 0), 1)


def _span(length: Dimension, first: Any, last: Any, step: int) -> tuple[Dimension, Dimension, int]:
    if not step:
        raise GraphError("a stride cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)
    start, stop = (
        default if index is None else minimum(maximum(_from_start(index, length), low), high)
        for index, default in zip((first, last), (low, high) if step > 0 else (high, low), strict=True)
    )
    return start, maximum(ceil_divide(stop - start if step > 0 else start - stop, abs(step)), 0), step


def slice_from(x: Value, begins: Value, counts: Value) -> Value:
    """A count of -1 takes the rest of the axis."""
    starts = sizes(begins)
    spans = zip(x.shape, starts, sizes(counts), strict=True)
    return ops.slice(x, starts=starts, sizes=[size - start if count == -1 else count for size, start, count in spans])


def split(x: Value, axis: Value, lengths: Sequence[Dimension] | int) -> list[Value]:
    """Parts of these `lengths`, of which one may be -1, or this many equal parts."""
    (position,) = integers(axis, "the axis")
    total = x.shape[normal_axis(position, x.rank)]
    if isinstance(lengths, int) and isinstance(total, int) and lengths > total > 0:
        raise GraphError(f"an axis of length {total} cannot be split into {lengths} parts")
    listed = [total // lengths] * lengths if isinstance(lengths, int) else lengths
    parts = [total - sum(listed) - 1 if length == -1 else length for length in listed]
    require(sum(parts), "equal", total, "the total length of the parts")
    return [ops.slice_axis(x, position, end - n, end) for n, end in zip(parts, accumulate(parts), strict=True)]


def transpose(x: Value, order: Value) -> Value:
    return ops.transpose(x, permutation=[normal_axis(axis, x.rank) for axis in integers(order, "the order")])


def stack(parts: Sequence[Value], axis: int) -> Value:
    return ops.concatenate(*(ops.unsqueeze(part, axis) for part in parts), axis=axis)


def unstack(x: Value, axis: int, count: int) -> list[Value]:
    require(x.shape[normal_axis(axis, x.rank)], "equal", count, "the number of parts")
    return [ops.squeeze(ops.slice_axis(x, axis, index, index + 1), axis) for index in range(count)]


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    """With no `axes`, every axis of length one goes."""
    gone = {normal_axis(axis, x.rank) for axis in axes} or {axis for axis, size in enumerate(x.shape) if size == 1}
    return ops.reshape(x, shape=[size for axis, size in enumerate(x.shape) if axis not in gone])


def pad(x: Value, paddings: Value, fill: Value | None = None) -> Value:
    amounts = sizes(paddings)
    return ops.pad(x, fill and ops.reshape(fill, shape=()), low=amounts[::2], high=amounts[1::2])


def mirror_pad(x: Value, paddings: Value, repeats_edge: bool) -> Value:
    amounts, skip = integers(paddings, "the padding"), int(not repeats_edge)
    for axis, (size, before, after) in enumerate(zip(x.shape, amounts[::2], amounts[1::2], strict=True)):
        if before or after:
            edges = [
                ops.slice_axis(x, axis, skip, skip + before),
                ops.slice_axis(x, axis, size - skip - after, size - skip),
            ]
            x = ops.concatenate(ops.flip(edges[0], [axis]), x, ops.flip(edges[1], [axis]), axis=axis)
    return x


def tile(x: Value, multiples: Value) -> Value:
    pairs = list(zip(sizes(multiples), x.shape, strict=True))
    spaced = ops.reshape(x, shape=[n for _, size in pairs for n in (1, size)])
    repeated = ops.broadcast_to(spaced, shape=[n for pair in pairs for n in pair])
    return ops.reshape(repeated, shape=[count * size for count, size in pairs])


def gather(x: Value, indices: Value, axis: int, batch_axes: int) -> Value:
    if batch_axes:
        raise UnsupportedError("gathering with batch axes is not supported")
    return ops.gather(x, indices, axis=axis)


def _regrouped(x: Value, parts: Sequence[Dimension], order: Sequence[int], shape: Sequence[Dimension]) -> Value:
    return ops.reshape(ops.transpose(ops.reshape(x, shape=parts), permutation=order), shape=shape)


def depth_to_space(x: Value, block: int) -> Value:
    batch, height, width, channels = x.shape
    depth = channels // block**2
    parts = (batch, height, width, block, block, depth)
    return _regrouped(x, parts, (0, 1, 3, 2, 4, 5), (batch, height * block, width * block, depth))


def space_to_depth(x: Value, block: int) -> Value:
    batch, height, width, depth = x.shape
    parts = (batch, height // block, block, width // block, block, depth)
    return _regrouped(x, parts, (0, 1, 3, 2, 4, 5), (batch, height // block, width // block, depth * block**2))


def space_to_batch(x: Value, blocks: Value, paddings: Value, fill: Value | None = None) -> Value:
    steps, amounts = integers(blocks, "the block shape"), sizes(paddings)
    count, untouched = len(steps), [0] * (x.rank - len(steps) - 1)
    x = ops.pad(x, fill, low=[0, *amounts[::2], *untouched], high=[0, *amounts[1::2], *untouched])
    space, rest = [size // step for size, step in zip(x.shape[1:], steps, strict=False)], x.shape[count + 1 :]
    parts = [x.shape[0], *(n for pair in zip(space, steps, strict=True) for n in pair), *rest]
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, len(parts))]
    return _regrouped(x, parts, order, (-1, *space, *rest))


def batch_to_space(x: Value, blocks: Value, crops: Value) -> Value:
    steps, amounts = integers(blocks, "the block shape"), sizes(crops)
    count = len(steps)
    space = [size * step for size, step in zip(x.shape[1:], steps, strict=False)]
    woven = [axis for place in range(count) for axis in (count + 1 + place, place)]
    order = [count, *woven, *range(2 * count + 1, count + x.rank)]
    x = _regrouped(x, (*steps, -1, *x.shape[1:]), order, (-1, *space, *x.shape[count + 1 :]))
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        x = ops.slice_axis(x, axis, before, x.shape[axis] - after)
    return x
