"""Reductions, running sums and the softmax family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.axes import as_input, flags, known_axes, without_axes
from fusewright.frontends.onnx_import.ops.precision import in_floats
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.shape_arithmetic import tensor_of_sizes
from fusewright.ir import Op, Value
from fusewright.ir.dimensions import product
from fusewright.ops.movement import normal_axis, replaced


def _log_sum_exp(x: Value, *, axes: Sequence[int], keepdims: bool) -> Value:
    def stable(x: Value) -> Value:
        largest = ops.reduce_max(x, axes=axes, keepdims=True)
        shift = ops.where(ops.absolute(largest) < np.inf, largest, 0)
        total = ops.log(ops.reduce_sum(ops.exp(x - shift), axes=axes, keepdims=keepdims))
        return total + ops.reshaped(shift, total.shape)

    return in_floats(stable, x)


def _reduction(op: Op, before: Callable[[Value], Value] = lambda x: x, after: Op | None = None) -> Callable[..., Value]:
    def reduce(x: Value, *, axes: Sequence[int], keepdims: bool) -> Value:
        def combined(x: Value) -> Value:
            total = op(before(x), axes=axes, keepdims=keepdims) if axes else before(x)
            return after(total) if after else total

        return in_floats(combined, x) if after else combined(x)

    return reduce


REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": _reduction(ops.reduce_sum, ops.absolute),
    "ReduceL2": _reduction(ops.reduce_sum, lambda x: x * x, ops.sqrt),
    "ReduceLogSum": _reduction(ops.reduce_sum, after=ops.log),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _reduction(ops.reduce_max),
    "ReduceMean": _reduction(ops.reduce_mean),
    "ReduceMin": _reduction(ops.reduce_min),
    "ReduceProd": _reduction(ops.reduce_product),
    "ReduceSum": _reduction(ops.reduce_sum),
    "ReduceSumSquare": _reduction(ops.reduce_sum, lambda x: x * x),
}


@converts(*REDUCTIONS)
def reduction(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    reduce, keepdims = REDUCTIONS[node.op_type], node.flag("keepdims", True)
    empty_means_all = not node.flag("noop_with_empty_axes")
    if (axes := as_input(node, "axes", axes)) is None or axes.size == 0:
        return reduce(x, axes=list(range(x.rank)) if empty_means_all else [], keepdims=keepdims)
    if (listed := known_axes(node, axes, x.rank, repeats=True)) is not None:
        return reduce(x, axes=listed, keepdims=keepdims)
    # Each axis splits into a part that is kept and a part that is reduced, one of which is 1.
    chosen, sizes = flags(axes, x.rank) > 0, tensor_of_sizes(x.shape)
    if not isinstance(axes.size, int) and empty_means_all:
        chosen = chosen | ops.equal(ops.as_value(axes.size), 0)
    kept, reduced = node.sizes(ops.where(chosen, 1, sizes)), node.sizes(ops.where(chosen, sizes, 1))
    paired = ops.reshape(x, shape=[size for pair in zip(kept, reduced, strict=True) for size in pair])
    result = reduce(paired, axes=list(range(1, 2 * x.rank, 2)), keepdims=False)
    return result if keepdims else ops.reshape(result, shape=without_axes(node, x.shape, axes))


@converts("ArgMax", "ArgMin")
def arg_reduction(node: OnnxNode, x: Value) -> Value:
    keepdims, last = node.flag("keepdims", True), node.flag("select_last_index")
    op = ops.argmax if node.op_type == "ArgMax" else ops.argmin
    return op(x, axis=node.integer("axis", 0), keepdims=keepdims, last=last)


def along_any_axis(node: OnnxNode, function: Callable[[Value, int], Value], x: Value, axis: Value) -> Value:
    """`function(x, axis)`, which keeps the shape, for an axis that may be known only at run time."""
    if (known := node.known(axis)) is not None:
        return function(x, normal_axis(known.item(), x.rank))
    if x.rank == 1:
        return function(x, 0)
    order, sizes = (
        ops.iota(size=x.rank) - ops.checked_index(ops.reshaped(axis, ()), size=x.rank),
        tensor_of_sizes(x.shape),
    )
    parts = [ops.reduce_product(ops.where(mask, sizes, 1)) for mask in (order < 0, ops.equal(order, 0), order > 0)]
    return ops.reshape(function(ops.reshape(x, shape=[node.size(part) for part in parts]), 1), shape=x.shape)


def _running(x: Value, axis: int, *, combiner: str, exclusive: bool, reverse: bool) -> Value:
    x = ops.flip(x, [axis]) if reverse else x
    if exclusive:
        none, identity = (0,) * x.rank, ops.constant(int(combiner == "multiply"), x.dtype)
        x = ops.slice_axis(ops.pad(x, identity, low=replaced(none, axis, 1), high=none), axis, 0, x.shape[axis])
    x = ops.cumulative(x, axis=axis, combiner=combiner)
    return ops.flip(x, [axis]) if reverse else x


@converts("CumSum", "CumProd")
def cumulative(node: OnnxNode, x: Value, axis: Value) -> Value:
    combiner = "add" if node.op_type == "CumSum" else "multiply"
    running = partial(_running, combiner=combiner, exclusive=node.flag("exclusive"), reverse=node.flag("reverse"))
    return along_any_axis(node, running, x, axis)


SOFTMAXES = {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax}


@converts(*SOFTMAXES)
def softmax(node: OnnxNode, x: Value) -> Value:
    function = SOFTMAXES[node.op_type]
    axis = normal_axis(node.integer("axis", -1 if node.opset >= 13 else min(1, x.rank - 1)), x.rank)
    if node.opset >= 13:
        return function(x, axis=axis)
    # Before opset 13, all the axes from `axis` on counted as one.
    return ops.reshaped(function(ops.reshaped(x, [*x.shape[:axis], product(x.shape[axis:])]), axis=axis), x.shape)
