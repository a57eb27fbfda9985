"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, Value, is_float
from fusewright.ir.dimensions import product
from fusewright.ops.movement import normal_axis

REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}
BOOLEAN_REDUCTIONS: dict[str | None, str] = {"add": "maximum", "multiply": "minimum"}


@converts("Gather")
def gather(node: OnnxNode, x: Value, indices: Value) -> Value:
    return ops.gather(x, indices, axis=node.integer("axis", 0))


@converts("GatherElements")
def gather_elements(node: OnnxNode, x: Value, indices: Value) -> Value:
    return ops.gather_elements(x, indices, axis=node.integer("axis", 0))


def _positions(shape: Sequence[Dimension], axis: int) -> Value:
    """The index along `axis`, ready to broadcast to `shape`."""
    return ops.along_axis(ops.iota(size=shape[axis]), axis, len(shape))


def _offsets(coordinates: Sequence[Value], sizes: Sequence[Dimension], shape: Sequence[Dimension]) -> Value:
    """The row-major offsets of coordinates, in a tensor of `shape`."""
    offsets = coordinates[0] if coordinates else ops.constant(0, np.int64)
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        offsets = offsets * size + coordinate
    return offsets if offsets.shape == tuple(shape) else ops.broadcast_to(offsets, shape=shape)


def _rows(x: Value, indices: Value, shared: int) -> tuple[Value, Value]:
    """`x` with its indexed axes joined into one, and the row that each tuple in `indices` names."""
    *outer, depth = indices.shape
    if not isinstance(depth, int) or not 0 <= shared <= min(len(outer), x.rank - depth):
        raise GraphError(f"{indices.type} cannot index {x.type} with {shared} batch axes")
    sizes = x.shape[: shared + depth]
    coordinates = [_positions(outer, axis) for axis in range(shared)]
    for position, size in enumerate(sizes[shared:]):
        column = ops.slice_axis(indices, -1, position, position + 1) if depth > 1 else indices
        coordinates.append(ops.checked_index(ops.reshape(column, shape=outer), size=size))
    return ops.reshaped(x, [product(sizes), *x.shape[len(sizes) :]]), _offsets(coordinates, sizes, outer)


@converts("GatherND")
def gather_tuples(node: OnnxNode, x: Value, indices: Value) -> Value:
    return ops.gather(*_rows(x, indices, node.integer("batch_dims", 0)))


def _scattered(node: OnnxNode, table: Value, rows: Value, updates: Value) -> Value:
    rows, updates = ops.flattened(rows), ops.reshaped(updates, [rows.size, *table.shape[1:]])
    choice = node.choice("reduction", *REDUCTIONS)
    if choice != "mean":
        reduction = REDUCTIONS[choice]
        if table.dtype == np.bool_:
            reduction = BOOLEAN_REDUCTIONS.get(reduction, reduction)
        return ops.scatter(table, rows, updates, reduction=reduction)
    ones = [ops.full([length], 1, np.int64) for length in (table.shape[0], rows.size)]
    counts = ops.along_axis(ops.scatter(ones[0], rows, ones[1], reduction="add"), 0, table.rank)
    wide = np.float64 if is_float(table.dtype) else np.uint64 if table.dtype == np.uint64 else np.int64
    counts = ops.as_dtype(counts, wide)
    # Dividing first keeps the sums from overflowing.
    divisors = ops.gather(counts, rows)
    old, new = ops.as_dtype(table, wide), ops.as_dtype(updates, wide)
    mean = ops.scatter(old / counts, rows, new / divisors, reduction="add")
    if not is_float(table.dtype):
        rest = ops.scatter(ops.remainder(old, counts), rows, ops.remainder(new, divisors), reduction="add")
        mean = mean + (rest - ops.modulo(rest, counts)) / counts
    return ops.as_dtype(mean, table.dtype)


@converts("ScatterND")
def scatter_tuples(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    table, rows = _rows(x, indices, 0)
    updates = ops.assume_shape(updates, shape=(*rows.shape, *table.shape[1:]))
    return ops.reshaped(_scattered(node, table, rows, updates), x.shape)


@converts("Scatter", "ScatterElements")
def scatter_elements(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    axis = normal_axis(node.integer("axis", 0), x.rank)
    if indices.rank != x.rank:
        raise GraphError(f"{indices.type} cannot index {x.type}")
    updates, indices = ops.assume_shape(updates, shape=indices.shape), _one_for_each_row(indices, x, axis)
    sizes = x.shape[: indices.rank]
    coordinates = [
        ops.checked_index(indices if position == axis else _positions(indices.shape, position), size=size)
        for position, size in enumerate(sizes)
    ]
    table = ops.reshaped(x, [product(sizes), *x.shape[indices.rank :]])
    return ops.reshaped(_scattered(node, table, _offsets(coordinates, sizes, indices.shape), updates), x.shape)


def _one_for_each_row(indices: Value, x: Value, axis: int) -> Value:
    """Without the axes after `axis`, if the indices only repeat along those. PyTorch scatters whole rows that way."""
    if not indices.node or indices.op is not ops.broadcast_to or indices.shape[axis + 1 :] != x.shape[axis + 1 :]:
        return indices
    source = indices.node.inputs[0]
    shape = (1,) * (x.rank - source.rank) + source.shape
    if product(shape[axis + 1 :]) != 1:
        return indices
    return ops.broadcast_to(ops.reshape(source, shape=shape[: axis + 1]), shape=indices.shape[: axis + 1])
