"""For each float op that has one, its meaning on scaled integers.

A rule takes the node and, for each input, a `Scaled`, the array of a constant, or None if it is absent or neither.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from fusewright import ops
from fusewright.evaluate import interpret, run_node
from fusewright.evaluate.folding import folded, is_foldable
from fusewright.ir import Array, Dimension, Graph, Node, Op, Value
from fusewright.ir.dimensions import product
from fusewright.lower.qdq.scaled_integers import (
    LARGEST_SUM,
    NeedsFloats,
    Scaled,
    in_int32,
    need,
    plus,
    plus_constant,
    times,
    times_constant,
)
from fusewright.lower.transposed_conv import conv_transpose_by_phases
from fusewright.ops.fixed_point import look_up
from fusewright.ops.quantisation import compact

Operand: TypeAlias = Scaled | Array | None
Rule: TypeAlias = Callable[..., Scaled]
RULES: dict[Op, Rule] = {}
CONVOLUTIONS = (ops.conv, ops.conv_transpose)
SELECTIONS = (ops.slice, ops.gather, ops.broadcast_to, ops.assume_shape, ops.max_pool, ops.reduce_max, ops.reduce_min)
"""Ops whose result consists of elements of their first input."""
SLOPE_STEPS = 2**15
"""Slopes that are whole numbers of these parts of one keep a product with a byte small, and exact."""


def _rule(*covered: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(covered, rule))
        return rule

    return register


def _constant(operand: Operand) -> Array | None:
    """A constant in float64, even if it is quantised. None for other scaled integers."""
    if isinstance(operand, Scaled):
        codes = operand.codes.constant
        return None if codes is None else np.clip(operand.decode(codes), operand.low, operand.high)
    if operand is None or not np.isfinite(operand).all():
        raise NeedsFloats
    return operand.astype(np.float64)


def _scaled(operand: Operand) -> Scaled:
    if not isinstance(operand, Scaled):
        raise NeedsFloats
    return operand


def _bytes(operand: Operand) -> Scaled:
    need(_scaled(operand).is_bytes)
    return _scaled(operand).unclipped()


def _fixed(size: Dimension) -> int:
    if not isinstance(size, int):
        raise NeedsFloats
    return size


def _zero(x: Scaled, flat: bool = False) -> Value | None:
    return ops.constant(compact(x.zero_point.ravel()) if flat else x.zero_point) if x.zero_point.any() else None


def _largest_sum(x: Scaled, axes: tuple[int, ...]) -> int:
    """The most that the absolute steps along `axes` can add up to. The scale may not vary there."""
    need(
        all(
            array.ndim < x.codes.rank - axis or array.shape[axis - x.codes.rank] == 1
            for array in (x.scale, x.zero_point)
            for axis in axes
        )
    )
    if x.codes.constant is not None:
        return int(np.abs(x.codes.constant - x.zero_point.astype(np.int16)).sum(axes).max(initial=0))
    return _fixed(product([x.codes.shape[axis] for axis in axes])) * x.bound


@_rule(ops.conv)
def _conv(node: Node, x: Operand, weights: Operand, bias: None) -> Scaled:
    x, weights = _bytes(x), _bytes(weights)
    need(x.per_tensor and node.inputs[2] is None)
    bound = x.bound * _largest_sum(weights, tuple(range(1, weights.codes.rank)))
    total = ops.integer_conv(x.codes, weights.codes, _zero(x), _zero(weights, flat=True), **node.attributes)
    return in_int32(total, x.scale * weights.scale.reshape(-1, *[1] * (total.rank - 2)), bound)


@_rule(ops.conv_transpose)
def _conv_transpose(node: Node, x: Operand, weights: Operand, bias: None) -> Scaled:
    """Zeros are put among the weights, so they must be symmetric, and with a dilation among the elements too."""
    x, weights, rank = _bytes(x), _bytes(weights), node.output.rank
    need(
        x.per_tensor and node.inputs[2] is None and weights.codes.constant is not None and not weights.zero_point.any()
    )
    need(max(node.attributes["dilations"]) == 1 and (node.attributes["groups"] == 1 or weights.per_tensor))
    bound = x.bound * _largest_sum(weights, (0, *range(2, rank)))

    def convolve(steps: Value, filters: Value, **placement: object) -> Value:
        (array,) = interpret(Graph([], [filters]), {}).values()
        return ops.integer_conv(steps, array, _zero(x), **placement)

    total = conv_transpose_by_phases(node, x.codes, weights.codes, None, convolve, np.int32)
    return in_int32(total, x.scale * weights.scale.reshape(-1, *[1] * (rank - 2)), bound)


@_rule(ops.matmul)
def _matmul(node: Node, a: Operand, b: Operand) -> Scaled:
    a, b = _bytes(a), _bytes(b)
    need((a.per_tensor or b.codes.rank > 1) and (b.per_tensor or a.codes.rank > 1 or b.codes.rank == 2))
    sums = _largest_sum(a, (a.codes.rank - 1,)), _largest_sum(b, (max(b.codes.rank - 2, 0),))
    scale = a.scale * (b.scale.ravel() if b.codes.rank == 2 else b.scale)
    total = ops.integer_matmul(a.codes, b.codes, _zero(a), _zero(b, flat=b.codes.rank == 2))
    return in_int32(total, scale, min(sums[0] * b.bound, sums[1] * a.bound))


@_rule(ops.add, ops.subtract)
def _add(node: Node, x: Operand, y: Operand) -> Scaled:
    sign, first, second = np.array(1 if node.op is ops.add else -1), _constant(x), _constant(y)
    need(first is None or second is None)
    if second is not None:
        return plus_constant(_scaled(x), second * sign)
    y = _scaled(y) if sign > 0 else times_constant(_scaled(y), sign)
    return plus(_scaled(x), y) if first is None else plus_constant(y, first)


@_rule(ops.multiply)
def _multiply(node: Node, x: Operand, y: Operand) -> Scaled:
    first, second = _constant(x), _constant(y)
    need(first is None or second is None)
    if second is not None:
        return times_constant(_scaled(x), second)
    return times(_scaled(x), _scaled(y)) if first is None else times_constant(_scaled(y), first)


@_rule(ops.divide)
def _divide(node: Node, x: Operand, y: Operand) -> Scaled:
    if (divisor := _constant(y)) is None or not divisor.all():
        raise NeedsFloats
    return times_constant(_scaled(x), 1 / divisor)


@_rule(ops.relu, ops.clip)
def _clip(node: Node, x: Operand, *limits: Operand) -> Scaled:
    x, (low, high) = _scaled(x), (0.0 if node.op is ops.relu else -math.inf, math.inf)
    for position, limit in enumerate(limits):
        if node.inputs[position + 1] is not None:
            if not isinstance(limit, np.ndarray) or limit.size != 1 or np.isnan(limit).any():
                raise NeedsFloats
            low, high = (low, limit.item()) if position else (limit.item(), high)
    return replace(x, low=min(max(x.low, low), high), high=min(max(x.high, low), high))


@_rule(ops.leaky_relu)
def _leaky_relu(node: Node, x: Operand, slope: Operand) -> Scaled:
    """One slope for all elements is left to a table."""
    x = _bytes(x)
    if (slopes := _constant(slope)) is None or slopes.size <= 1:
        raise NeedsFloats
    steepest = max(float(np.abs(slopes).max()), 1)
    finer = SLOPE_STEPS if np.all(slopes * SLOPE_STEPS % 1 == 0) else int(LARGEST_SUM / (x.bound * steepest + 1))
    need(0 < x.bound * steepest * finer <= LARGEST_SUM)
    steps, factors = x.centred(), np.rint(slopes * finer)
    total = steps * ops.where(steps < 0, factors.astype(np.int32), finer)
    error = x.bound * x.scale.max() * np.abs(factors / finer - slopes).max()
    return in_int32(total, x.scale / finer, math.ceil(x.bound * (steepest * finer + 1)), error)


def _applied(node: Node, steps: Value) -> Value:
    """Weights stay constants, so that their sums can be bounded."""
    built = node.with_inputs([steps, *node.inputs[1:]])
    return (len(node.inputs) == 1 and is_foldable(built) and folded(built) or built.outputs)[0]


@_rule(*SELECTIONS, ops.resize)
def _select(node: Node, x: Operand, *others: Operand) -> Scaled:
    x = _scaled(x)
    need(x.per_tensor and (node.op is not ops.resize or copies_elements(node)))
    return replace(x, codes=_applied(node, x.codes))


def copies_elements(resize: Node) -> bool:
    return resize.attributes["mode"] == "nearest" and resize.inputs[2] is None


@_rule(ops.transpose, ops.reshape)
def _rearrange(node: Node, x: Scaled) -> Scaled:
    def moved(array: Array) -> Array:
        if node.op is ops.transpose:
            return array.reshape((1,) * (x.codes.rank - array.ndim) + array.shape).transpose(
                node.attributes["permutation"]
            )
        if not array.ndim:
            return array
        before, after = (list(map(_fixed, shape)) for shape in (x.codes.shape, node.output.shape))
        return np.broadcast_to(array, before).reshape(after)

    return replace(
        x, codes=_applied(node, x.codes), scale=compact(moved(x.scale)), zero_point=compact(moved(x.zero_point))
    )


@_rule(ops.pad)
def _pad(node: Node, x: Operand, fill: Operand) -> Scaled:
    is_zero = node.inputs[1] is None or (isinstance(fill, np.ndarray) and fill == 0)
    x = _scaled(x)
    need(x.per_tensor and is_zero and x.low <= 0 <= x.high)
    return replace(x, codes=ops.pad(x.codes, x.zero_point, **node.attributes))


@_rule(ops.reduce_sum, ops.reduce_mean)
def _sum(node: Node, x: Scaled) -> Scaled:
    count = _fixed(product([x.codes.shape[axis] for axis in node.attributes["axes"]]))
    need(x.per_tensor and count > 0)
    divisor = count if node.op is ops.reduce_mean else 1
    total = ops.reduce_sum(x.centred(), **node.attributes)
    return in_int32(total, x.scale / divisor, x.bound * count, x.error * count / divisor)


@_rule(ops.average_pool)
def _average_pool(node: Node, x: Scaled) -> Scaled:
    placed = {name: item for name, item in node.attributes.items() if name != "count_padding"}
    taps, space = math.prod(placed["window"]), x.codes.shape[2:]
    share = np.array(1 / taps)
    if placed["ceil_mode"] or any(amount != 0 for amount in (*placed["low"], *placed["high"])):
        need(not node.symbols)
        ones = ops.constant(np.ones((1, 1, *map(_fixed, space))))
        pools = ops.average_pool(ones, **node.attributes), ops.sum_pool(ones, **placed)
        mean, count = (run_node(pool.node, [ones.constant])[0] for pool in pools)
        share = mean / np.maximum(count, 1)
    need(x.per_tensor)
    return in_int32(ops.sum_pool(x.centred(), **placed), x.scale * share, x.bound * taps, x.error)


@_rule(ops.softmax)
def _softmax(node: Node, x: Operand) -> Scaled:
    x, along = _bytes(x), {"axes": node.attributes["axis"], "keepdims": True}
    length = _fixed(x.codes.shape[node.attributes["axis"]])
    need(x.per_tensor and 0 < length < 2**21)
    below = ops.cast(ops.reduce_max(x.codes, **along), dtype=np.int32) - ops.cast(x.codes, dtype=np.int32)
    # The rounding of the table adds up along a row. Long rows get more bits, to keep their sums good to 2**-21.
    extra = max(length.bit_length() - 10, 0)
    table = np.rint(np.exp(-np.arange(256) * x.scale) * 2 ** (30 + extra)).astype(np.int64 if extra else np.int32)
    powers = ops.as_dtype(look_up(table, below), np.int64)
    powers, total = (ops.shift_right(item, extra) for item in (powers, ops.reduce_sum(powers, **along)))
    shares = ops.cast(ops.shift_right(powers * (2**62 / total), 32), dtype=np.int32)
    return in_int32(shares, np.array(2.0**-30), 2**30, 2.0**-29)
