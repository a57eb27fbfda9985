"""Layouts are explicit transposes. Each is pushed past the ops after it, until it meets its inverse.

So a CNN turns to channels-last once, and back at most once.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Op, Shape, Value, rebuild
from fusewright.ir.dimensions import product
from fusewright.kernels.elementwise import stored
from fusewright.kernels.fusion.views import keeps_order, repeated
from fusewright.lower.reductions import group_norm_channels_last
from fusewright.machine.costs import SHORT_ROW, size_hint
from fusewright.machine.variants import variant
from fusewright.rules.transposes import before_transpose, inverse, leading_transposes, transposed

AS_VIEW = variant("gather_as_view", "Reads the repeated elements of an upsampling without indices.")
TWO_STEPS = variant(
    "broadcast_in_two_steps", "Stores the inner part of a broadcast of short runs, and then repeats it."
)


def sink_transposes(graph: Graph, group_norms: bool = False) -> Graph:
    """Unlike the portable rule, this transposes other operands to suit, since kernels read a transposed view freely.

    With `group_norms`, those are spelled out where that lets a transpose pass.
    """
    return (
        rebuild(graph, partial(_sink, group_norms)) if any(node.op is ops.transpose for node in graph.nodes) else graph
    )


def largest_source(image: Value, *passed: Op) -> Value:
    """Goes back through elementwise ops and the `passed` ones, each time to the largest operand that is no constant."""
    while image.node and (image.node.op.elementwise or image.op in passed) and image.node.operands:
        image = max(image.node.operands, key=lambda operand: (operand.constant is None, size_hint(operand.size, 2**62)))
    return image


def lies_channels_last(image: Value) -> bool:
    """Whether elementwise ops make it from the result of a pool, or of a convolution that is lowered already."""
    image = largest_source(image)
    if image.node and image.op is ops.transpose:
        return image.rank > 2 and image.node.attributes["permutation"] == (0, image.rank - 1, *range(1, image.rank - 1))
    return image.op in (ops.max_pool, ops.sum_pool)


def _under_reshape(x: Value | None) -> Value | None:
    """A transposed value that a reshape has stopped. A later reshape may undo that one."""
    return x.node.inputs[0] if x and x.node and x.op is ops.reshape and x.node.inputs[0].op is ops.transpose else None


def _sink(group_norms: bool, node: Node, inputs: list[Value]) -> Value | None:
    op = node.op
    if op is ops.transpose:
        return transposed(inputs[0], node.attributes["permutation"])
    if inputs and (hidden := _under_reshape(inputs[0])):
        if op is ops.reshape:
            inputs = [hidden]
        elif op.elementwise and not any(other and other.rank for other in inputs[1:]):
            moved = node.with_inputs([hidden, *inputs[1:]])
            return ops.reshape(_sink(group_norms, moved, list(moved.inputs)), shape=node.output.shape)
    if op is ops.layer_norm and group_norms and (result := group_norm_channels_last(node, *inputs)):
        return result
    leaders = leading_transposes(node, inputs)
    if op.elementwise:  # A vector that is broadcast, such as a mask over time, has no layout to impose.
        leaders = [x for x in leaders if x.output.size == node.output.size or not keeps_order(x)]
    if not leaders:
        return None
    order = max(leaders, key=lambda leader: sum(size != 1 for size in leader.output.shape)).attributes["permutation"]

    def untransposed(x: Value) -> Value:
        aligned = x if x.rank == len(order) else ops.reshape(x, shape=(1,) * (len(order) - x.rank) + x.shape)
        return transposed(aligned, inverse(order))

    found = before_transpose(node, inputs, order, untransposed)
    if found is None and op is ops.reshape:
        return _merged_channels(inputs[0], order, node.output.shape)
    return found and transposed(*found)


def _merged_channels(x: Value, order: tuple[int, ...], shape: Shape) -> Value | None:
    """A reshape that joins the parts of the channels in a new order, as a channel shuffle does, can stay in NHWC."""
    parts = x.rank - len(shape) + 1
    if parts < 2 or len(shape) < 3 or (shape[0], *shape[2:]) != (x.shape[0], *x.shape[1 + parts :]):
        return None
    if x.rank - 1 not in order[1 : 1 + parts]:
        return None
    channels_last = transposed(x, (0, *range(1 + parts, x.rank), *range(1, 1 + parts)))
    return ops.move_axis(ops.reshape(channels_last, shape=(shape[0], *shape[2:], shape[1])), -1, 1)


def broadcast_in_two_steps(node: Node, x: Value) -> Value | None:
    """As for Tile: repeats short runs along the inner axes once, so that the outer axes then copy long ones."""
    shape, given = node.output.shape, (1,) * (node.output.rank - x.rank) + x.shape
    stretched = [axis for axis, size in enumerate(given) if size == 1 != shape[axis]]
    if len(stretched) < 2 or x.constant is not None or product(given[stretched[-1] :]) == 1:
        return None
    run, inner = product(given[stretched[-1] :]), (*given[: stretched[0] + 1], *shape[stretched[0] + 1 :])
    if not TWO_STEPS.chosen(size_hint(run) < SHORT_ROW and size_hint(shape[stretched[0]]) >= 4):
        return None
    return ops.broadcast_to(stored(ops.broadcast_to(x, shape=inner)), shape=shape)


def gather_as_view(node: Node, x: Value, indices: Value) -> Value | None:
    """Upsampling to the nearest neighbour gathers each element a whole number of times, which needs no indices."""
    axis = node.attributes["axis"]
    times = indices.size // x.shape[axis] if indices.rank == 1 and x.shape[axis] != 0 else 0
    if not isinstance(times, int) or times < 2 or indices.size != times * x.shape[axis]:
        return None
    if indices.constant is not None:
        repeats = np.array_equal(indices.constant, np.arange(size_hint(indices.size)) // times)
    else:
        counter, divisor = indices.node.inputs if indices.node and indices.op is ops.divide else (indices, indices)
        repeats = counter.op is ops.iota and divisor.size == 1 and divisor.constant == times
    return repeated(x, axis=axis, times=times) if repeats and AS_VIEW.chosen() else None
