"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypedDict

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, Shape, Value
from fusewright.ir.dimensions import maximum, product
from fusewright.ops.reductions import identity_element
from fusewright.ops.windows import pool_placement, same_padding

PADDINGS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")

MOST_UNROLLED_TAPS = 128
"""Up to here, the index of a window's maximum is a chain of choices, which fuses into one loop."""


class Placement(TypedDict):
    """Where the windows lie, as the attributes of our convolutions and pools."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    low: Shape
    high: Shape


class PoolPlacement(Placement):
    window: tuple[int, ...]
    ceil_mode: bool


def _listed(node: OnnxNode, name: str, count: int, least: int) -> tuple[int, ...]:
    """A list attribute, whose default is its least allowed value."""
    items = node.integers(name, ()) or (least,) * count
    if len(items) != count or min(items, default=least) < least:
        raise GraphError(f"{name} must be {count} numbers of at least {least}, not {list(items)}")
    return items


def _halves(totals: Sequence[Dimension], more_after: bool) -> tuple[Shape, Shape]:
    smaller, larger = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    return (smaller, larger) if more_after else (larger, smaller)


def _stated_placement(node: OnnxNode, x: Value, window: Sequence[Dimension]) -> Placement:
    if x.rank < 3 or len(window) != x.rank - 2:
        raise GraphError(f"a window of {list(window)} does not suit {x.type}")
    axes = len(window)
    node.ignore("pads")  # An auto_pad overrides them.
    pads = (0,) * 2 * axes if node.choice("auto_pad", *PADDINGS) == "VALID" else _listed(node, "pads", 2 * axes, 0)
    strides, dilations = (_listed(node, name, axes, 1) for name in ("strides", "dilations"))
    return Placement(strides=strides, dilations=dilations, low=pads[:axes], high=pads[axes:])


def _reaches(window: Sequence[Dimension], dilations: Sequence[int]) -> list[Dimension]:
    return [(taps - 1) * gap + 1 for taps, gap in zip(window, dilations, strict=True)]


def placement(node: OnnxNode, x: Value, window: Sequence[Dimension]) -> Placement:
    """The placement of a convolution or a pool, with `auto_pad` worked out."""
    place = _stated_placement(node, x, window)
    if (mode := node.choice("auto_pad", *PADDINGS)).startswith("SAME"):
        halves = same_padding(x.shape[2:], tuple(window), place["strides"], place["dilations"])
        place["low"], place["high"] = halves if mode == "SAME_UPPER" else halves[::-1]
    return place


def checked_weights(node: OnnxNode, weights: Value) -> Value:
    shape = (*weights.shape[:2], *(node.integers("kernel_shape", ()) or weights.shape[2:]))
    return ops.with_shape(weights, shape)


@converts("Conv")
def conv(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    weights = checked_weights(node, weights)
    return ops.conv(x, weights, bias, groups=node.integer("group", 1), **placement(node, x, weights.shape[2:]))


@converts("ConvTranspose")
def conv_transpose(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    weights = checked_weights(node, weights)
    space, window, mode = x.shape[2:], weights.shape[2:], node.choice("auto_pad", *PADDINGS)
    place, extra = _stated_placement(node, x, window), _listed(node, "output_padding", len(window), 0)
    wanted: Sequence[Dimension] = node.integers("output_shape", ())[-len(window) :]
    if wanted or mode.startswith("SAME"):
        spans = zip(space, place["strides"], _reaches(window, place["dilations"]), extra, strict=True)
        full = [(size - 1) * step + reach + added for size, step, reach, added in spans]
        wanted = wanted or [size * step for size, step in zip(space, place["strides"], strict=True)]
        totals = [size - target for size, target in zip(full, wanted, strict=True)]
        # A result that is larger than the full one grows only at its end.
        place["low"], _ = _halves([maximum(total, 0) for total in totals], mode == "SAME_UPPER")
        place["high"] = tuple(total - before for total, before in zip(totals, place["low"], strict=True))
    place["high"] = tuple(after - added for after, added in zip(place["high"], extra, strict=True))
    return ops.conv_transpose(x, weights, bias, groups=node.integer("group", 1), **place)


def _pool_attributes(node: OnnxNode, x: Value) -> PoolPlacement:
    window = node.integers("kernel_shape")
    ceil_mode = node.flag("ceil_mode") and not node.choice("auto_pad", *PADDINGS).startswith("SAME")
    return {"window": window, "ceil_mode": ceil_mode, **placement(node, x, window)}


@converts("AveragePool")
def average_pool(node: OnnxNode, x: Value) -> Value:
    return ops.average_pool(x, count_padding=node.flag("count_include_pad"), **_pool_attributes(node, x))


def _lp_norm(x: Value, order: float, total: Callable[[Value], Value]) -> Value:
    """The norm of this order, with `total` to do the summing."""
    if order == 1:
        return total(ops.absolute(x))
    return ops.sqrt(total(x * x)) if order == 2 else total(ops.absolute(x) ** order) ** (1 / order)


@converts("LpPool")
def lp_pool(node: OnnxNode, x: Value) -> Value:
    return _lp_norm(x, node.number("p", 2), lambda x: ops.sum_pool(x, **_pool_attributes(node, x)))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode, x: Value) -> Value:
    reduce = ops.reduce_max if node.op_type == "GlobalMaxPool" else ops.reduce_mean
    return reduce(x, axes=range(2, x.rank), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(node: OnnxNode, x: Value) -> Value:
    return _lp_norm(x, node.number("p", 2), lambda x: ops.reduce_sum(x, axes=range(2, x.rank), keepdims=True))


@converts("MaxPool")
def max_pool(node: OnnxNode, x: Value) -> list[Value]:
    attributes, column_major = _pool_attributes(node, x), node.flag("storage_order")
    largest = ops.max_pool(x, **attributes)
    return [largest, _indices_of(largest, x, column_major, attributes)] if node.wants(1) else [largest]


def _indices_of(largest: Value, x: Value, column_major: bool, attributes: PoolPlacement) -> Value:
    """The offset in `x` of the first element of each window that equals `largest`."""
    space, counts, window = x.shape[2:], largest.shape[2:], attributes["window"]
    strides, gaps, low = attributes["strides"], attributes["dilations"], attributes["low"]
    axes, taps = range(len(space)), product(window)
    starts = [
        ops.along_axis(ops.iota(size=counts[axis]) * strides[axis] - low[axis], 2 + axis, x.rank) for axis in axes
    ]

    def places(tap: Value) -> list[Value]:
        steps = (ops.remainder(tap / product(window[axis + 1 :]), window[axis]) for axis in axes)
        return [
            start + ops.as_dtype(step * gap, np.int64) for start, step, gap in zip(starts, steps, gaps, strict=True)
        ]

    def offset(at: list[Value], column_major: bool) -> Value:
        scales = (product(space[:axis] if column_major else space[axis + 1 :]) for axis in axes)
        return reduce(ops.add, (ops.clip(at[axis], 0, space[axis] - 1) * scale for axis, scale in enumerate(scales)))

    def is_found(under: Value, at: list[Value]) -> Value:
        padded = (axis for axis in axes if low[axis] != 0)  # Padding at the end follows a match, so it never wins.
        return reduce(
            ops.bitwise_and, (at[axis] >= 0 for axis in padded), ops.equal(under, largest) | ops.is_nan(under)
        )

    if isinstance(taps, int) and taps <= MOST_UNROLLED_TAPS:
        # The lowest value fills the margins: it can equal `largest` only if all of the window does.
        lowest = np.array(identity_element("maximum", x.dtype), x.dtype)
        padded = ops.pad(x, lowest, low=(0, 0, *low), high=(0, 0, *pool_placement(space, **attributes)["high"]))
        first = ops.constant(0, np.int32)
        for tap, steps in reversed(list(enumerate(np.ndindex(window)))):
            corner = [step * gap for step, gap in zip(steps, gaps, strict=True)]
            under = ops.slice(padded, starts=(0, 0, *corner), sizes=largest.shape, steps=(1, 1, *strides))
            first = ops.where(is_found(under, [*map(ops.add, starts, corner)]), np.int32(tap), first)
    else:
        at = places(ops.along_axis(ops.iota(size=taps), 0, x.rank + 1))
        under = ops.gather(ops.reshape(x, shape=(*x.shape[:2], product(space))), offset(at, False), axis=2)
        under = ops.move_axis(ops.reshape(under, shape=(*x.shape[:2], taps, *counts)), 2, 0)
        first = ops.argmax(is_found(under, at), axis=0, keepdims=False)
    planes = ops.reshape(ops.iota(size=product(x.shape[:2])), shape=(*x.shape[:2], *[1] * len(space)))
    return offset(places(first), column_major) + planes * product(space)
