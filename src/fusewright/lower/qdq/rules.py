"""For each float op that has one, its meaning on scaled integers.

A rule takes the node and, for each input, a `Scaled`, the array of a constant, or None if it is absent or neither.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fusewright import ops
from fusewright.evaluate import interpret, run_node
from fusewright.ir import Array, Graph, Node, Op, Value
from fusewright.lower.qdq.scaled_integers import (
    LARGEST_SUM,
    Scaled,
    compact,
    need,
    plus,
    plus_constant,
    times,
    times_constant,
    wide,
)
from fusewright.lower.transposed_conv import conv_transpose_by_phases
from fusewright.ops.fixed_point import look_up

RULES: dict[Op, Callable[..., Scaled]] = {}
CONVOLUTIONS = (ops.conv, ops.conv_transpose)
SELECTIONS = (ops.slice, ops.gather, ops.broadcast_to, ops.assume_shape, ops.max_pool, ops.reduce_max, ops.reduce_min)
"""Ops whose result consists of elements of their first input."""
SLOPE_STEPS = 2**15
"""Slopes that are whole numbers of these parts of one keep a product with a byte small, and exact."""


def _rule(*covered: Op) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        RULES.update(dict.fromkeys(covered, rule))
        return rule

    return register


def _real(operand: Any) -> Array | None:
    """A constant in float64, even if it is quantised."""
    if isinstance(operand, Scaled):
        if operand.steps.constant is None:
            return None
        return np.clip((operand.steps.constant - operand.zero) * operand.scale, operand.low, operand.high)
    need(operand is not None and np.isfinite(operand).all())
    return operand.astype(np.float64)


def _bytes(operand: Any) -> Scaled:
    need(isinstance(operand, Scaled) and operand.is_bytes)
    return operand.unclipped()


def _zero(x: Scaled) -> Value | None:
    return ops.constant(x.zero.astype(x.steps.dtype)) if x.zero.any() else None


def _largest_sum(x: Scaled, axes: tuple[int, ...]) -> int:
    """The most that the absolute steps along `axes` can add up to. The scale may not vary there."""
    need(
        all(
            array.ndim < x.steps.rank - axis or array.shape[axis - x.steps.rank] == 1
            for array in (x.scale, x.zero)
            for axis in axes
        )
    )
    if x.steps.constant is not None:
        return int(np.abs(x.steps.constant - x.zero.astype(np.int16)).sum(axes).max(initial=0))
    count: Any = math.prod(x.steps.shape[axis] for axis in axes)
    need(isinstance(count, int))
    return count * x.bound


@_rule(ops.conv)
def _conv(node: Node, x: Any, weights: Any, bias: None) -> Scaled:
    x, weights = _bytes(x), _bytes(weights)
    need(x.uniform and node.inputs[2] is None)
    bound = x.bound * _largest_sum(weights, tuple(range(1, weights.steps.rank)))
    weights_zero = _zero(replace(weights, zero=compact(weights.zero.ravel())))
    total = ops.integer_conv(x.steps, weights.steps, _zero(x), weights_zero, **node.attributes)
    return wide(total, x.scale * weights.scale.reshape(-1, *[1] * (total.rank - 2)), bound)


@_rule(ops.conv_transpose)
def _conv_transpose(node: Node, x: Any, weights: Any, bias: None) -> Scaled:
    """Zeros are put among the weights, so they must be symmetric, and with a dilation among the elements too."""
    x, weights, rank = _bytes(x), _bytes(weights), node.output.rank
    need(x.uniform and node.inputs[2] is None and weights.steps.constant is not None and not weights.zero.any())
    need(max(node.attributes["dilations"]) == 1 and (node.attributes["groups"] == 1 or weights.uniform))
    bound = x.bound * _largest_sum(weights, (0, *range(2, rank)))

    def convolve(steps: Value, filters: Value, **placement: Any) -> Value:
        (array,) = interpret(Graph([], [filters]), {}).values()
        return ops.integer_conv(steps, array, _zero(x), **placement)

    total = conv_transpose_by_phases(node, x.steps, weights.steps, None, convolve, np.int32)
    return wide(total, x.scale * weights.scale.reshape(-1, *[1] * (rank - 2)), bound)


@_rule(ops.matmul)
def _matmul(node: Node, a: Any, b: Any) -> Scaled:
    a, b = _bytes(a), _bytes(b)
    need((a.uniform or b.steps.rank > 1) and (b.uniform or a.steps.rank > 1 or b.steps.rank == 2))
    sums = _largest_sum(a, (a.steps.rank - 1,)), _largest_sum(b, (max(b.steps.rank - 2, 0),))
    scale = a.scale * (b.scale.ravel() if b.steps.rank == 2 else b.scale)
    total = ops.integer_matmul(
        a.steps, b.steps, _zero(a), _zero(replace(b, zero=compact(b.zero.ravel())) if b.steps.rank == 2 else b)
    )
    return wide(total, scale, min(sums[0] * b.bound, sums[1] * a.bound))


@_rule(ops.add, ops.subtract)
def _add(node: Node, x: Any, y: Any) -> Scaled:
    sign, first, second = np.array(1 if node.op is ops.add else -1), _real(x), _real(y)
    need(first is None or second is None)
    if second is not None:
        return plus_constant(x, second * sign)
    y = y if sign > 0 else times_constant(y, sign)
    return plus(x, y) if first is None else plus_constant(y, first)


@_rule(ops.multiply)
def _multiply(node: Node, x: Any, y: Any) -> Scaled:
    first, second = _real(x), _real(y)
    need(first is None or second is None)
    if second is not None:
        return times_constant(x, second)
    return times(x, y) if first is None else times_constant(y, first)


@_rule(ops.divide)
def _divide(node: Node, x: Any, y: Any) -> Scaled:
    divisor: Any = _real(y)
    need(isinstance(x, Scaled) and divisor is not None and divisor.all())
    return times_constant(x, 1 / divisor)


@_rule(ops.relu, ops.clip)
def _clip(node: Node, x: Any, *limits: Any) -> Scaled:
    need(isinstance(x, Scaled))
    low, high = (0.0, math.inf) if node.op is ops.relu else (-math.inf, math.inf)
    for position, limit in enumerate(limits):
        if node.inputs[position + 1] is not None:
            need(isinstance(limit, np.ndarray) and limit.size == 1 and not np.isnan(limit).any())
            low, high = (low, limit.item()) if position else (limit.item(), high)
    return replace(x, low=min(max(x.low, low), high), high=min(max(x.high, low), high))


@_rule(ops.leaky_relu)
def _leaky_relu(node: Node, x: Any, slope: Any) -> Scaled:
    """One slope for all elements is left to a table."""
    x = _bytes(x)
    slopes: Any = _real(slope)
    need(slopes is not None and slopes.size > 1)
    steepest = max(float(np.abs(slopes).max()), 1)
    finer = SLOPE_STEPS if np.all(slopes * SLOPE_STEPS % 1 == 0) else int(LARGEST_SUM / (x.bound * steepest + 1))
    need(0 < x.bound * steepest * finer <= LARGEST_SUM)
    steps, factors = x.centred(), np.rint(slopes * finer)
    total = steps * ops.where(steps < 0, factors.astype(np.int32), finer)
    error = x.bound * x.scale.max() * np.abs(factors / finer - slopes).max()
    return wide(total, x.scale / finer, math.ceil(x.bound * (steepest * finer + 1)), error)


def _applied(node: Node, steps: Value) -> Value:
    """Weights stay constants, so that their sums can be bounded."""
    built = node.with_inputs([steps, *node.inputs[1:]])
    if steps.constant is not None and len(node.inputs) == 1 and not built.symbols:
        return ops.constant(run_node(built, [steps.constant])[0])
    return built.output


@_rule(*SELECTIONS, ops.resize)
def _select(node: Node, x: Any, *others: Any) -> Scaled:
    need(isinstance(x, Scaled) and x.uniform and (node.op is not ops.resize or copies_elements(node)))
    return replace(x, steps=_applied(node, x.steps))


def copies_elements(resize: Node) -> bool:
    return resize.attributes["mode"] == "nearest" and resize.inputs[2] is None


@_rule(ops.transpose, ops.reshape)
def _rearrange(node: Node, x: Scaled) -> Scaled:
    def moved(array: Array) -> Array:
        if node.op is ops.transpose:
            return array.reshape((1,) * (x.steps.rank - array.ndim) + array.shape).transpose(
                node.attributes["permutation"]
            )
        shapes: Any = x.steps.shape, node.output.shape
        need(not array.ndim or all(isinstance(size, int) for shape in shapes for size in shape))
        return np.broadcast_to(array, shapes[0]).reshape(shapes[1]) if array.ndim else array

    return replace(x, steps=_applied(node, x.steps), scale=compact(moved(x.scale)), zero=compact(moved(x.zero)))


@_rule(ops.pad)
def _pad(node: Node, x: Any, fill: Any) -> Scaled:
    is_zero = node.inputs[1] is None or (isinstance(fill, np.ndarray) and fill == 0)
    need(isinstance(x, Scaled) and x.uniform and is_zero and x.low <= 0 <= x.high)
    return replace(x, steps=ops.pad(x.steps, x.zero.astype(x.steps.dtype), **node.attributes))


@_rule(ops.reduce_sum, ops.reduce_mean)
def _sum(node: Node, x: Scaled) -> Scaled:
    count: Any = math.prod(x.steps.shape[axis] for axis in node.attributes["axes"])
    need(x.uniform and isinstance(count, int) and count > 0)
    divisor = count if node.op is ops.reduce_mean else 1
    total = ops.reduce_sum(x.centred(), **node.attributes)
    return wide(total, x.scale / divisor, x.bound * count, x.error * count / divisor)


@_rule(ops.average_pool)
def _average_pool(node: Node, x: Scaled) -> Scaled:
    placed = {name: item for name, item in node.attributes.items() if name != "count_padding"}
    taps, space = math.prod(placed["window"]), x.steps.shape[2:]
    share: Any = 1 / taps
    if placed["ceil_mode"] or any(amount != 0 for amount in (*placed["low"], *placed["high"])):
        need(all(isinstance(size, int) for size in space) and not node.symbols)
        ones = ops.constant(np.ones((1, 1, *cast(tuple[int, ...], space))))
        pools = ops.average_pool(ones, **node.attributes), ops.sum_pool(ones, **placed)
        mean, count = (run_node(pool.node, [ones.constant])[0] for pool in pools)
        share = mean / np.maximum(count, 1)
    need(x.uniform)
    return wide(ops.sum_pool(x.centred(), **placed), x.scale * share, x.bound * taps, x.error)


@_rule(ops.softmax)
def _softmax(node: Node, x: Any) -> Scaled:
    x, along = _bytes(x), {"axes": node.attributes["axis"], "keepdims": True}
    length: Any = x.steps.shape[node.attributes["axis"]]
    need(x.uniform and isinstance(length, int) and 0 < length < 2**21)
    below = ops.cast(ops.reduce_max(x.steps, **along), dtype=np.int32) - ops.cast(x.steps, dtype=np.int32)
    # The rounding of the table adds up along a row. Long rows get more bits, to keep their sums good to 2**-21.
    extra = max(length.bit_length() - 10, 0)
    table = np.rint(np.exp(-np.arange(256) * x.scale) * 2 ** (30 + extra)).astype(np.int64 if extra else np.int32)
    powers = ops.as_dtype(look_up(table, below), np.int64)
    powers, total = (ops.shift_right(item, extra) for item in (powers, ops.reduce_sum(powers, **along)))
    shares = ops.cast(ops.shift_right(powers * (2**62 / total), 32), dtype=np.int32)
    return wide(shares, np.array(2.0**-30), 2**30, 2.0**-29)
