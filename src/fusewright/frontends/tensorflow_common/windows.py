"""Channels-last images, and SAME padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from fusewright import ops
from fusewright.ir import Dimension, Shape, Value
from fusewright.ops.windows import same_padding


class Placement(TypedDict):
    """The attributes of a convolution or pool."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    low: Shape
    high: Shape


def permuted(x: Value, *permutation: int) -> Value:
    """A transpose. A constant stays one, as a view."""
    if x.constant is not None and len(permutation) == x.rank:
        return ops.constant(x.constant.transpose(permutation))
    return ops.transpose(x, permutation=permutation)


def filters_first(weights: Value) -> Value:
    """From [*window, a, b] to [b, a, *window]."""
    return permuted(weights, weights.rank - 1, weights.rank - 2, *range(weights.rank - 2))


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def channels_last(x: Value) -> Value:
    return ops.move_axis(x, 1, -1)


def placement(
    space: Shape, window: Shape, same: bool, strides: Sequence[int], dilations: Sequence[int] = ()
) -> Placement:
    """SAME padding puts its odd element at the end."""
    dilations = dilations or [1] * len(space)
    low, high = same_padding(space, window, strides, dilations) if same else ((0,) * len(space),) * 2
    return {"strides": tuple(strides), "dilations": tuple(dilations), "low": low, "high": high}


def group_count(image: Value, filters: Value) -> int:
    """Neither format states it. An unknown number of channels is taken to be that of the filters."""
    groups = image.shape[1] // filters.shape[1]
    return groups if isinstance(groups, int) else 1


def transposed_conv(
    x: Value,
    weights: Value,
    space: Sequence[Dimension],
    same: bool,
    strides: Sequence[int],
    dilations: Sequence[int] = (),
) -> Value:
    """The transpose of the convolution that would take an image of this `space` to `x`, channels first."""
    placed = placement(tuple(space), weights.shape[2:], same, strides, dilations)
    spans = zip(x.shape[2:], weights.shape[2:], strides, placed["dilations"], placed["low"], space, strict=True)
    placed["high"] = tuple(
        (n - 1) * step + (taps - 1) * gap + 1 - low - size for n, taps, step, gap, low, size in spans
    )
    return ops.conv_transpose(x, weights, **placed)
