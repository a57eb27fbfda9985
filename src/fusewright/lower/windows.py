"""Convolutions and pools, restated on NHWC images, with an algorithm chosen for each."""

from __future__ import annotations

import math

import numpy as np

from fusewright import ops
from fusewright.ir import Node, Shape, Value
from fusewright.ir.dimensions import product
from fusewright.kernels.conv.depthwise import depthwise
from fusewright.kernels.conv.direct import direct_conv
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.elementwise import stored
from fusewright.lower.packing import packed_operands
from fusewright.lower.products import arithmetic_dtype, centred, pad_last_axis_to_even
from fusewright.lower.taps import tap_by_tap
from fusewright.lower.winograd import by_winograd
from fusewright.machine import Machine
from fusewright.machine.costs import SEPARABLE_SAVING, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.movement import pad_axis, replaced
from fusewright.ops.windows import pool_placement

SEPARABLE = variant("separable_pool", "Pools a large window along one axis at a time.")
WINOGRAD_SLICES = variant("winograd_slices", "Convolves a volume as images, so that Winograd applies to two axes.")


def _channels_last(shape: Shape) -> Shape:
    return shape[0], *shape[2:], shape[1]


def placement_of_pool(node: Node) -> Placement:
    x = node.inputs[0]
    placement = Placement(**pool_placement(x.shape[2:], **node.attributes))
    for axis, (size, count, taps, _, gap, low, _) in enumerate(
        zip(x.shape[2:], node.output.shape[2:], *placement, strict=True)
    ):
        if count == gap == 1 and isinstance(size + low, int) and 0 < size + low < taps:  # The rest is all padding.
            placement = placement._replace(
                window=replaced(placement.window, axis, size + low), high=replaced(placement.high, axis, 0)
            )
    return placement


def separated_pool(node: Node, x: Value) -> Value | None:
    """A large window as one along the last axis, after one along the others."""
    window, strides, _, low, high = placement = placement_of_pool(node)
    taps = [size_hint(size) for size in window]
    if (
        len(window) < 2
        or not all(isinstance(size, int) for size in (*window, *low, *high))
        or 1 in (taps[-1], math.prod(taps[:-1]))
    ):
        return None
    if not SEPARABLE.chosen(math.prod(taps) >= SEPARABLE_SAVING * (math.prod(taps[:-1]) * strides[-1] + taps[-1])):
        return None
    neutral = {"window": 1, "strides": 1, "dilations": 1, "low": 0, "high": 0}
    first = {name: (*item[:-1], neutral[name]) for name, item in placement._asdict().items()}
    second = {name: (*[neutral[name]] * (len(item) - 1), item[-1]) for name, item in placement._asdict().items()}
    result = node.op(node.op(x, **first), **second)
    return result if result.shape == node.output.shape else None


def lower_pool(machine: Machine, node: Node, x: Value) -> Value:
    placement = placement_of_pool(node)
    combiner = "maximum" if node.op is ops.max_pool else "add"
    shape = _channels_last(node.output.shape)
    return ops.move_axis(depthwise(ops.move_axis(x, 1, -1), shape=shape, placement=placement, combiner=combiner), -1, 1)


def lower_conv(machine: Machine, node: Node, x: Value, weights: Value, bias: Value | None) -> Value:
    dtype = arithmetic_dtype(x.dtype)
    result = _convolve(machine, node, ops.as_dtype(x, dtype), ops.as_dtype(weights, dtype))
    result = ops.as_dtype(result, x.dtype)
    return ops.move_axis(result if bias is None else result + bias, -1, 1)


def lower_integer_conv(
    machine: Machine, node: Node, x: Value, weights: Value, x_zero: Value | None, weights_zero: Value | None
) -> Value:
    if weights_zero is not None and weights_zero.rank:
        weights_zero = ops.along_axis(weights_zero, 0, weights.rank)
    x, weights = centred(x, x_zero), centred(weights, weights_zero)
    if node.attributes["groups"] > 1 and weights.shape[1] % 2 != 0:  # Channels cannot go in pairs.
        x, weights = ops.cast(x, dtype=np.int32), ops.cast(weights, dtype=np.int32)
    return ops.move_axis(_convolve(machine, node, x, weights), -1, 1)


