"""Resizing channels-last images, with TensorFlow's own rounding of coordinates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.shape_arithmetic import sizes
from fusewright.frontends.tensorflow_common.operators import SHARED, SourceOperator
from fusewright.ir import Dimension, Value
from fusewright.ir.dimensions import maximum, minimum

LARGEST_SIDE = 2**20
FRACTION_BITS = 10
"""The precision of the coordinates when an integer image is interpolated."""


def _new_sizes(size: Value) -> list[Dimension]:
    height, width = sizes(size)
    for side in (height, width):
        if isinstance(side, int) and not 0 < side <= LARGEST_SIDE:
            raise UnsupportedError(f"the new size must be from 1 to {LARGEST_SIDE}, not {side}")
    return [height, width]


def _sampling(operator: SourceOperator) -> tuple[bool, bool]:
    return bool(operator.option("align_corners", False)), bool(operator.option("half_pixel_centers", False))


def _axes(x: Value, size: Value, align_corners: bool) -> Iterator[tuple[int, Value, Dimension, Dimension]]:
    """Each spatial axis, the positions of its result, and the old and new lengths whose ratio is the step."""
    for axis, new in zip((1, 2), _new_sizes(size), strict=True):
        corner = minimum(maximum(new - 1, 0), 1) if align_corners else 0
        yield axis, ops.iota(size=new), x.shape[axis] - corner, new - corner


def _pick(x: Value, places: Value, axis: int) -> Value:
    return ops.gather(x, ops.clip(ops.as_dtype(places, np.int32), 0, x.shape[axis] - 1), axis=axis)


@SHARED("ResizeNearestNeighbor")
def _nearest(operator: SourceOperator, x: Value, size: Value) -> Value:
    align_corners, half_pixel = _sampling(operator)
    for axis, positions, old, new in _axes(x, size, align_corners):
        step = ops.as_value(old, np.float32) / ops.as_value(new, np.float32)
        places = (ops.as_dtype(positions, np.float32) + 0.5 * half_pixel) * step
        x = _pick(x, ops.floor(ops.as_dtype(places, np.float64) + 0.5 * align_corners), axis)
    return x


@SHARED("ResizeBilinear")
def _bilinear(operator: SourceOperator, x: Value, size: Value) -> Value:
    align_corners, half_pixel = _sampling(operator)
    if align_corners and half_pixel:
        raise GraphError("it cannot have both align_corners and half_pixel_centers")
    coordinates = "align_corners" if align_corners else "half_pixel" if half_pixel else "asymmetric"
    image, new = ops.as_dtype(x, np.float32), _new_sizes(size)
    return ops.resize(image, axes=(1, 2), sizes=new, mode="linear", coordinate_transformation_mode=coordinates)


def integer_bilinear(operator: SourceOperator, x: Value, size: Value) -> Value:
    """TFLite's resizing of quantised images."""
    align_corners, half_pixel = _sampling(operator)
    one, total = 1 << FRACTION_BITS, ops.cast(x, dtype=np.int32 if x.dtype.itemsize == 1 else np.int64)
    for axis, positions, old, new in _axes(x, size, align_corners):
        step = (one * old + new // 2) // new
        places = positions * step + (step // 2 - one // 2) * half_pixel
        below, above = (_pick(total, ops.shift_right(places + up, FRACTION_BITS), axis) for up in (0, one - 1))
        weights = ops.along_axis(ops.as_dtype(places & one - 1, total.dtype), axis, x.rank)
        total = below * (one - weights) + above * weights
    return ops.cast((total + ops.sign(total) * (one * one // 2)) / (one * one), dtype=x.dtype)
