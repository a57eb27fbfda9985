"""Shorter spellings of `requantize`, which are exact for the range that its operand can have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.evaluate import run_node
from fusewright.ir import Array, Graph, Node, Value, rebuild
from fusewright.kernels.narrow.scalars import drop_zeros, high_product, saturate, shift_down
from fusewright.ops.fixed_point import TIE_BITS, requantize
from fusewright.transforms.scaled_integers import compact

Range = tuple[Any, Any]
"""The least and greatest values, as int64 arrays that broadcast to the tensor."""


def _range(value: Value, known: Mapping[Value, Range]) -> Range:
    if value.constant is not None:
        return (value.constant.astype(np.int64),) * 2
    return known.get(value) or (np.int64(np.iinfo(value.dtype).min), np.int64(np.iinfo(value.dtype).max))


def _requantized(node: Node, x: Array) -> Array:
    arrays = [np.asarray(x, np.int32), *(value.constant for value in node.inputs[1:])]
    return run_node(node.with_inputs([ops.constant(array) for array in arrays]), arrays)[0].astype(np.int64)


def _is_fixed_rescaling(node: Node) -> bool:
    if node.op is not requantize or node.inputs[0].dtype != np.int32:
        return False
    multiplier, shift = (value.constant for value in node.inputs[1:])
    return (
        multiplier is not None and shift is not None and bool(np.all((multiplier >= 0) & (shift >= 0) & (shift < 32)))
    )


def _layer_range(node: Node, x: Range, weights: Range, x_zero: Range = (0, 0), zero: Range = (0, 0)) -> Range:
    largest = np.max(np.maximum(x[1] - x_zero[0], x_zero[1] - x[0]))
    reach = np.abs(weights[0]) + np.max(np.abs(zero))
    if node.op is ops.integer_conv:
        bound = largest * reach.reshape(len(reach), -1).sum(1).reshape(-1, *[1] * (reach.ndim - 2))
    else:
        bound = largest * reach.sum(max(reach.ndim - 2, 0)).max()
    return -bound, bound


def _result_range(node: Node, known: Mapping[Value, Range]) -> Range | None:
    op, ranges = node.op, [_range(value, known) if value else (0, 0) for value in node.inputs]
    if op in (ops.integer_conv, ops.integer_matmul):
        return _layer_range(node, *ranges) if node.inputs[1].constant is not None else None
    if op is ops.cast:
        return ranges[0]
    if op in (ops.transpose, ops.reshape, ops.slice):
        return np.min(ranges[0][0]), np.max(ranges[0][1])
    if op is ops.reduce_sum:
        count = node.inputs[0].size // node.output.size
        return np.min(ranges[0][0]) * count, np.max(ranges[0][1]) * count
    if _is_fixed_rescaling(node):
        return _requantized(node, ranges[0][0]), _requantized(node, ranges[0][1])
    if (
        op is ops.shift_left
        and node.inputs[1].constant is not None
        and np.all((ranges[1][0] >= 0) & (ranges[1][0] < 31))
    ):
        return ranges[0][0] << ranges[1][0], ranges[0][1] << ranges[1][0]
    if op in (ops.add, ops.subtract, ops.multiply):
        corners = np.broadcast_arrays(*(getattr(np, op.name)(a, b) for a in ranges[0] for b in ranges[1]))
        return np.min(corners, 0), np.max(corners, 0)
    return None


def _ranges(graph: Graph) -> dict[Value, Range]:
    known: dict[Value, Range] = {}
    for node in graph.nodes:
        narrow = all(value.dtype.kind in "iu" and value.dtype.itemsize <= 4 and value.size for value in node.operands)
        if narrow and node.operands and node.output.dtype == np.int32 and node.output.size:
            found = _result_range(node, known)
            if found and np.min(found[0]) >= -(2**31) and np.max(found[1]) < 2**31:
                known[node.output] = found
    return known


def _scalar(value: Value | None) -> Any:
    return value.constant.item() if value and value.constant is not None and value.size == 1 else None


def _destination(graph: Graph, value: Value) -> tuple[int, bool]:
    """The zero point that is added to a value next, and whether a clip then treats all its negative values as 0."""

    def only_user(value: Value) -> Node | None:
        users = graph.users.get(value, ())
        return users[0] if len(users) == 1 and value not in graph.roots and users[0].inputs[0] is value else None

    zero, user = 0, only_user(value)
    if user and user.op is ops.add and _scalar(user.inputs[1]) is not None:
        zero, user = _scalar(user.inputs[1]), only_user(user.output)
    low = _scalar(user.inputs[1]) if user and user.op is ops.clip else None
    return (zero, low is not None and low >= zero) if abs(zero) < 2**16 else (0, False)


def _word(array: Any) -> Value:
    return ops.constant(compact(np.asarray(array).astype(np.int32)))


def _rounded_twice(node: Node, x: Value, limits: Range, zero: int, rectified: bool) -> Value | None:
    """The second rounding and the zero point become the addend of one multiplication."""
    multiplier, shift = (value.constant.astype(np.int64) for value in node.inputs[1:])
    least, greatest = (_requantized(node, limit) for limit in limits)
    # A channel with one possible result often has a huge bias and a huge shift. It needs neither.
    dead = (least == greatest) & (np.abs(least) < 2**28)
    if not np.all(dead | (np.maximum(-limits[0], limits[1]) < 2**30)):
        return None
    multiplier, shift, start = np.where(dead, 0, multiplier), np.where(dead, 1, shift), np.where(dead, least, 0)
    if np.abs((zero << shift) + (1 << shift >> 1)).max() > 2**30:
        zero = 0
    doubled, addend = x * 2, _word((start + zero << shift) + (1 << shift >> 1))
    if not rectified and np.min(limits[0]) < 0 and shift.any():  # Negative halves go down.
        sign = shift_down(doubled, 31)
        addend = addend + (sign if shift.all() else sign & _word(-np.sign(shift)))
    return shift_down(high_product(doubled, _word(multiplier), addend), _word(shift)) - zero


def _rounded_to_even(node: Node, x: Value) -> Value | None:
    """Rounds just above and just below the half. The two differ only at a tie, where the even one is taken."""
    multiplier, shift = (value.constant.astype(np.int64) for value in node.inputs[1:])
    if not shift.all():
        return None
    product = ops.cast(x, dtype=np.int64) * ops.cast(node.inputs[1], dtype=np.int64)
    half, margin = 1 << shift + 30, 1 << shift + 31 - TIE_BITS
    above, below = (
        shift_down(ops.cast(ops.shift_right(product + np.asarray(addend), 32), dtype=np.int32), _word(shift - 1))
        for addend in (half + margin, half - margin)
    )
    return above & ~(above - below)


def shorten_rescaling(graph: Graph) -> Graph:
    known = _ranges(graph) if any(node.op is requantize for node in graph.nodes) else {}

    def transform(node: Node, inputs: list[Any]) -> Value | None:
        if node.op is ops.clip and node.output.dtype == np.int32 and inputs[0].shape == node.output.shape:
            bits = {(-128, 127): 8, (-32768, 32767): 16}.get((_scalar(inputs[1]), _scalar(inputs[2])))
            return saturate(inputs[0], bits=bits) if bits else None
        if not _is_fixed_rescaling(node) or inputs[0].shape != node.output.shape or not node.output.size:
            return None
        if node.attributes["rounding"] == "even":
            return _rounded_to_even(node, inputs[0])
        return _rounded_twice(node, inputs[0], _range(node.inputs[0], known), *_destination(graph, node.output))

    return rebuild(graph, transform)


def gather_constants(graph: Graph) -> Graph:
    """Merges chains of int32 additions and multiplications by constants. Wrapping does not change their result."""

    def plus(x: Value, addend: Array) -> Value:
        if x.node and x.op is ops.add and x.node.inputs[1].constant is not None:
            x, addend = x.node.inputs[0], addend + x.node.inputs[1].constant
        return x + _word(addend) if addend.any() else x

    def times(x: Value, factor: int) -> Value:
        if x.node and x.op in (ops.add, ops.multiply) and (other := x.node.inputs[1].constant) is not None:
            scaled, inner = other.astype(np.int64) * factor, x.node.inputs[0]
            return plus(times(inner, factor), scaled) if x.op is ops.add else inner * _word(scaled)
        if x.node and x.op is drop_zeros and factor == 2:
            return drop_zeros(x.node.inputs[0], bits=x.node.attributes["bits"] - 1)
        return x * factor

    def transform(node: Node, inputs: list[Any]) -> Value | None:
        if node.op not in (ops.add, ops.subtract, ops.multiply) or node.output.dtype != np.int32:
            return None
        x, other = inputs[0], inputs[1].constant
        if other is None or not x.size or (node.op is ops.multiply and other.size > 1):
            return None
        other = other.astype(np.int64)
        result = times(x, other.item()) if node.op is ops.multiply else plus(x, other if node.op is ops.add else -other)
        return result if result.shape == node.output.shape else None

    return rebuild(graph, transform)
