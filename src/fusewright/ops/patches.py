"""The windows of a tensor as axes of their own, and the way back. Gradients of convolution and pooling use both."""

from __future__ import annotations

from functools import reduce

import numpy as np

from fusewright.ir import Dimension, Shape, Value
from fusewright.ops.elementwise import add
from fusewright.ops.indexing import gather, scatter_sum
from fusewright.ops.movement import pad, pad_axis, replaced, reshape, slice, slice_axis, unsqueeze
from fusewright.ops.sources import constant, iota

MOST_LAYERS = 8
"""`fold` scatters instead if more windows than this overlap along an axis."""


def _positions(count: Dimension, taps: Dimension, step: int, gap: int) -> Value:
    """Where each tap of each window lies along a padded axis, as [count, taps]."""
    return unsqueeze(iota(size=count), 1) * step + iota(size=taps) * gap


def unfold(
    x: Value,
    counts: Shape,
    fill: float,
    *,
    window: Shape,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    **edges: Shape,
) -> Value:
    """From [batch, channels, *space] to [batch, channels, count, taps, count, taps, ...]. `edges` are `low`, `high`."""
    low, high = (0, 0, *edges["low"]), (0, 0, *edges["high"])
    if any(size != 0 for size in low + high):
        x = pad(x, constant(np.array(fill, x.dtype)), low=low, high=high)
    for axis, (count, taps, step, gap) in reversed(
        list(enumerate(zip(counts, window, strides, dilations, strict=True), 2))
    ):
        if taps == step and gap == 1:  # The windows tile the axis.
            x = reshape(slice_axis(x, axis, 0, count * taps), shape=replaced(x.shape, axis, count, taps))
        else:
            x = gather(x, _positions(count, taps, step, gap), axis=axis)
    return x


def fold(
    patches: Value,
    space: Shape,
    *,
    window: Shape,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    low: Shape,
    high: Shape,
) -> Value:
    """The transpose of `unfold`: each element is the sum of the taps that lie on it."""
    spans = zip(space, window, strides, dilations, low, high, strict=True)
    for axis, (size, taps, step, gap, before, after) in enumerate(spans, 2):
        count, padded = patches.shape[axis], before + size + after
        if gap == 1 and isinstance(taps, int) and taps <= step * MOST_LAYERS:
            patches = _overlaid(patches, axis, taps, step, padded)
        else:
            patches = scatter_sum(patches, _positions(count, taps, step, gap), axis, padded)
    shape = (*patches.shape[:2], *space)
    return patches if patches.shape == shape else slice(patches, starts=(0, 0, *low), sizes=shape)


def _overlaid(patches: Value, axis: int, taps: int, step: int, length: Dimension) -> Value:
    """Each run of `step` taps tiles the axis, so the sum is of a few shifted views. It fuses, unlike a scatter."""
    count, layers = patches.shape[axis], []
    for first in range(0, taps, step):
        run = min(step, taps - first)
        layer = pad_axis(slice_axis(patches, axis + 1, first, first + run), axis + 1, 0, step - run)
        layer = reshape(layer, shape=(*patches.shape[:axis], count * step, *patches.shape[axis + 2 :]))
        used = (count - 1) * step + run
        layers.append(pad_axis(slice_axis(layer, axis, 0, used), axis, first, length - first - used))
    return reduce(add, layers)


def spread(x: Value) -> Value:
    """One value for each window, reshaped to broadcast against the result of `unfold`."""
    return reshape(x, shape=(*x.shape[:2], *(size for count in x.shape[2:] for size in (count, 1))))
