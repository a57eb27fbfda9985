"""Ops that read images at places given as data."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.precision import in_full_precision
from fusewright.frontends.onnx_import.ops.windows import checked_weights, placement
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ir.dimensions import product
from fusewright.ops.sampling import align_regions, grid_sample, max_pool_regions, sample
from fusewright.ops.windows import window_counts


def _component(x: Value, position: int, axis: int = -1) -> Value:
    return ops.gather(x, np.int64(position), axis=axis)


@converts("GridSample")
@converts("GridSample", domain="com.microsoft")
def _(node: OnnxNode, x: Value, grid: Value) -> Value:
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding, align_corners = node.text("padding_mode", "zeros"), node.flag("align_corners")
    return grid_sample(x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


@converts("AffineGrid")
@in_full_precision
def _(node: OnnxNode, theta: Value, size: Value) -> Value:
    batch, _, *space = node.sizes(size)
    rank = len(space)
    theta = ops.reshape(
        ops.assume_shape(theta, shape=(batch, rank, rank + 1)), shape=(batch, *[1] * rank, rank, rank + 1)
    )
    grid = _component(theta, rank)
    for axis, length in enumerate(space):
        twice = ops.as_dtype(ops.iota(size=length) * 2 - (length - 1), theta.dtype)
        if node.flag("align_corners"):
            unit = ops.where(ops.as_value(length, np.int64) > 1, twice / (length - 1), -1)
        else:
            unit = twice / length
        grid = grid + _component(theta, rank - 1 - axis) * ops.along_axis(unit, axis, rank + 1)
    return grid


def _regions(x: Value, corners: Value) -> tuple[list[Value], list[Value]]:
    """The starts and extents, rows first, of boxes whose last four columns are x1, y1, x2 and y2."""
    if x.rank != 4 or corners.rank != 2:
        raise GraphError(f"{corners.type} are no regions of images of {x.type}")
    left, top, right, bottom = (_component(corners, position) for position in range(-4, 0))
    return [top, left], [bottom - top, right - left]


@converts("RoiAlign")
@in_full_precision
def _(node: OnnxNode, x: Value, boxes: Value, images: Value) -> Value:
    centred = (
        node.opset >= 16
        and node.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel") == "half_pixel"
    )
    starts, extents = _regions(x, boxes * node.number("spatial_scale", 1.0) - 0.5 * centred)
    if not centred:
        extents = [ops.maximum(extent, 1) for extent in extents]
    bins, samples = (
        (node.integer("output_height", 1), node.integer("output_width", 1)),
        node.integer("sampling_ratio", 0),
    )
    images = ops.assume_shape(images, shape=boxes.shape[:1])
    return align_regions(
        x, images, *starts, *extents, bins=bins, samples=max(samples, 0), mode=node.choice("mode", "avg", "max")
    )


@converts("MaxRoiPool")
@in_full_precision
def _(node: OnnxNode, x: Value, boxes: Value) -> Value:
    scaled = boxes * node.number("spatial_scale", 1.0)
    starts, extents = _regions(x, ops.sign(scaled) * ops.floor(ops.absolute(scaled) + 0.5))
    extents = [ops.maximum(extent + 1, 1) for extent in extents]
    images = ops.as_dtype(_component(boxes, 0), np.int64)
    return max_pool_regions(x, images, starts, extents, node.integers("pooled_shape"))


@converts("DeformConv")
@in_full_precision
def _(
    node: OnnxNode, x: Value, weights: Value, offsets: Value, bias: Value | None = None, mask: Value | None = None
) -> Value:
    """Samples every tap of every window, then multiplies by the filters as a matrix."""
    weights = checked_weights(node, weights)
    (batch, channels, *space), (filters, depth), window = x.shape, weights.shape[:2], weights.shape[2:]
    spans, rank = placement(node, x, window), len(space)
    counts = window_counts(x.shape[2:], window, **spans)
    groups, shifts = node.integer("group", 1), node.integer("offset_group", 1)
    images, taps, positions = batch * shifts, product(window), product(counts)

    def by_position(values: Value) -> Value:
        """The taps of a window become neighbours, so that with the channels last they form a row of the matrix."""
        values = ops.move_axis(ops.reshape(values, shape=(images, taps, positions)), 1, 2)
        return ops.reshape(values, shape=(images, positions * taps))

    offsets = ops.reshape(offsets, shape=(images, *window, rank, *counts))
    places = []
    for axis in range(rank):
        steps = ops.along_axis(ops.iota(size=window[axis]) * spans["dilations"][axis], axis, 2 * rank)
        starts = ops.along_axis(ops.iota(size=counts[axis]) * spans["strides"][axis], rank + axis, 2 * rank)
        unmoved = ops.as_dtype(steps + starts - spans["low"][axis], x.dtype)
        places.append(by_position(_component(offsets, axis, 1 + rank) + unmoved))
    rows = ops.move_axis(sample(ops.reshape(x, shape=(images, channels // shifts, *space)), places, "linear"), 1, 2)
    if mask is not None:
        rows = rows * ops.unsqueeze(by_position(mask), 2)
    rows = ops.move_axis(ops.reshape(rows, shape=(batch, shifts, positions * taps, channels // shifts)), 1, 2)
    rows = ops.move_axis(ops.reshape(rows, shape=(batch, positions * taps, groups, depth)), 2, 1)
    matrices = ops.transpose(
        ops.reshape(weights, shape=(groups, filters // groups, depth, taps)), permutation=(0, 3, 2, 1)
    )
    matrices = ops.reshape(matrices, shape=(groups, taps * depth, filters // groups))
    result = ops.reshape(rows, shape=(batch, groups, positions, taps * depth)) @ matrices
    result = ops.reshape(ops.move_axis(result, 2, 3), shape=(batch, filters, *counts))
    return result if bias is None else result + ops.along_axis(bias, 1, x.rank)
