"""Ops that make indices, or that read and write at indices from data."""

from __future__ import annotations

import functools

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.shape_arithmetic import ShapeEvaluator, sizes
from fusewright.frontends.tensorflow_common.functions import single_axis
from fusewright.frontends.tensorflow_common.operators import SHARED, SourceOperator
from fusewright.ir import Dimension, Shape, Value, is_float
from fusewright.ir.dimensions import ceil_divide, maximum, product
from fusewright.ops.indexing import reverse_sequences
from fusewright.ops.movement import normal_axis
from fusewright.ops.reductions import identity_element
from fusewright.ops.selection import unravel

SEGMENT_COMBINERS = {"Sum": "add", "Prod": "multiply", "Max": "maximum", "Min": "minimum"}


def _length(value: Value) -> Dimension:
    (length,) = ShapeEvaluator().sizes(value, signed=False)
    return length


@SHARED("Range")
def _range(_: SourceOperator, start: Value, limit: Value, delta: Value) -> Value:
    if is_float(start.dtype):  # In the range's own precision: in float32, 0.3 / 0.1 is exactly 3.
        count = _length(ops.cast(ops.ceil(ops.maximum((limit - start) / delta, 0)), dtype=np.int64))
    elif isinstance(step := sizes(delta)[0], int):
        span = sizes(limit)[0] - sizes(start)[0]
        count = maximum(ceil_divide(span if step > 0 else -span, abs(step)), 0)
    else:
        count = _length(ops.maximum((limit - start + delta - ops.sign(delta)) / delta, 0))
    return ops.as_dtype(ops.iota(size=count), start.dtype) * delta + start


