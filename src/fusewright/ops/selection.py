"""Choosing elements by their values: the greatest, the distinct, and the boxes that overlap no better one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import STRING, Dimension, Shape, Value, composite, is_float
from fusewright.ir import dimensions as size_algebra
from fusewright.ops.control import while_loop
from fusewright.ops.elementwise import as_dtype, equal, is_nan, maximum, minimum, remainder, where
from fusewright.ops.indexing import argsort, gather, gather_elements, scatter, true_positions
from fusewright.ops.movement import (
    assume_shape,
    flattened,
    full,
    move_axis,
    pad,
    replaced,
    reshape,
    respell_axis,
    slice_axis,
    stack,
    unsqueeze,
)
from fusewright.ops.reductions import argmax, argmin, cumulative, identity_element, reduce_max, reduce_min, reduce_sum
from fusewright.ops.sources import as_size, as_value, iota

CHUNK = 16
"""How many neighbours `top_k` judges by the best of them."""


def unravel(positions: Value, shape: Shape) -> list[Value]:
    """For row-major positions in a tensor of this shape, the index along each axis."""
    sizes = [size_algebra.maximum(size, 1) for size in shape]  # ONNX Runtime refuses to divide even nothing by 0.
    return [remainder(positions / size_algebra.product(sizes[axis + 1 :]), size) for axis, size in enumerate(sizes)]


@composite
def top_k(x: Value, *, count: Dimension, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `count` largest or smallest elements along `axis` in order, and their indices. Of equals the first wins."""
    length = x.shape[axis]
    reducible = largest or not is_float(x.dtype)  # A minimum would take a NaN, which sorts last.
    if reducible and count == 1:
        indices = (argmax if largest else argmin)(x, axis=axis, keepdims=True)
    elif reducible and not size_algebra.at_most(length, 2 * CHUNK * count):
        indices = move_axis(_best_of_best_chunks(move_axis(x, axis, -1), count, largest), -1, axis)
    else:
        indices = argsort(x, axis=axis, descending=largest)
    indices = slice_axis(indices, axis, 0, count)
    return gather_elements(x, indices, axis=axis), indices


top_k.normaliser = respell_axis


def _best_of_best_chunks(x: Value, count: Dimension, largest: bool) -> Value:
    """The best `count` elements of a row lie in the `count` chunks with the best leaders. Only those are sorted."""
    *rows, length = x.shape
    chunks, none = size_algebra.ceil_divide(length, CHUNK), (0,) * x.rank
    worst = np.array(identity_element("maximum" if largest else "minimum", x.dtype), x.dtype)
    padded = pad(x, worst, low=none, high=(*none[1:], chunks * CHUNK - length))
    bests = (reduce_max if largest else reduce_min)(reshape(padded, shape=(*rows, chunks, CHUNK)), axes=-1)
    chosen = slice_axis(argsort(bests, descending=largest), -1, 0, size_algebra.minimum(count, chunks))
    chosen = gather_elements(chosen, argsort(chosen), axis=-1)
    places = reshape(unsqueeze(chosen, -1) * CHUNK + iota(size=CHUNK), shape=(*rows, chosen.shape[-1] * CHUNK))
    order = argsort(gather_elements(padded, places, axis=-1), descending=largest)
    return gather_elements(places, slice_axis(order, -1, 0, size_algebra.minimum(count, length)), axis=-1)


def unique(x: Value, axis: int = 0, ascending: bool = True) -> tuple[Value, Value, Value, Value]:
    """The distinct slices along `axis`, where each first occurs, which of them each slice is, and their counts.

    They are in `ascending` order, or else in that of their first occurrence.
    """
    values, firsts, inverse, counts, number = packed_unique(x, axis=axis, ascending=ascending)
    size = as_size(number)
    return slice_axis(values, axis, 0, size), slice_axis(firsts, 0, 0, size), inverse, slice_axis(counts, 0, 0, size)


def filled_up(x: Value, axis: int, length: Dimension) -> Value:
    """A composite's type cannot depend on data. The slice that drops the filling fuses with this."""
    none = (0,) * x.rank
    high = replaced(none, axis, length - x.shape[axis])
    return pad(x, np.array("", STRING) if x.dtype == STRING else None, low=none, high=high)


@composite
def packed_unique(x: Value, *, axis: int = 0, ascending: bool = True) -> tuple[Value, ...]:
    """The results of `unique`, filled up as if all slices were distinct, and then the number that are."""
    rows = move_axis(x, axis, 0)
    length = rows.shape[0]
    rows = reshape(rows, shape=(length, size_algebra.product(rows.shape[1:])))
    order, places = _sorting_order(rows), iota(size=length)
    ordered = gather(rows, order)
    before = gather(ordered, maximum(places - 1, 0))
    same = equal(ordered, before)
    if is_float(x.dtype):
        same = same | (is_nan(ordered) & is_nan(before))
    is_new = ~reduce_min(same, axes=1) | equal(places, 0)
    groups = cumulative(as_dtype(is_new, np.int64), axis=0) - 1
    firsts = gather(order, true_positions(is_new))
    if not ascending:
        by_occurrence = argsort(firsts)
        firsts, groups = gather(firsts, by_occurrence), gather(argsort(by_occurrence), groups)
    inverse = scatter(full([length], 0, np.int64), order, groups)
    counts = scatter(full(firsts.shape, 0, np.int64), groups, full([length], 1, np.int64), reduction="add")
    values, number = filled_up(gather(x, firsts, axis=axis), axis, length), as_value(firsts.size)
    return values, filled_up(firsts, 0, length), inverse, filled_up(counts, 0, length), number


