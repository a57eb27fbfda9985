"""Ops that rearrange a whole tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import Branch, Converted, OnnxNode
from fusewright.frontends.onnx_import.ops.axes import as_input, flags, known_axes, without_axes
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.shape_arithmetic import Element, Entry, is_equal, scalar, tensor_of_sizes
from fusewright.ir import Dimension, Value
from fusewright.ir.dimensions import broadcast, product
from fusewright.ops.movement import replaced


@converts("Reshape")
def reshape(node: OnnxNode, x: Value, shape: Value | None = None) -> Converted:
    listed = as_input(node, "shape", shape)
    assert listed is not None
    if not isinstance(listed.size, int):  # Not even the rank of the result is known.
        return run_on_host(node)
    entries = node.scope.shapes.entries(listed)
    if not node.flag("allowzero"):
        if 0 in entries[x.rank :]:
            raise GraphError(f"a 0 in {entries} copies an axis that {x.type} does not have")
        for axis, (entry, size) in enumerate(zip(entries, x.shape, strict=False)):
            if isinstance(entry, Element):
                entries[axis] = Element(ops.where(ops.equal(scalar(entry), 0), scalar(size), scalar(entry)), 0)
            elif entry == 0:
                entries[axis] = size
    if entries.count(-1) > 1:
        raise GraphError("only one size can be -1")
    if -1 not in entries and any(isinstance(entry, Element) for entry in entries):
        entries = _filled_at_run_time(x, entries)
    sizes = [node.scope.shapes.size(entry, signed=False) for entry in entries]
    if -1 in sizes:
        position = sizes.index(-1)
        sizes[position] = _quotient(x.shape, replaced(sizes, position))
    return ops.reshaped(x, sizes)


def _filled_at_run_time(x: Value, entries: list[Entry]) -> list[Entry]:
    """Any of the entries that depend on data may be the -1."""
    scalars = [scalar(entry) for entry in entries]
    rest = scalar(x.size) / ops.maximum(-reduce(ops.multiply, scalars), 1)
    return [
        Element(ops.where(ops.equal(value, -1), rest, value), 0) if isinstance(entry, Element) else entry
        for entry, value in zip(entries, scalars, strict=True)
    ]


def _quotient(total: Sequence[Dimension], parts: Sequence[Dimension]) -> Dimension:
    """Equal sizes cancel first, since a product of polynomials is hard to factor again."""
    if 0 in parts:
        raise GraphError("a size of -1 has no meaning beside a size of 0")
    numerator, divisor = Counter(total), Counter(parts)
    return product((numerator - divisor).elements()) // product((divisor - numerator).elements())


@converts("Flatten")
def flatten(node: OnnxNode, x: Value) -> Value:
    if not -x.rank <= (axis := node.integer("axis", 1)) <= x.rank:
        raise GraphError(f"a tensor of rank {x.rank} has no axis {axis}")
    return ops.reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Squeeze")
def squeeze(node: OnnxNode, x: Value, axes: Value | None = None) -> Value | Branch:
    if (axes := as_input(node, "axes", axes)) is None or axes.size == 0:
        return _squeeze_all(x)
    if (listed := known_axes(node, axes, x.rank, repeats=True)) is None:
        return ops.reshape(x, shape=without_axes(node, x.shape, axes))
    if any(is_equal(x.shape[axis], 1) == 0 for axis in listed):
        raise GraphError(f"the axes {listed} of {x.type} are not all 1")
    return ops.reshape(x, shape=[size for axis, size in enumerate(x.shape) if axis not in listed])


def _squeeze_all(x: Value, first: int = 0) -> Value | Branch:
    """Whether a symbolic size is 1 decides the rank of the result. Those before the axis `first` are not."""
    is_one = [is_equal(size, 1) for size in x.shape]
    axis = next((axis for axis in range(first, x.rank) if not isinstance(is_one[axis], int)), None)
    if axis is None:
        return ops.reshaped(x, [size for size in x.shape if size != 1])
    return Branch(
        ops.as_value(is_one[axis], np.bool_),
        lambda *_: _squeeze_all(ops.squeeze(x, axis), axis),
        lambda *_: _squeeze_all(x, axis + 1),
    )


@converts("Unsqueeze")
def unsqueeze(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    axes = as_input(node, "axes", axes)
    assert axes is not None
    rank = x.rank + len(node.scope.shapes.entries(axes))
    if (listed := known_axes(node, axes, rank)) is not None:
        sizes = iter(x.shape)
        return ops.reshape(x, shape=[1 if axis in listed else next(sizes) for axis in range(rank)])
    kept = 1 - flags(axes, rank)
    return ops.reshape(
        x, shape=node.sizes(ops.gather(tensor_of_sizes([1, *x.shape]), ops.cumulative(kept, axis=0) * kept))
    )


@converts("Transpose")
def transpose(node: OnnxNode, x: Value) -> Value:
    return ops.transpose(x, permutation=node.integers("perm", range(x.rank)[::-1]))


@converts("Concat")
def concatenate(node: OnnxNode, *parts: Value) -> Value:
    return ops.concatenate(*parts, axis=node.integer("axis", 1) if node.opset < 4 else node.integer("axis"))


@converts("Expand")
def expand(node: OnnxNode, x: Value, shape: Value) -> Value:
    sizes = node.sizes(shape)
    rank = max(x.rank, len(sizes))
    old, new = ((1,) * (rank - len(items)) + tuple(items) for items in (x.shape, sizes))
    for a, b in zip(old, new, strict=True):
        if isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b):
            raise GraphError(f"{x.type} cannot be expanded by {sizes}")
    result = tuple(b if a == 1 else broadcast(a, b) for a, b in zip(old, new, strict=True))
    return x if result == x.shape else ops.broadcast_to(x, shape=result)


@converts("Tile")
def tile(node: OnnxNode, x: Value, repeats: Value) -> Value:
    counts = node.sizes(repeats)
    if len(counts) != x.rank:
        raise GraphError(f"there are {len(counts)} repeats, but {x.type} has {x.rank} axes")
    return ops.tile(x, counts)
