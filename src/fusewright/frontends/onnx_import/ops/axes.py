"""Lists that are an attribute in old opsets and an input in new ones, and axes that are known only at run time.

The rank is always known, so such axes become one flag for each axis, and sizes are computed from the flags.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.shape_arithmetic import tensor_of_sizes
from fusewright.ir import Dimension, Value
from fusewright.ops.movement import normal_axis


def as_input(node: OnnxNode, name: str, given: Value | None) -> Value | None:
    """The input, or else the attribute that it replaced."""
    return ops.constant(node.integers(name), np.int64) if given is None and node.has(name) else given


def known_axes(node: OnnxNode, axes: Value, rank: int, repeats: bool = False) -> list[int] | None:
    if (array := node.known(axes)) is None:
        return None
    listed = [normal_axis(axis, rank) for axis in array.ravel().tolist()]
    if len(set(listed)) < len(listed) and not repeats:
        raise GraphError(f"the axes {array.tolist()} name one axis twice")
    return listed


def spread(axes: Value, entries: Value | int, defaults: Value) -> Value:
    """For each axis, its element of `entries` if it is among `axes`, or else of `defaults`."""
    axes = ops.flattened(axes)
    entries = (
        ops.flattened(ops.as_dtype(entries, np.int64))
        if isinstance(entries, Value)
        else ops.full(axes.shape, entries, np.int64)
    )
    return ops.scatter(defaults, axes, entries)


def flags(axes: Value, rank: int) -> Value:
    """For each axis, 1 if it is among `axes`, or else 0."""
    return spread(axes, 1, ops.constant([0] * rank, np.int64))


def without_axes(node: OnnxNode, shape: Sequence[Dimension], axes: Value) -> list[Dimension]:
    """The sizes of the axes that are not among `axes`."""
    count = len(shape) - len(node.scope.shapes.entries(axes))
    order = ops.argsort(flags(axes, len(shape)))
    return node.sizes(ops.gather(tensor_of_sizes(shape), ops.slice_axis(order, 0, 0, count)))
