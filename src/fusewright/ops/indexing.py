"""Ops that take indices from data. A negative index counts from the end, and one out of range is an error."""

from __future__ import annotations

import numpy as np

from fusewright.errors import GraphError, InputError
from fusewright.ir import Array, Dimension, Node, TensorType, Value, composite, primitive, require, unify
from fusewright.ir.dimensions import maximum, minimum, product
from fusewright.ops.elementwise import Elementwise, as_dtype, common_dtype, equal, where
from fusewright.ops.movement import (
    along_axis,
    broadcast_to,
    flip,
    full,
    move_axis,
    normal_axis,
    pad,
    pad_axis,
    replaced,
    reshape,
    respell_axis,
    slice,
    slice_axis,
    transpose,
    unsqueeze,
    with_shape,
)
from fusewright.ops.reductions import cumulative, product_of_others, reduce_sum
from fusewright.ops.sources import as_size, iota

SCATTER_REDUCTIONS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def _checked_index_type(indices: Value, *, size: Dimension) -> TensorType:
    """The indices as int64, from 0 up to `size`."""
    common_dtype(indices, kind="integers")
    return TensorType(np.int64, indices.shape)


def _checked(indices: Array, *, size: int) -> Array:
    wrong = (indices < -size) | (indices >= size)
    if wrong.any():
        raise InputError(f"the index {indices[wrong].flat[0]} is out of range for an axis of length {size}")
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + size, indices)


checked_index = Elementwise(_checked_index_type, _checked, "checked_index")


@primitive
def gather(x: Value, indices: Value, *, axis: int = 0) -> TensorType:
    """NumPy's `take`: the axes of `indices` stand in for `axis`."""
    common_dtype(indices, kind="integers")
    return TensorType(x.dtype, replaced(x.shape, axis, *indices.shape))


gather.means(lambda x, indices, *, axis: x[(*[np.s_[:]] * axis, _checked(indices, size=x.shape[axis]), ...)])


@gather.differentiates
def _(node: Node, gradient: Value) -> list[Value | None]:
    (x, indices), axis = node.inputs, node.attributes["axis"]
    return [scatter_sum(gradient, indices, axis, x.shape[axis]), None]


@primitive
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> TensorType:
    """For each element of `indices`, the element of `x` at the same place but for `axis`."""
    common_dtype(indices, kind="integers")
    require(indices.rank, "equal", x.rank, "the rank of the indices")
    for wanted, size in zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True):
        require(wanted, "be at most", size, "a size of the indices")
    return TensorType(x.dtype, indices.shape)


@gather_elements.means
def _(x: Array, indices: Array, *, axis: int) -> Array:
    return x[replaced(np.indices(indices.shape, sparse=True), axis, _checked(indices, size=x.shape[axis]))]


