"""A transposed convolution as ordinary ones: each phase of the stride gets filters of its own, and they interleave."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from numpy.typing import DTypeLike

from fusewright import ops
from fusewright.ir import Dimension, Node, Value
from fusewright.ir.dimensions import ceil_divide, maximum, product
from fusewright.ops.movement import pad_axis, replaced

Size = TypeVar("Size", bound=Dimension)


def conv_transpose_by_phases(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None,
    convolve: Callable[..., Value] = ops.conv,
    dtype: DTypeLike | None = None,
) -> Value:
    """`convolve` may be another convolution than `ops.conv`, whose results have another `dtype` than `x`."""
    strides, dilations, groups = (node.attributes[name] for name in ("strides", "dilations", "groups"))
    for axis, (taps, stride, gap) in enumerate(zip(weights.shape[2:], strides, dilations, strict=True)):
        if stride > 1 and (gap > 1 or not isinstance(taps, int)):
            x, strides = _spread(x, axis + 2, stride), replaced(strides, axis, 1)
    axes, lengths = (
        len(strides),
        [ceil_divide(taps, stride) for taps, stride in zip(weights.shape[2:], strides, strict=True)],
    )
    space = [size + (length - 1) * gap for size, length, gap in zip(x.shape[2:], lengths, dilations, strict=True)]

    def phases(chosen: Sequence[tuple[int, int, Dimension]]) -> Value:
        """[batch, *space, groups, *phases, filters], given the first phase, the phases and their taps on some axes."""
        if len(chosen) < axes:
            taps, stride = weights.shape[2 + len(chosen)], strides[len(chosen)]
            longer = int(taps % stride)  # The first phases have one tap more than the others.
            runs = [
                run for run in ((0, longer, taps // stride + 1), (longer, stride - longer, taps // stride)) if run[1]
            ]
            parts = [phases([*chosen, run]) for run in runs]
            return ops.concatenate(*parts, axis=axes + 2 + len(chosen)) if len(parts) > 1 else parts[0]
        _, counts, window = zip(*chosen, strict=True)
        shape = (x.shape[0], *space, groups, *counts, weights.shape[1])
        if 0 in window:
            return ops.full(shape, 0, x.dtype if dtype is None else dtype)
        low, high = (
            [(length - 1) * gap for length, gap in zip(sizes, dilations, strict=True)] for sizes in (window, lengths)
        )
        result = convolve(
            x, _filters(weights, chosen, strides, groups), dilations=dilations, low=low, high=high, groups=groups
        )
        return ops.reshape(ops.move_axis(result, 1, -1), shape=shape)

    order = (0, *_interleave(range(1, axes + 1), range(axes + 2, 2 * axes + 2)), axes + 1, 2 * axes + 2)
    batch, filters, *wanted = node.output.shape
    sizes = [size * stride for size, stride in zip(space, strides, strict=True)]
    result = ops.reshape(ops.transpose(phases([]), permutation=order), shape=(batch, *sizes, filters))
    for axis, (crop, size) in enumerate(zip(node.attributes["low"], wanted, strict=True), 1):
        before, after = maximum(-crop, 0), maximum(crop + size - result.shape[axis], 0)
        result = result if before == after == 0 else pad_axis(result, axis, before, after)
        if size != result.shape[axis]:
            result = ops.slice_axis(result, axis, crop + before, crop + before + size)
    return ops.move_axis(result if bias is None else result + bias, -1, 1)


def _filters(
    weights: Value, chosen: Sequence[tuple[int, int, Dimension]], strides: Sequence[int], groups: int
) -> Value:
    """The taps of the chosen phases, as the weights of a convolution."""
    (channels, filters, *_), (firsts, counts, window) = weights.shape, zip(*chosen, strict=True)
    for axis, stride in enumerate(strides, 2):
        weights = pad_axis(weights, axis, 0, -weights.shape[axis] % stride)
    lengths = [size // stride for size, stride in zip(weights.shape[2:], strides, strict=True)]
    leading = (groups, channels // groups, filters)
    weights = ops.reshape(weights, shape=(*leading, *_interleave(lengths, strides)))
    weights = ops.slice(
        weights,
        starts=(0, 0, 0, *_interleave([0] * len(firsts), firsts)),
        sizes=(*leading, *_interleave(window, counts)),
    )
    weights = ops.transpose(weights, permutation=(0, *range(4, weights.rank, 2), 2, 1, *range(3, weights.rank, 2)))
    weights = ops.reshape(weights, shape=(groups * product(counts) * filters, channels // groups, *window))
    return ops.flip(weights, range(2, weights.rank))


def _spread(x: Value, axis: int, stride: int) -> Value:
    """`x` with zeros between its elements, so that they lie `stride` apart."""
    size, spaced = x.shape[axis], pad_axis(ops.unsqueeze(x, axis + 1), axis + 1, 0, stride - 1)
    return ops.slice_axis(
        ops.reshape(spaced, shape=replaced(x.shape, axis, size * stride)), axis, 0, (size - 1) * stride + 1
    )


def _interleave(first: Iterable[Size], second: Iterable[Size]) -> list[Size]:
    return [item for pair in zip(first, second, strict=True) for item in pair]
