"""Ops that take indices from data. A negative index counts from the end, and one out of range is an error."""

from __future__ import annotations

import numpy as np

from fusewright.errors import GraphError, InputError
from fusewright.ir import Array, Dimension, TensorType, Value, primitive, require, unify
from fusewright.ops.elementwise import Elementwise, as_dtype, common_dtype, where
from fusewright.ops.movement import full, replaced, respell_axis, slice_axis
from fusewright.ops.reductions import cumulative, reduce_sum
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


def true_positions(mask: Value) -> Value:
    """The indices at which a boolean vector is true. Their number depends on the data."""
    (length,) = mask.shape
    counts = as_dtype(mask, np.int64)
    places = where(mask, cumulative(counts, axis=0) - 1, length)  # The false ones land in a spare last element.
    packed = scatter(full([length + 1], 0, np.int64), places, iota(size=length))
    return slice_axis(packed, 0, 0, as_size(reduce_sum(counts)))
