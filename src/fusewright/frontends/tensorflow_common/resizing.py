"""Resizing channels-last images, with TensorFlow's own rounding of coordinates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tensorflow_common.contents import integers
from fusewright.ir import Array, Value, is_float

LARGEST_SIDE = 2**20
FRACTION_BITS = 10
"""The precision of the coordinates when an integer image is interpolated."""


def _axes(x: Value, size: Value) -> Iterator[tuple[int, int, int]]:
    for axis, new in zip((1, 2), integers(size, "the new size"), strict=True):
        if not isinstance(old := x.shape[axis], int):
            raise UnsupportedError("it needs an image of fixed height and width; pass shapes=")
        if not 0 < new <= LARGEST_SIDE:
            raise UnsupportedError(f"the new size must be from 1 to {LARGEST_SIDE}, not {new}")
        yield axis, old, new


def _ratio(old: int, new: int, align_corners: bool) -> np.float32:
    corner = int(align_corners and new > 1)
    return np.float32(old - corner) / np.float32(new - corner)


def _pick(x: Value, places: Array, axis: int) -> Value:
    last: Any = x.shape[axis] - 1
    return ops.gather(x, places.clip(0, last).astype(np.int32), axis=axis)


def nearest(x: Value, size: Value, align_corners: bool, half_pixel: bool) -> Value:
    for axis, old, new in _axes(x, size):
        places = (np.arange(new, dtype=np.float32) + 0.5 * half_pixel) * _ratio(old, new, align_corners)
        x = _pick(x, np.floor(places.astype(np.float64) + 0.5 * align_corners), axis)
    return x


def bilinear(x: Value, size: Value, align_corners: bool, half_pixel: bool) -> Value:
    if not is_float(x.dtype):
        return _integer_bilinear(x, size, align_corners, half_pixel)
    for axis, old, new in _axes(x, size):
        offset = 0.5 * half_pixel
        places = (np.arange(new, dtype=np.float32) + offset) * _ratio(old, new, align_corners) - offset
        x = _blend(x, axis, np.floor(places), np.ceil(places), places - np.floor(places), 1)
    return x


def _blend(x: Value, axis: int, lower: Array, upper: Array, weights: Array, one: int) -> Value:
    weights = weights.astype(x.dtype).reshape(-1, *[1] * (x.rank - 1 - axis))
    return _pick(x, lower, axis) * (one - weights) + _pick(x, upper, axis) * weights


def _integer_bilinear(x: Value, size: Value, align_corners: bool, half_pixel: bool) -> Value:
    one, total = 1 << FRACTION_BITS, ops.cast(x, dtype=np.int32 if x.dtype.itemsize == 1 else np.int64)
    for axis, old, new in _axes(x, size):
        corner = int(align_corners and new > 1)
        ratio = (one * (old - corner) + (new - corner) // 2) // (new - corner)
        places = np.arange(new) * ratio + (ratio // 2 - one // 2) * half_pixel
        total = _blend(total, axis, places // one, -(-places // one), places % one, one)
    return ops.cast((total + ops.sign(total) * (one * one // 2)) / (one * one), dtype=x.dtype)