@gather_elements.differentiates
def _(node: Node, gradient: Value) -> list[Value | None]:
    (x, indices), axis = node.inputs, node.attributes["axis"]
    positions = checked_index(indices, size=x.shape[axis]) * product(x.shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis:
            positions += along_axis(iota(size=size), other, x.rank) * product(x.shape[other + 1 :])
    return [reshape(scatter_sum(gradient, positions, 0, x.size), shape=x.shape), None]


gather.normaliser = gather_elements.normaliser = respell_axis


@primitive
def scatter(x: Value, indices: Value, updates: Value, *, reduction: str | None = None) -> TensorType:
    """`x`, after `x[indices[i]] = updates[i]` for each `i` in turn. A `reduction` combines old and new instead."""
    common_dtype(indices, kind="integers")
    common_dtype(x, updates)
    if reduction is not None and reduction not in SCATTER_REDUCTIONS:
        raise GraphError(f"there is no reduction {reduction!r}")
    if indices.rank != 1 or updates.rank != x.rank or not x.rank:
        raise GraphError(f"rows of {x.type} cannot be updated by {updates.type} at {indices.type}")
    for size, wanted in zip(updates.shape, (*indices.shape, *x.shape[1:]), strict=True):
        unify(size, wanted, "a size of the updates")
    return x.tensor


@scatter.means
def _(x: Array, indices: Array, updates: Array, *, reduction: str | None) -> Array:
    result, rows = x.copy(), _checked(indices, size=len(x))
    if reduction is None:
        result[rows] = updates
    else:
        SCATTER_REDUCTIONS[reduction].at(result, rows, updates)
    return result


@scatter.differentiates
def _(node: Node, gradient: Value) -> list[Value | None]:
    (x, indices, updates), reduction = node.inputs, node.attributes["reduction"]

    def combined(parts: Value, combiner: str = "add") -> Value:
        return scatter(full(x.shape, int(combiner == "multiply"), x.dtype), indices, parts, reduction=combiner)

    if reduction == "add":
        return [gradient, None, gather(gradient, indices)]
    if reduction is None:
        turns = iota(size=indices.size)
        survives = equal(gather(scatter(full(x.shape[:1], 0, np.int64), indices, turns), indices), turns)
        to_updates = where(along_axis(survives, 0, x.rank), gather(gradient, indices), 0)
        return [scatter(gradient, indices, full(updates.shape, 0, x.dtype)), None, to_updates]
    if reduction == "multiply":
        others = product_of_others(
            updates,
            lambda parts: gather(combined(parts, "multiply"), indices),
            lambda parts: gather(combined(parts), indices),
        )
        return [gradient * combined(updates, "multiply"), None, gather(gradient * x, indices) * others]
    kept, won = equal(x, node.output), equal(updates, gather(node.output, indices))
    share = gradient / (as_dtype(kept, x.dtype) + combined(as_dtype(won, x.dtype)))
    return [where(kept, share, 0), None, where(won, gather(share, indices), 0)]


def scatter_sum(updates: Value, indices: Value, axis: int, length: Dimension) -> Value:
    """The transpose of `gather` from an axis of this length: each slice is the sum of the updates that name it."""
    if not indices.rank:  # A choice fuses with its neighbours, which a scatter does not.
        updates = unsqueeze(updates, axis)
        chosen = equal(iota(size=length), checked_index(indices, size=length))
        return where(along_axis(chosen, axis, updates.rank), updates, 0)
    end = axis + indices.rank
    if axis:
        updates = transpose(updates, permutation=(*range(axis, end), *range(axis), *range(end, updates.rank)))
    row = updates.shape[indices.rank :]
    indices, updates = reshape(indices, shape=[indices.size]), reshape(updates, shape=(indices.size, *row))
    return move_axis(scatter(full((length, *row), 0, updates.dtype), indices, updates, reduction="add"), 0, axis)


@slice.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    spans = zip(node.inputs[0].shape, node.attributes["starts"], gradient.shape, node.attributes["steps"], strict=True)
    for axis, (length, start, size, step) in enumerate(spans):
        if not isinstance(step, int) or abs(step) > 1:
            gradient = scatter_sum(gradient, iota(size=size) * step + start, axis, length)
            continue
        if step < 0:
            gradient, start = flip(gradient, [axis]), start - size + 1
        before = minimum(maximum(start, 0), length - size)  # An empty slice may start anywhere.
        gradient = gradient if size == length else pad_axis(gradient, axis, before, length - size - before)
    return [gradient]


@pad.differentiates
def _(node: Node, gradient: Value) -> list[Value | None]:
    x, (low, high, mode) = node.inputs[0], (node.attributes[name] for name in ("low", "high", "mode"))
    if mode == "constant":
        inside = pad(full(x.shape, True), low=low, high=high)
        return [slice(gradient, starts=low, sizes=x.shape), where(inside, 0, gradient)]
    for axis, (length, before, after) in enumerate(zip(x.shape, low, high, strict=True)):
        if before != 0 or after != 0:
            gradient = scatter_sum(
                gradient, pad(iota(size=length), low=[before], high=[after], mode=mode), axis, length
            )
    return [gradient, None]


@primitive
def argsort(x: Value, *, axis: int = -1, descending: bool = False) -> TensorType:
    """The int64 indices that sort `axis`. Equal elements keep their order, and NaN is the greatest."""
    return TensorType(np.int64, x.shape)


argsort.normaliser = respell_axis


@argsort.means
def _(x: Array, *, axis: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@composite
def packed_positions(mask: Value) -> tuple[Value, Value]:
    """The indices at which a boolean vector is true, filled up to its length with zeros, and their number."""
    if mask.rank != 1 or mask.dtype != np.bool_:
        raise GraphError(f"the mask must be a boolean vector, not {mask.type}")
    (length,) = mask.shape
    counts = as_dtype(mask, np.int64)
    places = where(mask, cumulative(counts, axis=0) - 1, length)  # The false ones land in a spare last element.
    packed = scatter(full([length + 1], 0, np.int64), places, iota(size=length))
    return slice_axis(packed, 0, 0, length), reduce_sum(counts)


def true_positions(mask: Value) -> Value:
    """The indices at which a boolean vector is true. Their number depends on the data."""
    packed, count = packed_positions(mask)
    return slice_axis(packed, 0, 0, as_size(count))


def reverse_sequences(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Each sequence of the batch with its first `length` steps in reverse, and the others where they are."""
    times = along_axis(iota(size=x.shape[normal_axis(time_axis, x.rank)]), time_axis, x.rank)
    lengths = with_shape(as_dtype(lengths, np.int64), [x.shape[normal_axis(batch_axis, x.rank)]])
    ends = along_axis(lengths, batch_axis, x.rank)
    sources = where(times < ends, ends - 1 - times, times)
    return gather_elements(x, broadcast_to(sources, shape=x.shape), axis=time_axis)
