"""Reading images at places that come from data: grids, regions and deformed windows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import GraphError
from fusewright.ir import Dimension, Op, Value, composite
from fusewright.ir.dimensions import product
from fusewright.ops.activations import clip
from fusewright.ops.elementwise import (
    absolute,
    add,
    as_dtype,
    bitwise_and,
    ceil,
    floor,
    maximum,
    minimum,
    modulo,
    multiply,
    round,
    where,
)
from fusewright.ops.indexing import checked_index, gather, gather_elements
from fusewright.ops.movement import assume_shape, broadcast_to, move_axis, reshape, unsqueeze
from fusewright.ops.reductions import reduce_max, reduce_sum
from fusewright.ops.resize import REACH, interpolation_weight
from fusewright.ops.sources import as_size, as_value, iota

PADDINGS = ("zeros", "border", "reflection")
Tap = tuple[Value, Value, Value]
"""Along one axis: an index that is in range, its weight, and whether it counts."""


@composite
def grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False
) -> Value:
    """ONNX's GridSample. The last axis of `grid` holds coordinates from -1 to 1, that of the innermost axis first."""
    space = x.shape[2:]
    grid = assume_shape(grid, shape=(x.shape[0], *grid.shape[1 : x.rank - 1], len(space)))
    places = []
    for axis, length in enumerate(space):
        unit = gather(grid, np.int64(len(space) - 1 - axis), axis=-1) + 1
        places.append(unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2)
    return sample(x, places, mode, padding_mode, align_corners)


def sample(x: Value, places: Sequence[Value], mode: str, padding: str = "zeros", align_corners: bool = False) -> Value:
    """`x` of [batch, channels, *space] at `places`: for each spatial axis, coordinates of [batch, *result].

    `padding` says what lies outside. It mirrors at the image's edge, or with `align_corners` at the last centre.
    """
    if mode not in REACH or padding not in PADDINGS:
        raise GraphError(f"there is no sampling by {mode!r} with the padding {padding!r}")
    (batch, channels, *_), result = x.shape, places[0].shape[1:]
    points = (reshape(along, shape=(batch, product(result))) for along in places)
    sampled = sample_points(x, *points, mode=mode, padding=padding, align_corners=align_corners)
    return reshape(sampled, shape=(batch, channels, *result))


@composite
def sample_points(x: Value, *places: Value, mode: str, padding: str, align_corners: bool) -> Value:
    """`sample` at places of [batch, points]."""
    (batch, channels, *space), count = x.shape, places[0].shape[1]
    pixels = reshape(x, shape=(batch, channels, product(space)))
    axes = [
        axis_taps(reshape(along, shape=(batch, 1, count)), length, mode, padding, align_corners)
        for along, length in zip(places, space, strict=True)
    ]
    terms = []
    for taps in itertools.product(*axes):
        indices, weights, inside = zip(*taps, strict=True)
        position = reduce(add, (index * product(space[axis + 1 :]) for axis, index in enumerate(indices)))
        term = gather_elements(pixels, broadcast_to(position, shape=(batch, channels, count)), axis=2)
        if padding == "zeros":
            term = where(reduce(bitwise_and, inside), term, np.zeros((), x.dtype))
        if mode != "nearest":
            term = as_dtype(term, places[0].dtype) * reduce(multiply, weights)
        terms.append(term)
    return as_dtype(reduce(add, terms), x.dtype)


def axis_taps(places: Value, length: Dimension, mode: str, padding: str, align_corners: bool) -> list[Tap]:
    """The elements that interpolation reads along one axis."""
    if mode != "cubic":  # A cubic filter pads each tap, but does not move the place.
        places = _folded(places, length, padding, align_corners)
    if mode == "nearest":
        spots, weights = [round(places)], [as_value(1, places.dtype)]
    else:
        spots = [floor(places) + offset for offset in range(1 - REACH[mode], 1 + REACH[mode])]
        weights = [interpolation_weight(spot - places, mode) for spot in spots]
    if mode == "cubic":
        spots = [_folded(spot, length, padding, align_corners) for spot in spots]
    return [
        (clip(as_dtype(spot, np.int64), 0, length - 1), weight, (spot >= 0) & (spot <= length - 1))
        for spot, weight in zip(spots, weights, strict=True)
    ]