packed_unique.normaliser = respell_axis


def _sorting_order(rows: Value) -> Value:
    """The indices that sort the rows of a matrix like words, by one stable sort a column from the last on."""
    length, width = rows.shape
    if width == 1:
        return argsort(flattened(rows))

    def step(number: Value, order: Value) -> tuple[Value, ...]:
        column = gather(rows, width - 1 - number, axis=1)
        return as_value(True), gather(order, argsort(gather(column, order)))

    return while_loop(step, [iota(size=length)], width)[0]


def non_max_suppression(
    boxes: Value, scores: Value, limit: Value, overlap: Value, threshold: Value | None = None, centred: bool = False
) -> Value:
    """Rows of (batch, class, box) for the boxes that overlap no better box of their class by more than `overlap`.

    `boxes` is [batch, boxes, 4]: two opposite corners or, if `centred`, a centre and a size. `scores` is
    [batch, classes, boxes]. Each class keeps at most `limit` boxes, all with scores above `threshold`.
    """
    rows, count = packed_suppression(boxes, scores, limit, overlap, threshold, centred=centred)
    return slice_axis(rows, 0, 0, as_size(count))


@composite
def packed_suppression(
    boxes: Value, scores: Value, limit: Value, overlap: Value, threshold: Value | None = None, *, centred: bool = False
) -> tuple[Value, Value]:
    """The rows of `non_max_suppression`, filled up to one for each score, and their number."""
    if scores.rank != 3:
        raise GraphError(f"the scores must be [batch, classes, boxes], not {scores.type}")
    boxes = assume_shape(boxes, shape=(scores.shape[0], scores.shape[2], 4))
    first, second = slice_axis(boxes, 2, 0, 2), slice_axis(boxes, 2, 2, 4)
    edges = (first - second / 2, first + second / 2) if centred else (minimum(first, second), maximum(first, second))
    corners = [gather(edge, np.int64(axis), axis=2) for edge in edges for axis in (0, 1)]
    rows = _surviving_boxes(corners, scores, limit, overlap, threshold)
    return filled_up(rows, 0, scores.size), as_value(rows.shape[0])


def _surviving_boxes(
    corners: Sequence[Value], scores: Value, limit: Value, overlap: Value, threshold: Value | None
) -> Value:
    """The classes advance in step, each by its best remaining box."""
    batch, classes, boxes = scores.shape
    eligible = full(scores.shape, True) if threshold is None else scores > threshold
    counts = reduce_sum(as_dtype(eligible, np.int64), axes=2, keepdims=True)
    width = as_size(maximum(reduce_max(counts), 0))
    # Few boxes pass the threshold, so those of each class are packed to the left before they are sorted.
    candidates, waiting = true_positions(flattened(eligible)), iota(size=width) < counts
    starts = reshape(cumulative(flattened(counts), axis=0), shape=counts.shape) - counts
    places = gather(candidates, where(waiting, starts + iota(size=width), 0))
    ranks = argsort(where(waiting, gather(flattened(scores), places), -np.inf), descending=True)
    order = remainder(gather_elements(places, ranks, axis=2), boxes)
    picks = order + reshape(iota(size=batch) * boxes, shape=(batch, 1, 1))
    top, left, bottom, right = (gather(flattened(corner), picks) for corner in corners)
    areas = (bottom - top) * (right - left)

    def step(_: Value, waiting: Value, kept: Value) -> tuple[Value, ...]:
        best = argmax(waiting, axis=2, keepdims=True)
        chosen = equal(iota(size=width), best)

        def of_best(values: Value) -> Value:
            return gather_elements(values, best, axis=2)

        def shared(low: Value, high: Value) -> Value:
            return maximum(minimum(high, of_best(high)) - maximum(low, of_best(low)), 0)

        common = shared(top, bottom) * shared(left, right)
        covered = (common > 0) & (common / (areas + of_best(areas) - common) > overlap)
        remaining = waiting & ~(chosen | covered)
        return reduce_max(remaining), remaining, kept | (chosen & waiting)

    _, kept = while_loop(step, [waiting, full(waiting.shape, False)], limit, reduce_max(waiting))
    positions = true_positions(flattened(kept))
    return stack([*unravel(positions, (batch, classes, width))[:2], gather(flattened(order), positions)], 1)
