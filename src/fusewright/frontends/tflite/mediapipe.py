"""MediaPipe's custom operators."""

from __future__ import annotations

import math

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tensorflow_common.functions import atan2
from fusewright.frontends.tensorflow_common.windows import channels_first, channels_last
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.layers import float_transpose_conv, geometry, pool_window
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import activated
from fusewright.ir import Value
from fusewright.ops.patches import unfold


@CONVERTERS("CUSTOM Convolution2DTransposeBias")
def _transpose_conv(operator: Operator, x: Tensor, weights: Tensor, bias: Tensor) -> Value:
    same, strides, _ = geometry(operator)
    spans = zip(x.value.shape[1:3], weights.shape[1:3], strides, strict=True)
    space = tuple(size * step if same else (size - 1) * step + taps for size, taps, step in spans)
    return float_transpose_conv(operator, x, weights, bias, space)


@CONVERTERS("CUSTOM MaxPoolingWithArgmax2D")
def _max_pool_with_places(operator: Operator, x: Tensor) -> list[Value]:
    """A place is the position in the window plus 0.1, which keeps it whole through a conversion to an integer."""
    image = channels_first(x.value)
    window, placed = pool_window(operator, image)
    pooled = ops.max_pool(image, window=window, **placed)
    taps = ops.move_axis(unfold(image, pooled.shape[2:], -math.inf, window=window, **placed), 3, 4)
    places = ops.argmax(ops.reshape(taps, shape=(*pooled.shape, window[0] * window[1])), axis=-1)
    return [channels_last(activated(operator, pooled)), channels_last(ops.as_dtype(places, np.float32) + 0.1)]


@CONVERTERS("CUSTOM MaxUnpooling2D")
def _max_unpool(operator: Operator, x: Tensor, places: Tensor) -> Value:
    (rows, columns), placed = pool_window(operator, channels_first(x.value))
    if placed["strides"] != (rows, columns):
        raise UnsupportedError("its strides must equal its window")
    batch, height, width, channels = x.value.shape
    values, chosen = (ops.reshape(item.value, shape=(batch, height, 1, width, 1, channels)) for item in (x, places))
    positions = ops.reshape(ops.iota(size=rows * columns), shape=(rows, 1, columns, 1))
    spread = ops.where(ops.equal(ops.as_dtype(chosen, np.int64), positions), values, 0)
    return ops.reshape(spread, shape=(batch, height * rows, width * columns, channels))


def _element(x: Value, index: int) -> Value:
    return ops.gather(x, np.array(index), axis=-1)


def _sampled(image: Value, x: Value, y: Value) -> Value:
    return channels_last(ops.sample(channels_first(image), [y, x], "linear"))


@CONVERTERS("CUSTOM Resampler")
def _resample(_: Operator, image: Tensor, places: Tensor) -> Value:
    return _sampled(image.value, _element(places.value, 0), _element(places.value, 1))


def _transformed(matrix: Value, x: Value, y: Value) -> list[Value]:
    """The points after an affine map, which is the first two rows of a matrix of [batch, 4, 4]."""
    entries = ops.reshape(matrix, shape=(-1, *[1] * (x.rank - 1), 16))
    return [_element(entries, row) * x + _element(entries, row + 1) * y + _element(entries, row + 3) for row in (0, 4)]


@CONVERTERS("CUSTOM TransformLandmarks")
def _transform_landmarks(_: Operator, landmarks: Tensor, matrix: Tensor) -> Value:
    points = landmarks.value
    moved = ops.stack(_transformed(matrix.value, _element(points, 0), _element(points, 1)), -1)
    return ops.concatenate(moved, ops.slice_axis(points, -1, 2, points.shape[-1]), axis=-1)


@CONVERTERS("CUSTOM TransformTensorBilinear")
def _transform_image(operator: Operator, image: Tensor, matrix: Tensor) -> Value:
    """The matrix maps the result's pixels, counted from their corners, into the image. Outside it lie zeros."""
    if operator.option("mode", "bilinear") != "bilinear":
        raise UnsupportedError("its mode must be bilinear")
    rows, columns = (
        ops.as_dtype(ops.iota(size=operator.option(f"output_{side}")), np.float32) + 0.5 for side in ("height", "width")
    )
    centres = _transformed(matrix.value, ops.reshape(columns, shape=(1, 1, -1)), ops.reshape(rows, shape=(1, -1, 1)))
    (x, y), (_, height, width, _) = (place - 0.5 for place in centres), image.value.shape
    inside = (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
    return ops.where(ops.unsqueeze(inside, -1), _sampled(image.value, x, y), 0)


@CONVERTERS("CUSTOM Landmarks2TransformMatrix")
def _landmarks_to_matrix(operator: Operator, landmarks: Tensor) -> Value:
    """The map from a crop's pixels to the image. The crop holds some landmarks, and is turned to level two others."""
    xs, ys = (_element(landmarks.value, axis) for axis in (0, 1))
    left, right = (operator.option(f"{side}_rotation_idx") for side in ("left", "right"))
    slope = atan2(*(_element(along, right) - _element(along, left) for along in (ys, xs)))
    angle = ops.unsqueeze(operator.option("target_rotation_radians", 0.0) - slope, -1)
    cos, sin, subset = ops.cos(angle), ops.sin(angle), np.array(operator.option("subset_idxs"))
    xs, ys = ops.gather(xs, subset, axis=-1), ops.gather(ys, subset, axis=-1)
    corner, steps = [], []
    for turned, axis, side in ((cos * xs - sin * ys, "x", "width"), (sin * xs + cos * ys, "y", "height")):
        low, high = (extreme(turned, axes=-1, keepdims=True) for extreme in (ops.reduce_min, ops.reduce_max))
        extent = (high - low) * operator.option(f"scale_{axis}")
        corner.append((low + high - extent) / 2)
        steps.append(extent / operator.option(f"output_{side}"))
    zero, rest = ops.full(cos.shape, 0.0), ops.full((cos.shape[0], 8), np.eye(4, dtype=np.float32)[2:].ravel())
    first = [cos * steps[0], sin * steps[1], zero, cos * corner[0] + sin * corner[1]]
    second = [-sin * steps[0], cos * steps[1], zero, cos * corner[1] - sin * corner[0]]
    return ops.reshape(ops.concatenate(*first, *second, rest, axis=-1), shape=(-1, 4, 4))
