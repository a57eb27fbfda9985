"""Ops that cut tensors and pad them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.axes import as_input, known_axes, spread
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.shape_arithmetic import Element, Entry, is_less, scalar, tensor_of_sizes
from fusewright.ir import STRING, Dimension, Polynomial, Requirement, Value
from fusewright.ir.dimensions import LARGEST_SIZE, at_most, ceil_divide, maximum, minimum
from fusewright.ops.movement import normal_axis, replaced

FAR_END = 10**9
"""Some exporters write this for "to the end". Taking it so keeps sizes simple, and longer axes are refused."""


def _for_each_axis(node: OnnxNode, rank: int, axes: Value | None, given: Value | None, default: int) -> list[Entry]:
    """The entries of a list that goes with `axes`, with `default` for the axes that are not named."""
    elements = node.scope.shapes.entries
    if given is None:
        return [default] * rank
    entries = elements(given)
    listed = list(range(len(entries))) if axes is None else known_axes(node, axes, rank)
    if listed is None:
        assert axes is not None
        return elements(spread(axes, given, tensor_of_sizes([default] * rank)))
    if len(listed) != len(entries) or len(entries) > rank:
        raise GraphError(f"there are {len(entries)} entries for {min(len(listed), rank)} axes")
    by_axis = dict(zip(listed, entries, strict=True))
    return [by_axis.get(axis, default) for axis in range(rank)]


@converts("Slice")
def strided_slice(
    node: OnnxNode,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    given = [as_input(node, "starts", starts), as_input(node, "ends", ends), as_input(node, "axes", axes), steps]
    # The lists have one length, so it is enough that one of them shows it.
    count = next((item.size for item in given if item and isinstance(item.size, int)), None)
    starts, ends, axes, steps = (
        ops.reshape(item, shape=[count]) if item and count is not None and not isinstance(item.size, int) else item
        for item in given
    )
    lists = ((starts, 0), (ends, LARGEST_SIZE), (steps, 1))
    columns = zip(x.shape, *(_for_each_axis(node, x.rank, axes, *pair) for pair in lists), strict=True)
    spans = [_span(node, *column) for column in columns]
    if spans == [(0, size, 1) for size in x.shape]:
        return x
    first, sizes, strides = zip(*spans, strict=True)
    return ops.slice(x, starts=first, sizes=sizes, steps=strides)


def _span(node: OnnxNode, length: Dimension, start: Entry, end: Entry, step: Entry) -> tuple[Dimension, ...]:
    """The first index, the count and the step of a slice along one axis."""
    if step == 0:
        raise GraphError("a step cannot be 0")
    if not isinstance(step, int):
        return _span_by_unknown_step(node, scalar(length), scalar(start), scalar(end), scalar(step))
    if isinstance(end, int) and FAR_END <= end < LARGEST_SIZE and not node.scope.depth and _from_inputs(length):
        node.scope.requirements.append(Requirement(length, "be at most", end, "the length of a sliced axis"))
        end = LARGEST_SIZE
    step = max(-LARGEST_SIZE, min(step, LARGEST_SIZE))
    start, end = (node.scope.shapes.size(bound, signed=True) for bound in (start, end))
    if step > 0:
        # A length is never negative, though its polynomial may not show that.
        start, end = (0 if bound == 0 else _clamped(bound, length, 0, length) for bound in (start, end))
        return start, ceil_divide(end if start == 0 else maximum(end - start, 0), step), step
    start, end = _clamped(start, length, 0, length - 1), _clamped(end, length, -1, length - 1)
    return start, ceil_divide(maximum(start - end, 0), -step), step


def _from_inputs(size: Dimension) -> bool:
    return isinstance(size, Polynomial) and all(symbol.source is None for symbol in size.symbols)


def _clamped(index: Dimension, length: Dimension, low: Dimension, high: Dimension) -> Dimension:
    if at_most(LARGEST_SIZE, index) or index == length:
        return high
    if at_most(index, -LARGEST_SIZE):
        return minimum(low, high)
    return minimum(maximum(index + is_less(index, 0) * length, low), high)


def _span_by_unknown_step(
    node: OnnxNode, length: Value, start: Value, end: Value, step: Value
) -> tuple[Dimension, ...]:
    step = ops.clip(step, -LARGEST_SIZE, LARGEST_SIZE)
    backwards = ops.cast(step < 0, dtype=np.int64)
    start, end = (ops.where(bound < 0, bound + length, bound) for bound in (start, end))
    start, end = ops.clip(start, 0, length - backwards), ops.clip(end, -backwards, length - backwards)
    count = ops.where(ops.equal(step, 0), -1, ops.maximum((end - start + step - ops.sign(step)) / step, 0))
    size = node.scope.shapes.size
    return size(Element(start, 0), True), size(Element(count, 0), False), size(Element(step, 0), True)


def pieces(x: Value, axis: int, lengths: Sequence[Dimension]) -> list[Value]:
    """Consecutive slices, which must cover the axis."""
    axis = normal_axis(axis, x.rank)
    if (total := sum(lengths)) != x.shape[axis]:
        x = ops.assume_shape(x, shape=replaced(x.shape, axis, total))
    return [ops.slice_axis(x, axis, *bounds) for bounds in pairwise(accumulate([0, *lengths]))]


@converts("Split")
def split(node: OnnxNode, x: Value, lengths: Value | None = None) -> list[Value]:
    axis, count = normal_axis(node.integer("axis", 0), x.rank), node.output_count
    if node.integer("num_outputs", count) != count:
        raise GraphError(f"num_outputs is {node.integer('num_outputs')}, but there are {count} outputs")
    if (lengths := as_input(node, "split", lengths)) is not None and lengths.size != 0:
        if len(sizes := node.sizes(lengths)) != count:
            raise GraphError(f"there are {len(sizes)} lengths for {count} outputs")
        return pieces(x, axis, sizes)
    if node.opset < 18:
        return pieces(x, axis, [x.shape[axis] // count] * count)
    longest = ceil_divide(x.shape[axis], count)
    return pieces(x, axis, [longest] * (count - 1) + [x.shape[axis] - longest * (count - 1)])


@converts("Pad")
def pad(
    node: OnnxNode, x: Value, pads: Value | None = None, fill: Value | None = None, axes: Value | None = None
) -> Value:
    pads = as_input(node, "pads" if node.opset > 1 else "paddings", pads)
    assert pads is not None
    count = x.rank if axes is None else axes.size
    if pads.size != 2 * count:
        raise GraphError(f"there are {pads.size} pads for {count} axes")
    halves = (ops.slice_axis(ops.flattened(pads), 0, start, start + count) for start in (0, count))
    low, high = (
        [node.scope.shapes.size(entry, signed=True) for entry in _for_each_axis(node, x.rank, axes, half, 0)]
        for half in halves
    )
    if node.has("value"):
        fill = ops.constant(node.number("value"), x.dtype)
    elif fill is None or fill.size == 0:
        fill = ops.constant("", STRING) if x.dtype == STRING else None
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    return padded(x, low, high, fill and ops.reshaped(fill, ()) if mode == "constant" else None, mode)


def padded(
    x: Value, low: Sequence[Dimension], high: Sequence[Dimension], fill: Value | None = None, mode: str = "constant"
) -> Value:
    """Like `ops.pad`, but a negative amount crops."""
    before, after = ([maximum(-amount, 0) for amount in side] for side in (low, high))
    added = {"low": [maximum(amount, 0) for amount in low], "high": [maximum(amount, 0) for amount in high]}

    def cropped(x: Value) -> Value:
        sizes = [size - first - last for size, first, last in zip(x.shape, before, after, strict=True)]
        return ops.slice(x, starts=before, sizes=sizes) if any(before + after) else x

    def extended(x: Value) -> Value:
        return ops.pad(x, fill, mode=mode, **added) if any(added["low"] + added["high"]) else x

    # Constant padding comes first, since the other side may then crop into it. The other modes see the cropped tensor.
    return cropped(extended(x)) if mode == "constant" else extended(cropped(x))
