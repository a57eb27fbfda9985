"""Shorter spellings of `requantize`, which are exact for the range that its operand can have."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fusewright import ops
from fusewright.ir import Array, Graph, Node, Value, rebuild
from fusewright.lower.ranges import Range, find_ranges, is_fixed_rescaling, range_of, requantized
from fusewright.ops.fixed_point import TIE_BITS, requantize
from fusewright.ops.quantisation import compact
from fusewright.targets.mcu.kernels.scalars import drop_zeros, high_product, saturate, shift_down

SATURATIONS: dict[tuple[int | None, int | None], int] = {(-128, 127): 8, (-32768, 32767): 16}
"""The limits of a signed integer of so many bits."""


def _scalar(value: Value | None) -> int | None:
    return value.constant.item() if value and value.constant is not None and value.size == 1 else None


def _destination(graph: Graph, value: Value) -> tuple[int, bool]:
    """The zero point that is added to a value next, and whether a clip then treats all its negative values as 0."""

    def only_user(value: Value) -> Node | None:
        return user if (user := graph.only_user(value)) and user.inputs[0] is value else None

    zero, user = 0, only_user(value)
    if user and user.op is ops.add and (addend := _scalar(user.inputs[1])) is not None:
        zero, user = addend, only_user(user.output)
    low = _scalar(user.inputs[1]) if user and user.op is ops.clip else None
    return (zero, low is not None and low >= zero) if abs(zero) < 2**16 else (0, False)


def _word(array: ArrayLike) -> Value:
    return ops.constant(compact(np.asarray(array).astype(np.int32)))


def _rounded_twice(node: Node, x: Value, limits: Range, zero: int, rectified: bool) -> Value | None:
    """The second rounding and the zero point become the addend of one multiplication."""
    multiplier, shift = (value.constant.astype(np.int64) for value in node.inputs[1:])
    least, greatest = (requantized(node, limit) for limit in limits)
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
    addends = (half, half - 1) if node.attributes["rounding"] == "exact" else (half + margin, half - margin)
    above, below = (
        shift_down(ops.cast(ops.shift_right(product + np.asarray(addend), 32), dtype=np.int32), _word(shift - 1))
        for addend in addends
    )
    return above & ~(above - below)


def shorten_rescaling(graph: Graph) -> Graph:
    known = find_ranges(graph) if any(node.op is requantize for node in graph.nodes) else {}

    def transform(node: Node, inputs: list[Value]) -> Value | None:
        if node.op is ops.clip and node.output.dtype == np.int32 and inputs[0].shape == node.output.shape:
            bits = SATURATIONS.get((_scalar(inputs[1]), _scalar(inputs[2])))
            return saturate(inputs[0], bits=bits) if bits else None
        if not is_fixed_rescaling(node) or inputs[0].shape != node.output.shape or not node.output.size:
            return None
        if node.attributes["rounding"] != "twice":
            return _rounded_to_even(node, inputs[0]) if node.attributes["rounding"] in ("exact", "even") else None
        return _rounded_twice(node, inputs[0], range_of(node.inputs[0], known), *_destination(graph, node.output))

    return rebuild(graph, transform)


def merge_constants(graph: Graph) -> Graph:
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

    def transform(node: Node, inputs: list[Value]) -> Value | None:
        if node.op not in (ops.add, ops.subtract, ops.multiply) or node.output.dtype != np.int32:
            return None
        x, other = inputs[0], inputs[1].constant
        if other is None or not x.size or (node.op is ops.multiply and other.size > 1):
            return None
        other = other.astype(np.int64)
        result = times(x, other.item()) if node.op is ops.multiply else plus(x, other if node.op is ops.add else -other)
        return result if result.shape == node.output.shape else None

    return rebuild(graph, transform)
