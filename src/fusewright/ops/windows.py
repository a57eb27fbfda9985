"""Convolution and pooling, on tensors of [batch, channels, *space] with any number of spatial axes.

`low` and `high` are the padding before and after each spatial axis.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Array, Dimension, Node, Op, Shape, TensorType, Value, composite, primitive, require
from fusewright.ir.dimensions import at_most, ceil_divide, maximum, minimum, product
from fusewright.ops import elementwise
from fusewright.ops.elementwise import as_dtype, common_dtype, equal, is_nan, where
from fusewright.ops.linear import to_matrix
from fusewright.ops.movement import along_axis, broadcast_to, flip, move_axis, reshape, slice_axis, transpose
from fusewright.ops.patches import fold, spread, unfold
from fusewright.ops.reductions import identity_element, reduce_min, reduce_sum
from fusewright.ops.sources import iota

Steps = tuple[int, ...]

AXIS_SETTINGS = ("window", "strides", "dilations", "low", "high")


def respell_window(x: Value, *others: Value | None, **attributes: object) -> dict[str, object]:
    """Fills in `strides`, `dilations`, `low` and `high`, and repeats a lone integer for each axis."""
    if x.rank < 3:
        raise GraphError(f"it needs a batch, channels and space, but got {x.type}")
    respelled: dict[str, object] = {}
    for name, default in {"window": 1, "strides": 1, "dilations": 1, "low": 0, "high": 0}.items():
        if name in attributes:
            given = default if attributes[name] == () else attributes[name]
            items = given if isinstance(given, tuple) else (given,) * (x.rank - 2)
            respelled[name] = items
            if len(items) != x.rank - 2 or (default and not all(isinstance(n, int) and 0 < n < 2**31 for n in items)):
                raise GraphError(f"{name}={list(items)} does not suit {x.type}")
    return respelled


def window_counts(space: Shape, window: Shape, strides: Steps, dilations: Steps, low: Shape, high: Shape) -> Shape:
    """How many windows fit along each axis."""
    spans = zip(space, window, strides, dilations, low, high, strict=True)
    return tuple(
        (size + before + after - (taps - 1) * gap - 1) // step + 1 for size, taps, step, gap, before, after in spans
    )


def same_padding(space: Shape, window: Shape, strides: Sequence[int], dilations: Sequence[int]) -> tuple[Shape, Shape]:
    """The `low` and `high` that leave `size / stride` windows, rounded up. An odd element goes to `high`."""
    totals = [
        maximum((ceil_divide(size, step) - 1) * step + (taps - 1) * gap + 1 - size, 0)
        for size, taps, step, gap in zip(space, window, strides, dilations, strict=True)
    ]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


def _checked_counts(space: Shape, window: Shape, strides: Steps, dilations: Steps, low: Shape, high: Shape) -> Shape:
    for size, taps, gap, before, after in zip(space, window, dilations, low, high, strict=True):
        require(0, "be at most", minimum(before, after), "the padding")
        require(1, "be at most", taps, "the window")
        require((taps - 1) * gap + 1, "be at most", size + before + after, "the window must fit the padded input")
    return window_counts(space, window, strides, dilations, low, high)


def _taps(
    x: Array, fill: float, window: Sequence[int], strides: Steps, dilations: Steps, low: Steps, high: Steps
) -> Iterator[tuple[Steps, Array]]:
    """For each place in the window: that place, and the element under it in every window."""
    counts = window_counts(x.shape[2:], tuple(window), strides, dilations, low, high)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(low, high, strict=True)], constant_values=np.array(fill, x.dtype))
    for tap in np.ndindex(*window):
        yield tap, padded[_strided(tap, counts, strides, dilations)]


def _strided(tap: Steps, counts: Sequence[Dimension], strides: Steps, dilations: Steps) -> tuple[slice, ...]:
    spans = zip(tap, counts, strides, dilations, strict=True)
    return np.s_[:, :] + tuple(
        slice(place * gap, place * gap + count * step, step) for place, count, step, gap in spans
    )


def _check_filters(
    x: Value, weights: Value, bias: Value | None, groups: int, filters: Dimension, channels: Dimension
) -> None:
    if groups < 1:
        raise GraphError(f"there cannot be {groups} groups")
    require(x.shape[1], "equal", channels, "the input's channels")
    require(weights.shape[0] % groups, "equal", 0, "the channels left over by the groups")
    if bias is not None:
        common_dtype(x, bias)
        require(bias.rank, "equal", 1, "the rank of the bias")
        require(bias.shape[0], "equal", filters, "the length of the bias")


@primitive
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    strides: Steps = (),
    dilations: Steps = (),
    low: Shape = (),
    high: Shape = (),
    groups: int = 1,
) -> TensorType:
    """Cross-correlation with weights of [filters, channels / groups, *window]."""
    require(weights.rank, "equal", x.rank, "the rank of the weights")
    _check_filters(x, weights, bias, groups, weights.shape[0], weights.shape[1] * groups)
    space = _checked_counts(x.shape[2:], weights.shape[2:], strides, dilations, low, high)
    return TensorType(common_dtype(x, weights, kind="numbers"), (x.shape[0], weights.shape[0], *space))


@conv.means
def _(x: Array, weights: Array, bias: Array | None, *, groups: int, **placement: Steps) -> Array:
    filters, depth, *window = weights.shape
    total, by_tap = np.zeros((), x.dtype), np.moveaxis(weights, (0, 1), (-2, -1))
    for tap, under in _taps(x, 0, window, **placement):
        matrix = np.ascontiguousarray(by_tap[tap]).reshape(groups, filters // groups, depth)
        columns = under.reshape(len(x), groups, depth, math.prod(under.shape[2:]))
        total = total + (matrix * columns if depth == 1 else matrix @ columns)
    total = total.reshape(len(x), filters, *under.shape[2:])
    return total if bias is None else total + bias.reshape(filters, *[1] * len(window))


@conv.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    x, weights, _ = node.inputs
    return [
        _to_input(gradient, weights, x.shape[2:], **node.attributes),
        _to_weights(x, gradient, weights.shape, **node.attributes),
        _to_bias(gradient),
    ]


def _to_input(gradient: Value, weights: Value, space: Shape, *, groups: int, **placement: Shape) -> Value:
    strides, dilations, low, high = (placement[name] for name in ("strides", "dilations", "low", "high"))
    filters, depth, *window = weights.shape
    reaches = [(taps - 1) * gap for taps, gap in zip(window, dilations, strict=True)]
    if set(strides) == {1} and all(map(at_most, low + high, reaches * 2)):
        # The same as the transpose, but plain convolutions have the fastest kernels.
        grouped = reshape(flip(weights, range(2, weights.rank)), shape=(groups, filters // groups, depth, *window))
        swapped = reshape(move_axis(grouped, 1, 2), shape=(groups * depth, filters // groups, *window))
        low, high = (tuple(reach - edge for reach, edge in zip(reaches, edges, strict=True)) for edges in (low, high))
        return conv(gradient, swapped, dilations=dilations, low=low, high=high, groups=groups)
    spans = zip(gradient.shape[2:], strides, reaches, low, space, strict=True)
    high = tuple((count - 1) * step + reach + 1 - before - size for count, step, reach, before, size in spans)
    return conv_transpose(gradient, weights, strides=strides, dilations=dilations, low=low, high=high, groups=groups)


def _to_weights(x: Value, gradient: Value, shape: Shape, *, groups: int, **placement: Shape) -> Value:
    """A convolution of `x` by `gradient`, in which the batch and the channels swap roles."""
    (batch, _, *space), (_, depth, *window) = x.shape, shape
    if product(window) == 1 or depth == 1 < groups:
        return _to_weights_by_patches(x, gradient, shape, groups=groups, **placement)
    x = transpose(reshape(x, shape=(batch, groups, depth, *space)), permutation=(2, 1, 0, *range(3, x.rank + 1)))
    x = reshape(x, shape=(depth, groups * batch, *space))
    placement |= {"strides": placement["dilations"], "dilations": placement["strides"]}
    result = move_axis(conv(x, move_axis(gradient, 0, 1), groups=groups, **placement), 0, 1)
    for axis, taps in enumerate(window, 2):  # Elements past the last window make room for further taps.
        result = result if result.shape[axis] == taps else slice_axis(result, axis, 0, taps)
    return result


def _to_weights_by_patches(x: Value, gradient: Value, shape: Shape, *, groups: int, **placement: Any) -> Value:
    """One matrix product for each group. Pointwise and depthwise filters take this, as their patches are cheap."""
    (filters, depth, *window), (batch, _, *counts) = shape, gradient.shape
    patches, rows = unfold(x, tuple(counts), 0, window=tuple(window), **placement), batch * product(counts)
    patches = reshape(patches, shape=(batch, groups, depth, *patches.shape[2:]))
    patches = transpose(patches, permutation=(1, 0, *range(3, patches.rank, 2), *range(4, patches.rank, 2), 2))
    patches = reshape(patches, shape=(groups, rows, product(window) * depth))
    gradient = reshape(move_axis(gradient, 1, -1), shape=(rows, groups, filters // groups))
    result = move_axis(to_matrix(patches, gradient), 0, 1) if groups == 1 else move_axis(gradient, 0, 2) @ patches
    return move_axis(reshape(result, shape=(filters, *window, depth)), -1, 1)


def _to_bias(gradient: Value) -> Value:
    return reduce_sum(gradient, axes=(0, *range(2, gradient.rank)))


@primitive
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    strides: Steps = (),
    dilations: Steps = (),
    low: Shape = (),
    high: Shape = (),
    groups: int = 1,
) -> TensorType:
    """The transpose of `conv`, with weights of [channels, filters / groups, *window].

    `low` and `high` are cut from the full result. Negative ones extend it, as ONNX's output_padding does.
    """
    require(weights.rank, "equal", x.rank, "the rank of the weights")
    _check_filters(x, weights, bias, groups, weights.shape[1] * groups, weights.shape[0])
    spans = zip(x.shape[2:], weights.shape[2:], strides, dilations, low, high, strict=True)
    space = [
        (size - 1) * step + (taps - 1) * gap + 1 - before - after for size, taps, step, gap, before, after in spans
    ]
    for size in (*x.shape[2:], *weights.shape[2:], *space):
        require(1, "be at most", size, "a spatial size")
    return TensorType(common_dtype(x, weights, kind="numbers"), (x.shape[0], weights.shape[1] * groups, *space))


@conv_transpose.means
def _(
    x: Array,
    weights: Array,
    bias: Array | None,
    *,
    strides: Steps,
    dilations: Steps,
    low: Steps,
    high: Steps,
    groups: int,
) -> Array:
    (batch, channels, *space), (_, width, *window) = x.shape, weights.shape
    spans = zip(space, window, strides, dilations, strict=True)
    total = np.zeros(
        (batch, groups * width, *((n - 1) * step + (k - 1) * gap + 1 for n, k, step, gap in spans)), x.dtype
    )
    columns = x.reshape(batch, groups, channels // groups, int(np.prod(space)))
    for tap in np.ndindex(*window):
        matrix = weights[(..., *tap)].reshape(groups, channels // groups, width).swapaxes(1, 2)
        part = (matrix @ columns).reshape(batch, groups * width, *space)
        total[_strided(tap, space, strides, dilations)] += part
    total = np.pad(total, [(0, 0), (0, 0), *((max(-a, 0), max(-b, 0)) for a, b in zip(low, high, strict=True))])
    total = total[(..., *(slice(max(a, 0), -b if b > 0 else None) for a, b in zip(low, high, strict=True)))]
    return total if bias is None else total + bias.reshape(-1, *[1] * len(window))


@conv_transpose.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    (x, weights, _), low, high = node.inputs, node.attributes["low"], node.attributes["high"]
    reached = gradient  # Without the extensions, which hold only the bias.
    for axis, (before, after) in enumerate(zip(low, high, strict=True), 2):
        reached = slice_axis(reached, axis, maximum(-before, 0), reached.shape[axis] - maximum(-after, 0))
    edges = {name: tuple(maximum(edge, 0) for edge in node.attributes[name]) for name in ("low", "high")}
    placement = {**node.attributes, **edges}
    return [
        conv(reached, weights, **placement),
        _to_weights(reached, x, weights.shape, **placement),
        _to_bias(gradient),
    ]


def pool_placement(space: Shape, *, ceil_mode: bool, **placement: Any) -> dict[str, Any]:
    """A pool's attributes without `ceil_mode`, whose overhang joins `high`. No window starts in that padding."""
    if not ceil_mode:
        return placement
    high = []
    spans = zip(space, *(placement[name] for name in AXIS_SETTINGS), strict=True)
    for size, taps, step, gap, before, after in spans:
        reach = (taps - 1) * gap + 1
        last = minimum(ceil_divide(size + before + after - reach, step), (size + before - 1) // step)
        high.append(maximum(last * step + reach - size - before, 0))
    return {**placement, "high": tuple(high)}


def _pool_first_axis(x: Array, combiner: str, count: int, taps: int, step: int, gap: int, before: int) -> Array:
    """Only taps that meet the image are visited, as a window may be far larger than it."""
    total = np.full_like(x, identity_element(combiner, x.dtype), shape=(count, *x.shape[1:]))
    for tap in range(max((before - (count - 1) * step) // gap, 0), min(taps, ceil_divide(len(x) + before, gap))):
        first = max(-((tap * gap - before) // step), 0)
        under = x[first * step + tap * gap - before :: step][: max(count - first, 0)]
        reached = total[first : first + len(under)]
        getattr(np, combiner)(reached, under, out=reached)
    return total


def _pool(name: str, combiner: str) -> Op:
    def type_rule(
        x: Value,
        *,
        window: Steps,
        strides: Steps = (),
        dilations: Steps = (),
        low: Shape = (),
        high: Shape = (),
        ceil_mode: bool = False,
    ) -> TensorType:
        """Combines the elements of each window. Padding takes no part."""
        given = {"window": window, "strides": strides, "dilations": dilations, "low": low, "high": high}
        space = _checked_counts(x.shape[2:], **pool_placement(x.shape[2:], ceil_mode=ceil_mode, **given))
        return TensorType(common_dtype(x, kind="numbers"), (*x.shape[:2], *space))

    def meaning(x: Array, **attributes: Any) -> Array:
        placed = pool_placement(x.shape[2:], **attributes)
        spans = zip(window_counts(x.shape[2:], **placed), *(placed[name] for name in AXIS_SETTINGS), strict=True)
        for axis, (count, taps, step, gap, before, _) in enumerate(spans, 2):
            x = np.moveaxis(
                _pool_first_axis(np.moveaxis(x, axis, 0), combiner, count, taps, step, gap, before), 0, axis
            )
        return x

    op = Op(type_rule, name)
    op.type_rule, op.meaning = type_rule, meaning
    return op


max_pool = _pool("max_pool", "maximum")
sum_pool = _pool("sum_pool", "add")


@max_pool.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    """Of equal elements in a window, the first takes the gradient."""
    (x,) = node.inputs
    placement = pool_placement(x.shape[2:], **node.attributes)
    patches, window = unfold(x, gradient.shape[2:], -np.inf, **placement), placement["window"]
    places = reshape(as_dtype(iota(size=product(window)), np.int32), shape=[n for taps in window for n in (1, taps)])
    winners = where(equal(patches, spread(node.output)) | is_nan(patches), places, product(window))
    first = reduce_min(winners, axes=range(3, patches.rank, 2), keepdims=True)
    return [fold(where(equal(places, first), spread(gradient), 0), x.shape[2:], **placement)]


@sum_pool.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    space = node.inputs[0].shape[2:]
    placement = pool_placement(space, **node.attributes)
    sizes = (size for pair in zip(gradient.shape[2:], placement["window"], strict=True) for size in pair)
    return [fold(broadcast_to(spread(gradient), shape=(*gradient.shape[:2], *sizes)), space, **placement)]


@composite
def average_pool(
    x: Value,
    *,
    window: Steps,
    strides: Steps = (),
    dilations: Steps = (),
    low: Shape = (),
    high: Shape = (),
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Value:
    """The mean of each window. `count_padding` counts `low` and `high`, but never the overhang of `ceil_mode`."""
    total = sum_pool(x, window=window, strides=strides, dilations=dilations, low=low, high=high, ceil_mode=ceil_mode)
    divisor: Value | Dimension = 1
    for axis, (taps, step, gap, before, after) in enumerate(zip(window, strides, dilations, low, high, strict=True), 2):
        if not ceil_mode and (count_padding or before == after == 0):
            divisor = divisor * taps
            continue
        first, end = (0, before + x.shape[axis] + after) if count_padding else (before, before + x.shape[axis])
        start = iota(size=total.shape[axis]) * step
        skipped, reached = ((elementwise.maximum(edge - start, 0) + (gap - 1)) / gap for edge in (first, end))
        divisor = along_axis(elementwise.minimum(reached, taps) - skipped, axis, x.rank) * divisor
    return total / (as_dtype(divisor, x.dtype) if isinstance(divisor, Value) else divisor)


conv.normaliser = conv_transpose.normaliser = respell_window
max_pool.normaliser = sum_pool.normaliser = average_pool.normaliser = respell_window
