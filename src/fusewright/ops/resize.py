"""Resampling, one axis at a time. Indices and weights depend only on sizes, so they fold when those are known."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Dimension, Shape, Value, composite, is_float
from fusewright.ir import dimensions as size_algebra
from fusewright.ops.activations import clip
from fusewright.ops.elementwise import absolute, add, as_dtype, ceil, equal, floor, maximum, minimum, round, where
from fusewright.ops.indexing import gather
from fusewright.ops.movement import along_axis, normal_axis, reshape, unsqueeze
from fusewright.ops.reductions import reduce_sum
from fusewright.ops.sources import as_value, iota

REACH = {"nearest": 0, "linear": 1, "cubic": 2}
"""For each mode, how many elements on either side of a place have a weight."""

ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda place: ceil(place - 0.5),
    "round_prefer_ceil": lambda place: floor(place + 0.5),
    "floor": floor,
    "ceil": ceil,
}
CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
COORDINATES = (*CENTRED, "asymmetric", "align_corners", "tf_half_pixel_for_nn", "tf_crop_and_resize")
ASPECT_POLICIES = ("stretch", "not_larger", "not_smaller")


@composite
def resize(
    x: Value,
    scales: Value | None = None,
    roi: Value | None = None,
    *,
    axes: tuple[int, ...],
    sizes: Shape,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    antialias: bool = False,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    """ONNX's Resize of `axes` to `sizes`.

    `scales`, one an axis, place the samples if given; `sizes` must then be the scaled sizes, rounded down.
    `roi` holds the starts and then the ends for "tf_crop_and_resize".
    """
    dtype, coordinates = x.dtype, coordinate_transformation_mode
    lengths = [x.shape[axis] for axis in axes]
    ratios = [(_real(size), _real(length)) for size, length in zip(sizes, lengths, strict=True)]
    if scales is not None:
        ratios = [(_entry(scales, position), _real(1)) for position in range(len(axes))]
    elif keep_aspect_ratio_policy != "stretch":
        sizes, scale = _keep_aspect(lengths, sizes, smallest=keep_aspect_ratio_policy == "not_larger")
        ratios = [(scale, _real(1))] * len(axes)
    exact = scales is None and keep_aspect_ratio_policy == "stretch"
    if mode != "nearest" and not is_float(dtype):
        x = as_dtype(x, np.float32 if dtype.itemsize <= 2 else np.float64)
    outside = []
    # The last axis is the slowest to resample, so its turn comes when the tensor is smallest.
    shrinks = all(map(size_algebra.at_most, sizes, lengths))
    steps = list(enumerate(zip(axes, lengths, sizes, ratios, strict=True)))
    for position, (axis, length, size, ratio) in steps if shrinks or antialias else reversed(steps):
        factor = size // length
        is_multiple = exact and isinstance(factor, int) and factor > 0 and size == factor * length
        if is_multiple and mode == "nearest" and _repeats(coordinates, nearest_mode):
            x = gather(x, iota(size=size) / factor, axis=axis)
            continue
        region = None if roi is None else (_entry(roi, position), _entry(roi, position + len(axes)))
        places = _places(coordinates, length, size, ratio, region)
        if coordinates == "tf_crop_and_resize":
            outside.append(along_axis((places < 0) | (places > length - 1), axis, x.rank))
        if mode == "nearest":
            # A float32 scale is inexact, and must not push a place that is meant to be whole over the edge.
            places = places if exact else as_dtype(places, np.float32)
            x = gather(x, _clamped(ROUNDINGS[nearest_mode](places), length), axis=axis)
        elif antialias:
            x = _filter(x, axis, places, minimum(ratio[0] / ratio[1], 1), mode, cubic_coeff_a, exclude_outside)
        else:
            x = _interpolate(x, axis, places, mode, cubic_coeff_a, exclude_outside)
    for beyond in outside:
        x = where(beyond, np.array(extrapolation_value).astype(x.dtype), x)
    return x if x.dtype == dtype else as_dtype(round(x), dtype)


@resize.normalises
def _(x: Value, scales: Value | None, roi: Value | None, **attributes: Any) -> dict[str, object]:
    choices: dict[str, Collection[str]] = {
        "mode": REACH,
        "nearest_mode": ROUNDINGS,
        "coordinate_transformation_mode": COORDINATES,
        "keep_aspect_ratio_policy": ASPECT_POLICIES,
    }
    for name, allowed in choices.items():
        if attributes[name] not in allowed:
            raise GraphError(f"{name} must be one of {', '.join(allowed)}, not {attributes[name]!r}")
    axes = tuple(normal_axis(axis, x.rank) for axis in attributes["axes"])
    if len(set(axes)) != len(axes) or len(attributes["sizes"]) != len(axes):
        raise GraphError(f"the axes {list(axes)} must be distinct, and have one size each")
    if roi is None and attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        raise GraphError("tf_crop_and_resize needs a roi")
    return {"axes": axes, "sizes": tuple(map(size_algebra.as_dimension, attributes["sizes"]))}


def _real(size: Dimension) -> Value:
    return as_value(size, np.float64)


def _entry(vector: Value, position: int) -> Value:
    return as_dtype(gather(vector, np.int64(position)), np.float64)


def _clamped(places: Value, length: Dimension) -> Value:
    return clip(as_dtype(places, np.int64), 0, length - 1)


def _repeats(coordinates: str, nearest_mode: str) -> bool:
    """Whether enlarging by a whole factor just repeats each element."""
    if coordinates in CENTRED:
        return nearest_mode.startswith("round")
    return nearest_mode == "floor" and coordinates in ("asymmetric", "tf_half_pixel_for_nn")


def _keep_aspect(lengths: list[Dimension], limits: Shape, smallest: bool) -> tuple[Shape, Value]:
    """The sizes and their common scale, which is the smallest or the largest of those that `limits` ask for."""
    pairs = list(zip(limits, lengths, strict=True))
    pick = size_algebra.minimum if smallest else size_algebra.maximum
    sizes = [reduce(pick, ((2 * new * length + old) // (2 * old) for new, old in pairs)) for length in lengths]
    return tuple(sizes), reduce(minimum if smallest else maximum, (_real(new) / _real(old) for new, old in pairs))


def _places(
    coordinates: str, length: Dimension, size: Dimension, ratio: tuple[Value, Value], region: tuple[Value, Value] | None
) -> Value:
    """Where in the input each output element lies. Dividing by the `ratio` last keeps whole numbers exact."""
    steps, (new, old) = as_dtype(iota(size=size), np.float64), ratio
    gaps, several = _real(size_algebra.maximum(size - 1, 1)), _real(size) > 1
    match coordinates:
        case "asymmetric":
            return steps * old / new
        case "align_corners":
            return steps * (length - 1) / gaps
        case "tf_crop_and_resize":
            assert region is not None
            start, end = region
            return start * (length - 1) + where(several, steps, 0.5) * (end - start) * (length - 1) / gaps
    centres = (steps + 0.5) * old / new
    match coordinates:
        case "tf_half_pixel_for_nn":
            return centres
        case "pytorch_half_pixel":
            return where(several, centres - 0.5, 0)
        case "half_pixel_symmetric":
            return centres - 0.5 + (_real(length) - old * size / new) / 2
    return centres - 0.5


def interpolation_weight(distance: Value, mode: str, a: float = -0.75) -> Value:
    """The weight of an element at this distance from a sample, by the "linear" or Keys's "cubic" filter."""
    distance = minimum(absolute(distance), REACH[mode])
    if mode == "linear":
        return 1 - distance
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