@SHARED("OneHot")
def _one_hot(operator: SourceOperator, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = operator.option("axis", -1)
    classes = ops.along_axis(ops.iota(size=_length(depth)), axis, indices.rank + 1)
    return ops.where(ops.equal(ops.unsqueeze(ops.as_dtype(indices, np.int64), axis), classes), on, off)


@SHARED("Where")
def _true_places(_: SourceOperator, x: Value) -> Value:
    mask = x if x.dtype == np.bool_ else ~ops.equal(x, 0)
    return ops.stack(unravel(ops.true_positions(ops.flattened(mask)), x.shape), 1)


@SHARED("TopKV2")
def _top_k(operator: SourceOperator, x: Value, count: Value) -> list[Value]:
    values, indices = ops.top_k(x, count=_length(count))
    return [values, ops.as_dtype(indices, operator.option("index_type", np.int32))]


@SHARED("Unique")
def _unique(operator: SourceOperator, x: Value) -> list[Value]:
    values, _, groups, _ = ops.unique(x, ascending=False)
    return [values, ops.as_dtype(groups, operator.option("out_idx", np.int32))]


@SHARED("Gather", "GatherV2")
def _gather(operator: SourceOperator, x: Value, indices: Value, axis: Value | None = None) -> Value:
    along = normal_axis(single_axis(axis) if axis else operator.option("axis", 0), x.rank)
    shared = operator.option("batch_dims", 0)
    shared += indices.rank if shared < 0 else 0
    if not shared:
        return ops.gather(x, indices, axis=along)
    if shared > along:
        raise GraphError(f"its {shared} batch axes include the axis {along}")
    batch, between, after, picks = x.shape[:shared], x.shape[shared:along], x.shape[along + 1 :], indices.shape[shared:]
    table = ops.reshape(x, shape=(*batch, product(between), x.shape[along], product(after)))
    places = ops.reshape(indices, shape=(*indices.shape[:shared], 1, product(picks), 1))
    places = ops.broadcast_to(places, shape=(*batch, product(between), product(picks), product(after)))
    return ops.reshape(ops.gather_elements(table, places, axis=-2), shape=(*batch, *between, *picks, *after))


def _addressed(indices: Value, shape: Shape) -> tuple[Value, Shape]:
    """`indices` ends in coordinates along the first axes of `shape`. Gives both with those axes merged into one."""
    depth = indices.shape[-1]
    if not isinstance(depth, int) or depth > len(shape):
        raise GraphError(f"{indices.type} cannot hold coordinates in {list(shape)}")
    rows = ops.full(indices.shape[:-1], 0, np.int64)
    for axis, size in enumerate(shape[:depth]):
        rows = rows * size + ops.checked_index(ops.gather(indices, np.array(axis), axis=-1), size=size)
    return rows, (product(shape[:depth]), *shape[depth:])


@SHARED("GatherNd")
def _gather_at_coordinates(_: SourceOperator, x: Value, indices: Value) -> Value:
    rows, merged = _addressed(indices, x.shape)
    return ops.gather(ops.reshape(x, shape=merged), rows)


def _scattered(fill: Value, shape: Shape, rows: Value, updates: Value, reduction: str | None) -> Value:
    updates = ops.reshape(updates, shape=(rows.size, *shape[1:]))
    return ops.scatter(ops.full(shape, fill), ops.flattened(rows), updates, reduction=reduction)


@SHARED("ScatterNd")
def _scatter_at_coordinates(_: SourceOperator, indices: Value, updates: Value, shape: Value) -> Value:
    result = tuple(sizes(shape))
    rows, merged = _addressed(indices, result)
    terms = ops.as_dtype(updates, np.int32) if updates.dtype == np.bool_ else updates
    total = _scattered(ops.constant(0, terms.dtype), merged, rows, terms, "add")
    return ops.reshape(ops.as_dtype(total, updates.dtype), shape=result)


@SHARED("SparseToDense")
def _sparse_to_dense(_: SourceOperator, indices: Value, shape: Value, values: Value, default: Value) -> Value:
    result = tuple(sizes(shape))
    rows, merged = _addressed(indices if indices.rank == 2 else ops.reshape(indices, shape=(indices.size, 1)), result)
    dense = _scattered(ops.reshape(default, shape=()), merged, rows, ops.broadcast_to(values, shape=rows.shape), None)
    return ops.reshape(dense, shape=result)


def _segments(combiner: str, _: SourceOperator, x: Value, segments: Value, count: Value) -> Value:
    """Rows with a negative segment go to a spare last one. An empty segment has the most extreme finite number."""
    length, empty = _length(count), np.nan_to_num(np.array(identity_element(combiner, x.dtype), x.dtype))
    rows = ops.where(segments < 0, length, ops.checked_index(ops.maximum(segments, 0), size=length))
    combined = _scattered(ops.constant(empty), (length + 1, *x.shape[segments.rank :]), rows, x, combiner)
    return ops.slice_axis(combined, 0, 0, length)


SHARED.update({f"UnsortedSegment{name}": functools.partial(_segments, how) for name, how in SEGMENT_COMBINERS.items()})


@SHARED("SegmentSum")
def _sorted_segments(operator: SourceOperator, x: Value, segments: Value) -> Value:
    return _segments("add", operator, x, segments, ops.maximum(ops.reduce_max(segments), -1) + 1)


@SHARED("ReverseSequence")
def _reverse_sequence(operator: SourceOperator, x: Value, lengths: Value) -> Value:
    return reverse_sequences(x, lengths, operator.option("seq_dim", 0), operator.option("batch_dim", 0))


def _on_diagonal(rows: Dimension, columns: Dimension) -> Value:
    return ops.equal(ops.unsqueeze(ops.iota(size=rows), 1), ops.iota(size=columns))


@SHARED("MatrixDiag")
def _diagonal_matrix(_: SourceOperator, diagonal: Value) -> Value:
    length = diagonal.shape[-1]
    return ops.where(_on_diagonal(length, length), ops.unsqueeze(diagonal, -1), np.zeros((), diagonal.dtype))


@SHARED("MatrixSetDiag")
def _with_diagonal(_: SourceOperator, x: Value, diagonal: Value) -> Value:
    by_row = ops.gather(diagonal, ops.minimum(ops.iota(size=x.shape[-2]), diagonal.shape[-1] - 1), axis=-1)
    return ops.where(_on_diagonal(*x.shape[-2:]), ops.unsqueeze(by_row, -1), x)
