"""Moving transposes and reshapes towards the outputs, where they meet and cancel. Their number never grows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from fusewright import ops
from fusewright.ir import Node, Op, Shape, Value, originating_from
from fusewright.ir.dimensions import product
from fusewright.rewrite import ANY, Match, Pattern, each_node, need, rule
from fusewright.rules.spellings import is_expendable
from fusewright.rules.transposes import REDUCTIONS, before_transpose, inverse, leading_transposes, order_before_reshape

Order = Sequence[int]


def _is_elementwise(op: Op) -> bool:
    """Runtimes know a quantised layer by the nodes right around it, so views do not pass those."""
    return op.elementwise and op not in (ops.quantize, ops.dequantize)


def _untransposed(order: Order, match: Match, value: Value) -> Value:
    """What gives `value` when it is transposed, if that takes no further node."""
    if value.node and value.op is ops.transpose and value.node.attributes["permutation"] == order:
        return value.node.inputs[0]
    padded, undoing = (1,) * (len(order) - value.rank) + value.shape, inverse(order)
    if value.constant is not None and is_expendable(value, match):
        return ops.constant(np.expand_dims(value.constant, tuple(range(len(padded) - value.rank))).transpose(undoing))
    long_axes = [axis for axis in undoing if padded[axis] != 1]
    need(
        value.op is ops.reshape and match.only_user(value) and long_axes == sorted(long_axes),
        "another operand is not transposed alike, and would need a transpose of its own",
    )
    return ops.reshape(value, shape=[padded[axis] for axis in undoing])


@rule(each_node(where=lambda op: _is_elementwise(op) or op in (ops.concatenate, ops.pad, ops.softmax, *REDUCTIONS)))
def sink_transpose(node: Node, match: Match) -> Value | None:
    """Moves a transpose behind an elementwise op, a concatenation, a pad, a reduction, or a softmax before another."""
    view = next((view for view in leading_transposes(node, node.inputs) if match.only_user(view.output)), None)
    if view is None:
        return None
    # Runtimes are fastest along the last axis, so a softmax changes its axis only to cancel a transpose.
    if node.op is ops.softmax and not ((user := match.only_user(node.output)) and user.op is ops.transpose):
        return None
    order = view.attributes["permutation"]
    with originating_from(node.origins):
        found = before_transpose(node, node.inputs, order, partial(_untransposed, order, match))
    with originating_from(view.origins):
        return found and ops.transpose(found[0], permutation=found[1])


def _transposed_first(before: Shape, after: Shape, order: Order) -> Order:
    found = order_before_reshape(before, after, order)
    need(found is not None, "the transpose parts axes that the reshape split, or the sizes may differ")
    return found or ()


def _reshape_between_transposes(x: Pattern, first: Pattern, shape: Pattern, then: Pattern) -> Pattern:
    return ops.transpose(ops.reshape(ops.transpose(x, permutation=first), shape=shape), permutation=then)


@rule(_reshape_between_transposes)
def merge_transposes_across_reshape(x: Value, first: Order, shape: Shape, then: Order, match: Match) -> Value:
    """Makes one transpose of two, where the reshape between them only regroups axes that stay together."""
    order = _transposed_first(tuple(x.shape[axis] for axis in first), shape, then)
    return ops.reshaped(ops.transpose(x, permutation=[first[axis] for axis in order]), match.output.shape)


@rule(lambda x, order, shape: ops.reshape(ops.transpose(ops.reshape(x, shape=shape), permutation=order), shape=ANY))
def merge_reshapes_across_transpose(x: Value, shape: Shape, order: Order, match: Match) -> Value:
    """Makes one reshape of two, where the first only regroups axes that the transpose between them keeps together."""
    return ops.reshaped(ops.transpose(x, permutation=_transposed_first(x.shape, shape, order)), match.output.shape)


@rule(each_node(where=_is_elementwise))
def sink_reshape(node: Node, match: Match) -> Value | None:
    """Moves a reshape behind an elementwise op."""
    views = (
        x.node for x in node.operands if x.op is ops.reshape and x.rank == node.output.rank > 0 and match.only_user(x)
    )
    view = next(views, None)
    if view is None or view.output.shape != node.output.shape:
        return None
    inputs = [_unreshaped(value, view, match) for value in node.inputs]
    return view.with_inputs(node.with_inputs(inputs).outputs).output


def _unreshaped(value: Value | None, view: Node, match: Match) -> Value | None:
    """`value`, arranged to broadcast against the input of the reshape `view` as it does against its result."""
    before, after = view.inputs[0].shape, view.output.shape
    if value is None or not value.rank:
        return value
    if value.node and value.op is ops.reshape and (value.node.inputs[0].shape, value.shape) == (before, after):
        return value.node.inputs[0]
    need(value.constant is not None and is_expendable(value, match), "an operand is not reshaped alike")
    padded = (1,) * (len(after) - value.rank) + value.shape
    long_axes = [axis for axis, size in enumerate(padded) if size != 1]
    need(len(long_axes) == 1 and value.size == after[long_axes[0]], "a constant varies along several axes")
    inner = product(after[long_axes[0] + 1 :])
    places = [axis for axis, size in enumerate(before) if size == value.size and product(before[axis + 1 :]) == inner]
    need(places and inner != 0, "the reshape splits or merges the axis along which a constant varies")
    return ops.reshaped(value, (value.size, *(1,) * (len(before) - places[0] - 1)))