def _convolve(machine: Machine, node: Node, x: Value, weights: Value) -> Value:
    attributes, shape = dict(node.attributes), _channels_last(node.output.shape)
    groups, (filters, channels, *window) = attributes.pop("groups"), weights.shape
    placement, x = Placement(tuple(window), **attributes), ops.move_axis(x, 1, -1)
    if x.shape[-1] != channels * groups:
        x = ops.assume_shape(x, shape=(*x.shape[:-1], channels * groups))
    if groups > 1 and channels == 1:
        if filters != groups:
            repeated = ops.broadcast_to(ops.unsqueeze(x, -1), shape=(*x.shape, filters // groups))
            x = ops.reshape(repeated, shape=(*x.shape[:-1], filters))
        return depthwise(x, ops.move_axis(ops.squeeze(weights, 1), 0, -1), shape=shape, placement=placement)
    if groups == 1 and (result := tap_by_tap(machine, x, weights, shape, placement)):
        return result
    if groups == 1 and (result := by_winograd(machine, x, weights, shape, placement)):
        return result
    if groups == 1 and len(window) == 3 and (result := _slice_by_slice(machine, x, weights, shape, placement)):
        return result
    is_constant, weights = weights.constant is not None, ops.move_axis(weights, 1, -1)
    if x.dtype == np.int16:
        x, weights = pad_last_axis_to_even(x), pad_last_axis_to_even(weights)
    matrices = ops.reshape(weights, shape=(*[groups] * (groups > 1), filters // groups, product(weights.shape[1:])))
    runs = product(tuple(window[: len(window) - (placement.dilations[-1] == 1)]))
    operands, microkernel = packed_operands(
        machine, ops.move_axis(matrices, -1, -2), product(shape[:-1]), is_constant, runs
    )
    return direct_conv(x, *operands, shape=shape, placement=placement, microkernel=microkernel, groups=groups)


def _slice_by_slice(machine: Machine, x: Value, weights: Value, shape: Shape, placement: Placement) -> Value | None:
    """A volume as a batch of images for Winograd. The slices under each window become one image's channels."""
    if weights.constant is None or weights.dtype != np.float32 or not WINOGRAD_SLICES.wanted(True):
        return None
    if placement.of_axes(np.s_[1:]).is_pointwise:  # The window is a line, and a slice is one row.
        rows = ops.reshape(x, shape=(*x.shape[:2], product(x.shape[2:4]), x.shape[4]))
        filters, flat = np.asarray(weights.constant)[..., 0], (*shape[:2], product(shape[2:4]), shape[4])
        result = by_winograd(machine, rows, ops.constant(filters), flat, placement.of_axes(np.s_[:2]))
        return ops.reshape(result, shape=shape) if result and WINOGRAD_SLICES.chosen() else None
    (taps, step, gap, low, high), count = (item[0] for item in placement), shape[0] * shape[1]
    padded, parts = stored(pad_axis(x, 1, low, high)), []
    for tap in range(size_hint(taps)):
        sizes, steps = replaced(x.shape, 1, shape[1]), (1, step, 1, 1, 1)
        part = ops.slice(padded, starts=(0, tap * gap, 0, 0, 0), sizes=sizes, steps=steps)
        parts.append(ops.reshape(part, shape=(count, *x.shape[2:])))
    filters = np.asarray(weights.constant).swapaxes(1, 2)
    result = by_winograd(
        machine,
        ops.concatenate(*parts, axis=3),
        ops.constant(filters.reshape(len(filters), filters.shape[1] * filters.shape[2], *filters.shape[3:])),
        (count, *shape[2:]),
        placement.of_axes(np.s_[1:]),
    )
    return ops.reshape(result, shape=shape) if result and WINOGRAD_SLICES.chosen() else None


def conv_without_idle_axes(node: Node, x: Value, weights: Value, *others: Value | None) -> Value | None:
    """Some frameworks spell a 1-D convolution as a 2-D one with an axis of length 1."""
    attributes = node.attributes
    spans = zip(x.shape[2:], weights.shape[2:], attributes["low"], attributes["high"], strict=True)
    idle = [axis for axis, span in enumerate(spans) if span == (1, 1, 0, 0)]
    if x.rank == 3 or not idle or product(weights.shape[2:]) == 1:
        return None
    changes = {name: replaced(attributes[name], idle[0]) for name in ("strides", "dilations", "low", "high")}
    axis, array = 2 + idle[0], weights.constant
    weights = ops.squeeze(weights, axis) if array is None else ops.constant(array.squeeze(axis))
    return ops.unsqueeze(node.op(ops.squeeze(x, axis), weights, *others, **{**attributes, **changes}), axis)
