"""How a transpose commutes with other ops. The portable rules and lowering each decide when to move one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright import ops
from fusewright.ir import Node, Shape, Value
from fusewright.ir.dimensions import product
from fusewright.ops.reductions import COMBINERS

REDUCTIONS = (*COMBINERS, ops.reduce_mean)
ALONG_AN_AXIS = (ops.concatenate, ops.softmax, ops.log_softmax, ops.cumulative)
BY_AXIS_ATTRIBUTES = {
    ops.slice: ("starts", "sizes", "steps"),
    ops.pad: ("low", "high"),
    ops.broadcast_to: ("shape",),
    ops.assume_shape: ("shape",),
}
"""The attributes that have an entry for each axis."""


def transposed(x: Value, order: Sequence[int]) -> Value:
    """`x` transposed, merged with any transpose that made it."""
    if x.op is ops.transpose and x.node:
        x, order = x.node.inputs[0], [x.node.attributes["permutation"][axis] for axis in order]
    return x if list(order) == sorted(order) else ops.transpose(x, permutation=order)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def leading_transposes(node: Node, inputs: Sequence[Value | None]) -> list[Node]:
    """The transposes among the node's `inputs` that could move behind it."""
    joins = node.op.elementwise or node.op is ops.concatenate
    candidates = (x for x in (inputs if joins else inputs[:1]) if x and x.op is ops.transpose and x.rank)
    return [x.node for x in candidates if x.node and (not joins or x.rank == node.output.rank)]


def before_transpose(
    node: Node, inputs: Sequence[Value], order: Sequence[int], untransposed: Callable[[Value], Value]
) -> tuple[Value, Sequence[int]] | None:
    """The node applied to its operands as they were before a transpose by `order`, and the transpose to follow it.

    `untransposed` gives such an operand. The result is None if the op does not commute with the transpose.
    """
    op, attributes = node.op, node.attributes

    def moved(**changes: object) -> Value:
        return op(*(untransposed(x) if x and x.rank else x for x in inputs), **{**attributes, **changes})

    if len(node.outputs) > 1:
        return None
    if op.elementwise:
        return moved(), order
    if op in ALONG_AN_AXIS:
        return moved(axis=order[attributes["axis"]]), order
    if op in BY_AXIS_ATTRIBUTES and node.output.rank == len(order):
        changes = {name: [attributes[name][axis] for axis in inverse(order)] for name in BY_AXIS_ATTRIBUTES[op]}
        return moved(**changes), order
    if op in (ops.layer_norm, ops.rms_norm) and node.output.rank == len(order):
        return moved(axes=[order[axis] for axis in attributes["axes"]]), order
    if op in REDUCTIONS:
        kept = [place for axis, place in enumerate(order) if attributes["keepdims"] or axis not in attributes["axes"]]
        return moved(axes=[order[axis] for axis in attributes["axes"]]), _ranks(kept)
    if op is ops.gather:
        axis, indices = attributes["axis"], inputs[1]
        places = [*order[:axis], *[order[axis]] * indices.rank, *order[axis + 1 :]]
        return ops.gather(untransposed(inputs[0]), indices, axis=order[axis]), _ranks(places)
    if op is ops.reshape:
        return _reshape_first(untransposed(inputs[0]), order, attributes["shape"])
    return None


def _ranks(places: Sequence[int]) -> list[int]:
    """Each place's position once they are sorted. Equal ones keep their order."""
    return inverse(inverse(places))


def _reshape_first(x: Value, order: Sequence[int], shape: Shape) -> tuple[Value, Sequence[int]] | None:
    """Undoing the reshape and then the transpose is the case that `order_before_reshape` solves."""
    undoing = order_before_reshape(shape, tuple(x.shape[axis] for axis in order), inverse(order))
    if undoing is None:
        return None
    return ops.reshape(x, shape=[shape[axis] for axis in undoing]), inverse(undoing)


def order_before_reshape(before: Shape, after: Shape, order: Sequence[int]) -> list[int] | None:
    """The transpose of `before` that moves the elements as a reshape to `after` and a transpose by `order` do.

    There is none if that transpose parts axes that the reshape split. An axis of length 1 stays with the next one.
    """
    if 0 in before or product(before) != product(after):
        return None
    offsets = [product(before[:axis]) for axis in range(len(before))]
    long_axes = [axis for axis, size in enumerate(after) if size != 1]
    starts = {axis: offsets.index(product(after[:axis])) for axis in long_axes if product(after[:axis]) in offsets}
    moved = [axis for axis in order if axis in long_axes]
    result = [] if moved else list(range(len(before)))
    for previous, axis in zip([None, *moved], moved, strict=False):
        if axis in starts:
            result += range(
                starts[axis], min((end for end in starts.values() if end > starts[axis]), default=len(before))
            )
        elif previous != long_axes[long_axes.index(axis) - 1]:
            return None
    return result
