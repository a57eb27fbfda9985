"""Layouts are explicit transposes. Each is pushed past the ops after it, until it meets its inverse.

So a CNN turns to channels-last once, and back at most once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusewright import ops
from fusewright.ir import Graph, Node, Shape, Value, rebuild
from fusewright.ir.dimensions import product
from fusewright.kernels.context import size_hint
from fusewright.lower.reductions import group_norm_channels_last
from fusewright.ops.reductions import COMBINERS

Order = tuple[int, ...]


def sink_transposes(graph: Graph, group_norms: bool = False) -> Graph:
    """With `group_norms`, those are spelled out where that lets a transpose pass."""
    return rebuild(graph, partial(_sink, group_norms))


def transposed(x: Value, order: Sequence[int]) -> Value:
    if x.op is ops.transpose and x.node:
        x, order = x.node.inputs[0], [x.node.attributes["permutation"][axis] for axis in order]
    return x if list(order) == sorted(order) else ops.transpose(x, permutation=order)


def lies_channels_last(image: Value) -> bool:
    """Whether elementwise ops make it from the result of a pool, or of a convolution that is lowered already."""
    while image.node and image.node.op.elementwise and image.node.operands:
        image = max(image.node.operands, key=lambda operand: (operand.constant is None, size_hint(operand.size, 2**62)))
    if image.node and image.op is ops.transpose:
        return image.rank > 2 and image.node.attributes["permutation"] == (0, image.rank - 1, *range(1, image.rank - 1))
    return image.op in (ops.max_pool, ops.sum_pool)


def _ranked(axes: Sequence[int]) -> list[int]:
    return [sorted(axes).index(axis) for axis in axes]


def _under_reshape(x: Value | None) -> Value | None:
    """A transposed value that a reshape has stopped. A later reshape may undo that one."""
    return x.node.inputs[0] if x and x.node and x.op is ops.reshape and x.node.inputs[0].op is ops.transpose else None


def _sink(group_norms: bool, node: Node, inputs: list[Any]) -> Value | None:
    op, attributes = node.op, node.attributes
    if op is ops.transpose:
        return transposed(inputs[0], attributes["permutation"])
    if inputs and (hidden := _under_reshape(inputs[0])):
        if op is ops.reshape:
            inputs = [hidden]
        elif op.elementwise and not any(other and other.rank for other in inputs[1:]):
            moved_node = node.with_inputs([hidden, *inputs[1:]])
            return ops.reshape(_sink(group_norms, moved_node, list(moved_node.inputs)), shape=node.output.shape)
    if op is ops.layer_norm and group_norms and (result := group_norm_channels_last(node, *inputs)):
        return result
    joins = op.elementwise or op is ops.concatenate
    leaders = [
        x
        for x in (inputs if joins else inputs[:1])
        if x and x.op is ops.transpose and (not joins or x.rank == node.output.rank)
    ]
    if not leaders or len(node.outputs) > 1:
        return None
    order = max(leaders, key=lambda x: sum(size != 1 for size in x.shape)).node.attributes["permutation"]
    inverse = [order.index(axis) for axis in range(len(order))]

    def inner(x: Value | None) -> Value | None:
        if x is None or not x.rank:
            return x
        return transposed(
            x if x.rank == len(order) else ops.reshape(x, shape=(1,) * (len(order) - x.rank) + x.shape), inverse
        )

    def reordered(*names: str) -> dict[str, Any]:
        return {name: [attributes[name][axis] for axis in inverse] for name in names}

    def moved(*operands: Any, **changes: Any) -> Value:
        return op(*map(inner, operands), **{**attributes, **changes})

    if op.elementwise:
        return transposed(moved(*inputs), order)
    if op in (ops.concatenate, ops.softmax, ops.log_softmax, ops.cumulative):
        return transposed(moved(*inputs, axis=order[attributes["axis"]]), order)
    if op in (ops.layer_norm, ops.rms_norm) and node.output.rank == len(order):
        return transposed(moved(*inputs, axes=[order[axis] for axis in attributes["axes"]]), order)
    if op is ops.slice:
        return transposed(moved(*inputs, **reordered("starts", "sizes", "steps")), order)
    if op is ops.pad:
        return transposed(moved(*inputs, **reordered("low", "high")), order)
    if op in (ops.broadcast_to, ops.assume_shape) and node.output.rank == len(order):
        return transposed(moved(*inputs, **reordered("shape")), order)
    if op in COMBINERS:
        kept = [place for axis, place in enumerate(order) if attributes["keepdims"] or axis not in attributes["axes"]]
        return transposed(moved(*inputs, axes=[order[axis] for axis in attributes["axes"]]), _ranked(kept))
    if op is ops.gather:
        axis, count = attributes["axis"], inputs[1].rank
        places = [
            (place, part) for position, place in enumerate(order) for part in range(count if position == axis else 1)
        ]
        return transposed(ops.gather(inner(inputs[0]), inputs[1], axis=order[axis]), _ranked(places))  # type: ignore[arg-type]
    if op is ops.reshape:
        return _sink_reshape(inputs[0], order, attributes["shape"])
    return None


def _sink_reshape(x: Value, order: Order, shape: Shape) -> Value | None:
    """Works if the reshape only splits or merges axes that are neighbours in memory too."""
    assert x.node is not None
    long = sorted(place for place, size in zip(order, x.shape, strict=True) if size != 1)
    runs: list[tuple[int, Any]] = []
    last = None
    for place, size in zip(order, x.shape, strict=True):
        if size != 1:
            rank = long.index(place)
            runs[len(runs) - (last == rank - 1) :] = [
                (runs[-1][0], runs[-1][1] * size) if last == rank - 1 else (rank, size)
            ]
            last = rank
    if len(runs) < 2:
        return ops.reshape(x.node.inputs[0], shape=shape)
    places: list[tuple[int, int]] = []
    for rank, size in runs:
        start = len(places)
        while product(shape[start : len(places)]) != size:
            if len(places) == len(shape):
                return None
            places.append((rank, len(places)))
    places += [(places[-1][0], axis) for axis in range(len(places), len(shape))]
    inner_shape = [shape[axis] for _, axis in sorted(places)]
    return transposed(ops.reshape(x.node.inputs[0], shape=inner_shape), _ranked(places))  # type: ignore[arg-type]