def _inside_only(weights: Value, taps: Value, length: Dimension) -> Value:
    return where((taps < 0) | (taps > length - 1), 0, weights)


def _interpolate(x: Value, axis: int, places: Value, mode: str, a: float, exclude_outside: bool) -> Value:
    length, below = x.shape[axis], floor(places)
    taps = [below + offset for offset in range(1 - REACH[mode], 1 + REACH[mode])]
    weights = [interpolation_weight(tap - places, mode, a) for tap in taps]
    if exclude_outside:
        weights = [_inside_only(weight, tap, length) for weight, tap in zip(weights, taps, strict=True)]
        total = reduce(add, weights)
        weights = [weight / total for weight in weights]
    terms = (
        gather(x, _clamped(tap, length), axis=axis) * along_axis(as_dtype(weight, x.dtype), axis, x.rank)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return reduce(add, terms)


def _filter(x: Value, axis: int, places: Value, scale: Value, mode: str, a: float, exclude_outside: bool) -> Value:
    """Interpolation by a filter that is stretched by `1 / scale`, so that its number of taps depends on the sizes."""
    length, size = x.shape[axis], places.shape[0]
    # The size is the scaled length rounded to nearest or down, which bounds the scale from below.
    stretched = size_algebra.ceil_divide(2 * REACH[mode] * length, size_algebra.maximum(2 * size - 1, 1))
    reach = size_algebra.maximum(stretched, REACH[mode])
    places = unsqueeze(places, 1)
    taps = floor(places) + as_dtype(iota(size=2 * reach) + (1 - reach), np.float64)
    weights = interpolation_weight((taps - places) * scale, mode, a)
    if exclude_outside:
        weights = _inside_only(weights, taps, length)
    weights = as_dtype(weights / reduce_sum(weights, axes=1, keepdims=True), x.dtype)
    return weighted_taps(x, _clamped(taps, length), weights, axis=axis)


@composite
def weighted_taps(x: Value, taps: Value, weights: Value, *, axis: int) -> Value:
    """Along an axis, the sum of the elements that each row of `taps` picks. One of weight zero does not count."""
    weights = reshape(weights, shape=(*weights.shape, *[1] * (x.rank - 1 - axis)))
    return reduce_sum(where(equal(weights, 0), 0, gather(x, taps, axis=axis) * weights), axes=axis + 1)
