"""Reductions, restated so that they run in whole vectors and on every thread."""

from __future__ import annotations

from fusewright import ops
from fusewright.ir import Node, Value
from fusewright.ir.dimensions import product
from fusewright.kernels.elementwise import stored
from fusewright.kernels.reduce.softmax_and_norms import COLUMN_SOFTMAX
from fusewright.machine import Machine
from fusewright.machine.costs import (
    LONGEST_SOFTMAX_COLUMN,
    REDUCTION_PARTS,
    SHORT_ROW,
    SMALLEST_SHARED_REDUCTION,
    size_hint,
)
from fusewright.machine.variants import variant
from fusewright.ops.movement import replaced

NHWC_GROUP_NORM = variant("nhwc_group_norm", "Normalises groups of channels without leaving the NHWC layout.")
TWO_STAGES = variant(
    "two_stage_reduction", "Threads reduce parts of the outermost axis, and then the parts are combined."
)


def in_two_stages(machine: Machine, node: Node, x: Value) -> Value | None:
    """If the outermost axis is reduced, each thread first reduces its own part, which it has probably just written."""
    axes, first = node.attributes["axes"], next((axis for axis, size in enumerate(x.shape) if size != 1), None)
    if not machine.threaded or first is None or first not in axes:
        return None
    parts = next((count for count in range(REDUCTION_PARTS, 0, -2) if x.shape[first] % count == 0), None)
    if parts is None or not TWO_STAGES.chosen(size_hint(x.size, 0) >= SMALLEST_SHARED_REDUCTION):
        return None
    split = ops.reshape(x, shape=replaced(x.shape, first, parts, x.shape[first] // parts))
    partial = node.op(split, axes=[axis + (axis >= first) for axis in axes])
    return ops.reshape(node.op(partial, axes=first - sum(axis < first for axis in axes)), shape=node.output.shape)


def has_row_kernel(node: Node) -> bool:
    """For softmax and the norms. Along other axes than the last, only a softmax over short lines has a kernel."""
    axes, shape = node.attributes.get("axes", (node.attributes.get("axis"),)), node.output.shape
    if not axes or node.inputs[0].shape != shape:
        return False
    if axes == tuple(range(len(shape) - len(axes), len(shape))):
        return True
    is_wide = size_hint(shape[-1]) >= SHORT_ROW // 4 and size_hint(shape[axes[0]]) <= LONGEST_SOFTMAX_COLUMN
    return "axis" in node.attributes and COLUMN_SOFTMAX.wanted(is_wide)


def group_norm_channels_last(node: Node, grouped: Value, scale: Value | None, bias: Value | None) -> Value | None:
    """A layer norm over groups of channels, as sums for each channel that are then pooled. The layout can stay."""
    image = grouped.node.inputs[0] if grouped.node and grouped.op is ops.reshape else None
    if (
        image is None
        or image.op is not ops.transpose
        or image.rank < 3
        or node.attributes["axes"] != tuple(range(2, grouped.rank))
    ):
        return None
    (batch, channels, *space), groups = image.shape, grouped.shape[1]
    if image.node.attributes["permutation"] != (0, image.rank - 1, *range(1, image.rank - 1)):
        return None
    if grouped.shape[0] != batch or channels % groups != 0 or node.output.shape != grouped.shape or grouped.rank < 3:
        return None
    factors = [
        item and ops.reshape(item, shape=(1,) * (grouped.rank - item.rank) + item.shape) for item in (scale, bias)
    ]
    split = grouped.shape[2] == channels // groups
    if any(item and product(item.shape[2 + split :]) != 1 for item in factors) or not NHWC_GROUP_NORM.chosen():
        return None
    x, width = image.node.inputs[0], channels // groups

    def per_channel(values: Value) -> Value:
        spread = ops.broadcast_to(
            ops.reshape(values, shape=(*values.shape[:2], product(values.shape[2:]))), shape=(batch, groups, width)
        )
        return ops.reshape(spread, shape=(batch, *[1] * len(space), channels))

    def mean(values: Value) -> Value:
        sums = ops.reshape(ops.reduce_sum(values, axes=range(1, image.rank - 1)), shape=(batch, groups, width))
        return ops.reduce_sum(sums, axes=2) / (width * product(space))

    centre = stored(per_channel(mean(x)))
    # The difference is written twice so that each reader computes it, and it is never stored.
    variance = mean(ops.power(x - centre, 2))
    result = (x - centre) * stored(per_channel(1 / ops.sqrt(variance + node.attributes["epsilon"])))
    for factor, apply in zip(factors, (ops.multiply, ops.add), strict=True):
        result = apply(result, stored(per_channel(factor))) if factor else result
    return ops.reshape(ops.move_axis(result, -1, 1), shape=grouped.shape)