def _folded(places: Value, length: Dimension, padding: str, align_corners: bool) -> Value:
    """The places inside the axis that hold what `padding` puts at these."""
    if padding == "reflection":
        margin = 0 if align_corners else 0.5
        span = maximum(as_value(length - align_corners, places.dtype), 1)
        places = span - absolute(modulo(places + margin, span * 2) - span) - margin
    return places if padding == "zeros" else clip(places, 0, length - 1)


def _pixels(x: Value, images: Value, rows: Value, columns: Value) -> Value:
    """For indices of [regions, bins, samples] each, the pixels as [regions, *rows, *columns, channels]."""
    batch, channels, height, width = x.shape
    table = reshape(move_axis(x, 1, 3), shape=(batch * height * width, channels))
    first_rows = reshape(checked_index(images, size=batch) * height, shape=(images.size, 1, 1))
    return gather(table, _crossed(add, (first_rows + rows) * width, columns))


def _crossed(combine: Op, rows: Value, columns: Value) -> Value:
    regions, *rest = columns.shape
    return combine(reshape(rows, shape=(*rows.shape, 1, 1)), reshape(columns, shape=(regions, 1, 1, *rest)))


def _each_region(values: Value) -> Value:
    return reshape(values, shape=(values.size, 1, 1))


def _steps(size: Dimension, dtype: DTypeLike) -> Value:
    return as_dtype(iota(size=size), dtype)


def _largest(counts: Value) -> Dimension:
    return as_size(maximum(reduce_max(as_dtype(counts, np.int64)), 1))


@composite
def align_regions(x: Value, images: Value, *edges: Value, bins: tuple[int, int], samples: int, mode: str) -> Value:
    """ONNX's RoiAlign by "avg" or "max". `edges` are the regions' tops, lefts, heights and widths.

    Each bin takes `samples` along each axis, or about one a pixel if that is 0.
    """
    axes, counts, used = [], [], []
    for start, extent, number, length in zip(edges[:2], edges[2:], bins, x.shape[2:], strict=True):
        pitch = _each_region(extent) / number
        counts.append(as_value(samples, x.dtype) if samples else maximum(ceil(pitch), 0))
        steps = _steps(samples or _largest(counts[-1]), x.dtype)
        places = (
            _each_region(start) + unsqueeze(_steps(number, x.dtype), 1) * pitch + (steps + 0.5) * pitch / counts[-1]
        )
        used.append(broadcast_to(steps < counts[-1], shape=places.shape))
        inside = used[-1] & (places >= -1) & (places <= length)
        axes.append(
            [(index, weight, inside) for index, weight, _ in axis_taps(places, length, "linear", "border", False)]
        )
    terms = []
    for (row, row_weight, row_inside), (column, column_weight, column_inside) in itertools.product(*axes):
        term = _pixels(x, images, row, column) * unsqueeze(_crossed(multiply, row_weight, column_weight), -1)
        terms.append(where(unsqueeze(_crossed(bitwise_and, row_inside, column_inside), -1), term, 0))
    if mode == "max":
        return _maximum_of_bins(reduce(maximum, terms), *used)
    total = move_axis(reduce_sum(reduce(add, terms), axes=(2, 4)), 3, 1)
    return total / unsqueeze(maximum(counts[0] * counts[1], 1), -1)


def _maximum_of_bins(samples: Value, used_rows: Value, used_columns: Value) -> Value:
    """The greatest used sample of each bin, or zero if it has none."""
    used = unsqueeze(_crossed(bitwise_and, used_rows, used_columns), -1)
    greatest = reduce_max(where(used, samples, -np.inf), axes=(2, 4))
    return move_axis(where(reduce_max(used, axes=(2, 4)), greatest, 0), 3, 1)


def max_pool_regions(
    x: Value, images: Value, starts: Sequence[Value], extents: Sequence[Value], bins: Sequence[int]
) -> Value:
    """ONNX's MaxRoiPool, for regions of whole pixels whose `starts` and `extents` list the rows first."""
    indices, used = [], []
    for start, extent, number, length in zip(starts, extents, bins, x.shape[2:], strict=True):
        pitch, steps = _each_region(extent) / number, unsqueeze(_steps(number, x.dtype), 1)
        first, end = (
            as_dtype(clip(edge + _each_region(start), 0, length), np.int64)
            for edge in (floor(steps * pitch), ceil((steps + 1) * pitch))
        )
        places = first + iota(size=_largest(end - first))
        indices.append(minimum(places, length - 1))
        used.append(places < end)
    return _maximum_of_bins(_pixels(x, images, *indices), *used)
