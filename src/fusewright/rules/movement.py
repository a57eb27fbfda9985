"""Dropping and merging ops that only move elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright import ops
from fusewright.ir import Node, Shape, Value
from fusewright.ir.dimensions import at_most
from fusewright.ops.movement import replaced
from fusewright.rewrite import ANY, Match, Pattern, each_node, either, rule
from fusewright.rules.spellings import number, stretched
from fusewright.rules.transposes import transposed

Spans = Mapping[str, Shape]
"""The attributes of a slice."""


@rule(each_node(ops.reshape, ops.broadcast_to, ops.assume_shape, ops.pad, ops.slice, ops.transpose))
def drop_idle_movement(node: Node) -> Value | None:
    """Removes reshapes, broadcasts, pads, slices and transposes that leave every element where it is."""
    x, attributes = node.inputs[0], node.attributes
    if x.shape != node.output.shape or attributes.get("shape", x.shape) != x.shape:
        return None
    if node.op is ops.transpose and list(attributes["permutation"]) != list(range(x.rank)):
        return None
    if node.op is ops.slice:
        spans = zip(x.shape, attributes["starts"], attributes["steps"], strict=True)
        return x if all(start == 0 and (step == 1 or size == 1) for size, start, step in spans) else None
    return x


@rule(lambda x, shape: ops.reshape(ops.reshape(x, shape=ANY), shape=shape), shared=True)
def merge_reshapes(x: Value, shape: Shape) -> Value:
    """Keeps the last of two reshapes."""
    return ops.reshaped(x, shape)


@rule(lambda x, first, then: ops.transpose(ops.transpose(x, permutation=first), permutation=then), shared=True)
def merge_transposes(x: Value, first: Sequence[int], then: Sequence[int]) -> Value:
    """Makes one transpose of two, or none if they cancel."""
    return transposed(x, [first[axis] for axis in then])


@rule(lambda x, shape: ops.broadcast_to(ops.broadcast_to(x, shape=ANY), shape=shape), shared=True)
def merge_broadcasts(x: Value, shape: Shape) -> Value:
    """Keeps the last of two broadcasts."""
    return stretched(x, shape)


@rule(lambda x, first, then: ops.slice(ops.slice(x, **first), **then))
def merge_slices(x: Value, first: Spans, then: Spans) -> Value:
    """Makes one slice of two."""
    starts = [a + b * step for a, b, step in zip(first["starts"], then["starts"], first["steps"], strict=True)]
    steps = [a * b for a, b in zip(first["steps"], then["steps"], strict=True)]
    return ops.slice(x, starts=starts, sizes=then["sizes"], steps=steps)


@rule(each_node(ops.transpose, ops.broadcast_to))
def spell_as_reshape(node: Node) -> Value | None:
    """Turns a transpose or a broadcast that only moves or adds axes of length 1 into a reshape."""
    x, shape = node.inputs[0], node.output.shape
    moved = [axis for axis in node.attributes.get("permutation", ()) if x.shape[axis] != 1]
    # A reshape must state its sizes, which takes further nodes in a saved model if they are symbolic.
    if moved == sorted(moved) and x.size == node.output.size and isinstance(x.size, int) and x.size:
        return ops.reshaped(x, shape)
    return None


def _moved_fill(fill: Pattern) -> Pattern:
    full = ops.broadcast_to(number(fill), shape=ANY)
    return either(*(op(full, **ANY) for op in (ops.reshape, ops.transpose, ops.slice)))


@rule(_moved_fill, shared=True)
def refill(fill: Value, match: Match) -> Value:
    """Fills the final shape at once, where a tensor of one repeated number is reshaped, transposed or sliced."""
    return stretched(fill, match.output.shape)


@rule(lambda *parts, axis: ops.concatenate(*parts, axis=axis))
def simplify_concatenation(parts: Sequence[Value], axis: int, match: Match) -> Value | None:
    """Leaves out empty parts, takes in nested concatenations, and broadcasts a value that is only repeated."""
    shape = match.output.shape
    if _is_nested(match.output, match):
        return None  # Left to the outermost, so that a long chain is not rebuilt at each link.
    flat, pending = [], list(reversed(parts))
    while pending:
        part = pending.pop()
        if part.node and _is_nested(part, match):
            pending += reversed(part.node.inputs)
        elif replaced(part.shape, axis) != replaced(shape, axis):
            return None
        elif part.shape[axis] != 0:
            flat.append(part)
    if len(flat) <= 1:
        return (flat or parts)[0]
    if len(set(flat)) == 1 and flat[0].shape[axis] == 1:
        return ops.broadcast_to(flat[0], shape=shape)
    return None if flat == list(parts) else ops.concatenate(*flat, axis=axis)


def _is_nested(value: Value, match: Match) -> bool:
    """Whether `value` is a concatenation that is only a part of another along the same axis."""
    user = match.only_user(value) if value.op is ops.concatenate else None
    if not (user and value.node and user.op is ops.concatenate and user.attributes == value.node.attributes):
        return False
    return user.inputs.count(value) == 1


@rule(lambda *parts, axis, cut: ops.slice(ops.concatenate(*parts, axis=axis), **cut), shared=True)
def slice_one_part(parts: Sequence[Value], axis: int, cut: Spans) -> Value | None:
    """Slices a part directly where a slice of a concatenation lies within it."""
    start, size, step = (cut[name][axis] for name in ("starts", "sizes", "steps"))
    if step != 1:
        return None
    for part in parts:
        if not at_most(0, start):
            break
        if at_most(start + size, part.shape[axis]):
            return ops.slice(part, **{**cut, "starts": replaced(cut["starts"], axis, start)})
        start -= part.shape[axis]
    return None
