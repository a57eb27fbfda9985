"""Moving transposes and reshapes towards the outputs, where they meet and cancel. Their number never grows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Node, Op, Shape, Value
from fusewright.ir.dimensions import product
from fusewright.ops.reductions import COMBINERS
from fusewright.rewrite import ANY, Match, each_node, either, need, rule
from fusewright.rules.spellings import is_expendable, reshaped


def _leading_view(node: Node, op: Op, match: Match) -> Node | None:
    """An operand's node of `op` that only `node` needs, and that has all the axes of the result."""
    for value in node.operands:
        if value.op is op and value.rank == node.output.rank > 0 and match.only_user(value):
            return value.node
    return None


def _untransposed(value: Value | None, permutation: Sequence[int], match: Match) -> Value | None:
    """What gives `value` when it is transposed, if that takes no further node."""
    if value is None or not value.rank:
        return value
    if value.node and value.op is ops.transpose and value.node.attributes["permutation"] == permutation:
        return value.node.inputs[0]
    padded = (1,) * (len(permutation) - value.rank) + value.shape
    inverse = np.argsort(permutation).tolist()
    if value.constant is not None and is_expendable(value, match):
        return ops.constant(np.expand_dims(value.constant, tuple(range(len(padded) - value.rank))).transpose(inverse))
    long_axes = [axis for axis in inverse if padded[axis] != 1]
    need(
        value.op is ops.reshape and match.only_user(value) and long_axes == sorted(long_axes),
        "an operand is not transposed alike",
    )
    return ops.reshape(value, shape=[padded[axis] for axis in inverse])


@rule(
    each_node(where=lambda op: (op.elementwise and op not in (ops.quantize, ops.dequantize)) or op is ops.concatenate)
)
def sink_transpose(node: Node, match: Match) -> Value | None:
    """Moves a transpose behind an elementwise op or a concatenation."""
    view = _leading_view(node, ops.transpose, match)
    if view is None:
        return None
    permutation = view.attributes["permutation"]
    inputs = [_untransposed(value, permutation, match) for value in node.inputs]
    changes = {"axis": permutation[node.attributes["axis"]]} if node.op is ops.concatenate else {}
    return view.with_inputs(node.with_inputs(inputs, **changes).outputs).output


@rule(
    lambda x, permutation, low, high, mode, fill=None: ops.pad(
        ops.transpose(x, permutation=permutation), fill, low=low, high=high, mode=mode
    )
)
def sink_transpose_past_pad(x: Value, fill: Any, permutation: Any, low: Any, high: Any, mode: str) -> Value:
    """Moves a transpose behind a pad."""
    low, high = ([sizes[axis] for axis in np.argsort(permutation)] for sizes in (low, high))
    return ops.transpose(ops.pad(x, fill, low=low, high=high, mode=mode), permutation=permutation)


def _reduced_transpose(x: Any, permutation: Any, axes: Any, keepdims: Any) -> Any:
    view = ops.transpose(x, permutation=permutation)
    return either(*(op(view, axes=axes, keepdims=keepdims) for op in (*COMBINERS, ops.reduce_mean)))


@rule(_reduced_transpose)
def sink_transpose_past_reduction(x: Value, permutation: Any, axes: Any, keepdims: bool, match: Match) -> Value:
    """Moves a transpose behind a reduction, which often leaves nothing to transpose."""
    reduced = [permutation[axis] for axis in axes]
    left = [axis for axis in permutation if keepdims or axis not in reduced]
    result = match.nodes[0].op(x, axes=reduced, keepdims=keepdims)
    return ops.transpose(result, permutation=[sorted(left).index(axis) for axis in left])


@rule(
    lambda x, first, axis, then: ops.transpose(
        ops.softmax(ops.transpose(x, permutation=first), axis=axis), permutation=then
    )
)
def cancel_transposes_around_softmax(x: Value, first: Any, axis: int, then: Any) -> Value:
    """Takes a softmax along another axis instead of transposing there and back."""
    return ops.transpose(ops.softmax(x, axis=first[axis]), permutation=[first[place] for place in then])


def _reshape_between_transposes(x: Any, first: Any, shape: Any, then: Any) -> Any:
    return ops.transpose(ops.reshape(ops.transpose(x, permutation=first), shape=shape), permutation=then)


@rule(_reshape_between_transposes)
def merge_transposes_across_reshape(x: Value, first: Any, shape: Shape, then: Any, match: Match) -> Value:
    """Makes one transpose of two, where the reshape between them only regroups axes that stay together."""
    permutation = _before_reshape(tuple(x.shape[axis] for axis in first), shape, then)
    return reshaped(ops.transpose(x, permutation=[first[axis] for axis in permutation]), match.output.shape)


@rule(
    lambda x, permutation, shape: ops.reshape(
        ops.transpose(ops.reshape(x, shape=shape), permutation=permutation), shape=ANY
    )
)
def merge_reshapes_across_transpose(x: Value, shape: Shape, permutation: Any, match: Match) -> Value:
    """Makes one reshape of two, where the first only regroups axes that the transpose between them keeps together."""
    return reshaped(ops.transpose(x, permutation=_before_reshape(x.shape, shape, permutation)), match.output.shape)


def _before_reshape(before: Shape, after: Shape, permutation: Sequence[int]) -> list[int]:
    """The permutation of `before` that puts the elements in the order in which `permutation` of `after` has them."""
    need(0 not in before and product(before) == product(after), "the sizes may differ")
    offsets = [product(before[:axis]) for axis in range(len(before))]
    order = [axis for axis, size in enumerate(before) if size == 1]
    long_axes = [axis for axis, size in enumerate(after) if size != 1]
    starts = {axis: offsets.index(product(after[:axis])) for axis in long_axes if product(after[:axis]) in offsets}
    moved = [axis for axis in permutation if axis in long_axes]
    for previous, axis in zip([None, *moved], moved, strict=False):
        if axis in starts:
            end = min((start for start in starts.values() if start > starts[axis]), default=len(before))
            order += [inner for inner in range(starts[axis], end) if before[inner] != 1]
        else:
            need(previous == long_axes[long_axes.index(axis) - 1], "the transpose parts axes that the reshape split")
    return order


@rule(each_node(where=lambda op: op.elementwise and op not in (ops.quantize, ops.dequantize)))
def sink_reshape(node: Node, match: Match) -> Value | None:
    """Moves a reshape behind an elementwise op."""
    view = _leading_view(node, ops.reshape, match)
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
    return reshaped(value, (value.size, *(1,) * (len(before) - places[0] - 1)))
