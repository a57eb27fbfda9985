"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.containers import retyped
from fusewright.frontends.onnx_import.movement import as_scalar, reshaped
from fusewright.frontends.onnx_import.node import Fork, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, SequenceType, Value
from fusewright.ir.dimensions import maximum
from fusewright.ops.movement import normal_axis, replaced


@converts("If")
def conditional(node: OnnxNode, condition: Value) -> Fork:
    if condition.dtype != np.bool_:
        raise GraphError(f"the condition must be boolean, not {condition.type}")
    then, otherwise = node.attribute("then_branch"), node.attribute("else_branch")
    return Fork(condition, lambda node, _: node.scope.call(then), lambda node, _: node.scope.call(otherwise))


@converts("Loop")
def loop(node: OnnxNode, limit: Value | None = None, condition: Value | None = None, *states: Value) -> Any:
    body = node.attribute("body")
    following: list[Value] = []

    def step(iteration: Value, *states: Value) -> list[Value]:
        counter, flag = ([1] * len(port.type.tensor_type.shape.dim) for port in body.input[:2])
        arguments = [reshaped(iteration, counter), ops.constant(np.ones(flag, np.bool_)), *states]
        again, *following[:] = node.scope.call(body, arguments)
        return [node.scope.shapes.folded(as_scalar(again)), *following]

    count: Any = ops.constant(np.iinfo(np.int64).max) if limit is None else as_scalar(limit)
    if limit is not None and (sizes := node.scope.shapes.dimensions(count)) and not _is_endless(sizes[0]):
        count = maximum(sizes[0], 0)
    start = True if condition is None else node.scope.shapes.folded(as_scalar(condition))
    results = ops.while_loop(step, states, count, start)
    # What a sequence holds may show only in the body, which can then make use of it.
    widened = [
        retyped(old, new.type) if isinstance(old.type, SequenceType) else old
        for old, new in zip(states, following, strict=False)
    ]
    return results if widened == list(states) else ops.while_loop(step, widened, count, start)


def _is_endless(count: Dimension) -> bool:
    """Exporters write a huge count for a loop that only its condition ends."""
    return isinstance(count, int) and count >= 2**31 - 1


@converts("Scan")
def scan(node: OnnxNode, *inputs: Any) -> Sequence[Value]:
    count = node.attribute("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise GraphError(f"num_scan_inputs is {count}, but there are {len(inputs)} inputs")
    if node.opset < 9:
        return _batched_scan(node, inputs[0], inputs[1:-count], inputs[-count:])
    states, sequences = inputs[:-count], inputs[-count:]
    axes = node.attribute("scan_input_axes", (0,) * count)
    sequences = tuple(ops.move_axis(sequence, axis, 0) for sequence, axis in zip(sequences, axes, strict=True))
    results = _scan(node, states, sequences, node.attribute("scan_input_directions", (0,) * count))
    collected = results[len(states) :]
    axes, directions = (
        node.attribute(name, (0,) * len(collected)) for name in ("scan_output_axes", "scan_output_directions")
    )
    arranged = [
        ops.move_axis(ops.flip(value, [0]) if backwards else value, 0, axis)
        for value, axis, backwards in zip(collected, axes, directions, strict=True)
    ]
    return [*results[: len(states)], *arranged]


def _scan(node: OnnxNode, states: Sequence[Value], sequences: Sequence[Value], directions: Sequence[int]) -> Any:
    length = sequences[0].shape[normal_axis(0, sequences[0].rank)]
    sequences = [x if x.shape[0] == length else ops.assume_shape(x, shape=(length, *x.shape[1:])) for x in sequences]

    def step(iteration: Value, *states: Value) -> list[Value]:
        pairs = zip(sequences, directions, strict=True)
        rows = [ops.gather(sequence, -1 - iteration if backwards else iteration) for sequence, backwards in pairs]
        return [ops.constant(True), *node.scope.call(node.attribute("body"), [*states, *rows])]

    return ops.while_loop(step, states, length)


def _batched_scan(node: OnnxNode, lengths: Value | None, states: Sequence[Value], sequences: Sequence[Value]) -> Any:
    """In opset 8 every operand has a leading batch axis, and each row may have a length of its own."""
    batch, longest = sequences[0].shape[:2]
    directions = node.attribute("directions", (0,) * len(sequences))

    def step(row: Value) -> list[Value]:
        initial, parts = ([ops.gather(value, row) for value in values] for values in (states, sequences))
        if lengths is None:
            return [ops.constant(True), *_scan(node, initial, parts, directions)]
        length = ops.as_size(ops.gather(lengths, row))
        results = list(_scan(node, initial, [ops.slice_axis(part, 0, 0, length) for part in parts], directions))
        for position, value in enumerate(results[len(states) :], len(states)):
            none = (0,) * value.rank
            results[position] = ops.pad(value, low=none, high=replaced(none, 0, longest - length))
        return [ops.constant(True), *results]

    return ops.while_loop(step, [], batch)
